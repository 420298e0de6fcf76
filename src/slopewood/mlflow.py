"""An MLflow flavour that stores a model as its `.slope` file. Loading it runs no pickle."""

import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlflow
import numpy as np
import pandas as pd
from mlflow.models import Model, ModelSignature, infer_signature
from mlflow.types.schema import AnyType, ColSpec, Schema, TensorSpec

from slopewood import __version__
from slopewood.errors import ModelFileError, ParameterError
from slopewood.estimators.base import BaseBoostEstimator
from slopewood.estimators.loading import load
from slopewood.fitted import FittedModel
from slopewood.losses.custom import by_row
from slopewood.model.schema import ColumnKind

__all__ = ["load_model", "log_model", "save_model"]

FLAVOR_NAME = "slopewood"
_FILE = Path("data", "model.slope")  # pyfunc copies a loader's data to this folder
# The methods that pyfunc may call, and how each gets its result from margins.
_METHODS: dict[str, Any] = {
    "predict": FittedModel.predictions,
    "predict_proba": FittedModel.probabilities,
    "predict_margin": lambda _, margins: by_row(margins),
}
_TYPES_BY_KIND = {"f": "double", "i": "long", "b": "boolean", "M": "datetime"}
_PARSERS: dict[ColumnKind, Any] = {
    ColumnKind.DATES: partial(pd.to_datetime, format="ISO8601"),
    ColumnKind.ZONED_DATES: partial(pd.to_datetime, format="ISO8601", utc=True),
    ColumnKind.DURATIONS: pd.to_timedelta,
}


def _method(model: BaseBoostEstimator, name: str) -> Any:
    allowed = [method for method in _METHODS if hasattr(model, method)]
    if name not in allowed:
        raise ParameterError.of("{pyfunc_predict_fn} must be one of {}; got {!r}.", allowed, name)
    return getattr(model, name)


def _is_text(column: Any) -> bool:
    return column is not None and pd.api.types.infer_dtype(column) == "string"


def _column_spec(name: str, example: Any) -> ColSpec:
    """A column has the example's type, unless MLflow would then refuse the example itself."""
    if not isinstance(example, pd.DataFrame):
        return ColSpec(AnyType(), name)
    column = example[name]
    if _is_text(column):
        return ColSpec("string", name)
    kind = column.dtype.kind if isinstance(column.dtype, np.dtype) else ""
    # MLflow lets a column of integers have missing values only if it is optional.
    return ColSpec(_TYPES_BY_KIND.get(kind) or AnyType(), name, required=kind != "i")


def _signature(model: FittedModel, method: str, example: Any) -> ModelSignature:
    schema = model.schema
    if schema.names:
        inputs = [_column_spec(name, example) for name in schema.names]
    else:
        dtype = np.dtype(getattr(example, "dtype", object if schema.encoded else np.float64))
        inputs = [TensorSpec(np.dtype(dtype.type), (-1, schema.n_columns))]
    output = _METHODS[method](model, np.zeros((model.ensemble.n_outputs, 1)))
    return ModelSignature(Schema(inputs), infer_signature(output).inputs)


def save_model(
    model: BaseBoostEstimator,
    path: str | os.PathLike[str],
    *,
    input_example: Any = None,
    signature: Any = None,
    pyfunc_predict_fn: str = "predict",
    mlflow_model: Any = None,
    **options: Any,
) -> None:
    """Write a fitted estimator to a new folder, as an MLflow model.

    Parameters
    ----------
    model : estimator
    path : str or path
    input_example : table, optional
        A few rows, which MLflow stores with the model. They give the signature its column types.
    signature : mlflow.models.ModelSignature or False, optional
        By default, it lists the training columns and the shape of the predictions.
    pyfunc_predict_fn : "predict", "predict_proba" or "predict_margin"
        The method that `mlflow.pyfunc` and MLflow's server call.
    mlflow_model : mlflow.models.Model, optional
        The description that the flavour is added to.
    **options
        Passed to `mlflow.pyfunc.save_model`, such as `metadata` and `pip_requirements`.
    """
    if not isinstance(model, BaseBoostEstimator):
        raise ParameterError.of(
            "{model} must be a slopewood estimator; got {}. Use mlflow.sklearn for a pipeline.",
            type(model).__name__,
        )
    predict = _method(model, pyfunc_predict_fn)
    if input_example is not None:
        predict(input_example)  # refuses an example that does not suit the model
    if signature is None:
        signature = _signature(model.model_, pyfunc_predict_fn, input_example)
    if options.get("conda_env") is None and options.get("pip_requirements") is None:
        # Left to itself, MLflow would load the model in another process to find its imports.
        needed = [f"slopewood=={__version__}", f"pandas=={pd.__version__}"]
        extra = options.pop("extra_pip_requirements", None) or ()
        options["pip_requirements"] = [*needed, *extra]
    description = mlflow_model or Model()
    description.add_flavor(FLAVOR_NAME, data=_FILE.as_posix(), slopewood_version=__version__)
    with TemporaryDirectory() as folder:
        model.save(file := Path(folder, _FILE.name))
        mlflow.pyfunc.save_model(
            os.fspath(path),
            loader_module=__name__,
            data_path=str(file),
            mlflow_model=description,
            signature=signature,
            input_example=input_example,
            model_config={"method": pyfunc_predict_fn},
            **options,
        )


def log_model(model: BaseBoostEstimator, name: str | None = None, **options: Any) -> Any:
    """Log a fitted estimator to MLflow's tracking store, and return its `ModelInfo`.

    The options are those of `save_model` and of `mlflow.models.Model.log`, such as
    `registered_model_name`.
    """
    options = {"artifact_path": None} | options
    return Model.log(flavor=sys.modules[__name__], name=name, model=model, **options)


def load_model(model_uri: str | os.PathLike[str], dst_path: str | None = None) -> Any:
    """Open a saved or logged model as the estimator that it was. No code in it is ever run.

    A remote model is first downloaded, to `dst_path` if that is given.
    """
    folder = mlflow.artifacts.download_artifacts(os.fspath(model_uri), dst_path=dst_path)
    if FLAVOR_NAME not in (flavors := Model.load(folder).flavors):
        raise ModelFileError.of("{} has no slopewood flavour, only {}.", model_uri, [*flavors])
    return load(Path(folder, _FILE))


def _with_times(frame: pd.DataFrame, model: FittedModel) -> pd.DataFrame:
    """JSON has no dates or durations, so MLflow's server passes them on as ISO 8601 strings."""
    schema, parsed = model.schema, {}
    for index, column in schema.encoded.items():
        name = schema.name(index)
        # The model itself reads a column that training had as strings.
        if column.kind in _PARSERS and not column.date_order and _is_text(frame.get(name)):
            parsed[name] = _PARSERS[column.kind](frame[name])
    return frame.assign(**parsed) if parsed else frame


class _PyfuncModel:
    def __init__(self, model: BaseBoostEstimator, method: str) -> None:
        self._model, self._predict = model, _method(model, method)

    def get_raw_model(self) -> BaseBoostEstimator:
        return self._model

    def predict(self, data: Any) -> Any:
        if isinstance(data, pd.DataFrame):
            data = _with_times(data, self._model.model_)
        return self._predict(data)


def _load_pyfunc(path: str, model_config: dict[str, str]) -> _PyfuncModel:
    """`mlflow.pyfunc.load_model` calls this."""
    return _PyfuncModel(load(path), model_config["method"])
