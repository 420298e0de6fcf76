"""The automatic fit of a distribution.

Trees learn the spread from training residuals, which shrink faster than those of new rows. Plain
early stopping would end the fit as soon as that shows, long before the centre is learned. So the
held-out rows are scored after a constant correction of the spread, which the model then keeps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.model.ensemble import Ensemble
from slopewood.params.shared import Params
from slopewood.predict.predictor import Predictor
from slopewood.recipes.holdout import choose_holdout
from slopewood.recipes.plain import LEAST_HELD_OUT, settled
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples, with_schema
from slopewood.training.trainer import Fitted, Run, Session, Trainer

_MOST_ROUNDS = 2000
_PATIENCE = 30
_ROUNDS_WITHOUT_HOLDOUT = 10
# Chosen by the held-out likelihood on seven real tables.
_TREES = {"growth": "symmetric", "linear_leaves": True, "reg_lambda": 8.0, "subsample": 0.7}


def _settings(params: Params, is_corrected: bool) -> Params:
    choices: dict[str, object] = {"metric": "rescaled-nloglik"} if is_corrected else {}
    if params.booster != "linear":
        choices |= _TREES | {"target_statistics": True}
        if params.max_depth is None or params.max_leaves != "auto":
            del choices["growth"]
    return settled(params, **choices)


def _correction(
    session: Session, loss: Likelihood, ensemble: Ensemble, scored: Examples, rows: Array | None
) -> Floats:
    margin = ensemble.starting_margins(len(scored.truth), None, scored.offset)
    Predictor.of(ensemble).add_with(session.team.board, session.team.size, margin, scored.table)
    rows = np.arange(len(scored.truth)) if rows is None else rows
    return Rescaler(loss, scored.truth.take(rows), tolerance=1e-4)(margin.take(rows, axis=1))


def fit_spread(session: Session, sets: Sequence[Examples], params: Params) -> Fitted:
    """Find the rounds and the correction on the last set or a holdout, and fit to all rows."""
    train, loss, seed = sets[0], session.loss, session.seed
    assert isinstance(loss, Likelihood)
    is_corrected = train.start_margin is None  # which would replace the corrected baseline
    params = _settings(params, is_corrected)
    schema = with_statistics(train.table.schema, params, loss.n_statistics)
    derived = with_schema(sets, schema, loss, seed)
    trainer = whole = Trainer(session, derived, params)
    held_out = None if len(sets) > 1 else choose_holdout(train, params, loss, seed)
    if held_out is not None and len(held_out) < LEAST_HELD_OUT:
        return whole.fit(params, Run(_ROUNDS_WITHOUT_HOLDOUT))
    if held_out is not None and schema.derived:
        derived = with_schema(sets, schema, loss, seed, held_out)
        trainer = Trainer(session, derived, params)
    patience = params.early_stopping_rounds or _PATIENCE
    trial = trainer.fit(params, Run(_MOST_ROUNDS, None, patience, held_out))
    final = trial if held_out is None else whole.fit(params, Run(trial.ensemble.n_rounds))
    ensemble = final.ensemble
    if is_corrected:
        shift = _correction(session, loss, trial.ensemble, derived[-1], held_out)
        ensemble = replace(ensemble, baseline=ensemble.baseline + shift)
    return replace(final, ensemble=ensemble, scores=trial.scores)
