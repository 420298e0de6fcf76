"""A stepwise fit gives the models and raw scores that `fit` gives."""

import threading

import numpy as np
import pytest
from samples import mixed, smooth

import slopewood as sw

(TABLE, Y), (NEW, _) = mixed(400, 0), mixed(400, 1)


@pytest.mark.parametrize(
    ("estimator", "y", "rows"),
    [
        (sw.BoostRegressor(subsample=0.5, target_statistics=["colour"]), Y, {}),
        (sw.BoostRegressor(booster="dart", drop_rate=0.5), Y, {"sample_weight": np.exp(Y / 9)}),
        (sw.BoostClassifier(class_weight="balanced"), np.digitize(Y, [0, 1]), {}),
        (sw.BoostRanker(), np.digitize(Y, [0, 1]), {"group": np.arange(400) // 10}),
        (sw.BoostSurvival(loss="aft", aft_scale=2.0), np.exp(Y), {}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_steps_give_the_model_of_a_whole_fit(estimator, y, rows):
    fit = sw.StepwiseFit(estimator, TABLE, y, watch=[NEW], **rows)
    models = []
    for _ in range(4):
        fit.step()
        models.append(fit.model())
    assert not hasattr(estimator, "model_")
    for n_rounds in 2, 4:
        expected = estimator.set_params(n_estimators=n_rounds).fit(TABLE, y, **rows)
        found = models[n_rounds - 1].predict_margin(NEW)
        np.testing.assert_array_equal(found, expected.predict_margin(NEW))
    np.testing.assert_allclose(fit.margins(0), found, atol=1e-12)


def test_a_warm_start_and_a_rate_for_each_step():
    model = sw.BoostRegressor(n_estimators=2, warm_start=True).fit(TABLE, Y)
    fit = sw.StepwiseFit(model, TABLE, Y)
    fit.step(0.5)
    fit.step(0.25)
    model.set_params(n_estimators=4, learning_rate={2: 0.5, 3: 0.25}.get).fit(TABLE, Y)
    assert fit.n_rounds == 4
    np.testing.assert_allclose(fit.margins(), model.predict(TABLE), atol=1e-12)


def test_threads_run_only_within_a_block_or_a_step():
    X, y = smooth(40_000)
    fit, n_idle = sw.StepwiseFit(sw.BoostRegressor(n_jobs=2), X, y), threading.active_count()
    for _ in range(2):
        with fit:
            fit.step()
            assert threading.active_count() == n_idle + 1
        fit.step()
        assert threading.active_count() == n_idle
    expected = sw.BoostRegressor(n_estimators=4, n_jobs=1).fit(X, y)
    np.testing.assert_array_equal(fit.model().predict(X), expected.predict(X))


@pytest.mark.parametrize(
    ("estimator", "word"),
    [
        (sw.BoostRegressor(early_stopping_rounds=3), "early_stopping_rounds"),
        (sw.BoostRegressor(intervals=True), "intervals"),
        (sw.BoostRegressor(updatable=True), "updatable"),
        (sw.BoostRegressor(effort="fast"), "effort"),
        (sw.BoostSurvival(loss="aft"), "aft_scale"),
        (sw.BoostDistribution(), "BoostDistribution"),
        (sw.AdditiveRegressor(), "AdditiveRegressor"),
    ],
)
def test_what_needs_a_whole_fit_is_refused(estimator, word):
    with pytest.raises(sw.ParameterError, match=word):
        sw.StepwiseFit(estimator, TABLE, np.exp(Y))
