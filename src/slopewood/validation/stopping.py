"""Early stopping on the mean score of all folds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from slopewood.boosting.callbacks import Scores
from slopewood.errors import ParameterError
from slopewood.estimators.base import Booster
from slopewood.metrics.catalogue import is_greater_better
from slopewood.params.declare import is_set
from slopewood.params.tasks import AdditiveParams
from slopewood.params.usual import settled

Arguments = dict[str, Any]  # X, y, sample_weight, start_margin and group


class FoldArguments(NamedTuple):
    """What `fit` and `evaluate` are given."""

    train: Arguments
    test: Arguments


def _check(estimator: Booster) -> None:
    if isinstance(estimator, AdditiveParams):
        raise ParameterError(
            "stop_on_mean needs rounds that are trees; an additive model has none."
        )
    if isinstance(estimator.n_estimators, str):
        raise ParameterError("stop_on_mean needs an integer n_estimators, as the most rounds.")
    for name in "validation_time", "validation_group":
        if is_set(estimator, name):
            raise ParameterError(
                f"{name} chooses a holdout, which stop_on_mean replaces; give only one."
            )


def _grow(model: Booster, fold: FoldArguments, n_rounds: int) -> Scores:
    """Go on to so many rounds. Returns the scores of those that are added."""
    test = fold.test
    model.set_params(n_estimators=n_rounds).fit(
        **fold.train,
        eval_set=[(test["X"], test["y"], test["sample_weight"], test["start_margin"])],
        eval_group=None if test["group"] is None else [test["group"]],
    )
    return model.evals_result_[0]


def _find_rounds(
    models: Sequence[Booster], folds: Sequence[FoldArguments], most_rounds: int, patience: int
) -> int:
    """Grow all folds to `patience` rounds past the best so far, until that stays the best."""
    means = np.empty(0)  # by round, with lower better
    n_best = 0
    while (n_wanted := min(most_rounds, n_best + patience)) > len(means):
        scores = [_grow(model, fold, n_wanted) for model, fold in zip(models, folds, strict=True)]
        name = [*scores[0]][-1]
        n_added = min(len(own[name]) for own in scores)
        added = np.mean([own[name][:n_added] for own in scores], axis=0)
        if name == "loss-change" and len(means):  # which each fit measures from its own start
            added += means[-1]
        means = np.append(means, -added if is_greater_better(models[0].metric, name) else added)
        n_best = int(np.argmin(means)) + 1
        if len(means) < n_wanted:  # a time limit or a callback has ended some fold
            break
    return n_best


def fit_in_step(estimator: Booster, folds: Sequence[FoldArguments], metric: Any) -> list[Booster]:
    """A model for each fold, with the number of rounds that is best on average."""
    _check(estimator)
    most_rounds = int(estimator.n_estimators)
    patience = estimator.early_stopping_rounds or most_rounds
    # A distribution's "auto" rate would follow n_estimators, which is about to change.
    rate = settled(estimator).learning_rate
    plain = clone(estimator).set_params(
        early_stopping_rounds=None, learning_rate=rate, metric=metric, warm_start=False
    )
    growing = clone(plain).set_params(warm_start=True)
    if has_intervals := getattr(plain, "intervals", False):
        growing.set_params(intervals=False)
    models = [clone(growing) for _ in folds]
    n_best = _find_rounds(models, folds, most_rounds, patience)
    # The first rounds of a longer fit have no calibration, and DART has rescaled them since.
    if has_intervals or plain.booster == "dart":
        return [clone(plain).set_params(n_estimators=n_best).fit(**fold.train) for fold in folds]
    return [
        own.slice(0, n_best).set_params(n_estimators=n_best, warm_start=False) for own in models
    ]
