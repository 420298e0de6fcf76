"""Recognising a column of strings as dates, and reading it by the rules of `model.date_strings`."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.jit import kernel, signed
from slopewood.data.readers import ColumnValues
from slopewood.errors import DataError
from slopewood.model.date_strings import DATE, MARKS, N_RUNS, DigitRun, date_parts, days_since_1970
from slopewood.model.preprocessing import DAY, Value
from slopewood.model.schema import DATE_ORDERS, UNKNOWN_ORDER, Column, ColumnKind
from slopewood.model.text import Substrings, code_points_of, normalised

_MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "-", "?", "."])
_UNSURE_YEARS = (50, 69)  # Excel and POSIX put these in different centuries
_BATCH_STRINGS = 2**14
_ZERO, _NINE = map(ord, "09")
_MARK_CODES = tuple(map(ord, MARKS))
_is_date = re.compile(DATE).fullmatch


@kernel
def _find_digit_runs(code_points: Array, starts: Ints, runs: Floats) -> None:
    """Fill in `runs`, which is shaped (runs, the fields of `DigitRun`, strings)."""
    for text in range(len(starts) - 1):
        run, before = -1, 0
        for at in range(starts[text], starts[text + 1]):
            character = signed(code_points[at])
            if _ZERO <= character <= _NINE:
                if not _ZERO <= before <= _NINE:
                    run += 1
                    if run == N_RUNS:
                        break
                    for mark in range(len(_MARK_CODES)):
                        runs[run, 2, text] += (mark + 1) * (before == _MARK_CODES[mark])
                runs[run, 0, text] = runs[run, 0, text] * 10 + (character - _ZERO)
                runs[run, 1, text] *= 10
            before = character


class _Batch:
    """The `DateOps` for a list of strings."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts
        self._runs = np.zeros((N_RUNS, 3, len(texts)))
        self._runs[:, 1] = 1.0
        _find_digit_runs(*code_points_of(texts), self._runs)

    def digit_runs(self, column: int) -> list[DigitRun]:
        return [DigitRun(*run) for run in self._runs]

    @cached_property
    def _normalised(self) -> list[str]:
        has_words = re.search("[A-SU-Ya-z]", "".join(self._texts))  # ISO dates have only T and Z
        return [*map(normalised, self._texts)] if has_words else []

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Value:
        return substrings.sums(self._normalised, weights) if self._normalised else 0.0

    def stored(self, *values: Value) -> list[Value]:
        return [*values]

    def read(self, order: str) -> tuple[Ints, Array, Array, Array]:
        year, month, day, seconds, microseconds, has_offset = date_parts(self, 0, order)
        days = days_since_1970(self, year, month, day)
        next_month = days_since_1970(self, year, month + 1, 1)
        is_valid = days < next_month
        first, second, third = self._runs[:3]
        if order == "mdy":  # no country writes the month first with points
            is_valid &= (second[2] != MARKS.index(".") + 1) | (first[1] > 1000)
        if order == "ymd":
            is_valid &= (self.read(UNKNOWN_ORDER)[1]) | (first[1] * second[1] * third[1] == 1e6)
        whole = np.where(is_valid, days * DAY + seconds, 0).astype(np.int64)
        is_utc = np.array(
            [text.rstrip().endswith(("Z", "UTC", "GMT")) for text in self._texts], bool
        )
        is_unsure = (_UNSURE_YEARS[0] <= year) & (year < _UNSURE_YEARS[1])
        ticks = whole * 10**6 + microseconds.astype(np.int64)
        return ticks, is_valid, (has_offset > 0) | is_utc, is_unsure


class ParsedDates:
    """Strings that match `DATE`, read in one order of day, month and year.

    Attributes
    ----------
    ticks : array
        Microseconds since 1970.
    is_valid, is_zoned, is_century_unsure : arrays
        Whether each string is a real date in that order, has a time zone, and has a year of two
        digits that programs disagree on.
    """

    def __init__(self, texts: Sequence[str], order: str) -> None:
        starts = range(0, max(len(texts), 1), _BATCH_STRINGS)
        parts = [_Batch(texts[start : start + _BATCH_STRINGS]).read(order) for start in starts]
        self.ticks, self.is_valid, self.is_zoned, self.is_century_unsure = map(
            np.concatenate, zip(*parts, strict=True)
        )


