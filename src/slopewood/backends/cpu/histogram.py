"""Building histograms: which ones a batch of new leaves needs, on which threads, and how.

Rows are added into *cells* of packed integers. After each chunk of rows, the cells are flushed into
float64 values that hold exact integers, so the sums are the same in any order. A histogram holds
running sums over the bins. For each bin of a tile it has a vector of gradients, one of Hessians
and, if rows must be counted, one of counts. With vector leaves, a tile holds these for each output.

A *job* fills the smaller child's histogram, and gets its sibling's by subtraction if the parent's
was kept. Threads share a job by filling different tiles. They share a large one also by filling a
*part* each, from a range of the rows, and the parts are then added up. A node keeps its histogram
in a *slot* only while that is worth the memory. Otherwise the histogram lives in scratch space,
just long enough to be searched.
"""

import math
from functools import cache
from pathlib import Path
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
from slopewood.backends.cpu.partition import Partition, RowIds, gather_rows
from slopewood.tree.growth_policy import N_BATCH, N_OPEN, Frontier, GrowthPolicy

# `n_rows` counts this worker's rows in the node. The last two count those of all workers.
_JOB_FIELDS = "node sibling first_part n_parts n_rows node_size sibling_size"
JOB = np.dtype([(name, "i8") for name in _JOB_FIELDS.split()])
SEARCH_ROWS = 600  # searching a panel costs about as much as adding this many rows to it
PARTS_PER_THREAD = 4
_MIN_PART_WORK = 2000  # in rows times tiles
_LONG_PART_ROWS = 2**15  # so long a part is halved, so that a slow thread can be helped
PREFETCH_ROWS = 24  # how far ahead rows are prefetched
# A shorter distance is enough for a table that is small enough to stay in the L3 cache.
_NEAR_PREFETCH_ROWS, L3_BINS = 10, 2**23
_WIDE_TILE = 2 * TILE
_L1_OVERFLOW = 1.4  # cells up to so many times the L1 cache's size cost less than a second pass
_L1_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index0/size")


class Histograms(NamedTuple):
    """The memory that histograms live in, and their shape."""

    pool: Floats
    tile_starts: Ints
    bin_size: int  # floats for each bin of a tile
    n_outputs: int
    pass_tiles: int  # how many of a panel's tiles one pass over a chunk of rows fills
    cells: Ints  # (threads, cells of a panel); all zero between uses
    chunks: RowIds  # (threads, CHUNK + PREFETCH_ROWS)


class HistogramSchedule(NamedTuple):
    """The current jobs, and where in the pool each histogram is."""

    jobs: Records
    tasks: Ints  # (tasks, 2): a job and the rank of one of its parts, for each group of tiles
    divided: Ints  # the jobs that have parts
    free_slots: Ints  # a stack, whose size comes first
    slots: Ints  # each node's slot, or -1
    n_local_rows: Ints  # by node
    n_left: Array  # (threads, nodes of a batch), for `split_batch`; all zero between uses
    best: Records  # (2 * jobs, tiles or threads, whichever are fewer): the best split of each
    level: Ints  # (2, slots): the nodes of a symmetric level, and where their histograms begin
    searched: Ints  # (threads, 16): the node being searched, and where its histogram begins
    histogram_size: int
    first_part_slot: int
    n_part_slots: int
    scratch_start: int
    scratch_size: int
    panel_tiles: int
    max_tiled_rows: int  # with more rows for each thread or job, a task fills a whole panel
    min_kept_rows: int  # a smaller node's histogram is not worth keeping
    speculative_rows: int  # for each thread; see `advance`
    # On a cluster, the address of a C function that sums counts or parts over all workers; else 0.
    allreduce: int


class Plan(NamedTuple):
    """How the current jobs are divided among the threads."""

    n_tasks: int  # for each group of tiles
    n_groups: int
    group_tiles: int
    is_by_tile: bool  # whether each thread has its own tiles, or else its own rows
    n_divided: int
    n_parts: int


class Pending(NamedTuple):
    """What a thread's cells hold: the sums of one chunk of rows, for one output."""

    first_tile: int
    output: int
    total: Vector  # of the rows' words, if the table has absent cells
    is_wide: bool
    adds: bool  # whether the histogram already has earlier chunks


@cache
def _l1_bytes() -> int:
    """The size of a core's L1 data cache. Where Linux does not give it, the commonest size."""
    try:
        return 1024 * int(_L1_SIZE.read_text().strip().removesuffix("K"))
    except (OSError, ValueError):
        return 2**15


