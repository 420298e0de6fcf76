"""The `slopewood` command."""

import sys
from collections.abc import Sequence
from importlib.util import find_spec

from slopewood.cli import basic
from slopewood.cli.mistakes import MISTAKES, describe
from slopewood.errors import UsageError

_TABLE_COMMANDS = ("fit", "predict", "evaluate", "explain", "check", "export")
_EXTRA = ("typer", "rich", "polars", "fastexcel", "xlsxwriter", "matplotlib", "charset_normalizer")
_INSTALL = 'pip install ".[cli]"'


def _run(arguments: list[str]) -> int:
    command = arguments[0] if arguments else None
    if command in basic.COMMANDS:
        return basic.run(arguments)
    if all(map(find_spec, _EXTRA)):
        from slopewood.cli import app

        return app.run(arguments)
    if command in _TABLE_COMMANDS:
        raise UsageError(f"{command} needs the cli extra: {_INSTALL}")
    return basic.run(arguments or ["--help"], f"For {', '.join(_TABLE_COMMANDS)}: {_INSTALL}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    try:
        return _run(list(sys.argv[1:] if argv is None else argv))
    except MISTAKES as error:
        print(f"slopewood: {describe(error)}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