def count_invalid(texts: Sequence[str]) -> Ints:
    """For each of `DATE_ORDERS`, how many of some strings are not dates in that order."""
    return np.array(
        [np.count_nonzero(~ParsedDates(texts, order).is_valid) for order in DATE_ORDERS]
    )


def _written_labels(values: ColumnValues) -> tuple[Array, list[str]]:
    """Which labels stand for a value rather than for a missing one, and those labels."""
    texts = [*map(str, values.labels)]
    is_written = [len(text) > 5 or text.strip().lower() not in _MISSING for text in texts]
    return np.array(is_written, bool), [
        t for t, kept in zip(texts, is_written, strict=True) if kept
    ]


def _may_be_date(label: object) -> bool:
    return bool(_is_date(str(label))) or str(label).strip().lower() in _MISSING


def recognise(values: ColumnValues, comm: Communicator) -> tuple[ColumnValues, str] | None:
    """A column of strings as dates and their order, if there is just one way to read them all."""
    is_other = values.is_declared or not all(map(_may_be_date, values.labels))
    if comm.allreduce_any(is_other):
        return None
    is_written, texts = _written_labels(values)
    order, parsed = UNKNOWN_ORDER, ParsedDates(texts, UNKNOWN_ORDER)
    if comm.allreduce_any(not parsed.is_valid.all()):
        possible = np.flatnonzero(comm.allreduce_sum(count_invalid(texts)) == 0)
        if len(possible) != 1:
            return None
        order = DATE_ORDERS[possible[0]]
        parsed = ParsedDates(texts, order)
    n_dates, n_zoned, n_unsure = comm.allreduce_sums(
        len(texts), parsed.is_zoned.sum(), parsed.is_century_unsure.sum()
    )
    if not n_dates or n_unsure or 0 < n_zoned < n_dates:
        return None
    kind = ColumnKind.ZONED_DATES if n_zoned else ColumnKind.DATES
    return _by_row(values, is_written, parsed, kind), order


def _by_row(
    values: ColumnValues, is_written: Array, parsed: ParsedDates, kind: ColumnKind
) -> ColumnValues:
    is_written = np.append(is_written, False)  # for the code -1
    ticks = np.zeros(len(is_written), np.int64)
    ticks[is_written] = parsed.ticks
    return ColumnValues(kind, ticks[values.data], ~is_written[values.data], 10**6)


def read_dates(values: ColumnValues, column: Column, name: str) -> ColumnValues:
    """Strings as the dates of a column that training had as strings."""
    is_written, texts = _written_labels(values)
    matches = np.array([_is_date(text) is not None for text in texts], bool)
    parsed = ParsedDates(np.where(matches, np.array(texts, object), "").tolist(), column.date_order)
    is_zoned = column.kind is ColumnKind.ZONED_DATES
    order = "" if column.date_order == UNKNOWN_ORDER else f" in the order {column.date_order}"
    problems = {
        f"is not a date{order or ' with the year first or a named month'}": ~parsed.is_valid,
        "could be in either century": parsed.is_century_unsure,
        f"{'lacks' if is_zoned else 'has'} a time zone": parsed.is_zoned != is_zoned,
    }
    for problem, is_bad in problems.items():
        if is_bad.any() and (is_bad := np.isin(values.data, is_written.nonzero()[0][is_bad])).any():
            row = is_bad.argmax()
            raise DataError.of(
                "column {column} held {} in training, but {!r:.60} in row {row} {}.",
                column.kind,
                values.labels[values.data[row]],
                problem,
                column=name,
                row=row,
            )
    return _by_row(values, is_written, parsed, column.kind)
