"""Scoring every cut of one node in one tile, eight features at a time.

Each scan returns the features' best gains and cuts. Where nodes share a split, it keeps the gain of
every cut at `gains` in the pool, and `adds` includes those already there.
"""

from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import Group
from slopewood.backends.cpu.extras import Extras, node_bounds
from slopewood.growth.split import (
    Rules,
    is_legal,
    leaf_value,
    node_score,
    pair_score,
    score_to_beat,
    value_score,
)
from slopewood.growth.values import limited
from slopewood.jit import rule, step
from slopewood.simd import Vector, lane, load, splat, store, where


@rule
def _ends(group: Group, at: int, missing_left: bool) -> tuple[Vector, Vector]:
    """For the running sums that begin at `at`: the total, and the missing rows' that go right."""
    last = at + (group.n_bins - 1) * group.bin_size
    missing = splat(0.0, TILE) if missing_left else load(group.pool, at, TILE)
    return load(group.pool, last, TILE), missing


@rule
def _shared(group: Group, gain: Vector, at: int, adds: bool) -> Vector:
    if len(group.starts) > 1:
        gain = max(gain, 0.0) + (load(group.pool, at, TILE) if adds else splat(0.0, TILE))
        store(group.pool, at, gain)
    return gain


@rule
def _scan_plain(
    group: Group, at: int, missing_left: bool, gains: int, adds: bool, rules: Rules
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


@step
def _add_plane(
    group: Group,
    node: int,
    plane: int,
    at: int,
    tile: int,
    missing_left: bool,
    sums: int,
    rules: Rules,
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


@step
def _scan_fully(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    rules: Rules,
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


@step
def scan(
    group: Group,
    index: int,
    at: int,
    tile: int,
    missing_left: bool,
    only: Vector,
    gains: int,
    rules: Rules,
    extras: Extras | None,
) -> tuple[Vector, Vector]:
    """Scan the tile at `at` of one of the group's nodes; where `only` is not -1, only that cut."""
    if extras is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
        if extras.is_limited or extras.has_random_cuts or group.n_planes > 1:
            return _scan_fully(group, index, at, tile, missing_left, only, gains, rules, extras)
    if missing_left and rules.reg_alpha == 0 and rules.least_count == 0:
        # The usual case is compiled apart, with these as constants.
        usual = Rules(rules.reg_lambda, 0.0, rules.least_hess, 0.0, rules.least_gain)
        return _scan_plain(group, at, True, gains, index > 0, usual)
    return _scan_plain(group, at, missing_left, gains, index > 0, rules)
