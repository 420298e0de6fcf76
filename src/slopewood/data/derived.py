"""Computing derived columns."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Array, Ints
from slopewood.model.schema import KEY_BITS, LOOKUPS, Derived, Operation, Schema

_ARITHMETIC = {
    Operation.DIFFERENCE: np.subtract,
    Operation.SUM: np.add,
    Operation.PRODUCT: np.multiply,
    Operation.RATIO: np.divide,
}
_DAY = 86400
_MOST_DAYS = 1e12


def lookup_keys(columns: Sequence[Array]) -> Ints:
    """One number for each combination of category codes."""
    keys = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        keys = keys << KEY_BITS | np.fmax(codes + 1, 0).astype(np.int64)
    return keys


def derive(derived: Derived, schema: Schema, columns: Sequence[Array]) -> Array:
    """A derived column, from its encoded sources."""
    if derived.operation in LOOKUPS:
        keys = lookup_keys(columns)
        if len(columns) == 1:
            table = np.full(len(schema.column(derived.sources[0]).categories) + 2, derived.default)
            table.put(derived.keys, derived.values, mode="clip")
            return table.take(keys, mode="clip")
        at = np.searchsorted(derived.keys, keys).clip(max=len(derived.keys) - 1)
        return np.where(derived.keys[at] == keys, derived.values[at], derived.default)
    if derived.operation in _ARITHMETIC:
        with np.errstate(all="ignore"):
            return _ARITHMETIC[derived.operation](*columns, dtype=np.float64)
    origin_days, origin_seconds = divmod(schema.column(derived.sources[0]).origin, _DAY)
    days, seconds = np.divmod(columns[0] + origin_seconds, _DAY)
    days += origin_days
    if derived.operation is Operation.HOUR:
        return seconds / 3600
    if derived.operation is Operation.WEEKDAY:
        return (days + 3) % 7  # 0 is Monday
    dates = np.nan_to_num(days).clip(-_MOST_DAYS, _MOST_DAYS).astype("M8[D]")
    firsts = dates.astype("M8[M]" if derived.operation is Operation.DAY else "M8[Y]")
    return days - firsts.astype("M8[D]").astype(np.int64) + 1
