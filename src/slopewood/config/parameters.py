"""Every parameter, declared once: its default, its allowed values and its description.

Constructors, checks, docstrings, the reference and the command line's flags all derive from these
dataclasses. The shared groups come first, and then one class for each estimator.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood.config.declaration import (
    COLUMN,
    COUNT,
    DICT,
    FLAG,
    FRACTION,
    FUNCTION,
    LIST,
    PENALTY,
    PROBABILITY,
    SHARE,
    STATE,
    Auto,
    Condition,
    Interval,
    list_of,
    param,
    redescribed,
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
VALIDATION_FRACTION = 0.2

_BINS = Interval(whole=True, at_least=2, at_most=65535)
_JOBS = Condition(lambda value: value in Interval(whole=True) and value != 0, "a nonzero integer")
_NAME = Condition(lambda value: isinstance(value, str), "a name")
_PATH = Condition(lambda value: isinstance(value, str | os.PathLike), "a path")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CommonParams:
    """The parameters of every estimator. A column is given by its name or its position."""

    n_estimators: int | Auto = param(
        "auto",
        [COUNT, "auto"],
        'Number of boosting rounds. An integer gives a plain fit: one model, on all rows. "auto" '
        "gives the default ensemble, which finds the rounds by early stopping, chooses every other "
        'parameter that is "auto", and blends several models.',
    )
    learning_rate: float | Callable[[int], float] | Auto = param(
        "auto",
        [Interval(above=0), FUNCTION, "auto"],
        "Learning rate (shrinkage): the factor by which each tree's output is multiplied. Lower "
        'rates need more rounds. "auto" is 0.1 in a plain fit, and 0.5 for the linear booster. '
        "A function of the round's number gives a schedule.",
        auto=0.1,
    )
    min_child_weight: float | Auto = param(
        "auto",
        [PENALTY, "auto"],
        "Minimum sum of Hessians in a leaf. With squared error and no weights, this is its number "
        'of rows. "auto" is 1 in a plain fit.',
        auto=1.0,
    )
    reg_lambda: float | Auto = param(
        "auto",
        [PENALTY, "auto"],
        'L2 regularisation: shrinks leaf values toward 0, most of all in small leaves. "auto" is 1 '
        "in a plain fit.",
        auto=1.0,
    )
    reg_alpha: float = param(
        0.0,
        [PENALTY],
        "L1 regularisation: shrinks leaf values toward 0, and sets weak ones to exactly 0.",
    )
    max_bins: int | Auto = param(
        "auto",
        [_BINS, "auto"],
        "Maximum number of histogram bins for a numeric feature, not counting the one for missing "
        'values. More bins allow finer thresholds, and take longer. "auto" is 255 in a plain fit.',
        auto=255,
    )
    monotone_constraints: Any = param(
        None,
        [DICT, LIST, None],
        "Monotonic constraints: for each column, 1 if predictions may only rise as it rises, -1 if "
        "they may only fall, or 0 for no constraint.",
    )
    interaction_constraints: Any = param(
        None,
        [LIST, None],
        "Interaction constraints: lists of columns that may interact. Each path through a tree "
        "uses the columns of one list, or a single column.",
    )
    categorical_features: Any = param(
        None,
        [COLUMN, LIST, None],
        "Columns to read as categories, such as integer codes, or strings that would otherwise be "
        "read as dates or text.",
    )
    offset: str | int | None = param(
        None,
        [COLUMN, None],
        "Offset: a column that is added to the raw score, in fitting and in predicting. It is not "
        "used as a feature.",
    )
    metric: Any = param(
        "auto",
        [_NAME, FUNCTION, LIST],
        "Evaluation metric for the validation rows. If there are several, the last decides early "
        'stopping. "auto" is the metric of the loss.',
    )
    early_stopping_rounds: int | None = param(
        None,
        [COUNT, None],
        "Early stopping: end the fit after this many rounds without a better validation score, and "
        "keep the best round.",
    )
    validation_group: str | int | None = param(
        None,
        [COLUMN, None],
        "Grouped validation: rows that share a value in this column, such as a customer's, are "
        "held out together. The column is then not used as a feature.",
    )
    callbacks: Any = param(
        None,
        [FUNCTION, list_of(FUNCTION, "a list of functions"), None],
        "Functions that are called with a `Round` after every round. One that returns True stops "
        "the fit.",
    )
    random_state: int | np.random.RandomState | None = param(
        0,
        [Interval(whole=True, at_least=0), STATE, None],
        "Random seed for sampling and holdouts. None draws a new seed for each fit.",
    )
    n_jobs: int | None = param(
        None,
        [_JOBS, None],
        "The most threads to use. None means one for each physical core, -1 one for each logical "
        "core, and -2 one fewer than that.",
    )
    verbose: bool | Auto = param(
        "auto",
        [FLAG, Interval(whole=True, at_least=0), "auto"],
        'Whether to show a progress bar. "auto" shows one for long fits in a terminal or notebook.',
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class BoosterParams(CommonParams):
    """The parameters of every estimator but the additive ones."""

    booster: str = param(
        "trees",
        ["trees", "dart", "linear"],
        'Kind of boosting. "trees" is ordinary gradient boosting. "dart" leaves out some earlier '
        'trees while it fits each new one (dropout). "linear" fits a linear model and no trees.',
    )
    growth: str = param(
        "auto",
        ["depthwise", "leafwise", "symmetric", "auto"],
        'Tree growth policy. "depthwise" splits one level at a time, as XGBoost does. "leafwise" '
        'splits the best leaf first, as LightGBM does. "symmetric" grows oblivious trees, with one '
        'split for a whole level, as CatBoost does. "auto" is "depthwise" in a plain fit.',
        auto="depthwise",
    )
    max_depth: int | Auto | None = param(
        "auto",
        [COUNT, None, "auto"],
        'Maximum tree depth: the number of splits from the root to a leaf. None is no limit. "auto"'
        " is 6 in a plain fit, or no limit for leaf-wise trees and when `max_leaves` is a number.",
    )
    max_leaves: int | Auto | None = param(
        "auto",
        [Interval(whole=True, at_least=2), None, "auto"],
        'Maximum number of leaves in a tree. None is no limit. In a plain fit, "auto" is 31 for '
        "leaf-wise trees and no limit for others.",
    )
    min_samples_leaf: int = param(
        1, [COUNT], "Minimum number of rows in a leaf. Rows of weight 0 do not count."
    )
    estimate_leaf_rows: bool = param(
        False,
        [FLAG],
        "Whether `min_samples_leaf` applies to an estimate of a leaf's rows, from its share of its "
        "parent's Hessians. LightGBM does that, and it is faster. Symmetric trees, vector leaves "
        "and the GPU always count the rows.",
    )
    min_category_rows: int = param(
        2,
        [Interval(whole=True, at_least=2)],
        "Minimum number of training rows of a category. Rarer ones are pooled, and count as one.",
    )
    min_category_weight: float = param(
        0.0,
        [PENALTY],
        "Minimum sum of Hessians that a category needs in a node for a split to sort it by its own "
        "gradients. Lighter ones count as average, which curbs overfitting to many categories.",
    )
    min_gain: float = param(
        0.0, [PENALTY], "Minimum split gain: a node is split only if its gain is at least this."
    )
    max_delta_step: float | None = param(
        None,
        [Interval(above=0), None],
        "Maximum absolute output of a leaf, before the learning rate is applied. It steadies fits "
        "with rare classes or counts.",
    )
    path_smooth: float = param(
        0.0,
        [PENALTY],
        "Path smoothing: each node's value is averaged with its parent's, which counts as this "
        "many rows.",
    )
    extra_trees: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "Extremely randomised trees: each node tries one random threshold for each feature, and "
        'not all of them. "auto" is False in a plain fit.',
        auto=False,
    )
    splits: str = param(
        "histogram",
        ["histogram", "approx", "exact"],
        'Split-finding method. "histogram" tries the thresholds between fixed bins. "approx" makes '
        'new bins of equal Hessian in each round. "exact" tries every distinct value.',
    )
    subsample: float | Auto = param(
        "auto",
        [SHARE, "auto"],
        'Row subsampling (bagging): the fraction of rows that each round uses. "auto" is 1 in a '
        "plain fit.",
        auto=1.0,
    )
    subsample_every: int = param(
        1, [COUNT], "Bagging frequency: the number of rounds that share one sample of rows."
    )
    sampling: str = param(
        "uniform",
        ["uniform", "gradient", "group"],
        'Sampling method for `subsample`. "uniform" draws all rows with equal probability, '
        '"gradient" prefers rows with large gradients, and "group" draws whole groups.',
    )
    colsample: float = param(
        1.0, [SHARE], "Feature subsampling by tree: the fraction of features that each tree uses."
    )
    colsample_bylevel: float = param(
        1.0,
        [SHARE],
        "Feature subsampling by level: the fraction of a tree's features that each level uses.",
    )
    colsample_bynode: float | Auto = param(
        "auto",
        [SHARE, "auto"],
        "Feature subsampling by node: the fraction of a level's features that each node uses. "
        '"auto" is 1 in a plain fit.',
        auto=1.0,
    )
    feature_weights: Any = param(
        None,
        [DICT, LIST, None],
        "Weights for feature subsampling: a column with a higher weight is drawn more often. A "
        "column that is not listed has weight 1.",
    )
    n_parallel_trees: int = param(
        1,
        [COUNT],
        "Boosted random forest: the number of trees that each round grows on separate samples and "
        "averages.",
    )
    drop_rate: float = param(
        0.1, [PROBABILITY], "DART's dropout rate: the probability that an earlier round is dropped."
    )
    skip_drop: float = param(
        0.0, [PROBABILITY], "In DART, the probability that a round skips the dropout."
    )
    one_drop: bool = param(
        False, [FLAG], "In DART, whether every dropout drops at least one earlier round."
    )
    max_drop: int | None = param(
        None, [COUNT, None], "In DART, the maximum number of rounds that one dropout drops."
    )
    drop_scaling: str = param(
        "rate",
        ["rate", "equal"],
        'How DART shares weight between a new round and the k dropped ones. "rate" scales those by '
        'k / (k + learning rate), as XGBoost does, and "equal" by k / (k + 1), as LightGBM does.',
    )
    linear_leaves: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "Linear trees: each leaf holds a linear model of the numeric features on its path, and not "
        'only a constant. "auto" is False in a plain fit.',
        auto=False,
    )
    linear_guard: bool = param(
        True,
        [FLAG],
        "Whether linear leaves are kept from extrapolating: each clips its inputs to the range "
        "that it saw in training, and shrinks its slopes.",
    )
    linear_lambda: float = param(
        0.0,
        [PENALTY],
        "L2 regularisation of the slopes in linear leaves, in the units of the features.",
    )
    linear_features: Any = param(
        None,
        [COLUMN, LIST, None],
        "The columns that may get a slope in a linear model. None allows every numeric column.",
    )
    extrapolate: Any = param(
        None,
        [COLUMN, LIST, None],
        "Linear extrapolation: the columns, such as a date, whose trend continues beyond the range "
        "of the training data.",
    )
    text_features: Any = param(
        "auto",
        ["auto", COLUMN, LIST],
        "Columns of strings to read as text: trees also see the score of a linear model on their "
        'words and parts of words. "auto" chooses the columns in which that helps, and none in a '
        "plain fit.",
    )
    target_statistics: Any = param(
        "auto",
        [FLAG, COLUMN, LIST],
        "Target encoding: the categorical columns to replace by each category's mean target, which "
        "is computed without leakage. True chooses those with over 16 categories. In a plain fit, "
        '"auto" encodes none.',
        auto=False,
    )
    validation_fraction: float | Auto = param(
        "auto",
        [FRACTION, "auto"],
        "Size of the validation set: the fraction of rows that is held out for early stopping when "
        'there is no `eval_set`. "auto" is 0.2, and at most 50,000 rows in the default ensemble.',
        auto=VALIDATION_FRACTION,
    )
    validation_time: str | int | None = param(
        None,
        [COLUMN, FLAG, None],
        "Time-based validation: hold out the rows that are latest by this column. True says that "
        "the rows are already in time order. None holds out the latest rows if the table is sorted "
        "by a date column, and False never does.",
    )
    checkpoint: str | os.PathLike[str] | None = param(
        None,
        [_PATH, None],
        "Checkpoint folder: progress is saved there, so that an interrupted fit resumes when it is "
        "run again.",
    )
    checkpoint_every: int = param(10, [COUNT], "Number of rounds between checkpoints.")
    warm_start: bool = param(
        False,
        [FLAG],
        "Continued training: `fit` keeps the fitted trees, and adds rounds until there are "
        "`n_estimators`.",
    )
    device: str = param(
        "cpu", ["cpu", "cuda"], 'Where to fit, predict and explain. "cuda" is an NVIDIA GPU.'
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EnsembleParams(BoosterParams):
    """The parameters of the estimators whose default is an ensemble of several models."""

    effort: str = param(
        "standard",
        ["fast", "standard", "best"],
        'Trade-off between time and accuracy in the default ensemble. "fast" tries up to 2 models, '
        '"standard" up to 7, and "best" up to 12, at a lower learning rate and on more folds.',
    )
    time_limit: float | None = param(
        None,
        [Interval(above=0), None],
        "Time limit for boosting, in seconds. The model then depends on the machine's speed.",
    )
    max_bytes: int | None = param(
        None,
        [COUNT, None],
        "Size limit for the saved model, in bytes. A fitted model that is larger is replaced by a "
        "small one that imitates it (distillation).",
    )
    derived_features: bool = param(
        True,
        [FLAG],
        "Feature engineering: whether the default ensemble may build features from two or three "
        "columns, such as a ratio.",
    )
    # A distribution lacks this one, as its outputs' gains are in different units.
    vector_leaves: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "Multi-output trees: all classes or targets share each tree, whose leaves hold a value for "
        'each. "auto" is False in a plain fit.',
        auto=False,
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AdditiveParams(CommonParams):
    """The parameters of both explainable boosting machines."""

    n_estimators: int | Auto = param(
        "auto",
        [COUNT, "auto"],
        'Number of boosting rounds for the main effects, and again for the pairs. "auto" stops '
        "early on the out-of-bag rows.",
    )
    learning_rate: float | Callable[[int], float] | Auto = param(
        "auto",
        [Interval(above=0), FUNCTION, "auto"],
        'Learning rate (shrinkage): the factor by which each step is multiplied. "auto" is 0.1.',
    )
    min_child_weight: float = param(
        1.0, [PENALTY], "Minimum sum of Hessians on each side of a split."
    )
    reg_lambda: float = param(1.0, [PENALTY], "L2 regularisation: shrinks each step toward 0.")
    max_bins: int = param(
        1024,
        [_BINS],
        "Maximum number of bins in a numeric column's shape function. A pair has up to 64 along "
        "each of its columns.",
    )
    pairs: Any = param(
        "auto",
        [Interval(whole=True, at_least=0), LIST, "auto"],
        "Pairwise interactions: how many pairs of columns get a term, or a list of those pairs. "
        '"auto" is three times the number of columns, up to 100 over all outputs.',
    )
    n_bags: int = param(
        8,
        [Interval(whole=True, at_least=1, at_most=1024)],
        "Bagging: the number of models that are averaged, each fitted without a fraction of the "
        "rows. 1 fits one model to all rows.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _NumericTargetParams:
    """What both regressors take."""

    loss: Any = param("squared", REGRESSION_LOSSES, "Loss function (objective) to minimise.")
    quantile: Any = param(
        0.5,
        [FRACTION, list_of(FRACTION, "a rising list of those")],
        "Level of the quantile or expectile loss, such as 0.9. A list gives a prediction for each "
        "level.",
    )
    huber_delta: float | Auto = param(
        "auto",
        [Interval(above=0), "auto"],
        "Threshold of the Huber loss: larger residuals count linearly, and not by their square. "
        '"auto" is the median absolute deviation of the target.',
    )
    tweedie_power: float = param(
        1.5,
        [Interval(above=1, below=2)],
        "Variance power of the Tweedie loss. Near 1 it is like Poisson, and near 2 like gamma.",
    )
    exposure: str | int | None = param(
        None,
        [COLUMN, None],
        "Exposure: a column, such as years insured, that multiplies the prediction in fitting and "
        "in predicting.",
    )
    intervals: Any = param(
        False,
        [FLAG, "split"],
        "Conformal prediction intervals: `fit` calibrates `predict_interval` by cross-validation, "
        'which takes further fits. True gives widths that vary with the noise, and "split" gives '
        "one width for all rows.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _ClassTargetParams:
    """What both classifiers take."""

    loss: Any = param("log", ["log"], "Loss function (objective) to minimise.")
    class_weight: Any = param(
        None,
        [DICT, "balanced", None],
        "Class weights, by which the weights of each class's rows are multiplied. "
        '"balanced" gives every class the same total weight.',
    )
    intervals: bool = param(
        False,
        [FLAG],
        "Conformal prediction sets: `fit` calibrates `predict_set` by cross-validation, which "
        "takes further fits.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class _UpdatableParams(EnsembleParams):
    """The parameters of the estimators that have the method `update`."""

    updatable: bool | str = param(
        False,
        [FLAG, "exact"],
        "Incremental learning: `fit` keeps a copy of the rows in memory, so that `update` can add "
        'and remove some. True makes updates fast and approximate. "exact" makes each a refit, '
        "which forgets the removed rows.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RegressorParams(_NumericTargetParams, _UpdatableParams):
    """The parameters of `BoostRegressor`."""

    booster: str = param(
        "trees",
        ["trees", "dart", "linear", "boulevard"],
        'Kind of boosting. "trees" is ordinary gradient boosting. "dart" leaves out some earlier '
        'trees while it fits each new one (dropout). "linear" fits a linear model and no trees. '
        '"boulevard" averages its trees, and gives `confidence_interval`.',
    )
    loss: Any = param(
        "squared",
        [*REGRESSION_LOSSES, FUNCTION],
        'Loss function (objective) to minimise. "log" and "softmax" are for targets that are '
        "probabilities. A function maps `(y, margin)` to `(gradient, Hessian)`, where `margin` is "
        "the raw score.",
    )
    leaf_refit: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        "With the absolute or quantile loss, whether each leaf is set to the exact quantile of its "
        'residuals. "auto" is True.',
        auto=True,
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ClassifierParams(_ClassTargetParams, _UpdatableParams):
    """The parameters of `BoostClassifier`."""

    loss: Any = param(
        "log",
        ["log", "hinge", FUNCTION],
        'Loss function (objective) to minimise. "log" is cross-entropy, and "hinge" gives no '
        "probabilities. A function maps `(y, margin)` to `(gradient, Hessian)`, where `margin` is "
        "the raw score and `y` holds positions in `classes_`.",
    )
    class_subsample: Any = param(
        None,
        [DICT, None],
        "Undersampling by class: the fraction of each class's rows that a round uses. The rows are "
        "not reweighted to make up for it.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class RankerParams(EnsembleParams):
    """The parameters of `BoostRanker`."""

    loss: str = param(
        "ndcg",
        RANKING_LOSSES,
        'Ranking objective. "ndcg" and "map" are LambdaMART for NDCG and for mean average '
        'precision, "pairwise" weighs all pairs alike, and "xe_ndcg" is the listwise XE-NDCG.',
    )
    rank_cutoff: int = param(
        32,
        [COUNT],
        "Truncation level: LambdaMART uses only the pairs in which one item is among this many at "
        "the top of its query.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SurvivalParams(_UpdatableParams):
    """The parameters of `BoostSurvival`."""

    loss: str = param(
        "cox",
        ["cox", "aft"],
        'Survival model. "cox" is proportional hazards, and predicts a relative hazard. "aft" is '
        "accelerated failure time, and predicts a time.",
    )
    aft_distribution: str = param(
        "normal", AFT_DISTRIBUTIONS, "Distribution of the noise in the log time of an AFT model."
    )
    aft_scale: float | Auto = param(
        "auto",
        [Interval(above=0), "auto"],
        'Scale of the noise in an AFT model. "auto" estimates it on the held-out rows of a short '
        "pilot fit.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DistributionParams(BoosterParams):
    """The parameters of `BoostDistribution`, whose "auto" settings are more cautious."""

    n_estimators: int | Auto = redescribed(
        BoosterParams,
        "n_estimators",
        'Number of boosting rounds. An integer gives a plain fit: one model, on all rows. "auto" '
        "finds the rounds and a correction of the scale on validation rows, and uses linear "
        "leaves, 100 bins and target encoding unless those are set.",
    )
    learning_rate: float | Callable[[int], float] | Auto = redescribed(
        BoosterParams,
        "learning_rate",
        "Learning rate (shrinkage): the factor by which each tree's output is multiplied. A "
        'function of the round\'s number gives a schedule. "auto" is 0.1, but without early '
        "stopping it is at most 7 divided by `n_estimators`.",
    )
    reg_lambda: float | Auto = redescribed(
        BoosterParams,
        "reg_lambda",
        'L2 regularisation: shrinks leaf values toward 0, most of all in small leaves. "auto" is '
        "8, or 1 for the linear booster.",
    )
    growth: str = redescribed(
        BoosterParams,
        "growth",
        'Tree growth policy. "depthwise" splits one level at a time, "leafwise" splits the best '
        'leaf first, and "symmetric" grows oblivious trees, with one split for a whole level. '
        '"auto" is "symmetric", or "depthwise" if `max_leaves` is set or `max_depth` is None.',
    )
    max_depth: int | Auto | None = redescribed(
        BoosterParams,
        "max_depth",
        'Maximum tree depth: the number of splits from the root to a leaf. None is no limit. "auto"'
        " is 4 in a plain fit and otherwise 6, or no limit for leaf-wise trees and when "
        "`max_leaves` is a number.",
    )
    subsample: float | Auto = redescribed(
        BoosterParams,
        "subsample",
        'Row subsampling (bagging): the fraction of rows that each round uses. "auto" is 0.5.',
    )
    distribution: str = param(
        "normal",
        [*DISTRIBUTIONS, "flow"],
        'Distribution family, whose parameters are predicted for each row. "flow" learns a '
        "distribution of any shape, by flow matching.",
    )
    exposure: str | int | None = param(
        None,
        [COLUMN, None],
        "Exposure: a column with the number of units, such as years insured, that a count or a "
        "gamma amount is summed over.",
    )
    intervals: bool = param(
        False,
        [FLAG],
        "Conformal prediction intervals: `fit` calibrates `predict_interval` by cross-validation, "
        "so that it keeps its coverage even if the family is wrong. This takes further fits.",
    )


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AdditiveRegressorParams(_NumericTargetParams, AdditiveParams):
    """The parameters of `AdditiveRegressor`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class AdditiveClassifierParams(_ClassTargetParams, AdditiveParams):
    """The parameters of `AdditiveClassifier`."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SynthesizerParams:
    """The parameters of `BoostSynthesizer`."""

    categorical_features: Any = redescribed(
        CommonParams,
        "categorical_features",
        "Columns to read as categories, such as integer codes.",
    )
    random_state: int | np.random.RandomState | None = redescribed(
        CommonParams,
        "random_state",
        "Random seed for fitting, and for an imputer's `transform`. None draws new ones.",
    )
    n_jobs: int | None = redescribed(CommonParams, "n_jobs")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ImputerParams(SynthesizerParams):
    """The parameters of `BoostImputer`."""

    sample_posterior: bool = param(
        False,
        [FLAG],
        "Whether gaps get random draws from their distribution, as multiple imputation needs. "
        "Otherwise they get its mean, or the likeliest category, and the fit is faster.",
    )
