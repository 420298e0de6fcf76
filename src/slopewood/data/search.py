"""Finding a value's bin: by two vector comparisons among up to 255 edges, else by bisection."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from slopewood.arrays import Array, Bytes, Floats, Ints, Matrix, aligned_zeros
from slopewood.jit import kernel, rule, step, unsigned
from slopewood.simd import HAS_WIDE_VECTORS, count, load

MOST_EDGES = 255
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


@rule
def _reached(ladders: Array, at: int, value: float) -> int:
    """How many of sixteen edges a value reaches."""
    if HAS_WIDE_VECTORS:
        return count(load(ladders, at, 16) <= value)
    # Joining the masks of two narrow vectors would take longer than counting both.
    return count(load(ladders, at, 8) <= value) + count(load(ladders, at + 8, 8) <= value)


@step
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
