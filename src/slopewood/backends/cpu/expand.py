"""Finding the splits of a batch of new leaves: which histograms to build, and on which thread.

A *job* fills the smaller child's histogram, and gets its sibling's by subtraction if the parent's
was kept. A node keeps its histogram in a *slot* only while that is worth the memory; otherwise the
histogram lives in a thread's scratch space, just long enough to be searched.
"""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Ints, Records
from slopewood.backends.cpu.bins import Bins
from slopewood.backends.cpu.categories import Group
from slopewood.backends.cpu.extras import Extras
from slopewood.backends.cpu.histogram import Histograms, combine, fill
from slopewood.backends.cpu.packing import CHUNK, Packed
from slopewood.backends.cpu.partition import Partition, count_rows
from slopewood.backends.cpu.search import Search, search_tile
from slopewood.growth.frontier import N_BATCH, N_NODES, N_OPEN, Frontier, Policy
from slopewood.growth.sampling import node_features
from slopewood.growth.split import Rules, beats
from slopewood.jit import rule, signed, step
from slopewood.spread import N_MEMBERS, Board, call, spread

JOB = np.dtype([(name, "i8") for name in ("node", "sibling", "n_rows", "first_part", "n_parts")])
MOST_JOBS = 1024
SEARCH_ROWS = 600  # searching a panel costs about as much as adding this many rows to it
PARTS_PER_THREAD = 4
_LEAST_PART_ROWS = 500
COUNTS, HISTOGRAMS = range(2)  # what shards exchange


class Plan(NamedTuple):
    """Jobs, and who holds which histogram."""

    jobs: Records
    parts: Ints  # (job, rank): large jobs are filled in parts, by several threads, and summed
    owners: Ints  # the node in each slot, or -1
    slots: Ints  # each node's slot, or -1
    best: Records  # (threads, 2 * jobs): the best split that each thread has found
    starts: Ints  # (threads, 16): the node being searched, and where its histogram begins
    histogram_size: int
    first_part_slot: int
    scratch_start: int
    scratch_size: int
    panel_tiles: int
    least_kept_rows: int
    exchange: int  # a function that sums the new nodes' counts or the jobs' parts over shards; or 0


@rule
def _may_split(frontier: Frontier, policy: Policy, node: int) -> bool:
    is_large = frontier.nodes[node].n_rows >= 2 * policy.least_rows
    return bool(is_large and frontier.depth[node] < policy.max_depth and frontier.sizes[N_OPEN] > 0)


@step
def _add_job(
    plan: Plan, frontier: Frontier, policy: Policy, index: int, node: int, sibling: int, n_here: int
) -> None:
    job = plan.jobs[index]
    job.node, job.sibling, job.n_rows, job.n_parts = node, sibling, n_here, 0
    is_large = frontier.nodes[node].n_rows >= plan.least_kept_rows
    has_heirs = frontier.depth[node] + 1 < policy.max_depth and is_large
    if _may_split(frontier, policy, node) and (has_heirs or policy.is_symmetric):
        for slot in range(len(plan.owners)):
            if plan.owners[slot] < 0:
                plan.owners[slot], plan.slots[node] = node, slot
                break


@step
def _plan_jobs(
    plan: Plan, partition: Partition, frontier: Frontier, policy: Policy, start: int, stop: int
) -> int:
    """List the jobs for the children of some of the batch, or for the root; count them."""
    owners, slots, n_jobs = plan.owners, plan.slots, signed(0)
    is_root = frontier.sizes[N_BATCH] == 0
    for slot in range(len(owners)):
        is_finished = owners[slot] >= 0 and frontier.splits[owners[slot]].gain <= 0
        if is_root or (is_finished and not policy.is_symmetric):
            owners[slot] = -1
    for i in range(start, stop):
        small = large = signed(0)
        slot = -1
        if not is_root:
            slot, small = slots[frontier.batch[i]], signed(frontier.nodes[frontier.batch[i]].left)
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
                sibling, n_here = large if slot >= 0 else -1, count_rows(partition, node)
                _add_job(plan, frontier, policy, n_jobs, node, sibling, n_here)
                n_jobs += 1
    return int(n_jobs)


