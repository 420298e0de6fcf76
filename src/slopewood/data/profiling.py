"""Profiling the training table: each column's exact range, and deciles from a small sample."""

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

MAX_SPARSE_COLUMNS = 2**14  # their profiles take half a megabyte of the model file
_SAMPLE_ROWS = 256
_BLOCK_CELLS = 2**18  # small enough to stay in the cache for all the passes over it
_MIN_BLOCK_ROWS = 2**12
_FOLDED_ROWS = 32  # NumPy pays for each row that it reduces, so this many are joined into one
_CELLS_PER_THREAD = 2**20
_MAX_THREADS = 8  # more would only wait for the GIL
_GOLDEN_FRACTION = (5**0.5 - 1) / 2


class DeviceCells(Protocol):
    """A table of floats in a GPU's memory."""

    def take(self, rows: Ints) -> Floats:
        """A host copy of some rows."""

    def extremes(self, is_active: Array | None) -> Floats:
        """A few rows with the same ranges as the active rows, and NaN in the same columns."""


def _reduce_rows(operation: np.ufunc, block: Array) -> Array:
    if block.flags.c_contiguous and len(block) % _FOLDED_ROWS == 0:
        long_rows = block.reshape(len(block) // _FOLDED_ROWS, -1)
        block = operation.reduce(long_rows).reshape(_FOLDED_ROWS, -1)
    return operation.reduce(block)


def _extremes(block: Array) -> Array:
    """Summarise a block in three rows: its minima (NaN if any value is), minima and maxima."""
    low_or_nan = _reduce_rows(np.minimum, block)
    low = _reduce_rows(np.fmin, block) if np.isnan(low_or_nan).any() else low_or_nan
    return np.stack([low_or_nan, low, _reduce_rows(np.fmax, block)])


class Profiler:
    """Builds the profile of a dense table, which is added whole or one column at a time."""

    def __init__(self, n_rows: int, n_columns: int, weight: Floats | None) -> None:
        self._is_active = None if weight is None or weight.all() else weight > 0
        self._n_rows = n_rows if weight is None else int(np.count_nonzero(weight))
        # One row from each of equal strata. Golden-ratio offsets cannot alias periodic data.
        strata = np.arange(min(self._n_rows, _SAMPLE_ROWS))
        offsets = strata * _GOLDEN_FRACTION % 1
        self._sampled_rows = ((strata + offsets) * self._n_rows / len(strata)).astype(np.int64)
        if self._is_active is not None:
            self._sampled_rows = np.flatnonzero(self._is_active)[self._sampled_rows]
        self._sample = np.full((n_columns, len(strata)), np.nan)
        self._low, self._high = np.full((2, n_columns), np.nan)
        self._has_missing = np.zeros(n_columns, bool)
        self._is_categorical = np.zeros(n_columns, bool)
        self._rare_share = np.zeros(n_columns)

    def add_array(self, array: Array, n_threads: int = 1) -> None:
        """Add every column of an array of floats."""
        self._sample[:] = array[self._sampled_rows].T
        block_rows = max(
            _MIN_BLOCK_ROWS, _BLOCK_CELLS // array.shape[1] // _FOLDED_ROWS * _FOLDED_ROWS
        )

        def measure(starts: Ints) -> list[Array]:
            extremes: list[Array] = []
            for start in starts.tolist():
                block = array[start : start + block_rows]
                if self._is_active is not None:
                    block = block[self._is_active[start : start + block_rows]]
                n_foldable = len(block) - len(block) % _FOLDED_ROWS
                extremes += map(_extremes, filter(len, (block[:n_foldable], block[n_foldable:])))
            return extremes

        n_threads = min(n_threads, array.size // _CELLS_PER_THREAD + 1, _MAX_THREADS)
        starts_by_thread = np.array_split(np.arange(0, len(array), block_rows), n_threads)
        for extremes in filter(None, map_threads(measure, starts_by_thread, n_threads)):
            self._add_block(np.concatenate(extremes))

    def add_device_cells(self, cells: DeviceCells) -> None:
        """Add every column of a table on a GPU, without copying it all to the host."""
        self._sample[:] = cells.take(self._sampled_rows).T
        self._add_block(cells.extremes(self._is_active))

    def _add_block(self, block: Array) -> None:
        low_or_nan, low, high = _extremes(block)
        self._has_missing |= np.isnan(low_or_nan)
        np.fmin(self._low, low, out=self._low)
        np.fmax(self._high, high, out=self._high)

    def add_column(self, index: int, values: ColumnValues, column: Column) -> None:
        """Add a column as it was read. Only its extremes and its sample need encoding."""
        data = values.data if self._is_active is None else values.data[self._is_active]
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
            self._sample[index, values.data[self._sampled_rows] >= 0] = 0.0
        if any(label not in column.codes for label in values.labels):
            is_rare = np.array([*(label not in column.codes for label in values.labels), False])
            self._rare_share[index] = np.count_nonzero(is_rare.take(codes)) / len(codes)

    def _add_numbers(self, index: int, values: ColumnValues, data: Array, column: Column) -> None:
        if values.missing is not None:
            missing = values.missing[slice(None) if self._is_active is None else self._is_active]
            self._has_missing[index] = missing.any()
            data = data[~missing] if self._has_missing[index] else data
        if not len(data):  # only other workers have values in this column
            return
        low = data.min()
        if low != low:
            self._has_missing[index] = True
            low = np.fmin.reduce(data)
        high = np.fmax.reduce(data)
        sample = values.data[self._sampled_rows]
        if column is not PLAIN:
            picked = replace(values, data=np.concatenate([(low, high), sample]), missing=None)
            encoded = encode(picked, column, "")
            low, high, sample = encoded[0], encoded[1], encoded[2:]
        self._low[index] = low
        self._high[index] = high
        self._sample[index] = sample
        if values.missing is not None:
            self._sample[index, values.missing[self._sampled_rows]] = np.nan

    def add_encoded(self, index: int, numbers: Array, column: Column) -> None:
        """Add a column that is already encoded as numbers."""
        active = numbers if self._is_active is None else numbers[self._is_active]
        self._add_numbers(index, ColumnValues(ColumnKind.NUMBERS, numbers), active, PLAIN)
        if column.kind is ColumnKind.CATEGORIES:
            self._is_categorical[index] = True
            self._rare_share[index] = np.mean(active == len(column.categories))

    def profile(self, comm: Communicator) -> Profile:
        """The profile of the added columns, merged over all workers."""
        self._sample.sort()
        n_columns, size = self._sample.shape
        n_present = np.full(n_columns, size)
        n_present[self._has_missing] -= np.isnan(self._sample[self._has_missing]).sum(axis=1)
        ranks = n_present[:, None] * np.arange(1, N_DECILES + 1) // (N_DECILES + 1)
        deciles = self._sample[np.arange(n_columns)[:, None], ranks]
        for numbers in deciles, self._low, self._high:
            numbers[self._is_categorical] = np.nan
        spans = np.empty(n_columns, SPAN)
        spans["column"] = np.arange(n_columns)
        spans["low"] = self._low
        spans["high"] = self._high
        spans["missing"] = np.maximum(1 - n_present / size, self._has_missing / self._n_rows)
        spans["rare"] = self._rare_share
        if comm.is_local:
            return Profile(spans, deciles)
        profiles, sizes = zip(*comm.allgather((Profile(spans, deciles), self._n_rows)), strict=True)
        merged = merge_profiles(profiles, sizes)
        assert merged
        return merged


def profile_sparse(rows: Any, weight: Floats | None) -> Profile:
    """The profile of a CSR matrix, limited to the columns with the most stored cells."""
    rows = rows if weight is None or weight.all() else rows[weight > 0]
    n_rows, n_columns = rows.shape
    n_stored = np.bincount(rows.indices, minlength=n_columns)
    columns = np.arange(n_columns) if n_columns <= MAX_SPARSE_COLUMNS else np.flatnonzero(n_stored)
    columns = np.sort(columns[np.argsort(-n_stored[columns], kind="stable")[:MAX_SPARSE_COLUMNS]])
    spans = np.zeros(len(columns), SPAN)
    spans["column"] = columns
    is_missing = np.isnan(rows.data)
    indices, values = rows.indices, rows.data
    if is_missing.any():
        spans["missing"] = np.bincount(indices[is_missing], minlength=n_columns)[columns] / n_rows
        indices, values = indices[~is_missing], values[~is_missing]
    for name, operation, start in ("low", np.minimum, np.inf), ("high", np.maximum, -np.inf):
        extremes = np.zeros(n_columns)  # an absent cell is 0
        extremes[columns[n_stored[columns] == n_rows]] = start
        operation.at(extremes, indices, values)
        spans[name] = np.where(spans["missing"] == 1, np.nan, extremes[columns])
    return Profile(spans, np.empty((0, N_DECILES)))
