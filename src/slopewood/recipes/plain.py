"""One fit with the user's settings, after a search for the number of rounds if they ask for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy

from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.params.declare import is_set
from slopewood.params.shared import Params
from slopewood.recipes.holdout import choose_holdout
from slopewood.threads import Team, count_threads
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples, with_schema
from slopewood.training.settings import seed_of
from slopewood.training.trainer import Fitted, Run, Session, Trainer

_PLAIN_RATE, _LINE_RATE = 0.1, 0.5
_MOST_AUTO_ROUNDS = 3000
_PATIENCE = 50
LEAST_HELD_OUT = 4
_ROUNDS_WITHOUT_HOLDOUT = 100
_CELLS_PER_THREAD = 10_000


@contextmanager
def open_session(train: Examples, loss: Loss, params: Params) -> Iterator[Session]:
    """Threads for the fits inside; their checkpoints are deleted if all succeed."""
    n_cells = train.table.n_rows * train.table.schema.n_columns
    with Team(min(count_threads(params.n_jobs), n_cells // _CELLS_PER_THREAD + 1)) as team:
        session = Session(team, loss, seed_of(params.random_state))
        yield session
    for path in session.checkpoints:
        path.unlink(missing_ok=True)


def settled(params: Params, **choices: object) -> Params:
    """A copy in which every "auto" that matters to a plain fit has a value."""
    usual = {"learning_rate": _LINE_RATE if params.booster == "linear" else _PLAIN_RATE}
    result = copy(params)
    for name, value in (usual | choices).items():
        if not is_set(params, name):
            setattr(result, name, value)
    return result


def refresh(session: Session, sets: Sequence[Examples], params: Params, old: Ensemble) -> Fitted:
    """New leaves on an ensemble's trees."""
    sets = with_schema(sets, sets[0].table.schema, session.loss, session.seed)
    return Trainer(session, sets, params).fit(settled(params), Run(old.n_rounds, refreshed=old))


def fit_plainly(
    session: Session, sets: Sequence[Examples], params: Params, earlier: Ensemble | None
) -> Fitted:
    """Fit to the first set of examples, and score the others."""
    is_auto, train, loss = isinstance(params.n_estimators, str), sets[0], session.loss
    n_rounds = (
        (_MOST_AUTO_ROUNDS + (earlier.n_rounds if earlier else 0))
        if is_auto
        else int(params.n_estimators)
    )
    patience, params = (
        params.early_stopping_rounds or (_PATIENCE if is_auto else None),
        settled(params),
    )
    schema = train.table.schema
    if earlier is None:
        schema = with_statistics(schema, params, loss.n_statistics)
    whole = Trainer(
        session, with_schema(sets, schema, loss, session.seed, None, earlier is not None), params
    )
    if not patience or len(sets) > 1:
        return whole.fit(params, Run(n_rounds, earlier, patience))
    if earlier:
        raise ParameterError(
            "warm_start with early stopping needs an eval_set, as the fitted trees have seen every "
            "training row. Pass one, or set n_estimators to an integer."
        )
    held_out = choose_holdout(train, params, loss, session.seed)
    if len(held_out) < LEAST_HELD_OUT:
        if params.early_stopping_rounds:
            raise ParameterError(
                f"early_stopping_rounds needs {LEAST_HELD_OUT} held-out rows, but "
                f"validation_fraction={params.validation_fraction} gives {len(held_out)}."
            )
        return whole.fit(params, Run(_ROUNDS_WITHOUT_HOLDOUT))
    part = (
        Trainer(session, with_schema(sets, schema, loss, session.seed, held_out), params)
        if schema.derived
        else whole
    )
    trial = part.fit(params, Run(n_rounds, None, patience, held_out))
    final = whole.fit(params, Run(trial.ensemble.n_rounds))
    return Fitted(final.schema, final.ensemble, trial.scores)
