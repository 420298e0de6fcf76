"""A loaded XGBoost or LightGBM model predicts what its own library does."""

import json

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from exchange_samples import beside_thresholds
from samples import smooth, with_gaps
from scipy import sparse

import slopewood as sw

pytestmark = pytest.mark.filterwarnings("ignore:X holds categories unseen")
RNG = np.random.default_rng(0)
X, Y = smooth(600, noise=0.2)
X[:, 1] *= RNG.random(600) < 0.7
FRAME = pd.DataFrame(with_gaps(X[:, :3]), columns=["a", "b c", "d"]).assign(
    full=X[:, 3],
    text=pd.Categorical(RNG.choice([*'ab"cdefgh', None], 600)),
    number=pd.Categorical(RNG.choice([-5, 10, 700], 600)),
    ordered=pd.Categorical(RNG.choice([*"xyz", None], 600), list("zxy"), ordered=True),
)
Y = Y + X[:, 3] + sum(FRAME[name].cat.codes % 2 for name in ("text", "number", "ordered"))
Y = Y.to_numpy()
CLASSES, POSITIVE = np.digitize(Y, [1, 3]), np.exp(Y / 3)


def assert_matches(found, expected, tolerance):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.std(expected))


def scores(model, table):
    return model.predict_proba(table) if hasattr(model, "predict_proba") else model.predict(table)


def loaded(peer, path):
    getattr(peer, "booster_", peer).save_model(path)
    return sw.load(path)


XGBOOST = {
    "squared": (Y, {}),
    "exact and pruned": (Y, {"tree_method": "exact", "gamma": 20}),
    "dart": (Y, {"booster": "dart", "rate_drop": 0.5}),
    "forest": (CLASSES, {"num_parallel_tree": 3, "subsample": 0.5}),
    "vector leaves": (np.column_stack([Y, -Y * Y]), {"multi_strategy": "multi_output_tree"}),
    "targets": (np.column_stack([Y, -Y * Y]), {}),
    "binary": (Y > 2, {}),
    "labels": (np.column_stack([Y > 1, Y > 2, Y > 3]), {}),
    "two classes": (Y > 2, {"objective": "multi:softprob", "num_class": 2}),
    "quantiles": (Y, {"objective": "reg:quantileerror", "quantile_alpha": [0.49, 0.5]}),
    "soft": (POSITIVE / POSITIVE.max(), {"objective": "reg:logistic"}),
    "linear": (np.column_stack([Y, -Y * Y]), {"booster": "gblinear"}),
} | {
    name: (POSITIVE, {"objective": name})
    for name in ("count:poisson", "reg:gamma", "reg:tweedie", "survival:cox", "reg:absoluteerror")
}


@pytest.mark.filterwarnings("ignore:[\\s\\S]*(deprecated|not used)")
@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("name", XGBOOST)
def test_xgboost_models(name, suffix, tmp_path):
    y, settings = XGBOOST[name]
    is_numeric = name in ("exact and pruned", "vector leaves", "linear")
    frame = FRAME.iloc[:, :4] if is_numeric else FRAME
    kind = xgboost.XGBRegressor if y.dtype.kind == "f" else xgboost.XGBClassifier
    peer = kind(
        n_estimators=4, max_depth=4, enable_categorical=not is_numeric, n_jobs=1, **settings
    )
    model = loaded(peer.fit(frame, y), tmp_path / f"model.{suffix}")
    rows = beside_thresholds(model, frame)
    rows = pd.concat([frame, rows[~(rows.iloc[:, :4].abs() > 1e9).any(axis=1)]])
    assert_matches(scores(model, rows), scores(peer, rows), 1e-5)
    assert model.n_estimators_ == (1 if name == "linear" else 4)


def test_xgboost_codes_without_names_and_the_best_round(tmp_path):
    codes = np.column_stack([X[:, 0], RNG.integers(70, size=600)])
    y = codes[:, 1] % 2 + RNG.normal(size=600)
    peer = xgboost.XGBRegressor(
        feature_types=["q", "c"], enable_categorical=True, early_stopping_rounds=3, n_jobs=1
    ).fit(codes[:400], y[:400], eval_set=[(codes[400:], y[400:])], verbose=False)
    model = loaded(peer, tmp_path / "model.json")
    codes[:4, 1] = np.nan, -1, 70, 10**6
    assert_matches(model.predict(codes), peer.predict(codes), 1e-5)
    assert model.n_estimators_ == peer.best_iteration + 1 < peer.get_booster().num_boosted_rounds()


def test_dart_weights_where_xgboost_3_4_keeps_them(tmp_path):
    peer = xgboost.XGBRegressor(n_estimators=2, n_jobs=1).fit(X, Y)
    plain = loaded(peer, tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text())
    document["learner"]["gradient_booster"]["model"]["weight_drop"] = [0.5, 1]
    (tmp_path / "model.json").write_text(json.dumps(document))
    assert_matches(
        sw.load(tmp_path / "model.json").predict(X), plain.reweight(0, 0.5).predict(X), 0
    )


LIGHTGBM = {
    "squared": (Y, {}),
    "zero as missing": (Y, {"zero_as_missing": True}),
    "no missing": (Y, {"use_missing": False}),
    "dart": (Y, {"boosting_type": "dart", "drop_rate": 0.5, "skip_drop": 0}),
    "forest": (CLASSES, {"boosting_type": "rf", "subsample": 0.5, "subsample_freq": 1}),
    "linear": (Y, {"linear_tree": True}),
    "stumps": (Y, {"min_split_gain": 1e9}),
    "binary": (Y > 2, {"sigmoid": 0.7}),
    "one against all": (CLASSES, {"objective": "multiclassova"}),
    "soft": (POSITIVE / POSITIVE.max(), {"objective": "cross_entropy"}),
    "custom": (Y, {"objective": lambda y, margin: (margin - y, np.ones(len(y)))}),
} | {name: (POSITIVE, {"objective": name}) for name in ("poisson", "tweedie", "quantile", "mape")}


