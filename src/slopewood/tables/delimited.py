"""Read CSV and TSV files in blocks of lines, in any of the encodings that Excel saves."""

import codecs
import csv
import gzip
import io
import math
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from charset_normalizer import from_bytes

from slopewood.errors import UsageError
from slopewood.tables.cells import Batch, Sheet, skip_rows
from slopewood.tables.headers import Rows, count_names, find_header, head_of
from slopewood.tables.options import (
    AmbiguityError,
    Assumption,
    Choice,
    Reading,
    is_encoding,
    is_separator,
)

BLOCK_BYTES = 3 * 2**20
MAX_ROW_BYTES = 2**24
_PEEK_BYTES = 2**16
_COLUMNS_PER_BLOCK = 100
_MAX_JOINED_BLOCKS = 4
_SEPARATORS = "\t;,|"  # a tie goes to the first, as commas are also found in numbers and names
_CHUNK_BYTES = 2**20
# A byte-order mark or an accented letter of UTF-8, as Windows-1252 would garble them.
_UTF8_TRACE = re.compile(rb"^\xef\xbb\xbf|\xc3[\x80-\xbf]")
_OTHER_ENCODINGS = {
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp932": "Japanese",
    "gb18030": "Chinese",
    "mac-roman": "Mac Western",
    "utf-16-le": "UTF-16",
}
_ENCODING_CHOICES = [
    Choice(f"Read it as {label}", "encoding", name) for name, label in _OTHER_ENCODINGS.items()
]


def _detect(chunk: bytes, trained: str | None) -> str:
    """The first encoding that fits. The library's own ranking can garble valid UTF-8."""
    allowed = ["utf_8", "utf_16", *filter(None, [trained]), "cp1252"]
    matches = from_bytes(
        chunk, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False
    )
    fitting = {
        codecs.lookup(name).name for match in matches for name in match.could_be_from_charset
    }
    encoding = next((name for name in allowed if codecs.lookup(name).name in fitting), None)
    if encoding is None or (encoding == "cp1252" and _UTF8_TRACE.search(chunk)):
        raise UnicodeError
    return encoding


class _Utf8File(io.RawIOBase):
    """A text file recoded as UTF-8. The first bytes beyond ASCII decide its encoding."""

    def __init__(self, file: io.BufferedIOBase, reading: Reading, notes: list[str]) -> None:
        self._file = file
        self._trained = reading.trained.encoding
        self._notes = notes
        self._decoder = codecs.getincrementaldecoder(reading.encoding or "utf_8")()
        self._is_settled = reading.encoding is not None
        self._is_recoded = self._is_settled
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            chunk = self._file.read(_CHUNK_BYTES)
            if not (self._is_settled or chunk.isascii()):
                chunk = self._complete(chunk)
                self._settle(chunk)
            if self._is_recoded:
                self._pending = memoryview(self._decoder.decode(chunk, not chunk).encode())
            else:
                self._pending = memoryview(chunk)
            if not chunk:
                break
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    def _complete(self, chunk: bytes) -> bytes:
        """Extend a chunk to a pair of ASCII bytes, so that it does not end inside a character."""
        parts = [chunk[:-2], chunk[-2:]]
        while not parts[-1].isascii():
            parts.append(self._file.read(2))
        return b"".join(parts)

    def _settle(self, chunk: bytes) -> None:
        encoding = _detect(chunk, self._trained)
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._is_settled, self._is_recoded = True, encoding != "utf_8"
        if encoding not in ("utf_8", "utf_16"):
            word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", chunk.decode(encoding))
            self._notes.append(
                Assumption(
                    f"The file is read as {encoding}, which gives text such as "
                    f"{word and word[0]!r}",
                    ". If that is garbled, pass --encoding.",
                    _ENCODING_CHOICES,
                )
            )


def _count(block: bytes, character: str) -> int:
    """Count a character. This is several times as fast as `bytes.count`."""
    return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))


def _as_bytes(part: str | bytes) -> bytes:
    return part.encode() if isinstance(part, str) else part


def _blocks(path: Path, reading: Reading, notes: list[str]) -> Iterator[bytes]:
    """Whole rows, in UTF-8."""
    file: Any
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
        file = io.BufferedReader(_Utf8File(file, reading, notes), _PEEK_BYTES)
        start = file.peek(1)
        if b"\r" in start and b"\n" not in start:
            file = io.TextIOWrapper(file, "utf-8")
        while start := _as_bytes(file.read(BLOCK_BYTES)):
            parts = [start]
            n_quotes = _count(start, '"')
            room = MAX_ROW_BYTES
            # An odd number of quotes means that a quoted cell goes on in the next line.
            while (len(parts) == 1 or n_quotes % 2) and room > 0:
                if not (line := _as_bytes(file.readline(MAX_ROW_BYTES))):
                    break
                if len(line) >= MAX_ROW_BYTES:
                    raise UsageError(f"a row is over the limit of {MAX_ROW_BYTES >> 20} MiB.")
                parts.append(line)
                n_quotes += line.count(b'"')
                room -= len(line)
            yield b"".join(parts)


def _records(block: bytes, separator: str, is_strict: bool = True) -> Any:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = io.TextIOWrapper(io.BytesIO(block), "utf-8")
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_strict)


def _head(block: bytes, separator: str) -> Rows:
    return head_of(_records(block, separator, is_strict=False))


