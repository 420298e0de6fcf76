"""`max_bytes` gives a file within the budget, and a model that keeps the large one's promises."""

import numpy as np
import pandas as pd
import pytest
from samples import mixed, opened, reviews, rmse, saved_bytes, smooth, with_gaps
from scipy import sparse

import slopewood as sw

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
(TABLE, SIGNAL), (NEW, NEW_SIGNAL) = mixed(1500), mixed(1500, 1)
(X, Y), (NEW_X, NEW_Y) = smooth(1500, noise=0.1), smooth(1500, seed=1)
PLAIN = {"n_estimators": 40, "max_depth": 4, "linear_leaves": True, "learning_rate": 0.2}
TIMES = {"time": np.exp(SIGNAL), "event": np.arange(1500) % 5 > 0}
TASKS = {
    "squared": (sw.BoostRegressor, {}, SIGNAL),
    "scales": (sw.BoostRegressor, {}, np.column_stack([1e6 * SIGNAL, 1e-6 * SIGNAL**2])),
    "quantiles": (sw.BoostRegressor, {"loss": "quantile", "quantile": [0.2, 0.8]}, SIGNAL),
    "poisson": (sw.BoostRegressor, {"loss": "poisson"}, 1e3 * np.exp(SIGNAL / 2)),
    "binary": (sw.BoostClassifier, {}, SIGNAL > 1),
    "classes": (sw.BoostClassifier, {}, np.digitize(SIGNAL, [0, 2])),
    "ranking": (sw.BoostRanker, {}, np.digitize(SIGNAL, [0, 1, 2])),
    "cox": (sw.BoostSurvival, {}, TIMES),
    "aft": (sw.BoostSurvival, {"loss": "aft"}, TIMES),
}


def distance(small, large, rows):
    """The difference of two models' raw scores or probabilities, over the second's spread."""
    method = "predict_proba" if hasattr(small, "classes_") else "predict_margin"
    found, expected = getattr(small, method)(rows), getattr(large, method)(rows)
    return np.max(np.sqrt(np.mean((found - expected) ** 2, axis=0)) / expected.std(axis=0))


@pytest.fixture(scope="module")
def small():
    return sw.BoostRegressor(max_bytes=3000, effort="fast").fit(TABLE, SIGNAL)


