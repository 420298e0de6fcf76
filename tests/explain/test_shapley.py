"""Shapley values against their definition: every coalition of columns, on the public trees."""

import math
from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from samples import smooth, trees_of, with_gaps
from scipy import sparse

import slopewood as sw
from slopewood.data.table import Table, open_source
from slopewood.data.transforms import lookup_keys
from slopewood.model.ensemble import copy_records
from slopewood.model.schema import KEY_BITS, DerivedFeature, Operation


def goes_right(node, value):
    if pd.isna(value):
        return not node.missing_left
    return value in node.categories if node.categories else value >= node.threshold


def expected_output(node, cells, is_known):
    """A tree's output for each coalition, with unknown columns following the cover."""
    if not node.is_leaf:
        share = node.right.hess_sum / (node.left.hess_sum + node.right.hess_sum)
        right = np.where(is_known[node.column], goes_right(node, cells[node.column]), share)
        left_output = expected_output(node.left, cells, is_known)
        return (1 - right) * left_output + right * expected_output(node.right, cells, is_known)
    if not node.slopes:
        return node.value
    terms = []
    for term in node.slopes:
        value = np.where(is_known[term.column], cells[term.column], term.centre)
        terms.append(term.slope * (np.clip(value, term.low, term.high) - term.centre))
    line = node.intercept + np.sum(np.nan_to_num(terms) if node.fills_missing else terms, axis=0)
    return np.where(np.isfinite(line), line, node.value)


def coalitions(n_columns):
    return (np.arange(2**n_columns)[:, None] >> np.arange(n_columns) & 1).astype(bool)


def path_game(model, row):
    """The payoff of every coalition, shaped (coalitions, outputs)."""
    is_known = dict(zip(row.index, coalitions(len(row)).T, strict=True))
    baseline = model.model_.ensemble.baseline
    payoffs = np.tile(baseline, (2 ** len(row), 1))
    for index, root in enumerate(trees_of(model)):
        payoffs[:, index % len(baseline)] += expected_output(root, row.to_dict(), is_known)
    return payoffs


def background_game(model, row, background):
    is_known = coalitions(len(row))
    mixed = background.iloc[np.tile(np.arange(len(background)), len(is_known))].copy()
    for name, known in zip(row.index, is_known.T, strict=True):
        mixed.loc[known.repeat(len(background)), name] = row[name]
    return model.predict_margin(mixed).reshape(len(is_known), len(background), -1).mean(axis=1)


def shapley(payoffs):
    """Values (columns, outputs) and interactions (columns, columns, outputs), by definition."""
    n = int(math.log2(len(payoffs)))
    sets, sizes = np.arange(len(payoffs)), coalitions(n).sum(axis=1)
    values, pairs = np.zeros((n, payoffs.shape[1])), np.zeros((n, n, payoffs.shape[1]))
    for i in range(n):
        rest = sets[sets >> i & 1 == 0]
        weights = [1 / (n * math.comb(n - 1, size)) for size in sizes[rest]]
        values[i] = weights @ (payoffs[rest | 1 << i] - payoffs[rest])
    for i, j in combinations(range(n), 2):
        rest = sets[sets & (1 << i | 1 << j) == 0]
        weights = [1 / (2 * (n - 1) * math.comb(n - 2, size)) for size in sizes[rest]]
        both = payoffs[rest | 1 << i | 1 << j] + payoffs[rest]
        pairs[i, j] = pairs[j, i] = weights @ (
            both - payoffs[rest | 1 << i] - payoffs[rest | 1 << j]
        )
    pairs[range(n), range(n)] = values - pairs.sum(axis=1)
    return values, pairs


def messy(n_columns=10, n_rows=1500):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, n_columns - 1))
    kind = rng.integers(14, size=n_rows)
    y = X.sum(axis=1) + X[:, 0] * X[:, 1] + (kind % 3) * X[:, 2] + 2 * (kind % 2)
    frame = pd.DataFrame(with_gaps(X, 0.1)).add_prefix("c")
    return frame.assign(kind=pd.Series(kind.astype(str)).mask(rng.random(n_rows) < 0.1)), y


