"""Learning each column's kind and categories, and encoding columns as NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import Communicator
from slopewood.data.dates import read_dates
from slopewood.data.readers import ColumnValues
from slopewood.errors import ColumnTypeError
from slopewood.model.preprocessing import MAX_EXACT_INTEGER, FromTicks, encode_column
from slopewood.model.schema import KEY_BITS, PLAIN, Column, ColumnKind, Label

CATEGORIES_PER_FEATURE = 254  # a byte must also hold "missing" and "any other"
MAX_CATEGORIES = 16 * CATEGORIES_PER_FEATURE
MIN_CATEGORY_ROWS = 2
# Categories with a smaller share of the rows would fill a feature that covers about 1% of them.
_MIN_CATEGORY_SHARE = 5e-5


def describe(
    values: ColumnValues,
    weight: Floats | None,
    keeps_rare: bool,
    comm: Communicator,
    n_copies: Ints | None,
) -> Column:
    """Describe a training column from its rows of positive weight.

    A category of a single row is never listed, as it may identify that row; `n_copies` says how
    often each row occurs. Other rare categories are useful only to target encoding, so a column
    with many categories lists them only with `keeps_rare`.
    """
    counted = values.present() if weight is None else values.present() & (weight > 0)
    if not comm.allreduce_any(counted.any()):
        return Column(ColumnKind.NOTHING)
    if values.kind is ColumnKind.CATEGORIES:
        return _describe_categories(values, counted, weight, keeps_rare, comm, n_copies)
    if not _is_64_bit_integer(values.data):
        return PLAIN
    whole = values.data[counted]
    largest = max(-int(whole.min(initial=0)), int(whole.max(initial=0)))
    if values.kind is ColumnKind.NUMBERS and not comm.allreduce_any(largest >= MAX_EXACT_INTEGER):
        return PLAIN
    # The median is the origin, because a sentinel such as the smallest int64 would be a bad one.
    median = int(comm.allreduce_quantile(whole, None, 0.5))
    return Column(values.kind, origin=median // values.ticks_per_second)


def _describe_categories(
    values: ColumnValues,
    counted: Array,
    weight: Floats | None,
    keeps_rare: bool,
    comm: Communicator,
    n_copies: Ints | None,
) -> Column:
    codes = values.data[counted]
    labels: Sequence[Label] = values.labels
    n_rows: Array = np.bincount(codes, minlength=len(labels))
    mass = n_rows if weight is None else np.bincount(codes, weight[counted], len(labels))
    if n_copies is not None:
        n_rows = np.bincount(codes, 1 / n_copies[counted], len(labels))
    labels, (n_rows, mass) = comm.allreduce_tally(labels, np.array([n_rows, mass], float))
    mass = mass.astype(np.float32)  # so that the order of a sum cannot break a tie
    is_common = keeps_rare | (mass >= _MIN_CATEGORY_SHARE * mass.sum())
    is_few = np.count_nonzero(n_rows) <= CATEGORIES_PER_FEATURE
    kept = np.flatnonzero((n_rows.round() >= MIN_CATEGORY_ROWS) & (is_few | is_common))
    ranked = sorted(kept.tolist(), key=lambda code: (-mass[code], repr(labels[code])))
    max_listed = 2**KEY_BITS - 2 if keeps_rare else MAX_CATEGORIES
    is_text = isinstance(labels[int(n_rows.argmax())], str)
    return Column(
        ColumnKind.CATEGORIES, tuple(labels[code] for code in ranked[:max_listed]), is_text=is_text
    )


def encode(values: ColumnValues, column: Column, name: str) -> Array:
    """A column as float32 or float64, with NaN for missing."""
    if column.kind not in (values.kind, ColumnKind.NOTHING):
        if not values.present().any():
            return _ArrayOps(name).all_missing(values)
        values = _reinterpret(values, column, name)
    return encode_column(_ArrayOps(name), values, column)


@dataclass(frozen=True)
class _ArrayOps:
    name: str  # of the column, for errors

    def all_missing(self, raw: ColumnValues) -> Array:
        return np.full(len(raw.data), np.nan, np.float32)

    def numbers(self, raw: ColumnValues) -> Array:
        fits_single = raw.data.itemsize <= 2 or raw.data.dtype == np.float32
        numbers = np.require(raw.data, np.float32 if fits_single else np.float64, ["C", "A"])
        return _with_gaps(numbers, raw)

    def category_codes(self, raw: ColumnValues, column: Column) -> Array:
        unlisted = len(column.categories)
        codes = [column.codes.get(label, unlisted) for label in raw.labels]
        if unlisted and min(codes, default=unlisted) == unlisted and raw.present().any():
            is_text = isinstance(raw.labels[raw.data.max()], str)
            if all(isinstance(label, str) != is_text for label in column.categories):
                before = f"categories such as {column.categories[0]!r}"
                raise _retyped(self.name, before, "text" if is_text else "numbers")
        return np.array([*codes, np.nan], np.float32).take(raw.data)

    def integers(self, raw: ColumnValues, column: Column, convert: FromTicks) -> Array:
        if _is_64_bit_integer(raw.data):
            return _with_gaps(convert(raw.data, raw.ticks_per_second), raw)
        # The column has come in a type that float64 holds exactly.
        return _with_gaps(raw.data.astype(np.float64) - column.origin, raw)

    def divmod(self, integers: Array, divisor: int) -> tuple[Array, Array]:
        quotients = integers // divisor  # which NumPy vectorises, unlike its divmod
        return quotients, integers - quotients * divisor

    def to_float(self, integers: Array) -> Floats:
        return integers.astype(np.float64)


def _is_64_bit_integer(data: Array) -> bool:
    return data.dtype.kind in "iu" and data.itemsize == 8


def _with_gaps(numbers: Array, values: ColumnValues) -> Array:
    return numbers if values.missing is None else np.where(values.missing, np.nan, numbers)


def _distinct(data: Array) -> tuple[Array, Array]:
    """The sorted distinct numbers, and each one's position. Small codes need no sorting."""
    filled = np.fmax(data, 0)  # missing values get a position too, which is never read
    if data.dtype.kind != "b" and filled.max(initial=0) < len(data):
        codes = filled.astype(np.intp)
        if ((codes == data) | (data != data)).all():
            is_used = np.bincount(codes) > 0
            return np.flatnonzero(is_used), (is_used.cumsum() - 1)[codes]
    return np.unique(data, return_inverse=True)


