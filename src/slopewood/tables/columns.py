"""Decide whether a column holds numbers, dates or categories, and read its categories.

In training, the cells decide. Afterwards the model does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from shlex import quote

import polars as pl

from slopewood.model.date_strings import DATE
from slopewood.model.schema import DATE_ORDERS, Column, ColumnKind
from slopewood.tables.cells import MISSING, MISSING_UNLESS_TEXT, Batch, Cells, Sheet, is_error, tidy
from slopewood.tables.dates import (
    DURATION,
    DateParser,
    read_durations,
    usual_order,
)
from slopewood.tables.numbers import (
    QUANTITY,
    DecimalMarks,
    NumberParser,
    NumberSymbol,
    is_number,
    tidy_numbers,
    without_sentinels,
)
from slopewood.tables.options import Assumption, Conventions, Reading

Convert = Callable[[Cells], pl.Series]
_SAMPLE_CELLS = 10_000
# A column with so few distinct quantities, such as "36 months" or "2nd", is read as categories.
_MAX_CATEGORICAL_QUANTITIES = 10
# When this share of the cells begins with a zero, the column holds codes rather than numbers.
_MIN_CODE_SHARE = 0.2


def _plain(text: pl.Series) -> pl.Series:
    """Text without invisible differences, such as repeated spaces or separate accents."""
    return text.str.normalize("NFC").str.replace_all(r"[\s\x00]+", " ").str.strip_chars()


def _is_among(plain: pl.Series, spellings: Sequence[str]) -> pl.Series:
    return plain.str.to_lowercase().is_in([word.strip().lower() for word in spellings])


def _respell(text: pl.Series, old: pl.Series, new: pl.Series) -> pl.Series:
    is_changed = old.ne_missing(new)
    if not is_changed.any():
        return text
    return text.replace(old.filter(is_changed), new.filter(is_changed))


def _learn_categories(text: pl.Series, reading: Reading) -> pl.Series:
    """A training column's categories."""
    spellings = text.drop_nulls().unique()
    plain = _plain(spellings)
    is_missing = _is_among(plain, MISSING) | is_error(plain, reading)
    others = plain.filter(~is_missing)
    # Among codes such as DE and FR, or EU and APAC, NA is Namibia or North America.
    if others.str.contains(r"^[A-Z]{2,5}$").all() and len(others) > 1:
        is_missing &= plain != "NA"
    return _respell(
        text, spellings, plain.set(is_missing | _is_among(plain, reading.missing), None)
    )


def _look_up(keys: pl.Series, known_keys: pl.Series, known: pl.Series) -> pl.Series:
    is_clear = known_keys.is_unique() & known_keys.is_not_null()
    return keys.replace_strict(
        known_keys.filter(is_clear), known.filter(is_clear), default=None, return_dtype=pl.String
    )


def _as_code(plain: pl.Series) -> pl.Series:
    """What a spreadsheet leaves of a code such as 00501, or of true."""
    code = plain.str.extract(r"^0*([0-9]+)(?:\.0+)?$")
    return code.fill_null(plain.str.to_lowercase().str.extract("^(true|false)$"))


class CategoryParser:
    """Reads one column's batches as the categories of training."""

    def __init__(self, known: Sequence[str], reading: Reading) -> None:
        self._reading = reading
        self._known = pl.Series(known, dtype=pl.String)
        self._plain = _plain(self._known)

    def __call__(self, cells: Cells) -> pl.Series:
        text = cells.values
        spellings = text.drop_nulls().unique()
        is_known = spellings.is_in(self._known.implode())
        odd = spellings.filter(~is_known | _is_among(spellings, self._reading.missing))
        if odd.is_empty():
            return text
        plain = _plain(odd)
        found = _look_up(plain, self._plain, self._known)
        found = found.fill_null(_look_up(_as_code(plain), _as_code(self._plain), self._known))
        is_gap = _is_among(plain, [*MISSING, *MISSING_UNLESS_TEXT]) | is_error(plain, self._reading)
        is_missing = found.is_null() & is_gap
        is_missing |= _is_among(plain, self._reading.missing)
        return _respell(text, odd, found.fill_null(plain).set(is_missing, None))


