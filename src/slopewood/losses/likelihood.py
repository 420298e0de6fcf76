"""Negative log likelihoods for distributional regression, with one output for each parameter.

The Hessian is replaced by the Fisher information, as in natural gradient boosting (Duan et al.,
2020). Each family is parametrised so that this matrix is diagonal. A family's `derivatives` takes
a row's target, three margins and `_Scales`, and returns a gradient and Hessian for each margin.

The likelihood weights the location's rows by their inverse variance, so rows that are already
fitted well would dominate. The derivatives use the square root of that weight (Seitzer et al.,
2022). The optimum is the same, and on seven real tables the held-out likelihood was better.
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
from slopewood.losses.base import MIN_HESSIAN, GradientFunction, Labels, Loss, exp
from slopewood.losses.regression import Squared, allreduce_median_deviations, allreduce_quantile
from slopewood.model.model import Link

_Pair = tuple[float, float]
_Pairs = tuple[_Pair, _Pair, _Pair]
_TASK_ROWS = 4096
# As a share of the target's variance. Without a floor, tied targets make the likelihood unbounded.
_MIN_VARIANCE = 1e-12
# The logarithm of a size or of degrees of freedom, beyond which they are as good as infinite.
_MAX_LOG_COUNT = 14.0
_MAX_STEP = 2.0
_UNUSED = (0.0, 0.0)  # the derivatives of a margin that a family does not have
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_SCORING_STEPS = 30
_INITIAL_DF = 5.0


class _Scales(NamedTuple):
    """Scales that make the location's derivatives independent of the target's unit."""

    # A row of this scale (or gamma shape) has a Hessian of 1, which the penalties are tuned for.
    typical_scale: float
    min_scale: float


@inline_jit
def _digamma_gaps(x: float) -> _Pair:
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
def _limit_step(grad: float, information: float) -> _Pair:
    """Raise the Hessian to limit the step; on a log scale, an outlier's step would overshoot."""
    return grad, max(information, abs(grad) / _MAX_STEP, MIN_HESSIAN)


@inline_jit
def _limit_count(grad: float, information: float, margin: float) -> _Pair:
    """Like `_limit_step`, and stop a margin from rising past `_MAX_LOG_COUNT`."""
    return _limit_step(0.0 if margin > _MAX_LOG_COUNT and grad < 0 else grad, information)


@inline_jit
def _normal_derivatives(
    y: float, mean: float, log_scale: float, _: float, scales: _Scales
) -> _Pairs:
    """Derivatives by the mean and the logarithm of the standard deviation."""
    inverse_scale = exp(-log_scale)
    square = ((y - mean) * inverse_scale) ** 2 + (scales.min_scale * inverse_scale) ** 2
    weight = scales.typical_scale * inverse_scale
    return (weight * (mean - y), weight), _limit_step(1.0 - square, 2.0), _UNUSED


@inline_jit
def _student_derivatives(
    y: float, centre: float, log_width: float, log_excess: float, scales: _Scales
) -> _Pairs:
    """Derivatives by the centre, ln(σ (ν + 1) / ν) and ln(ν − 1)."""
    excess = exp(min(log_excess, _MAX_LOG_COUNT))
    df = 1.0 + excess
    inverse_scale = exp(-log_width) * (df + 1.0) / df
    square = ((y - centre) * inverse_scale) ** 2 + (scales.min_scale * inverse_scale) ** 2
    robust_weight = (df + 1.0) / (df + square)
    weight = scales.typical_scale * inverse_scale
    width_grad = 1.0 - robust_weight * square
    low, low_slope = _digamma_gaps(0.5 * df)
    high, high_slope = _digamma_gaps(0.5 * df + 0.5)
    df_grad = low - high + math.log1p((square - 1.0) / (df + 1.0)) + width_grad / df
    information = (
        0.25 * (low_slope - high_slope)
        - 1.0 / (df * (df + 1.0) * (df + 3.0))
        - 2.0 / (df * (df + 1.0) ** 2 * (df + 3.0))
    )
    excess_grad = excess * (width_grad / (df * (df + 1.0)) + 0.5 * df_grad)
    return (
        (weight * robust_weight * (centre - y), weight * (df + 1.0) / (df + 3.0)),
        _limit_step(width_grad, 2.0 * df / (df + 3.0)),
        _limit_count(excess_grad, excess * excess * information, log_excess),
    )