def assert_matches_brute_force(game, model, rows, background=None):
    """Both in a block of rows and alone, which the kernel treats differently."""
    together = model.explain(rows, background, interactions=True)
    for i in range(len(rows)):
        payoffs = game(model, rows.iloc[i])
        values, pairs = shapley(payoffs)
        for found, at in (
            (together, i),
            (model.explain(rows[i:][:1], background, interactions=True), 0),
        ):
            np.testing.assert_allclose(found.values[at].ravel(), values.ravel(), atol=1e-10)
            np.testing.assert_allclose(found.interactions[at].ravel(), pairs.ravel(), atol=1e-10)
            np.testing.assert_allclose(found.base[at], payoffs[0], atol=1e-10)
    np.testing.assert_array_equal(model.explain(rows, background).values, together.values)


def assert_matches_brute_force_against(model, rows, background):
    assert_matches_brute_force(
        lambda *args: background_game(*args, background), model, rows, background
    )


def assert_adds_up(model, X, **options):
    found = model.explain(X, **options)
    margin = model.predict_margin(X, options.get("start_margin"))
    np.testing.assert_allclose(
        found.values.sum(axis=1) + found.base, margin, atol=1e-9, strict=True
    )
    if found.interactions is not None:
        np.testing.assert_allclose(found.interactions.sum(axis=2), found.values, atol=1e-9)
    return found


MODELS = {
    "depthwise": {},
    "symmetric": {"growth": "symmetric"},
    "deep": {"growth": "leafwise", "max_leaves": 150},
    "linear": {"linear_leaves": True},
    "deep linear": {"linear_leaves": True, "growth": "leafwise", "max_leaves": 60},
    "unguarded": {"linear_leaves": True, "linear_guard": False, "max_depth": 4},
    "trend": {"linear_leaves": True, "extrapolate": ["c0", "c3"], "max_depth": 3},
    "monotone": {"linear_leaves": True, "monotone_constraints": {"c0": 1}, "max_depth": 3},
    "dart": {"booster": "dart", "drop_rate": 0.5, "max_depth": 3},
    "levels": {"loss": "quantile", "quantile": [0.1, 0.9], "max_depth": 3},
}


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_values_and_interactions_equal_brute_force(settings):
    X, y = messy()
    model = sw.BoostRegressor(n_estimators=3, **settings).fit(X, y)
    rows = X[:6].copy()
    rows.loc[0, "c0"] = 9.0
    rows.loc[1, "c1"] = np.inf
    assert_matches_brute_force(path_game, model, rows)


@pytest.mark.parametrize("settings", MODELS.values(), ids=MODELS)
def test_values_against_a_background_equal_brute_force(settings):
    X, y = messy(6)
    model, background = sw.BoostRegressor(n_estimators=3, **settings).fit(X, y), X[20:31]
    assert_matches_brute_force_against(model, X[:9], background)


def test_each_class_has_its_own_values():
    X, y = messy(5)
    model = sw.BoostClassifier(n_estimators=2, linear_leaves=True, max_depth=3)
    model.fit(X, np.array(["low", "mid", "top"])[np.digitize(y, [0, 2])])
    assert_matches_brute_force(path_game, model, X[:4])
    found = assert_adds_up(model, X)
    assert (found.values.shape, found.output_names) == ((1500, 5, 3), ["low", "mid", "top"])


def test_a_path_through_forty_columns_is_still_exact():
    X = np.repeat(np.eye(41)[:, :40], 3, axis=0)
    model = sw.BoostRegressor(n_estimators=1, max_depth=None, reg_lambda=0)
    model.fit(X, X @ 1.5 ** np.arange(40) / 1e6)
    assert model.tree_text().count("|  " * 30)
    for rows in X, X[-1:]:
        assert_adds_up(model, rows, interactions=True)


