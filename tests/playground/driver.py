"""Start the playground as a user does, and work its page. The benchmark uses this too."""

import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, nullcontext
from http.client import HTTPConnection

from playwright.sync_api import expect, sync_playwright

from slopewood.playground.settings import LineSettings, PlaneSettings

BROWSERS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
# Only a test that fails waits this long, so it allows for compiling on a slow and busy machine.
PATIENCE_MS = 180_000
expect.set_options(timeout=PATIENCE_MS)
# A canvas learns its size, and is drawn, only in the frame after it is added.
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


@contextmanager
def reserved_port():
    """A free port that the system gives to nobody else while a server starts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # only Linux lets the server bind beside the holder
            holder.close()
        yield port


@contextmanager
def serving(*flags, folder=None, port=None):
    """Run `slopewood playground`, and yield its port. It prints to output.txt in any `folder`."""
    command = [sys.executable, "-m", "slopewood", "playground", "--no-browser", *flags]
    variables = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with (
        nullcontext(port) if port else reserved_port() as port,
        open(folder / "output.txt" if folder else os.devnull, "w") as output,
        subprocess.Popen(
            [*command, f"--port={port}"], cwd=folder, env=variables, stdout=output
        ) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE_MS / 1000
            while not is_answering(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The playground did not start.")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()


def is_answering(port):
    """An open port is not enough: the command opens it briefly, to see that it is free."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


def is_listening(host, port):
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((host, port)) == 0


@contextmanager
def launched(name, **options):
    """One of `BROWSERS`. Playwright drives a stock Firefox through WebDriver BiDi."""
    if not BROWSERS[name]:
        raise RuntimeError(f"{name} is not on PATH.")
    channel = "moz-firefox" if name == "firefox" else None
    with sync_playwright() as playwright:
        browser = playwright[name].launch(
            executable_path=BROWSERS[name], channel=channel, **options
        )
        with closing(browser):
            yield browser


def until(page, condition):
    """Wait until a function returns something true, and return that."""
    deadline = time.monotonic() + PATIENCE_MS / 1000
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition was never met."
        page.wait_for_timeout(50)
    return result


def loaded(page, name="plane"):
    """A widget, once both have drawn. One that is still loading could move the other."""
    return {view: View(page, view).wait() for view in ("plane", "line")}[name]


class View:
    """One of the two widgets on a page."""

    def __init__(self, page, name="plane"):
        self.page = page
        self.name = name
        self.root = page.locator(f".slopewood[data-view={name}]")
        self.controls = {"plane": PlaneSettings, "line": LineSettings}[name].controls()
        self.alert = self.root.get_by_role("alert")
        self.about_data = self.root.locator(".about-data")
        self.stage = self.root.get_by_role("slider", name="Stage")

    def wait(self, state="ready"):
        expect(self.root).to_have_attribute("data-state", re.compile("ready|failed"))
        assert self.root.get_attribute("data-state") == state, self.alert.text_content()
        # marimo may still be hiding its cells, whose text then reads as empty and takes no focus.
        expect(self.root).to_be_visible()
        self.page.evaluate(PAINTED)
        return self

    def control(self, name):
        return self.root.locator(f"[data-setting={name}]")

    def input(self, name):
        return self.control(name).locator("input")

    def set(self, **values):
        """Work each control, and wait for the pictures."""
        for name, value in values.items():
            form, text = self.controls[name].form, self.controls[name].write(value)
            if name == "stage":
                self.stage.fill(text)
            elif form["kind"] == "slider":
                self.input(name).fill(str(form["values"].index(text)))
            elif form["kind"] == "switch":
                self.input(name).set_checked(value)
            elif form["kind"] == "choice":
                self.root.get_by_role("radio", name=form["options"][text], exact=True).check()
            else:
                self.type(name, text)
            self.wait()

    def type(self, name, text):
        """With real keys, because in Firefox `fill` does not count as a change."""
        self.input(name).select_text()
        for key in ["Backspace", *text, "Enter"]:
            self.page.keyboard.press(key)

    def press(self, label):
        self.root.get_by_role("button", name=label, exact=True).click()

    def losses(self):
        """The numbers beside the curves, in the order shown."""
        return [float(text) for text in self.root.locator("[data-loss]").all_text_contents()]

    def pixels(self, selector):
        """A hash of a canvas. Firefox's `toDataURL` differs from one tab to the next."""
        canvas = self.root.locator(selector).first
        # A fractional size is rounded up or down, depending on where the canvas lies on the page.
        canvas.evaluate("""({ parentElement: box }) => {
            const { width, height } = box.getBoundingClientRect();
            box.style.width = `${Math.floor(width)}px`;
            box.style.height = `${Math.floor(height)}px`;
        }""")
        self.page.evaluate(PAINTED)
        return canvas.evaluate("""canvas => canvas.getContext("2d")
            .getImageData(0, 0, canvas.width, canvas.height).data
            .reduce((hash, byte) => (Math.imul(hash, 31) + byte) | 0, 0)""")

    def colour_at(self, x1, x2):
        read = """(canvas, [across, down]) => [...canvas.getContext("2d")
            .getImageData(across * canvas.width, down * canvas.height, 1, 1).data].slice(0, 3)"""
        return self.map.evaluate(read, [(1.45 + x1) / 2.9, (1.45 - x2) / 2.9])

    def is_dimmed(self):
        return self.root.locator(".surface").first.evaluate(
            "s => getComputedStyle(s).opacity < 0.5"
        )

    def position(self, x1, x2):
        """Where a point of the plane lies on the map."""
        side = self.map.bounding_box()["width"]
        return {"x": side * (1.45 + x1) / 2.9, "y": side * (1.45 - x2) / 2.9}

    @property
    def map(self):
        return self.root.get_by_role("application").first

    def upload(self, content, name="mine.csv"):
        file = {"name": name, "mimeType": "text/csv", "buffer": content}
        self.root.get_by_label("Load CSV or Excel").set_input_files(file)

    def copied_python(self):
        return self._copied("Copy as Python", "Copied. The script")

    def copied_link(self, confirmation="Copied. The link"):
        return self._copied("Copy link", confirmation)

    def _copied(self, button, confirmation):
        self.press(button)
        expect(self.root.locator(".share")).to_contain_text(confirmation)
        return self.page.evaluate("navigator.clipboard.readText()")
