"""Finding the splits of a batch of new leaves: filling, subtracting and searching histograms."""

from slopewood.arrays import Floats, Record, Records
from slopewood.backends.cpu.bins import Bins
from slopewood.backends.cpu.categories import Group
from slopewood.backends.cpu.extras import Extras
from slopewood.backends.cpu.histogram import Histograms, combine, fill
from slopewood.backends.cpu.jobs import Plan, plan_jobs, plan_parts
from slopewood.backends.cpu.packing import Packed
from slopewood.backends.cpu.partition import Partition, count_rows
from slopewood.backends.cpu.search import Search, search_tile
from slopewood.growth.frontier import N_BATCH, N_NODES, Frontier
from slopewood.growth.sampling import node_features
from slopewood.growth.split import Rules, beats
from slopewood.jit import rule, step
from slopewood.spread import N_MEMBERS, Board, call, spread

COUNTS, HISTOGRAMS = range(2)  # what shards exchange


@rule
def _sum_parts(plan: Plan, job: Record, pool: Floats, target: int, offset: int, size: int) -> None:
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
    plan: Plan,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: Rules,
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


_spread_work = spread(_work)


@step
def pick_best(best: Records, index: int, splits: Records, node: int) -> None:
    """Give a node the best of the threads' splits, and clear those."""
    splits[node].gain = 0.0
    for member in range(len(best)):
        found = best[member, index]
        if beats(found.gain, found.column, found.feature, splits[node]):
            splits[node] = found
        found.gain = 0.0


@step
def find_splits(
    board: Board,
    frontier: Frontier,
    plan: Plan,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: Rules,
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
        call(plan.exchange, COUNTS, first_new, n_nodes)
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
        n_parts = plan_parts(plan, n_jobs, n_panels, board[N_MEMBERS])
        for phase in range(n_parts == 0, 2):
            n_tasks = n_jobs * n_tiles if phase else n_parts * n_panels
            flags = phase == 0, not policy.is_symmetric
            shared = plan, histograms, bins, partition, search, packed, rules, extras
            _spread_work(board, n_tasks, flags + shared)
            if plan.exchange and phase == 0:
                call(plan.exchange, HISTOGRAMS, n_jobs, n_parts)
        for index in range(n_jobs):
            job = plan.jobs[index]
            for side in range(1 + (job.sibling >= 0)):
                node = job.sibling if side else job.node
                pick_best(plan.best, 2 * index + side, frontier.splits, node)