@pytest.mark.parametrize("background", [None, slice(50)])
def test_the_offset_and_exposure_are_credited_to_their_own_columns(background):
    X, y = smooth(300)
    X = np.column_stack([X, np.linspace(0.5, 2, 300)])
    model = sw.BoostRegressor(n_estimators=5, loss="poisson", offset=3, exposure=4)
    model.fit(X, np.exp(y), start_margin=X[:, 0])
    others = background and X[background]
    found = assert_adds_up(model, X, background=others, start_margin=X[:, 0], interactions=True)
    added = np.column_stack([X[:, 3], np.log(X[:, 4])])
    usual = added[background].mean(axis=0) if background else 0
    np.testing.assert_allclose(found.values[:, 3:], added - usual)
    assert np.ptp(found.base - X[:, 0]) < 1e-12
    with pytest.raises(sw.DataError, match="start_margin is needed"):
        model.explain(X)


def test_the_linear_booster_gives_each_column_its_term():
    X, y = smooth(300)
    model = sw.BoostRegressor(n_estimators=20, booster="linear").fit(X, y)
    found = assert_adds_up(model, X)
    slopes = model.slopes(X[:1] * 0)
    np.testing.assert_allclose(found.values, slopes * (X - X.mean(axis=0)), atol=1e-9)


def with_derived(model, X, y, derived, hidden=()):
    """Fit to the table and some derived features, and let the model derive them from then on."""
    table = Table.learn(open_source(X), None)
    schema = replace(table.schema, derived=tuple(derived))
    table = table.with_schema(schema)
    added = {schema.name(j): table.column(j) for j in range(schema.n_columns, schema.n_inputs)}
    model.fit(X.assign(**added, **dict.fromkeys(hidden, 0)), y)
    roles = {name: getattr(model.model_.schema, name) for name in ("offset", "exposure")}
    model.model_ = replace(model.model_, schema=replace(schema, **roles))
    return model


def lookup(*sources):
    """A made-up value for most combinations of three categories and missing."""
    rng = np.random.default_rng(len(sources))
    keys = np.unique(lookup_keys(rng.integers(-1, 3, (len(sources), 60))))
    return DerivedFeature(Operation.MEAN, sources, keys, rng.normal(size=len(keys)), 0.3)


ONE_SOURCE = [
    lookup(2),
    replace(lookup(2), operation=Operation.COUNT, values=np.arange(4.0)),
    *(DerivedFeature(Operation(part), (5,)) for part in ("hour", "weekday", "day", "day of year")),
    DerivedFeature(Operation.MASKED, (1,)),
]
COMBINED = [
    *ONE_SOURCE[:3],
    *(DerivedFeature(Operation(op), (1, 0)) for op in ("difference", "sum", "product", "ratio")),
    DerivedFeature(Operation.RATIO, (0, 1), min_divisor=0.5, statistic=1),
    DerivedFeature(Operation.RATIO, (0, 1), min_divisor=0.5, abs_divisor=True, statistic=2),
    DerivedFeature(Operation.PRODUCT, (0, 0)),
    DerivedFeature(Operation.PRODUCT, (0, 1, 0), inner=Operation.SUM),
    lookup(4, 2),
    lookup(2, 3, 4),
]


