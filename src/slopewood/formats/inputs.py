"""The raw columns that an ONNX, SQL or C export takes, and what running any export returns."""

from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.data.readers import ColumnValues
from slopewood.data.table import Table
from slopewood.errors import ModelFileError
from slopewood.model.date_strings import HALVES, MONTHS, encode_date_strings
from slopewood.model.model import Model
from slopewood.model.preprocessing import MAX_EXACT_INTEGER, Transform, Value, encode_column
from slopewood.model.schema import ColumnKind, Label, Schema
from slopewood.model.text import replacements

MISSING_INTEGER = -(2**63)  # also a missing time; it is NumPy's NaT
_TIMES = (ColumnKind.DATES, ColumnKind.ZONED_DATES, ColumnKind.DURATIONS)


class CellType(Enum):
    """The type in which an export takes a column."""

    NUMBER = "a number"
    TEXT = "text"
    INTEGER = "a whole number"  # too large for a float64 to tell from its neighbours
    TIME = "microseconds"  # since 1970 in UTC, or of a duration

    @property
    def ticks_per_unit(self) -> int:
        """How many of an integer cell's units make 1 of the encoded column."""
        return 10**6 if self is CellType.TIME else 1


class Outputs(NamedTuple):
    """What running an export gave, each of shape (rows, outputs)."""

    margins: Array
    linked: Array | None = None  # a regressor's predictions, or probabilities
    labels: Array | None = None
    caveat: str = ""  # a known reason why the other runtime may differ on this table


def cannot_hold(where: str, what: str, column: str = "") -> ModelFileError:
    """The error for a model that has no exact form in a format. `what` may be a `column`'s."""
    if column:
        return ModelFileError.of("{} cannot hold column {column}, {}.", where, what, column=column)
    return ModelFileError(f"{where} cannot hold {what}.")


def cell_type(schema: Schema, index: int) -> CellType:
    """The type in which an export takes one of the table's columns."""
    column = schema.column(index)
    if column.kind in _TIMES:
        return CellType.TEXT if column.date_order else CellType.TIME
    texts = [isinstance(label, str) for label in column.categories]
    if column.kind is ColumnKind.CATEGORIES and column.is_text and all(texts):
        return CellType.TEXT
    if any(texts):
        raise cannot_hold("an export", "whose categories mix text and numbers", schema.name(index))
    integers = [label for label in (column.origin, *column.categories) if type(label) is int]
    if not all(MISSING_INTEGER < integer < 2**63 for integer in integers):
        raise cannot_hold("an export", "which needs over 63 bits", schema.name(index))
    is_large = column.origin or max(map(abs, integers)) > MAX_EXACT_INTEGER
    return CellType.INTEGER if is_large else CellType.NUMBER


def encode_input(ops: Any, schema: Schema, index: int) -> Value:
    """An export's raw column as numbers. It takes dates as strings if training had them so."""
    column = schema.column(index)
    return (encode_date_strings if column.date_order else encode_column)(ops, index, column)


def string_columns(model: Model) -> list[int]:
    """The columns whose strings an export must look into: text and dates."""
    schema = model.schema
    return [
        j for j in used_columns(model) if j in schema.text_columns or schema.column(j).date_order
    ]


def replacements_of(schema: Schema) -> dict[str, str]:
    """The characters that an export must replace to normalise its strings."""
    substrings = (substring for feature in schema.derived for substring in feature.substrings)
    return replacements([*MONTHS, *HALVES, *substrings])


def refuse_zero_bytes(where: str, texts: list[Label]) -> None:
    """C and the databases end a string at its first zero."""
    for text in texts:
        if isinstance(text, str) and "\0" in text:
            raise cannot_hold(where, f"the zero character in {text!r}")


def used_columns(model: Model) -> list[int]:
    """The table's columns on which predictions depend."""
    schema = model.schema
    sources = {source for j in model.ensemble.used_features() for source in schema.sources(j)}
    return sorted(sources.union(schema.offset_columns))


def used_derived(model: Model) -> dict[int, Transform]:
    """The derived features that the trees read, by their index."""
    schema = model.schema
    return {
        index: Transform.of(schema.derived[index - schema.n_columns], schema)
        for index in model.ensemble.used_features()
        if index >= schema.n_columns
    }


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
        cell = cell_type(table.schema, index)
        column = table.schema.column(index)
        if cell is CellType.NUMBER and column.kind is not ColumnKind.CATEGORIES:
            yield table.column(index).astype(np.float64)
        elif column.date_order and table.values(index).kind in _TIMES:
            zone: Any = "UTC" if column.kind is ColumnKind.ZONED_DATES else "naive"
            times = _raw_column(table.values(index), CellType.TIME).astype("M8[us]")
            yield np.datetime_as_string(times, timezone=zone).astype(object)
        elif (
            column.kind is ColumnKind.CATEGORIES
            and not column.categories
            and index not in table.schema.text_columns
        ):
            # Such a column takes values of any type, and only their presence counts.
            unseen, missing = ("unseen", None) if cell is CellType.TEXT else (0.0, np.nan)
            yield np.array([missing, unseen])[table.present(index).astype(int)]
        else:
            yield _raw_column(table.values(index), cell)


def _raw_column(values: ColumnValues, cell: CellType) -> Array:
    present = values.present()
    data = values.data[present]
    if values.kind is ColumnKind.CATEGORIES:
        data = np.array(values.labels, object)[data]
    if cell is CellType.TEXT:
        column = np.full(len(present), None, object)
    else:
        column = np.full(len(present), np.nan if cell is CellType.NUMBER else MISSING_INTEGER)
    if cell is CellType.TIME and present.any():
        whole, ticks = np.divmod(data, values.ticks_per_second)
        data = whole * cell.ticks_per_unit + ticks * cell.ticks_per_unit // values.ticks_per_second
    column[present] = data
    return column
