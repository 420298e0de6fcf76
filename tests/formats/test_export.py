"""Each export, run in its own runtime, gives the model's predictions from raw columns."""

import os
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from exchange_samples import FRAME, MODELS, NEW, TIMES, Y, beside_thresholds, fitted, with_derived
from samples import smooth, with_gaps

import slopewood as sw
from slopewood.estimators.base import with_model
from slopewood.formats import export
from slopewood.formats.sql import tree_table
from slopewood.model.schema import DerivedFeature, Operation

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
RUNTIMES = ["onnx", "c", "sqlite", "duckdb", "postgresql"]
everywhere = pytest.mark.parametrize("format", RUNTIMES)


def limit(format):
    return 1e-6 if format == "onnx" else 1e-8  # ONNX's trees give float32


@everywhere
@pytest.mark.parametrize("name", [*MODELS, "derived"])
def test_every_kind_of_model_is_held(name, format, verify):
    assert verify(fitted(name), format, NEW) < limit(format)


@everywhere
@pytest.mark.parametrize("name", ["constant", "unguarded", "linear"])
def test_values_beside_a_threshold_and_infinities_go_the_models_way(name, format, verify):
    rows = beside_thresholds(fitted(name), NEW)
    rows = rows.replace({1e30: np.inf, -1e30: -np.inf})
    assert verify(fitted(name), format, rows) < limit(format)


@cache
def default_model():
    return sw.BoostRegressor(n_jobs=1).fit(FRAME, Y).slice(0, 40)


@everywhere
def test_the_default_ensemble_is_held(format, verify):
    assert default_model().model_.schema.derived
    assert verify(default_model(), format, NEW) < limit(format)


@everywhere
def test_exposure_multiplies_and_may_be_zero(format, verify):
    X, y = smooth(300)
    X[:, 3] = np.abs(X[:, 3])
    model = sw.BoostRegressor(n_estimators=3, loss="poisson", exposure=3).fit(X, np.exp(y))
    X[0, 3] = 0
    assert verify(model, format, X) < limit(format)


@everywhere
def test_a_model_without_trees_gives_its_baseline(format, verify):
    assert verify(fitted("binary").slice(0, 0), format, NEW) == 0


@pytest.mark.parametrize("format", [*RUNTIMES, "sql", "lightgbm"])
def test_infinite_thresholds_tell_missing_and_infinite_values_apart(format, verify):
    x = np.repeat([-np.inf, 0.0, 1.0, np.inf, np.nan], 20)[:, None]
    model = sw.BoostRegressor(n_estimators=4).fit(x, np.repeat([3.0, 1, 0, 7, 20], 20))
    assert np.isinf(model.model_.ensemble.nodes["threshold"]).any()
    assert verify(model, format, np.append(x, [[1e308], [-1e308]], axis=0)) < limit(format)


@pytest.mark.parametrize("format", ["onnx", "c", "sqlite", "duckdb"])
def test_thousands_of_trees_fit(format, verify):
    X, y = smooth(200, noise=1)
    model = sw.BoostRegressor(n_estimators=30, max_depth=3, linear_leaves=True).fit(with_gaps(X), y)
    assert verify(sw.average([model] * 70), format, X[:20]) < limit(format)


@pytest.mark.parametrize(
    ("name", "bound"), [("_DEPTHS", (2,)), ("_MAX_TERMS", 2), ("_MAX_CODE", 1)]
)
def test_duckdb_takes_a_case_for_a_tree_that_is_too_large_for_a_table(
    name, bound, verify, monkeypatch
):
    monkeypatch.setattr(tree_table, name, bound)
    model = sw.average(
        [fitted("linear"), sw.BoostRegressor(n_estimators=2, max_depth=1).fit(FRAME, Y)]
    )
    assert 0 < tree_table.suit_tables(model.model_.ensemble).mean() < 1
    assert verify(model, "duckdb", NEW) < limit("duckdb")


@pytest.mark.parametrize("format", ["sqlite", "duckdb"])
@pytest.mark.parametrize("missing_left", [False, True])
def test_no_value_is_below_a_threshold_of_minus_infinity(format, missing_left, verify):
    x = np.repeat([-np.inf, 0.0, 1.0, np.inf, np.nan], 20)[:, None]
    model = sw.BoostRegressor(n_estimators=2).fit(x, np.repeat([3.0, 1, 0, 7, 20], 20))
    root = model.model_.ensemble.nodes[:1]
    root["threshold"], root["missing_left"] = -np.inf, missing_left
    assert verify(model, format, x) < limit(format)


@everywhere
def test_more_columns_of_categories_than_a_query_may_join(format, verify):
    codes = np.random.default_rng(0).integers(3, size=(300, 70))
    frame = pd.DataFrame(codes.astype(str))
    model = sw.BoostRegressor(n_estimators=70, max_depth=2, colsample=0.05).fit(frame, codes.sum(1))
    assert len(np.unique(model.model_.ensemble.nodes["column"])) > 64
    assert verify(model, format, frame[:20]) < limit(format)


def test_an_empty_cc_means_the_usual_compiler(verify, monkeypatch):
    monkeypatch.setenv("CC", "")
    assert verify(fitted("constant"), "c", NEW) < limit("c")


