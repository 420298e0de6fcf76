"""Growing as much of a tree as is quick in one compiled call.

Finding the splits of a batch of new leaves: filling, subtracting and searching histograms.

One split for a whole level: the one with the largest sum of gains over the leaves it suits.

The memory that finding splits needs, allocated once for a fit.
"""

from collections.abc import Sequence

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed, unsigned
from slopewood._runtime.parallel import N_THREADS, TaskQueue, call_address, parallel_for
from slopewood._runtime.simd import lane, splat, store
from slopewood.backends.cpu.binning import (
    PANEL,
    TILE,
    Bins,
    DenseBins,
    PanelBins,
    SkewedBins,
    SparseBins,
    count_bins,
    tile_starts,
)
from slopewood.backends.cpu.gradients import CHUNK, Packed
from slopewood.backends.cpu.histogram import (
    AHEAD,
    JOB,
    MAX_JOBS,
    PARTS_PER_THREAD,
    SEARCH_ROWS,
    Histograms,
    HistogramSchedule,
    combine,
    fill,
    plan_jobs,
    plan_parts,
)
from slopewood.backends.cpu.partition import Partition, count_rows, split_batch
from slopewood.backends.cpu.split_search import (
    MAX_BINS,
    Extras,
    Group,
    Search,
    bin_sum,
    scan,
    search_tile,
)
from slopewood.data.binning import Feature
from slopewood.errors import ParameterError
from slopewood.tree.growth_policy import N_BATCH, N_NODES, N_OPEN, Frontier, GrowthPolicy, advance
from slopewood.tree.sampling import node_features
from slopewood.tree.split_gain import (
    SPLIT,
    SplitParams,
    beats,
    category_goes_right,
    number_goes_right,
)

COUNTS, HISTOGRAMS = range(2)  # what shards exchange


@inline_jit
def _sum_parts(
    plan: HistogramSchedule, job: Record, pool: Floats, target: int, offset: int, size: int
) -> None:
    """Add up one tile of a job's parts. A single part is copied, as itself plus 0 times itself."""
    first = (plan.first_part_slot + job.first_part) * plan.histogram_size + offset
    for rank in range(job.n_parts > 1, job.n_parts):
        left, right = target if rank > 1 else first, first + rank * plan.histogram_size
        combine(pool, target, left, right, 1.0 if rank else 0.0, size)


