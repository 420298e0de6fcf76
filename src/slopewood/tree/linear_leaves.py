"""Linear leaves: which columns get slopes, and the ridge Newton step that finds them."""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import gil_kernel, internal_jit
from slopewood._runtime.parallel import TaskQueue, parallel
from slopewood.model.ensemble import NO_TERMS, TERM, copy_records
from slopewood.tree.leaf_values import LeafConstraints, smoothed

# The guard's ridge penalty is this many times the column's variance in the leaf, so it does not
# depend on the column's unit or origin. Together with clipping the inputs, it lowered RMSE by 3% on
# seven real tables, and kept the worst error within 1.11 times that of constant leaves.
_GUARD_RIDGE = 10.0
# A floor on a column's variance, in units of range² / rows. With equal Hessians the variance is at
# least 1/2 in those units, so the floor has no effect.
_MIN_VARIANCE = 1 / 16
_EPSILON = 2.0**-52
_NEGLIGIBLE_SLOPE = 1e-35
_ROUNDING = 1e-13
COUNT, HESS, GRAD, VECTORS = range(4)  # offsets within a leaf's moments


class Moments(NamedTuple):
    """For each leaf with p terms, sums over the rows that have all p values.

    From `starts[leaf]` on, `sums` holds the count, the sums of Hessians and of gradients, then p
    sums of grad * d, then the p by p sums of hess * d * d. Here d is a value minus its term's
    `centre`, the column's mean under the Hessians. Scratch space for the solver follows.
    """

    sums: Floats
    starts: Ints
    max_terms: int


class Ridge(NamedTuple):
    """How slopes are fitted."""

    linear_lambda: float
    is_guarded: bool
    # Whether a leaf's constant value becomes its intercept, as when it is no plain Newton step.
    keeps_values: bool


@gil_kernel
def _place_moments(nodes: Records, starts: Ints) -> int:
    max_terms = 0
    for index in range(len(nodes)):
        size = 0 if nodes[index].left else nodes[index].size
        starts[index + 1] = starts[index] + VECTORS + 2 * size * (size + 1)
        max_terms = max(max_terms, size)
    return max_terms


def new_moments(nodes: Records) -> Moments:
    """Zeroed moments for a tree whose terms are listed."""
    starts = np.zeros(len(nodes) + 1, np.int64)
    max_terms = _place_moments(nodes, starts)
    return Moments(np.zeros(starts[-1]), starts, max_terms)


@internal_jit
def move_to_means(terms: Records, sums: Floats, at: int) -> None:
    """Move each term's `centre` to its column's mean, and one leaf's moments with it.

    On entry, each term's `slope` holds the sum of hess * d.
    """
    size = len(terms)
    hess = sums[at + HESS]
    matrix = at + VECTORS + size
    for j in range(size if hess > 0 else 0):
        shift = terms[j].slope / hess
        terms[j].centre += shift
        sums[at + VECTORS + j] -= shift * sums[at + GRAD]
        for k in range(j + 1):
            sums[matrix + j * size + k] -= shift * terms[k].slope
            sums[matrix + k * size + j] = sums[matrix + j * size + k]
    for j in range(size):
        terms[j].slope = 0.0


@internal_jit
def merge_leaf(
    node: Record, at: int, terms: Records, sums: Floats, more_terms: Records, more: Floats
) -> None:
    """Add the moments of further rows, and centre them on the joint means (Chan et al., 1979)."""
    if node.left or more[at + COUNT] == 0:
        return
    leaf_terms = terms[node.first :]
    others = more_terms[node.first :]
    size = node.size
    hess = sums[at + HESS] + more[at + HESS]
    vector = at + VECTORS
    share = more[at + HESS] / hess if hess > 0 else 0.0
    for j in range(size if sums[at + COUNT] == 0 else 0):
        leaf_terms[j] = others[j]
    for j in range(size):
        gap = others[j].centre - leaf_terms[j].centre
        grad_shift = (1 - share) * more[at + GRAD] - share * sums[at + GRAD]
        sums[vector + j] += more[vector + j] + grad_shift * gap
        for k in range(size):
            cell = vector + size * (j + 1) + k
            gap_product = gap * (others[k].centre - leaf_terms[k].centre)
            sums[cell] += more[cell] + sums[at + HESS] * share * gap_product
    for j in range(size):
        term, other = leaf_terms[j], others[j]
        term.centre += share * (other.centre - term.centre)
        term.low, term.high = min(term.low, other.low), max(term.high, other.high)
    for total in range(at, vector):
        sums[total] += more[total]