def every_kind(derived, n_rows=1500):
    """A table with gaps in every column, and a target that needs all the derived features."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"c0": rng.normal(size=n_rows).round(1), "c1": rng.integers(-2, 4, n_rows)})
    X[["k2", "k3", "k4"]] = rng.choice([*"abc"], (n_rows, 3))
    X["when"] = pd.to_datetime(rng.integers(10**8, size=n_rows), unit="s")
    X = X.mask(rng.random(X.shape) < 0.1).assign(extra=rng.normal(size=n_rows))
    table = Table.learn(open_source(X), None)
    table = table.with_schema(replace(table.schema, derived=tuple(derived)))
    ranks = pd.DataFrame(table.cells(np.arange(table.schema.n_inputs))).rank(pct=True).fillna(0.5)
    return X, 3 * ranks.sum(axis=1).to_numpy() + 9 * (ranks[3] * ranks[7]).to_numpy()


@pytest.mark.filterwarnings("ignore:X h")
@pytest.mark.parametrize("derived", [ONE_SOURCE, COMBINED], ids=["one source", "combined"])
@pytest.mark.parametrize("name", MODELS)
def test_derived_features_are_not_players(derived, name):
    X, y = every_kind(derived)
    settings = MODELS[name] | ({"extrapolate": ["c0", "when"]} if name == "trend" else {})
    model = sw.BoostRegressor(n_estimators=6, learning_rate=0.5, offset="extra", **settings)
    model = with_derived(model, X, y, derived)
    rows, background = X[:8].copy(), X[20:30].copy()
    far = 9.0 if name == "trend" else np.inf  # a trend would drown the other columns in rounding
    rows.loc[0, "k2"], rows.loc[1, "c0"], rows.loc[2, "when"] = "new", far, pd.NaT
    rows.loc[3, "c0"], background.loc[20, "c0"], background.loc[21, "when"] = 0.0, -0.0, pd.NaT
    assert_matches_brute_force_against(model, rows, background)
    assert_adds_up(model, X[:70], interactions=True)
    assert model.explain(X[:0]).values.shape[:2] == (0, 7)


def test_each_class_has_its_own_values_with_derived_features():
    X, y = every_kind(COMBINED)
    model = sw.BoostClassifier(n_estimators=4, linear_leaves=True, max_depth=4)
    model = with_derived(model, X, pd.qcut(y, 3, labels=False), COMBINED)
    assert_matches_brute_force_against(model, X[:4], X[20:26])
    assert_adds_up(model, X[:50], interactions=True)


def test_a_derived_feature_of_one_column_is_known_when_that_column_is():
    X, y = every_kind(ONE_SOURCE)
    model = sw.BoostRegressor(n_estimators=5, linear_leaves=True, max_depth=5)
    model = with_derived(model, X, y, ONE_SOURCE)
    schema, rows = model.model_.schema, X[X["when"].isna() | (X.index < 4)][:7]
    found = model.explain(rows, interactions=True)
    inputs = range(schema.n_inputs)
    is_known = {schema.name(j): coalitions(7)[:, schema.sources(j)[0]] for j in inputs}
    for i, encoded in enumerate(model.model_.read(rows).cells(np.array(inputs))):
        cells = dict(zip(is_known, encoded, strict=True)) | rows.iloc[i, 2:5].to_dict()
        cells["when"] += schema.column(5).origin
        payoffs = sum(expected_output(root, cells, is_known) for root in trees_of(model))
        values, pairs = shapley(payoffs[:, None])
        np.testing.assert_allclose(found.values[i], values[:, 0], atol=1e-10)
        np.testing.assert_allclose(found.interactions[i], pairs[..., 0], atol=1e-10)


def test_combined_values_do_not_depend_on_threads_batches_or_saving(tmp_path, monkeypatch):
    X, y = every_kind(COMBINED)
    model = with_derived(sw.BoostRegressor(n_estimators=30, n_jobs=1), X, y, COMBINED)
    expected = model.explain(X[:200]).values
    model.save(tmp_path / "model")
    monkeypatch.setattr("slopewood.explain.derived_shap._WORK_PER_CALL", 10**5)
    loaded = sw.load(tmp_path / "model").set_params(n_jobs=2)
    np.testing.assert_array_equal(loaded.explain(X[33:200]).values, expected[33:])


def test_a_source_that_cannot_move_the_margin_gets_nothing():
    X, _ = every_kind(ONE_SOURCE)
    keys = np.unique(lookup_keys(np.mgrid[-1:4, -1:4].reshape(2, -1)))
    by_first = DerivedFeature(Operation.MEAN, (2, 3), keys, (keys >> KEY_BITS) * 1.0)
    model = sw.BoostRegressor(n_estimators=20, linear_leaves=True)
    model = with_derived(model, X, X["extra"] + (X["k2"] == "b"), [by_first], ["k2", "k3"])
    found = model.explain(X[:100], interactions=True)
    assert np.abs(found.values[:, 2]).mean() > 0.1
    assert np.abs(found.interactions[:, 3]).max() < 1e-14
    for kind in None, "gain", "cover", "count":
        assert model.importance(kind)["k3"] < 1e-14 * model.importance(kind)["k2"]


def test_importance_follows_how_far_each_column_moves_the_margin():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"income": rng.uniform(0, 12, 3000), "year": rng.integers(2015, 2025, 3000)})
    X["flag"] = rng.random(3000) < 0.04
    derived = [DerivedFeature(Operation.PRODUCT, (0, 1))]
    model = sw.BoostRegressor(n_estimators=80, max_depth=3)
    model = with_derived(model, X, X["income"] + 10 * X["flag"], derived, ["income"])
    # The mean distance of each term of the target from its mean.
    expected = np.array([3, 0, 10 * 2 * 0.04 * 0.96])
    assert model.importance() == pytest.approx(dict(zip(X, expected, strict=True)), abs=0.25)
    np.testing.assert_allclose(model.feature_importances_, expected / expected.sum(), atol=0.05)
    gains = model.importance("gain")
    assert gains["year"] < 0.02 * gains["income"]
    nodes = model.tree_table()
    assert sum(gains.values()) == pytest.approx(np.nansum(nodes["gain"]))


def test_the_default_background_follows_dependent_columns():
    rng = np.random.default_rng(0)
    homes = rng.lognormal(5, 0.6, 3000)
    X = pd.DataFrame({"people": homes * rng.uniform(2, 4, 3000), "homes": homes})
    y, derived = X["people"] / X["homes"], [DerivedFeature(Operation.RATIO, (0, 1))]
    model = with_derived(sw.BoostRegressor(n_estimators=60), X, (y - 3) ** 2, derived)
    found, expected = model.explain(X[:100]), model.explain(X[:100], X[-300:])
    # With the two columns drawn independently, the base would be 0.8 in place of a third.
    assert found.base[0] == pytest.approx(1 / 3, abs=0.06)
    assert np.abs(found.values - expected.values).mean() < 0.25 * np.abs(expected.values).mean()


def test_a_model_without_a_profile_is_explained_but_has_no_effects(derived_pair):
    model, X = derived_pair
    assert_adds_up(model, X, interactions=True)
    assert model.importance() == model.importance("gain")
    with pytest.raises(sw.ParameterError, match="needs the deciles"):
        model.importance("effect")


def test_an_average_of_unlike_models_adds_up():
    X, y = messy(5)
    X["when"] = pd.to_datetime(y * 1e8, unit="s")
    kinds = {"target_statistics": ["kind"]}, {"linear_leaves": True}, {"extrapolate": "when"}
    model = sw.average([sw.BoostRegressor(n_estimators=4, **kind).fit(X, y) for kind in kinds])
    assert_adds_up(model, X, interactions=True)
    assert_adds_up(model, X[:50], background=X[50:60])


def test_models_without_splits_and_tables_without_rows():
    X, y = smooth(50)
    model = sw.BoostRegressor(n_estimators=2).fit(X, y)
    for flat in model.slice(0, 0), sw.BoostRegressor(n_estimators=2, min_gain=1e9).fit(X, y):
        assert not assert_adds_up(flat, X, interactions=True).values.any()
        assert not flat.feature_importances_.any()
        assert not flat.slopes(X).any()
        assert not flat.apply(X).any()
    assert model.explain(X[:0]).values.shape == model.slopes(X[:0]).shape == (0, 4)


@pytest.mark.parametrize("lost", ["n_rows", "hess_sum"])
def test_a_model_without_counts_or_cover_adds_up(lost):
    X, y = smooth(200)
    model = sw.BoostRegressor(n_estimators=3).fit(X, y)
    nodes = copy_records(model.model_.ensemble.nodes)
    nodes[lost][np.random.default_rng(0).random(len(nodes)) < 0.6] = 0
    model.model_ = replace(model.model_, ensemble=replace(model.model_.ensemble, nodes=nodes))
    assert_adds_up(model, X, interactions=True)


def test_values_do_not_depend_on_threads_or_the_tables_form():
    X, y = smooth(3000)
    X = np.where(X > 0, X, 0).astype(np.float32)
    model = sw.BoostRegressor(n_estimators=10, linear_leaves=True, n_jobs=1).fit(X, y)
    expected = model.explain(X).values
    for table in X, sparse.csr_array(X), pd.DataFrame(X).astype({0: float}):
        np.testing.assert_array_equal(model.set_params(n_jobs=2).explain(table).values, expected)


def test_a_very_wide_table_is_refused_whole_but_explained_in_part():
    X, y = smooth(2000)
    columns = np.tile([5, 999_999, 70, 900], len(X))
    wide = sparse.csr_array((X.ravel(), columns, np.arange(len(X) + 1) * 4))
    model = sw.BoostRegressor(n_estimators=2, max_depth=2).fit(wide, y)
    with pytest.raises(sw.DataError, match="used_only=True"):
        model.explain(wide)
    assert assert_adds_up(model, wide, used_only=True).feature_names == ["x5", "x999999"]


def test_bad_backgrounds_are_named():
    X, y = messy(4, 100)
    model = sw.BoostRegressor(n_estimators=1).fit(X, y)
    with pytest.raises(sw.DataError, match="background has no rows"):
        model.explain(X, X[:0])
    with pytest.raises(sw.DataError, match=r"in background.*'c0'"):
        model.explain(X, X.drop(columns="c0"))
    with pytest.raises(sw.ColumnTypeError, match=r"in background.*'c1'"):
        model.explain(X, X.assign(c1="text"))


def test_a_loaded_xgboost_model_gets_xgboosts_own_values(tmp_path):
    xgb = pytest.importorskip("xgboost")
    X, y = smooth(300, noise=0.5)
    X = with_gaps(X).astype(np.float32)
    rows = xgb.DMatrix(X, y > 1, nthread=1)
    peer = xgb.train({"objective": "binary:logistic", "nthread": 1}, rows, 10)
    peer.save_model(tmp_path / "peer.json")
    model = sw.load(tmp_path / "peer.json")
    found, pairs = model.explain(X, interactions=True), peer.predict(rows, pred_interactions=True)
    np.testing.assert_allclose(found.interactions, pairs[:, :-1, :-1], atol=1e-5)
    np.testing.assert_allclose(found.base, pairs[:, -1, -1], atol=1e-5)
    for kind, theirs in ("gain", "total_gain"), ("cover", "total_cover"), ("count", "weight"):
        expected = {
            f"x{n[1:]}": score for n, score in peer.get_score(importance_type=theirs).items()
        }
        assert model.importance(kind) == pytest.approx(expected, rel=1e-5)


def test_a_distributions_outputs_are_its_parameters():
    X, y = smooth(200, noise=0.5)
    model = sw.BoostDistribution(n_estimators=3).fit(X, y)
    assert assert_adds_up(model, X).output_names == ["mean", "scale"]


def test_the_default_ensemble_adds_up():
    X, y = messy(4, 1200)
    model = sw.BoostRegressor(effort="fast").fit(X, y)
    assert assert_adds_up(model, X[:40], interactions=True).feature_names == list(X)
    assert_matches_brute_force_against(model, X[:3], X[9:14])
    assert model.check(X).ok
