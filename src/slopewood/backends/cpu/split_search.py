"""Finding the best split in one tile of a histogram, eight features at a time.

Scoring every cut of one node in one tile, eight features at a time.

Each scan returns the features' best gains and cuts. Where nodes share a split, it keeps the gain of
every cut at `gains` in the pool, and `adds` includes those already there.

What a search needs beyond the plain rule. Without any of it, kernels are given None.

Categorical features: sort their bins, and they can be scanned like numbers (Fisher, 1958).
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.simd import Vector, count, lane, load, splat, store, where
from slopewood._runtime.sorting import sort_by
from slopewood.backends.cpu.binning import TILE
from slopewood.data.binning import MISSING_BIN
from slopewood.tree.leaf_values import (
    Bounds,
    LeafConstraints,
    child_bounds,
    limited,
    required_sign,
    root_bounds,
)
from slopewood.tree.sampling import FeatureSampling, random_cut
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

MAX_BINS = 256


class Group(NamedTuple):
    """One tile of the histograms of the nodes that must share a split."""

    pool: Floats
    nodes: Ints
    starts: Ints  # where each node's histogram begins
    offset: int  # of the tile, within a histogram
    n_bins: int
    bin_size: int
    n_planes: int


@inline_jit
def bin_sum(pool: Floats, at: int, bin_: int, bin_size: int) -> float:
    """One bin's own share of the running sums that begin at `at`."""
    return float(pool[at + bin_ * bin_size] - (pool[at + (bin_ - 1) * bin_size] if bin_ else 0.0))


@internal_jit
def pooled_hess(group: Group, lane: int, bin_: int) -> float:
    """One bin's Hessians in all of the group's nodes."""
    total = 0.0
    for start in group.starts:
        total += bin_sum(group.pool, start + group.offset + TILE + lane, bin_, group.bin_size)
    return total


@internal_jit
def _find_keys(
    group: Group, lane: int, plane: int, n_bins: int, rules: SplitParams, keys: Floats, order: Ints
) -> float:
    """List the occupied bins with their keys in one plane; return how far those are spread."""
    pool, bin_size, stop, spread = group.pool, group.bin_size, 1, 0.0
    for bin_ in range(1, n_bins):
        residual = hess = 0.0
        for start in group.starts:
            at = start + group.offset + plane * group.n_bins * bin_size + lane
            last = at + (group.n_bins - 1) * bin_size
            own = bin_sum(pool, at + TILE, bin_, bin_size)
            residual += bin_sum(pool, at, bin_, bin_size) - own * pool[last] / pool[last + TILE]
            hess += own
        if hess > 0:
            keys[bin_], order[stop] = category_key(residual, hess, rules), bin_
            spread += keys[bin_] * residual
            stop += 1
    order[0] = stop
    return spread


@internal_jit
def sort_bins(
    group: Group, lane: int, n_bins: int, rules: SplitParams, keys: Floats, order: Ints
) -> None:
    """List a feature's occupied bins from `order[1]` on; `order[0]` says where the list stops.

    Of several planes, the one in which the categories differ most decides.
    """
    chosen, widest = signed(0), 0.0
    for turn in range(group.n_planes + (group.n_planes > 1)):
        plane = turn if turn < group.n_planes else chosen
        spread = _find_keys(group, lane, plane, n_bins, rules, keys, order)
        if spread > widest:
            chosen, widest = plane, spread
    sort_by(keys, order[1 : order[0]])


@internal_jit
def reorder(
    group: Group, at: int, first_lane: int, n_bins: Ints, orders: Ints, target: int
) -> None:
    """Copy a tile's running sums, retaking those of its categorical lanes in sorted order."""
    pool, bin_size, size = group.pool, group.bin_size, group.n_bins * group.bin_size
    for i in range(0, group.n_planes * size, TILE):
        store(pool, target + i, load(pool, at + i, TILE))
    for plane in range(group.n_planes):
        for column in range(first_lane, len(n_bins)):
            order = orders[column]
            for word in range(plane * size + column, plane * size + bin_size, TILE):
                total = pool[at + word]
                for rank in range(1, n_bins[column]):  # later bins hold the total already
                    if rank < order[0]:
                        total += bin_sum(pool, at + word, order[rank], bin_size)
                    pool[unsigned(target + word + rank * bin_size)] = total


_GRAD, _HESS, _VALUE, _LOW, _HIGH = range(5)
STATE_SIZE = 5


