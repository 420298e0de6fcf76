"""A fit on the GPU gives the CPU's model."""

import numpy as np
import pandas as pd
import pytest
from gpu.parity import SMALL, fit_on_both
from samples import mixed, smooth, with_gaps

import slopewood as sw

SYMMETRIC, LINEAR = {"growth": "symmetric"}, {"linear_leaves": True}
SETTINGS = {
    "depthwise": {},
    "leafwise": {"growth": "leafwise", "max_leaves": 6, "max_depth": None},
    "symmetric": SYMMETRIC | {"min_samples_leaf": 12, "max_depth": 4},
    "penalties": {"reg_alpha": 0.5, "reg_lambda": 0.0, "min_gain": 0.3, "min_child_weight": 9},
    "subsample": {"subsample": 0.6, "n_parallel_trees": 2, "n_estimators": 1},
    "gradient sampling": {"subsample": 0.5, "sampling": "gradient", "min_samples_leaf": 4},
    "columns": {"colsample": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.7},
    "extra trees": {"extra_trees": True},
    "symmetric extra trees": SYMMETRIC | {"extra_trees": True, "colsample_bynode": 0.7},
    "sampled extra trees": {"extra_trees": True, "colsample": 0.6},
    "monotone extra trees": {"extra_trees": True, "monotone_constraints": {"size": 1}},
    "monotone": {"monotone_constraints": {"size": 1, "depth": -1}},
    "symmetric limits": SYMMETRIC | {"monotone_constraints": {"depth": 1}, "max_delta_step": 0.7},
    "smoothing": {"path_smooth": 20.0, "colsample": 0.6},
    "interactions": {"interaction_constraints": [["size", "colour"], ["depth", "shop"]]},
    "linear": LINEAR | {"subsample": 0.8},
    "unguarded": LINEAR | {"linear_guard": False, "linear_lambda": 0.1},
    "monotone linear": LINEAR | {"monotone_constraints": {"size": 1, "depth": -1}},
}


