"""How a parameter is declared, documented and checked."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from slopewood.errors import ParameterError
from slopewood.params.peers import PEER_NAMES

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
