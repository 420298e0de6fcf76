"""The tiny tree that one step of explainable boosting grows on a term's cells.

Bags share the rows' cells, so each of eight is one lane of a vector.
"""

from typing import NamedTuple

from slopewood.arrays import Floats, Record
from slopewood.growth.split import Rules, is_legal, leaf_value, node_score, pair_score
from slopewood.jit import rule, signed, step
from slopewood.rng import uniform
from slopewood.simd import Vector, load, splat, store, where

LANES = 8
# Chosen by the held-out error on ten real tables, and on made-up ones with jumps and with noise.
_FREE_CUTS = 5
_FAIR_LEAVES = 4.0  # noise gains as much from so many leaves as from the best of many cuts


class _Cuts(NamedTuple):
    """A few evenly spaced cuts from a random start are free, and the others pay a toll.

    Shapes then come out smooth, except where the rows give clear evidence of a jump.
    """

    first: int
    first_free: int
    stride: int
    toll: float


class _Stump(NamedTuple):
    """By lane: cells before `cut` get `low`, and the others `high`."""

    score: Vector
    cut: Vector
    low: Vector
    high: Vector


@rule
def _sums(sums: Floats, cell: int) -> tuple[Vector, Vector]:
    return load(sums, 2 * LANES * cell, LANES), load(sums, 2 * LANES * cell + LANES, LANES)


@rule
def _accumulate(sums: Floats, cell: int, earlier: int) -> None:
    both = load(sums, 2 * LANES * cell, 16) + load(sums, 2 * LANES * earlier, 16)
    store(sums, 2 * LANES * cell, both)


@rule
def _leaf(grad: Vector, hess: Vector, rules: Rules) -> tuple[Vector, Vector]:
    """The score and value of a leaf, which are 0 if it is too light."""
    is_heavy = hess >= rules.least_hess
    score = where(is_heavy, node_score(grad, hess, rules), 0.0)
    return score, where(is_heavy, leaf_value(grad, hess, rules), 0.0)


