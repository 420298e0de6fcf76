"""Finding the best split in one tile of a histogram, with a SIMD lane for each of its features.

A *scan* scores every threshold of one node, and returns each feature's best gain and threshold. If
several nodes share a split, the scan also keeps a running total of each threshold's gain in the
pool, at the index `gains`. The decisions themselves are in `tree.split_policy`.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.simd import Vector, count, lane, load, local_ints, splat, store, where
from slopewood.backends.cpu.binning import TILE
from slopewood.tree.sampling import FeatureSampling
from slopewood.tree.split_gain import (
    SplitParams,
    children_score,
    is_better,
    is_legal,
    node_score,
    score_to_beat,
)
from slopewood.tree.split_policy import (
    CategorySums,
    CumulativeHessians,
    NodeSums,
    TreeBounds,
    category_goes_right,
    category_residual,
    draw_number,
    finish_categorical_split,
    finish_numeric_split,
    number_goes_right,
    random_threshold,
    score_split,
    score_unsplit,
    update_category_keys,
)

MAX_CATEGORY_BINS = 256


class Group(NamedTuple):
    """One tile of the histograms of the nodes that share a split. That is usually a single node."""

    pool: Floats
    nodes: Ints
    starts: Ints  # where each node's histogram begins
    offset: int  # of the tile, within a histogram
    n_bins: int
    bin_size: int
    n_outputs: int


class Search(NamedTuple):
    """The features in the histograms, by position, and each thread's scratch space."""

    features: Ints
    columns: Ints
    n_bins: Ints
    n_numeric: int  # the categorical features come after these
    allowed: Array  # (searches, features); the first row is for the whole tree, and may be alone
    category_sums: Floats  # (threads, 3, bins): the arrays of `CategorySums`
    orders: Ints  # (threads, lanes, bins)
    scratch_starts: Ints  # where each thread has scratch space in the pool


class Extras(NamedTuple):
    """What constraints, vector leaves and random choices add to a search.

    A fit without any of those passes None instead, and Numba then compiles none of their code.
    """

    bounds: TreeBounds
    signs: Floats  # by position, padded to whole tiles
    sampling: FeatureSampling
    has_random_thresholds: bool
    thresholds: Floats  # (threads, 2 * TILE), scratch space


@inline_jit
def _bin_sum(pool: Floats, at: int, bin_: int, bin_size: int) -> float:
    """One bin's part of the running sums that begin at `at`."""
    return float(pool[at + bin_ * bin_size] - (pool[at + (bin_ - 1) * bin_size] if bin_ else 0.0))


@internal_jit
def _sort_categories(
    group: Group, lane: int, n_bins: int, params: SplitParams, scratch: Floats, order: Ints
) -> None:
    """Fill in the `order` of one lane's feature."""
    pool, bin_size, best = group.pool, group.bin_size, -1.0
    sums = CategorySums(scratch[0], scratch[1], scratch[2], n_bins, group.n_outputs)
    for output in range(group.n_outputs):
        for bin_ in range(1, n_bins):
            residual = total_hess = 0.0
            for start in group.starts:
                at = start + group.offset + output * group.n_bins * bin_size + lane
                last = at + (group.n_bins - 1) * bin_size
                grad = _bin_sum(pool, at, bin_, bin_size)
                hess = _bin_sum(pool, at + TILE, bin_, bin_size)
                residual += category_residual(grad, hess, pool[last], pool[last + TILE])
                total_hess += hess
            sums.residuals[bin_], sums.hessians[bin_] = residual, total_hess
        best = update_category_keys(sums, best, params, 0, 1)
    present, n_tied = local_ints(MAX_CATEGORY_BINS), local_ints(MAX_CATEGORY_BINS)
    keys, size = sums.keys, 0
    for bin_ in range(1, n_bins):
        present[size], keys[size], n_tied[size] = bin_, keys[bin_], 0
        size += sums.hessians[bin_] > 0
    for i in range(size, size + -size % TILE):
        keys[i] = np.inf
    # Counting the smaller keys with vectors is several times as fast as a sort that branches.
    for i in range(size):
        key, rank = keys[i], 0
        for first in range(0, size, TILE):
            rank += count(load(keys, first, TILE) < key)
        order[unsigned(1 + rank + n_tied[unsigned(rank)])] = present[i]
        n_tied[unsigned(rank)] += 1
    order[0] = 1 + size


