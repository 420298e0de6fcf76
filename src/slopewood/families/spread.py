"""Fitting a distribution without becoming overconfident.

Trees learn the spread from training residuals, which shrink faster than those of new rows. Plain
early stopping would end the fit as soon as that shows, long before the centre is learned. So the
automatic fit scores held-out rows after a constant correction of the spread, which the model keeps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slopewood.arrays import Floats
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.model.ensemble import Ensemble
from slopewood.params.conflicts import stops_early
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.recipes.plain import fit_plainly, stop_and_refit
from slopewood.recipes.trials import Bench, choose_folds, scored_rows
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples
from slopewood.training.splitter import validation_fraction
from slopewood.training.trainer import Fitted, Run, Session

_MOST_ROUNDS = 2000
_PATIENCE = 30
_ROUNDS_WITHOUT_HOLDOUT = 10
_DOUBT_ROWS = 100
# Chosen by the held-out likelihood on seven real tables.
_TREES = {"growth": "symmetric", "reg_lambda": 8.0, "subsample": 0.5}
_RECIPE_TREES = {"linear_leaves": True, "max_bins": 100, "target_statistics": True}
_PLAIN_DEPTH = 4
_PLAIN_RATE = 0.1
_PLAIN_DISTANCE = 7.0  # rounds times their rate; much further, small tables' spreads collapse


def _settings(params: Params, **choices: object) -> Params:
    if params.booster == "linear":
        return settled(params)
    if params.max_depth is not None and params.max_leaves == "auto":
        return settled(params, **_TREES | choices)
    return settled(params, **_TREES | choices | {"growth": "depthwise"})


def _plain_settings(params: Params) -> Params:
    """Nothing corrects a plain fit's spread, so whatever the user leaves open is cautious."""
    choices: dict[str, object] = {}
    if params.growth != "leafwise" and params.max_leaves == "auto":
        choices["max_depth"] = _PLAIN_DEPTH
    if not stops_early(params):
        choices["learning_rate"] = min(_PLAIN_RATE, _PLAIN_DISTANCE / int(params.n_estimators))
    return _settings(params, **choices)


def _correction(
    session: Session, bench: Bench, sets: Sequence[Examples], trial: Ensemble
) -> Floats:
    loss, scored, rows = session.loss, sets[-1], scored_rows(sets, bench.folds[0])
    assert isinstance(loss, Likelihood)
    margin = trial.starting_margins(len(scored.truth), None, scored.offset).take(rows, axis=1)
    margin += bench.output(session, 0, trial)
    shift = Rescaler(loss, scored.truth.take(rows), tolerance=1e-4)(margin)
    # Overfitting calls for a wider spread. Any other change is luck, unless many rows agree.
    is_widening = (np.arange(len(shift)) == 1) & (shift * loss.widening > 0)
    return np.where(is_widening, shift, shift * len(rows) / (len(rows) + _DOUBT_ROWS))


def _fit_corrected(session: Session, sets: Sequence[Examples], params: Params) -> Fitted:
    """Find the rounds and the correction on the last set or a holdout, and fit to all rows."""
    train, loss = sets[0], session.loss
    is_corrected = train.start_margin is None  # which would replace the corrected baseline
    params = _settings(params, **_RECIPE_TREES)
    if is_corrected:
        params = settled(params, metric="rescaled-nloglik")
    schema = with_statistics(train.table.schema, params, loss.n_statistics)
    folds = choose_folds(sets, 1, validation_fraction(params), session.seed)
    bench = Bench(sets, params, schema, folds)
    if not folds:
        return bench.fit(session, None, params, Run(_ROUNDS_WITHOUT_HOLDOUT))
    run = Run(_MOST_ROUNDS, patience=params.early_stopping_rounds or _PATIENCE)
    fitted, trial = stop_and_refit(session, bench, params, run)
    if not is_corrected:
        return fitted
    baseline = fitted.ensemble.baseline + _correction(session, bench, sets, trial)
    return replace(fitted, ensemble=replace(fitted.ensemble, baseline=baseline))


def fit_distribution(
    session: Session, sets: Sequence[Examples], params: Params, earlier: Ensemble | None
) -> Fitted:
    """The automatic fit, or a plain one."""
    if params.n_estimators == "auto" and earlier is None:
        return _fit_corrected(session, sets, params)
    return fit_plainly(session, sets, _plain_settings(params), earlier)
