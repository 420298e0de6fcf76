"""Binning tables, and the four layouts in which the CPU stores bins.

Histograms read bins by row, and partitioning reads them by feature. Eight neighbouring features
form a *tile*, whose sums for one bin fill a SIMD vector. Dense rows are stored in *panels* of four
tiles, so that one cache line holds a row's bins for 32 features.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from slopewood._runtime.arrays import Array, Ints, Matrix, aligned_zeros, as_matrix, disk_backed
from slopewood._runtime.jit import inline_jit, signed, unsigned
from slopewood._runtime.parallel import N_ACTIVE, SERIAL_QUEUE, TaskQueue, map_tasks, parallel
from slopewood._runtime.simd import local_ints
from slopewood.data.bin_edges import MAX_EDGES, bin_values, search_tables
from slopewood.data.binning import Feature, stack_sparse
from slopewood.data.table import Table

QUAD, TILE, PANEL = 4, 8, 32  # numbers of features
PACKED_SHARE = 0.8  # below this `colsample`, copying each tree's features into panels saves time
_TASK_ROWS = 4096
_CACHED_ROWS = 256
# The largest share of cells outside their feature's most frequent bin for which `SkewedBins` is
# faster. A listed cell costs as much as four cells of a panel.
_MAX_UNCOMMON = 0.2
_MIN_SKEWED_CELLS = 2**22  # with fewer, the saving does not repay compiling another grower
_SKEW_SAMPLE_ROWS = 256


class DenseBins(NamedTuple):
    """Every cell twice: by feature, and in panels. The panels hold only the training rows."""

    columns: Array  # (features, rows)
    panels: Array
    n_rows: int  # in a panel
    n_packed: int  # features in the panels
    width: int  # of all panels together, including the last one's padding


class PanelBins(NamedTuple):
    """Every cell once, for a table that is larger than memory. Partitioning is slower."""

    panels: Array
    n_rows: int
    n_packed: int
    width: int


class SparseBins(NamedTuple):
    """The stored cells, by row and by feature. All other cells are in their feature's zero bin."""

    cells: NDArray[np.uint32]  # by row, as positions in a histogram
    row_starts: Ints
    bins: Array  # by feature
    rows: NDArray[np.int32]
    feature_starts: Ints
    zero_bins: Array


class SkewedBins(NamedTuple):
    """A dense table whose cells are mostly in their feature's most frequent bin, as if one-hot.

    It is partitioned like a dense table, and its histograms are filled like a sparse table's.
    """

    columns: Array
    cells: NDArray[np.uint32]
    row_starts: Ints
    zero_bins: Array  # each feature's most frequent bin


Bins = DenseBins | PanelBins | SparseBins | SkewedBins


def count_bins(features: Sequence[Feature]) -> Ints:
    """Each feature's number of bins."""
    return np.array([feature.n_bins for feature in features], np.int64)


