"""The features that trees can split on, and their bins.

A numeric column is one feature, unless it is constant. A categorical column is one feature for
every 254 categories, so that a bin index fits in a byte.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import Array, Floats, Matrix, active_rows, as_matrix
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.jit import kernel, unsigned
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, map_tasks
from slopewood._runtime.simd import prefetch
from slopewood.data import bin_edges
from slopewood.data.bin_edges import search_edges
from slopewood.data.encoding import CATEGORIES_PER_FEATURE, MAX_CATEGORIES
from slopewood.data.table import Table
from slopewood.model.schema import ColumnKind

MISSING_BIN, OTHER_BIN, FIRST_CATEGORY_BIN = 0, 1, 2
_REBIN_ROWS_PER_BIN = 48
# In a table with wider rows than this, reading one column misses the cache at every cell. Blocks
# of neighbouring columns are copied out first, unless the table is too long for that.
_WIDE_ROW_BYTES = 256
_BLOCK_BYTES, _BLOCK_ROWS = 64, 64
_MAX_COPIED_ROWS = 2**18
_MIN_THREADED_ROWS = 10_000


@dataclass(frozen=True)
class Feature:
    """A numeric feature with its bin edges, or a range of one column's categories."""

    column: int
    n_bins: int
    edges: Floats | None = None
    first_category: int = 0

    def bins(self, values: Array) -> Array:
        """The bin of each encoded value."""
        if self.edges is not None:
            return search_edges(self.edges, values)
        bins = values + (FIRST_CATEGORY_BIN - self.first_category)
        bins = np.where((bins >= FIRST_CATEGORY_BIN) & (bins < self.n_bins), bins, OTHER_BIN)
        return np.where(np.isnan(values), MISSING_BIN, bins)


def _as_csr(table: Table) -> Any:
    if table.sparse is not None:
        return table.sparse
    chunks = table.chunks(np.arange(table.schema.n_columns))
    return sparse.vstack([sparse.csr_array(cells) for _, cells in chunks])


def stack_sparse(tables: Sequence[Table]) -> Any:
    """All tables' rows as one CSC matrix. Dense tables are converted."""
    parts = [_as_csr(table) for table in tables]
    return sparse.csc_array(parts[0] if len(parts) == 1 else sparse.vstack(parts))


def find_features(
    queue: TaskQueue,
    tables: Sequence[Table],
    weight: Floats | None,
    max_bins: int | None,
    seed: int,
) -> list[Feature]:
    """The first table's features, sorted so that neighbours have similar numbers of bins.

    With `max_bins=None`, each distinct value in any of the tables gets a bin. Any threshold
    between training values can then route every table's rows by their bins alone.
    """
    if tables[0].sparse is None:
        return widest_first(_dense_features(queue, tables, weight, max_bins, seed))
    features = _sparse_features(tables, weight, max_bins)
    unused_columns = tables[0].schema.unused_columns
    return widest_first([feature for feature in features if feature.column not in unused_columns])


@kernel
def _copy_columns(matrix: Matrix, first: int, columns: Array) -> None:
    cells, row_step, column_step = matrix
    for start in range(0, columns.shape[1], _BLOCK_ROWS):
        for row in range(start + _BLOCK_ROWS, start + 2 * _BLOCK_ROWS):
            prefetch(cells, row * row_step + (first + len(columns) - 1) * column_step)
        for j in range(len(columns)):
            out, at = columns[j, start : start + _BLOCK_ROWS], (first + j) * column_step
            for i in range(len(out)):
                out[i] = cells[unsigned(at + (start + i) * row_step)]