@pytest.mark.parametrize("task", TASKS)
def test_a_small_model_fills_its_budget_and_imitates_the_large_one(task, tmp_path):
    kind, settings, y = TASKS[task]
    group = {"group": np.arange(1500) // 15} if task == "ranking" else {}
    large = kind(**PLAIN, **settings).fit(TABLE, y, **group)
    model = kind(**PLAIN, **settings, max_bytes=2500).fit(TABLE, y, **group)
    assert 2200 < len(saved_bytes(model, tmp_path)) <= 2500
    assert distance(model, large, NEW) < (0.4 if task == "classes" else 0.3)
    loaded = sw.load(tmp_path / "model.slope")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(loaded.predict_margin(NEW), model.predict_margin(NEW))
    if kind is sw.BoostSurvival:
        curves = [each.predict_survival(NEW, [1.0, 3.0]) for each in (loaded, large)]
        assert np.abs(curves[0] - curves[1]).mean() < 0.08


def test_a_small_model_beats_fewer_trees_of_its_size(small, tmp_path):
    few = sw.BoostRegressor(n_estimators=8, max_depth=3, learning_rate=0.5).fit(TABLE, SIGNAL)
    assert len(saved_bytes(few, tmp_path)) > len(saved_bytes(small, tmp_path))
    assert rmse(small.predict(NEW), NEW_SIGNAL) < 0.9 * rmse(few.predict(NEW), NEW_SIGNAL)


def test_cross_validation_scores_small_models(tmp_path):
    model = sw.BoostRegressor(**PLAIN | {"n_estimators": 9}, max_bytes=1000)
    for fitted in sw.cross_validate(model, X, Y, 2, stop_on_mean=True).models:
        assert len(saved_bytes(fitted, tmp_path)) <= 1000


def test_a_small_model_can_be_refreshed():
    model = sw.BoostRegressor(**PLAIN, max_bytes=1500).fit(X, 1e4 * Y)
    assert rmse(model.refresh(NEW_X, NEW_Y).predict(X), Y) < 0.3 * Y.std()


def test_a_model_that_fits_is_left_as_it_is():
    model = sw.BoostRegressor(**PLAIN, max_bytes=10**6).fit(X, Y)
    assert distance(model, sw.BoostRegressor(**PLAIN).fit(X, Y), NEW_X) == 0


def test_trees_that_fit_once_they_are_rounded_are_kept():
    large = sw.BoostRegressor(n_estimators=30, max_depth=4).fit(X, Y)
    model = sw.BoostRegressor(n_estimators=30, max_depth=4, max_bytes=4000).fit(X, Y)
    assert np.mean(model.apply(X) == large.apply(X)) > 0.99
    assert 0 < distance(model, large, NEW_X) < 0.05


def test_constraints_and_the_depth_hold():
    settings = {"monotone_constraints": {0: -1}, "interaction_constraints": [[0, 1]]}
    model = sw.BoostRegressor(**PLAIN | {"max_depth": 2}, **settings, max_bytes=2000).fit(X, Y)
    rows = np.repeat(NEW_X[:50], 40, axis=0)
    rows[:, 0] = np.tile(np.linspace(-1, 1, 40), 50)
    assert (np.diff(model.predict(rows).reshape(50, 40)) <= 0).all()
    moved = NEW_X * [1, 1, 0, 1] + [0, 0, 0.5, 0]
    assert np.ptp(model.predict(moved) - model.predict(NEW_X * [1, 1, 0, 1])) < 1e-9
    assert np.bincount(model.tree_table()["tree"]).max() <= 7


def test_a_trend_still_continues():
    model = sw.BoostRegressor(**PLAIN, extrapolate=3, max_bytes=2000).fit(X, Y + 5 * X[:, 3])
    near, far = model.predict([[0, 0, 0, 10], [0, 0, 0, 20]])
    assert far - near == pytest.approx(50, rel=0.05)


def test_a_forecast_still_continues(tmp_path):
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=900), "x": X[:900, 0]})
    y = np.arange(900) / 20 + 3 * days["x"] + X[:900, 1]
    model = sw.BoostRegressor(effort="fast", max_bytes=3000).fit(days[:700], y[:700])
    assert len(saved_bytes(model, tmp_path)) <= 3000
    assert rmse(model.predict(days[700:]), y[700:]) < 2  # a level forecast has 6


def test_exposure_and_the_total_are_kept():
    table = pd.DataFrame(X).add_prefix("x").assign(years=np.arange(1500) % 4 / 2)
    y = np.random.default_rng(0).poisson(np.exp(Y / 3 - 1) * table["years"])
    model = sw.BoostRegressor(loss="poisson", exposure="years", effort="fast", max_bytes=1500)
    assert model.fit(table, y).predict(table).sum() == pytest.approx(y.sum(), rel=0.02)


