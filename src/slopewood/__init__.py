"""Gradient boosting for any table as it is, with safe linear leaves."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slopewood.errors import (
    ClusterError,
    ColumnTypeError,
    DataError,
    DeviceError,
    ModelFileError,
    ParameterError,
)

if TYPE_CHECKING:
    from slopewood.boosting.callbacks import Round
    from slopewood.ebm.terms import Axis, Shape
    from slopewood.estimators.classes import (
        AdditiveClassifier,
        AdditiveRegressor,
        BoostClassifier,
        BoostDistribution,
        BoostRanker,
        BoostRegressor,
        BoostSurvival,
    )
    from slopewood.estimators.combining import average, join
    from slopewood.estimators.generators import BoostImputer, BoostSynthesizer
    from slopewood.estimators.loading import load
    from slopewood.estimators.stepwise import StepwiseFit
    from slopewood.explain.drift import Finding, Report
    from slopewood.explain.explanation import Explanation
    from slopewood.losses.custom import CustomLoss
    from slopewood.metrics.registry import Metric
    from slopewood.model.inspect import Node, Slope
    from slopewood.model_selection.cross_validation import CrossValidation, cross_validate
    from slopewood.model_selection.time_splits import ForwardFolds, PurgedFolds
    from slopewood.uncertainty.distributional import Distribution, Uncertainty

__version__ = "0.1.0"
__all__ = [
    "AdditiveClassifier",
    "AdditiveRegressor",
    "Axis",
    "BoostClassifier",
    "BoostDistribution",
    "BoostImputer",
    "BoostRanker",
    "BoostRegressor",
    "BoostSurvival",
    "BoostSynthesizer",
    "ClusterError",
    "ColumnTypeError",
    "CrossValidation",
    "CustomLoss",
    "DataError",
    "DeviceError",
    "Distribution",
    "Explanation",
    "Finding",
    "ForwardFolds",
    "Metric",
    "ModelFileError",
    "Node",
    "ParameterError",
    "PurgedFolds",
    "Report",
    "Round",
    "Shape",
    "Slope",
    "StepwiseFit",
    "Uncertainty",
    "average",
    "cross_validate",
    "join",
    "load",
]

# Each name is imported from its module on first use, so that the command line's help needs neither
# Numba nor scikit-learn.
_MODULES = {
    "AdditiveClassifier": "estimators.classes",
    "AdditiveRegressor": "estimators.classes",
    "Axis": "ebm.terms",
    "BoostClassifier": "estimators.classes",
    "BoostDistribution": "estimators.classes",
    "BoostImputer": "estimators.generators",
    "BoostRanker": "estimators.classes",
    "BoostRegressor": "estimators.classes",
    "BoostSurvival": "estimators.classes",
    "BoostSynthesizer": "estimators.generators",
    "CrossValidation": "model_selection.cross_validation",
    "CustomLoss": "losses.custom",
    "Distribution": "uncertainty.distributional",
    "Explanation": "explain.explanation",
    "Finding": "explain.drift",
    "ForwardFolds": "model_selection.time_splits",
    "Metric": "metrics.registry",
    "Node": "model.inspect",
    "PurgedFolds": "model_selection.time_splits",
    "Report": "explain.drift",
    "Round": "boosting.callbacks",
    "Shape": "ebm.terms",
    "Slope": "model.inspect",
    "StepwiseFit": "estimators.stepwise",
    "Uncertainty": "uncertainty.distributional",
    "average": "estimators.combining",
    "cross_validate": "model_selection.cross_validation",
    "join": "estimators.combining",
    "load": "estimators.loading",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("mlflow", "optuna", "plot"):
            return import_module(f"slopewood.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'slopewood' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"slopewood.{_MODULES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
