"""Finding duplicate rows: those that are copies of each other, and not just equal by coincidence.

Rows are compared by a 64-bit hash of their features, leaving out row IDs. A table with a few
discrete features repeats rows naturally, so a match counts only if it is too improbable for that.
On a cluster, every function that is given a table or a communicator is a collective.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, active_rows
from slopewood._runtime.communicator import Communicator
from slopewood.data.bin_edges import search_edges
from slopewood.data.table import Table
from slopewood.model.schema import ColumnKind

# At most this share of the rows of a table of independent features are mistaken for copies.
_MAX_FALSE_MATCHES = 0.05
# Dependent features match by coincidence more often, which shows in targets that disagree. At most
# this share of the matches may disagree.
_MAX_DISAGREEMENT = 0.1
# If the typical distinct row occurs more often than this, new rows will repeat the same ones.
_MAX_TYPICAL_COPIES = 24
_MIN_DISTINCT_ROWS = 30  # with fewer, a common factor of their counts could be a coincidence
_HEAD_ROWS = 512  # the first rows usually show that a column is not a row ID
_ODD_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class Copies(NamedTuple):
    """For each row, a label that only its copies share, and how many rows have that label."""

    labels: Ints
    counts: Ints


def add_to_hash(hashes: Array, values: Array) -> Array:
    """Mix one more value into each hash. All NaNs hash alike, and so do 0.0 and -0.0."""
    if values.dtype.kind == "f":
        values = np.where(values == values, values + 0.0, np.nan).astype(np.float64, copy=False)
    bits = values.view(np.uint64)
    mixed = (hashes ^ bits ^ (bits >> np.uint64(32))) * _ODD_MULTIPLIER
    return (mixed ^ (mixed >> np.uint64(29))) * _ODD_MULTIPLIER


def hash_values(values: Array) -> Array:
    """A hash of each value."""
    return add_to_hash(np.full(len(values), _ODD_MULTIPLIER), values)


def _merge_totals(*tallies: tuple[Array, Array]) -> tuple[Array, Array]:
    """Merge (hashes, amounts) pairs into the distinct hashes and the total amount of each."""
    hashes, amounts = map(np.concatenate, zip(*tallies, strict=True))
    distinct, inverse = np.unique(hashes, return_inverse=True)
    return distinct, np.bincount(inverse, amounts).astype(amounts.dtype)


def _allreduce_value_counts(hashes: Array, comm: Communicator) -> tuple[Array, Ints]:
    return comm.allreduce(np.unique(hashes, return_counts=True), _merge_totals)


def allreduce_sum_equal(hashes: Array, amounts: Floats, comm: Communicator) -> Floats:
    """For each row, the total amount of the rows with the same hash, on all workers."""
    distinct, totals = comm.allreduce(_merge_totals((hashes, amounts)), _merge_totals)
    return totals[np.searchsorted(distinct, hashes)]


def _allreduce_has_repeats(hashes: Array, comm: Communicator) -> bool:
    return bool((_allreduce_value_counts(hashes, comm)[1] > 1).any())


def _allreduce_count_equal(
    hashes: Array, comm: Communicator, selected: Array | slice = slice(None)
) -> Ints:
    """How often each hash, or each `selected` one, occurs on all workers."""
    keys = (hashes >> np.uint64(11)).astype(np.float64)  # exact floats, which search faster
    distinct, counts = _allreduce_value_counts(keys, comm)
    return counts[search_edges(distinct, keys[selected]) - 1]


def _allreduce_is_row_id(table: Table, column: int, values: Array) -> bool:
    """Whether a column of dates or whole numbers differs in every row.

    A text ID needs no check, because all categories that occur once share one code.
    """
    head = values[:_HEAD_ROWS]
    is_continuous = (
        table.schema.column(column).kind is ColumnKind.NUMBERS and (head != head.round()).any()
    )
    if table.comm.allreduce_any(is_continuous or len(np.unique(head)) < len(head)):
        return False
    return not _allreduce_has_repeats(hash_values(values), table.comm)


def _compared_columns(table: Table, rows: Array) -> Iterator[Array]:
    for column in range(table.schema.n_columns):
        values = table.column(column)
        values = values if len(rows) == len(values) else values[rows]
        if not _allreduce_is_row_id(table, column, values):
            yield values


def _log_share(counts: Array, n_same: Array, n_rows: int) -> Floats:
    """The log frequency of a row's value, counting the row and its possible copies as one."""
    return np.log((counts - n_same + 1) / (n_rows - n_same + 1))


