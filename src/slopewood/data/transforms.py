"""Computing derived columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import inline_jit
from slopewood.data.bin_edges import search_edges
from slopewood.model.schema import KEY_BITS, LOOKUPS, DerivedFeature, Operation, Schema

_ARITHMETIC = {
    Operation.DIFFERENCE: np.subtract,
    Operation.SUM: np.add,
    Operation.PRODUCT: np.multiply,
    Operation.RATIO: np.divide,
}
CALENDAR = (Operation.HOUR, Operation.WEEKDAY, Operation.DAY, Operation.DAY_OF_YEAR)
_HOUR, _WEEKDAY, _DAY_OF_MONTH, _DAY_OF_YEAR = range(4)
DAY = 86400


def lookup_keys(columns: Sequence[Array]) -> Ints:
    """One number for each combination of category codes."""
    keys = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        keys = keys << KEY_BITS | np.fmax(codes + 1, 0).astype(np.int64)
    return keys


def look_up(derived: DerivedFeature, keys: Ints) -> Floats:
    """A lookup's value for each key."""
    if len(derived.sources) * KEY_BITS <= 53:  # exact as floats, whose search is much faster
        at = search_edges(derived.keys.astype(np.float64), keys) - 1
    else:
        at = np.searchsorted(derived.keys, keys).clip(max=len(derived.keys) - 1)
    return np.where(derived.keys[at] == keys, derived.values[at], derived.default)


@inline_jit
def _remainder(number: Any, divisor: int) -> Any:
    return number - np.floor(number / divisor) * divisor


@inline_jit
def calendar_part(part: int, seconds: Any, origin_days: float, origin_seconds: float) -> Any:
    """One of `CALENDAR`, by its position. It takes numbers, arrays and the exports' symbols."""
    seconds = seconds + origin_seconds
    if part == _HOUR:
        return _remainder(seconds, DAY) / 3600
    days = np.floor(seconds / DAY) + origin_days
    if part == _WEEKDAY:
        return _remainder(days + 3, 7)  # 0 is Monday
    # Counted from 1 January of year 1, each cycle of years ends with its leap year. Counted from
    # 1 March of year 0, the months' lengths also repeat: 153 days in each five.
    days = days + (719162 if part == _DAY_OF_YEAR else 719468)
    of_century = np.floor(_remainder(days * 4 + 3, 146097) / 4)
    of_year = np.floor(_remainder(of_century * 4 + 3, 1461) / 4)
    if part == _DAY_OF_YEAR:
        return of_year + 1
    return np.floor(_remainder(of_year * 5 + 2, 153) / 5) + 1


def calendar_column(derived: DerivedFeature, schema: Schema, seconds: Any) -> Any:
    """A calendar part, from its encoded source."""
    origin = divmod(schema.column(derived.sources[0]).origin, DAY)
    return calendar_part(CALENDAR.index(derived.operation), seconds, *origin)


def divisor(ratio: DerivedFeature, values: Array) -> Floats:
    """What a ratio divides by, from its second source."""
    values = np.abs(values) if ratio.abs_divisor else values
    return np.maximum(values, ratio.min_divisor, dtype=np.float64)


def derive(derived: DerivedFeature, schema: Schema, columns: Sequence[Array]) -> Array:
    """A derived column, from its encoded sources."""
    if derived.operation in LOOKUPS:
        keys = lookup_keys(columns)
        if len(columns) > 1:
            return look_up(derived, keys)
        table = np.full(len(schema.column(derived.sources[0]).categories) + 2, derived.default)
        table.put(derived.keys, derived.values, mode="clip")
        return table.take(keys, mode="clip")
    with np.errstate(all="ignore"):
        if derived.operation is Operation.RATIO:
            columns = columns[0], divisor(derived, columns[1])
        if derived.operation in _ARITHMETIC:
            return _ARITHMETIC[derived.operation](*columns, dtype=np.float64)
        values = columns[0].astype(np.float64, copy=False)
        if derived.operation in CALENDAR:
            return calendar_column(derived, schema, values)
        low, high = derived.masked
        return np.where((values < low) | (values > high), values, np.nan)
