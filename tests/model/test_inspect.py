"""Slopes, importance, leaf indices, and trees as text and tables."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import nodes_of, smooth, trees_of, with_gaps
from sklearn.feature_selection import SelectFromModel

import slopewood as sw

X, Y = smooth(800, noise=0.1)


def differences(model, X, width):
    shifts = np.eye(X.shape[1]) * width / 2
    changes = [model.predict_margin(X + step) - model.predict_margin(X - step) for step in shifts]
    return np.nan_to_num(np.stack(changes, axis=1) / width)


@pytest.mark.parametrize(
    "settings",
    [
        {"linear_leaves": True},
        {"linear_leaves": True, "linear_guard": False},
        {"extrapolate": [0]},
        {"booster": "linear"},
        {"linear_leaves": True, "monotone_constraints": [1, 0, 0, 0]},
        {"linear_leaves": True, "loss": "quantile", "quantile": [0.2, 0.8]},
    ],
    ids=str,
)
def test_slopes_equal_tiny_differences(settings):
    model = sw.BoostRegressor(n_estimators=5, **settings).fit(with_gaps(X), Y)
    new = with_gaps(np.vstack([X, 1.3 * smooth(100, seed=1)[0]]))
    assert np.abs(model.slopes(new)).max() > 0.1
    np.testing.assert_allclose(model.slopes(new), differences(model, new, 1e-8), atol=1e-5)


def test_slopes_pass_through_derived_columns(derived_pair):
    model, new = derived_pair[0], smooth(100, 3, seed=1)[0] + 2
    np.testing.assert_allclose(model.slopes(new), differences(model, new, 1e-8), atol=1e-5)


def test_slopes_of_an_offset_and_an_exposure():
    model = sw.BoostRegressor(n_estimators=2, loss="poisson", offset=2, exposure=3)
    slopes = model.fit(X + 2, np.exp(Y)).slopes(X + 2)
    np.testing.assert_allclose(slopes[:, 2:], np.column_stack([np.ones(800), 1 / (X[:, 3] + 2)]))


def test_a_window_counts_the_steps_between_constant_leaves():
    model = sw.BoostRegressor(n_estimators=30).fit(X, Y)
    found = model.slopes(X, window={0: 0.4})
    np.testing.assert_allclose(found[:, 0], differences(model, X, 0.4)[:, 0], atol=1e-12)
    assert np.median(found[:, 0]) == pytest.approx(2, rel=0.15)
    assert not found[:, 1:].any()
    for window in 0.4, {0: 0}, {"x": 1}:
        with pytest.raises(sw.ParameterError, match="window"):
            model.slopes(X, window)


def test_importance_adds_up_the_splits():
    model = sw.BoostClassifier(n_estimators=4).fit(X, np.digitize(Y, [0, 2]))
    tests = [node for root in trees_of(model) for node in nodes_of(root) if not node.is_leaf]
    table = pd.DataFrame([(n.column, n.gain, n.hess_sum, 1) for n in tests])
    totals = table.groupby(0).sum().set_axis(["gain", "cover", "count"], axis=1)
    for kind in totals:
        assert model.importance(kind) == pytest.approx(totals[kind].to_dict())
        assert list(model.importance(kind)) == totals[kind].nlargest(4).index.tolist()
    np.testing.assert_allclose(model.feature_importances_, totals["gain"] / totals["gain"].sum())
    assert SelectFromModel(model, prefit=True).get_support().tolist() == [True, True, False, False]
    with pytest.raises(sw.ParameterError, match="kind must be"):
        model.importance("weight")
    assert not hasattr(sw.BoostClassifier(), "feature_importances_")


@pytest.mark.parametrize(
    "settings",
    [
        {"booster": "linear"},
        {"extrapolate": [0]},
        {"linear_leaves": True, "monotone_constraints": {0: 1}},
    ],
    ids=str,
)
def test_a_line_earns_about_the_importance_that_splits_would(settings):
    y = X @ [3, 2, 1, 0]
    found = sw.BoostRegressor(n_estimators=60, **settings).fit(X, y).feature_importances_
    np.testing.assert_allclose(found, np.array([9, 4, 1, 0]) / 14, atol=0.08)


@pytest.mark.parametrize("settings", [{}, {"extrapolate": "0"}], ids=str)
def test_leaf_indices_lead_to_the_tables_rows(settings):
    frame = pd.DataFrame(with_gaps(X)).assign(kind=(3 * X[:, 0]).round().astype(str))
    model = sw.BoostRegressor(n_estimators=5, growth="leafwise", **settings).fit(frame, Y)
    table, leaves = pd.DataFrame(model.tree_table()), model.apply(frame)
    assert pl.DataFrame(model.tree_table()).shape == table.shape
    for tree, nodes in table[table["n_rows"] > 0].groupby("tree"):
        counts = np.bincount(leaves[:, tree], minlength=len(nodes))
        np.testing.assert_array_equal(counts, nodes["n_rows"].where(nodes["left"] < 0, 0))
    if not settings:
        values = table.pivot(index="tree", columns="node", values="value").to_numpy()
        sums = values[np.arange(5), leaves].sum(axis=1)
        np.testing.assert_allclose(sums + Y.mean(), model.predict(frame))


def test_a_tree_reads_in_the_users_names_and_units():
    frame = pd.DataFrame(
        {
            "town": ["Ayr"] * 4 + ["Bath"] * 2,
            "sold": pd.to_datetime(["2020-01-01", "2020-01-03"] * 3),
        }
    )
    model = sw.BoostRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    assert model.fit(frame, [0, 3, 0, 3, 15, 15]).tree_text().splitlines() == [
        "tree 0",
        "all rows (6 rows)",
        "|  town not in {Bath} or missing (4 rows)",
        "|  |  sold < 2020-01-02 or missing (2 rows): -6",
        "|  |  sold >= 2020-01-02 (2 rows): -3",
        "|  town in {Bath} (2 rows): 9",
    ]


def test_a_leafs_printed_equation_gives_its_output():
    model = sw.BoostRegressor(n_estimators=1, max_depth=3, linear_leaves=True).fit(X, Y)
    equations, margins = model.tree_table()["equation"], model.predict(X) - Y.mean()
    for row, (leaf,), margin in zip(X[:20], model.apply(X), margins, strict=False):
        names = {f"x{j}": value for j, value in enumerate(row)} | {"clip": np.clip}
        assert eval(equations[leaf].split(", or ")[0], names) == pytest.approx(margin, abs=1e-5)
        assert equations[leaf] in model.tree_text(0)
