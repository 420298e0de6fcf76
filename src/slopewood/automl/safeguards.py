"""The steps around every fit with `n_estimators="auto"`: outliers, time and new categories."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from slopewood.automl import dates, outliers, trend
from slopewood.automl.new_categories import with_new_category_trees
from slopewood.automl.recency import with_recency_weights
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset, exposure_weights
from slopewood.boosting.devices import add_trees
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.resolve import Config
from slopewood.losses.base import Loss
from slopewood.losses.likelihood import Likelihood
from slopewood.losses.regression import Tweedie
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, NODE, Ensemble, Tree
from slopewood.model.model import Link
from slopewood.predict.predictor import Predictor


def fit_with_safeguards(
    fit: Callable[[Sequence[Dataset]], FitResult],
    context: FitContext,
    sets: Sequence[Dataset],
    config: Config,
) -> FitResult:
    """Prepare the training set, call `fit`, and correct its result. Each step leaves a note."""
    loss, notes = context.loss, {}
    constraints = FeatureConstraints.of(config, sets[0].table.schema, loss)
    has_trees = config.booster != "linear"
    clipped, n_clipped = outliers.clip_outliers(sets[0], loss)
    if n_clipped:
        notes["outliers"] = f"{n_clipped} far from all other targets, moved to the nearest one"
    tail = outliers.find_heavy_tail(context, clipped)
    train = tail.train if tail else clipped
    if has_trees:
        parts = dates.calendar_parts(train, constraints) if config.uses_auto_ensemble else []
        train, note = dates.with_date_features(context, [train, *sets[1:]], constraints, parts)
        notes |= {"time": note} if note else {}
    is_forecast = config.uses_auto_ensemble and trend.can_forecast([train, *sets[1:]], loss)
    weighted = train
    if is_forecast:
        weighted, notes["recent_rows"] = with_recency_weights(context, train)
    fitted = fit([weighted, *sets[1:]])
    if has_trees and config.booster != "additive":  # shapes are already 0 for a new category
        fitted = with_new_category_trees(context, train, config, fitted)
    if is_forecast:
        fitted, notes["trend"] = trend.with_trend(context, [train, *sets[1:]], config, fitted)
    if tail:
        notes["heavy_tail"] = "winsorised for fitting and held-out scores; the mean is restored"
        fitted = replace(fitted, ensemble=tail.restored(fitted.ensemble))
    if isinstance(loss, Tweedie | Likelihood) and loss.link is Link.LOG:
        fitted = replace(fitted, ensemble=_with_training_total(fitted, clipped, loss, config))
    if inference := fitted.inference:  # the shapes are at most scaled, and single leaves added
        inference = inference.carried_to(fitted.ensemble, tail.factor if tail else 1.0)
    return replace(fitted, recipe=fitted.recipe | notes, inference=inference)


def _with_training_total(fitted: FitResult, train: Dataset, loss: Loss, config: Config) -> Ensemble:
    """Scale the predictions of a log link so that they add up to the training targets.

    Boosting that stops early does not reach this balance, which prices and budgets rely on.
    """
    ensemble, labels = fitted.ensemble, train.labels
    margin = train.starting_margins(ensemble)
    table = train.table.with_schema(fitted.schema)
    add_trees(Predictor(ensemble), margin, table, config.device, config.n_jobs)
    factors = exposure_weights(train, loss)
    unweighting = 1.0 if factors is None else 1 / factors  # leaves only the user's weights
    shifts = np.zeros(ensemble.n_outputs)
    actual = labels.allreduce_mean(labels.y * unweighting)
    predicted = labels.allreduce_mean(loss.predictions(margin) * unweighting)
    shifts[: len(actual)] = np.log(actual / predicted)
    if train.start_margin is None:
        return replace(ensemble, baseline=ensemble.baseline + shifts)
    leaves = np.zeros((len(shifts), 1), NODE)
    leaves["value"][:, 0], leaves["hess_sum"], leaves["n_rows"] = (
        shifts,
        1.0,
        labels.allreduce_n_active(),
    )
    return ensemble.with_last_round_extended(
        [Tree(leaf, NO_CATEGORIES, NO_TERMS) for leaf in leaves]
    )
