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
from slopewood.rng import Stream, generator

PRIOR_ROWS = 1.0
_RARE_PRIOR_ROWS = 50.0  # categories seen once share a mean with all new ones, so it must be sure
N_ORDERS = 4  # more would approach leaving one row out, which leaks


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
        counted, mass = np.flatnonzero(weight), weight if mass is None else weight * mass
        self._table, self._weight, self._mass = table, weight, mass / mass[counted].mean()
        self._priors = (values * self._mass).sum(axis=1) / len(counted)
        self._values = values - self._priors[:, None]
        rng = generator(seed, Stream.STATISTICS)
        self._orders = [rng.permutation(counted) for _ in range(N_ORDERS)]
        self._cells = lru_cache(1)(self._find_cells)

    def _find_cells(self, sources: tuple[int, ...]) -> tuple[Ints, Ints, Floats]:
        """The distinct keys, each row's place among them, and their weights."""
        keys = lookup_keys([self._table.column(source) for source in sources])
        keys, cells = (
            (np.arange(keys.max() + 1), keys)
            if len(sources) == 1
            else np.unique(keys, return_inverse=True)
        )
        return (
            keys,
            cells,
            np.bincount(cells, self._weight, len(keys)).astype(np.float64, copy=False),
        )

    def _rare_key(self, sources: tuple[int, ...]) -> int:
        return (
            len(self._table.schema.column(sources[0]).categories) + 1 if len(sources) == 1 else -1
        )

    def mean(self, sources: tuple[int, ...], statistic: int) -> tuple[Derived, Floats]:
        """The column for new rows, and its values for these rows."""
        (keys, cells, weight), prior = self._cells(sources), self._priors[statistic]
        ordered = np.zeros(len(cells))
        for order in self._orders:
            sums = np.tile([0.0, PRIOR_ROWS], (len(keys), 1))
            sums[keys == self._rare_key(sources), 1] = _RARE_PRIOR_ROWS
            _add_running_means(order, cells, self._values[statistic], self._mass, sums, ordered)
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
