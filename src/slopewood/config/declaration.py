"""How a parameter is declared, documented and checked."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import Field, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import numpy as np

from slopewood.errors import Message, ParameterError, message

Default = TypeVar("Default")
Class = TypeVar("Class", bound=type)
Arguments = ParamSpec("Arguments")
Auto = Literal["auto"]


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


def redescribed(params_class: Any, name: str, meaning: str = "") -> Any:
    """Declare another class's parameter again, perhaps with another description."""
    inherited = params_class.__dataclass_fields__[name]
    meaning = meaning or inherited.metadata["meaning"]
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


def refuse(faults: Iterable[str]) -> None:
    """Raise one error that lists all the faults in some settings, if there are any."""
    listed = [*faults]
    if len(listed) > 1:
        lines = (part for fault in listed for part in ("\n- ", fault))
        raise ParameterError(Message.joined(f"{len(listed)} settings cannot be used:", *lines))
    if listed:
        raise ParameterError(listed[0])


def _value_faults(declared: Field[Any], value: Any) -> Iterator[str]:
    if value is not declared.default and not is_allowed(declared, value):
        allowed = describe_allowed(declared.metadata["allowed"], is_exact=True)
        yield message("{parameter} must be {}; got {!r}.", allowed, value, parameter=declared.name)


def check_value(declared: Field[Any], value: Any) -> None:
    """Refuse a value that a parameter does not allow."""
    refuse(_value_faults(declared, value))


def check_values(params: Any) -> None:
    """Check every parameter of a dataclass."""
    refuse(
        fault
        for declared in fields(params)
        for fault in _value_faults(declared, getattr(params, declared.name))
    )
