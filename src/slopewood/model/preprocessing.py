"""The steps from raw columns to the features and offsets that trees see, each written once.

A step is NumPy code. It runs as it is on arrays. The other targets (one record, C, SQL and ONNX)
run it on `Symbol`s, which record each NumPy function that is called. The few things that NumPy has
no function for, such as looking up a key, are methods of the `ops` that a target passes in.

To add a derived feature, name it in `Operation` and subclass `Transform`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Protocol, assert_never

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from slopewood._runtime.arrays import Floats
from slopewood.errors import ParameterError
from slopewood.model.schema import (
    ARITHMETIC,
    INNER_OPERATIONS,
    KEY_BITS,
    LOOKUPS,
    MAX_LOOKUP_SOURCES,
    N_DECILES,
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Schema,
)
from slopewood.model.text import MAX_SUBSTRING_LENGTH, Substrings, normalised

HOUR = 3600  # seconds
DAY = 24 * HOUR
MAX_EXACT_INTEGER = 2**53  # float64 holds every whole number up to this one
_LENGTH_OFFSET = 8  # keeps the scores of very short texts from being extreme
_HALF = 2**32  # splits a 64-bit integer into two halves that float64 holds exactly

Value = Any  # a NumPy array, a Python number or a Symbol
FromTicks = Callable[[Value, int], Value]  # takes integers, and how many of them make one unit
_TRANSFORMS: dict[Operation, type["Transform"]] = {}


class SymbolicTarget(Protocol):
    """A target that writes code, in place of computing values."""

    @property
    def primitives(self) -> Mapping[str, Any]:
        """The target's form of each NumPy function that it supports, by the function's name."""

    def emit(self, primitive: Any, *operands: Value) -> "Symbol":
        """Apply one of those to symbols and constants."""


class Symbol(NDArrayOperatorsMixin):
    """Stands in for an array, and hands every operator and NumPy function to its target."""

    def __init__(self, target: SymbolicTarget, handle: Any) -> None:
        self.target = target
        self.handle = handle  # what the target calls this value: an expression, a name or an index

    def _apply(self, name: str, operands: Sequence[Value], options: Mapping[str, Any]) -> "Symbol":
        if options or name not in self.target.primitives:
            raise NotImplementedError(f"{type(self.target).__name__} has no primitive {name!r}.")
        return self.target.emit(self.target.primitives[name], *operands)

    def __array_ufunc__(self, ufunc: Any, method: str, /, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self._apply(name, operands, options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return self._apply(function.__name__, operands, options)

    def __bool__(self) -> bool:
        raise TypeError("a step cannot branch on a value; use numpy.where.")


class ColumnOps(Protocol):
    """How a target reads a column. `raw` is whatever the target knows the column by.

    Each reading method gives NaN, or the target's equivalent, for a missing cell.
    """

    def all_missing(self, raw: Any) -> Value:
        """A missing value for every cell."""

    def numbers(self, raw: Any) -> Value:
        """The cells as floats."""

    def category_codes(self, raw: Any, column: Column) -> Value:
        """Each cell's position among the column's categories, or their count if it is unlisted."""

    def integers(self, raw: Any, column: Column, convert: FromTicks) -> Value:
        """Read the cells as 64-bit integers or clock ticks, and pass them through `convert`."""

    def divmod(self, integers: Value, divisor: int, /) -> tuple[Value, Value]:
        """The quotient, rounded down, and the remainder."""

    def to_float(self, integers: Value, /) -> Value:
        """Integers as float64."""


class FeatureOps(Protocol):
    """What a target supplies for derived features, besides NumPy's functions."""

    def text_length(self, column: int) -> Value:
        """The number of characters in each normalised text; NaN if it is missing."""

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Value:
        """The total weight of the substrings that each normalised text has."""

    def look_up(self, feature: DerivedFeature, codes: Sequence[Value]) -> Value:
        """The feature's value for each combination of its sources' category codes."""


def encode_column(ops: ColumnOps, raw: Any, column: Column) -> Value:
    """A raw column as the numbers that trees see."""
    match column.kind:
        case ColumnKind.NOTHING:
            return ops.all_missing(raw)
        case ColumnKind.CATEGORIES:
            return ops.category_codes(raw, column)
        case ColumnKind.NUMBERS if not column.origin:
            return ops.numbers(raw)
        case ColumnKind.NUMBERS | ColumnKind.DATES | ColumnKind.ZONED_DATES | ColumnKind.DURATIONS:
            return ops.integers(raw, column, partial(_from_origin, ops, column.origin))
        case _:
            assert_never(column.kind)


