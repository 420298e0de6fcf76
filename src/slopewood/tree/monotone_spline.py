"""A rising or falling curve of each monotone column, shared by all linear leaves.

A monotone tree can add a step, but no later tree can take it back, so trees alone leave a
staircase. The curve is a sum of *ramps*, one between each two knots. A round may lower a ramp as
long as its total keeps its sign, so the curve settles on the smooth part and trees add the rest.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.jit import inline_jit, kernel
from slopewood.tree.coordinate_descent import MAX_CELL

MAX_KNOTS = 16
HESS, HESS_T, HESS_TT, GRAD, GRAD_T, N_SUMS = range(6)  # t is how far up its own ramp a row is
_SWEEPS = 200
_GATHERED_VALUES = 2**18


class MonotoneSpline(NamedTuple):
    """A column's ramps. A missing value stands at each one's centre."""

    column: int
    sign: float
    knots: Floats
    centres: Floats  # by ramp: its mean over the rows, from 0 to 1


def spline_of(
    column: int, sign: float, values: Floats, weight: Floats | None, comm: Communicator
) -> MonotoneSpline | None:
    """Knots at even quantiles, or None if the column has no range."""
    counted = np.isfinite(values) & (True if weight is None else weight > 0)
    values = np.sort(values[counted]).astype(np.float64).clip(-MAX_CELL, MAX_CELL)
    if not comm.is_local:
        stride = comm.allreduce_sum(len(values)) // _GATHERED_VALUES + 1
        values = np.sort(comm.allgather_arrays(np.append(values[:-1:stride], values[-1:])))
    n_knots = min(round(len(values) ** (1 / 3)), MAX_KNOTS)
    knots = values[np.linspace(0, len(values) - 1, n_knots).astype(np.intp)]
    knots = knots[np.diff(knots, prepend=-np.inf) > 1 / MAX_CELL]  # so that slopes are finite
    if len(knots) < 2:
        return None
    places = np.interp(values[:: len(values) // 4096 + 1], knots, np.arange(len(knots)))
    return MonotoneSpline(
        column, sign, knots, (places - np.c_[: len(knots) - 1]).clip(0, 1).mean(axis=1)
    )


@inline_jit
def place_on_ramp(value: float, knots: Floats) -> tuple[int, float]:
    """A value's ramp, and how far up it is. Missing values come after the last ramp."""
    ramp = 0
    for j in range(1, len(knots) - 1):
        ramp += knots[j] <= value
    share = min(max((value - knots[ramp]) / (knots[ramp + 1] - knots[ramp]), 0.0), 1.0)
    return (ramp, share) if value == value else (len(knots) - 1, 0.0)


@inline_jit
def add_to_ramp(sums: Floats, grad: float, hess: float, share: float) -> None:
    """Add a row to its ramp's sums."""
    sums[HESS] += hess
    sums[HESS_T] += hess * share
    sums[HESS_TT] += hess * share * share
    sums[GRAD] += grad
    sums[GRAD_T] += grad * share


@kernel
def solve_ramps(
    sums: Floats, curve: MonotoneSpline, heights: Floats, ridge: float, gram: Floats, steps: Floats
) -> None:
    """The Newton step of each ramp's height that keeps its sign, and last the intercept's.

    `sums` has a row for each ramp, and one for missing values. `gram` is zeroed scratch space.
    """
    size = len(heights)
    grad, hess = gram[size], 0.0
    for own in range(size + 1):
        hess += sums[own, HESS]
        steps[size] -= sums[own, GRAD]
    if not hess > 0:
        steps[size] = 0.0
        return
    steps[size] /= hess
    means = gram[size + 1]
    for own in range(size + 1):
        for j in range(size):
            # In these rows, ramp j less its centre is a + b * t.
            a, b = ((own > j) - curve.centres[j]) * (own < size), own == j
            first = a * sums[own, HESS] + b * sums[own, HESS_T]
            second = a * sums[own, HESS_T] + b * sums[own, HESS_TT]
            means[j] += first / hess
            grad[j] += a * sums[own, GRAD] + b * sums[own, GRAD_T] + steps[size] * first
            for k in range(size if own < size else 0):
                gram[j, k] += ((own > k) - curve.centres[k]) * first + (own == k) * second
    for j in range(size):
        grad[j] += ridge * heights[j]
        for k in range(size):
            gram[j, k] += ridge * (j == k) - hess * means[j] * means[k]
    for _ in range(_SWEEPS):
        for j in range(size):
            best = steps[j] - grad[j] / gram[j, j] if gram[j, j] > 1e-12 * hess else steps[j]
            best = best if curve.sign * (heights[j] + best) > 0 else -heights[j]
            for k in range(size):
                grad[k] += gram[j, k] * (best - steps[j])
            steps[j] = best
    for j in range(size):
        steps[size] -= means[j] * steps[j]
