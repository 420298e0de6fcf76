"""Every route to a prediction gives what the trees, read as plain objects, say."""

import numpy as np
import pandas as pd
import pytest
from samples import smooth, trees_of, with_gaps
from scipy import sparse

import slopewood as sw
from slopewood.data.transforms import derive
from slopewood.estimators.base import with_model
from slopewood.fitted import FittedModel
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, NODE, Ensemble, Tree
from slopewood.model.schema import Column, ColumnKind, DerivedFeature, Operation, Schema

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")


def output_of(node, row):
    while not node.is_leaf:
        value = row[node.column]
        if pd.isna(value):
            goes_left = node.missing_left
        else:
            goes_left = (
                value not in node.categories
                if node.categories
                else isinstance(value, str) or value < node.threshold
            )
        node = node.left if goes_left else node.right
    if not node.slopes or any(pd.isna(row[term.column]) for term in node.slopes):
        return node.value
    terms = (t.slope * (np.clip(row[t.column], t.low, t.high) - t.centre) for t in node.slopes)
    return node.intercept + sum(terms)


def table(n_rows, seed, n_kinds):
    X, y = smooth(n_rows, seed=seed, noise=0.5)
    kinds = np.random.default_rng(seed).integers(n_kinds, size=n_rows)
    frame = pd.DataFrame(with_gaps(X, seed=seed), columns=list("abcd"))
    return frame.assign(kind=pd.Series(kinds.astype(str)).mask(kinds == 3)), y + kinds % 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"linear_leaves": True},
        {"growth": "symmetric"},
        {"growth": "leafwise", "max_leaves": 256},
        {"max_depth": 12},
        {"max_depth": 12, "linear_leaves": True},
        {"splits": "exact", "max_depth": 8},
    ],
    ids=str,
)
@pytest.mark.parametrize("n_kinds", [5, 400])
def test_blocks_and_single_rows_follow_the_trees(settings, n_kinds):
    model = sw.BoostRegressor(n_estimators=23, **settings).fit(*table(4000, 0, n_kinds))
    new = table(1500, 1, n_kinds + 2)[0]
    roots, baseline = trees_of(model), model.model_.ensemble.baseline[0]

    together = model.predict(new)

    rows = new[:100].to_dict("records")
    expected = [baseline + sum(output_of(root, row) for root in roots) for row in rows]
    np.testing.assert_allclose(together[:100], expected, atol=1e-12)
    alone = [model.predict(new[i : i + 1])[0] for i in range(20)]
    np.testing.assert_array_equal(alone, together[:20])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_beside_a_threshold_fall_on_their_own_side(dtype):
    x = np.random.default_rng(0).normal(size=(3000, 1))
    model = sw.BoostRegressor(n_estimators=30).fit(x, np.sin(9 * x[:, 0]))
    nodes = model.model_.ensemble.nodes
    at = nodes["threshold"][nodes["left"] > 0].astype(dtype)
    probes = np.concatenate([np.nextafter(at, -np.inf), at, np.nextafter(at, np.inf)])[:, None]
    alone = [model.predict(probe[None].astype(float))[0] for probe in probes]
    np.testing.assert_array_equal(model.predict(probes), alone)


def test_class_probabilities_are_the_softmax_of_the_margins():
    X, y = smooth(3000, noise=0.5)
    model = sw.BoostClassifier(n_estimators=9).fit(X, np.digitize(y, [0, 1, 2]))
    powers = np.exp(model.predict_margin(X))
    np.testing.assert_allclose(model.predict_proba(X), powers / powers.sum(1, keepdims=True))
    np.testing.assert_array_equal(model.predict(X), powers.argmax(1))
    np.testing.assert_array_equal(model.predict_margin(X[:3]), model.predict_margin(X)[:3])


def test_each_stage_is_the_model_of_that_many_rounds():
    X, y = smooth(noise=0.5)
    stages = list(sw.BoostClassifier(n_estimators=4).fit(X, y > 1).staged_predict_proba(X))
    assert len(stages) == 4
    for n_rounds, stage in enumerate(stages, 1):
        shorter = sw.BoostClassifier(n_estimators=n_rounds).fit(X, y > 1)
        np.testing.assert_array_equal(stage, shorter.predict_proba(X))


def test_no_rows_give_no_predictions():
    X, y = smooth()
    assert sw.BoostClassifier(n_estimators=2).fit(X, y > 1).predict_proba(X[:0]).shape == (0, 2)


def test_a_very_lopsided_tree():
    """A chain of 600 splits, each of which gives one range of x a different number."""
    x = np.arange(600.0)
    nodes = np.zeros(1199, NODE)
    nodes["left"][:-1:2], nodes["threshold"][:-1:2] = np.arange(1, 1199, 2), x[1:]
    nodes["value"][1::2], nodes["value"][-1] = x[:-1], x[-1]
    chain = Ensemble.of(np.zeros(1), [[Tree(nodes, NO_CATEGORIES, NO_TERMS)]] * 40)
    model = with_model(sw.BoostRegressor(), FittedModel(Schema(1), chain))
    np.testing.assert_array_equal(model.predict(x[:, None]), 40 * x)


def test_an_average_of_constant_and_linear_trees_for_several_outputs():
    frame, y = table(1500, 0, 9)
    both = np.column_stack([y, -y * y])
    models = [
        sw.BoostRegressor(n_estimators=n, max_depth=depth, linear_leaves=is_linear).fit(frame, both)
        for n, depth, is_linear in [(5, 11, False), (3, 4, True), (2, 3, False), (2, 11, True)]
    ]
    together = sw.average(models).predict(table(2000, 1, 9)[0])
    apart = [model.predict(table(2000, 1, 9)[0]) for model in models]
    np.testing.assert_allclose(together, np.mean(apart, axis=0), atol=1e-12)


def test_calendar_parts_are_pandas_own():
    when = pd.Series(np.random.default_rng(0).integers(-2e10, 2e10, 20_000).astype("M8[s]"))
    origin = 1_234_567_890
    schema = Schema(1, encoded={0: Column(ColumnKind.DATES, origin=origin)})
    seconds = when.to_numpy().view(np.int64) - float(origin)
    for operation, expected in {
        Operation.HOUR: when.dt.hour + when.dt.minute / 60 + when.dt.second / 3600,
        Operation.WEEKDAY: when.dt.day_of_week,
        Operation.DAY: when.dt.day,
        Operation.DAY_OF_YEAR: when.dt.day_of_year,
    }.items():
        np.testing.assert_allclose(
            derive(DerivedFeature(operation, (0,)), schema, [seconds]), expected
        )


@pytest.mark.parametrize("linear_leaves", [False, True])
def test_many_sparse_rows_get_the_predictions_of_dense_ones(linear_leaves):
    rng = np.random.default_rng(0)
    X = with_gaps(rng.normal(size=(3000, 9)), 0.05) * (rng.random((3000, 9)) < 0.4)
    y = np.nan_to_num(X[:, 1] * X[:, 2]) + (X[:, 0] < 0) + rng.normal(size=3000)
    model = sw.BoostRegressor(n_estimators=90, max_bins=2000, linear_leaves=linear_leaves)
    model.fit(X * [*[1] * 8, 0], y)
    np.testing.assert_array_equal(model.predict(sparse.csr_array(X)), model.predict(X))