def test_a_failed_verification_names_the_row_and_leaves_the_old_file(tmp_path, monkeypatch):
    model, convert, path = fitted("constant"), export.convert, tmp_path / "model.onnx"
    other = model.reweight(0, 1.001).model_
    monkeypatch.setattr(export, "convert", lambda _, *rest: convert(other, *rest))
    path.write_text("old")
    with pytest.raises(sw.ModelFileError, match=r"differs from the model in \d+ of 300 rows"):
        model.export(path, verify=NEW)
    assert path.read_text() == "old"


def test_verification_notices_a_wrong_link(tmp_path, monkeypatch):
    model, convert = fitted("offset"), export.convert
    other = replace(model.model_, link=fitted("squared log").model_.link)
    monkeypatch.setattr(export, "convert", lambda _, *rest: convert(other, *rest))
    with pytest.raises(sw.ModelFileError, match="Row 0 has the prediction"):
        model.export(tmp_path / "model.onnx", verify=NEW)


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "model.c").write_text("old")
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fitted("constant").export(tmp_path / "model.c")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("model.bin", {}, "format must be given"),
        ("model.c", {"format": "java"}, "format must be one of"),
        ("model.sql", {}, "column 'when' holds dates"),
        ("model.sql", {"format": "postgresql", "verify": NEW}, "connection is needed"),
        ("model.c", {"verify": NEW[:0]}, "no rows"),
        ("model.c", {"verify": NEW.drop(columns=TIMES)}, "lacks 3"),
    ],
)
def test_mistakes_are_named(name, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fitted("trend").export(tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "frame", "message"),
    [
        ("m.c", pd.DataFrame({"a": ["x\0y", "x"] * 300}, dtype="category"), "zero character"),
        ("m.c", pd.DataFrame({"a": [1, "x"] * 300}, dtype="category"), "mix text and numbers"),
        ("m.sql", FRAME[["a"]].assign(A=1), "two columns named 'a'"),
        ("m.sql", FRAME[["a", "b"]].add_prefix("x" * 63), "cut long names short"),
        ("m.onnx", FRAME[["a"]].assign(margin=1), "a column named 'margin'"),
    ],
)
def test_what_cannot_be_held_is_named(name, frame, message, tmp_path):
    with pytest.raises(sw.ModelFileError, match=message):
        sw.BoostRegressor(n_estimators=2).fit(frame, Y).export(tmp_path / name)


def test_a_start_margin_is_refused(tmp_path):
    model = sw.BoostRegressor(n_estimators=1).fit(*smooth(50), start_margin=1.0)
    with pytest.raises(sw.ModelFileError, match="start_margin"):
        model.export(tmp_path / "model.c")


@pytest.mark.parametrize("format", [*RUNTIMES, "xgboost", "lightgbm"])
def test_rounding_alone_is_no_reason_to_refuse(format, verify):
    X, y = smooth(300, noise=0.3)
    flat = np.ones_like(X)
    for rows, target, settings in [
        (flat, y, {}),
        (flat, 1000 + y, {"subsample": 0.5}),
        (X, np.full(300, 0.1), {}),
        (flat, y > 1, {}),
    ]:
        kind = sw.BoostClassifier if target.dtype == bool else sw.BoostRegressor
        assert verify(kind(n_estimators=3, **settings).fit(rows, target), format, rows[:9]) < 1e-6
    assert verify(sw.BoostRegressor(n_estimators=30).fit(X, y), format, X[:1]) < 1e-5


def test_a_wrong_constant_is_still_refused(tmp_path, monkeypatch):
    X, y = np.ones((9, 1)), np.arange(9.0)
    other, convert = sw.BoostRegressor(n_estimators=1).fit(X, 1.001 * y).model_, export.convert
    monkeypatch.setattr(export, "convert", lambda _, *rest: convert(other, *rest))
    with pytest.raises(sw.ModelFileError, match="differs from the model in 9 of 9 rows"):
        sw.BoostRegressor(n_estimators=1).fit(X, y).export(tmp_path / "model.json", verify=X)


@pytest.mark.parametrize("is_absolute", [False, True])
@pytest.mark.parametrize("format", [*RUNTIMES, "sql"])
def test_a_ratios_divisor_is_raised_to_its_floor(format, is_absolute, verify, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.uniform(-3, 3, 400), "b": rng.uniform(0.25, 2, 400)})
    ratio = DerivedFeature(Operation.RATIO, (0, 1), min_divisor=0.25, abs_divisor=is_absolute)
    model = with_derived(frame, frame["a"] / frame["b"], [ratio], linear_leaves=True)
    divisors = [0.0, -0.0, -0.01, -5, -np.inf, 1e-300, 0.25, np.nan, 0.5, np.inf]
    rows = pd.DataFrame([(a, b) for a in (-1.5, 0, 2, np.nan) for b in divisors], columns=[*"ab"])
    divisor = rows["b"].abs() if is_absolute else rows["b"]
    by_hand = (rows["a"] / divisor.clip(lower=0.25)).to_frame("a").assign(b=1.0)
    expected = model.predict(by_hand)
    assert len(set(expected)) > 5
    model.save(tmp_path / "model.slope")
    for copy in model, sw.load(tmp_path / "model.slope"):
        np.testing.assert_array_equal(copy.predict(rows), expected)
        np.testing.assert_array_equal([*map(copy.predict_one, rows.to_dict("records"))], expected)
    assert verify(model, format, rows) < limit(format)