def _work(
    task: int,
    member: int,
    is_part: bool,
    searches: bool,
    plan: HistogramSchedule,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: SplitParams,
    extras: Extras | None,
) -> None:
    """Fill a part's panel; or finish and search a job's tile (its panel, if it has no parts)."""
    pool, starts, size = histograms.pool, histograms.tile_starts, plan.histogram_size
    n_tiles, n_planes = len(starts) - 1, histograms.n_planes
    bin_size = histograms.bin_size * n_planes
    if is_part:
        part, panel = divmod(task, -(-n_tiles // plan.panel_tiles))
        index = plan.parts[part, 0]
        rank = plan.parts[part, 1]
        first = panel * plan.panel_tiles
    else:
        rank, (index, first) = 0, divmod(task, n_tiles)
    job = plan.jobs[index]
    fills = is_part or not job.n_parts
    if fills and first % plan.panel_tiles:
        return
    stop = min(first + plan.panel_tiles, n_tiles) if fills else first + 1

    at, rows = plan.slots[job.node] * size, (0, job.n_rows)
    if is_part:
        at = (plan.first_part_slot + job.first_part + rank) * size
        rows = job.n_rows * rank // job.n_parts, job.n_rows * (rank + 1) // job.n_parts
    elif at < 0:
        at = plan.scratch_start + member * plan.scratch_size - starts[first] * bin_size
    if fills:
        fill(histograms, member, bins, partition, packed, job.node, rows, (first, stop), at)
    if is_part:
        return

    nodes, where = plan.starts[member, :1], plan.starts[member, 1:2]
    for tile in range(first, stop):
        offset, n_bins = starts[tile] * bin_size, starts[tile + 1] - starts[tile]
        _sum_parts(plan, job, pool, at + offset, offset, n_bins * bin_size)
        nodes[0], where[0] = job.node, at
        for side in range(1 + (job.sibling >= 0)):
            if side:
                nodes[0], where[0] = job.sibling, plan.slots[job.sibling] * size
                parent = where[0] + offset
                combine(pool, parent, parent, at + offset, -1.0, n_bins * bin_size)
            if searches:
                group = Group(pool, nodes, where, offset, n_bins, histograms.bin_size, n_planes)
                allowed = search.allowed[0 if extras is None else 1 + 2 * index + side]
                best = plan.best[member, 2 * index + side]
                search_tile(group, tile, search, allowed, member, rules, extras, best)


_spread_work = parallel_for(_work)


@internal_jit
def pick_best(best: Records, index: int, splits: Records, node: int) -> None:
    """Give a node the best of the threads' splits, and clear those."""
    splits[node].gain = 0.0
    for member in range(len(best)):
        found = best[member, index]
        if beats(found.gain, found.column, found.feature, splits[node]):
            splits[node] = found
        found.gain = 0.0


@internal_jit
def find_splits(
    queue: TaskQueue,
    frontier: Frontier,
    plan: HistogramSchedule,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: SplitParams,
    extras: Extras | None,
) -> None:
    """Build the histograms of the new leaves and, unless they share one, find their splits."""
    n_tiles = len(histograms.tile_starts) - 1
    n_parents = max(frontier.sizes[N_BATCH], 1)
    n_panels, policy = -(-n_tiles // plan.panel_tiles), frontier.policy
    n_nodes, stride = frontier.sizes[N_NODES], max(len(plan.jobs) // 2, 1)
    first_new = n_nodes - max(2 * frontier.sizes[N_BATCH], 1)
    for node in range(first_new, n_nodes):
        frontier.nodes[node].n_rows = count_rows(partition, node)
    if plan.exchange:
        call_address(plan.exchange, COUNTS, first_new, n_nodes)
    for start in range(0, n_parents, stride):
        stop = min(start + stride, n_parents)
        n_jobs = plan_jobs(plan, partition, frontier, policy, start, stop)
        if extras is not None:
            for i in range(0 if policy.is_symmetric else 2 * n_jobs):
                node = plan.jobs[i >> 1].sibling if i & 1 else plan.jobs[i >> 1].node
                if node >= 0:
                    node_features(
                        frontier, node, extras.choices, search.allowed[0], search.allowed[1 + i]
                    )
        n_parts = plan_parts(plan, n_jobs, n_panels, queue[N_THREADS])
        for phase in range(n_parts == 0, 2):
            n_tasks = n_jobs * n_tiles if phase else n_parts * n_panels
            flags = phase == 0, not policy.is_symmetric
            shared = plan, histograms, bins, partition, search, packed, rules, extras
            _spread_work(queue, n_tasks, flags + shared)
            if plan.exchange and phase == 0:
                call_address(plan.exchange, HISTOGRAMS, n_jobs, n_parts)
        for index in range(n_jobs):
            job = plan.jobs[index]
            for side in range(1 + (job.sibling >= 0)):
                node = job.sibling if side else job.node
                pick_best(plan.best, 2 * index + side, frontier.splits, node)


@inline_jit
def _tile_of(histograms: Histograms, nodes: Ints, starts: Ints, tile: int) -> Group:
    first, stop = histograms.tile_starts[tile], histograms.tile_starts[tile + 1]
    bin_size, n_planes = histograms.bin_size, histograms.n_planes
    offset = first * bin_size * n_planes
    return Group(histograms.pool, nodes, starts, offset, stop - first, bin_size, n_planes)


def _search_level(
    tile: int,
    member: int,
    plan: HistogramSchedule,
    histograms: Histograms,
    nodes: Ints,
    starts: Ints,
    search: Search,
    rules: SplitParams,
    extras: Extras | None,
) -> None:
    group = _tile_of(histograms, nodes, starts, tile)
    allowed = search.allowed[0 if extras is None else 1]
    search_tile(group, tile, search, allowed, member, rules, extras, plan.best[member, 0])


_spread_search = parallel_for(_search_level)


@internal_jit
def _own_gain(
    group: Group, split: Record, spare: int, rules: SplitParams, extras: Extras | None
) -> float:
    """What the shared split gains in one node, from a histogram of three bins with cut 1 for it."""
    pool, bin_size, own = group.pool, group.bin_size, split.place % TILE
    for plane in range(group.n_planes):
        for word in range(0, bin_size, TILE):
            at = group.starts[0] + group.offset + plane * group.n_bins * bin_size + word + own
            whole = left = pool[at + (group.n_bins - 1) * bin_size]
            if split.is_categorical:
                # A numeric feature in the same tile may have more bins than a category can.
                for bin_ in range(min(group.n_bins, MAX_BINS)):
                    left -= bin_sum(pool, at, bin_, bin_size) * category_goes_right(bin_, split)
            else:
                left = pool[at + split.cut * bin_size]
                left -= pool[at] * number_goes_right(unsigned(0), split.cut, split.missing_left)
            target = spare + 3 * plane * bin_size + word
            store(pool, target, splat(0.0 if split.cut else left, TILE))
            store(pool, target + bin_size, splat(left, TILE))
            store(pool, target + 2 * bin_size, splat(whole, TILE))
    small = Group(pool, group.nodes, group.starts, signed(0), signed(3), bin_size, group.n_planes)
    gains, tile = spare + 3 * group.n_planes * bin_size, split.place // TILE
    missing_left = tile >= 0  # true; for a literal, Numba would compile the scan again
    any_cut = splat(-1.0, TILE)
    found = scan(small, signed(0), spare, tile, missing_left, any_cut, gains, rules, extras)
    return lane(found[0], own)


@internal_jit
def share_split(
    queue: TaskQueue,
    frontier: Frontier,
    plan: HistogramSchedule,
    histograms: Histograms,
    search: Search,
    rules: SplitParams,
    extras: Extras | None,
    level: Ints,
) -> None:
    """Give every open leaf the level's best split, with the gain that it has there."""
    splits, n_nodes = frontier.splits, 0
    for node in frontier.open[: frontier.sizes[N_OPEN]]:
        if plan.slots[node] >= 0:
            level[0, n_nodes] = node
            level[1, n_nodes] = plan.slots[node] * plan.histogram_size
            n_nodes += 1
    if n_nodes == 0:
        return
    nodes, starts = level[0, :n_nodes], level[1, :n_nodes]
    last, n_tiles = nodes[n_nodes - 1], len(histograms.tile_starts) - 1
    if extras is not None:
        node_features(frontier, last, extras.choices, search.allowed[0], search.allowed[1])
    _spread_search(queue, n_tiles, (plan, histograms, nodes, starts, search, rules, extras))
    pick_best(plan.best, signed(0), splits, last)
    for i in range(n_nodes):
        splits[nodes[i]] = splits[last]
        split = splits[nodes[i]]
        if split.gain > 0:
            group = _tile_of(histograms, nodes[i : i + 1], starts[i : i + 1], split.place // TILE)
            split.gain = _own_gain(group, split, search.spare_starts[0], rules, extras)


_spread_split = parallel_for(split_batch)


@kernel
def expand(
    queue: TaskQueue,
    frontier: Frontier,
    plan: HistogramSchedule,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: SplitParams,
    extras: Extras | None,
    level: Ints | None,
    scratch: Array,
    max_rows: int,
) -> None:
    """Route the batch's rows and search its children; then go on while that took few rows."""
    while True:
        if frontier.sizes[N_BATCH]:
            _spread_split(queue, len(partition.spans), (partition, bins, frontier, scratch))
        find_splits(
            queue, frontier, plan, histograms, bins, partition, search, packed, rules, extras
        )
        if level is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
            if frontier.policy.is_symmetric:
                share_split(queue, frontier, plan, histograms, search, rules, extras, level)
        for i in range(max(frontier.sizes[N_BATCH], 1)):
            node = frontier.batch[i] if frontier.sizes[N_BATCH] else 0
            max_rows -= frontier.nodes[node].n_rows + SEARCH_ROWS
        if max_rows <= 0 or not advance(frontier):
            return


_KEPT_BYTES = 2**28  # beyond this, histograms are rebuilt instead of kept for subtraction
_MAX_SYMMETRIC_BYTES = 2**33
_MESSAGE_BYTES = 2**26


def _count_slots(
    policy: GrowthPolicy, n_train: int, min_kept_rows: int, histogram_bytes: int
) -> int:
    if not policy.is_symmetric:
        return min(
            policy.max_leaves,
            n_train // min_kept_rows + 1,
            _KEPT_BYTES // histogram_bytes + 1,
            1024,
        )
    n_slots = min(policy.max_leaves, 2 ** (policy.max_depth - 1))
    if n_slots * histogram_bytes > _MAX_SYMMETRIC_BYTES:
        raise ParameterError(
            f"growth='symmetric' with max_depth={policy.max_depth} needs "
            f"{n_slots * histogram_bytes / 2**30:.0f} GiB of histograms for this table; the limit "
            f"is {_MAX_SYMMETRIC_BYTES // 2**30}. Lower max_depth or max_bins."
        )
    return n_slots


def _longest_panel(starts: Ints, panel_tiles: int) -> int:
    return int(np.diff(np.append(starts[::panel_tiles], starts[-1])).max())


def narrowed(
    plan: HistogramSchedule, histograms: Histograms, search: Search, features: Ints
) -> tuple[Histograms, Search]:
    """The same memory for some of the features, or for all if those few would need more."""
    n_bins = search.n_bins[features]
    starts, n_planes = tile_starts(n_bins), histograms.n_planes
    panel_size = _longest_panel(starts, plan.panel_tiles) * histograms.bin_size * n_planes
    if starts[-1] > histograms.tile_starts[-1] or panel_size > plan.scratch_size:
        return histograms, search
    n_numeric = int(np.searchsorted(features, search.n_numeric))
    own = Search(features, search.columns[features], n_bins, n_numeric, *search[4:])
    return histograms._replace(tile_starts=starts), own


def new_workspace(
    features: Sequence[Feature],
    bins: Bins,
    n_train: int,
    policy: GrowthPolicy,
    has_unit_hessian: bool,
    n_planes: int,
    has_extras: bool,
    n_threads: int,
    exchange: int,
) -> tuple[HistogramSchedule, Histograms, Search]:
    """Lay out one pool: slots, then parts, then each thread's panel and its spare tiles."""
    starts, bin_size = tile_starts(count_bins(features)), TILE * (2 + has_unit_hessian)
    n_tiles, n_bins = len(starts) - 1, int(starts[-1])
    is_dense = isinstance(bins, DenseBins | PanelBins)
    panel_tiles = PANEL // TILE if is_dense else max(n_tiles, 1)
    panel_bins = _longest_panel(starts, panel_tiles)
    size, scratch_size = n_bins * bin_size * n_planes, panel_bins * bin_size * n_planes
    spare_size = (n_planes + 2) * (int(np.diff(starts).max(initial=3)) + 3) * bin_size
    # Subtraction pays once filling the larger child costs more than passing over the histogram.
    row_cells = (
        len(bins.cells) / n_train if isinstance(bins, SparseBins | SkewedBins) else len(features)
    )
    min_kept_rows = int(2 * n_bins * TILE / max(row_cells, 1)) + 1 if is_dense else 1
    n_slots = _count_slots(policy, n_train, min_kept_rows, 8 * max(size, 1))
    n_parts = PARTS_PER_THREAD * n_threads * (n_threads > 1)
    n_jobs = min(MAX_JOBS, policy.max_leaves)
    if exchange:
        n_jobs = min(n_jobs, max(_MESSAGE_BYTES // (8 * max(size, 1)), 2))
        n_parts += n_jobs
    scratch_start = (n_slots + n_parts) * size
    spare_start = scratch_start + n_threads * scratch_size
    plan = HistogramSchedule(
        jobs=np.zeros(n_jobs, JOB),
        parts=np.zeros((n_parts, 2), np.int64),
        owners=np.full(n_slots, -1, np.int64),
        slots=np.zeros(2 * policy.max_leaves, np.int64),
        best=np.zeros((n_threads, 2 * n_jobs + 2), SPLIT),
        starts=np.zeros((n_threads, 16), np.int64),
        histogram_size=size,
        first_part_slot=n_slots,
        scratch_start=scratch_start,
        scratch_size=scratch_size,
        panel_tiles=panel_tiles,
        min_kept_rows=min_kept_rows,
        exchange=exchange,
    )
    histograms = Histograms(
        pool=aligned_zeros(spare_start + n_threads * spare_size, np.float64),
        tile_starts=starts,
        bin_size=bin_size,
        n_planes=n_planes,
        cells=aligned_zeros((n_threads, 2 * panel_bins * TILE), np.int64),
        chunks=np.zeros((n_threads, CHUNK + AHEAD), np.uint32),
    )
    search = Search(
        features=np.arange(len(features)),
        columns=np.array([feature.column for feature in features], np.int64),
        n_bins=count_bins(features),
        n_numeric=sum(feature.edges is not None for feature in features),
        allowed=np.zeros((1 + 2 * n_jobs * has_extras, len(features)), bool),
        keys=np.zeros((n_threads, MAX_BINS)),
        orders=np.zeros((n_threads, TILE, MAX_BINS), np.int64),
        spare_starts=spare_start + spare_size * np.arange(n_threads),
    )
    return plan, histograms, search
