"""Loading an estimator from a model file: slopewood's, XGBoost's or LightGBM's."""

import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any, BinaryIO

import numpy as np
from sklearn.base import is_classifier

from slopewood.config.declaration import check_values, is_allowed
from slopewood.errors import ModelFileError
from slopewood.estimators.base import ModelHolder, params_of
from slopewood.estimators.classes import KINDS
from slopewood.estimators.generators import TABLE_KINDS
from slopewood.estimators.saved import restore_params
from slopewood.fitted import FittedModel
from slopewood.formats import native
from slopewood.formats.files import MAX_PEER_BYTES, check_limit
from slopewood.formats.lightgbm import reader as lightgbm_reader
from slopewood.formats.sections import needs_upgrade
from slopewood.formats.xgboost import reader as xgboost_reader
from slopewood.model.model import Model, check_model, require

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


def _parse_foreign(file: BinaryIO) -> tuple[Model, dict[str, Any]]:
    """Recognise another library's file by its contents, and read its model and parameters."""
    start = file.read(64)
    for reader in xgboost_reader, lightgbm_reader:
        if reader.recognises(start):
            break
    else:
        raise ModelFileError(
            "this is not a slopewood model file, XGBoost's JSON or UBJSON, or LightGBM's text. "
            "XGBoost's old binary files must first be saved again by XGBoost, as .json."
        )
    check_limit(file.seek(0, os.SEEK_END), MAX_PEER_BYTES, "bytes")
    file.seek(0)
    return _checked(reader.parse, file.read())


def load_xgboost(document: Any) -> Any:
    """Like `load`, for an XGBoost file that is already decoded."""
    try:
        return _restore(*_checked(xgboost_reader.parse_document, document))
    except ModelFileError as error:
        raise ModelFileError(f"cannot load the model: {error}") from None


def _checked(
    parse: Callable[[Any], tuple[Model, dict[str, Any]]], contents: Any
) -> tuple[Model, dict[str, Any]]:
    try:
        with np.errstate(all="ignore"):  # what overflows is refused below
            model, description = parse(contents)
    except ModelFileError:
        raise
    except _MALFORMED as error:
        raise ModelFileError(f"the model is corrupt or truncated ({error!r:.100}).") from error
    check_model(model)
    return model, description


def load(path: str | os.PathLike[str]) -> Any:
    """Open a model that `save` wrote, as the estimator that it was. No code in it is ever run.

    XGBoost's JSON and UBJSON files and LightGBM's text files open too, whatever their suffix.

    Raises
    ------
    ModelFileError
        If the file is truncated, corrupt, not a model, or from a newer slopewood.
    """
    try:
        with open(path, "rb") as file:
            is_native = native.MAGIC.startswith(file.read(len(native.MAGIC)) or b"empty")
            file.seek(0)
            return _restore(*(native.parse(file) if is_native else _parse_foreign(file)))
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def _new_estimator(name: str, params: dict[str, Any]) -> ModelHolder:
    """An unfitted estimator. A class, parameter or option that is unknown is a later release's."""
    require(type(name) is str, "a bad class")
    if (kind := {**KINDS, **TABLE_KINDS}.get(name)) is None:
        raise needs_upgrade("estimator", name)
    known = {declared.name: declared for declared in fields(params_of(kind()))}
    for parameter, value in params.items():
        if parameter not in known:
            raise needs_upgrade("parameter", parameter)
        if isinstance(value, str) and not is_allowed(known[parameter], value):
            raise needs_upgrade(parameter, value)
    estimator = kind(**params)
    check_values(params_of(estimator))
    return estimator


def _restore(model: Model, description: dict[str, Any]) -> ModelHolder:
    try:
        scores = description["evals_result"]
        require(
            type(scores) is list and all(type(history) is dict for history in scores), "bad scores"
        )
        recipe = description.get("recipe", {})
        require(type(recipe) is dict, "a bad recipe")
        estimator = _new_estimator(description["class"], restore_params(description["params"]))
        require(is_classifier(estimator) == (model.classes is not None), "bad classes")
        require((description["class"] in TABLE_KINDS) == bool(model.table_model), "a bad class")
        require((model.distribution == "flow") == bool(model.flow), "a bad flow")
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"the model is corrupt: bad settings ({error!r:.120}).") from None
    quantile = getattr(estimator, "quantile", ())
    estimator.model_ = FittedModel.of(model, type(estimator).__name__, quantile, recipe)
    estimator.evals_result_ = scores
    estimator.recipe_ = recipe
    return estimator
