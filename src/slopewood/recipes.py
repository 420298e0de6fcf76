"""From parameters to fits: one plain fit, or a search for the number of rounds and then a fit."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Array
from slopewood.errors import ParameterError
from slopewood.losses import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.params import Params
from slopewood.rng import Stream, generator
from slopewood.threads import Team, count_threads
from slopewood.training import Examples, Fitted, Trainer

_PLAIN_RATE = 0.1
_AUTO_RATE = 0.05
_MOST_AUTO_ROUNDS = 3000
_PATIENCE = 50
_LEAST_HELD_OUT = 4
_ROUNDS_WITHOUT_HOLDOUT = 100
_CELLS_PER_THREAD = 10_000


def _seed(random_state: int | np.random.RandomState | None) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return int(np.random.default_rng().integers(2**63) if random_state is None else random_state)


def choose_holdout(train: Examples, share: float, by_class: bool, seed: int) -> Array:
    """A random share of the rows of positive weight, which leaves every class a training row."""
    rows = np.arange(len(train.y)) if train.weight is None else np.flatnonzero(train.weight)
    rows = generator(seed, Stream.HOLDOUT).permutation(rows)
    strata = train.y[rows].astype(np.int32) if by_class else np.zeros(len(rows), np.int32)
    sizes = np.bincount(strata)
    n_held = np.minimum(np.rint(share * sizes), sizes - 1)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(rows[np.argsort(strata, kind="stable")][rank < np.repeat(n_held, sizes)])


def fit_ensemble(
    sets: Sequence[Examples], loss: Loss, params: Params, by_class: bool, earlier: Ensemble | None
) -> Fitted:
    """Fit to the first set of examples, and score the others."""
    is_auto = isinstance(params.n_estimators, str)
    n_rounds = _MOST_AUTO_ROUNDS if is_auto else int(params.n_estimators)
    patience = params.early_stopping_rounds or (_PATIENCE if is_auto else None)
    default_rate = _AUTO_RATE if is_auto else _PLAIN_RATE
    rate = default_rate if isinstance(params.learning_rate, str) else float(params.learning_rate)
    train, seed = sets[0], _seed(params.random_state)
    if earlier and patience and len(sets) == 1:
        raise ParameterError(
            "warm_start with early stopping needs an eval_set, as the fitted trees have seen every "
            "training row. Pass one, or set n_estimators to an integer."
        )
    n_cells = train.table.n_rows * train.table.schema.n_columns
    with Team(min(count_threads(params.n_jobs), n_cells // _CELLS_PER_THREAD + 1)) as team:
        trainer = Trainer(team, sets, loss, params, seed)
        if not patience or len(sets) > 1:
            return trainer.fit(params, n_rounds, rate, earlier, patience)
        held_out = choose_holdout(train, params.validation_fraction, by_class, seed)
        if len(held_out) < _LEAST_HELD_OUT:
            if params.early_stopping_rounds:
                raise ParameterError(
                    f"early_stopping_rounds needs {_LEAST_HELD_OUT} held-out rows, but "
                    f"validation_fraction={params.validation_fraction} gives {len(held_out)}."
                )
            return trainer.fit(params, _ROUNDS_WITHOUT_HOLDOUT, rate)
        trial = trainer.fit(params, n_rounds, rate, None, patience, held_out)
        return Fitted(trainer.fit(params, trial.ensemble.n_rounds, rate).ensemble, trial.losses)
