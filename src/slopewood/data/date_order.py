"""Detecting whether a table's rows are sorted by a date column, overall or within each ID."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.data.table import Table
from slopewood.model.schema import ColumnKind, Schema

_MIN_ORDERED_SHARE = 0.9  # below 1, because logs have a few late entries
# Twenty steps between random dates reach that share with a probability of 1 in 2,500.
_MIN_STEPS = 20
_MIN_PERIODS = 5  # of a table that is sorted into a few long periods, such as monthly snapshots
_MAX_ID_COLUMNS = 32
_MAX_ROWS_BY_ID = 100_000


class DateOrder(NamedTuple):
    """A date column, and the ID column within which it is sorted if it is not sorted overall."""

    column: int
    within: int | None


def date_columns(schema: Schema) -> list[int]:
    """The positions of the columns that hold dates."""
    kinds = ColumnKind.DATES, ColumnKind.ZONED_DATES
    return [index for index, column in schema.encoded.items() if column.kind in kinds]


def _allreduce_ordered_share(steps: Array, table: Table, min_steps: int) -> float:
    """The share of date changes that go in the commoner direction, which may be descending."""
    n_up, n_down, n_steps = table.comm.allreduce_sums(
        (steps > 0).sum(), (steps < 0).sum(), len(steps)
    )
    is_enough = n_up + n_down >= min_steps and n_steps >= _MIN_STEPS
    return max(n_up, n_down) / (n_up + n_down) if is_enough else 0.0


def _id_columns(table: Table, rows: Array) -> Iterator[tuple[int, Array, Array]]:
    """Each possible ID column, the rows sorted by it, and which of them repeat the last ID."""
    schema, n_found = table.schema, 0
    for index in sorted(range(schema.n_columns), key=lambda index: index not in schema.encoded):
        column = schema.column(index)
        if n_found == _MAX_ID_COLUMNS:
            return
        if column.kind not in (ColumnKind.CATEGORIES, ColumnKind.NUMBERS):
            continue
        ids = table.column(index)[rows]
        if column.kind is ColumnKind.CATEGORIES:
            # Rare categories share one code, but they are different IDs.
            ids = np.where(ids < len(column.categories), ids, np.nan)
        if not table.comm.allreduce_any((ids > np.floor(ids)).any()):
            n_found += 1
            order = np.argsort(ids, kind="stable")
            yield index, rows[order], ids[order[1:]] == ids[order[:-1]]


def find_date_order(table: Table, rows: Array) -> DateOrder | None:
    """The date column by which some rows are sorted, or None, as for a date of birth."""
    dates = {column: table.column(column) for column in date_columns(table.schema)}
    if not dates:
        return None
    shares = {}
    for column, times in dates.items():
        present = times[rows][~np.isnan(times[rows])]
        shares[column] = _allreduce_ordered_share(np.diff(present), table, _MIN_PERIODS - 1)
    if max(shares.values()) >= _MIN_ORDERED_SHARE:
        return DateOrder(max(shares, key=shares.__getitem__), None)
    first_rows = rows[table.comm.ids_of(rows) < _MAX_ROWS_BY_ID]
    for within, order, is_same_id in _id_columns(table, first_rows):
        for column, times in dates.items():
            steps = np.diff(times[order])[is_same_id]
            if _allreduce_ordered_share(steps, table, _MIN_STEPS) >= _MIN_ORDERED_SHARE:
                return DateOrder(column, within)
    return None
