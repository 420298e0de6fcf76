"""Draws of rows, columns and thresholds, against their intended frequencies."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest
from samples import nodes_of, smooth, trees_of
from scipy import stats

import slopewood as sw

X, Y = smooth(noise=1)
WIDE = np.random.default_rng(0).normal(size=(600, 8))
STILL = {"learning_rate": 1e-9, "max_depth": 1}  # so that every round has the same gradients


def levels(root):
    level = [root]
    while splits := [node for node in level if not node.is_leaf]:
        yield {node.column for node in splits}
        level = [child for node in splits for child in (node.left, node.right)]


def test_level_and_node_draws_nest_within_the_trees():
    def fit(**shares):
        model = sw.BoostRegressor(n_estimators=20, colsample=0.5, **shares)
        return [list(levels(root)) for root in trees_of(model.fit(WIDE, WIDE.sum(axis=1)))]

    by_level, by_node = fit(colsample_bylevel=0.5), fit(colsample_bynode=0.25)
    assert max(len(level) for tree in by_level for level in tree) == 2
    assert max(len(level) for tree in by_node for level in tree) == 4
    assert max(len(set().union(*tree)) for tree in by_level + by_node) == 4


@pytest.mark.parametrize(
    "settings",
    [{}, {"growth": "symmetric"}, {"monotone_constraints": {"x": -1}}, {"max_bins": 300}],
)
def test_a_tree_on_sampled_columns_is_the_tree_on_those_alone(settings):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.integers(rng.integers(2, 400, 70), size=(3000, 70))).add_prefix("c")
    table = table.astype(dict.fromkeys(table.columns[:9], str)).assign(x=rng.normal(size=3000))
    y, kept = rng.normal(size=3000) + table["x"], list(table.columns[::2])
    model = sw.BoostRegressor(n_estimators=3, **settings)
    expected = model.fit(table[kept], y).predict(table)
    weights = dict.fromkeys(table.columns.difference(kept), 0)
    model.set_params(colsample=len(kept) / 71, feature_weights=weights)
    np.testing.assert_allclose(model.fit(table, y).predict(table), expected)


@pytest.mark.parametrize("name", ["colsample", "colsample_bylevel", "colsample_bynode"])
def test_columns_are_drawn_in_proportion_to_their_weights(name):
    model = sw.BoostRegressor(
        n_estimators=400, feature_weights=[1, 2, 5, 0], **STILL, **{name: 0.25}
    )
    counts = Counter(root.column for root in trees_of(model.fit(X, Y)))
    assert counts["x3"] == 0
    assert stats.chisquare([counts[f"x{j}"] for j in range(3)], [50, 100, 250]).pvalue > 0.01


def test_extra_trees_draw_a_threshold_uniformly():
    column = np.arange(200.0)[:, None] % 10
    model = sw.BoostRegressor(n_estimators=450, extra_trees=True, **STILL).fit(column, column[:, 0])
    counts = Counter(root.threshold for root in trees_of(model))
    assert sorted(counts) == list(np.arange(9) + 0.5)
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_gradient_samples_are_unbiased_and_steadier_than_even_ones():
    y = np.exp(Y)

    def roots(sampling):
        model = sw.BoostRegressor(n_estimators=200, subsample=0.2, sampling=sampling, **STILL)
        trees = trees_of(model.fit(X, y, start_margin=0))
        return np.array([[root.n_rows, root.grad_sum, root.hess_sum] for root in trees])

    by_gradient = roots("gradient")
    np.testing.assert_allclose(by_gradient.mean(axis=0), [200, -y.sum(), 1000], rtol=0.03)
    assert by_gradient[:, 1].std() < 0.3 * (5 * roots("uniform")[:, 1]).std()


def test_each_class_is_sampled_at_its_own_rate():
    y = np.arange(1000) < 100
    model = sw.BoostClassifier(n_estimators=100, class_subsample={False: 0.2}, **STILL)
    roots = trees_of(model.fit(X, y, start_margin=0))
    assert {root.n_rows / 2 - root.grad_sum for root in roots[:1]} == {100}
    assert np.mean([root.n_rows for root in roots]) == pytest.approx(100 + 180, rel=0.02)


def test_groups_are_sampled_whole():
    model = sw.BoostRanker(n_estimators=100, subsample=0.3, sampling="group", **STILL)
    counts = [root.n_rows for root in trees_of(model.fit(X, Y > 1, group=np.arange(1000) % 40))]
    assert {count % 25 for count in counts} == {0}
    assert np.mean(counts) == pytest.approx(300, rel=0.08)


def test_approximate_splits_put_thresholds_where_the_hessians_are():
    x = np.linspace(0, 1, 4000)
    start = np.where(x < 0.25, 0.0, -20.0)  # only the first quarter has any Hessian to speak of
    model = sw.BoostClassifier(n_estimators=1, max_bins=4, max_depth=3, splits="approx")
    model.fit(x[:, None], (np.sin(50 * x) > 0) & (x < 0.25), start_margin=start)
    thresholds = sorted(node.threshold for node in nodes_of(model.tree(0)) if not node.is_leaf)
    np.testing.assert_allclose(thresholds, [1 / 16, 2 / 16, 3 / 16], atol=0.01)


def test_with_enough_bins_histograms_are_exact():
    exact = sw.BoostRegressor(n_estimators=3, splits="exact").fit(X, Y).predict(X)
    binned = sw.BoostRegressor(n_estimators=3, max_bins=1000).fit(X, Y).predict(X)
    np.testing.assert_allclose(binned, exact)
