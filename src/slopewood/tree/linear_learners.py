"""Learners whose terms apply to all rows: a linear model, and a monotone column's spline.

Each step is stored as a tree with a single linear leaf.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.errors import DataError
from slopewood.model.ensemble import NO_CATEGORIES, NODE, TERM, Ensemble, Tree, copy_records
from slopewood.tree.coordinate_descent import DescentParams
from slopewood.tree.interfaces import LinearSolver, SplineOps
from slopewood.tree.monotone_spline import MonotoneSpline, solve_spline

# A spline leaves a share of its best step to the trees; see `SplineLearner._share_for_trees`.
# On six smooth targets, a carry-over of 0 was best for additive targets and worst for products,
# and 1 or more did not converge.
_CARRY_OVER = 0.8
_FIRST_TREE_SHARE = 0.1
_MAX_TREE_SHARE = 0.9


@dataclass(frozen=True)
class LinearParams:
    """How a linear model is fitted."""

    columns: Array
    is_clamped: Array  # by term: whether its input is clipped to the training range
    signs: Floats  # by term
    reg_lambda: float
    reg_alpha: float
    is_standardised: bool  # whether the penalties apply to the slopes of standardised columns
    rate: float | None  # None means the round's learning rate
    max_change: float


class LinearLearner:
    """Takes one pass of coordinate descent for each output."""

    def __init__(self, solver: LinearSolver, params: LinearParams, earlier: Ensemble) -> None:
        self._solver = solver
        self._params = params
        units = np.ones(len(params.columns)) if params.is_standardised else solver.deviations
        with np.errstate(over="ignore"):  # an infinite penalty correctly keeps a slope at 0
            self._penalties = params.reg_lambda / units / units, params.reg_alpha / units
        self._slopes = np.zeros((earlier.n_outputs, len(params.columns)))  # in the columns' units
        for index in np.flatnonzero(earlier.is_line).tolist():
            terms = earlier.tree(index).terms
            terms = terms[np.isin(terms["column"], params.columns)]
            positions = np.searchsorted(params.columns, terms["column"])
            self._slopes[index % earlier.n_outputs, positions] += terms["slope"]

    def learn(self, round_: int, rate: float) -> list[Tree]:
        params = self._params
        deviations = self._solver.deviations
        rate = params.rate or rate
        trees = []
        for output, slopes in enumerate(self._slopes):
            descent = DescentParams(
                slopes * deviations, params.signs, *self._penalties, rate, params.max_change
            )
            steps = self._solver.descend(output, descent)
            terms = _with_slopes(self._solver.terms, steps[1:], deviations)
            slopes += terms["slope"]
            trees.append(_linear_tree(steps[0], terms, rate))
        return trees


class SplineLearner:
    """Takes a Newton step on one monotone column's spline, for each output."""

    def __init__(
        self,
        backend: SplineOps,
        spline: MonotoneSpline,
        ridge: float,
        max_change: Callable[[float], float],
        earlier: Ensemble,
    ) -> None:
        self._backend = backend
        self._spline = spline
        self._ridge = ridge
        self._max_change = max_change
        self._widths = np.diff(spline.knots)
        self._terms = terms = np.zeros(len(self._widths), TERM)
        terms["column"] = spline.column
        terms["low"] = spline.knots[:-1]
        terms["high"] = spline.knots[1:]
        terms["centre"] = terms["low"] + spline.centres * self._widths
        self._slopes = np.zeros((earlier.n_outputs, len(terms)))
        # By output: the share of the best spline that the last round took.
        self._last_shares = np.ones(earlier.n_outputs)
        identity = ["column", "low", "high"]
        for index in np.flatnonzero(earlier.is_line).tolist():
            old = earlier.tree(index).terms
            if len(old) == len(terms) and (old[identity] == terms[identity]).all():
                self._slopes[index % earlier.n_outputs] += old["slope"]
                self._last_shares[index % earlier.n_outputs] = earlier.rates[index] or 1.0

    def _share_for_trees(self, heights: Floats, best: Floats, output: int, rate: float) -> float:
        """The share of the best spline to leave unfitted.

        Monotone trees cannot fit an interaction without adding some of the main effect too. So the
        spline leaves them a little less than they added in the last round. That share grows if the
        trees need it, and decays to zero otherwise.
        """
        taken = (heights.sum() / self._last_shares[output] - best.sum()) / (best.sum() or 1.0)
        return min(max(_CARRY_OVER * taken / rate, 0.0), _MAX_TREE_SHARE)

    def learn(self, round_: int, rate: float) -> list[Tree]:
        spline = self._spline
        size = len(self._widths)
        trees = []
        for output, slopes in enumerate(self._slopes):
            steps, scratch = np.zeros(size + 1), np.zeros((size + 2, size))
            sums = self._backend.spline_sums(spline, output)
            heights = slopes * self._widths
            solve_spline(sums, spline, heights, self._ridge, scratch, steps)
            best = heights + steps[:-1]
            tree_share = _FIRST_TREE_SHARE
            if round_:
                tree_share = self._share_for_trees(heights, best, output, rate)
            self._last_shares[output] = 1.0 - tree_share
            steps[:-1] -= tree_share * best
            increments = np.append(steps[:-1], 0.0)
            intercept = steps[-1]
            offsets = intercept + np.cumsum(increments) - increments - steps[:-1] @ spline.centres
            damping = min(1.0, self._max_change(rate) / (np.abs(offsets).max() or 1.0))
            offsets[-1] = intercept
            self._backend.add_spline(spline, damping * offsets, damping * increments, output)
            terms = _with_slopes(self._terms, damping * steps[:-1], self._widths)
            slopes += terms["slope"]
            trees.append(_linear_tree(damping * intercept, terms, 1.0 - tree_share))
        return trees


def _with_slopes(terms: Records, increments: Floats, widths: Floats) -> Records:
    terms = copy_records(terms)
    with np.errstate(over="ignore"):
        terms["slope"] = increments / widths
    for column in terms["column"][np.isinf(terms["slope"])]:
        raise DataError(f"the slope of column {column} overflowed; rescale it or the target.")
    return terms


def _linear_tree(intercept: float, terms: Records, rate: float) -> Tree:
    node = np.zeros(1, NODE)
    node["value"] = node["intercept"] = intercept
    node["size"] = len(terms)
    node["fills_missing"] = True
    return Tree(node, NO_CATEGORIES, terms, rate)
