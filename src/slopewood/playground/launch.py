"""Start the lecture's server, or the editor on a copy of the lecture."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

HOST = "127.0.0.1"
NOTEBOOK = Path(__file__).with_name("notebook.py")
EDITED_COPY = Path("slopewood_playground.py")
_SHUTDOWN_SECONDS = 5
_EXTRA = ("marimo", "anywidget", "polars", "fastexcel", "xlsxwriter", "charset_normalizer")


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
    if not all(map(find_spec, _EXTRA)):
        return _refuse('The playground needs more packages: pip install ".[playground]"')
    if not 1 <= port <= 65535:
        return _refuse(f"The port must be from 1 to 65535; got {port}.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        return _refuse(f"Cannot listen on port {port} ({reason}). Choose another with --port.")

    if edit:
        return _edit(port, open_browser)
    from slopewood.playground.server import serve

    serve(HOST, port, open_browser)


def _edit(port: int, open_browser: bool) -> int:
    """Run marimo's editor, which asks for a token. An earlier copy is never replaced."""
    try:
        if not EDITED_COPY.exists():
            EDITED_COPY.write_bytes(NOTEBOOK.read_bytes())
    except OSError as error:
        return _refuse(f"Cannot write {EDITED_COPY} in this folder ({error.strerror}).")
    print(f"Editing {EDITED_COPY.resolve()}. Delete it to start afresh.", flush=True)
    # marimo's editor never saves a path that begins with /tmp/. Two slashes name the same folder.
    path = re.sub("^/tmp/", "//tmp/", str(EDITED_COPY.resolve()))
    command = [sys.executable, "-m", "marimo", "--yes", "edit", path]
    command += ["--host", HOST, "--port", str(port), "--no-sandbox", "--skip-update-check"]
    command += ["--config", "runtime.auto_instantiate=true", "--config", "display.theme=system"]
    if not open_browser:
        command.append("--headless")
    with subprocess.Popen(command) as editor:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return editor.wait()
        except KeyboardInterrupt:
            # Only an interrupt lets marimo close its kernels cleanly. Windows cannot send one.
            editor.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                editor.wait(_SHUTDOWN_SECONDS)
            return 0
        finally:
            editor.kill()
            signal.signal(signal.SIGTERM, previous)


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 1
