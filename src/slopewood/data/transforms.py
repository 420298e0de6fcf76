"""Computing derived features on NumPy arrays. `model.preprocessing` defines them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.data.bin_edges import search_edges
from slopewood.model.preprocessing import MAX_EXACT_INTEGER, Transform
from slopewood.model.schema import KEY_BITS, DerivedFeature, Schema


def lookup_keys(columns: Sequence[Array]) -> Ints:
    """One number for each combination of category codes."""
    keys = np.zeros(len(columns[0]), np.int64)
    for codes in columns:
        keys = keys << KEY_BITS | np.fmax(codes + 1, 0).astype(np.int64)
    return keys


def values_at(feature: DerivedFeature, keys: Ints) -> Floats:
    """A lookup's value for each key."""
    if 2 ** (len(feature.sources) * KEY_BITS) <= MAX_EXACT_INTEGER:
        # Such keys are exact as floats, which are much faster to search.
        at = search_edges(feature.keys.astype(np.float64), keys) - 1
    else:
        at = np.searchsorted(feature.keys, keys).clip(max=len(feature.keys) - 1)
    return np.where(feature.keys[at] == keys, feature.values[at], feature.default)


@dataclass(frozen=True)
class _ArrayOps:
    schema: Schema

    def look_up(self, feature: DerivedFeature, codes: Sequence[Array]) -> Floats:
        keys = lookup_keys(codes)
        if len(codes) > 1:
            return values_at(feature, keys)
        table = np.full(len(self.schema.column(feature.sources[0]).categories) + 2, feature.default)
        table.put(feature.keys, feature.values, mode="clip")
        return table.take(keys, mode="clip")


def derive(feature: DerivedFeature, schema: Schema, columns: Sequence[Array]) -> Floats:
    """A derived feature, from its encoded source columns."""
    transform = Transform.of(feature, schema)
    if not transform.takes_codes:  # codes are exact in float32
        columns = [column.astype(np.float64, copy=False) for column in columns]
    with np.errstate(all="ignore"):
        return transform.compute(_ArrayOps(schema), columns)
