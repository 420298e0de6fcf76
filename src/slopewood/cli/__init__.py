"""The `slopewood` command."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from slopewood.cli.messages import describe
from slopewood.cli.parser import parse
from slopewood.errors import ClusterError, DeviceError, InputError


@contextmanager
def _interrupting_on_sigterm() -> Iterator[None]:
    """Treat SIGTERM like Ctrl-C, so that half-written files are removed."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main else None
    try:
        yield
    finally:
        if previous is not None:
            signal.signal(signal.SIGTERM, previous)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        command = parse(sys.argv[1:] if argv is None else argv)
        with _interrupting_on_sigterm(), warnings.catch_warnings(record=True) as caught:
            status = command()
    except (InputError, ClusterError, DeviceError, OSError) as error:
        print(f"slopewood: {describe(error)}", file=sys.stderr)
        return 2
    except SystemExit as stop:  # argparse has printed the help or the version
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return 130
    # Warnings come last, where they are not lost among the other output.
    for line in dict.fromkeys(describe(warning.message) for warning in caught):
        print(f"Warning: {line}", file=sys.stderr)
    return status or 0