class Extras(NamedTuple):
    """Limits and random choices, and the tree that they refer to. Values are in rounded units."""

    limits: LeafConstraints
    is_limited: bool
    signs: Floats  # by place, in whole tiles
    choices: FeatureSampling
    has_random_cuts: bool
    nodes: Records
    parents: Array
    states: Floats  # (nodes, planes, STATE_SIZE): each searched node's sums and bounds
    cuts: Floats  # (threads, TILE), scratch space


@internal_jit
def node_bounds(
    extras: Extras,
    node: int,
    plane: int,
    grad: float,
    hess: float,
    rules: SplitParams,
    records: bool,
) -> Bounds:
    """A node's bounds, from its own sums and its parent's state."""
    limits, nodes, step_ = extras.limits, extras.nodes, leaf_value(grad, hess, rules)
    bounds = root_bounds(step_, limits)
    if node:
        test, state = nodes[extras.parents[node]], extras.states[extras.parents[node], plane]
        parent, n_rows = (state[_VALUE], state[_LOW], state[_HIGH]), nodes[node].n_rows
        other = leaf_value(state[_GRAD] - grad, state[_HESS] - hess, rules)
        other = limited(other, test.n_rows - n_rows, parent, limits)
        side = required_sign(test, limits) * (1 if node > test.left else -1)
        bounds = child_bounds(limited(step_, n_rows, parent, limits), other, side, parent)
    if records:
        state = extras.states[node, plane]
        state[_GRAD], state[_HESS] = grad, hess
        state[_VALUE], state[_LOW], state[_HIGH] = bounds
    return bounds


@internal_jit
def random_cuts(
    group: Group, tile: int, n_numeric: int, orders: Ints, extras: Extras, member: int
) -> Vector:
    """For extra trees, one cut among each feature's occupied bins. Otherwise -1, for any cut."""
    if not extras.has_random_cuts:
        return splat(-1.0, TILE)
    pool, first, stop = group.pool, splat(np.inf, TILE), splat(0.0, TILE)
    for start in group.starts:
        at = start + group.offset + TILE
        whole = load(pool, at + (group.n_bins - 1) * group.bin_size, TILE)
        n_empty = n_partial = splat(0.0, TILE)
        for bin_ in range(group.n_bins - 1):
            hess = load(pool, at + bin_ * group.bin_size, TILE)
            n_empty = where(hess == 0.0, n_empty + 1.0, n_empty)
            n_partial = where(hess < whole, n_partial + 1.0, n_partial)
        first, stop = min(first, n_empty), max(stop, n_partial)
    for j in range(TILE):
        low, high = lane(first, j), lane(stop, j)
        if j >= n_numeric:
            low, high = min(low, 1.0), orders[j, 0] - 1.0
        draw = group.nodes[0] * len(extras.signs) + tile * TILE + j
        extras.cuts[member, j] = random_cut(extras.choices.key[0], draw, low, high)
    return load(extras.cuts[member], 0, TILE)


@internal_jit
def around_cuts(group: Group, at: int, cuts: Vector, target: int) -> Group:
    """Copy the tile at `at` as three bins: missing values, those up to the cut, and the rest."""
    pool, bin_size, last = group.pool, group.bin_size, group.n_bins - 1
    for plane in range(group.n_planes):
        for word in range(0, bin_size, TILE):
            source = at + plane * group.n_bins * bin_size + word
            own = target + 3 * plane * bin_size + word
            store(pool, own, load(pool, source, TILE))
            for j in range(TILE):
                cut = int(min(lane(cuts, j), last))
                pool[own + bin_size + j] = pool[source + cut * bin_size + j]
            store(pool, own + 2 * bin_size, load(pool, source + last * bin_size, TILE))
    return Group(pool, group.nodes, group.starts, group.offset, signed(3), bin_size, group.n_planes)


@inline_jit
def _ends(group: Group, at: int, missing_left: bool) -> tuple[Vector, Vector]:
    """For the running sums that begin at `at`: the total, and the missing rows' that go right."""
    last = at + (group.n_bins - 1) * group.bin_size
    missing = splat(0.0, TILE) if missing_left else load(group.pool, at, TILE)
    return load(group.pool, last, TILE), missing


@inline_jit
def _shared(group: Group, gain: Vector, at: int, adds: bool) -> Vector:
    if len(group.starts) > 1:
        gain = max(gain, 0.0) + (load(group.pool, at, TILE) if adds else splat(0.0, TILE))
        store(group.pool, at, gain)
    return gain


