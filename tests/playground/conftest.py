import os
import re

import pytest
from playground import driver


@pytest.fixture(scope="session")
def port():
    with driver.serving() as port:
        yield port


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


# Playwright keeps an event loop running, which must not outlast these tests.
@pytest.fixture(scope="module", params=driver.BROWSERS)
def browser(request, downloads):
    if not driver.BROWSERS[request.param] and not os.environ.get("CI"):
        pytest.skip(f"{request.param} is not on PATH.")
    with driver.launched(request.param, downloads_path=downloads) as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Open an address. Any script error, or any request to another machine, fails the test."""
    contexts, errors, requests = [], [], []

    def open_page(address, size=(1440, 1300), before=None, **options):
        is_chromium = browser.browser_type.name == "chromium"
        context = browser.new_context(
            viewport=dict(zip(["width", "height"], size, strict=True)),
            permissions=["clipboard-read", "clipboard-write"] if is_chromium else [],
            **options,
        )
        contexts.append(context)
        context.set_default_timeout(driver.PATIENCE_MS)
        context.on("request", lambda request: requests.append(request.url))
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("websocket", lambda socket: requests.append(socket.url))
        if before:
            before(page)
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    # Firefox also reports the connections that fail while a test has the server stopped.
    assert [e for e in errors if not re.search(r"connection to .*ws://", e.message)] == []
    local = ("http://127.0.0.1:", "ws://127.0.0.1:", "http://localhost:", "file:", "blob:", "data:")
    assert [url for url in requests if not url.startswith(local)] == []


@pytest.fixture
def visit(open_page, port):
    """Open the lecture with a query, and return one of its widgets once both have drawn."""

    def visit(query="", view="plane", **options):
        return driver.loaded(open_page(f"http://127.0.0.1:{port}/?{query}", **options), view)

    return visit


@pytest.fixture
def save(open_page, downloads, tmp_path):
    """Save a view as HTML, and open the file with the network off."""

    def save(view):
        earlier = {*downloads.iterdir()}

        def finished():
            # Firefox reports no event for this download, so the folder is watched.
            files = {*downloads.iterdir()} - earlier
            files = [file for file in files if file.suffix not in (".part", ".crdownload")]
            return [file for file in files if file.read_bytes().endswith(b"</html>\n")]

        view.press("Save as HTML")
        (file,) = driver.until(view.page, finished)
        path = tmp_path / f"{len(earlier)}.html"
        path.write_bytes(file.read_bytes())
        return driver.View(open_page(path.as_uri(), offline=True), view.name).wait()

    return save
