"""Which training rows are set aside to be scored."""

import math
from copy import copy
from dataclasses import replace

import numpy as np

from slopewood.arrays import Array, Floats, Ints, counted_rows
from slopewood.data.references import find_column
from slopewood.data.values import refuse_rows
from slopewood.losses.base import Loss
from slopewood.params.shared import Params
from slopewood.rng import Stream, draw_key, uniform
from slopewood.shards import Shard
from slopewood.training.examples import Examples


def _times(train: Examples, reference: str | int) -> Array:
    if reference is True:
        return train.truth.shard.number(np.arange(len(train.truth)))
    schema = train.table.schema
    column = find_column(schema, reference, "validation_time", is_ordered=True)
    times, weight = train.table.column(column), train.truth.weight
    is_bad = np.isnan(times) & (True if weight is None else weight > 0)
    refuse_rows(is_bad, times, f"the validation_time column {schema.name(column)!r}", "a time")
    return times


def groups_of(train: Examples, params: Params) -> Array | None:
    """What must not be parted between training and scoring."""
    if params.validation_group is None:
        return train.truth.group
    return train.table.distinct(
        find_column(train.table.schema, params.validation_group, "validation_group")
    )


def _by_strata(keys: Floats, strata: Ints, share: float, shard: Shard) -> Array:
    """Which keys are in the lowest share of their stratum, which always keeps a training row."""
    sizes = shard.sum(np.bincount(strata, minlength=shard.max(strata.max(initial=0)) + 1))
    n_held = np.minimum(np.rint(share * sizes), sizes - 1)
    return keys <= np.where(n_held > 0, shard.select(keys, None, strata, n_held), -1.0)[strata]


def choose_holdout(train: Examples, params: Params, loss: Loss, seed: int) -> Array:
    """About `validation_fraction` of the rows of positive weight: the latest, or random ones."""
    truth, share, shard = train.truth, params.validation_fraction, train.truth.shard
    rows = counted_rows(len(truth), truth.weight)
    groups, key = groups_of(train, params), draw_key(seed, Stream.HOLDOUT)
    if params.validation_time is not None and params.validation_time is not False:
        keys = _times(train, params.validation_time)[rows].astype(np.float64)
        if groups is not None:
            latest = np.full(groups.max() + 1, -np.inf)
            np.maximum.at(latest, groups[rows], keys)
            keys = latest[groups[rows]]
    elif groups is not None:
        keys = uniform(key, shard.first_numbers(groups)[rows])
    else:
        strata = loss.strata(truth)[rows].astype(np.intp)
        return rows[_by_strata(uniform(key, shard.number(rows)), strata, share, shard)]
    rank = math.ceil((shard.sum(len(rows)) - 1) * (1 - share)) + 1
    first = shard.select(keys, None, np.zeros(len(keys), np.intp), [rank])[0]
    return rows[keys >= first] if shard.any((keys < first).any()) else rows[keys > first]


def choose_folds(
    train: Examples, params: Params, loss: Loss, seed: int, n_folds: int, share: float
) -> list[Array]:
    """Holdouts that share no row, each a share of all rows. Time allows only one."""
    is_timed = params.validation_time is not None and params.validation_time is not False
    folds, own, left = list[Array](), copy(params), train
    for index in range(1 if is_timed else min(n_folds, int(1 / share + 1e-9))):
        own.validation_fraction = min(share / (1 - index * share), 1.0)
        if train.truth.shard.any(len(rows := choose_holdout(left, own, loss, seed))):
            folds.append(rows)
            left = replace(left, truth=left.truth.without(rows))
    return folds
