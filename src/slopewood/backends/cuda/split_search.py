"""Finding the best splits: a block searches each feature, and then a thread picks among those.

The nodes that share a split are a *group*. A *candidate* is a bin threshold; the candidates that
send missing values right are numbered after those that send them left. Each candidate and each bin
belongs to one thread throughout, so arrays indexed by them need no barrier until another thread
reads them. The decisions themselves are in `tree.split_policy`.
"""

from typing import NamedTuple

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit, signed
from slopewood._runtime.sorting import sorts_before
from slopewood.backends.cuda.binning import MAX_BINS, is_categorical
from slopewood.backends.cuda.blocks import SharedMemory, block_cumsum, block_reduce
from slopewood.backends.cuda.device import THREADS, cuda, device_function
from slopewood.backends.cuda.feature_sampling import FeatureDraw, is_allowed
from slopewood.backends.cuda.histogram import GRAD, HESS, Layout, cell_of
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

_MAX_CANDIDATES = 2 * MAX_BINS


class Search(NamedTuple):
    """What all blocks of a search use."""

    pool: Ints
    layout: Layout
    features: Records
    progress: Records  # as in `Schedule`
    nodes: Ints  # the searched nodes, group after group
    slots: Array  # by node
    params: SplitParams  # in quantized units
    bounds: TreeBounds
    node_gains: Floats  # (searched nodes, features, candidates), in groups of several nodes
    feature_splits: Records  # (groups, features): the best split of each


class _Task(NamedTuple):
    """One block's feature and group, and its shared memory."""

    feature: int
    column: int
    n_bins: int
    first_node: int  # within `Search.nodes`
    group_size: int
    sums: Floats  # one node's running sums, at `word * MAX_BINS + rank`
    group_hess: Floats  # the whole group's running sums of Hessians, by bin
    scores: Floats  # by candidate
    left_hess: Floats  # by candidate
    gains: Floats  # by candidate, over the whole group
    order: Array  # as in `split_policy`; a numeric feature lists all its bins
    scratch: Floats


@inline_jit
def _new_task(search: Search, group: int, feature: int, shared: SharedMemory) -> _Task:
    group_size, floats = search.progress[0].group_size, shared.floats
    return _Task(
        feature=feature,
        column=search.features[feature].column,
        n_bins=search.features[feature].n_bins,
        first_node=group * group_size,
        group_size=group_size,
        sums=floats[: 3 * MAX_BINS],
        group_hess=floats[3 * MAX_BINS : 4 * MAX_BINS],
        scores=floats[4 * MAX_BINS : 6 * MAX_BINS],
        left_hess=floats[6 * MAX_BINS : 8 * MAX_BINS],
        gains=floats[8 * MAX_BINS : 10 * MAX_BINS],
        order=shared.ints[20 * MAX_BINS : 21 * MAX_BINS],
        scratch=shared.scratch,
    )


@inline_jit
def _sum_up_to(sums: Floats, word: int, rank: int) -> float:
    return sums[word * MAX_BINS + rank]


@device_function
def _running_sums(search: Search, task: _Task, node: int, output: int) -> None:
    """Fill the task's `sums` with one node's running sums, in the task's order."""
    cuda.syncthreads()  # the order must be complete, and no thread may still read the last sums
    rank = cuda.threadIdx.x
    is_listed = rank < task.order[0]
    bin_ = task.order[rank] if rank and is_listed else 0
    cell = cell_of(search.layout, output, bin_, task.feature)
    for word in range(search.layout.n_words):
        value = float(search.pool[search.slots[node], cell + word]) if is_listed else 0.0
        task.sums[word * MAX_BINS + rank] = block_cumsum(value, task.n_bins, task.scratch)
    cuda.syncthreads()