@gil_kernel
def merge_moments(
    nodes: Records, starts: Ints, terms: Records, sums: Floats, more_terms: Records, more: Floats
) -> None:
    """Call `merge_leaf` for every leaf."""
    for index in range(len(nodes)):
        merge_leaf(nodes[index], starts[index], terms, sums, more_terms, more)


def list_terms(nodes: Records, has_slope: Array) -> Records:
    """Give each leaf a term for every distinct column on its path that may have a slope."""
    parents = np.zeros(len(nodes), np.int64)
    terms = np.zeros(_list_terms(nodes, has_slope, parents, NO_TERMS), TERM)
    return terms[: _list_terms(nodes, has_slope, parents, terms)]


@gil_kernel
def _list_terms(nodes: Records, has_slope: Array, parents: Ints, terms: Records) -> int:
    """List the terms and count them. If `terms` is empty, only return an upper bound."""
    n_terms = 0
    for index in range(len(nodes)):
        node = nodes[index]
        if node.left:
            parents[node.left] = parents[node.left + 1] = index
            continue
        node.first = n_terms
        above = index
        while above:
            above = parents[above]
            column = nodes[above].column
            is_new = has_slope[column]
            for j in range(node.first, min(n_terms, len(terms))):
                is_new &= terms[j].column != column
            if is_new and len(terms):
                terms[n_terms].column = column
            n_terms += is_new
        node.size = n_terms - node.first
    return n_terms


@internal_jit
def _eliminate(sums: Floats, vector: int, size: int, tolerance: float) -> bool:
    """Solve in place by Gauss-Jordan elimination. Returns False if the system is singular.

    The matrix, which follows the vector, is positive semi-definite with a unit diagonal, so it
    needs no pivoting and one tolerance suits any columns.
    """
    matrix = vector + size
    for j in range(size):
        pivot = sums[matrix + j * size + j]
        if not pivot > tolerance:
            return False
        for i in range(size):
            if i != j:
                factor = sums[matrix + i * size + j] / pivot
                for k in range(j, size):
                    sums[matrix + i * size + k] -= factor * sums[matrix + j * size + k]
                sums[vector + i] -= factor * sums[vector + j]
    for j in range(size):
        sums[vector + j] /= sums[matrix + j * size + j]
    return True


@internal_jit
def _standardise(sums: Floats, at: int, terms: Records, ridge: Ridge) -> None:
    """Add the ridge and scale the system to a unit diagonal. Each `slope` holds its scale."""
    size = len(terms)
    vector = at + VECTORS
    matrix = vector + size
    for j in range(size):
        diagonal = sums[matrix + j * size + j]
        if ridge.is_guarded:
            # Uneven Hessians can hide most of a column's range, over which the slope still applies.
            width = terms[j].high - terms[j].low
            diagonal = max(
                diagonal, width * width * sums[at + HESS] * _MIN_VARIANCE / sums[at + COUNT]
            )
            # A constant column gets no slope, and must not make the whole system singular.
            diagonal += _GUARD_RIDGE * diagonal / sums[at + HESS] if diagonal > 0 else 1.0
        diagonal += ridge.linear_lambda
        sums[matrix + j * size + j] = diagonal
        terms[j].slope = 1.0 / np.sqrt(diagonal)
    for j in range(size):
        sums[vector + j] *= terms[j].slope
        for k in range(size):
            cell = matrix + j * size + k
            sums[cell] = sums[cell] * terms[j].slope * terms[k].slope


