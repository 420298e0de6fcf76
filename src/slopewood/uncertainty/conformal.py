"""Conformal prediction (Lei et al., 2018; Romano, Patterson and Candès, 2019).

Each kind of answer has a family of nested sets. A row's score says which is the first to hold its
target, so the set at the scores' quantile holds a new target with that chance.

Learning how the noise varies, from a model's errors.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import MAX_TIMED_FOLDS, Fold, Splitter
from slopewood.boosting.refit import open_context
from slopewood.boosting.trainer import RunSpec, Trainer
from slopewood.config.parameters import Params
from slopewood.config.resolve import settled
from slopewood.data.table import Table, open_source
from slopewood.errors import DataError
from slopewood.losses.base import Labels
from slopewood.losses.regression import Gamma, quantile_of
from slopewood.model.model import ConformalScores, IntervalScale
from slopewood.predict.predictor import Predictor

_MIN_ROWS = 10
_FOLD_SHARE = 0.2
_MAX_FOLDS = 4
_WANTED_ROWS = 2000  # the coverage of a 90% interval is then known to 0.7%
_MAX_ROWS = 20_000


def calibration_folds(splitter: Splitter, seed: int) -> list[Fold]:
    """Separate sets of rows, each to be predicted by a fit to all the others."""
    n_rows = len(splitter.rows)
    share = min(_FOLD_SHARE, _MAX_ROWS / n_rows)
    n_folds = min(math.ceil(_WANTED_ROWS / (share * n_rows)), _MAX_FOLDS)
    # A forecast's errors go together, so one origin tells little however many rows follow it.
    folds = splitter.folds(n_folds if splitter.times is None else MAX_TIMED_FOLDS, share, seed)
    n_held = sum(len(fold.test) for fold in folds)
    if n_held < _MIN_ROWS:
        raise DataError(
            f"intervals needs {_MIN_ROWS} rows to calibrate on, but only {n_held} of the "
            f"{n_rows} can be held out."
        )
    return folds


def factors(width: IntervalScale, table: Table, n_jobs: int | None) -> Floats:
    """Each row's own multiple of the width's curves."""
    logs = width.trees.starting_margins(table.n_rows, None, None)
    if width.trees.n_trees:
        Predictor.of(width.trees).add_to(logs, table, n_jobs)
    return np.exp(logs[0])


def _anchors(
    width: IntervalScale, predicted: Floats, side: int, is_monotone: bool
) -> Iterator[tuple[Floats, Floats]]:
    """Predictions whose bounds a row's own must enclose, each with its curve's height.

    A bound rises with the prediction if it encloses those of the knots on its inner side.
    """
    curve = width.above if side > 0 else width.below
    yield predicted, np.interp(predicted, width.knots, curve)
    for knot in width.knots if is_monotone else ():
        anchor = np.minimum(predicted, knot) if side > 0 else np.maximum(predicted, knot)
        yield anchor, np.interp(anchor, width.knots, curve)


def interval_scores(
    width: IntervalScale, factor: Floats, predicted: Floats, y: Floats, is_monotone: bool
) -> Floats:
    """How far each target is outside its predictions, which are (levels, rows) and sorted."""
    below = [(at - y) / size for at, size in _anchors(width, predicted[0], -1, is_monotone)]
    above = [(y - at) / size for at, size in _anchors(width, predicted[-1], 1, is_monotone)]
    return np.maximum(np.min(below, axis=0), np.min(above, axis=0)) / factor


def interval(
    width: IntervalScale, reach: Floats, predicted: Floats, is_monotone: bool
) -> tuple[Floats, Floats]:
    """The bounds of the targets whose score, times their row's factor, is at most `reach`."""
    lower = upper = middle = 0.5 * predicted[0] + 0.5 * predicted[-1]
    for at, size in _anchors(width, predicted[0], -1, is_monotone):
        lower = np.minimum(lower, at - reach * size)
    for at, size in _anchors(width, predicted[-1], 1, is_monotone):
        upper = np.maximum(upper, at + reach * size)
    return (
        np.maximum(lower, np.minimum(width.limits[0], middle)),
        np.minimum(upper, np.maximum(width.limits[1], middle)),
    )


def class_scores(strength: Floats) -> Floats:
    """The score of each class, as (classes, rows). The strongest is in every set."""
    scores = -strength
    np.put_along_axis(scores, strength.argmax(axis=0)[None], -np.inf, axis=0)
    return scores


def tail_scores(law: Any, y: Floats, is_discrete: bool) -> Floats:
    """Minus the chance of the smaller tail that reaches each target."""
    return -np.minimum(law.cdf(y), law.sf(y - is_discrete))


_N_FOLDS = 4
_MIN_FOLD_ROWS = 20
_ROWS_PER_KNOT = 300
_MAX_KNOTS = 16
_TAIL = 0.05
# Chosen by the interval score on eight real tables. A damped curve carries less of its own noise.
_DAMPING = 0.8
_MAX_ROUNDS = 300
_PATIENCE = 15
_TREES = {
    "max_depth": 5,
    "learning_rate": 0.08,
    "reg_lambda": 60.0,
    "subsample": 0.6,
}


