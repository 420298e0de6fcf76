"""Choosing the rows to hold out, for early stopping, calibration and cross-validation.

A validation score is honest only if the held-out rows are as new to the model as future rows will
be. So duplicate rows and groups stay together, and a table in date order holds out its latest rows.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, active_rows
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.config.parameters import VALIDATION_FRACTION
from slopewood.config.resolve import Config
from slopewood.data.copies import Copies, hash_values
from slopewood.data.date_order import find_date_order
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table
from slopewood.errors import message
from slopewood.losses.base import Labels, Loss
from slopewood.model.schema import find_column

MIN_HELD_OUT = 4
MAX_TIMED_FOLDS = 2  # each further fold by time leaves fewer earlier rows to learn from
_NO_ROWS = np.empty(0, np.int64)


class Fold(NamedTuple):
    """Validation rows and, in a split by time, the later rows that training must also skip."""

    test: Ints
    later: Ints | None = None

    @property
    def excluded(self) -> Ints:
        """All rows that the fold's fit may not learn from."""
        return self.test if self.later is None else np.append(self.test, self.later)

    def leaving_every_class(self, classes: Floats) -> "Fold":
        """A fold that returns to training the rows of any class that training would lack."""
        is_known = np.isin(classes, np.delete(classes, self.excluded))
        later = None if self.later is None else self.later[is_known[self.later]]
        return Fold(self.test[is_known[self.test]], later)


