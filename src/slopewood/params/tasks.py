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
    LIST,
    PENALTY,
    Auto,
    Interval,
    dropping,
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
DISTRIBUTIONS = ("normal", "lognormal", "gamma", "poisson", "negative_binomial", "student_t")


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
    intervals: bool | str = param(
        False,
        [FLAG, "split"],
        "Calibrate `predict_interval` during `fit`, by further fits that leave some rows out. True "
        'gives widths that follow the noise, and "split" one width for all rows.',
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
    intervals: bool = param(
        False,
        [FLAG],
        "Calibrate `predict_set` during `fit`, by further fits that leave some rows out.",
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
    aft_scale: float | Auto = param(
        "auto",
        [Interval(above=0), "auto"],
        'The scale of that noise. "auto" learns it from the held-out rows of a short pilot fit.',
    )


# Outputs that share a tree would add up gains in different units.
@dataclass(kw_only=True, eq=False, repr=False)
@dropping(lambda name: name in ("vector_leaves", "effort", "time_limit"))
class DistributionParams(Params):
    """For a whole distribution of a numeric target."""

    distribution: str = param("normal", DISTRIBUTIONS, "The family of each row's distribution.")
    exposure: str | int | None = param(
        None,
        [COLUMN, None],
        "A column of how many units a count or a gamma amount is the sum over.",
    )
    intervals: bool = param(
        False,
        [FLAG],
        "Make `predict_interval` hold its level even if the family is wrong, by further fits that "
        "leave some rows out.",
    )


_ADDITIVE = """
    reg_alpha monotone_constraints interaction_constraints offset metric early_stopping_rounds
    validation_group callbacks random_state n_jobs verbose intervals
    quantile huber_delta tweedie_power exposure class_weight
"""


def _is_for_trees(name: str) -> bool:
    return name not in _ADDITIVE.split() and name not in AdditiveParams.__annotations__


@dataclass(kw_only=True, eq=False, repr=False)
class AdditiveParams(Params):
    """For explainable boosting."""

    n_estimators: int | Auto = param(
        "auto",
        [COUNT, "auto"],
        'Rounds for the columns, and again for the pairs. "auto" stops on the rows that each bag '
        "does without.",
    )
    learning_rate: Any = param(
        "auto",
        [Interval(above=0), FUNCTION, "auto"],
        'Share of each step that is taken; "auto" is 0.1.',
    )
    pairs: Any = param(
        "auto",
        [Interval(whole=True, at_least=0), LIST, "auto"],
        'How many pairs of columns get a term, or a list of those pairs. "auto" is three times the '
        "columns, up to 100 over all outputs.",
    )
    n_bags: int = param(
        8,
        [Interval(whole=True, at_least=1, at_most=1024)],
        "Models that are averaged, each fitted without a share of the rows. 1 uses all rows.",
    )
    max_bins: int = param(
        1024,
        [Interval(whole=True, at_least=2, at_most=65535)],
        "Most steps in a numeric column's shape. A pair has up to 64 along each column.",
    )
    min_child_weight: float = param(
        1.0, [PENALTY], "Smallest sum of Hessians on each side of a cut."
    )
    reg_lambda: float = param(1.0, [PENALTY], "L2 penalty on each step.")


@dataclass(kw_only=True, eq=False, repr=False)
@dropping(_is_for_trees)
class AdditiveRegressorParams(AdditiveParams, RegressorParams):
    """For explainable boosting of numeric targets."""

    loss: Any = param("squared", REGRESSION_LOSSES, "What to minimise.")


@dataclass(kw_only=True, eq=False, repr=False)
@dropping(_is_for_trees)
class AdditiveClassifierParams(AdditiveParams, ClassifierParams):
    """For explainable boosting of class labels."""

    loss: Any = param("log", ["log"], "What to minimise.")
