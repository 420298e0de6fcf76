"""TreeSHAP: exact Shapley values of trees, by quadrature (Wettenstein, Mitchell and Yu, 2026).

Suppose that each player is known with probability u. A player's Shapley value is the integral over
u of the expected margin's derivative by that player's probability. One *sweep* of a tree computes
this derivative at one u. On the way down it finds two numbers for each slot:

- the *mass*, which is the probability of reaching the slot;
- the *belief*, which is the probability that the player just split on is known, given that.

On the way up, the derivative times u(1 - u) is the sum, over the player's edges, of the change in
belief times the mass-weighted outputs below. An unknown player follows each branch in proportion to
its cover and adds nothing to a linear leaf. With a background, it takes a background row's value.

A vector's lanes are eight rows at one u, or one row at eight values of u. A GPU runs the same code
with one lane. `tree_shap_plan` defines slots, strips and players.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Record
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import Vector, count, load, splat, store, total, where
from slopewood.explain.tree_shap_plan import (
    FIRST_POINT,
    LANES,
    LEAVES,
    LOOKUPS,
    N_POINTS,
    SPLITS,
    ShapPlan,
)

_TINY = 1e-300


class ShapWorkspace(NamedTuple):
    """One thread's scratch space, all in vectors."""

    strips: Floats
    background_strips: Floats  # empty if there is no background
    belief: Floats  # by slot
    mass: Floats  # by slot; on the way back up, weighted by the outputs below
    effects: Floats  # by slope of one leaf: what it adds to its player's derivative
    shifts: Floats  # by slope: the change in its player's belief if no value is missing
    sums: Floats  # by player
    pairs: Floats  # by pair of players, split over both orders; empty without interactions


def count_vectors(plan: ShapPlan, n_players: int, n_pairs: int) -> int:
    """The vectors in one thread's `ShapWorkspace`."""
    return 2 * (plan.n_strips + plan.n_slots + plan.max_slopes) + n_players + n_pairs


def scratch_size(plan: ShapPlan, n_players: int, n_pairs: int) -> int:
    """The floats that one thread needs, with room to start on a cache line."""
    return LANES * (count_vectors(plan, n_players, n_pairs) + 1)


@inline_jit
def carve(scratch: Floats, plan: ShapPlan, n_players: int, has_background: bool) -> ShapWorkspace:
    """Divide `count_vectors` vectors of zeros into a workspace."""
    strips, slots, slopes = LANES * plan.n_strips, LANES * plan.n_slots, LANES * plan.max_slopes
    belief_at = 2 * strips
    effects_at = belief_at + 2 * slots
    sums_at = effects_at + 2 * slopes
    return ShapWorkspace(
        scratch[:strips],
        scratch[strips : strips + strips * has_background],
        scratch[belief_at : belief_at + slots],
        scratch[belief_at + slots : effects_at],
        scratch[effects_at : effects_at + slopes],
        scratch[effects_at + slopes : sums_at],
        scratch[sums_at : sums_at + LANES * n_players],
        scratch[sums_at + LANES * n_players :],
    )


@inline_jit
def _get(vectors: Floats, index: int) -> Vector:
    return load(vectors, index * LANES, LANES)


@inline_jit
def _put(vectors: Floats, index: int, value: Vector) -> None:
    store(vectors, index * LANES, value)


@inline_jit
def _add(vectors: Floats, index: int, value: Vector) -> None:
    _put(vectors, index, _get(vectors, index) + value)


@internal_jit
def _fill_strips(strips: Floats, cells: Floats, first_row: int, n_rows: int) -> None:
    """Copy some rows into strips. Spare lanes repeat the last row."""
    for lane in range(LANES):
        row = unsigned(first_row + min(lane, n_rows - 1))
        for j in range(cells.shape[1]):
            value = cells[row, j]
            strips[unsigned(2 * j * LANES + lane)] = value
            strips[unsigned((2 * j + 1) * LANES + lane)] = value if value == value else np.inf


@inline_jit
def _evaluate_categorical_splits(
    plan: ShapPlan, tree: int, strips: Floats, n_features: int, n_rows: int
) -> None:
    """Fill a strip for each of a tree's categorical splits, with 1 for rows that go right."""
    first = plan.trees[tree, LOOKUPS]
    for index in range(first, plan.trees[tree + 1, LOOKUPS]):
        lookup = plan.lookups[unsigned(index)]
        strip = 2 * n_features + index - first
        for lane in range(n_rows):
            code = strips[unsigned(2 * lookup.feature * LANES + lane)]
            bit = lookup.first + int(min(code + 1, lookup.last_bit) if code >= 0 else 0)
            is_right = np.float64(plan.bits[unsigned(bit >> 3)] >> (bit & 7) & 1)
            if n_rows == 1:
                _put(strips, strip, splat(is_right, LANES))
            else:
                strips[unsigned(strip * LANES + lane)] = is_right


