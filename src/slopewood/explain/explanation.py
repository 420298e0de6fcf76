"""The result of `explain`, and the limit on its size."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.errors import DataError, ParameterError
from slopewood.model.inspect import number_text, plain_value, value_text
from slopewood.model.model import Link
from slopewood.model.preprocessing import text_norm
from slopewood.model.schema import ColumnKind, DerivedFeature, Operation, Schema, find_column
from slopewood.model.text import normalised

ROW_FIELDS = ("values", "base", "interactions", "data", "texts")  # those with an entry for each row
_SHOWN_COLUMNS = 10
_SHOWN_CHARACTERS = 40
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
    texts : array of shape (n_rows, n_text_columns)
        The cells of the columns that the model reads as text.
    """

    values: Floats
    base: Floats
    interactions: Floats | None
    output_names: list[str]
    columns: Ints
    data: Floats
    texts: Array
    schema: Schema
    link: Link

    @cached_property
    def feature_names(self) -> list[str]:
        """The columns' names."""
        return [*map(self.schema.name, self.columns.tolist())]

    @cached_property
    def reasons(self) -> Ints:
        """The positions of the columns that are reasons: all but an exposure, which only scales."""
        exposure = self.schema.exposure
        return np.flatnonzero(self.columns != (-1 if exposure is None else exposure))

    def cell_text(self, row: int, column: int, digits: int = 6) -> str:
        """One of the explained cells, formatted for reading."""
        index = int(self.columns[column])
        if index in self.schema.text_columns:
            text = self.texts[row, self.schema.text_columns.index(index)]
            if text is not None:
                return text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)
        return value_text(self.schema.column(index), self.data[row, column], digits)

    def words(
        self, row: int, column: str | int | None = None, output: str | int = 0
    ) -> dict[str, float]:
        """What each word of a row adds to its text score, largest in size first.

        A text score is a linear estimate of the target, or of a class's probability, from the text
        alone. The trees turn it into the column's SHAP value.

        Parameters
        ----------
        row : int
            The position of an explained row.
        column : str or int, optional
            One of the text columns. By default, the words of all are listed together.
        output : str or int, default=0
            With several classes or targets, one of `output_names` or its position.
        """
        schema, names = self.schema, self.output_names
        index = None if column is None else find_column(schema, column, "column")
        if not schema.text_columns or index not in (None, *schema.text_columns):
            listed = ", ".join(repr(schema.name(j)) for j in schema.text_columns) or "none"
            raise ParameterError(
                f"words needs a column that is read as text; the model has {listed}."
            )
        if output not in (*names, *range(len(names))):
            raise ParameterError.of(
                "{output} must be one of {}, or its position; got {!r}.", names, output
            )
        statistic = names.index(output) if isinstance(output, str) else output
        totals: dict[str, float] = defaultdict(float)
        for feature in schema.derived:
            is_wanted = feature.statistic == statistic and index in (None, feature.sources[0])
            if feature.operation is Operation.TEXT_SCORE and is_wanted:
                text = self.texts[row, schema.text_columns.index(feature.sources[0])]
                for word, amount in _word_contributions(feature, text or "").items():
                    totals[word] += amount
        return dict(sorted(totals.items(), key=lambda item: -abs(item[1])))

    def importance(self) -> dict[str, float]:
        """Each column's mean absolute SHAP value, summed over outputs, largest first.

        An exposure is left out.
        """
        sizes = np.abs(np.atleast_3d(self.values)).sum(axis=(0, 2)) / max(len(self.values), 1)
        return ranked([self.feature_names[j] for j in self.reasons], sizes[self.reasons])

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


def _word_contributions(feature: DerivedFeature, text: str) -> dict[str, float]:
    """A text score's terms by word. A pair of words shares its weight equally."""
    text = normalised(text)
    totals: dict[str, float] = defaultdict(float)
    for position in next(feature.substrings.find_in([text]))[0].tolist():
        substring = feature.substrings[position]
        at = text.index(substring)
        start, stop = text.rindex(" ", 0, at + 1), text.index(" ", at + len(substring) - 1)
        for word in (words := text[start + 1 : stop].split(" ")):
            totals[word] += float(feature.values[position] / len(words) / text_norm(len(text)))
    return totals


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
