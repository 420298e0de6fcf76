"""Learning how the noise varies, from a model's errors."""

from dataclasses import dataclass, replace

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.data.table import Table, open_source
from slopewood.families.conformal import factors, interval_scores
from slopewood.losses.base import Truth
from slopewood.losses.regression import Gamma, quantile_of
from slopewood.model.calibration import Band, Width
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.recipes.plain import open_session
from slopewood.training.examples import Examples
from slopewood.training.splitter import Splitter
from slopewood.training.trainer import Run, Trainer

_N_FOLDS = 4
_LEAST_FOLD_ROWS = 20
_ROWS_PER_KNOT = 300
_MOST_KNOTS = 16
_TAIL = 0.05
# Chosen by the interval score on eight real tables. A damped curve carries less of its own noise.
_DAMPING = 0.8
_MOST_ROUNDS = 300
_PATIENCE = 15
_TREES = {
    "max_depth": 5,
    "learning_rate": 0.08,
    "reg_lambda": 60.0,
    "subsample": 0.6,
}


def noise_table(table: Table, rows: Array, hidden: set[int]) -> Table:
    """Some rows of a table's own columns, of which trees may use all but the `hidden`."""
    schema = replace(table.schema, derived=(), unsplit=frozenset(hidden))
    own = table.with_schema(schema)
    if own.sparse is not None:
        return Table(open_source(own.sparse[rows]), schema, range(schema.n_columns))
    columns = {j: own.column(j)[rows] for j in range(schema.n_columns)}
    return Table.of_columns(schema, columns, len(rows))


def _fit_curves(predicted: Floats, truth: Truth) -> Width:
    """On each side, the errors' size by prediction, scaled to their outer quantile."""
    errors = truth.y[0] - predicted
    unit = float(truth.mean(np.abs(errors))) or 1.0
    n_knots = min(max(len(errors) // _ROWS_PER_KNOT, 1), _MOST_KNOTS)
    places = np.searchsorted(np.quantile(predicted, np.arange(1, n_knots) / n_knots), predicted)
    groups = [np.flatnonzero(places == place) for place in np.unique(places)]
    knots = np.array([np.median(predicted[own]) for own in groups])
    curves = []
    for outward in -errors / unit, errors / unit:
        sizes = np.maximum(1.5 * outward, -0.5 * outward)  # the other side's errors steady it
        curve = np.array([truth.take(own).mean(sizes[own]) for own in groups]).clip(1e-3)
        curve **= _DAMPING
        tail = quantile_of(outward / np.interp(predicted, knots, curve), truth, 1 - _TAIL)
        curves.append(unit * curve * max(tail, 0.1))
    return Width(knots, curves[0], curves[1])


def even_band(predicted: Floats, truth: Truth) -> Band:
    """One width for all rows: split conformal or, around several levels, the classical CQR."""
    scores = interval_scores(Width(), np.ones(len(truth)), predicted, truth.y[0], False)
    return Band.of(scores, truth.weight)


@dataclass(frozen=True)
class Errors:
    """One target's predictions for rows of positive weight, of which the first were unseen.

    The other rows' errors are too small to calibrate on, but they too show where the noise is.
    """

    table: Table
    truth: Truth
    predicted: Floats  # (1, rows)
    n_unseen: int
    is_monotone: bool

    def _scores(self, width: Width, factor: Floats) -> Floats:
        return interval_scores(width, factor, self.predicted, self.truth.y[0], self.is_monotone)

    def _sizes(self, width: Width) -> Truth:
        """What the curves leave. The more a model has memorised, the less its own rows count."""
        sizes = self._scores(width, np.ones(len(self.truth))).clip(0.01, 10)
        weight = np.ones(len(sizes)) if self.truth.weight is None else self.truth.weight.copy()
        seen = slice(self.n_unseen, None)
        if self.n_unseen < len(sizes):
            ratio = sizes[seen].mean() / sizes[: self.n_unseen].mean()
            sizes[seen] /= ratio
            weight[seen] *= min(ratio, 1.0) ** 2
        return Truth(sizes[None], weight)

    def _fit_width(self, params: Params, run: Run) -> Width:
        """Curves, and then trees for the mean of the scores that the curves leave."""
        rows = np.arange(self.n_unseen)
        if run.held_out is not None:
            rows = np.delete(rows, run.held_out)
        width = _fit_curves(self.predicted[0, rows], self.truth.take(rows))
        train = Examples(self.table, self._sizes(width))
        with open_session(train, Gamma(), params) as session:
            trees = Trainer(session, [train], params).fit(params, run).ensemble
        return replace(width, trees=replace(trees, baseline=np.zeros(1)))

    def band(self, splitter: Splitter, seed: int, n_jobs: int | None) -> Band:
        """A width, and each unseen row's score under one that was learned without it."""
        unseen = self.truth.take(np.arange(self.n_unseen))
        folds = splitter.partition(_N_FOLDS, seed + 1)
        if np.bincount(folds, minlength=_N_FOLDS).min() < _LEAST_FOLD_ROWS:
            return even_band(self.predicted[:, : self.n_unseen], unseen)
        params = settled(Params(n_jobs=n_jobs, random_state=seed, verbose=False), **_TREES)
        scores = np.empty(self.n_unseen)
        n_rounds = 0
        for fold in range(_N_FOLDS):
            held_out = np.flatnonzero(folds == fold)
            width = self._fit_width(params, Run(_MOST_ROUNDS, None, _PATIENCE, held_out))
            scores[held_out] = self._scores(width, factors(width, self.table, n_jobs))[held_out]
            n_rounds += width.trees.n_rounds
        return Band.of(scores, unseen.weight, self._fit_width(params, Run(n_rounds // _N_FOLDS)))