@inline_jit
def _descend(split: Record, left: int, work: ShapWorkspace) -> None:
    goes_right = _get(work.strips, signed(split.strip)) >= split.threshold
    share = splat(split.right_share, LANES)
    if len(work.background_strips):
        is_right = _get(work.background_strips, signed(split.strip)) >= split.threshold
        share = where(is_right, splat(1.0, LANES), 0.0)
    known = _get(work.belief, signed(split.earlier))
    to_right = share * (1.0 - known) + where(goes_right, known, 0.0)
    to_left = (1.0 - share) * (1.0 - known) + where(goes_right, 0.0, known)
    believed = known / max(where(goes_right, to_right, to_left), _TINY)
    _put(work.belief, left, where(goes_right, 0.0, believed))
    _put(work.belief, left + 1, where(goes_right, believed, 0.0))
    mass = _get(work.mass, signed(split.slot))
    _put(work.mass, left, mass * (to_left * split.left_value))
    _put(work.mass, left + 1, mass * (to_right * split.right_value))


@inline_jit
def _ascend(split: Record, left: int, work: ShapWorkspace) -> Vector:
    """Add up the children's outputs, and return the credit for the split's player."""
    on_left, on_right = _get(work.mass, left), _get(work.mass, left + 1)
    _put(work.mass, signed(split.slot), on_left + on_right)
    after = on_left * _get(work.belief, left) + on_right * _get(work.belief, left + 1)
    return after - (on_left + on_right) * _get(work.belief, signed(split.earlier))


