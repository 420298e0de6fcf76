"""How a parameter is declared, documented and checked.

What XGBoost's and LightGBM's parameters are called here. Shared names are not listed.
"""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from slopewood.errors import ParameterError

RENAMED = {
    "n_estimators": "num_boost_round num_round num_iterations num_trees n_iter max_iter iterations",
    "learning_rate": "eta shrinkage_rate",
    "loss": "objective obj fobj application",
    "booster": "boosting boosting_type",
    "growth": "grow_policy",
    "max_leaves": "num_leaves max_leaf_nodes",
    "min_samples_leaf": "min_data_in_leaf min_child_samples min_data",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "reg_lambda": "lambda lambda_l2 l2_regularization",
    "reg_alpha": "alpha lambda_l1",
    "min_gain": "gamma min_split_loss min_gain_to_split min_split_gain",
    "splits": "tree_method",
    "max_bins": "max_bin",
    "subsample": "bagging_fraction bagging_freq subsample_freq",
    "sampling": "sampling_method data_sample_strategy top_rate other_rate bagging_by_query",
    "class_subsample": "pos_bagging_fraction neg_bagging_fraction",
    "class_weight": "scale_pos_weight is_unbalance",
    "colsample": "colsample_bytree feature_fraction",
    "colsample_bynode": "feature_fraction_bynode",
    "n_parallel_trees": "num_parallel_tree",
    "drop_rate": "rate_drop",
    "vector_leaves": "multi_strategy",
    "linear_leaves": "linear_tree",
    "monotone_constraints": "monotone_constraint monotonic_cst",
    "quantile": "quantile_alpha expectile_alpha",
    "huber_delta": "huber_slope",
    "tweedie_power": "tweedie_variance_power",
    "aft_distribution": "aft_loss_distribution",
    "aft_scale": "aft_loss_distribution_scale",
    "rank_cutoff": "lambdarank_num_pair_per_sample lambdarank_truncation_level",
    "metric": "eval_metric feval custom_metric",
    "early_stopping_rounds": "early_stopping_round n_iter_no_change",
    "random_state": "seed random_seed",
    "n_jobs": "nthread num_threads",
    "device": "device_type gpu_id gpu_device_id",
    "verbose": "verbosity silent",
    "warm_start": "xgb_model init_model",
}
REPLACED = {
    "fit(start_margin=...) or offset": "base_score base_margin init_score boost_from_average",
    "refresh()": "process_type refresh_leaf",
    "nothing: text and categories are recognised": "enable_categorical categorical_feature",
    "nothing: the classes are read from y": "num_class",
    "nothing: NaN is missing": "missing use_missing zero_as_missing",
    "nothing: results never depend on the threads": "deterministic force_col_wise force_row_wise",
}
PEER_NAMES = {name: ours for ours, names in (RENAMED | REPLACED).items() for name in names.split()}


Default = TypeVar("Default")
Estimator = TypeVar("Estimator", bound=type)
Auto = Literal["auto"]


@dataclass(frozen=True)
class Interval:
    """Finite numbers between two bounds."""

    whole: bool = False
    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, bool) or not isinstance(value, Integral if self.whole else Real):
            return False
        number: Any = value
        return bool(
            -math.inf < number < math.inf
            and (self.above is None or number > self.above)
            and (self.at_least is None or number >= self.at_least)
            and (self.below is None or number < self.below)
            and (self.at_most is None or number <= self.at_most)
        )

    def __str__(self) -> str:
        names = ("above", "at_least", "below", "at_most")
        bounds = [f"{n.replace('_', ' ')} {b}" for n in names if (b := vars(self)[n]) is not None]
        return f"{'an integer' if self.whole else 'a number'} {' and '.join(bounds)}".rstrip()


@dataclass(frozen=True)
class Passing:
    """Values that pass a test."""

    test: Callable[[Any], bool]
    description: str

    def __contains__(self, value: Any) -> bool:
        return self.test(value)

    def __str__(self) -> str:
        return self.description


