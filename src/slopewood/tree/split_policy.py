"""What a split search decides besides the gain, written once for the CPU and the GPU.

That is the gain under constraints, the order of categories, random thresholds, the side for missing
and unseen values, and where a threshold lies. A back end only chooses how to walk its histograms.
All sums here are quantized, so a positive sum of Hessians means that there are rows.

An `order` lists a categorical feature's occupied bins from `order[1]` on, and `order[0]` is where
the list stops. In that order, a categorical feature is scanned like a numeric one (Fisher, 1958).
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit, signed, unsigned
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import where
from slopewood.data.bin_edges import midpoint
from slopewood.data.binning import MISSING_BIN, OTHER_BIN
from slopewood.tree.leaf_values import (
    Bounds,
    LeafConstraints,
    child_bounds,
    constrained_value,
    required_sign,
    root_bounds,
)
from slopewood.tree.split_gain import (
    SplitParams,
    children_score,
    leaf_value,
    node_score,
    value_score,
)

# What is recorded about a searched node, for its children's bounds.
_GRAD, _HESS, _N_ROWS, _VALUE, _LOW, _HIGH, STATE_SIZE = range(7)
# A node takes a multiple of this many random numbers. Changing it would change every seed's trees.
_DRAW_ALIGNMENT = 8


class TreeBounds(NamedTuple):
    """The constraints on the growing tree, and what is needed to pass bounds down it."""

    constraints: LeafConstraints  # in quantized units
    is_active: bool
    nodes: Records
    parents: Array
    states: Floats  # (nodes, outputs, STATE_SIZE)


class NodeSums(NamedTuple):
    """The totals of one output in a node that is being searched."""

    node: int
    output: int
    grad: float
    hess: float
    n_rows: int


class Unsplit(NamedTuple):
    """What a node's candidate splits are compared with, and constrained by."""

    score: float
    bounds: Bounds
    rows_per_hess: float  # estimates a child's number of rows, for path smoothing


class CategorySums(NamedTuple):
    """Scratch space for sorting a feature's categories. The arrays are indexed by bin."""

    residuals: Floats  # `category_residual` for one output, summed over the nodes
    hessians: Floats
    keys: Floats
    n_bins: int
    n_outputs: int


class CumulativeHessians(NamedTuple):
    """One feature's running sums of Hessians over its bins, in the nodes that share a split."""

    sums: Floats  # a node's sum up to a bin is at `start + offset + bin * step`
    starts: Ints | tuple[int]
    offset: int
    step: int
    n_bins: int


@inline_jit
def _node_bounds(tree: TreeBounds, sums: NodeSums, params: SplitParams) -> Bounds:
    """A node's bounds, from its sums and its parent's recorded state."""
    constraints, step = tree.constraints, leaf_value(sums.grad, sums.hess, params)
    if sums.node == 0:
        return root_bounds(step, constraints)
    parent = tree.nodes[tree.parents[sums.node]]
    state = tree.states[tree.parents[sums.node], sums.output]
    bounds, n_rows = (state[_VALUE], state[_LOW], state[_HIGH]), float(sums.n_rows)
    sibling_step = leaf_value(state[_GRAD] - sums.grad, state[_HESS] - sums.hess, params)
    sibling = constrained_value(sibling_step, state[_N_ROWS] - n_rows, bounds, constraints)
    side = required_sign(parent, constraints) * (1 if sums.node > parent.left else -1)
    return child_bounds(constrained_value(step, n_rows, bounds, constraints), sibling, side, bounds)


@inline_jit
def score_unsplit(tree: TreeBounds, sums: NodeSums, params: SplitParams, records: bool) -> Unsplit:
    """Score a node as a leaf. Of all searches of a node, exactly one must set `records`."""
    grad, hess, n_rows = sums.grad, sums.hess, float(sums.n_rows)
    if not tree.is_active:
        return Unsplit(node_score(grad, hess, params), (0.0, 0.0, 0.0), 0.0)
    bounds = _node_bounds(tree, sums, params)
    if records:
        state = tree.states[sums.node, sums.output]
        state[_GRAD], state[_HESS], state[_N_ROWS] = grad, hess, n_rows
        state[_VALUE], state[_LOW], state[_HIGH] = bounds
    value = constrained_value(leaf_value(grad, hess, params), n_rows, bounds, tree.constraints)
    return Unsplit(value_score(grad, hess, value, params), bounds, n_rows / hess)


@inline_jit
def score_split(
    tree: TreeBounds,
    node: Unsplit,
    left: tuple[float, float],
    right: tuple[float, float],
    bin_threshold: int,
    sign: float,
    params: SplitParams,
) -> float:
    """The score of two children, each given as (gradient, Hessian). This also takes vectors.

    `sign` is the feature's monotone constraint. A split that breaks it scores the same as no split.
    """
    (left_grad, left_hess), (right_grad, right_hess) = left, right
    if not tree.is_active:
        return children_score(left_grad, left_hess, right_grad, right_hess, params)
    low, high = leaf_value(left_grad, left_hess, params), leaf_value(right_grad, right_hess, params)
    low = constrained_value(low, left_hess * node.rows_per_hess, node.bounds, tree.constraints)
    high = constrained_value(high, right_hess * node.rows_per_hess, node.bounds, tree.constraints)
    score = value_score(left_grad, left_hess, low, params)
    score += value_score(right_grad, right_hess, high, params)
    # The first threshold separates only the missing values, which have no place in the order.
    sign = sign * (0.0 if bin_threshold == MISSING_BIN else 1.0)
    return where(sign * (high - low) >= 0.0, score, node.score)


