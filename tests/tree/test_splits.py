import itertools

import numpy as np
import pandas as pd
import pytest
import xgboost
from brute_force import Grower
from samples import leaves_of, nodes_of, saved_bytes, smooth, trees_of, with_gaps
from scipy import sparse

import slopewood as sw
from slopewood.automl import candidates
from slopewood.backends.cpu import binning
from slopewood.boosting.tree_params import policy_of
from slopewood.config.resolve import Config
from slopewood.losses.regression import Squared

ONE_TREE = {"n_estimators": 1, "learning_rate": 1.0}
SPLIT_PARAMS = [
    {},
    {"reg_lambda": 0.0},
    {"reg_lambda": 7.0, "reg_alpha": 1.5},
    {"min_gain": 2.0},
    {"min_samples_leaf": 9},
    {"min_child_weight": 4.5},
]


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
@pytest.mark.parametrize(("seed", "params"), list(enumerate(SPLIT_PARAMS)))
@pytest.mark.parametrize("is_weighted", [False, True])
def test_a_tree_equals_brute_force(growth, seed, params, is_weighted):
    rng = np.random.default_rng(seed)
    X = with_gaps(rng.integers(12, size=(150, 3)).astype(float), seed=seed)
    y = rng.normal(size=150) + np.nan_to_num(X[:, 0], nan=9) / 4
    weight = rng.exponential(size=150) * (rng.random(150) < 0.9) if is_weighted else np.ones(150)
    weight /= weight[weight > 0].mean()
    size = {"max_leaves": 6} if growth == "leafwise" else {"max_depth": 3}

    model = sw.BoostRegressor(**ONE_TREE, growth=growth, **size, **params).fit(X, y, weight)

    start = np.average(y, weights=weight)
    expected = Grower(X, weight * (start - y), weight, **params).grow(growth, *size.values())
    np.testing.assert_allclose(model.predict(X)[weight > 0], start + expected[weight > 0])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_later_log_loss_trees_equal_brute_force(seed, form):
    rng = np.random.default_rng(seed)
    X = rng.integers(-3, 8, size=(200, 11)) * (rng.random((200, 11)) < 0.6) * 1.0
    y = X[:, 0] + X[:, 9] + rng.normal(size=200) * 3 > 3
    start = rng.normal(size=200)
    model = sw.BoostClassifier(n_estimators=2, learning_rate=0.5, max_depth=2, min_samples_leaf=3)

    first, second = model.fit(form(X), y, start_margin=start).staged_predict_margin(form(X), start)

    proba = 1 / (1 + np.exp(-first))
    oracle = Grower(X, proba - y, proba * (1 - proba), min_samples_leaf=3)
    np.testing.assert_allclose(second - first, 0.5 * oracle.grow("depthwise", 2), atol=1e-10)


@pytest.mark.parametrize("seed", range(6))
def test_a_categorical_split_is_the_best_subset(seed):
    rng = np.random.default_rng(seed)
    codes = rng.integers(-1, 7, size=300)
    y = rng.normal(size=8)[codes] + rng.normal(size=300)
    X = pd.DataFrame({"kind": pd.Categorical.from_codes(codes, list("abcdefg"))})

    model = sw.BoostRegressor(**ONE_TREE, max_depth=1, reg_lambda=0).fit(X, y)

    sides = (np.array(pick)[codes] for pick in itertools.product([False, True], repeat=8))
    errors = [y[s].var() * s.sum() + y[~s].var() * (~s).sum() for s in sides if 0 < s.sum() < 300]
    assert ((model.predict(X) - y) ** 2).sum() == pytest.approx(min(errors))


@pytest.mark.parametrize("seed", range(3))
def test_exact_splits_match_xgboost(seed):
    X, y = (part.astype(np.float32) for part in smooth(500, seed=seed, noise=0.3))
    new = smooth(2000, seed=99)[0].astype(np.float32)
    # With fewer rows in a leaf, two columns can part a node alike, which is a tie.
    shared = {"n_estimators": 8, "learning_rate": 0.3, "max_depth": 3, "min_child_weight": 10}

    ours = sw.BoostRegressor(**shared, splits="exact").fit(X, y)
    theirs = xgboost.XGBRegressor(**shared, tree_method="exact", base_score=float(y.mean()))

    np.testing.assert_allclose(ours.predict(new), theirs.fit(X, y).predict(new), atol=2e-5)