def _dense_matches(table: Table, rows: Array) -> tuple[Array, Floats] | None:
    """Each row's hash, and its log probability if the features were independent.

    Returns None if no two rows match, which the first few columns usually prove.
    """
    comm, hashes = table.comm, hash_values(np.zeros(len(rows)))
    for n_read, values in enumerate(_compared_columns(table, rows), 1):
        hashes = add_to_hash(hashes, values)
        if n_read.bit_count() == 1 and not _allreduce_has_repeats(hashes, comm):
            return None
    n_same = _allreduce_count_equal(hashes, comm)
    if not comm.allreduce_any(len(matched := np.flatnonzero(n_same > 1))):
        return None
    n_rows, log_probability = comm.allreduce_sum(len(rows)), np.zeros(len(rows))
    for values in _compared_columns(table, rows):
        counts = _allreduce_count_equal(hash_values(values), comm, matched)
        log_probability[matched] += _log_share(counts, n_same[matched], n_rows)
        # A non-integer that only the matching rows have is far rarer than its count suggests.
        is_continuous = (counts == n_same[matched]) & (values[matched] > np.floor(values[matched]))
        log_probability[matched] -= is_continuous * np.log(n_rows)
    return hashes, log_probability


def _sparse_matches(table: Table, rows: Array) -> tuple[Array, Floats]:
    """Like `_dense_matches` for a CSR matrix, in time proportional to its stored cells."""
    assert table.sparse is not None
    cells = table.sparse[rows]
    cells.eliminate_zeros()
    cell_hashes = add_to_hash(hash_values(cells.indices.astype(np.int64)), cells.data)
    hashes = np.diff(np.append(np.uint64(0), cell_hashes).cumsum()[cells.indptr])
    _, columns, n_stored = np.unique(cells.indices, return_inverse=True, return_counts=True)
    log_zero = np.log(np.maximum(len(rows) - n_stored, 1) / len(rows))
    n_same = _allreduce_count_equal(hashes, table.comm).repeat(np.diff(cells.indptr))
    counts = _allreduce_count_equal(cell_hashes, table.comm)
    cells.data = _log_share(counts, n_same, len(rows)) - log_zero[columns]
    return hashes, log_zero.sum() + cells.sum(axis=1)


def _allreduce_common_factor(counts: Ints, comm: Communicator) -> int:
    """How often a whole table was repeated, given how often each of its rows occurs.

    A designed experiment runs every combination equally often, so equal counts prove nothing.
    """
    factor = int(comm.allreduce(np.gcd.reduce(counts), np.gcd))
    is_significant = (
        comm.allreduce_any((counts > factor).any())
        and comm.allreduce_sum((1 / counts).sum()) >= _MIN_DISTINCT_ROWS
    )
    return factor if is_significant else 1


def _rank_among_equals(hashes: Array) -> Ints:
    order = np.argsort(hashes, kind="stable")
    ranks = np.empty(len(hashes), np.int64)
    ranks[order] = np.arange(len(hashes)) - np.searchsorted(hashes[order], hashes[order])
    return ranks


