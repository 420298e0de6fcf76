"""The kernel that grows a tree, and the memory that it works in.

For each batch of new leaves it partitions the rows, builds the histograms and searches them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed
from slopewood._runtime.parallel import N_ACTIVE, TaskQueue, call_address, parallel_for
from slopewood._runtime.simd import splat
from slopewood.backends.cpu.binning import (
    PANEL,
    TILE,
    Bins,
    DenseBins,
    PanelBins,
    SkewedBins,
    SparseBins,
    count_bins,
    longest_panel,
    tile_starts,
)
from slopewood.backends.cpu.gradients import CHUNK, Quantized
from slopewood.backends.cpu.histogram import (
    JOB,
    L3_BINS,
    PARTS_PER_THREAD,
    PREFETCH_ROWS,
    SEARCH_ROWS,
    Histograms,
    HistogramSchedule,
    Pending,
    Plan,
    combine,
    fill,
    flush_tile,
    plan_jobs,
    plan_tasks,
    release_slot,
    tiles_per_pass,
)
from slopewood.backends.cpu.partition import Partition, count_rows, split_batch
from slopewood.backends.cpu.pruning import prune
from slopewood.backends.cpu.split_search import (
    MAX_CATEGORY_BINS,
    Extras,
    Group,
    Search,
    gain_in_node,
    search_tile,
)
from slopewood.data.binning import Feature
from slopewood.errors import ParameterError
from slopewood.tree.growth_policy import N_BATCH, N_NODES, N_OPEN, Frontier, GrowthPolicy, advance
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.quantization import QuantizationScale
from slopewood.tree.sampling import node_features
from slopewood.tree.split_gain import SPLIT, SplitParams, for_node, is_better

COUNTS, HISTOGRAMS = range(2)  # what `HistogramSchedule.allreduce` is asked to sum
_MAX_KEPT_BYTES = 2**28  # beyond this, histograms are rebuilt instead of kept for subtraction
_MAX_SYMMETRIC_BYTES = 2**33
_MAX_MESSAGE_BYTES = 2**26
_MAX_SLOTS = _MAX_JOBS = 1024
_BATCH_ROWS, _CLUSTER_THREADS = 10_000, 16  # a thread takes about 25 µs for so many rows
# A thread that fills its own tiles reads all rows, which costs less if they are in the L3 cache.
_MAX_TILED_ROWS = 2**11, 2**14
_MIN_SUMMED_PARTS = 4  # with fewer for each job, the tasks that search also add up the parts


class GrowState(NamedTuple):
    """What the kernel needs to build and search one tree's histograms.

    Numba passes a tuple field by field, so inner functions take only the parts that they use.
    `Extras` is not a field, because Numba removes the code for a None only if that is an argument.
    As a field, it would make every plain fit compile the constrained search too.
    """

    bins: Bins
    partition: Partition
    quantized: Quantized
    params: SplitParams  # in quantized units
    histograms: Histograms
    schedule: HistogramSchedule
    search: Search


@inline_jit
def _start_of(schedule: HistogramSchedule, job: Record) -> int:
    """Where a job's histogram begins: in its slot or else its first part. Negative if neither."""
    slot = schedule.slots[job.node]
    if slot < 0 and job.n_parts:
        slot = schedule.first_part_slot + job.first_part
    return int(slot * schedule.histogram_size)


@inline_jit
def _sum_parts(
    schedule: HistogramSchedule, job: Record, pool: Floats, offset: int, size: int
) -> None:
    """Add up a range of a job's parts. A single part is copied, as itself plus 0 times itself."""
    first = (schedule.first_part_slot + job.first_part) * schedule.histogram_size + offset
    target = _start_of(schedule, job) + offset
    for rank in range(job.n_parts > 1, job.n_parts):
        left, right = target if rank > 1 else first, first + rank * schedule.histogram_size
        combine(pool, target, left, right, 1.0 if rank else 0.0, size)