IDS = {"text": ["a", "b"], "integer": [7, 2**40], "boolean": [True, False]}


def without_categories(ids, others):
    """A table, and a model that keeps no categories of its last column, which no tree uses."""
    frame = FRAME[others].assign(id=pd.Categorical(ids[:1] * len(FRAME)))
    model = sw.BoostRegressor(n_estimators=3).fit(frame, Y)
    schema, index = model.model_.schema, len(others)
    encoded = schema.encoded | {index: replace(schema.column(index), categories=())}
    model = with_model(
        model, replace(model.model_, schema=replace(schema, encoded=encoded, profile=None))
    )
    return frame[:60].assign(id=pd.Categorical([*ids, None] * 20)), model


@pytest.mark.filterwarnings("ignore:.*XGBoost 3.1", "ignore:LightGBM treats an unseen")
@pytest.mark.parametrize("format", [*RUNTIMES, "xgboost", "lightgbm"])
@pytest.mark.parametrize("others", [["a"], ["a", "shop"]], ids=["alone", "beside categories"])
@pytest.mark.parametrize("kind", IDS)
def test_a_column_may_keep_no_categories(kind, others, format, verify):
    rows, model = without_categories(IDS[kind], others)
    if format == "xgboost" and "shop" in others and kind != "boolean":
        with pytest.raises(sw.ModelFileError, match="Column 'id' needs numbers or NaN"):
            verify(model, format, rows)
    if format == "xgboost" and ("shop" in others or kind == "boolean"):
        rows = rows.assign(id=np.nan)
    assert verify(model, format, rows) < 3e-6
    if format in RUNTIMES:
        for ids in IDS.values():
            assert verify(model, format, rows.assign(id=ids * 30)) < limit(format)


@pytest.mark.parametrize("kind", IDS)
def test_a_column_without_categories_keeps_its_type(kind, tmp_path):
    rows, model = without_categories(IDS[kind], ["a"])
    model.save(tmp_path / "model.slope")
    sw.load(tmp_path / "model.slope").export(tmp_path / "model.onnx")
    feed = {"a": rows["a"].to_numpy(), "id": np.array(IDS[kind] * 30, object)}
    if kind != "text":
        feed["id"] = feed["id"].astype(float)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["prediction"], feed)
    np.testing.assert_allclose(found, model.predict(rows), rtol=1e-6)
    for cell in "a", 7, True, 1.5, None:
        assert model.predict_one({"a": rows["a"][1], "id": cell}) == model.predict(rows)[1]


@everywhere
@pytest.mark.parametrize("kind", IDS)
def test_a_tree_may_split_a_column_without_categories_on_gaps(kind, format, verify):
    rows, model = without_categories(IDS[kind], ["a"])
    root = model.model_.ensemble.nodes[:1]
    root["column"], root["threshold"], root["missing_left"] = 1, np.inf, False
    assert verify(model, format, rows) < limit(format)


@pytest.fixture(scope="module")
def small():
    return sw.BoostRegressor(n_estimators=30, linear_leaves=True, max_bytes=4000).fit(FRAME, Y)


@pytest.mark.parametrize("format", RUNTIMES)
def test_a_small_model_is_held(small, format, verify):
    assert verify(small, format, NEW) <= {"onnx": 1e-6, "c": 0}.get(format, 1e-12)


def test_a_small_models_c_needs_little_flash_and_no_ram(small, tmp_path, compiler):
    small.export(tmp_path / "model.c")
    subprocess.run([compiler, "-Os", "-fno-pic", "-c", "model.c"], cwd=tmp_path, check=True)
    listed = subprocess.check_output(["size", tmp_path / "model.o"], text=True)
    flash, initialised, zeroed = map(int, listed.splitlines()[1].split()[:3])
    assert flash < 3 * 4000
    assert initialised == zeroed == 0


@pytest.mark.parametrize("format", ["c", "sql", "duckdb", "postgresql"])
def test_deep_trees_with_many_linear_leaves_are_held(format, verify):
    X = np.random.default_rng(0).normal([0, 0, 1e9], size=(3000, 3))
    y = np.exp(3 * X[:, 0].clip(-2, 2)) + np.exp(-3 * X[:, 1].clip(-2, 2)) + X[:, 2]
    settings = {"growth": "leafwise", "max_leaves": 150, "linear_leaves": True}
    model = sw.BoostRegressor(n_estimators=10, **settings).fit(X, y)
    assert len(model.model_.ensemble.terms) > 1000  # so that C packs them
    # SQL nests the branches that missing values do not take, which are now the deep ones.
    model.model_.ensemble.nodes["missing_left"] ^= True
    assert verify(model, format, X[:200] * [3, 3, 1]) <= (0 if format == "c" else 1e-7)
