"""Losses for a numeric target. A fit does not depend on the target's unit unless its loss does."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.jit import inline_jit
from slopewood.errors import DataError
from slopewood.losses.base import MIN_HESSIAN, Derivatives, Labels, Pointwise, exp
from slopewood.model.model import Link

_TINY = 1e-300
_NEWTON_STEPS = 30


@inline_jit
def _squared_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """Gradient and Hessian of (margin - y)² / 2."""
    return margin - y, 1.0


@inline_jit
def _huber_derivatives(y: float, margin: float, _: float, delta: float) -> tuple[float, float]:
    """The pseudo-Huber gradient, with the curvature of a quadratic upper bound as its Hessian.

    The true Hessian vanishes so fast that a Newton step overshoots when residuals are large.
    """
    ratio = min(abs(margin - y) / max(delta, _TINY), 1e150)
    hess = 1.0 / math.sqrt(1.0 + ratio * ratio)
    return (margin - y) * hess, hess


@inline_jit
def _quantile_derivatives(
    y: float, margin: float, level: float, scale: float
) -> tuple[float, float]:
    """The gradient of a smoothed pinball loss, and the curvature of a quadratic upper bound."""
    size = max(abs(margin - y) / max(0.04 * scale, _TINY), 1e-6)
    tanh = 2.0 / (1.0 + exp(-2.0 * size)) - 1.0
    slope = tanh if margin > y else -tanh if margin < y else 0.0
    return 0.5 * scale * (slope + 1.0 - 2.0 * level), 12.5 * max(tanh / size, 3e-4)


@inline_jit
def _expectile_derivatives(y: float, margin: float, level: float, _: float) -> tuple[float, float]:
    """Squared error, weighted by `level` if y is above the margin and else by 1 - `level`."""
    weight = level if margin < y else 1.0 - level
    return weight * (margin - y), weight


@inline_jit
def _tweedie_derivatives(
    y: float, margin: float, power: float, scale: float
) -> tuple[float, float]:
    """The gradient, and a Hessian that keeps every step within ±2.

    Let A and B be a leaf's sums of `observed` and `expected`. Its best step is log(A / B). Using
    their mean as the Hessian gives 2 (A - B) / (A + B), which agrees with that to the third order.
    The Poisson loss takes half of this step, as in XGBoost and LightGBM, because whole steps
    overfit rare events.
    """
    observed, expected = y * exp((1.0 - power) * margin), exp((2.0 - power) * margin)
    damping = 1.0 if power == 1 else 0.5
    hess = damping * scale * (expected + observed)
    return scale * (expected - observed), max(hess, MIN_HESSIAN)


def allreduce_quantile(values: Floats, labels: Labels, level: float) -> float:
    """The weighted quantile of the values on all workers."""
    return float(labels.comm.allreduce_quantile(values, labels.weight, level))


def allreduce_median_deviations(labels: Labels) -> tuple[float, ...]:
    """Each target's median absolute deviation, leaving out the rows that equal the median."""
    deviations = []
    for y in labels.y:
        distance = np.abs(y - allreduce_quantile(y, labels, 0.5))
        deviating = np.flatnonzero(distance * (1.0 if labels.weight is None else labels.weight > 0))
        varies = labels.comm.allreduce_any(len(deviating))
        deviation = (
            allreduce_quantile(distance[deviating], labels.take(deviating), 0.5) if varies else 1.0
        )
        deviations.append(deviation)
    return tuple(deviations)


@dataclass(frozen=True)
class Squared(Pointwise):
    """Squared error, and the base of the losses whose margin is the prediction."""

    name = "squared"
    derivatives: ClassVar[Derivatives] = staticmethod(_squared_derivatives)
    has_unit_hessian = True

    @property
    def metric(self) -> str:
        return "rmse"

    @property
    def is_in_target_units(self) -> bool:
        return True

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return self.targets(labels) if offset is None else self.targets(labels) - offset, None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        y = self.encoding_targets(labels, offset)[0]
        # Averaging the differences from one row's target makes the mean of a constant exact.
        first = 0 if labels.weight is None else np.argmax(labels.weight > 0)
        has_anchor = labels.weight is None or labels.weight[first] > 0
        anchor = labels.comm.allreduce_sum([y[:, first]] * int(has_anchor))[0]
        return anchor + labels.allreduce_mean(y - anchor[:, None])


@dataclass(frozen=True)
class SquaredLog(Squared):
    """Squared error between logarithms of 1 + y."""

    name = "squared_log"

    @property
    def link(self) -> Link:
        return Link.LOG_1P

    @property
    def metric(self) -> str:
        return "rmsle"

    def check(self, labels: Labels) -> None:
        self.require(labels.y > -1, labels, "above -1")

    def targets(self, labels: Labels) -> Floats:
        return np.log1p(labels.y)