@inline_jit
def _scan_plain(
    group: Group, at: int, missing_left: bool, gains: int, adds: bool, rules: SplitParams
) -> tuple[Vector, Vector]:
    pool, counts = group.pool, group.bin_size - TILE
    grad, missing_grad = _ends(group, at, missing_left)
    hess, missing_hess = _ends(group, at + TILE, missing_left)
    n_rows, missing_rows = _ends(group, at + counts, missing_left)
    bar = score_to_beat(node_score(grad, hess, rules), rules)
    best = best_cut = cut = splat(0.0, TILE)
    for bin_ in range(group.n_bins - 1):
        left_grad = load(pool, at, TILE) - missing_grad
        left_hess = load(pool, at + TILE, TILE) - missing_hess
        left_rows = load(pool, at + counts, TILE) - missing_rows
        right_hess = hess - left_hess
        score = pair_score(left_grad, left_hess, grad - left_grad, right_hess, rules)
        legal = is_legal(left_hess, right_hess, left_rows, n_rows - left_rows, rules)
        gain = _shared(group, where(legal, score - bar, 0.0), gains + bin_ * TILE, adds)
        best, best_cut, cut = max(best, gain), where(gain > best, cut, best_cut), cut + 1.0
        at += group.bin_size
    return best, best_cut


@internal_jit
def _add_plane(
    group: Group,
    node: int,
    plane: int,
    at: int,
    tile: int,
    missing_left: bool,
    sums: int,
    rules: SplitParams,
    extras: Extras,
) -> tuple[Vector, Vector]:
    """Add one output's score and left Hessian to each cut's at `sums`; return the node's own."""
    pool, limits, n_rows = group.pool, extras.limits, extras.nodes[node].n_rows
    grad, missing_grad = _ends(group, at, missing_left)
    hess, missing_hess = _ends(group, at + TILE, missing_left)
    own = node_score(grad, hess, rules)
    signs = splat(0.0, TILE)
    rows_per_hess = n_rows / hess
    bounds = 0.0, 0.0, 0.0
    if extras.is_limited:
        bounds = node_bounds(extras, node, plane, lane(grad, 0), lane(hess, 0), rules, tile == 0)
        value = limited(leaf_value(grad, hess, rules), n_rows, bounds, limits)
        own = value_score(grad, hess, value, rules)
    feature_signs = load(extras.signs, tile * TILE, TILE)
    for _ in range(group.n_bins - 1):
        left_grad = load(pool, at, TILE) - missing_grad
        left_hess = load(pool, at + TILE, TILE) - missing_hess
        right_grad, right_hess = grad - left_grad, hess - left_hess
        if extras.is_limited:
            left = leaf_value(left_grad, left_hess, rules)
            right = leaf_value(right_grad, right_hess, rules)
            left = limited(left, left_hess * rows_per_hess, bounds, limits)
            right = limited(right, right_hess * rows_per_hess, bounds, limits)
            score = value_score(left_grad, left_hess, left, rules)
            score += value_score(right_grad, right_hess, right, rules)
            score = where(signs * (right - left) >= 0.0, score, own)
            signs = feature_signs  # the first cut parts missing values, which are in no order
        else:
            score = pair_score(left_grad, left_hess, right_grad, right_hess, rules)
        if plane:
            score = score + load(pool, sums, TILE)
            left_hess = left_hess + load(pool, sums + TILE, TILE)
        store(pool, sums, score)
        store(pool, sums + TILE, left_hess)
        at, sums = at + group.bin_size, sums + 2 * TILE
    return own, hess


@internal_jit
def _scan_fully(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    rules: SplitParams,
    extras: Extras,
) -> tuple[Vector, Vector]:
    pool = group.pool
    size = group.n_bins * group.bin_size
    counts = at + group.bin_size - TILE
    own = hess = best = best_cut = cut = splat(0.0, TILE)
    sums, share = gains + size, 1.0 / group.n_planes
    for plane in range(group.n_planes):
        node, first = group.nodes[index], at + plane * size
        added = _add_plane(group, node, plane, first, tile, missing_left, sums, rules, extras)
        own, hess = own + added[0], hess + added[1]
    bar, (n_rows, missing_rows) = score_to_beat(own, rules), _ends(group, counts, missing_left)
    for bin_ in range(group.n_bins - 1):
        left_hess = load(pool, sums + TILE, TILE)
        left_rows = load(pool, counts + bin_ * group.bin_size, TILE) - missing_rows
        legal = is_legal(
            left_hess * share, (hess - left_hess) * share, left_rows, n_rows - left_rows, rules
        )
        gain = where(legal & ((only < 0.0) | (only == cut)), load(pool, sums, TILE) - bar, 0.0)
        gain = _shared(group, gain, gains + bin_ * TILE, index > 0)
        best, best_cut, cut = max(best, gain), where(gain > best, cut, best_cut), cut + 1.0
        sums += 2 * TILE
    return best, best_cut