def as_categories(values: ColumnValues) -> ColumnValues:
    """Numbers or strings, as if their type were categorical."""
    if values.kind is ColumnKind.CATEGORIES:
        return replace(values, is_declared=True)
    numbers, codes = _distinct(values.data)
    # A column of codes turns into floats as soon as one is missing.
    labels = tuple(int(x) if type(x) is float and x.is_integer() else x for x in numbers.tolist())
    codes = np.where(values.present(), codes, -1)
    return ColumnValues(ColumnKind.CATEGORIES, codes, labels=labels, is_declared=True)


def as_text(values: ColumnValues, name: str) -> ColumnValues:
    """The values of a column that training read as text."""
    if not values.present().any():
        return ColumnValues(ColumnKind.CATEGORIES, np.full(len(values.data), -1))
    if values.kind is not ColumnKind.CATEGORIES:
        raise _retyped(name, "text", values.kind)
    return values


def _reinterpret(values: ColumnValues, column: Column, name: str) -> ColumnValues:
    """Numbers mean the same whether or not their column is declared categorical."""
    present = values.present()
    if (column.kind, values.kind) == (ColumnKind.CATEGORIES, ColumnKind.NUMBERS):
        return as_categories(values)
    if column.date_order and values.kind is ColumnKind.CATEGORIES:
        return read_dates(values, column, name)
    is_text = any(isinstance(label, str) for label in values.labels)
    if (column.kind, values.kind) == (ColumnKind.NUMBERS, ColumnKind.CATEGORIES) and not is_text:
        return ColumnValues(column.kind, np.array(values.labels)[values.data], ~present)
    raise _retyped(name, column.kind, "text" if is_text else values.kind)


def _retyped(name: str, before: str, now: str) -> ColumnTypeError:
    return ColumnTypeError.of(
        "column {column} held {} in training, but holds {} now.", before, now, column=name
    )
