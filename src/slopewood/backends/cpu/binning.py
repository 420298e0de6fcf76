"""From tables to bins, in the layout that suits them.

Binning into lists of the cells that are not in their feature's commonest bin.

Bins in memory: by row for histograms, and by column for partitioning.

Eight neighbouring features form a *tile*, whose cells for one bin fill a vector. Dense rows are
stored in *panels* of four tiles, so that one cache line brings 32 features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from slopewood._runtime.arrays import Array, Ints, Matrix, aligned_zeros, as_matrix, disk_backed
from slopewood._runtime.jit import inline_jit, kernel, signed, unsigned
from slopewood._runtime.parallel import N_THREADS, TaskQueue, map_threads, parallel
from slopewood.data.bin_edges import MAX_EDGES, bin_values, search_tables
from slopewood.data.binning import Feature, stack_sparse
from slopewood.data.table import Table

QUAD, TILE, PANEL = 4, 8, 32


class DenseBins(NamedTuple):
    """Every cell twice. Only training rows are in `panels`, and only the features in use."""

    columns: Array  # (features, rows)
    panels: Array
    n_rows: int  # in a panel
    n_packed: int
    width: int  # of all panels, with the last one's padding


class PanelBins(NamedTuple):
    """Every cell once, for a table that is larger than memory. Partitioning is slower."""

    panels: Array
    n_rows: int
    n_packed: int
    width: int


class SparseBins(NamedTuple):
    """The stored cells, twice. Every other cell is in its feature's bin for zero."""

    cells: NDArray[np.uint32]  # by row: positions in a histogram
    row_starts: Ints
    bins: Array  # by feature
    rows: NDArray[np.int32]
    feature_starts: Ints
    zero_bins: Array


class SkewedBins(NamedTuple):
    """A dense table's, if most cells are in their feature's commonest bin, as with one-hot columns.

    It is partitioned as a dense table, and its histograms are filled as a sparse one's.
    """

    columns: Array
    cells: NDArray[np.uint32]
    row_starts: Ints
    zero_bins: Array  # the commonest


Bins = DenseBins | PanelBins | SparseBins | SkewedBins


