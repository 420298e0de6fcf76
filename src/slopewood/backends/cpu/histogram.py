"""Filling histograms.

Rows are added into packed integer *cells*, which are flushed after each chunk into float64 that
hold exact integers. Sums are therefore the same in any order. A histogram holds running sums over
the bins; for each bin of a tile it has a vector of gradients, one of Hessians and, if rows must be
counted, one of counts. With vector leaves, each tile holds one such *plane* for each output.
"""

from typing import NamedTuple

from slopewood.arrays import Array, Floats, Ints
from slopewood.backends.cpu.bins import (
    PANEL,
    QUAD,
    TILE,
    Bins,
    DenseBins,
    PanelBins,
    SkewedBins,
    SparseBins,
    panel_stride,
)
from slopewood.backends.cpu.packing import CHUNK, COUNT_BITS, Packed
from slopewood.backends.cpu.partition import Partition, RowIds, gather_rows
from slopewood.jit import by_first_argument, rule, signed, step, unsigned
from slopewood.memory import prefetch
from slopewood.simd import Vector, keep_apart, lane, load, splat, store, to_float, unzip, vector

AHEAD = 24  # rows between a prefetch and its use
_NEAR_AHEAD, _CACHED_BINS = 10, 2**23  # enough for a table that stays in L3
_WIDE_TILE = 2 * TILE


class Histograms(NamedTuple):
    """The memory that histograms live in, and their shape."""

    pool: Floats
    tile_starts: Ints
    bin_size: int  # floats for each bin of a tile
    n_planes: int
    cells: Ints  # (threads, cells of a panel); all zero between uses
    chunks: RowIds  # (threads, CHUNK + AHEAD)


@rule
def _read_row(words: Ints, row: int, is_wide: bool) -> Vector:
    return load(words, 2 * row, 2) if is_wide else splat(words[unsigned(row)], 2)


@rule
def _add(cells: Ints, cell: int, packed: Vector, is_wide: bool) -> None:
    if is_wide:
        store(cells, 2 * cell, load(cells, 2 * cell, 2) + packed)
    else:
        cells[unsigned(cell)] += lane(packed, 0)


