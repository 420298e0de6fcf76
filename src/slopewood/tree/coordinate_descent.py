"""The steps of coordinate descent for the elastic net (Friedman, Hastie and Tibshirani, 2010).

They fit the linear booster, and the trend that `extrapolate` continues beyond the data.
"""

from typing import NamedTuple

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import inline_jit

MAX_CELL = 1e300  # larger values are clipped, so that the difference of any two is finite


class DescentParams(NamedTuple):
    """One output's linear model. The arrays are by term, and the columns are standardised."""

    slopes: Floats  # before this pass
    signs: Floats  # of the monotone constraints
    reg_lambda: Floats
    reg_alpha: Floats
    rate: float
    max_change: float  # in any row's margin, from one step


@inline_jit
def intercept_step(grad: float, hess: float, params: DescentParams) -> float:
    """The step of the intercept, which is not penalised."""
    step = -params.rate * grad / hess if hess > 0 else 0.0
    return min(max(step, -params.max_change), params.max_change)


@inline_jit
def slope_step(grad: float, hess: float, max_abs: float, term: int, params: DescentParams) -> float:
    """A step towards the best slope, given the sums of grad * x and hess * x * x.

    `max_abs` is the largest absolute value of x.
    """
    slope = params.slopes[term]
    alpha = params.reg_alpha[term]
    if not hess > 0:
        return 0.0
    numerator = hess * slope - grad
    best = (numerator - min(max(numerator, -alpha), alpha)) / (hess + params.reg_lambda[term])
    best = 0.0 if best * params.signs[term] < 0 else best
    max_step = params.max_change / max_abs
    return min(max(params.rate * (best - slope), -max_step), max_step)
