"""Trends that go on past the data, and which columns get slopes."""

import numpy as np
import pandas as pd
import pytest
from samples import leaves_of, smooth, trees_of

import slopewood as sw

X, Y = smooth(noise=0.1)


def forecast(first_day, **settings):
    days = np.arange(2000)
    table = pd.DataFrame({"date": pd.date_range(first_day, periods=2000)})
    table["season"] = table["date"].dt.day_of_year
    y = (
        0.01 * days
        + np.sin(2 * np.pi * days / 365.25)
        + np.random.default_rng(0).normal(0, 0.1, 2000)
    )
    model = sw.BoostRegressor(**settings).fit(table[:1600], y[:1600])
    return model.predict(table[1600:]) - y[1600:]


@pytest.mark.parametrize("n_estimators", [100, "auto"])
@pytest.mark.parametrize("linear_leaves", [False, True])
def test_a_dates_trend_is_forecast_whatever_the_year(linear_leaves, n_estimators):
    settings = {"n_estimators": n_estimators, "linear_leaves": linear_leaves, "extrapolate": "date"}
    errors = forecast("1990-01-01", **settings)
    assert np.linalg.norm(errors) < np.linalg.norm(forecast("1990-01-01", n_estimators=100)) / 3
    np.testing.assert_allclose(forecast("2018-01-01", **settings), errors, atol=1e-9)


def test_only_the_named_column_goes_on():
    model = sw.BoostRegressor(n_estimators=50, linear_leaves=True, extrapolate=0).fit(X, Y)
    for column, slope in enumerate([2, 0, 0, 0]):
        near, far = (np.where(np.arange(4) == column, value, X) for value in (2, 12))
        found = (model.predict(far) - model.predict(near)) / 10
        np.testing.assert_allclose(found, slope, rtol=0.05)


def test_only_linear_features_get_slopes():
    model = sw.BoostRegressor(n_estimators=10, linear_leaves=True, linear_features=[2]).fit(X, Y)
    leaves = [leaf for root in trees_of(model) for leaf in leaves_of(root)]
    assert {slope.column for leaf in leaves for slope in leaf.slopes} == {"x2"}


@pytest.mark.parametrize(
    "settings", [{"linear_leaves": True}, {"extrapolate": [0, 2]}, {"booster": "linear"}]
)
def test_a_columns_unit_and_origin_change_nothing(settings):
    def moved(cells):
        return cells * [1e6, 1e-6, 3, 1] + [0, 1, 1e4, -7]

    model, new = sw.BoostRegressor(n_estimators=10, **settings), 2 * smooth(seed=1)[0]
    expected = model.fit(X, Y).predict(new)
    np.testing.assert_allclose(model.fit(moved(X), Y).predict(moved(new)), expected, atol=1e-6)