def tile_starts(n_bins: Ints) -> Ints:
    """Where each tile's bins begin in a histogram. A tile is as long as its longest feature."""
    starts = np.zeros(-(-len(n_bins) // TILE) + 1, np.int64)
    np.cumsum(np.maximum.reduceat(n_bins, np.arange(0, len(n_bins), TILE)), out=starts[1:])
    return starts


def longest_panel(starts: Ints, panel_tiles: int = PANEL // TILE) -> int:
    """The largest total length of the tiles in one panel."""
    return int(np.diff(np.append(starts[::panel_tiles], starts[-1])).max())


@inline_jit
def panel_stride(width: int, panel: int) -> int:
    """The number of bins that are stored for each row of a panel."""
    return min(width - panel * PANEL, PANEL)


def _padded_width(n_features: int) -> int:
    """The last panel's width is a power of two, so that no row straddles a cache line."""
    full = max(n_features - 1, 0) // PANEL * PANEL
    return full + max(1 << (n_features - full - 1).bit_length(), QUAD)


class FeaturePacker:
    """Chooses which features to pack into panels for a tree that samples features."""

    def __init__(self, n_bins: Ints) -> None:
        self._n_bins = n_bins
        self._starts = tile_starts(n_bins)
        self._longest_panel = longest_panel(self._starts)

    def choose(self, allowed: Array) -> tuple[Ints, Ints]:
        """The allowed features and their tiles' starts.

        Regrouping features can make the tiles longer. If they would no longer fit in the memory for
        all features, the result is all features.
        """
        features = np.flatnonzero(allowed)
        starts = tile_starts(self._n_bins[features])
        if starts[-1] > self._starts[-1] or longest_panel(starts) > self._longest_panel:
            return np.arange(len(allowed)), self._starts
        return features, starts


def bin_tables(
    queue: TaskQueue, tables: Sequence[Table], features: Sequence[Feature], like: Bins | None = None
) -> Bins:
    """Bin the training table, followed by any others, in the fastest layout or that of `like`."""
    dtype = np.min_scalar_type(max((feature.n_bins for feature in features), default=1) - 1)
    if tables[0].sparse is not None:
        return _bin_sparse(tables, features, dtype)
    n_rows, n_train = sum(table.n_rows for table in tables), tables[0].n_rows
    if tables[0].is_on_disk:
        return _bin_to_disk(queue, tables, features, n_rows, dtype)
    columns = np.empty((len(features), n_rows), dtype)
    _bin_columns(queue, tables, features, columns)
    lists_cells = isinstance(like, SkewedBins)
    # A cluster's workers might decide differently, but must lay out their histograms alike.
    if like is None and tables[0].comm.is_local:
        lists_cells = is_skewed(len(features), n_train, lambda rows: columns[:, rows])
    if lists_cells:
        return _skewed_bins(queue, columns, features, n_train)
    return pack(queue, with_new_panels(columns, n_train), np.arange(len(features)))


def with_new_panels(columns: Array, n_rows: int) -> DenseBins:
    """Dense bins whose panels have room for all features, and are yet to be filled by `pack`."""
    panels = aligned_zeros(n_rows * _padded_width(len(columns)), columns.dtype)
    return DenseBins(columns, panels, n_rows, n_packed=0, width=0)


def pack(queue: TaskQueue, bins: DenseBins, features: Ints) -> DenseBins:
    """Overwrite the panels with some of the features."""
    words = bins.panels.view(f"u{min(QUAD * bins.panels.itemsize, 8)}")
    width = _padded_width(len(features))
    n_tasks = -(-bins.n_rows // _TASK_ROWS)
    _fill_panels(queue, n_tasks, bins.columns, features, bins.n_rows, width, words)
    return bins._replace(n_packed=len(features), width=width)


@parallel
def _fill_panels(
    task: int, thread: int, columns: Array, features: Ints, n_train: int, width: int, words: Array
) -> None:
    last, bits = len(features) - 1, 8 * columns.itemsize
    stop = min(n_train, (task + 1) * _TASK_ROWS)
    low, high = local_ints(_CACHED_ROWS), local_ints(_CACHED_ROWS)
    for start in range(task * _TASK_ROWS, stop, _CACHED_ROWS):
        size = min(_CACHED_ROWS, stop - start)
        for first in range(0, len(features), QUAD):
            panel = first // PANEL
            # Padding repeats the last feature, which keeps its bins within the tile's length.
            a = columns[features[first]]
            b = columns[features[min(first + 1, last)]]
            c, d = columns[features[min(first + 2, last)]], columns[features[min(first + 3, last)]]
            stride = panel_stride(width, panel) // QUAD
            origin = (panel * PANEL * n_train + first % PANEL) // QUAD
            # Joining the bins vectorises only in a loop apart from the scattered stores.
            for i in range(size):
                row = unsigned(start + i)
                low[i] = signed(a[row]) | signed(b[row]) << bits
                high[i] = signed(c[row]) | signed(d[row]) << bits
                if bits < 32:
                    low[i] |= high[i] << 2 * bits
            for i in range(size):
                at = origin + (start + i) * stride
                if bits < 32:
                    words[unsigned(at)] = low[i]
                else:  # exact splits can need 32-bit bins, and four of those take two words
                    words[unsigned(2 * at)], words[unsigned(2 * at + 1)] = low[i], high[i]


def _bin_columns(
    queue: TaskQueue, tables: Sequence[Table], features: Sequence[Feature], columns: Array
) -> None:
    start = 0
    for table in tables:
        _bin_dense(queue, table, features, columns, start)
        start += table.n_rows


def _bin_dense(
    queue: TaskQueue, table: Table, features: Sequence[Feature], columns: Array, start: int
) -> None:
    """Numeric features with one-byte bins take a vectorised kernel, and the others NumPy."""
    vectorised = {
        index: feature.edges
        for index, feature in enumerate(features)
        if feature.edges is not None and columns.itemsize == 1 and len(feature.edges) <= MAX_EDGES
    }

    def bin_matrix(queue: TaskQueue, array: Array, sources: list[int], targets: list[int]) -> None:
        edges = search_tables([np.append(-np.inf, vectorised[j][1:]) for j in targets], array.dtype)
        pairs = np.column_stack([sources, targets]).astype(np.int64)
        n_tasks = -(-len(array) // _TASK_ROWS)
        _bin_rows(queue, n_tasks, as_matrix(array), len(array), pairs, edges, columns, start)

    if vectorised and table.array is not None:
        bin_matrix(queue, table.array, [features[j].column for j in vectorised], [*vectorised])
    by_column: dict[int, list[int]] = {}  # a column of many categories has several features
    for index, feature in enumerate(features):
        if index not in vectorised or table.array is None:
            by_column.setdefault(feature.column, []).append(index)
    # The threads take whole columns if there are enough, because reading one is serial.
    is_serial = table.n_rows <= _TASK_ROWS or table.is_on_disk
    has_few = table.array is None and len(by_column) < queue[N_ACTIVE]
    outer, inner = (SERIAL_QUEUE, queue) if is_serial or has_few else (queue, SERIAL_QUEUE)

    def bin_column(column: int) -> None:
        values = table.column(column)
        for index in by_column[column]:
            if index in vectorised:
                bin_matrix(inner, values[:, None], [0], [index])
            else:
                columns[index, start : start + table.n_rows] = features[index].bins(values)

    map_tasks(outer, bin_column, [*by_column])


@parallel
def _bin_rows(
    task: int,
    thread: int,
    matrix: Matrix,
    n_rows: int,
    pairs: Ints,
    edges: Array,
    columns: Array,
    offset: int,
) -> None:
    """Each of the `pairs` is a column of the matrix, and the feature that is binned from it."""
    stop = min(n_rows, (task + 1) * _TASK_ROWS)
    for start in range(task * _TASK_ROWS, stop, _CACHED_ROWS):
        size = min(_CACHED_ROWS, stop - start)
        for j in range(len(pairs)):
            out = columns[pairs[j, 1]]
            bin_values(matrix, pairs[j, 0], start, size, edges, j, out, offset + start)


def _bin_to_disk(
    queue: TaskQueue,
    tables: Sequence[Table],
    features: Sequence[Feature],
    n_rows: int,
    dtype: np.dtype,
) -> PanelBins:
    """Bin four features at a time, so that little else is ever in memory."""
    width, word = -(-len(features) // QUAD) * QUAD, f"V{QUAD * dtype.itemsize}"
    quad = with_new_panels(np.empty((QUAD, n_rows), dtype), n_rows)
    panels = disk_backed(n_rows * width, dtype)
    for first in range(0, len(features), QUAD):
        quad_features, panel = features[first : first + QUAD], first // PANEL
        _bin_columns(queue, tables, quad_features, quad.columns)
        rows = panels[panel * PANEL * n_rows :][: panel_stride(width, panel) * n_rows]
        packed = pack(queue, quad, np.arange(len(quad_features))).panels
        rows.view(word).reshape(n_rows, -1)[:, first % PANEL // QUAD] = packed.view(word)
    return PanelBins(panels, n_rows, len(features), width)


def _first_cells(features: Sequence[Feature]) -> NDArray[np.uint32]:
    """The position of each feature's first bin in a histogram."""
    tiles, lanes = np.divmod(np.arange(len(features)), TILE)
    return (tile_starts(count_bins(features))[tiles] * TILE + lanes).astype(np.uint32)


def _bin_sparse(
    tables: Sequence[Table], features: Sequence[Feature], dtype: np.dtype
) -> SparseBins:
    picked = stack_sparse(tables)[:, [feature.column for feature in features]]
    picked.sort_indices()
    bins, zero_bins = np.empty(picked.nnz, dtype), np.empty(len(features), dtype)
    for index, feature in enumerate(features):
        stored = slice(picked.indptr[index], picked.indptr[index + 1])
        found = feature.bins(np.append(picked.data[stored], 0.0))
        bins[stored], zero_bins[index] = found[:-1], found[-1]
    cells = np.repeat(_first_cells(features), np.diff(picked.indptr)) + bins * np.uint32(TILE)
    by_row = sparse.csc_array((cells, picked.indices, picked.indptr), picked.shape).tocsr()
    return SparseBins(
        cells=by_row.data,
        row_starts=by_row.indptr.astype(np.int64),
        bins=bins,
        rows=picked.indices.astype(np.int32, copy=False),
        feature_starts=picked.indptr.astype(np.int64),
        zero_bins=zero_bins,
    )


def _sampled_rows(n_rows: int) -> Ints:
    return np.arange(0, n_rows, n_rows // _SKEW_SAMPLE_ROWS | 1)


def _majority_bins(sample: Array) -> Array:
    """Each feature's median bin. If one bin holds most of the rows, that is the one."""
    return np.sort(sample)[:, sample.shape[1] // 2].copy()


def is_skewed(n_features: int, n_rows: int, bins_of: Callable[[Ints], Array]) -> bool:
    """Whether `SkewedBins` suits a dense table. `bins_of` gives some rows as (features, rows)."""
    if n_features < PANEL or n_features * n_rows < _MIN_SKEWED_CELLS:
        return False
    sample = bins_of(_sampled_rows(n_rows))
    return bool(np.mean(sample != _majority_bins(sample)[:, None]) <= _MAX_UNCOMMON)


def _skewed_bins(
    queue: TaskQueue, columns: Array, features: Sequence[Feature], n_train: int
) -> SkewedBins:
    common = _majority_bins(columns[:, _sampled_rows(n_train)])
    first_cells, starts = _first_cells(features), np.zeros(n_train + 2, np.int64)
    n_tasks = -(-n_train // _TASK_ROWS)
    _list_uncommon(queue, n_tasks, columns, common, first_cells, starts[2:], first_cells[:0])
    cells = np.empty(np.cumsum(starts, out=starts)[-1] + 1, np.uint32)
    _list_uncommon(queue, n_tasks, columns, common, first_cells, starts[1:-1], cells)
    return SkewedBins(columns, cells, starts[:-1], common)


@parallel
def _list_uncommon(
    task: int,
    thread: int,
    columns: Array,
    common: Array,
    first_cells: Array,
    starts: Ints,
    cells: Array,
) -> None:
    """List each row's uncommon cells, advancing its start. If `cells` is empty, only count them."""
    cursors = starts[task * _TASK_ROWS : (task + 1) * _TASK_ROWS]
    found = local_ints(_CACHED_ROWS)
    for feature in range(len(columns)):
        bins, common_bin = columns[feature, task * _TASK_ROWS :], common[feature]
        for i in range(0 if len(cells) else len(cursors)):
            cursors[i] += bins[i] != common_bin
        for start in range(0, len(cursors) if len(cells) else 0, _CACHED_ROWS):
            n_found = 0  # listing the rows first avoids a branch that the CPU cannot predict
            for i in range(start, min(start + _CACHED_ROWS, len(cursors))):
                found[unsigned(n_found)] = i
                n_found += bins[unsigned(i)] != common_bin
            for j in range(n_found):
                i = unsigned(found[j])
                cells[unsigned(cursors[i])] = first_cells[feature] + TILE * bins[i]
                cursors[i] += 1
