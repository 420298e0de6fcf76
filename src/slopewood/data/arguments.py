"""The rows that `fit` is given, as they came."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np

from slopewood.errors import DataError, ParameterError


class FitArgs(NamedTuple):
    """A table, and what comes with each of its rows."""

    X: Any
    y: Any
    sample_weight: Any = None
    start_margin: Any = None
    group: Any = None

    def warn_of_other_order(self) -> None:
        """Warn if a pandas argument has X's rows in another order, as rows pair by position."""
        if not nw.dependencies.is_pandas_dataframe(self.X):
            return
        index = self.X.index
        for name, value in zip(self._fields[1:], self[1:], strict=True):
            other: Any = getattr(value, "index", None)
            is_index = hasattr(other, "isin") and len(other) == len(index)
            if is_index and not index.equals(other) and index.isin(other).all():
                warnings.warn(
                    f"the index of {name} has the labels of X's index in another order, but rows "
                    f"are paired by position. To pair them by label, pass {name}.loc[X.index].",
                    stacklevel=3,
                )

    def named_columns(self, names: list[Any]) -> dict[str, list[Any]]:
        """The arguments that name columns of a table that is not in memory."""
        found = {}
        for role, value in zip(self._fields[1:], self[1:], strict=True):
            is_list = role == "y" and isinstance(value, list) and 0 < len(value) < len(names)
            listed = value if is_list else [value]
            if all(isinstance(name, str) for name in listed):
                if absent := [name for name in listed if name not in names]:
                    raise ParameterError(f"{role} names {absent[0]!r}, which is not a column of X.")
                found[role] = listed
        return found


def check_same_columns(parts: Mapping[Any, Mapping[str, Any]], where: str = "") -> None:
    """Refuse a table whose parts, each under its label, differ in the names of their columns."""
    first, names = next(iter(parts.items()))
    for label, own in parts.items():
        if unshared := own.keys() ^ names.keys():
            name = min(unshared)
            has, lacks = (first, label) if name in names else (label, first)
            raise DataError(f"{where}{has} has the column {name!r}, but {lacks} lacks it.")


def list_eval_sets(eval_set: Any, eval_group: Any) -> list[FitArgs]:
    """The evaluation sets, from any form that `fit` takes."""
    is_single = isinstance(eval_set, tuple) and eval_set and not isinstance(eval_set[0], tuple)
    listed = [] if eval_set is None else [eval_set] if is_single else eval_set
    if not isinstance(listed, list | tuple) or not all(
        isinstance(entry, tuple | list) and 2 <= len(entry) <= 4 for entry in listed
    ):
        raise ParameterError("eval_set must be a tuple (X, y), or a list of such tuples.")
    groups = [None] * len(listed) if eval_group is None else eval_group
    is_list = isinstance(groups, list | tuple) and len(groups) == len(listed)
    if not is_list or any(np.isscalar(own) and not isinstance(own, str) for own in groups[:1]):
        groups = [eval_group]
    if len(groups) != len(listed):
        raise ParameterError("eval_group must have one entry for each eval_set.")
    return [FitArgs(*entry)._replace(group=own) for entry, own in zip(listed, groups, strict=True)]
