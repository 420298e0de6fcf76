"""A stand-in for LightGBM's Python package: `import slopewood.lightgbm as lgb`.

It has LightGBM's names, defaults and meanings, and trains with slopewood.
"""

from slopewood.lightgbm.basic import Booster, Dataset, EvalResult, LightGBMError
from slopewood.lightgbm.callback import (
    EarlyStopException,
    early_stopping,
    log_evaluation,
    record_evaluation,
    register_logger,
    reset_parameter,
)
from slopewood.lightgbm.engine import CVBooster, cv, train
from slopewood.lightgbm.plotting import plot_importance, plot_metric, plot_tree
from slopewood.lightgbm.sklearn import LGBMClassifier, LGBMModel, LGBMRanker, LGBMRegressor

__version__ = "4.7.0"  # the release that it follows, as scripts branch on this
__all__ = [
    "Booster",
    "CVBooster",
    "Dataset",
    "EarlyStopException",
    "EvalResult",
    "LGBMClassifier",
    "LGBMModel",
    "LGBMRanker",
    "LGBMRegressor",
    "LightGBMError",
    "cv",
    "early_stopping",
    "log_evaluation",
    "plot_importance",
    "plot_metric",
    "plot_tree",
    "record_evaluation",
    "register_logger",
    "reset_parameter",
    "train",
]
