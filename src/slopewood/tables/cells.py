"""A file's cells with their row numbers, and the spellings of a missing value."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from shlex import quote

import numpy as np
import polars as pl

from slopewood.data.streaming import Stream
from slopewood.errors import UsageError
from slopewood.tables.options import AmbiguityError, Choice, Reading

MISSING = ("", "?", "na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "nat", "null", "\\n")
# These are missing in a column of numbers or dates. In a column of text they may be categories.
MISSING_UNLESS_TEXT = ("none", "nil", "missing", "(null)", "-nan", ".", "-", "--", "–", "—")
# Excel's errors in any language, such as #DIV/0! and #WERT!, and its other names for #N/A.
_ERROR = r"^#(?:[¡¿]?[\p{Lu}/_]+0?[!?]|N/[BD]|NV|I/T|YOK|HIÁNYZIK|NENÍ_K_DISPOZICI|Н/Д|Δ/Υ)$"
# With more distinct bad values than this, skipping them one by one is not worth suggesting.
_MAX_SKIPPABLE_VALUES = 3


@dataclass(frozen=True)
class Cells:
    """Part of one column. Rows are numbered as a spreadsheet shows them."""

    name: str
    values: pl.Series
    rows: pl.Series

    def where(self, chosen: pl.Series) -> "Cells":
        """Some of the cells."""
        return Cells(self.name, self.values.filter(chosen), self.rows.filter(chosen))

    def holding(self, values: pl.Series) -> "Cells":
        """The same rows with other values."""
        return replace(self, values=values)

    def _describe(self, problem: str) -> str:
        return f"row {self.rows[0]}, column {self.name!r}: {self.values[0]!r:.60} {problem}"

    def error(self, problem: str) -> UsageError:
        """An error about the first cell, which only a change to the file can mend."""
        return UsageError(self._describe(problem))

    def ambiguity(self, problem: str, advice: str, choices: Sequence[Choice] = ()) -> UsageError:
        """An error about the first cell, which an option can resolve."""
        return AmbiguityError(self._describe(problem), advice, choices)

    def wrong_kind(
        self, expected: str, flags: Sequence[str] = (), units: Sequence[str] = ()
    ) -> UsageError:
        """The error for cells that are not what their column holds. `flags` would accept them."""
        others = f", nor are {len(self.rows) - 1:,} more" if len(self.rows) > 1 else ""
        flags = [*(f"--unit {quote(unit)}" for unit in units), *flags]
        choices = [ignore_unit(unit) for unit in units]
        if self.values.n_unique() <= _MAX_SKIPPABLE_VALUES:
            word = str(self.values[0]).strip()
            flags = [f"--missing {quote(word[:60])}", f"--skip-row {self.rows[0]}", *flags]
            choices += [take_as_missing(word), skip_rows([self.rows[0]])]
        passing = f", or pass {' or '.join(flags)}" if flags else ""
        return self.ambiguity(f"is not {expected}{others}", f". Correct it{passing}.", choices)


@dataclass(frozen=True)
class Batch:
    """A run of rows, with columns in the file's order."""

    frame: pl.DataFrame
    rows: pl.Series

    @classmethod
    def starting_at(cls, row: int, frame: pl.DataFrame) -> "Batch":
        """Consecutive rows, the first of which has the number `row`."""
        return cls(frame, pl.int_range(row, row + frame.height, eager=True))

    def where(self, chosen: pl.Series) -> "Batch":
        """Some of the rows."""
        return Batch(self.frame.filter(chosen), self.rows.filter(chosen))


@dataclass(frozen=True)
class Sheet:
    """An opened file. Its batches can be read once, and there is at least one."""

    names: list[str]
    batches: Iterator[Batch]
    separator: str | None = None
    is_typed: bool = False  # whether the format itself says what each column holds
    stream: Stream | None = None  # the same rows, if training is not to hold them all
    notes: list[str] = field(default_factory=list)  # which may grow as the batches are read


def skip_rows(rows: list[int]) -> Choice:
    """The choice to leave some rows out."""
    label = f"Leave out row{'s' * (len(rows) > 1)} {', '.join(map(str, rows))}"
    return Choice(label, "skip_row", tuple(rows))


def take_as_missing(word: str) -> Choice:
    """The choice to read a word as a missing value."""
    return Choice(f"Read “{word:.60}” as missing", "missing", (word,))


def ignore_unit(unit: str) -> Choice:
    """The choice to remove a unit from numbers."""
    return Choice(f"Ignore the unit “{unit}”", "unit", (unit,))


def sampled(n_rows: int, max_rows: int) -> pl.Series:
    """Which rows are in a fixed random sample."""
    return pl.Series(np.random.default_rng(0).permutation(n_rows) < max_rows)


def present(values: pl.Series) -> pl.Series:
    """Which values are neither null nor NaN."""
    values = values.alias("")  # polars reads some names as patterns
    return values.is_not_nan().fill_null(False) if values.dtype.is_float() else values.is_not_null()


def is_error(plain: pl.Series, reading: Reading) -> pl.Series:
    """Which cells hold a spreadsheet's error. In a workbook these are missing too."""
    return plain.str.contains(_ERROR) & (not reading.trained.is_version_1)


def normalised(text: pl.Series) -> pl.Series:
    """Text in plain characters, without spaces around it."""
    return text.str.normalize("NFKC").str.strip_chars()


def tidy(text: pl.Series, reading: Reading) -> pl.Series:
    """Cells that should be numbers or dates, in plain characters, and null if they are missing."""
    plain = normalised(text)
    words = [*MISSING, *MISSING_UNLESS_TEXT, *(word.strip().lower() for word in reading.missing)]
    is_missing = plain.str.to_lowercase().is_in(words) | is_error(plain, reading)
    return plain.set(is_missing.fill_null(False), None)
