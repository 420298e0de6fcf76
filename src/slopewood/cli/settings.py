"""A flag for every parameter in the library's table."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

from slopewood.cli.options import Group, parameter
from slopewood.config import parameters as tasks
from slopewood.config.declaration import (
    COLUMN,
    COUNT,
    DICT,
    FLAG,
    FUNCTION,
    LIST,
    STATE,
    describe_allowed,
)
from slopewood.errors import ParameterError, UsageError
from slopewood.tables.options import flag_of

# Each estimator's parameters, by the name of its class.
ESTIMATORS: dict[str, Any] = {
    "BoostRegressor": tasks.RegressorParams,
    "BoostClassifier": tasks.ClassifierParams,
    "BoostRanker": tasks.RankerParams,
    "BoostSurvival": tasks.SurvivalParams,
    "BoostDistribution": tasks.DistributionParams,
    "AdditiveRegressor": tasks.AdditiveRegressorParams,
    "AdditiveClassifier": tasks.AdditiveClassifierParams,
}
_ONLY_IN_PYTHON = ("callbacks", "warm_start")
_WORDS = {"none": None, "true": True, "false": False}


@dataclass
class Setting:
    """A parameter, with all that any estimator allows for it."""

    name: str
    meaning: str
    default: Any
    allowed: list[Any]

    @property
    def is_switch(self) -> bool:
        """Whether it can be true or false."""
        return FLAG in self.allowed

    def allows(self, value: Any) -> bool:
        """Whether some estimator takes a value."""
        return any(value in option for option in self.allowed)

    @property
    def names_columns(self) -> bool:
        """Whether the text in its values is the names of columns."""
        return COLUMN in self.allowed or (LIST in self.allowed and self.name != "metric")

    def describe(self) -> str:
        """Its help."""
        sentences = re.split(r"(?<=\.) ", self.meaning)
        meaning = " ".join(own for own in sentences if not own.startswith("A function"))
        meaning = as_flags(meaning.replace("`", ""))
        default = f" [default: {self.default}]" if self.name != "loss" else ""
        return f"{meaning} Takes {self.choices()}.{default}"

    def choices(self) -> str:
        """The allowed values, as they are typed."""
        words = (
            describe_allowed(self.allowed)
            .replace("'", "")
            .replace(f" and at most {COUNT.at_most}", "")
        )
        return words.replace("a dict", "name=value,...").replace("a list", "a comma-separated list")


def _collect() -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for declared in (own for kind in ESTIMATORS.values() for own in fields(kind)):
        if declared.name not in _ONLY_IN_PYTHON:
            blank = Setting(declared.name, declared.metadata["meaning"], declared.default, [])
            setting = settings.setdefault(declared.name, blank)
            listed = {*map(str, [*setting.allowed, FUNCTION, STATE])}
            setting.allowed += [o for o in declared.metadata["allowed"] if str(o) not in listed]
    return settings


SETTINGS = _collect()


def as_flags(message: str) -> str:
    """The library's words about parameters, for the command line."""

    def respell(found: re.Match[str]) -> str:
        name, value = found[1], found[2]
        is_meant = "_" in (name or "") or value or found.start() == 0
        if name not in SETTINGS or not is_meant:
            return found[0]
        if value == "True" and SETTINGS[name].is_switch:
            return flag_of(name)
        return flag_of(name) + (" " + value.strip("'") if value else "")

    # Quoted text is matched only so that it is left alone.
    return re.sub(r"(?<!\w)'[^']*'|\b([a-z_]+)(?:=('\w+'|\w+))?", respell, message)


@contextmanager
def speaking_of_flags() -> Iterator[None]:
    """Reword the library's complaints about parameters."""
    try:
        yield
    except ParameterError as error:
        raise UsageError(
            as_flags(str(error)).replace("column of X", "column of the table")
        ) from None


def _scalar(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.strip().lower(), text.strip())


def _readings(setting: Setting, text: str) -> Iterator[Any]:
    """What a value could mean, likeliest first."""
    if text.startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            yield json.loads(text)
    items = text.split(",")
    if DICT in setting.allowed and "=" in text:
        pairs = (item.rpartition("=") for item in items)
        yield {name.strip(): _scalar(value) for name, _, value in pairs}
    if len(items) == 1:
        yield _scalar(text)
    if len(items) > 1 or DICT not in setting.allowed:
        yield [*map(_scalar, items)]
    yield text


def _parse(setting: Setting, given: Sequence[str]) -> Any:
    text = ",".join(given)
    is_nested = setting.name == "interaction_constraints" or (
        setting.name == "pairs" and "," in text
    )
    if is_nested and not text.startswith("["):
        return [[*map(_scalar, group.split(","))] for group in given]
    if len(given) > 1 and not {LIST, DICT}.intersection(setting.allowed):
        text = given[-1]
    for value in _readings(setting, text):
        if setting.allows(value):
            return value
    raise UsageError(f"{flag_of(setting.name)} must be {setting.choices()}; got {text!r}.")


def _gather(**given: list[str]) -> dict[str, Any]:
    return {name: _parse(SETTINGS[name], texts) for name, texts in given.items()}


def flags() -> Group:
    """The flags, which are gathered into the estimator's keyword arguments."""
    parameters = [
        parameter(
            name,
            list[str] | None,
            None,
            flag_of(name),
            metavar="[VALUE]" if setting.is_switch else "VALUE",
            help=setting.describe(),
            rich_help_panel="Model parameters (a [VALUE] that is left out is true)",
        )
        for name, setting in SETTINGS.items()
    ]
    return Group(parameters, _gather)


def spell_out_switches(arguments: Sequence[str]) -> list[str]:
    """Let --name stand for --name true, and --no-name for false. Typer has no optional values."""
    switches = {flag_of(name): setting for name, setting in SETTINGS.items() if setting.is_switch}
    spelled = []
    for argument, following in pairwise([*arguments, "--"]):
        if setting := switches.get(argument):
            has_value = not following.startswith("-") and setting.allows(_scalar(following))
            argument += "" if has_value else "=true"
        elif (positive := argument.replace("--no-", "--", 1)) in switches:
            argument = f"{positive}=false"
        spelled.append(argument)
    return spelled