@device_function
def _group_hessians(search: Search, task: _Task) -> None:
    """Fill the task's `group_hess`."""
    bin_, hess = signed(cuda.threadIdx.x), 0
    if bin_ < task.n_bins:
        cell = cell_of(search.layout, signed(0), bin_, task.feature) + HESS
        for index in range(task.first_node, task.first_node + task.group_size):
            hess += search.pool[search.slots[search.nodes[index]], cell]
    task.group_hess[bin_] = block_cumsum(float(hess), task.n_bins, task.scratch)
    cuda.syncthreads()


@device_function
def _sort_categories(search: Search, task: _Task) -> None:
    """Fill in the task's `order`. A category's rank is the number that sort before it."""
    bin_, n_bins, sums = signed(cuda.threadIdx.x), task.n_bins, task.sums
    # The arrays by candidate are not in use yet.
    residuals, hessians, keys = task.scores, task.left_hess, task.gains
    categories = CategorySums(residuals, hessians, keys, n_bins, search.layout.n_outputs)
    best = -1.0
    for output in range(search.layout.n_outputs):
        residuals[bin_] = hessians[bin_] = 0.0
        for index in range(task.first_node, task.first_node + task.group_size):
            _running_sums(search, task, search.nodes[index], output)
            if MISSING_BIN < bin_ < n_bins:
                node_grad = _sum_up_to(sums, GRAD, n_bins - 1)
                node_hess = _sum_up_to(sums, HESS, n_bins - 1)
                grad = _sum_up_to(sums, GRAD, bin_) - _sum_up_to(sums, GRAD, bin_ - 1)
                hess = _sum_up_to(sums, HESS, bin_) - _sum_up_to(sums, HESS, bin_ - 1)
                residuals[bin_] += category_residual(grad, hess, node_grad, node_hess)
                hessians[bin_] += hess
        cuda.syncthreads()
        best = update_category_keys(categories, best, search.params, bin_, THREADS)
        cuda.syncthreads()
    if bin_ < n_bins:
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
        return _sum_up_to(sums, word, candidate)
    return _sum_up_to(sums, word, candidate - n_thresholds) - _sum_up_to(sums, word, MISSING_BIN)


@device_function
def _add_output(search: Search, task: _Task, node: int, output: int, n_candidates: int) -> float:
    """Add one output's score and left Hessian to each candidate's. Returns the unsplit score."""
    tree, params, sums, n_thresholds = search.bounds, search.params, task.sums, task.n_bins - 1
    grad, hess = _sum_up_to(sums, GRAD, n_thresholds), _sum_up_to(sums, HESS, n_thresholds)
    totals = NodeSums(node, output, grad, hess, tree.nodes[node].n_rows)
    unsplit = score_unsplit(tree, totals, params, task.feature == 0 and cuda.threadIdx.x == 0)
    for candidate in range(cuda.threadIdx.x, n_candidates, THREADS):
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
    node, params, sums = search.nodes[index], search.params, task.sums
    n_thresholds, n_outputs = task.n_bins - 1, search.layout.n_outputs
    score = hess = 0.0
    counts = search.layout.n_words - 1
    for output in range(n_outputs):
        _running_sums(search, task, node, output)
        score += _add_output(search, task, node, output, n_candidates)
        hess += _sum_up_to(sums, HESS, n_thresholds)
    min_score = score_to_beat(score, params)
    share = 1.0 / n_outputs
    for candidate in range(cuda.threadIdx.x, n_candidates, THREADS):
        left_hess = task.left_hess[candidate]
        left_rows = _left_sum(sums, counts, candidate, n_thresholds)
        right_hess = hess - left_hess
        right_rows = _sum_up_to(sums, counts, n_thresholds) - left_rows
        legal = is_legal(left_hess * share, right_hess * share, left_rows, right_rows, params)
        is_tried = only < 0 or only == candidate % n_thresholds
        gain = task.scores[candidate] - min_score
        gain = gain if legal and is_tried and gain > 0 else 0.0
        task.gains[candidate] += gain
        if task.group_size > 1:
            search.node_gains[index, task.feature, candidate] = gain


