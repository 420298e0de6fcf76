"""Passes over the rows for a monotone column's curve."""

import numpy as np

from slopewood.arrays import Floats, Matrix
from slopewood.backends.cuda.blocks import fold, piece_of
from slopewood.backends.cuda.device import MOST_THREADS, Kernel, cuda
from slopewood.growth.ramps import N_SUMS, add_to_ramp, place_on_ramp
from slopewood.predict.walk import read_cell


@Kernel
def sum_ramps(
    raw: Matrix,
    column: int,
    knots: Floats,
    n_knots: int,
    block_rows: int,
    pairs: Floats,
    output: int,
    sums: Floats,
) -> None:
    """Fill (runs of rows, ramps, sums), with a block for each run and ramp."""
    scratch = cuda.shared.array(MOST_THREADS, np.float64)
    own = cuda.local.array(N_SUMS, np.float64)
    run, wanted = divmod(cuda.blockIdx.x, n_knots)
    start, stop = piece_of(0, pairs.shape[1], run, block_rows)
    for part in range(N_SUMS):
        own[part] = 0.0
    for row in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        ramp, share = place_on_ramp(read_cell(raw, row, column), knots[:n_knots])
        if ramp == wanted:
            add_to_ramp(own, pairs[output, row, 0], pairs[output, row, 1], share)
    for part in range(N_SUMS):
        total = fold(own[part], False, scratch)
        if cuda.threadIdx.x == 0:
            sums[cuda.blockIdx.x * N_SUMS + part] = total


@Kernel
def add_ramps(
    raw: Matrix,
    column: int,
    curve: Floats,
    n_knots: int,
    first_row: int,
    n_rows: int,
    margin: Floats,
    output: int,
) -> None:
    """Add a curve to some margins. It is given as its knots, then its feet, then its rises."""
    row = cuda.grid(1)
    if row < n_rows:
        ramp, share = place_on_ramp(read_cell(raw, row, column), curve[:n_knots])
        margin[output, first_row + row] += curve[n_knots + ramp] + share * curve[2 * n_knots + ramp]
