"""Losses for classes, and for targets that are probabilities."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.jit import inline_jit
from slopewood.errors import DataError
from slopewood.losses.base import SMALLEST_HESS, Derivatives, Labels, Loss, Pointwise, sigmoid
from slopewood.model.model import Link

_MIN_SHARE = 1e-12
_NEWTON_STEPS = 50


@inline_jit
def logistic_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """Gradient and Hessian of log(1 + exp(margin)) - y * margin."""
    chance = sigmoid(margin)
    return chance - y, max(chance * (1.0 - chance), SMALLEST_HESS)


@inline_jit
def hinge_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """The gradient of max(0, 1 - ±margin). A unit Hessian lets satisfied rows damp the step."""
    side = 2.0 * y - 1.0
    return -side if side * margin < 1.0 else 0.0, 1.0


@inline_jit
def softmax_derivatives(y: float, chance: float, n_classes: int) -> tuple[float, float]:
    """One class's gradient, and a Hessian scaled for steps that all classes take at once."""
    scale = n_classes / (n_classes - 1.0)
    return chance - y, max(scale * chance * (1.0 - chance), SMALLEST_HESS)


def indicators(labels: Labels, n_outputs: int) -> Floats:
    """The targets with a row for each output, which class numbers do not have."""
    is_spread = len(labels.y) == n_outputs
    return labels.y if is_spread else (labels.y == np.arange(n_outputs)[:, None]).astype(np.float64)


def likeliest(labels: Labels) -> Array:
    """Each row's class."""
    return labels.y[0].round() if len(labels.y) == 1 else labels.y.argmax(axis=0)


@dataclass(frozen=True)
class Logistic(Pointwise):
    """Log loss for two classes, for each of several labels, or for a probability."""

    name = "log"
    derivatives: ClassVar[Derivatives] = staticmethod(logistic_derivatives)

    @property
    def link(self) -> Link:
        return Link.LOGIT

    @property
    def metric(self) -> str:
        return "logloss"

    def strata(self, labels: Labels) -> Array:
        return likeliest(labels)

    def check(self, labels: Labels) -> None:
        self.require((labels.y >= 0) & (labels.y <= 1), labels, "from 0 to 1")

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        shares = np.maximum([labels.mean(labels.y), labels.mean(1 - labels.y)], _MIN_SHARE)
        found = np.log(shares[0]) - np.log(shares[1])
        if offset is not None:
            found -= labels.mean(offset)
            for _ in range(_NEWTON_STEPS):
                chance = self.predictions(found[:, None] + offset)
                curvature = labels.mean(chance * (1 - chance)) + SMALLEST_HESS
                step = np.clip((shares[0] - labels.mean(chance)) / curvature, -1, 1)
                found += step
                if np.abs(step).max() < 1e-9:
                    break
        return found


@dataclass(frozen=True)
class Hinge(Pointwise):
    """The hinge loss. Three classes or more each stand against the rest."""

    is_exclusive: bool = False  # whether the outputs are classes, rather than labels
    name = "hinge"
    derivatives: ClassVar[Derivatives] = staticmethod(hinge_derivatives)

    def strata(self, labels: Labels) -> Array:
        return likeliest(labels)

    def targets(self, labels: Labels) -> Floats:
        return indicators(labels, self.n_outputs)

    def signal(self, labels: Labels, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return self.targets(labels), None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        return 2 * labels.mean(self.targets(labels)) - 1


@dataclass(frozen=True)
class Softmax(Loss):
    """Log loss over `n_targets` classes, given by number or as a row of probabilities."""

    name = "softmax"

    @property
    def link(self) -> Link:
        return Link.SOFTMAX

    @property
    def metric(self) -> str:
        return "mlogloss"

    def strata(self, labels: Labels) -> Array:
        return likeliest(labels)

    def check(self, labels: Labels) -> None:
        if self.n_targets == 1:
            raise DataError("with loss='softmax', y needs a column for each class.")
        if len(labels.y) > 1:
            self.require(labels.y >= 0, labels, "zero or more")
            if (is_off := np.abs(labels.y.sum(axis=0) - 1) > 1e-4).any():
                raise DataError(
                    "with loss='softmax', each row of y must add up to 1, but row "
                    f"{is_off.argmax()} does not."
                )

    def signal(self, labels: Labels, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return indicators(labels, self.n_outputs), None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        if len(labels.y) > 1:
            mass: Array = labels.mean(labels.y)
        else:
            mass = np.bincount(labels.y[0].astype(np.intp), labels.weight, self.n_outputs)
            mass = labels.comm.allreduce_sum(mass)
        logs = np.log(np.maximum(mass / mass.sum(), _MIN_SHARE))
        return logs - logs.mean()
