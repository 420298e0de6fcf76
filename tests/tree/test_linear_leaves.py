import numba
import numpy as np
import pandas as pd
import pytest
from samples import leaves_of, relative_error, smooth, trees_of, with_gaps
from scipy import sparse

import slopewood as sw
from slopewood._runtime.arrays import as_matrix
from slopewood._runtime.parallel import SERIAL_QUEUE
from slopewood.backends.cpu.leaves import MomentSummer
from slopewood.backends.cpu.partition import new_partition
from slopewood.model.ensemble import NODE
from slopewood.predict.reference import leaf_output
from slopewood.tree.leaf_values import LeafConstraints
from slopewood.tree.linear_leaves import Ridge, list_terms, solve_leaves


@numba.njit
def output_of(leaf, terms, cells):
    return leaf_output(leaf, terms, 0, cells, 0)


def solve_hand_case(ridge, with_nan_row=False):
    """A stump at x < 0 with constants -0.5 and 0.25, whose leaves are then solved."""

    x = np.array([-1.0, 1, 2, 3, 4, np.nan])[: 5 + with_nan_row]
    pairs = np.column_stack([np.where(np.isnan(x), 1e6, -(2 * x + 1)), np.ones(len(x))]).ravel()
    nodes = np.zeros(3, NODE)
    nodes["left"], nodes["value"], nodes["n_rows"] = [1, 0, 0], [0, -0.5, 0.25], [0, 1, len(x) - 1]
    partition = new_partition([len(x)], 3, 1)
    partition.rows[:], partition.spans[0, 0, 1:] = range(len(x)), [[0, 1], [1, len(x)]]
    terms = list_terms(nodes, np.array([True]))
    moments = MomentSummer(1).sum(
        SERIAL_QUEUE, partition, nodes, terms, as_matrix(x[:, None]), pairs
    )
    free, bounds = LeafConstraints(np.zeros(1), np.inf, 0.0), np.tile([-np.inf, np.inf], (3, 1))
    terms = solve_leaves(
        SERIAL_QUEUE, nodes, terms, moments, Ridge(ridge, False, False), free, bounds, 1.0
    )

    return lambda leaf, value: output_of(nodes[leaf], terms, as_matrix(np.array([[value]])))


@pytest.mark.parametrize("with_nan_row", [False, True])
@pytest.mark.parametrize(("ridge", "slope", "intercept"), [(2.0, 40 / 28, 68 / 28), (0.0, 2, 1)])
def test_the_solver_matches_a_hand_calculation(ridge, slope, intercept, with_nan_row):
    output = solve_hand_case(ridge, with_nan_row)
    assert output(2, 0.0) == pytest.approx(intercept)
    assert output(2, 10.0) == pytest.approx(intercept + 10 * slope)
    assert output(2, np.nan) == 0.25
    assert output(1, -7.0) == -0.5


def routed(node, X, rows, path=()):
    """Each leaf with its rows, and the columns on its path."""
    if node.is_leaf:
        yield node, rows, sorted(set(path))
        return
    column = int(node.column[1:])
    left = np.where(np.isnan(X[:, column]), node.missing_left, X[:, column] < node.threshold)
    yield from routed(node.left, X, rows & left, (*path, column))
    yield from routed(node.right, X, rows & ~left, (*path, column))


@pytest.mark.parametrize(("is_guarded", "ridge"), [(False, 0.0), (False, 3.0), (True, 0.0)])
def test_every_leaf_is_a_weighted_ridge_step(is_guarded, ridge):
    X, y = smooth(3000, noise=0.5)
    X, y = with_gaps(X, 0.05), y > 1
    model = sw.BoostClassifier(
        n_estimators=2,
        max_depth=3,
        min_samples_leaf=100,
        linear_leaves=True,
        linear_guard=is_guarded,
        linear_lambda=ridge,
    )
    first, second = model.fit(X, y).staged_predict_margin(X)
    proba = 1 / (1 + np.exp(-first))
    grad, hess = proba - y, proba * (1 - proba)

    for leaf, rows, columns in routed(model.tree(1), X, np.ones(len(X), bool)):
        complete = rows & ~np.isnan(X[:, columns]).any(axis=1)
        np.testing.assert_allclose((second - first)[rows & ~complete], leaf.value)
        if complete.sum() <= len(columns):
            continue
        cells, h = X[complete][:, columns], hess[complete]
        variance = np.average((cells - np.average(cells, 0, h)) ** 2, 0, h)
        penalty = np.diag([*(ridge + is_guarded * 10 * variance), 0])
        design = np.column_stack([cells, np.ones(len(cells))])
        step = np.linalg.solve(design.T * h @ design + penalty, -design.T @ grad[complete])
        np.testing.assert_allclose((second - first)[complete], 0.1 * design @ step, atol=1e-9)


