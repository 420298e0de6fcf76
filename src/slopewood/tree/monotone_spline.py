"""A piecewise linear spline for each monotone column, which all linear leaves share.

A monotone tree can add a step, but no later tree can take it back, so trees alone leave a
staircase. The spline is a sum of basis functions, one for each segment between two knots. Each is 0
before its segment, rises linearly along it, and is 1 after it. A round may lower a basis function's
coefficient as long as the total keeps its sign. The spline therefore converges to the smooth part
of the effect, and the trees add the rest.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.jit import inline_jit, kernel
from slopewood.tree.coordinate_descent import MAX_CELL

# The sums for a segment. Here t is a row's position along its segment, from 0 to 1.
_HESS, _HESS_T, _HESS_TT, _GRAD, _GRAD_T, N_SUMS = range(6)
_MAX_KNOTS = 16
_N_SWEEPS = 200
_MAX_GATHERED_VALUES = 2**18
_CENTRE_SAMPLE_ROWS = 4096


class MonotoneSpline(NamedTuple):
    """A column's basis functions. At a missing value, each one takes its mean."""

    column: int
    sign: float
    knots: Floats
    centres: Floats  # by segment: its basis function's mean over the rows


def spline_of(
    column: int, sign: float, values: Floats, weight: Floats | None, comm: Communicator
) -> MonotoneSpline | None:
    """A spline with knots at evenly spaced quantiles, or None if the column is constant."""
    is_used = np.isfinite(values) & (True if weight is None else weight > 0)
    values = np.sort(values[is_used]).astype(np.float64).clip(-MAX_CELL, MAX_CELL)
    if not comm.is_local:
        stride = comm.allreduce_sum(len(values)) // _MAX_GATHERED_VALUES + 1
        values = np.sort(comm.allgather_arrays(np.append(values[:-1:stride], values[-1:])))
    n_knots = min(round(len(values) ** (1 / 3)), _MAX_KNOTS)
    knots = values[np.linspace(0, len(values) - 1, n_knots).astype(np.intp)]
    knots = knots[np.diff(knots, prepend=-np.inf) > 1 / MAX_CELL]  # so that slopes are finite
    if len(knots) < 2:
        return None
    sample = values[:: len(values) // _CENTRE_SAMPLE_ROWS + 1]
    positions = np.interp(sample, knots, np.arange(len(knots)))
    centres = (positions - np.c_[: len(knots) - 1]).clip(0, 1).mean(axis=1)
    return MonotoneSpline(column, sign, knots, centres)


@inline_jit
def find_segment(value: float, knots: Floats) -> tuple[int, float]:
    """A value's segment and its position t along it. Missing values come after the last segment."""
    segment = 0
    for j in range(1, len(knots) - 1):
        segment += knots[j] <= value
    t = min(max((value - knots[segment]) / (knots[segment + 1] - knots[segment]), 0.0), 1.0)
    return (segment, t) if value == value else (len(knots) - 1, 0.0)


@inline_jit
def add_to_segment(sums: Floats, grad: float, hess: float, t: float) -> None:
    """Add a row to its segment's sums."""
    sums[_HESS] += hess
    sums[_HESS_T] += hess * t
    sums[_HESS_TT] += hess * t * t
    sums[_GRAD] += grad
    sums[_GRAD_T] += grad * t


@kernel
def solve_spline(
    sums: Floats, spline: MonotoneSpline, heights: Floats, ridge: float, gram: Floats, steps: Floats
) -> None:
    """Find the Newton step for the coefficients, `heights`, under the constraint on their sign.

    `sums` has a row for each segment, and one for missing values. `gram` is zeroed scratch space.
    The last entry of `steps` is the intercept's step.
    """
    size = len(heights)
    grad, hess = gram[size], 0.0
    for i in range(size + 1):
        hess += sums[i, _HESS]
        steps[size] -= sums[i, _GRAD]
    if not hess > 0:
        steps[size] = 0.0
        return
    steps[size] /= hess
    means = gram[size + 1]
    for i in range(size + 1):
        for j in range(size):
            # In segment i, basis function j minus its centre equals a + b * t.
            a, b = ((i > j) - spline.centres[j]) * (i < size), i == j
            first = a * sums[i, _HESS] + b * sums[i, _HESS_T]
            second = a * sums[i, _HESS_T] + b * sums[i, _HESS_TT]
            means[j] += first / hess
            grad[j] += a * sums[i, _GRAD] + b * sums[i, _GRAD_T] + steps[size] * first
            for k in range(size if i < size else 0):
                gram[j, k] += ((i > k) - spline.centres[k]) * first + (i == k) * second
    for j in range(size):
        grad[j] += ridge * heights[j]
        for k in range(size):
            gram[j, k] += ridge * (j == k) - hess * means[j] * means[k]
    for _ in range(_N_SWEEPS):  # projected coordinate descent
        for j in range(size):
            best = steps[j] - grad[j] / gram[j, j] if gram[j, j] > 1e-12 * hess else steps[j]
            best = best if spline.sign * (heights[j] + best) > 0 else -heights[j]
            for k in range(size):
                grad[k] += gram[j, k] * (best - steps[j])
            steps[j] = best
    for j in range(size):
        steps[size] -= means[j] * steps[j]
