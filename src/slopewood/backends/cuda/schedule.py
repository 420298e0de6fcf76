"""Planning each step of a tree's growth: which rows move, and which histograms go in which slots.

One thread of the GPU runs this code. A *step* handles the root, or else the children of as many of
the nodes that have just split as there is memory for. `tree.growth_policy` chooses those nodes.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood._runtime.jit import signed
from slopewood.backends.cuda import device
from slopewood.backends.cuda.blocks import RowRanges, assign_tasks
from slopewood.backends.cuda.device import device_copy, device_function
from slopewood.backends.cuda.histogram import JOB
from slopewood.backends.cuda.partition import MOVE, Partition, plan_move
from slopewood.tree import growth_policy
from slopewood.tree.growth_policy import N_BATCH, N_NODES, N_OPEN, Frontier

_advance = device_copy(growth_policy).advance
_PROGRESS = np.dtype(
    [
        ("is_finished", "i8"),
        ("n_nodes", "i8"),
        ("next_parent", "i8"),  # within `Frontier.batch`
        ("next_slot", "i8"),  # where the search for a slot continues
        ("n_moves", "i8"),
        ("n_jobs", "i8"),
        ("n_searched", "i8"),
        ("group_size", "i8"),  # how many of the searched nodes share each split
    ],
    align=True,
)


class Schedule(NamedTuple):
    """The current step's work, and which node's histogram each slot holds."""

    progress: Records  # one record
    moves: Records
    jobs: Records
    searched: Ints  # nodes
    slots: Array  # by node; -1 if it has none
    owners: Ints  # by slot; -1 if it is free


def new_schedule(n_nodes: int, n_slots: int, max_moves: int) -> Schedule:
    """Allocate a schedule. Slots must number at least twice the moves."""
    return Schedule(
        progress=device.empty((1,), _PROGRESS),
        moves=device.empty((max_moves,), MOVE),
        jobs=device.empty((2 * max_moves,), JOB),
        searched=device.empty((n_slots,), np.int64),
        slots=device.empty((n_nodes,), np.int32),
        owners=device.empty((n_slots,), np.int64),
    )


@device_function
def start_tree(schedule: Schedule, frontier: Frontier) -> None:
    """Forget the last tree."""
    schedule.progress[0].is_finished = schedule.progress[0].next_parent = 0
    for i in range(len(frontier.sizes)):
        frontier.sizes[i] = 0
    for slot in range(len(schedule.owners)):
        schedule.owners[slot] = -1


@device_function
def plan_moves(schedule: Schedule, frontier: Frontier, partition: Partition) -> None:
    """List the nodes whose rows move in this step. If none is waiting, split the next batch."""
    progress = schedule.progress[0]
    if progress.next_parent == frontier.sizes[N_BATCH]:
        progress.is_finished = not _advance(frontier, 0)
        progress.n_nodes, progress.next_parent = frontier.sizes[N_NODES], 0
    n_moves = min(frontier.sizes[N_BATCH] - progress.next_parent, len(schedule.moves))
    for i in range(n_moves):
        parent = frontier.batch[progress.next_parent + i]
        plan_move(schedule.moves[i], partition, parent, frontier.nodes[parent].left)
    assign_tasks(RowRanges(schedule.moves, n_moves), signed(1))
    progress.n_moves = n_moves
    progress.next_parent += n_moves


@device_function
def _release_slots(schedule: Schedule, frontier: Frontier) -> None:
    """Free the slots of leaves that will not split, or whose children will not be searched."""
    for slot in range(len(schedule.owners)):
        node = schedule.owners[slot]
        if node >= 0:
            is_last = frontier.depth[node] + 1 >= frontier.policy.max_depth
            if is_last or frontier.splits[node].gain <= 0:
                schedule.owners[slot] = schedule.slots[node] = -1


@device_function
def _claim_slot(schedule: Schedule, node: int, first_new: int) -> int:
    """Give a node a free slot, or else that of a node from before this step's `first_new`."""
    progress, n_slots = schedule.progress[0], len(schedule.owners)
    at = progress.next_slot
    while schedule.owners[at % n_slots] >= (0 if at < n_slots else first_new):
        at += 1
    progress.next_slot, slot = at + 1, at % n_slots
    if schedule.owners[slot] >= 0:
        schedule.slots[schedule.owners[slot]] = -1
    schedule.owners[slot], schedule.slots[node] = node, slot
    return slot


@device_function
def _add_job(
    schedule: Schedule, partition: Partition, node: int, parent_slot: int, first_new: int
) -> None:
    job = schedule.jobs[schedule.progress[0].n_jobs]
    schedule.progress[0].n_jobs += 1
    job.start, job.size = partition.spans[node].start, partition.spans[node].size
    job.slot, job.parent_slot = _claim_slot(schedule, node, first_new), parent_slot


@device_function
def _new_node(schedule: Schedule, index: int) -> int:
    """One of the step's new nodes: the root, or else the children of each move in turn."""
    return schedule.moves[index >> 1].left + (index & 1) if schedule.progress[0].n_moves else 0


@device_function
def _list_level(schedule: Schedule, frontier: Frontier) -> None:
    """List the open leaves of a symmetric tree. Those too small to split must have no say in it."""
    progress = schedule.progress[0]
    for i in range(frontier.sizes[N_OPEN]):
        node = frontier.open[i]
        if frontier.nodes[node].n_rows >= 2 * frontier.policy.min_rows:
            schedule.searched[progress.n_searched] = node
            progress.n_searched += 1
    progress.group_size = max(progress.n_searched, 1)


@device_function
def plan_histograms(
    schedule: Schedule, frontier: Frontier, partition: Partition, n_passes: int, has_features: bool
) -> None:
    """Once the rows have moved, list the histograms to build and the nodes to search."""
    progress, policy, spans = schedule.progress[0], frontier.policy, partition.spans
    progress.n_jobs = progress.n_searched = progress.next_slot = 0
    progress.group_size = 1
    n_new, first_new = max(2 * progress.n_moves, 1), _new_node(schedule, signed(0))
    for index in range(n_new):
        node = _new_node(schedule, index)
        frontier.nodes[node].n_rows = spans[node].size
        schedule.slots[node] = -1
    if not has_features or frontier.sizes[N_OPEN] == 0:
        return
    if not policy.is_symmetric:
        _release_slots(schedule, frontier)
    # The larger child inherits its parent's slot. That comes first, so that no claim takes it.
    for i in range(progress.n_moves):
        move = schedule.moves[i]
        if schedule.slots[move.parent] >= 0:
            larger = move.left + (spans[move.left + 1].size >= spans[move.left].size)
            schedule.slots[larger] = schedule.slots[move.parent]
            schedule.owners[schedule.slots[larger]] = larger
    for index in range(n_new):
        node = _new_node(schedule, index)
        if frontier.depth[node] < policy.max_depth:
            if schedule.slots[node] < 0:
                parent_slot = schedule.slots[frontier.parents[node]] if node else -1
                _add_job(schedule, partition, node, signed(parent_slot), first_new)
            if not policy.is_symmetric:
                schedule.searched[progress.n_searched] = node
                progress.n_searched += 1
    assign_tasks(RowRanges(schedule.jobs, progress.n_jobs), n_passes)
    if policy.is_symmetric and progress.next_parent == frontier.sizes[N_BATCH]:
        _list_level(schedule, frontier)