def table_of(n_rows, seed=0):
    """Numbers, gaps, dates, and categories with gaps."""
    X, y = mixed(n_rows, seed)
    X["shop"] = X["shop"].str[-1].where(np.arange(n_rows) % 9 > 0)
    return X, y


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_trees_and_scores_match(n_rows, settings):
    model = sw.BoostRegressor(**SMALL | settings)
    on_gpu, on_cpu = fit_on_both(model, *table_of(n_rows), eval_set=table_of(n_rows // 5, 1))
    assert len(on_gpu.model_.ensemble.nodes) > 8
    assert on_gpu.evals_result_[0]["rmse"] == pytest.approx(on_cpu.evals_result_[0]["rmse"])


@pytest.mark.parametrize(
    ("settings", "is_weighted"),
    [
        ({"loss": "absolute", "subsample": 0.7}, False),
        ({"loss": "quantile", "quantile": [0.2, 0.9]}, True),
        ({"loss": "expectile", "quantile": 0.7}, False),
        ({"loss": "huber"}, True),
        ({"loss": "tweedie", "min_samples_leaf": 8}, True),
    ],
    ids=lambda value: value["loss"] if isinstance(value, dict) else "",
)
def test_losses_match(n_rows, settings, is_weighted):
    X, y = smooth(n_rows, 3, noise=0.3)
    weight = np.arange(n_rows) % 4 if is_weighted else None
    model = sw.BoostRegressor(**SMALL | {"max_depth": 2} | settings)
    fit_on_both(model, X.astype(np.float32), np.exp(y / 2), weight)


@pytest.mark.parametrize(
    ("n_classes", "settings"),
    [
        (2, {"class_subsample": {0: 0.5}}),
        (2, {"loss": "hinge"}),
        (3, LINEAR),
        (3, SYMMETRIC | {"vector_leaves": True, "min_samples_leaf": 3}),
    ],
)
def test_classifiers_match(n_rows, n_classes, settings):
    X, y = table_of(n_rows)
    labels = pd.qcut(y, n_classes, labels=False)
    fit_on_both(sw.BoostClassifier(**SMALL | {"max_depth": 2} | settings), X, labels)


def test_quantiles_of_many_leaves_with_tied_residuals_match(n_rows):
    X, y = smooth(n_rows, 3, noise=1.0)
    model = sw.BoostRegressor(**SMALL | {"max_depth": 7, "loss": "absolute"})
    fit_on_both(model, X, np.where(X[:, 2] > 0, y, y.round()), 1.0 + (X[:, 0] > 0))


def test_very_uneven_weights_keep_their_digits(n_rows):
    X, y = smooth(n_rows, 3, noise=0.3)
    weight = np.where(np.arange(n_rows) % 10, 1e-7, 1.0)
    fit_on_both(sw.BoostRegressor(**SMALL, min_child_weight=0, reg_lambda=0), X, y, weight)


def test_a_column_far_from_zero_gets_the_same_slopes(n_rows):
    X, y = smooth(n_rows, 3)
    on_gpu, _ = fit_on_both(sw.BoostRegressor(**SMALL | LINEAR | {"n_estimators": 1}), X + 1e9, y)
    assert len(on_gpu.model_.ensemble.terms) > 8


def test_groups_are_sampled_whole(n_rows):
    model = sw.BoostRegressor(**SMALL, subsample=0.5, sampling="group")
    fit_on_both(model, *smooth(n_rows, 3), group=np.arange(n_rows) // 7)


def test_features_beyond_one_tile_and_a_late_bin_match(n_rows):
    X = with_gaps(np.random.default_rng(0).normal(size=(n_rows, 18)), 0.05)
    y = np.nan_to_num(X[:, 7] > 1.2) + 2 * np.isnan(X[:, 17])
    on_gpu, _ = fit_on_both(sw.BoostRegressor(n_estimators=1, max_depth=2), X, y)
    assert {7, 17} <= {*on_gpu.model_.ensemble.nodes["column"]}


@pytest.mark.parametrize("layout", ["packed", "too long to pack", "skewed"])
def test_random_thresholds_match_in_each_layout_of_the_cpus_bins(n_rows, layout, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 33 if layout == "skewed" else 16))
    if layout == "skewed":
        monkeypatch.setattr("slopewood.backends.cpu.binning._MIN_SKEWED_CELLS", 0)
        X *= rng.random(X.shape) < 0.15
    X, y = pd.DataFrame(X), X.sum(axis=1)
    if layout == "too long to pack":  # a sample puts long features in both tiles, instead of one
        for column in range(8, 16):
            X[column] = pd.qcut(X[column], 10, labels=False).astype(str)
    settings = {"extra_trees": True, "colsample": 0.75, "max_depth": 2, "max_bins": 4}
    fit_on_both(sw.BoostRegressor(**SMALL | settings), X, y)


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
def test_trees_of_the_usual_size_match(n_rows, growth):
    size = {"max_depth": None, "max_leaves": 31} if growth == "leafwise" else {"max_depth": 6}
    X, y = table_of(n_rows)
    model = sw.BoostRegressor(n_estimators=1, growth=growth, min_samples_leaf=20, **size)
    fit_on_both(model, X[["size", "depth", "shop"]], y)


def test_a_tree_that_takes_several_launches_matches(n_rows):
    settings = {"n_estimators": 1, "growth": "leafwise", "max_leaves": 80, "max_depth": None}
    on_gpu, _ = fit_on_both(sw.BoostRegressor(**SMALL | settings), *smooth(n_rows, 3, noise=0.3))
    assert len(on_gpu.model_.ensemble.nodes) == 159


@pytest.mark.parametrize("n_slots", [2, 7])
@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
def test_histograms_that_cannot_be_kept_are_rebuilt(n_rows, growth, n_slots, monkeypatch):
    from slopewood.backends.cuda import grow

    monkeypatch.setattr(grow, "_MAX_SLOTS", n_slots)
    settings = SMALL | {"n_estimators": 1, "max_depth": 6, "min_samples_leaf": n_rows // 100}
    settings |= {"growth": growth} | ({"max_leaves": 25} if growth == "leafwise" else {})
    on_gpu, _ = fit_on_both(sw.BoostRegressor(**settings), *smooth(n_rows, 3, noise=0.3))
    assert len(on_gpu.model_.ensemble.nodes) > 20


@pytest.mark.parametrize("X", [np.ones((9, 2)), np.ones((1, 1)), np.c_[[np.nan, 1, np.inf] * 3]])
def test_tables_with_little_to_split_match(n_rows, X):
    fit_on_both(sw.BoostRegressor(**SMALL | LINEAR), X, np.arange(len(X)) % 3)


def test_early_stopping_and_a_warm_start_match(n_rows):
    X, y = smooth(n_rows, 3, noise=3.0)
    settings = SMALL | {"n_estimators": 40, "learning_rate": 1.0, "max_depth": 2}
    on_gpu, on_cpu = fit_on_both(sw.BoostRegressor(**settings, early_stopping_rounds=1), X, y)
    n_rounds = on_gpu.n_estimators_
    assert n_rounds < 40
    for model in on_gpu, on_cpu:
        model.set_params(warm_start=True, early_stopping_rounds=None, n_estimators=n_rounds + 1)
        model.fit(X, y)
    np.testing.assert_allclose(on_gpu.predict(X), on_cpu.predict(X), atol=1e-9)


def test_the_default_ensemble_matches(n_rows):
    X, y = smooth(n_rows // 3, 3, noise=0.1)
    settings = {"effort": "fast", "max_depth": 1, "max_bins": 3, "learning_rate": 1.0}
    on_gpu, on_cpu = fit_on_both(sw.BoostRegressor(**settings, early_stopping_rounds=1), X, y)
    assert on_gpu.recipe_["n_trees"] == on_cpu.recipe_["n_trees"] > 0
