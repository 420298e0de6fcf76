"""The raw columns that an ONNX, SQL or C export takes, and what any export gives back."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.data.readers import ColumnValues
from slopewood.data.table import Table
from slopewood.errors import ModelFileError
from slopewood.model.model import Model
from slopewood.model.schema import ColumnKind, Label, Schema
from slopewood.predict.reference import tree_columns

NO_WHOLE = -(2**63)  # a missing whole number or time; it is NumPy's NaT
MICROSECONDS = 10**6
_TIMES = (ColumnKind.DATES, ColumnKind.ZONED_DATES, ColumnKind.DURATIONS)


class Cell(Enum):
    """The type in which a column is given."""

    NUMBER = "a number"
    TEXT = "text"
    WHOLE = "a whole number"  # too large for a float64 to tell from its neighbours
    TIME = "microseconds"  # since 1970 in UTC, or of a duration


class Outputs(NamedTuple):
    """What running an export gave, each of shape (rows, outputs)."""

    margins: Array
    linked: Array | None = None  # a regressor's predictions, or probabilities
    labels: Array | None = None
    caveat: str = ""  # a known reason why the target may differ on this table


def cannot_hold(where: str, what: str) -> ModelFileError:
    """The error for a model that has no exact form in a format."""
    return ModelFileError(f"{where} cannot hold {what}.")


def cell_of(schema: Schema, index: int) -> Cell:
    """How one of the table's own columns is given."""
    column = schema.column(index)
    if column.kind in _TIMES:
        return Cell.TIME
    texts = [isinstance(label, str) for label in column.categories]
    if column.kind is ColumnKind.CATEGORIES and column.is_text and all(texts):
        return Cell.TEXT
    if any(texts):
        raise cannot_hold(
            "an export", f"column {schema.name(index)!r}, whose categories mix text and numbers"
        )
    wholes = [label for label in (column.origin, *column.categories) if type(label) is int]
    if not all(NO_WHOLE < whole < 2**63 for whole in wholes):
        raise cannot_hold("an export", f"column {schema.name(index)!r}, which needs over 63 bits")
    is_large = column.origin or max(map(abs, wholes)) > 2**53
    return Cell.WHOLE if is_large else Cell.NUMBER


def refuse_zero_bytes(where: str, texts: list[Label]) -> None:
    """C and the databases end a string at its first zero."""
    for text in texts:
        if isinstance(text, str) and "\0" in text:
            raise cannot_hold(where, f"the zero character in {text!r}")


def own_columns(model: Model) -> list[int]:
    """The table's own columns on which predictions depend."""
    schema = model.schema
    sources = {source for j in tree_columns(model.ensemble) for source in schema.sources(j)}
    return sorted(sources | {j for j in (schema.offset, schema.exposure) if j is not None})


def class_labels(model: Model) -> list[Label]:
    """The classes, as all numbers or all text."""
    assert model.classes is not None
    labels = model.classes.tolist()
    is_numeric = model.classes.dtype.kind in "biufO" and all(
        isinstance(label, int | float) for label in labels
    )
    return labels if is_numeric else [str(label) for label in model.classes]


def raw_columns(table: Table, indices: list[int]) -> Iterator[Array]:
    """A table's columns in the types of their cells. Missing text is None."""
    for index in indices:
        cell = cell_of(table.schema, index)
        column = table.schema.column(index)
        if cell is Cell.NUMBER and column.kind is not ColumnKind.CATEGORIES:
            yield table.column(index).astype(np.float64)
        elif column.kind is ColumnKind.CATEGORIES and not column.categories:
            # Such a column takes values of any type, and only their presence counts.
            unseen, missing = ("unseen", None) if cell is Cell.TEXT else (0.0, np.nan)
            yield np.array([missing, unseen])[table.present(index).astype(int)]
        else:
            yield _raw_column(table.values(index), cell)


def _raw_column(values: ColumnValues, cell: Cell) -> Array:
    present = values.present()
    data = values.data[present]
    if values.kind is ColumnKind.CATEGORIES:
        data = np.array(values.labels, object)[data]
    if cell is Cell.TEXT:
        column = np.full(len(present), None, object)
    else:
        column = np.full(len(present), np.nan if cell is Cell.NUMBER else NO_WHOLE)
    if cell is Cell.TIME and present.any():
        whole, ticks = np.divmod(data, values.ticks_per_second)
        data = whole * MICROSECONDS + ticks * MICROSECONDS // values.ticks_per_second
    column[present] = data
    return column
