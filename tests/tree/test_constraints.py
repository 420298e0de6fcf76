"""Monotone and interaction constraints, and limits on a leaf's value."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from samples import leaves_of, nodes_of, relative_error, smooth, trees_of, with_gaps
from sklearn.linear_model import LinearRegression

import slopewood as sw

X, Y = smooth(noise=0.3)
GROWTHS = ["depthwise", "leafwise", "symmetric"]
LOSSES = [
    "squared",
    "absolute",
    "huber",
    "quantile",
    "expectile",
    "poisson",
    "gamma",
    "tweedie",
    "log",
    "hinge",
    "ndcg",
    "cox",
    "aft",
]
OPTIONS = [
    {},
    {"booster": "dart"},
    {"path_smooth": 10},
    {"max_delta_step": 0.3},
    {"extra_trees": True},
    {"subsample": 0.5, "sampling": "gradient"},
    {"n_parallel_trees": 2, "colsample_bynode": 0.6},
    {"reg_alpha": 1, "min_samples_leaf": 5},
    {"extrapolate": [0, 2]},
    {"splits": "approx", "max_bins": 16},
    {"target_statistics": ["kind"]},
]


def fitted(loss, table, signal, **settings):
    if loss in ("log", "hinge"):
        return sw.BoostClassifier(loss=loss, **settings).fit(table, signal > 0)
    if loss == "ndcg":
        group = np.arange(len(signal)) // 20
        return sw.BoostRanker(**settings).fit(table, np.digitize(signal, [0, 1]), group=group)
    if loss in ("cox", "aft"):
        y = {"time": np.exp(signal), "event": np.arange(len(signal)) % 4 > 0}
        return sw.BoostSurvival(loss=loss, **settings).fit(table, y)
    levels = {"quantile": [0.2, 0.8]} if loss in ("quantile", "expectile") else {}
    return sw.BoostRegressor(loss=loss, **levels, **settings).fit(table, np.exp(signal / 2))


def worst_violation(model, table, column, sign):
    """Sweep a column across every threshold, and far beyond the data, in several rows."""
    nodes = model.model_.ensemble.nodes
    thresholds = nodes["threshold"][(nodes["left"] > 0) & (nodes["column"] == column)]
    thresholds = thresholds[np.isfinite(thresholds)]
    sweep = np.sort(
        [*thresholds, *np.nextafter(thresholds, -9), *np.linspace(-2, 2, 41), -1e6, 1e6]
    )
    rows = table.iloc[np.arange(25).repeat(len(sweep))].copy()
    rows[column] = np.tile(sweep, 25)
    rows[3] *= 3
    margins = model.predict_margin(rows).reshape(25, len(sweep), -1)
    return (-sign * np.diff(margins, axis=1)).max()


@pytest.mark.parametrize("growth", GROWTHS)
@pytest.mark.parametrize("loss", LOSSES)
def test_no_monotone_constraint_is_ever_broken(loss, growth):
    first = 3 * (3 * LOSSES.index(loss) + GROWTHS.index(growth))
    leaves = [{}, {"linear_leaves": True}, {"linear_leaves": True, "linear_guard": False}]
    for seed, leaf in enumerate(leaves, first):
        rng = np.random.default_rng(seed)
        cells, option = rng.uniform(-1, 1, (400, 4)), OPTIONS[seed % len(OPTIONS)]
        signal = np.sin(5 * cells[:, 0]) + cells[:, 0] + 2 * cells[:, 1] * cells[:, 2]
        table = pd.DataFrame(with_gaps(cells, 0.1 * (seed % 2), seed))
        table["kind"] = rng.choice(list("abcde"), 400)
        settings = leaves[1] | option if "extrapolate" in option else leaf | option
        model = fitted(
            loss,
            table,
            signal + 0.3 * rng.normal(size=400),
            n_estimators=8,
            learning_rate=0.5,
            growth=growth,
            monotone_constraints={0: 1, 1: -1},
            **settings,
        )
        assert worst_violation(model, table, 0, 1) < 1e-12, settings
        assert worst_violation(model, table, 1, -1) < 1e-12, settings


def test_the_sweep_finds_violations_without_a_constraint():
    table = pd.DataFrame(X)
    assert worst_violation(sw.BoostRegressor(n_estimators=8).fit(table, Y), table, 2, 1) > 0.01


def test_constrained_leaves_keep_real_slopes():
    def target(cells):
        return 2 * cells[:, 0] + np.exp(cells[:, 1]) + np.tanh(2 * cells[:, 2]) * (cells[:, 0] + 1)

    new = smooth(seed=1)[0]
    y = target(X) + 0.05 * np.random.default_rng(0).normal(size=len(X))
    model = sw.BoostRegressor(n_estimators=100, monotone_constraints={1: 1, 2: 1})
    constant, linear = (
        relative_error(
            model.set_params(linear_leaves=is_linear).fit(X, y).predict(new), target(new)
        )
        for is_linear in (False, True)
    )
    assert linear < 0.8 * constant


def test_a_monotone_spline_is_the_best_rising_one_and_resumes():
    x = np.linspace(-1, 1, 1000)
    table = np.where(np.arange(1000) % 10 == 5, np.nan, x)[:, None]
    settings = {"linear_leaves": True, "monotone_constraints": [1], "min_gain": 1e9}
    model = sw.BoostRegressor(n_estimators=30, reg_lambda=0, **settings).fit(table, np.sin(4 * x))
    knots = np.unique(model.model_.ensemble.terms[["low", "high"]].tolist())
    basis = (table - knots[:-1]).clip(0, np.diff(knots))
    basis = np.nan_to_num(basis - np.nanmean(basis, axis=0))
    expected = LinearRegression(positive=True).fit(basis, np.sin(4 * x)).predict(basis)
    np.testing.assert_allclose(model.predict(table), expected, atol=1e-4)
    model = sw.BoostRegressor(n_estimators=6, linear_leaves=True, monotone_constraints={0: 1, 1: 1})
    whole = model.fit(X, Y).predict(X)
    model.set_params(n_estimators=3).fit(X, Y).set_params(n_estimators=6, warm_start=True)
    np.testing.assert_allclose(model.fit(X, Y).predict(X), whole)


def test_a_series_constrains_the_columns_that_it_names(tmp_path):
    table, signs = pd.DataFrame(X[:, :2], columns=["a", "b"]), {"b": -1, "a": 0}
    expected = sw.BoostRegressor(n_estimators=5, monotone_constraints=signs).fit(table, Y)
    model = sw.BoostRegressor(n_estimators=5, monotone_constraints=pd.Series(signs)).fit(table, Y)
    np.testing.assert_array_equal(model.predict(table), expected.predict(table))
    model.save(tmp_path / "model.slope")
    assert sw.load(tmp_path / "model.slope").monotone_constraints == signs


def paths(node, above=frozenset()):
    if node.is_leaf:
        yield above | {slope.column for slope in node.slopes}
    else:
        yield from paths(node.left, above | {node.column})
        yield from paths(node.right, above | {node.column})


@pytest.mark.parametrize("growth", GROWTHS)
def test_a_path_stays_within_one_group_or_one_column(growth):
    y = X.prod(axis=1) + X[:, 0] * X[:, 1] + X[:, 1] * X[:, 2] + X.sum(axis=1)
    model = sw.BoostRegressor(n_estimators=40, growth=growth, linear_leaves=True)
    model.set_params(interaction_constraints=[[0, 1], [1, 2]]).fit(X, y)
    found = {" ".join(sorted(path)) for root in trees_of(model) for path in paths(root)}
    assert {"x0 x1", "x1 x2", "x3"} <= found <= {"x0 x1", "x1 x2", "x0", "x1", "x2", "x3"}


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_no_tree_moves_a_row_by_more_than_the_largest_step(linear_leaves):
    model = sw.BoostRegressor(n_estimators=5, learning_rate=0.5, max_delta_step=0.2)
    stages = list(model.set_params(linear_leaves=linear_leaves).fit(X, Y).staged_predict(5 * X))
    assert np.abs(np.diff(stages, axis=0)).max() == pytest.approx(0.1)


def test_smoothing_averages_each_node_with_its_parent():
    root = sw.BoostRegressor(n_estimators=1, learning_rate=1, path_smooth=30).fit(X, Y).tree(0)
    assert len(leaves_of(root)) > 8
    for parent in nodes_of(root):
        for child in () if parent.is_leaf else (parent.left, parent.right):
            step = -child.grad_sum / (child.hess_sum + 1)
            expected = (child.n_rows * step + 30 * parent.value) / (child.n_rows + 30)
            assert child.value == pytest.approx(expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"monotone_constraints": {"sise": 1}}, "Did you mean 'size'"),
        ({"monotone_constraints": {"size": 2}}, "-1, 0 or 1; got 2 for 'size'"),
        ({"monotone_constraints": {"kind": 1}}, "'kind', which holds categories"),
        ({"monotone_constraints": [1]}, "each of the 2 columns"),
        ({"interaction_constraints": ["size"]}, "list of lists"),
        ({"extrapolate": "kind"}, "'kind', which holds categories"),
        ({"linear_features": "size"}, "linear_features needs linear_leaves=True"),
    ],
)
def test_a_bad_constraint_is_named(settings, message):
    table = pd.DataFrame({"size": X[:, 0], "kind": np.where(X[:, 1] > 0, "a", "b")})
    with pytest.raises(ValueError, match=message):
        sw.BoostRegressor(n_estimators=1, **settings).fit(table, Y)


@pytest.mark.parametrize("settings", [{}, {"n_estimators": 30, "linear_leaves": True}])
@pytest.mark.parametrize("library", ["pandas", "polars", "arrow"])
def test_a_constraint_follows_the_order_of_an_ordered_categorical(library, settings, tmp_path):
    grades, rng = ["poor", "fair", "unseen", "good", "best"], np.random.default_rng(0)

    def table(labels):
        if library == "polars":
            return pl.DataFrame({"grade": pl.Series(labels, dtype=pl.Enum(grades))})
        frame = pd.DataFrame({"grade": pd.Categorical(labels, grades, ordered=True)})
        return frame if library == "pandas" else pa.table(frame)

    codes = rng.choice([0, 1, 3, 4], 800)
    y = np.array([0, 3, 0, 2, 5])[codes] + rng.normal(0, 0.1, 800)
    model = sw.BoostRegressor(monotone_constraints={"grade": 1}, **settings)
    model.fit(table([grades[code] for code in codes]), y).save(tmp_path / "model.slope")
    predicted = sw.load(tmp_path / "model.slope").predict(table(grades))
    assert np.diff(predicted).min() >= 0
    np.testing.assert_allclose(predicted, [0, 2.5, 2.5, 2.5, 5], atol=0.3)
    with pytest.raises(sw.ParameterError, match="'grade', which holds categories without an order"):
        model.fit(pd.DataFrame({"grade": codes.astype(str)}), y)
