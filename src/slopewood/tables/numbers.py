"""Parse numbers with either decimal mark, separators, units, currency or percent signs."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from shlex import quote

import polars as pl

from slopewood.errors import UsageError
from slopewood.tables.cells import Cells, Sheet, ignore_unit, normalised, tidy
from slopewood.tables.options import Assumption, Choice, Reading

_CURRENCY = (
    r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿₫₱₦₴]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
    r"|kr\.?|Rs\.?|zł|Kč|Ft"
)
# A symbol may be on either side of the number, and of its minus sign or brackets.
_AMOUNT = r"[\d.,'’ ]*\d[\d.,'’ ]*"
_LEADING = rf"^([-+(]?) *({_CURRENCY}) *([-(]?{_AMOUNT}[-)]?|-)$"
_TRAILING = rf"^([-+(]?{_AMOUNT}[-)]?|-) *({_CURRENCY}|%)(\)?)$"
# A percentage is 100 times its fraction, and this factor lies halfway on a logarithmic scale.
_MIDWAY = 10
_OTHER_MARK = {".": ",", ",": "."}
_MARK_NAMES = {"point": ".", "comma": ",", ".": ".", ",": ","}
_BOOLEANS = {"true": "1", "false": "0"}
_SEMICOLONS = "as is usual between semicolons"
_SAMPLE_CELLS = 1000  # this many cells usually show a column's decimal mark
_EXACT_INTEGERS = 2**53
_SIGNS = rf"(?:{_CURRENCY}) ?"
_UNITS = r" ?([$€£¥₹%‰]|°[CF]?|[a-zμ][A-Za-zμ/]{0,7}[23]?)| ([A-Z][A-Za-z/]{0,7})"
QUANTITY = rf"^[-(]?(?:({_SIGNS}) ?-?\d[\d., ]*\)?|\d(?:[\d., ]*\d)?(?:{_UNITS}))$"
_DECIMAL_CHOICES = {
    ".": Choice("Use a decimal point, as in 1,234.5", "decimal", "point"),
    ",": Choice("Use a decimal comma, as in 1.234,5", "decimal", "comma"),
}


def _split_symbols(plain: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each cell without its symbol, and the symbol or null."""
    if not plain.str.contains(f"{_CURRENCY}|%").any():
        return plain, plain.clear(len(plain))
    symbols = plain.str.extract(_LEADING, 2).fill_null(plain.str.extract(_TRAILING, 2))
    bare = plain.str.replace(_LEADING, "${1}${3}").str.replace(_TRAILING, "${1}${3}")
    # The accounting format pads its signs with spaces, and shows zero as a dash.
    bare = bare.str.replace_all(r"^([-+(]) +| +(\)?)$", "${1}${2}").str.replace("^-$", "0")
    return bare.zip_with(symbols.is_not_null(), plain), symbols


@dataclass
class NumberSymbol:
    """Checks that a column's numbers are on one scale, with each other and with training."""

    symbol: str | None = None
    trained_size: float | None = None  # the largest in training, or 0 if that is not known

    def check_symbols(self, cells: Cells, symbols: pl.Series, numbers: pl.Series) -> None:
        """Refuse a symbol other than the column's. `numbers` are what the cells were read as."""
        if self.symbol is None:
            self.symbol = symbols[0]
            size = self.trained_size or 0
            if self.symbol == "%" and size > 1 and (_MIDWAY * numbers.abs() < size).all():
                raise cells.ambiguity(
                    f"is a percentage, but training had plain numbers up to {size:g}",
                    ". Pass --unit % to take its number as it is, or save the column as plain "
                    "numbers.",
                    [ignore_unit("%")],
                )
        if (is_other := symbols != self.symbol).any():
            other = symbols.filter(is_other)[0]
            raise cells.where(is_other).ambiguity(
                f"is not in the column's {self.symbol}",
                f". Convert it, or pass --unit {quote(other)} to take its number as it is.",
                [ignore_unit(other)],
            )

    def check_fractions(self, cells: Cells, numbers: pl.Series) -> None:
        """Refuse a 12 that stands for 12% in a column of percentages."""
        if self.symbol != "%":
            return
        size = self.trained_size
        limit = 1 if size is None else max(1, _MIDWAY * size or math.inf)
        if (is_bare := (numbers.abs() > limit) & ~cells.values.str.contains("[%％]")).any():
            raise cells.where(is_bare).error(
                "has no % sign, in a column of percentages. Add the sign, or write 0.12 for 12%."
            )


