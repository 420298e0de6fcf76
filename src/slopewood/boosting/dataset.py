"""A table with its labels, for training or for validation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.boosting.holdout import Splitter
from slopewood.data.table import Table
from slopewood.data.target_encoding import TargetEncoder
from slopewood.losses.base import Labels, Loss
from slopewood.losses.regression import Tweedie
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LEARNED_LOOKUPS, DerivedFeature, Operation, Schema


@dataclass(frozen=True)
class Dataset:
    """A table with what is known about each row."""

    table: Table
    labels: Labels
    start_margin: Floats | None = None  # (outputs, rows), in place of the baseline
    offset: Floats | None = None  # added to the baseline or the start margin
    shares: Floats | None = None  # each row's probability of being sampled, from class_subsample
    # Only a training set has a splitter. It is made on first use, as a plain fit needs none.
    find_splitter: Callable[[], Splitter] | None = None

    def collective_splitter(self) -> Splitter:
        """How these rows are held out."""
        assert self.find_splitter
        return self.find_splitter()

    def starting_margins(self, ensemble: Ensemble) -> Floats:
        """The rows' margins (outputs, rows) before an ensemble's first tree."""
        return ensemble.starting_margins(len(self.labels), self.start_margin, self.offset)


def exposure_weights(dataset: Dataset, loss: Loss) -> Floats | None:
    """Weights that make a Tweedie or gamma fit to amounts equal a weighted fit to their rates.

    An amount is a sum over its exposure, so its relative variance falls as the exposure grows.
    """
    table, column = dataset.table, dataset.table.schema.exposure
    if column is None or not isinstance(loss, Tweedie) or loss.power == 1:
        return None
    logs = table.offsets_by_column()[column]
    return np.exp((loss.power - 1) * np.where(logs == -np.inf, 0.0, logs))


def _is_same(one: DerivedFeature, other: DerivedFeature) -> bool:
    return np.array_equal(one.keys, other.keys) and np.allclose(one.values, other.values, 1e-9, 0)


def with_schema(
    sets: Sequence[Dataset],
    schema: Schema,
    loss: Loss,
    seed: int,
    held_out: Array | None = None,
    keeps_lookups: bool = False,
) -> list[Dataset]:
    """Give the sets a schema's derived features, with lookups learned from the first set.

    A lookup is a target encoding or a count. To avoid leakage, each training row gets a value that
    was computed without its target, and the `held_out` rows are treated like new rows. With
    `keeps_lookups`, a lookup that was learned before stays. All rows are then new to it, unless
    they are the very rows that it was learned from.
    """
    train = sets[0]
    derived = list(schema.derived)
    training_values = {}
    if lookups := [i for i, feature in enumerate(derived) if feature.operation in LEARNED_LOOKUPS]:
        labels = train.labels if held_out is None else train.labels.without(held_out)
        values, mass = loss.encoding_targets(labels, train.offset)
        weight = np.ones(len(labels)) if labels.weight is None else labels.weight
        units = train.collective_splitter().units, train.collective_splitter().n_copies
        encoder = TargetEncoder(train.table, values, weight, mass, seed, *units)
        for index in lookups:
            lookup = derived[index]
            if lookup.operation is Operation.MEAN:
                learned, by_row = encoder.mean(lookup.sources, lookup.statistic)
            else:
                learned, by_row = encoder.count(lookup.sources)
            if not (keeps_lookups and len(lookup.keys)):
                derived[index] = lookup = learned
            if _is_same(learned, lookup):
                training_values[schema.n_columns + index] = by_row
    schema = replace(schema, derived=tuple(derived))
    return [
        replace(train, table=train.table.with_schema(schema, training_values)),
        *(replace(dataset, table=dataset.table.with_schema(schema)) for dataset in sets[1:]),
    ]