@internal_jit
def _reorder(
    group: Group, at: int, first_lane: int, n_bins: Ints, orders: Ints, target: int
) -> None:
    """Copy a tile to `target`, with its categorical lanes summed again in sorted order."""
    pool, bin_size, size = group.pool, group.bin_size, group.n_bins * group.bin_size
    for i in range(0, group.n_outputs * size, TILE):
        store(pool, target + i, load(pool, at + i, TILE))
    for output in range(group.n_outputs):
        for j in range(first_lane, len(n_bins)):
            order = orders[j]
            for word in range(output * size + j, output * size + bin_size, TILE):
                total = pool[at + word]
                for rank in range(1, n_bins[j]):  # later bins already hold the total
                    if rank < order[0]:
                        total += _bin_sum(pool, at + word, order[rank], bin_size)
                    pool[unsigned(target + word + rank * bin_size)] = total


@inline_jit
def _hessians_of(group: Group, lane: int, n_bins: int) -> CumulativeHessians:
    offset = group.offset + TILE + lane
    return CumulativeHessians(group.pool, group.starts, offset, group.bin_size, n_bins)


@internal_jit
def _random_thresholds(
    group: Group, tile: int, search: Search, thread: int, extras: Extras
) -> Vector:
    """For extra trees, draw a threshold for each of a tile's features."""
    thresholds, n_positions = extras.thresholds[thread], len(search.columns)
    store(thresholds, 0, splat(0.0, TILE))
    low, high = splat(group.n_bins, TILE), splat(0, TILE)
    for start in group.starts:
        first, n_empty, n_partial = start + group.offset + TILE, splat(0, TILE), splat(0, TILE)
        last = first + (group.n_bins - 1) * group.bin_size
        total = load(group.pool, last, TILE)
        for at in range(first, last, group.bin_size):
            hess = load(group.pool, at, TILE)
            n_empty = where(hess < 1.0, n_empty + 1, n_empty)
            n_partial = where(hess < total, n_partial + 1, n_partial)
        low, high = min(low, n_empty), max(high, n_partial)
    for j in range(min(TILE, n_positions - tile * TILE)):
        position = tile * TILE + j
        thresholds[j] = random_threshold(
            lane(low, j),
            lane(high, j),
            position >= search.n_numeric,
            search.orders[thread, j],
            extras.sampling.key[0],
            draw_number(group.nodes[0], position, n_positions),
        )
    return load(thresholds, 0, TILE)


@internal_jit
def _merge_bins(group: Group, at: int, thresholds: Vector, target: int) -> Group:
    """Copy a tile as three bins: the missing values, those up to the threshold, and the rest."""
    pool, bin_size, last = group.pool, group.bin_size, group.n_bins - 1
    for output in range(group.n_outputs):
        for word in range(0, bin_size, TILE):
            source = at + output * group.n_bins * bin_size + word
            copy = target + 3 * output * bin_size + word
            store(pool, copy, load(pool, source, TILE))
            for j in range(TILE):
                bin_ = int(min(lane(thresholds, j), last))
                pool[copy + bin_size + j] = pool[source + bin_ * bin_size + j]
            store(pool, copy + 2 * bin_size, load(pool, source + last * bin_size, TILE))
    return Group(
        pool, group.nodes, group.starts, group.offset, signed(3), bin_size, group.n_outputs
    )


@inline_jit
def _totals(group: Group, at: int, missing_left: bool) -> tuple[Vector, Vector]:
    """From the running sums at `at`: the node's total, and that of missing values sent right."""
    last = at + (group.n_bins - 1) * group.bin_size
    missing = splat(0.0, TILE) if missing_left else load(group.pool, at, TILE)
    return load(group.pool, last, TILE), missing


@inline_jit
def _group_gain(group: Group, gain: Vector, at: int, adds: bool) -> Vector:
    """Add a node's gain to the group's total. A node that would lose does not take the split."""
    if len(group.starts) > 1:
        gain = max(gain, 0.0) + (load(group.pool, at, TILE) if adds else splat(0.0, TILE))
        store(group.pool, at, gain)
    return gain


@inline_jit
def _scan_plain(
    group: Group, at: int, missing_left: bool, gains: int, adds: bool, params: SplitParams
) -> tuple[Vector, Vector]:
    """The scan for one output without constraints."""
    pool, counts = group.pool, group.bin_size - TILE
    grad, missing_grad = _totals(group, at, missing_left)
    hess, missing_hess = _totals(group, at + TILE, missing_left)
    n_rows, missing_rows = _totals(group, at + counts, missing_left)
    min_score = score_to_beat(node_score(grad, hess, params), params)
    best = best_bin = threshold = splat(0.0, TILE)
    for bin_ in range(group.n_bins - 1):
        left_grad = load(pool, at, TILE) - missing_grad
        left_hess = load(pool, at + TILE, TILE) - missing_hess
        left_rows = load(pool, at + counts, TILE) - missing_rows
        right_hess = hess - left_hess
        score = children_score(left_grad, left_hess, grad - left_grad, right_hess, params)
        legal = is_legal(left_hess, right_hess, left_rows, n_rows - left_rows, params)
        gain = _group_gain(group, where(legal, score - min_score, 0.0), gains + bin_ * TILE, adds)
        best, best_bin = max(best, gain), where(gain > best, threshold, best_bin)
        threshold += 1.0
        at += group.bin_size
    return best, best_bin


