"""Read dates by the library's rules, settle their order of day and month, and read durations."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from slopewood._runtime.arrays import Array
from slopewood.data.dates import ParsedDates, count_invalid
from slopewood.errors import UsageError
from slopewood.model.date_strings import DATE
from slopewood.model.schema import DATE_ORDERS, UNKNOWN_ORDER
from slopewood.tables.cells import Cells, tidy
from slopewood.tables.options import Assumption, Choice, Reading

DURATION = r"^(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([APap])[Mm])?$"
_ORDER_NAMES = {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year, month, day"}
# polars reads a whole column of one of these ten times as fast, and to the same result.
_ISO_FORMATS = {
    r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}$": "%Y-%m-%d",
    r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2} [0-9:]{6}[0-5][0-9](\.[0-9]+)?$": "%Y-%m-%d %H:%M:%S%.f",
    r"^[12][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9:]{6}[0-5][0-9](\.[0-9]+)?$": "%Y-%m-%dT%H:%M:%S%.f",
}
_DIGITS_ONLY = r"^([12][0-9]{3})([01][0-9])([0-3][0-9])\b"  # a date only where a model expects one


def _possible_orders(plain: pl.Series) -> list[str]:
    """The orders of day, month and year that the most cells such as 01/02/03 allow."""
    dates = plain.filter(plain.str.contains(DATE)).unique().to_list()
    counts = count_invalid(dates) if dates else np.zeros(len(DATE_ORDERS))
    return [order for order, n in zip(DATE_ORDERS, counts, strict=True) if n == counts.min()]


def usual_order(sample: pl.Series, given: str | None) -> str | None:
    """The order for a column that does not show one itself: the flag's, or the other columns'."""
    if given is not None and given not in DATE_ORDERS:
        raise UsageError(f"--dates must be dmy, mdy or ymd; got {given!r}.")
    orders = _possible_orders(sample)
    return given or (orders[0] if len(orders) == 1 else None)


class DateParser:
    """Reads one column's batches, which may mix spellings but not orders of day and month."""

    def __init__(
        self, reading: Reading, usual: str | None, notes: list[str], flags: Sequence[str] = ()
    ) -> None:
        self._reading = reading
        self._usual = usual
        self._notes = notes
        self._flags = flags
        self.order = reading.dates
        self._is_zoned: bool | None = None

    def __call__(self, cells: Cells) -> pl.Series:
        text = cells.values
        first = text.drop_nulls().first()
        for shape, spelling in _ISO_FORMATS.items() if first and not self._is_zoned else ():
            if re.match(shape, str(first)) and text.str.contains(shape).all():
                times = text.str.to_datetime(spelling, time_unit="us", strict=False)
                if times.null_count() == text.null_count():
                    self._is_zoned = False
                    return times
        is_first = text.is_first_distinct()
        distinct = cells.where(is_first)
        plain = tidy(distinct.values, self._reading).str.replace(_DIGITS_ONLY, "$1-$2-$3")
        written = distinct.where(plain.is_not_null())
        ticks: Any = self._parse(written, plain.drop_nulls()) if len(written.rows) else []
        times = text.replace_strict(written.values, ticks, default=None, return_dtype=pl.Int64)
        return times.cast(pl.Datetime("us", "UTC" if self._is_zoned else None))

    def _parse(self, cells: Cells, plain: pl.Series) -> Array:
        """Microseconds since 1970, for distinct cells and their tidied text."""
        if (is_other := ~plain.str.contains(DATE)).any():
            if re.fullmatch(r"\d{5}(\.\d+)?", plain.filter(is_other)[0]):
                problem = "is a number. If it is a spreadsheet's date, format it as a date."
                raise cells.where(is_other).error(problem)
            raise cells.where(is_other).wrong_kind("a date", self._flags)
        texts = plain.to_list()
        dates = ParsedDates(texts, self.order or UNKNOWN_ORDER)
        if self.order is None and not dates.is_valid.all():
            is_possible = np.any([ParsedDates(texts, order).is_valid for order in DATE_ORDERS], 0)
            if (needs_order := pl.Series(is_possible & ~dates.is_valid)).any():
                self.order = self._settle_order(cells.holding(plain).where(needs_order))
                dates = ParsedDates(texts, self.order)
        if (is_bad := pl.Series(~dates.is_valid)).any():
            order = f" in the order {self.order}" if self.order else ""
            raise cells.where(is_bad).wrong_kind(f"a real date{order}", self._flags)
        if (is_bad := pl.Series(dates.is_century_unsure)).any():
            raise cells.where(is_bad).error("could be in either century; write four digits.")
        if self._is_zoned is None:
            self._is_zoned = bool(dates.is_zoned[0])
        if (is_bad := pl.Series(dates.is_zoned != self._is_zoned)).any():
            problem = "differs from the dates above in whether it has a time zone."
            raise cells.where(is_bad).error(problem)
        return dates.ticks

    def _settle_order(self, cells: Cells) -> str:
        orders = _possible_orders(cells.values)
        if len(orders) == 1:
            return orders[0]
        if self._usual in orders:
            return self._usual
        choices = [Choice(_ORDER_NAMES[order], "dates", order) for order in orders]
        if (trained := self._reading.trained.dates) in orders:
            self._notes.append(
                Assumption(
                    f"Dates such as {cells.values[0]} in column {cells.name!r} are read as "
                    f"{trained}, as in training",
                    "; --dates chooses another order.",
                    choices,
                )
            )
            return trained
        flags = " or ".join(f"--dates {order}" for order in orders)
        raise cells.ambiguity("could be more than one date", f". Pass {flags}.", choices)


def read_durations(cells: Cells, reading: Reading, flags: Sequence[str] = ()) -> pl.Series:
    """Hours, minutes and perhaps seconds: a time of day, or a length of time."""
    plain = tidy(cells.values, reading)
    days, hours, minutes, seconds, half = plain.str.extract_groups(DURATION).struct.unnest()
    if (is_bad := hours.is_null() & plain.is_not_null()).any():
        raise cells.where(is_bad).wrong_kind("a time such as 13:05 or 13:05:30", flags)
    hours = hours.cast(pl.Float64)
    by_halves = hours % 12 + (half.str.to_lowercase() == "p").cast(pl.Float64) * 12
    hours = hours.zip_with(half.is_null(), by_halves) + 24 * days.cast(pl.Float64).fill_null(0)
    total = (hours * 60 + minutes.cast(pl.Float64)) * 60 + seconds.cast(pl.Float64).fill_null(0)
    return (total * 1e6).round().cast(pl.Duration("us"), strict=False)
