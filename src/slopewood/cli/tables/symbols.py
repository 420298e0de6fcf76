"""Currency and percent signs, as a spreadsheet saves them with its numbers."""

import math
from dataclasses import dataclass
from shlex import quote

import polars as pl

from slopewood.cli.tables.cells import Cells

CURRENCY = (
    r"[A-Z]{0,2}\$|[€£¥₹₩₽₺₪฿₫₱₦₴]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
    r"|kr\.?|Rs\.?|zł|Kč|Ft"
)
# A symbol may be on either side of the number, and of its minus sign or brackets.
_AMOUNT = r"[\d.,'’ ]*\d[\d.,'’ ]*"
_LEADING = rf"^([-+(]?) *({CURRENCY}) *([-(]?{_AMOUNT}[-)]?|-)$"
_TRAILING = rf"^([-+(]?{_AMOUNT}[-)]?|-) *({CURRENCY}|%)(\)?)$"
_MIDWAY = 10  # on a logarithmic scale, between a fraction and its percentage


def split_symbols(plain: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Each cell without its symbol, and the symbol or null."""
    if not plain.str.contains(f"{CURRENCY}|%").any():
        return plain, plain.clear(len(plain))
    symbols = plain.str.extract(_LEADING, 2).fill_null(plain.str.extract(_TRAILING, 2))
    bare = plain.str.replace(_LEADING, "${1}${3}").str.replace(_TRAILING, "${1}${3}")
    # The accounting format pads its signs with spaces, and shows zero as a dash.
    bare = bare.str.replace_all(r"^([-+(]) +| +(\)?)$", "${1}${2}").str.replace("^-$", "0")
    return bare.zip_with(symbols.is_not_null(), plain), symbols


@dataclass
class Scale:
    """Checks that a column's numbers are on one scale, with each other and with training."""

    symbol: str | None = None
    trained_size: float | None = None  # the largest in training, or 0 if that is not known

    def check_symbols(self, cells: Cells, symbols: pl.Series, numbers: pl.Series) -> None:
        """Take in some cells that have symbols. `numbers` are what they were read as."""
        if self.symbol is None:
            self.symbol = symbols[0]
            size = self.trained_size or 0
            if self.symbol == "%" and size > 1 and (_MIDWAY * numbers.abs() < size).all():
                raise cells.mistake(
                    f"is a percentage, but training had plain numbers up to {size:g}. Pass "
                    "--unit % to take its number as it is, or save the column as plain numbers."
                )
        if (is_other := symbols != self.symbol).any():
            raise cells.where(is_other).mistake(
                f"is not in the column's {self.symbol}. Convert it, or pass --unit "
                f"{quote(symbols.filter(is_other)[0])} to take its number as it is."
            )

    def check_fractions(self, cells: Cells, numbers: pl.Series) -> None:
        """Refuse a 12 that stands for 12% in a column of percentages."""
        if self.symbol != "%":
            return
        size = self.trained_size
        limit = 1 if size is None else max(1, _MIDWAY * size or math.inf)
        if (is_bare := (numbers.abs() > limit) & ~cells.values.str.contains("[%％]")).any():
            raise cells.where(is_bare).mistake(
                "has no % sign, in a column of percentages. Add the sign, or write 0.12 for 12%."
            )