def _from_origin(ops: ColumnOps, origin: int, ticks: Value, ticks_per_unit: int) -> Value:
    """`ticks / ticks_per_unit - origin`, with no rounding before the subtraction."""
    if ticks_per_unit == 1:
        return _subtract_by_halves(ops, ticks, origin)
    whole, rest = ops.divmod(ticks, ticks_per_unit)
    if ticks_per_unit >= 2**63 // MAX_EXACT_INTEGER and abs(origin) <= MAX_EXACT_INTEGER:
        units = ops.to_float(whole) - origin  # both are exact as floats
    else:
        units = _subtract_by_halves(ops, whole, origin)
    return units + ops.to_float(rest) / ticks_per_unit


def _subtract_by_halves(ops: ColumnOps, integers: Value, origin: int) -> Value:
    """Subtracting the high and the low 32 bits separately is exact, and cannot overflow."""
    high, low = ops.divmod(integers, _HALF)
    return (ops.to_float(high) - origin // _HALF) * _HALF + (ops.to_float(low) - origin % _HALF)


def offset_term(schema: Schema, index: int, encoded: Value) -> Value:
    """What the offset or the exposure column adds to the raw scores."""
    amounts = encoded + schema.column(index).origin
    return np.log(amounts) if index == schema.exposure else amounts


def offset_slope(schema: Schema, index: int, encoded: Floats) -> Floats | float:
    """The derivative of `offset_term`."""
    return 1 / (encoded + schema.column(index).origin) if index == schema.exposure else 1.0


def total_offset(schema: Schema, encoded: Mapping[int, Value] | Sequence[Value]) -> Value:
    """The sum of the offset terms, from encoded columns by position. It is 0.0 without any."""
    total = 0.0
    for index in schema.offset_columns:
        total = offset_term(schema, index, encoded[index]) + total
    return total


class Transform(ABC):
    """The definition of a derived feature. A subclass lists the `operations` that it defines."""

    n_sources: ClassVar[int] = 1
    takes_codes: ClassVar[bool] = False  # whether the sources are category codes, not numbers

    def __init_subclass__(cls, operations: Sequence[Operation] = ()) -> None:
        _TRANSFORMS.update(dict.fromkeys(operations, cls))

    def __init__(self, feature: DerivedFeature, schema: Schema) -> None:
        self.feature = feature
        self.schema = schema

    @staticmethod
    def of(feature: DerivedFeature, schema: Schema) -> "Transform":
        """The definition for a feature's operation."""
        if feature.operation not in _TRANSFORMS:
            raise NotImplementedError(f"no Transform defines the operation {feature.operation!r}.")
        return (_Nested if feature.inner else _TRANSFORMS[feature.operation])(feature, schema)

    @abstractmethod
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        """The feature, from its encoded source columns."""

    @abstractmethod
    def partials(self, sources: Sequence[Floats]) -> Sequence[Floats | float]:
        """The feature's derivative with respect to each source."""

    def recoded(self, new: Schema) -> DerivedFeature:
        """The same feature for a schema with other category codes or origins.

        Unless a subclass says how to convert it, the sources must be encoded alike in both.
        """
        for index in self.feature.sources:
            before, after = self.schema.column(index), new.column(index)
            if (before.origin, before.categories) != (after.origin, after.categories):
                raise ParameterError.of(
                    "the models measure column {column} from different origins.",
                    column=new.name(index),
                )
        return self.feature

    def is_valid(self) -> bool:
        """Whether a feature that was read from a file is safe to compute."""
        return len(self.feature.sources) == self.n_sources


class _Lookup(Transform, operations=LOOKUPS):
    takes_codes = True

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return ops.look_up(self.feature, sources)

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [0.0] * len(sources)

    def recoded(self, new: Schema) -> DerivedFeature:
        """A category that this model has not seen gets the entries of its unlisted ones."""
        keys, values = self.feature.keys, self.feature.values
        for place, source in enumerate(reversed(self.feature.sources)):
            before, after = self.schema.column(source), new.column(source)
            unlisted = len(before.categories)
            old_codes = [before.codes.get(label, unlisted) for label in after.categories]
            # A key has one digit for each source. This gives the old digit for each new one.
            old_digits = np.array([-1, *old_codes, unlisted]) + 1
            order = np.argsort(old_digits, kind="stable")
            shift = place * KEY_BITS
            digits = keys >> shift & (2**KEY_BITS - 1)
            first = np.searchsorted(old_digits[order], digits)
            n_copies = np.searchsorted(old_digits[order], digits, "right") - first
            starts = (first - np.cumsum(n_copies) + n_copies).repeat(n_copies)
            new_digits = order[np.arange(n_copies.sum()) + starts]
            keys = (keys - (digits << shift)).repeat(n_copies) + (new_digits << shift)
            values = values.repeat(n_copies)
        return replace(self.feature, keys=np.sort(keys), values=values[np.argsort(keys)])

    def is_valid(self) -> bool:
        sources = self.feature.sources
        return (
            1 <= len(sources) <= MAX_LOOKUP_SOURCES
            and all(self.schema.column(j).kind is ColumnKind.CATEGORIES for j in sources)
            and _has_sorted_keys(self.feature)
        )


def _has_sorted_keys(feature: DerivedFeature) -> bool:
    keys = feature.keys
    return len(keys) == len(feature.values) > 0 and bool((keys[1:] > keys[:-1]).all())


class _Difference(Transform, operations=[Operation.DIFFERENCE]):
    n_sources = 2

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return sources[0] - sources[1]

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [1.0, -1.0]


class _Sum(Transform, operations=[Operation.SUM]):
    n_sources = 2

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return sources[0] + sources[1]

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [1.0, 1.0]


class _Product(Transform, operations=[Operation.PRODUCT]):
    n_sources = 2

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return sources[0] * sources[1]

    def partials(self, sources: Sequence[Floats]) -> Sequence[Floats]:
        return [sources[1], sources[0]]


class _Ratio(Transform, operations=[Operation.RATIO]):
    n_sources = 2

    def _divisor(self, values: Value) -> Value:
        floor = self.feature.min_divisor
        values = np.abs(values) if self.feature.abs_divisor else values
        return np.where(values < floor, floor, values) if floor > -np.inf else values

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return sources[0] / self._divisor(sources[1])

    def partials(self, sources: Sequence[Floats]) -> Sequence[Floats]:
        divisor = self._divisor(sources[1])
        sign = np.sign(sources[1]) if self.feature.abs_divisor else 1.0
        is_above_floor = divisor > self.feature.min_divisor
        return [1 / divisor, -sources[0] / divisor**2 * sign * is_above_floor]

    def is_valid(self) -> bool:
        floor = self.feature.min_divisor
        is_plain = floor == -np.inf and not self.feature.abs_divisor
        return super().is_valid() and (is_plain or 0 < floor < np.inf)


class _Nested(Transform):
    """Arithmetic on three columns: an operation on the inner one's result and the last column."""

    n_sources = 3

    def __init__(self, feature: DerivedFeature, schema: Schema) -> None:
        super().__init__(feature, schema)
        assert feature.inner
        self._inner = Transform.of(DerivedFeature(feature.inner, feature.sources[:2]), schema)
        self._outer = Transform.of(
            replace(feature, sources=feature.sources[1:], inner=None), schema
        )

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return self._outer.compute(ops, [self._inner.compute(ops, sources[:2]), sources[2]])

    def partials(self, sources: Sequence[Floats]) -> Sequence[Floats | float]:
        no_ops: Any = None  # arithmetic needs none
        inner = self._inner.compute(no_ops, sources[:2])
        by_inner, by_last = self._outer.partials([inner, sources[2]])
        return [*(by_inner * partial for partial in self._inner.partials(sources[:2])), by_last]

    def is_valid(self) -> bool:
        is_known = self.feature.inner in INNER_OPERATIONS and self.feature.operation in ARITHMETIC
        return super().is_valid() and is_known and self._outer.is_valid()


class _Masked(Transform, operations=[Operation.MASKED]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        (values,), (low, high) = sources, self.feature.masked
        return np.where((values < low) | (values > high), values, np.nan)

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [1.0]

    def is_valid(self) -> bool:
        return super().is_valid() and self.feature.masked[0] <= self.feature.masked[1]


def text_norm(length: Value) -> Value:
    """What a text's sum of weights is divided by, so that long texts do not score extremely.

    On seven real columns this did as well as TF-IDF's Euclidean norm, and it needs no more weights.
    """
    return np.sqrt(length + _LENGTH_OFFSET)


class _TextLength(Transform, operations=[Operation.TEXT_LENGTH]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        length = ops.text_length(self.feature.sources[0])
        return np.where(length > 1, length, np.nan)  # a text without words counts as missing

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [0.0]

    def recoded(self, new: Schema) -> DerivedFeature:
        return self.feature

    def is_valid(self) -> bool:
        feature = self.feature
        return (
            super().is_valid()
            and self.schema.column(feature.sources[0]).kind is ColumnKind.CATEGORIES
            and len(feature.deciles) == N_DECILES
            and len(feature.values) == len(feature.substrings)
            and bool(np.isfinite([*feature.deciles, *feature.values]).all())
            and all(
                0 < len(substring) <= MAX_SUBSTRING_LENGTH and substring in normalised(substring)
                for substring in feature.substrings
            )
        )


class _TextScore(_TextLength, operations=[Operation.TEXT_SCORE, Operation.TEXT_TOPIC]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        feature = self.feature
        total = ops.substring_sum(feature.sources[0], feature.substrings, feature.values)
        length = ops.text_length(feature.sources[0])
        # A missing text scores 0, which linear leaves can use. Its length still shows the gap.
        return np.where(length > 1, total / text_norm(length), 0.0)

    def is_valid(self) -> bool:
        return super().is_valid() and len(self.feature.substrings) > 0


def _remainder(number: Value, divisor: int) -> Value:
    """The databases have no remainder of floats in common."""
    return number - np.floor(number / divisor) * divisor


def _days_into_year(days: Value) -> Value:
    """Days since the year began, from days since the start of a 400-year cycle.

    Years must be counted so that each leap year is the last of its four.
    """
    into_century = np.floor(_remainder(days * 4 + 3, 146097) / 4)
    return np.floor(_remainder(into_century * 4 + 3, 1461) / 4)


def days_since_march(days: Value) -> Value:
    """Days since 1 March, from days since 1970. A date has the same number in every year."""
    return _days_into_year(days + 719468)  # from 1 March of year 0


def weekday(days: Value) -> Value:
    """The weekday, with Monday as 0, from days since 1970, which began on a Thursday."""
    return _remainder(days + 3, 7)


class _CalendarPart(Transform):
    """A part of a date. The origin is added in days and seconds, which keeps the fraction exact."""

    @property
    def _origin(self) -> int:
        return self.schema.column(self.feature.sources[0]).origin

    def _seconds(self, encoded: Value) -> Value:
        """Seconds since the midnight before the origin."""
        return encoded + self._origin % DAY

    def _days(self, encoded: Value) -> Value:
        """Whole days since 1970."""
        return np.floor(self._seconds(encoded) / DAY) + self._origin // DAY

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [0.0]

    def recoded(self, new: Schema) -> DerivedFeature:
        return self.feature  # it adds back whichever origin the schema has


class _Hour(_CalendarPart, operations=[Operation.HOUR]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return _remainder(self._seconds(sources[0]), DAY) / HOUR

    def partials(self, sources: Sequence[Floats]) -> Sequence[float]:
        return [1 / HOUR]


class _Weekday(_CalendarPart, operations=[Operation.WEEKDAY]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return weekday(self._days(sources[0]))


class _DayOfYear(_CalendarPart, operations=[Operation.DAY_OF_YEAR]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        return _days_into_year(self._days(sources[0]) + 719162) + 1  # from 1 January of year 1


class _DayOfMonth(_CalendarPart, operations=[Operation.DAY]):
    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        # Counted from March, the months' lengths repeat: every five have 153 days.
        since_march = days_since_march(self._days(sources[0]))
        return np.floor(_remainder(since_march * 5 + 2, 153) / 5) + 1


class _Holiday(_CalendarPart, operations=[Operation.HOLIDAY]):
    """A lookup whose two codes are the days since 1 March and the weekday."""

    def compute(self, ops: FeatureOps, sources: Sequence[Value]) -> Value:
        days = self._days(sources[0])
        return ops.look_up(self.feature, [days_since_march(days), weekday(days)])

    def is_valid(self) -> bool:
        return super().is_valid() and _has_sorted_keys(self.feature)
