"""Averaging and adding up fitted estimators."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.config.declaration import LIST
from slopewood.data.arguments import read_weight
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseBoostEstimator, Estimator, with_model
from slopewood.model.ensemble import Ensemble
from slopewood.model.merge import weighted_sum


def _interleaved(ensemble: Ensemble, n_rounds: Sequence[int]) -> Ensemble:
    """Interleave the models' rounds, so that a virtual ensemble finds earlier stages of all."""
    progress = np.concatenate([np.linspace(0, 1, count) for count in n_rounds])
    ranks = np.argsort(np.argsort(progress, kind="stable")).repeat(np.diff(ensemble.round_starts))
    trees = np.argsort(ranks, kind="stable")
    return ensemble.regrouped(trees, ranks[trees])


def _is_hazard(model: BaseBoostEstimator) -> bool:
    return getattr(model, "loss", None) == "cox"


def _check_alike(models: Sequence[BaseBoostEstimator]) -> None:
    is_listed = models in LIST and all(isinstance(model, BaseBoostEstimator) for model in models)
    # A hazard and a time have the same link, so the models alone would not show the difference.
    if not is_listed or len({(type(model), _is_hazard(model)) for model in models}) != 1:
        raise ParameterError.of(
            "{models} must be a list of one or more estimators of the same kind."
        )
    if len({model.model_.distribution for model in models}) > 1:
        raise ParameterError("the models cannot be combined: they differ in their distribution.")


def _combine(models: Sequence[Estimator], weights: Floats) -> Estimator:
    total = weighted_sum([model.model_ for model in models], weights)
    ensemble = total.ensemble
    if total.distribution:
        ensemble = _interleaved(ensemble, [model.n_estimators_ for model in models])
    return with_model(models[0], replace(models[0].model_, schema=total.schema, ensemble=ensemble))


def average(models: Sequence[Estimator], weights: Any = None) -> Estimator:
    """One model whose raw scores are the mean of those of several models with the same columns."""
    _check_alike(models)
    shares = read_weight(weights, len(models), "weights")
    shares = np.ones(len(models)) if shares is None else shares
    return _combine(models, shares / shares.sum())


def join(models: Sequence[Estimator]) -> Estimator:
    """One model whose raw scores are the sum of those of several models, baselines included."""
    _check_alike(models)
    return _combine(models, np.ones(len(models)))
