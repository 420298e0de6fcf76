"""DART, forests and the linear booster."""

import numpy as np
import pytest
from samples import relative_error, smooth
from scipy import sparse
from sklearn.linear_model import ElasticNet, LogisticRegression

import slopewood as sw
from slopewood.boosting.loop import Dropout

X, Y = smooth(noise=0.5)
NEW, NEW_Y = smooth(seed=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"booster": "dart", "drop_rate": 0},
        {"booster": "dart", "skip_drop": 1},
        {"n_parallel_trees": 3},
    ],
)
def test_without_randomness_it_is_plain_boosting(settings):
    expected = sw.BoostRegressor(n_estimators=5).fit(X, Y).predict(NEW)
    np.testing.assert_allclose(
        sw.BoostRegressor(n_estimators=5, **settings).fit(X, Y).predict(NEW), expected
    )


def test_dart_shares_weight_with_the_tree_that_it_dropped():
    first = sw.BoostRegressor(n_estimators=1, learning_rate=0.4).fit(X, Y).predict(NEW) - Y.mean()
    model = sw.BoostRegressor(n_estimators=2, learning_rate=0.4, booster="dart", drop_rate=1)
    # With the first tree dropped the second is the same, and each gets a weight of 1 / 1.4.
    np.testing.assert_allclose(model.fit(X, Y).predict(NEW) - Y.mean(), 2 * first / 1.4)


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_dart_returns_the_model_that_was_scored(linear_leaves):
    model = sw.BoostRegressor(n_estimators=200, learning_rate=1, booster="dart", one_drop=True)
    model.set_params(early_stopping_rounds=3, linear_leaves=linear_leaves)
    scores = model.fit(X, Y, eval_set=(NEW, NEW_Y)).evals_result_[0]["rmse"]
    assert model.evaluate(NEW, NEW_Y)["rmse"] == pytest.approx(min(scores))
    assert 1 < model.n_estimators_ < len(scores)


def test_a_forest_beats_one_of_its_trees():
    def error(n_trees):
        model = sw.BoostRegressor(n_estimators=1, learning_rate=1, max_depth=None, subsample=0.5)
        return relative_error(
            model.set_params(n_parallel_trees=n_trees).fit(X, Y).predict(NEW), NEW_Y
        )

    assert error(20) < 0.75 * error(1)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_the_linear_booster_reaches_the_elastic_net(form):
    cells = np.where(np.abs(X) < 0.3, 0, X)
    model = sw.BoostRegressor(booster="linear", n_estimators=100, reg_lambda=50, reg_alpha=30)
    model.set_params(linear_guard=False).fit(form(cells), Y)
    expected = ElasticNet(alpha=0.08, l1_ratio=3 / 8, tol=1e-12).fit(cells, Y)
    assert (expected.coef_ == 0).any()
    np.testing.assert_allclose(model.predict(form(NEW)), expected.predict(NEW), atol=1e-8)


def test_the_linear_booster_reaches_logistic_regression():
    model = sw.BoostClassifier(booster="linear", n_estimators=200, linear_guard=False).fit(X, Y > 1)
    expected = LogisticRegression(tol=1e-10).fit(X, Y > 1).predict_proba(NEW)
    np.testing.assert_allclose(model.predict_proba(NEW), expected, atol=1e-5)


def test_a_learning_rate_may_change_by_round():
    stepped = sw.BoostRegressor(n_estimators=2, learning_rate=lambda round_: 0.5 / (round_ + 1))
    by_hand = sw.BoostRegressor(n_estimators=1, learning_rate=0.5, warm_start=True).fit(X, Y)
    by_hand.set_params(n_estimators=2, learning_rate=0.25).fit(X, Y)
    np.testing.assert_array_equal(stepped.fit(X, Y).predict(NEW), by_hand.predict(NEW))


@pytest.mark.parametrize("size", [np.finfo(float).max, 1e200])
@pytest.mark.parametrize(
    "settings",
    [{"booster": "linear"}, {"booster": "linear", "linear_guard": False}, {"extrapolate": 0}],
    ids=str,
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_line_through_huge_cells_is_fitted_and_saved(settings, size, tmp_path):
    signs = np.resize([1.0, 1.0, -1.0, 0.0], 200)
    cells = size * signs[:, None]
    model = sw.BoostRegressor(n_estimators=60, reg_lambda=0, **settings).fit(cells, 3 * signs + 1)
    model.save(tmp_path / "line.slope")
    found = sw.load(tmp_path / "line.slope").predict(cells)
    np.testing.assert_allclose(found, 3 * signs + 1, atol=1e-9)


@pytest.mark.parametrize(
    "settings", [{"booster": "linear"}, {"linear_leaves": True, "monotone_constraints": {0: 1}}]
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_no_slope_of_a_linear_model_or_spline_is_infinite(settings):
    model = sw.BoostRegressor(n_estimators=5, **settings)
    for unit in 1e-320, np.finfo(float).max:
        assert np.isfinite(model.fit(X * unit, Y).model_.ensemble.terms["slope"]).all()
    with pytest.raises(sw.DataError, match="slope of column 0 overflowed"):
        model.fit(X * 1e-200, Y * 1e200)


def test_dart_drops_at_most_max_drop_rounds():
    capped, free = (Dropout(0.5, 0.0, False, 0, limit).dropped(40) for limit in (3, None))
    assert len(capped) == 3 < len(free)
    assert set(capped) < set(free)


def test_some_rounds_share_each_sample_of_rows():
    model = sw.BoostRegressor(n_estimators=6, subsample=0.5, subsample_every=3).fit(X, Y)
    sizes = [model.tree(index).n_rows for index in range(6)]
    assert sizes[:3] == [sizes[0]] * 3 != sizes[3:] == [sizes[3]] * 3
