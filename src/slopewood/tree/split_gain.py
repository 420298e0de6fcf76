"""The split gain: a leaf's value and score, which splits are legal, and which of two is better.

A split's gain is its children's score minus its node's score. The formulas take scalars or SIMD
vectors alike, so every back end calls these and none repeats them.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Record
from slopewood._runtime.jit import inline_jit

SPLIT = np.dtype(
    [
        ("gain", "f8"),  # in excess of the minimum gain; 0 means that there is no split
        ("feature", "i4"),
        ("position", "i4"),  # where the back end's search found the split
        ("column", "i4"),
        ("bin_threshold", "i4"),  # the bins up to and including this one go left
        ("gap_end", "i4"),  # the node has no rows in the bins after the threshold, up to this one
        ("missing_left", "?"),
        ("is_categorical", "?"),
        ("right_bins", "u8", 4),  # in a categorical split, a bit for each bin that goes right
    ],
    align=True,
)
_ROUNDING = 1e-13  # a gain below this share of the node's score is only a rounding error


class SplitParams(NamedTuple):
    """Regularisation and minimum sizes, in the units of the sums that they are applied to."""

    reg_lambda: float
    reg_alpha: float
    min_sum_hessian: float
    min_count: float
    min_gain: float
    min_category_hessian: float = 0.0
    min_estimated_count: float = 0.0  # see `for_node`

    def rescaled(self, grad_scale: float, hess_scale: float) -> "SplitParams":
        """The same parameters for quantized sums, in which each row's Hessian is at least 1."""
        return SplitParams(
            self.reg_lambda * hess_scale,
            self.reg_alpha * grad_scale,
            max(self.min_sum_hessian * hess_scale, 1.0),
            self.min_count,
            self.min_gain * grad_scale * (grad_scale / hess_scale) if self.min_gain else 0.0,
            self.min_category_hessian * hess_scale,
            self.min_estimated_count,
        )


@inline_jit
def for_node(params: SplitParams, hess: float, n_rows: int) -> SplitParams:
    """The parameters for one node. A child's rows are estimated from its share of the Hessians."""
    min_hess = max(
        params.min_sum_hessian, (params.min_estimated_count - 0.5) * hess / max(n_rows, 1)
    )
    reg_lambda, reg_alpha, _, min_count, min_gain, min_category_hessian, _ = params
    return SplitParams(reg_lambda, reg_alpha, min_hess, min_count, min_gain, min_category_hessian)


@inline_jit
def _soft_threshold(grad: float, params: SplitParams) -> float:
    """A sum of gradients, moved towards zero by the L1 penalty."""
    if params.reg_alpha > 0:
        return grad - min(max(grad, -params.reg_alpha), params.reg_alpha)
    return grad


@inline_jit
def leaf_value(grad: float, hess: float, params: SplitParams) -> float:
    """The Newton step for a leaf, before the learning rate."""
    return (0.0 - _soft_threshold(grad, params)) / (hess + params.reg_lambda)


@inline_jit
def node_score(grad: float, hess: float, params: SplitParams) -> float:
    """Twice the decrease in loss from a leaf's Newton step."""
    shrunk = _soft_threshold(grad, params)
    return shrunk * shrunk / (hess + params.reg_lambda)


@inline_jit
def children_score(
    left_grad: float, left_hess: float, right_grad: float, right_hess: float, params: SplitParams
) -> float:
    """The sum of two children's `node_score`, computed with a single division."""
    left, right = _soft_threshold(left_grad, params), _soft_threshold(right_grad, params)
    left_hess, right_hess = left_hess + params.reg_lambda, right_hess + params.reg_lambda
    return (left * left * right_hess + right * right * left_hess) / (left_hess * right_hess)


@inline_jit
def value_score(grad: float, hess: float, value: float, params: SplitParams) -> float:
    """Twice the decrease in loss from any leaf value. At the Newton step, this is `node_score`."""
    penalty = 2.0 * params.reg_alpha * max(value, 0.0 - value)
    return 0.0 - value * (2.0 * grad + (hess + params.reg_lambda) * value) - penalty


@inline_jit
def score_to_beat(score: float, params: SplitParams) -> float:
    """The score that two children must exceed to replace a node with this score."""
    return score + max(max(score, 0.0 - score) * _ROUNDING, params.min_gain * (1 - 1e-12))


@inline_jit
def is_legal(
    left_hess: float, right_hess: float, left_count: float, right_count: float, params: SplitParams
) -> bool:
    """Whether both children are large enough."""
    surplus = min(left_hess, right_hess) - params.min_sum_hessian
    if params.min_count > 0:
        surplus = min(surplus, min(left_count, right_count) - params.min_count)
    return surplus >= 0


@inline_jit
def is_better(gain: float, column: int, feature: int, best: Record) -> bool:
    """Whether a candidate replaces the best split so far. A tie goes to the lower column."""
    is_earlier = column < best.column or (column == best.column and feature < best.feature)
    return bool(gain > best.gain or (gain > 0 and gain == best.gain and is_earlier))
