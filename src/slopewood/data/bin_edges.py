"""Choosing the bin edges of a numeric feature, and finding the bin of a value.

A feature's *edges* are the lowest value of each bin, in order, starting at minus infinity. A
value's bin is the number of edges that are less than or equal to it, so NaN falls in bin 0.
Up to 255 edges are searched with two vector comparisons, and more by binary search.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Matrix, aligned_zeros
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, unsigned
from slopewood._runtime.rng import RandomStream, draw_key, generator, uniform
from slopewood._runtime.simd import HAS_WIDE_VECTORS, count, load

MAX_EDGES = 255  # that `bin_values` can search
# The size of one feature's search table: every sixteenth edge, then all edges, padded with NaN.
SEARCH_TABLE_SIZE = 16 + 256
# 256 sampled rows for each bin place an edge within about 6% of a bin's width.
_SAMPLE_ROWS = 2**16
# With at least this many rows for each distinct value, NumPy counts ties faster than the kernel.
_MIN_ROWS_PER_TIE = 8


@inline_jit
def midpoint(low: float, high: float) -> float:
    """A threshold in (`low`, `high`], even if they are adjacent floats or infinite."""
    middle = 0.5 * low + 0.5 * high
    return middle if low < middle <= high else high


@kernel
def _merge_ties(values: Floats, weight: Floats) -> int:
    """Reduce sorted values to distinct ones in place, adding up their weights."""
    n_distinct, tied_weight = 0, 0.0
    for i in range(len(values)):
        tied_weight += weight[i]
        if i + 1 == len(values) or values[unsigned(i + 1)] != values[i]:
            values[unsigned(n_distinct)], weight[unsigned(n_distinct)] = values[i], tied_weight
            n_distinct = n_distinct + 1
            tied_weight = 0.0
    return n_distinct


@kernel
def _place_edges(values: Floats, weight: Floats, edges: Floats) -> int:
    """Fill `edges` so that bins have equal weight, and return their number.

    A *heavy* value, which alone outweighs a bin, gets a bin to itself. The other, *light* values
    share the remaining bins equally.
    """
    light_weight = 0.0
    n_light_bins = len(edges)
    min_heavy = np.inf
    # Setting heavy values aside lowers the weight of a bin, which can make further values heavy.
    for iteration in range(4):
        light_weight = 0.0
        n_light_bins = len(edges)
        heaviest = 0.0
        for w in weight:
            light_weight += w if w < min_heavy else 0.0
            heaviest = max(heaviest, w if w < min_heavy else 0.0)
            n_light_bins -= w >= min_heavy
        if iteration == 3 or n_light_bins <= 1 or heaviest * n_light_bins < light_weight:
            break
        min_heavy = light_weight / n_light_bins
    n_edges, bin_weight = 1, 0.0
    edges[0] = -np.inf
    for i in range(len(values) - 1):
        if n_edges == len(edges):
            break
        bin_weight += weight[i] if weight[i] < min_heavy else 0.0
        # An edge on each side of a heavy value keeps light values out of its bin.
        is_forced = weight[i] >= min_heavy or weight[i + 1] >= min_heavy or values[i + 1] == np.inf
        has_room = len(values) - i <= len(edges) - n_edges + 1
        is_full = (bin_weight + 0.5 * weight[i + 1]) * max(n_light_bins, 1) > light_weight
        if is_forced or has_room or is_full or values[i] == -np.inf:
            edges[n_edges] = midpoint(values[i], values[i + 1])
            n_edges += 1
            n_light_bins -= bin_weight > 0
            light_weight -= bin_weight
            bin_weight = 0.0
    return n_edges


def _sort_present(values: Array, weight: Floats | None) -> tuple[Floats, Floats]:
    """Sorted copies of the non-missing values and their weights. Ties may be merged."""
    if weight is None:
        ordered = np.sort(values)
    else:
        order = np.argsort(values, kind="stable")
        ordered, weight = values[order], weight[order]
    ordered = ordered[: np.searchsorted(ordered, ordered.dtype.type(np.nan))]
    if weight is None:
        is_last = ordered[:-1] != ordered[1:]
        if _MIN_ROWS_PER_TIE * np.count_nonzero(is_last) < len(ordered):
            last_indices = np.append(np.flatnonzero(is_last), len(ordered) - 1)
            return ordered[last_indices].astype(np.float64), np.diff(last_indices, prepend=-1.0)
        weight = np.ones(len(ordered))
    return ordered.astype(np.float64, copy=False), weight


def sorted_edges(values: Floats, weight: Floats, max_bins: int) -> Floats:
    """Edges of at most `max_bins` bins of equal weight. Both arrays are overwritten."""
    n_distinct = _merge_ties(values, weight)
    edges = np.empty(max(1, min(max_bins, n_distinct)))
    return edges[: _place_edges(values[:n_distinct], weight[:n_distinct], edges)]


def sample_rows(
    n_rows: int,
    weight: Floats | None,
    max_bins: int,
    seed: int,
    size: int = _SAMPLE_ROWS,
    comm: Communicator = LOCAL,
) -> Ints | None:
    """Rows to find edges from, drawn in proportion to weight, or None if all should be used."""
    n_active = comm.allreduce_sum(n_rows if weight is None else int(np.count_nonzero(weight)))
    size = max(min(size, max(n_active // 8, _SAMPLE_ROWS // 2)), 32 * max_bins)
    if n_active <= size:
        return None
    if weight is not None:
        n_draws = uniform(draw_key(seed, RandomStream.THRESHOLDS), comm.ids_of(np.arange(n_rows)))
        n_draws += weight * (size / comm.allreduce_sum(weight.sum()))
        return np.arange(n_rows).repeat(n_draws.astype(np.intp))
    # One random row from each of equal strata is evenly spread, but cannot alias periodic data.
    fractions = (np.arange(size) + generator(seed, RandomStream.THRESHOLDS).random(size)) / size
    n_ids = comm.allreduce_max(comm.ids_of(np.array([n_rows - 1]))[0]) + 1
    return comm.rows_with_ids(np.minimum(fractions * n_ids, n_ids - 1).astype(np.int64))


def quantile_edges(
    values: Array,
    weight: Floats | None,
    max_bins: int,
    sample: Ints | None = None,
    comm: Communicator = LOCAL,
) -> Floats:
    """Edges of at most `max_bins` bins of equal weight, from the rows of positive weight."""
    if sample is not None:
        edges = sorted_edges(*_sort_present(comm.allgather_arrays(values[sample]), None), max_bins)
        # If bins are left over, use all rows, so that a rare value outside the sample gets one.
        if len(edges) == max_bins:
            return edges
    if weight is not None:
        values, weight = values[weight > 0], weight[weight > 0]
    if not comm.is_local:
        values, weight = _sort_present(values, weight)
        n_distinct = _merge_ties(values, weight)
        values, weight = (
            comm.allgather_arrays(values[:n_distinct]),
            comm.allgather_arrays(weight[:n_distinct]),
        )
    return sorted_edges(*_sort_present(values, weight), max_bins)


def exact_edges(values: Array) -> Floats:
    """One bin for each distinct value. The edges are those values, the first one included."""
    ordered, counts = _sort_present(values, None)
    return ordered[: _merge_ties(ordered, counts)].copy() if len(ordered) else np.array([-np.inf])


@kernel
def _bisect(edges: Floats, values: Floats, bins: Ints) -> None:
    for start in range(0, len(values), 64):
        block = values[start : start + 64]
        block_bins = bins[start : start + 64]
        size = len(edges)
        # The searches of a block advance together, so that their memory loads overlap.
        while size > 1:
            half = size >> 1
            for i in range(len(block)):
                block_bins[i] += half * (edges[unsigned(block_bins[i] + half)] <= block[i])
            size -= half
        for i in range(len(block)):
            block_bins[i] += block[i] == block[i]


def search_edges(edges: Floats, values: Array) -> Ints:
    """The bins of some values, for any number of edges."""
    bins = np.zeros(len(values), np.int64)
    _bisect(edges, np.array(values, np.float64), bins)
    return bins


def search_tables(edges: Sequence[Floats], dtype: DTypeLike) -> Array:
    """Build each feature's search table for `bin_values`, in the float type of the values."""
    exact = np.full((len(edges), SEARCH_TABLE_SIZE), np.nan)
    for table, feature_edges in zip(exact, edges, strict=True):
        table[16 : 16 + len(feature_edges)] = feature_edges
    exact[:, :16] = exact[:, 31::16]
    tables = aligned_zeros(exact.size, dtype)
    with np.errstate(over="ignore"):
        tables[:] = exact.ravel()
    # Round edges up, so that a float32 value compares with them as it would with the exact edge.
    np.nextafter(tables, np.inf, out=tables, where=tables < exact.ravel())
    return tables


