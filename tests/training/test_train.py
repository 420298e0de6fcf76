"""Training needs a configuration, and never an estimator."""

import numpy as np
import pytest
from samples import customers, mixed
from sklearn.base import clone

import slopewood as sw
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.training.fit import fit_model, plan_holdout, train
from slopewood.training.reading import read_training_set

TABLE, Y = mixed(400)


@pytest.mark.parametrize("settings", [{"n_estimators": 5}, {"effort": "fast"}], ids=str)
def test_a_configuration_gives_the_estimators_model(settings):
    estimator, config = sw.BoostRegressor(**settings).fit(TABLE, Y), Config.of(**settings)
    model = fit_model(config, [FitArgs(TABLE, Y)]).model
    np.testing.assert_array_equal(model.margins(TABLE, None, "cpu", 1)[0], estimator.predict(TABLE))
    _, loss, dataset = read_training_set(config, FitArgs(TABLE, Y))
    values = train(config, [dataset], loss).ensemble.nodes["value"]
    np.testing.assert_array_equal(values, model.ensemble.nodes["value"])


def test_a_planned_holdout_leaves_every_class_for_training():
    group = np.arange(400) // 40
    labels = np.where(np.arange(400) % 40 < 5, 2 + group, Y > 1)  # each group has a class to itself
    config = Config.of(task="classification")
    is_held_out = plan_holdout(config, FitArgs(TABLE, labels, group=group), 0.2).is_held_out
    assert is_held_out.sum() == 2 * 35
    assert set(labels[~is_held_out]) == set(labels)


def test_a_second_fit_does_not_depend_on_the_first():
    (table, y), _, (new, _) = customers(20, 30, lambda rng, n: rng.normal(size=n))
    times = {"time": np.exp(y), "event": np.ones(len(y))}
    model = sw.BoostSurvival(loss="aft", effort="fast").fit(table, times)
    with pytest.warns(UserWarning, match="unseen"):
        predictions = [one.fit(table, times).predict(new) for one in (clone(model), model)]
    np.testing.assert_array_equal(*predictions)