@rule
def _add_quads(
    bins: DenseBins,
    tile: int,
    n_quads: int,
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    starts: Ints,
    cells: Ints,
    is_wide: bool,
) -> None:
    """Add rows to runs of four features, from a tile's first on."""
    panel, skipped = tile * TILE // PANEL, tile * TILE % PANEL
    stride, panels = panel_stride(bins.width, panel), bins.panels
    origin, last = panel * PANEL * bins.n_rows + skipped, len(starts) - 1
    own = starts[tile], starts[tile + 1], starts[min(tile + 2, last)], starts[min(tile + 3, last)]
    first_cells = (vector(own) - starts[tile - skipped // TILE]) * TILE
    # A full panel's cells overflow L1, and push out a row that was fetched too early.
    is_near = n_quads * QUAD >= PANEL and len(panels) < _CACHED_BINS
    later = chunk[_NEAR_AHEAD if is_near else AHEAD :]
    for i in range(n_rows):
        ahead, row = signed(later[unsigned(i)]), signed(chunk[unsigned(i)])
        prefetch(panels, origin + ahead * stride)
        prefetch(words, (1 + is_wide) * ahead)
        packed = _read_row(words, row, is_wide)
        for quad in range(PANEL // QUAD // (1 + is_wide)):  # a fixed count, so it is unrolled
            if quad < n_quads:
                at = origin + row * stride + quad * QUAD
                cell = lane(first_cells, quad >> 1) + (quad & 1) * QUAD
                for j in range(QUAD):
                    bin_ = signed(panels[unsigned(at + j)])
                    _add(cells, cell + j + TILE * bin_, packed, is_wide)


@step
def _add_panel(
    bins: DenseBins,
    tile: int,
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
) -> None:
    keep_apart()
    n_quads = -(-(bins.n_packed - tile * TILE) // QUAD)
    if is_wide:
        _add_quads(bins, tile, n_quads, chunk, n_rows, words, starts, cells, True)
    else:
        _add_quads(bins, tile, n_quads, chunk, n_rows, words, starts, cells, False)


def _add_dense(
    bins: DenseBins,
    tiles: tuple[int, int],
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
) -> None:
    # Half a panel of wide cells is all that L1 can serve.
    for tile in range(tiles[0], tiles[1], 2 if is_wide else 4):
        _add_panel(bins, tile, chunk, n_rows, words, is_wide, starts, cells)


@step
def _add_absent(zero_bins: Array, total: Vector, is_wide: bool, starts: Ints, cells: Ints) -> None:
    """The rows that a feature has not seen go in its bin for zero."""
    n_words = 1 + is_wide
    for tile in range(len(starts) - 1):
        first, bin_size = starts[tile] * TILE * n_words, TILE * n_words
        for half in range(0, bin_size, TILE):
            seen = splat(0, TILE)
            for at in range(first + half, starts[tile + 1] * bin_size, bin_size):
                seen += load(cells, at, TILE)
            for j in range(TILE):
                feature, word = tile * TILE + (half + j >> is_wide), j & is_wide
                if feature < len(zero_bins):
                    zero = first + half + j + bin_size * signed(zero_bins[unsigned(feature)])
                    cells[unsigned(zero)] += lane(total, word) - lane(seen, j)


def _add_sparse(
    bins: SparseBins,
    tiles: tuple[int, int],
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
) -> None:
    total = splat(0, 2)
    for i in range(n_rows):
        row = signed(chunk[i])
        prefetch(bins.row_starts, chunk[i + AHEAD])
        prefetch(words, (1 + is_wide) * signed(chunk[i + AHEAD]))
        prefetch(bins.cells, bins.row_starts[chunk[i + AHEAD // 2]])
        own = _read_row(words, row, is_wide)
        total += own
        for at in range(bins.row_starts[row], bins.row_starts[row + 1]):
            _add(cells, signed(bins.cells[unsigned(at)]), own, is_wide)
    _add_absent(bins.zero_bins, total, is_wide, starts, cells)


_add_rows = by_first_argument(
    {DenseBins: _add_dense, PanelBins: _add_dense, SparseBins: _add_sparse, SkewedBins: _add_sparse}
)


@step
def _flush(
    cells: Ints,
    cell: int,
    n_bins: int,
    is_wide: bool,
    pool: Floats,
    at: int,
    bin_size: int,
    adds: bool,
) -> None:
    """Empty one tile's cells into running sums at `at`, or add them to those there."""
    high = low = count = splat(0, TILE)
    for _ in range(n_bins):
        if is_wide:
            grads, rest = unzip(load(cells, 2 * cell, _WIDE_TILE))
            store(cells, 2 * cell, splat(0, _WIDE_TILE))
            high, low = high + grads, low + (rest >> COUNT_BITS)
            count += rest & (2**COUNT_BITS - 1)
        else:
            packed = load(cells, cell, TILE)
            store(cells, cell, splat(0, TILE))
            high, low = high + (packed >> 32), low + (packed & 0xFFFFFFFF)
        grad, hess, rows = to_float(high), to_float(low), to_float(count)
        if adds:
            grad, hess = grad + load(pool, at, TILE), hess + load(pool, at + TILE, TILE)
            rows += load(pool, at + bin_size - TILE, TILE)
        store(pool, at, grad)
        store(pool, at + TILE, hess)
        if bin_size > 2 * TILE:
            store(pool, at + 2 * TILE, rows)
        cell += TILE
        at += bin_size


@step
def fill(
    histograms: Histograms,
    member: int,
    bins: Bins,
    partition: Partition,
    packed: Packed,
    node: int,
    rows: tuple[int, int],
    tiles: tuple[int, int],
    at: int,
) -> None:
    """Write one panel's tiles of the histogram at `at`, over a range of a node's sampled rows."""
    pool, starts, bin_size = histograms.pool, histograms.tile_starts, histograms.bin_size
    cells = histograms.cells[member]
    chunk = histograms.chunks[member]
    n_planes = len(packed.words)
    cursor = signed(0), rows[0]
    for done in range(rows[0], max(rows[1], rows[0] + 1), CHUNK):
        n_rows = min(CHUNK, rows[1] - done)
        cursor = gather_rows(partition, node, cursor, n_rows, chunk)
        for plane in range(n_planes):
            _add_rows(
                bins, tiles, chunk, n_rows, packed.words[plane], packed.is_wide, starts, cells
            )
            for tile in range(tiles[0], tiles[1]):
                cell = (starts[tile] - starts[tiles[0]]) * TILE
                n_bins = starts[tile + 1] - starts[tile]
                target = at + (starts[tile] * n_planes + plane * n_bins) * bin_size
                _flush(cells, cell, n_bins, packed.is_wide, pool, target, bin_size, done > rows[0])


@step
def combine(pool: Floats, target: int, left: int, right: int, sign: float, size: int) -> None:
    """Set `size` floats at `target` to those at `left` plus `sign` times those at `right`."""
    for i in range(0, size, TILE):
        store(pool, target + i, load(pool, left + i, TILE) + sign * load(pool, right + i, TILE))
