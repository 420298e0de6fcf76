"""Tuning with Optuna: a search space, and a callback that prunes unpromising trials."""

from typing import Any, Self

import optuna

from slopewood.boosting.callbacks import Round
from slopewood.config.declaration import COUNT
from slopewood.errors import ParameterError

__all__ = ["PruningCallback", "suggest_params"]


def suggest_params(trial: optuna.trial.BaseTrial) -> dict[str, Any]:
    """Draw the parameters of one model, which stops early, from a recommended search space.

    They suit `BoostRegressor`, `BoostClassifier`, `BoostRanker` and `BoostSurvival`. Given
    `study.best_trial`, this returns the best parameters.
    """
    growth = trial.suggest_categorical("growth", ["symmetric", "depthwise", "leafwise"])
    if growth == "leafwise":
        size = {"max_leaves": trial.suggest_int("max_leaves", 4, 128, log=True)}
    else:
        size = {"max_depth": trial.suggest_int("max_depth", 3, 8)}
    return {
        # The rate is fixed, as a pruner compares trials round by round and would favour high rates.
        "learning_rate": 0.05,
        "n_estimators": 3000,
        "early_stopping_rounds": 50,
        "growth": growth,
        **size,
        "min_child_weight": trial.suggest_float("min_child_weight", 0.1, 50.0, log=True),
        "reg_lambda": trial.suggest_float("reg_lambda", 0.1, 50.0, log=True),
        "subsample": trial.suggest_float("subsample", 0.6, 1.0),
        "colsample_bynode": trial.suggest_float("colsample_bynode", 0.25, 1.0),
        **{
            name: trial.suggest_categorical(name, [False, True])
            for name in ("linear_leaves", "extra_trees", "target_statistics")
        },
    }


class PruningCallback:
    """A callback that reports the validation score to a trial, and ends the fit if it is pruned.

    It reports the metric that early stopping watches, negated if its direction is not the study's.
    It follows only the first fit that it sees, so that all trials report comparable curves. That is
    the first fold of a cross-validation, and the first candidate of the default ensemble.

    Parameters
    ----------
    trial : optuna.Trial
    every : int, default=10
        The number of rounds between reports. Each report writes to the study's storage.
    """

    def __init__(self, trial: optuna.Trial, every: int = 10) -> None:
        if every not in COUNT:
            raise ParameterError.of("{every} must be a positive integer; got {!r}.", every)
        self._trial, self._every = trial, every
        self._sign = -1 if trial.study.direction == optuna.study.StudyDirection.MAXIMIZE else 1
        self._n_rounds = 0
        self._is_following = True

    def __call__(self, round_: Round) -> None:
        if round_.is_pilot:
            return
        self._is_following &= round_.index >= self._n_rounds  # a later fit counts from 0 again
        if not self._is_following:
            return
        if round_.validation_loss is None:
            raise ParameterError.of(
                "PruningCallback needs validation rows; set {early_stopping_rounds}, or pass an "
                "{eval_set}."
            )
        self._n_rounds = round_.index + 1
        if self._n_rounds % self._every == 0:
            self._trial.report(self._sign * round_.validation_loss, self._n_rounds)
            if self._trial.should_prune():
                raise optuna.TrialPruned(f"Pruned after {self._n_rounds} rounds.")

    def __deepcopy__(self, _: object) -> Self:
        """scikit-learn's `clone` copies parameters, and a copied study would get the reports."""
        return self
