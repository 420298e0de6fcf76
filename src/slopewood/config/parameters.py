"""The parameters that all boosting estimators share.

The parameters that belong to one kind of target.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood.config.declaration import (
    CHANCE,
    COLUMN,
    COUNT,
    DICT,
    FLAG,
    FRACTION,
    FUNCTION,
    JOBS,
    LIST,
    PENALTY,
    SEED,
    SHARE,
    STATE,
    Auto,
    Interval,
    Passing,
    dropping,
    list_of,
    param,
)


@dataclass(kw_only=True, eq=False, repr=False)
class Params:
    """A column is given by its name or its position."""

    n_estimators: int | Auto = param(
        "auto",
        [COUNT, "auto"],
        'Boosting rounds. An integer is one plain fit on all rows. "auto" lets a recipe choose the '
        'rounds and every other parameter that is "auto", and blend several fits.',
    )
    effort: str = param(
        "standard", ["fast", "standard", "best"], "How much time the recipe spends on accuracy."
    )
    time_limit: float | None = param(
        None,
        [Interval(above=0), None],
        "Seconds after which boosting ends. The model then depends on the machine's speed.",
    )
    learning_rate: float | Callable[[int], float] | Auto = param(
        "auto",
        [Interval(above=0), FUNCTION, "auto"],
        "Share of each tree's Newton step that is taken, or a function of the round. "
        '"auto" is 0.1 in a plain fit, and 0.5 for the linear booster.',
    )
    booster: str = param(
        "trees",
        ["trees", "dart", "linear"],
        "Add trees; add trees while some earlier ones are dropped; or fit one line and no trees.",
    )
    growth: str = param(
        "auto",
        ["depthwise", "leafwise", "symmetric", "auto"],
        "Split a level at a time, the best leaf first, or a whole level by one shared test. "
        '"auto" is the first in a plain fit.',
    )
    max_depth: int | Auto | None = param(
        "auto",
        [COUNT, None, "auto"],
        'Most tests on a path. None is no limit; "auto" is 6, or no limit for leaf-wise trees and '
        "when `max_leaves` is a number.",
    )
    max_leaves: int | Auto | None = param(
        "auto",
        [Interval(whole=True, at_least=2), None, "auto"],
        'Most leaves in a tree. None is no limit; "auto" is 31 for leaf-wise trees, else no limit.',
    )
    min_samples_leaf: int = param(1, [COUNT], "Fewest rows of positive weight in a leaf.")
    min_child_weight: float | Auto = param(
        "auto", [PENALTY, "auto"], 'Smallest sum of Hessians in a leaf. "auto" is 1 in a plain fit.'
    )
    reg_lambda: float | Auto = param(
        "auto", [PENALTY, "auto"], 'L2 penalty on a leaf\'s constant. "auto" is 1 in a plain fit.'
    )
    reg_alpha: float = param(0.0, [PENALTY], "L1 penalty on a leaf's constant.")
    min_gain: float = param(0.0, [PENALTY], "Smallest gain for which a node splits.")
    max_delta_step: float | None = param(
        None,
        [Interval(above=0), None],
        "Largest size of a leaf's output, before the learning rate.",
    )
    path_smooth: float = param(
        0.0, [PENALTY], "Rows' worth of its parent's value that each node's is averaged with."
    )
    extra_trees: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        'Try one random cut in each column of a node. "auto" is False in a plain fit.',
    )
    splits: str = param(
        "histogram",
        ["histogram", "approx", "exact"],
        "Try the cuts between fixed bins; between bins of equal Hessian, made anew each round; or "
        "between all distinct values.",
    )
    max_bins: int | Auto = param(
        "auto",
        [Interval(whole=True, at_least=2, at_most=65535), "auto"],
        "Most bins for a numeric column, not counting the one for missing values. "
        '"auto" is 255 in a plain fit.',
    )
    subsample: float | Auto = param(
        "auto",
        [SHARE, "auto"],
        'Share of the rows that each round sees. "auto" is 1 in a plain fit.',
    )
    sampling: str = param(
        "uniform",
        ["uniform", "gradient", "group"],
        "Draw `subsample` of the rows evenly, by the size of their gradients, or in whole groups.",
    )
    colsample: float = param(1.0, [SHARE], "Share of the columns that each tree sees.")
    colsample_bylevel: float = param(
        1.0, [SHARE], "Share of a tree's columns that each level sees."
    )
    colsample_bynode: float | Auto = param(
        "auto",
        [SHARE, "auto"],
        'Share of a level\'s columns that each node sees. "auto" is 1 in a plain fit.',
    )
    feature_weights: Any = param(
        None, [DICT, LIST, None], "Each column's weight in those draws; 1 if it is not listed."
    )
    n_parallel_trees: int = param(
        1, [COUNT], "Trees that each round grows on separate samples and averages: a random forest."
    )
    drop_rate: float = param(0.1, [CHANCE], "In DART, the chance that an earlier round is dropped.")
    skip_drop: float = param(0.0, [CHANCE], "In DART, the chance that a round drops nothing.")
    one_drop: bool = param(False, [FLAG], "In DART, drop at least one round unless skipping.")
    vector_leaves: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        'Let all outputs share each tree\'s splits. "auto" is False in a plain fit.',
    )
    linear_leaves: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "Fit slopes in each leaf on the numeric columns of its path. "
        '"auto" is False in a plain fit.',
    )
    linear_guard: bool = param(
        True,
        [FLAG],
        "Clamp a linear leaf's inputs to its own training range, and shrink its slopes.",
    )
    linear_lambda: float = param(0.0, [PENALTY], "L2 penalty on slopes, in the columns' own units.")
    linear_features: Any = param(
        None, [COLUMN, LIST, None], "The only columns that get slopes. None is every numeric one."
    )
    extrapolate: Any = param(
        None, [COLUMN, LIST, None], "Columns whose linear trend goes on past the training data."
    )
    monotone_constraints: Any = param(
        None,
        [DICT, LIST, None],
        "For each column, 1 if predictions may only rise with it, -1 if only fall, or 0.",
    )
    interaction_constraints: Any = param(
        None,
        [LIST, None],
        "Lists of columns. A path through a tree uses one list's columns, or a single column.",
    )
    target_statistics: Any = param(
        "auto",
        [FLAG, COLUMN, LIST],
        "Columns of categories to replace by their mean target, without a leak. True is those "
        'with over 16 categories; "auto" is none in a plain fit.',
    )
    derived_features: bool = param(
        True,
        [FLAG],
        "Let the default ensemble build features from two columns, such as their ratio.",
    )
    offset: str | int | None = param(
        None, [COLUMN, None], "A column that is added to the margin, in fitting and predicting."
    )
    metric: Any = param(
        "auto",
        [Passing(lambda value: isinstance(value, str), "a name"), FUNCTION, LIST],
        'How held-out rows are scored; the last of several stops training. "auto" is the loss.',
    )
    early_stopping_rounds: int | None = param(
        None,
        [COUNT, None],
        "Stop after this many rounds without a better held-out score, and keep the best round.",
    )
    validation_fraction: float | Auto = param(
        "auto",
        [FRACTION, "auto"],
        'Share of the rows held out for early stopping when there is no `eval_set`. "auto" is a '
        "fifth, and at most 50,000 rows in the default ensemble.",
    )
    validation_time: str | int | None = param(
        None,
        [COLUMN, FLAG, None],
        "Hold out the latest rows by this column; True means that the rows are in order of time. "
        "None does so if the rows are in the order of a date column, and False never does.",
    )
    validation_group: str | int | None = param(
        None,
        [COLUMN, None],
        "Hold out whole groups of rows that share a value in this column, which is then not used "
        "as a feature.",
    )
    callbacks: Any = param(
        None,
        [FUNCTION, list_of(FUNCTION, "a list of functions"), None],
        "Each is given a `Round` after every round, and may return True to stop.",
    )
    checkpoint: str | os.PathLike[str] | None = param(
        None,
        [Passing(lambda value: isinstance(value, str | os.PathLike), "a path"), None],
        "A folder in which progress is kept, so that the same fit resumes if it was killed.",
    )
    checkpoint_every: int = param(10, [COUNT], "Rounds between checkpoints.")
    warm_start: bool = param(
        False, [FLAG], "Keep the fitted trees, and add rounds until there are `n_estimators`."
    )
    random_state: int | np.random.RandomState | None = param(
        0, [SEED, STATE, None], "Seed of every random choice. None draws a new one."
    )
    n_jobs: int | None = param(
        None, [JOBS, None], "Threads. None and -1 use all usable cores; -2 leaves one free."
    )
    device: str = param(
        "cpu", ["cpu", "cuda"], 'Where to fit, predict and explain. "cuda" is an NVIDIA GPU.'
    )
    verbose: bool | Auto = param(
        "auto",
        [FLAG, Interval(whole=True, at_least=0), "auto"],
        'Show a progress bar. "auto" shows one for long fits in a terminal or notebook.',
    )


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