def test_a_column_of_many_categories_keeps_its_commonest(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.zipf(1.2, 8000) % 1500
    table, y = pd.DataFrame({"shop": [f"shop {code}" for code in codes]}), np.sin(codes * codes)
    model = sw.BoostRegressor(**PLAIN, target_statistics=True, max_bytes=2500).fit(table, y)
    header = opened(saved_bytes(model, tmp_path))[0]
    assert 100 < header.count(b"shop ") < 300
    assert rmse(model.predict(table[codes < 20]), y[codes < 20]) < 0.15


def test_a_column_that_has_no_room_is_named():
    table, y = reviews(600)
    names = [np.random.default_rng(i).bytes(900).hex() for i in range(4)]
    table["kind"] = np.resize(names, 600)
    with pytest.warns(UserWarning, match="no room for .* column 'kind'"):
        sw.BoostRegressor(**PLAIN, max_bytes=2000).fit(table, y + 9 * (np.arange(600) % 4))


def test_words_are_kept_if_they_fit(tmp_path):
    (table, y), (new, new_y) = reviews(600), reviews(300, 1)
    large = sw.BoostRegressor(**PLAIN, text_features="review").fit(table, y)
    model = sw.BoostRegressor(**PLAIN, text_features="review", max_bytes=8000).fit(table, y)
    assert len(saved_bytes(model, tmp_path)) <= 8000
    assert rmse(model.predict(new), new_y) < 1.15 * rmse(large.predict(new), new_y)


def test_sparse_rows_weights_and_threads_change_nothing(tmp_path):
    model = sw.BoostRegressor(**PLAIN, max_bytes=1500, n_jobs=1)
    weight = np.repeat([1.0, 0.0], [1500, 100])
    expected = model.fit(np.vstack([X, NEW_X[:100]]), np.append(Y, np.zeros(100)), weight)
    expected = saved_bytes(expected, tmp_path)
    model.set_params(n_jobs=2).fit(np.vstack([X, -NEW_X[:100]]), np.append(Y, np.ones(100)), weight)
    assert saved_bytes(model, tmp_path) == expected
    assert rmse(model.fit(sparse.csr_array(X), Y).predict(NEW_X), NEW_Y) < 0.3 * NEW_Y.std()


@pytest.mark.parametrize("y", [np.ones(1500), X[:, 0] > 0], ids=["constant", "step"])
def test_a_simple_target_needs_little_of_the_budget(y, tmp_path):
    model = sw.BoostRegressor(**PLAIN, max_bytes=900).fit(with_gaps(X) * [0, 1, 1, 1], y)
    assert len(saved_bytes(model, tmp_path)) <= 900
    assert model.predict(X).mean() == pytest.approx(y.mean(), abs=0.1)


def test_explanations_add_up_without_the_statistics_of_the_splits():
    model = sw.BoostRegressor(**PLAIN, max_bytes=1500).fit(X, 5 * X[:, 1] + X[:, 0])
    why = model.explain(NEW_X[:200])
    np.testing.assert_allclose(why.values.sum(axis=1) + why.base, model.predict(NEW_X[:200]))
    assert rmse(why.values[:, 1], 5 * NEW_X[:200, 1]) < 0.6
    assert model.feature_importances_.argmax() == 1
    with pytest.raises(sw.ParameterError, match="kind='gain' needs the statistics"):
        model.importance("gain")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_bytes": 100}, r"max_bytes is too small.* take about \d+ bytes"),
        ({"intervals": True}, "max_bytes needs intervals=False"),
        ({"warm_start": True}, "max_bytes needs warm_start=False"),
        ({"time_limit": 9}, "max_bytes needs time_limit=None"),
        ({"booster": "linear"}, "max_bytes needs booster='trees' or"),
        ({"booster": "boulevard"}, "max_bytes needs booster='trees' or"),
        ({"updatable": "exact"}, "max_bytes needs updatable=False"),
        ({"device": "cuda"}, "max_bytes needs device='cpu'"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(settings, message):
    with pytest.raises(sw.ParameterError, match=message):
        sw.BoostRegressor(**{"max_bytes": 5000} | settings).fit(X, Y)


def test_the_least_budget_that_is_accepted_is_kept(tmp_path):
    spare = []
    for max_bytes in range(200, 700, 17):
        try:
            model = sw.BoostRegressor(n_estimators=2, max_bytes=max_bytes).fit(X, Y)
        except sw.ParameterError:
            continue
        assert model.n_estimators_
        spare.append(max_bytes - len(saved_bytes(model, tmp_path)))
    assert 10 < len(spare) < 29
    assert min(spare) >= 0


def test_a_model_that_has_outgrown_its_budget_is_not_saved(small, tmp_path):
    calibrated = small.calibrate(NEW, NEW_SIGNAL)
    with pytest.raises(sw.ParameterError, match="raise max_bytes"):
        calibrated.save(tmp_path / "model.slope")
    assert len(saved_bytes(calibrated.set_params(max_bytes=None), tmp_path)) > 3000