def _pattern(mark: str) -> str:
    """Numbers with this decimal mark. India groups the higher digits in twos."""
    gap = f"[{_OTHER_MARK[mark]} '’]"
    whole = rf"[0-9]+|[1-9][0-9]{{0,2}}(?:{gap}[0-9]{{2,3}})*{gap}[0-9]{{3}}"
    return rf"^[-+]?(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?$"


def _tidy_apart(text: pl.Series, reading: Reading) -> tuple[pl.Series, pl.Series]:
    """What `tidy_numbers` gives, and each cell's currency or percent sign."""
    plain = tidy(text, reading)
    for unit in normalised(pl.Series(reading.unit, dtype=pl.String)):
        plain = plain.str.replace(unit, "", literal=True).str.strip_chars()
    plain = plain.str.replace(r"^[−–]", "-")
    symbols = plain.clear(len(plain))
    if not reading.trained.is_version_1:
        plain, symbols = _split_symbols(plain)
    return plain.str.replace(r"^\(([\d.,'’ ]+)\)$|^([\d.,'’ ]+)-$", "-${1}${2}"), symbols


def tidy_numbers(text: pl.Series, reading: Reading) -> pl.Series:
    """Without units and symbols, and with any minus sign plain and in front."""
    return _tidy_apart(text, reading)[0]


def without_sentinels(numbers: pl.Series, reading: Reading) -> pl.Series:
    """With null for each number that --missing names."""
    sentinels = pl.Series(reading.missing, dtype=pl.String).cast(numbers.dtype, strict=False)
    return numbers.set(numbers.is_in(sentinels.drop_nulls().implode()).fill_null(False), None)


def is_number(plain: pl.Series) -> pl.Series:
    """Which tidied cells are numbers, with either decimal mark."""
    is_plain = plain.cast(pl.Float64, strict=False).is_not_null()
    return is_plain | plain.str.contains(f"{_pattern('.')}|{_pattern(',')}")


def _evidence(plain: pl.Series) -> dict[str, int]:
    """How many cells are numbers only with a decimal point, and how many only with a comma."""
    fits = {mark: plain.str.contains(_pattern(mark)) for mark in _OTHER_MARK}
    return {mark: int((fits[mark] & ~fits[other]).sum()) for mark, other in _OTHER_MARK.items()}


@dataclass(frozen=True)
class DecimalMarks:
    """The decimal mark to assume for 1.234, and for 1,234, where a column does not show its own."""

    with_point: str | None
    with_comma: str | None
    reason: str = ""  # why it is assumed, where the file's cells do not show it

    @classmethod
    def of(cls, sample: pl.Series, sheet: Sheet, reading: Reading) -> "DecimalMarks":
        """From the flag, or else from tidied cells of the file's numeric columns."""
        if (given := reading.decimal) is not None:
            if given not in _MARK_NAMES:
                raise UsageError(f"--decimal must be point or comma; got {given!r}.")
            return cls(_MARK_NAMES[given], _MARK_NAMES[given])
        seen = [mark for mark, count in _evidence(sample).items() if count]
        trained = reading.trained.decimal
        # Programs that write decimal commas seldom put commas between cells too.
        is_shown = len(seen) == 1 and seen != [sheet.separator]
        if is_shown and trained in (None, seen[0]):
            return cls(seen[0], seen[0])
        if trained and (trained in seen or not seen):
            return cls(trained, trained, "as in training")
        if seen:
            return cls(None, None)
        if sheet.separator == ";":
            return cls(None, ",", _SEMICOLONS)
        return cls("." if sheet.is_typed or sheet.separator else None, None)

    @property
    def settled(self) -> str | None:
        """The file's decimal mark, if a flag or its cells show it."""
        return None if self.reason else self.with_comma


