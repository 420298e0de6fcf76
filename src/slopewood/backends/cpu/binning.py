"""From tables to bins, in the layout that suits them."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Array, Ints, Matrix, aligned_zeros, as_matrix, spilled
from slopewood.backends.cpu.bins import (
    PANEL,
    QUAD,
    Bins,
    DenseBins,
    PanelBins,
    padded_width,
    panel_stride,
)
from slopewood.backends.cpu.listing import as_skewed, bin_sparse
from slopewood.data.features import Feature
from slopewood.data.search import MOST_EDGES, bin_values, ladders
from slopewood.data.table import Table
from slopewood.jit import signed, unsigned
from slopewood.spread import N_MEMBERS, Board, parallel
from slopewood.threads import map_threads

_TASK_ROWS = 4096
_CACHED_ROWS = 256


def bin_tables(board: Board, tables: Sequence[Table], features: Sequence[Feature]) -> Bins:
    """Bin the training table, followed by any others."""
    dtype = np.min_scalar_type(max((feature.n_bins for feature in features), default=1) - 1)
    if tables[0].sparse is not None:
        return bin_sparse(tables, features, dtype)
    n_rows, n_train = sum(table.n_rows for table in tables), tables[0].n_rows
    if tables[0].is_spilled:
        return _bin_panels(board, tables, features, n_rows, dtype)
    columns = np.empty((len(features), n_rows), dtype)
    _bin_columns(board, tables, features, columns)
    # Shards might choose differently, and must lay out their histograms alike.
    if tables[0].shard.is_whole and (skewed := as_skewed(columns, features, n_train)):
        return skewed
    panels = aligned_zeros(n_train * padded_width(len(features)), dtype)
    return pack(board, DenseBins(columns, panels, n_train, 0, 0), np.arange(len(features)))


def _bin_columns(
    board: Board, tables: Sequence[Table], features: Sequence[Feature], columns: Array
) -> None:
    start = 0
    for table in tables:
        _bin_dense(board, table, features, columns, start)
        start += table.n_rows


def _bin_panels(
    board: Board, tables: Sequence[Table], features: Sequence[Feature], n_rows: int, dtype: np.dtype
) -> PanelBins:
    """Four features at a time, so that little else is ever in memory."""
    width, word = -(-len(features) // QUAD) * QUAD, f"V{QUAD * dtype.itemsize}"
    quad = DenseBins(np.empty((QUAD, n_rows), dtype), np.empty(QUAD * n_rows, dtype), n_rows, 0, 0)
    panels = spilled(n_rows * width, dtype)
    for first in range(0, len(features), QUAD):
        own, panel = features[first : first + QUAD], first // PANEL
        _bin_columns(board, tables, own, quad.columns)
        rows = panels[panel * PANEL * n_rows :][: panel_stride(width, panel) * n_rows]
        packed = pack(board, quad, np.arange(len(own))).panels
        rows.view(word).reshape(n_rows, -1)[:, first % PANEL // QUAD] = packed.view(word)
    return PanelBins(panels, n_rows, len(features), width)


def pack(board: Board, bins: DenseBins, features: Ints) -> DenseBins:
    """Overwrite the panels with some of the features."""
    words = bins.panels.view(f"u{min(QUAD * bins.panels.itemsize, 8)}")
    width = padded_width(len(features))
    n_tasks = -(-bins.n_rows // _TASK_ROWS)
    _fill_panels(board, n_tasks, bins.columns, features, bins.n_rows, width, words)
    return bins._replace(n_packed=len(features), width=width)


def _bin_dense(
    board: Board, table: Table, features: Sequence[Feature], columns: Array, start: int
) -> None:
    quick = {
        index: feature.edges
        for index, feature in enumerate(features)
        if feature.edges is not None and columns.itemsize == 1 and len(feature.edges) <= MOST_EDGES
    }

    def bin_matrix(array: Array, sources: list[int], targets: list[int]) -> None:
        edges = ladders([np.append(-np.inf, quick[index][1:]) for index in targets], array.dtype)
        pairs = np.column_stack([sources, targets]).astype(np.int64)
        n_tasks = -(-len(array) // _TASK_ROWS)
        _bin_rows(board, n_tasks, as_matrix(array), len(array), pairs, edges, columns, start)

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
        1 if table.n_rows <= _TASK_ROWS or table.is_spilled else int(board[N_MEMBERS]),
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
