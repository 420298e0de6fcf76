"""From a file back to an estimator."""

import os
from typing import Any

from slopewood.errors import ModelFileError, ParameterError
from slopewood.estimators.base import UNSAVED_FUNCTION
from slopewood.estimators.classifier import BoostClassifier
from slopewood.estimators.regressor import BoostRegressor
from slopewood.formats import native
from slopewood.model.model import Model, require
from slopewood.params import check_names, check_values


def load(path: str | os.PathLike[str]) -> BoostRegressor | BoostClassifier:
    """Open a model that `save` wrote. No code in the file is ever run.

    Raises
    ------
    ModelFileError
        If the file is truncated, corrupt, not a model, or from a newer slopewood.
    """
    try:
        return _restore(*native.read(path))
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def _lost_loss(y: Any, margin: Any) -> Any:
    raise ParameterError("a loss function is not saved with its model; set loss before fitting.")


def _restore(model: Model, description: dict[str, Any]) -> BoostRegressor | BoostClassifier:
    kind = BoostRegressor if model.classes is None else BoostClassifier
    params: Any = description.get("params")
    losses: Any = description.get("evals_result")
    require(description.get("class") == kind.__name__, "an unknown estimator")
    require(isinstance(params, dict), "no parameters")
    require(isinstance(losses, list) and all(isinstance(own, list) for own in losses), "bad losses")
    if params.get("loss") == UNSAVED_FUNCTION:
        params["loss"] = _lost_loss
    try:
        check_names(kind, params)
        estimator = kind(**params)
        check_values(estimator)
    except ParameterError as error:
        raise ModelFileError(f"the model is corrupt: {error}") from None
    estimator.model_, estimator.evals_result_ = model, losses
    return estimator
