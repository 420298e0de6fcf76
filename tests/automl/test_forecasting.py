"""The default ensemble on dates that lie beyond its training rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import leaves_of, panel, rmse, trees_of
from scipy.special import expit
from scipy.stats import multivariate_normal

import slopewood as sw
from slopewood.automl import structural
from slopewood.automl.series import panel_series
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.estimators.base import with_model
from slopewood.training.reading import read_training_set

pytestmark = pytest.mark.filterwarnings("ignore:X holds")
N_DAYS = 1200
TIME = np.arange(N_DAYS) / N_DAYS
PAST = TIME < 0.82
RNG = np.random.default_rng(0)
DAYS = pd.DataFrame(
    {"date": pd.date_range("2019-03-01", periods=N_DAYS), "x": RNG.normal(size=N_DAYS)}
)
NOISE = RNG.normal(0, 0.4, N_DAYS)
SEASON = 1.5 * np.sin(2 * np.pi * np.arange(N_DAYS) / 365.25)


def fitted(y, table=DAYS, past=PAST, **settings):
    return sw.BoostRegressor(effort="fast", **settings).fit(table[past], y[past])


@pytest.mark.parametrize(
    ("level", "max_error"),
    [
        (6 * TIME, 0.2),  # the last level would have an error of 0.62
        (6 * TIME + SEASON, 0.25),
        (6 * np.minimum(TIME, 0.55), 0.2),
        (-6 * np.abs(TIME - 0.55), 0.45),
        (2.0 * (TIME > 0.75), 0.4),
        (SEASON, 0.25),
        (0 * TIME, 0.15),
    ],
    ids=["line", "line and season", "stopped", "reversed", "shifted", "season", "constant"],
)
def test_a_trend_goes_on_only_if_it_still_holds(level, max_error):
    mean = level + DAYS["x"]
    # One draw of the noise can halve or double the error of a forecast.
    noises = NOISE, *np.random.default_rng(1).normal(0, 0.4, (4, N_DAYS))
    errors = [rmse(fitted(mean + noise).predict(DAYS[~PAST]), mean[~PAST]) for noise in noises]
    assert np.mean(errors) < max_error


def test_a_random_walk_is_forecast_about_as_well_as_by_its_last_value():
    errors = []
    for seed in range(6):
        walk = np.random.default_rng(seed).normal(0, 0.1, N_DAYS).cumsum()
        predicted = fitted(walk + NOISE, DAYS[["date"]]).predict(DAYS[~PAST])
        errors.append([rmse(guess, walk[~PAST]) for guess in (predicted, walk[PAST][-1])])
    ours, best = np.square(errors).mean(axis=0) ** 0.5
    assert ours < 1.3 * best


def test_a_forecast_is_constant_in_the_far_future_and_leaves_training_dates_alone():
    model = fitted(6 * TIME + NOISE)
    far = model.predict(pd.DataFrame({"date": pd.to_datetime(["2030", "2090"]), "x": 0.0}))
    assert far[0] == pytest.approx(far[1], abs=0.2) == pytest.approx(6 * 0.82 * 2, abs=0.5)
    without = model.model_.ensemble.only(np.arange(n := model.model_.ensemble.n_trees) < n - 1)
    bare = with_model(model, replace(model.model_, ensemble=without))
    rows = pd.concat([DAYS[PAST], DAYS[:1].assign(date=DAYS["date"][:1].shift())])
    np.testing.assert_allclose(model.predict(rows), bare.predict(rows), atol=1e-12)


@pytest.mark.parametrize("loss", ["poisson", "absolute", "squared_log"])
def test_other_losses_follow_a_trend(loss):
    mean = np.exp(3 + 2 * TIME)
    y = np.random.default_rng(0).poisson(mean)
    mean, y = (mean, y) if loss != "absolute" else (40 * TIME, 40 * TIME + 5 * NOISE)
    last_level = rmse(mean[PAST][-1], mean[~PAST])
    assert rmse(fitted(y, loss=loss).predict(DAYS[~PAST]), mean[~PAST]) < 0.4 * last_level


@pytest.mark.parametrize("n_classes", [2, 3])
def test_a_classifier_follows_a_trend(n_classes):
    table, rng = DAYS.loc[DAYS.index.repeat(8)], np.random.default_rng(0)
    chance, past = expit(8 * TIME - 6.5).repeat(8), PAST.repeat(8)
    y = (rng.random(len(table)) < chance) * rng.integers(1, n_classes, len(table))
    model = sw.BoostClassifier(effort="fast").fit(table[past], y[past])
    last_level = rmse(chance[past][-1], chance[~past])
    assert rmse(1 - model.predict_proba(table[~past])[:, 0], chance[~past]) < 0.5 * last_level


@pytest.mark.parametrize(
    "ids",
    [
        lambda shop: {"shop": shop.astype(str)},
        lambda shop: {"shop": shop},
        lambda shop: {"shop": (shop // 4).astype(str), "item": shop % 4},
    ],
    ids=["text", "numbers", "two columns"],
)
def test_each_series_has_its_trend(ids):
    table, y, mean, past = panel()
    table = table.assign(**ids(table["shop"].astype(int)))
    model = fitted(y, table, past)
    assert rmse(model.predict(table[~past]), mean[~past]) < 0.35  # the last levels give 0.55
    assert "for each 'shop'" in model.summary().facts["Trend"]


def test_ids_are_told_from_other_whole_numbers():
    table, y, *_ = panel()
    rng = np.random.default_rng(0)
    table.insert(0, "visits", rng.integers(100, size=len(table)))
    for rows, columns in (table, (2,)), (table.assign(shop=rng.permutation(table["shop"])), ()):
        train = read_training_set(Config.of(), FitArgs(rows, y)).dataset
        assert panel_series(train, 0).columns == columns


def test_holidays_on_a_date_and_on_a_weekday_are_found():
    dates = pd.Series(pd.date_range("2010", "2017-12-31"))
    month, day = dates.dt.month, dates.dt.day
    is_thanksgiving = (month == 11) & day.between(22, 28) & (dates.dt.day_of_week == 3)
    mean = -3.0 * is_thanksgiving + 2.0 * ((month == 7) & (day == 4)) + (dates.dt.day_of_week > 4)
    y = mean + np.random.default_rng(0).normal(0, 0.3, len(dates))
    y[400] -= 5  # one storm is no holiday
    table, past = dates.to_frame("date"), dates < "2016"
    model = fitted(y, table, past)
    assert np.abs(model.predict(table[~past]) - mean[~past]).max() < 0.8
    assert "holiday" in model.summary().facts["Time"]


def test_monthly_rows_get_no_weekday_and_no_day_of_the_month():
    table = pd.DataFrame({"month": pd.date_range("1990", periods=360, freq="ME")})
    y = np.sin(np.arange(360) * np.pi / 6) + np.cumsum(NOISE[:360]) / 4
    assert fitted(y, table, slice(None)).summary().facts["Time"].endswith(": day of year")


def test_recent_rows_count_more_only_if_that_helps():
    X = np.random.default_rng(1).normal(size=(N_DAYS * 3, 12))
    table = pd.DataFrame(X).add_prefix("x").assign(date=DAYS["date"].to_numpy().repeat(3))
    time, past = TIME.repeat(3), PAST.repeat(3)
    steady = X.sum(axis=1)
    changing = (X * np.cos(4 * time[:, None] + np.arange(12))).sum(axis=1)
    notes = [fitted(y, table, past).summary().facts["Recent rows"] for y in (steady, changing)]
    assert ["halves" in note for note in notes] == [False, True]


@pytest.mark.parametrize(
    "setting",
    [
        {"monotone_constraints": {"date": -1}},
        {"linear_leaves": False},
        {"linear_features": ["x"]},
        {"feature_weights": {"date": 0}, "colsample": 0.9},
        {"extrapolate": "date"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_governs_the_date_wins(setting):
    model = fitted(6 * TIME + NOISE, **setting)
    assert model.summary().facts["Trend"] == f"not forecast, because of {next(iter(setting))}"
    if "extrapolate" not in setting:
        assert np.diff(model.predict(DAYS[~PAST].assign(x=0.0))[::7]).max() < 0.05


def test_the_series_obey_interaction_constraints_and_size_limits():
    table, y, _, past = panel()
    model = fitted(y, table, past, interaction_constraints=[["date", "x"], ["shop", "x"]])
    by_shop = model.predict(table.assign(x=0.0)).reshape(-1, 20)
    assert np.ptp(by_shop - by_shop[0], axis=1).max() < 1e-9
    assert max(len(leaves_of(t)) for t in trees_of(fitted(y, table, past, max_leaves=8))) <= 8


def test_a_trend_that_the_eval_set_contradicts_is_left_out():
    y = 6 * np.minimum(TIME, 0.82) + NOISE
    model = sw.BoostRegressor(effort="fast").fit(
        DAYS[PAST], y[PAST], eval_set=(DAYS[~PAST], y[~PAST])
    )
    assert model.summary().facts["Trend"].startswith("left out")
    assert rmse(model.predict(DAYS[~PAST]), y[~PAST]) < 0.45


def test_a_forecast_saves_explains_exports_and_ignores_the_threads(tmp_path):
    table, y, _, past = panel()
    y = y + np.sin(table["date"].dt.day_of_year / 58).to_numpy()
    models = [sw.BoostRegressor(n_jobs=n, max_depth=7).fit(table[past], y[past]) for n in (1, 2)]
    models[1].save(tmp_path / "model.slope")
    later = table[~past][::7].copy()
    later.iloc[0, 1], later.iloc[1, 1], later.iloc[2, 0] = "new", None, None
    model, expected = sw.load(tmp_path / "model.slope"), models[0].predict(later)
    np.testing.assert_array_equal(model.predict(later), expected)
    assert model.predict_one(later.iloc[5].to_dict()) == pytest.approx(expected[5])
    for background in None, table[past][::100]:
        explanation = model.explain(later, background=background)
        np.testing.assert_allclose(explanation.values.sum(axis=1) + explanation.base, expected)
    for target in "onnx", "c", "sqlite", "duckdb":
        assert model.export(tmp_path / "exported", target, verify=later) < 1e-4


def test_the_likelihood_and_the_forecast_are_those_of_a_gaussian_process():
    rng = np.random.default_rng(0)
    times, noise, y = np.sort(rng.random(9)), rng.uniform(0.5, 2, 9), rng.normal(size=9)
    variances = structural._variances(5)[:, :-1].clip(max=50)
    covariances, out = structural._covariances(times, times), np.empty((5, 11))
    structural._solve(variances, covariances, noise, y, np.empty((11, 9)), out)
    contrasts, logs = np.diff(np.eye(9), axis=0), []
    for weights, found in zip(variances, out, strict=True):
        covariance = np.tensordot(weights, covariances, 1) + np.diag(noise)
        inverse = np.linalg.inv(covariance)
        mean = inverse.sum(axis=0) @ y / inverse.sum()
        np.testing.assert_allclose(found[:-1], [*inverse @ (y - mean), mean])
        scale = (y - mean) @ inverse @ (y - mean) / 8
        differences = multivariate_normal(cov=scale * contrasts @ covariance @ contrasts.T)
        logs.append(differences.logpdf(contrasts @ y))
    np.testing.assert_allclose(np.diff(out[:, -1]), np.diff(logs), atol=1e-9)