def tiles_per_pass(panel_bins: int) -> int:
    """How many tiles to fill in one pass over some rows: a panel, or half if its cells are many."""
    n_tiles = PANEL // TILE
    return n_tiles // 2 if 8 * TILE * panel_bins > _L1_OVERFLOW * _l1_bytes() else n_tiles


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
def _add_features(
    bins: DenseBins,
    tile: int,
    n_features: int,
    chunk: RowIds,
    later: RowIds,
    n_rows: int,
    words: Ints,
    starts: Ints,
    cells: Ints,
    is_wide: bool,
    group_size: int,
    n_groups: int,
) -> None:
    """Add a chunk's rows to the cells of some features of one panel, which begin with a tile.

    `later` holds the rows to prefetch. The last three arguments are constants. Features are added
    in groups, padding included.
    """
    panel, skipped = tile * TILE // PANEL, tile * TILE % PANEL
    stride, panels = panel_stride(bins.width, panel), bins.panels
    origin, last = panel * PANEL * bins.n_rows + skipped, len(starts) - 1
    firsts = (
        starts[tile],
        starts[tile + 1],
        starts[min(tile + 2, last)],
        starts[min(tile + 3, last)],
    )
    first_cells = (vector(firsts) - starts[tile]) * TILE
    for i in range(n_rows):
        ahead, row = signed(later[unsigned(i)]), signed(chunk[unsigned(i)])
        prefetch(panels, origin + ahead * stride)
        prefetch(words, (1 + is_wide) * ahead)
        packed, at = _read_row(words, row, is_wide), origin + row * stride
        for group in range(n_groups):  # a fixed count, so it is unrolled
            if group * group_size < n_features:
                for j in range(group * group_size, (group + 1) * group_size):
                    cell = lane(first_cells, j // TILE) + j % TILE
                    _add(cells, cell + TILE * signed(panels[unsigned(at + j)]), packed, is_wide)


@internal_jit
def _add_panel(
    bins: DenseBins,
    tile: int,
    n_features: int,
    chunk: RowIds,
    later: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
) -> None:
    no_inline()
    args = bins, tile, n_features, chunk, later, n_rows, words, starts, cells
    if is_wide:
        _add_features(*args, True, QUAD, PANEL // QUAD // 2)
    elif n_features < 3 * QUAD and n_features % QUAD:  # padding would be much of the work
        _add_features(*args, False, 1, 3 * QUAD - 1)
    else:
        _add_features(*args, False, QUAD, PANEL // QUAD)


def _add_dense(
    bins: DenseBins,
    tiles: tuple[int, int],
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
    pass_tiles: int,
) -> Vector:
    # Wide cells take twice the space, so only half a panel of them is filled at a time.
    step = 2 if is_wide else pass_tiles
    for tile in range(tiles[0], tiles[1], step):
        n_features = min(min(tile + step, tiles[1]) * TILE, bins.n_packed) - tile * TILE
        own_cells = cells[(starts[tile] - starts[tiles[0]]) * TILE * (1 + is_wide) :]
        # Cells that fill the L1 cache would evict a row that was fetched too early.
        is_full = n_features > PANEL - QUAD or pass_tiles < PANEL // TILE
        is_near = is_full and len(bins.panels) < L3_BINS
        later = chunk[_NEAR_PREFETCH_ROWS if is_near else PREFETCH_ROWS :]
        _add_panel(bins, tile, n_features, chunk, later, n_rows, words, is_wide, starts, own_cells)
    return splat(0, 2)


def _add_absent(
    bins: SparseBins, tile: int, total: Vector, is_wide: bool, starts: Ints, cells: Ints
) -> None:
    """Add the rows that have no stored cell for a tile's feature to that feature's zero bin."""
    bin_size = TILE * (1 + is_wide)
    for half in range(0, bin_size, TILE):
        first, seen = starts[tile] * bin_size + half, splat(0, TILE)
        for at in range(first, starts[tile + 1] * bin_size, bin_size):
            seen += load(cells, at, TILE)
        for j in range(TILE):
            feature, word = tile * TILE + (half + j >> is_wide), j & is_wide
            if feature < len(bins.zero_bins):
                zero = first + j + bin_size * signed(bins.zero_bins[unsigned(feature)])
                cells[unsigned(zero)] += lane(total, word) - lane(seen, j)


def _add_nothing(
    bins: DenseBins, tile: int, total: Vector, is_wide: bool, starts: Ints, cells: Ints
) -> None:
    """A dense table has no absent cells."""


def _add_sparse(
    bins: SparseBins,
    tiles: tuple[int, int],
    chunk: RowIds,
    n_rows: int,
    words: Ints,
    is_wide: bool,
    starts: Ints,
    cells: Ints,
    pass_tiles: int,
) -> Vector:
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
    return total


# The first adds the stored cells, and returns the total that the second needs for the others.
_add_rows = by_first_argument(
    {DenseBins: _add_dense, PanelBins: _add_dense, SparseBins: _add_sparse, SkewedBins: _add_sparse}
)


_finish_tile = by_first_argument(
    {
        DenseBins: _add_nothing,
        PanelBins: _add_nothing,
        SparseBins: _add_absent,
        SkewedBins: _add_absent,
    }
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
def flush_tile(
    histograms: Histograms,
    thread: int,
    bins: Bins,
    pending: Pending,
    tile: int,
    at: int,
) -> None:
    """Move one tile of the cells to the histogram at `at`."""
    starts, bin_size, cells = histograms.tile_starts, histograms.bin_size, histograms.cells[thread]
    _finish_tile(bins, tile, pending.total, pending.is_wide, starts, cells)
    cell = (starts[tile] - starts[pending.first_tile]) * TILE
    n_bins = starts[tile + 1] - starts[tile]
    at += (starts[tile] * histograms.n_outputs + pending.output * n_bins) * bin_size
    _flush(cells, cell, n_bins, pending.is_wide, histograms.pool, at, bin_size, pending.adds)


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
) -> Pending:
    """Write some of a panel's tiles to the histogram at `at`, for a range of a node's rows.

    The last flush is left to the caller, which can then search each tile while it is in the cache.
    """
    starts, cells = histograms.tile_starts, histograms.cells[thread]
    pass_tiles = histograms.pass_tiles
    chunk, is_wide = histograms.chunks[thread], quantized.scale.is_wide
    cursor, done, output, n_rows = (signed(0), rows[0]), rows[0], signed(0), signed(0)
    while True:
        if output == 0:
            n_rows = min(CHUNK, rows[1] - done)
            cursor = gather_rows(partition, node, cursor, n_rows, chunk)
        words = quantized.words[output]
        total = _add_rows(bins, tiles, chunk, n_rows, words, is_wide, starts, cells, pass_tiles)
        pending = Pending(tiles[0], output, total, is_wide, done > rows[0])
        output += 1
        if output == len(quantized.words):
            output, done = signed(0), done + n_rows
            if done == rows[1]:
                return pending
        for tile in range(tiles[0], tiles[1]):
            flush_tile(histograms, thread, bins, pending, tile, at)


@internal_jit
def combine(pool: Floats, target: int, left: int, right: int, sign: float, size: int) -> None:
    """Set `size` floats at `target` to those at `left` plus `sign` times those at `right`."""
    for i in range(0, size, TILE):
        store(pool, target + i, load(pool, left + i, TILE) + sign * load(pool, right + i, TILE))


@inline_jit
def _may_split(frontier: Frontier, policy: GrowthPolicy, node: int) -> bool:
    is_large = frontier.nodes[node].n_rows >= 2 * policy.min_rows
    return bool(is_large and frontier.depth[node] < policy.max_depth and frontier.sizes[N_OPEN] > 0)


@inline_jit
def release_slot(schedule: HistogramSchedule, node: int) -> None:
    """Let other nodes use a node's slot, if it has one."""
    if schedule.slots[node] >= 0:
        schedule.free_slots[0] += 1
        schedule.free_slots[schedule.free_slots[0]], schedule.slots[node] = schedule.slots[node], -1


@internal_jit
def _add_job(
    schedule: HistogramSchedule,
    frontier: Frontier,
    policy: GrowthPolicy,
    index: int,
    node: int,
    sibling: int,
) -> None:
    job, free = schedule.jobs[index], schedule.free_slots
    job.node, job.sibling, job.n_rows = node, sibling, schedule.n_local_rows[node]
    job.node_size = frontier.nodes[node].n_rows
    job.sibling_size = frontier.nodes[max(sibling, 0)].n_rows
    is_large = frontier.nodes[node].n_rows >= schedule.min_kept_rows
    is_needed = policy.is_symmetric or (is_large and frontier.depth[node] + 1 < policy.max_depth)
    if free[0] and is_needed and _may_split(frontier, policy, node):
        schedule.slots[node] = free[free[0]]
        free[0] -= 1


@internal_jit
def plan_jobs(
    schedule: HistogramSchedule, frontier: Frontier, policy: GrowthPolicy, start: int, stop: int
) -> int:
    """List and count the jobs for the children of a part of the batch, or for the root."""
    free, slots, n_jobs = schedule.free_slots, schedule.slots, signed(0)
    is_root = frontier.sizes[N_BATCH] == 0
    for i in range(len(free) if is_root else 0):
        free[i] = len(free) - 1 - i
    for i in range(start, stop):
        small = large = signed(0)
        slot = -1
        if not is_root:
            slot = slots[frontier.batch[i]]
            small = signed(frontier.nodes[frontier.batch[i]].left)
            large = small + 1
        if frontier.nodes[small].n_rows > frontier.nodes[large].n_rows:
            small, large = large, small
        slots[small], slots[large] = -1, slot
        is_wanted = _may_split(frontier, policy, large)
        if not is_wanted:
            release_slot(schedule, large)
        for side in range(is_wanted * (1 if is_root or slot >= 0 else 2)):
            node = large if side else small
            if slot >= 0 or _may_split(frontier, policy, node):
                _add_job(schedule, frontier, policy, n_jobs, node, large if slot >= 0 else -1)
                n_jobs += 1
    return int(n_jobs)


@inline_jit
def _is_even(n_groups: int, n_threads: int) -> bool:
    return n_groups % n_threads == 0 or n_groups >= 4 * n_threads


@internal_jit
def plan_tasks(schedule: HistogramSchedule, n_jobs: int, n_tiles: int, n_threads: int) -> Plan:
    """Divide the jobs among the threads.

    With few rows, moving histograms between cores would cost more than reading the rows twice, so
    each thread keeps to its own tiles. On a cluster, every job has at least one part, because the
    parts are what the workers exchange.
    """
    total = n_tasks = n_divided = n_parts = n_ranks = 0
    for job in schedule.jobs[:n_jobs]:
        total += job.n_rows + SEARCH_ROWS
    tiles = schedule.panel_tiles
    is_short = total < schedule.max_tiled_rows * max(n_jobs, n_threads)
    is_by_tile = n_threads > 1 and (is_short or n_tiles >= 4 * tiles * n_threads)
    while (
        is_by_tile
        and tiles > 1
        and n_tiles % (tiles * n_threads)
        and n_tiles < 4 * tiles * n_threads
    ):
        tiles //= 2
    n_groups = -(-n_tiles // tiles)
    is_balanced = n_threads == 1 or (is_by_tile and _is_even(n_groups, n_threads))
    per_thread = total * max(n_tiles, 1) // (n_threads * min(tiles, max(n_tiles, 1))) + 1
    for index in range(n_jobs):
        job = schedule.jobs[index]
        wanted = 1
        if not is_balanced and n_jobs == 1:
            wanted = n_threads // math.gcd(n_groups, n_threads) if is_by_tile else n_threads
            wanted *= 1 + (job.n_rows > _LONG_PART_ROWS * wanted)
        elif not is_balanced:
            wanted = max(
                job.n_rows // max(2 * per_thread // 5, CHUNK // 2),
                (job.n_rows + SEARCH_ROWS) // per_thread + 1,
            )
        wanted = max(min(wanted, job.n_rows * min(tiles, n_tiles, 8) // _MIN_PART_WORK), 1)
        # Even a single part is searched tile by tile.
        is_long = not is_balanced and tiles > 1 and job.n_rows + SEARCH_ROWS > 3 * per_thread // 2
        room = schedule.n_part_slots - n_parts - (n_jobs - 1 - index if schedule.allreduce else 0)
        job.first_part, schedule.divided[n_divided] = n_parts, index
        job.n_parts = min(wanted, room) if wanted > 1 or is_long or schedule.allreduce else 0
        n_parts, n_divided = n_parts + job.n_parts, n_divided + (job.n_parts > 0)
        n_ranks = max(n_ranks, job.n_parts, 1)
    # In this order a thread tends to get the rows that it has just partitioned.
    for rank in range(n_ranks):
        for i in range(n_divided if rank else n_jobs):
            index = schedule.divided[i] if rank else i
            if rank < max(schedule.jobs[index].n_parts, 1):
                schedule.tasks[n_tasks, 0], schedule.tasks[n_tasks, 1] = index, rank
                n_tasks += 1
    return Plan(n_tasks, n_groups, tiles, is_by_tile, n_divided, n_parts)
