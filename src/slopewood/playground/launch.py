"""Serve the lecture on this machine."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

HOST = "127.0.0.1"
SHUTDOWN_SECONDS = 5
NOTEBOOK = Path(__file__).with_name("notebook.py")
STUDENT_COPY = Path("slopewood_playground.py")


def launch(port: int, open_browser: bool, edit: bool) -> int:
    """Serve the lecture until interrupted, and return an exit status.

    Parameters
    ----------
    port : int
        The port to listen on, on the loopback interface only.
    open_browser : bool
        Whether to open the page in the default browser.
    edit : bool
        Open an editable copy of the notebook, kept in the working directory.
    """
    if not (find_spec("marimo") and find_spec("anywidget")):
        return _refuse('The playground needs marimo and anywidget: pip install ".[playground]"')
    if not 1 <= port <= 65535:
        return _refuse(f"The port must be from 1 to 65535; got {port}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        return _refuse(f"Cannot listen on port {port} ({reason}). Choose another with --port.")

    if edit:
        try:
            command = ["edit", str(_student_copy()), "--skip-update-check"]
        except OSError as error:
            return _refuse(f"Cannot write {STUDENT_COPY} in this folder ({error.strerror}).")
        command += ["--config", "runtime.auto_instantiate=true"]
    else:
        command = ["run", str(NOTEBOOK), "--no-check"]
    command += ["--host", HOST, "--port", str(port), "--no-sandbox"]
    command += ["--config", "display.theme=system"]
    if not open_browser:
        command.append("--headless")
    return _serve(command)


def _student_copy() -> Path:
    """Edits go to a copy, and a copy from an earlier day is never replaced."""
    if not STUDENT_COPY.exists():
        STUDENT_COPY.write_bytes(NOTEBOOK.read_bytes())
    print(f"Editing {STUDENT_COPY.resolve()}. Delete it to start afresh.", flush=True)
    return STUDENT_COPY


def _serve(command: list[str]) -> int:
    with subprocess.Popen([sys.executable, "-m", "marimo", "--yes", *command]) as server:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return server.wait()
        except KeyboardInterrupt:
            # Only an interrupt lets marimo close its kernels cleanly. Windows cannot send one.
            server.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                server.wait(SHUTDOWN_SECONDS)
            return 0
        finally:
            server.kill()
            signal.signal(signal.SIGTERM, previous)


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
