"""Which histograms to build for a batch of new leaves, and on which thread.

A *job* fills the smaller child's histogram, and gets its sibling's by subtraction if the parent's
was kept. A node keeps its histogram in a *slot* only while that is worth the memory; otherwise the
histogram lives in a thread's scratch space, just long enough to be searched.
"""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Ints, Records
from slopewood.backends.cpu.packing import CHUNK
from slopewood.backends.cpu.partition import Partition, count_rows
from slopewood.growth.frontier import N_BATCH, N_OPEN, Frontier, Policy
from slopewood.jit import rule, signed, step

JOB = np.dtype([(name, "i8") for name in ("node", "sibling", "n_rows", "first_part", "n_parts")])
MOST_JOBS = 1024
SEARCH_ROWS = 600  # searching a panel costs about as much as adding this many rows to it
PARTS_PER_THREAD = 4
_LEAST_PART_ROWS = 500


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
def plan_jobs(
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
                n_here = count_rows(partition, node)
                _add_job(plan, frontier, policy, n_jobs, node, sibling, n_here)
                n_jobs += 1
    return int(n_jobs)


@step
def plan_parts(plan: Plan, n_jobs: int, n_panels: int, n_threads: int) -> int:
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
