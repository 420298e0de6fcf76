"""The best split of each group: a block finds each feature's, and then a thread picks one."""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Array, Floats, Record, Records
from slopewood.backends.cuda.bins import MOST_BINS, is_categorical
from slopewood.backends.cuda.blocks import fold
from slopewood.backends.cuda.device import MOST_THREADS, Kernel, cuda, helper
from slopewood.backends.cuda.histogram import HESS, cell_of
from slopewood.backends.cuda.scan import Scan, Task, add_gains, sort_bins
from slopewood.data.features import MISSING_BIN
from slopewood.growth.sampling import random_cut
from slopewood.growth.sides import choose_sides
from slopewood.growth.split import beats
from slopewood.jit import rule

_MOST_CHOICES = 2 * MOST_BINS
_DRAWN_TOGETHER = 8  # the CPU numbers a node's random cuts in whole vectors of features


class Allowed(NamedTuple):
    """Which features and cuts a group may try."""

    features: Array  # at `group * step + feature`
    step: int
    has_random_cuts: bool
    key: int


@rule
def _draw_cut(scan: Scan, task: Task, is_sorted: bool, key: int) -> int:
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


@rule
def _settle_numeric(task: Task, split: Record) -> None:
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
def _best_choice(task: Task, n_choices: int, scratch: Floats) -> tuple[float, int]:
    """The largest gain, and the first choice that has it."""
    own_gain, own_choice = 0.0, 0
    for choice in range(cuda.threadIdx.x, n_choices, cuda.blockDim.x):
        if task.gains[choice] > own_gain:
            own_gain, own_choice = task.gains[choice], choice
    gain = fold(own_gain, True, scratch)
    return gain, -int(fold(-own_choice if own_gain == gain else -_MOST_CHOICES, True, scratch))


@rule
def _first_kept(scan: Scan, member: int, feature: int) -> int:
    return (member * scan.layout.n_features + feature) * 2 * scan.layout.n_bins


@Kernel
def search_features(
    scan: Scan, features: Records, allowed: Allowed, kept: Floats, candidates: Records
) -> None:
    """Fill in a split for each group and feature. Its `place` is its choice."""
    sums = cuda.shared.array((2, 3, MOST_BINS), np.float64)
    order = cuda.shared.array(MOST_BINS, np.int32)
    pooled = cuda.shared.array(MOST_BINS, np.float64)
    scores = cuda.shared.array(_MOST_CHOICES, np.float64)
    left_hess = cuda.shared.array(_MOST_CHOICES, np.float64)
    gains = cuda.shared.array(_MOST_CHOICES, np.float64)
    scratch = cuda.shared.array(MOST_THREADS, np.float64)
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
    task = Task(index, feature.column, n_bins, first, sums, order, pooled, scores, left_hess, gains)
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
