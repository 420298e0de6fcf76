"""The steps of explainable boosting: tiny trees on one term's cells, for eight bags at once.

Bags share the rows' cells, so each is one lane of a vector. Between two evaluations of the loss,
a row's gradient follows its Hessian times the change in its margin.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, Record, Records
from slopewood.growth.split import Rules, is_legal, leaf_value, node_score, pair_score
from slopewood.jit import rule, signed, step, unsigned
from slopewood.rng import uniform
from slopewood.simd import Vector, load, splat, store, total, unzip, where
from slopewood.spread import parallel

LANES = 8
NUMBERS, CATEGORIES, PAIR = range(3)
# Chosen by the held-out error on ten real tables, and on made-up ones with jumps and with noise.
_FREE_CUTS = 5
_TOLL = 4.0  # in units of the gain that noise gives a cut
_FAIR_LEAVES = 4.0  # noise gains as much from so many leaves as from the best of many cuts
_STRONG = 0.7  # a term with this share of the best one's gain takes its full step
_NO_GAIN = 1e-300
TERM = np.dtype(
    [
        ("kind", "i8"),
        ("height", "i8"),  # cells along the first column
        ("width", "i8"),  # and along the second, or 1
        ("first", "i8"),  # where its table begins
        ("sign", "f8"),  # 1 if it may only rise, -1 if only fall
    ]
)


class Terms(NamedTuple):
    """The terms of one stage. A task is one output of one set of bags."""

    records: Records
    cells: NDArray[np.uint16]  # (terms, rows)
    tables: Floats  # (tasks, all cells): the sum of the bags' values
    best_gains: Floats  # (tasks, lanes): of the last cycle's steps
    rules: Rules
    category_rules: Rules


class Work(NamedTuple):
    """Scratch space, by thread."""

    sums: Floats  # by cell: the bags' gradients, then their Hessians
    values: Floats  # by cell: the bags' last step
    change: Floats  # by row: the bags' change in margin during this round


class Plan(NamedTuple):
    """What a round does."""

    n_cycles: int  # through all terms
    rate: float
    key: int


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
def _step_numbers(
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
def _step_categories(term: Record, sums: Floats, values: Floats, rules: Rules) -> Vector:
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
def _step_pair(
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


@step
def _fill_sums(
    pairs: Floats,
    change: Floats,
    last_cells: NDArray[np.uint16],
    values: Floats,
    cells: NDArray[np.uint16],
    sums: Floats,
) -> None:
    """Give the rows the last step, and add up their derivatives by the next term's cells."""
    for row in range(len(cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[unsigned(row)]), LANES)
        store(change, LANES * row, moved)
        grad, hess = unzip(load(pairs, 2 * LANES * row, 16))
        at = 2 * LANES * signed(cells[unsigned(row)])
        store(sums, at, load(sums, at, LANES) + (grad + hess * moved))
        store(sums, at + LANES, load(sums, at + LANES, LANES) + hess)


@rule
def _clear(vectors: Floats, n_vectors: int) -> None:
    for i in range(n_vectors):
        store(vectors, LANES * i, splat(0.0, LANES))


@rule
def _noise(pairs: Floats) -> float:
    """The gain that a cut has, on average, if the gradients are nothing but noise."""
    squares = curvature = splat(0.0, LANES)
    for at in range(0, len(pairs), 2 * LANES):
        grad, hess = unzip(load(pairs, at, 16))
        squares += grad * grad
        curvature += hess
    return total(squares) / total(curvature)


@parallel
def take_steps(
    task: int, member: int, terms: Terms, plan: Plan, pairs: Floats, margins: Floats, work: Work
) -> None:
    """One round. `pairs` and `margins` are by task, then by row, then by lane."""
    sums, values, change = work.sums[member], work.values[member], work.change[member]
    table, margin = terms.tables[task], margins[task]
    toll = _TOLL * _noise(pairs[task])
    last_cells = terms.cells[0]
    _clear(change, len(last_cells))
    _clear(values, terms.records[0].height * terms.records[0].width)
    for cycle in range(plan.n_cycles):
        old_best = load(terms.best_gains[task], 0, LANES)
        best = splat(_NO_GAIN, LANES)
        for index in range(len(terms.records)):
            term = terms.records[index]
            draw = 3 * ((task * plan.n_cycles + cycle) * len(terms.records) + index)
            n_cells = term.height * term.width
            _clear(sums, 2 * n_cells + 2)
            _fill_sums(pairs[task], change, last_cells, values, terms.cells[index], sums)
            if term.kind == NUMBERS:
                gain = _step_numbers(term, sums, values, terms.rules, plan.key, draw, toll)
            elif term.kind == CATEGORIES:
                gain = _step_categories(term, sums, values, terms.category_rules)
            else:
                gain = _step_pair(term, sums, values, terms.rules, plan.key, draw, toll)
            best = max(best, gain)
            # Weak terms move slowly, so that they learn little noise while strong ones finish.
            pace = min(gain / max(best, old_best) / _STRONG, 1.0)
            for cell in range(n_cells):
                value = plan.rate * pace * pace * load(values, LANES * cell, LANES)
                store(values, LANES * cell, value)
                table[unsigned(term.first + cell)] += total(value)
            last_cells = terms.cells[index]
        store(terms.best_gains[task], 0, best)
    for row in range(len(last_cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[row]), LANES)
        store(margin, LANES * row, load(margin, LANES * row, LANES) + moved)
