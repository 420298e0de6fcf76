"""Files of other releases of XGBoost and LightGBM.

Each is made by today's library and edited into the layout that the old release wrote.
"""

import json
import re

import lightgbm
import numpy as np
import pytest
import xgboost
from samples import smooth, with_gaps

import slopewood as sw

X, Y = smooth(400, noise=0.5)
CLASSES = np.digitize(Y, [0, 1.5])


def load_text(text, folder):
    (folder / "peer").write_text(text)
    return sw.load(folder / "peer")


def as_xgboost_1(peer, version, estimator, **attributes):
    document = json.loads(peer.get_booster().save_raw("json"))
    document["version"] = version
    learner = document["learner"]
    learner["attributes"] = {"scikit_learn": json.dumps(estimator), **attributes}
    learner["gradient_booster"]["model"].get("gbtree_model_param", {}).pop("num_parallel_tree", 0)
    return json.dumps(document)


@pytest.mark.parametrize("y", [Y, CLASSES], ids=["numbers", "classes"])
@pytest.mark.parametrize(
    ("version", "estimator", "attributes"),
    [
        ([1, 2, 1], {"best_iteration": 1, "best_ntree_limit": 6}, {}),
        ([1, 5, 2], {"num_parallel_tree": None}, {"best_ntree_limit": "6"}),
    ],
)
def test_xgboost_1_keeps_whole_rounds_of_a_forest(version, estimator, attributes, y, tmp_path):
    kind = xgboost.XGBRegressor if y is Y else xgboost.XGBClassifier
    peer = kind(n_estimators=4, num_parallel_tree=3, subsample=0.5, n_jobs=1).fit(X, y)
    text = as_xgboost_1(peer, version, estimator, best_iteration="1", **attributes)
    expected = peer.predict(X, output_margin=True, iteration_range=(0, 2))
    np.testing.assert_allclose(load_text(text, tmp_path).predict_margin(X), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [["a", "z", "é"], [-1.0, 1.0, 3.5], [1, 2], [False, True]])
def test_xgboost_1_keeps_its_labels(labels, tmp_path):
    peer = xgboost.XGBClassifier(n_estimators=3, n_jobs=1).fit(X, CLASSES % len(labels))
    model = load_text(as_xgboost_1(peer, [1, 5, 2], {"_le": {"classes_": labels}}), tmp_path)
    np.testing.assert_array_equal(model.predict(X), np.array(labels)[peer.predict(X)], strict=True)
    with pytest.raises(sw.ModelFileError, match="bad labels"):
        load_text(as_xgboost_1(peer, [1, 5, 2], {"_le": {"classes_": labels[:1]}}), tmp_path)


@pytest.mark.parametrize("marker", [-999, 0.0, -9.9, np.inf])
@pytest.mark.parametrize(
    "settings",
    [{}, {"booster": "gblinear"}, {"feature_types": [*"qqqc"], "enable_categorical": True}],
    ids=["trees", "linear", "categories"],
)
def test_xgboost_1_obeys_its_missing_marker(marker, settings, tmp_path):
    rows = with_gaps(np.column_stack([X[:, :3], CLASSES]), 0.2)
    y = Y + 3 * np.isnan(rows).sum(axis=1)
    rows[:300] = np.nan_to_num(rows[:300], nan=marker)
    peer = xgboost.XGBRegressor(n_estimators=4, missing=marker, n_jobs=1, **settings).fit(rows, y)
    model = load_text(as_xgboost_1(peer, [1, 7, 6], {"missing": marker}), tmp_path)
    model.save(tmp_path / "model.slope")
    rows[:50, 0] = np.float32(marker)
    for copy in model, sw.load(tmp_path / "model.slope"):
        np.testing.assert_allclose(copy.predict(rows), peer.predict(rows), atol=1e-5)
    np.testing.assert_array_equal([model.predict(x[None])[0] for x in rows], model.predict(rows))


@pytest.mark.parametrize("format", ["onnx", "c", "sqlite", "duckdb", "postgresql"])
def test_exports_keep_a_missing_marker(format, verify, tmp_path):
    rows = np.nan_to_num(with_gaps(X), nan=-999)
    peer = xgboost.XGBRegressor(n_estimators=2, missing=-999, n_jobs=1).fit(rows, Y)
    model = load_text(as_xgboost_1(peer, [1, 7, 6], {"missing": -999}), tmp_path)
    assert verify(model, format, rows) < 1e-6


@pytest.mark.parametrize(("version", "start"), [([1, 3, 0], np.log(0.25)), ([1, 3, 1], 0.2)])
def test_the_base_score_of_logitraw_was_once_a_probability(version, start, tmp_path):
    peer = xgboost.XGBClassifier(n_estimators=2, objective="binary:logitraw", base_score=0.2)
    peer.fit(X, Y > 1)
    found = load_text(as_xgboost_1(peer, version, {}), tmp_path).predict_margin(X)
    np.testing.assert_allclose(found, peer.predict(X, output_margin=True) - 0.2 + start, atol=1e-5)


def as_lightgbm_2(y, **settings):
    """A booster, and its file without the end mark and the parameters."""
    peer = lightgbm.train({"verbose": -1, "num_threads": 1, **settings}, lightgbm.Dataset(X, y), 3)
    trees = peer.model_to_string().partition("end of trees")[0].replace("=v4\n", "=v2\n")
    return peer, trees + "\nfeature importances:\nColumn_0=1\n\npandas_categorical:null"


FOREST = {"boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.5}


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (Y, {}),
        (Y, FOREST),
        (np.exp(Y), {"objective": "poisson"}),
        (Y > 1, {"objective": "xentropy"}),
    ],
)
def test_lightgbm_2_files_load_unless_they_are_cut_short(y, settings, tmp_path):
    peer, text = as_lightgbm_2(y, **settings)
    text = text.replace("cross_entropy", "xentropy")
    np.testing.assert_allclose(load_text(text, tmp_path).predict(X), peer.predict(X), atol=1e-12)
    for stop in text.index("Tree=2"), text.index("feature importances"):
        with pytest.raises(sw.ModelFileError, match="truncated"):
            load_text(text[:stop], tmp_path)


def test_a_file_of_uncertain_meaning_is_refused(tmp_path):
    peer, forest = as_lightgbm_2(Y > 1, objective="binary", **FOREST)
    np.testing.assert_allclose(load_text(forest, tmp_path).predict_proba(X)[:, 1], peer.predict(X))
    poisson = as_lightgbm_2(np.exp(Y), objective="poisson")[1]
    newer = as_xgboost_1(xgboost.XGBRegressor(n_estimators=1).fit(X, Y), [9, 0, 0], {})
    for text, message in [
        (re.sub("leaf_value=.*", lambda x: x[0].replace("-", ""), forest), "hold predictions"),
        (poisson.replace("version=v2\n", ""), "hold predictions"),
        (poisson.replace("num_cat=0", "default_value=0"), r"before 2\.0\.6"),
        (poisson.replace("=v2\n", "=v5\n"), "format version 5, whose meaning may have changed"),
        (newer, r"XGBoost 9\.0\.0, where its meaning may have changed"),
    ]:
        with pytest.raises(sw.ModelFileError, match=message):
            load_text(text, tmp_path)