@device_function
def _best_candidate(task: _Task, n_candidates: int) -> tuple[float, int]:
    """The largest gain, and the first candidate that has it."""
    thread_gain, thread_best = 0.0, 0
    for candidate in range(cuda.threadIdx.x, n_candidates, THREADS):
        if task.gains[candidate] > thread_gain:
            thread_gain, thread_best = task.gains[candidate], candidate
    gain = block_reduce(thread_gain, True, task.scratch)
    offered = thread_best if thread_gain == gain else _MAX_CANDIDATES
    return gain, -int(block_reduce(-float(offered), True, task.scratch))


@device_function
def _search_feature(
    search: Search, task: _Task, draw: FeatureDraw, may_split: bool, split: Record
) -> None:
    """Find one group's best split on one feature. Its `position` is its candidate."""
    thread, n_bins, order = cuda.threadIdx.x, task.n_bins, task.order
    has_categories = is_categorical(search.features[task.feature])
    cuda.syncthreads()  # no thread may still be at the last feature
    order[thread] = thread if thread else n_bins
    _group_hessians(search, task)
    hessians = CumulativeHessians(task.group_hess, (0,), 0, 1, n_bins)
    if has_categories:
        _sort_categories(search, task)
    only = -1
    if draw.has_random_thresholds and may_split:
        first_node = search.nodes[task.first_node]
        number = draw_number(first_node, draw.positions[task.feature], draw.n_positions)
        low = high = 0
        for bin_ in range(n_bins - 1):
            low += task.group_hess[bin_] < 1
            high += task.group_hess[bin_] < task.group_hess[n_bins - 1]
        only = random_threshold(low, high, has_categories, order, draw.key, number)
    n_thresholds = n_bins - 1
    n_candidates = 2 * n_thresholds if task.group_hess[MISSING_BIN] > 0 else n_thresholds
    for candidate in range(thread, n_candidates, THREADS):
        task.gains[candidate] = 0.0
    for index in range(task.first_node, task.first_node + task.group_size):
        _add_gains(search, task, index, n_candidates, only)
    gain, best = _best_candidate(task, n_candidates)
    if thread == 0 and may_split and gain > 0:
        split.gain = gain
        split.position = best
        split.is_categorical = has_categories
        split.bin_threshold = best % n_thresholds
        split.missing_left = best < n_thresholds
        if has_categories:
            finish_categorical_split(split, hessians, order)
        else:
            finish_numeric_split(split, hessians)


@device_function
def search_features(search: Search, draw: FeatureDraw, shared: SharedMemory) -> None:
    """Find the best split of each group and feature."""
    progress, n_features = search.progress[0], search.layout.n_features
    n_items = progress.n_searched // progress.group_size * n_features
    for item in range(signed(cuda.blockIdx.x), n_items, cuda.gridDim.x):
        group, feature = divmod(item, n_features)
        task = _new_task(search, group, feature, shared)
        split = search.feature_splits[group, feature]
        if cuda.threadIdx.x == 0:
            split.gain, split.feature, split.column = 0.0, feature, task.column
        may_split = is_allowed(draw, group, feature)
        # The first feature's search also records the nodes' bounds.
        if may_split or (feature == 0 and search.bounds.is_active):
            _search_feature(search, task, draw, may_split, split)


@device_function
def pick_splits(search: Search, splits: Records) -> None:
    """Give each node its group's best split, with the gain that the split has in that node."""
    progress = search.progress[0]
    for index in range(cuda.grid(1), progress.n_searched, cuda.gridsize(1)):
        by_feature, best = search.feature_splits[index // progress.group_size], 0
        for feature in range(1, search.layout.n_features):
            split = by_feature[feature]
            if is_better(split.gain, split.column, split.feature, by_feature[best]):
                best = feature
        node, split = search.nodes[index], by_feature[best]
        splits[node] = split
        if progress.group_size > 1 and split.gain > 0:
            splits[node].gain = search.node_gains[index, best, split.position]
