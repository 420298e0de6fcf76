"""The columns that a model was trained on, and the features that it derives from them.

A column is one of the user's table. A feature is what trees split on: first the columns, encoded
as numbers, and then the derived features.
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
from slopewood.model.text import Substrings

Label = str | int | float | bool

KEY_BITS = 21  # for each source's category in a lookup's key
MAX_LOOKUP_SOURCES = 63 // KEY_BITS
MIN_NONZERO = float(np.float32(1e-35))  # LightGBM counts magnitudes up to this as zero
ZEROS = (-MIN_NONZERO, MIN_NONZERO)
N_DECILES = 9
DATE_ORDERS = ("dmy", "mdy", "ymd")
UNKNOWN_ORDER = "unknown"
SPAN = np.dtype(
    [
        ("column", "i8"),
        ("low", "f8"),  # encoded; NaN for categories, and if every value was missing
        ("high", "f8"),
        ("missing", "f8"),  # the share of rows in a sample; 0 only if no row at all lacked a value
        ("rare", "f8"),  # the share of rows whose category was too rare to be listed
    ]
)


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

    A category becomes its position in `categories`, and an unlisted one `len(categories)`. Dates
    and durations become seconds. `origin` is subtracted first, where float64 would otherwise round
    different values to the same number.
    """

    kind: ColumnKind = ColumnKind.NUMBERS
    categories: tuple[Label, ...] = ()
    origin: int = 0
    # Whether the categories are text. It is remembered even if the categories are removed.
    is_text: bool = field(default=True, compare=False)
    # For dates that training had as strings: how to read 01/02/03. It is one of `DATE_ORDERS`, or
    # `UNKNOWN_ORDER` if no training date was written like that.
    date_order: str = ""

    def __post_init__(self) -> None:
        if self.categories:
            object.__setattr__(self, "is_text", isinstance(self.categories[0], str))

    @cached_property
    def codes(self) -> dict[Label, int]:
        """Each category's position."""
        return {label: code for code, label in enumerate(self.categories)}


PLAIN = Column()


class Operation(StrEnum):
    """How a derived feature is computed. `model.preprocessing` defines each operation."""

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
    HOLIDAY = "holiday"
    MASKED = "masked"
    TEXT_SCORE = "text score"
    TEXT_TOPIC = "text topic"
    TEXT_LENGTH = "text length"


INNER_OPERATIONS = (Operation.DIFFERENCE, Operation.SUM, Operation.PRODUCT)
ARITHMETIC = (*INNER_OPERATIONS, Operation.RATIO)
LEARNED_LOOKUPS = (Operation.MEAN, Operation.COUNT)  # the lookups that are learned from rows
LOOKUPS = (*LEARNED_LOOKUPS, Operation.RANK)
TEXT_OPERATIONS = (Operation.TEXT_SCORE, Operation.TEXT_TOPIC, Operation.TEXT_LENGTH)


@dataclass(frozen=True, eq=False)
class DerivedFeature:
    """A numeric feature that is computed from encoded columns, its `sources`.

    A lookup, such as a target encoding, maps one to three categorical columns to a value. Its key
    has `KEY_BITS` for each source, the first source highest, which hold the category's code plus
    1, or 0 if it is missing. Arithmetic takes two numeric columns, or three if an `inner` operation
    combines the first two, as in (a + b) / c. A calendar part takes a column of dates. A masked
    feature is a copy of a numeric column, with NaN for the values that XGBoost or LightGBM would
    treat as missing. A text feature reads the strings of a categorical column, not their codes; a
    text score or topic has one of `values` for each of its `substrings`.
    """

    operation: Operation
    sources: tuple[int, ...]
    keys: Ints = field(default_factory=lambda: np.empty(0, np.int64))  # sorted
    values: Floats = field(default_factory=lambda: np.empty(0))
    default: float = 0.0  # for a key that is not listed
    statistic: int = 0  # the class or target that a mean or a text score is of; a topic's number
    min_divisor: float = -np.inf  # a ratio's divisor is raised to this, so it never reaches 0
    abs_divisor: bool = False  # whether a ratio divides by the absolute value
    masked: tuple[float, float] = ZEROS  # the lowest and the highest value that become NaN
    substrings: Substrings = field(default_factory=Substrings)
    deciles: Floats = field(default_factory=lambda: np.empty(0))  # a text feature's, in training
    inner: Operation | None = None  # one of `INNER_OPERATIONS`


@dataclass(frozen=True, eq=False)
class Profile:
    """Each column's range and distribution in the training rows of positive weight.

    A sparse table's emptiest columns are left out.
    """

    spans: Records  # sorted by column
    deciles: Floats  # (spans, 9), from a sample; a sparse table has (0, 9)

    def find(self, column: int) -> int | None:
        """A column's position in `spans`, if it has one."""
        at = int(np.searchsorted(self.spans["column"], column))
        return at if at < len(self.spans) and self.spans["column"][at] == column else None

    def shifted(self, columns: Ints, amounts: Floats) -> "Profile":
        """A copy in which `amounts` are added to the values of `columns`, which are sorted."""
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
    """The profile of several tables' rows together, or None if any table has none."""
    known = [profile for profile in profiles if profile is not None]
    if len(known) < len(profiles):
        return None
    columns = reduce(np.intersect1d, (profile.spans["column"] for profile in known))
    is_shared = [np.isin(profile.spans["column"], columns) for profile in known]
    parts = np.stack([p.spans[kept] for p, kept in zip(known, is_shared, strict=True)])
    spans = parts[0].copy()
    spans["low"] = np.fmin.reduce(parts["low"])
    spans["high"] = np.fmax.reduce(parts["high"])
    for name in "missing", "rare":
        spans[name] = np.average(parts[name], 0, sizes) if sizes else np.fmax.reduce(parts[name])
    # Deciles only mark a plot's axis, so those of the first table are good enough.
    deciles = known[0].deciles
    return Profile(spans, deciles[is_shared[0]] if len(deciles) else deciles)