@internal_jit
def scan(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    rules: SplitParams,
    extras: Extras | None,
) -> tuple[Vector, Vector]:
    """Scan the tile at `at` of one of the group's nodes; where `only` is not -1, only that cut."""
    if extras is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
        if extras.is_limited or extras.has_random_cuts or group.n_planes > 1:
            return _scan_fully(group, index, at, tile, missing_left, only, gains, rules, extras)
    if missing_left and rules.reg_alpha == 0 and rules.min_count == 0:
        # The usual case is compiled apart, with these as constants.
        usual = SplitParams(rules.reg_lambda, 0.0, rules.min_sum_hessian, 0.0, rules.min_gain)
        return _scan_plain(group, at, True, gains, index > 0, usual)
    return _scan_plain(group, at, missing_left, gains, index > 0, rules)


class Search(NamedTuple):
    """The features in use, by place, and each thread's scratch space."""

    features: Ints
    columns: Ints
    n_bins: Ints
    n_numeric: int  # categorical features come after these
    allowed: Array  # (searches, features); the first row is for the whole tree
    keys: Floats  # (threads, bins)
    orders: Ints  # (threads, lanes, bins)
    spare_starts: Ints  # where in the pool each thread has room to scan in


@internal_jit
def _settle_numeric(group: Group, lane: int, n_bins: int, split: Record) -> None:
    """Find the gap after a cut. If no row is missing, later ones go with most of the rows."""
    split.last_cut = split.cut
    while split.last_cut < n_bins - 1 and pooled_hess(group, lane, split.last_cut + 1) == 0:
        split.last_cut += 1
    if pooled_hess(group, lane, signed(MISSING_BIN)) == 0:
        lean = 0.0
        for start in group.starts:
            at = start + group.offset + TILE + lane
            total = group.pool[at + (group.n_bins - 1) * group.bin_size]
            lean += 2 * group.pool[at + split.cut * group.bin_size] - total
        split.missing_left = lean >= 0


@internal_jit
def search_tile(
    group: Group,
    tile: int,
    search: Search,
    allowed: Array,
    member: int,
    rules: SplitParams,
    extras: Extras | None,
    best: Record,
) -> None:
    """Replace `best` if one of the tile's allowed features splits the group better."""
    first, orders = tile * TILE, search.orders[member]
    n_lanes, n_numeric = min(TILE, len(search.columns) - first), max(search.n_numeric - first, 0)
    n_allowed = 0
    for place in range(first, first + n_lanes):
        n_allowed += allowed[search.features[place]]
    if n_allowed == 0 and tile > 0:  # the first tile's scan also records the nodes' bounds
        return
    for j in range(n_numeric, n_lanes):
        sort_bins(group, j, search.n_bins[first + j], rules, search.keys[member], orders[j])
    n_missing = 0
    for start in group.starts:
        n_missing += count(load(group.pool, start + group.offset + TILE, TILE) > 0.0)
    reordered = search.spare_starts[member]
    gains = reordered + group.n_planes * group.n_bins * group.bin_size
    only = splat(-1.0, TILE)
    if extras is not None:
        only = random_cuts(group, tile, n_numeric, orders, extras, member)
    gain = cut = splat(0.0, TILE)
    winner = signed(-1)
    for direction in range(2 if n_missing else 1):
        for i in range(len(group.starts)):
            at = group.starts[i] + group.offset
            if n_numeric < n_lanes:
                reorder(
                    group, at, n_numeric, search.n_bins[first : first + n_lanes], orders, reordered
                )
                at = reordered
            scanned, wanted, room = group, only, gains
            if extras is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
                if extras.has_random_cuts:
                    scanned, wanted = around_cuts(group, at, only, gains), min(only, 1.0)
                    at, room = gains, gains + 3 * group.n_planes * group.bin_size
            gain, cut = scan(scanned, i, at, tile, direction == 0, wanted, room, rules, extras)
        for j in range(n_lanes):
            feature, column = search.features[first + j], search.columns[first + j]
            if allowed[feature] and beats(lane(gain, j), column, feature, best):
                best.gain, best.feature, best.column = lane(gain, j), feature, column
                best.cut = lane(cut, j) if lane(only, j) < 0 else lane(only, j)
                best.place, best.missing_left, winner = first + j, direction == 0, j
    if winner >= 0:
        best.is_categorical = winner >= n_numeric
        if best.is_categorical:
            hess = search.keys[member]
            for bin_ in range(search.n_bins[first + winner]):
                hess[bin_] = pooled_hess(group, winner, bin_)
            choose_sides(hess, orders[winner], best)
        else:
            _settle_numeric(group, winner, search.n_bins[first + winner], best)
