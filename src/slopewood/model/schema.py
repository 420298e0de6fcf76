"""What a model knows about the columns it was trained on.

Where the training data lay, column by column.

Columns that a parameter names.
"""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, reduce
from numbers import Integral
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, Records
from slopewood.errors import ParameterError

N_DECILES = 9
SPAN = np.dtype(
    [
        ("column", "i8"),
        ("low", "f8"),  # as trees see it; NaN for categories, and if every value was missing
        ("high", "f8"),
        ("missing", "f8"),  # a share of rows from a sample, but 0 only if no row lacked a value
        ("rare", "f8"),  # the share of rows whose category was too rare to be listed
    ]
)


@dataclass(frozen=True, eq=False)
class Profile:
    """Facts about the rows of positive weight. A sparse table's emptiest columns are left out."""

    spans: Records  # sorted by column
    deciles: Floats  # (spans, 9), from a sample; a sparse table has (0, 9)

    def find(self, column: int) -> int | None:
        """A column's place in `spans`, if it has one."""
        at = int(np.searchsorted(self.spans["column"], column))
        return at if at < len(self.spans) and self.spans["column"][at] == column else None

    def shifted(self, columns: Ints, amounts: Floats) -> "Profile":
        """A copy with an amount added to the values of each of some sorted columns."""
        listed = self.spans["column"]
        shift = np.zeros(len(listed))
        shift[np.isin(listed, columns)] = amounts[np.isin(columns, listed)]
        spans = self.spans.copy()
        spans["low"] += shift
        spans["high"] += shift
        return Profile(spans, self.deciles + shift[: len(self.deciles), None])


def merge_profiles(
    profiles: Sequence[Profile | None], sizes: Sequence[int] | None = None
) -> Profile | None:
    """The profile of several tables' rows together, or None if that of one is unknown."""
    known = [profile for profile in profiles if profile is not None]
    if len(known) < len(profiles):
        return None
    columns = reduce(np.intersect1d, (profile.spans["column"] for profile in known))
    is_shared = [np.isin(profile.spans["column"], columns) for profile in known]
    parts = np.stack([p.spans[own] for p, own in zip(known, is_shared, strict=True)])
    spans = parts[0].copy()
    spans["low"] = np.fmin.reduce(parts["low"])
    spans["high"] = np.fmax.reduce(parts["high"])
    for name in "missing", "rare":
        spans[name] = np.average(parts[name], 0, sizes) if sizes else np.fmax.reduce(parts[name])
    # Deciles only mark a plot's axis, so those of one table serve.
    deciles = known[0].deciles
    return Profile(spans, deciles[is_shared[0]] if len(deciles) else deciles)


Label = str | int | float | bool


class ColumnKind(StrEnum):
    """What a column holds. Trees see every kind as numbers, with NaN for missing."""

    NUMBERS = "numbers"
    CATEGORIES = "categories"
    DATES = "dates"
    ZONED_DATES = "dates with a time zone"
    DURATIONS = "durations"
    NOTHING = "nothing but missing values"


@dataclass(frozen=True)
class Column:
    """How one column becomes numbers.

    A category becomes its position in `categories`, and any other one `len(categories)`. Dates
    and durations become seconds. `origin` is subtracted first where float64 would merge values.
    """

    kind: ColumnKind = ColumnKind.NUMBERS
    categories: tuple[Label, ...] = ()
    origin: int = 0
    # Whether the categories are text. It follows from them, and is kept when they are removed.
    is_text: bool = field(default=True, compare=False)

    def __post_init__(self) -> None:
        if self.categories:
            object.__setattr__(self, "is_text", isinstance(self.categories[0], str))

    @cached_property
    def codes(self) -> dict[Label, int]:
        """Each category's position."""
        return {label: code for code, label in enumerate(self.categories)}


PLAIN = Column()


class Operation(StrEnum):
    """How a derived column follows from its sources."""

    MEAN = "mean target"
    COUNT = "count"
    RANK = "rank"
    DIFFERENCE = "difference"
    SUM = "sum"
    PRODUCT = "product"
    RATIO = "ratio"
    HOUR = "hour"
    WEEKDAY = "weekday"
    DAY = "day"
    DAY_OF_YEAR = "day of year"
    MASKED = "masked"


LEARNED_LOOKUPS = (Operation.MEAN, Operation.COUNT)  # the lookups that are learned from rows
LOOKUPS = (*LEARNED_LOOKUPS, Operation.RANK)
ARITHMETIC = (Operation.DIFFERENCE, Operation.SUM, Operation.PRODUCT, Operation.RATIO)
KEY_BITS = 21
MIN_NONZERO = float(np.float32(1e-35))  # LightGBM's; sizes up to this count as zero
ZEROS = (-MIN_NONZERO, MIN_NONZERO)


