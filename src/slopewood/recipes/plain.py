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
from slopewood.recipes.trials import Bench, choose_folds
from slopewood.threads import Team, count_threads
from slopewood.training.checkpoints import Folder, Store
from slopewood.training.columns import with_dropped_statistics, with_statistics
from slopewood.training.examples import Examples, with_schema
from slopewood.training.settings import seed_of
from slopewood.training.splitter import MIN_HELD_OUT, validation_fraction
from slopewood.training.trainer import Fitted, Run, Session, Trainer

_MOST_AUTO_ROUNDS = 3000
_PATIENCE = 50
_TRIAL_TIME_SHARE = 0.45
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


def stop_and_refit(
    session: Session, bench: Bench, params: Params, run: Run
) -> tuple[Fitted, Ensemble]:
    """Stop early on the bench's fold, and refit that many rounds. Also gives the trial's trees."""
    session.clock.share = 1.0 if bench.folds[0] is None else _TRIAL_TIME_SHARE
    trial = bench.fit(session, 0, params, run)
    session.clock.share = 1.0
    final = bench.refit(session, params, Run(trial.ensemble.n_rounds), [trial.ensemble])
    return Fitted(bench.learned(session), final, trial.scores), trial.ensemble


def fit_plainly(
    session: Session, sets: Sequence[Examples], params: Params, earlier: Ensemble | None
) -> Fitted:
    """Fit to the first set of examples, and score the others."""
    loss, schema = session.loss, sets[0].table.schema
    if isinstance(params.n_estimators, str):
        n_rounds = _MOST_AUTO_ROUNDS + (earlier.n_rounds if earlier else 0)
        run = Run(n_rounds, earlier, params.early_stopping_rounds or _PATIENCE)
    else:
        run = Run(int(params.n_estimators), earlier, params.early_stopping_rounds)
    add_statistics = with_statistics if earlier is None else with_dropped_statistics
    schema = add_statistics(schema, params, loss.n_statistics)
    if run.patience and len(sets) == 1:
        if earlier:
            raise ParameterError(
                "warm_start with early stopping needs an eval_set, as the fitted trees have seen "
                "every training row. Pass one, or set n_estimators to an integer."
            )
        fraction = validation_fraction(params)
        if folds := choose_folds(sets, 1, fraction, session.seed):
            return stop_and_refit(session, Bench(sets, params, schema, folds), params, run)[0]
        if params.early_stopping_rounds:
            raise ParameterError(
                f"early_stopping_rounds needs {MIN_HELD_OUT} held-out rows, but "
                f"validation_fraction={fraction} gives fewer."
            )
        run = Run(_ROUNDS_WITHOUT_HOLDOUT)
    derived = with_schema(sets, schema, loss, session.seed, None, earlier is not None)
    return Trainer(session, derived, params).fit(params, run)