def test_an_exact_threshold_is_midway_between_the_nodes_own_values():
    X = np.array([[0, 1], [0, 9], [1, 4], [1, 6]], float)
    model = sw.BoostRegressor(**ONE_TREE, splits="exact", reg_lambda=0).fit(X, [0, 1, 10, 11])
    root = model.tree(0)
    assert (root.threshold, root.left.threshold, root.right.threshold) == (0.5, 5.0, 5.0)


def test_ties_go_to_the_lower_column():
    x = np.arange(40.0)
    model = sw.BoostRegressor(**ONE_TREE, max_depth=1).fit(np.c_[x // 10, x, x // 10], x >= 20)
    assert model.tree(0).column == "x0"


def test_missing_alone_can_be_the_signal():
    x = np.where(np.arange(100) % 2, np.nan, 1.0)[:, None]
    model = sw.BoostRegressor(**ONE_TREE, reg_lambda=0).fit(x, np.isnan(x[:, 0]))
    np.testing.assert_allclose(model.predict([[np.nan], [1], [-5], [5]]), [1, 0, 0, 0], atol=1e-12)


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
def test_min_samples_leaf_counts_rows_of_positive_weight(growth):
    X, y = smooth(20_000, noise=1)
    weight = np.random.default_rng(0).choice([0, 1e-3, 1, 50], len(y))
    model = sw.BoostClassifier(n_estimators=3, min_samples_leaf=200, growth=growth)
    for root in trees_of(model.fit(X, y > 1, weight)):
        counts = [leaf.n_rows for leaf in leaves_of(root)]
        assert min(counts) >= 200
        assert sum(counts) == np.count_nonzero(weight)


def test_leafwise_growth_without_a_limit_is_depthwise():
    X, y = smooth(noise=0.3)
    depthwise = sw.BoostRegressor(n_estimators=5, max_depth=4).fit(X, y)
    leafwise = sw.BoostRegressor(n_estimators=5, max_depth=4, max_leaves=None, growth="leafwise")
    np.testing.assert_array_equal(leafwise.fit(X, y).predict(X), depthwise.predict(X))


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
def test_limits_on_leaves_hold(growth):
    model = sw.BoostRegressor(n_estimators=3, max_leaves=11, growth=growth).fit(*smooth(noise=1))
    assert {len(leaves_of(root)) for root in trees_of(model)} == {11}


def test_an_unlimited_tree_fits_every_row():
    X, y = smooth(5000, noise=1)
    model = sw.BoostRegressor(**ONE_TREE, max_depth=None, reg_lambda=0).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-3)


def test_sums_and_gains_describe_the_rows():
    X, y = smooth(30_000, 40, noise=1)
    root = sw.BoostRegressor(**ONE_TREE, max_depth=5).fit(X, y).tree(0)
    left = X[:, int(root.column[1:])] < root.threshold
    assert root.left.n_rows == root.left.hess_sum == left.sum()
    assert root.left.grad_sum == pytest.approx((y.mean() - y[left]).sum())
    assert all(node.is_leaf or node.gain > 0 for node in nodes_of(root))


def test_listing_only_uncommon_bins_changes_no_tree(monkeypatch, tmp_path):
    rng = np.random.default_rng(0)
    X = np.where(rng.random((900, 40)) < 0.1, with_gaps(rng.normal(size=(900, 40))), 7.0)
    y = np.nan_to_num(X).sum(axis=1)
    model = sw.BoostRegressor(n_estimators=5, subsample=0.8, min_samples_leaf=3)
    expected = saved_bytes(model.fit(X, y, eval_set=(X[:50], y[:50])), tmp_path)
    monkeypatch.setattr(binning, "_MIN_SKEWED_CELLS", 0)
    monkeypatch.setattr(binning, "pack", None)
    assert saved_bytes(model.fit(X, y, eval_set=(X[:50], y[:50])), tmp_path) == expected


@pytest.mark.parametrize("starts_skewed", [False, True])
def test_approximate_splits_keep_the_layout_of_their_bins(starts_skewed, monkeypatch, tmp_path):
    X, y = smooth(900, 40, noise=1)
    model = sw.BoostClassifier(n_estimators=3, splits="approx", max_bins=15)
    expected = saved_bytes(model.fit(X, y > 1), tmp_path)
    # New bin edges can move a table across the limit between the two layouts.
    answers = itertools.cycle([starts_skewed, not starts_skewed])
    monkeypatch.setattr(binning, "is_skewed", lambda *_: next(answers))
    assert saved_bytes(model.fit(X, y > 1), tmp_path) == expected


def test_sampling_features_never_writes_to_the_bins_that_fits_share(monkeypatch):
    shared = []

    def record(*args):
        bins = binning.bin_tables(*args)
        shared.append((bins.panels, bins.panels.copy()))
        return bins

    monkeypatch.setattr("slopewood.boosting.trainer.bin_tables", record)
    sw.BoostRegressor(n_estimators=3, colsample=0.5).fit(*smooth(200, 10))
    np.testing.assert_array_equal(*shared[0])


@pytest.mark.parametrize("growth", ["depthwise", "leafwise", "symmetric"])
@pytest.mark.parametrize("kind", [sw.BoostRegressor, sw.BoostDistribution])
def test_max_leaves_alone_is_not_capped_by_the_default_depth(kind, growth):
    model = kind(n_estimators=1, max_leaves=150, growth=growth, reg_lambda=0)
    assert len(leaves_of(model.fit(*smooth(5000, noise=1)).tree(0))) == 150


def test_symmetric_trees_refuse_more_leaves_than_their_depth_allows():
    with pytest.raises(sw.ParameterError, match="max_leaves of at most 65536"):
        sw.BoostRegressor(n_estimators=1, max_leaves=10**5, growth="symmetric").fit(*smooth())


def test_symmetric_trees_split_on_categories_beside_a_feature_of_many_bins():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=2000), "kind": rng.choice([*"abc"], 2000)})
    model = sw.BoostRegressor(**ONE_TREE, growth="symmetric", max_bins=1024, reg_lambda=0)
    model.fit(X, y := 1.0 * (X["kind"] == "a"))
    np.testing.assert_allclose(model.predict(X), y, atol=1e-12)
    assert model.tree(0).gain == pytest.approx(len(y) * y.var(ddof=0))