@dataclass(frozen=True, eq=False)
class DerivedFeature:
    """A numeric column that is computed from the table's own, as trees see them.

    A lookup finds one to three columns of categories among `keys`: each code plus 1, or 0 if
    missing, takes `KEY_BITS`, the first source highest. Arithmetic takes two numeric columns.
    The calendar parts take one of dates. A masked column is a copy of a numeric one in which
    the values that another library takes for missing are NaN.
    """

    operation: Operation
    sources: tuple[int, ...]
    keys: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # sorted
    values: Floats = field(default_factory=lambda: np.empty(0))
    default: float = 0.0  # for a key that is not listed
    statistic: int = 0  # the class or target that a mean is of
    min_divisor: float = -np.inf  # a ratio's divisor is raised to this, so it never reaches 0
    abs_divisor: bool = False  # whether the divisor first loses its sign
    masked: tuple[float, float] = ZEROS  # the lowest and the highest value that become NaN


@dataclass(frozen=True)
class Schema:
    """A table's columns. Plain numbers are not listed, as sparse tables have millions.

    Trees number the derived columns after the table's own.
    """

    n_columns: int
    names: tuple[str, ...] | None = None
    encoded: Mapping[int, Column] = field(default_factory=dict)
    derived: tuple[DerivedFeature, ...] = ()
    unused_columns: frozenset[int] = frozenset()  # columns that trees do not use directly
    offset: int | None = None  # this column is added to the margins
    exposure: int | None = None  # and this one's logarithm
    needs_dense: bool = False  # the model is XGBoost's, for which an absent cell is missing
    rounds_integers: bool = False  # the model is LightGBM's, which reads integer arrays as float32
    profile: Profile | None = field(default=None, compare=False)  # an imported model has none

    @property
    def n_inputs(self) -> int:
        """Columns, own and derived."""
        return self.n_columns + len(self.derived)

    def column(self, index: int) -> Column:
        """The description of a column."""
        return self.encoded.get(index, PLAIN)

    def sources(self, index: int) -> tuple[int, ...]:
        """The table's own columns that a column stands for."""
        return (index,) if index < self.n_columns else self.derived[index - self.n_columns].sources

    def name(self, index: int) -> str:
        """A column's own name, or x0, x1 and so on; a derived one's formula."""
        if index < self.n_columns:
            return self.names[index] if self.names else f"x{index}"
        derived = self.derived[index - self.n_columns]
        which = f" {derived.statistic}" if derived.statistic else ""
        return f"{derived.operation}{which}({', '.join(map(self.name, derived.sources))})"


def find_column(schema: Schema, reference: Any, parameter: str, is_ordered: bool = False) -> int:
    """The position of a column given by name or position. Categories are not `is_ordered`."""
    names = schema.names or ()
    if not isinstance(reference, bool) and str(reference) in names:
        position = names.index(str(reference))
    elif (
        isinstance(reference, Integral)
        and not isinstance(reference, bool)
        and 0 <= int(reference) < schema.n_columns
    ):
        position = int(reference)
    else:
        close = difflib.get_close_matches(str(reference), names, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        if not names:
            hint = f" Its columns have no names; give a position below {schema.n_columns}."
        raise ParameterError(f"{parameter} names {reference!r}, which is not a column of X.{hint}")
    if is_ordered and schema.column(position).kind is ColumnKind.CATEGORIES:
        raise ParameterError(
            f"{parameter} names {schema.name(position)!r}, which holds categories, not numbers."
        )
    return position


def find_columns(
    schema: Schema, references: Any, parameter: str, is_ordered: bool = False
) -> list[int]:
    """The distinct positions of one column or several, none of which is an offset or exposure."""
    is_single = isinstance(references, str) or not isinstance(references, Iterable)
    listed = [] if references is None else [references] if is_single else references
    found = sorted({find_column(schema, own, parameter, is_ordered) for own in listed})
    for position in found:
        if position in (schema.offset, schema.exposure):
            raise ParameterError(
                f"{parameter} names {schema.name(position)!r}, which is the offset or exposure."
            )
    return found


def by_column(schema: Schema, given: Any, parameter: str) -> dict[int, Any]:
    """Values by position, from a dict or series by column, or a list with one for each."""
    if isinstance(given, Mapping) or (is_labelled(given) and schema.names):
        return {find_column(schema, key, parameter): value for key, value in given.items()}
    if given is not None and len(given) != schema.n_columns:
        raise ParameterError(
            f"{parameter} must be a dict, or list a value for each of the {schema.n_columns} "
            f"columns; got {len(given)}."
        )
    return dict(enumerate(() if given is None else given))


def is_labelled(given: Any) -> bool:
    """A pandas series that is labelled by text is no list: its order need not be the table's."""
    return hasattr(given, "items") and all(isinstance(key, str) for key, _ in given.items())
