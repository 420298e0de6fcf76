"""Parse dates, times and durations in the spellings that people use."""

import re
from collections.abc import Sequence

import polars as pl

from slopewood.errors import UsageError
from slopewood.tables.cells import Cells, tidy
from slopewood.tables.options import Assumption, Choice, Reading

_MONTH = (
    r"(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_YEAR = r"[12]\d{3}"
_DAY = r"[0-3]?\d"
_ORDERS = {"dmy": "%d %m %Y", "mdy": "%m %d %Y", "ymd": "%y %m %d"}
_ORDER_NAMES = {"dmy": "Day, month, year", "mdy": "Month, day, year", "ymd": "Year, month, day"}
_ANY_ORDER = rf"(?:{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d)"
# The directives for each spelling's parts, in their order.
_SPELLINGS = {
    rf"{_YEAR}[-/.年] ?[01]?\d[-/.月] ?{_DAY}日?": "%Y %m %d",
    rf"{_DAY}\.?[-/ ]?{_MONTH}[-/ ,.]*(?:{_YEAR}|\d\d)": "%d %B %Y",
    rf"{_MONTH}\.?[-/ ]{_DAY},?[-/ ]{_YEAR}": "%B %d %Y",
    rf"{_YEAR}[-/ ]{_MONTH}[-/ ]{_DAY}": "%Y %B %d",
    rf"{_YEAR}[-/](?:0[1-9]|1[0-2])": "%Y %m",
    rf"(?:0?[1-9]|1[0-2])/{_YEAR}": "%m %Y",
    rf"{_MONTH}[-/ ]{_YEAR}": "%B %Y",
}
_CLOCK = r"\d\d?:\d\d(:\d\d(?:\.\d+)?)?( ?[APap][Mm])?"
_TIME = rf"(T|,? +){_CLOCK}( ?(?:Z|[-+]\d\d(?::?\d\d)?))?"
DATE = rf"^(?:{'|'.join([_ANY_ORDER, *_SPELLINGS])})(?:{_TIME})?$"
DURATION = r"^(?:(-?\d+) days?,? \+?)?(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?: ?([APap])[Mm])?$"
_FIRST_YEAR = 1000  # %Y also takes two digits, as a year of the first century
_UNSURE_YEARS = (2050, 2069)  # two digits that Excel and POSIX put in different centuries


def tidy_dates(text: pl.Series, reading: Reading) -> pl.Series:
    """Without the names of weekdays, ordinal endings and other variations."""
    plain = tidy(text, reading)
    plain = plain.str.replace(r"^(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? ", "")
    plain = plain.str.replace(r"(\d)(?:st|nd|rd|th)\b", "$1").str.replace(r"\bSept\b", "Sep")
    return plain.str.replace(r" ?(?:UTC|GMT)$", "Z")


def _format_of(example: str, order: str) -> str | None:
    """The strptime format of one tidied cell."""
    whole = re.fullmatch(rf"(.+?)(?:{_TIME})?", example)
    if whole is None:
        return None
    date, gap, seconds, half, zone = whole.groups()
    if re.fullmatch(rf"{_YEAR}[01]\d[0-3]\d", date):
        spelled = "%Y%m%d"
    else:
        known = (_SPELLINGS | {_ANY_ORDER: _ORDERS[order]}).items()
        parts = next((codes.split() for shape, codes in known if re.fullmatch(shape, date)), None)
        if parts is None:
            return None
        spelled = re.sub(r"\d+|[A-Za-z]+", lambda _: parts.pop(0), date)
        if not re.search(r"\d{4}", date):
            spelled = spelled.replace("%Y", "%y")
    if gap is None:
        return spelled
    clock = ("%I:%M" if half else "%H:%M") + (":%S%.f" if seconds else "")
    if half:
        clock += half[:-2] + "%p"
    if zone:
        clock += " %#z" if zone.startswith(" ") else "%#z"
    return spelled + gap + clock


def _possible_orders(plain: pl.Series) -> list[str]:
    """The orders of day, month and year that the most cells such as 01/02/03 allow."""
    dates = plain.str.extract(rf"^({_ANY_ORDER})(?:$|[T, ])").drop_nulls().unique()
    parts = dates.str.extract_groups(r"(\d+)\D(\d+)\D(\d+)").struct.unnest().cast(pl.Int32)
    first, second, third = parts.get_columns()
    counts = {
        "dmy": (first.is_between(1, 31) & (second <= 12)).sum(),
        # No country writes the month first with points.
        "mdy": (first.is_between(1, 12) & ~dates.str.contains(".", literal=True)).sum(),
        "ymd": ((dates.str.len_bytes() == 8) & (second <= 12) & third.is_between(1, 31)).sum(),
    }
    return [order for order, count in counts.items() if count == max(counts.values())]


def usual_order(sample: pl.Series, given: str | None) -> str | None:
    """The order for a column that does not show its own: the flag's, or the other columns'."""
    if given is not None and given not in _ORDERS:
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
        self._formats: list[str] = []
        self._is_zoned = False

    def __call__(self, cells: Cells) -> pl.Series:
        text = cells.values
        times = pl.repeat(None, len(text), dtype=pl.Datetime("us"), eager=True)
        if self._formats:
            times = self._parse(cells, self._formats[0])
        if times.null_count() > text.null_count():
            is_unparsed = times.is_null() & text.is_not_null()
            times = times.scatter(
                is_unparsed.arg_true(), self._parse_other_spellings(cells.where(is_unparsed))
            )
        return times.dt.replace_time_zone("UTC") if self._is_zoned else times

    def _parse(self, cells: Cells, spelling: str) -> pl.Series:
        times = cells.values.str.to_datetime(spelling, time_unit="us", strict=False)
        times = times.dt.replace_time_zone(None)
        years = times.dt.year()
        if "%y" in spelling and (is_unsure := years.is_between(*_UNSURE_YEARS)).any():
            raise cells.where(is_unsure).error("could be in either century; write four digits.")
        return times.set((years < _FIRST_YEAR).fill_null(False), None)

    def _parse_other_spellings(self, cells: Cells) -> pl.Series:
        plain = cells.holding(tidy_dates(cells.values, self._reading))
        times = pl.repeat(None, len(cells.rows), dtype=pl.Datetime("us"), eager=True)
        while (is_left := times.is_null() & plain.values.is_not_null()).any():
            left = plain.where(is_left)
            if self.order is None and re.match(_ANY_ORDER, left.values[0]):
                self.order = self._settle_order(left)
            spelling = _format_of(left.values[0], self.order or "dmy")
            found = None if spelling is None else self._parse(left, spelling)
            if spelling is None or found is None or found[0] is None:
                raise self._not_a_date(cells.where(is_left), left.values)
            if self._formats and self._is_zoned != spelling.endswith("z"):
                raise left.error("differs from the dates above in whether it has a time zone.")
            self._is_zoned = spelling.endswith("z")
            if spelling not in self._formats:
                self._formats.append(spelling)
            times = times.scatter(is_left.arg_true(), found)
        return times

    def _not_a_date(self, cells: Cells, plain: pl.Series) -> UsageError:
        if re.fullmatch(r"\d{5}(\.\d+)?", plain[0]):
            return cells.error("is a number. If it is a spreadsheet's date, format it as a date.")
        if re.match(DATE, plain[0]):
            order = f" in the order {self.order}" if self.order else ""
            return cells.where(plain == plain[0]).wrong_kind(f"a real date{order}", self._flags)
        return cells.where(~plain.str.contains(DATE)).wrong_kind("a date", self._flags)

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
