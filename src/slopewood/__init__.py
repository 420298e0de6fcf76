"""Gradient boosting for any table as it is, with safe linear leaves."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from slopewood.errors import ColumnTypeError, DataError, ModelFileError, ParameterError

if TYPE_CHECKING:
    from slopewood.estimators.classifier import BoostClassifier
    from slopewood.estimators.loading import load
    from slopewood.estimators.regressor import BoostRegressor
    from slopewood.model.view import Node, Slope

__version__ = "0.1.0"
__all__ = [
    "BoostClassifier",
    "BoostRegressor",
    "ColumnTypeError",
    "DataError",
    "ModelFileError",
    "Node",
    "ParameterError",
    "Slope",
    "load",
]

# Imported on first use, so that the command line's help needs neither Numba nor scikit-learn.
_HOMES = {
    "BoostClassifier": "estimators.classifier",
    "BoostRegressor": "estimators.regressor",
    "load": "estimators.loading",
    "Node": "model.view",
    "Slope": "model.view",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'slopewood' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"slopewood.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
