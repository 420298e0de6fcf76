"""Columns that a parameter names."""

import difflib
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from slopewood.errors import ParameterError
from slopewood.model.schema import Kind, Schema


def find_column(schema: Schema, reference: Any, parameter: str, is_ordered: bool = False) -> int:
    """The position of a column given by name or position. Categories are not `is_ordered`."""
    names = schema.names or ()
    if not isinstance(reference, bool) and str(reference) in names:
        position = names.index(str(reference))
    elif (
        isinstance(reference, Integral)
        and not isinstance(reference, bool)
        and 0 <= int(reference) < schema.n_columns
    ):
        position = int(reference)
    else:
        close = difflib.get_close_matches(str(reference), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        if not names:
            hint = f" Its columns have no names; give a position below {schema.n_columns}."
        raise ParameterError(f"{parameter} names {reference!r}, which is not a column of X.{hint}")
    if is_ordered and schema.column(position).kind is Kind.CATEGORIES:
        raise ParameterError(
            f"{parameter} names {schema.name(position)!r}, which holds categories, not numbers."
        )
    return position


def find_columns(
    schema: Schema, references: Any, parameter: str, is_ordered: bool = False
) -> list[int]:
    """The distinct positions of one column or several, none of which is an offset or exposure."""
    is_single = isinstance(references, str) or not isinstance(references, Iterable)
    listed = [] if references is None else [references] if is_single else references
    found = sorted({find_column(schema, own, parameter, is_ordered) for own in listed})
    for position in found:
        if position in (schema.offset, schema.exposure):
            raise ParameterError(
                f"{parameter} names {schema.name(position)!r}, which is the offset or exposure."
            )
    return found


def by_column(schema: Schema, given: Any, parameter: str) -> dict[int, Any]:
    """Values by position, from a dict or series by column, or a list with one for each."""
    if isinstance(given, Mapping) or (is_labelled(given) and schema.names):
        return {find_column(schema, key, parameter): value for key, value in given.items()}
    if given is not None and len(given) != schema.n_columns:
        raise ParameterError(
            f"{parameter} must be a dict, or list a value for each of the {schema.n_columns} "
            f"columns; got {len(given)}."
        )
    return dict(enumerate(() if given is None else given))


def is_labelled(given: Any) -> bool:
    """A pandas series that is labelled by text is no list: its order need not be the table's."""
    return hasattr(given, "items") and all(isinstance(key, str) for key, _ in given.items())