@dataclass(frozen=True)
class Splitter:
    """Makes folds of one table, given which of its rows belong together and their times."""

    comm: Communicator
    rows: Ints  # the rows of positive weight
    strata: Ints  # by row; every fold keeps the strata in proportion
    reason: str  # how rows are held out and why, for people to read
    units: Ints  # by row; rows of the same unit, such as a group, stay together
    n_copies: Ints | None = None  # how often each row occurs, if any has copies
    times: Floats | None = None  # given if the latest rows are held out; a NaN time never is
    time_column: int | None = None
    has_groups: bool = False

    def folds(self, n_folds: int, fraction: float, seed: int) -> list[Fold]:
        """Up to `n_folds` folds that share no row, each with about `fraction` of the rows."""
        ends = fraction * np.arange(1, min(n_folds, int(1 / fraction + 1e-9)) + 1)
        if self.times is not None:
            folds = self._latest(self.times, ends)
        else:
            folds = self._random(ends, seed)
        return [fold for fold in folds if self.comm.allreduce_any(len(fold.test))]

    def _random(self, ends: Array, seed: int) -> list[Fold]:
        comm, strata = self.comm, self.strata[self.rows]
        keys = uniform(draw_key(seed, RandomStream.HOLDOUT), self.units[self.rows])
        sizes = comm.allreduce_sum(
            np.bincount(strata, minlength=comm.allreduce_max(strata.max(initial=0)) + 1)
        )
        # The last unit of a stratum is never held out, so that every fit sees every class.
        is_free = keys < comm.allreduce_select(keys, None, strata, sizes)[strata]
        limits = [np.full(len(sizes), -1.0)]
        for end in ends:
            n_held = np.rint(end * sizes)
            limits.append(
                np.where(n_held > 0, comm.allreduce_select(keys, None, strata, n_held), -1.0)
            )
        return [
            Fold(self.rows[is_free & (low[strata] < keys) & (keys <= high[strata])])
            for low, high in pairwise(limits)
        ]

    def _latest(self, times: Floats, ends: Array) -> list[Fold]:
        """Blocks of time, the latest first. The rows of the earliest time are never held out."""
        rows = self.rows[~np.isnan(times[self.rows])]
        keys, n_rows = times[rows], self.comm.allreduce_sum(len(rows))
        ranks = [1, *(math.ceil((n_rows - 1) * (1 - end)) + 1 for end in ends)]
        first, *starts = (
            self.comm.allreduce_select(keys, None, np.zeros(len(keys), np.intp), [rank])[0]
            for rank in ranks
        )
        return [
            Fold(
                rows[(keys > first) & (start <= keys) & (keys < stop)],
                rows[keys >= stop] if stop < np.inf else None,
            )
            for stop, start in pairwise([np.inf, *starts])
        ]

    def partition(self, n_parts: int, seed: int) -> Ints:
        """Assign each of `rows` to a part, as k-fold does. With times, each part is a period."""
        _, firsts, places = np.unique(self.units[self.rows], True, True)
        firsts = self.rows[firsts]
        ranks = np.empty(len(firsts), np.int64)
        if self.times is not None:
            ranks[np.argsort(self.times[firsts], kind="stable")] = np.arange(len(firsts))
            return (ranks * n_parts // len(firsts))[places]
        keys = uniform(draw_key(seed, RandomStream.HOLDOUT), self.units[firsts])
        ranks[np.lexsort((keys, self.strata[firsts]))] = np.arange(len(firsts))
        return ranks[places] % n_parts

    def by_groups(self, groups: Ints, reason: str) -> "Splitter":
        """A splitter that holds out whole groups at random."""
        units, strata = self.comm.group_ids(groups), np.zeros_like(self.strata)
        return replace(self, units=units, strata=strata, reason=reason, has_groups=True, times=None)

    def by_time(self, times: Floats, column: int | None, why: str) -> "Splitter":
        """A splitter that holds out the latest rows. A group is as late as its last row."""
        units = hash_values(times).view(np.int64)
        if self.has_groups:
            units, places = self.units, np.unique(self.units, return_inverse=True)[1]
            latest = np.full(len(times), np.nan)
            np.fmax.at(latest, places[self.rows], times[self.rows])
            times = latest[places]
        units = np.where(np.isnan(times), self.units, units)
        return replace(
            self, units=units, times=times, time_column=column, reason=f"the latest rows, {why}"
        )


def make_splitter(
    table: Table, labels: Labels, loss: Loss, config: Config, copies: Copies | None
) -> Splitter:
    """The splitter that the user's settings ask for, or else that the table calls for."""
    comm, schema = labels.comm, table.schema
    rows, numbers = active_rows(len(labels), labels.weight), comm.ids_of(np.arange(len(labels)))
    splitter = Splitter(comm, rows, loss.strata(labels).astype(np.intp), "random rows", numbers)
    if copies is not None:
        n_repeated = comm.allreduce_sum(np.count_nonzero(copies.counts > 1))
        reason = f"random rows, each with its copies, because {n_repeated:,} rows are repeated"
        splitter = replace(splitter, reason=reason, units=copies.labels, n_copies=copies.counts)
    if config.validation_group is not None:
        column = find_column(schema, config.validation_group, "validation_group")
        reason = f"whole groups of {schema.name(column)!r}, as validation_group asks"
        return splitter.by_groups(table.distinct(column), reason)
    if labels.group is not None:
        splitter = splitter.by_groups(labels.group, "whole groups, as group asks")
    if config.validation_time is None:
        return _by_date_order(splitter, table) or splitter
    if config.validation_time is False:
        return splitter
    if config.validation_time is True:
        return splitter.by_time(numbers.astype(np.float64), None, "as validation_time asks")
    column = find_column(schema, config.validation_time, "validation_time", is_ordered=True)
    times, name = table.column(column).astype(np.float64), schema.name(column)
    is_bad = np.isnan(times) & (True if labels.weight is None else labels.weight > 0)
    refuse_rows(
        is_bad, times, message("the {validation_time} column {column}", column=name), "a time"
    )
    return splitter.by_time(times, column, f"by {name!r}, as validation_time asks")


def _by_date_order(splitter: Splitter, table: Table) -> Splitter | None:
    """A splitter by time, if the rows are in date order and the latest can stand for the future."""
    comm, rows, schema = splitter.comm, splitter.rows, table.schema
    if (order := find_date_order(table, rows)) is None:
        return None
    within = "" if order.within is None else f" within each {schema.name(order.within)!r}"
    why = f"because the table is in order of {schema.name(order.column)!r}{within}"
    times = table.column(order.column).astype(np.float64)
    timed = splitter.by_time(times, order.column, why)
    assert timed.times is not None
    # A group that spans a long time, such as a customer, cannot be held out both whole and last.
    if comm.allreduce_any((timed.times[rows] > times[rows]).any()):
        return None
    held_out = np.concatenate(
        [_NO_ROWS, *(fold.test for fold in timed.folds(1, VALIDATION_FRACTION, 0))]
    )
    n_strata = comm.allreduce_max(splitter.strata.max(initial=0)) + 1
    n_held, n_all = (
        comm.allreduce_sum(np.bincount(splitter.strata[part], minlength=n_strata))
        for part in (held_out, rows)
    )
    # Training and validation rows both need two classes, if the target has that many.
    n_classes = [int(np.count_nonzero(sizes)) for sizes in (n_held, n_all - n_held, n_all)]
    has_classes = min(n_classes) >= min(n_classes[-1], 2)
    return timed if has_classes and MIN_HELD_OUT <= n_held.sum() <= n_all.sum() / 2 else None