def _is_improbable_match(
    n_same_features: Ints,
    n_same: Ints,
    target_share: Floats,
    log_probability: Floats,
    comm: Communicator,
) -> Array:
    """Which rows have a match that is too improbable to be a coincidence."""
    n_rows = comm.allreduce_sum(len(n_same))
    agreeing, disagreeing = (n_same - 1) / n_same_features, 1 - n_same / n_same_features
    # Equal targets are further evidence of a copy only if the features do not determine the target.
    n_disagreeing, n_agreeing = comm.allreduce_sums(disagreeing.sum(), agreeing.sum())
    is_noisy = n_disagreeing > _MAX_DISAGREEMENT * n_agreeing
    n_expected = n_rows * np.exp(log_probability) * (target_share if is_noisy else 1.0)
    # Feature matches whose targets differ imply this many whose targets agree by coincidence.
    coincidental = disagreeing * target_share / np.maximum(1 - target_share, 1 / n_rows)
    is_frequent = n_same > _MAX_TYPICAL_COPIES
    n_distinct, n_frequent = comm.allreduce_sums(
        (1 / n_same).sum(), (1 / n_same[is_frequent]).sum()
    )
    for max_expected in _MAX_FALSE_MATCHES ** (2.0 ** np.arange(5)):
        is_rare = n_expected < max_expected
        n_coincidental, n_agreeing = comm.allreduce_sums(
            coincidental[is_rare].sum(), agreeing[is_rare].sum()
        )
        if n_coincidental <= _MAX_DISAGREEMENT * n_agreeing and 2 * n_frequent <= n_distinct:
            return is_rare & (n_same > 1)
    return np.zeros(len(n_same), bool)


def find_copies(table: Table, y: Floats, weight: Floats | None) -> Copies | None:
    """The copies among the rows of positive weight, or None if there are none."""
    comm, rows = table.comm, active_rows(table.n_rows, weight)
    targets = hash_values(np.zeros(len(rows)))
    for target in y:
        targets = add_to_hash(targets, target[rows])
    if not _allreduce_has_repeats(targets, comm):
        return None
    matches = (_dense_matches if table.sparse is None else _sparse_matches)(table, rows)
    if matches is None:
        return None
    features, log_probability = matches
    hashes = add_to_hash(features, targets)
    counts = _allreduce_count_equal(hashes, comm)
    if 1 < (factor := _allreduce_common_factor(counts, comm)) <= _MAX_TYPICAL_COPIES:
        hashes = add_to_hash(hashes, _rank_among_equals(hashes) // factor)
        counts = _allreduce_count_equal(hashes, comm)
        is_copy = counts > 1
    else:
        target_share = _allreduce_count_equal(targets, comm) / comm.allreduce_sum(len(rows))
        is_copy = _is_improbable_match(
            _allreduce_count_equal(features, comm), counts, target_share, log_probability, comm
        )
    if not comm.allreduce_any(is_copy.any()):
        return None
    # A row without copies is labelled by its index, and copies by their hash made negative.
    copies = Copies(comm.ids_of(np.arange(table.n_rows)).copy(), np.ones(table.n_rows, np.int64))
    copies.labels[rows[is_copy]] = hashes[is_copy].view(np.int64) | np.int64(-(2**63))
    copies.counts[rows[is_copy]] = counts[is_copy]
    return copies


def may_have_copied_category(table: Table, y: Floats, weight: Floats | None) -> bool:
    """Whether all rows of some category have one target, as the copies of a single row would.

    This is much quicker than `find_copies`, and lets most plain fits skip it.
    """
    rows = slice(None) if weight is None else weight > 0
    for index, column in table.schema.encoded.items():
        if column.categories:
            codes = np.fmax(table.column(index)[rows] + 1, 0).astype(np.intp)
            extremes = np.full((2, len(column.categories) + 2), -np.inf)
            np.maximum.at(extremes[0], codes, y[0, rows])
            np.maximum.at(extremes[1], codes, -y[0, rows])
            if not table.comm.allreduce_max(extremes).sum(axis=0)[1:-1].all():
                return True
    return False
