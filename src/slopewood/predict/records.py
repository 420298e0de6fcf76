"""Predicting raw records one at a time. They are encoded in Python, without building a table."""

import datetime as dt
import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.data import encoding, readers
from slopewood.data.readers import ColumnValues
from slopewood.data.table import Table, TableSource
from slopewood.data.transforms import derive_from_text
from slopewood.errors import column_text
from slopewood.model.model import Model
from slopewood.model.preprocessing import (
    DAY,
    FromTicks,
    encode_column,
    total_offset,
)
from slopewood.model.schema import (
    PLAIN,
    Column,
    ColumnKind,
    Schema,
)
from slopewood.predict.single_row import RowPredictor

_NUMBER_TYPES = frozenset(
    [float, int, bool, type(None), *(np.dtype(c).type for c in "?bhilqBHIfd")]
)
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCHS = {ColumnKind.DATES: _EPOCH, ColumnKind.ZONED_DATES: _EPOCH.replace(tzinfo=dt.UTC)}
_FIRST = np.zeros(1, np.int64)
_is_iso_date = re.compile(r"[12]\d{3}-\d\d-\d\d([T ][\d:.]{5,15}(Z|[-+]\d\d:\d\d)?)?").fullmatch

_Encoder = Callable[[Any], float]  # for one cell


class Unusual(Exception):
    """The record needs the checks that a table gets, which will raise an error or a warning."""


def _as_in_table(cell: Any, column: Column, name: str) -> float:
    """Encode any cell as a table would. This is slow, so common types take a shortcut."""
    if type(cell).__hash__ is None:
        raise Unusual
    if readers.is_missing(cell):
        return math.nan
    found = readers.from_objects(_FIRST, [cell], column_text(name))
    return float(encoding.encode(found, column, name)[0])


class _RecordOps:
    """Makes a function that encodes one cell of a column. Plain numbers need none."""

    divmod = staticmethod(divmod)
    to_float = float

    def __init__(self, schema: Schema, watched: Container[int]) -> None:
        self._schema = schema
        self._watched = watched

    def all_missing(self, raw: int) -> _Encoder:
        column, name = self._schema.column(raw), self._schema.name(raw)
        return lambda cell: _as_in_table(cell, column, name)

    def numbers(self, raw: int) -> None:
        return None

    def category_codes(self, raw: int, column: Column) -> _Encoder:
        name, watched = self._schema.name(raw), self._watched
        codes, unseen = column.codes, len(column.categories)
        types = {*map(type, column.categories)}

        def encode(cell: Any) -> float:
            if type(cell).__hash__ is not None and (known := codes.get(cell)) is not None:
                return known
            is_new = type(cell) in types and cell == cell
            code = unseen if is_new else _as_in_table(cell, column, name)
            if code == unseen and raw in watched:
                raise Unusual
            return code

        return encode

    def integers(self, raw: int, column: Column, convert: FromTicks) -> _Encoder:
        name, epoch = self._schema.name(raw), _EPOCHS.get(column.kind)
        takes_integers = column.kind is ColumnKind.NUMBERS
        is_naive = column.kind is ColumnKind.DATES
        takes_durations = column.kind is ColumnKind.DURATIONS

        def encode(cell: Any) -> float:
            kind = type(cell)
            if kind is str and column.date_order and _is_iso_date(cell):
                with suppress(ValueError):
                    if ((moment := dt.datetime.fromisoformat(cell)).tzinfo is None) == is_naive:
                        kind, cell = dt.datetime, moment
            if kind is np.datetime64 and is_naive and not np.isnat(cell):
                unit, multiple = np.datetime_data(cell.dtype)
                if unit in readers.TICKS_PER_SECOND and multiple == 1:
                    return convert(int(cell.view(np.int64)), readers.TICKS_PER_SECOND[unit])
            if kind is int and takes_integers and abs(cell) < 2**63:
                return convert(cell, 1)
            if kind.__name__ == "Timestamp" and epoch and (cell.tzinfo is None) == is_naive:
                try:
                    return convert(cell.value, 10**9)
                except OverflowError:  # pandas' nanoseconds cover only the years 1677 to 2262
                    if 0 < cell.year <= dt.MAXYEAR:
                        kind, cell = dt.datetime, cell.to_pydatetime()
            if kind is dt.datetime and epoch and (cell.tzinfo is None) == is_naive:
                span = cell - epoch
            elif kind is dt.date and is_naive:
                span = cell - _EPOCH.date()
            elif kind is dt.timedelta and takes_durations:
                span = cell
            else:
                return _as_in_table(cell, column, name)
            return convert((span.days * DAY + span.seconds) * 10**6 + span.microseconds, 10**6)

        return encode