@inline_jit
def _gamma_derivatives(
    y: float, log_mean: float, log_shape: float, _: float, scales: _Scales
) -> _Pairs:
    """Derivatives by the logarithms of the mean and the shape."""
    ratio = y * exp(-log_mean)
    shape = exp(log_shape)
    gap, gap_slope = _digamma_gaps(shape)
    shape_grad = shape * (gap + ratio - 1.0 - math.log(ratio) + _MIN_VARIANCE)
    weight = math.sqrt(shape / scales.typical_scale)
    return (
        _limit_step(weight * (1.0 - ratio), weight),
        _limit_step(shape_grad, shape**2 * gap_slope),
        _UNUSED,
    )


@inline_jit
def _poisson_derivatives(y: float, log_mean: float, _: float, __: float, ___: _Scales) -> _Pairs:
    """Derivatives by the logarithm of the mean."""
    mean = exp(log_mean)
    return _limit_step(mean - y, mean), _UNUSED, _UNUSED


@inline_jit
def _negative_binomial_derivatives(
    y: float, log_mean: float, log_size: float, _: float, __: _Scales
) -> _Pairs:
    """Derivatives by the logarithms of the mean and the size r; variance = mean + mean² / r."""
    mean = exp(log_mean)
    size = exp(min(log_size, _MAX_LOG_COUNT))
    share = mean / (mean + size)
    surplus = (y - mean) / (mean + size)
    gap, gap_slope = _digamma_gaps(size)
    log_ratio = math.log1p(surplus) if surplus > -0.5 else math.log((y + size) / (mean + size))
    size_grad = size * (gap - _digamma_gaps(y + size)[0] - log_ratio + surplus)
    # The information is an infinite series. This matches it for large means and for large sizes,
    # and roughly in between, which is enough because the Hessian only sets the step size.
    information = (share * size) ** 2 * gap_slope * (size + share**4) / (size + 1.0)
    return (
        _limit_step(-size * surplus, size * share),
        _limit_count(size_grad, information, log_size),
        _UNUSED,
    )


# Placeholders, which `_fill_kernel` replaces in each copy of `_fill`.
_derivatives: Any = None
_N_OUTPUTS = 0


def _fill(
    task: int, thread_id: int, y: Floats, margin: Floats, scales: _Scales, pairs: Floats
) -> None:
    start = task * _TASK_ROWS
    second = min(1, _N_OUTPUTS - 1)
    targets = y[start : start + _TASK_ROWS]
    margins = margin[0, start:], margin[second, start:], margin[_N_OUTPUTS - 1, start:]
    out = pairs[0, 2 * start :], pairs[second, 2 * start :], pairs[_N_OUTPUTS - 1, 2 * start :]
    for i in range(len(targets)):
        found = _derivatives(targets[i], margins[0][i], margins[1][i], margins[2][i], scales)
        for k in range(_N_OUTPUTS):
            out[k][2 * i], out[k][2 * i + 1] = found[k]


@cache
def _fill_kernel(derivatives: Callable[..., _Pairs], n_outputs: int) -> Callable[..., None]:
    """The compiled loop over rows for one family's derivatives."""
    bindings = {"_derivatives": derivatives, "_N_OUTPUTS": n_outputs}
    return parallel(specialise(_fill, derivatives.__name__, derivatives, **bindings))


def _safe_exp(margin: Floats, max_log: float = 700.0) -> Floats:
    return np.exp(margin.clip(-700.0, max_log))


