"""A flag for every parameter in the library's table."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any

from slopewood.cli.messages import flag_text
from slopewood.config import parameters
from slopewood.config.declaration import (
    COLUMN,
    DICT,
    FLAG,
    FUNCTION,
    LIST,
    STATE,
    describe_allowed,
)
from slopewood.errors import UsageError
from slopewood.tables.options import flag_of

# Each estimator's parameters, by the name of its class.
ESTIMATORS: dict[str, Any] = {
    "BoostRegressor": parameters.RegressorParams,
    "BoostClassifier": parameters.ClassifierParams,
    "BoostRanker": parameters.RankerParams,
    "BoostSurvival": parameters.SurvivalParams,
    "BoostDistribution": parameters.DistributionParams,
    "AdditiveRegressor": parameters.AdditiveRegressorParams,
    "AdditiveClassifier": parameters.AdditiveClassifierParams,
}
_ONLY_IN_PYTHON = ("callbacks", "warm_start", "updatable")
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

    def is_value(self, word: str) -> bool:
        """Whether a word that follows a switch is its value, rather than the next argument."""
        return not word.startswith("-") and self.allows(_scalar(word))

    def describe(self) -> str:
        """Its help: its description without what only Python can do, in terms of flags."""
        sentences = re.split(r"(?<=\.) ", self.meaning)
        meaning = " ".join(text for text in sentences if not text.startswith("A function"))
        meaning = re.sub(r"`(\w+)(?:=([^`]+))?`", _as_flag, meaning).replace("`", "")
        default = f" Default: {self.default}." if self.name != "loss" else ""
        return f"{meaning} Takes {self.choices()}.{default}"

    def choices(self) -> str:
        """The allowed values, as they are typed."""
        words = describe_allowed(self.allowed).replace("'", "")
        return words.replace("a dict", "name=value,...").replace("a list", "a comma-separated list")


def _as_flag(code: re.Match[str]) -> str:
    return flag_text(code[1], (code[2] or "").strip('"')) if code[1] in SETTINGS else code[0]


def _collect() -> dict[str, Setting]:
    settings: dict[str, Setting] = {}
    for declared in (field for kind in ESTIMATORS.values() for field in fields(kind)):
        if declared.name not in _ONLY_IN_PYTHON:
            blank = Setting(declared.name, declared.metadata["meaning"], declared.default, [])
            setting = settings.setdefault(declared.name, blank)
            listed = {*map(str, [*setting.allowed, FUNCTION, STATE])}
            setting.allowed += [o for o in declared.metadata["allowed"] if str(o) not in listed]
    return settings


SETTINGS = _collect()


def _scalar(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return _WORDS.get(text.strip().lower(), text.strip())


def _interpretations(setting: Setting, text: str) -> Iterator[Any]:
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
    for value in _interpretations(setting, text):
        if setting.allows(value):
            return value
    raise UsageError(f"{flag_of(setting.name)} must be {setting.choices()}; got {text!r}.")


def parse_settings(given: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The estimator's keyword arguments, from the texts that followed each flag."""
    return {name: _parse(SETTINGS[name], texts) for name, texts in given.items()}
