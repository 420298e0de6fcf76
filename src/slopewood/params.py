"""Every parameter, declared once with its default, its range and its meaning."""

import difflib
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal, TypeVar

import numpy as np

from slopewood.errors import ParameterError

Default = TypeVar("Default")
Estimator = TypeVar("Estimator", bound="Params")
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


FLAG = Passing(lambda value: isinstance(value, bool | np.bool_), "True, False")
FUNCTION = Passing(callable, "a function")
COUNT = Interval(whole=True, at_least=1, at_most=2**31 - 1)
PENALTY = Interval(at_least=0)
SHARE = Interval(above=0, at_most=1)
_SEED = Interval(whole=True, at_least=0)
_STATE = Passing(lambda value: isinstance(value, np.random.RandomState), "a RandomState")
_JOBS = Passing(lambda value: value in Interval(whole=True) and value != 0, "a nonzero integer")


def param(default: Default, allowed: Iterable[Any], meaning: str) -> Default:
    """Declare a field; a word or None in `allowed` stands for itself."""
    options = [o if isinstance(o, Interval | Passing) else exactly(o) for o in allowed]
    return field(default=default, metadata={"allowed": options, "meaning": meaning})


@dataclass(kw_only=True, eq=False, repr=False)
class Params:
    """The parameters that all boosting estimators share."""

    n_estimators: int | Auto = param(
        "auto",
        [COUNT, "auto"],
        'Boosting rounds. An integer is one plain fit on all rows; "auto" stops early.',
    )
    learning_rate: float | Auto = param(
        "auto",
        [Interval(above=0), "auto"],
        'Share of each tree\'s Newton step that is taken. "auto" is 0.1 in a plain fit.',
    )
    growth: str = param(
        "depthwise",
        ["depthwise", "leafwise", "symmetric"],
        "Split a level at a time, the best leaf first, or a whole level by one shared test.",
    )
    max_depth: int | Auto | None = param(
        "auto",
        [COUNT, None, "auto"],
        'Most tests on a path. None is no limit; "auto" is 6, or no limit for leaf-wise trees.',
    )
    max_leaves: int | Auto | None = param(
        "auto",
        [Interval(whole=True, at_least=2), None, "auto"],
        'Most leaves in a tree. None is no limit; "auto" is 31 for leaf-wise trees, else no limit.',
    )
    min_samples_leaf: int = param(1, [COUNT], "Fewest rows of positive weight in a leaf.")
    min_child_weight: float = param(1.0, [PENALTY], "Smallest sum of Hessians in a leaf.")
    reg_lambda: float = param(1.0, [PENALTY], "L2 penalty on a leaf's constant.")
    reg_alpha: float = param(0.0, [PENALTY], "L1 penalty on a leaf's constant.")
    min_gain: float = param(0.0, [PENALTY], "Smallest gain for which a node splits.")
    splits: str = param(
        "histogram",
        ["histogram", "exact"],
        "Try the cuts between bins, or the midpoints between all distinct values.",
    )
    max_bins: int = param(
        255,
        [Interval(whole=True, at_least=2, at_most=65535)],
        "Most bins for a numeric column, not counting the one for missing values.",
    )
    subsample: float = param(1.0, [SHARE], "Share of the rows that each round sees.")
    colsample: float = param(1.0, [SHARE], "Share of the columns that each tree sees.")
    linear_leaves: bool | Auto = param(
        "auto",
        [FLAG, "auto"],
        'Fit slopes in each leaf on the numeric columns of its path. "auto" keeps constants.',
    )
    linear_guard: bool = param(
        True,
        [FLAG],
        "Clamp a linear leaf's inputs to its own training range, and shrink its slopes.",
    )
    linear_lambda: float = param(0.0, [PENALTY], "L2 penalty on slopes, in the columns' own units.")
    early_stopping_rounds: int | None = param(
        None,
        [COUNT, None],
        "Stop after this many rounds without a better held-out loss, and keep the best round.",
    )
    validation_fraction: float = param(
        0.2,
        [Interval(above=0, below=1)],
        "Share of the rows held out for early stopping when there is no `eval_set`.",
    )
    warm_start: bool = param(
        False, [FLAG], "Keep the fitted trees, and add rounds until there are `n_estimators`."
    )
    random_state: int | np.random.RandomState | None = param(
        0, [_SEED, _STATE, None], "Seed of every random choice. None draws a new one."
    )
    n_jobs: int | None = param(
        None, [_JOBS, None], "Threads. None and -1 use all usable cores; -2 leaves one free."
    )
    verbose: bool | Auto = param(
        "auto",
        [FLAG, Interval(whole=True, at_least=0), "auto"],
        'Show a progress bar. "auto" shows one for long fits in a terminal or notebook.',
    )


def describe_allowed(options: list[Any]) -> str:
    """The values that a parameter may take, in words."""
    return " or ".join(", ".join(map(str, options)).rsplit(", ", 1))


def documented(kind: type[Estimator]) -> type[Estimator]:
    """Add the parameters to a class's docstring, before its examples."""
    lines = ["Parameters", "----------"]
    for declared in fields(kind):
        allowed = describe_allowed(declared.metadata["allowed"])
        lines.append(f"{declared.name} : {allowed}, default={declared.default!r}")
        lines.append(f"    {declared.metadata['meaning']}")
    summary, title, examples = inspect.cleandoc(kind.__doc__ or "").partition("Examples")
    kind.__doc__ = summary + "\n".join(lines) + "\n\n" + title + examples
    return kind


def check_values(params: Params) -> None:
    """Refuse a parameter that is out of its range."""
    for declared in fields(params):
        value, options = getattr(params, declared.name), declared.metadata["allowed"]
        if not any(value in option for option in options):
            allowed = describe_allowed(options)
            raise ParameterError(f"{declared.name} must be {allowed}; got {value!r}.")


def check_names(kind: type[Params], names: Iterable[str]) -> None:
    """Refuse a parameter that does not exist."""
    known = kind.__dataclass_fields__
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ParameterError(f"unknown parameter {name!r}.{hint}")
