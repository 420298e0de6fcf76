"""The warning about categories that a model has never seen."""

import sys
import warnings
from pathlib import Path
from types import FrameType
from weakref import WeakKeyDictionary

from slopewood.data.table import Table
from slopewood.explain.checking import quoted, rare_share
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.schema import Kind, Label

_PACKAGE = str(Path(__file__).parent.parent)
_SHOWN_COLUMNS = 5
_WATCHED: WeakKeyDictionary[Ensemble, set[int]] = WeakKeyDictionary()


def watched_columns(model: Model) -> set[int]:
    """The columns not yet warned of, among those whose every training category is listed."""
    if (watched := _WATCHED.get(model.ensemble)) is None:
        schema = model.schema
        watched = _WATCHED[model.ensemble] = {
            index
            for index, column in schema.encoded.items()
            if column.kind is Kind.CATEGORIES and schema.profile and not rare_share(schema, index)
        }
    return watched


def _depth_of_caller() -> int:
    frame: FrameType | None = sys._getframe(1)
    depth = 1
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        depth += 1
    return depth


def warn_of(model: Model, unseen: dict[int, list[Label]]) -> None:
    """Warn of some watched columns' unseen labels, and watch those columns no more."""
    parts = [f"column {model.schema.name(j)!r} has {quoted(own)}" for j, own in unseen.items()]
    if len(parts) > _SHOWN_COLUMNS:
        parts[_SHOWN_COLUMNS:] = [f"{len(parts) - _SHOWN_COLUMNS} more columns have others"]
    warnings.warn(
        f"X holds categories unseen in training: {'; '.join(parts)}. check(X) finds those "
        "rows, whose predictions are less reliable. This warning comes once for each column.",
        UserWarning,
        stacklevel=_depth_of_caller(),
    )
    # Only now, so that a filter which makes the warning an error does so every time.
    watched_columns(model).difference_update(unseen)


def warn_of_unseen(model: Model, table: Table) -> None:
    """Look for unseen categories in a table."""
    if not model.schema.encoded:
        return
    unseen = {}
    for index in sorted(watched_columns(model)):
        is_new = table.kept_column(index) == len(model.schema.column(index).categories)
        if is_new.any():
            unseen[index] = table.labels(index, is_new)
    if unseen:
        warn_of(model, unseen)
