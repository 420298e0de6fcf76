"""Learners whose terms all rows share: a line, and a monotone column's curve."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.errors import DataError
from slopewood.model.ensemble import NO_CATEGORIES, NODE, TERM, Ensemble, Tree, copy_records
from slopewood.tree.coordinate_descent import DescentParams
from slopewood.tree.interfaces import Rows
from slopewood.tree.monotone_spline import MonotoneSpline, solve_ramps

# On six smooth targets, 0 was best for sums and worst for products; 1 and above did not settle.
_CARRIED, _FIRST_LEFT = 0.8, 0.1


@dataclass(frozen=True)
class LinearParams:
    """How a line is fitted."""

    columns: Array
    is_clamped: Array  # by term
    signs: Floats  # by term
    reg_lambda: float
    reg_alpha: float
    is_standardised: bool  # whether the penalties are on slopes for each standard deviation
    rate: float | None  # if not the round's
    max_change: float


class LinearLearner:
    """Takes a step on each slope of one line for each output."""

    def __init__(self, rows: Rows, line: LinearParams, earlier: Ensemble) -> None:
        self._line = line
        self._terms, self._deviations = rows.open_line(line.columns, line.is_clamped)
        self._slopes = np.zeros((earlier.n_outputs, len(line.columns)))  # in the columns' units
        for index in np.flatnonzero(earlier.is_line).tolist():
            self._record(earlier.tree(index).terms, index % earlier.n_outputs)

    def _record(self, terms: Records, output: int) -> None:
        own = terms[np.isin(terms["column"], self._line.columns)]
        self._slopes[output, np.searchsorted(self._line.columns, own["column"])] += own["slope"]

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        line = self._line
        deviations = self._deviations
        trees = []
        units = np.ones(len(deviations)) if line.is_standardised else deviations
        with np.errstate(over="ignore"):  # an infinite penalty rightly keeps a slope at 0
            penalties = line.reg_lambda / units / units, line.reg_alpha / units
        rate = line.rate or rate
        for output, slopes in enumerate(self._slopes):
            descent = DescentParams(
                slopes * deviations, line.signs, *penalties, rate, line.max_change
            )
            steps = rows.descend(output, descent)
            terms = _with_slopes(self._terms, steps[1:], deviations)
            slopes += terms["slope"]
            trees.append(_line(steps[0], terms, rate))
        return trees


def _with_slopes(terms: Records, rises: Floats, runs: Floats) -> Records:
    terms = copy_records(terms)
    with np.errstate(over="ignore"):
        terms["slope"] = rises / runs
    for column in terms["column"][np.isinf(terms["slope"])]:
        raise DataError(f"the slope of column {column} overflowed; rescale it or the target.")
    return terms


def _line(intercept: float, terms: Records, rate: float) -> Tree:
    node = np.zeros(1, NODE)
    node["value"] = node["intercept"] = intercept
    node["size"] = len(terms)
    node["fills_missing"] = True
    return Tree(node, NO_CATEGORIES, terms, rate)


class SplineLearner:
    """Takes a Newton step on one monotone column's curve, for each output."""

    def __init__(
        self,
        curve: MonotoneSpline,
        ridge: float,
        max_change: Callable[[float], float],
        earlier: Ensemble,
    ) -> None:
        self._curve = curve
        self._ridge = ridge
        self._max_change = max_change
        self._widths = np.diff(curve.knots)
        self._terms = terms = np.zeros(len(self._widths), TERM)
        terms["column"] = curve.column
        terms["low"] = curve.knots[:-1]
        terms["high"] = curve.knots[1:]
        terms["centre"] = terms["low"] + curve.centres * self._widths
        self._slopes = np.zeros((earlier.n_outputs, len(terms)))
        self._shares = np.ones(earlier.n_outputs)  # of the best curve that the last round took
        shape = ["column", "low", "high"]
        for index in np.flatnonzero(earlier.is_line).tolist():
            old = earlier.tree(index).terms
            if len(old) == len(terms) and (old[shape] == terms[shape]).all():
                self._slopes[index % earlier.n_outputs] += old["slope"]
                self._shares[index % earlier.n_outputs] = earlier.rates[index] or 1.0

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        curve = self._curve
        size = len(self._widths)
        trees = []
        for output, slopes in enumerate(self._slopes):
            steps, scratch = np.zeros(size + 1), np.zeros((size + 2, size))
            sums = rows.ramp_sums(curve, output)
            heights = slopes * self._widths
            solve_ramps(sums, curve, heights, self._ridge, scratch, steps)
            # Trees that mend an interaction must add some of the main effect too. Leaving them a
            # little less than they took in the last round lets that grow, or else die away.
            best = heights + steps[:-1]
            taken = (heights.sum() / self._shares[output] - best.sum()) / (best.sum() or 1.0)
            left = min(max(_CARRIED * taken / rate, 0.0), 0.9) if round_ else _FIRST_LEFT
            self._shares[output] = 1.0 - left
            steps[:-1] -= left * best
            rises = np.append(steps[:-1], 0.0)
            intercept = steps[-1]
            feet = intercept + np.cumsum(rises) - rises - steps[:-1] @ curve.centres
            share = min(1.0, self._max_change(rate) / (np.abs(feet).max() or 1.0))
            feet[-1] = intercept
            rows.add_curve(curve, share * feet, share * rises, output)
            terms = _with_slopes(self._terms, share * steps[:-1], self._widths)
            slopes += terms["slope"]
            trees.append(_line(share * intercept, terms, 1.0 - left))
        return trees