def _choose_separator(block: bytes, wanted: Collection[str], reading: Reading) -> str:
    if (given := reading.separator) is not None:
        separator = {"tab": "\t", "\\t": "\t"}.get(given, given)
        if not is_separator(separator):
            raise UsageError(f"--separator must be one character, or tab; got {given!r}.")
        return separator

    def score(separator: str) -> tuple[int, int]:
        rows = _head(block, separator)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        return max(count_names(rows, wanted), default=0), max(widths.values(), default=0)

    scores = {mark: score(mark) for mark in _SEPARATORS if mark.encode() in block}
    best = max(scores, key=scores.__getitem__, default=",")
    n_names, n_rows = scores.get(best) or score(best)
    # R's default is a space, which is also found in text, so it must find both more names
    # and more rows of one length.
    for mark in filter(None, (reading.trained.separator, " ") if n_names < len(wanted) else ()):
        n_found, n_alike = score(mark)
        if n_found > n_names and n_alike > max(n_rows, 1):
            return mark
    return best


def _has_row_names(names: list[str], rows: Rows, first_line: bytes, first_row: int) -> bool:
    """Whether each row begins with a name that has no heading, as R's write.table makes it."""
    rows = [row for row in rows if row]
    if not rows or not all(len(row) == len(names) + 1 and row[-1].strip() for row in rows):
        return False
    firsts = [row[0] for row in rows]
    is_counted = firsts == [str(number + 1) for number in range(len(rows))]
    # A header that lacks its last name looks the same, where the first column is an identifier.
    is_identifier = re.search(r"(?i:(?:^|[\W_])(?:id|no|nr|row|index))$|[a-z]I[Dd]$", names[0])
    is_quoted = first_line.startswith(b'"') and len({*firsts}) == len(firsts)
    if is_quoted or (is_counted and not is_identifier):
        return True
    if len(rows) > 1:
        raise UsageError(
            f"from row {first_row} on, each row has {len(names) + 1} cells, but the header has "
            f"{len(names)}. Add the name that it lacks, such as one for R's row names in front, or "
            "put quotes around any cell that holds the separator."
        )
    return False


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
        """Parse with polars, or return None if the block needs checking row by row.

        polars is fast, but it pads short rows and cannot say which row is wrong.
        """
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
            raise UsageError(
                f"row {first_row + len(rows)} has a quote that is not closed at the end of its "
                f"cell ({error})."
            ) from None
        return pl.DataFrame(rows, self._schema, orient="row")

    def _check_length(self, cells: list[str], row: int) -> None:
        if any(cell.strip() for cell in cells[self._n_named :]):
            raise AmbiguityError(
                f"row {row} has {len(cells)} cells, but the header has {self._n_named}. Put quotes "
                f"around any cell that holds {self._separator!r}",
                f", or pass --skip-row {row}.",
                [skip_rows([row])],
            )
        is_short = len(cells) < self._n_named and any(cell.strip() for cell in cells)
        if is_short and not self._reading.pad_rows:
            raise AmbiguityError(
                f"row {row} has {len(cells)} of the header's {self._n_named} cells",
                f". Correct it, or pass --pad-rows or --skip-row {row}.",
                [skip_rows([row]), Choice("Read absent cells as missing", "pad_rows", True)],
            )


def _read(path: Path, wanted: Collection[str], reading: Reading, notes: list[str]) -> Iterator[Any]:
    """The names and the separator, and then the batches."""
    try:
        blocks = _blocks(path, reading, notes)
        first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
        if b"\0" in first[:2]:  # UTF-16 without its byte-order mark
            raise UnicodeError
        separator = _choose_separator(first, wanted, reading)
        head = _head(first, separator)
        n_above, names = find_header(head, wanted, reading.header)
        above = _records(first, separator, is_strict=False)
        for _ in range(n_above):
            next(above)
        start = sum(map(len, first.splitlines(keepends=True)[: above.line_num]))
        if _has_row_names(names, head[n_above:], first[start : start + 1], n_above + 1):
            notes.append(
                "The header is one cell short, so each row's first cell is taken as its name."
            )
            names = ["", *names]
        yield names, separator
        parser = _Parser(separator, names, reading)
        row = n_above + 1
        # Each batch costs time for each column, so a wide table's batches are larger.
        n_joined = min(1 + len(names) // _COLUMNS_PER_BLOCK, _MAX_JOINED_BLOCKS)
        blocks = chain([first[start:]], blocks)
        while joined := [*islice(blocks, n_joined)]:
            yield (batch := parser.parse(b"".join(joined), row))
            row += len(batch.rows)
    except UnicodeError:
        raise AmbiguityError(
            f"the file is not {reading.encoding or 'UTF-8, UTF-16 or Windows-1252'} text "
            "throughout. Save it as UTF-8",
            ", or pass --encoding with its name, such as cp1250 or utf-16-le.",
            _ENCODING_CHOICES,
        ) from None
    except (csv.Error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"the file is damaged ({error}).") from None


def open_delimited(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    """Find the separator and the header. The file is read once, so it may be a pipe."""
    if not is_encoding(reading.encoding or "utf-8"):
        raise UsageError(f"--encoding {reading.encoding!r} is not a known encoding.")
    notes: list[str] = []
    batches = _read(path, wanted, reading, notes)
    names, separator = next(batches)
    return Sheet(names, batches, separator, notes=notes)
