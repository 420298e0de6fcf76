"""What a search needs beyond the plain rule. Without any of it, kernels are given None."""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Array, Floats, Ints, Records
from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import Group
from slopewood.growth.sampling import Choices, random_cut
from slopewood.growth.split import Rules, leaf_value
from slopewood.growth.values import (
    Bounds,
    Limits,
    child_bounds,
    limited,
    required_sign,
    root_bounds,
)
from slopewood.jit import signed, step
from slopewood.simd import Vector, lane, load, splat, store, where

_GRAD, _HESS, _VALUE, _LOW, _HIGH = range(5)
STATE_SIZE = 5


class Extras(NamedTuple):
    """Limits and random choices, and the tree that they refer to. Values are in rounded units."""

    limits: Limits
    is_limited: bool
    signs: Floats  # by place, in whole tiles
    choices: Choices
    has_random_cuts: bool
    nodes: Records
    parents: Array
    states: Floats  # (nodes, planes, STATE_SIZE): each searched node's sums and bounds
    cuts: Floats  # (threads, TILE), scratch space


@step
def node_bounds(
    extras: Extras, node: int, plane: int, grad: float, hess: float, rules: Rules, records: bool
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


@step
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


@step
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
