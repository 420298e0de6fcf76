"""Lines through all rows, by coordinate descent (Friedman, Hastie and Tibshirani, 2010).

They are the linear booster, and the trend that `extrapolate` carries past the data.
"""

from typing import NamedTuple

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import inline_jit

MAX_CELL = 1e300  # larger cells are clipped, so that the difference of any two is finite


class DescentParams(NamedTuple):
    """One output's line, by term. Slopes are for each standard deviation of a column."""

    slopes: Floats  # so far
    signs: Floats
    reg_lambda: Floats
    reg_alpha: Floats
    rate: float
    max_change: float  # in any row's margin, from one step


@inline_jit
def intercept_step(grad: float, hess: float, descent: DescentParams) -> float:
    """The step of the intercept, which is not penalised."""
    step = -descent.rate * grad / hess if hess > 0 else 0.0
    return min(max(step, -descent.max_change), descent.max_change)


@inline_jit
def slope_step(grad: float, hess: float, reach: float, term: int, descent: DescentParams) -> float:
    """A step towards the elastic net's best slope, given sums of grad * x and hess * x * x.

    `reach` is the largest size of x.
    """
    slope = descent.slopes[term]
    alpha = descent.reg_alpha[term]
    if not hess > 0:
        return 0.0
    pull = hess * slope - grad
    best = (pull - min(max(pull, -alpha), alpha)) / (hess + descent.reg_lambda[term])
    best = 0.0 if best * descent.signs[term] < 0 else best
    most = descent.max_change / reach
    return min(max(descent.rate * (best - slope), -most), most)
