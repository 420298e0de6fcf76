"""Finding the best splits: a block searches each feature, and then a thread picks among those.

The nodes that share a split are a *group*. A *candidate* is a bin threshold; the candidates that
send missing values right are numbered after those that send them left. Each candidate and each bin
belongs to one thread throughout, so arrays indexed by them need no barrier until another thread
reads them. The decisions themselves are in `tree.split_policy`.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood._runtime.jit import inline_jit
from slopewood._runtime.sorting import sorts_before
from slopewood.backends.cuda.binning import MAX_BINS, is_categorical
from slopewood.backends.cuda.device import (
    MAX_THREADS,
    Kernel,
    block_cumsum,
    block_reduce,
    cuda,
    device_function,
)
from slopewood.backends.cuda.histogram import GRAD, HESS, Layout, cell_of
from slopewood.backends.cuda.partition import SIZE
from slopewood.data.binning import MISSING_BIN
from slopewood.tree.split_gain import SplitParams, is_better, is_legal, score_to_beat
from slopewood.tree.split_policy import (
    CategorySums,
    CumulativeHessians,
    NodeSums,
    TreeBounds,
    category_residual,
    draw_number,
    finish_categorical_split,
    finish_numeric_split,
    random_threshold,
    score_split,
    score_unsplit,
    update_category_keys,
)

SEARCHED_NODE = np.dtype([("node", "i8"), ("slot", "i8")], align=True)
_MAX_CANDIDATES = 2 * MAX_BINS


class Search(NamedTuple):
    """What all blocks of a search use."""

    pool: Ints
    layout: Layout
    nodes: Records  # of type `SEARCHED_NODE`, group after group
    n_nodes: int
    group_size: int
    spans: Ints
    params: SplitParams  # in quantized units
    bounds: TreeBounds
    node_gains: Floats  # in groups of several nodes: each candidate's gain in each node
    feature_splits: Records  # the best split of each group and feature


class Allowed(NamedTuple):
    """Which features and thresholds each group may try."""

    # At `group * step + feature`: the feature's position for `draw_number`, or -1 if not allowed.
    positions: Ints
    step: int
    n_positions: int
    has_random_thresholds: bool
    key: int


class _Task(NamedTuple):
    """One block's feature and group, and its shared memory."""

    feature: int
    column: int
    n_bins: int
    first_node: int
    sums: Floats  # (2, words, bins), for `block_cumsum`
    order: Array  # as in `split_policy`; a numeric feature lists all its bins
    scores: Floats  # by candidate
    left_hess: Floats  # by candidate
    gains: Floats  # by candidate, over the whole group


@device_function
def _running_sums(search: Search, task: _Task, slot: int, output: int) -> int:
    """Take one node's running sums in the task's order. Returns which half of `sums` holds them."""
    cuda.syncthreads()  # the order must be complete, and no thread may still read the last sums
    for rank in range(cuda.threadIdx.x, task.n_bins, cuda.blockDim.x):
        is_listed = rank < task.order[0]
        bin_ = task.order[rank] if rank and is_listed else 0
        cell = cell_of(search.layout, output, bin_, task.feature)
        for word in range(search.layout.n_words):
            task.sums[0, word, rank] = search.pool[slot, cell + word] if is_listed else 0
    return block_cumsum(task.sums, search.layout.n_words, task.n_bins)


@device_function
def _group_hessians(search: Search, task: _Task, out: Floats) -> None:
    """Write the running sums of the whole group's Hessians to `out`."""
    for bin_ in range(cuda.threadIdx.x, task.n_bins, cuda.blockDim.x):
        hess = 0
        cell = cell_of(search.layout, 0, bin_, task.feature) + HESS
        for index in range(task.first_node, task.first_node + search.group_size):
            hess += search.pool[search.nodes[index].slot, cell]
        task.sums[0, 0, bin_] = hess
    half = block_cumsum(task.sums, 1, task.n_bins)
    for bin_ in range(cuda.threadIdx.x, task.n_bins, cuda.blockDim.x):
        out[bin_] = task.sums[half, 0, bin_]
    cuda.syncthreads()


