"""A stand-in for XGBoost's Python package: `import slopewood.xgboost as xgb`.

It has XGBoost's names, defaults and meanings, and trains with slopewood.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from slopewood.xgboost.core import Booster
from slopewood.xgboost.data import DMatrix, QuantileDMatrix
from slopewood.xgboost.plotting import plot_importance, plot_tree
from slopewood.xgboost.sklearn import (
    XGBClassifier,
    XGBModel,
    XGBRanker,
    XGBRegressor,
    XGBRFClassifier,
    XGBRFRegressor,
)
from slopewood.xgboost.training import cv, train

__version__ = "3.4.1"  # the release that it follows, as scripts branch on this
__all__ = [
    "Booster",
    "DMatrix",
    "QuantileDMatrix",
    "XGBClassifier",
    "XGBModel",
    "XGBRFClassifier",
    "XGBRFRegressor",
    "XGBRanker",
    "XGBRegressor",
    "config_context",
    "cv",
    "get_config",
    "plot_importance",
    "plot_tree",
    "set_config",
    "train",
]
_config: dict[str, Any] = {"verbosity": 1}


def set_config(**settings: Any) -> None:
    """Keep XGBoost's global settings. They concern its own messages and memory, so none is read."""
    _config.update(settings)


def get_config() -> dict[str, Any]:
    """The global settings."""
    return dict(_config)


@contextmanager
def config_context(**settings: Any) -> Iterator[None]:
    """Change the global settings within a block."""
    before = get_config()
    set_config(**settings)
    try:
        yield
    finally:
        set_config(**before)
