"""The parameters that belong to one kind of target."""

from dataclasses import dataclass
from typing import Any

from slopewood.params.declare import (
    COLUMN,
    COUNT,
    DICT,
    FLAG,
    FRACTION,
    FUNCTION,
    Auto,
    Interval,
    list_of,
    param,
)
from slopewood.params.shared import Params

REGRESSION_LOSSES = (
    "squared",
    "absolute",
    "huber",
    "squared_log",
    "quantile",
    "expectile",
    "poisson",
    "gamma",
    "tweedie",
    "log",
    "softmax",
)
RANKING_LOSSES = ("pairwise", "ndcg", "map", "xe_ndcg")
AFT_DISTRIBUTIONS = ("normal", "logistic", "extreme")


@dataclass(kw_only=True, eq=False, repr=False)
class RegressorParams(Params):
    """For numeric targets."""

    loss: Any = param(
        "squared",
        [*REGRESSION_LOSSES, FUNCTION],
        'What to minimise. "log" and "softmax" are for soft labels. A function maps `(y, margin)` '
        "to `(gradient, Hessian)`.",
    )
    quantile: Any = param(
        0.5,
        [FRACTION, list_of(FRACTION, "a rising list of those")],
        "The level, or levels, of the quantile or expectile loss.",
    )
    leaf_refit: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "With the absolute or quantile loss, set each leaf to its residuals' exact quantile.",
    )
    huber_delta: float | Auto = param(
        "auto",
        [Interval(above=0), "auto"],
        'Where the Huber loss bends. "auto" is the target\'s median absolute deviation.',
    )
    tweedie_power: float = param(
        1.5, [Interval(above=1, below=2)], "The power of the mean that the variance follows."
    )
    exposure: str | int | None = param(
        None,
        [COLUMN, None],
        "A column that multiplies the prediction, in fitting and predicting: years insured, say.",
    )


@dataclass(kw_only=True, eq=False, repr=False)
class ClassifierParams(Params):
    """For class labels."""

    loss: Any = param(
        "log",
        ["log", "hinge", FUNCTION],
        "What to minimise. A function maps `(y, margin)` to `(gradient, Hessian)`; `y` holds "
        "positions in `classes_`.",
    )
    class_weight: Any = param(
        None,
        [DICT, "balanced", None],
        'Multiplies the weights of each class\'s rows. "balanced" gives all the same total.',
    )
    class_subsample: Any = param(
        None, [DICT, None], "Share of each class's rows that a round sees, without reweighting."
    )


@dataclass(kw_only=True, eq=False, repr=False)
class RankerParams(Params):
    """For the order of each group's rows."""

    loss: str = param(
        "ndcg",
        RANKING_LOSSES,
        "LambdaMART for all pairs alike, for NDCG or for average precision; or XE-NDCG.",
    )
    rank_cutoff: int = param(
        32, [COUNT], "LambdaMART uses the pairs that have a row among a group's first so many."
    )


@dataclass(kw_only=True, eq=False, repr=False)
class SurvivalParams(Params):
    """For times to an event."""

    loss: str = param("cox", ["cox", "aft"], "Proportional hazards, or accelerated failure times.")
    aft_distribution: str = param("normal", AFT_DISTRIBUTIONS, "The noise in AFT's log time.")
    aft_scale: float = param(1.0, [Interval(above=0)], "The scale of that noise.")