@dataclass(frozen=True)
class Schema:
    """A table's columns. Plain numbers are not listed, as sparse tables have millions.

    Features are numbered with the columns first, and then the derived features.
    """

    n_columns: int
    names: tuple[str, ...] | None = None
    encoded: Mapping[int, Column] = field(default_factory=dict)
    derived: tuple[DerivedFeature, ...] = ()
    unused_columns: frozenset[int] = frozenset()  # columns that trees do not use directly
    offset: int | None = None  # the column that is added to the raw scores
    exposure: int | None = None  # the column whose logarithm is added to them
    needs_dense: bool = False  # the model is XGBoost's, for which an absent cell is missing
    rounds_integers: bool = False  # the model is LightGBM's, which reads integer arrays as float32
    profile: Profile | None = field(default=None, compare=False)  # an imported model has none

    @property
    def n_inputs(self) -> int:
        """The number of features: the columns and the derived features."""
        return self.n_columns + len(self.derived)

    @property
    def offset_columns(self) -> tuple[int, ...]:
        """The offset column and the exposure column, where the model has them."""
        return tuple(index for index in (self.offset, self.exposure) if index is not None)

    @cached_property
    def text_features(self) -> list[int]:
        """The features that are computed from raw strings, and so not from encoded columns."""
        listed = enumerate(self.derived, self.n_columns)
        return [index for index, feature in listed if feature.operation in TEXT_OPERATIONS]

    @cached_property
    def text_columns(self) -> list[int]:
        """The columns that those features read."""
        return sorted({self.sources(index)[0] for index in self.text_features})

    def features_of_text(self, column: int) -> dict[int, DerivedFeature]:
        """One column's text features, by their indices."""
        features = {index: self.derived[index - self.n_columns] for index in self.text_features}
        return {index: found for index, found in features.items() if found.sources == (column,)}

    def column(self, index: int) -> Column:
        """The description of a column."""
        return self.encoded.get(index, PLAIN)

    def sources(self, index: int) -> tuple[int, ...]:
        """The columns that a feature is computed from."""
        return (index,) if index < self.n_columns else self.derived[index - self.n_columns].sources

    def name(self, index: int) -> str:
        """A column's name (x0, x1 and so on if it has none), or a derived feature's formula."""
        if index < self.n_columns:
            return self.names[index] if self.names else f"x{index}"
        derived = self.derived[index - self.n_columns]
        which = f" {derived.statistic}" if derived.statistic else ""
        names = [*map(self.name, derived.sources)]
        if derived.inner:
            names[:2] = [f"{derived.inner}({', '.join(names[:2])})"]
        return f"{derived.operation}{which}({', '.join(names)})"


def find_column(schema: Schema, reference: Any, parameter: str, is_ordered: bool = False) -> int:
    """The position of a column given by name or position. `is_ordered` refuses categories."""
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
        raise ParameterError.of(
            "{parameter} names {column}, which is not a column of {X}.{}",
            hint,
            parameter=parameter,
            column=reference,
        )
    if is_ordered and schema.column(position).kind is ColumnKind.CATEGORIES:
        raise ParameterError.of(
            "{parameter} names {column}, which holds categories, not numbers.",
            parameter=parameter,
            column=schema.name(position),
        )
    return position


def find_columns(
    schema: Schema, references: Any, parameter: str, is_ordered: bool = False
) -> list[int]:
    """The distinct positions of one column or several. The offset and exposure are refused."""
    is_single = isinstance(references, str) or not isinstance(references, Iterable)
    listed = [] if references is None else [references] if is_single else references
    found = sorted({find_column(schema, item, parameter, is_ordered) for item in listed})
    for position in found:
        if position in schema.offset_columns:
            raise ParameterError.of(
                "{parameter} names {column}, which is the offset or exposure.",
                parameter=parameter,
                column=schema.name(position),
            )
    return found


def by_column(schema: Schema, given: Any, parameter: str) -> dict[int, Any]:
    """Values by column position, from a dict or series by column, or a list of all of them."""
    if isinstance(given, Mapping) or (is_labelled(given) and schema.names):
        return {find_column(schema, key, parameter): value for key, value in given.items()}
    if given is not None and len(given) != schema.n_columns:
        raise ParameterError.of(
            "{parameter} must be a dict, or list a value for each of the {} columns; got {}.",
            schema.n_columns,
            len(given),
            parameter=parameter,
        )
    return dict(enumerate(() if given is None else given))


def is_labelled(given: Any) -> bool:
    """Whether this is a series with text labels, whose order need not be the table's."""
    return hasattr(given, "items") and all(isinstance(key, str) for key, _ in given.items())