@internal_jit
def _add_output(
    group: Group,
    node: int,
    output: int,
    at: int,
    tile: int,
    missing_left: bool,
    sums: int,
    params: SplitParams,
    extras: Extras,
) -> tuple[float, Vector]:
    """Add one output's score and left Hessian to each threshold's totals at `sums`.

    Returns the score and the Hessian of the unsplit node.
    """
    pool, tree = group.pool, extras.bounds
    grad, missing_grad = _totals(group, at, missing_left)
    hess, missing_hess = _totals(group, at + TILE, missing_left)
    totals = NodeSums(node, output, lane(grad, 0), lane(hess, 0), tree.nodes[node].n_rows)
    unsplit = score_unsplit(tree, totals, params, tile == 0)
    signs = load(extras.signs, tile * TILE, TILE)
    for bin_ in range(group.n_bins - 1):
        left_grad = load(pool, at, TILE) - missing_grad
        left_hess = load(pool, at + TILE, TILE) - missing_hess
        left, right = (left_grad, left_hess), (grad - left_grad, hess - left_hess)
        score = score_split(tree, unsplit, left, right, bin_, signs, params)
        if output:
            score = score + load(pool, sums, TILE)
            left_hess = left_hess + load(pool, sums + TILE, TILE)
        store(pool, sums, score)
        store(pool, sums + TILE, left_hess)
        at, sums = at + group.bin_size, sums + 2 * TILE
    return unsplit.score, hess


@internal_jit
def _scan_general(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    params: SplitParams,
    extras: Extras,
) -> tuple[Vector, Vector]:
    """The scan for constraints, random thresholds and vector leaves."""
    pool = group.pool
    size = group.n_bins * group.bin_size
    counts = at + group.bin_size - TILE
    hess = best = best_bin = threshold = splat(0.0, TILE)
    sums, share, score = gains + size, 1.0 / group.n_outputs, 0.0
    for output in range(group.n_outputs):
        node, first = group.nodes[index], at + output * size
        added = _add_output(group, node, output, first, tile, missing_left, sums, params, extras)
        score, hess = score + added[0], hess + added[1]
    min_score = score_to_beat(score, params)
    n_rows, missing_rows = _totals(group, counts, missing_left)
    for bin_ in range(group.n_bins - 1):
        left_hess = load(pool, sums + TILE, TILE)
        left_rows = load(pool, counts + bin_ * group.bin_size, TILE) - missing_rows
        legal = is_legal(
            left_hess * share, (hess - left_hess) * share, left_rows, n_rows - left_rows, params
        )
        is_tried = (only < 0.0) | (only == threshold)
        gain = where(legal & is_tried, load(pool, sums, TILE) - min_score, 0.0)
        gain = _group_gain(group, gain, gains + bin_ * TILE, index > 0)
        best, best_bin = max(best, gain), where(gain > best, threshold, best_bin)
        threshold += 1.0
        sums += 2 * TILE
    return best, best_bin


@internal_jit
def _scan(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    params: SplitParams,
    extras: Extras | None,
) -> tuple[Vector, Vector]:
    """Scan one node's tile at `at`. A lane of `only` is the one threshold to try, or -1 for all."""
    if extras is not None:  # noqa: SIM102 (Numba removes a branch only for a bare check for None)
        if extras.bounds.is_active or extras.has_random_thresholds or group.n_outputs > 1:
            return _scan_general(group, index, at, tile, missing_left, only, gains, params, extras)
    if missing_left and params.reg_alpha == 0 and params.min_count == 0:
        # The usual case gets a copy of the loop in which these three are constants.
        usual = SplitParams(params.reg_lambda, 0.0, params.min_sum_hessian, 0.0, params.min_gain)
        return _scan_plain(group, at, True, gains, index > 0, usual)
    return _scan_plain(group, at, missing_left, gains, index > 0, params)


