"""Learning the scale of the noise in an accelerated failure time model.

Training residuals shrink as a model overfits, so the scale comes from the held-out rows of quick
pilot fits.
"""

import math
from copy import copy
from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats, active_rows
from slopewood.boosting.constraints import with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import validation_fraction
from slopewood.boosting.refit import FoldFitter
from slopewood.boosting.trainer import FitContext, RunSpec
from slopewood.config.parameters import Params
from slopewood.config.resolve import settled, uses_auto_ensemble
from slopewood.losses.base import Labels
from slopewood.losses.survival import FailureTime

_RATE, _MAX_ROUNDS, _PATIENCE = 0.3, 60, 4
_WANTED_EVENTS = 200  # among the held-out rows; they fix the scale to about 5%
_MAX_PILOTS = 5
_MAX_SCORED_ROWS = 10_000
_MAX_LOG_FACTOR = 7.0  # times without any noise would drive the scale to 0
_TIME_SHARE = 0.2  # of a time limit


def _pilot_params(train: Dataset, params: Params) -> Params:
    """The user's kind of model, with long steps and without side effects."""
    pilot = copy(params)
    if uses_auto_ensemble(params):
        pilot = settled(params, linear_leaves=not train.table.is_on_disk, target_statistics=True)
    if params.max_leaves == "auto":
        pilot = settled(pilot, max_depth=3)
    if params.booster != "linear":
        pilot.booster, pilot.learning_rate, pilot.n_parallel_trees = "trees", _RATE, 1
    pilot.metric, pilot.callbacks, pilot.checkpoint = "auto", None, None
    return pilot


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
    context: FitContext, train: Dataset, params: Params, distribution: str
) -> FailureTime:
    """The loss with the scale that suits rows which a model has not seen."""
    loss = _without_features(FailureTime(distribution), train)
    context, params = replace(context, loss=loss), _pilot_params(train, params)
    fraction = validation_fraction(params, _MAX_SCORED_ROWS / train.labels.n_counted)
    schema = with_target_encoding(train.table.schema, params, loss.n_encodings)
    folds = train.splitter.folds(_MAX_PILOTS, fraction, context.seed)
    fitter, run = (
        FoldFitter([train], params, schema, folds),
        RunSpec(_MAX_ROUNDS, patience=_PATIENCE, tolerance=1e-3),
    )
    context.clock.share = _TIME_SHARE
    holdouts, margins, n_events = [], [], 0
    for index, fold in enumerate(folds):
        part = fitter.attempt(context, index, params, run)
        start = part.ensemble.starting_margins(len(train.labels), train.start_margin, train.offset)
        holdouts.append(fold.test)
        margins.append([start[:, fold.test], part.output])
        n_events += int(loss.strata(train.labels)[fold.test].sum())
        if n_events >= _WANTED_EVENTS:
            break
    context.clock.share = 1.0
    if not n_events:
        return loss
    start, output = np.concatenate(margins, axis=-1)
    return _with_best_scale(loss, train.labels.take(np.concatenate(holdouts)), start, output)
