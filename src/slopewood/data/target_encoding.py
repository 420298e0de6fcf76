"""Target encoding by ordered target statistics (Prokhorenkova et al., 2018).

The rows are shuffled, and each training row gets the mean target of the earlier rows of its
category, so its own target cannot leak into its feature. Rows that a holdout keeps together, such
as duplicates, do not see each other's targets either. New rows get the mean of all training rows.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import kernel, unsigned
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.data.copies import add_to_hash, allreduce_sum_equal, hash_values
from slopewood.data.encoding import MIN_CATEGORY_ROWS
from slopewood.data.table import Table
from slopewood.data.transforms import lookup_keys
from slopewood.model.schema import DerivedFeature, Operation

N_ORDERS = 4  # shuffles that are averaged; more would approach leave-one-out encoding, which leaks
_PRIOR_ROWS = 1.0  # the weight of the overall mean in each category's mean
# Categories that occur once share their mean with all unseen ones, so it is shrunk more strongly.
_RARE_PRIOR_ROWS = 50.0
_N_BATCHES = 48  # on a cluster, the workers add up their sums this often in each shuffle


@kernel
def _add_running_means(
    order: Ints, units: Ints, codes: Ints, values: Floats, weight: Floats, sums: Floats, out: Floats
) -> None:
    """Add each row's running category mean to `out`, visiting the rows in `order`.

    `units` is in the same order. A unit's rows are added to `sums` only after all have read it.
    """
    first = 0
    for i in range(len(order)):
        row = unsigned(order[i])
        code = unsigned(codes[row])
        out[row] += sums[code, 0] / sums[code, 1]
        if i + 1 == len(order) or units[i + 1] != units[i]:
            for earlier in range(first, i + 1):
                row = unsigned(order[earlier])
                code = unsigned(codes[row])
                sums[code, 0] += weight[row] * values[row]
                sums[code, 1] += weight[row]
            first = i + 1


class _Categories(NamedTuple):
    """The categories, or combinations of them, that some columns hold."""

    keys: Ints
    codes: Ints  # each row's index into `keys`
    n_rows: Floats  # by key; copies of a row count once


class TargetEncoder:
    """Encodes categories by their mean of `values`, shaped (encodings, rows), or by their count.

    Rows of weight 0 are encoded like new rows. `mass` multiplies the weights in the means, as an
    exposure does. Rows with the same label in `units` never see each other's values. `n_copies` is
    how often each row occurs. On a cluster, the constructor and both methods are collectives.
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
        active = np.flatnonzero(weight)
        mass = weight if mass is None else weight * mass
        self._table, self._comm, self._units = table, table.comm, units
        self._is_active = weight > 0
        # Counts ignore the weights, because class weights would reveal a row's label.
        self._row_counts = self._is_active / (1 if n_copies is None else n_copies)
        self._has_units = self._comm.allreduce_any(
            (units != self._comm.ids_of(np.arange(len(units)))).any()
        )
        n_active, total_weight = self._comm.allreduce_sums(len(active), mass.sum())
        self._weight = mass / (total_weight / n_active)
        self._priors = self._comm.allreduce_sum((values * self._weight).sum(axis=1)) / n_active
        self._values = values - self._priors[:, None]
        self._orders = [
            self._shuffle(active, n_active, draw_key(seed, RandomStream.TARGET_ENCODING, index))
            for index in range(N_ORDERS)
        ]
        self._categories = lru_cache(1)(self._find_categories)

    def _shuffle(self, rows: Ints, n_active: int, key: int) -> list[Ints]:
        """The rows in random order.

        In one process this is the rows and then their units. On a cluster it is a list of batches
        of rows, after each of which the workers add up their sums.
        """
        sort_keys = uniform(key, self._units[rows])
        order = (
            np.lexsort((self._units[rows], sort_keys)) if self._has_units else np.argsort(sort_keys)
        )
        if self._comm.is_local:
            return [rows[order], self._units[rows[order]]]
        stops = np.geomspace(1 / n_active, 1, _N_BATCHES)[:-1]
        return np.split(rows[order], np.searchsorted(sort_keys[order], stops))

    def _find_categories(self, sources: tuple[int, ...]) -> _Categories:
        keys = lookup_keys([self._table.column(source) for source in sources])
        comm = self._comm
        if len(sources) == 1:
            keys, codes = np.arange(comm.allreduce_max(keys.max()) + 1), keys
        else:
            distinct, codes = np.unique(keys, return_inverse=True)
            keys = comm.allreduce(distinct, np.union1d)
            codes = np.searchsorted(keys, distinct)[codes]
        n_rows = comm.allreduce_sum(np.bincount(codes, self._row_counts, len(keys)).astype(float))
        return _Categories(keys, codes, n_rows.round())

    def _encode_in_order(
        self, batches: list[Ints], codes: Ints, values: Floats, sums: Floats, out: Floats
    ) -> None:
        """Add to `out` each row's mean over the earlier rows, and add all rows to `sums`."""
        if self._comm.is_local:
            _add_running_means(batches[0], batches[1], codes, values, self._weight, sums, out)
            return
        # Partitions may be sorted by y, so a row must not see local rows sooner than remote ones.
        for rows in batches:
            batch_codes, weight = codes[rows], self._weight[rows]
            out[rows] += sums[batch_codes, 0] / sums[batch_codes, 1]
            added = [
                np.bincount(batch_codes, amounts, len(sums))
                for amounts in (weight * values[rows], weight)
            ]
            sums += self._comm.allreduce_sum(np.column_stack(added))

    def _rare_key(self, sources: tuple[int, ...]) -> int:
        """The key that unlisted categories share; a combination of columns has none."""
        if len(sources) > 1:
            return -1
        return len(self._table.schema.column(sources[0]).categories) + 1

    def _n_others(self, categories: _Categories) -> Floats:
        """For each row, the rows of its category that are outside its own unit."""
        n_in_unit = self._is_active.astype(np.float64)
        if self._has_units:
            hashes = add_to_hash(hash_values(self._units), categories.codes)
            n_in_unit *= allreduce_sum_equal(hashes, self._row_counts, self._comm).round()
        return categories.n_rows[categories.codes] - n_in_unit

    def mean(self, sources: tuple[int, ...], statistic: int) -> tuple[DerivedFeature, Floats]:
        """The target-encoded feature for new rows, and its values for the training rows."""
        keys, codes, n_rows = self._categories(sources)
        prior = self._priors[statistic]
        ordered = np.zeros(len(codes))
        for order in self._orders:
            sums = np.tile([0.0, _PRIOR_ROWS], (len(keys), 1))
            sums[keys == self._rare_key(sources), 1] = _RARE_PRIOR_ROWS
            self._encode_in_order(order, codes, self._values[statistic], sums, ordered)
        is_listed = n_rows >= MIN_CATEGORY_ROWS
        final = prior + np.where(is_listed, sums[:, 0] / sums[:, 1], 0.0)
        derived = DerivedFeature(
            Operation.MEAN, sources, *_lookup_table(keys, final, is_listed, prior), statistic
        )
        return derived, np.where(self._is_active, prior + ordered / N_ORDERS, final[codes])

    def count(self, sources: tuple[int, ...]) -> tuple[DerivedFeature, Floats]:
        """Like `mean`, for the number of rows in a category, which is 0 if it is unlisted."""
        keys, codes, n_rows = categories = self._categories(sources)
        is_listed = (n_rows >= MIN_CATEGORY_ROWS) & (keys != self._rare_key(sources))
        n_others = self._n_others(categories) * is_listed[codes]
        derived = DerivedFeature(
            Operation.COUNT, sources, *_lookup_table(keys, n_rows, is_listed, 0.0)
        )
        return derived, n_others * (n_others >= MIN_CATEGORY_ROWS)


def _lookup_table(
    keys: Ints, values: Floats, is_listed: Array, default: float
) -> tuple[Ints, Floats, float]:
    """A lookup's keys, values and default. It cannot be empty, so it may list only missing."""
    if not is_listed.any():
        return np.zeros(1, np.int64), np.array([default]), default
    return keys[is_listed], values[is_listed], default
