"""XGBoost and LightGBM predict what the model that was exported for them does."""

import lightgbm
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xgboost
from exchange_samples import FRAME, MODELS, NAME, TIMES, Y, beside_thresholds, fitted
from scipy import sparse

import slopewood as sw

pytestmark = pytest.mark.filterwarnings(
    "ignore:X holds categories unseen", "ignore:LightGBM treats an unseen", "ignore:.*XGBoost 3.1"
)
PLAIN = FRAME.drop(columns=[*TIMES, "serial"])
FLOATS = dict.fromkeys(["a", "b", NAME, "select"], np.float32)
both = pytest.mark.parametrize("format", ["xgboost", "lightgbm"])


def plain_model(name, frame=PLAIN):
    kind, y, settings = MODELS[name]
    return kind(n_estimators=5, max_depth=4, n_jobs=1, **settings).fit(frame, y)


@both
@pytest.mark.parametrize("name", ["constant", "statistics", "dart", "binary", "labels", "hinge"])
def test_the_peer_follows_the_model_beside_each_threshold(name, format, verify):
    model = plain_model(name)
    if format == "xgboost":  # which reads float32
        rows = beside_thresholds(model, PLAIN.astype(FLOATS), np.float32)
    else:
        rows = beside_thresholds(model, PLAIN)
    assert verify(model, format, rows) < (3e-6 if format == "xgboost" else 1e-12)


@both
@pytest.mark.parametrize(
    ("kind", "y", "settings"),
    [
        (sw.BoostClassifier, np.digitize(Y, [3, 5]), {}),
        (sw.BoostRegressor, np.column_stack([Y, -Y * Y]), {"vector_leaves": True}),
        (sw.BoostRegressor, np.exp(Y / 4), {"loss": "gamma"}),
        (sw.BoostRegressor, 1 / (1 + np.exp(-Y)), {"loss": "log"}),
    ],
)
def test_each_link_is_kept_and_loads_back(kind, y, settings, format, verify, tmp_path):
    rows = PLAIN[["a", "b", "shop", "grade"]]
    model = kind(n_estimators=4, **settings).fit(rows, y)
    for part in model, model.slice(0, 0):
        assert verify(part, format, rows) < 3e-6
        copy = sw.load(tmp_path / "model")
        assert type(copy) is kind
        np.testing.assert_allclose(copy.predict(rows), part.predict(rows), rtol=1e-6, atol=1e-6)


def test_lightgbm_holds_unclamped_linear_leaves(verify):
    assert verify(plain_model("unguarded"), "lightgbm", PLAIN) < 1e-12


@pytest.mark.parametrize("suffix", ["json", "ubj", "txt"])
def test_the_peer_takes_a_frame_with_its_own_order_of_categories(suffix, tmp_path):
    frame = PLAIN[["a", "shop", "grade", "text"]]
    model = plain_model("statistics", frame)
    model.export(tmp_path / f"model.{suffix}")
    rows = frame[50:90].astype({"shop": "category", "text": "category"})
    rows["text"] = rows["text"].cat.reorder_categories(rows["text"].cat.categories[::-1])
    if suffix == "txt":
        found = lightgbm.Booster(model_file=tmp_path / "model.txt").predict(rows)
    else:
        peer = xgboost.XGBRegressor(enable_categorical=True)
        peer.load_model(tmp_path / f"model.{suffix}")
        found = peer.predict(rows)
    np.testing.assert_allclose(found, model.predict(rows), atol=1e-5)


def test_lightgbm_cannot_tell_unseen_categories_from_missing_ones(tmp_path):
    frame = pd.DataFrame({"kind": ["a", "b", None] * 20})
    model = sw.BoostRegressor(n_estimators=3, target_statistics=["kind"])
    model.fit(frame, [0, 1, 9] * 20)
    with (
        pytest.warns(UserWarning, match="tells them apart in 'kind'"),
        pytest.raises(sw.ModelFileError, match="differs from the model in 1 of 3 rows"),
    ):
        model.export(tmp_path / "model.txt", verify=pd.DataFrame({"kind": ["a", "new", None]}))


@both
def test_what_cannot_be_held_is_named(format, tmp_path):
    for model, message in [
        (plain_model("linear"), "slopes"),
        (fitted("constant"), "column 'when', which holds dates"),
        (plain_model("offset"), "the offset column 'count'"),
        (plain_model("levels"), "several levels"),
        (plain_model("squared log"), "log1p"),
        (plain_model("constant", PLAIN[["a"]] * 1e-50), "column 'a', whose"),
    ]:
        with pytest.raises(sw.ModelFileError, match=f"format cannot hold .*{message}"):
            model.export(tmp_path / "model", format)
    assert not list(tmp_path.iterdir())


def in_peer(format, path, X):
    """Margins from the file alone, as the peer's user would get them."""
    if format == "lightgbm":
        return lightgbm.Booster(model_file=path).predict(X, raw_score=True)
    peer = xgboost.Booster(model_file=bytearray(path.read_bytes()))
    return peer.predict(xgboost.DMatrix(X, enable_categorical=True), output_margin=True)


@pytest.mark.parametrize("name", ["constant", "statistics"])
def test_xgboost_keeps_unseen_codes_and_missing_ones_apart(name, verify):
    model = plain_model(name, PLAIN[["grade"]])
    assert verify(model, "xgboost", np.array([[0, 10, 20, 30, 5, 99, np.nan]]).T) < 3e-6


