"""Rows to learn from or to score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.boosting.holdout import Splitter
from slopewood.data.table import Table
from slopewood.data.target_encoding import TargetEncoder
from slopewood.losses.base import Labels, Loss
from slopewood.losses.regression import Tweedie
from slopewood.model.schema import LEARNED_LOOKUPS, DerivedFeature, Operation, Schema


@dataclass(frozen=True)
class Dataset:
    """A table with what is known about each row."""

    table: Table
    labels: Labels
    start_margin: Floats | None = None  # (outputs, rows), in place of the baseline
    offset: Floats | None = None  # added to either
    shares: Floats | None = None  # each row's own chance of being sampled
    # A training set's. It is made when first asked for, as a plain fit needs none.
    find_splitter: Callable[[], Splitter] | None = None

    @property
    def splitter(self) -> Splitter:
        """How these rows are held out."""
        assert self.find_splitter
        return self.find_splitter()


def exposure_weights(examples: Dataset, loss: Loss) -> Floats | None:
    """What makes a Tweedie or gamma fit to amounts the same as one to rates, weighted by exposure.

    An amount is a sum over its exposure, so its relative variance falls as the exposure grows.
    """
    table, column = examples.table, examples.table.schema.exposure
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
    """Give the sets a schema's derived columns, with lookups learned from the first set.

    Its own rows get values that their targets have not reached. Those `held_out` count as new.
    With `keeps_lookups`, those already learned stay, and all rows count as new to them unless
    they are the very rows that the lookups were learned from.
    """
    train = sets[0]
    derived = list(schema.derived)
    own_values = {}
    if lookups := [index for index, own in enumerate(derived) if own.operation in LEARNED_LOOKUPS]:
        labels = train.labels if held_out is None else train.labels.without(held_out)
        values, mass = loss.signal(labels, train.offset)
        weight = np.ones(len(labels)) if labels.weight is None else labels.weight
        units = train.splitter.units, train.splitter.n_copies
        statistics = TargetEncoder(train.table, values, weight, mass, seed, *units)
        for index in lookups:
            lookup = derived[index]
            if lookup.operation is Operation.MEAN:
                learned, column = statistics.mean(lookup.sources, lookup.statistic)
            else:
                learned, column = statistics.count(lookup.sources)
            if not (keeps_lookups and len(lookup.keys)):
                derived[index] = lookup = learned
            if _is_same(learned, lookup):
                own_values[schema.n_columns + index] = column
    schema = replace(schema, derived=tuple(derived))
    return [
        replace(own, table=own.table.with_schema(schema, own_values if own is train else {}))
        for own in sets
    ]
