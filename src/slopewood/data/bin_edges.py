"""Where a numeric column is cut into bins.

A column's *edges* are the lowest value of each bin in turn, starting at minus infinity. A value's
bin is the number of edges that it reaches, so NaN falls in bin 0.

Finding a value's bin: by two vector comparisons among up to 255 edges, else by bisection.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Matrix, aligned_zeros
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, unsigned
from slopewood._runtime.rng import RandomStream, draw_key, generator, uniform
from slopewood._runtime.simd import HAS_WIDE_VECTORS, count, load

SAMPLE_ROWS = 2**16  # 256 rows a bin place a cut within about 6% of a bin's width
_FEW_VALUES = 8  # rows for each distinct value, from which NumPy counts ties faster


@inline_jit
def midpoint(low: float, high: float) -> float:
    """A threshold that has `low` below it and `high` not, even for neighbours and infinities."""
    middle = 0.5 * low + 0.5 * high
    return middle if low < middle <= high else high


@kernel
def _merge_ties(values: Floats, weight: Floats) -> int:
    """Reduce sorted values to distinct ones in place, adding up their weights."""
    n_distinct, mass = 0, 0.0
    for i in range(len(values)):
        mass += weight[i]
        if i + 1 == len(values) or values[unsigned(i + 1)] != values[i]:
            values[unsigned(n_distinct)], weight[unsigned(n_distinct)] = values[i], mass
            n_distinct = n_distinct + 1
            mass = 0.0
    return n_distinct


@kernel
def _place_edges(values: Floats, weight: Floats, edges: Floats) -> int:
    """Fill bins to equal weight, giving a value that outweighs a bin one of its own."""
    light = 0.0
    n_light_bins = len(edges)
    heavy = np.inf
    for turn in range(4):  # setting heavy values aside lowers the bar for the rest
        light = 0.0
        n_light_bins = len(edges)
        heaviest = 0.0
        for own in weight:
            light += own if own < heavy else 0.0
            heaviest = max(heaviest, own if own < heavy else 0.0)
            n_light_bins -= own >= heavy
        if turn == 3 or n_light_bins <= 1 or heaviest * n_light_bins < light:
            break
        heavy = light / n_light_bins
    n_edges, filled = 1, 0.0
    edges[0] = -np.inf
    for i in range(len(values) - 1):
        if n_edges == len(edges):
            break
        filled += weight[i] if weight[i] < heavy else 0.0
        # A few light values before a heavy one take a bin too, so the heavy one's is pure.
        is_forced = weight[i] >= heavy or weight[i + 1] >= heavy or values[i + 1] == np.inf
        has_room = len(values) - i <= len(edges) - n_edges + 1
        is_full = (filled + 0.5 * weight[i + 1]) * max(n_light_bins, 1) > light
        if is_forced or has_room or is_full or values[i] == -np.inf:
            edges[n_edges] = midpoint(values[i], values[i + 1])
            n_edges += 1
            n_light_bins -= filled > 0
            light -= filled
            filled = 0.0
    return n_edges


def _sorted(values: Array, weight: Floats | None) -> tuple[Floats, Floats]:
    """Copies without the missing values. Ties may have been merged."""
    if weight is None:
        ordered = np.sort(values)
    else:
        order = np.argsort(values, kind="stable")
        ordered, weight = values[order], weight[order]
    ordered = ordered[: np.searchsorted(ordered, ordered.dtype.type(np.nan))]
    if weight is None:
        is_last = ordered[:-1] != ordered[1:]
        if _FEW_VALUES * np.count_nonzero(is_last) < len(ordered):
            lasts = np.append(np.flatnonzero(is_last), len(ordered) - 1)
            return ordered[lasts].astype(np.float64), np.diff(lasts, prepend=-1.0)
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
    size: int = SAMPLE_ROWS,
    comm: Communicator = LOCAL,
) -> Ints | None:
    """Rows drawn in proportion to their weight, or None if all rows are few enough."""
    n_counted = comm.allreduce_sum(n_rows if weight is None else int(np.count_nonzero(weight)))
    size = max(min(size, max(n_counted // 8, SAMPLE_ROWS // 2)), 32 * max_bins)
    if n_counted <= size:
        return None
    if weight is not None:
        drawn = uniform(draw_key(seed, RandomStream.CUTS), comm.number(np.arange(n_rows)))
        drawn += weight * (size / comm.allreduce_sum(weight.sum()))
        return np.arange(n_rows).repeat(drawn.astype(np.intp))
    # One draw from each of many equal strata is even, yet cannot lock on to a period.
    shares = (np.arange(size) + generator(seed, RandomStream.CUTS).random(size)) / size
    span = comm.allreduce_max(comm.number(np.array([n_rows - 1]))[0]) + 1
    return comm.find(np.minimum(shares * span, span - 1).astype(np.int64))


def quantile_edges(
    values: Array,
    weight: Floats | None,
    max_bins: int,
    sample: Ints | None = None,
    comm: Communicator = LOCAL,
) -> Floats:
    """Edges of at most `max_bins` bins of equal weight, from the rows of positive weight."""
    if sample is not None:
        edges = sorted_edges(*_sorted(comm.allgather_arrays(values[sample]), None), max_bins)
        # With bins to spare, a rare value that the sample missed deserves one.
        if len(edges) == max_bins:
            return edges
    if weight is not None:
        values, weight = values[weight > 0], weight[weight > 0]
    if not comm.is_local:
        values, weight = _sorted(values, weight)
        n_distinct = _merge_ties(values, weight)
        values, weight = (
            comm.allgather_arrays(values[:n_distinct]),
            comm.allgather_arrays(weight[:n_distinct]),
        )
    return sorted_edges(*_sorted(values, weight), max_bins)


def exact_edges(values: Array) -> Floats:
    """A bin for each distinct value. Every edge, even the first, is that value."""
    ordered, mass = _sorted(values, None)
    return ordered[: _merge_ties(ordered, mass)].copy() if len(ordered) else np.array([-np.inf])


MAX_EDGES = 255
LADDER = 16 + 256  # every sixteenth edge, then all of them, padded with NaN


@kernel
def _bisect(edges: Floats, values: Floats, bins: Ints) -> None:
    for start in range(0, len(values), 64):
        own = values[start : start + 64]
        found = bins[start : start + 64]
        size = len(edges)
        while size > 1:  # many searches in step, so that none waits for its own last load
            half = size >> 1
            for i in range(len(own)):
                found[i] += half * (edges[unsigned(found[i] + half)] <= own[i])
            size -= half
        for i in range(len(own)):
            found[i] += own[i] == own[i]


def search_edges(edges: Floats, values: Array) -> Ints:
    """The bins of some values, for any number of edges."""
    bins = np.zeros(len(values), np.int64)
    _bisect(edges, np.array(values, np.float64), bins)
    return bins


def ladders(edges: Sequence[Floats], dtype: DTypeLike) -> Array:
    """Lay out each column's edges for `bin_values`, in the precision of the values."""
    exact = np.full((len(edges), LADDER), np.nan)
    for ladder, own in zip(exact, edges, strict=True):
        ladder[16 : 16 + len(own)] = own
    exact[:, :16] = exact[:, 31::16]
    laid_out = aligned_zeros(exact.size, dtype)
    with np.errstate(over="ignore"):
        laid_out[:] = exact.ravel()
    # A float32 reaches an edge exactly when it reaches the next float32 up.
    np.nextafter(laid_out, np.inf, out=laid_out, where=laid_out < exact.ravel())
    return laid_out


