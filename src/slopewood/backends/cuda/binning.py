"""Tables on the GPU: their raw values, and their bins.

Raw values are copied from the host, or borrowed if they are already on the device. Bins are stored
by row, with a byte for each. Eight make a word, and sixteen make a *tile*.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records, as_matrix
from slopewood._runtime.jit import inline_jit, unsigned
from slopewood._runtime.parallel import TaskQueue
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import THREADS, Buffer, Kernel, cuda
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
from slopewood.tree.split_policy import category_goes_right, number_goes_right

TILE = 16
MAX_BINS = THREADS
_FEATURE = np.dtype(
    [("column", "i8"), ("n_bins", "i8"), ("first_edge", "i8"), ("first_category", "i8")], align=True
)
_CHUNK_BYTES = 2**28
_MAX_COPIED_SHARE = 0.25  # of the free device memory
_EXTREMES_THREADS = 2**16
_ROW_BYTES = 13  # three row numbers and a mark
_OUTPUT_BYTES = 32  # a margin, a target, a gradient and a Hessian


class Chunk(NamedTuple):
    """The raw values of some consecutive rows, on the device."""

    cells: Matrix
    first_row: int
    n_rows: int


class DeviceTree(NamedTuple):
    """The tree that has just been grown, and the bins that it routes rows by."""

    nodes: Records
    splits: Records
    bins: Ints


class _KnownValues(NamedTuple):
    """Some columns, and the sorted values that each is known to hold."""

    columns: Ints
    values: Floats
    starts: Ints


@inline_jit
def _search_sorted(edges: Floats, first: int, size: int, value: float) -> int:
    """How many of some sorted edges are at most a value; none if it is NaN."""
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[first + middle] <= value else (low, middle)
    return low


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
                    low = low if low <= value else value  # this also replaces the initial NaN
                    high = high if high >= value else value
                else:
                    has_missing = True
        extremes[0, stripe, column], extremes[1, stripe, column] = low, high
        extremes[2, stripe, column] = 1.0 if has_missing else 0.0


@Kernel
def _find_unknown_values(cells: Matrix, n_rows: int, known: _KnownValues, found: Ints) -> None:
    row, index = divmod(cuda.grid(1), len(known.columns))
    if row < n_rows:
        first = known.starts[index]
        size = known.starts[index + 1] - first
        value = read_cell(cells, row, known.columns[index])
        n_reached = _search_sorted(known.values, first, size, value)
        is_known = n_reached > 0 and known.values[first + n_reached - 1] == value
        # Missing values decide whether a column with one value is a feature.
        if not is_known and (value == value or size < 2):
            cuda.atomic.max(found, index, 1)


class DeviceTable:
    """A table that is on the GPU. It implements `data.profiling.DeviceCells`."""

    def __init__(self, matrix: Matrix, shape: tuple[int, ...]) -> None:
        self.matrix = matrix
        self.n_rows, self.n_columns = shape
        self._gpu = device.current_gpu()

    def take(self, rows: Ints) -> Floats:
        n_cells = len(rows) * self.n_columns
        taken = device.empty((n_cells,), np.float64)
        _take.each(n_cells, self.matrix, device.upload(rows), len(rows), self.n_columns, taken)
        return device.read(taken, (len(rows), self.n_columns))

    def read(self, column: int) -> ColumnValues:
        """A host copy of a column. Any thread may call this."""
        with self._gpu:
            taken = device.empty((self.n_rows,), np.float64)
            _take_column.each(self.n_rows, self.matrix, column, self.n_rows, taken)
            return ColumnValues(ColumnKind.NUMBERS, device.read(taken, (self.n_rows,)))

    def extremes(self, is_counted: Array | None) -> Floats:
        n_stripes = min(_EXTREMES_THREADS // self.n_columns + 1, self.n_rows)
        found = device.empty((3, n_stripes, self.n_columns), np.float64)
        counted = device.upload(np.ones(1, bool) if is_counted is None else is_counted)
        n_threads = n_stripes * self.n_columns
        _find_extremes.each(n_threads, self.matrix, self.n_rows, counted, is_counted is None, found)
        lows, highs, has_missing = device.read(found)
        low = np.fmin.reduce(lows)
        return np.stack(
            [low, np.fmax.reduce(highs), np.where(has_missing.any(axis=0), np.nan, low)]
        )

    def with_unknown_values(self, known: dict[int, Floats]) -> list[int]:
        """Which of some columns hold a value other than their known ones, which are sorted."""
        if not known:
            return []
        columns = np.array([*known], np.int64)
        starts = np.cumsum([0, *map(len, known.values())], dtype=np.int64)
        values = np.concatenate([*known.values()])
        listed = _KnownValues(device.upload(columns), device.upload(values), device.upload(starts))
        found = device.upload(np.zeros(len(known), np.int64))
        _find_unknown_values.each(self.n_rows * len(known), self.matrix, self.n_rows, listed, found)
        return columns[device.read(found) > 0].tolist()


def open_device_table(table: Any) -> TableSource:
    """Open a table that has `__cuda_array_interface__`."""
    array = device.borrow(table)
    check_dimensions(array)
    if array.dtype not in (np.float32, np.float64):
        raise ColumnTypeError(f"X on the GPU must be float32 or float64; got {array.dtype}.")
    if any(stride < 0 or stride % array.dtype.itemsize for stride in array.strides):
        raise ColumnTypeError("X on the GPU is reversed or misaligned; pass a contiguous copy.")
    row_step, column_step = (stride // array.dtype.itemsize for stride in array.strides)
    flat = device.flat_view(array) if array.size else device.empty((1,), array.dtype)
    cells = DeviceTable(Matrix(flat, row_step, column_step), array.shape)
    return TableSource(cells.n_rows, cells.n_columns, read=cells.read, remote=cells)


def host_copy(given: Any) -> Array:
    """A NumPy copy of an array that has `__cuda_array_interface__`."""
    array = device.borrow(given)
    if min(array.strides, default=0) < 0:
        raise ColumnTypeError("an array on the GPU is reversed; pass a contiguous copy.")
    if not array.size:
        return np.empty(array.shape, array.dtype)
    return np.ndarray(
        array.shape, array.dtype, device.read(device.flat_view(array)), 0, array.strides
    )


def _contiguous(array: Array) -> Matrix:
    return as_matrix(array if array.flags.forc else array.copy("K"))


def _uploaded(matrix: Matrix) -> Matrix:
    return matrix._replace(cells=device.upload(matrix.cells))


def with_copy(source: TableSource) -> TableSource:
    """If an array fits easily, copy it to the GPU once, for profiling, binning and slopes."""
    array = source.array
    if array is None or array.nbytes > _MAX_COPIED_SHARE * device.free_bytes():
        return source
    return replace(source, remote=DeviceTable(_uploaded(_contiguous(array)), array.shape))


def chunks(table: Table) -> Iterator[Chunk]:
    """A table's rows on the device, a chunk at a time. Each chunk overwrites the one before."""
    if isinstance(table.remote, DeviceTable):
        yield Chunk(table.remote.matrix, 0, table.n_rows)
        return
    if (array := table.array) is None:
        parts = table.chunks(np.arange(table.schema.n_inputs))
    else:
        size = max(_CHUNK_BYTES // (array.shape[1] * array.itemsize), 1)
        parts = ((first, array[first : first + size]) for first in range(0, len(array), size))
    buffers: dict[np.dtype, Buffer] = {}
    for first, part in parts:
        matrix = _contiguous(part)
        buffer = buffers.setdefault(part.dtype, Buffer(part.dtype))
        yield Chunk(matrix._replace(cells=buffer.put(matrix.cells)), first, len(part))


def _all_cells(table: Table) -> Matrix:
    if isinstance(table.remote, DeviceTable):
        return table.remote.matrix
    matrix = table.raw() if table.array is None else _contiguous(table.array)
    assert isinstance(matrix, Matrix)
    device.require_memory(matrix.cells.nbytes, "linear_leaves")
    return _uploaded(matrix)


@inline_jit
def is_categorical(feature: Record) -> bool:
    """Whether a feature is categorical, which its lack of edges shows."""
    return bool(feature.first_edge < 0)


@inline_jit
def row_goes_right(bins: Ints, row: int, split: Record) -> bool:
    """Route a row by its bins."""
    bin_ = bins[row, split.feature >> 3] >> 8 * (split.feature & 7) & 255
    if split.is_categorical:
        return category_goes_right(bin_, split)
    return number_goes_right(unsigned(bin_), split.bin_threshold, split.missing_left)


@inline_jit
def find_leaf(tree: DeviceTree, row: int) -> int:
    """The index of a row's leaf."""
    index = 0
    while tree.nodes[index].left:
        index = tree.nodes[index].left + row_goes_right(tree.bins, row, tree.splits[index])
    return index


@inline_jit
def _bin_of(value: float, feature: Record, edges: Floats) -> int:
    if not is_categorical(feature):
        return _search_sorted(edges, feature.first_edge, feature.n_bins - 1, value)
    bin_ = value + (FIRST_CATEGORY_BIN - feature.first_category)
    if FIRST_CATEGORY_BIN <= bin_ < feature.n_bins:
        return int(bin_)
    return OTHER_BIN if value == value else MISSING_BIN


@Kernel
def _bin_rows(chunk: Chunk, features: Records, edges: Floats, bins: Ints) -> None:
    row, word = divmod(cuda.grid(1), bins.shape[1])
    if row < chunk.n_rows:
        packed = 0
        for index in range(8 * word, min(8 * word + 8, len(features))):
            feature = features[index]
            bin_ = _bin_of(read_cell(chunk.cells, row, feature.column), feature, edges)
            # The last byte holds the word's sign, so it is added as a signed value.
            packed |= (bin_ - 2 * (bin_ & 128) if index & 7 == 7 else bin_) << 8 * (index & 7)
        bins[chunk.first_row + row, word] = packed


def _sampled_features(
    table: Table, weight: Floats | None, max_bins: int, seed: int
) -> list[Feature]:
    """Find the features from a sample of the rows.

    A whole column is copied to the host only if it has few values and the sample missed one.
    """
    assert isinstance(table.remote, DeviceTable)
    rows = bin_edges.sample_rows(table.n_rows, weight, max_bins, seed)
    columns = [j for j in range(table.schema.n_columns) if j not in table.schema.unused_columns]
    sample = table.remote.take(np.arange(table.n_rows) if rows is None else rows).T.copy()
    sample_weight = weight if rows is None else None
    values = {j: sample[j] for j in columns}
    edges = {j: bin_edges.quantile_edges(values[j], sample_weight, max_bins) for j in columns}
    if rows is not None:
        few = [j for j in columns if len(edges[j]) < max_bins]
        known = {j: np.unique(values[j][~np.isnan(values[j])]) for j in few}
        for j in table.remote.with_unknown_values(known):
            values[j] = table.column(j)
            edges[j] = bin_edges.quantile_edges(values[j], weight, max_bins)
    by_column = (numeric_features(j, edges[j], values[j]) for j in columns)
    return widest_first([feature for features in by_column for feature in features])


class DeviceBinned:
    """The training table and any evaluation tables, binned on the GPU."""

    def __init__(
        self,
        tables: Sequence[Table],
        weight: Floats | None,
        n_outputs: int,
        max_bins: int,
        seed: int,
        queue: TaskQueue,
    ) -> None:
        self.tables = tables
        if tables[0].remote is None or tables[0].array is not None:
            self.features = find_features(queue, tables, weight, max_bins, seed)
        else:
            self.features = _sampled_features(tables[0], weight, max_bins, seed)
        self._starts = np.cumsum([0, *(table.n_rows for table in tables)]).tolist()
        n_rows = self._starts[-1]
        n_tiles = max(-(-len(self.features) // TILE), 1)
        row_bytes = n_tiles * TILE + _ROW_BYTES + _OUTPUT_BYTES * n_outputs
        device.require_memory(n_rows * row_bytes, "this fit")
        self.bins = device.empty((n_rows, 2 * n_tiles), np.int64)
        thresholds = thresholds_of(self.features, False)
        records = np.zeros(len(self.features), _FEATURE)
        for name in "column", "n_bins", "first_category":
            records[name] = [getattr(feature, name) for feature in self.features]
        records["first_edge"] = -1
        records["first_edge"][: len(thresholds.first_edge) - 1] = thresholds.first_edge[:-1]
        self.records = device.upload(records)
        edges = device.upload(thresholds.edges)
        for start, table in zip(self._starts, tables if self.features else (), strict=False):
            for chunk in chunks(table):
                placed = chunk._replace(first_row=start + chunk.first_row)
                _bin_rows.each(chunk.n_rows * 2 * n_tiles, placed, self.records, edges, self.bins)

    def bins_of(self, rows: Ints) -> Floats:
        """A host copy of some rows' bins, as (features, rows)."""
        n_rows, n_words = self.bins.shape
        as_bytes = Matrix(device.flat_view(self.bins).view(np.uint8), 8 * n_words, 1)
        return DeviceTable(as_bytes, (n_rows, len(self.features))).take(rows).T

    @cached_property
    def raw(self) -> list[Chunk]:
        """Each table's raw values, which only slopes need."""
        return [
            Chunk(_all_cells(table), start, table.n_rows)
            for table, start in zip(self.tables, self._starts, strict=False)
        ]
