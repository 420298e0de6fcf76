"""The result of `explain`, and the limit on its size."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood.errors import DataError
from slopewood.model.inspect import number_text, plain_value, value_text
from slopewood.model.model import Link
from slopewood.model.schema import ColumnKind, Schema

ROW_FIELDS = ("values", "base", "interactions", "data")  # those with an entry for each row
_SHOWN_COLUMNS = 10
_MAX_RESULT_BYTES = 2**33


@dataclass(frozen=True, eq=False)
class Explanation:
    """SHAP values: each column's contribution to each row's raw score.

    `values.sum(axis=1) + base` equals `predict_margin`.

    Attributes
    ----------
    values : array of shape (n_rows, n_columns) or (n_rows, n_columns, n_outputs)
        The SHAP values.
    base : array of shape (n_rows,) or (n_rows, n_outputs)
        The expected raw score when no column is known. It differs between rows only if they have
        a `start_margin`.
    interactions : array of shape (n_rows, n_columns, n_columns), or with a last axis of outputs
        SHAP interaction values, or None if they were not asked for. Each row's matrix is
        symmetric, and sums to `values` along either axis.
    output_names : list of str
        The classes, quantile levels or positions of the outputs.
    columns : array of shape (n_columns,)
        Each column's position in the training table.
    data : array of shape (n_rows, n_columns)
        The encoded rows: categories as codes, and dates as seconds from an origin.
    """

    values: Floats
    base: Floats
    interactions: Floats | None
    output_names: list[str]
    columns: Ints
    data: Floats
    schema: Schema
    link: Link

    @cached_property
    def feature_names(self) -> list[str]:
        """The columns' names."""
        return [*map(self.schema.name, self.columns.tolist())]

    def cell_text(self, row: int, column: int, digits: int = 6) -> str:
        """One of the explained cells, formatted for reading."""
        described = self.schema.column(int(self.columns[column]))
        return value_text(described, self.data[row, column], digits)

    def importance(self) -> dict[str, float]:
        """Each column's mean absolute SHAP value, summed over outputs, largest first."""
        # A row with an exposure of 0 has a raw score of minus infinity.
        sizes = np.abs(np.atleast_3d(self.values))
        sizes = sizes.sum(axis=(0, 2), where=np.isfinite(sizes)) / max(len(sizes), 1)
        return ranked(self.feature_names, sizes)

    def to_shap(self) -> Any:
        """Convert to a `shap.Explanation`, for the plots of the shap package."""
        import shap

        data = self.data.copy()
        shown = self.data.astype(object)
        for position, index in enumerate(self.columns.tolist()):
            if index in self.schema.encoded:
                column = self.schema.column(index)
                numbers, inverse = np.unique(data[:, position], return_inverse=True)
                as_shown = plain_value if column.kind is ColumnKind.NUMBERS else value_text
                shown[:, position] = np.array([as_shown(column, x) for x in numbers], object)[
                    inverse
                ]
                data[:, position] += column.origin
        return shap.Explanation(
            self.values,
            self.base,
            data,
            shown if self.schema.encoded else None,
            feature_names=self.feature_names,
            output_names=self.output_names if self.values.ndim == 3 else None,
        )

    def __repr__(self) -> str:
        shown = list(self.importance().items())[:_SHOWN_COLUMNS]
        width = max((len(name) for name, _ in shown), default=0)
        lines = [f"  {name:<{width}}  {number_text(size, 4)}" for name, size in shown]
        title = f"Explanation with values of shape {self.values.shape}. Largest mean sizes:"
        return "\n".join([title, *lines])


def ranked(names: list[str], amounts: Floats) -> dict[str, float]:
    """Amounts by name, largest first."""
    order = np.argsort(-amounts, kind="stable").tolist()
    return {names[index]: float(amounts[index]) for index in order}


def check_size(shape: tuple[int, ...], what: str) -> None:
    """Refuse a result that would fill the memory."""
    if (n_bytes := 8 * math.prod(shape)) > _MAX_RESULT_BYTES:
        raise DataError.of(
            "{} of shape {} would take {:,.0f} GiB; the limit is {} GiB. Pass fewer rows, or "
            "used_only=True.",
            what,
            shape,
            n_bytes / 2**30,
            _MAX_RESULT_BYTES >> 30,
        )


def new_result(shape: tuple[int, ...], what: str) -> Floats:
    """An array of zeros, if it is within the limit on size."""
    check_size(shape, what)
    return np.zeros(shape)
