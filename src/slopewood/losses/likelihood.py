"""Losses with one output for each parameter of a distribution. Margins are (parameters, rows)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import scipy  # which imports its slow `stats` only on first use
from scipy import special

from slopewood.arrays import Array, Floats, read_only
from slopewood.errors import DataError
from slopewood.losses import fisher
from slopewood.losses.base import Filler, Loss, Truth
from slopewood.losses.regression import Squared, quantile_of, typical_deviations
from slopewood.model.model import Link
from slopewood.spread import Board
from slopewood.threads import SOLO

_LOG_ROOT_TAU = 0.5 * math.log(2 * math.pi)
_SCORING_STEPS = 30
_FIRST_DF = 5.0


def _positive(margin: Floats, most: float = 700.0) -> Floats:
    return np.exp(margin.clip(-700.0, most))


def _deviation(values: Floats, truth: Truth) -> float:
    """The standard deviation, or the size of a constant. No square leaves float64's range."""
    size = float(truth.mean(np.abs(values))) or 1.0
    ratios = values / size
    return size * (math.sqrt(truth.mean((ratios - truth.mean(ratios)) ** 2)) or 1.0)


@dataclass(frozen=True)
class Likelihood(Loss):
    """The negative log likelihood. The first margin sets the centre, and the rest the spread."""

    chosen_by = "distribution"
    derivatives: ClassVar[Callable[..., fisher.Pairs]]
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

    def _guess(self, truth: Truth, offset: Floats | None) -> list[float]:
        raise NotImplementedError

    def _targets(self, truth: Truth) -> Floats:
        return truth.y[0]

    def predictions(self, margin: Floats) -> Floats:
        """The means, as (1, rows)."""
        return _positive(margin[:1]) if self.link is Link.LOG else margin[:1]

    def filler(self, board: Board, truth: Truth) -> Filler:
        run = fisher.fill_kernel(type(self).derivatives, self.n_outputs)
        y = read_only(np.ascontiguousarray(self._targets(truth)))
        least_scale = math.sqrt(fisher.LEAST_VARIANCE) * _deviation(y, truth)
        shares = np.ones(len(y)) if truth.weight is None else truth.weight
        shares = shares / shares.sum()

        def fill(_: int, margin: Floats, pairs: Floats) -> None:
            spread = margin[min(1, len(margin) - 1), : len(y)]
            units = fisher.Units(math.exp(np.einsum("i,i", spread, shares)), least_scale)
            run(board, -(-len(y) // fisher.TASK_ROWS), y, margin, units, pairs)

        return fill

    def baseline(self, truth: Truth, offset: Floats | None) -> Floats:
        guess = np.array(self._guess(truth, offset))
        margin = guess[:, None] + (np.zeros(len(truth)) if offset is None else offset)
        return guess + Rescaler(self, truth, moves_centre=True, tolerance=1e-6)(margin)


class Rescaler:
    """Finds the constants that, added to margins, make some rows likeliest.

    Each call begins at the last one's answer, so following a fit takes about one step a round.
    """

    def __init__(
        self, loss: Likelihood, truth: Truth, moves_centre: bool = False, tolerance: float = 0.03
    ) -> None:
        self._fill = loss.filler(SOLO, truth)
        self._weight = np.ones(len(truth)) if truth.weight is None else truth.weight
        self._pairs = np.empty((loss.n_outputs, 2 * len(truth)))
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
    derivatives = staticmethod(fisher.normal)

    def signal(self, truth: Truth, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return self._targets(truth)[None], None

    def _guess(self, truth: Truth, offset: Floats | None) -> list[float]:
        y = self._targets(truth)
        mean = Squared().baseline(Truth(y[None], truth.weight), None)[0]
        return [mean, math.log(_deviation(y, truth))]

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

    def check(self, truth: Truth) -> None:
        self.require(truth.y > 0, truth, "above 0")

    def _targets(self, truth: Truth) -> Floats:
        return np.log(truth.y[0])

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
    derivatives = staticmethod(fisher.student)
    n_parameters = 3

    def _guess(self, truth: Truth, offset: Floats | None) -> list[float]:
        median = quantile_of(truth.y[0], truth, 0.5)
        return [median, math.log(1.5 * typical_deviations(truth)[0]), math.log(_FIRST_DF - 1)]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        df = 1 + np.exp(margin[2].clip(-fisher.MOST_LOG_COUNT, fisher.MOST_LOG_COUNT))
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

    def check(self, truth: Truth) -> None:
        if self.is_discrete:
            self.require((truth.y >= 0) & (truth.y % 1 == 0), truth, "a count")
        else:
            self.require(truth.y > 0, truth, "above 0")

    def strata(self, truth: Truth) -> Array:
        return truth.y[0] > 0

    def signal(self, truth: Truth, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return (truth.y, None) if offset is None else (truth.y * np.exp(-offset), np.exp(offset))

    def _guess(self, truth: Truth, offset: Floats | None) -> list[float]:
        mean = truth.mean(truth.y[0])
        if not mean:
            raise DataError(f"with distribution={self.name!r}, y must be above 0 in some row.")
        log_exposure = 0.0 if offset is None else math.log(truth.mean(np.exp(offset)))
        return [math.log(mean) - log_exposure, -log_exposure][: self.n_outputs]


@dataclass(frozen=True)
class Gamma(_Logarithmic):
    """Margins: the logarithms of the mean and the shape."""

    name = "gamma"
    derivatives = staticmethod(fisher.gamma)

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
    derivatives = staticmethod(fisher.poisson)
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
    derivatives = staticmethod(fisher.negative_binomial)
    is_discrete = True

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"mean": _positive(margin[0]), "size": _positive(margin[1], fisher.MOST_LOG_COUNT)}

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