@device_function
def _sort_categories(search: Search, task: _Task) -> None:
    """Fill in the task's `order`. A category's rank is the number that sort before it."""
    thread, n_threads, n_bins = cuda.threadIdx.x, cuda.blockDim.x, task.n_bins
    # The arrays by candidate are not in use yet.
    residuals, hessians, keys = task.scores, task.left_hess, task.gains
    categories = CategorySums(residuals, hessians, keys, n_bins, search.layout.n_outputs)
    best = -1.0
    for output in range(search.layout.n_outputs):
        for bin_ in range(thread, n_bins, n_threads):
            residuals[bin_] = hessians[bin_] = 0.0
        for index in range(task.first_node, task.first_node + search.group_size):
            sums = task.sums[_running_sums(search, task, search.nodes[index].slot, output)]
            node_grad, node_hess = sums[GRAD, n_bins - 1], sums[HESS, n_bins - 1]
            for bin_ in range(thread, n_bins, n_threads):
                if bin_ != MISSING_BIN:
                    grad = sums[GRAD, bin_] - sums[GRAD, bin_ - 1]
                    hess = sums[HESS, bin_] - sums[HESS, bin_ - 1]
                    residuals[bin_] += category_residual(grad, hess, node_grad, node_hess)
                    hessians[bin_] += hess
        cuda.syncthreads()
        best = update_category_keys(categories, best, search.params, thread, n_threads)
        cuda.syncthreads()
    for bin_ in range(thread, n_bins, n_threads):
        rank = 1
        for other in range(1, n_bins):
            if hessians[other] > 0:  # bin 0 counts them all, which gives the end of the list
                rank += bin_ == 0 or sorts_before(keys[other], other, keys[bin_], bin_)
        if bin_ == 0:
            task.order[0] = rank
        elif hessians[bin_] > 0:
            task.order[rank] = bin_
    cuda.syncthreads()


@inline_jit
def _left_sum(sums: Floats, word: int, candidate: int, n_thresholds: int) -> float:
    if candidate < n_thresholds:
        return sums[word, candidate]
    return sums[word, candidate - n_thresholds] - sums[word, MISSING_BIN]


@inline_jit
def _first_node_gain(search: Search, index: int, feature: int) -> int:
    return (index * search.layout.n_features + feature) * 2 * search.layout.n_bins


@device_function
def _add_output(
    search: Search, task: _Task, node: int, output: int, sums: Floats, n_candidates: int
) -> float:
    """Add one output's score and left Hessian to each candidate's. Returns the unsplit score."""
    tree, params, n_thresholds = search.bounds, search.params, task.n_bins - 1
    grad, hess = sums[GRAD, n_thresholds], sums[HESS, n_thresholds]
    totals = NodeSums(node, output, grad, hess, search.spans[node, SIZE])
    unsplit = score_unsplit(tree, totals, params, task.feature == 0 and cuda.threadIdx.x == 0)
    for candidate in range(cuda.threadIdx.x, n_candidates, cuda.blockDim.x):
        left_grad = _left_sum(sums, GRAD, candidate, n_thresholds)
        left_hess = _left_sum(sums, HESS, candidate, n_thresholds)
        sign = tree.constraints.signs[task.column] if tree.is_active else 0.0
        one, other = (left_grad, left_hess), (grad - left_grad, hess - left_hess)
        # A fused multiply-add rounds the two sides differently. With the sides in a fixed order,
        # mirrored splits still tie, as they do on the CPU.
        if other[HESS] < one[HESS] or (other[HESS] == one[HESS] and other[GRAD] < one[GRAD]):
            one, other, sign = other, one, -sign
        score = score_split(tree, unsplit, one, other, candidate % n_thresholds, sign, params)
        task.scores[candidate] = score + (task.scores[candidate] if output else 0.0)
        task.left_hess[candidate] = left_hess + (task.left_hess[candidate] if output else 0.0)
    return unsplit.score


@device_function
def _add_gains(search: Search, task: _Task, index: int, n_candidates: int, only: int) -> None:
    """Add one node's gains to the group's. `only` is the one threshold to try, or -1 for all."""
    searched, params = search.nodes[index], search.params
    n_thresholds, n_outputs = task.n_bins - 1, search.layout.n_outputs
    score = hess = 0.0
    sums = task.sums[0]
    counts = search.layout.n_words - 1
    for output in range(n_outputs):
        sums = task.sums[_running_sums(search, task, searched.slot, output)]
        score += _add_output(search, task, searched.node, output, sums, n_candidates)
        hess += sums[HESS, n_thresholds]
    min_score = score_to_beat(score, params)
    share = 1.0 / n_outputs
    for candidate in range(cuda.threadIdx.x, n_candidates, cuda.blockDim.x):
        left_hess = task.left_hess[candidate]
        left_rows = _left_sum(sums, counts, candidate, n_thresholds)
        right_hess, right_rows = hess - left_hess, sums[counts, n_thresholds] - left_rows
        legal = is_legal(left_hess * share, right_hess * share, left_rows, right_rows, params)
        is_tried = only < 0 or only == candidate % n_thresholds
        gain = task.scores[candidate] - min_score
        gain = gain if legal and is_tried and gain > 0 else 0.0
        task.gains[candidate] += gain
        if search.group_size > 1:
            search.node_gains[_first_node_gain(search, index, task.feature) + candidate] = gain


