"""Calibrating prediction intervals and sets: by cross-validation during a fit, or on other rows.

The model itself learns from every row. Its residuals come from *fold models*, which have the same
settings and are each fitted without one fold.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, active_rows
from slopewood.automl.dates import ordering_date
from slopewood.automl.new_categories import has_attributes, important_columns, with_new_category
from slopewood.automl.outliers import clip_outliers
from slopewood.automl.pilot import margins_of
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import MAX_TIMED_FOLDS, Fold, Splitter
from slopewood.config.resolve import Config, require_cpu
from slopewood.data.arguments import FitArgs
from slopewood.data.readers import lazy_kind
from slopewood.data.table import Table
from slopewood.errors import DataError, ParameterError
from slopewood.fitted import FittedModel
from slopewood.losses.base import Labels, Loss
from slopewood.model.model import ConformalScores, Link
from slopewood.training.fit import Outcome, fit_model
from slopewood.training.reading import read_dataset, read_training_set, with_splitter
from slopewood.uncertainty import online
from slopewood.uncertainty.calibration import (
    OutOfFold,
    conformity_scores,
    has_varying_widths,
    learn_calibration,
    rescore,
)
from slopewood.uncertainty.conformal import calibration_of, has_new_category, scored_outputs
from slopewood.uncertainty.forecast_widths import date_range

_MIN_ROWS = 10
_WANTED_ROWS = 2000  # the coverage of a 90% interval is then known to 0.7%
_MAX_FOLDS, _FOLD_FRACTION, _MAX_FOLD_ROWS = 4, 0.2, 20_000
_N_GROUPED_FOLDS, _GROUPED_FRACTION = 3, 1 / 3
_N_ORIGINS = 4
_MAX_SEEN_ROWS = 80_000

FoldModels = Sequence[tuple[FittedModel, Fold]]  # each model has not seen its fold


def fit_with_intervals(
    config: Config, sets: Sequence[FitArgs], earlier: FittedModel | None
) -> Outcome:
    """Like `fit_model`, but the model is also calibrated."""
    X = sets[0].X
    if kind := lazy_kind(X):
        raise ParameterError.of(
            "{intervals} needs a table in memory, not {}. Fit without it, and then call calibrate "
            "with some other rows.",
            kind,
        )
    if earlier is not None:
        raise ParameterError.of(
            "{intervals} needs {warm_start:False}, as the fitted trees have seen the training "
            "rows. Continue with {intervals:False}, and then call calibrate with other rows."
        )
    # Coverage counts rows by the user's weights alone, and not by `class_weight`.
    blank, loss, train = read_training_set(config, sets[0], is_weighed=False)
    _check_target(config, loss, train.labels)
    seed = config.draw_seed()
    is_forecast = _forecast_date(config, blank, train) is not None
    folds = _calibration_folds(train.collective_splitter(), is_forecast, seed)
    if config.time_limit is not None:
        config = config.with_settings(time_limit=config.time_limit / (1 + len(folds)))
    model, scores, recipe = fit_model(config, sets)
    dataset = replace(clip_outliers(train, loss)[0], table=model.read(X))
    models = _fit_fold_models(config, sets, model, train.labels, folds)
    by_column = dict.fromkeys(important_columns(model.schema, model.ensemble), models)
    for column in by_column:
        # The fold models would recognise such a column's categories by the other column, so whole
        # categories must be held out to make them new.
        if has_attributes(dataset, column):
            splitter = train.collective_splitter().by_groups(dataset.table.distinct(column), "")
            grouped = splitter.folds(_N_GROUPED_FOLDS, _GROUPED_FRACTION, seed)
            by_column[column] = _fit_fold_models(config, sets, model, train.labels, grouped)
            break
    model = _calibrated(config, model, loss, dataset, X, models, by_column)
    held_out = {"held_out": train.collective_splitter().reason, "n_trees": model.ensemble.n_trees}
    return Outcome(model, scores, held_out | recipe)


def calibrate(config: Config, model: FittedModel, given: FitArgs) -> FittedModel:
    """A fitted model, calibrated on rows that it has never seen."""
    require_cpu(config.device, "calibrate")
    loss, dataset = read_dataset(config, model, given)
    _check_target(config, loss, dataset.labels)
    dataset = with_splitter(config, dataset, loss)
    models = [(model, Fold(dataset.collective_splitter().rows))]
    by_column = dict.fromkeys(important_columns(model.schema, model.ensemble), models)
    return _calibrated(config, model, loss, dataset, given.X, models, by_column)


def update_intervals(config: Config, model: FittedModel, given: FitArgs) -> FittedModel:
    """A calibrated model whose cutoffs are adapted to some newly labelled rows."""
    require_cpu(config.device, "update_intervals")
    calibration = calibration_of(model)
    dataset = read_dataset(config, model, given)[1]
    table, rows = dataset.table, active_rows(len(dataset.labels), dataset.labels.weight)
    margin = margins_of(dataset, model.predictor, config.n_jobs)
    margin = model.with_quantiles(margin, table, config.n_jobs)
    outputs = scored_outputs(model, margin.take(rows, axis=1), None)
    arrived = OutOfFold(dataset, rows, outputs, rows[:0], outputs[:, :0])
    scores = [*conformity_scores(model, arrived, config.n_jobs)]
    column, is_tail = calibration.time_column, model.distribution is not None
    times = np.arange(len(rows), dtype=float) if column is None else table.column(column)[rows]

    def updated(bands: tuple[ConformalScores, ...], chosen: Array) -> tuple[ConformalScores, ...]:
        return tuple(
            online.adapted(band, by_row[chosen], times[chosen], is_tail)
            for band, by_row in zip(bands, scores, strict=True)
        )

    is_new = {j: has_new_category(table, j)[rows] for j in calibration.new_categories}
    is_known = ~np.any([np.zeros(len(rows), bool), *is_new.values()], axis=0)
    by_column = {j: updated(bands, is_new[j]) for j, bands in calibration.new_categories.items()}
    bands = updated(calibration.bands, is_known)
    return replace(model, calibration=replace(calibration, bands=bands, new_categories=by_column))


def _check_target(config: Config, loss: Loss, labels: Labels) -> None:
    """Refuse a kind of model that cannot be calibrated."""
    if config.task == "classification" and len(labels.y) > 1:
        raise ParameterError.of("{intervals} needs one class for each row, not several labels.")
    is_joint = loss.link is Link.SOFTMAX or loss.n_outputs != len(labels.y) * loss.n_levels
    if config.task == "regression" and is_joint:
        raise ParameterError.of(
            "{intervals} needs a prediction for each target alone; {loss:{!r}} has none.", loss.name
        )


def _forecast_date(config: Config, model: FittedModel, dataset: Dataset) -> int | None:
    """The date column, if the intervals are to widen with the distance beyond the last date."""
    column = ordering_date(dataset) if has_varying_widths(config, model) else None
    return column if column is not None and date_range(model.schema, column) else None


def _rolling_folds(splitter: Splitter, seed: int) -> list[Fold]:
    """Folds by time from several origins. Each tests the next two blocks, so they overlap."""
    blocks = splitter.folds(_N_ORIGINS, _FOLD_FRACTION / 2, seed)
    folds = blocks[:1] + [
        Fold(np.append(block.test, following.test), following.later)
        for following, block in pairwise(blocks)
    ]
    # A large table is thinned out evenly, as its folds must still reach far ahead.
    tested = [fold.test[:: len(fold.test) // _MAX_FOLD_ROWS + 1] for fold in folds]
    return [
        Fold(rows, np.setdiff1d(fold.excluded, rows))
        for fold, rows in zip(folds, tested, strict=True)
    ]


def _calibration_folds(splitter: Splitter, is_forecast: bool, seed: int) -> list[Fold]:
    n_rows = len(splitter.rows)
    fraction = min(_FOLD_FRACTION, _MAX_FOLD_ROWS / n_rows)
    n_folds = min(math.ceil(_WANTED_ROWS / (fraction * n_rows)), _MAX_FOLDS)
    # A forecast's errors go together, so one origin tells little however many rows follow it.
    if is_forecast:
        folds = _rolling_folds(splitter, seed)
    else:
        n_folds = n_folds if splitter.times is None else MAX_TIMED_FOLDS
        folds = splitter.folds(n_folds, fraction, seed)
    n_held = len(np.unique(np.concatenate([np.empty(0, int), *(fold.test for fold in folds)])))
    if n_held < _MIN_ROWS:
        raise DataError.of(
            "{intervals} needs {} rows to calibrate on, but only {} of the {} can be held out.",
            _MIN_ROWS,
            n_held,
            n_rows,
        )
    return folds


def _fit_fold_models(
    config: Config,
    sets: Sequence[FitArgs],
    model: FittedModel,
    labels: Labels,
    folds: Sequence[Fold],
) -> FoldModels:
    """Models that are fitted as `model` was, each without one fold."""
    # A plain fit is repeated with the rounds that it kept. That cannot be done for an additive
    # model, whose rounds are its terms, or for a distribution, whose rate follows its rounds.
    if not (config.is_automatic or config.booster == "additive" or config.task == "distribution"):
        n_rounds, sets = max(model.ensemble.n_rounds, 1), sets[:1]
        config = config.with_settings(
            n_estimators=n_rounds, early_stopping_rounds=None, callbacks=None
        )
    config, models = config.with_settings(is_fold_model=True), []
    for fold in folds:
        given = sets[0]._replace(sample_weight=labels.without(fold.excluded).weight)
        try:
            models.append((fit_model(config, [given, *sets[1:]]).model, fold))
        except DataError as error:
            raise DataError.of("without the rows that {intervals} holds out, {}", error) from None
    return models


def _calibrated(
    config: Config,
    model: FittedModel,
    loss: Loss,
    dataset: Dataset,
    X: Any,
    models: FoldModels,
    by_column: Mapping[int, FoldModels],
) -> FittedModel:
    """The model with a calibration, which has further scores for some columns' new categories."""
    date = _forecast_date(config, model, dataset)

    def predict_folds(models: FoldModels, new_column: int | None) -> OutOfFold:
        """Predict each fold by its model, perhaps as if one column's categories were all new."""

        def disguised(table: Table) -> Table:
            return table if new_column is None else with_new_category(table, new_column)

        outputs, distances = [], []
        for fold_model, fold in models:
            if date is not None:
                seen_range = date_range(fold_model.schema, date) or date_range(model.schema, date)
                assert seen_range
                shift = model.schema.column(date).origin - fold_model.schema.column(date).origin
                dates = dataset.table.column(date)[fold.test] + shift
                distances.append(np.fmax(dates - seen_range[1], 0.0))
            table = disguised(fold_model.read(X))
            margin = margins_of(replace(dataset, table=table), fold_model.predictor, config.n_jobs)
            margin = fold_model.with_quantiles(margin, table, config.n_jobs)
            held_out = margin.take(fold.test, axis=1)
            outputs.append(scored_outputs(fold_model, held_out, model.classes))
        rows = np.concatenate([fold.test for _, fold in models])
        # Every model has seen the rows that are in no fold, so the last one serves for those.
        unseen = np.concatenate([fold.excluded for _, fold in models])
        seen = np.setdiff1d(dataset.collective_splitter().rows, unseen)
        seen = seen[:: len(seen) // _MAX_SEEN_ROWS + 1]
        seen_outputs = scored_outputs(fold_model, margin.take(seen, axis=1), model.classes)
        scored = replace(dataset, table=disguised(dataset.table))
        beyond = np.concatenate(distances) if distances else None
        return OutOfFold(scored, rows, np.hstack(outputs), seen, seen_outputs, beyond)

    calibration = learn_calibration(model, loss, predict_folds(models, None), config)
    calibrated = replace(model, calibration=calibration)
    new_categories = {
        column: rescore(calibrated, predict_folds(its_models, column), config.n_jobs)
        for column, its_models in by_column.items()
    }
    return replace(model, calibration=replace(calibration, new_categories=new_categories))