def _dense_features(
    queue: TaskQueue,
    tables: Sequence[Table],
    weight: Floats | None,
    max_bins: int | None,
    seed: int,
) -> list[Feature]:
    train = tables[0]
    schema, comm = train.schema, train.comm
    sample = None
    if max_bins:
        sample = bin_edges.sample_rows(train.n_rows, weight, max_bins, seed, comm=comm)
    array = train.array if train.n_rows <= _MAX_COPIED_ROWS else None
    block_size = 1
    if array is not None and array.strides[0] > _WIDE_ROW_BYTES:
        block_size = _BLOCK_BYTES // array.itemsize

    def features_of_block(first: int) -> list[Feature]:
        block = None
        if array is not None and block_size > 1:
            block = np.empty((min(block_size, schema.n_inputs - first), len(array)), array.dtype)
            _copy_columns(as_matrix(array), first, block)
        found = []
        for index in range(first, min(first + block_size, schema.n_inputs)):
            if index in schema.unused_columns:
                continue
            if (column := schema.column(index)).kind is ColumnKind.CATEGORIES:
                found += _category_features(index, min(len(column.categories), MAX_CATEGORIES))
                continue
            values = train.column(index) if block is None else block[index - first]
            if max_bins:
                edges = bin_edges.quantile_edges(values, weight, max_bins, sample, comm)
            else:
                edges = bin_edges.exact_edges(
                    np.concatenate([table.column(index) for table in tables])
                )
            found += numeric_features(index, edges, values, comm)
        return found

    # Workers must make their collective calls in one order, and a table on disk may have room in
    # memory for only one column.
    is_serial = train.n_rows < _MIN_THREADED_ROWS or not comm.is_local or train.is_on_disk
    firsts = range(0, schema.n_inputs, block_size)
    by_block = map_tasks(SERIAL_QUEUE if is_serial else queue, features_of_block, firsts)
    return [feature for features in by_block for feature in features]


def widest_first(features: Sequence[Feature]) -> list[Feature]:
    """Numeric features and then categorical ones, each by descending number of bins."""
    return sorted(features, key=lambda feature: (feature.edges is None, -feature.n_bins))


class Rebinner:
    """Recomputes bin edges for new row weights, from a sample that is sorted only once."""

    def __init__(
        self,
        table: Table,
        features: Sequence[Feature],
        weight: Floats | None,
        max_bins: int,
        seed: int,
    ) -> None:
        rows = active_rows(table.n_rows, weight)
        sample = bin_edges.sample_rows(
            len(rows), None, max_bins, seed, _REBIN_ROWS_PER_BIN * max_bins
        )
        rows = rows if sample is None else rows[sample]
        self._features = list(features)
        self._sorted = {}
        for index, feature in enumerate(features):
            if feature.edges is not None and len(feature.edges) == max_bins:
                values = table.column(feature.column)[rows].astype(np.float64)
                order = np.argsort(values, kind="stable")[: np.count_nonzero(values == values)]
                self._sorted[index] = values[order], rows[order]

    def features(self, weight: Floats) -> list[Feature]:
        """The features with new edges. Each keeps its number of bins, so some may be empty."""
        features = self._features.copy()
        for index, (values, rows) in self._sorted.items():
            n_edges = features[index].n_bins - 1
            edges = bin_edges.sorted_edges(values.copy(), weight.take(rows), n_edges)
            features[index] = replace(
                features[index], edges=np.append(edges, [np.inf] * (n_edges - len(edges)))
            )
        return features


def numeric_features(
    column: int, edges: Floats, values: Array, comm: Communicator = LOCAL
) -> list[Feature]:
    """A list of a numeric column's one feature, or an empty list if the column is constant."""
    if len(edges) == 1 and not comm.allreduce_any(np.isnan(values).any()):
        return []
    return [Feature(column, len(edges) + 1, edges)]


def _category_features(column: int, n_categories: int) -> list[Feature]:
    return [
        Feature(column, FIRST_CATEGORY_BIN + min(CATEGORIES_PER_FEATURE, n_categories - i), None, i)
        for i in range(0, max(n_categories, 1), CATEGORIES_PER_FEATURE)
    ]


def _sparse_features(
    tables: Sequence[Table], weight: Floats | None, max_bins: int | None
) -> list[Feature]:
    columns = stack_sparse(tables[:1] if max_bins else tables)
    is_even = weight is None or not max_bins
    weight = np.ones(columns.shape[0]) if weight is None or is_even else weight
    total = weight.sum()
    n_active = np.count_nonzero(weight)
    features = []
    for index in np.flatnonzero(np.diff(columns.indptr)).tolist():
        stored = slice(columns.indptr[index], columns.indptr[index + 1])
        values, stored_weight = columns.data[stored], weight[columns.indices[stored]]
        if is_even:  # the stable sort that weights need is slow, unless the values are sorted
            values = np.sort(values)
        if np.count_nonzero(stored_weight) < n_active:
            values, stored_weight = (
                np.append(values, 0.0),
                np.append(stored_weight, max(total - stored_weight.sum(), 1e-300)),
            )
        edges = (
            bin_edges.quantile_edges(values, stored_weight, max_bins)
            if max_bins
            else bin_edges.exact_edges(values)
        )
        features += numeric_features(index, edges, values)
    return features