@inline_jit
def _reached(ladders: Array, at: int, value: float) -> int:
    """How many of sixteen edges a value reaches."""
    if HAS_WIDE_VECTORS:
        return count(load(ladders, at, 16) <= value)
    # Joining the masks of two narrow vectors would take longer than counting both.
    return count(load(ladders, at, 8) <= value) + count(load(ladders, at + 8, 8) <= value)


@internal_jit
def bin_values(
    matrix: Matrix,
    column: int,
    start: int,
    n_rows: int,
    ladders: Array,
    ladder: int,
    bins: Bytes,
    at: int,
) -> None:
    """Write the bins of `n_rows` cells of a column to `bins[at:]`."""
    cells, row_step = matrix.cells, matrix.row_step
    first = start * row_step + column * matrix.column_step
    coarse, fine = ladder * LADDER, ladder * LADDER + 16
    if np.isnan(ladders[unsigned(coarse)]):  # so few edges that one comparison does
        for i in range(n_rows):
            bins[unsigned(at + i)] = _reached(ladders, fine, cells[unsigned(first + i * row_step)])
        return
    for i in range(n_rows):
        value = cells[unsigned(first + i * row_step)]
        below = 16 * _reached(ladders, coarse, value)
        bins[unsigned(at + i)] = below + _reached(ladders, fine + below, value)
