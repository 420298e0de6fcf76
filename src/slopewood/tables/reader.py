"""Read a table in any format: whole for training, or in batches for a fitted model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path

import polars as pl

from slopewood.data import streaming
from slopewood.data.streaming import PARQUET_SUFFIXES
from slopewood.errors import UsageError
from slopewood.model.schema import Column, ColumnKind
from slopewood.tables.cells import Batch, Cells, Sheet
from slopewood.tables.columns import CategoryParser, ColumnParsers, Convert
from slopewood.tables.delimited import open_delimited
from slopewood.tables.headers import find_columns
from slopewood.tables.options import Reading, flag_of
from slopewood.tables.totals import TotalsCheck, check_units_row

_LAYOUT_FLAGS = {"separator", "encoding", "pad_rows", "header", "sheet"}


def _batches(stream: streaming.Stream) -> Iterator[Batch]:
    row = 1
    for frame in streaming.batches_of(stream, streaming.BATCH_CELLS):
        yield Batch.starting_at(row, frame)
        row += frame.height


def _open_parquet(path: Path) -> Sheet:
    stream = streaming.open_parquet(path)
    is_streamed = path.is_dir() or stream.is_large
    return Sheet(
        stream.columns, _batches(stream), is_typed=True, stream=stream if is_streamed else None
    )


def _refuse_flags(reading: Reading, unused: Collection[str], form: str) -> None:
    for field in fields(reading):
        if field.name in unused and getattr(reading, field.name) is not field.default:
            raise UsageError(f"{flag_of(field.name)} has no meaning for {form}.")


def _open(path: Path, wanted: Collection[str], reading: Reading) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in PARQUET_SUFFIXES or path.is_dir():
        _refuse_flags(reading, _LAYOUT_FLAGS, "Parquet")
        return _open_parquet(path)
    if suffix in (".xlsx", ".xlsm"):
        from slopewood.tables.workbook import open_workbook

        _refuse_flags(reading, _LAYOUT_FLAGS - {"header", "sheet"}, "a workbook")
        return open_workbook(path, wanted, reading)
    if suffix in (".xls", ".xlsb", ".ods", ".json", ".jsonl", ".feather", ".zip", ".slope"):
        raise UsageError(f"a table must be CSV, TSV, Parquet or xlsx, not {suffix}.")
    _refuse_flags(reading, {"sheet"}, "a text file")
    return open_delimited(path, wanted, reading)


def _text_beside(raw: Batch, read: Mapping[int, pl.Series]) -> list[pl.Series]:
    """The cells of the columns that have not been `read` as numbers or dates."""
    return [
        cells.alias("")
        for position, cells in enumerate(raw.frame)
        if position not in read or read[position].dtype == pl.String
    ]


@dataclass(frozen=True)
class Trained:
    """Where a file has one of a model's columns, and what it held in training."""

    position: int
    column: Column
    size: float = 0.0  # the largest of its numbers, if that is known


@dataclass(frozen=True)
class Converted:
    """Columns as the library takes them, beside the cells that they were read from."""

    frame: pl.DataFrame
    raw: Batch


