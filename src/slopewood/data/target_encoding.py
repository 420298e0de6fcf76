"""Ordered target statistics (Prokhorenkova et al., 2018): categories as numbers, without a leak.

Along a random order, a training row gets the mean of the earlier rows of its category, so its own
target never reaches it. Neither do those of the rows that a holdout would keep with it, such as
its copies. New rows get the mean of all training rows.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import kernel, unsigned
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.data.copies import add_to_hash, hash_values, sum_equal
from slopewood.data.encoding import MIN_CATEGORY_ROWS
from slopewood.data.table import Table
from slopewood.data.transforms import lookup_keys
from slopewood.model.schema import DerivedFeature, Operation

PRIOR_ROWS = 1.0
_RARE_PRIOR_ROWS = 50.0  # categories seen once share a mean with all new ones, so it must be sure
N_ORDERS = 4  # more would approach leaving one row out, which leaks
_N_RUNS = 48


@kernel
def _add_running_means(
    order: Ints, units: Ints, cells: Ints, values: Floats, mass: Floats, sums: Floats, out: Floats
) -> None:
    """`units` are in the same order. A unit's rows join the sums once all have read them."""
    first = 0
    for place in range(len(order)):
        row = unsigned(order[place])
        cell = unsigned(cells[row])
        out[row] += sums[cell, 0] / sums[cell, 1]
        if place + 1 == len(order) or units[place + 1] != units[place]:
            for earlier in range(first, place + 1):
                row = unsigned(order[earlier])
                cell = unsigned(cells[row])
                sums[cell, 0] += mass[row] * values[row]
                sums[cell, 1] += mass[row]
            first = place + 1


class _Cells(NamedTuple):
    """The categories, or combinations of them, that some columns hold."""

    keys: Ints
    places: Ints  # each row's, among the keys
    n_rows: Floats  # by key; copies of a row count once


class TargetEncoder:
    """Means of `values` (statistics, rows) by category. Rows without weight count as new.

    Rows that share one of `units` never see each other. `n_copies` is how often each row occurs.
    """

    def __init__(
        self,
        table: Table,
        values: Floats,
        weight: Floats,
        mass: Floats | None,
        seed: int,
        units: Ints,
        n_copies: Ints | None = None,
    ) -> None:
        counted = np.flatnonzero(weight)
        mass = weight if mass is None else weight * mass
        self._table, self._comm, self._units = table, table.comm, units
        self._is_counted = weight > 0
        # Weights stay out of the counts, as class weights would give a row's label away.
        self._shares = self._is_counted / (1 if n_copies is None else n_copies)
        self._has_units = self._comm.allreduce_any(
            (units != self._comm.number(np.arange(len(units)))).any()
        )
        n_counted, whole = self._comm.allreduce_sums(len(counted), mass.sum())
        self._mass = mass / (whole / n_counted)
        self._priors = self._comm.allreduce_sum((values * self._mass).sum(axis=1)) / n_counted
        self._values = values - self._priors[:, None]
        self._orders = [
            self._order(counted, n_counted, draw_key(seed, RandomStream.STATISTICS, turn))
            for turn in range(N_ORDERS)
        ]
        self._cells = lru_cache(1)(self._find_cells)

    def _order(self, rows: Ints, n_counted: int, key: int) -> list[Ints]:
        """The rows in random order: all at once, or in runs after each of which shards meet."""
        places = uniform(key, self._units[rows])
        order = np.lexsort((self._units[rows], places)) if self._has_units else np.argsort(places)
        if self._comm.is_local:
            return [rows[order], self._units[rows[order]]]
        stops = np.geomspace(1 / n_counted, 1, _N_RUNS)[:-1]
        return np.split(rows[order], np.searchsorted(places[order], stops))

    def _find_cells(self, sources: tuple[int, ...]) -> _Cells:
        keys = lookup_keys([self._table.column(source) for source in sources])
        comm = self._comm
        if len(sources) == 1:
            keys, places = np.arange(comm.allreduce_max(keys.max()) + 1), keys
        else:
            distinct, places = np.unique(keys, return_inverse=True)
            keys = comm.allreduce(distinct, np.union1d)
            places = np.searchsorted(keys, distinct)[places]
        n_rows = comm.allreduce_sum(np.bincount(places, self._shares, len(keys)).astype(float))
        return _Cells(keys, places, n_rows.round())

    def _follow(
        self, runs: list[Ints], cells: Ints, values: Floats, sums: Floats, out: Floats
    ) -> None:
        """Add each row's mean of the earlier ones to `out`, and all rows to `sums`."""
        if self._comm.is_local:
            _add_running_means(runs[0], runs[1], cells, values, self._mass, sums, out)
            return
        # A row must not see its own shard's rows sooner than others', as shards may be sorted by y.
        for rows in runs:
            own, mass = cells[rows], self._mass[rows]
            out[rows] += sums[own, 0] / sums[own, 1]
            added = [np.bincount(own, part, len(sums)) for part in (mass * values[rows], mass)]
            sums += self._comm.allreduce_sum(np.column_stack(added))

    def _rare_key(self, sources: tuple[int, ...]) -> int:
        """The key that unlisted categories share; a combination of columns has none."""
        if len(sources) > 1:
            return -1
        return len(self._table.schema.column(sources[0]).categories) + 1

    def _n_others(self, cells: _Cells) -> Floats:
        """For each row, the rows of its category that are outside its own unit."""
        inside = self._is_counted.astype(np.float64)
        if self._has_units:
            hashes = add_to_hash(hash_values(self._units), cells.places)
            inside *= sum_equal(hashes, self._shares, self._comm).round()
        return cells.n_rows[cells.places] - inside

    def mean(self, sources: tuple[int, ...], statistic: int) -> tuple[DerivedFeature, Floats]:
        """The column for new rows, and its values for these rows."""
        keys, places, n_rows = self._cells(sources)
        prior = self._priors[statistic]
        ordered = np.zeros(len(places))
        for order in self._orders:
            sums = np.tile([0.0, PRIOR_ROWS], (len(keys), 1))
            sums[keys == self._rare_key(sources), 1] = _RARE_PRIOR_ROWS
            self._follow(order, places, self._values[statistic], sums, ordered)
        is_listed = n_rows >= MIN_CATEGORY_ROWS
        final = prior + np.where(is_listed, sums[:, 0] / sums[:, 1], 0.0)
        derived = DerivedFeature(
            Operation.MEAN, sources, *_listed(keys, final, is_listed, prior), statistic
        )
        return derived, np.where(self._is_counted, prior + ordered / N_ORDERS, final[places])

    def count(self, sources: tuple[int, ...]) -> tuple[DerivedFeature, Floats]:
        """The same for the number of rows in a category. It is 0 for one that is not listed."""
        keys, places, n_rows = cells = self._cells(sources)
        is_listed = (n_rows >= MIN_CATEGORY_ROWS) & (keys != self._rare_key(sources))
        n_others = self._n_others(cells) * is_listed[places]
        derived = DerivedFeature(Operation.COUNT, sources, *_listed(keys, n_rows, is_listed, 0.0))
        return derived, n_others * (n_others >= MIN_CATEGORY_ROWS)


def _listed(
    keys: Ints, values: Floats, is_listed: Array, default: float
) -> tuple[Ints, Floats, float]:
    """A lookup's keys, values and default. It needs one key, which may then be that of missing."""
    if not is_listed.any():
        return np.zeros(1, np.int64), np.array([default]), default
    return keys[is_listed], values[is_listed], default
