"""Scoring every cut of one feature, by a block with a thread for each.

The nodes that must share a split are a *group*. A *choice* is a cut, counted on past the last cut
if missing values go right. Each choice, and each bin, belongs to one thread throughout, so arrays
indexed by them need no barrier until another thread reads them.
"""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Array, Floats, Ints, Record, Records
from slopewood.backends.cuda.blocks import accumulate
from slopewood.backends.cuda.device import cuda, helper
from slopewood.backends.cuda.histogram import GRAD, HESS, Layout, cell_of
from slopewood.backends.cuda.partition import SIZE
from slopewood.growth.split import (
    Rules,
    category_key,
    is_legal,
    leaf_value,
    node_score,
    pair_score,
    score_to_beat,
    value_score,
)
from slopewood.growth.values import (
    Bounds,
    Limits,
    child_bounds,
    limited,
    required_sign,
    root_bounds,
)
from slopewood.jit import rule

# `column` and `threshold` are the parent's test; `side` is 1 on its right and -1 on its left.
MEMBER = np.dtype(
    [
        ("node", "i8"),
        ("slot", "i8"),
        ("parent", "i8"),
        ("column", "i8"),
        ("threshold", "f8"),
        ("side", "f8"),
    ],
    align=True,
)
_VALUE, _LOW, _HIGH, STATE_SIZE = range(2, 6)  # after GRAD and HESS


class Scan(NamedTuple):
    """What all blocks read. Rules and limits are in rounded units."""

    pool: Ints
    layout: Layout
    members: Records
    group_size: int
    spans: Ints
    rules: Rules
    limits: Limits
    is_limited: bool
    states: Floats  # (nodes, planes, STATE_SIZE): each searched node's sums and bounds


class Task(NamedTuple):
    """One block's feature and group, and its shared memory."""

    feature: int
    column: int
    n_bins: int
    first_member: int
    sums: Floats  # (2, words, bins)
    order: Array  # bins from `order[1]` on, after the missing one; `order[0]` is where they stop
    pooled: Floats  # by bin: the first plane's Hessians in the whole group
    scores: Floats  # by choice
    left_hess: Floats  # by choice
    gains: Floats  # by choice, over the whole group


@helper
def _running_sums(scan: Scan, task: Task, slot: int, plane: int) -> int:
    """Take one node's running sums in the task's order; return which half of `sums` holds them."""
    cuda.syncthreads()  # for the order, and for those who still read the last sums
    for rank in range(cuda.threadIdx.x, task.n_bins, cuda.blockDim.x):
        is_listed = rank < task.order[0]
        bin_ = task.order[rank] if rank and is_listed else 0
        cell = cell_of(scan.layout, plane, bin_, task.feature)
        for word in range(scan.layout.n_words):
            task.sums[0, word, rank] = scan.pool[slot, cell + word] if is_listed else 0
    return accumulate(task.sums, scan.layout.n_words, task.n_bins)


@helper
def sort_bins(scan: Scan, task: Task, keys: Floats) -> None:
    """List only the occupied bins, by the keys of the plane in which they differ most."""
    thread = cuda.threadIdx.x
    n_threads = cuda.blockDim.x
    n_bins = task.n_bins
    residuals = task.scores
    hesses = task.left_hess
    widest = 0.0
    for plane in range(scan.layout.n_planes):
        for bin_ in range(thread, n_bins, n_threads):
            residuals[bin_] = hesses[bin_] = 0.0
        for index in range(task.first_member, task.first_member + scan.group_size):
            sums = task.sums[_running_sums(scan, task, scan.members[index].slot, plane)]
            for bin_ in range(thread, n_bins, n_threads):
                if bin_:
                    grad = sums[GRAD, bin_] - sums[GRAD, bin_ - 1]
                    hess = sums[HESS, bin_] - sums[HESS, bin_ - 1]
                    residuals[bin_] += grad - hess * sums[GRAD, n_bins - 1] / sums[HESS, n_bins - 1]
                    hesses[bin_] += hess
        cuda.syncthreads()
        spread = 0.0
        for bin_ in range(1, n_bins if scan.layout.n_planes > 1 else 1):
            if hesses[bin_] > 0:
                spread += category_key(residuals[bin_], hesses[bin_], scan.rules) * residuals[bin_]
        if plane == 0 or spread > widest:
            widest = spread
            for bin_ in range(thread, n_bins, n_threads):
                keys[bin_] = category_key(residuals[bin_], hesses[bin_], scan.rules)
        cuda.syncthreads()
    for bin_ in range(thread, n_bins, n_threads):
        rank = 1
        for other in range(1, n_bins):
            is_lower = keys[other] < keys[bin_] or (keys[other] == keys[bin_] and other < bin_)
            rank += task.pooled[other] > 0 and (is_lower or bin_ == 0)
        if bin_ == 0:
            task.order[0] = rank
        elif task.pooled[bin_] > 0:
            task.order[rank] = bin_
    cuda.syncthreads()


