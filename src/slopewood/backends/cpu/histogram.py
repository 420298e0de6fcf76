"""Filling histograms.

Rows are added into packed integer *cells*, which are flushed after each chunk into float64 that
hold exact integers. Sums are therefore the same in any order. A histogram holds running sums over
the bins; for each bin of a tile it has a vector of gradients, one of Hessians and, if rows must be
counted, one of counts.
"""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.backends.cpu.bins import PANEL, TILE, DenseBins, SparseBins, panel_stride
from slopewood.backends.cpu.gradients import CHUNK, CHUNK_BITS, Scale
from slopewood.backends.cpu.partition import Partition, RowIds, gather_rows
from slopewood.jit import by_first_argument, rule, step, unsigned
from slopewood.simd import (
    Vector,
    lane,
    load,
    prefetch,
    splat,
    store,
    to_float,
    to_int,
    unzip,
    vector,
)

AHEAD = 24  # rows between a prefetch and its use
_COUNT_BITS = CHUNK_BITS + 1
_QUAD = 4
_WIDE_TILE = 2 * TILE


class Histograms(NamedTuple):
    """The memory that histograms live in, and their shape."""

    pool: Floats
    tile_starts: Ints
    quad_cells: Ints  # the first cell of every fourth feature
    bin_size: int  # floats for each bin of a tile
    cells: Ints  # (threads, cells of a panel); all zero between uses
    chunks: RowIds  # (threads, CHUNK + AHEAD)


@rule
def _round_pair(pairs: Floats, row: int, scale: Scale) -> Vector:
    # A Hessian of at least 1 makes a positive sum mean that there are rows.
    scaled = load(pairs, unsigned(2 * row), 2) * vector((scale.grad, scale.hess))
    return to_int(max(scaled, vector((-np.inf, 1.0))))


@rule
def _add(cells: Ints, cell: int, rounded: Vector, is_wide: bool) -> None:
    if is_wide:
        packed = (rounded << vector((0, _COUNT_BITS))) + vector((0, 1))
        store(cells, 2 * cell, load(cells, 2 * cell, 2) + packed)
    else:
        cells[unsigned(cell)] += (lane(rounded, 0) << 32) + lane(rounded, 1)


@rule
def _add_quads(
    bins: DenseBins,
    panel: int,
    first: int,
    stop: int,
    chunk: RowIds,
    n_rows: int,
    pairs: Floats,
    scale: Scale,
    quad_cells: Ints,
    cells: Ints,
    is_wide: bool,
) -> None:
    stride, panels = panel_stride(len(bins.columns), panel), bins.panels
    panel_quad = panel * (PANEL // _QUAD)
    origin, first_cell = panel * PANEL * bins.n_train - panel_quad * _QUAD, quad_cells[panel_quad]
    for i in range(n_rows):
        ahead, row = np.int64(chunk[unsigned(i + AHEAD)]), np.int64(chunk[unsigned(i)])
        prefetch(panels, origin + ahead * stride + first * _QUAD)
        prefetch(pairs, 2 * ahead)
        rounded = _round_pair(pairs, row, scale)
        for quad in range(first, stop):
            at, cell = origin + row * stride + quad * _QUAD, quad_cells[unsigned(quad)] - first_cell
            for j in range(_QUAD):
                _add(cells, cell + j + TILE * np.int64(panels[unsigned(at + j)]), rounded, is_wide)


def _add_dense(
    bins: DenseBins,
    panel: int,
    chunk: RowIds,
    n_rows: int,
    pairs: Floats,
    scale: Scale,
    histograms: Histograms,
    cells: Ints,
) -> None:
    quad_cells, first = histograms.quad_cells, panel * (PANEL // _QUAD)
    stop = min(first + PANEL // _QUAD, len(quad_cells))
    if not scale.is_wide:
        _add_quads(bins, panel, first, stop, chunk, n_rows, pairs, scale, quad_cells, cells, False)
        return
    for quad in range(first, stop, 4):  # half a panel of wide cells is all that L1 can serve
        end = min(quad + 4, stop)
        _add_quads(bins, panel, quad, end, chunk, n_rows, pairs, scale, quad_cells, cells, True)


def _add_sparse(
    bins: SparseBins,
    panel: int,
    chunk: RowIds,
    n_rows: int,
    pairs: Floats,
    scale: Scale,
    histograms: Histograms,
    cells: Ints,
) -> None:
    total = splat(0, 2)
    for i in range(n_rows):
        row = np.int64(chunk[i])
        prefetch(bins.cells, bins.row_starts[chunk[i + AHEAD // 2]])
        rounded = _round_pair(pairs, row, scale)
        total += rounded
        for at in range(bins.row_starts[row], bins.row_starts[row + 1]):
            _add(cells, np.int64(bins.cells[unsigned(at)]), rounded, scale.is_wide)
    # The rows that a feature has not seen hold zero.
    words = 1 + scale.is_wide
    for feature in range(len(bins.zero_bins)):
        tile = feature // TILE
        first = histograms.tile_starts[tile] * TILE + feature % TILE
        zero = first + TILE * np.int64(bins.zero_bins[feature])
        for word in range(words):
            seen = 0
            for cell in range(first, histograms.tile_starts[tile + 1] * TILE, TILE):
                seen += cells[unsigned(cell * words + word)]
            cells[zero * words + word] -= seen
        _add(cells, zero, total, scale.is_wide)
        if scale.is_wide:
            cells[2 * zero + 1] += n_rows - 1


_add_rows = by_first_argument({DenseBins: _add_dense, SparseBins: _add_sparse})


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
            high, low = high + grads, low + (rest >> _COUNT_BITS)
            count += rest & (2**_COUNT_BITS - 1)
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
    bins: DenseBins | SparseBins,
    partition: Partition,
    pairs: Floats,
    scale: Scale,
    node: int,
    rows: tuple[int, int],
    tiles: tuple[int, int],
    at: int,
) -> None:
    """Write one panel's tiles of the histogram at `at`, over a range of a node's sampled rows."""
    cells, chunk, starts = (
        histograms.cells[member],
        histograms.chunks[member],
        histograms.tile_starts,
    )
    for done in range(rows[0], max(rows[1], rows[0] + 1), CHUNK):
        n_rows = min(CHUNK, rows[1] - done)
        gather_rows(partition, node, done, n_rows, chunk)
        _add_rows(bins, tiles[0] // (PANEL // TILE), chunk, n_rows, pairs, scale, histograms, cells)
        for tile in range(tiles[0], tiles[1]):
            cell, n_bins = (starts[tile] - starts[tiles[0]]) * TILE, starts[tile + 1] - starts[tile]
            target = at + starts[tile] * histograms.bin_size
            adds = done > rows[0]
            _flush(
                cells,
                cell,
                n_bins,
                scale.is_wide,
                histograms.pool,
                target,
                histograms.bin_size,
                adds,
            )


@step
def combine(pool: Floats, target: int, left: int, right: int, sign: float, size: int) -> None:
    """Set `size` floats at `target` to those at `left` plus `sign` times those at `right`."""
    for i in range(0, size, TILE):
        store(pool, target + i, load(pool, left + i, TILE) + sign * load(pool, right + i, TILE))