@step
def _plan_parts(plan: Plan, n_jobs: int, n_panels: int, n_threads: int) -> int:
    """Cut up the jobs that would keep other threads waiting; count the parts.

    Among shards every job has a part, which is what they exchange.
    """
    total = n_parts = 0
    for index in range(n_jobs):
        total += (plan.jobs[index].n_rows + SEARCH_ROWS) * n_panels
    fair = total // n_threads
    share = max(2 * total // (PARTS_PER_THREAD * n_threads) + 1, CHUNK // 2)
    for index in range(n_jobs if n_threads > 1 or plan.exchange else 0):
        job = plan.jobs[index]
        wanted = -(-job.n_rows // share)
        if job.n_rows + SEARCH_ROWS > fair + fair // 2:
            wanted = max(wanted, job.n_rows // _LEAST_PART_ROWS, 1)
        elif wanted < 2 and not plan.exchange:
            continue
        room = len(plan.parts) - n_parts - (n_jobs - 1 - index if plan.exchange else 0)
        job.first_part, job.n_parts = n_parts, min(max(wanted, 1), n_threads, room)
        n_parts += job.n_parts
    # In this order a thread tends to get the rows that it has just partitioned.
    n_listed = 0
    for member in range(n_threads):
        for index in range(n_jobs):
            own = plan.jobs[index].n_parts
            rank = (member * own + index % n_threads) // n_threads
            if rank < ((member + 1) * own + index % n_threads) // n_threads:
                plan.parts[n_listed, 0], plan.parts[n_listed, 1] = index, rank
                n_listed += 1
    return n_parts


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
    starts, size, n_planes = histograms.tile_starts, plan.histogram_size, histograms.n_planes
    n_tiles, bin_size = len(starts) - 1, histograms.bin_size * n_planes
    if is_part:
        part, panel = divmod(task, -(-n_tiles // plan.panel_tiles))
        index, rank, first = plan.parts[part, 0], plan.parts[part, 1], panel * plan.panel_tiles
    else:
        rank, (index, first) = 0, divmod(task, n_tiles)
    job = plan.jobs[index]
    stop = min(first + plan.panel_tiles, n_tiles) if is_part or not job.n_parts else first + 1
    if not job.n_parts and first % plan.panel_tiles:
        return
    at, rows = plan.slots[job.node] * size, (0, job.n_rows)
    if is_part:
        at = (plan.first_part_slot + job.first_part + rank) * size
        rows = job.n_rows * rank // job.n_parts, job.n_rows * (rank + 1) // job.n_parts
    elif at < 0:
        at = plan.scratch_start + member * plan.scratch_size - starts[first] * bin_size
    if is_part or not job.n_parts:
        fill(histograms, member, bins, partition, packed, job.node, rows, (first, stop), at)
    for tile in range(first, first if is_part else stop):
        offset, n_bins = starts[tile] * bin_size, starts[tile + 1] - starts[tile]
        pool, own, length = histograms.pool, at + offset, n_bins * bin_size
        source = (plan.first_part_slot + job.first_part) * size + offset
        for rank in range(job.n_parts):
            if rank or job.n_parts == 1:
                left = own if rank > 1 else source
                combine(pool, own, left, source + rank * size, 1.0 if rank else 0.0, length)
        nodes, where = plan.starts[member, :1], plan.starts[member, 1:2]
        for side in range(1 + (job.sibling >= 0)):
            nodes[0], where[0] = (
                (job.sibling, plan.slots[job.sibling] * size) if side else (job.node, at)
            )
            if side:
                combine(pool, where[0] + offset, where[0] + offset, own, -1.0, length)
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
    n_tiles, n_parents = len(histograms.tile_starts) - 1, max(frontier.sizes[N_BATCH], 1)
    n_panels, policy = -(-n_tiles // plan.panel_tiles), frontier.policy
    n_nodes, stride = frontier.sizes[N_NODES], max(len(plan.jobs) // 2, 1)
    first_new = n_nodes - max(2 * frontier.sizes[N_BATCH], 1)
    for node in range(first_new, n_nodes):
        frontier.nodes[node].n_rows = count_rows(partition, node)
    if plan.exchange:
        call(plan.exchange, COUNTS, first_new, n_nodes)
    for start in range(0, n_parents, stride):
        stop = min(start + stride, n_parents)
        n_jobs = _plan_jobs(plan, partition, frontier, policy, start, stop)
        if extras is not None:
            for i in range(0 if policy.is_symmetric else 2 * n_jobs):
                node = plan.jobs[i >> 1].sibling if i & 1 else plan.jobs[i >> 1].node
                if node >= 0:
                    node_features(
                        frontier, node, extras.choices, search.allowed[0], search.allowed[1 + i]
                    )
        n_parts = _plan_parts(plan, n_jobs, n_panels, board[N_MEMBERS])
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
