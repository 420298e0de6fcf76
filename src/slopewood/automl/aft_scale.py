"""Learning the scale of the noise in an accelerated failure time model.

Training residuals shrink as a model overfits, so the scale comes from the held-out rows of quick
pilot fits.
"""

import math
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from slopewood._runtime.arrays import Floats, active_rows
from slopewood.automl.pilot import PILOT_RATE
from slopewood.boosting.constraints import with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.refit import FoldFitter
from slopewood.boosting.trainer import FitContext, RunSpec
from slopewood.config.resolve import Config
from slopewood.losses.base import Labels
from slopewood.losses.survival import FailureTime

_DEPTH = 3
_RUN = RunSpec(60, patience=4, tolerance=1e-3)
_WANTED_EVENTS = 200  # among the held-out rows; they fix the scale to about 5%
_MAX_PILOTS = 5
_MAX_SCORED_ROWS = 10_000
_MAX_LOG_FACTOR = 7.0  # times without any noise would drive the scale to 0
_TIME_SHARE = 0.2  # of a time limit


def _pilot_config(train: Dataset, config: Config) -> Config:
    """The user's kind of model, with a high learning rate and without side effects."""
    if config.uses_auto_ensemble:
        is_in_memory = not train.table.is_on_disk
        config = config.with_defaults(linear_leaves=is_in_memory, target_statistics=True)
    if "max_leaves" not in config.fixed:
        config = config.with_defaults(max_depth=_DEPTH)
    if config.booster != "linear":
        config = config.with_settings(booster="trees", learning_rate=PILOT_RATE, n_parallel_trees=1)
    return config.with_settings(metric="auto", callbacks=None, checkpoint=None)


def _with_best_scale(
    loss: FailureTime, labels: Labels, start: Floats, output: Floats
) -> FailureTime:
    """The loss with the maximum-likelihood scale, for margins of `start` plus `output`.

    Censored rows push a model's outputs out in proportion to the scale that it was fitted with,
    so an intercept and a factor for `output` are estimated along with the scale.
    """
    from scipy.optimize import minimize

    direction = output / (output.std() or 1.0)

    def cost(point: Floats) -> float:
        shift, stretch, log_factor = point
        margin = start + output + loss.scale * (shift + stretch * direction)
        mean = replace(loss, scale=loss.scale * math.exp(log_factor)).mean_loss(labels, margin)
        # A standard normal prior settles what the rows leave open. The arcsinh keeps a trial
        # point's huge loss from derailing the line search, and does not move the minimum.
        return math.asinh(mean + point @ point / (2 * len(labels)))

    bounds = [(None, None), (None, None), (-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)]
    # The solver would wake BLAS's threads, which then spin on the cores that the trees need.
    with threadpool_limits(1, "blas"):
        best = minimize(cost, np.zeros(3), method="L-BFGS-B", bounds=bounds, tol=1e-7).x
    return replace(loss, scale=loss.scale * math.exp(best[2]))


def _without_features(loss: FailureTime, train: Dataset) -> FailureTime:
    """The loss with the scale of the times themselves, which is an upper bound for the noise's."""
    rows = active_rows(len(train.labels), train.labels.weight)
    rows = rows[:: len(rows) // _MAX_SCORED_ROWS + 1]
    labels = train.labels.take(rows)
    start = np.full((1, len(rows)), loss.baseline(labels, None))
    return _with_best_scale(loss, labels, start, np.zeros_like(start))


def learn_scale(
    context: FitContext, train: Dataset, config: Config, distribution: str
) -> FailureTime:
    """The loss with the scale that suits rows which a model has not seen."""
    loss = _without_features(FailureTime(distribution), train)
    context, config = replace(context, loss=loss), _pilot_config(train, config)
    fraction = config.holdout_fraction(_MAX_SCORED_ROWS / train.labels.allreduce_n_active())
    schema = with_target_encoding(train.table.schema, config, loss.n_encodings)
    folds = train.collective_splitter().folds(_MAX_PILOTS, fraction, context.seed)
    fitter = FoldFitter([train], config, schema, folds)
    context.clock.share = _TIME_SHARE
    holdouts, margins, n_events = [], [], 0
    for index, fold in enumerate(folds):
        trial = fitter.fit_and_predict(context, index, config, _RUN)
        holdouts.append(fold.test)
        margins.append([train.starting_margins(trial.ensemble)[:, fold.test], trial.output])
        n_events += int(loss.strata(train.labels)[fold.test].sum())
        if n_events >= _WANTED_EVENTS:
            break
    context.clock.share = 1.0
    if not n_events:
        return loss
    start, output = np.concatenate(margins, axis=-1)
    return _with_best_scale(loss, train.labels.take(np.concatenate(holdouts)), start, output)
