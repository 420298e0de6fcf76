"""The pruning callback and the search space, against Optuna itself."""

import numpy as np
import optuna
import pytest
from samples import mixed, smooth
from sklearn.model_selection import KFold, cross_val_score

import slopewood as sw

X, Y = smooth(300, noise=0.3)
X_VAL, Y_VAL = smooth(100, seed=1, noise=0.3)


def new_trial(direction="minimize"):
    """A trial that is never pruned, and a function that gives what it has reported."""
    study = optuna.create_study(direction=direction, pruner=optuna.pruners.NopPruner())
    return study.ask(), lambda: study.trials[0].intermediate_values


@pytest.mark.parametrize(
    ("direction", "metric", "sign"),
    [("minimize", "logloss", 1), ("maximize", "logloss", -1), ("maximize", "auc", 1)],
)
def test_the_reports_are_the_scores_in_the_studys_direction(direction, metric, sign):
    trial, reported = new_trial(direction)
    callback = sw.optuna.PruningCallback(trial)
    model = sw.BoostClassifier(n_estimators=25, metric=["error", metric], callbacks=callback)
    model.fit(X, Y > 1, eval_set=[(X, Y > 1), (X_VAL, Y_VAL > 1)])
    scores = model.evals_result_[1][metric]
    assert reported() == {10: sign * scores[9], 20: sign * scores[19]}


def test_a_trial_that_falls_behind_is_pruned():
    def objective(trial):
        rounds = []
        callbacks = [rounds.append, sw.optuna.PruningCallback(trial)]
        rate = [0.1, 0.001, 0.15][trial.number]
        model = sw.BoostRegressor(n_estimators=20, learning_rate=rate, callbacks=callbacks)
        return model.fit(X, Y, eval_set=(X_VAL, Y_VAL)).evals_result_[0]["rmse"][-1]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert study.trials[1].last_step == 10


@pytest.mark.filterwarnings("error")  # Optuna warns of a step that is reported twice
@pytest.mark.parametrize("eval_set", [None, (X_VAL, Y_VAL)], ids=["holdout", "eval_set"])
def test_only_the_default_ensembles_first_candidate_is_reported(eval_set):
    (trial, reported), rounds = new_trial(), []
    callbacks = [rounds.append, sw.optuna.PruningCallback(trial, every=1)]
    sw.BoostRegressor(callbacks=callbacks).fit(X, Y, eval_set=eval_set)
    first = [seen for seen in rounds if seen.is_trial and seen.candidate == 0 and not seen.fold]
    assert reported() == {seen.index + 1: seen.scores[-1]["rmse"] for seen in first} != {}


def test_the_first_fold_of_a_cross_validation_reports_to_the_real_study():
    trial, reported = new_trial()
    model = sw.BoostRegressor(n_estimators=10, early_stopping_rounds=10)
    model.fit(X[150:], Y[150:])
    expected = {10: model.evals_result_[0]["rmse"][9]}
    cross_val_score(model.set_params(callbacks=sw.optuna.PruningCallback(trial)), X, Y, cv=KFold(2))
    assert reported() == expected


def test_a_fit_that_could_never_be_pruned_is_refused():
    model = sw.BoostRegressor(n_estimators=5, callbacks=sw.optuna.PruningCallback(new_trial()[0]))
    with pytest.raises(sw.ParameterError, match="needs validation rows"):
        model.fit(X, Y)
    with pytest.raises(sw.ParameterError, match="every"):
        sw.optuna.PruningCallback(new_trial()[0], every=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "kind", [sw.BoostRegressor, sw.BoostClassifier, sw.BoostRanker, sw.BoostSurvival]
)
def test_the_search_space_suits_each_estimator_and_can_be_replayed(kind):
    table, y = mixed(300)
    y, group = np.clip(y.round(), 1, 3), np.arange(300) % 20 if kind is sw.BoostRanker else None
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    for _ in range(5):
        params = sw.optuna.suggest_params(trial := study.ask())
        model = kind(**params | {"n_estimators": 3}).fit(table, y, group=group)
        assert [len(scores) for scores in model.evals_result_[0].values()] == [3]
        assert sw.optuna.suggest_params(study.tell(trial, 0.0)) == params