@rule
def _bounds(scan: Scan, member: Record, plane: int, grad: float, hess: float) -> Bounds:
    """A node's bounds, from its own sums and its parent's state."""
    rules = scan.rules
    limits = scan.limits
    step = leaf_value(grad, hess, scan.rules)
    if member.node == 0:
        return root_bounds(step, limits)
    state = scan.states[member.parent, plane]
    n_rows = scan.spans[member.node, SIZE]
    parent = state[_VALUE], state[_LOW], state[_HIGH]
    other = leaf_value(state[GRAD] - grad, state[HESS] - hess, rules)
    other = limited(other, scan.spans[member.parent, SIZE] - n_rows, parent, limits)
    side = required_sign(member, limits) * member.side
    return child_bounds(limited(step, n_rows, parent, limits), other, side, parent)


@rule
def _limited_step(scan: Scan, grad: float, hess: float, n_rows: float, bounds: Bounds) -> float:
    return limited(leaf_value(grad, hess, scan.rules), n_rows, bounds, scan.limits)


@rule
def _left_sum(sums: Floats, word: int, choice: int, n_cuts: int) -> float:
    return sums[word, choice] if choice < n_cuts else sums[word, choice - n_cuts] - sums[word, 0]


@helper
def _add_plane(
    scan: Scan, task: Task, member: Record, plane: int, sums: Floats, n_choices: int
) -> float:
    """Add one output's score and left Hessian to each choice's; return the node's own score."""
    rules = scan.rules
    n_cuts = task.n_bins - 1
    n_rows = scan.spans[member.node, SIZE]
    grad, hess = sums[GRAD, n_cuts], sums[HESS, n_cuts]
    own = node_score(grad, hess, rules)
    bounds = 0.0, 0.0, 0.0
    if scan.is_limited:
        bounds = _bounds(scan, member, plane, grad, hess)
        own = value_score(grad, hess, _limited_step(scan, grad, hess, n_rows, bounds), rules)
        if task.feature == 0 and cuda.threadIdx.x == 0:
            state = scan.states[member.node, plane]
            state[GRAD], state[HESS] = grad, hess
            state[_VALUE], state[_LOW], state[_HIGH] = bounds
    for choice in range(cuda.threadIdx.x, n_choices, cuda.blockDim.x):
        left_grad = _left_sum(sums, GRAD, choice, n_cuts)
        left_hess = _left_sum(sums, HESS, choice, n_cuts)
        # The first cut parts missing values, which are in no order.
        sign = scan.limits.signs[task.column] if scan.is_limited and choice % n_cuts else 0.0
        one, other = (left_grad, left_hess), (grad - left_grad, hess - left_hess)
        # A fused multiply-add treats the sides unequally. In order, mirrored splits still tie.
        if other[HESS] < one[HESS] or (other[HESS] == one[HESS] and other[GRAD] < one[GRAD]):
            one, other, sign = other, one, -sign
        if scan.is_limited:
            density = n_rows / hess
            low = _limited_step(scan, one[GRAD], one[HESS], one[HESS] * density, bounds)
            high = _limited_step(scan, other[GRAD], other[HESS], other[HESS] * density, bounds)
            score = value_score(one[GRAD], one[HESS], low, rules)
            score += value_score(other[GRAD], other[HESS], high, rules)
            score = score if sign * (high - low) >= 0.0 else own
        else:
            score = pair_score(one[GRAD], one[HESS], other[GRAD], other[HESS], rules)
        task.scores[choice] = score + (task.scores[choice] if plane else 0.0)
        task.left_hess[choice] = left_hess + (task.left_hess[choice] if plane else 0.0)
    return own


@helper
def add_gains(
    scan: Scan, task: Task, index: int, n_choices: int, only: int, kept: Floats, first_kept: int
) -> None:
    """Add a member's gains, at any cut if `only` is -1. In a group of several, also keep them."""
    member = scan.members[index]
    n_cuts = task.n_bins - 1
    n_planes = scan.layout.n_planes
    own = hess = 0.0
    sums = task.sums[0]
    counts = scan.layout.n_words - 1
    for plane in range(n_planes):
        sums = task.sums[_running_sums(scan, task, member.slot, plane)]
        own += _add_plane(scan, task, member, plane, sums, n_choices)
        hess += sums[HESS, n_cuts]
    bar = score_to_beat(own, scan.rules)
    share = 1.0 / n_planes
    for choice in range(cuda.threadIdx.x, n_choices, cuda.blockDim.x):
        left_hess, left_rows = task.left_hess[choice], _left_sum(sums, counts, choice, n_cuts)
        right_hess, right_rows = hess - left_hess, sums[counts, n_cuts] - left_rows
        gain = task.scores[choice] - bar
        legal = is_legal(left_hess * share, right_hess * share, left_rows, right_rows, scan.rules)
        gain = gain if legal and gain > 0 and (only < 0 or only == choice % n_cuts) else 0.0
        task.gains[choice] += gain
        if scan.group_size > 1:
            kept[first_kept + choice] = gain
