"""CSV and TSV files, a block of lines at a time."""

import codecs
import csv
import gzip
import io
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from slopewood.cli.mistakes import Mistake
from slopewood.cli.tables.cells import Batch, Sheet
from slopewood.cli.tables.headers import Rows, count_names, find_header, head_of
from slopewood.cli.tables.options import Reading

BLOCK_BYTES = 3 * 2**20
MOST_ROW_BYTES = 2**24
_COLUMNS_PER_BLOCK = 100
_MOST_JOINED_BLOCKS = 4
_SEPARATORS = "\t;,|"  # a tie goes to the first, as commas are also found in numbers and names


def _count(block: bytes, character: str) -> int:
    """Several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _as_bytes(part: str | bytes) -> bytes:
    return part.encode() if isinstance(part, str) else part


def _blocks(path: Path, encoding: str | None) -> Iterator[bytes]:
    """Whole rows, in UTF-8."""
    file: Any
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        start = file.peek(1)
        if encoding or (b"\r" in start and b"\n" not in start):
            file = io.TextIOWrapper(file, encoding or "utf-8")
        while most := _as_bytes(file.read(BLOCK_BYTES)):
            parts = [most]
            n_quotes = _count(most, '"')
            room = MOST_ROW_BYTES
            # An odd number of quotes means that a quoted cell goes on in the next line.
            while (len(parts) == 1 or n_quotes % 2) and room > 0:
                if not (line := _as_bytes(file.readline(MOST_ROW_BYTES))):
                    break
                if len(line) >= MOST_ROW_BYTES:
                    raise Mistake(f"a row is over the limit of {MOST_ROW_BYTES >> 20} MiB.")
                parts.append(line)
                n_quotes += line.count(b'"')
                room -= len(line)
            yield b"".join(parts)


def _records(block: bytes, separator: str, is_strict: bool = True) -> Any:
    csv.field_size_limit(MOST_ROW_BYTES)
    lines = io.TextIOWrapper(io.BytesIO(block), "utf-8")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)


def _head(block: bytes, separator: str) -> Rows:
    return head_of(_records(block, separator, is_strict=False))


def _choose_separator(block: bytes, wanted: Collection[str], given: str | None) -> str:
    if given is not None:
        separator = {"tab": "\t", "\\t": "\t"}.get(given, given)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n':
            raise Mistake(f"--separator must be one character, or tab; got {given!r}.")
        return separator

    def merit(separator: str) -> tuple[int, int]:
        rows = _head(block, separator)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(count_names(rows, wanted), default=0), max(widths.values(), default=0)

    merits = {
        separator: merit(separator) for separator in _SEPARATORS if separator.encode() in block
    }
    return max(merits, key=merits.__getitem__, default=",")


class _Parser:
    """Splits blocks into cells of text."""

    def __init__(self, separator: str, names: list[str], reading: Reading) -> None:
        self._separator = separator
        self._reading = reading
        self._schema = {str(position): pl.String for position in range(len(names))}
        self._n_named = max((i + 1 for i, name in enumerate(names) if name.strip()), default=1)

    def parse(self, block: bytes, first_row: int) -> Batch:
        frame = self._parse_regular(block)
        return Batch.starting_at(
            first_row, self._check(block, first_row) if frame is None else frame
        )

    def _parse_regular(self, block: bytes) -> pl.DataFrame | None:
        """polars is fast, but it pads short rows and cannot say which row is wrong."""
        separator = self._separator
        has_quotes = b'"' in block
        if has_quotes and f'{separator} "'.encode() in block:
            return None
        header = (separator.join(self._schema) + "\n").encode()
        try:
            frame = pl.read_csv(header + block, separator=separator, schema=self._schema)
        except pl.exceptions.PolarsError:
            return None
        if any(column.count() for column in frame.get_columns()[self._n_named :]):
            return None
        if frame.to_series(-1).has_nulls():
            n_between = _count(block, separator)
            if has_quotes:
                n_inside = pl.all().str.count_matches(separator, literal=True).sum()
                n_between -= sum(frame.select(n_inside).row(0))
            if n_between != frame.height * (frame.width - 1):
                return None
        return frame

    def _check(self, block: bytes, first_row: int) -> pl.DataFrame:
        rows: list[list[str | None]] = []
        width = len(self._schema)
        try:
            for cells in _records(block, self._separator):
                row = first_row + len(rows)
                if len(cells) != self._n_named and row not in self._reading.skip_row:
                    self._check_length(cells, row)
                rows.append(
                    [cell or None for cell in cells[:width]] + [None] * (width - len(cells))
                )
        except csv.Error as error:
            raise Mistake(
                f"row {first_row + len(rows)} has a quote that is not closed at the end of its "
                f"cell ({error})."
            ) from None
        return pl.DataFrame(rows, self._schema, orient="row")

    def _check_length(self, cells: list[str], row: int) -> None:
        if any(cell.strip() for cell in cells[self._n_named :]):
            raise Mistake(
                f"row {row} has {len(cells)} cells, but the header has {self._n_named}. Put quotes "
                f"around any cell that holds {self._separator!r}, or pass --skip-row {row}."
            )
        is_short = len(cells) < self._n_named and any(cell.strip() for cell in cells)
        if is_short and not self._reading.pad_rows:
            raise Mistake(
                f"row {row} has {len(cells)} of the header's {self._n_named} cells. Correct it, or "
                f"pass --pad-rows or --skip-row {row}."
            )


def _read(path: Path, wanted: Collection[str], reading: Reading) -> Iterator[Any]:
    """The names and the separator, and then the batches."""
    try:
        blocks = _blocks(path, reading.encoding)
        first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        separator = _choose_separator(first, wanted, reading.separator)
        n_above, names = find_header(_head(first, separator), wanted, reading.header)
        yield names, separator
        above = _records(first, separator, is_strict=False)
        for _ in range(n_above):
            next(above)
        start = sum(map(len, first.splitlines(keepends=True)[: above.line_num]))
        parser = _Parser(separator, names, reading)
        row = n_above + 1
        # Each batch costs time for each column, so a wide table's batches are larger.
        n_joined = min(1 + len(names) // _COLUMNS_PER_BLOCK, _MOST_JOINED_BLOCKS)
        blocks = chain([first[start:]], blocks)
        while joined := [*islice(blocks, n_joined)]:
            yield (batch := parser.parse(b"".join(joined), row))
            row += len(batch.rows)
    except UnicodeError:
        raise Mistake(
            f"the file is not {reading.encoding or 'UTF-8'} text. Save it as UTF-8, or pass "
            "--encoding, such as cp1252 (Excel's CSV) or utf-16 (its Unicode text)."
        ) from None
    except (csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Mistake(f"the file is damaged ({error}).") from None


def open_delimited(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    """Find the separator and the header. The file is read once, so it may be a pipe."""
    try:
        "".encode(reading.encoding or "utf-8")
    except LookupError:
        raise Mistake(f"--encoding {reading.encoding!r} is not a known encoding.") from None
    batches = _read(path, wanted, reading)
    names, separator = next(batches)
    return Sheet(names, batches, separator)