@device_function
def _best_candidate(task: _Task, n_candidates: int, scratch: Floats) -> tuple[float, int]:
    """The largest gain, and the first candidate that has it."""
    thread_gain, thread_best = 0.0, 0
    for candidate in range(cuda.threadIdx.x, n_candidates, cuda.blockDim.x):
        if task.gains[candidate] > thread_gain:
            thread_gain, thread_best = task.gains[candidate], candidate
    gain = block_reduce(thread_gain, True, scratch)
    offered = thread_best if thread_gain == gain else _MAX_CANDIDATES
    return gain, -int(block_reduce(-offered, True, scratch))


@Kernel
def search_features(search: Search, features: Records, allowed: Allowed) -> None:
    """Find the best split of each group and feature. A split's `position` is its candidate."""
    sums = cuda.shared.array((2, 3, MAX_BINS), np.float64)
    order = cuda.shared.array(MAX_BINS, np.int32)
    group_hess = cuda.shared.array(MAX_BINS, np.float64)
    scores = cuda.shared.array(_MAX_CANDIDATES, np.float64)
    left_hess = cuda.shared.array(_MAX_CANDIDATES, np.float64)
    gains = cuda.shared.array(_MAX_CANDIDATES, np.float64)
    scratch = cuda.shared.array(MAX_THREADS, np.float64)
    thread, n_threads = cuda.threadIdx.x, cuda.blockDim.x
    group, index = divmod(cuda.blockIdx.x, search.layout.n_features)
    feature = features[index]
    split = search.feature_splits[cuda.blockIdx.x]
    first = group * search.group_size
    position = allowed.positions[group * allowed.step + index]
    is_allowed, n_bins = position >= 0, feature.n_bins
    if thread == 0:
        split.gain = 0.0
        split.feature = index
        split.column = feature.column
    # The first feature's search also records the nodes' bounds.
    if not is_allowed and (index > 0 or not search.bounds.is_active):
        return
    task = _Task(index, feature.column, n_bins, first, sums, order, scores, left_hess, gains)
    for bin_ in range(thread, n_bins, n_threads):
        order[bin_] = bin_ if bin_ else n_bins
    _group_hessians(search, task, group_hess)
    hessians = CumulativeHessians(group_hess, (0,), 0, 1, n_bins)
    if is_categorical(feature):
        _sort_categories(search, task)
    only = -1
    if allowed.has_random_thresholds and is_allowed:
        number = draw_number(search.nodes[first].node, position, allowed.n_positions)
        only = random_threshold(hessians, is_categorical(feature), order, allowed.key, number)
    n_thresholds = n_bins - 1
    n_candidates = 2 * n_thresholds if group_hess[MISSING_BIN] > 0 else n_thresholds
    for candidate in range(thread, n_candidates, n_threads):
        gains[candidate] = 0.0
    for i in range(first, first + search.group_size):
        _add_gains(search, task, i, n_candidates, only)
    gain, best = _best_candidate(task, n_candidates, scratch)
    if thread == 0 and is_allowed and gain > 0:
        split.gain = gain
        split.position = best
        split.is_categorical = is_categorical(feature)
        split.bin_threshold = best % n_thresholds
        split.missing_left = best < n_thresholds
        if is_categorical(feature):
            finish_categorical_split(split, hessians, order)
        else:
            finish_numeric_split(split, hessians)


@Kernel
def pick_splits(search: Search, found: Records) -> None:
    """Give each node its group's best split, with the gain that the split has in that node."""
    index = cuda.grid(1)
    splits, n_features = search.feature_splits, search.layout.n_features
    if index < search.n_nodes:
        best = first = index // search.group_size * n_features
        for i in range(first + 1, first + n_features):
            split = splits[i]
            best = i if is_better(split.gain, split.column, split.feature, splits[best]) else best
        split = splits[best]
        found[index] = split
        if search.group_size > 1 and split.gain > 0:
            at = _first_node_gain(search, index, split.feature) + split.position
            found[index].gain = search.node_gains[at]
