"""Learning a model's conformal calibration from its predictions for rows that it has not seen.

A regressor's intervals follow the noise. Two curves give their width by prediction, one for each
side, and a small boosted model gives each row a further factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.automl.dates import time_columns
from slopewood.automl.series import find_series
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Splitter
from slopewood.boosting.refit import open_context
from slopewood.boosting.trainer import RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.losses.base import Labels, Loss
from slopewood.losses.regression import Gamma, allreduce_quantile
from slopewood.model.ensemble import Tree
from slopewood.model.model import Calibration, ConformalScores, IntervalScale, Link, Model
from slopewood.model.schema import find_column
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.conformal import (
    calibration_of,
    class_scores,
    interval_scores,
    row_factors,
    tail_scores,
)
from slopewood.uncertainty.forecast_widths import ForecastWidths, date_range
from slopewood.uncertainty.quantiles import family_of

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
    # For forecasts: how far each of `rows` lies beyond the last date that its model has seen.
    distances: Floats | None = None

    def width_table(self, rows: Array, hidden: set[int]) -> Table:
        """Some rows, starting with `rows`, as the trees for the width see them.

        A forecast's date is moved to the same distance beyond the calibrated model's last date.
        """
        table = _noise_table(self.dataset.table, rows, hidden)
        if self.distances is None:
            return table
        column = self.dataset.collective_splitter().time_column
        assert column is not None
        dates = table.column(column).astype(np.float64)
        dates[: len(self.rows)] = (date_range(table.schema, column) or (0, 0))[1] + self.distances
        return table.with_schema(table.schema, {column: dates})

    def by_target(self) -> Iterator[tuple[Labels, Floats]]:
        """Each target's labels, and its predictions (levels, rows)."""
        labels = self.dataset.labels.take(self.rows)
        for y, predicted in zip(labels.y, np.split(self.outputs, len(labels.y)), strict=True):
            yield replace(labels, y=y[None]), predicted


def has_varying_widths(config: Config, model: Model) -> bool:
    """Whether a model's intervals get a width that is learned from its residuals."""
    is_regressor = model.classes is None and model.distribution is None
    return is_regressor and config.intervals != "split" and model.n_levels == 1


def learn_calibration(model: Model, loss: Loss, unseen: OutOfFold, config: Config) -> Calibration:
    """The conformity scores of out-of-fold rows and, for a regressor, the widths they are of."""
    time_column = unseen.dataset.collective_splitter().time_column
    if model.classes is not None or model.distribution is not None:
        bands = rescore(model, unseen, config.n_jobs)
        return Calibration(model.ensemble, bands, time_column=time_column)
    constraints = FeatureConstraints.of(config, model.schema, loss)
    is_monotone = bool(constraints.signs[: model.schema.n_columns].any())
    found: Iterator[ConformalScores]
    if not has_varying_widths(config, model):
        found = (_constant_width(predicted, labels) for labels, predicted in unseen.by_target())
    else:
        found = _varying_widths(model, unseen, constraints, config)
    labels, limited = unseen.dataset.labels, []
    for y, band in zip(labels.y, found, strict=True):
        limits = np.array(_TARGET_LIMITS.get(model.link, (-np.inf, np.inf)))
        if not labels.allreduce_mean(y < 0):
            limits[0] = 0.0
        limited.append(replace(band, width=replace(band.width, limits=limits)))
    return Calibration(model.ensemble, tuple(limited), is_monotone, time_column=time_column)


def conformity_scores(model: Model, unseen: OutOfFold, n_jobs: int | None) -> Iterator[Floats]:
    """Each target's scores, under the widths of a model's calibration."""
    labels = unseen.dataset.labels.take(unseen.rows)
    if model.classes is not None:
        yield np.take_along_axis(class_scores(unseen.outputs), labels.y.astype(np.intp), 0)[0]
    elif model.distribution is not None:
        family = family_of(model)
        yield tail_scores(
            family.scipy_distribution(unseen.outputs), labels.y[0], family.is_discrete
        )
    else:
        calibration, table = calibration_of(model), unseen.width_table(unseen.rows, set())
        for (labels, predicted), band in zip(unseen.by_target(), calibration.bands, strict=True):
            factor = row_factors(Predictor(band.width.trees), table, n_jobs)
            yield interval_scores(
                band.width, factor, predicted, labels.y[0], calibration.is_monotone
            )


def rescore(model: Model, unseen: OutOfFold, n_jobs: int | None) -> tuple[ConformalScores, ...]:
    """Bands for other predictions. A classifier's and a distribution's need no width."""
    weight = unseen.dataset.labels.take(unseen.rows).weight
    return tuple(ConformalScores.of(s, weight) for s in conformity_scores(model, unseen, n_jobs))


def _constant_width(predicted: Floats, labels: Labels) -> ConformalScores:
    """Split conformal prediction or, around several levels, conformalised quantile regression."""
    scores = interval_scores(IntervalScale(), np.ones(len(labels)), predicted, labels.y[0], False)
    return ConformalScores.of(scores, labels.weight)


