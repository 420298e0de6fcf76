"""One column's values, in a form that no longer depends on the library they came from."""

import datetime as dt
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from slopewood.arrays import Array
from slopewood.errors import ColumnTypeError, DataError
from slopewood.model.schema import Kind, Label

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class Values:
    """Numbers as they came, clock ticks, or positions in `labels` with -1 for missing."""

    kind: Kind
    data: Array
    missing: Array | None = None  # for integers, which have no NaN
    ticks_per_second: int = 1
    labels: tuple[Label, ...] = ()
    order: tuple[Label, ...] = ()  # every category that an ordered type declares, lowest first

    def present(self) -> Array:
        """Which rows have a value."""
        if self.kind is Kind.CATEGORIES:
            return self.data >= 0
        present = self.data == self.data
        return present if self.missing is None else present & ~self.missing


def from_array(array: Array, what: str) -> Values:
    """Read a one-dimensional array of any dtype; `what` names it in errors."""
    if isinstance(array, np.ma.MaskedArray):
        return from_array(np.array(array.tolist(), dtype=object), what)
    if array.dtype.kind in "biuf":
        return Values(Kind.NUMBERS, array)
    if array.dtype.kind in "Mm":
        return from_times(array, Kind.DATES if array.dtype.kind == "M" else Kind.DURATIONS)
    if array.dtype.kind == "c":
        raise DataError(f"Complex data not supported: {what} holds complex numbers.")
    return from_objects(*factorize(array, what), what)


def from_times(times: Array, kind: Kind) -> Values:
    """Read datetime64 or timedelta64 values."""
    unit, multiple = np.datetime_data(times.dtype)
    if unit not in _TICKS_PER_SECOND or multiple != 1 or not times.dtype.isnative:
        unit = "ns" if unit in ("ms", "us", "ns", "ps", "fs", "as") else "s"
        times = times.astype(f"{times.dtype.kind}8[{unit}]")
    return Values(kind, times.view(np.int64), np.isnat(times), _TICKS_PER_SECOND[unit])


def factorize(array: Array, what: str) -> tuple[Array, list[Any]]:
    """Each element's position among the distinct elements, and those."""
    items = array.tolist()
    try:
        positions = {item: position for position, item in enumerate(dict.fromkeys(items))}
    except TypeError:
        raise unusable(what, next(item for item in items if not item.__hash__)) from None
    return np.fromiter(map(positions.__getitem__, items), np.int64, len(items)), list(positions)


def unusable(what: str, example: object) -> ColumnTypeError:
    """The error for a cell that is not a single plain value."""
    return ColumnTypeError(
        f"{what} holds {example!r:.60}; each argument must be a string, a number, a date or "
        "a duration."
    )


def is_missing(item: Any) -> bool:
    """Whether an object is None, NaN, NaT or pandas' NA."""
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None) or item != item


def refuse_rows(bad: Array, array: Array, what: str, rule: str) -> None:
    """Name the first bad row."""
    if bad.any():
        row = int(np.argmax(bad))
        found = "NaN or missing" if is_missing(array[row]) else array[row]
        raise DataError(f"{what} must be {rule}, but row {row} is {found}.")


def from_categories(codes: Array, labels: list[Any], order: Sequence[Any] = ()) -> Values:
    """Read positions in a list of labels of any type."""
    absent = [is_missing(label) for label in labels]
    if any(absent):
        codes = np.where(np.array([*absent, True])[codes], -1, codes)
    small = codes.astype(np.min_scalar_type(-len(labels) - 1))
    return Values(
        Kind.CATEGORIES,
        small,
        labels=tuple(map(_as_label, labels)),
        order=tuple(map(_as_label, order)),
    )


def _as_label(item: Any) -> Label:
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, np.bool_ | np.number):
        item = item.item()
    return item if type(item) in (int, float, bool) else str(item)


def from_objects(codes: Array, items: list[Any], what: str) -> Values:
    """Read positions in a list of Python objects, whose types decide the column's kind."""
    if all(type(item) is str for item in items):
        return from_categories(codes, items)
    kinds = [None if is_missing(item) else _kind_of(item, what) for item in items]
    examples = {kind: index for index, kind in reversed(list(enumerate(kinds))) if kind}
    if len(examples) > 1:
        found = (f"{items[i]!r} in row {np.argmax(codes == i)}" for i in sorted(examples.values()))
        raise ColumnTypeError(
            f"{what} mixes types: {' and '.join(found)}. Convert it to numbers, or to text if "
            "its values are categories."
        )
    kind = next(iter(examples), Kind.CATEGORIES)
    if kind is Kind.CATEGORIES:
        return from_categories(codes, items)
    # The added last entry serves code -1.
    missing = np.array([found is None for found in kinds] + [True])
    filled = [item for item, found in zip(items, kinds, strict=True) if found]
    if kind is Kind.NUMBERS:
        whole = all(isinstance(n, Integral) and abs(int(n)) < 2**63 for n in filled)
        distinct = Values(kind, np.array(filled, np.int64 if whole else np.float64))
    else:
        distinct = from_times(np.array([_as_time(item) for item in filled]), kind)
    data = np.zeros(len(missing), distinct.data.dtype)
    data[~missing] = distinct.data
    return Values(kind, data[codes], missing[codes], distinct.ticks_per_second)


def _kind_of(item: Any, what: str) -> Kind:
    if isinstance(item, dt.timedelta | np.timedelta64 | dt.time):
        return Kind.DURATIONS
    if isinstance(item, Real | Decimal | np.bool_):
        return Kind.NUMBERS
    if isinstance(item, dt.date | np.datetime64) or hasattr(item, "start_time"):
        return Kind.ZONED_DATES if getattr(item, "tzinfo", None) else Kind.DATES
    # An object without a text of its own would be labelled by its address.
    is_anonymous = all(
        getattr(type(item), n) is getattr(object, n) for n in ("__str__", "__repr__")
    )
    if is_anonymous or isinstance(item, complex | tuple | frozenset):
        raise unusable(what, item)
    return Kind.CATEGORIES


def _as_time(item: Any) -> Any:
    item = getattr(item, "start_time", item)  # a pandas Period
    if hasattr(item, "asm8"):  # pandas' own scalars keep nanoseconds
        return item.asm8
    if isinstance(item, dt.time):
        item = dt.datetime.combine(dt.date.min, item, tzinfo=None) - dt.datetime.min
    if isinstance(item, dt.timedelta | np.timedelta64):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None):
        item = item.astimezone(dt.UTC).replace(tzinfo=None)
    return np.datetime64(item)
