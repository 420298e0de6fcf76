"""Start the playground as a user does, and work its page. The benchmark uses this too."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from slopewood.playground.settings import LineSettings, PlaneSettings

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FIRST_RUN_MS = 180_000  # Allows for compiling the kernels on a slow machine.


@contextmanager
def serving(*flags, folder=None, environment=None):
    """Run `slopewood playground`, and yield its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = "import sys; from slopewood.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "playground", "--no-browser", f"--port={port}"]
    variables = {**os.environ, "PYTHONUNBUFFERED": "1", **(environment or {})}
    output = open(folder / "output.txt", "w") if folder else subprocess.DEVNULL  # noqa: SIM115
    with subprocess.Popen([*command, *flags], cwd=folder, env=variables, stdout=output) as server:
        try:
            deadline = time.monotonic() + 60
            while not is_listening("127.0.0.1", port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The playground did not start.")
                time.sleep(0.1)
            yield port
        finally:
            server.terminate()
            if folder:
                output.close()


def is_listening(host, port):
    with socket.socket() as client:
        client.settimeout(1)
        return client.connect_ex((host, port)) == 0


@contextmanager
def chromium():
    if not CHROMIUM:
        raise RuntimeError("Chromium is not on PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


class View:
    """One of the two widgets on a page."""

    def __init__(self, page, name="plane"):
        self.page = page
        self.root = page.locator(f".slopewood[data-view={name}]")
        self.controls = {"plane": PlaneSettings, "line": LineSettings}[name].controls()
        self.alert = self.root.get_by_role("alert")
        self.stage = self.root.get_by_role("slider", name="Stage")

    def wait(self, state="ready"):
        expect(self.root).not_to_have_attribute("data-state", "opening", timeout=FIRST_RUN_MS)
        expect(self.root).not_to_have_attribute("data-state", "busy", timeout=FIRST_RUN_MS)
        assert self.root.get_attribute("data-state") == state, self.alert.text_content()
        return self

    def input(self, name):
        return self.root.locator(f"[data-setting={name}] input")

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
                self.input(name).fill(text)
                self.input(name).press("Enter")
            self.wait()

    def press(self, label):
        self.root.get_by_role("button", name=label, exact=True).click()

    def losses(self):
        """The numbers beside the curves, in the order shown."""
        return [float(text) for text in self.root.locator("[data-loss]").all_text_contents()]

    def pixels(self, selector):
        return self.root.locator(selector).first.evaluate("canvas => canvas.toDataURL()")

    def position(self, x1, x2):
        """Where a point of the plane lies on the map."""
        side = self.map.bounding_box()["width"]
        return {"x": side * (1.45 + x1) / 2.9, "y": side * (1.45 - x2) / 2.9}

    @property
    def map(self):
        return self.root.get_by_role("application").first

    def upload(self, content):
        file = {"name": "mine.csv", "mimeType": "text/csv", "buffer": content}
        self.root.get_by_label("Load your own CSV").set_input_files(file)

    def copied_python(self):
        self.press("Copy as Python")
        expect(self.root.locator(".share")).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")