def _allreduce_std(values: Floats, labels: Labels) -> float:
    """The standard deviation, or a constant's absolute value. Scaling first avoids overflow."""
    size = float(labels.allreduce_mean(np.abs(values))) or 1.0
    ratios = values / size
    return size * (
        math.sqrt(labels.allreduce_mean((ratios - labels.allreduce_mean(ratios)) ** 2)) or 1.0
    )


@dataclass(frozen=True)
class Likelihood(Loss):
    """A negative log likelihood. The first margin sets the location, the others the shape."""

    chosen_by = "distribution"
    derivatives: ClassVar[Callable[..., _Pairs]]
    n_parameters: ClassVar[int] = 2
    is_discrete: ClassVar[bool] = False
    widening: ClassVar[int] = 1  # 1 if a larger second margin widens the distribution, else -1

    @property
    def metric(self) -> str:
        return "nloglik"

    @property
    def n_outputs(self) -> int:
        return self.n_parameters

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        """The parameters by their usual names."""
        raise NotImplementedError

    def scipy_distribution(self, margin: Floats) -> Any:
        """SciPy's frozen distribution for each row."""
        raise NotImplementedError

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        """The log density of targets in the support. SciPy's is too slow to call each round."""
        raise NotImplementedError

    def crps(self, y: Floats, margin: Floats) -> Floats:
        """The continuous ranked probability score (Jordan, Krüger and Lerch, 2019)."""
        raise NotImplementedError

    def _initial_margins(self, labels: Labels, offset: Floats | None) -> list[float]:
        raise NotImplementedError

    def _targets(self, labels: Labels) -> Floats:
        return labels.y[0]

    def predictions(self, margin: Floats) -> Floats:
        """The means, as (1, rows)."""
        return _safe_exp(margin[:1]) if self.link is Link.LOG else margin[:1]

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        fill_rows = _fill_kernel(type(self).derivatives, self.n_outputs)
        y = read_only(np.ascontiguousarray(self._targets(labels)))
        min_scale = math.sqrt(_MIN_VARIANCE) * _allreduce_std(y, labels)
        shares = np.ones(len(y)) if labels.weight is None else labels.weight
        shares = shares / shares.sum()

        def fill(_: int, margin: Floats, pairs: Floats) -> None:
            log_scale = margin[min(1, len(margin) - 1), : len(y)]
            scales = _Scales(math.exp(np.einsum("i,i", log_scale, shares)), min_scale)
            fill_rows(queue, -(-len(y) // _TASK_ROWS), y, margin, scales, pairs)

        return fill

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        guess = np.array(self._initial_margins(labels, offset))
        margin = guess[:, None] + (np.zeros(len(labels)) if offset is None else offset)
        return guess + Rescaler(self, labels, moves_location=True, tolerance=1e-6)(margin)


class Rescaler:
    """Finds the constants to add to the margins that maximise the likelihood of some rows.

    It uses Fisher scoring. Each call starts from the previous result, so following a fit takes
    about one step for each round.
    """

    def __init__(
        self,
        loss: Likelihood,
        labels: Labels,
        moves_location: bool = False,
        tolerance: float = 0.03,
    ) -> None:
        self._fill = loss.gradient_function(SERIAL_QUEUE, labels)
        self._weight = np.ones(len(labels)) if labels.weight is None else labels.weight
        self._pairs = np.empty((loss.n_outputs, 2 * len(labels)))
        self._shift = np.zeros(loss.n_outputs)
        self._moves_location = moves_location
        self._tolerance = tolerance

    def __call__(self, margin: Floats) -> Floats:
        for _ in range(_SCORING_STEPS):
            self._fill(0, margin + self._shift[:, None], self._pairs)
            grad, hess = (np.einsum("ki,i->k", self._pairs[:, j::2], self._weight) for j in (0, 1))
            step = -grad / hess
            step[0] *= self._moves_location
            self._shift = self._shift + step
            if np.abs(step[1:]).max(initial=0) < self._tolerance:
                break
        return self._shift


@dataclass(frozen=True)
class Normal(Likelihood):
    """Margins: the mean, and the logarithm of the standard deviation."""

    name = "normal"
    derivatives = staticmethod(_normal_derivatives)

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return self._targets(labels)[None], None

    def _initial_margins(self, labels: Labels, offset: Floats | None) -> list[float]:
        y = self._targets(labels)
        mean = Squared().baseline(Labels(y[None], labels.weight), None)[0]
        return [mean, math.log(_allreduce_std(y, labels))]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": margin[0], "scale": _safe_exp(margin[1])}

    def scipy_distribution(self, margin: Floats) -> Any:
        return scipy.stats.norm(margin[0], _safe_exp(margin[1]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        return -0.5 * ((y - margin[0]) * np.exp(-margin[1])) ** 2 - margin[1] - _LOG_SQRT_2PI

    def crps(self, y: Floats, margin: Floats) -> Floats:
        scale = _safe_exp(margin[1])
        z = (y - margin[0]) / scale
        density = np.exp(-0.5 * z * z - _LOG_SQRT_2PI)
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
        return _safe_exp(margin[:1] + 0.5 * _safe_exp(2 * margin[1]))

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"log_mean": margin[0], "log_scale": _safe_exp(margin[1])}

    def scipy_distribution(self, margin: Floats) -> Any:
        return scipy.stats.lognorm(_safe_exp(margin[1]), scale=_safe_exp(margin[0]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        return super().log_density(np.log(y), margin) - np.log(y)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        scale = _safe_exp(margin[1])
        with np.errstate(divide="ignore"):
            z = (np.log(y.clip(0)) - margin[0]) / scale
        share = special.ndtr(z - scale) - special.ndtr(-scale / math.sqrt(2))
        return y * (2 * special.ndtr(z) - 1) - 2 * self.predictions(margin)[0] * share


@dataclass(frozen=True)
class StudentT(Likelihood):
    """Margins: the centre, ln(σ (ν + 1) / ν) and ln(ν − 1)."""

    name = "student_t"
    derivatives = staticmethod(_student_derivatives)
    n_parameters = 3

    def _initial_margins(self, labels: Labels, offset: Floats | None) -> list[float]:
        median = allreduce_quantile(labels.y[0], labels, 0.5)
        return [
            median,
            math.log(1.5 * allreduce_median_deviations(labels)[0]),
            math.log(_INITIAL_DF - 1),
        ]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        df = 1 + np.exp(margin[2].clip(-_MAX_LOG_COUNT, _MAX_LOG_COUNT))
        return {"df": df, "mean": margin[0], "scale": _safe_exp(margin[1]) * df / (df + 1)}

    def scipy_distribution(self, margin: Floats) -> Any:
        return scipy.stats.t(*self.parameters(margin).values())

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        df, mean, scale = self.parameters(margin).values()
        tail = 0.5 * (df + 1) * np.log1p(((y - mean) / scale) ** 2 / df)
        return -special.betaln(0.5, df / 2) - np.log(scale * np.sqrt(df)) - tail

    def crps(self, y: Floats, margin: Floats) -> Floats:
        df, mean, scale = self.parameters(margin).values()
        z = (y - mean) / scale
        density = scale * np.exp(self.log_density(y, margin))
        half_mean_gap = np.sqrt(df) * special.beta(0.5, df - 0.5) / special.beta(0.5, df / 2) ** 2
        rest = 2 * (density * (df + z * z) - half_mean_gap) / (df - 1)
        return scale * (z * (2 * special.stdtr(df, z) - 1) + rest)


@dataclass(frozen=True)
class _LogLinked(Likelihood):
    """The margins are the parameters' logarithms. An exposure scales each, as in a sum."""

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

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return (labels.y, None) if offset is None else (labels.y * np.exp(-offset), np.exp(offset))

    def _initial_margins(self, labels: Labels, offset: Floats | None) -> list[float]:
        mean = labels.allreduce_mean(labels.y[0])
        if not mean:
            raise DataError.of(
                "with {distribution:{!r}}, {y} must be above 0 in some row.", self.name
            )
        log_exposure = 0.0 if offset is None else math.log(labels.allreduce_mean(np.exp(offset)))
        return [math.log(mean) - log_exposure, -log_exposure][: self.n_outputs]


@dataclass(frozen=True)
class Gamma(_LogLinked):
    """Margins: the logarithms of the mean and the shape."""

    name = "gamma"
    derivatives = staticmethod(_gamma_derivatives)

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _safe_exp(margin[0]), "shape": _safe_exp(margin[1])}

    def scipy_distribution(self, margin: Floats) -> Any:
        mean, shape = _safe_exp(margin)
        return scipy.stats.gamma(shape, scale=mean / shape)

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean, shape = _safe_exp(margin)
        scaled = y / mean * shape
        return shape * np.log(scaled) - scaled - special.gammaln(shape) - np.log(y)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean, shape = _safe_exp(margin)
        below, size_biased = (special.gammainc(shape + k, y.clip(0) / mean * shape) for k in (0, 1))
        half_mean_gap = mean / shape / special.beta(0.5, shape)
        return y * (2 * below - 1) - mean * (2 * size_biased - 1) - half_mean_gap


@dataclass(frozen=True)
class Poisson(_LogLinked):
    """The one margin is the logarithm of the mean."""

    name = "poisson"
    derivatives = staticmethod(_poisson_derivatives)
    n_parameters = 1
    is_discrete = True

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _safe_exp(margin[0])}

    def scipy_distribution(self, margin: Floats) -> Any:
        return scipy.stats.poisson(_safe_exp(margin[0]))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean = _safe_exp(margin[0])
        return y * np.log(mean) - mean - special.gammaln(y + 1)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean = _safe_exp(margin[0])
        below, size_biased = (scipy.stats.poisson.cdf(y - k, mean) for k in (0, 1))
        half_mean_gap = mean * (special.i0e(2 * mean) + special.i1e(2 * mean))
        return y * (2 * below - 1) - mean * (2 * size_biased - 1) - half_mean_gap


@dataclass(frozen=True)
class NegativeBinomial(_LogLinked):
    """Margins: the logarithms of the mean and the size. The variance is mean + mean² / size."""

    name = "negative_binomial"
    derivatives = staticmethod(_negative_binomial_derivatives)
    is_discrete = True

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _safe_exp(margin[0]), "size": _safe_exp(margin[1], _MAX_LOG_COUNT)}

    def scipy_distribution(self, margin: Floats) -> Any:
        mean, size = self.parameters(margin).values()
        return scipy.stats.nbinom(size, size / (size + mean))

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        mean, size = self.parameters(margin).values()
        log_binomial = -special.betaln(size, y + 1) - np.log(y + size)
        return log_binomial - size * np.log1p(mean / size) - y * np.log1p(size / mean)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        mean, size = self.parameters(margin).values()
        below, size_biased = (
            scipy.stats.nbinom.cdf(y - k, size + k, size / (size + mean)) for k in (0, 1)
        )
        # Half the mean distance between two draws, by integrating the characteristic function. The
        # closed form needs a hypergeometric function at arguments where SciPy's is unreliable.
        width = 4 * mean * (1 + mean / size)
        half_mean_gap = np.zeros_like(mean)
        powers, gap = np.linspace(-18, 18, 91, retstep=True)
        for power in powers:
            u = math.exp(power) / np.sqrt(1 + width)
            half_mean_gap -= np.expm1(-size * np.log1p(width / size / (1 + u**-2))) / u
        return (
            y * (2 * below - 1) - mean * (2 * size_biased - 1) - half_mean_gap * gap / (2 * math.pi)
        )


FAMILIES: dict[str, Likelihood] = {
    kind.name: kind() for kind in (Normal, LogNormal, Gamma, Poisson, NegativeBinomial, StudentT)
}
FAMILIES["flow"] = Normal()  # its first stage
