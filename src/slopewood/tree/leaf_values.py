"""Leaf values: Newton steps, under monotone constraints, `max_delta_step` and path smoothing."""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Record, Records
from slopewood._runtime.communicator import REACHED
from slopewood._runtime.jit import gil_kernel, inline_jit
from slopewood.tree.split_gain import SplitParams, leaf_value, node_score

# A node's value, and the lowest and the highest value that a node below it may have.
Bounds = tuple[float, float, float]


class LeafConstraints(NamedTuple):
    """The settings that can make a leaf's value differ from its Newton step."""

    signs: Floats  # by column: 1 if the output may only rise with it, -1 if only fall, else 0
    max_step: float
    smoothing: float

    @property
    def is_active(self) -> bool:
        """Whether any value can be affected."""
        return bool(self.signs.any() or self.max_step < np.inf or self.smoothing)

    def rescaled(self, grad_scale: float, hess_scale: float) -> "LeafConstraints":
        """The same constraints for steps that are computed from quantized sums."""
        return LeafConstraints(self.signs, self.max_step * grad_scale / hess_scale, self.smoothing)


@inline_jit
def smoothed(value: float, n_rows: float, prior: float, constraints: LeafConstraints) -> float:
    """The weighted mean of a value and a prior, where the prior counts as `smoothing` rows."""
    if constraints.smoothing > 0:
        return (n_rows * value + constraints.smoothing * prior) / (n_rows + constraints.smoothing)
    return value


@inline_jit
def constrained_value(
    step: float, n_rows: float, parent: Bounds, constraints: LeafConstraints
) -> float:
    """The value of a child whose unconstrained value is `step`. This also takes vectors."""
    clipped = min(max(step, -constraints.max_step), constraints.max_step)
    return min(max(smoothed(clipped, n_rows, parent[0], constraints), parent[1]), parent[2])


@inline_jit
def root_bounds(step: float, constraints: LeafConstraints) -> Bounds:
    """The root's bounds. Its value is clipped, but not smoothed."""
    return min(max(step, -constraints.max_step), constraints.max_step), -np.inf, np.inf


@inline_jit
def child_bounds(value: float, sibling: float, side: float, parent: Bounds) -> Bounds:
    """A child's bounds. `side` is 1 if it must be above its sibling, -1 if below, and otherwise 0.

    The siblings' ranges meet halfway between their values. If those are in the wrong order, both
    take the parent's value.
    """
    if side == 0:
        return value, parent[1], parent[2]
    is_ordered = side * (value - sibling) >= 0
    middle = 0.5 * value + 0.5 * sibling if is_ordered else parent[0]
    value = value if is_ordered else middle
    return (value, middle, parent[2]) if side > 0 else (value, parent[1], middle)


@inline_jit
def required_sign(node: Record, constraints: LeafConstraints) -> float:
    """1 if a node's right child must be the higher, -1 if its left, and otherwise 0.

    A split that only separates missing values has no constraint.
    """
    return constraints.signs[node.column] if node.threshold > -np.inf else 0.0


@inline_jit
def quantile_rank(level: float, n_rows: float, weight: float, has_equal_weights: bool) -> float:
    """Where a leaf's quantile is.

    With equal weights, this is a rank to interpolate at. Otherwise it is a cumulative weight, and
    the quantile is the first value that reaches it.
    """
    if has_equal_weights:
        return min(max((n_rows + 1) * level, 1.0), n_rows)
    return level * weight * REACHED


@gil_kernel
def set_steps(nodes: Records, params: SplitParams, has_values: bool, rate: float) -> None:
    """Give every node its sums, gain and unconstrained value times `rate`, from the leaves up.

    If the leaves have values already, an inner node gets their mean instead of a Newton step.
    """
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
                    node_score(left.grad_sum, left.hess_sum, params)
                    + node_score(right.grad_sum, right.hess_sum, params)
                    - node_score(node.grad_sum, node.hess_sum, params)
                )
        if not has_values:
            # The split search has checked the Hessian of every node, unless the tree is one leaf.
            has_step = node.hess_sum > 0 and (
                len(nodes) > 1 or node.hess_sum >= params.min_sum_hessian
            )
            node.value = leaf_value(node.grad_sum, node.hess_sum, params) if has_step else 0.0
    for node in nodes:
        node.value *= rate


@gil_kernel
def apply_constraints(nodes: Records, constraints: LeafConstraints, bounds: Floats) -> None:
    """Constrain the values from the root down, and write each node's range to `bounds`."""
    nodes[0].value, bounds[0, 0], bounds[0, 1] = root_bounds(nodes[0].value, constraints)
    for index in range(len(nodes)):
        node = nodes[index]
        if node.left:
            at = node.left
            left, right = nodes[at], nodes[at + 1]
            parent = node.value, bounds[index, 0], bounds[index, 1]
            low = constrained_value(left.value, left.n_rows, parent, constraints)
            high = constrained_value(right.value, right.n_rows, parent, constraints)
            sign = required_sign(node, constraints)
            left.value, bounds[at, 0], bounds[at, 1] = child_bounds(low, high, -sign, parent)
            at += 1
            right.value, bounds[at, 0], bounds[at, 1] = child_bounds(high, low, sign, parent)
