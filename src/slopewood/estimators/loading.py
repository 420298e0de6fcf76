"""From a file back to an estimator."""

import os
from typing import Any

from sklearn.base import is_classifier

from slopewood.errors import ModelFileError
from slopewood.estimators.base import Booster
from slopewood.estimators.kinds import KINDS
from slopewood.estimators.saved import restore_params
from slopewood.formats import native
from slopewood.formats.peers import loading as peers
from slopewood.model.model import Model, require
from slopewood.params.declare import check_values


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
            is_own = native.MAGIC.startswith(file.read(len(native.MAGIC)) or b"empty")
            file.seek(0)
            return _restore(*(native.parse(file) if is_own else peers.parse(file)))
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def _restore(model: Model, description: dict[str, Any]) -> Booster:
    try:
        kind = KINDS[description["class"]]
        scores = description["evals_result"]
        require(type(scores) is list and all(type(own) is dict for own in scores), "bad scores")
        recipe = description.get("recipe", {})
        require(type(recipe) is dict, "a bad recipe")
        estimator = kind(**restore_params(description["params"]))
        check_values(estimator)
        require(is_classifier(estimator) == (model.classes is not None), "bad classes")
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise ModelFileError(f"the model is corrupt: bad settings ({error!r:.120}).") from None
    estimator.model_ = model
    estimator.evals_result_ = scores
    estimator.recipe_ = recipe
    return estimator
