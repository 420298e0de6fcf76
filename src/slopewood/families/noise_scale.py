"""Learning the scale of the noise in an accelerated failure time model.

Training residuals shrink as a model overfits, so the scale comes from the held-out rows of quick
pilot fits.
"""

import math
from copy import copy
from dataclasses import replace

import numpy as np

from slopewood.arrays import Floats, counted_rows
from slopewood.losses.base import Truth
from slopewood.losses.survival import FailureTime
from slopewood.params.conflicts import uses_recipe
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.recipes.trials import Bench
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples
from slopewood.training.splitter import validation_fraction
from slopewood.training.trainer import Run, Session

_RATE, _MAX_ROUNDS, _PATIENCE = 0.3, 60, 4
_WANTED_EVENTS = 200  # among the held-out rows; they fix the scale to about 5%
_MAX_PILOTS = 5
_MAX_SCORED_ROWS = 10_000
_MAX_LOG_FACTOR = 7.0  # times without any noise would drive the scale to 0
_TIME_SHARE = 0.2  # of a time limit


def _pilot_params(train: Examples, params: Params) -> Params:
    """The user's kind of model, with long steps and without side effects."""
    pilot = copy(params)
    if uses_recipe(params):
        pilot = settled(params, linear_leaves=not train.table.is_spilled, target_statistics=True)
    if params.max_leaves == "auto":
        pilot = settled(pilot, max_depth=3)
    if params.booster != "linear":
        pilot.booster, pilot.learning_rate, pilot.n_parallel_trees = "trees", _RATE, 1
    pilot.metric, pilot.callbacks, pilot.checkpoint = "auto", None, None
    return pilot


def _with_best_scale(loss: FailureTime, truth: Truth, start: Floats, output: Floats) -> FailureTime:
    """The loss with the maximum-likelihood scale, for margins of `start` plus `output`.

    Censored rows push a model's outputs out in proportion to the scale that it was fitted with,
    so an intercept and a factor for `output` are estimated along with the scale.
    """
    from scipy.optimize import minimize

    direction = output / (output.std() or 1.0)

    def cost(point: Floats) -> float:
        shift, stretch, log_factor = point
        margin = start + output + loss.scale * (shift + stretch * direction)
        mean = replace(loss, scale=loss.scale * math.exp(log_factor)).mean_loss(truth, margin)
        # A standard normal prior settles what the rows leave open. The arcsinh keeps a trial
        # point's huge loss from derailing the line search, and does not move the minimum.
        return math.asinh(mean + point @ point / (2 * len(truth)))

    bounds = [(None, None), (None, None), (-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)]
    best = minimize(cost, np.zeros(3), method="L-BFGS-B", bounds=bounds, tol=1e-7).x
    return replace(loss, scale=loss.scale * math.exp(best[2]))


def _without_features(loss: FailureTime, train: Examples) -> FailureTime:
    """The loss with the scale of the times themselves, which is an upper bound for the noise's."""
    rows = counted_rows(len(train.truth), train.truth.weight)
    rows = rows[:: len(rows) // _MAX_SCORED_ROWS + 1]
    truth = train.truth.take(rows)
    start = np.full((1, len(rows)), loss.baseline(truth, None))
    return _with_best_scale(loss, truth, start, np.zeros_like(start))


def learn_scale(
    session: Session, train: Examples, params: Params, distribution: str
) -> FailureTime:
    """The loss with the scale that suits rows which a model has not seen."""
    loss = _without_features(FailureTime(distribution), train)
    session, params = replace(session, loss=loss), _pilot_params(train, params)
    fraction = validation_fraction(params, _MAX_SCORED_ROWS / train.truth.n_counted)
    schema = with_statistics(train.table.schema, params, loss.n_statistics)
    folds = train.splitter.folds(_MAX_PILOTS, fraction, session.seed)
    bench, run = (
        Bench([train], params, schema, folds),
        Run(_MAX_ROUNDS, patience=_PATIENCE, tolerance=1e-3),
    )
    session.clock.share = _TIME_SHARE
    holdouts, margins, n_events = [], [], 0
    for index, fold in enumerate(folds):
        part = bench.attempt(session, index, params, run)
        start = part.ensemble.starting_margins(len(train.truth), train.start_margin, train.offset)
        holdouts.append(fold.test)
        margins.append([start[:, fold.test], part.output])
        n_events += int(loss.strata(train.truth)[fold.test].sum())
        if n_events >= _WANTED_EVENTS:
            break
    session.clock.share = 1.0
    if not n_events:
        return loss
    start, output = np.concatenate(margins, axis=-1)
    return _with_best_scale(loss, train.truth.take(np.concatenate(holdouts)), start, output)
