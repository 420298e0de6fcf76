"""Learning a model's conformal calibration from its predictions for rows that it has not seen.

A regressor's intervals follow the noise. Two curves give their width by prediction, one for each
side, and a small boosted model gives each row a further factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.automl.dates import time_columns
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Splitter
from slopewood.boosting.refit import open_context
from slopewood.boosting.trainer import RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.losses.base import Labels, Loss
from slopewood.losses.likelihood import FAMILIES
from slopewood.losses.regression import Gamma, quantile_of
from slopewood.model.model import Calibration, ConformalScores, IntervalScale, Link, Model
from slopewood.model.schema import find_column
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.conformal import class_scores, interval_scores, row_factors, tail_scores

_TARGET_LIMITS = {Link.LOG_1P: (-1.0, np.inf), Link.LOGIT: (0.0, 1.0)}
_N_FOLDS = 4
_MIN_FOLD_ROWS = 20
_ROWS_PER_KNOT = 300
_MAX_KNOTS = 16
_TAIL = 0.05
# Chosen by the interval score on eight real tables. A damped curve carries less sampling noise.
_DAMPING = 0.8
_MAX_ROUNDS = 300
_PATIENCE = 15
_SCALE_SETTINGS = {"max_depth": 5, "learning_rate": 0.08, "reg_lambda": 60.0, "subsample": 0.6}


@dataclass(frozen=True)
class OutOfFold:
    """Predictions for some rows of a dataset, by models that were fitted without them."""

    dataset: Dataset
    rows: Array  # of positive weight
    outputs: Floats  # (outputs, these rows), from `scored_outputs`
    # The same for some further rows, which such a model was fitted to.
    seen_rows: Array
    seen_outputs: Floats

    def by_target(self) -> Iterator[tuple[Labels, Floats]]:
        """Each target's labels, and its predictions (levels, rows)."""
        labels = self.dataset.labels.take(self.rows)
        for y, predicted in zip(labels.y, np.split(self.outputs, len(labels.y)), strict=True):
            yield replace(labels, y=y[None]), predicted


def learn_calibration(model: Model, loss: Loss, unseen: OutOfFold, config: Config) -> Calibration:
    """The conformity scores of out-of-fold rows and, for a regressor, the widths they are of."""
    if model.classes is not None or model.distribution is not None:
        return Calibration(model.ensemble, (_scores_without_scale(model, unseen),))
    signs = FeatureConstraints.of(config, model.schema, loss).signs[: model.schema.n_columns]
    found: Iterator[ConformalScores]
    if config.intervals == "split" or model.n_levels > 1:
        found = (_constant_width(predicted, labels) for labels, predicted in unseen.by_target())
    else:
        found = _varying_widths(unseen, set(np.flatnonzero(signs).tolist()), config)
    labels, bands = unseen.dataset.labels, []
    for y, band in zip(labels.y, found, strict=True):
        limits = np.array(_TARGET_LIMITS.get(model.link, (-np.inf, np.inf)))
        if not labels.mean(y < 0):
            limits[0] = 0.0
        bands.append(replace(band, width=replace(band.width, limits=limits)))
    return Calibration(model.ensemble, tuple(bands), bool(signs.any()))


def rescore(
    model: Model, calibration: Calibration, unseen: OutOfFold, n_jobs: int | None
) -> tuple[ConformalScores, ...]:
    """The conformity scores of other predictions, under the widths of a calibration."""
    if model.classes is not None or model.distribution is not None:
        return (_scores_without_scale(model, unseen),)
    bands = []
    for (labels, predicted), band in zip(unseen.by_target(), calibration.bands, strict=True):
        factor = row_factors(Predictor(band.width.trees), unseen.dataset.table, n_jobs)[unseen.rows]
        scores = interval_scores(
            band.width, factor, predicted, labels.y[0], calibration.is_monotone
        )
        bands.append(ConformalScores.of(scores, labels.weight))
    return tuple(bands)


def _scores_without_scale(model: Model, unseen: OutOfFold) -> ConformalScores:
    """A classifier's or a distribution's scores, which are probabilities and so need no width."""
    labels = unseen.dataset.labels.take(unseen.rows)
    if model.distribution is None:
        scores = np.take_along_axis(class_scores(unseen.outputs), labels.y.astype(np.intp), 0)[0]
    else:
        family = FAMILIES[model.distribution]
        scores = tail_scores(
            family.scipy_distribution(unseen.outputs), labels.y[0], family.is_discrete
        )
    return ConformalScores.of(scores, labels.weight)


def _constant_width(predicted: Floats, labels: Labels) -> ConformalScores:
    """Split conformal prediction or, around several levels, conformalised quantile regression."""
    scores = interval_scores(IntervalScale(), np.ones(len(labels)), predicted, labels.y[0], False)
    return ConformalScores.of(scores, labels.weight)