@dataclass(frozen=True)
class Quantile(Squared):
    """The pinball loss at one or more quantile levels."""

    levels: tuple[float, ...] = (0.5,)
    refits_leaves: bool = False
    name = "quantile"
    derivatives: ClassVar[Derivatives] = staticmethod(_quantile_derivatives)
    has_unit_hessian, is_smoothed = False, True

    @property
    def metric(self) -> str:
        return self.name

    @property
    def n_levels(self) -> int:
        return len(self.levels)

    @property
    def refit_levels(self) -> Floats | None:
        return np.array(self.levels * self.n_targets) if self.refits_leaves else None

    def settings(self, labels: Labels) -> Floats:
        return np.array([[level, 0.0] for level in self.levels * self.n_targets])

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        targets = self.encoding_targets(labels, offset)[0]
        return np.array(
            [allreduce_quantile(y, labels, level) for y in targets for level in self.levels]
        )


@dataclass(frozen=True)
class Absolute(Quantile):
    """Absolute error, as a Huber loss whose delta shrinks with the residuals."""

    name = "absolute"
    derivatives: ClassVar[Derivatives] = staticmethod(_huber_derivatives)

    @property
    def metric(self) -> str:
        return "mae"


@dataclass(frozen=True)
class Huber(Squared):
    """The pseudo-Huber loss: squared for errors below a target's delta, and absolute above."""

    deltas: tuple[float, ...] = (1.0,)
    name = "huber"
    derivatives: ClassVar[Derivatives] = staticmethod(_huber_derivatives)
    has_unit_hessian = False

    @property
    def metric(self) -> str:
        return "mphe"

    def settings(self, labels: Labels) -> Floats:
        return np.array([[0.0, delta] for delta in self.deltas])

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        return Quantile().baseline(labels, offset)


@dataclass(frozen=True)
class Expectile(Quantile):
    """Asymmetric squared error at one or more levels."""

    name = "expectile"
    derivatives: ClassVar[Derivatives] = staticmethod(_expectile_derivatives)
    is_smoothed = False

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        y = self.encoding_targets(labels, offset)[0].repeat(self.n_levels, axis=0)
        levels = self.settings(labels)[:, :1]
        expectiles = labels.allreduce_mean(y)
        for _ in range(_NEWTON_STEPS):
            weight = np.where(y > expectiles[:, None], levels, 1 - levels)
            previous = expectiles
            expectiles = labels.allreduce_mean(weight * y) / labels.allreduce_mean(weight)
            if (expectiles == previous).all():
                break
        return expectiles


@dataclass(frozen=True)
class Tweedie(Pointwise):
    """The Tweedie deviance: variance is the mean to a power, 1 for Poisson and 2 for gamma."""

    power: float = 1.5
    name = "tweedie"
    derivatives: ClassVar[Derivatives] = staticmethod(_tweedie_derivatives)

    @property
    def link(self) -> Link:
        return Link.LOG

    @property
    def metric(self) -> str:
        return f"{self.name}-nloglik"

    def check(self, labels: Labels) -> None:
        if self.power == 2:
            self.require(labels.y > 0, labels, "above 0")
        self.require(labels.y >= 0, labels, "zero or more")

    def strata(self, labels: Labels) -> Array:
        return labels.y.min(axis=0) > 0

    def settings(self, labels: Labels) -> Floats:
        """The power, and a scale that removes the target's unit from the derivatives.

        A row's Hessian then starts at its Fisher information about the log mean, which is the
        squared mean over the variance, but at no more than 1. Counts have no unit to remove.
        """
        if self.power == 1:
            return np.ones((self.n_targets, 2))
        means = np.maximum(labels.allreduce_mean(labels.y), _TINY)
        dispersions = np.maximum(labels.allreduce_mean((labels.y / means[:, None] - 1) ** 2), 1.0)
        return np.column_stack([[self.power] * len(means), means ** (self.power - 2) / dispersions])

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        if offset is None:
            return labels.y, None
        return labels.y * np.exp(-offset), np.exp((2 - self.power) * offset)

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        rates, exposure = self.encoding_targets(labels, offset)
        mean = (
            labels.allreduce_mean(rates)
            if exposure is None
            else labels.allreduce_mean(rates * exposure) / labels.allreduce_mean(exposure)
        )
        if not mean.all():
            raise DataError.of("with {loss:{!r}}, {y} must be above 0 in some row.", self.name)
        return np.log(mean)


@dataclass(frozen=True)
class Poisson(Tweedie):
    """The Poisson deviance, for counts."""

    power: float = 1.0
    name = "poisson"


@dataclass(frozen=True)
class Gamma(Tweedie):
    """The gamma deviance, for amounts whose standard deviation is proportional to their mean."""

    power: float = 2.0
    name = "gamma"
