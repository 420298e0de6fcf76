"""What is printed: results on standard output, and everything else on standard error."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from slopewood.cli.messages import printable

MAX_RANKED = 10
_BAR_WIDTH = 24


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def log(*lines: str) -> None:
    """Print notes on what a command is doing."""
    for line in lines:
        print(printable(line), file=sys.stderr, flush=True)


def show(*lines: str) -> None:
    """Print lines of a result."""
    for line in lines:
        print(_encodable(line))


def format_number(value: float) -> str:
    """A number with about four digits."""
    if not math.isfinite(value):
        return "undefined"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e12 else f"{value:#.4g}"


def _bar(share: float) -> str:
    """A bar of a length from 0 to 1."""
    return ("█" if _encodable("█") == "█" else "#") * round(share * _BAR_WIDTH)


def show_table(title: str, heads: Sequence[str], rows: Sequence[Sequence[str]], align: str) -> None:
    """Print a result. `align` has an l or an r for each column. No text is taken as markup."""
    columns = [
        Column(Text(_encodable(head)), justify="right" if side == "r" else "left", overflow="fold")
        for head, side in zip(heads, align, strict=True)
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(Text(_encodable(cell), "cyan" if "█" in cell else "") for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(Text(f"\n{_encodable(title)}", "bold"), table, sep="\n")


def show_ranking(
    title: str, head: str, amounts: Mapping[str, float], as_text: Callable[[float], str]
) -> None:
    """Print the first of some columns, which come largest first, with bars."""
    shown = [(name, amount) for name, amount in amounts.items() if amount > 0][:MAX_RANKED]
    rows = [(name, as_text(amount), _bar(amount / shown[0][1])) for name, amount in shown]
    show_table(title, ["column", head, ""], rows, "lrl")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def show_json(result: dict[str, Any]) -> None:
    """Print a result for scripts. JSON has no NaN, so an undefined number is null."""
    print(json.dumps(_finite(result), indent=2, default=str))


@contextmanager
def progress(label: str, unit: str, is_shown: bool = True) -> Iterator[Callable[[int], None]]:
    """In a terminal, a running count of what has been done, which the yielded function adds to."""
    with Progress(
        SpinnerColumn(),
        TextColumn("{task.description}: {task.completed:,} " + unit, markup=False),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not (is_shown and sys.stderr.isatty()),
    ) as display:
        task = display.add_task(printable(label), total=None)
        yield lambda count: display.advance(task, count)