class NumberParser:
    """Reads one column's batches. True and false are 1 and 0, and 12% is 0.12."""

    def __init__(
        self,
        reading: Reading,
        marks: DecimalMarks,
        scale: NumberSymbol,
        notes: list[str],
        flags: Sequence[str] = (),
    ) -> None:
        self._reading = reading
        self._marks = marks
        self._scale = scale
        self._notes = notes
        self._flags = flags
        self._mark: str | None = None

    def __call__(self, cells: Cells) -> pl.Series:
        text = cells.values
        if self._reading.missing:
            is_missing = text.str.strip_chars().is_in([*self._reading.missing])
            text = text.set(is_missing.fill_null(False), None)
        if self._mark is None and self._marks.with_point != ".":
            self._settle_mark(cells.holding(text))
        numbers = self._parse(cells.holding(text))
        ends = (numbers.min(), numbers.max())
        if any(isinstance(end, float) and abs(end) >= _EXACT_INTEGERS for end in ends):
            whole = text.str.strip_chars().cast(pl.Int64, strict=False)
            if whole.null_count() == numbers.null_count():
                numbers = whole
        if self._reading.missing and not self._reading.trained.is_version_1:
            numbers = without_sentinels(numbers, self._reading)  # -999 may be written as -999.00
        self._scale.check_fractions(cells, numbers)
        return numbers

    def _parse(self, cells: Cells) -> pl.Series:
        text = cells.values
        # A plain cast reads most cells. With a decimal comma, it must not accept "1.234".
        direct = text
        if self._mark == ",":
            direct = text.str.replace(".", "_", literal=True).str.replace(",", ".", literal=True)
        numbers = direct.cast(pl.Float64, strict=False)
        if numbers.null_count() == text.null_count():
            return numbers
        is_unparsed = numbers.is_null() & text.is_not_null()
        unparsed = cells.where(is_unparsed)
        spellings = unparsed.values.unique()
        plain, symbols = _tidy_apart(spellings, self._reading)
        if self._mark is None and plain.str.contains("[.,]").any():
            self._settle_mark(cells)
            if self._mark == ",":
                return self._parse(cells)
        found = self._parse_tidied(plain, symbols)
        if (is_bad := found.is_null() & plain.is_not_null()).any():
            raise self._not_a_number(
                unparsed.where(unparsed.values.is_in(spellings.filter(is_bad).implode()))
            )
        found = unparsed.values.replace_strict(spellings, found)
        if symbols.count():
            symbols = unparsed.values.replace_strict(spellings, symbols)
            has_symbol = symbols.is_not_null()
            self._scale.check_symbols(
                unparsed.where(has_symbol), symbols.drop_nulls(), found.filter(has_symbol)
            )
        return numbers.scatter(is_unparsed.arg_true(), found)

    def _parse_tidied(self, plain: pl.Series, symbols: pl.Series) -> pl.Series:
        mark = self._mark or "."
        bare = plain.str.replace_all(f"[{_OTHER_MARK[mark]} '’]", "").str.replace(",", ".")
        # With an exponent, 14.3% parses to exactly 0.143. Dividing by 100 could differ in a bit.
        bare = (bare + "e-2").zip_with(symbols.eq_missing("%"), bare)
        words = plain.str.to_lowercase().replace(_BOOLEANS).str.replace("[.,]", "_")
        chosen = bare.zip_with(plain.str.contains(_pattern(mark)).fill_null(False), words)
        return chosen.cast(pl.Float64, strict=False)

    def _settle_mark(self, cells: Cells) -> None:
        marked = cells.where(cells.values.str.contains_any([".", ",", "．", "，"]))
        for part in (marked.values.head(_SAMPLE_CELLS), marked.values):
            plain, symbols = _tidy_apart(part, self._reading)
            if any((counts := _evidence(plain)).values()):
                self._mark = max(counts, key=counts.__getitem__)
                return
        for sign, assumed in ((",", self._marks.with_comma), (".", self._marks.with_point)):
            unclear = marked.where(is_number(plain) & plain.str.contains(sign, literal=True))
            if len(unclear.rows):
                self._mark = self._assume_mark(unclear, sign, assumed, (symbols != "%").any())
                return

    def _assume_mark(self, unclear: Cells, sign: str, assumed: str | None, is_money: bool) -> str:
        reason = self._marks.reason
        if is_money and assumed is None:
            assumed, reason = _OTHER_MARK[sign], "as money seldom has three decimals"
        if assumed is None or (is_money and reason == _SEMICOLONS):
            raise unclear.ambiguity(
                "could have a decimal mark or a thousands separator",
                ". Pass --decimal point or --decimal comma.",
                [*_DECIMAL_CHOICES.values()],
            )
        if reason:
            self._notes.append(
                Assumption(
                    f"Numbers such as {unclear.values[0].strip()} in column {unclear.name!r} are "
                    f"read with a decimal {'comma' if assumed == ',' else 'point'}, {reason}",
                    "; --decimal chooses the other.",
                    [_DECIMAL_CHOICES[_OTHER_MARK[assumed]]],
                )
            )
        return assumed

    def _not_a_number(self, cells: Cells) -> UsageError:
        first = tidy_numbers(cells.values.head(1), self._reading)
        if is_number(first).all():
            name = "comma" if self._mark == "," else "point"
            return cells.wrong_kind(f"a number with a decimal {name}, like the others", self._flags)
        quantity = re.match(QUANTITY, first[0])
        units = [unit.strip() for unit in (quantity.groups() if quantity else ()) if unit]
        return cells.wrong_kind("a number", self._flags, units)