def _varying_widths(
    model: Model, unseen: OutOfFold, constraints: FeatureConstraints, config: Config
) -> Iterator[ConformalScores]:
    """Each target's scores, under a width that is learned from its residuals."""
    dataset, seed = unseen.dataset, config.draw_seed()
    rows = np.append(unseen.rows, unseen.seen_rows)
    labels = dataset.labels.take(rows)
    monotone_columns = set(np.flatnonzero(constraints.signs[: model.schema.n_columns]).tolist())
    # The residuals of one time or group go together, but say nothing about those of the next.
    hidden = monotone_columns | {*time_columns(dataset)}
    if config.validation_group is not None:
        hidden.add(find_column(dataset.table.schema, config.validation_group, "validation_group"))
    forecast, column = None, dataset.collective_splitter().time_column
    if unseen.distances is not None and column is not None and column not in monotone_columns:
        series = find_series(dataset, model.schema, model.ensemble, hidden.isdisjoint, seed)
        forecast = ForecastWidths(model.schema, column, series, rows, unseen.distances)
        hidden |= {*series.columns}
    table = unseen.width_table(rows, hidden)
    outputs = np.hstack([unseen.outputs, unseen.seen_outputs])
    splitter = replace(dataset.collective_splitter(), rows=unseen.rows)
    for y, predicted in zip(labels.y, outputs, strict=True):
        target = replace(labels, y=y[None])
        residuals = _Residuals(
            table, target, predicted[None], len(unseen.rows), bool(monotone_columns)
        )
        yield residuals.cross_fitted_scores(splitter, forecast, seed, config.n_jobs)


def _noise_table(table: Table, rows: Array, hidden: set[int]) -> Table:
    """Some rows of a table without its derived features. Trees may not use the `hidden` columns."""
    schema = replace(table.schema, derived=(), unused_columns=frozenset(hidden))
    table = table.with_schema(schema)
    if table.sparse is not None:
        return Table(open_source(table.sparse[rows]), schema, range(schema.n_columns))
    columns = {j: table.column(j)[rows] for j in range(schema.n_columns)}
    return Table.of_columns(schema, columns, len(rows))


def _fit_curves(predicted: Floats, labels: Labels, factor: Floats) -> IntervalScale:
    """For each side, a curve of the residuals' size by prediction, scaled to their 95% quantile."""
    residuals = (labels.y[0] - predicted) / factor
    unit = float(labels.allreduce_mean(np.abs(residuals))) or 1.0
    n_knots = min(max(len(residuals) // _ROWS_PER_KNOT, 1), _MAX_KNOTS)
    places = np.searchsorted(np.quantile(predicted, np.arange(1, n_knots) / n_knots), predicted)
    groups = [np.flatnonzero(places == place) for place in np.unique(places)]
    knots = np.array([np.median(predicted[rows]) for rows in groups])
    curves = []
    for outward in -residuals / unit, residuals / unit:
        sizes = np.maximum(1.5 * outward, -0.5 * outward)  # the other side's residuals steady it
        curve = np.array([labels.take(rows).allreduce_mean(sizes[rows]) for rows in groups]).clip(
            1e-3
        )
        curve **= _DAMPING
        tail = allreduce_quantile(outward / np.interp(predicted, knots, curve), labels, 1 - _TAIL)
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
    known_factor: Floats | float = 1.0  # by row: what the curves and trees need not learn

    def _scores(self, width: IntervalScale, factor: Floats) -> Floats:
        factor = factor * self.known_factor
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
        factor = np.broadcast_to(self.known_factor, len(self.labels))[rows]
        width = _fit_curves(self.predicted[0, rows], self.labels.take(rows), factor)
        train = Dataset(self.table, self._sizes(width))
        with open_context(train, Gamma(), config) as context:
            trees = Trainer(context, [train], config).fit(config, run).ensemble
        return replace(width, trees=replace(trees, baseline=np.zeros(1)))

    def cross_fitted_scores(
        self, splitter: Splitter, forecast: ForecastWidths | None, seed: int, n_jobs: int | None
    ) -> ConformalScores:
        """A width from all rows, with each unseen row's score under a width learned without it."""
        labels, unseen = self.labels, slice(self.n_unseen)
        folds = splitter.partition(_N_FOLDS, seed + 1)
        residuals, known_trees = self, list[Tree]()
        if forecast:
            weight = np.ones(len(labels)) if labels.weight is None else labels.weight
            factor, known_trees = forecast.fit((labels.y - self.predicted)[0], weight, folds)
            residuals = replace(self, known_factor=factor)
        if np.bincount(folds, minlength=_N_FOLDS).min() < _MIN_FOLD_ROWS:
            width = IntervalScale()
            scores = residuals._scores(width, np.ones(len(labels)))[unseen]
        else:
            scores, width = residuals._cross_fit(folds, seed, n_jobs)
        width = replace(width, trees=width.trees.with_last_round_extended(known_trees))
        return ConformalScores.of(scores, labels.take(np.arange(self.n_unseen)).weight, width)

    def _cross_fit(
        self, folds: Ints, seed: int, n_jobs: int | None
    ) -> tuple[Floats, IntervalScale]:
        config = Config.of(n_jobs=n_jobs, random_state=seed, verbose=False, **_SCALE_SETTINGS)
        scores = np.empty(self.n_unseen)
        n_rounds = 0
        for fold in range(_N_FOLDS):
            held_out = np.flatnonzero(folds == fold)
            width = self._fit_width(config, RunSpec(_MAX_ROUNDS, None, _PATIENCE, held_out))
            factor = row_factors(Predictor(width.trees), self.table, n_jobs)
            scores[held_out] = self._scores(width, factor)[held_out]
            n_rounds += width.trees.n_rounds
        return scores, self._fit_width(config, RunSpec(n_rounds // _N_FOLDS))