def noise_table(table: Table, rows: Array, hidden: set[int]) -> Table:
    """Some rows of a table's own columns, of which trees may use all but the `hidden`."""
    schema = replace(table.schema, derived=(), unused_columns=frozenset(hidden))
    own = table.with_schema(schema)
    if own.sparse is not None:
        return Table(open_source(own.sparse[rows]), schema, range(schema.n_columns))
    columns = {j: own.column(j)[rows] for j in range(schema.n_columns)}
    return Table.of_columns(schema, columns, len(rows))


def _fit_curves(predicted: Floats, labels: Labels) -> IntervalScale:
    """On each side, the errors' size by prediction, scaled to their outer quantile."""
    errors = labels.y[0] - predicted
    unit = float(labels.mean(np.abs(errors))) or 1.0
    n_knots = min(max(len(errors) // _ROWS_PER_KNOT, 1), _MAX_KNOTS)
    places = np.searchsorted(np.quantile(predicted, np.arange(1, n_knots) / n_knots), predicted)
    groups = [np.flatnonzero(places == place) for place in np.unique(places)]
    knots = np.array([np.median(predicted[own]) for own in groups])
    curves = []
    for outward in -errors / unit, errors / unit:
        sizes = np.maximum(1.5 * outward, -0.5 * outward)  # the other side's errors steady it
        curve = np.array([labels.take(own).mean(sizes[own]) for own in groups]).clip(1e-3)
        curve **= _DAMPING
        tail = quantile_of(outward / np.interp(predicted, knots, curve), labels, 1 - _TAIL)
        curves.append(unit * curve * max(tail, 0.1))
    return IntervalScale(knots, curves[0], curves[1])


def even_band(predicted: Floats, labels: Labels) -> ConformalScores:
    """One width for all rows: split conformal or, around several levels, the classical CQR."""
    scores = interval_scores(IntervalScale(), np.ones(len(labels)), predicted, labels.y[0], False)
    return ConformalScores.of(scores, labels.weight)


@dataclass(frozen=True)
class Residuals:
    """One target's predictions for rows of positive weight, of which the first were unseen.

    The other rows' errors are too small to calibrate on, but they too show where the noise is.
    """

    table: Table
    labels: Labels
    predicted: Floats  # (1, rows)
    n_unseen: int
    is_monotone: bool

    def _scores(self, width: IntervalScale, factor: Floats) -> Floats:
        return interval_scores(width, factor, self.predicted, self.labels.y[0], self.is_monotone)

    def _sizes(self, width: IntervalScale) -> Labels:
        """What the curves leave. The more a model has memorised, the less its own rows count."""
        sizes = self._scores(width, np.ones(len(self.labels))).clip(0.01, 10)
        weight = np.ones(len(sizes)) if self.labels.weight is None else self.labels.weight.copy()
        seen = slice(self.n_unseen, None)
        if self.n_unseen < len(sizes):
            ratio = sizes[seen].mean() / sizes[: self.n_unseen].mean()
            sizes[seen] /= ratio
            weight[seen] *= min(ratio, 1.0) ** 2
        return Labels(sizes[None], weight)

    def _fit_width(self, params: Params, run: RunSpec) -> IntervalScale:
        """Curves, and then trees for the mean of the scores that the curves leave."""
        rows = np.arange(self.n_unseen)
        if run.held_out is not None:
            rows = np.delete(rows, run.held_out)
        width = _fit_curves(self.predicted[0, rows], self.labels.take(rows))
        train = Dataset(self.table, self._sizes(width))
        with open_context(train, Gamma(), params) as context:
            trees = Trainer(context, [train], params).fit(params, run).ensemble
        return replace(width, trees=replace(trees, baseline=np.zeros(1)))

    def band(self, splitter: Splitter, seed: int, n_jobs: int | None) -> ConformalScores:
        """A width, and each unseen row's score under one that was learned without it."""
        unseen = self.labels.take(np.arange(self.n_unseen))
        folds = splitter.partition(_N_FOLDS, seed + 1)
        if np.bincount(folds, minlength=_N_FOLDS).min() < _MIN_FOLD_ROWS:
            return even_band(self.predicted[:, : self.n_unseen], unseen)
        params = settled(Params(n_jobs=n_jobs, random_state=seed, verbose=False), **_TREES)
        scores = np.empty(self.n_unseen)
        n_rounds = 0
        for fold in range(_N_FOLDS):
            held_out = np.flatnonzero(folds == fold)
            width = self._fit_width(params, RunSpec(_MAX_ROUNDS, None, _PATIENCE, held_out))
            scores[held_out] = self._scores(width, factors(width, self.table, n_jobs))[held_out]
            n_rounds += width.trees.n_rounds
        return ConformalScores.of(
            scores, unseen.weight, self._fit_width(params, RunSpec(n_rounds // _N_FOLDS))
        )