def fitted_lightgbm(frame, y, **settings):
    kind = lightgbm.LGBMRegressor if y.dtype.kind == "f" else lightgbm.LGBMClassifier
    settings |= {"min_child_samples": 5, "min_data_per_group": 5, "verbose": -1, "n_jobs": 1}
    return kind(n_estimators=5, learning_rate=0.5, **settings).fit(frame, y)


@pytest.mark.parametrize("name", LIGHTGBM)
def test_lightgbm_models(name, tmp_path):
    y, settings = LIGHTGBM[name]
    frame = FRAME.drop(columns="ordered") if name == "linear" else FRAME
    peer = fitted_lightgbm(frame, y, **settings)
    model = loaded(peer, tmp_path / "model.txt")
    unseen = frame.assign(text=frame["text"].cat.rename_categories({"a": "new"}))
    tiny = frame.assign(**{"b c": RNG.choice([-1e-35, 1e-35, -1e-36, 2e-35, -2e-35], 600)})
    rows = beside_thresholds(model, frame.rename(columns={"b c": "b_c"}))
    far = 9.0 if name == "linear" else np.inf
    rows[rows.columns[:4]] = rows.iloc[:, :4].mask(
        rows.iloc[:, :4].abs() > 1e9, lambda x: far * x.clip(-1, 1)
    )
    for table in frame, unseen, tiny, rows:
        np.testing.assert_allclose(scores(model, table), scores(peer, table), atol=1e-12)


def test_lightgbm_codes_without_names_in_a_file_saved_on_windows(tmp_path):
    codes = np.column_stack([X[:, 0], RNG.integers(70, size=600)])
    rows = lightgbm.Dataset(codes, codes[:, 1] % 2 + Y, categorical_feature=[1])
    settings = {"min_data_per_group": 2, "cat_smooth": 1, "verbose": -1, "num_threads": 1}
    peer = lightgbm.train(settings, rows, 5)
    (tmp_path / "model").write_text(peer.model_to_string(), "utf-8-sig", newline="\r\n")
    codes[:4, 1] = np.nan, -1, 70, 10**6
    model = sw.load(tmp_path / "model")
    assert len(model.model_.ensemble.categories)
    assert_matches(model.predict(codes), peer.predict(codes), 1e-12)


def test_a_loaded_model_is_saved_and_exported_like_any_other(tmp_path, verify):
    model = loaded(fitted_lightgbm(FRAME, Y, zero_as_missing=True), tmp_path / "model.txt")
    assert model.model_.schema.derived
    model.save(tmp_path / "model.slope")
    assert_matches(sw.load(tmp_path / "model.slope").predict(FRAME), model.predict(FRAME), 0)
    for format in "onnx", "sql", "lightgbm", "c":
        assert verify(model, format, FRAME) < 1e-6


def test_explanations_are_the_librarys_own(tmp_path):
    peer = fitted_lightgbm(FRAME, Y)
    found = loaded(peer, tmp_path / "model.txt").explain(FRAME[:50]).values
    assert_matches(found, peer.predict(FRAME[:50], pred_contrib=True)[:, :-1], 1e-9)
    peer = xgboost.XGBRegressor(n_estimators=4, n_jobs=1).fit(X, Y)
    expected = peer.get_booster().predict(xgboost.DMatrix(X[:50]), pred_contribs=True)[:, :-1]
    assert_matches(loaded(peer, tmp_path / "model.ubj").explain(X[:50]).values, expected, 1e-5)


def test_xgboost_models_refuse_sparse_rows(tmp_path):
    model = loaded(xgboost.XGBRegressor(n_estimators=1, n_jobs=1).fit(X, Y), tmp_path / "m.json")
    with pytest.raises(sw.ColumnTypeError, match="absent cell as missing"):
        model.predict(sparse.csr_array(X))


def test_what_has_no_equal_here_is_named(tmp_path):
    for settings, message in [
        ({"reg_sqrt": True}, "objective 'regression sqrt' is not supported"),
        ({"linear_tree": True}, "slopes on the codes of ordered categories"),
    ]:
        with pytest.raises(sw.ModelFileError, match=message):
            loaded(fitted_lightgbm(FRAME, Y, **settings), tmp_path / "model.txt")
    twins = FRAME[["ordered"]].assign(plain=RNG.integers(3, size=600))
    with pytest.raises(sw.ModelFileError, match="does not say which columns"):
        loaded(fitted_lightgbm(twins, Y), tmp_path / "model.txt")


def test_lightgbm_rounds_integer_arrays_but_not_frames(tmp_path):
    seconds = 1_700_000_000 + RNG.integers(20_000, size=(3000, 1))
    peer = fitted_lightgbm(seconds, np.sin(seconds[:, 0] / 999)).booster_
    loaded(peer, tmp_path / "model.txt").save(tmp_path / "model.slope")
    model = sw.load(tmp_path / "model.slope")
    assert (peer.predict(seconds) != peer.predict(seconds.astype(float))).any()
    for rows in seconds, seconds.tolist(), seconds.astype(float), pd.DataFrame(seconds):
        assert_matches(model.predict(rows), peer.predict(rows), 1e-12)
