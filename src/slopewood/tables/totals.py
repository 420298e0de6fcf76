"""Refuse rows that are not data: totals, subtotals and a first row of units."""

from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from shlex import quote

import numpy as np
import polars as pl

from slopewood._runtime.arrays import Array, Floats
from slopewood.errors import UsageError
from slopewood.tables.cells import Batch, Cells, skip_rows, take_as_missing
from slopewood.tables.numbers import is_number, tidy_numbers
from slopewood.tables.options import AmbiguityError, Choice, Reading

# "Total" may be a brand or part of a title, so its position or its numbers must confirm it.
_TOTAL = "totals?|totaal|totale|totalt|sum|suma|summa|summe|gesamt|ergebnis|合計|合计|итого?"
_SUBTOTAL = (
    "(?:sub|grand|sous)[- ]?total[se]?|subtotaal|eindtotaal|total g[ée]n[ée]ral|zwischensumme"
    "|teilergebnis|gesamtergebnis|gesamtsumme|小計|小计|総計|总计"
)
_MEAN = "average|mean|mittelwert|durchschnitt|moyenne|promedio"
_LABEL = rf"(?i)^\s*(?:{_TOTAL}|{_SUBTOTAL})(?:[\s:]|$)|\s(?:{_TOTAL}|{_SUBTOTAL})[\s:]*$"
_SURE_LABEL = rf"(?i)^\s*(?:{_SUBTOTAL})[\s:]*$"
_LAST_LABEL = rf"(?i)^\s*(?:{_TOTAL}|{_SUBTOTAL}|{_MEAN})[\s:]*$"
_MAX_COLUMNS = 20
_MAX_ROWS = 50
_MAX_SEARCHED_ROWS = 50_000
# Fewer numbers could add up to the next by chance.
_MIN_TERMS = 8
_MIN_LABELLED_TERMS = 4
_TOLERANCE = 1e-6
_LABELLED_TOLERANCE = 1e-3  # a spreadsheet saves its numbers rounded, as it shows them


def _refuse(reasons: dict[int, str]) -> UsageError:
    rows = sorted(reasons)[:_MAX_ROWS]
    flags = " ".join(f"--skip-row {row}" for row in rows)
    return AmbiguityError(
        f"row {rows[0]} looks like totals: {reasons[rows[0]]}",
        f". Delete such rows or pass {flags}; if they are data, pass --keep-totals.",
        [skip_rows(rows), Choice("Keep such rows as data", "keep_totals", True)],
    )


def _is_close(sums: Floats, values: Floats, tolerance: float = _TOLERANCE) -> Array:
    return (np.abs(sums - values) <= tolerance * np.abs(values)) & (values != 0)


def _finite(columns: list[pl.Series]) -> Floats:
    """As (columns, rows), with 0 for each gap."""
    return np.nan_to_num(np.array([column.to_numpy() for column in columns]), posinf=0, neginf=0)


def _count_terms(numbers: Floats) -> int:
    """How many numbers right above the last row add up to it, in half its columns or more."""
    last, upwards = numbers[:, -1:], numbers[:, -2::-1]
    is_sum = _is_close(upwards.cumsum(axis=1), last, _LABELLED_TOLERANCE)
    n_terms = (upwards != 0).cumsum(axis=1)
    is_sum &= n_terms > 1
    is_run = 2 * is_sum.sum(axis=0) >= np.count_nonzero(last)
    return int((n_terms * is_sum).sum(axis=0)[is_run].max(initial=0))


def _labelled_sums(labels: pl.Series, columns: list[pl.Series]) -> list[int]:
    """Among the rows with a label such as "North Total", those that are sums."""
    indices = labels.is_not_null().arg_true().head(_MAX_ROWS).to_list()
    numbers = _finite([column[: indices[-1] + 1] for column in columns])
    starts = [0, *(index + 1 for index in indices)]
    n_terms = {
        index: _count_terms(numbers[:, start : index + 1])
        for start, index in zip(starts, indices, strict=False)
    }
    found = [index for index in indices if n_terms[index]]
    is_pattern = 2 * len(found) >= len(indices) and sum(n_terms.values()) >= _MIN_LABELLED_TERMS
    return found if is_pattern else []