@parallel_for
def _sum_range(
    task: int,
    thread: int,
    histograms: Histograms,
    schedule: HistogramSchedule,
    n_divided: int,
    n_ranges: int,
) -> None:
    """Add up the parts of one divided job, over one of `n_ranges` ranges of its bins."""
    rank, i = divmod(task, n_divided)
    n_bins, bin_size = histograms.tile_starts[-1], histograms.bin_size * histograms.n_outputs
    start, stop = n_bins * rank // n_ranges * bin_size, n_bins * (rank + 1) // n_ranges * bin_size
    _sum_parts(schedule, schedule.jobs[schedule.divided[i]], histograms.pool, start, stop - start)


@parallel_for
def _build_and_search(
    task: int,
    thread: int,
    plan: Plan,
    fills: bool,
    sums: bool,
    searches: bool,
    state: GrowState,
    extras: Extras | None,
) -> None:
    """Run one task of either phase of a batch.

    In the first phase, a task fills some tiles of a job, and searches them unless they are only a
    part. In the second, a task searches one tile of a divided job, after it `sums` the parts.
    """
    bins, partition, quantized, params, histograms, schedule, search = state
    pool, starts, size = histograms.pool, histograms.tile_starts, schedule.histogram_size
    n_tiles, n_outputs = len(starts) - 1, histograms.n_outputs
    bin_size = histograms.bin_size * n_outputs
    if fills:
        i, tile_group = divmod(task, plan.n_groups)
        if plan.is_by_tile:
            tile_group, i = divmod(task, plan.n_tasks)
        index, rank = schedule.tasks[i, 0], schedule.tasks[i, 1]
        first = tile_group * plan.group_tiles
    else:
        first, i = divmod(task, plan.n_divided)
        index, rank = schedule.divided[i], 0
    job, stop = schedule.jobs[index], min(first + (plan.group_tiles if fills else 1), n_tiles)

    at, rows, is_part = _start_of(schedule, job), (0, job.n_rows), fills and job.n_parts > 0
    is_scratch = at < 0
    if is_part:
        at = (schedule.first_part_slot + job.first_part + rank) * size
        rows = job.n_rows * rank // job.n_parts, job.n_rows * (rank + 1) // job.n_parts
    elif is_scratch:
        at = schedule.scratch_start + thread * schedule.scratch_size - starts[first] * bin_size
    pending = Pending(first, signed(0), splat(0, 2), False, False)
    if fills:
        args = partition, quantized, job.node, rows, (first, stop), at
        pending = fill(histograms, thread, bins, *args)
    # If nothing has been flushed to it yet, the scratch space needs to hold only a tile at a time.
    reuses_scratch = is_scratch and not pending.adds and n_outputs == 1

    node, start = schedule.searched[thread, :1], schedule.searched[thread, 1:2]
    finder = first if n_tiles <= schedule.best.shape[1] else thread
    for tile in range(first, stop):
        offset, n_bins = starts[tile] * bin_size, starts[tile + 1] - starts[tile]
        if reuses_scratch:
            at = schedule.scratch_start + thread * schedule.scratch_size - offset
        if fills:
            flush_tile(histograms, thread, bins, pending, tile, at)
        if is_part:
            continue
        if sums:
            _sum_parts(schedule, job, pool, offset, n_bins * bin_size)
        node[0], start[0] = job.node, at
        for side in range(1 + (job.sibling >= 0)):
            if side:  # subtraction turns the parent's histogram into the sibling's
                node[0], start[0] = job.sibling, schedule.slots[job.sibling] * size
                parent = start[0] + offset
                combine(pool, parent, parent, at + offset, -1.0, n_bins * bin_size)
            if searches:
                group = Group(pool, node, start, offset, n_bins, histograms.bin_size, n_outputs)
                allowed = search.allowed[min(1 + 2 * index + side, len(search.allowed) - 1)]
                best = schedule.best[2 * index + side, finder]
                hess = pool[start[0] + offset + (n_bins - 1) * histograms.bin_size + TILE]
                rules = for_node(params, hess, job.sibling_size if side else job.node_size)
                search_tile(group, tile, search, allowed, thread, rules, extras, best)