@internal_jit
def search_tile(
    group: Group,
    tile: int,
    search: Search,
    allowed: Array,
    thread: int,
    params: SplitParams,
    extras: Extras | None,
    best: Record,
) -> None:
    """Replace `best` if one of the tile's allowed features splits the group better."""
    first, orders = tile * TILE, search.orders[thread]
    n_lanes, n_numeric = min(TILE, len(search.columns) - first), max(search.n_numeric - first, 0)
    n_bins = search.n_bins[first : first + n_lanes]
    n_allowed = 0
    for position in range(first, first + n_lanes):
        n_allowed += allowed[search.features[position]]
    if n_allowed == 0 and tile > 0:  # the first tile's scan also records the nodes' bounds
        return
    for j in range(n_numeric, n_lanes):
        _sort_categories(group, j, n_bins[j], params, search.category_sums[thread], orders[j])
    n_missing = 0
    for start in group.starts:
        n_missing += count(load(group.pool, start + group.offset + TILE, TILE) > 0.0)
    reordered = search.scratch_starts[thread]
    gains = reordered + group.n_outputs * group.n_bins * group.bin_size
    drawn = splat(-1.0, TILE)
    if extras is not None:  # noqa: SIM102 (Numba removes a branch only for a bare check for None)
        if extras.has_random_thresholds:
            drawn = _random_thresholds(group, tile, search, thread, extras)
    gain = threshold = splat(0.0, TILE)
    winner = signed(-1)
    for direction in range(2 if n_missing else 1):  # missing values go left, and then right
        for i in range(len(group.starts)):
            at = group.starts[i] + group.offset
            if n_numeric < n_lanes:
                _reorder(group, at, n_numeric, n_bins, orders, reordered)
                at = reordered
            scanned, only, totals = group, drawn, gains
            if extras is not None:  # noqa: SIM102
                if extras.has_random_thresholds:
                    scanned, only = _merge_bins(group, at, drawn, gains), min(drawn, 1.0)
                    at, totals = gains, gains + 3 * group.n_outputs * group.bin_size
            gain, threshold = _scan(
                scanned, i, at, tile, direction == 0, only, totals, params, extras
            )
        for j in range(n_lanes):
            feature, column = search.features[first + j], search.columns[first + j]
            if allowed[feature] and is_better(lane(gain, j), column, feature, best):
                best.gain, best.feature, best.column = lane(gain, j), feature, column
                best.bin_threshold = lane(threshold, j) if lane(drawn, j) < 0 else lane(drawn, j)
                best.position, best.missing_left, winner = first + j, direction == 0, j
    if winner >= 0:
        hessians = _hessians_of(group, winner, n_bins[winner])
        best.is_categorical = winner >= n_numeric
        if best.is_categorical:
            finish_categorical_split(best, hessians, orders[winner])
        else:
            finish_numeric_split(best, hessians)


@internal_jit
def gain_in_node(
    group: Group, split: Record, scratch: int, params: SplitParams, extras: Extras | None
) -> float:
    """The gain of a given split in a group of one node.

    This scans a histogram of three bins in the scratch space, in which threshold 1 is that split.
    """
    pool, bin_size, j = group.pool, group.bin_size, split.position % TILE
    for output in range(group.n_outputs):
        for word in range(0, bin_size, TILE):
            at = group.starts[0] + group.offset + output * group.n_bins * bin_size + word + j
            total = left = pool[at + (group.n_bins - 1) * bin_size]
            if split.is_categorical:
                # A numeric feature in the same tile may have more bins than a categorical one can.
                for bin_ in range(min(group.n_bins, MAX_CATEGORY_BINS)):
                    left -= _bin_sum(pool, at, bin_, bin_size) * category_goes_right(bin_, split)
            else:
                missing_right = number_goes_right(
                    unsigned(0), split.bin_threshold, split.missing_left
                )
                left = pool[at + split.bin_threshold * bin_size] - pool[at] * missing_right
            target = scratch + 3 * output * bin_size + word
            store(pool, target, splat(0.0 if split.bin_threshold else left, TILE))
            store(pool, target + bin_size, splat(left, TILE))
            store(pool, target + 2 * bin_size, splat(total, TILE))
    small = Group(pool, group.nodes, group.starts, signed(0), signed(3), bin_size, group.n_outputs)
    gains, tile = scratch + 3 * group.n_outputs * bin_size, split.position // TILE
    missing_left = tile >= 0  # always true; for a literal, Numba would compile the scan again
    only = splat(-1.0, TILE)
    found = _scan(small, signed(0), scratch, tile, missing_left, only, gains, params, extras)
    return lane(found[0], j)
