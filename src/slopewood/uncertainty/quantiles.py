"""Distributions that are given by their quantiles, as a flow's are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from slopewood._runtime.arrays import Array, Floats
from slopewood.losses.likelihood import FAMILIES, Likelihood, Normal
from slopewood.model.model import N_QUANTILES, Model

# The quantiles are at these normal scores, which reach a probability of 0.03% in each tail.
NORMAL_SCORES = np.sqrt(2) * ndtri((np.arange(N_QUANTILES) + 0.5) / N_QUANTILES)
# The probability that each quantile stands for, in an expectation.
_MASSES = np.diff(ndtr(np.r_[-np.inf, NORMAL_SCORES[:-1] / 2 + NORMAL_SCORES[1:] / 2, np.inf]))
_KNOTS = np.r_[NORMAL_SCORES[0] - 1, NORMAL_SCORES, NORMAL_SCORES[-1] + 1]


class _Interpolated:
    """Like SciPy's frozen distributions. A value is piecewise linear in its normal score."""

    def __init__(self, quantiles: Floats, floor: float) -> None:
        # A further knot at each end gives normal tails, whose scale is the average slope.
        slope = np.ptp(quantiles, axis=0) / np.ptp(NORMAL_SCORES)
        slope = np.maximum(slope, np.spacing(np.abs(quantiles).max(axis=0) + 1e-100))
        self._values = np.vstack([quantiles[0] - slope, quantiles, quantiles[-1] + slope])
        self._floor = floor

    def _piece(self, index: Array) -> tuple[Floats, Floats]:
        """The value at which some pieces start, and their slopes."""
        rows = np.arange(self._values.shape[1])
        start = self._values[index, rows]
        return start, (self._values[index + 1, rows] - start) / np.diff(_KNOTS)[index]

    def _value(self, score: Floats) -> Floats:
        index = np.searchsorted(NORMAL_SCORES, score)
        start, slope = self._piece(index)
        return np.maximum(start + slope * (score - _KNOTS[index]), self._floor)

    def _score(self, y: Floats) -> tuple[Floats, Floats]:
        """The normal scores of some values, and the slopes there."""
        index: Any = sum(quantile <= y for quantile in self._values[1:-1])
        start, slope = self._piece(index)
        return np.where(y < self._floor, -np.inf, _KNOTS[index] + (y - start) / slope), slope

    def ppf(self, level: Floats) -> Floats:
        return self._value(ndtri(level))

    def isf(self, level: Floats) -> Floats:
        return self._value(-ndtri(level))

    def cdf(self, y: Floats) -> Floats:
        return ndtr(self._score(y)[0])

    def sf(self, y: Floats) -> Floats:
        return ndtr(-self._score(y)[0])

    def logpdf(self, y: Floats) -> Floats:
        score, slope = self._score(y)
        return -(score**2) / 2 - np.log(slope * np.sqrt(2 * np.pi))

    def rvs(self, shape: tuple[int, int], rng: np.random.Generator) -> Floats:
        return self._value(rng.normal(size=shape))

    def var(self) -> Floats:
        quantiles = self._values[1:-1]
        return _MASSES @ (quantiles - _MASSES @ quantiles) ** 2

    def support(self) -> tuple[float, float]:
        return self._floor, np.inf


@dataclass(frozen=True)
class Quantiles(Normal):
    """A flow's family. Margins: the first stage's location and log scale, and then quantiles."""

    name = "flow"
    floor: float = -np.inf

    def predictions(self, margin: Floats) -> Floats:
        """The means. Partial dependence has only the first stage, and so gets the location."""
        return np.einsum("k,kr->r", _MASSES, margin[2:])[None] if len(margin) > 2 else margin[:1]

    def parameters(self, margin: Floats) -> dict[str, Floats]:
        return {"location": margin[0], "scale": np.exp(margin[1])}

    def scipy_distribution(self, margin: Floats) -> Any:
        return _Interpolated(margin[2:], self.floor)

    def log_density(self, y: Floats, margin: Floats) -> Floats:
        return self.scipy_distribution(margin).logpdf(y)

    def crps(self, y: Floats, margin: Floats) -> Floats:
        """Twice the pinball loss, averaged over the levels."""
        terms = zip(_MASSES, np.cumsum(_MASSES) - _MASSES / 2, margin[2:], strict=True)
        return 2 * np.asarray(sum(mass * ((q > y) - level) * (q - y) for mass, level, q in terms))


def family_of(model: Model) -> Likelihood:
    """A distributional model's family."""
    return Quantiles(floor=model.flow.floor) if model.flow else FAMILIES[str(model.distribution)]