@internal_jit
def _solve_with_signs(sums: Floats, at: int, terms: Records, signs: Floats) -> bool:
    """Solve a copy of the system, dropping the worst slope until none has the wrong sign."""
    size = len(terms)
    vector = at + VECTORS
    matrix = vector + size
    copy = vector + size * (size + 1)
    # The rounding error of a sum over n rows grows like sqrt(n).
    tolerance = (size + 1) * _EPSILON * np.sqrt(sums[at + COUNT])
    while True:
        for i in range(copy - vector):
            sums[copy + i] = sums[vector + i]
        if not _eliminate(sums, copy, size, tolerance):
            return False
        worst, max_violation = -1, 0.0
        for j in range(size):
            if sums[copy + j] * signs[terms[j].column] > max_violation:
                worst, max_violation = j, sums[copy + j] * signs[terms[j].column]
        if worst < 0:
            return True
        for j in range(size):
            sums[matrix + worst * size + j] = sums[matrix + j * size + worst] = j == worst
        sums[vector + worst] = 0.0


@internal_jit
def _keep_within(node: Record, terms: Records, low: float, high: float) -> None:
    """Shrink a leaf's slopes until its output is within bounds over its inputs' whole ranges."""
    node.intercept = min(max(node.intercept, low), high)
    rise = fall = 0.0
    for term in terms:
        ends = term.slope * (term.low - term.centre), term.slope * (term.high - term.centre)
        rise, fall = rise + max(ends[0], ends[1]), fall - min(ends[0], ends[1])
    share = min(1.0, (high - node.intercept) / rise if rise > 0 else 1.0)
    share = min(share, (node.intercept - low) / fall if fall > 0 else 1.0)
    for term in terms:
        term.slope *= share


@parallel
def _solve_leaf(
    index: int,
    thread: int,
    nodes: Records,
    all_terms: Records,
    moments: Moments,
    ridge: Ridge,
    constraints: LeafConstraints,
    bounds: Floats,
    rate: float,
) -> None:
    """Set a leaf's slopes and intercept, or leave its slopes at zero."""
    node = nodes[index]
    sums = moments.sums
    at = moments.starts[index]
    size = node.size
    hess = sums[at + HESS]
    if node.left or size == 0 or sums[at + COUNT] <= size or not hess > 0:
        return
    terms = all_terms[node.first : node.first + size]
    _standardise(sums, at, terms, ridge)
    is_solved = _solve_with_signs(sums, at, terms, constraints.signs)
    solution = at + VECTORS + size * (size + 1)
    for j in range(size):
        is_solved &= abs(sums[solution + j] * terms[j].slope) < np.inf
    low, high = -rate * constraints.max_step, rate * constraints.max_step
    if len(bounds):
        low, high = max(low, rate * bounds[index, 0]), min(high, rate * bounds[index, 1])
    is_bounded = low > -np.inf or high < np.inf
    for j in range(size):
        term = terms[j]
        slope = -sums[solution + j] * term.slope if is_solved else 0.0
        if not ridge.is_guarded and not is_bounded:
            term.low, term.high = -np.inf, np.inf
            slope = slope if abs(slope) > _NEGLIGIBLE_SLOPE else 0.0
        elif abs(slope) * (term.high - term.low) < _ROUNDING * abs(sums[at + GRAD]) / hess:
            slope = 0.0  # in a pure leaf the slope is rounding error, and would only cost time
        term.slope = rate * smoothed(slope, node.n_rows, 0.0, constraints)
    node.intercept = node.value if ridge.keeps_values else -rate * sums[at + GRAD] / hess
    if is_bounded:
        _keep_within(node, terms, low, high)


@gil_kernel
def _drop_flat_terms(nodes: Records, terms: Records) -> int:
    n_kept = 0
    for node in nodes:
        if node.left:
            continue
        first = n_kept
        for j in range(node.first, node.first + node.size):
            if terms[j].slope != 0:
                terms[n_kept] = terms[j]
                n_kept += 1
        node.size = n_kept - first
        if node.size:
            node.first = first
        else:
            node.first, node.intercept = 0, 0.0
    return n_kept


def solve_leaves(
    queue: TaskQueue,
    nodes: Records,
    terms: Records,
    moments: Moments,
    ridge: Ridge,
    constraints: LeafConstraints,
    bounds: Floats,
    rate: float,
) -> Records:
    """Fit every leaf, and return the terms whose slope is not 0.

    The moments are overwritten. `bounds` is empty if there are no constraints.
    """
    _solve_leaf(queue, len(nodes), nodes, terms, moments, ridge, constraints, bounds, rate)
    return copy_records(terms[: _drop_flat_terms(nodes, terms)])