@rule
def _cuts(first: int, n_cells: int, key: int, draw: int, toll: float) -> _Cuts:
    stride = max((n_cells - first) // _FREE_CUTS, 1)
    return _Cuts(signed(first), first + int(stride * uniform(key, draw)), stride, toll)


@rule
def _between(sums: Floats, cell: int, earlier: int) -> tuple[Vector, Vector]:
    grad, hess = _sums(sums, cell)
    less_grad, less_hess = _sums(sums, earlier)
    return grad - less_grad, hess - less_hess


@step
def _best_stump(
    sums: Floats,
    line: tuple[int, int, int],
    less: tuple[int, int],
    cuts: _Cuts,
    sign: float,
    rules: Rules,
) -> _Stump:
    """Search the running sums at `start + cell * pitch`, less those of another such line."""
    start, pitch, n_cells = line
    last = n_cells - 1
    grad, hess = _between(sums, start + last * pitch, less[0] + last * less[1])
    best = _leaf(grad, hess, rules)[0]
    best_cut = best_grad = best_hess = splat(0.0, LANES)
    free = cuts.first_free
    for cut in range(cuts.first, n_cells):
        low_grad, low_hess = _between(
            sums, start + (cut - 1) * pitch, less[0] + (cut - 1) * less[1]
        )
        high_grad, high_hess = grad - low_grad, hess - low_hess
        score = pair_score(low_grad, low_hess, high_grad, high_hess, rules)
        if cut == free:
            free += cuts.stride
        else:
            score -= cuts.toll
        is_better = (score > best) & is_legal(low_hess, high_hess, low_hess, high_hess, rules)
        if sign:
            rise = leaf_value(high_grad, high_hess, rules) - leaf_value(low_grad, low_hess, rules)
            is_better = is_better & (sign * rise >= 0.0)
        best = where(is_better, score, best)
        best_cut = where(is_better, float(cut), best_cut)
        best_grad = where(is_better, low_grad, best_grad)
        best_hess = where(is_better, low_hess, best_hess)
    high = _leaf(grad - best_grad, hess - best_hess, rules)[1]
    return _Stump(best, best_cut, _leaf(best_grad, best_hess, rules)[1], high)


@rule
def _value(stump: _Stump, cell: int) -> Vector:
    return where(stump.cut > float(cell), stump.low, stump.high)


@rule
def _chosen(mask: Vector, new: _Stump, old: _Stump) -> _Stump:
    return _Stump(
        where(mask, new.score, old.score),
        where(mask, new.cut, old.cut),
        where(mask, new.low, old.low),
        where(mask, new.high, old.high),
    )


@step
def step_numbers(
    term: Record, sums: Floats, values: Floats, rules: Rules, key: int, draw: int, toll: float
) -> Vector:
    """One cut, and a leaf for the missing values in cell 0."""
    n_cells = term.height
    missing_score, missing_value = _leaf(*_sums(sums, 0), rules)
    for cell in range(1, n_cells):
        _accumulate(sums, cell, cell - 1)
    zero = signed(0)
    cuts = _cuts(2, n_cells, key, draw, toll)
    stump = _best_stump(sums, (zero, signed(1), n_cells), (zero, zero), cuts, term.sign, rules)
    store(values, 0, missing_value)
    for cell in range(1, n_cells):
        store(values, LANES * cell, _value(stump, cell))
    return stump.score + missing_score


@step
def step_categories(term: Record, sums: Floats, values: Floats, rules: Rules) -> Vector:
    """A leaf for each category. The gain is made comparable with that of a single cut."""
    score = freedom = splat(0.0, LANES)
    for cell in range(term.height):
        grad, hess = _sums(sums, cell)
        own, value = _leaf(grad, hess, rules)
        store(values, LANES * cell, value)
        score += own
        freedom += hess / (hess + rules.reg_lambda)
    return score / max(freedom / _FAIR_LEAVES, 1.0)


@step
def step_pair(
    term: Record, sums: Floats, values: Floats, rules: Rules, key: int, draw: int, toll: float
) -> Vector:
    """A cut of one column, and on each side of it a cut of the other."""
    height, width, zero = term.height, term.width, signed(0)
    for row in range(height):
        for cell in range(row * width + 1, (row + 1) * width):
            _accumulate(sums, cell, cell - 1)
    for cell in range(width, height * width):
        _accumulate(sums, cell, cell - width)
    n_outer, outer_pitch, n_inner, pitch = height, width, width, signed(1)
    if uniform(key, draw + 2) < 0.5:
        n_outer, outer_pitch, n_inner, pitch = width, signed(1), height, width
    nothing = height * width, zero  # the cell after the last is empty
    last_line = (n_outer - 1) * outer_pitch, pitch, n_inner
    cuts = _cuts(1, n_inner, key, draw + 1, toll)
    best = best_cut = splat(0.0, LANES)
    best_low = best_high = _Stump(best, best, best, best)
    outer_cuts = _cuts(1, n_outer, key, draw, toll)
    for cut in range(1, n_outer):
        start = (cut - 1) * outer_pitch
        low = _best_stump(sums, (start, pitch, n_inner), nothing, cuts, 0.0, rules)
        high = _best_stump(sums, last_line, (start, pitch), cuts, 0.0, rules)
        is_free = (cut - outer_cuts.first_free) % outer_cuts.stride == 0
        score = low.score + high.score - (0.0 if is_free else toll)
        is_better = score > best
        best = where(is_better, score, best)
        best_cut = where(is_better, float(cut), best_cut)
        best_low = _chosen(is_better, low, best_low)
        best_high = _chosen(is_better, high, best_high)
    for outer in range(n_outer):
        stump = _chosen(best_cut > float(outer), best_low, best_high)
        for inner in range(n_inner):
            store(values, LANES * (outer * outer_pitch + inner * pitch), _value(stump, inner))
    return best