class RecordPredictor:
    """Gives margins, one for each output, or raises `Unusual` if a table's checks are needed.

    An unseen category in a `watched` column is unusual.
    """

    def __init__(self, model: Model, watched: Container[int]) -> None:
        self._schema = schema = model.schema
        self._predictor = RowPredictor(model)
        self._offset_columns = schema.offset_columns
        # A record and a frame differ in how they round integers that int64 cannot hold.
        self._has_large_integers = any(
            column.kind is ColumnKind.NUMBERS for column in schema.encoded.values()
        )
        ops = _RecordOps(schema, watched)
        self._encoders: list[tuple[int, _Encoder]] = [
            (index, encode)
            for index, column in schema.encoded.items()
            if (encode := encode_column(ops, index, column))
        ]

    @cached_property
    def _pick(self) -> Callable[[Any], Sequence[Any]]:
        # The extra name makes the result a tuple even for one column.
        return itemgetter(
            *map(self._schema.name, range(self._schema.n_columns)), self._schema.name(0)
        )

    def for_arrays(self, dtype: np.dtype) -> Callable[[Array], Floats]:
        """The function for arrays of one row and a float type."""
        if self._encoders or self._offset_columns:
            return lambda X: self._margins(X[0].tolist())
        return self._predictor.bound_to(dtype)

    def record_margins(self, record: Mapping[str, Any]) -> Floats:
        """The margins of a mapping from column names to values."""
        try:
            cells = [*self._pick(record)][:-1]
        except KeyError:
            raise Unusual from None
        return self._margins(cells)

    def frame_margins(self, X: Any) -> tuple[Floats, list[list[Any]]]:
        """The margins (outputs, rows) of a pandas or polars frame, and its encoded rows."""
        schema, frame = self._schema, readers.Frame(X)
        try:
            if self._has_large_integers or (rows := frame.rows(bool(schema.encoded))) is None:
                raise Unusual
            if frame.names != schema.names:
                source = TableSource(frame.n_rows, len(frame.names), frame.names)
                positions = Table.match(source, schema, "").positions
                rows = [[cells[position] for position in positions] for cells in rows]
            return np.array([*map(self._margins, rows)]).T.copy(), rows
        except (ValueError, OverflowError):  # a table words its errors for the whole column
            raise Unusual from None

    def _margins(self, cells: list[Any]) -> Floats:
        """The margins of raw cells, which are encoded in place. None stays, and is missing."""
        text = self._text_features(cells) if self._schema.text_columns else None
        for index, encode in self._encoders:
            cells[index] = encode(cells[index])
        if not _NUMBER_TYPES.issuperset(map(type, cells)):
            for index, cell in enumerate(cells):
                if type(cell) not in _NUMBER_TYPES:
                    cells[index] = _as_in_table(cell, PLAIN, self._schema.name(index))
        offset = self._offset(cells) if self._offset_columns else 0.0
        return self._predictor.margins(np.array([cells], np.float64), offset, text)

    def _text_features(self, cells: list[Any]) -> dict[int, float]:
        """The values of the text features, from raw cells."""
        found: dict[int, Floats] = {}
        for column in self._schema.text_columns:
            if isinstance(cell := cells[column], str):
                text = ColumnValues(ColumnKind.CATEGORIES, _FIRST, labels=(cell,))
            elif type(cell).__hash__ is not None and readers.is_missing(cell):
                text = ColumnValues(ColumnKind.CATEGORIES, _FIRST - 1)
            else:
                raise Unusual
            found |= derive_from_text(self._schema, column, text)
        return {index: values[0] for index, values in found.items()}

    def _offset(self, cells: Sequence[Any]) -> float:
        """What the offset and exposure columns add to an encoded record's margins."""
        schema, encoded = self._schema, {}
        for index in self._offset_columns:
            encoded[index] = np.float64(cells[index])
            amount = encoded[index] + schema.column(index).origin
            if not math.isfinite(amount) or (index == schema.exposure and amount <= 0):
                raise Unusual
        return total_offset(schema, encoded)