@pytest.mark.parametrize("settings", [{}, {"linear_leaves": True}], ids=str)
def test_exact_splits_take_more_values_than_two_bytes_can_number(settings):
    X = np.random.default_rng(0).permuted(np.tile(np.arange(70_000.0), (5, 1)), axis=1).T
    model = sw.BoostRegressor(n_estimators=1, splits="exact", max_depth=1, **settings)
    for column in range(5):
        root = model.fit(X, X[:, column] > 66_000 + column).tree(0)
        assert (root.column, root.threshold) == (f"x{column}", 66_000.5 + column)


@pytest.mark.parametrize("growth", ["auto", "depthwise", "symmetric"])
def test_no_candidate_of_the_default_ensemble_caps_max_leaves(growth):
    config = Config.of(max_leaves=100, growth=growth)
    listed = candidates.for_table(Squared(), n_rows=1000)
    for candidate in candidates.adapted(listed, config, has_pairs=True):
        policy = policy_of(config.with_defaults(**candidate.settings), n_rows=10_000)
        assert policy.max_leaves == 100
        assert policy.max_depth >= 16


@pytest.mark.parametrize(("is_estimated", "n_left"), [(False, 10), (True, 2)])
def test_a_leafs_rows_may_be_estimated_from_its_hessians(is_estimated, n_left):
    """Two heavy rows hold a third of the weight, and so count as a third of the 40 rows."""
    X, is_heavy = np.arange(40.0)[:, None], np.arange(40) < 2
    model = sw.BoostRegressor(n_estimators=1, max_depth=1, min_samples_leaf=10)
    model.set_params(estimate_leaf_rows=is_estimated).fit(X, is_heavy, np.where(is_heavy, 9.5, 1))
    assert model.tree(0).left.n_rows == n_left