@internal_jit
def _pair_with_path(
    plan: ShapPlan, first_split: int, slot: int, player: int, amount: Vector, work: ShapWorkspace
) -> None:
    """Credit a player's interaction with each player that is split on above a slot."""
    pair_row = player * (len(work.sums) // LANES)
    while slot:
        split = plan.splits[unsigned(first_split + ((slot - 1) >> 1))]
        change = _get(work.belief, slot) - _get(work.belief, signed(split.earlier))
        _add(work.pairs, pair_row + split.player, amount * change)
        slot = signed(split.slot)


@inline_jit
def _term(slope: Record, strips: Floats) -> Vector:
    """What a slope adds to its leaf: NaN for a missing value, and 0 if there are no strips."""
    if not len(strips):
        return splat(0.0, LANES)
    value = _get(strips, signed(slope.strip))
    return slope.slope * (min(max(value, slope.low), slope.high) - slope.centre)


@inline_jit
def _is_finite(value: Vector) -> Vector:
    return value - value == 0.0


@inline_jit
def _leaf_output(plan: ShapPlan, leaf: Record, work: ShapWorkspace) -> Vector:
    """A linear leaf's expected output, and its slopes' effects, if no value is missing."""
    output = splat(leaf.intercept, LANES)
    for j in range(leaf.stop - leaf.first):
        slope = plan.slopes[unsigned(leaf.first + j)]
        known = _get(work.belief, signed(slope.slot))
        other = _term(slope, work.background_strips)
        gained = known * (_term(slope, work.strips) - other)
        output += other + gained
        _put(work.effects, j, gained * (1.0 - known))
    return output


@internal_jit
def _leaf_output_with_missing(
    plan: ShapPlan, leaf: Record, pair_mass: Vector, work: ShapWorkspace
) -> Vector:
    """Like `_leaf_output` for any values. A leaf that lacks an input gives its constant."""
    p_complete = one = splat(1.0, LANES)
    line = splat(leaf.intercept - leaf.value, LANES)
    n_slopes = leaf.stop - leaf.first
    row_term = other_term = zero = splat(0.0, LANES)
    for j in range(n_slopes):
        slope = plan.slopes[unsigned(leaf.first + j)]
        row_term += _term(slope, work.strips)
        other_term += _term(slope, work.background_strips)
        # A player's slopes are known together, so the last of them stands for their sum.
        is_followed = j + 1 < n_slopes and not leaf.fills_missing
        if is_followed and plan.slopes[unsigned(leaf.first + j + 1)].player == slope.player:
            _put(work.effects, j, zero)
            _put(work.shifts, j, zero)
            continue
        has_row = where(_is_finite(row_term), one, leaf.fills_missing)
        has_other = where(_is_finite(other_term), one, leaf.fills_missing)
        other_term = where(_is_finite(other_term), other_term, 0.0)
        known = _get(work.belief, signed(slope.slot))
        p_complete *= known * has_row + (1.0 - known) * has_other
        known_if_complete = has_row * (1.0 - has_other * (1.0 - known))
        gained = known_if_complete * (where(_is_finite(row_term), row_term, 0.0) - other_term)
        line += other_term + gained
        _put(work.effects, j, gained * (1.0 - known_if_complete))
        _put(work.shifts, j, known_if_complete - known)
        row_term = other_term = zero
    n_paired = n_slopes if len(work.pairs) and not leaf.fills_missing else 0
    for j in range(n_slopes):
        shift, effect = _get(work.shifts, j), _get(work.effects, j)
        pair_row = plan.slopes[unsigned(leaf.first + j)].player * (len(work.sums) // LANES)
        amount = pair_mass * p_complete * (0.5 * shift * line + effect)
        for k in range(n_paired):
            at = pair_row + plan.slopes[unsigned(leaf.first + k)].player
            _add(work.pairs, at, amount * _get(work.shifts, k))
        _put(work.effects, j, p_complete * (shift * line + effect))
    return leaf.value + p_complete * line


@inline_jit
def _sweep(plan: ShapPlan, tree: int, points: Vector, weights: Vector, work: ShapWorkspace) -> None:
    first_split = plan.trees[tree, SPLITS]
    n_splits = plan.trees[tree + 1, SPLITS] - first_split
    per_pair = 1.0 / (points * (1.0 - points))
    _put(work.belief, signed(0), points)
    _put(work.mass, signed(0), weights)
    for k in range(n_splits):
        _descend(plan.splits[unsigned(first_split + k)], 2 * k + 1, work)
    for index in range(plan.trees[tree, LEAVES], plan.trees[tree + 1, LEAVES]):
        leaf = plan.leaves[unsigned(index)]
        mass = _get(work.mass, leaf.slot)
        output = _leaf_output(plan, leaf, work)
        if count(_is_finite(output)) < LANES:
            output = _leaf_output_with_missing(plan, leaf, mass * per_pair, work)
        _put(work.mass, leaf.slot, mass * output)
        for j in range(leaf.stop - leaf.first):
            player = signed(plan.slopes[unsigned(leaf.first + j)].player)
            credit = mass * _get(work.effects, j)
            _add(work.sums, player, credit)
            if len(work.pairs):
                _pair_with_path(plan, first_split, leaf.slot, player, credit * per_pair, work)
    for k in range(n_splits - 1, -1, -1):
        split = plan.splits[unsigned(first_split + k)]
        player = signed(split.player)
        credit = _ascend(split, 2 * k + 1, work)
        _add(work.sums, player, credit)
        if len(work.pairs):
            _pair_with_path(plan, first_split, signed(split.slot), player, credit * per_pair, work)


@internal_jit
def _collect(sums: Floats, out: Floats, first_row: int, n_rows: int, output: int) -> None:
    """Move the lanes' sums to their rows, and clear them."""
    for j in range(out.shape[2]):
        if n_rows == 1:
            out[first_row, output, j] = total(_get(sums, j))
        else:
            for lane in range(n_rows):
                out[first_row + lane, output, j] = sums[j * LANES + lane]
        _put(sums, j, splat(0.0, LANES))


@inline_jit
def sweep_run(
    plan: ShapPlan,
    cells: Floats,
    background: Floats,
    first_row: int,
    n_rows: int,
    values: Floats,
    pairs: Floats,
    work: ShapWorkspace,
) -> None:
    """Do the work of `sweep_rows` for up to `LANES` rows."""
    n_outputs = values.shape[1]
    n_features = cells.shape[1]
    one = signed(1)
    n_background = max(1, len(background))
    row_share = 1.0 / n_background
    _fill_strips(work.strips, cells, first_row, n_rows)
    for output in range(n_outputs):
        for other in range(n_background):
            if len(background):
                _fill_strips(work.background_strips, background, other, one)
            for tree in range(output, len(plan.trees) - 1, n_outputs):
                _evaluate_categorical_splits(plan, tree, work.strips, n_features, n_rows)
                if len(background):
                    _evaluate_categorical_splits(
                        plan, tree, work.background_strips, n_features, one
                    )
                first = plan.trees[tree, FIRST_POINT]
                stop = first + plan.trees[tree, N_POINTS]
                for at in range(first, stop, LANES if n_rows == 1 else 1):
                    if n_rows == 1:
                        points = load(plan.points, at, LANES)
                        weights = load(plan.weights, at, LANES)
                    else:
                        points = splat(plan.points[at], LANES)
                        weights = splat(plan.weights[at], LANES)
                    _sweep(plan, tree, points, weights * row_share, work)
        _collect(work.sums, values, first_row, n_rows, output)
        _collect(work.pairs, pairs, first_row, n_rows, output)


@parallel
def sweep_rows(
    task: int,
    thread_id: int,
    plan: ShapPlan,
    cells: Floats,
    background: Floats,
    task_rows: int,
    values: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    """Fill in `values` (rows, outputs, players) and `pairs` (rows, outputs, players² or 0).

    `scratch` starts as zeros.
    """
    space = scratch[thread_id]
    first_row = task * task_rows
    skipped = -(signed(space.ctypes.data) // 8) % LANES
    space = space[skipped : skipped + len(space) - LANES]
    work = carve(space, plan, values.shape[2], len(background) > 0)
    n_rows = min(task_rows, len(cells) - first_row)
    sweep_run(plan, cells, background, first_row, n_rows, values, pairs, work)
