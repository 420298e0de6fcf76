"""Extreme targets, ratios near zero, and totals."""

import numpy as np
import pandas as pd
import pytest
from samples import relative_error, rmse

import slopewood as sw

X = np.random.default_rng(0).normal(size=(5000, 4))
TRAIN, NEW = slice(2000), slice(2000, None)


@pytest.mark.parametrize("typos", [[990], [9e12], [5000, -5000, 700]])
@pytest.mark.parametrize(
    "model",
    [
        sw.BoostRegressor(),
        sw.BoostRegressor(loss="absolute"),
        sw.BoostDistribution(),
        sw.AdditiveRegressor(),
    ],
    ids=repr,
)
def test_mistyped_targets_do_not_erase_the_model(model, typos):
    mean = 3 * X[:, 0]
    y = mean + np.random.default_rng(1).normal(0, 0.5, 5000)
    y[: len(typos)] = typos
    assert rmse(model.fit(X[TRAIN], y[TRAIN]).predict(X[NEW]), mean[NEW]) < 0.3
    assert model.summary().facts["Outliers"].startswith(f"{len(typos)} far from")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("noise", ["added", "multiplied"])
def test_a_heavy_tail_keeps_its_mean_and_the_signal_is_learned(noise, seed):
    factors = np.random.default_rng(seed).lognormal(0, 2.5, 5000)
    y = 30 * X[:, 0] + factors if noise == "added" else np.exp(X[:, 0]) * factors
    model = sw.BoostRegressor().fit(X[TRAIN], y[TRAIN])
    assert model.predict(X[TRAIN]).mean() == pytest.approx(y[TRAIN].mean(), rel=0.05)
    assert np.corrcoef(model.predict(X[NEW]), X[NEW, 0])[0, 1] > 0.6


def test_a_tail_that_the_features_explain_is_learned_as_it_is():
    y = np.exp(2 * X[:, 0])
    model = sw.BoostRegressor().fit(X[TRAIN], y[TRAIN])
    assert not {"outliers", "heavy_tail"} & set(model.recipe_)
    assert relative_error(model.predict(X[TRAIN]), y[TRAIN]) < 0.1


@pytest.mark.parametrize("lowest", [0, 5, -50])
def test_a_prediction_does_not_flip_as_a_divisor_passes_zero(lowest):
    rng = np.random.default_rng(2)
    debt, income = np.exp(rng.normal(3, 1.5, 1500)), np.round(rng.uniform(lowest, 100, 1500))
    model = sw.BoostClassifier().fit(np.c_[debt, income], debt > 0.6 * np.abs(income))
    assert "ratio" in model.summary().facts["Derived features"]
    at = model.predict_proba([[30.0, 0.0], [30.0, -0.0], [30.0, -0.01], [30.0, 0.01]])[:, 1]
    assert at[0] == at[1] > 0.9
    np.testing.assert_allclose(at, at[0], atol=0.01)


def test_derived_features_can_be_turned_off():
    y = np.sin(2 * (X[:, 0] - X[:, 1]))
    models = (
        sw.BoostRegressor(derived_features=flag).fit(X[:600], y[:600]) for flag in (True, False)
    )
    assert [len(model.model_.schema.derived) > 0 for model in models] == [True, False]


def policies(n_rows=6000):
    rng = np.random.default_rng(2)
    table = pd.DataFrame({"power": rng.normal(size=n_rows), "years": rng.uniform(0.01, 1, n_rows)})
    counts = rng.poisson(0.3 * np.exp(0.5 * table["power"]) * np.sqrt(table["years"]))
    return table, counts, rng.gamma(0.7 * np.maximum(counts, 1), 3000)


@pytest.mark.parametrize("how", ["exposure", "weights", "start margin"])
@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_default_predictions_add_up_to_the_training_total(loss, how):
    table, counts, costs = policies()
    y = {"poisson": counts, "gamma": costs, "tweedie": costs * (counts > 0)}[loss]
    weight = table["years"] if how == "weights" else np.ones(len(y))
    start = np.log(table["years"] * y.mean()) if how == "start margin" else None
    model = sw.BoostRegressor(
        loss=loss, effort="fast", exposure="years" if how == "exposure" else None
    )
    predicted = model.fit(table, y, weight, start_margin=start).predict(table, start)
    assert predicted @ weight == pytest.approx(y @ weight, rel=1e-9)


def test_tweedie_with_exposure_is_a_fit_to_rates_weighted_by_exposure():
    table, counts, costs = policies()
    y, settings = (
        costs * (counts > 0),
        {"loss": "tweedie", "n_estimators": 1, "learning_rate": 1e-12},
    )
    amounts = sw.BoostRegressor(exposure="years", **settings).fit(table, y).predict(table)
    assert amounts.sum() == pytest.approx(y.sum())
    rates = (
        sw.BoostRegressor(**settings).fit(table, y / table["years"], table["years"]).predict(table)
    )
    np.testing.assert_allclose(amounts, rates * table["years"])
