"""The command, its server's connections, and the editor."""

import re
import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection

import psutil
import pytest
from playground.driver import PATIENCE_MS, is_listening, loaded, reserved_port, serving, until
from playground.oracle import as_csv, flowers, library_losses, printed_numbers, selected
from playwright.sync_api import expect

from slopewood.playground.launch import EDITED_COPY, NOTEBOOK, launch

PLAIN_GRADIENT = """def derivatives(y, margin, newton):
    return sigmoid(margin) - y, np.full(len(y), HESSIANS["plain"])"""
TEACHERS_SETUP = b"""    import numpy as np
    import os.path
    from dataclasses import dataclass
    from math import isqrt as root

    @dataclass
    class Extra:
        depth: int = root(len(os.path.curdir))

    EXTRA = Extra()
    HESSIANS = {}
    HESSIANS["plain"] = np.ones(3).mean()
"""
UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Key": "A" * 22 + "==",
    "Sec-WebSocket-Version": "13",
}


def status_of(port, method, path, headers):
    with closing(HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def test_a_missing_extra_gives_one_line_that_names_it():
    program = (
        "import sys; sys.modules['marimo'] = None\n"
        "from slopewood.playground.launch import launch\n"
        "sys.exit(launch(8000, False, False))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)

    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert 'pip install ".[playground]"' in result.stderr


def test_the_playground_needs_nothing_from_the_cli_extra():
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['rich', 'matplotlib']))\n"
        "import slopewood.cli, slopewood.playground.server, slopewood.tables.workbook"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_busy_or_impossible_port_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert launch(port, open_browser=False, edit=False) == 1
    assert f"Cannot listen on port {port}" in capsys.readouterr().err
    assert launch(70_000, open_browser=False, edit=False) == 1
    assert "got 70000" in capsys.readouterr().err


def test_the_server_listens_on_loopback_only_and_stops_with_the_command():
    with serving() as port:
        addresses = set()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):  # other tests' processes may be ending
                addresses |= {
                    connection.laddr.ip
                    for connection in process.net_connections()
                    if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
                }
    assert addresses == {"127.0.0.1"}
    assert not is_listening("127.0.0.1", port)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "image"},
        {"Host": "localhost.invalid", "Origin": "http://localhost.invalid"},
    ],
    ids=str,
)
def test_other_origins_are_refused_on_every_route(port, headers):
    for method, path in [
        ("GET", "/"),
        ("GET", "/sse?session_id=s_abcdef"),
        ("POST", "/api/lesson"),
    ]:
        assert status_of(port, method, path, headers) == 403
    assert status_of(port, "GET", "/ws?session_id=s_abcdef", headers | UPGRADE) == 403


def test_another_site_can_link_to_the_lecture_but_cannot_open_a_session(browser, port):
    # To a browser, localhost and 127.0.0.1 are two sites.
    other_site = browser.new_page()
    other_site.set_default_timeout(PATIENCE_MS)
    other_site.goto(f"http://localhost:{port}/health")
    home = f"http://127.0.0.1:{port}"
    opens = """url => new Promise((resolve) => {
        const events = new EventSource(url);
        events.onopen = events.onerror = ({ type }) => (events.close(), resolve(type));
    })"""
    assert other_site.evaluate(opens, f"{home}/sse?session_id=s_abcdef") == "error"

    other_site.evaluate(
        "url => document.body.innerHTML = `<a href=${url}>Go</a>`", f"{home}/?depth=3"
    )
    other_site.get_by_role("link").click()
    assert loaded(other_site).losses() == pytest.approx(library_losses(depth=3), abs=1e-4)
    other_site.close()


def test_the_page_recovers_from_a_lost_network_and_from_a_restart(open_page):
    def map_box():
        view.page.locator("#App").evaluate("app => app.scrollTo(0, 0)")
        return view.map.bounding_box()

    def expect_disconnected():
        expect(view.root).to_contain_text("cannot reach its server")
        assert view.is_dimmed()
        assert map_box() == box

    def expect_recovered(**values):
        assert view.wait().losses() == pytest.approx(library_losses(**values), abs=1e-4)
        expect(view.root).not_to_contain_text("cannot reach")
        assert not view.is_dimmed()
        assert map_box() == box

    content = as_csv(flowers())
    with reserved_port() as port:
        with serving(port=port):
            view = loaded(open_page(f"http://127.0.0.1:{port}/"))
            box = map_box()
            view.page.context.set_offline(True)
            view.root.get_by_role("radio", name="Rings").check()
            expect_disconnected()
            view.page.context.set_offline(False)
            expect_recovered(dataset="rings")
            view.upload(content)
            expect(view.about_data).to_contain_text("rows train")
            view.wait()
        view.input("newton").uncheck()
        expect_disconnected()
        view.input("rotate_trees").check()
        with serving(port=port):
            expect_recovered(selection=selected(content), newton=False, rotate_trees=True)


def test_edits_reach_the_page_and_the_script_keep_the_file_and_survive_a_restart(
    open_page, tmp_path
):
    def open_editor(port):
        token = re.search(r"access_token=\S+", (tmp_path / "output.txt").read_text())[0]
        return loaded(open_page(f"http://127.0.0.1:{port}/?{token}"))

    installed = NOTEBOOK.read_bytes()
    copy = tmp_path / EDITED_COPY
    edited = installed.replace(b"    import numpy as np\n", TEACHERS_SETUP)
    copy.write_bytes(edited.replace(b"max_depth=depth,", b"max_depth=depth + EXTRA.depth,"))
    content = as_csv(flowers())

    with serving("--edit", folder=tmp_path) as port:
        view = open_editor(port)
        assert view.losses() == pytest.approx(library_losses(depth=3), abs=1e-4)
        view.upload(content)
        expect(view.about_data).to_contain_text("rows train")
        until(view.page, lambda: view.page.evaluate("location.search.includes('dataset=csv')"))

        # marimo builds a cell's editor only once the cell is near the window.
        cell = view.page.locator(".marimo-cell", has_text="def derivatives")
        cell.scroll_into_view_if_needed()
        cell.locator(".cm-content").fill(PLAIN_GRADIENT)
        view.page.keyboard.press("ControlOrMeta+Enter")
        expected = library_losses(selection=selected(content), depth=3, newton=False)
        expect(view.root.locator("[data-loss]")).to_have_text([f"{loss:.4f}" for loss in expected])
        script = view.wait().copied_python()
        expect(view.stage).to_be_in_viewport()
        assert "marimo" not in script
        assert printed_numbers(script) == view.losses()
        until(view.page, lambda: "np.full(len(y)" in copy.read_text("utf-8"))
        view.page.close()  # or it would try to reach a server that is stopping

    with serving("--edit", folder=tmp_path) as port:
        view = open_editor(port)
        assert view.losses() == pytest.approx(library_losses(depth=3, newton=False), abs=1e-4)
        view.page.close()
    assert NOTEBOOK.read_bytes() == installed


def test_edit_starts_from_a_copy_and_asks_for_its_token(tmp_path):
    with serving("--edit", folder=tmp_path) as port:
        assert (tmp_path / EDITED_COPY).read_bytes() == NOTEBOOK.read_bytes()
        assert status_of(port, "GET", "/", {}) == 303
