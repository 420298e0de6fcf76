import re
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from playground.driver import View, is_listening, serving
from playground.oracle import library_losses, printed_numbers
from playwright.sync_api import expect

from slopewood.playground.launch import NOTEBOOK, STUDENT_COPY, launch

PLAIN_GRADIENT = "def derivatives(y, margin, newton): return sigmoid(margin) - y, np.ones_like(y)"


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


def test_edit_runs_the_students_own_copy_and_their_changes_reach_the_page(open_page, tmp_path):
    installed = NOTEBOOK.read_bytes()
    with serving("--edit", folder=tmp_path):
        assert (tmp_path / STUDENT_COPY).read_bytes() == installed
    edited = installed.replace(b"max_depth=depth,", b"max_depth=depth + 1,")
    (tmp_path / STUDENT_COPY).write_bytes(edited)

    with serving("--edit", folder=tmp_path) as port:
        token = re.search(r"access_token=\S+", (tmp_path / "output.txt").read_text())[0]
        view = View(open_page(f"http://127.0.0.1:{port}/?{token}")).wait()

        expect(view.alert).to_be_empty()
        assert view.losses() == pytest.approx(library_losses(depth=3), abs=1e-4)
        assert printed_numbers(view.copied_python()) == view.losses()

        # marimo builds a cell's editor only once the cell is near the window.
        cell = view.page.locator(".marimo-cell", has_text="def derivatives")
        cell.scroll_into_view_if_needed()
        cell.locator(".cm-content").fill(PLAIN_GRADIENT)
        view.page.keyboard.press("ControlOrMeta+Enter")
        expected = [f"{loss:.4f}" for loss in library_losses(depth=3, newton=False)]
        expect(view.root.locator("[data-loss]")).to_have_text(expected)
        view.page.close()  # or it would try to reach a server that is stopping
    assert NOTEBOOK.read_bytes() == installed