class Reader:
    """One pass through a file. The `wanted` names show which row is the header."""

    def __init__(self, path: Path, wanted: Collection[str], reading: Reading) -> None:
        self._path = path
        self._reading = reading
        self._n_empty = 0
        self._unfilled: list[str] = []
        self._converters: dict[str, Convert] = {}
        with self.naming_file():
            self._sheet = _open(path, wanted, reading)
            self._batches = self._filled_batches()
            if (head := next(self._batches, None)) is None:
                raise UsageError("the table has column names, but no rows.")
            self.meanings = ColumnParsers(self._sheet, head, reading)
        self.head = head
        self.is_typed = self._sheet.is_typed
        self.lazy = self._sheet.stream  # None unless the table is too large to hold, or a folder
        self.names = [name if self.is_typed else name.strip() for name in self._sheet.names]

    @contextmanager
    def naming_file(self) -> Iterator[None]:
        """Put the file's name in front of an error's message."""
        try:
            yield
        except UsageError as error:
            error.args = (f"{self._path}: {error}",)
            raise

    def find(self, wanted: Sequence[str], role: str) -> list[int]:
        """The positions of some columns; `role` says why they are needed."""
        with self.naming_file():
            return find_columns(self.names, wanted, role)

    def notes(self) -> list[str]:
        """What the user should know about the rows that have been read."""
        notes = [f"Empty rows skipped: {self._n_empty:,}."] if self._n_empty else []
        notes += [f"Column {name!r} is missing in every row." for name in self._unfilled[:5]]
        return self._sheet.notes + notes + self.meanings.notes

    def _filled_batches(self) -> Iterator[Batch]:
        unseen = set(self._reading.skip_row)
        for batch in self._sheet.batches:
            if unseen:
                is_skipped = batch.rows.is_in([*unseen])
                unseen -= set(batch.rows.filter(is_skipped))
                batch = batch.where(~is_skipped)
            if not self._sheet.is_typed:
                is_empty = pl.all().str.strip_chars().fill_null("") == ""
                if batch.frame[:, :1].select(is_empty).to_series().any():
                    is_filled = ~batch.frame.select(pl.all_horizontal(is_empty)).to_series()
                    self._n_empty += int((~is_filled).sum())
                    batch = batch.where(is_filled)
            if len(batch.rows):
                yield batch
        if unseen:
            raise UsageError(f"--skip-row {min(unseen)} is not one of the rows of data.")

    def _marking_last(self) -> Iterator[tuple[Batch, bool]]:
        batch: Batch | None = self.head
        while batch is not None:
            following = next(self._batches, None)
            yield batch, following is None
            batch = following

    def cells(self, batch: Batch, position: int, place: int | None = None) -> Cells:
        """One of the file's columns, which a batch may have at another `place`."""
        name = self.names[position]
        place = position if place is None else place
        values = batch.frame.to_series(place).alias("")  # polars reads some names as patterns
        if values.dtype.is_nested() or values.dtype == pl.Binary:
            raise UsageError(
                f"column {name!r} is of type {values.dtype}; it must hold numbers, text or dates."
            )
        return Cells(
            name, values.cast(pl.Float64) if values.dtype.is_decimal() else values, batch.rows
        )

    def read_raw(self) -> Batch:
        """Every row, for training."""
        with self.naming_file():
            batches = [batch for batch, _ in self._marking_last()]
            frame = pl.concat(batch.frame for batch in batches)
            whole = Batch(frame, pl.concat([batch.rows for batch in batches], rechunk=True))
            if not self.is_typed:
                TotalsCheck(self._reading).check_last_label(whole)
        return whole

    def learn(
        self, raw: Batch, positions: Sequence[int], forced: Mapping[int, ColumnKind]
    ) -> pl.DataFrame:
        """Some columns of `read_raw`, as the `forced` kinds or those that their cells suggest."""
        learned = self._learn(raw, positions, forced)
        return pl.DataFrame({values.name: values for values in learned})

    def learn_as(
        self, raw: Batch, numbers: Sequence[int], categories: Sequence[int]
    ) -> list[pl.Series]:
        """Some columns of `read_raw` as numbers, followed by some as categories."""
        kinds = dict.fromkeys(numbers, ColumnKind.NUMBERS)
        kinds |= dict.fromkeys(categories, ColumnKind.CATEGORIES)
        return self._learn(raw, [*kinds], kinds)

    def _learn(
        self, raw: Batch, positions: Sequence[int], forced: Mapping[int, ColumnKind]
    ) -> list[pl.Series]:
        learned = {i: self.meanings.learn(self.cells(raw, i), forced.get(i)) for i in positions}
        columns = [values.alias(self.names[i]) for i, values in learned.items()]
        if not self.is_typed:
            frame = pl.DataFrame({values.name: values for values in columns})
            text = _text_beside(raw, learned)
            TotalsCheck(self._reading).check(text, Batch(frame, raw.rows), is_last=True)
        return columns

    def stream(self, columns: Mapping[str, Trained]) -> Iterator[Converted]:
        """Batches in which each name's column is read as it was in training."""
        used = [trained.position for trained in columns.values()]
        known = {label for trained in columns.values() for label in trained.column.categories}
        totals = TotalsCheck(self._reading, known)
        self._unfilled = [
            name for name in columns if columns[name].column.kind is not ColumnKind.NOTHING
        ]
        with self.naming_file():
            if not self.is_typed:
                check_units_row(self.head, self.names, used, self._reading)
            for batch, is_last in self._marking_last():
                if is_last and not self.is_typed:
                    totals.check_last_label(batch)
                frame = pl.DataFrame(
                    {name: self._convert(name, batch, columns[name]) for name in columns}
                )
                self._unfilled = [name for name in self._unfilled if not frame[name].count()]
                if not self.is_typed:
                    text = _text_beside(batch, dict(zip(used, frame, strict=True)))
                    totals.check(text, Batch(frame, batch.rows), is_last)
                yield Converted(frame, batch)

    def read(self, columns: Mapping[str, Trained]) -> Batch:
        """All of `stream` at once."""
        parts = [(batch.frame, batch.raw.rows) for batch in self.stream(columns)]
        frame = pl.concat([frame for frame, _ in parts], how="vertical_relaxed")
        return Batch(frame, pl.concat([rows for _, rows in parts], rechunk=True))

    def _convert(self, name: str, batch: Batch, trained: Trained) -> pl.Series:
        cells = self.cells(batch, trained.position)
        stored = cells.values.dtype
        if name not in self._converters:
            self._converters[name] = self.meanings.as_trained(
                name, trained.column, stored, trained.size
            )
        convert = self._converters[name]
        if isinstance(convert, CategoryParser) or stored in (pl.Categorical, pl.Enum):
            cells = cells.holding(cells.values.cast(pl.String))
        return convert(cells)
