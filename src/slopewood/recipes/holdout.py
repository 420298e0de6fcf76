"""Which training rows are set aside to be scored."""

from copy import copy
from dataclasses import replace

import numpy as np

from slopewood.arrays import Array
from slopewood.data.references import find_column
from slopewood.data.values import refuse_rows
from slopewood.losses.base import Loss
from slopewood.params.shared import Params
from slopewood.rng import Stream, generator
from slopewood.training.examples import Examples


def _times(train: Examples, reference: str | int) -> Array:
    if reference is True:
        return np.arange(len(train.truth))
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


def _by_strata(rows: Array, strata: Array, share: float) -> Array:
    """The first share of each stratum, which always keeps a training row."""
    sizes = np.bincount(strata)
    n_held = np.minimum(np.rint(share * sizes), sizes - 1)
    rank = np.arange(len(rows)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return rows[np.argsort(strata, kind="stable")][rank < np.repeat(n_held, sizes)]


def choose_holdout(train: Examples, params: Params, loss: Loss, seed: int) -> Array:
    """About `validation_fraction` of the rows of positive weight: the latest, or random ones."""
    truth, share, rng = train.truth, params.validation_fraction, generator(seed, Stream.HOLDOUT)
    rows = np.arange(len(truth)) if truth.weight is None else np.flatnonzero(truth.weight)
    groups = groups_of(train, params)
    if params.validation_time is not None and params.validation_time is not False:
        keys = _times(train, params.validation_time)[rows].astype(np.float64)
        if groups is not None:
            latest = np.full(groups.max() + 1, -np.inf)
            np.maximum.at(latest, groups[rows], keys)
            keys = latest[groups[rows]]
    elif groups is not None:
        keys = rng.permutation(groups.max() + 1)[groups[rows]]
    else:
        rows = rng.permutation(rows)
        return np.sort(_by_strata(rows, loss.strata(truth)[rows].astype(np.int32), share))
    first = np.quantile(keys, 1 - share, method="higher")
    return rows[keys >= first] if first > keys.min() else rows[keys > first]


def choose_folds(
    train: Examples, params: Params, loss: Loss, seed: int, n_folds: int, share: float
) -> list[Array]:
    """Holdouts that share no row, each a share of all rows. Time allows only one."""
    is_timed = params.validation_time is not None and params.validation_time is not False
    folds, own, left = list[Array](), copy(params), train
    for index in range(1 if is_timed else min(n_folds, int(1 / share + 1e-9))):
        own.validation_fraction = min(share / (1 - index * share), 1.0)
        if len(rows := choose_holdout(left, own, loss, seed)):
            folds.append(rows)
            left = replace(left, truth=left.truth.without(rows))
    return folds
