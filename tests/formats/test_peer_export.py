"""XGBoost and LightGBM predict what the model that was exported for them does."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from exchange_samples import FRAME, MODELS, NAME, NEW, TIMES, Y, beside_thresholds, fitted

import slopewood as sw

pytestmark = pytest.mark.filterwarnings(
    "ignore:X holds categories unseen", "ignore:LightGBM treats an unseen"
)
PLAIN, PLAIN_NEW = (frame.drop(columns=[*TIMES, "serial"]) for frame in (FRAME, NEW))
FLOATS = dict.fromkeys(["a", "b", NAME, "select"], np.float32)
both = pytest.mark.parametrize("format", ["xgboost", "lightgbm"])


def plain_model(name, frame=PLAIN):
    kind, y, settings = MODELS[name]
    return kind(n_estimators=5, max_depth=4, n_jobs=1, **settings).fit(frame, y)


@both
@pytest.mark.parametrize("name", ["constant", "statistics", "dart", "binary", "labels", "hinge"])
def test_the_peer_follows_the_model_beside_each_threshold(name, format, verify):
    model = plain_model(name)
    if format == "xgboost":  # which reads float32, and keeps unseen and missing apart
        rows = beside_thresholds(model, PLAIN_NEW.astype(FLOATS), np.float32)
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
    for own in model, model.slice(0, 0):
        assert verify(own, format, rows) < 3e-6
        copy = sw.load(tmp_path / "model")
        assert type(copy) is kind
        np.testing.assert_allclose(copy.predict(rows), own.predict(rows), rtol=1e-6, atol=1e-6)


def test_lightgbm_holds_unclamped_linear_leaves(verify):
    assert verify(plain_model("unguarded"), "lightgbm", PLAIN) < 1e-12


@pytest.mark.parametrize("suffix", ["json", "ubj", "txt"])
def test_the_peer_takes_a_frame_with_its_own_order_of_categories(suffix, tmp_path):
    frame = PLAIN[["a", "shop", "grade", "text"]].replace({"é😀": "e"})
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
