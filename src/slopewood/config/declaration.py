"""How a parameter is declared, documented and checked."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np

from slopewood.errors import ParameterError

Default = TypeVar("Default")
Class = TypeVar("Class", bound=type)
Arguments = ParamSpec("Arguments")
Auto = Literal["auto"]

# Each of our parameters, and its names in XGBoost and LightGBM. Shared names are not listed.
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
    "categorical_features": "categorical_feature cat_features",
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
# Their parameters that have no parameter here, and what takes their place.
REPLACED = {
    "fit(start_margin=...) or offset": "base_score base_margin init_score boost_from_average",
    "refresh()": "process_type refresh_leaf",
    "nothing: strings and categorical types are recognised": "enable_categorical",
    "nothing: the classes are read from y": "num_class",
    "nothing: NaN is missing": "missing use_missing zero_as_missing",
    "nothing: results never depend on the threads": "deterministic force_col_wise force_row_wise",
}
PEER_NAMES = {name: ours for ours, names in (RENAMED | REPLACED).items() for name in names.split()}


@dataclass(frozen=True)
class Interval:
    """The finite numbers between two bounds; with `whole`, only the integers."""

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
class Condition:
    """The values for which a function is true, and how messages describe them."""

    holds: Callable[[Any], bool]
    description: str

    def __contains__(self, value: Any) -> bool:
        return self.holds(value)

    def __str__(self) -> str:
        return self.description


def _exactly(option: str | None) -> Condition:
    return Condition(
        lambda value: isinstance(value, type(option)) and value == option, repr(option)
    )


def _is_list(value: Any) -> bool:
    return (
        isinstance(value, Collection)
        and not isinstance(value, str | bytes | Mapping)
        and getattr(value, "ndim", 1) > 0
    )


def list_of(option: Interval | Condition, description: str) -> Condition:
    """A list of one or more values that are each allowed."""
    return Condition(
        lambda value: _is_list(value) and len(value) > 0 and all(x in option for x in value),
        description,
    )


FLAG = Condition(lambda value: isinstance(value, bool | np.bool_), "True, False")
FUNCTION = Condition(callable, "a function")
COUNT = Interval(whole=True, at_least=1, at_most=2**31 - 1)
PENALTY = Interval(at_least=0)
SHARE = Interval(above=0, at_most=1)
FRACTION = Interval(above=0, below=1)
PROBABILITY = Interval(at_least=0, at_most=1)
COLUMN = Condition(
    lambda value: isinstance(value, str) or value in Interval(whole=True), "a column"
)
LIST = Condition(_is_list, "a list")
DICT = Condition(lambda value: isinstance(value, Mapping), "a dict")
STATE = Condition(lambda value: isinstance(value, np.random.RandomState), "a RandomState")


def param(default: Default, allowed: Iterable[Any], meaning: str, auto: Any = "auto") -> Default:
    """Declare a parameter, as a field of a dataclass.

    Parameters
    ----------
    default : any
    allowed : list of Interval, Condition, str or None
        A string or None stands for itself.
    meaning : str
        The description for docstrings, the reference and the command line's help.
    auto : any, optional
        What a default of "auto" stands for in a plain fit, if that is a constant.
    """
    options = [o if isinstance(o, Interval | Condition) else _exactly(o) for o in allowed]
    return field(default=default, metadata={"allowed": options, "meaning": meaning, "auto": auto})


def redescribed(params_class: Any, name: str, meaning: str) -> Any:
    """Declare an inherited parameter again, with another description."""
    inherited = params_class.__dataclass_fields__[name]
    return field(default=inherited.default, metadata={**inherited.metadata, "meaning": meaning})


def is_default(declared: Field[Any], value: Any) -> bool:
    """Whether a value is a parameter's default."""
    return value is declared.default or bool(not _is_list(value) and value == declared.default)


def non_default(params: Any) -> dict[str, Any]:
    """The parameters that differ from their defaults, by name."""
    return {
        declared.name: value
        for declared in fields(params)
        if not is_default(declared, value := getattr(params, declared.name))
    }


def describe_allowed(options: list[Any], is_exact: bool = False) -> str:
    """The values that a parameter may take, in words. Only errors need the limit on a count."""
    words = " or ".join(", ".join(map(str, options)).rsplit(", ", 1))
    return words if is_exact else words.replace(f" and at most {COUNT.at_most}", "")


def documented(cls: Class, params_class: type | None = None) -> Class:
    """Add a dataclass's parameters, by default the class's own, to the class's docstring."""
    lines = ["Parameters", "----------"]
    for declared in fields(params_class or cls):
        allowed = describe_allowed(declared.metadata["allowed"])
        lines.append(f"{declared.name} : {allowed}, default={declared.default!r}")
        lines.append(f"    {declared.metadata['meaning']}")
    summary, title, examples = inspect.cleandoc(cls.__doc__ or "").partition("Examples")
    cls.__doc__ = summary.rstrip() + "\n\n" + "\n".join(lines) + "\n\n" + title + examples
    return cls


def signature_of(
    params_class: Callable[Arguments, object],
) -> Callable[[Any], Callable[Concatenate[Any, Arguments], None]]:
    """Give an `__init__(self, **params)` the signature of a dataclass of parameters.

    scikit-learn finds an estimator's parameters in that signature, and so do editors.
    """

    def decorate(init: Any) -> Any:
        init.__signature__ = inspect.signature(vars(params_class)["__init__"])
        return init

    return decorate


def is_allowed(declared: Field[Any], value: Any) -> bool:
    """Whether a parameter may take a value."""
    return any(value in option for option in declared.metadata["allowed"])


def check_value(declared: Field[Any], value: Any) -> None:
    """Refuse a value that a parameter does not allow."""
    if value is not declared.default and not is_allowed(declared, value):
        allowed = describe_allowed(declared.metadata["allowed"], is_exact=True)
        raise ParameterError.of(
            "{parameter} must be {}; got {!r}.", allowed, value, parameter=declared.name
        )


def check_values(params: Any) -> None:
    """Check every parameter of a dataclass."""
    for declared in fields(params):
        check_value(declared, getattr(params, declared.name))


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    """Refuse a parameter that does not exist, and suggest the one that was meant."""
    for name in names:
        if name not in known:
            if name in PEER_NAMES:
                raise ParameterError.of(
                    "'{parameter}' is another library's parameter; use {}.",
                    PEER_NAMES[name],
                    parameter=name,
                )
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ParameterError.of("unknown parameter '{parameter}'.{}", hint, parameter=name)