def test_unguarded_leaves_start_with_a_constant_round_and_go_on_past_the_data():
    x = np.linspace(0, 1, 400)[:, None]
    model = sw.BoostRegressor(n_estimators=60, max_depth=1, linear_leaves=True, linear_guard=False)
    model.fit(x, 3 * x[:, 0])
    assert not any(leaf.slopes for leaf in leaves_of(model.tree(0)))
    assert model.predict([[5.0]])[0] == pytest.approx(15, rel=0.05)


def test_guarded_leaves_are_flat_beyond_the_data():
    X, y = smooth()
    model = sw.BoostRegressor(n_estimators=30, linear_leaves=True).fit(X, y)
    far = X.copy()
    far[:, 0] = np.sign(X[:, 0]) * np.resize([2, 1e300, np.inf], len(X))
    X[:, 0] = np.sign(X[:, 0])
    np.testing.assert_array_equal(model.predict(far), model.predict(X))


def test_guarded_leaves_do_not_depend_on_units_or_origins():
    X, y = smooth(noise=0.1)
    moved = X * [1e-9, 1e12, 3, 1] + [0, 0, 1e6, 0]
    model = sw.BoostRegressor(n_estimators=10, max_depth=3, linear_leaves=True)
    np.testing.assert_allclose(
        model.fit(moved, y).predict(moved), model.fit(X, y).predict(X), atol=1e-6
    )


def test_slopes_beat_constants_on_a_smooth_target():
    (X, y), (new, expected) = smooth(), smooth(seed=1)
    y, expected = y - 1.5 * (X[:, 1] > 0), expected - 1.5 * (new[:, 1] > 0)
    constant, linear = (
        relative_error(
            sw.BoostRegressor(n_estimators=60, max_depth=3, linear_leaves=kind)
            .fit(X, y)
            .predict(new),
            expected,
        )
        for kind in (False, True)
    )
    assert linear < 0.7 * constant


def test_categories_only_route():
    X, y = smooth()
    frame = pd.DataFrame({"x": X[:, 0], "side": np.where(X[:, 1] > 0, "up", "down")})
    model = sw.BoostRegressor(n_estimators=5, linear_leaves=True).fit(frame, y)
    leaves = [leaf for root in trees_of(model) for leaf in leaves_of(root)]
    assert {slope.column for leaf in leaves for slope in leaf.slopes} == {"x"}


def test_a_singular_leaf_keeps_its_constant():
    x = np.repeat([0.0, 1.0], 50)[:, None]
    model = sw.BoostRegressor(n_estimators=3, linear_leaves=True, linear_guard=False)
    leaves = leaves_of(model.fit(x, x[:, 0]).tree(2))
    assert [leaf.slopes for leaf in leaves] == [(), ()]


def test_sparse_rows_get_the_slopes_of_dense_ones():
    X, y = smooth(200)
    X[np.abs(X) < 0.4] = 0
    model = sw.BoostRegressor(n_estimators=5, linear_leaves=True)
    np.testing.assert_allclose(
        model.fit(sparse.csr_array(X), y).predict(X), model.fit(X, y).predict(X)
    )


@pytest.mark.parametrize("loss", ["squared", "poisson", "cox", "aft"])
def test_a_slope_from_a_few_heavy_rows_does_not_throw_the_light_ones_far(loss):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(300, 3))
        time, weight = np.exp(X[:, 0] + 0.5 * rng.normal(size=300)), 10 ** rng.uniform(-20, 20, 300)
        kind, y = sw.BoostRegressor, np.log1p(time)
        if loss in ("cox", "aft"):
            kind, y = sw.BoostSurvival, {"time": time, "event": rng.random(300) < 0.7}
        model = kind(loss=loss, n_estimators=60, linear_leaves=True).fit(X, y, weight)
        # The true margins reach about 3, and those of Cox's model twice that.
        assert np.abs(model.predict_margin(X)).max() < (15 if loss == "cox" else 6)
