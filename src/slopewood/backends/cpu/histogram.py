"""Building histograms: which ones a batch of new leaves needs, on which threads, and how.

Rows are added into *cells* of packed integers. After each chunk of rows, the cells are flushed into
float64 values that hold exact integers, so the sums are the same in any order. A histogram holds
running sums over the bins. For each bin of a tile it has a vector of gradients, one of Hessians
and, if rows must be counted, one of counts. With vector leaves, a tile holds these for each output.

A *job* fills the smaller child's histogram, and gets its sibling's by subtraction if the parent's
was kept. Several threads share a large job by filling one *part* each. A node keeps its histogram
in a *slot* only while that is worth the memory. Otherwise the histogram lives in a thread's scratch
space, just long enough to be searched.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood._runtime.jit import by_first_argument, inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.simd import (
    Vector,
    lane,
    load,
    no_inline,
    prefetch,
    splat,
    store,
    to_float,
    unzip,
    vector,
)
from slopewood.backends.cpu.binning import (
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
from slopewood.backends.cpu.gradients import CHUNK, COUNT_BITS, Quantized
from slopewood.backends.cpu.partition import Partition, RowIds, count_rows, gather_rows
from slopewood.tree.growth_policy import N_BATCH, N_OPEN, Frontier, GrowthPolicy

# `n_rows` counts this worker's rows in the node. The last two count those of all workers.
_JOB_FIELDS = "node", "sibling", "n_rows", "first_part", "n_parts", "node_size", "sibling_size"
JOB = np.dtype([(name, "i8") for name in _JOB_FIELDS])
SEARCH_ROWS = 600  # searching a panel costs about as much as adding this many rows to it
PARTS_PER_THREAD = 4
_MIN_PART_ROWS = 500
PREFETCH_ROWS = 24  # how far ahead rows are prefetched
# A shorter distance is enough for a table that is small enough to stay in the L3 cache.
_NEAR_PREFETCH_ROWS, _L3_BINS = 10, 2**23
_WIDE_TILE = 2 * TILE


class Histograms(NamedTuple):
    """The memory that histograms live in, and their shape."""

    pool: Floats
    tile_starts: Ints
    bin_size: int  # floats for each bin of a tile
    n_outputs: int
    cells: Ints  # (threads, cells of a panel); all zero between uses
    chunks: RowIds  # (threads, CHUNK + PREFETCH_ROWS)


class HistogramSchedule(NamedTuple):
    """The current jobs, and where in the pool each histogram is."""

    jobs: Records
    parts: Ints  # (parts, 2): each part's job, and its rank within the job
    owners: Ints  # the node in each slot, or -1
    slots: Ints  # each node's slot, or -1
    best: Records  # (threads, 2 * jobs): the best split that each thread has found
    searched: Ints  # (threads, 16): the node being searched, and where its histogram begins
    histogram_size: int
    first_part_slot: int
    scratch_start: int
    scratch_size: int
    panel_tiles: int
    min_kept_rows: int  # a smaller node's histogram is not worth keeping
    # On a cluster, the address of a C function that sums counts or parts over all workers; else 0.
    allreduce: int


@inline_jit
def _read_row(words: Ints, row: int, is_wide: bool) -> Vector:
    return load(words, 2 * row, 2) if is_wide else splat(words[unsigned(row)], 2)


@inline_jit
def _add(cells: Ints, cell: int, packed: Vector, is_wide: bool) -> None:
    if is_wide:
        store(cells, 2 * cell, load(cells, 2 * cell, 2) + packed)
    else:
        cells[unsigned(cell)] += lane(packed, 0)


@inline_jit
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
    """Add a chunk's rows to the cells of `n_quads` groups of four features, starting at a tile."""
    panel, skipped = tile * TILE // PANEL, tile * TILE % PANEL
    stride, panels = panel_stride(bins.width, panel), bins.panels
    origin, last = panel * PANEL * bins.n_rows + skipped, len(starts) - 1
    firsts = (
        starts[tile],
        starts[tile + 1],
        starts[min(tile + 2, last)],
        starts[min(tile + 3, last)],
    )
    first_cells = (vector(firsts) - starts[tile - skipped // TILE]) * TILE
    # A full panel's cells overflow the L1 cache, and would evict a row that was fetched too early.
    is_near = n_quads * QUAD >= PANEL and len(panels) < _L3_BINS
    later = chunk[_NEAR_PREFETCH_ROWS if is_near else PREFETCH_ROWS :]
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


@internal_jit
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
    no_inline()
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
    # Wide cells take twice the space, so only half a panel of them is filled at a time.
    for tile in range(tiles[0], tiles[1], 2 if is_wide else 4):
        _add_panel(bins, tile, chunk, n_rows, words, is_wide, starts, cells)


@internal_jit
def _add_absent(zero_bins: Array, total: Vector, is_wide: bool, starts: Ints, cells: Ints) -> None:
    """Add the rows that have no stored cell for a feature to its zero bin."""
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
        prefetch(bins.row_starts, chunk[i + PREFETCH_ROWS])
        prefetch(words, (1 + is_wide) * signed(chunk[i + PREFETCH_ROWS]))
        prefetch(bins.cells, bins.row_starts[chunk[i + PREFETCH_ROWS // 2]])
        packed = _read_row(words, row, is_wide)
        total += packed
        for at in range(bins.row_starts[row], bins.row_starts[row + 1]):
            _add(cells, signed(bins.cells[unsigned(at)]), packed, is_wide)
    _add_absent(bins.zero_bins, total, is_wide, starts, cells)


_add_rows = by_first_argument(
    {DenseBins: _add_dense, PanelBins: _add_dense, SparseBins: _add_sparse, SkewedBins: _add_sparse}
)


@internal_jit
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
    """Empty one tile's cells into running sums at `at`. With `adds`, add to the sums there."""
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


@internal_jit
def fill(
    histograms: Histograms,
    thread: int,
    bins: Bins,
    partition: Partition,
    quantized: Quantized,
    node: int,
    rows: tuple[int, int],
    tiles: tuple[int, int],
    at: int,
) -> None:
    """Write one panel's tiles of the histogram at `at`, over a range of a node's sampled rows."""
    pool, starts, bin_size = histograms.pool, histograms.tile_starts, histograms.bin_size
    cells = histograms.cells[thread]
    chunk = histograms.chunks[thread]
    n_outputs, is_wide = len(quantized.words), quantized.scale.is_wide
    cursor = signed(0), rows[0]
    for done in range(rows[0], max(rows[1], rows[0] + 1), CHUNK):
        n_rows = min(CHUNK, rows[1] - done)
        cursor = gather_rows(partition, node, cursor, n_rows, chunk)
        for output in range(n_outputs):
            _add_rows(bins, tiles, chunk, n_rows, quantized.words[output], is_wide, starts, cells)
            for tile in range(tiles[0], tiles[1]):
                cell = (starts[tile] - starts[tiles[0]]) * TILE
                n_bins = starts[tile + 1] - starts[tile]
                target = at + (starts[tile] * n_outputs + output * n_bins) * bin_size
                _flush(cells, cell, n_bins, is_wide, pool, target, bin_size, done > rows[0])


@internal_jit
def combine(pool: Floats, target: int, left: int, right: int, sign: float, size: int) -> None:
    """Set `size` floats at `target` to those at `left` plus `sign` times those at `right`."""
    for i in range(0, size, TILE):
        store(pool, target + i, load(pool, left + i, TILE) + sign * load(pool, right + i, TILE))


@inline_jit
def _may_split(frontier: Frontier, policy: GrowthPolicy, node: int) -> bool:
    is_large = frontier.nodes[node].n_rows >= 2 * policy.min_rows
    return bool(is_large and frontier.depth[node] < policy.max_depth and frontier.sizes[N_OPEN] > 0)


@internal_jit
def _add_job(
    schedule: HistogramSchedule,
    frontier: Frontier,
    policy: GrowthPolicy,
    index: int,
    node: int,
    sibling: int,
    n_local_rows: int,
) -> None:
    job = schedule.jobs[index]
    job.node, job.sibling, job.n_rows, job.n_parts = node, sibling, n_local_rows, 0
    job.node_size = frontier.nodes[node].n_rows
    job.sibling_size = frontier.nodes[max(sibling, 0)].n_rows
    is_large = frontier.nodes[node].n_rows >= schedule.min_kept_rows
    has_grandchildren = frontier.depth[node] + 1 < policy.max_depth and is_large
    if _may_split(frontier, policy, node) and (has_grandchildren or policy.is_symmetric):
        for slot in range(len(schedule.owners)):
            if schedule.owners[slot] < 0:
                schedule.owners[slot], schedule.slots[node] = node, slot
                break


@internal_jit
def plan_jobs(
    schedule: HistogramSchedule,
    partition: Partition,
    frontier: Frontier,
    policy: GrowthPolicy,
    start: int,
    stop: int,
) -> int:
    """List and count the jobs for the children of a part of the batch, or for the root."""
    owners, slots, n_jobs = schedule.owners, schedule.slots, signed(0)
    is_root = frontier.sizes[N_BATCH] == 0
    for slot in range(len(owners)):
        is_finished = owners[slot] >= 0 and frontier.splits[owners[slot]].gain <= 0
        if is_root or (is_finished and not policy.is_symmetric):
            owners[slot] = -1
    for i in range(start, stop):
        small = large = signed(0)
        slot = -1
        if not is_root:
            slot = slots[frontier.batch[i]]
            small = signed(frontier.nodes[frontier.batch[i]].left)
            large = small + 1
        if frontier.nodes[small].n_rows > frontier.nodes[large].n_rows:
            small, large = large, small
        slots[small] = slots[large] = -1
        is_wanted = _may_split(frontier, policy, large)
        if slot >= 0:
            owners[slot], slots[large] = (large, slot) if is_wanted else (-1, -1)
        for side in range(is_wanted * (1 if is_root or slot >= 0 else 2)):
            node = large if side else small
            if slot >= 0 or _may_split(frontier, policy, node):
                sibling = large if slot >= 0 else -1
                n_local_rows = count_rows(partition, node)
                _add_job(schedule, frontier, policy, n_jobs, node, sibling, n_local_rows)
                n_jobs += 1
    return int(n_jobs)


@internal_jit
def plan_parts(schedule: HistogramSchedule, n_jobs: int, n_panels: int, n_threads: int) -> int:
    """Divide the jobs that would keep other threads waiting into parts, and count the parts.

    On a cluster, every job has at least one part, because the parts are what the workers exchange.
    """
    total = n_parts = 0
    for index in range(n_jobs):
        total += (schedule.jobs[index].n_rows + SEARCH_ROWS) * n_panels
    per_thread = total // n_threads
    part_rows = max(2 * total // (PARTS_PER_THREAD * n_threads) + 1, CHUNK // 2)
    for index in range(n_jobs if n_threads > 1 or schedule.allreduce else 0):
        job = schedule.jobs[index]
        wanted = -(-job.n_rows // part_rows)
        if job.n_rows + SEARCH_ROWS > per_thread + per_thread // 2:
            wanted = max(wanted, job.n_rows // _MIN_PART_ROWS, 1)
        elif wanted < 2 and not schedule.allreduce:
            continue
        room = len(schedule.parts) - n_parts - (n_jobs - 1 - index if schedule.allreduce else 0)
        job.first_part, job.n_parts = n_parts, min(max(wanted, 1), n_threads, room)
        n_parts += job.n_parts
    # In this order a thread tends to get the rows that it has just partitioned.
    n_listed = 0
    for thread in range(n_threads):
        for index in range(n_jobs):
            n_job_parts = schedule.jobs[index].n_parts
            rank = (thread * n_job_parts + index % n_threads) // n_threads
            if rank < ((thread + 1) * n_job_parts + index % n_threads) // n_threads:
                schedule.parts[n_listed, 0], schedule.parts[n_listed, 1] = index, rank
                n_listed += 1
    return n_parts
