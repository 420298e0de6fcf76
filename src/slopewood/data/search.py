"""Finding a value's bin among at most 255 edges, with two vector comparisons."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from slopewood.arrays import Array, Bytes, Floats, Matrix, aligned_zeros
from slopewood.jit import step, unsigned
from slopewood.simd import count, load

MOST_EDGES = 255
LADDER = 16 + 256  # every sixteenth edge, then all of them, padded with NaN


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
    coarse = load(ladders, ladder * LADDER, 16)
    for i in range(n_rows):
        value = cells[unsigned(first + i * row_step)]
        below = 16 * count(coarse <= value)
        fine = load(ladders, ladder * LADDER + 16 + below, 16)
        bins[unsigned(at + i)] = below + count(fine <= value)
