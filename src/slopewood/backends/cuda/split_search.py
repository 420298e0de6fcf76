"""The best split of each group: a block finds each feature's, and then a thread picks one.

Scoring every cut of one feature, by a block with a thread for each.

The nodes that must share a split are a *group*. A *choice* is a cut, counted on past the last cut
if missing values go right. Each choice, and each bin, belongs to one thread throughout, so arrays
indexed by them need no barrier until another thread reads them.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit
from slopewood.backends.cuda.binning import MAX_BINS, is_categorical
from slopewood.backends.cuda.device import MAX_THREADS, Kernel, accumulate, cuda, fold, helper
from slopewood.backends.cuda.histogram import GRAD, HESS, Layout, cell_of
from slopewood.backends.cuda.partition import SIZE
from slopewood.data.binning import MISSING_BIN
from slopewood.tree.leaf_values import (
    Bounds,
    LeafConstraints,
    child_bounds,
    limited,
    required_sign,
    root_bounds,
)
from slopewood.tree.sampling import random_cut
from slopewood.tree.split_gain import (
    SplitParams,
    beats,
    category_key,
    choose_sides,
    is_legal,
    leaf_value,
    node_score,
    pair_score,
    score_to_beat,
    value_score,
)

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
    rules: SplitParams
    limits: LeafConstraints
    is_limited: bool
    states: Floats  # (nodes, planes, STATE_SIZE): each searched node's sums and bounds


class ScanTask(NamedTuple):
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
def _running_sums(scan: Scan, task: ScanTask, slot: int, plane: int) -> int:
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
def sort_bins(scan: Scan, task: ScanTask, keys: Floats) -> None:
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


@inline_jit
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


@inline_jit
def _limited_step(scan: Scan, grad: float, hess: float, n_rows: float, bounds: Bounds) -> float:
    return limited(leaf_value(grad, hess, scan.rules), n_rows, bounds, scan.limits)


@inline_jit
def _left_sum(sums: Floats, word: int, choice: int, n_cuts: int) -> float:
    return sums[word, choice] if choice < n_cuts else sums[word, choice - n_cuts] - sums[word, 0]


@helper
def _add_plane(
    scan: Scan, task: ScanTask, member: Record, plane: int, sums: Floats, n_choices: int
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
    scan: Scan, task: ScanTask, index: int, n_choices: int, only: int, kept: Floats, first_kept: int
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


_MAX_CHOICES = 2 * MAX_BINS
_DRAWN_TOGETHER = 8  # the CPU numbers a node's random cuts in whole vectors of features


class Allowed(NamedTuple):
    """Which features and cuts a group may try."""

    features: Array  # at `group * step + feature`
    step: int
    has_random_cuts: bool
    key: int


@inline_jit
def _draw_cut(scan: Scan, task: ScanTask, is_sorted: bool, key: int) -> int:
    """One cut among the occupied bins."""
    low, high = task.n_bins - 1, 0
    for bin_ in range(task.n_bins):
        if task.pooled[bin_] > 0:
            low, high = min(low, bin_), bin_
    if is_sorted:
        low, high = min(low, 1), task.order[0] - 1
    width = -(-scan.layout.n_features // _DRAWN_TOGETHER) * _DRAWN_TOGETHER
    draw = scan.members[task.first_member].node * width + task.feature
    return random_cut(key, draw, float(low), float(high))


@inline_jit
def _settle_numeric(task: ScanTask, split: Record) -> None:
    """Find the gap after a cut. If no row is missing, later ones go with most of the rows."""
    cut = last_cut = split.cut + 0  # as 64 bits
    while last_cut < task.n_bins - 1 and task.pooled[last_cut + 1] == 0:
        last_cut += 1
    split.last_cut = last_cut
    if task.pooled[MISSING_BIN] == 0:
        lean = 0.0
        for bin_ in range(task.n_bins):
            lean += task.pooled[bin_] if bin_ <= cut else -task.pooled[bin_]
        split.missing_left = lean >= 0


@helper
def _best_choice(task: ScanTask, n_choices: int, scratch: Floats) -> tuple[float, int]:
    """The largest gain, and the first choice that has it."""
    own_gain, own_choice = 0.0, 0
    for choice in range(cuda.threadIdx.x, n_choices, cuda.blockDim.x):
        if task.gains[choice] > own_gain:
            own_gain, own_choice = task.gains[choice], choice
    gain = fold(own_gain, True, scratch)
    return gain, -int(fold(-own_choice if own_gain == gain else -_MAX_CHOICES, True, scratch))


@inline_jit
def _first_kept(scan: Scan, member: int, feature: int) -> int:
    return (member * scan.layout.n_features + feature) * 2 * scan.layout.n_bins


@Kernel
def search_features(
    scan: Scan, features: Records, allowed: Allowed, kept: Floats, candidates: Records
) -> None:
    """Fill in a split for each group and feature. Its `place` is its choice."""
    sums = cuda.shared.array((2, 3, MAX_BINS), np.float64)
    order = cuda.shared.array(MAX_BINS, np.int32)
    pooled = cuda.shared.array(MAX_BINS, np.float64)
    scores = cuda.shared.array(_MAX_CHOICES, np.float64)
    left_hess = cuda.shared.array(_MAX_CHOICES, np.float64)
    gains = cuda.shared.array(_MAX_CHOICES, np.float64)
    scratch = cuda.shared.array(MAX_THREADS, np.float64)
    thread, n_threads = cuda.threadIdx.x, cuda.blockDim.x
    group, index = divmod(cuda.blockIdx.x, scan.layout.n_features)
    feature = features[index]
    split = candidates[cuda.blockIdx.x]
    first = group * scan.group_size
    is_allowed = allowed.features[group * allowed.step + index]
    n_bins = feature.n_bins
    if thread == 0:
        split.gain = 0.0
        split.feature = index
        split.column = feature.column
    if not is_allowed and (index > 0 or not scan.is_limited):  # the first also records the bounds
        return
    task = ScanTask(
        index, feature.column, n_bins, first, sums, order, pooled, scores, left_hess, gains
    )
    for bin_ in range(thread, n_bins, n_threads):
        hess = 0
        cell = cell_of(scan.layout, 0, bin_, index) + HESS
        for member in range(first, first + scan.group_size):
            hess += scan.pool[scan.members[member].slot, cell]
        pooled[bin_] = hess
        order[bin_] = bin_ if bin_ else n_bins
    cuda.syncthreads()
    if is_categorical(feature):
        sort_bins(scan, task, gains)
    only = -1
    n_cuts = n_bins - 1
    if allowed.has_random_cuts:
        only = _draw_cut(scan, task, is_categorical(feature), allowed.key)
    n_choices = 2 * n_cuts if pooled[MISSING_BIN] > 0 else n_cuts
    for choice in range(thread, n_choices, n_threads):
        gains[choice] = 0.0
    for member in range(first, first + scan.group_size):
        add_gains(scan, task, member, n_choices, only, kept, _first_kept(scan, member, index))
    gain, choice = _best_choice(task, n_choices, scratch)
    if thread == 0 and is_allowed and gain > 0:
        split.gain = gain
        split.place = choice
        split.is_categorical = is_categorical(feature)
        split.cut = choice % n_cuts
        split.missing_left = choice < n_cuts
        if is_categorical(feature):
            choose_sides(pooled, order, split)
        else:
            _settle_numeric(task, split)


@Kernel
def pick_splits(
    scan: Scan, n_members: int, kept: Floats, candidates: Records, found: Records
) -> None:
    """Give each member its group's best split, with the gain that it has there."""
    member = cuda.grid(1)
    n_features = scan.layout.n_features
    if member < n_members:
        best = first = member // scan.group_size * n_features
        for index in range(first + 1, first + n_features):
            own = candidates[index]
            best = index if beats(own.gain, own.column, own.feature, candidates[best]) else best
        split = candidates[best]
        found[member] = split
        if scan.group_size > 1 and split.gain > 0:
            found[member].gain = kept[_first_kept(scan, member, split.feature) + split.place]
