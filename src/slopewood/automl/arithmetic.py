"""Candidate features from arithmetic on two or three numeric columns.

All pairs of the strongest columns are candidates. Thousands of other combinations are screened: one
becomes a candidate only if a range of its values explains what a pilot fit got wrong.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, combinations
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.jit import kernel, unsigned
from slopewood._runtime.parallel import TaskQueue, map_tasks
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.data.table import Table
from slopewood.data.transforms import derive
from slopewood.model.schema import ARITHMETIC, ColumnKind, DerivedFeature, Operation

# A divisor with both signs comes arbitrarily near 0, so its floor is this quantile of its sizes.
_SIGNED_FLOOR_LEVEL = 0.02
_N_EDGES, _PROBES_PER_EDGE = 16, 3  # a candidate's bin edges are quantiles of a few rows
_N_PROBED = 50  # so many rows usually show that a column has more than two values
_MAX_OUTPUTS = 4  # only the outputs with the largest gradients are screened
# For one useless candidate, noise gives the best range a gain above this about one time in ten.
_NOISE_GAIN = 9.0
_N_PAIRS, _N_TRIPLES = 50, 30  # the most that pass the screen
_N_EXTENDED = 24  # the pairs that are tried with each third column
_TRIPLE_ADVANTAGE = 1.2  # a triple must gain this many times as much as its pair
# Without a limit, the best features would all be small variations of one column.
_FEATURES_PER_COLUMN, _EXTENDED_PER_COLUMN = 8, 4


@kernel
def _find_gains(
    values: Array, edges: Array, moments: Floats, bins: Array, sums: Floats, gains: Floats
) -> None:
    """For each row of `values`, the largest gain from splitting a range of bins from the others.

    `moments` (outputs, rows, 2) holds each gradient and its variance, so a gain is a squared
    z-score. Missing values take no part. `bins` and `sums` are scratch space.
    """
    for candidate in range(len(values)):
        cells = values[candidate]
        for row in range(len(bins)):
            bins[row] = cells[row] == cells[row]
        for edge in edges[candidate]:
            for row in range(len(bins)):
                bins[row] += cells[row] >= edge
        for output in range(len(moments)):
            for bin_ in range(len(sums)):
                sums[bin_, 0] = sums[bin_, 1] = 0.0
            for row in range(len(bins)):
                sums[unsigned(bins[row]), 0] += moments[output, row, 0]
                sums[unsigned(bins[row]), 1] += moments[output, row, 1]
            sums[0, 0] = sums[0, 1] = 0.0
            for bin_ in range(1, len(sums)):
                sums[bin_, 0] += sums[bin_ - 1, 0]
                sums[bin_, 1] += sums[bin_ - 1, 1]
            for last in range(1, len(sums) if sums[-1, 1] > 0 else 0):
                for first in range(last):
                    share = (sums[last, 1] - sums[first, 1]) / sums[-1, 1]
                    excess = sums[last, 0] - sums[first, 0] - share * sums[-1, 0]
                    variance = share * (1 - share) * sums[-1, 1]
                    if 1e-9 < share < 1 - 1e-9:
                        gains[candidate] = max(gains[candidate], excess * excess / variance)


def range_gains(values: Floats, moments: Floats) -> Floats:
    """The gain of each candidate, whose `values` are (candidates, rows)."""
    # Rounding makes equal the results that differ only by the error of their arithmetic.
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32, order="C")
    n_probes, n_rows = _N_EDGES * _PROBES_PER_EDGE, values.shape[1]
    probes = np.sort(rounded[:, np.arange(n_probes) * n_rows // n_probes])
    edges = np.ascontiguousarray(probes[:, _PROBES_PER_EDGE // 2 :: _PROBES_PER_EDGE])
    bins, sums = np.empty(n_rows, np.uint8), np.empty((_N_EDGES + 2, 2))
    _find_gains(rounded, edges, moments, bins, sums, gains := np.zeros(len(values)))
    return gains


def with_variances(grad: Floats, hess: Floats) -> Floats:
    """The `moments` for `range_gains`, from derivatives that are (outputs, rows).

    A Hessian underrates the variance of an outlier, and a squared gradient that of a rare class's
    other rows. Their mean is safe from both.
    """
    grad = grad / (np.abs(grad).max() or 1.0)
    kept = np.argsort(-(grad**2).sum(axis=1), kind="stable")[:_MAX_OUTPUTS]
    grad, hess = grad[kept], hess[kept] / hess[kept].sum(axis=1, keepdims=True).clip(1e-300)
    return np.dstack([grad, (grad**2 + hess * (grad**2).sum(axis=1, keepdims=True)) / 2])


class _Formula(NamedTuple):
    """A candidate, and its gain in the screen."""

    gain: float
    operation: Operation
    sources: tuple[int, ...]
    inner: Operation | None = None


def _best_varied(formulas: Sequence[_Formula], n_wanted: int, per_column: int) -> list[_Formula]:
    """The best formulas, with a limit for each column, and one formula for each three columns."""
    chosen, uses, seen = list[_Formula](), Counter[int](), set[object]()
    for formula in sorted(formulas, key=lambda formula: -formula.gain):
        key = frozenset(formula.sources) if formula.inner else formula[1:]
        if key not in seen and max(uses[column] for column in formula.sources) < per_column:
            chosen.append(formula)
            uses.update(formula.sources)
            seen.add(key)
        if len(chosen) == n_wanted:
            break
    return chosen


def _divisor_floor(values: Array) -> tuple[float, bool]:
    """The minimum that a column is raised to as a divisor, and whether it has negative values.

    A plain ratio jumps from +∞ to −∞ as its divisor passes 0. With a floor, a value below the
    sample's range acts as the lowest one in it. A column with both signs divides by its size.
    """
    is_signed, sizes = bool((values < 0).any()), np.abs(values[np.isfinite(values)])
    if not sizes.any():
        return 1.0, is_signed
    level = _SIGNED_FLOOR_LEVEL if is_signed else 0.0
    floor = float(np.quantile(sizes[sizes > 0], level, method="inverted_cdf"))
    # Halving keeps a divisor of 0 distinct from the smallest other one.
    return floor if sizes.all() else floor / 2, is_signed


class Arithmetic:
    """Proposes features from a sample of the rows, and from columns ranked by their strength."""

    def __init__(
        self, sample: Table, constraints: FeatureConstraints, ranked: list[int], n_columns: int
    ) -> None:
        self._schema, self._constraints = sample.schema, constraints
        self._values: dict[int, Floats] = {}
        for column in ranked:
            is_numeric = sample.schema.column(column).kind is not ColumnKind.CATEGORIES
            if is_numeric and len(self._values) < n_columns:
                values = sample.column(column).astype(np.float64)
                # A split on a binary column already does all that arithmetic with it could.
                if len(np.unique(values[:_N_PROBED])) > 2 or len(np.unique(values)) > 2:
                    self._values[column] = values
        # Dates, durations and huge integers are only ever subtracted.
        self._floors = {
            j: _divisor_floor(values)
            for j, values in self._values.items()
            if sample.schema.column(j).kind is ColumnKind.NUMBERS
            and not sample.schema.column(j).origin
        }

    def _feature(
        self, operation: Operation, sources: tuple[int, ...], inner: Operation | None = None
    ) -> DerivedFeature:
        is_ratio = operation is Operation.RATIO
        floor, is_signed = self._floors[sources[-1]] if is_ratio else (-np.inf, False)
        return DerivedFeature(
            operation, sources, min_divisor=floor, abs_divisor=is_signed, inner=inner
        )

    def _derive(self, operation: Operation, pair: tuple[int, int], *operands: Floats) -> Floats:
        return derive(self._feature(operation, pair), self._schema, operands)

    def _strong_pairs(self, n_columns: int) -> Iterator[_Formula]:
        for pair in filter(
            self._constraints.may_interact, combinations([*self._values][:n_columns], 2)
        ):
            if self._floors.keys() >= {*pair}:
                yield from (_Formula(0.0, operation, pair) for operation in ARITHMETIC)
            elif self._schema.column(pair[0]).kind is self._schema.column(pair[1]).kind:
                yield _Formula(0.0, Operation.DIFFERENCE, pair)

    def _screened(self, queue: TaskQueue, find_moments: Callable[[], Floats]) -> Iterator[_Formula]:
        """The best pairs, and the best triples that extend a good pair, if they beat noise."""
        columns = [*self._floors]
        if len(columns) < 2:
            return
        moments, matrix = find_moments(), np.stack([self._values[j] for j in columns])
        inverses = np.stack(
            [self._derive(Operation.RATIO, (j, j), np.ones(1), self._values[j]) for j in columns]
        )

        def extend(
            values: Floats, sources: tuple[int, ...], inner: Operation | None, first: int
        ) -> Iterator[_Formula]:
            """Score some values with each operation, and each column from the `first` on."""
            for operation in ARITHMETIC:
                if operation is Operation.RATIO:
                    results = self._derive(Operation.PRODUCT, (0, 0), values, inverses[first:])
                else:
                    results = self._derive(operation, (0, 0), values, matrix[first:])
                gains = range_gains(results, moments).tolist()
                for gain, column in zip(gains, columns[first:], strict=True):
                    if column not in sources and self._constraints.may_interact([*sources, column]):
                        yield _Formula(gain, operation, (*sources, column), inner)

        def pairs_of(place: int) -> list[_Formula]:
            return [*extend(matrix[place], (columns[place],), None, place + 1)]

        def triples_of(pair: _Formula) -> list[_Formula]:
            _, inner, (a, b), _ = pair
            values = self._derive(inner, (a, b), self._values[a], self._values[b])
            needed = _TRIPLE_ADVANTAGE * range_gains(values[None], moments)[0]
            return [found for found in extend(values, (a, b), inner, 0) if found.gain > needed]

        pairs = [*chain(*map_tasks(queue, pairs_of, range(len(columns) - 1)))]
        # A ratio cannot be the inner operation, but b * c - a is 0 wherever a / b - c is.
        seeds = [
            pair._replace(operation=Operation.PRODUCT)
            if pair.operation is Operation.RATIO
            else pair
            for pair in pairs
        ]
        seeds = _best_varied(seeds, _N_EXTENDED, _EXTENDED_PER_COLUMN)
        triples = [*chain(*map_tasks(queue, triples_of, seeds))]
        # A Bonferroni correction, so that noise passes no more often among many candidates.
        threshold = _NOISE_GAIN + 2 * math.log(len(pairs) + len(triples) or 1)
        for formulas, n_wanted in (pairs, _N_PAIRS), (triples, _N_TRIPLES):
            per_column = max(_FEATURES_PER_COLUMN, 2 * n_wanted // len(columns))
            passed = [formula for formula in formulas if formula.gain > threshold]
            yield from _best_varied(passed, n_wanted, per_column)

    def candidates(
        self, queue: TaskQueue, n_strong: int, find_moments: Callable[[], Floats]
    ) -> list[DerivedFeature]:
        """All pairs of the `n_strong` first columns, and the features that pass the screen.

        The moments take pilot fits, so they are found only if there are columns to screen.
        """
        formulas = *self._strong_pairs(n_strong), *self._screened(queue, find_moments)
        return [self._feature(*key) for key in dict.fromkeys(formula[1:] for formula in formulas)]
