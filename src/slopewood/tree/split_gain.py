"""The split rule: leaf values, gains, which splits are legal, and which of two is better.

The arithmetic takes scalars or vectors alike. Back ends choose how to walk a histogram, but never
restate a formula.

Which way a test sends each category.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, Record
from slopewood._runtime.jit import inline_jit, unsigned
from slopewood.data.bin_edges import midpoint
from slopewood.data.binning import MISSING_BIN, OTHER_BIN

SPLIT = np.dtype(
    [
        ("gain", "f8"),  # beyond the least that is required; 0 means no split
        ("feature", "i4"),
        ("place", "i4"),  # where a back end has put the feature for this tree
        ("column", "i4"),
        ("cut", "i4"),  # bins up to this one go left
        ("last_cut", "i4"),  # the bins after `cut` up to this one hold none of the node's rows
        ("missing_left", "?"),
        ("is_categorical", "?"),
        ("right_bins", "u8", 4),  # for categories, a bit for each bin that goes right
    ],
    align=True,
)
_ROUNDING = 1e-13  # relative to a node's score, a smaller gain is an artefact


class SplitParams(NamedTuple):
    """Penalties and limits, in the units of the sums they are applied to."""

    reg_lambda: float
    reg_alpha: float
    min_sum_hessian: float
    min_count: float
    min_gain: float

    def rescaled(self, grad_scale: float, hess_scale: float) -> "SplitParams":
        """The same rules for sums of rounded, scaled values, in which no row's Hessian is 0."""
        return SplitParams(
            self.reg_lambda * hess_scale,
            self.reg_alpha * grad_scale,
            max(self.min_sum_hessian * hess_scale, 1.0),
            self.min_count,
            self.min_gain * grad_scale * (grad_scale / hess_scale) if self.min_gain else 0.0,
        )


@inline_jit
def shrunk(grad: float, rules: SplitParams) -> float:
    """A sum of gradients, moved towards zero by the L1 penalty."""
    if rules.reg_alpha > 0:
        return grad - min(max(grad, -rules.reg_alpha), rules.reg_alpha)
    return grad


@inline_jit
def leaf_value(grad: float, hess: float, rules: SplitParams) -> float:
    """The Newton step for a leaf, before the learning rate."""
    return (0.0 - shrunk(grad, rules)) / (hess + rules.reg_lambda)


@inline_jit
def node_score(grad: float, hess: float, rules: SplitParams) -> float:
    """Twice the loss that a leaf's Newton step removes."""
    size = shrunk(grad, rules)
    return size * size / (hess + rules.reg_lambda)


@inline_jit
def pair_score(
    left_grad: float, left_hess: float, right_grad: float, right_hess: float, rules: SplitParams
) -> float:
    """The sum of two children's scores, with one division."""
    left, right = shrunk(left_grad, rules), shrunk(right_grad, rules)
    left_hess, right_hess = left_hess + rules.reg_lambda, right_hess + rules.reg_lambda
    return (left * left * right_hess + right * right * left_hess) / (left_hess * right_hess)


@inline_jit
def value_score(grad: float, hess: float, value: float, rules: SplitParams) -> float:
    """Twice the loss that any leaf value removes. At the Newton step this is `node_score`."""
    penalty = 2.0 * rules.reg_alpha * max(value, 0.0 - value)
    return 0.0 - value * (2.0 * grad + (hess + rules.reg_lambda) * value) - penalty


@inline_jit
def score_to_beat(score: float, rules: SplitParams) -> float:
    """What a pair of children must score above to replace a node of that score."""
    return score + max(max(score, 0.0 - score) * _ROUNDING, rules.min_gain * (1 - 1e-12))


@inline_jit
def is_legal(
    left_hess: float, right_hess: float, left_count: float, right_count: float, rules: SplitParams
) -> bool:
    """Whether both children are large enough."""
    surplus = min(left_hess, right_hess) - rules.min_sum_hessian
    if rules.min_count > 0:
        surplus = min(surplus, min(left_count, right_count) - rules.min_count)
    return surplus >= 0


@inline_jit
def beats(gain: float, column: int, feature: int, best: Record) -> bool:
    """Whether a candidate replaces the best so far. Ties go to the lower column."""
    is_earlier = column < best.column or (column == best.column and feature < best.feature)
    return bool(gain > best.gain or (gain > 0 and gain == best.gain and is_earlier))


@inline_jit
def category_key(residual: float, hess: float, rules: SplitParams) -> float:
    """What categories are sorted by: their shrunk step away from their node's own."""
    return residual / (hess + rules.reg_lambda)


@inline_jit
def number_goes_right(bin_: int, cut: int, missing_left: bool) -> bool:
    """Route an unsigned bin. To send missing values right, bin 0 wraps round to the top."""
    shift = unsigned(not missing_left)
    return bin_ - shift > unsigned(cut) - shift


@inline_jit
def category_goes_right(bin_: int, split: Record) -> bool:
    """Route a categorical bin."""
    return bool(
        split.right_bins[np.uint64(bin_) >> np.uint64(6)] >> np.uint64(bin_ & 63) & np.uint64(1)
    )


@inline_jit
def place_threshold(split: Record, edges: Floats, first_edge: int, is_exact: bool) -> float:
    """Move a numeric cut to the middle of the gap between the node's rows; return its value."""
    if split.cut == 0:  # missing against present
        return -np.inf
    low = edges[first_edge + split.cut - is_exact]
    middle = midpoint(low, edges[first_edge + split.last_cut])
    while split.cut < split.last_cut and edges[first_edge + split.cut] < middle:
        split.cut += 1
    return middle if is_exact else float(edges[first_edge + split.cut])


@inline_jit
def _flip(split: Record, bin_: int) -> None:
    split.right_bins[bin_ >> 6] ^= np.uint64(1) << np.uint64(bin_ & 63)


@inline_jit
def choose_sides(hess: Floats, order: Ints, split: Record) -> None:
    """Turn a cut in sorted order into a set of bins that go right.

    `hess` is by bin. Occupied bins are listed from `order[1]` on; `order[0]` says where they stop.
    Categories that the node has not seen go left: with the rare ones if it has any, and otherwise
    with most of its rows.
    """
    for word in range(len(split.right_bins)):
        split.right_bins[word] = 0
    lean = missing = hess[MISSING_BIN]
    if not split.missing_left:
        _flip(split, MISSING_BIN)
        lean = -missing
    for rank in range(1, order[0]):
        lean += hess[order[rank]] if rank <= split.cut else -hess[order[rank]]
        if rank > split.cut:
            _flip(split, order[rank])
    has_rare = hess[OTHER_BIN] > 0
    if category_goes_right(OTHER_BIN, split) if has_rare else lean < 0:
        for rank in range(1, order[0]):
            _flip(split, order[rank])
        _flip(split, MISSING_BIN)
    if missing == 0 and category_goes_right(MISSING_BIN, split):
        _flip(split, MISSING_BIN)
    split.missing_left = not category_goes_right(MISSING_BIN, split)
