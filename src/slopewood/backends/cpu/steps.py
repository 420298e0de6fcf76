"""A round of explainable boosting: steps through all terms, for eight bags at once.

Between two evaluations of the loss, a row's gradient follows its Hessian times the change in its
margin.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, Records
from slopewood.backends.cpu.stumps import LANES, step_categories, step_numbers, step_pair
from slopewood.growth.split import Rules
from slopewood.jit import rule, signed, step, unsigned
from slopewood.simd import load, splat, store, total, unzip, vector
from slopewood.spread import parallel

NUMBERS, CATEGORIES, PAIR = range(3)
# Chosen by the held-out error on ten real tables, and on made-up ones with jumps and with noise.
_TOLL = 4.0  # in units of the gain that noise gives a cut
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
    scales: Floats  # (tasks, 2): powers of two that bring gradients and Hessians near 1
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
def _rescale(pairs: Floats, grad_scale: float, hess_scale: float) -> None:
    """Gains are squares, which would overflow or vanish for a target in an extreme unit."""
    factors = vector((grad_scale, hess_scale, grad_scale, hess_scale))
    for at in range(0, len(pairs), 4):
        store(pairs, at, factors * load(pairs, at, 4))


@rule
def _rescaled(rules: Rules, grad_scale: float, hess_scale: float) -> Rules:
    penalties = rules.reg_lambda * hess_scale, rules.reg_alpha * grad_scale
    return Rules(penalties[0], penalties[1], rules.least_hess * hess_scale, 0.0, 0.0)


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
    grad_scale, hess_scale = terms.scales[task, 0], terms.scales[task, 1]
    _rescale(pairs[task], grad_scale, hess_scale)
    rules = _rescaled(terms.rules, grad_scale, hess_scale)
    category_rules = _rescaled(terms.category_rules, grad_scale, hess_scale)
    unit = hess_scale / grad_scale  # of the steps, in margins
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
                gain = step_numbers(term, sums, values, rules, plan.key, draw, toll)
            elif term.kind == CATEGORIES:
                gain = step_categories(term, sums, values, category_rules)
            else:
                gain = step_pair(term, sums, values, rules, plan.key, draw, toll)
            best = max(best, gain)
            # Weak terms move slowly, so that they learn little noise while strong ones finish.
            pace = min(gain / max(best, old_best) / _STRONG, 1.0)
            for cell in range(n_cells):
                value = plan.rate * pace * pace * load(values, LANES * cell, LANES)
                store(values, LANES * cell, value)
                table[unsigned(term.first + cell)] += unit * total(value)
            last_cells = terms.cells[index]
        store(terms.best_gains[task], 0, best)
    for row in range(len(last_cells)):
        moved = load(change, LANES * row, LANES)
        moved += load(values, LANES * signed(last_cells[row]), LANES)
        store(margin, LANES * row, load(margin, LANES * row, LANES) + unit * moved)