@internal_jit
def _pick_best(best: Records, index: int, splits: Records, node: int) -> None:
    """Give a node the best of the splits that the tasks have found, and clear those."""
    splits[node].gain = 0.0
    for found in best[index]:
        if found.gain > 0:
            if is_better(found.gain, found.column, found.feature, splits[node]):
                splits[node] = found
            found.gain = 0.0


@internal_jit
def _count_new_leaves(
    frontier: Frontier, partition: Partition, schedule: HistogramSchedule
) -> None:
    """Set the new leaves' numbers of sampled rows."""
    n_local, n_left, n_batch = schedule.n_local_rows, schedule.n_left, frontier.sizes[N_BATCH]
    n_nodes = frontier.sizes[N_NODES]
    first = n_nodes - max(2 * n_batch, 1)
    if not n_batch:
        n_local[0] = count_rows(partition, first)
    for thread in range(1, len(n_left)):
        for i in range(n_batch):
            n_left[0, i] += n_left[thread, i]
            n_left[thread, i] = 0
    for i in range(n_batch):
        n_local[first + 2 * i] = n_left[0, i]
        n_local[first + 2 * i + 1] = n_local[frontier.batch[i]] - n_left[0, i]
        n_left[0, i] = 0
    for node in range(first, n_nodes):
        frontier.nodes[node].n_rows = n_local[node]
    if schedule.allreduce:
        call_address(schedule.allreduce, COUNTS, first, n_nodes)


