"""Gradients of negative log likelihoods, with Fisher's information as their curvature.

Each family's margins make that matrix diagonal (Duan et al., 2020, for the idea). A rule takes a
row's target, three margins and `Units`, and gives a gradient and a curvature for each margin.

The likelihood weighs a centre's rows by their inverse variance, so that rows which are already
fitted well take over. The rules use the square root of that (Seitzer et al., 2022): the optimum is
the same, and on seven real tables the held-out likelihood was better.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from slopewood.arrays import Floats
from slopewood.jit import rule, specialise
from slopewood.losses.base import SMALLEST_HESS
from slopewood.losses.links import exp
from slopewood.spread import parallel

Pair = tuple[float, float]
Pairs = tuple[Pair, Pair, Pair]
TASK_ROWS = 4096
LEAST_VARIANCE = 1e-12  # of the target's own; a likelihood without a floor has no maximum on ties
MOST_LOG_COUNT = 14.0  # beyond this, a dispersion or a number of degrees of freedom is infinite
_MOST_STEP = 2.0
_UNUSED = (0.0, 0.0)


class Units(NamedTuple):
    """What frees a location's derivatives from the target's unit."""

    typical_scale: float  # or shape. Such a row has a curvature of 1, as the penalties expect
    least_scale: float


@rule
def _digamma_gaps(x: float) -> Pair:
    """ψ(x) − ln x and ψ′(x) − 1/x, which keep their digits when x is large."""
    first = second = 0.0
    far = x
    if x < 6.0:
        for _ in range(6):
            first -= 1.0 / far
            second += 1.0 / (far * far)
            far += 1.0
        first += math.log(far / x)
        second += 1.0 / far - 1.0 / x
    square = 1.0 / (far * far)
    first -= 0.5 / far + square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    second += square * (0.5 + (1 / 6 - square * (1 / 30 - square * (1 / 42 - square / 30))) / far)
    return first, second


@rule
def _bounded(grad: float, information: float) -> Pair:
    """On a logarithmic scale, an outlier's full step would overshoot."""
    return grad, max(information, abs(grad) / _MOST_STEP, SMALLEST_HESS)


@rule
def _capped(grad: float, information: float, margin: float) -> Pair:
    return _bounded(0.0 if margin > MOST_LOG_COUNT and grad < 0 else grad, information)


@rule
def normal(y: float, mean: float, log_scale: float, _: float, units: Units) -> Pairs:
    """By the mean and the logarithm of the standard deviation."""
    sharpness = exp(-log_scale)
    square = ((y - mean) * sharpness) ** 2 + (units.least_scale * sharpness) ** 2
    weight = units.typical_scale * sharpness
    return (weight * (mean - y), weight), _bounded(1.0 - square, 2.0), _UNUSED


@rule
def student(y: float, centre: float, log_width: float, log_excess: float, units: Units) -> Pairs:
    """By the centre, ln(σ (ν + 1) / ν) and ln(ν − 1)."""
    excess = exp(min(log_excess, MOST_LOG_COUNT))
    df = 1.0 + excess
    sharpness = exp(-log_width) * (df + 1.0) / df
    square = ((y - centre) * sharpness) ** 2 + (units.least_scale * sharpness) ** 2
    trust = (df + 1.0) / (df + square)
    weight = units.typical_scale * sharpness
    by_width = 1.0 - trust * square
    low, low_slope = _digamma_gaps(0.5 * df)
    high, high_slope = _digamma_gaps(0.5 * df + 0.5)
    by_df = low - high + math.log1p((square - 1.0) / (df + 1.0)) + by_width / df
    information = (
        0.25 * (low_slope - high_slope)
        - 1.0 / (df * (df + 1.0) * (df + 3.0))
        - 2.0 / (df * (df + 1.0) ** 2 * (df + 3.0))
    )
    by_excess = excess * (by_width / (df * (df + 1.0)) + 0.5 * by_df)
    return (
        (weight * trust * (centre - y), weight * (df + 1.0) / (df + 3.0)),
        _bounded(by_width, 2.0 * df / (df + 3.0)),
        _capped(by_excess, excess * excess * information, log_excess),
    )


@rule
def gamma(y: float, log_mean: float, log_shape: float, _: float, units: Units) -> Pairs:
    """By the logarithms of the mean and the shape."""
    ratio = y * exp(-log_mean)
    shape = exp(log_shape)
    gap, gap_slope = _digamma_gaps(shape)
    by_shape = shape * (gap + ratio - 1.0 - math.log(ratio) + LEAST_VARIANCE)
    weight = math.sqrt(shape / units.typical_scale)
    return (
        _bounded(weight * (1.0 - ratio), weight),
        _bounded(by_shape, shape**2 * gap_slope),
        _UNUSED,
    )


@rule
def poisson(y: float, log_mean: float, _: float, __: float, ___: Units) -> Pairs:
    """By the logarithm of the mean."""
    mean = exp(log_mean)
    return _bounded(mean - y, mean), _UNUSED, _UNUSED


@rule
def negative_binomial(y: float, log_mean: float, log_size: float, _: float, __: Units) -> Pairs:
    """By the logarithms of the mean and the size r, where the variance is mean + mean² / r."""
    mean = exp(log_mean)
    size = exp(min(log_size, MOST_LOG_COUNT))
    share = mean / (mean + size)
    surplus = (y - mean) / (mean + size)
    gap, gap_slope = _digamma_gaps(size)
    log_ratio = math.log1p(surplus) if surplus > -0.5 else math.log((y + size) / (mean + size))
    by_size = size * (gap - _digamma_gaps(y + size)[0] - log_ratio + surplus)
    # The information is an endless series. This follows it for large means and for large sizes,
    # and roughly in between; a curvature only sets the pace.
    information = (share * size) ** 2 * gap_slope * (size + share**4) / (size + 1.0)
    return _bounded(-size * surplus, size * share), _capped(by_size, information, log_size), _UNUSED


_derivatives: Any = None  # both are bound anew in each copy of `_fill`
_N_OUTPUTS = 0


def _fill(task: int, member: int, y: Floats, margin: Floats, units: Units, pairs: Floats) -> None:
    start = task * TASK_ROWS
    second = min(1, _N_OUTPUTS - 1)
    own = y[start : start + TASK_ROWS]
    margins = margin[0, start:], margin[second, start:], margin[_N_OUTPUTS - 1, start:]
    out = pairs[0, 2 * start :], pairs[second, 2 * start :], pairs[_N_OUTPUTS - 1, 2 * start :]
    for i in range(len(own)):
        found = _derivatives(own[i], margins[0][i], margins[1][i], margins[2][i], units)
        for k in range(_N_OUTPUTS):
            out[k][2 * i], out[k][2 * i + 1] = found[k]


@cache
def fill_kernel(derivatives: Callable[..., Pairs], n_outputs: int) -> Callable[..., None]:
    """The loop over rows for one of the rules above."""
    bindings = {"_derivatives": derivatives, "_N_OUTPUTS": n_outputs}
    return parallel(specialise(_fill, derivatives.__name__, derivatives, **bindings))