def _sample(values: pl.Series) -> pl.Series:
    return values.gather_every(len(values) // _SAMPLE_CELLS + 1)


def _is_mostly(sample: pl.Series, matches: Callable[[pl.Series], pl.Series]) -> bool:
    """Whether most rows match, or most distinct values: a placeholder may fill most rows."""
    distinct = sample.unique()
    return 2 * matches(sample).sum() >= len(sample) or 2 * matches(distinct).sum() > len(distinct)


def _holds_numbers(text: pl.Series, plain: pl.Series) -> bool:
    """Whether a sample of cells holds numbers. `plain` is the same sample after `tidy_numbers`."""
    is_varied = (
        plain.n_unique() > _MAX_CATEGORICAL_QUANTITIES
        or text.str.contains(r"\d[.,]\d|[$€£¥]").any()
    )
    if not is_varied and text.str.contains("%").any():
        return is_number(plain).all()  # "0%" may be one of a few bands, beside "1 - 10%"
    if _is_mostly(plain, is_number):
        return True
    return is_varied and _is_mostly(
        plain, lambda cells: is_number(cells) | cells.str.contains(QUANTITY)
    )


class ColumnParsers:
    """Reads the columns of one file, whose first rows show its decimal mark and date order."""

    def __init__(self, sheet: Sheet, first: Batch, reading: Reading) -> None:
        if sheet.separator != reading.trained.separator:
            # A file with another separator may also have another decimal mark or date order.
            reading = replace(reading, trained=replace(reading.trained, decimal=None, dates=None))
        self._reading = reading
        self._separator = sheet.separator
        self._scales: dict[str, NumberSymbol] = {}
        self._dates: list[DateParser] = []
        self._is_typed = sheet.is_typed
        self.notes: list[str] = []
        text = first.frame.select(pl.selectors.string())
        head = text.head(max(10, _SAMPLE_CELLS // max(text.width, 1)))
        cells = (
            head.unpivot() if head.width else pl.DataFrame(schema={"variable": str, "value": str})
        )
        plain = tidy_numbers(cells["value"], reading)
        tidied = cells.with_columns(plain=plain, is_number=is_number(plain))
        numbers = tidied.filter(pl.col("is_number").mean().over("variable") > 0.9)["plain"]
        self._marks = DecimalMarks.of(numbers, sheet, reading)
        self._order = usual_order(tidy(cells["value"], reading), reading.dates)

    def conventions(self) -> Conventions:
        """What a model should remember, once its columns have been learned."""
        reading = self._reading
        orders = {dates.order for dates in self._dates} - {None}
        return Conventions(
            reading.missing,
            reading.unit,
            reading.keep_totals,
            {name: scale.symbol for name, scale in self._scales.items() if scale.symbol},
            self._separator,
            self._marks.settled,
            orders.pop() if len(orders) == 1 else None,
            reading.encoding,
        )

    def as_trained(self, name: str, column: Column, stored: pl.DataType, size: float) -> Convert:
        """The reader for a column that a model knows. `size` is its largest in training, or 0."""
        if column.kind is ColumnKind.NOTHING:
            return lambda cells: pl.repeat(None, len(cells.rows), dtype=pl.Float64, eager=True)
        is_numbered = column.categories and not any(isinstance(c, str) for c in column.categories)
        if column.kind is ColumnKind.CATEGORIES and not is_numbered:
            return CategoryParser([*map(str, column.categories)], self._reading)
        if stored not in (pl.String, pl.Categorical, pl.Enum):
            return self._as_stored
        if column.kind in (ColumnKind.DATES, ColumnKind.ZONED_DATES):
            order = column.date_order if column.date_order in DATE_ORDERS else None
            return DateParser(self._reading, self._order or order, self.notes)
        if column.kind is ColumnKind.DURATIONS:
            return partial(read_durations, reading=self._reading)
        reading = self._reading
        if (symbol := reading.trained.symbols.get(name)) == "%":
            # The model knows these as fractions, whatever --unit says for other columns.
            reading = replace(reading, unit=[unit for unit in reading.unit if unit != "%"])
        return NumberParser(reading, self._marks, NumberSymbol(symbol, size), self.notes)

    def _learn_numbers(self, cells: Cells, flags: Sequence[str] = ()) -> pl.Series:
        scale = self._scales[cells.name] = NumberSymbol()
        return NumberParser(self._reading, self._marks, scale, self.notes, flags)(cells)

    def _as_stored(self, cells: Cells) -> pl.Series:
        values = cells.values
        if not (self._reading.missing and values.dtype.is_numeric()):
            return values
        return without_sentinels(values, self._reading)

    def learn(self, cells: Cells, forced: ColumnKind | None = None) -> pl.Series:
        """A whole training column."""
        flags = [f"--categories {quote(cells.name)}"]
        if forced is ColumnKind.CATEGORIES:
            return _learn_categories(cells.values.cast(pl.String), self._reading)
        if forced is ColumnKind.NUMBERS:
            return self._learn_numbers(cells.holding(cells.values.cast(pl.String)))
        if cells.values.dtype in (pl.Categorical, pl.Enum):
            return self._as_categories(cells.holding(cells.values.cast(pl.String)))
        if cells.values.dtype != pl.String:
            return self._as_stored(cells)
        sample = _sample(cells.values.drop_nulls())
        # Most columns are plain numbers, which are quick to recognise.
        if len(sample) and not sample.cast(pl.Float64, strict=False).fill_nan(None).has_nulls():
            if not self._holds_codes(cells, sample, flags[0]):
                return self._learn_numbers(cells, flags)
            return self._as_categories(cells)
        return self._learn_text(cells, flags)

    def _learn_text(self, cells: Cells, flags: list[str]) -> pl.Series:
        plain = self._present(cells.values)
        if plain.is_empty():
            return pl.repeat(None, len(cells.rows), dtype=pl.Float64, eager=True)
        if self._is_boolean(plain) and self._is_boolean(cells.values.unique()):
            return self._learn_numbers(cells, flags).cast(pl.Boolean)
        if _is_mostly(tidy(plain, self._reading), lambda cells: cells.str.contains(DATE)):
            self._dates.append(DateParser(self._reading, self._order, self.notes, flags))
            return self._dates[-1](cells)
        if _is_mostly(plain, lambda cells: cells.str.contains(DURATION)):
            return read_durations(cells, self._reading, flags)
        numbers = tidy_numbers(plain, self._reading).fill_null("")
        if _holds_numbers(plain, numbers) and not self._holds_codes(cells, numbers, flags[0]):
            return self._learn_numbers(cells, flags)
        return self._as_categories(cells)

    def _as_categories(self, cells: Cells) -> pl.Series:
        # `predict` in Python gets a Parquet file's text unchanged, and must know its categories.
        is_exact = self._is_typed and not self._reading.missing
        return cells.values if is_exact else _learn_categories(cells.values, self._reading)

    def _is_boolean(self, text: pl.Series) -> bool:
        return tidy(text, self._reading).str.contains("^(?i:true|false)$").all()

    def _present(self, text: pl.Series) -> pl.Series:
        """A sample of the cells that are not missing."""
        sample = _sample(text.drop_nulls())
        plain = tidy(sample, self._reading).drop_nulls()
        if len(plain) < len(sample) // 10 + 1:
            plain = _sample(tidy(text, self._reading).drop_nulls())
        return plain

    def _holds_codes(self, cells: Cells, plain: pl.Series, as_categories: str) -> bool:
        """Whether a column of digits holds codes, such as postcodes. `plain` is a sample of it."""
        if plain.str.contains(r"[0-9][.,][0-9]").any():
            return False
        as_numbers = f"--numbers {quote(cells.name)}"
        is_padded = cells.values.str.contains(r"^\s*0[0-9]+\s*$")
        if is_padded.any():
            padded = cells.where(is_padded)
            is_usual = is_padded.sum() >= _MIN_CODE_SHARE * is_padded.count()
            if not is_usual and plain.str.len_chars().n_unique() > 1:
                raise padded.ambiguity(
                    "could be a code or a number", f". Pass {as_categories} or {as_numbers}."
                )
            reason = f"has codes such as {padded.values[0].strip()}"
        elif self._is_typed and is_number(self._present(cells.values)).any():
            reason = "is stored as text"
        else:
            return False
        self.notes.append(
            Assumption(
                f"Column {cells.name!r} {reason}, so it is read as categories",
                f"; or pass {as_numbers}.",
            )
        )
        return True
