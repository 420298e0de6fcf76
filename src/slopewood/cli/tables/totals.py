"""A last row that sums up the others, and is no example."""

import math
from collections import Counter
from collections.abc import Collection
from itertools import islice

import polars as pl

from slopewood.cli.mistakes import Mistake
from slopewood.cli.tables.cells import Batch, present

_LABEL = r"^\s*(?i:(?:grand |sub)?totals?|sum|summe|gesamt|totaal|totale|合計|合计|итого):?\s*$"
_MOST_COLUMNS = 20
_LEAST_TERMS = 8  # fewer numbers could add up to the next by chance


def _refuse(row: int, sign: str) -> Mistake:
    return Mistake(f"row {row} looks like totals: {sign}. Delete it, or pass --skip-row {row}.")


def check_label(last: Batch, categories: Collection[object]) -> None:
    """Refuse a last row that begins with "Total", unless that is a category like any other."""
    if last.frame.height < 2:
        return
    column = next((column for column in last.frame if column[-1] is not None), None)
    if column is None or column.dtype != pl.String or not column.tail(1).str.contains(_LABEL).all():
        return
    if column[-1] not in categories and (column == column[-1]).sum() == 1:
        raise _refuse(last.rows[-1], f"it begins with {column[-1]!r}")


class Sums:
    """Running sums of a table's first numeric columns."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = {}
        self._n_terms: Counter[str] = Counter()

    def add(self, frame: pl.DataFrame) -> None:
        """Count a batch in."""
        for column in islice((own for own in frame if own.dtype.is_float()), _MOST_COLUMNS):
            total = column.sum()
            total = column.filter(present(column)).sum() if math.isnan(total) else total
            self._sums[column.name] = self._sums.get(column.name, 0.0) + float(total)
            if self._n_terms[column.name] <= _LEAST_TERMS:
                self._n_terms[column.name] += int((column != 0).sum())

    def check(self, last: pl.DataFrame, row: int) -> None:
        """Refuse a last row, already added, in which most numbers are the sum of those above."""
        filled = {name: last[name][-1] for name in self._sums if last[name][-1]}
        summed = [
            name
            for name, value in filled.items()
            if self._n_terms[name] > _LEAST_TERMS
            and math.isfinite(value)
            and math.isclose(2 * value, self._sums[name], rel_tol=1e-6)
        ]
        if summed and 2 * len(summed) > len(filled):
            raise _refuse(row, f"its {summed[0]!r} is the sum of the rows above")