@inline_jit
def _count_edges_up_to(tables: Array, at: int, value: float) -> int:
    """How many of the sixteen edges from `at` are less than or equal to a value."""
    if HAS_WIDE_VECTORS:
        return count(load(tables, at, 16) <= value)
    # Joining the masks of two narrow vectors would take longer than counting both.
    return count(load(tables, at, 8) <= value) + count(load(tables, at + 8, 8) <= value)


@internal_jit
def bin_values(
    matrix: Matrix,
    column: int,
    start: int,
    n_rows: int,
    tables: Array,
    table: int,
    bins: Bytes,
    at: int,
) -> None:
    """Write the bins of `n_rows` cells of a column to `bins[at:]`, using one of `tables`."""
    cells, row_step = matrix.cells, matrix.row_step
    first = start * row_step + column * matrix.column_step
    coarse, fine = table * SEARCH_TABLE_SIZE, table * SEARCH_TABLE_SIZE + 16
    if np.isnan(tables[unsigned(coarse)]):  # under sixteen edges need only one comparison
        for i in range(n_rows):
            bins[unsigned(at + i)] = _count_edges_up_to(
                tables, fine, cells[unsigned(first + i * row_step)]
            )
        return
    for i in range(n_rows):
        value = cells[unsigned(first + i * row_step)]
        below = 16 * _count_edges_up_to(tables, coarse, value)
        bins[unsigned(at + i)] = below + _count_edges_up_to(tables, fine + below, value)
