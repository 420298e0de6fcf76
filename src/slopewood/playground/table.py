"""A student's CSV file, as two columns of coordinates and one of classes."""

import csv
import io
import math
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood.playground.controls import InputError, quote

MOST_BYTES = 2_000_000
FEWEST_ROWS, MOST_ROWS = 12, 3_000
MOST_COLUMNS = 200
VALIDATION_SHARE = 1 / 3
SEPARATORS = ",;\t|"
MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}

NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[,.]\d{3}")


@dataclass(frozen=True)
class Selection:
    """The complete rows of three columns. `X` is scaled so that each column spans [-1, 1]."""

    names: list[str]
    classes: list[str]
    ranges: list[list[float]]
    X: np.ndarray
    y: np.ndarray
    notes: list[str]

    def split(self, seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Training and validation rows."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        valid, train = np.split(order, [round(len(order) * VALIDATION_SHARE)])
        return [(self.X[rows], self.y[rows]) for rows in (train, valid)]

    def summary(self) -> dict[str, Any]:
        """What the page says about the data."""
        return {key: getattr(self, key) for key in ("names", "classes", "ranges", "notes")}


@dataclass(frozen=True)
class Table:
    """Cells as text. `rows` is keyed by line number, for messages."""

    names: list[str]
    rows: dict[int, list[str]]
    notes: list[str]

    def first_choice(self) -> list[int]:
        """Columns to start with. A poor choice is kept, so that `select` can say what is wrong."""
        columns = range(len(self.names))
        distinct = [set(self._cells(column).values()) for column in columns]
        label = max(
            columns, key=lambda each: (len(distinct[each]) == 2, bool(distinct[each]), each)
        )

        def unsuitability(column: int) -> tuple[bool, bool]:
            cells = list(self._cells(column).values())
            n_numbers = sum(_is_number(cell) for cell in cells)
            counts_rows = any(cells == [str(i + k) for i in range(len(cells))] for k in (0, 1))
            return 2 * n_numbers <= len(cells), counts_rows

        across, up = sorted((each for each in columns if each != label), key=unsuitability)[:2]
        return [across, up, label]

    def select(self, across: int, up: int, label: int) -> Selection:
        """Read three columns, leaving out the rows where one of them is empty."""
        if len({across, up, label}) < 3:
            raise InputError("Choose three different columns.")
        xs, ys, labels = self._numbers(across), self._numbers(up), self._cells(label)
        lines = [line for line in labels if line in xs and line in ys]
        if len(lines) < FEWEST_ROWS:
            chosen = ", ".join(quote(self.names[column]) for column in (across, up, label))
            raise InputError(
                f"At least {FEWEST_ROWS} complete rows are needed; {chosen} have {len(lines)}."
            )
        classes = sorted({labels[line] for line in lines})
        if len(classes) != 2:
            raise InputError(
                f"The class column {quote(self.names[label])} must hold exactly two values; it "
                f"holds {len(classes)}: {', '.join(map(quote, classes[:4]))}"
                + (" and more." if len(classes) > 4 else ".")
            )
        X = np.array([[xs[line], ys[line]] for line in lines])
        low, high = X.min(axis=0), X.max(axis=0)
        for column, is_constant in zip((across, up), low == high, strict=True):
            if is_constant:
                raise InputError(f"Column {quote(self.names[column])} holds only one value.")
        notes = [*self.notes, *self._doubts(across), *self._doubts(up)]
        if n_dropped := len(self.rows) - len(lines):
            notes.append(f"Left out {n_dropped} of {len(self.rows)} rows for missing values.")
        return Selection(
            names=[self.names[column] for column in (across, up, label)],
            classes=classes,
            ranges=np.column_stack([low, high]).tolist(),
            # Halving first keeps the widest finite ranges from overflowing.
            X=(X / 2 - low / 2) / (high / 2 - low / 2) * 2 - 1,
            y=np.array([classes.index(labels[line]) for line in lines], dtype=float),
            notes=notes,
        )

    def _cells(self, column: int) -> dict[int, str]:
        cells = {line: row[column] for line, row in self.rows.items()}
        return {line: cell for line, cell in cells.items() if cell.lower() not in MISSING}

    def _numbers(self, column: int) -> dict[int, float]:
        doubtful = "." if self._has_decimal_commas() else ","
        numbers = {}
        for line, cell in self._cells(column).items():
            where = f"Line {line}, column {quote(self.names[column])}: {quote(cell)}"
            if not _is_number(cell) or math.isinf(float(_plain(cell))):
                raise InputError(f"{where} is not a plain number, such as -1234.5.")
            if doubtful in cell:
                raise InputError(
                    f"{where} has a “{doubtful}” that could mark decimals or thousands. "
                    "Save the file with one decimal mark and no thousands separator."
                )
            numbers[line] = float(_plain(cell))
        return numbers

    def _doubts(self, column: int) -> list[str]:
        """Say how "1.234" was read, where nothing in its column settles it."""
        marked = [cell for cell in self._cells(column).values() if "." in cell]
        if not marked or not all(COULD_BE_THOUSANDS.fullmatch(cell) for cell in marked):
            return []
        return [
            f"In {quote(self.names[column])}, the point in {quote(marked[0])} is read as a decimal "
            "mark. If it marks thousands, save the file without it."
        ]

    def _has_decimal_commas(self) -> bool:
        return any(
            "," in cell and _is_number(cell) and not COULD_BE_THOUSANDS.fullmatch(cell)
            for row in self.rows.values()
            for cell in row
        )


def read_table(content: bytes) -> Table:
    """Parse a UTF-8 file whose header names at least three columns."""
    if len(content) > MOST_BYTES:
        raise InputError(f"The file is over the limit of {MOST_BYTES / 1e6:g} MB.")
    try:
        text = unicodedata.normalize("NFC", content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError("The file is not UTF-8 text. Save it as “CSV UTF-8”.") from None
    lines = io.StringIO(text, newline=None).readlines()
    n_above = next((i for i, line in enumerate(lines) if _could_be_header(line)), None)
    if n_above is None:
        raise InputError(
            "The file needs at least three columns, two of numbers and one of classes, "
            "with commas, semicolons or tabs between them."
        )
    rows = _parse(lines, n_above)
    header_line = min(rows)
    names = rows.pop(header_line)
    _check_header(names, header_line)
    _pad_rows(rows, names, header_line)
    has_title = any(line.strip() for line in lines[:n_above])
    return Table(
        names=[name or f"column {i + 1}" for i, name in enumerate(names)],
        rows=rows,
        notes=[f"Read from the header on line {header_line} onward."] if has_title else [],
    )


def _check_header(names: list[str], line: int) -> None:
    if len(names) < 3:
        raise InputError(f"Line {line} should name three columns; it names {len(names)}.")
    if len(names) > MOST_COLUMNS:
        raise InputError(f"The file is over the limit of {MOST_COLUMNS} columns.")
    if sum(_is_number(name) for name in names) > len(names) / 2:
        raise InputError(f"Line {line} holds numbers. Add a header that names the columns.")


def _pad_rows(rows: dict[int, list[str]], names: list[str], header_line: int) -> None:
    """A row may differ from the header in length only by empty cells."""
    for line, row in rows.items():
        if any(names[len(row) :]) or any(row[len(names) :]):
            raise InputError(
                f"Line {line} has {len(row)} cells, but the header on line {header_line} "
                f"has {len(names)}."
            )
        row += [""] * (len(names) - len(row))


def _could_be_header(line: str) -> bool:
    """A title or a comment above the table has fewer than three cells, or starts with "# "."""
    cells = re.split(f"[{SEPARATORS}]", line)
    return sum(bool(cell.strip('" \n')) for cell in cells) >= 3 and not line.startswith("# ")


def _parse(lines: list[str], n_above: int) -> dict[int, list[str]]:
    """The rows that are not blank, by line number, the header included."""
    rows: dict[int, list[str]] = {}
    line = n_above
    try:
        # The start of the header is enough, and Sniffer is slow on long text.
        separator = csv.Sniffer().sniff(lines[n_above][:1000], SEPARATORS).delimiter
        reader = csv.reader(lines[n_above:], delimiter=separator, skipinitialspace=True)
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                rows[line + 1] = cells
            if len(rows) > MOST_ROWS + 1:
                raise InputError(f"The file is over the limit of {MOST_ROWS:,} rows.")
            line = n_above + reader.line_num
    except csv.Error as error:
        raise InputError(f"Line {line + 1} cannot be read as CSV: {error}.") from None
    return rows


def _is_number(cell: str) -> bool:
    return bool(NUMBER.fullmatch(_plain(cell)))


def _plain(cell: str) -> str:
    return cell.replace("−", "-").replace(",", ".")