@internal_jit
def _find_splits(
    queue: TaskQueue, frontier: Frontier, state: GrowState, extras: Extras | None
) -> None:
    """Build the new leaves' histograms and, unless the tree is symmetric, find their splits."""
    schedule, allowed, policy = state.schedule, state.search.allowed, frontier.policy
    n_tiles, n_threads = len(state.histograms.tile_starts) - 1, queue[N_ACTIVE]
    n_parents, stride = max(frontier.sizes[N_BATCH], 1), max(len(schedule.jobs) // 2, 1)
    searches = not policy.is_symmetric
    for start in range(0, n_parents, stride):
        n_jobs = plan_jobs(schedule, frontier, policy, start, min(start + stride, n_parents))
        if extras is not None:
            for i in range(2 * n_jobs * searches * (len(allowed) > 1)):
                node = schedule.jobs[i >> 1].sibling if i & 1 else schedule.jobs[i >> 1].node
                if node >= 0:
                    node_features(frontier, node, extras.sampling, allowed[0], allowed[1 + i])
        plan = plan_tasks(schedule, n_jobs, n_tiles, n_threads)
        n_divided, n_parts, sums = plan.n_divided, plan.n_parts, False
        for phase in range(2 if n_divided else 1):
            if phase:
                if schedule.allreduce:
                    call_address(schedule.allreduce, HISTOGRAMS, n_jobs, n_parts)
                sums = n_divided * n_tiles >= n_threads or n_parts < _MIN_SUMMED_PARTS * n_divided
                if not sums:
                    n_ranges = -(-n_threads // n_divided)
                    _sum_range(
                        queue,
                        n_divided * n_ranges,
                        (state.histograms, schedule, n_divided, n_ranges),
                    )
            size = n_divided * n_tiles if phase else plan.n_tasks * plan.n_groups
            _build_and_search(queue, size, (plan, phase == 0, sums, searches, state, extras))
        for i in range(2 * n_jobs * searches):
            node = schedule.jobs[i >> 1].sibling if i & 1 else schedule.jobs[i >> 1].node
            if node >= 0:
                _pick_best(schedule.best, i, frontier.splits, node)
                if frontier.splits[node].gain <= 0:
                    release_slot(schedule, node)


@inline_jit
def _tile_of(histograms: Histograms, nodes: Ints, starts: Ints, tile: int) -> Group:
    first, stop = histograms.tile_starts[tile], histograms.tile_starts[tile + 1]
    bin_size, n_outputs = histograms.bin_size, histograms.n_outputs
    offset = first * bin_size * n_outputs
    return Group(histograms.pool, nodes, starts, offset, stop - first, bin_size, n_outputs)


@parallel_for
def _search_level(
    tile: int,
    thread: int,
    histograms: Histograms,
    nodes: Ints,
    starts: Ints,
    search: Search,
    params: SplitParams,
    extras: Extras | None,
    best: Records,
) -> None:
    group = _tile_of(histograms, nodes, starts, tile)
    allowed = search.allowed[min(1, len(search.allowed) - 1)]
    finder = tile if len(histograms.tile_starts) - 1 <= best.shape[1] else thread
    search_tile(group, tile, search, allowed, thread, params, extras, best[0, finder])


@internal_jit
def _find_level_split(
    queue: TaskQueue, frontier: Frontier, state: GrowState, extras: Extras | None
) -> None:
    """Give every open leaf of a symmetric tree the split with the largest total gain.

    Each leaf's copy of the split holds the gain in that leaf.
    """
    _, _, _, params, histograms, schedule, search = state
    splits, level, n_nodes = frontier.splits, schedule.level, 0
    for node in frontier.open[: frontier.sizes[N_OPEN]]:
        if schedule.slots[node] >= 0:
            level[0, n_nodes] = node
            level[1, n_nodes] = schedule.slots[node] * schedule.histogram_size
            n_nodes += 1
    if n_nodes == 0:
        return
    nodes, starts = level[0, :n_nodes], level[1, :n_nodes]
    last, n_tiles = nodes[n_nodes - 1], len(histograms.tile_starts) - 1
    if extras is not None:  # noqa: SIM102 (Numba removes a branch only for a bare check for None)
        if len(search.allowed) > 1:
            node_features(frontier, last, extras.sampling, search.allowed[0], search.allowed[1])
    best = schedule.best
    _search_level(queue, n_tiles, (histograms, nodes, starts, search, params, extras, best))
    _pick_best(best, signed(0), splits, last)
    for i in range(n_nodes):
        splits[nodes[i]] = splits[last]
        split = splits[nodes[i]]
        if split.gain > 0:
            tile = split.position // TILE
            group = _tile_of(histograms, nodes[i : i + 1], starts[i : i + 1], tile)
            split.gain = gain_in_node(group, split, search.scratch_starts[0], params, extras)


@kernel
def grow_tree(
    queue: TaskQueue,
    row_queue: TaskQueue,
    frontier: Frontier,
    state: GrowState,
    extras: Extras | None,
    allowed: Array,
    is_new_tree: bool,
    sparse_scratch: Array,
    max_rows: int,
) -> bool:
    """Grow the tree until it is finished, or until about `max_rows` rows have been processed.

    Returns whether it is finished. `row_queue` runs the passes over the rows.
    """
    if is_new_tree:
        for i in range(len(frontier.sizes)):
            frontier.sizes[i] = 0
        for feature in range(len(allowed)):
            state.search.allowed[0, feature] = allowed[feature]
    partition, schedule, n_left = state.partition, state.schedule, state.schedule.n_left
    # A cluster's workers must agree whatever their threads, and each batch costs them a message.
    n_threads = _CLUSTER_THREADS if schedule.allreduce else queue[N_ACTIVE]
    while advance(frontier, schedule.speculative_rows * n_threads * (n_threads > 1)):
        if frontier.sizes[N_BATCH]:
            n_blocks = len(partition.spans)
            split_batch(
                row_queue, n_blocks, (partition, state.bins, frontier, sparse_scratch, n_left)
            )
        _count_new_leaves(frontier, partition, schedule)
        _find_splits(queue, frontier, state, extras)
        if frontier.policy.is_symmetric:
            _find_level_split(queue, frontier, state, extras)
        for i in range(max(frontier.sizes[N_BATCH], 1)):
            node = frontier.batch[i] if frontier.sizes[N_BATCH] else 0
            max_rows -= frontier.nodes[node].n_rows + SEARCH_ROWS
        if max_rows <= 0:
            return False
    if schedule.speculative_rows:
        prune(row_queue, frontier, partition)
    return True


def _speculative_rows(params: TreeParams, n_features: int) -> int:
    """For each thread, the work in rows up to which speculative splits fill a batch."""
    # A node's random draws depend on its number, which is not known until its parent is accepted.
    is_random = params.has_random_thresholds or params.feature_sampling.shares[2] < 1
    n_panels = max(n_features * params.n_outputs // PANEL, 1)
    return _BATCH_ROWS // n_panels if params.policy.is_leafwise and not is_random else 0


def needs_extras(params: TreeParams) -> bool:
    """Whether the kernel must be given `Extras`."""
    is_random = params.has_random_thresholds or params.feature_sampling.differs_by_node
    return is_random or params.constraints.is_active or params.n_outputs > 1 or params.is_general


def _count_slots(policy: GrowthPolicy, n_rows: int, min_kept_rows: int, slot_bytes: int) -> int:
    """How many histograms can be kept. A symmetric tree must keep those of a whole level."""
    if not policy.is_symmetric:
        affordable = _MAX_KEPT_BYTES // slot_bytes + 1
        return min(policy.max_leaves, n_rows // min_kept_rows + 1, affordable, _MAX_SLOTS)
    n_slots = min(policy.max_leaves, 2 ** (policy.max_depth - 1))
    if n_slots * slot_bytes > _MAX_SYMMETRIC_BYTES:
        raise ParameterError.of(
            "{growth:'symmetric'} with {max_depth:{}} needs {:.0f} GiB of histograms for this "
            "table; the limit is {}. Lower {max_depth} or {max_bins}.",
            policy.max_depth,
            n_slots * slot_bytes / 2**30,
            _MAX_SYMMETRIC_BYTES // 2**30,
        )
    return n_slots


def new_grow_state(
    features: Sequence[Feature],
    bins: Bins,
    partition: Partition,
    params: TreeParams,
    n_rows: int,
    allreduce: int,
) -> GrowState:
    """Allocate the kernel's memory, once for a fit. `n_rows` counts all workers' training rows.

    One pool of floats holds the slots, then the parts, then a panel for each thread, and last each
    thread's scratch space for the search.
    """
    policy, n_outputs, n_threads = params.policy, params.n_outputs, len(partition.spare)
    starts = tile_starts(count_bins(features))
    bin_size = TILE * (3 if params.split_params.min_count > 0 else 2)
    n_tiles, n_bins = len(starts) - 1, int(starts[-1])
    is_dense = isinstance(bins, DenseBins | PanelBins)
    panel_tiles = PANEL // TILE if is_dense else max(n_tiles, 1)
    panel_bins = longest_panel(starts, panel_tiles)
    size, panel_size = n_bins * bin_size * n_outputs, panel_bins * bin_size * n_outputs
    search_size = (n_outputs + 2) * (int(np.diff(starts).max(initial=3)) + 3) * bin_size
    # Subtraction pays once filling the larger child costs more than a pass over the histogram.
    # A listed cell costs as much as four of a panel. A cluster's workers must choose alike.
    row_cost: float = len(features)
    if isinstance(bins, SparseBins | SkewedBins) and not allreduce:
        row_cost = 4 * len(bins.cells) / len(bins.row_starts)
    min_kept_rows = int(2 * n_bins * TILE / max(row_cost, 1)) + 1
    slot_bytes = 8 * max(size, 1)
    n_local_rows = int(partition.block_starts[partition.n_train_blocks])
    n_slots = _count_slots(policy, n_rows, min_kept_rows, slot_bytes)
    n_parts = PARTS_PER_THREAD * n_threads * (n_threads > 1)
    n_jobs, n_nodes = min(_MAX_JOBS, policy.max_leaves), partition.spans.shape[2]
    if allreduce:
        n_jobs = min(n_jobs, max(_MAX_MESSAGE_BYTES // slot_bytes, 2))
        n_parts += n_jobs
    panels_start = (n_slots + n_parts) * size
    search_start = panels_start + n_threads * panel_size
    schedule = HistogramSchedule(
        jobs=np.zeros(n_jobs, JOB),
        tasks=np.zeros((n_jobs + n_parts, 2), np.int64),
        divided=np.zeros(n_jobs, np.int64),
        free_slots=np.zeros(1 + n_slots, np.int64),
        slots=np.zeros(n_nodes, np.int64),
        n_local_rows=np.zeros(n_nodes, np.int64),
        n_left=aligned_zeros((n_threads, (n_nodes // 32 + 1) * 16), np.uint32),
        best=aligned_zeros((2 * n_jobs + 2, min(n_threads, max(n_tiles, 1))), SPLIT),
        level=np.zeros((2, n_slots), np.int64),
        searched=np.zeros((n_threads, 16), np.int64),
        histogram_size=size,
        first_part_slot=n_slots,
        n_part_slots=n_parts,
        scratch_start=panels_start,
        scratch_size=panel_size,
        panel_tiles=panel_tiles,
        max_tiled_rows=_MAX_TILED_ROWS[n_local_rows * len(features) < L3_BINS] * is_dense,
        min_kept_rows=min_kept_rows,
        speculative_rows=_speculative_rows(params, len(features)),
        allreduce=allreduce,
    )
    histograms = Histograms(
        pool=aligned_zeros(search_start + n_threads * search_size, np.float64),
        tile_starts=starts,
        bin_size=bin_size,
        n_outputs=n_outputs,
        pass_tiles=tiles_per_pass(panel_bins),
        cells=aligned_zeros((n_threads, 2 * panel_bins * TILE), np.int64),
        chunks=np.zeros((n_threads, CHUNK + PREFETCH_ROWS), np.uint32),
    )
    search = Search(
        features=np.arange(len(features)),
        columns=np.array([feature.column for feature in features], np.int64),
        n_bins=count_bins(features),
        n_numeric=sum(feature.edges is not None for feature in features),
        allowed=np.zeros(
            (1 + 2 * n_jobs * params.feature_sampling.differs_by_node, len(features)), bool
        ),
        category_sums=np.zeros((n_threads, 3, MAX_CATEGORY_BINS)),
        orders=np.zeros((n_threads, TILE, MAX_CATEGORY_BINS), np.int64),
        scratch_starts=search_start + search_size * np.arange(n_threads),
    )
    words = aligned_zeros((n_outputs, 2 * n_local_rows), np.int64)
    quantized = Quantized(words, QuantizationScale(0.0, 0.0, is_wide=False))  # none is chosen yet
    return GrowState(bins, partition, quantized, params.split_params, histograms, schedule, search)


def restricted(state: GrowState, bins: DenseBins, features: Ints, starts: Ints) -> GrowState:
    """The same memory, for bins whose panels hold only some features with these tiles' starts."""
    search = state.search._replace(
        features=features,
        columns=state.search.columns[features],
        n_bins=state.search.n_bins[features],
        n_numeric=int(np.searchsorted(features, state.search.n_numeric)),
    )
    histograms = state.histograms._replace(tile_starts=starts)
    return state._replace(bins=bins, histograms=histograms, search=search)
