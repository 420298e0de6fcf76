"""Losses with one output for each parameter of a distribution. Margins are (parameters, rows).

Gradients of negative log likelihoods, with Fisher's information as their curvature.

Each family's margins make that matrix diagonal (Duan et al., 2020, for the idea). A rule takes a
row's target, three margins and `Units`, and gives a gradient and a curvature for each margin.

The likelihood weighs a centre's rows by their inverse variance, so that rows which are already
fitted well take over. The rules use the square root of that (Seitzer et al., 2022): the optimum is
the same, and on seven real tables the held-out likelihood was better.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import scipy  # which imports its slow `stats` only on first use
from scipy import special

from slopewood._runtime.arrays import Array, Floats, read_only
from slopewood._runtime.jit import inline_jit, specialise
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, parallel
from slopewood.errors import DataError
from slopewood.losses.base import SMALLEST_HESS, GradientFunction, Labels, Loss, exp
from slopewood.losses.regression import Squared, quantile_of, typical_deviations
from slopewood.model.model import Link

Pair = tuple[float, float]
Pairs = tuple[Pair, Pair, Pair]
TASK_ROWS = 4096
MIN_VARIANCE = 1e-12  # of the target's own; a likelihood without a floor has no maximum on ties
MAX_LOG_COUNT = 14.0  # beyond this, a dispersion or a number of degrees of freedom is infinite
_MAX_STEP = 2.0
_UNUSED = (0.0, 0.0)


class Units(NamedTuple):
    """What frees a location's derivatives from the target's unit."""

    typical_scale: float  # or shape. Such a row has a curvature of 1, as the penalties expect
    min_scale: float


@inline_jit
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


@inline_jit
def _bounded(grad: float, information: float) -> Pair:
    """On a logarithmic scale, an outlier's full step would overshoot."""
    return grad, max(information, abs(grad) / _MAX_STEP, SMALLEST_HESS)


@inline_jit
def _capped(grad: float, information: float, margin: float) -> Pair:
    return _bounded(0.0 if margin > MAX_LOG_COUNT and grad < 0 else grad, information)


@inline_jit
def normal(y: float, mean: float, log_scale: float, _: float, units: Units) -> Pairs:
    """By the mean and the logarithm of the standard deviation."""
    sharpness = exp(-log_scale)
    square = ((y - mean) * sharpness) ** 2 + (units.min_scale * sharpness) ** 2
    weight = units.typical_scale * sharpness
    return (weight * (mean - y), weight), _bounded(1.0 - square, 2.0), _UNUSED


@inline_jit
def student(y: float, centre: float, log_width: float, log_excess: float, units: Units) -> Pairs:
    """By the centre, ln(σ (ν + 1) / ν) and ln(ν − 1)."""
    excess = exp(min(log_excess, MAX_LOG_COUNT))
    df = 1.0 + excess
    sharpness = exp(-log_width) * (df + 1.0) / df
    square = ((y - centre) * sharpness) ** 2 + (units.min_scale * sharpness) ** 2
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


@inline_jit
def gamma(y: float, log_mean: float, log_shape: float, _: float, units: Units) -> Pairs:
    """By the logarithms of the mean and the shape."""
    ratio = y * exp(-log_mean)
    shape = exp(log_shape)
    gap, gap_slope = _digamma_gaps(shape)
    by_shape = shape * (gap + ratio - 1.0 - math.log(ratio) + MIN_VARIANCE)
    weight = math.sqrt(shape / units.typical_scale)
    return (
        _bounded(weight * (1.0 - ratio), weight),
        _bounded(by_shape, shape**2 * gap_slope),
        _UNUSED,
    )


@inline_jit
def poisson(y: float, log_mean: float, _: float, __: float, ___: Units) -> Pairs:
    """By the logarithm of the mean."""
    mean = exp(log_mean)
    return _bounded(mean - y, mean), _UNUSED, _UNUSED


@inline_jit
def negative_binomial(y: float, log_mean: float, log_size: float, _: float, __: Units) -> Pairs:
    """By the logarithms of the mean and the size r, where the variance is mean + mean² / r."""
    mean = exp(log_mean)
    size = exp(min(log_size, MAX_LOG_COUNT))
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


