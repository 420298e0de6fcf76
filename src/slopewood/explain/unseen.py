"""Warnings about tables that are unlike the training table, and so were probably misread."""

import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from slopewood.data.table import Table
from slopewood.explain.checking import has_surged, quoted, rare_share
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.schema import Kind, Label, Schema

_PACKAGE = str(Path(__file__).parent.parent)
_SHOWN_COLUMNS = 5
_SURGES, _EMPTY = "surges", "empty"
_WATCHED: WeakKeyDictionary[Ensemble, set[Any]] = WeakKeyDictionary()


def watched_columns(model: Model) -> set[Any]:
    """What `warn_of_changes` still looks for. Clearing the set silences it.

    A column's position stands for any unseen category. If training had categories too rare to be
    listed, only a surge of unseen ones is news, and the entry is `(_SURGES, position)`.
    `_EMPTY` stands for columns that have become empty.
    """
    if (watched := _WATCHED.get(model.ensemble)) is None:
        schema = model.schema
        listed = [index for index, column in schema.encoded.items() if column.categories]
        entries = [(_SURGES, index) if rare_share(schema, index) else index for index in listed]
        watched = _WATCHED[model.ensemble] = {_EMPTY, *entries} if schema.profile else set()
    return watched


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        depth += 1
    return depth


def _warn(message: str) -> None:
    warnings.warn(message, UserWarning, stacklevel=_depth_of_caller())


def warn_of_lost_names(schema: Schema) -> None:
    """Call this for a table without names, whose columns can only be taken by position."""
    # pandas calls unnamed columns 0, 1 and so on.
    if schema.names and any(name != str(index) for index, name in enumerate(schema.names)):
        _warn(
            "X has no column names, but the model was fitted with names. Its columns are taken "
            f"to be in the training order: {quoted([*schema.names])}."
        )


def _warn_of_unseen(table: Table, watched: set[Any]) -> None:
    schema, parts, entries = table.schema, [], []
    for index, column in sorted(schema.encoded.items()):
        if (entry := index if index in watched else (_SURGES, index)) in watched:
            is_new = table.kept_column(index) == len(column.categories)
            if is_new.any() and (entry == index or has_surged(is_new, rare_share(schema, index))):
                labels = quoted(table.labels(index, is_new))
                parts.append(f"column {schema.name(index)!r} has {labels}")
                entries.append(entry)
    if len(parts) > _SHOWN_COLUMNS:
        parts[_SHOWN_COLUMNS:] = [f"{len(parts) - _SHOWN_COLUMNS} more columns have others"]
    if parts:
        _warn(
            f"X holds categories unseen in training: {'; '.join(parts)}. check(X) finds those "
            "rows, whose predictions are less reliable. This warning comes once for each column."
        )
        # Only now, so that a filter which makes the warning an error does so every time.
        watched.difference_update(entries)


def _warn_of_empty(table: Table) -> None:
    schema, profile = table.schema, table.schema.profile
    if profile is None or not table.n_rows or table.sparse is not None or table.remote is not None:
        return
    # Only a column that is missing in the first row needs a closer look.
    if table.array is not None:
        first_row = table.array[0]
    else:
        first_row = np.array([table.kept_column(index)[0] for index in range(schema.n_columns)])
    names: list[Label] = []
    for index in np.isnan(first_row).nonzero()[0].tolist():
        column, at = schema.column(index), profile.find(index)
        if at is not None and (column.categories or column.kind is not Kind.CATEGORIES):
            is_missing = np.isnan(table.kept_column(index))
            if is_missing.all() and has_surged(is_missing, profile.spans["missing"][at]):
                names.append(schema.name(index))
    if names:
        _warn(
            "X has nothing but missing values in columns that had values in training: "
            f"{quoted(names)}. The predictions are less reliable."
        )


def warn_of_changes(model: Model, table: Table) -> None:
    """Look for unseen categories and for empty columns in a table."""
    watched = watched_columns(model)
    if model.schema.encoded:
        _warn_of_unseen(table, watched)
    if _EMPTY in watched:
        _warn_of_empty(table)
