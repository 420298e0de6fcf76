"""Bins on the device: a byte each, by row, eight to a word and sixteen to a *tile*.

A table's raw cells on the device: copied from the host, or borrowed where they already are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records, as_matrix
from slopewood._runtime.jit import inline_jit, unsigned
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import Buffer, Kernel, count_reached, cuda
from slopewood.data import bin_edges
from slopewood.data.binning import (
    FIRST_CATEGORY_BIN,
    MISSING_BIN,
    OTHER_BIN,
    Feature,
    find_features,
    numeric_features,
    widest_first,
)
from slopewood.data.readers import ColumnValues
from slopewood.data.table import Table, TableSource, check_dimensions
from slopewood.errors import ColumnTypeError
from slopewood.model.schema import ColumnKind
from slopewood.predict.reference import read_cell
from slopewood.tree.growth_policy import thresholds_of
from slopewood.tree.split_gain import category_goes_right, number_goes_right

RUN_BYTES = 2**28
_COPIED_SHARE = 0.25
_SURVEY_THREADS = 2**16


@Kernel
def _take(cells: Matrix, rows: Ints, n_rows: int, n_columns: int, taken: Floats) -> None:
    index = cuda.grid(1)
    if index < n_rows * n_columns:
        taken[index] = read_cell(cells, rows[index // n_columns], index % n_columns)


@Kernel
def _take_column(cells: Matrix, column: int, n_rows: int, taken: Floats) -> None:
    row = cuda.grid(1)
    if row < n_rows:
        taken[row] = read_cell(cells, row, column)


@Kernel
def _find_extremes(
    cells: Matrix, n_rows: int, is_counted: Array, counts_all: bool, extremes: Floats
) -> None:
    n_stripes, n_columns = extremes.shape[1], extremes.shape[2]
    stripe, column = divmod(cuda.grid(1), n_columns)
    if stripe < n_stripes:
        low = high = np.nan
        has_missing = False
        for row in range(stripe, n_rows, n_stripes):
            if counts_all or is_counted[row]:
                value = read_cell(cells, row, column)
                if value == value:
                    low = low if low <= value else value  # which replaces the first NaN
                    high = high if high >= value else value
                else:
                    has_missing = True
        extremes[0, stripe, column], extremes[1, stripe, column] = low, high
        extremes[2, stripe, column] = 1.0 if has_missing else 0.0


@Kernel
def _find_strangers(
    cells: Matrix, n_rows: int, columns: Ints, known: Floats, starts: Ints, found: Ints
) -> None:
    row, place = divmod(cuda.grid(1), len(columns))
    if row < n_rows:
        first = starts[place]
        size = starts[place + 1] - starts[place]
        value = read_cell(cells, row, columns[place])
        n_reached = count_reached(known, first, size, value)
        is_known = n_reached > 0 and known[first + n_reached - 1] == value
        # Missing values decide whether a column with one value is a feature.
        if not is_known and (value == value or size < 2):
            cuda.atomic.max(found, place, 1)


class Resident:
    """A `Remote` table."""

    def __init__(self, matrix: Matrix, shape: tuple[int, ...]) -> None:
        self.matrix = matrix
        self.n_rows, self.n_columns = shape
        self._gpu = device.current_gpu()

    def take(self, rows: Ints) -> Floats:
        shape = len(rows), self.n_columns
        taken = device.empty((shape[0] * shape[1],), np.float64)
        _take.each(shape[0] * shape[1], self.matrix, device.upload(rows), *shape, taken)
        return device.read(taken, shape)

    def read(self, column: int) -> ColumnValues:
        """A host copy of a column, for any thread."""
        with self._gpu:
            taken = device.empty((self.n_rows,), np.float64)
            _take_column.each(self.n_rows, self.matrix, column, self.n_rows, taken)
            return ColumnValues(ColumnKind.NUMBERS, device.read(taken, (self.n_rows,)))

    def extremes(self, is_counted: Array | None) -> Floats:
        n_stripes = min(_SURVEY_THREADS // self.n_columns + 1, self.n_rows)
        found = device.empty((3, n_stripes, self.n_columns), np.float64)
        counted = device.upload(np.ones(1, bool) if is_counted is None else is_counted)
        rows = self.matrix, self.n_rows, counted, is_counted is None
        _find_extremes.each(n_stripes * self.n_columns, *rows, found)
        lows, highs, gaps = device.read(found)
        low = np.fmin.reduce(lows)
        return np.stack([low, np.fmax.reduce(highs), np.where(gaps.any(axis=0), np.nan, low)])

    def beyond(self, known: dict[int, Floats]) -> list[int]:
        """Which of some columns hold a value that is not among their sorted, known ones."""
        if not known:
            return []
        columns = np.array([*known], np.int64)
        starts = np.cumsum([0, *map(len, known.values())], dtype=np.int64)
        listed = map(device.upload, (columns, np.concatenate([*known.values()]), starts))
        found = device.upload(np.zeros(len(known), np.int64))
        _find_strangers.each(self.n_rows * len(known), self.matrix, self.n_rows, *listed, found)
        return columns[device.read(found) > 0].tolist()


def open_resident(table: Any) -> TableSource:
    """Open a table that has `__cuda_array_interface__`."""
    array = device.borrow(table)
    check_dimensions(array)
    if array.dtype not in (np.float32, np.float64):
        raise ColumnTypeError(f"X on the GPU must be float32 or float64; got {array.dtype}.")
    if any(stride < 0 or stride % array.dtype.itemsize for stride in array.strides):
        raise ColumnTypeError("X on the GPU is reversed or misaligned; pass a contiguous copy.")
    row_step, column_step = (stride // array.dtype.itemsize for stride in array.strides)
    flat = device.span_of(array) if array.size else device.empty((1,), array.dtype)
    cells = Resident(Matrix(flat, row_step, column_step), array.shape)
    return TableSource(cells.n_rows, cells.n_columns, read=cells.read, remote=cells)


def host_copy(given: Any) -> Array:
    """A NumPy copy of an array that has `__cuda_array_interface__`."""
    array = device.borrow(given)
    if min(array.strides, default=0) < 0:
        raise ColumnTypeError("an array on the GPU is reversed; pass a contiguous copy.")
    if not array.size:
        return np.empty(array.shape, array.dtype)
    return np.ndarray(
        array.shape, array.dtype, device.read(device.span_of(array)), 0, array.strides
    )


def _packed(array: Array) -> Matrix:
    return as_matrix(array if array.flags.forc else array.copy("K"))


def _uploaded(matrix: Matrix) -> Matrix:
    return matrix._replace(cells=device.upload(matrix.cells))


def with_copy(source: TableSource) -> TableSource:
    """If an array fits with ease, copy it once, to be profiled, binned and read for slopes."""
    array = source.array
    if array is None or array.nbytes > _COPIED_SHARE * device.free_bytes():
        return source
    return replace(source, remote=Resident(_uploaded(_packed(array)), array.shape))


def runs(table: Table) -> Iterator[tuple[int, int, Matrix]]:
    """Each run's first row, its number of rows and its cells, which the next run overwrites."""
    if isinstance(table.remote, Resident):
        yield 0, table.n_rows, table.remote.matrix
        return
    if (array := table.array) is None:
        parts = table.chunks(np.arange(table.schema.n_inputs))
    else:
        size = max(RUN_BYTES // (array.shape[1] * array.itemsize), 1)
        parts = ((first, array[first : first + size]) for first in range(0, len(array), size))
    buffers: dict[np.dtype, Buffer] = {}
    for first, part in parts:
        matrix = _packed(part)
        buffer = buffers.setdefault(part.dtype, Buffer(part.dtype))
        yield first, len(part), matrix._replace(cells=buffer.put(matrix.cells))


def whole(table: Table) -> Matrix:
    """All of a table's cells."""
    if isinstance(table.remote, Resident):
        return table.remote.matrix
    matrix = table.raw() if table.array is None else _packed(table.array)
    assert isinstance(matrix, Matrix)
    device.require_memory(matrix.cells.nbytes, "linear_leaves")
    return _uploaded(matrix)


TILE, MAX_BINS = 16, 256
FEATURE = np.dtype(
    [("column", "i8"), ("n_bins", "i8"), ("first_edge", "i8"), ("first_category", "i8")], align=True
)
_ROW_BYTES, _OUTPUT_BYTES = 13, 32  # three row numbers and a mark; a margin, a target and a pair


@inline_jit
def is_categorical(feature: Record) -> bool:
    """Such a feature has no edges."""
    return bool(feature.first_edge < 0)


@inline_jit
def row_goes_right(bins: Ints, row: int, split: Record) -> bool:
    """Route a row by its bins."""
    bin_ = bins[row, split.feature >> 3] >> 8 * (split.feature & 7) & 255
    if split.is_categorical:
        return category_goes_right(bin_, split)
    return number_goes_right(unsigned(bin_), split.cut, split.missing_left)


@inline_jit
def find_leaf(nodes: Records, splits: Records, bins: Ints, row: int) -> int:
    """Where a row ends in the tree that is being grown."""
    index = 0
    while nodes[index].left:
        index = nodes[index].left + row_goes_right(bins, row, splits[index])
    return index


@inline_jit
def _bin_of(value: float, feature: Record, edges: Floats) -> int:
    if not is_categorical(feature):
        return count_reached(edges, feature.first_edge, feature.n_bins - 1, value)
    bin_ = value + (FIRST_CATEGORY_BIN - feature.first_category)
    if FIRST_CATEGORY_BIN <= bin_ < feature.n_bins:
        return int(bin_)
    return OTHER_BIN if value == value else MISSING_BIN


@Kernel
def _bin_rows(
    raw: Matrix, n_rows: int, features: Records, edges: Floats, first_row: int, bins: Ints
) -> None:
    row, word = divmod(cuda.grid(1), bins.shape[1])
    if row < n_rows:
        packed = 0
        for index in range(8 * word, min(8 * word + 8, len(features))):
            feature = features[index]
            bin_ = _bin_of(read_cell(raw, row, feature.column), feature, edges)
            # As a signed byte, so that the last one is the word's sign.
            packed |= (bin_ - 2 * (bin_ & 128) if index & 7 == 7 else bin_) << 8 * (index & 7)
        bins[first_row + row, word] = packed


def _resident_features(
    table: Table, weight: Floats | None, max_bins: int, seed: int
) -> list[Feature]:
    """Only a sample comes to the host, and any column of few values of which it missed one."""
    assert isinstance(table.remote, Resident)
    rows = bin_edges.sample_rows(table.n_rows, weight, max_bins, seed)
    columns = [j for j in range(table.schema.n_columns) if j not in table.schema.unused_columns]
    sample = table.remote.take(np.arange(table.n_rows) if rows is None else rows).T.copy()
    own_weight = weight if rows is None else None
    values = {j: sample[j] for j in columns}
    edges = {j: bin_edges.quantile_edges(values[j], own_weight, max_bins) for j in columns}
    if rows is not None:
        few = [j for j in columns if len(edges[j]) < max_bins]
        known = {j: np.unique(values[j][~np.isnan(values[j])]) for j in few}
        for j in table.remote.beyond(known):
            values[j] = table.column(j)
            edges[j] = bin_edges.quantile_edges(values[j], weight, max_bins)
    return widest_first([own for j in columns for own in numeric_features(j, edges[j], values[j])])


class DeviceBinned:
    """Some tables, of which the first is trained on, with their features and bins."""

    recutter = None

    def __init__(
        self,
        tables: Sequence[Table],
        weight: Floats | None,
        n_outputs: int,
        max_bins: int,
        seed: int,
        n_threads: int,
    ) -> None:
        self.tables = tables
        if tables[0].remote is None or tables[0].array is not None:
            self.features = find_features(tables, weight, max_bins, seed, n_threads)
        else:
            self.features = _resident_features(tables[0], weight, max_bins, seed)
        self.starts = np.cumsum([0, *(table.n_rows for table in tables)]).tolist()
        n_rows = self.starts[-1]
        n_tiles = max(-(-len(self.features) // TILE), 1)
        row_bytes = n_tiles * TILE + _ROW_BYTES + _OUTPUT_BYTES * n_outputs
        device.require_memory(n_rows * row_bytes, "this fit")
        self.bins = device.empty((n_rows, 2 * n_tiles), np.int64)
        thresholds = thresholds_of(self.features, False)
        records = np.zeros(len(self.features), FEATURE)
        for name in "column", "n_bins", "first_category":
            records[name] = [getattr(feature, name) for feature in self.features]
        records["first_edge"] = -1
        records["first_edge"][: len(thresholds.first_edge) - 1] = thresholds.first_edge[:-1]
        self.records = device.upload(records)
        edges = device.upload(thresholds.edges)
        for start, table in zip(self.starts, tables if self.features else (), strict=False):
            for first, size, raw in runs(table):
                rows = raw, size, self.records, edges, start + first
                _bin_rows.each(size * 2 * n_tiles, *rows, self.bins)

    @cached_property
    def raw(self) -> list[Matrix]:
        """Each table's cells, which only slopes need."""
        return [*map(whole, self.tables)]