def tile_starts(n_bins: Ints) -> Ints:
    """Where each tile's bins begin in a histogram. A tile is as long as its longest feature."""
    starts = np.zeros(-(-len(n_bins) // TILE) + 1, np.int64)
    np.cumsum(np.maximum.reduceat(n_bins, np.arange(0, len(n_bins), TILE)), out=starts[1:])
    return starts


def count_bins(features: Sequence[Feature]) -> Ints:
    """Each feature's number of bins."""
    return np.array([feature.n_bins for feature in features], np.int64)


def padded_width(n_features: int) -> int:
    """The last panel's is a power of two, so that no row straddles a cache line."""
    whole = max(n_features - 1, 0) // PANEL * PANEL
    return whole + max(1 << (n_features - whole - 1).bit_length(), QUAD)


@inline_jit
def panel_stride(width: int, panel: int) -> int:
    """Bins stored for each row of a panel."""
    return min(width - panel * PANEL, PANEL)


_RUN_ROWS = 4096
_MAX_UNCOMMON = 0.2  # of the cells; a listed one costs as much as four of a panel's
_MIN_SKEWED_CELLS = 2**22  # fewer do not repay compiling another grower


def _first_cells(features: Sequence[Feature]) -> NDArray[np.uint32]:
    """Each feature's place in a histogram."""
    numbers = np.arange(len(features))
    return (tile_starts(count_bins(features))[numbers // TILE] * TILE + numbers % TILE).astype(
        np.uint32
    )


@kernel
def _list_uncommon(
    columns: Array, common: Array, firsts: Array, starts: Ints, cells: Array
) -> None:
    """Without room for cells, count each row's; else list them, moving each start to its stop."""
    for start in range(0, len(starts), _RUN_ROWS):
        own = starts[start : start + _RUN_ROWS]
        for feature in range(len(columns)):
            bins, usual, first = columns[feature, start:], common[feature], firsts[feature]
            for i in range(0 if len(cells) else len(own)):
                own[i] += bins[i] != usual
            for i in range(len(own) if len(cells) else 0):
                if bins[i] != usual:
                    cells[unsigned(own[i])] = first + TILE * bins[i]
                    own[i] += 1


def as_skewed(columns: Array, features: Sequence[Feature], n_train: int) -> SkewedBins | None:
    """A dense table's bins as lists, if that is faster."""
    if len(features) < PANEL or len(features) * n_train < _MIN_SKEWED_CELLS:
        return None
    sample = columns[:, : n_train : n_train // 256 | 1]
    common = np.sort(sample)[:, sample.shape[1] // 2].copy()  # the median, where it matters
    if np.mean(sample != common[:, None]) > _MAX_UNCOMMON:
        return None
    firsts, starts = _first_cells(features), np.zeros(n_train + 2, np.int64)
    _list_uncommon(columns, common, firsts, starts[2:], firsts[:0])
    cells = np.empty(np.cumsum(starts, out=starts)[-1] + 1, np.uint32)
    _list_uncommon(columns, common, firsts, starts[1:-1], cells)
    return SkewedBins(columns, cells, starts[:-1], common)


def bin_sparse(tables: Sequence[Table], features: Sequence[Feature], dtype: np.dtype) -> SparseBins:
    """Bin sparse tables, without making them dense."""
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
        by_row.data,
        by_row.indptr.astype(np.int64),
        bins,
        picked.indices.astype(np.int32, copy=False),
        picked.indptr.astype(np.int64),
        zero_bins,
    )


_TASK_ROWS = 4096
_CACHED_ROWS = 256


def bin_tables(queue: TaskQueue, tables: Sequence[Table], features: Sequence[Feature]) -> Bins:
    """Bin the training table, followed by any others."""
    dtype = np.min_scalar_type(max((feature.n_bins for feature in features), default=1) - 1)
    if tables[0].sparse is not None:
        return bin_sparse(tables, features, dtype)
    n_rows, n_train = sum(table.n_rows for table in tables), tables[0].n_rows
    if tables[0].is_on_disk:
        return _bin_panels(queue, tables, features, n_rows, dtype)
    columns = np.empty((len(features), n_rows), dtype)
    _bin_columns(queue, tables, features, columns)
    # Shards might choose differently, and must lay out their histograms alike.
    if tables[0].comm.is_local and (skewed := as_skewed(columns, features, n_train)):
        return skewed
    panels = aligned_zeros(n_train * padded_width(len(features)), dtype)
    return pack(queue, DenseBins(columns, panels, n_train, 0, 0), np.arange(len(features)))


def _bin_columns(
    queue: TaskQueue, tables: Sequence[Table], features: Sequence[Feature], columns: Array
) -> None:
    start = 0
    for table in tables:
        _bin_dense(queue, table, features, columns, start)
        start += table.n_rows


def _bin_panels(
    queue: TaskQueue,
    tables: Sequence[Table],
    features: Sequence[Feature],
    n_rows: int,
    dtype: np.dtype,
) -> PanelBins:
    """Four features at a time, so that little else is ever in memory."""
    width, word = -(-len(features) // QUAD) * QUAD, f"V{QUAD * dtype.itemsize}"
    quad = DenseBins(np.empty((QUAD, n_rows), dtype), np.empty(QUAD * n_rows, dtype), n_rows, 0, 0)
    panels = disk_backed(n_rows * width, dtype)
    for first in range(0, len(features), QUAD):
        own, panel = features[first : first + QUAD], first // PANEL
        _bin_columns(queue, tables, own, quad.columns)
        rows = panels[panel * PANEL * n_rows :][: panel_stride(width, panel) * n_rows]
        packed = pack(queue, quad, np.arange(len(own))).panels
        rows.view(word).reshape(n_rows, -1)[:, first % PANEL // QUAD] = packed.view(word)
    return PanelBins(panels, n_rows, len(features), width)


def pack(queue: TaskQueue, bins: DenseBins, features: Ints) -> DenseBins:
    """Overwrite the panels with some of the features."""
    words = bins.panels.view(f"u{min(QUAD * bins.panels.itemsize, 8)}")
    width = padded_width(len(features))
    n_tasks = -(-bins.n_rows // _TASK_ROWS)
    _fill_panels(queue, n_tasks, bins.columns, features, bins.n_rows, width, words)
    return bins._replace(n_packed=len(features), width=width)


def _bin_dense(
    queue: TaskQueue, table: Table, features: Sequence[Feature], columns: Array, start: int
) -> None:
    quick = {
        index: feature.edges
        for index, feature in enumerate(features)
        if feature.edges is not None and columns.itemsize == 1 and len(feature.edges) <= MAX_EDGES
    }

    def bin_matrix(array: Array, sources: list[int], targets: list[int]) -> None:
        edges = search_tables(
            [np.append(-np.inf, quick[index][1:]) for index in targets], array.dtype
        )
        pairs = np.column_stack([sources, targets]).astype(np.int64)
        n_tasks = -(-len(array) // _TASK_ROWS)
        _bin_rows(queue, n_tasks, as_matrix(array), len(array), pairs, edges, columns, start)

    if quick and table.array is not None:
        bin_matrix(table.array, [features[index].column for index in quick], list(quick))
    for index, feature in enumerate(features):
        if index in quick and table.array is None:
            bin_matrix(table.column(feature.column)[:, None], [0], [index])

    def bin_slowly(index: int) -> None:
        values = table.column(features[index].column)
        columns[index, start : start + table.n_rows] = features[index].bins(values)

    others = [index for index in range(len(features)) if index not in quick]
    map_threads(
        bin_slowly,
        others,
        1 if table.n_rows <= _TASK_ROWS or table.is_on_disk else int(queue[N_THREADS]),
    )


@parallel
def _bin_rows(
    task: int,
    member: int,
    matrix: Matrix,
    n_rows: int,
    pairs: Ints,
    edges: Array,
    columns: Array,
    offset: int,
) -> None:
    stop = min(n_rows, (task + 1) * _TASK_ROWS)
    for start in range(task * _TASK_ROWS, stop, _CACHED_ROWS):
        size = min(_CACHED_ROWS, stop - start)
        for j in range(len(pairs)):
            out = columns[pairs[j, 1]]
            bin_values(matrix, pairs[j, 0], start, size, edges, j, out, offset + start)


@parallel
def _fill_panels(
    task: int, member: int, columns: Array, features: Ints, n_train: int, width: int, words: Array
) -> None:
    last, bits = len(features) - 1, 8 * columns.itemsize
    stop = min(n_train, (task + 1) * _TASK_ROWS)
    for start in range(task * _TASK_ROWS, stop, _CACHED_ROWS):
        for first in range(0, len(features), QUAD):
            panel = first // PANEL
            a = columns[features[first]]
            b = columns[features[min(first + 1, last)]]
            c, d = columns[features[min(first + 2, last)]], columns[features[min(first + 3, last)]]
            stride = panel_stride(width, panel) // QUAD
            origin = (panel * PANEL * n_train + first % PANEL) // QUAD
            # Beyond the last feature, lanes repeat it, and so stay within its tile's bins.
            for row in range(start, min(start + _CACHED_ROWS, stop)):
                i = unsigned(row)
                low, high = signed(a[i]) | signed(b[i]) << bits, signed(c[i]) | signed(d[i]) << bits
                at = origin + row * stride
                if bits < 32:
                    words[unsigned(at)] = low | high << 2 * bits
                else:  # exact splits can need 32-bit bins, and four of those take two words
                    words[unsigned(2 * at)], words[unsigned(2 * at + 1)] = low, high
