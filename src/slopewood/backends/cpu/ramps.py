"""Passes over the rows for a monotone column's curve."""

from slopewood.arrays import Floats, Ints, Matrix, SparseMatrix
from slopewood.growth.ramps import Curve, add_to_ramp, place_on_ramp
from slopewood.predict.walk import read_cell
from slopewood.spread import parallel

TASK_ROWS = 8192


@parallel
def sum_ramps(
    block: int,
    member: int,
    block_starts: Ints,
    raw: Matrix | SparseMatrix,
    curve: Curve,
    pairs: Floats,
    sums: Floats,
) -> None:
    """Add a block's rows to `sums[block]`, ramp by ramp."""
    for row in range(block_starts[block], block_starts[block + 1]):
        ramp, share = place_on_ramp(read_cell(raw, row, curve.column), curve.knots)
        add_to_ramp(sums[block, ramp], pairs[2 * row], pairs[2 * row + 1], share)


@parallel
def add_ramps(
    task: int,
    member: int,
    raw: Matrix | SparseMatrix,
    curve: Curve,
    feet: Floats,
    rises: Floats,
    margin: Floats,
) -> None:
    """Add a curve, given each ramp's foot and rise, to some of a table's margins."""
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(margin))):
        ramp, share = place_on_ramp(read_cell(raw, row, curve.column), curve.knots)
        margin[row] += feet[ramp] + share * rises[ramp]