COUNTS = np.random.default_rng(0).poisson(0.7, (600, 4)) * np.array([1.0, -1, 1, -1])
TOTALS = COUNTS @ [3, -2, 1, 1]


@both
@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array])
def test_a_sparse_fit_gives_the_same_on_sparse_and_dense_rows(container, format, verify, tmp_path):
    X = container(COUNTS)
    X.data[::7] = 0  # stored zeros
    model = sw.BoostRegressor(n_estimators=10).fit(X, TOTALS)
    for rows in X, X.toarray():
        verify(model, format, rows)
        found = in_peer(format, tmp_path / "model", rows)
        np.testing.assert_allclose(found, model.predict(rows), atol=1e-5)


def test_what_xgboost_cannot_read_in_a_sparse_table_is_refused(verify):
    dense_fit = sw.BoostRegressor(n_estimators=10).fit(COUNTS, TOTALS)
    with pytest.raises(sw.ModelFileError, match="reads absent cells as missing"):
        verify(dense_fit, "xgboost", sparse.csr_array(COUNTS))
    gaps = sparse.csr_array(np.where(COUNTS == 2, np.nan, COUNTS))
    with pytest.raises(sw.ModelFileError, match="column 'x0', in which the model tells NaN"):
        verify(sw.BoostRegressor(n_estimators=10).fit(gaps, TOTALS), "xgboost", None)


@both
def test_categories_beyond_ascii_are_found(format, verify, tmp_path):
    towns = ["Bern", "Zug", "Zürich", "Écublens", "Zü", "東京", "😀", "~"]
    X = pd.DataFrame({"town": pd.Categorical(towns * 30)})
    model = sw.BoostRegressor(n_estimators=5).fit(X, X["town"].cat.codes)
    verify(model, format, X)
    batch = pd.DataFrame({"town": pd.Categorical(towns[2:6])})
    found = in_peer(format, tmp_path / "model", batch)
    np.testing.assert_allclose(found, model.predict(batch), atol=1e-5)


@both
def test_verify_takes_the_table_as_the_peer_would(format, verify):
    X = PLAIN[["a", "b", "shop", "grade"]]
    model = plain_model("constant", X)
    assert verify(model, format, pl.from_pandas(X.astype({"grade": "Int64"}))) < 3e-6
    for other in X[["b", "a", "shop", "grade"]], X.assign(target=Y):
        with pytest.raises(sw.DataError, match="just the training columns, in their order"):
            verify(model, format, other)
    with pytest.raises(sw.ModelFileError, match=r"refuses the rows of verify.*'grade'"):
        verify(model, format, X.astype({"grade": float}))
    postcodes = pd.DataFrame({"code": pd.Categorical([70000, 80000, 90000] * 20)})
    model = sw.BoostRegressor(n_estimators=3).fit(postcodes, [1, 5, 3] * 20)
    with pytest.raises(sw.ModelFileError, match="differs from the model"):
        verify(model, format, postcodes.to_numpy(float))


def test_xgboost_refuses_a_new_category_and_export_states_its_version(verify):
    X = PLAIN[["a", "shop"]]
    model = plain_model("constant", X)
    with (
        pytest.warns(UserWarning, match=r"needs XGBoost 3\.1 or later"),
        pytest.raises(sw.ModelFileError, match=r"Column 'shop' needs .*`new`"),
    ):
        verify(model, "xgboost", X.replace({"shop": {"7": "new"}}))


def test_verify_notices_that_lightgbm_rounds_integer_arrays(verify):
    seconds = 1_700_000_000 + np.arange(600)[:, None]
    model = sw.BoostRegressor(n_estimators=3).fit(seconds, np.sin(np.arange(600) / 50))
    with pytest.raises(sw.ModelFileError, match="rounds an array of integers"):
        verify(model, "lightgbm", seconds)
    assert verify(model, "lightgbm", seconds.astype(float)) < 1e-12


@pytest.mark.parametrize("name", ["area [m2]", "age<30", "a\bb", 'size 5"', "a\\z"])
def test_an_awkward_name_works_or_is_refused(name, verify, tmp_path):
    X = PLAIN[["a", "b"]].rename(columns={"b": name})
    model = plain_model("constant", X)
    verify(model, "lightgbm", X)
    assert len(lightgbm.Booster(model_file=tmp_path / "model").dump_model()["feature_names"]) == 2
    if name in ('size 5"', "a\\z"):
        assert verify(model, "xgboost", X) < 3e-6
    else:
        with pytest.raises(sw.ModelFileError) as caught:
            verify(model, "xgboost", None)
        assert f"column {name!r}" in str(caught.value)


def test_lightgbm_follows_rare_categories_where_none_were_missing(verify):
    codes = np.append(np.arange(3000) % 30, np.arange(30, 400))
    X = pd.DataFrame({"shop": codes.astype(str)})
    y = np.where(codes < 30, np.sin(codes), 2)
    model = sw.BoostRegressor(n_estimators=10, target_statistics=True).fit(X, y)
    with pytest.warns(UserWarning, match="Only rows with missing values in 'shop'"):
        assert verify(model, "lightgbm", X) < 1e-12
