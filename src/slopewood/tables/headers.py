"""Find a table's header row, and match the names that a user gives to its columns."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice

from slopewood.errors import UsageError
from slopewood.tables.cells import MISSING, MISSING_UNLESS_TEXT
from slopewood.tables.options import AmbiguityError, Choice

_HEAD_ROWS = 100
_HEAD_CELLS = 20_000
_NUMBER = re.compile(r"[-+(−$€£¥ ]*[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?[)%€ ]*")
Rows = Sequence[Sequence[str]]


def _key(name: str) -> str:
    return re.sub(r"[\s_.()\[\]\ufeff]|\b-\b", "", unicodedata.normalize("NFKC", name).casefold())


def head_of(rows: Iterable[Sequence[str]]) -> Rows:
    """The rows among which the header is looked for."""
    head = []
    n_cells = 0
    for row in islice(rows, _HEAD_ROWS):
        head.append(row)
        n_cells += _n_filled(row)
        if n_cells > _HEAD_CELLS:
            break
    return head


def _n_filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def count_names(rows: Rows, wanted: Collection[str]) -> list[int]:
    """How many of the wanted names each row has."""
    keys = {_key(name) for name in wanted}
    return [len(keys.intersection(map(_key, row))) for row in rows]


def find_header(rows: Rows, wanted: Collection[str], given: int | None) -> tuple[int, list[str]]:
    """How many rows come before the data, and the names. Rows above the names are a title."""
    filled = [*map(_n_filled, rows)]
    if not any(filled):
        raise UsageError("the table is empty.")
    if given == 0:
        return 0, [f"x{position}" for position in range(len(rows[filled.index(max(filled))]))]
    if given is not None:
        if not 0 < given <= len(rows):
            raise UsageError(f"--header must be 0 or a row up to {len(rows)}; got {given}.")
        return given, list(rows[given - 1])
    counts = count_names(rows, wanted)
    if not any(counts):
        index = next(
            i for i, n_cells in enumerate(filled) if n_cells >= max(filled) - 1 and n_cells
        )
        _refuse_data(rows, index, is_named=False)
        # A title can fill as many cells as the header. The header is then the last row of words.
        while filled[index + 1 : index + 2] >= [filled[index]] and _heads_numbers(rows, index + 1):
            index += 1
        return index + 1, list(rows[index])
    index = max(range(len(rows)), key=lambda i: (counts[i] > max(counts) / 2, filled[i] > 1, -i))
    # A line of export details, such as "Target, price", may have a wanted name too.
    matching = [i for i in range(index, len(rows)) if counts[i] >= counts[index]]
    fullest = max(matching, key=filled.__getitem__)
    if filled[fullest] > filled[index] + 1:
        index = fullest
    if counts[index] == 1:
        _refuse_data(rows, index, is_named=True)
    is_doubtful = counts[index] == 1 < filled[index] <= max(filled[:index], default=0)
    if is_doubtful and not _heads_numbers(rows, index):
        raise AmbiguityError(
            f"row {index + 1} seems to hold the column names, but a row above it is as full",
            f". Pass --header {index + 1} if it does, or else check the name of the column.",
            [_header_in(index + 1)],
        )
    return index + 1, list(rows[index])


def _header_in(row: int) -> Choice:
    return Choice(f"Row {row} holds the names", "header", row)


def _columns_below(rows: Rows, index: int) -> Iterator[tuple[str, list[str]]]:
    """Each filled cell of a row, with the filled cells below it."""
    gaps = {*MISSING, *MISSING_UNLESS_TEXT}
    for position, cell in enumerate(rows[index]):
        below = (row[position].strip() for row in rows[index + 1 :] if position < len(row))
        if cell.strip().lower() not in gaps:
            yield cell.strip(), [other for other in below if other.lower() not in gaps]


def _are_numbers(cells: Sequence[str]) -> bool:
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) > len(cells)


def _heads_numbers(rows: Rows, index: int) -> bool:
    """Whether a row looks like a header: words that do not recur below, some above numbers."""
    columns = [*_columns_below(rows, index)]
    names = {name for name, below in columns if not (_NUMBER.fullmatch(name) or name in below)}
    has_numbers = any(_are_numbers(below) for _, below in columns)
    return has_numbers and len(names) == _n_filled(rows[index])


def _refuse_data(rows: Rows, index: int, is_named: bool) -> None:
    """Refuse a header that is like the rows below. `is_named` is whether it has a wanted name."""
    columns = [*_columns_below(rows, index)]
    numbers = [cell for cell, _ in columns if _NUMBER.fullmatch(cell)]
    words = [(cell, below) for cell, below in columns if not _NUMBER.fullmatch(cell)]
    is_positions = numbers == [str(position) for position in range(len(numbers))]
    if (
        not numbers
        or (is_positions and not words)
        or any(_are_numbers(below) for _, below in words)
    ):
        return
    # Years can be names too, but then the words beside them do not recur.
    recurs = any(cell in below for cell, below in words)
    if recurs or not (is_named or (words and all(map(str.isdecimal, numbers)))):
        raise AmbiguityError(
            f"row {index + 1} holds data, such as {numbers[0]!r:.30}, so the table has no column "
            "names. Add a row of names",
            ", or pass --header 0 to call the columns x0, x1 and so on.",
            [Choice("Call the columns x0, x1 and so on", "header", 0), _header_in(index + 1)],
        )


def find_columns(names: Sequence[str], wanted: Sequence[str], role: str) -> list[int]:
    """Each name's position. Without an exact match, spaces, case and punctuation are ignored."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    taken = set(wanted)
    for position, name in enumerate(names):
        exact.setdefault(name, []).append(position)
        if name not in taken:
            loose.setdefault(_key(name), []).append(position)
    found = {name: exact.get(name) or loose.get(_key(name), []) for name in wanted}
    owners: dict[int, str] = {}
    for name, positions in found.items():
        if len(positions) > 1:
            numbers = " and ".join(str(position + 1) for position in positions[:2])
            raise UsageError(f"columns {numbers} are both named {name!r}; rename one.")
        if positions and owners.setdefault(positions[0], name) != name:
            raise UsageError(
                f"column {names[positions[0]]!r} could be {owners[positions[0]]!r} or {name!r}."
            )
    if absent := [name for name, positions in found.items() if not positions]:
        raise UsageError(f"no column is named {_list(absent)} ({role}). {_hint(absent[0], names)}")
    return [found[name][0] for name in wanted]


def _list(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5:,} more" if len(names) > 5 else ""
    return ", ".join(f"{name!r:.60}" for name in names[:5]) + more


def _hint(name: str, names: Sequence[str]) -> str:
    if close := difflib.get_close_matches(name, names, n=1, cutoff=0.7):
        return f"Did you mean {close[0]!r}?"
    return f"The table has {_list(names)}."
