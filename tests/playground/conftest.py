import os

import pytest
from playground import driver


@pytest.fixture(scope="session")
def port():
    with driver.serving() as port:
        yield port


# Playwright keeps an event loop running, which must not outlast these tests.
@pytest.fixture(scope="module")
def browser():
    if not driver.CHROMIUM and not os.environ.get("CI"):
        pytest.skip("Chromium is not on PATH.")
    with driver.chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Open an address. Any script error, or any request to another machine, fails the test."""
    contexts, errors, requests = [], [], []

    def open_page(address, width=1440, before=None, **options):
        context = browser.new_context(
            viewport={"width": width, "height": 1300},
            permissions=["clipboard-read", "clipboard-write"],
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
    assert errors == []
    local = ("http://127.0.0.1:", "ws://127.0.0.1:", "file:", "blob:", "data:")
    assert [url for url in requests if not url.startswith(local)] == []


@pytest.fixture
def visit(open_page, port):
    """Open the lecture with a query, and return one of its widgets once both have drawn."""

    def visit(query="", view="plane", **options):
        page = open_page(f"http://127.0.0.1:{port}/?{query}", **options)
        # A widget that is still loading would move the other from under the mouse.
        views = {name: driver.View(page, name).wait() for name in ("plane", "line")}
        return views[view]

    return visit
