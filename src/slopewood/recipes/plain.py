"""One fit with the user's settings, after a search for the number of rounds if they ask for it."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from slopewood.boosting.callbacks import Clock, Progress
from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.params.shared import Params
from slopewood.recipes.holdout import choose_holdout
from slopewood.threads import Team, count_threads
from slopewood.training.checkpoints import Folder, Store
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples, with_schema
from slopewood.training.settings import seed_of
from slopewood.training.trainer import Fitted, Run, Session, Trainer

_MOST_AUTO_ROUNDS = 3000
_PATIENCE = 50
LEAST_HELD_OUT = 4
_ROUNDS_WITHOUT_HOLDOUT = 100
_CELLS_PER_THREAD = 10_000


@contextmanager
def open_session(
    train: Examples, loss: Loss, params: Params, store: Store | None = None
) -> Iterator[Session]:
    """Threads for the fits inside; their checkpoints are deleted if all succeed."""
    n_cells = train.table.n_rows * train.table.schema.n_columns
    team = Team(min(count_threads(params.n_jobs), n_cells // _CELLS_PER_THREAD + 1))
    if params.checkpoint is not None:
        store = store or Folder(Path(params.checkpoint))
    with team, closing(Progress(params.verbose)) as bar:
        clock = Clock(params.time_limit, train.truth.shard)
        yield Session(team, loss, seed_of(params.random_state), clock, bar, store)
    if store:
        store.clear()


def refresh(session: Session, sets: Sequence[Examples], params: Params, old: Ensemble) -> Fitted:
    """New leaves on an ensemble's trees."""
    params = copy(params)
    params.callbacks, session = None, replace(session, clock=Clock(None))  # a stop would lose trees
    sets = with_schema(sets, sets[0].table.schema, session.loss, session.seed)
    return Trainer(session, sets, params).fit(params, Run(old.n_rounds, refreshed=old))


def fit_plainly(
    session: Session, sets: Sequence[Examples], params: Params, earlier: Ensemble | None
) -> Fitted:
    """Fit to the first set of examples, and score the others."""
    train, loss, schema = sets[0], session.loss, sets[0].table.schema
    if isinstance(params.n_estimators, str):
        n_rounds = _MOST_AUTO_ROUNDS + (earlier.n_rounds if earlier else 0)
        patience: int | None = params.early_stopping_rounds or _PATIENCE
    else:
        n_rounds, patience = int(params.n_estimators), params.early_stopping_rounds
    if earlier is None:
        schema = with_statistics(schema, params, loss.n_statistics)
    derived = with_schema(sets, schema, loss, session.seed, None, earlier is not None)
    whole = Trainer(session, derived, params)
    if not patience or len(sets) > 1:
        return whole.fit(params, Run(n_rounds, earlier, patience))
    if earlier:
        raise ParameterError(
            "warm_start with early stopping needs an eval_set, as the fitted trees have seen every "
            "training row. Pass one, or set n_estimators to an integer."
        )
    held_out = choose_holdout(train, params, loss, session.seed)
    if (n_held := train.truth.shard.sum(len(held_out))) < LEAST_HELD_OUT:
        if params.early_stopping_rounds:
            raise ParameterError(
                f"early_stopping_rounds needs {LEAST_HELD_OUT} held-out rows, but "
                f"validation_fraction={params.validation_fraction} gives {n_held}."
            )
        return whole.fit(params, Run(_ROUNDS_WITHOUT_HOLDOUT))
    part = whole
    if schema.derived:
        part = Trainer(session, with_schema(sets, schema, loss, session.seed, held_out), params)
    session.clock.share = 0.45
    trial = part.fit(params, Run(n_rounds, None, patience, held_out))
    session.clock.share = 1.0
    if session.clock.used >= 1:
        return trial
    final = whole.fit(params, Run(trial.ensemble.n_rounds))
    is_whole = final.ensemble.n_rounds == trial.ensemble.n_rounds
    return Fitted(final.schema, final.ensemble, trial.scores) if is_whole else trial