def _varying_widths(
    unseen: OutOfFold, monotone_columns: set[int], config: Config
) -> Iterator[ConformalScores]:
    """Each target's scores, under a width that is learned from its residuals."""
    dataset, seed = unseen.dataset, config.draw_seed()
    rows = np.append(unseen.rows, unseen.seen_rows)
    labels = dataset.labels.take(rows)
    # The residuals of one time or group go together, but say nothing about those of the next.
    hidden = monotone_columns | {*time_columns(dataset)}
    if config.validation_group is not None:
        hidden.add(find_column(dataset.table.schema, config.validation_group, "validation_group"))
    table = _noise_table(dataset.table, rows, hidden)
    outputs = np.hstack([unseen.outputs, unseen.seen_outputs])
    splitter = replace(dataset.splitter, rows=unseen.rows)
    for y, predicted in zip(labels.y, outputs, strict=True):
        target = replace(labels, y=y[None])
        residuals = _Residuals(
            table, target, predicted[None], len(unseen.rows), bool(monotone_columns)
        )
        yield residuals.cross_fitted_scores(splitter, seed, config.n_jobs)


def _noise_table(table: Table, rows: Array, hidden: set[int]) -> Table:
    """Some rows of a table without its derived features. Trees may not use the `hidden` columns."""
    schema = replace(table.schema, derived=(), unused_columns=frozenset(hidden))
    table = table.with_schema(schema)
    if table.sparse is not None:
        return Table(open_source(table.sparse[rows]), schema, range(schema.n_columns))
    columns = {j: table.column(j)[rows] for j in range(schema.n_columns)}
    return Table.of_columns(schema, columns, len(rows))


def _fit_curves(predicted: Floats, labels: Labels) -> IntervalScale:
    """For each side, a curve of the residuals' size by prediction, scaled to their 95% quantile."""
    residuals = labels.y[0] - predicted
    unit = float(labels.mean(np.abs(residuals))) or 1.0
    n_knots = min(max(len(residuals) // _ROWS_PER_KNOT, 1), _MAX_KNOTS)
    places = np.searchsorted(np.quantile(predicted, np.arange(1, n_knots) / n_knots), predicted)
    groups = [np.flatnonzero(places == place) for place in np.unique(places)]
    knots = np.array([np.median(predicted[rows]) for rows in groups])
    curves = []
    for outward in -residuals / unit, residuals / unit:
        sizes = np.maximum(1.5 * outward, -0.5 * outward)  # the other side's residuals steady it
        curve = np.array([labels.take(rows).mean(sizes[rows]) for rows in groups]).clip(1e-3)
        curve **= _DAMPING
        tail = quantile_of(outward / np.interp(predicted, knots, curve), labels, 1 - _TAIL)
        curves.append(unit * curve * max(tail, 0.1))
    return IntervalScale(knots, curves[0], curves[1])


@dataclass(frozen=True)
class _Residuals:
    """One target's predictions for rows of positive weight. The first `n_unseen` are out of fold.

    The other rows' residuals are too small to calibrate on, but they too show where the noise is.
    """

    table: Table
    labels: Labels
    predicted: Floats  # (1, rows)
    n_unseen: int
    is_monotone: bool

    def _scores(self, width: IntervalScale, factor: Floats) -> Floats:
        return interval_scores(width, factor, self.predicted, self.labels.y[0], self.is_monotone)

    def _sizes(self, width: IntervalScale) -> Labels:
        """The sizes of the residuals, in units of the curves, as the target for the trees.

        The more a model has overfitted, the less its training rows weigh.
        """
        sizes = self._scores(width, np.ones(len(self.labels))).clip(0.01, 10)
        weight = np.ones(len(sizes)) if self.labels.weight is None else self.labels.weight.copy()
        seen = slice(self.n_unseen, None)
        if self.n_unseen < len(sizes):
            ratio = sizes[seen].mean() / sizes[: self.n_unseen].mean()
            sizes[seen] /= ratio
            weight[seen] *= min(ratio, 1.0) ** 2
        return Labels(sizes[None], weight)

    def _fit_width(self, config: Config, run: RunSpec) -> IntervalScale:
        """Fit the curves, and then trees for the factor that they leave unexplained."""
        rows = np.arange(self.n_unseen)
        if run.held_out is not None:
            rows = np.delete(rows, run.held_out)
        width = _fit_curves(self.predicted[0, rows], self.labels.take(rows))
        train = Dataset(self.table, self._sizes(width))
        with open_context(train, Gamma(), config) as context:
            trees = Trainer(context, [train], config).fit(config, run).ensemble
        return replace(width, trees=replace(trees, baseline=np.zeros(1)))

    def cross_fitted_scores(
        self, splitter: Splitter, seed: int, n_jobs: int | None
    ) -> ConformalScores:
        """A width from all rows, with each unseen row's score under a width learned without it."""
        unseen = self.labels.take(np.arange(self.n_unseen))
        folds = splitter.partition(_N_FOLDS, seed + 1)
        if np.bincount(folds, minlength=_N_FOLDS).min() < _MIN_FOLD_ROWS:
            return _constant_width(self.predicted[:, : self.n_unseen], unseen)
        config = Config.of(n_jobs=n_jobs, random_state=seed, verbose=False, **_SCALE_SETTINGS)
        scores = np.empty(self.n_unseen)
        n_rounds = 0
        for fold in range(_N_FOLDS):
            held_out = np.flatnonzero(folds == fold)
            width = self._fit_width(config, RunSpec(_MAX_ROUNDS, None, _PATIENCE, held_out))
            factor = row_factors(Predictor(width.trees), self.table, n_jobs)
            scores[held_out] = self._scores(width, factor)[held_out]
            n_rounds += width.trees.n_rounds
        width = self._fit_width(config, RunSpec(n_rounds // _N_FOLDS))
        return ConformalScores.of(scores, unseen.weight, width)
