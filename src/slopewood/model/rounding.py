"""Making a model's file small: its numbers get fewer bits, and its columns fewer categories."""

from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.model.ensemble import NODE, Ensemble
from slopewood.model.schema import KEY_BITS, DerivedFeature, Operation, Schema

_ESTIMATES = (Operation.MEAN, Operation.TEXT_SCORE, Operation.TEXT_TOPIC)


def _rounded(values: Floats, max_steps: Floats | float) -> Floats:
    """Multiples of the largest power of two up to `max_steps`. A step of 0 changes nothing."""
    with np.errstate(all="ignore"):
        steps = np.exp2(np.floor(np.log2(max_steps)))
        nearest = np.round(values / steps) * steps + 0.0  # which turns -0.0 into 0.0
    return np.where(np.isfinite(nearest), nearest, values)


def _rounded_feature(feature: DerivedFeature) -> DerivedFeature:
    if feature.operation not in _ESTIMATES:
        return feature
    return replace(feature, values=_rounded(feature.values, feature.values.std() / 16))


def rounded_schema(schema: Schema) -> Schema:
    """A schema with rounded target encodings, weights of words, and deciles."""
    if profile := schema.profile:
        with np.errstate(invalid="ignore"):
            gaps = np.diff(profile.deciles).min(axis=1, keepdims=True)
        profile = replace(profile, deciles=_rounded(profile.deciles, gaps / 8))
    return replace(schema, derived=tuple(map(_rounded_feature, schema.derived)), profile=profile)


def with_frequent_categories(schema: Schema, columns: list[int], n_kept: int) -> Schema:
    """Keep only some columns' first categories, which are their commonest, and those lookups' keys.

    The trees' codes beyond `n_kept` become invalid.
    """
    encoded = {
        j: replace(column, categories=column.categories[:n_kept]) if j in columns else column
        for j, column in schema.encoded.items()
    }
    derived = []
    for feature in schema.derived:
        is_kept = np.ones(len(feature.keys), bool)
        for place, source in enumerate(reversed(feature.sources)):
            if source in columns:
                is_kept &= (feature.keys >> place * KEY_BITS) % 2**KEY_BITS <= n_kept
        if not is_kept.all():
            # A lookup cannot be empty, so one without any other key keeps that of missing values.
            keys, values = feature.keys[is_kept], feature.values[is_kept]
            if not len(keys):
                keys, values = np.zeros(1, np.int64), np.array([feature.default])
            feature = replace(feature, keys=keys, values=values)
        derived.append(feature)
    return replace(schema, encoded=encoded, derived=tuple(derived))


def _short_thresholds(thresholds: Floats, ordered: Floats) -> Floats:
    """Round thresholds, so that under 1% of the `ordered` values on either side cross them."""
    ranks = np.searchsorted(ordered, thresholds)
    slack = np.minimum(ranks, len(ordered) - ranks) // 128
    padded = np.concatenate([[np.nan], ordered, [np.nan]])
    with np.errstate(all="ignore"):
        room = np.minimum(
            thresholds - padded[ranks - slack], padded[ranks + slack + 1] - thresholds
        )
    return _rounded(thresholds, room)


def rounded_trees(ensemble: Ensemble, columns: dict[int, Floats], steps: Floats) -> Ensemble:
    """Trees with rounded thresholds and constant leaves, and without their training statistics.

    `columns` has each feature's sorted values, and `steps` the precision of each output.
    """
    nodes = np.zeros(len(ensemble.nodes), NODE)
    for name in "column", "left", "first", "size", "missing_left":
        nodes[name] = ensemble.nodes[name]
    is_split = nodes["left"] > 0
    by_node = np.resize(steps, ensemble.n_trees).repeat(np.diff(ensemble.starts[:, 0]))
    nodes["value"] = np.where(is_split, 0.0, _rounded(ensemble.nodes["value"], by_node))
    for index, ordered in columns.items():
        chosen = is_split & (nodes["column"] == index) & (nodes["size"] == 0)
        nodes["threshold"][chosen] = _short_thresholds(ensemble.nodes["threshold"][chosen], ordered)
    return replace(ensemble, nodes=nodes)
