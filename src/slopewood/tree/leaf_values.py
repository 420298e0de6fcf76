"""Leaf values under monotone constraints, a largest step and path smoothing."""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Records
from slopewood._runtime.communicator import REACHED
from slopewood._runtime.jit import gil_kernel, inline_jit
from slopewood.tree.split_gain import SplitParams, leaf_value, node_score

Bounds = tuple[float, float, float]  # a node's value, and the lowest and highest of those under it


class LeafConstraints(NamedTuple):
    """What keeps a leaf from its Newton step."""

    signs: Floats  # by column: 1 if outputs may only rise with it, -1 if only fall, else 0
    max_step: float
    smoothing: float

    @property
    def is_active(self) -> bool:
        """Whether any value can be affected."""
        return bool(self.signs.any() or self.max_step < np.inf or self.smoothing)


@inline_jit
def smoothed(value: float, n_rows: float, anchor: float, limits: LeafConstraints) -> float:
    """A value, averaged with `smoothing` rows' worth of another."""
    if limits.smoothing > 0:
        return (n_rows * value + limits.smoothing * anchor) / (n_rows + limits.smoothing)
    return value


@inline_jit
def limited(step: float, n_rows: float, parent: Bounds, limits: LeafConstraints) -> float:
    """The value of a child whose own best step is `step`. This also takes vectors."""
    value = smoothed(min(max(step, -limits.max_step), limits.max_step), n_rows, parent[0], limits)
    return min(max(value, parent[1]), parent[2])


@inline_jit
def root_bounds(step: float, limits: LeafConstraints) -> Bounds:
    """The root is not smoothed."""
    return min(max(step, -limits.max_step), limits.max_step), -np.inf, np.inf


@inline_jit
def child_bounds(own: float, other: float, side: float, parent: Bounds) -> Bounds:
    """Part two limited values. `side` is 1 if `own` must be the higher, and -1 if the lower."""
    if side == 0:
        return own, parent[1], parent[2]
    is_ordered = side * (own - other) >= 0
    middle = 0.5 * own + 0.5 * other if is_ordered else parent[0]
    value = own if is_ordered else middle
    return (value, middle, parent[2]) if side > 0 else (value, parent[1], middle)


@inline_jit
def required_sign(node: Records, limits: LeafConstraints) -> float:
    """1 if a test's right side must be the higher. Missing values are in no order."""
    return limits.signs[node.column] if node.threshold > -np.inf else 0.0


@inline_jit
def quantile_rank(level: float, size: float, weight: float, is_even: bool) -> float:
    """Equal weights interpolate at this rank; others take the first value that reaches it."""
    return min(max((size + 1) * level, 1.0), size) if is_even else level * weight * REACHED


@gil_kernel
def set_steps(nodes: Records, rules: SplitParams, has_values: bool) -> None:
    """Give every node its sums, gain and step, from the leaves' sums and any values they have."""
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.left:
            left, right = nodes[node.left], nodes[node.left + 1]
            node.grad_sum = left.grad_sum + right.grad_sum
            node.hess_sum = left.hess_sum + right.hess_sum
            node.n_rows = left.n_rows + right.n_rows
            share = left.n_rows / max(node.n_rows, 1)
            node.value = share * left.value + (1 - share) * right.value
            node.gain = 0.0
            if min(left.hess_sum, right.hess_sum) > 0:
                node.gain = (
                    node_score(left.grad_sum, left.hess_sum, rules)
                    + node_score(right.grad_sum, right.hess_sum, rules)
                    - node_score(node.grad_sum, node.hess_sum, rules)
                )
        if not has_values:
            # Splitting has checked every node's Hessian but a lone root's.
            has_step = node.hess_sum > 0 and (
                len(nodes) > 1 or node.hess_sum >= rules.min_sum_hessian
            )
            node.value = leaf_value(node.grad_sum, node.hess_sum, rules) if has_step else 0.0


@gil_kernel
def apply_limits(nodes: Records, limits: LeafConstraints, bounds: Floats) -> None:
    """From the root down, turn steps into values, and record each node's lowest and highest."""
    nodes[0].value, bounds[0, 0], bounds[0, 1] = root_bounds(nodes[0].value, limits)
    for index in range(len(nodes)):
        node = nodes[index]
        if node.left:
            at = node.left
            left, right = nodes[at], nodes[at + 1]
            parent = node.value, bounds[index, 0], bounds[index, 1]
            low = limited(left.value, left.n_rows, parent, limits)
            high = limited(right.value, right.n_rows, parent, limits)
            sign = required_sign(node, limits)
            left.value, bounds[at, 0], bounds[at, 1] = child_bounds(low, high, -sign, parent)
            at += 1
            right.value, bounds[at, 0], bounds[at, 1] = child_bounds(high, low, sign, parent)