_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)
_SCORING_STEPS = 30
_FIRST_DF = 5.0


def _positive(margin: Floats, most: float = 700.0) -> Floats:
    return np.exp(margin.clip(-700.0, most))


def _deviation(values: Floats, labels: Labels) -> float:
    """The standard deviation, or the size of a constant. No square leaves float64's range."""
    size = float(labels.mean(np.abs(values))) or 1.0
    ratios = values / size
    return size * (math.sqrt(labels.mean((ratios - labels.mean(ratios)) ** 2)) or 1.0)


@dataclass(frozen=True)
class Likelihood(Loss):
    """The negative log likelihood. The first margin sets the centre, and the rest the spread."""

    chosen_by = "distribution"
    derivatives: ClassVar[Callable[..., Pairs]]
    n_parameters: ClassVar[int] = 2
    is_discrete: ClassVar[bool] = False
    widening: ClassVar[int] = 1  # the way in which the second margin makes the spread wider

    @property
    def metric(self) -> str:
        return "nloglik"

    @property
    def n_outputs(self) -> int:
        return self.n_parameters

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        """The parameters by their usual names."""
        raise NotImplementedError

    def law(self, margin: Floats) -> Any:
        """SciPy's frozen distribution for each row."""
        raise NotImplementedError

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        """For possible targets only. SciPy's own takes too long to call in every round."""
        raise NotImplementedError

    def crps(self, y: Floats, margin: Floats) -> Floats:
        """The continuous ranked probability score (Jordan, Krüger and Lerch, 2019)."""
        raise NotImplementedError

    def _guess(self, labels: Labels, offset: Floats | None) -> list[float]:
        raise NotImplementedError

    def _targets(self, labels: Labels) -> Floats:
        return labels.y[0]

    def predictions(self, margin: Floats) -> Floats:
        """The means, as (1, rows)."""
        return _positive(margin[:1]) if self.link is Link.LOG else margin[:1]

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        run = fill_kernel(type(self).derivatives, self.n_outputs)
        y = read_only(np.ascontiguousarray(self._targets(labels)))
        min_scale = math.sqrt(MIN_VARIANCE) * _deviation(y, labels)
        shares = np.ones(len(y)) if labels.weight is None else labels.weight
        shares = shares / shares.sum()

        def fill(_: int, margin: Floats, pairs: Floats) -> None:
            spread = margin[min(1, len(margin) - 1), : len(y)]
            units = Units(math.exp(np.einsum("i,i", spread, shares)), min_scale)
            run(queue, -(-len(y) // TASK_ROWS), y, margin, units, pairs)

        return fill

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        guess = np.array(self._guess(labels, offset))
        margin = guess[:, None] + (np.zeros(len(labels)) if offset is None else offset)
        return guess + Rescaler(self, labels, moves_centre=True, tolerance=1e-6)(margin)


class Rescaler:
    """Finds the constants that, added to margins, make some rows likeliest.

    Each call begins at the last one's answer, so following a fit takes about one step a round.
    """

    def __init__(
        self, loss: Likelihood, labels: Labels, moves_centre: bool = False, tolerance: float = 0.03
    ) -> None:
        self._fill = loss.gradient_function(SERIAL_QUEUE, labels)
        self._weight = np.ones(len(labels)) if labels.weight is None else labels.weight
        self._pairs = np.empty((loss.n_outputs, 2 * len(labels)))
        self._shift = np.zeros(loss.n_outputs)
        self._moves_centre = moves_centre
        self._tolerance = tolerance

    def __call__(self, margin: Floats) -> Floats:
        for _ in range(_SCORING_STEPS):
            self._fill(0, margin + self._shift[:, None], self._pairs)
            grad, hess = (np.einsum("ki,i->k", self._pairs[:, j::2], self._weight) for j in (0, 1))
            step = -grad / hess
            step[0] *= self._moves_centre
            self._shift = self._shift + step
            if np.abs(step[1:]).max(initial=0) < self._tolerance:
                break
        return self._shift


@dataclass(frozen=True)
class Normal(Likelihood):
    """Margins: the mean, and the logarithm of the standard deviation."""

    name = "normal"
    derivatives = staticmethod(normal)

    def signal(self, labels: Labels, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return self._targets(labels)[None], None

    def _guess(self, labels: Labels, offset: Floats | None) -> list[float]:
        y = self._targets(labels)
        mean = Squared().baseline(Labels(y[None], labels.weight), None)[0]
        return [mean, math.log(_deviation(y, labels))]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": margin[0], "scale": _positive(margin[1])}

    def law(self, margin: Floats) -> Any:
        return scipy.stats.norm(margin[0], _positive(margin[1]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        return -0.5 * ((y - margin[0]) * np.exp(-margin[1])) ** 2 - margin[1] - _LOG_ROOT_TAU

    def crps(self, y: Floats, margin: Floats) -> Floats:
        scale = _positive(margin[1])
        z = (y - margin[0]) / scale
        density = np.exp(-0.5 * z * z - _LOG_ROOT_TAU)
        return scale * (z * (2 * special.ndtr(z) - 1) + 2 * density - 1 / math.sqrt(math.pi))


@dataclass(frozen=True)
class LogNormal(Normal):
    """The normal's margins, for the logarithm of the target."""

    name = "lognormal"

    def check(self, labels: Labels) -> None:
        self.require(labels.y > 0, labels, "above 0")

    def _targets(self, labels: Labels) -> Floats:
        return np.log(labels.y[0])

    def predictions(self, margin: Floats) -> Floats:
        return _positive(margin[:1] + 0.5 * _positive(2 * margin[1]))

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"log_mean": margin[0], "log_scale": _positive(margin[1])}

    def law(self, margin: Floats) -> Any:
        return scipy.stats.lognorm(_positive(margin[1]), scale=_positive(margin[0]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        return super().log_density(np.log(y), margin) - np.log(y)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        scale = _positive(margin[1])
        with np.errstate(divide="ignore"):
            z = (np.log(y.clip(0)) - margin[0]) / scale
        share = special.ndtr(z - scale) - special.ndtr(-scale / math.sqrt(2))
        return y * (2 * special.ndtr(z) - 1) - 2 * self.predictions(margin)[0] * share


@dataclass(frozen=True)
class StudentT(Likelihood):
    """Margins: the centre, ln(σ (ν + 1) / ν) and ln(ν − 1)."""

    name = "student_t"
    derivatives = staticmethod(student)
    n_parameters = 3

    def _guess(self, labels: Labels, offset: Floats | None) -> list[float]:
        median = quantile_of(labels.y[0], labels, 0.5)
        return [median, math.log(1.5 * typical_deviations(labels)[0]), math.log(_FIRST_DF - 1)]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        df = 1 + np.exp(margin[2].clip(-MAX_LOG_COUNT, MAX_LOG_COUNT))
        return {"df": df, "mean": margin[0], "scale": _positive(margin[1]) * df / (df + 1)}

    def law(self, margin: Floats) -> Any:
        return scipy.stats.t(*self.parameters(margin).values())

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        df, mean, scale = self.parameters(margin).values()
        tail = 0.5 * (df + 1) * np.log1p(((y - mean) / scale) ** 2 / df)
        return -special.betaln(0.5, df / 2) - np.log(scale * np.sqrt(df)) - tail

    def crps(self, y: Floats, margin: Floats) -> Floats:
        df, mean, scale = self.parameters(margin).values()
        z = (y - mean) / scale
        density = scale * np.exp(self.log_density(y, margin))
        spread = np.sqrt(df) * special.beta(0.5, df - 0.5) / special.beta(0.5, df / 2) ** 2
        rest = 2 * (density * (df + z * z) - spread) / (df - 1)
        return scale * (z * (2 * special.stdtr(df, z) - 1) + rest)


@dataclass(frozen=True)
class _Logarithmic(Likelihood):
    """Margins are the parameters' logarithms. An exposure multiplies each, as in a sum of draws."""

    widening = -1

    @property
    def link(self) -> Link:
        return Link.LOG

    def check(self, labels: Labels) -> None:
        if self.is_discrete:
            self.require((labels.y >= 0) & (labels.y % 1 == 0), labels, "a count")
        else:
            self.require(labels.y > 0, labels, "above 0")

    def strata(self, labels: Labels) -> Array:
        return labels.y[0] > 0

    def signal(self, labels: Labels, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return (labels.y, None) if offset is None else (labels.y * np.exp(-offset), np.exp(offset))

    def _guess(self, labels: Labels, offset: Floats | None) -> list[float]:
        mean = labels.mean(labels.y[0])
        if not mean:
            raise DataError(f"with distribution={self.name!r}, y must be above 0 in some row.")
        log_exposure = 0.0 if offset is None else math.log(labels.mean(np.exp(offset)))
        return [math.log(mean) - log_exposure, -log_exposure][: self.n_outputs]


@dataclass(frozen=True)
class Gamma(_Logarithmic):
    """Margins: the logarithms of the mean and the shape."""

    name = "gamma"
    derivatives = staticmethod(gamma)

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _positive(margin[0]), "shape": _positive(margin[1])}

    def law(self, margin: Floats) -> Any:
        mean, shape = _positive(margin)
        return scipy.stats.gamma(shape, scale=mean / shape)

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean, shape = _positive(margin)
        scaled = y / mean * shape
        return shape * np.log(scaled) - scaled - special.gammaln(shape) - np.log(y)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean, shape = _positive(margin)
        below, biased = (special.gammainc(shape + k, y.clip(0) / mean * shape) for k in (0, 1))
        spread = mean / shape / special.beta(0.5, shape)
        return y * (2 * below - 1) - mean * (2 * biased - 1) - spread


@dataclass(frozen=True)
class Poisson(_Logarithmic):
    """The one margin is the logarithm of the mean."""

    name = "poisson"
    derivatives = staticmethod(poisson)
    n_parameters = 1
    is_discrete = True

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _positive(margin[0])}

    def law(self, margin: Floats) -> Any:
        return scipy.stats.poisson(_positive(margin[0]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean = _positive(margin[0])
        return y * np.log(mean) - mean - special.gammaln(y + 1)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean = _positive(margin[0])
        below, biased = (scipy.stats.poisson.cdf(y - k, mean) for k in (0, 1))
        spread = mean * (special.i0e(2 * mean) + special.i1e(2 * mean))
        return y * (2 * below - 1) - mean * (2 * biased - 1) - spread


@dataclass(frozen=True)
class NegativeBinomial(_Logarithmic):
    """Margins: the logarithms of the mean and the size. The variance is mean + mean² / size."""

    name = "negative_binomial"
    derivatives = staticmethod(negative_binomial)
    is_discrete = True

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _positive(margin[0]), "size": _positive(margin[1], MAX_LOG_COUNT)}

    def law(self, margin: Floats) -> Any:
        mean, size = self.parameters(margin).values()
        return scipy.stats.nbinom(size, size / (size + mean))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean, size = self.parameters(margin).values()
        ways = -special.betaln(size, y + 1) - np.log(y + size)
        return ways - size * np.log1p(mean / size) - y * np.log1p(size / mean)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean, size = self.parameters(margin).values()
        below, biased = (
            scipy.stats.nbinom.cdf(y - k, size + k, size / (size + mean)) for k in (0, 1)
        )
        # Half the mean distance of two draws, from their characteristic function. The closed form
        # needs a hypergeometric function at arguments for which SciPy's is not reliable.
        width = 4 * mean * (1 + mean / size)
        spread = np.zeros_like(mean)
        powers, gap = np.linspace(-18, 18, 91, retstep=True)
        for power in powers:
            u = math.exp(power) / np.sqrt(1 + width)
            spread -= np.expm1(-size * np.log1p(width / size / (1 + u**-2))) / u
        return y * (2 * below - 1) - mean * (2 * biased - 1) - spread * gap / (2 * math.pi)


FAMILIES: dict[str, Likelihood] = {
    kind.name: kind() for kind in (Normal, LogNormal, Gamma, Poisson, NegativeBinomial, StudentT)
}
