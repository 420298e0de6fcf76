"""Which estimator a table and the flags ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import polars as pl

import slopewood as sw
from slopewood.cli.dataset import Dataset
from slopewood.cli.settings import ESTIMATORS, SETTINGS
from slopewood.errors import UsageError
from slopewood.tables.headers import find_columns
from slopewood.tables.options import flag_of

TASKS = {
    "regression": "BoostRegressor",
    "classification": "BoostClassifier",
    "ranking": "BoostRanker",
    "survival": "BoostSurvival",
    "distribution": "BoostDistribution",
}
_ADDITIVE = {"regression": "AdditiveRegressor", "classification": "AdditiveClassifier"}
_LARGEST_CLASS = 10
_ROWS_PER_CLASS = 5
_MAX_CLASSES = 100


@dataclass(frozen=True)
class Task:
    """A task, and why it was chosen."""

    name: str
    reason: str
    is_additive: bool = False

    @property
    def estimator(self) -> str:
        """The name of the class."""
        return (_ADDITIVE if self.is_additive else TASKS)[self.name]


def _takes(estimator: str, name: str, value: Any) -> bool:
    declared = next((field for field in fields(ESTIMATORS[estimator]) if field.name == name), None)
    return declared is not None and any(value in option for option in declared.metadata["allowed"])


def _looks_like_classes(target: pl.Series) -> bool:
    """Whether numbers look like names of classes: two, or a few that begin at 0 or 1."""
    values, counts = np.unique(target.to_numpy().astype(float), return_counts=True)
    max_classes = max(2, len(target) // _ROWS_PER_CLASS)
    if (values != values.round()).any() or not 2 <= len(values) <= max_classes:
        return False
    # Counts of rare events also begin at 0, but each is much rarer than the one before.
    is_count = values[0] == 0 and len(values) > 3 and (2 * counts[1:] <= counts[:-1] + 1).all()
    is_small = abs(values[0]) <= 1 and values[-1] <= _LARGEST_CLASS
    return len(values) == 2 or bool(is_small and not is_count)


def _from_target(target: pl.Series) -> Task:
    n_values = target.n_unique()
    if not target.dtype.is_numeric():
        return Task("classification", f"{target.name!r} has {n_values:,} classes")
    if _looks_like_classes(target):
        return Task("classification", f"{target.name!r} has only {n_values} whole numbers")
    return Task("regression", f"{target.name!r} has {n_values:,} different numbers")


def _infer(dataset: Dataset, settings: Mapping[str, Any]) -> Task:
    if "event" in dataset.roles:
        return Task("survival", "--event is given")
    targets = dataset.targets
    task = _from_target(targets[0])
    if "group" in dataset.roles and targets[0].dtype.is_numeric():
        task = Task("ranking", "--group is given")
    elif len(targets) > 1:
        is_binary = all(
            target.dtype != pl.String and target.alias("").cast(float).is_in([0.0, 1.0]).all()
            for target in targets
        )
        task = Task(
            "classification" if is_binary else "regression", f"there are {len(targets)} targets"
        )
    for name, value in settings.items():
        suited = [
            candidate for candidate, estimator in TASKS.items() if _takes(estimator, name, value)
        ]
        if suited and task.name not in suited:
            return Task(suited[0], f"of {flag_of(name)}")
    return task


def _check_settings(task: Task, settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if not _takes(task.estimator, name, value):
            flag = flag_of(name) + (f" {value}" if isinstance(value, str) else "")
            if task.name in _ADDITIVE and _takes(_ADDITIVE[task.name], name, value):
                raise UsageError(f"{flag} needs --additive.")
            where = "with --additive" if task.is_additive else f"for {task.name}"
            raise UsageError(f"{flag} has no meaning {where}.")


def choose_task(
    dataset: Dataset, given: str | None, is_additive: bool, settings: Mapping[str, Any]
) -> Task:
    """The task that was given, or the one that the flags and the target suggest."""
    for target in dataset.targets:
        if target.dtype.is_temporal() or target.dtype.is_nested():
            raise UsageError(
                f"the target {target.name!r} must hold numbers or classes, not {target.dtype}."
            )
    task = _infer(dataset, settings) if given is None else Task(given, "")
    if is_additive and task.name not in _ADDITIVE:
        raise UsageError(f"--additive has no meaning for {task.name}.")
    task = replace(task, is_additive=is_additive)
    _check_settings(task, settings)
    if "event" in dataset.roles and (task.name != "survival" or len(dataset.targets) > 1):
        raise UsageError("--event needs --task survival, and one target.")
    if task.name == "ranking" and "group" not in dataset.roles:
        raise UsageError("ranking needs --group, the column of each row's query.")
    target = dataset.targets[0]
    is_many = target.n_unique() > min(_MAX_CLASSES, max(2, len(target) // 2))
    if given is None and task.name == "classification" and is_many:
        raise UsageError(
            f"the target {target.name!r} has {target.n_unique():,} different values in "
            f"{len(target):,} rows. Pass --task classification if they are all classes."
        )
    return task


def with_whole_classes(dataset: Dataset) -> Dataset:
    """Classes that were written as 1 and 2 should not come back as 1.0 and 2.0."""
    frame = dataset.frame
    for target in dataset.targets:
        if target.dtype.is_float() and target.equals(whole := target.cast(int, strict=False)):
            frame = frame.with_columns(whole)
    return replace(dataset, frame=frame)


def _match_columns(value: Any, names: Sequence[str], flag: str) -> Any:
    if isinstance(value, dict):
        return {_match_columns(key, names, flag): item for key, item in value.items()}
    if isinstance(value, list):
        return [_match_columns(item, names, flag) for item in value]
    if not isinstance(value, str) or value == "auto" or value.isdecimal():
        return value
    return names[find_columns(names, [value], f"given to {flag}")[0]]


def make_estimator(task: Task, dataset: Dataset, settings: Mapping[str, Any]) -> Any:
    """An estimator whose parameters name columns and classes as the table does."""
    matched = dict(settings)
    for name, value in settings.items():
        if SETTINGS[name].names_columns:
            matched[name] = _match_columns(value, dataset.inputs, flag_of(name))
        elif isinstance(value, dict):
            classes = {str(label): label for label in dataset.targets[0].unique()}
            classes |= {
                key.lower(): label for key, label in classes.items() if isinstance(label, bool)
            }
            matched[name] = {classes.get(key, key): item for key, item in value.items()}
    if dataset.categorical:  # or their strings might still be read as dates or text
        given = matched.get("categorical_features") or []
        matched["categorical_features"] = [*dataset.categorical, *np.array(given, object).flat]
    return getattr(sw, task.estimator)(**matched)
