"""Computing derived features on NumPy arrays. `model.preprocessing` defines them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.data.bin_edges import search_edges
from slopewood.data.readers import ColumnValues
from slopewood.model.preprocessing import MAX_EXACT_INTEGER, Transform
from slopewood.model.schema import KEY_BITS, DerivedFeature, Schema
from slopewood.model.text import Substrings, normalised

_BATCH_TEXTS = 4096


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
    # For a text feature: the lengths of the normalised strings, and their sums of its weights.
    lengths: Floats = field(default_factory=lambda: np.empty(0))
    sums: Floats = field(default_factory=lambda: np.empty(0))

    def text_length(self, column: int) -> Floats:
        return self.lengths

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Floats:
        return self.sums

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


@lru_cache(maxsize=16)
def _joined(features: tuple[DerivedFeature, ...]) -> tuple[Substrings, Floats]:
    """Some features' substrings and weights (substrings, features), so one search serves all."""
    positions: dict[str, int] = {}
    rows = [[positions.setdefault(x, len(positions)) for x in f.substrings] for f in features]
    weights = np.zeros((len(positions), len(features)))
    for place, feature in enumerate(features):
        weights[rows[place], place] = feature.values
    return Substrings(positions), weights


def derive_from_text(schema: Schema, column: int, text: ColumnValues) -> dict[int, Floats]:
    """All of a column's text features, by their indices, from its strings."""
    features = schema.features_of_text(column)
    transforms = [Transform.of(feature, schema) for feature in features.values()]
    substrings, weights = _joined(tuple(features.values()))
    labels = *text.labels, ""  # the last is for the code -1, which means missing
    by_label = np.empty((len(features), len(labels)))
    for start in range(0, len(labels), _BATCH_TEXTS):
        texts = [normalised(str(label)) for label in labels[start : start + _BATCH_TEXTS]]
        lengths = np.fromiter(map(len, texts), np.float64)
        by_feature = zip(by_label, transforms, substrings.sums(texts, weights).T, strict=True)
        for values, transform, sums in by_feature:
            ops = _ArrayOps(schema, lengths, sums)
            values[start : start + len(texts)] = transform.compute(ops, [])
    return dict(zip(features, by_label.take(text.data, axis=1), strict=True))
