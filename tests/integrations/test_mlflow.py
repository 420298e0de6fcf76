"""The MLflow flavour, against MLflow itself."""

import json
import pickle

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc import scoring_server
from samples import mixed, smooth

import slopewood as sw

TABLE, Y = mixed(200)
TABLE = TABLE.assign(
    rooms=np.arange(200) % 5,
    is_new=Y > 1,
    colour=TABLE["colour"].astype("category"),
    seen=TABLE["date"].dt.tz_localize("Europe/Oslo"),
    sold=TABLE["date"].dt.strftime("%d/%m/%Y"),
    floors=pd.array([1, 2, None, 3] * 50, "Int64"),
)
TABLE.loc[7, "shop"] = None
MODEL = sw.BoostRegressor(n_estimators=20).fit(TABLE, Y)


def served(model, folder, **options):
    sw.mlflow.save_model(model, folder / "saved", **options)
    return mlflow.pyfunc.load_model(str(folder / "saved"))


@pytest.mark.parametrize("example", [None, TABLE[:3]], ids=["no example", "example"])
def test_pyfunc_predicts_a_messy_table_as_the_model_does(example, tmp_path):
    pyfunc = served(MODEL, tmp_path, input_example=example)
    gappy = TABLE.assign(rooms=TABLE["rooms"].where(TABLE["rooms"] > 0))[TABLE.columns[::-1]]
    np.testing.assert_array_equal(pyfunc.predict(TABLE), MODEL.predict(TABLE))
    np.testing.assert_array_equal(pyfunc.predict(gappy), MODEL.predict(gappy))
    with pytest.raises(mlflow.MlflowException, match=r"missing inputs.*shop"):
        pyfunc.predict(TABLE.drop(columns="shop"))

    records = json.loads(TABLE.to_json(orient="records", date_format="iso", double_precision=15))
    request = json.dumps({"dataframe_records": records})
    schema = pyfunc.metadata.get_input_schema()
    reply = scoring_server.invocations(request, "application/json", pyfunc, schema)
    np.testing.assert_allclose(json.loads(reply.response)["predictions"], MODEL.predict(TABLE))


def test_durations_may_be_sent_as_strings(tmp_path):
    table = pd.DataFrame({"age": pd.to_timedelta(Y.round(1), "D")})
    model = sw.BoostRegressor(n_estimators=3).fit(table, Y)
    records = json.loads(table.to_json(orient="records", date_format="iso"))
    np.testing.assert_array_equal(served(model, tmp_path).predict(records), model.predict(table))


def test_the_signature_has_the_examples_types(tmp_path):
    signature = served(MODEL, tmp_path, input_example=TABLE[:3]).metadata.signature
    types = {column["name"]: column["type"] for column in signature.inputs.to_dict()}
    assert types == dict.fromkeys(TABLE, "any") | {
        **dict.fromkeys(["size", "depth"], "double"),
        **dict.fromkeys(["shop", "sold"], "string"),
        "date": "datetime",
        "rooms": "long",
        "is_new": "boolean",
    }


@pytest.mark.parametrize("method", ["predict", "predict_proba", "predict_margin"])
def test_a_classifier_of_arrays_serves_the_chosen_method(method, tmp_path):
    X, y = smooth(200)
    model = sw.BoostClassifier(n_estimators=3).fit(X, np.array(["a", "b", "c"])[y.astype(int) % 3])
    pyfunc, expected = served(model, tmp_path, pyfunc_predict_fn=method), getattr(model, method)(X)
    np.testing.assert_array_equal(pyfunc.predict(X), expected)
    signature = pyfunc.metadata.signature
    assert signature.inputs.inputs[0].shape == (-1, 4)
    assert signature.outputs.inputs[0].shape == (-1, *expected.shape[1:])


def test_a_saved_model_is_a_slope_file_and_never_a_pickle(tmp_path):
    folder = tmp_path / "saved"
    sw.mlflow.save_model(MODEL, folder, extra_pip_requirements=["polars"])
    assert [path.name for path in (folder / "data").iterdir()] == ["model.slope"]
    required = (folder / "requirements.txt").read_text().split()
    assert {f"slopewood=={sw.__version__}", "polars"} <= {*required}
    loaded = sw.mlflow.load_model(folder)
    assert repr(loaded) == repr(MODEL)
    np.testing.assert_array_equal(loaded.predict(TABLE), MODEL.predict(TABLE))

    (folder / "data" / "model.slope").write_bytes(pickle.dumps(MODEL))
    for load in sw.mlflow.load_model, mlflow.pyfunc.load_model:
        with pytest.raises(sw.ModelFileError, match="not a slopewood model file"):
            load(str(folder))


@pytest.mark.parametrize(
    ("model", "options", "text"),
    [
        (sw.BoostRegressor(), {}, "not fitted"),
        ([MODEL], {}, "must be a slopewood estimator"),
        (MODEL, {"pyfunc_predict_fn": "predict_proba"}, "pyfunc_predict_fn must be one of"),
        (MODEL, {"input_example": TABLE[["size"]]}, "depth"),
    ],
)
def test_what_cannot_be_served_is_refused_before_anything_is_written(
    model, options, text, tmp_path
):
    with pytest.raises(ValueError, match=text):
        sw.mlflow.save_model(model, tmp_path / "saved", **options)
    assert not [*tmp_path.iterdir()]


def test_the_sklearn_flavour_needs_to_trust_only_the_class(tmp_path):
    trusted = ["slopewood.estimators.classes.BoostRegressor"]
    mlflow.sklearn.save_model(
        MODEL,
        tmp_path,
        serialization_format="skops",
        skops_trusted_types=trusted,
        pip_requirements=[],
    )
    loaded = mlflow.sklearn.load_model(str(tmp_path))
    np.testing.assert_array_equal(loaded.predict(TABLE), MODEL.predict(TABLE))
    with pytest.raises(sw.ModelFileError, match="no slopewood flavour"):
        sw.mlflow.load_model(tmp_path)
