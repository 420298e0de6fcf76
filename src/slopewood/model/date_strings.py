"""The rules for dates that are written as strings, for Python, the command line and the exports.

A date is read from its runs of digits and any month name. Like the steps of `preprocessing`, the
arithmetic is NumPy code that also runs on symbols.
"""

from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.model.preprocessing import DAY, HOUR, Value
from slopewood.model.schema import UNKNOWN_ORDER, Column
from slopewood.model.text import Substrings

# These patterns mean the same to Python's `re` and to polars.
_MONTH = (
    r"(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_WEEKDAY = r"(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs?)?|Fri|Sat(?:ur)?|Sun)(?:day)?,? +"
_YEAR, _DAY, _TWO = r"[12][0-9]{3}", r"[0-3]?[0-9]", r"[0-9]{2}"
_NTH = rf"{_DAY}(?:st|nd|rd|th)?"
_WITH_DAY = (
    rf"{_YEAR}[-/.年] ?[01]?[0-9][-/.月] ?{_DAY}日?",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}",
    rf"[0-9][0-9]?[-/][0-9][0-9]?[-/]{_TWO}",
    rf"{_TWO}\.{_TWO}\.{_TWO}",
    rf"{_NTH}\.?[-/ ]?{_MONTH}[-/ ,.]*(?:{_YEAR}|{_TWO})",
    rf"{_MONTH}\.?[-/ ]+{_NTH},?[-/ ]{_YEAR}",
    rf"{_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}",
)
_WITHOUT_DAY = (
    rf"{_YEAR}[-/](?:0[1-9]|1[0-2])",
    rf"(?:0?[1-9]|1[0-2])/{_YEAR}",
    rf"{_MONTH}[-/ ]{_YEAR}",
)
_CLOCK = r"(?:[01]?[0-9]|2[0-3]):[0-5][0-9](?::[0-5][0-9](?:\.[0-9]{1,9})?)?(?: ?[APap][Mm])?"
_ZONE = r" ?(?:Z|UTC|GMT|[-+][01][0-9](?::?[0-5][0-9])?)"
DATE = (
    rf"^ *(?:(?:{_WEEKDAY})?(?:{'|'.join(_WITH_DAY)})(?:(?:T|,? +){_CLOCK}(?:{_ZONE})?)?"
    rf"|{'|'.join(_WITHOUT_DAY)}) *$"
)

N_RUNS = 9  # three for the day, four for the time and two for the zone
MARKS = ":.+-"
_COLON, _POINT, _PLUS, _MINUS = range(1, 5)
MONTHS = Substrings(
    ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
)
HALVES = Substrings(["am", "pm"])
_FIRST_SHORT_YEAR = 69  # two digits stand for 1969 to 2068, as in POSIX


class DigitRun(NamedTuple):
    """A run of digits. One that a string lacks has the value 0, the limit 1 and the mark 0."""

    value: Value
    limit: Value  # 10 to the power of the number of digits
    mark: Value  # the position in `MARKS` of the character before it, from 1; else 0


class DateOps(Protocol):
    """What a target supplies to read dates from strings."""

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Value:
        """As for a text feature."""

    def digit_runs(self, column: int) -> list[DigitRun]:
        """The first `N_RUNS` runs of digits in each string."""

    def stored(self, *values: Value) -> list[Value]:
        """Compute some values once, so that code which uses them often stays short."""


class DateParts(NamedTuple):
    """What some strings say."""

    year: Value  # as written, perhaps in two digits
    month: Value  # NaN if the string is no date, or if it needs an order that is not known
    day: Value
    seconds: Value  # whole ones since midnight; with a zone, that is midnight in UTC
    microseconds: Value
    has_offset: Value  # from UTC; 1 or 0


def _time_parts(runs: list[DigitRun], half: Value) -> tuple[Value, Value, Value]:
    hour, minute, second, fraction, *_ = runs
    hours = np.where(
        half > 0, np.where(hour.value == 12, 0, hour.value) + (half - 1) * 12, hour.value
    )
    seconds = hours * HOUR + minute.value * 60 + np.where(second.mark == _COLON, second.value, 0)
    has_offset: Value = 0
    for run, following in pairwise(runs[2:]):
        sign = np.where(run.mark == _PLUS, 1, np.where(run.mark == _MINUS, -1, 0))
        # An offset is written as hhmm, or as hh and perhaps :mm.
        as_one = run.value - np.floor(run.value / 100) * 40
        minutes = np.where(run.limit > 100, as_one, run.value * 60 + following.value)
        seconds, has_offset = seconds - sign * minutes * 60, has_offset + np.abs(sign)
    microseconds = np.floor(fraction.value * 1e6 / fraction.limit)
    return seconds, np.where(fraction.mark == _POINT, microseconds, 0), has_offset


def date_parts(ops: DateOps, column: int, order: str) -> DateParts:
    """Read a column of strings that match `DATE`. `order` says how to read one like 01/02/03."""
    runs = first, second, third, *_ = ops.digit_runs(column)
    name, half = ops.stored(
        ops.substring_sum(column, MONTHS, np.arange(1.0, 13.0)),
        ops.substring_sum(column, HALVES, np.arange(1.0, 3.0)),
    )
    is_named, is_year_first = name > 0, first.limit > 1000
    last_limit: Value = np.where(is_named, second.limit, third.limit)
    lacks_day = last_limit == 1
    last = np.where(is_named | lacks_day, second.value, third.value)
    unknown: tuple[Value, Value, Value] = 0, np.nan, 1
    year, month, day = unknown
    if order != UNKNOWN_ORDER:
        year, month, day = (runs[order.index(part)].value for part in "ymd")
    year = np.where(is_year_first, first.value, np.where(is_named | lacks_day, last, year))
    month = np.where(is_year_first, second.value, np.where(lacks_day, first.value, month))
    day = np.where(is_year_first, last, np.where(is_named, first.value, day))
    # A month's name takes the place of one run, so the time then begins one run earlier.
    pairs = [zip(runs[at - 1], runs[at], strict=True) for at in range(3, N_RUNS)]
    year, month, day, *time = ops.stored(
        year,
        np.where(is_named, name, month),
        np.where(lacks_day, 1, day),
        *(np.where(is_named, earlier, later) for pair in pairs for earlier, later in pair),
    )
    time_runs = [DigitRun(*time[at : at + 3]) for at in range(0, len(time), 3)]
    month = np.where((month < 1) | (month > 12) | (day < 1) | (day > 31), np.nan, month)
    return DateParts(*ops.stored(year, month, day, *_time_parts(time_runs, half)))


def days_since_1970(ops: DateOps, year: Value, month: Value, day: Value) -> Value:
    """Years are counted from March, so that a leap day comes last."""
    century = np.where(year > 99, 0, np.where(year < _FIRST_SHORT_YEAR, 2000, 1900))
    is_early = np.where(month < 3, 1, 0)
    year, month = ops.stored(year + century - is_early, month - 3 + is_early * 12)
    leap_days = np.floor(year / 4) - np.floor(year / 100) + np.floor(year / 400)
    return year * 365 + leap_days + np.floor((month * 153 + 2) / 5) + day - 719469


def encode_date_strings(ops: DateOps, index: int, column: Column) -> Value:
    """A column of strings as seconds from its origin."""
    year, month, day, seconds, microseconds, _ = date_parts(ops, index, column.date_order)
    whole = days_since_1970(ops, year, month, day) * DAY + seconds
    return (whole - column.origin) + microseconds / 1e6