def _first_sum(numbers: Floats) -> int | None:
    """The first row in which most numbers, and at least two, are the sums of all above."""
    is_sum = _is_close(numbers.cumsum(axis=1) - numbers, numbers)
    needed = np.maximum(np.count_nonzero(numbers, axis=0) // 2 + 1, 2)
    for index in np.flatnonzero(is_sum.sum(axis=0) >= needed)[:_MAX_ROWS]:
        above, row = numbers[:, :index], numbers[:, index]
        summed = is_sum[:, index] & (np.count_nonzero(above, axis=1) >= _MIN_TERMS)
        # Small integers of both signs often equal the sum above by chance. A real total is also
        # larger than every number above it.
        is_largest = (np.abs(row) > np.abs(above).max(axis=1, initial=0))[summed].any()
        if is_largest and summed.sum() >= needed[index]:
            return int(index)
    return None


def _unlabelled_sums(numbers: Floats, starts: list[int]) -> Iterator[int]:
    """The rows that sum up those since a start, or since another such row."""
    for start in starts:
        while (index := _first_sum(numbers[:, start:])) is not None:
            yield start + index
            start += index + 1


class TotalsCheck:
    """Refuses the totals in one file's batches. A model's `categories` are never labels."""

    def __init__(self, reading: Reading, categories: Collection[object] = ()) -> None:
        self._reading = reading
        self._categories = categories
        self._sums: dict[str, float] = {}
        self._n_terms: dict[str, int] = {}

    def check_last_label(self, last: Batch) -> None:
        """Refuse a last row that begins with "Total", before the word is taken for a bad number."""
        column = next((column for column in last.frame if column[-1] is not None), None)
        if self._reading.keep_totals or last.frame.height < 2 or column is None:
            return
        is_label = column.tail(1).str.contains(_LAST_LABEL).all()
        if is_label and column[-1] not in self._categories and (column == column[-1]).sum() == 1:
            raise _refuse({last.rows[-1]: f"it begins with {column[-1]!r}"})

    def check(self, text: list[pl.Series], read: Batch, is_last: bool) -> None:
        """Check a batch that has been read. `text` has the cells of its other columns."""
        if self._reading.keep_totals:
            return
        columns = [
            *islice((column for column in read.frame if column.dtype.is_float()), _MAX_COLUMNS)
        ]
        reasons: dict[int, str] = {}
        # Version 1 models only had the last row checked, and must keep accepting their files.
        if not self._reading.trained.is_version_1:
            with np.errstate(all="ignore"):
                reasons = self._find_subtotals(text, columns, read.rows)
        self._add(columns)
        if is_last and (summed := self._summed_in_last_row(columns)):
            reasons.setdefault(read.rows[-1], f"its {summed!r} is the sum of the rows above")
        if reasons:
            raise _refuse(reasons)

    def _find_subtotals(
        self, text: list[pl.Series], columns: list[pl.Series], rows: pl.Series
    ) -> dict[int, str]:
        reasons: dict[int, str] = {}
        known: set[int] = set()
        for cells in text:
            if not (is_label := cells.str.contains(_LABEL)).any():
                continue
            categories = [
                cell for cell in cells.filter(is_label).unique() if cell in self._categories
            ]
            known.update(cells.is_in(categories).arg_true())
            labels = cells.set((~is_label | cells.is_in(categories)).fill_null(False), None)
            found = labels.str.contains(_SURE_LABEL).arg_true().head(_MAX_ROWS).to_list()
            found += _labelled_sums(labels, columns) if columns and labels.count() else []
            reasons |= {rows[index]: f"it is labelled {cells[index]!r:.60}" for index in found}
        # Without a label, a subtotal shows in the first batch: it sums the rows from the top.
        if columns and not self._sums:
            starts = np.searchsorted(rows.to_numpy(), [0, *self._reading.skip_row][:_MAX_ROWS])
            numbers = _finite([column[:_MAX_SEARCHED_ROWS] for column in columns])
            for index in islice(_unlabelled_sums(numbers, starts.tolist()), _MAX_ROWS):
                if index not in known:
                    reasons.setdefault(rows[index], "its numbers are the sums of the rows above")
        return reasons

    def _add(self, columns: list[pl.Series]) -> None:
        for column in columns:
            total = float(column.sum())
            total = float(column.fill_nan(None).sum()) if np.isnan(total) else total
            self._sums[column.name] = self._sums.get(column.name, 0.0) + total
            if (n_terms := self._n_terms.get(column.name, 0)) <= _MIN_TERMS:
                self._n_terms[column.name] = n_terms + int((column != 0).sum())

    def _summed_in_last_row(self, columns: list[pl.Series]) -> str | None:
        """A column that is summed in the last row, already added, if most of them are."""
        filled = {column.name: column[-1] for column in columns if column[-1]}
        summed = [
            name
            for name, value in filled.items()
            if self._n_terms[name] > _MIN_TERMS
            and np.isfinite(value)
            and _is_close(np.array(self._sums[name]), 2 * value)
        ]
        return summed[0] if 2 * len(summed) > len(filled) else None


def check_units_row(
    first: Batch, names: Sequence[str], used: Collection[int], reading: Reading
) -> None:
    """Refuse a row that is blank in the `used` columns, and has a word above others' numbers.

    A word in a column that is used is refused when that column is read.
    """
    top = tidy_numbers(pl.Series(first.frame.row(0), dtype=pl.String), reading)
    if top.gather([*used]).count():
        return
    for position in (~is_number(top)).arg_true():
        column = first.frame.to_series(position).alias("")
        below = tidy_numbers(column[1:], reading).drop_nulls()
        if len(below) and is_number(below).all():
            row, word = first.rows[0], column[0].strip()
            raise Cells(names[position], column, first.rows).ambiguity(
                "looks like a unit, in a row with no inputs",
                f". Pass --skip-row {row}, or --missing {quote(word)} if the row is data.",
                [skip_rows([row]), take_as_missing(word)],
            )
