"""What "auto" stands for, unless a recipe chooses otherwise."""

from copy import copy
from typing import TypeVar

from slopewood.params.declare import is_set
from slopewood.params.shared import Params

Settings = TypeVar("Settings", bound=Params)

USUAL = {
    "learning_rate": 0.1,
    "growth": "depthwise",
    "min_child_weight": 1.0,
    "reg_lambda": 1.0,
    "extra_trees": False,
    "max_bins": 255,
    "subsample": 1.0,
    "colsample_bynode": 1.0,
    "vector_leaves": False,
}
_LINE = {"learning_rate": 0.5}


def settled(params: Settings, **choices: object) -> Settings:
    """A copy with the choices, and else the usual values, wherever the user has set nothing."""
    result = copy(params)
    for name, value in (USUAL | (_LINE if params.booster == "linear" else {}) | choices).items():
        if not is_set(params, name) and (name in choices or getattr(params, name) == "auto"):
            setattr(result, name, value)
    return result
