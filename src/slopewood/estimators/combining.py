"""One estimator from several."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from slopewood.arrays import Floats
from slopewood.data.targets import read_weight
from slopewood.errors import ParameterError
from slopewood.estimators.base import Booster
from slopewood.model.combine import weighted_sum

Estimator = TypeVar("Estimator", bound=Booster)


def _combine(models: Sequence[Estimator], weights: Floats) -> Estimator:
    if len({(type(model), getattr(model, "loss", None) == "cox") for model in models}) != 1:
        raise ParameterError("models must be a list of one or more estimators of the same kind.")
    return models[0]._with(weighted_sum([model._fitted() for model in models], weights))


def average(models: Sequence[Estimator], weights: Any = None) -> Estimator:
    """One model whose margins are the mean of several models', fitted on the same columns."""
    shares = read_weight(weights, len(models), "weights")
    shares = np.ones(len(models)) if shares is None else shares
    return _combine(models, shares / (shares.sum() or 1))


def join(models: Sequence[Estimator]) -> Estimator:
    """One model whose margins are the sum of several models', baselines included."""
    return _combine(models, np.ones(len(models)))
