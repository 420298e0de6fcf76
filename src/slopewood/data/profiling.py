"""Measuring a training table's profile: exact ranges, and the rest from a small sample."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.parallel import map_threads
from slopewood.data.encoding import encode
from slopewood.data.readers import ColumnValues
from slopewood.model.schema import (
    N_DECILES,
    PLAIN,
    SPAN,
    Column,
    ColumnKind,
    Profile,
    merge_profiles,
)

MAX_SPARSE_COLUMNS = 2**14  # half a megabyte of the model file
_SAMPLE_ROWS = 256
_BLOCK_CELLS = 2**17  # a block stays in the cache for all the passes over it
_MIN_BLOCK_ROWS = 2**12
_FOLDED_ROWS = 32
_CELLS_PER_THREAD = 2**23
_MAX_THREADS = 4  # more would only queue for the GIL
_GOLDEN = (5**0.5 - 1) / 2


class Remote(Protocol):
    """A table of floats in a device's memory."""

    def take(self, rows: Ints) -> Floats:
        """A host copy of some rows."""

    def extremes(self, is_counted: Array | None) -> Floats:
        """A few rows with the same ranges as the counted ones, and NaN in the same columns."""


def _reduce_rows(operation: np.ufunc, block: Array) -> Array:
    if block.flags.c_contiguous and len(block) % _FOLDED_ROWS == 0:
        # NumPy pays for each row that it visits, so narrow rows are laid end to end.
        long_rows = block.reshape(len(block) // _FOLDED_ROWS, -1)
        block = operation.reduce(long_rows).reshape(_FOLDED_ROWS, -1)
    return operation.reduce(block)


def _extremes(block: Array) -> Array:
    """Three rows with a block's ranges: its lows with NaN where it has any, its lows, its highs."""
    marked = _reduce_rows(np.minimum, block)
    low = _reduce_rows(np.fmin, block) if np.isnan(marked).any() else marked
    return np.stack([marked, low, _reduce_rows(np.fmax, block)])


class Profiler:
    """Takes a dense table whole or a column at a time, and then gives its profile."""

    def __init__(self, n_rows: int, n_columns: int, weight: Floats | None) -> None:
        self._is_counted = None if weight is None or weight.all() else weight > 0
        self._n_rows = n_rows if weight is None else int(np.count_nonzero(weight))
        # One row from each of equal strata, at places that cannot lock on to a period.
        strata = np.arange(min(self._n_rows, _SAMPLE_ROWS))
        self._rows = ((strata + strata * _GOLDEN % 1) * self._n_rows / len(strata)).astype(np.int64)
        if self._is_counted is not None:
            self._rows = np.flatnonzero(self._is_counted)[self._rows]
        self._sample = np.full((n_columns, len(strata)), np.nan)
        self._low, self._high = np.full((2, n_columns), np.nan)
        self._has_missing = np.zeros(n_columns, bool)
        self._is_categorical = np.zeros(n_columns, bool)
        self._rare = np.zeros(n_columns)

    def add_array(self, array: Array, n_threads: int = 1) -> None:
        """Take every column, as floats."""
        self._sample[:] = array[self._rows].T
        size = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // array.shape[1] // _FOLDED_ROWS * _FOLDED_ROWS)

        def measure(starts: Ints) -> list[Array]:
            found: list[Array] = []
            for start in starts.tolist():
                block = array[start : start + size]
                if self._is_counted is not None:
                    block = block[self._is_counted[start : start + size]]
                whole = len(block) - len(block) % _FOLDED_ROWS
                found += map(_extremes, filter(len, (block[:whole], block[whole:])))
            return found

        n_threads = min(n_threads, array.size // _CELLS_PER_THREAD + 1, _MAX_THREADS)
        shares = np.array_split(np.arange(0, len(array), size), n_threads)
        for found in filter(None, map_threads(measure, shares, n_threads)):
            self._add_block(np.concatenate(found))

    def add_remote(self, cells: Remote) -> None:
        """The same for a table that is measured where it is."""
        self._sample[:] = cells.take(self._rows).T
        self._add_block(cells.extremes(self._is_counted))

    def _add_block(self, block: Array) -> None:
        marked, low, high = _extremes(block)
        self._has_missing |= np.isnan(marked)
        np.fmin(self._low, low, out=self._low)
        np.fmax(self._high, high, out=self._high)

    def add_column(self, index: int, values: ColumnValues, column: Column) -> None:
        """Take a column as it was read. Only its extremes and its sample are encoded."""
        data = values.data if self._is_counted is None else values.data[self._is_counted]
        if column.kind is ColumnKind.NOTHING:
            self._has_missing[index] = True
        elif values.kind is ColumnKind.CATEGORIES:
            self._add_categories(index, values, data, column)
        else:
            self._add_numbers(index, values, data, column)

    def _add_categories(
        self, index: int, values: ColumnValues, codes: Array, column: Column
    ) -> None:
        self._is_categorical[index] = True
        if codes.min() < 0:
            self._has_missing[index] = True
            self._sample[index, values.data[self._rows] >= 0] = 0.0
        if any(label not in column.codes for label in values.labels):
            is_rare = np.array([*(label not in column.codes for label in values.labels), False])
            self._rare[index] = np.count_nonzero(is_rare.take(codes)) / len(codes)

    def _add_numbers(self, index: int, values: ColumnValues, data: Array, column: Column) -> None:
        if values.missing is not None:
            missing = values.missing[slice(None) if self._is_counted is None else self._is_counted]
            self._has_missing[index] = missing.any()
            data = data[~missing] if self._has_missing[index] else data
        if not len(data):  # other shards have the values
            return
        low = data.min()
        if low != low:
            self._has_missing[index] = True
            low = np.fmin.reduce(data)
        high = np.fmax.reduce(data)
        sample = values.data[self._rows]
        if column is not PLAIN:
            picked = replace(values, data=np.concatenate([(low, high), sample]), missing=None)
            encoded = encode(picked, column, "")
            low, high, sample = encoded[0], encoded[1], encoded[2:]
        self._low[index] = low
        self._high[index] = high
        self._sample[index] = sample
        if values.missing is not None:
            self._sample[index, values.missing[self._rows]] = np.nan

    def add_encoded(self, index: int, numbers: Array, column: Column) -> None:
        """Take a column as trees see it."""
        counted = numbers if self._is_counted is None else numbers[self._is_counted]
        self._add_numbers(index, ColumnValues(ColumnKind.NUMBERS, numbers), counted, PLAIN)
        if column.kind is ColumnKind.CATEGORIES:
            self._is_categorical[index] = True
            self._rare[index] = np.mean(counted == len(column.categories))

    def profile(self, comm: Communicator) -> Profile:
        """The profile of what was taken, in all shards."""
        self._sample.sort()
        n_columns, size = self._sample.shape
        n_present = np.full(n_columns, size)
        n_present[self._has_missing] -= np.isnan(self._sample[self._has_missing]).sum(axis=1)
        places = n_present[:, None] * np.arange(1, N_DECILES + 1) // (N_DECILES + 1)
        deciles = self._sample[np.arange(n_columns)[:, None], places]
        for numbers in deciles, self._low, self._high:
            numbers[self._is_categorical] = np.nan
        spans = np.empty(n_columns, SPAN)
        spans["column"] = np.arange(n_columns)
        spans["low"] = self._low
        spans["high"] = self._high
        spans["missing"] = np.maximum(1 - n_present / size, self._has_missing / self._n_rows)
        spans["rare"] = self._rare
        if comm.is_local:
            return Profile(spans, deciles)
        profiles, sizes = zip(*comm.allgather((Profile(spans, deciles), self._n_rows)), strict=True)
        merged = merge_profiles(profiles, sizes)
        assert merged
        return merged


def profile_sparse(rows: Any, weight: Floats | None) -> Profile:
    """The profile of the fullest columns of compressed rows."""
    rows = rows if weight is None or weight.all() else rows[weight > 0]
    n_rows, n_columns = rows.shape
    n_stored = np.bincount(rows.indices, minlength=n_columns)
    columns = np.arange(n_columns) if n_columns <= MAX_SPARSE_COLUMNS else np.flatnonzero(n_stored)
    columns = np.sort(columns[np.argsort(-n_stored[columns], kind="stable")[:MAX_SPARSE_COLUMNS]])
    spans = np.zeros(len(columns), SPAN)
    spans["column"] = columns
    is_missing = np.isnan(rows.data)
    places, values = rows.indices, rows.data
    if is_missing.any():
        spans["missing"] = np.bincount(places[is_missing], minlength=n_columns)[columns] / n_rows
        places, values = places[~is_missing], values[~is_missing]
    for name, operation, start in ("low", np.minimum, np.inf), ("high", np.maximum, -np.inf):
        extremes = np.zeros(n_columns)  # as an absent cell is 0
        extremes[columns[n_stored[columns] == n_rows]] = start
        operation.at(extremes, places, values)
        spans[name] = np.where(spans["missing"] == 1, np.nan, extremes[columns])
    return Profile(spans, np.empty((0, N_DECILES)))