def exactly(option: str | None) -> Passing:
    """One word, or None."""
    return Passing(lambda value: isinstance(value, type(option)) and value == option, repr(option))


def _is_list(value: Any) -> bool:
    return (
        isinstance(value, Collection)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) > 0
    )


def list_of(option: Interval | Passing, description: str) -> Passing:
    """A list of one or more values that are each allowed."""
    return Passing(
        lambda value: _is_list(value) and len(value) > 0 and all(x in option for x in value),
        description,
    )


FLAG = Passing(lambda value: isinstance(value, bool | np.bool_), "True, False")
FUNCTION = Passing(callable, "a function")
COUNT = Interval(whole=True, at_least=1, at_most=2**31 - 1)
PENALTY = Interval(at_least=0)
SHARE = Interval(above=0, at_most=1)
FRACTION = Interval(above=0, below=1)
CHANCE = Interval(at_least=0, at_most=1)
COLUMN = Passing(lambda value: isinstance(value, str) or value in Interval(whole=True), "a column")
LIST = Passing(_is_list, "a list")
DICT = Passing(lambda value: isinstance(value, Mapping), "a dict")
SEED = Interval(whole=True, at_least=0)
STATE = Passing(lambda value: isinstance(value, np.random.RandomState), "a RandomState")
JOBS = Passing(lambda value: value in Interval(whole=True) and value != 0, "a nonzero integer")


def param(default: Default, allowed: Iterable[Any], meaning: str) -> Default:
    """Declare a field; a word or None in `allowed` stands for itself."""
    options = [o if isinstance(o, Interval | Passing) else exactly(o) for o in allowed]
    return field(default=default, metadata={"allowed": options, "meaning": meaning})


def dropping(is_dropped: Callable[[str], bool]) -> Callable[[Estimator], Estimator]:
    """Before `dataclass`: turn some inherited parameters into constants at their defaults.

    The class must come first among an estimator's bases, or another would bring them back.
    """

    def drop(kind: Estimator) -> Estimator:
        own = kind.__annotations__
        for declared in (one for base in kind.__bases__ for one in fields(base)):
            if declared.name not in own and is_dropped(declared.name):
                own[declared.name] = ClassVar
        return kind

    return drop


def is_set(params: Any, name: str) -> bool:
    """Whether a parameter differs from its default."""
    value = getattr(params, name)
    default = params.__dataclass_fields__[name].default
    return bool(value is not default and (_is_list(value) or value != default))


def describe_allowed(options: list[Any]) -> str:
    """The values that a parameter may take, in words."""
    return " or ".join(", ".join(map(str, options)).rsplit(", ", 1))


def documented(kind: Estimator) -> Estimator:
    """Add the parameters to a class's docstring, before its examples."""
    lines = ["Parameters", "----------"]
    for declared in fields(kind):
        allowed = describe_allowed(declared.metadata["allowed"])
        lines.append(f"{declared.name} : {allowed}, default={declared.default!r}")
        lines.append(f"    {declared.metadata['meaning']}")
    summary, title, examples = inspect.cleandoc(kind.__doc__ or "").partition("Examples")
    kind.__doc__ = summary.rstrip() + "\n\n" + "\n".join(lines) + "\n\n" + title + examples
    return kind


def check_values(params: Any) -> None:
    """Refuse a parameter that is out of its range."""
    for declared in fields(params):
        value = getattr(params, declared.name)
        options = declared.metadata["allowed"]
        if not any(value in option for option in options):
            allowed = describe_allowed(options)
            raise ParameterError(f"{declared.name} must be {allowed}; got {value!r}.")


def check_names(kind: Any, names: Iterable[str]) -> None:
    """Refuse a parameter that does not exist."""
    known = [declared.name for declared in fields(kind)]
    for name in names:
        if name not in known:
            if name in PEER_NAMES:
                raise ParameterError(
                    f"{name!r} is another library's parameter; use {PEER_NAMES[name]}."
                )
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ParameterError(f"unknown parameter {name!r}.{hint}")
