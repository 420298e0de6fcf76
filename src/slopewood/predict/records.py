"""One raw record as the numbers that trees see, without building a table for it."""

import datetime as dt
import math
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np

from slopewood.data import encoding, values
from slopewood.data.derived import DAY
from slopewood.model.schema import PLAIN, Column, Kind, Schema

_NUMBERS = frozenset([float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32])
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCHS = {Kind.DATES: _EPOCH, Kind.ZONED_DATES: _EPOCH.replace(tzinfo=dt.UTC)}
_FIRST = np.zeros(1, np.int64)


class Unusual(Exception):
    """The record needs a table's own checks, which will raise an error or give a warning."""


def _as_in_table(cell: Any, column: Column, name: str) -> float:
    """Right for any cell, and slow."""
    if type(cell).__hash__ is None:
        raise Unusual
    if values.is_missing(cell):
        return math.nan
    found = values.from_objects(_FIRST, [cell], f"column {name!r}")
    return float(encoding.encode(found, column, name)[0])


def _category_coder(schema: Schema, index: int, watched: Container[int]) -> Callable[[Any], float]:
    column, name = schema.column(index), schema.name(index)
    codes, unseen = column.codes, len(column.categories)
    types = {*map(type, column.categories)}

    def encode(cell: Any) -> float:
        if type(cell).__hash__ is not None and (known := codes.get(cell)) is not None:
            return known
        is_new = type(cell) in types and cell == cell
        code = unseen if is_new else _as_in_table(cell, column, name)
        if code == unseen and index in watched:
            raise Unusual
        return code

    return encode


def _origin_coder(column: Column, name: str) -> Callable[[Any], float]:
    """For dates, durations and large whole numbers."""
    kind, origin, epoch = column.kind, column.origin, _EPOCHS.get(column.kind)

    def encode(cell: Any) -> float:
        if type(cell) is int and kind is Kind.NUMBERS and abs(cell) < 2**63:
            return float(cell - origin)
        nanoseconds = 0
        if type(cell).__name__ == "Timestamp" and 0 < cell.year <= dt.MAXYEAR:  # pandas' own
            nanoseconds = cell.nanosecond
            cell = cell.to_pydatetime(warn=False)
        if type(cell) is dt.date and kind is Kind.DATES:
            span = cell - _EPOCH.date()
        elif type(cell) is dt.datetime and epoch and bool(cell.tzinfo) == bool(epoch.tzinfo):
            span = cell - epoch
        elif type(cell) is dt.timedelta and kind is Kind.DURATIONS:
            span = cell
        else:
            return _as_in_table(cell, column, name)
        fraction = (1000 * span.microseconds + nanoseconds) / 1e9
        return span.days * DAY + span.seconds - origin + fraction

    return encode


class RecordReader:
    """Reads a schema's records. An unseen category in a `watched` column is `Unusual`."""

    def __init__(self, schema: Schema, watched: Container[int]) -> None:
        self._schema = schema
        self._coders = {
            index: _category_coder(schema, index, watched)
            if column.kind is Kind.CATEGORIES
            else _origin_coder(column, schema.name(index))
            for index, column in schema.encoded.items()
        }

    @cached_property
    def _pick(self) -> Callable[[Any], Sequence[Any]]:
        # The spare name makes the result a tuple even for one column.
        return itemgetter(
            *map(self._schema.name, range(self._schema.n_columns)), self._schema.name(0)
        )

    def cells_of(self, record: Any) -> list[Any]:
        """A mapping's values in the order of the columns."""
        try:
            return [*self._pick(record)][:-1]
        except KeyError:
            raise Unusual from None

    def encode(self, cells: list[Any]) -> list[Any]:
        """Turn raw cells into numbers, or None for missing, in place."""
        for index, encode in self._coders.items():
            cells[index] = encode(cells[index])
        if not _NUMBERS.issuperset(map(type, cells)):
            for index, cell in enumerate(cells):
                if type(cell) not in _NUMBERS:
                    cells[index] = _as_in_table(cell, PLAIN, self._schema.name(index))
        return cells

    def offset(self, cells: Sequence[Any]) -> float:
        """What the offset and exposure columns add to an encoded record's margins."""
        schema, total = self._schema, 0.0
        for index in schema.offset, schema.exposure:
            if index is not None:
                value = np.float64(cells[index]) + schema.column(index).origin
                if not math.isfinite(value) or (index == schema.exposure and value <= 0):
                    raise Unusual
                total += np.log(value) if index == schema.exposure else value
        return total
