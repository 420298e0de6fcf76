"""Learning what a column is, and turning its values into the numbers that trees see."""

from collections.abc import Sequence

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import Communicator
from slopewood.data.readers import ColumnValues
from slopewood.errors import ColumnTypeError
from slopewood.model.schema import KEY_BITS, PLAIN, Column, ColumnKind, Label

CATEGORIES_PER_FEATURE = 254  # a byte also holds "missing" and "any other"
MAX_CATEGORIES = 16 * CATEGORIES_PER_FEATURE
MIN_CATEGORY_ROWS = 2
_MIN_SHARE = 5e-5  # below this a whole further feature would serve about 1% of the rows
_EXACT_INTEGERS = 2**53


def describe(
    values: ColumnValues,
    weight: Floats | None,
    keeps_rare: bool,
    comm: Communicator,
    n_copies: Ints | None,
) -> Column:
    """Describe a training column from its rows of positive weight.

    A category of a single row is never listed, as it may identify that row; `n_copies` says how
    often each row occurs. Only target statistics can use other rare categories, so in a column of
    many those are listed only with `keeps_rare`.
    """
    counted = values.present() if weight is None else values.present() & (weight > 0)
    if not comm.allreduce_any(counted.any()):
        return Column(ColumnKind.NOTHING)
    if values.kind is ColumnKind.CATEGORIES:
        return _describe_categories(values, counted, weight, keeps_rare, comm, n_copies)
    if values.data.dtype.kind not in "iu" or values.data.itemsize < 8:
        return PLAIN
    whole = values.data[counted]
    largest = max(-int(whole.min(initial=0)), int(whole.max(initial=0)))
    if values.kind is ColumnKind.NUMBERS and not comm.allreduce_any(largest >= _EXACT_INTEGERS):
        return PLAIN
    # The median, as a sentinel such as the smallest int64 would make a useless origin.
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
    n_rows = np.bincount(codes, minlength=len(labels))
    mass = n_rows if weight is None else np.bincount(codes, weight[counted], len(labels))
    if n_copies is not None:
        n_rows = np.bincount(codes, 1 / n_copies[counted], len(labels))
    labels, (n_rows, mass) = comm.allreduce_tally(labels, np.array([n_rows, mass], float))
    mass = mass.astype(np.float32)  # so that the order of a sum cannot break a tie
    is_common = keeps_rare | (mass >= _MIN_SHARE * mass.sum())
    is_few = np.count_nonzero(n_rows) <= CATEGORIES_PER_FEATURE
    kept = np.flatnonzero((n_rows.round() >= MIN_CATEGORY_ROWS) & (is_few | is_common))
    ranked = sorted(kept.tolist(), key=lambda code: (-mass[code], repr(labels[code])))
    most = 2**KEY_BITS - 2 if keeps_rare else MAX_CATEGORIES
    is_text = isinstance(labels[int(n_rows.argmax())], str)
    return Column(
        ColumnKind.CATEGORIES, tuple(labels[code] for code in ranked[:most]), is_text=is_text
    )


def encode(values: ColumnValues, column: Column, name: str) -> Array:
    """A column as float32 or float64, with NaN for missing."""
    if column.kind is not values.kind:
        if column.kind is ColumnKind.NOTHING or not values.present().any():
            return np.full(len(values.data), np.nan, np.float32)
        values = _reinterpret(values, column, name)
    if column.kind is ColumnKind.CATEGORIES:
        return _encode_categories(values, column, name)
    if column.origin or values.ticks_per_second > 1:
        numbers = _from_origin(values, column.origin)
    else:
        fits_single = values.data.itemsize <= 2 or values.data.dtype == np.float32
        numbers = np.require(values.data, np.float32 if fits_single else np.float64, ["C", "A"])
    return numbers if values.missing is None else np.where(values.missing, np.nan, numbers)


def _from_origin(values: ColumnValues, origin: int) -> Array:
    if values.data.dtype.kind not in "iu" or values.data.itemsize < 8:
        return values.data.astype(np.float64) - origin
    whole, ticks = np.divmod(values.data, values.ticks_per_second)
    # Subtracting by halves is exact and cannot overflow.
    high = (whole >> 32).astype(np.float64) - (origin >> 32)
    low = (whole & 0xFFFFFFFF).astype(np.float64) - (origin & 0xFFFFFFFF)
    return high * 2.0**32 + low + ticks / values.ticks_per_second


def _encode_categories(values: ColumnValues, column: Column, name: str) -> Array:
    other = len(column.categories)
    codes = [column.codes.get(label, other) for label in values.labels]
    if other and min(codes, default=other) == other and values.present().any():
        is_text = isinstance(values.labels[values.data.max()], str)
        if all(isinstance(label, str) != is_text for label in column.categories):
            before = f"categories such as {column.categories[0]!r}"
            raise _retyped(name, before, "text" if is_text else "numbers")
    return np.array([*codes, np.nan], np.float32).take(values.data)


def _reinterpret(values: ColumnValues, column: Column, name: str) -> ColumnValues:
    """Numbers mean the same whether or not their column is declared categorical."""
    present = values.present()
    if (column.kind, values.kind) == (ColumnKind.CATEGORIES, ColumnKind.NUMBERS):
        labels, codes = np.unique(values.data, return_inverse=True)
        return ColumnValues(
            column.kind, np.where(present, codes, -1), labels=tuple(labels.tolist())
        )
    is_text = any(isinstance(label, str) for label in values.labels)
    if (column.kind, values.kind) == (ColumnKind.NUMBERS, ColumnKind.CATEGORIES) and not is_text:
        return ColumnValues(column.kind, np.array(values.labels)[values.data], ~present)
    raise _retyped(name, column.kind, "text" if is_text else values.kind)


def _retyped(name: str, before: str, now: str) -> ColumnTypeError:
    return ColumnTypeError(f"column {name!r} held {before} in training, but holds {now} now.")
