"""Losses for classes, and for targets that are probabilities."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.errors import DataError
from slopewood.jit import rule
from slopewood.losses.base import SMALLEST_HESS, Derivatives, Loss, Pointwise, Truth
from slopewood.losses.links import sigmoid
from slopewood.model.model import Link

_LEAST_SHARE = 1e-12
_NEWTON_STEPS = 50


@rule
def logistic_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """Gradient and Hessian of log(1 + exp(margin)) - y * margin."""
    chance = sigmoid(margin)
    return chance - y, max(chance * (1.0 - chance), SMALLEST_HESS)


@rule
def hinge_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """The gradient of max(0, 1 - ±margin). A unit Hessian lets satisfied rows damp the step."""
    side = 2.0 * y - 1.0
    return -side if side * margin < 1.0 else 0.0, 1.0


@rule
def softmax_derivatives(y: float, chance: float, n_classes: int) -> tuple[float, float]:
    """One class's gradient, and a Hessian scaled for steps that all classes take at once."""
    scale = n_classes / (n_classes - 1.0)
    return chance - y, max(scale * chance * (1.0 - chance), SMALLEST_HESS)


def indicators(truth: Truth, n_outputs: int) -> Floats:
    """The targets with a row for each output, which class numbers do not have."""
    is_spread = len(truth.y) == n_outputs
    return truth.y if is_spread else (truth.y == np.arange(n_outputs)[:, None]).astype(np.float64)


def likeliest(truth: Truth) -> Array:
    """Each row's class."""
    return truth.y[0].round() if len(truth.y) == 1 else truth.y.argmax(axis=0)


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

    def strata(self, truth: Truth) -> Array:
        return likeliest(truth)

    def check(self, truth: Truth) -> None:
        self.require((truth.y >= 0) & (truth.y <= 1), truth, "from 0 to 1")

    def baseline(self, truth: Truth, offset: Floats | None) -> Floats:
        shares = np.maximum([truth.mean(truth.y), truth.mean(1 - truth.y)], _LEAST_SHARE)
        found = np.log(shares[0]) - np.log(shares[1])
        if offset is not None:
            found -= truth.mean(offset)
            for _ in range(_NEWTON_STEPS):
                chance = self.predictions(found[:, None] + offset)
                curvature = truth.mean(chance * (1 - chance)) + SMALLEST_HESS
                step = np.clip((shares[0] - truth.mean(chance)) / curvature, -1, 1)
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

    def strata(self, truth: Truth) -> Array:
        return likeliest(truth)

    def targets(self, truth: Truth) -> Floats:
        return indicators(truth, self.n_outputs)

    def signal(self, truth: Truth, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return self.targets(truth), None

    def baseline(self, truth: Truth, offset: Floats | None) -> Floats:
        return 2 * truth.mean(self.targets(truth)) - 1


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

    def strata(self, truth: Truth) -> Array:
        return likeliest(truth)

    def check(self, truth: Truth) -> None:
        if self.n_targets == 1:
            raise DataError("with loss='softmax', y needs a column for each class.")
        if len(truth.y) > 1:
            self.require(truth.y >= 0, truth, "zero or more")
            if (is_off := np.abs(truth.y.sum(axis=0) - 1) > 1e-4).any():
                raise DataError(
                    "with loss='softmax', each row of y must add up to 1, but row "
                    f"{is_off.argmax()} does not."
                )

    def signal(self, truth: Truth, offset: Floats | None) -> tuple[Floats, Floats | None]:
        return indicators(truth, self.n_outputs), None

    def baseline(self, truth: Truth, offset: Floats | None) -> Floats:
        if len(truth.y) > 1:
            mass: Array = truth.mean(truth.y)
        else:
            mass = np.bincount(truth.y[0].astype(np.intp), truth.weight, self.n_outputs)
            mass = truth.shard.sum(mass)
        logs = np.log(np.maximum(mass / mass.sum(), _LEAST_SHARE))
        return logs - logs.mean()
