"""Ordered target statistics (Prokhorenkova et al., 2018): categories as numbers, without a leak.

Along a random order, a training row gets the mean of the earlier rows of its category, so its own
target never reaches it. New rows get the mean of all training rows.
"""

from functools import lru_cache

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.data.derived import lookup_keys
from slopewood.data.table import Table
from slopewood.jit import kernel, unsigned
from slopewood.model.schema import Derived, Operation
from slopewood.rng import Stream, draw_key, uniform

PRIOR_ROWS = 1.0
_RARE_PRIOR_ROWS = 50.0  # categories seen once share a mean with all new ones, so it must be sure
N_ORDERS = 4  # more would approach leaving one row out, which leaks
_N_RUNS = 48


@kernel
def _add_running_means(
    order: Ints, cells: Ints, values: Floats, mass: Floats, sums: Floats, out: Floats
) -> None:
    for row in order:
        cell, row = unsigned(cells[unsigned(row)]), unsigned(row)
        out[row] += sums[cell, 0] / sums[cell, 1]
        sums[cell, 0] += mass[row] * values[row]
        sums[cell, 1] += mass[row]


class Statistics:
    """Means of `values` (statistics, rows) by category. Rows without weight count as new."""

    def __init__(
        self, table: Table, values: Floats, weight: Floats, mass: Floats | None, seed: int
    ) -> None:
        counted = np.flatnonzero(weight)
        mass = weight if mass is None else weight * mass
        self._table = table
        self._weight = weight
        self._shard = table.shard
        n_counted, whole = self._shard.sums(len(counted), mass.sum())
        self._mass = mass / (whole / n_counted)
        self._priors = self._shard.sum((values * self._mass).sum(axis=1)) / n_counted
        self._values = values - self._priors[:, None]
        self._orders = [
            self._order(counted, n_counted, draw_key(seed, Stream.STATISTICS, turn))
            for turn in range(N_ORDERS)
        ]
        self._cells = lru_cache(1)(self._find_cells)

    def _order(self, rows: Ints, n_counted: int, key: int) -> list[Ints]:
        """The rows in random order: all at once, or in runs after each of which shards meet."""
        places = uniform(key, self._shard.number(rows))
        order = np.argsort(places)
        if self._shard.is_whole:
            return [rows[order]]
        stops = np.geomspace(1 / n_counted, 1, _N_RUNS)[:-1]
        return np.split(rows[order], np.searchsorted(places[order], stops))

    def _find_cells(self, sources: tuple[int, ...]) -> tuple[Ints, Ints, Floats]:
        """The distinct keys, each row's place among them, and their weights."""
        keys = lookup_keys([self._table.column(source) for source in sources])
        shard = self._shard
        if len(sources) == 1:
            keys, cells = np.arange(shard.max(keys.max()) + 1), keys
        else:
            own, cells = np.unique(keys, return_inverse=True)
            keys = shard.reduce(own, np.union1d)
            cells = np.searchsorted(keys, own)[cells]
        return keys, cells, shard.sum(np.bincount(cells, self._weight, len(keys)).astype(float))

    def _follow(
        self, runs: list[Ints], cells: Ints, values: Floats, sums: Floats, out: Floats
    ) -> None:
        """Add each row's mean of the earlier ones to `out`, and all rows to `sums`."""
        if self._shard.is_whole:
            _add_running_means(runs[0], cells, values, self._mass, sums, out)
            return
        # A row must not see its own shard's rows sooner than others', as shards may be sorted by y.
        for rows in runs:
            own, mass = cells[rows], self._mass[rows]
            out[rows] += sums[own, 0] / sums[own, 1]
            added = [np.bincount(own, part, len(sums)) for part in (mass * values[rows], mass)]
            sums += self._shard.sum(np.column_stack(added))

    def _rare_key(self, sources: tuple[int, ...]) -> int:
        """The key that unlisted categories share; a combination of columns has none."""
        if len(sources) > 1:
            return -1
        return len(self._table.schema.column(sources[0]).categories) + 1

    def mean(self, sources: tuple[int, ...], statistic: int) -> tuple[Derived, Floats]:
        """The column for new rows, and its values for these rows."""
        keys, cells, weight = self._cells(sources)
        prior = self._priors[statistic]
        ordered = np.zeros(len(cells))
        for order in self._orders:
            sums = np.tile([0.0, PRIOR_ROWS], (len(keys), 1))
            sums[keys == self._rare_key(sources), 1] = _RARE_PRIOR_ROWS
            self._follow(order, cells, self._values[statistic], sums, ordered)
        final = prior + sums[:, 0] / sums[:, 1]
        derived = Derived(
            Operation.MEAN, sources, keys[weight > 0], final[weight > 0], prior, statistic
        )
        return derived, np.where(self._weight > 0, prior + ordered / N_ORDERS, final[cells])

    def count(self, sources: tuple[int, ...]) -> tuple[Derived, Floats]:
        """The same for the weight of the other rows that share a row's category."""
        keys, cells, weight = self._cells(sources)
        derived = Derived(Operation.COUNT, sources, keys[weight > 0], weight[weight > 0])
        return derived, weight[cells] - self._weight