@inline_jit
def category_residual(grad: float, hess: float, node_grad: float, node_hess: float) -> float:
    """What is left of a category's gradient after its node's unpenalised Newton step."""
    return grad - hess * node_grad / node_hess


@inline_jit
def _category_key(sums: CategorySums, bin_: int, params: SplitParams) -> float:
    """A category that is too light for its step to be trusted sorts as if it were average."""
    hess = sums.hessians[bin_]
    if hess < params.min_category_hessian:
        return 0.0
    return sums.residuals[bin_] / (hess + params.reg_lambda)


@inline_jit
def update_category_keys(
    sums: CategorySums, best: float, params: SplitParams, thread: int, n_threads: int
) -> float:
    """Set the keys that categories are sorted by: their shrunk steps away from the node's step.

    Call this for each output in turn, with `best` -1 at first and then the last result. The keys
    come from the output in which the categories differ most. Each thread sets a part of them.
    """
    dispersion = 0.0
    for bin_ in range(1, sums.n_bins if sums.n_outputs > 1 else 1):
        if sums.hessians[bin_] > 0:
            dispersion += _category_key(sums, bin_, params) * sums.residuals[bin_]
    for bin_ in range(1 + thread, sums.n_bins if dispersion > best else 1, n_threads):
        sums.keys[bin_] = _category_key(sums, bin_, params)
    return max(dispersion, best)


@inline_jit
def _hess_up_to(hessians: CumulativeHessians, bin_: int) -> float:
    total = 0.0
    for start in hessians.starts:
        total += hessians.sums[unsigned(start + hessians.offset + bin_ * hessians.step)]
    return total


@inline_jit
def draw_number(node: int, position: int, n_positions: int) -> int:
    """Which of a tree's random numbers belongs to a node and a feature.

    `position` is the feature's place among the `n_positions` features in the CPU's histograms.
    """
    return node * -(-n_positions // _DRAW_ALIGNMENT) * _DRAW_ALIGNMENT + position


@inline_jit
def random_threshold(
    low: int, high: int, is_categorical: bool, order: Ints, key: int, number: int
) -> int:
    """For extra trees, draw uniformly among the bin thresholds that have rows on both sides.

    `low` and `high` are the first and the last bin with rows.
    """
    if is_categorical:
        low, high = min(low, 1), order[0] - 1
    return int(low + uniform(key ^ 1, number) * (high - low)) if low < high else 0


@inline_jit
def number_goes_right(bin_: int, bin_threshold: int, missing_left: bool) -> bool:
    """Route an unsigned bin. To send missing values right, bin 0 wraps around to the top."""
    shift = unsigned(not missing_left)
    return bin_ - shift > unsigned(bin_threshold) - shift


@inline_jit
def category_goes_right(bin_: int, split: Record) -> bool:
    """Route a categorical bin."""
    return bool(
        split.right_bins[np.uint64(bin_) >> np.uint64(6)] >> np.uint64(bin_ & 63) & np.uint64(1)
    )


@inline_jit
def _flip(split: Record, bin_: int) -> None:
    split.right_bins[bin_ >> 6] ^= np.uint64(1) << np.uint64(bin_ & 63)


@inline_jit
def finish_numeric_split(split: Record, hessians: CumulativeHessians) -> None:
    """Find the empty bins after the threshold, and the default side for missing values.

    If the node has no missing values, later ones go to the child with the larger sum of Hessians.
    """
    end, last = signed(split.bin_threshold), hessians.n_bins - 1
    left_hess = _hess_up_to(hessians, end)
    while end < last and _hess_up_to(hessians, end + 1) == left_hess:
        end += 1
    split.gap_end = end
    if _hess_up_to(hessians, MISSING_BIN) == 0:
        split.missing_left = 2 * left_hess >= _hess_up_to(hessians, last)


@inline_jit
def finish_categorical_split(split: Record, hessians: CumulativeHessians, order: Ints) -> None:
    """Turn a threshold in sorted order into the set of bins that go right.

    Categories that the node has not seen go left. The sides are swapped so that those join the rare
    categories if the node has any, and otherwise the child with the larger sum of Hessians.
    """
    for word in range(len(split.right_bins)):
        split.right_bins[word] = 0
    left_excess = missing_hess = _hess_up_to(hessians, MISSING_BIN)
    if not split.missing_left:
        _flip(split, MISSING_BIN)
        left_excess = -missing_hess
    for rank in range(1, order[0]):
        hess = _hess_up_to(hessians, order[rank]) - _hess_up_to(hessians, order[rank] - 1)
        left_excess += hess if rank <= split.bin_threshold else -hess
        if rank > split.bin_threshold:
            _flip(split, order[rank])
    has_rare = _hess_up_to(hessians, OTHER_BIN) > missing_hess
    if category_goes_right(OTHER_BIN, split) if has_rare else left_excess < 0:
        for rank in range(1, order[0]):
            _flip(split, order[rank])
        _flip(split, MISSING_BIN)
    if missing_hess == 0 and category_goes_right(MISSING_BIN, split):
        _flip(split, MISSING_BIN)
    split.missing_left = not category_goes_right(MISSING_BIN, split)


@inline_jit
def place_threshold(split: Record, edges: Floats, first_edge: int, is_exact: bool) -> float:
    """Move a numeric threshold to the middle of the gap between the rows, and return its value."""
    if split.bin_threshold == MISSING_BIN:  # the split separates missing values from all others
        return -np.inf
    low = edges[first_edge + split.bin_threshold - is_exact]
    middle = midpoint(low, edges[first_edge + split.gap_end])
    while split.bin_threshold < split.gap_end and edges[first_edge + split.bin_threshold] < middle:
        split.bin_threshold += 1
    return middle if is_exact else float(edges[first_edge + split.bin_threshold])
