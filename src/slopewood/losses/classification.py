"""Losses for classes, and for targets that are probabilities."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.jit import inline_jit
from slopewood.errors import DataError
from slopewood.losses.base import MIN_HESSIAN, Derivatives, Labels, Loss, Pointwise, sigmoid
from slopewood.model.model import Link

_MIN_CLASS_SHARE = 1e-12  # keeps the baseline of an absent class finite
_NEWTON_STEPS = 50


@inline_jit
def _logistic_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """Gradient and Hessian of log(1 + exp(margin)) - y * margin."""
    probability = sigmoid(margin)
    return probability - y, max(probability * (1.0 - probability), MIN_HESSIAN)


@inline_jit
def _hinge_derivatives(y: float, margin: float, _: float, __: float) -> tuple[float, float]:
    """The gradient of max(0, 1 - ±margin), with a Hessian of 1.

    The constant Hessian lets the rows that are already classified well damp a leaf's step.
    """
    sign = 2.0 * y - 1.0
    return -sign if sign * margin < 1.0 else 0.0, 1.0


@inline_jit
def softmax_derivatives(y: float, probability: float, n_classes: int) -> tuple[float, float]:
    """One class's gradient and Hessian, scaled up because all classes step at once."""
    scale = n_classes / (n_classes - 1.0)
    return probability - y, max(scale * probability * (1.0 - probability), MIN_HESSIAN)


def one_hot_targets(labels: Labels, n_outputs: int) -> Floats:
    """The targets shaped (outputs, rows). Class indices are one-hot encoded."""
    if len(labels.y) == n_outputs:
        return labels.y
    return (labels.y == np.arange(n_outputs)[:, None]).astype(np.float64)


def class_of_rows(labels: Labels) -> Array:
    """Each row's class, or its most probable class if the labels are soft."""
    return labels.y[0].round() if len(labels.y) == 1 else labels.y.argmax(axis=0)


@dataclass(frozen=True)
class Logistic(Pointwise):
    """Log loss for two classes, for each of several labels, or for a probability."""

    name = "log"
    derivatives: ClassVar[Derivatives] = staticmethod(_logistic_derivatives)

    @property
    def link(self) -> Link:
        return Link.LOGIT

    @property
    def metric(self) -> str:
        return "logloss"

    def strata(self, labels: Labels) -> Array:
        return class_of_rows(labels)

    def check(self, labels: Labels) -> None:
        self.require((labels.y >= 0) & (labels.y <= 1), labels, "from 0 to 1")

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        shares = np.maximum(
            [labels.allreduce_mean(labels.y), labels.allreduce_mean(1 - labels.y)], _MIN_CLASS_SHARE
        )
        baseline = np.log(shares[0]) - np.log(shares[1])
        if offset is not None:
            baseline -= labels.allreduce_mean(offset)
            for _ in range(_NEWTON_STEPS):
                probability = self.predictions(baseline[:, None] + offset)
                hess = labels.allreduce_mean(probability * (1 - probability)) + MIN_HESSIAN
                step = np.clip((shares[0] - labels.allreduce_mean(probability)) / hess, -1, 1)
                baseline += step
                if np.abs(step).max() < 1e-9:
                    break
        return baseline


@dataclass(frozen=True)
class Hinge(Pointwise):
    """The hinge loss. With three classes or more, it is one-vs-rest."""

    is_exclusive: bool = False  # whether the outputs are classes, rather than labels
    name = "hinge"
    derivatives: ClassVar[Derivatives] = staticmethod(_hinge_derivatives)

    def strata(self, labels: Labels) -> Array:
        return class_of_rows(labels)

    def targets(self, labels: Labels) -> Floats:
        return one_hot_targets(labels, self.n_outputs)

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return self.targets(labels), None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        return 2 * labels.allreduce_mean(self.targets(labels)) - 1


@dataclass(frozen=True)
class Softmax(Loss):
    """Log loss over `n_targets` classes, given as indices or as probabilities."""

    name = "softmax"

    @property
    def link(self) -> Link:
        return Link.SOFTMAX

    @property
    def metric(self) -> str:
        return "mlogloss"

    def strata(self, labels: Labels) -> Array:
        return class_of_rows(labels)

    def check(self, labels: Labels) -> None:
        if self.n_targets == 1:
            raise DataError.of("with {loss:'softmax'}, {y} needs a column for each class.")
        if len(labels.y) > 1:
            self.require(labels.y >= 0, labels, "zero or more")
            if (is_off := np.abs(labels.y.sum(axis=0) - 1) > 1e-4).any():
                raise DataError.of(
                    "with {loss:'softmax'}, each row of {y} must add up to 1, but row {row} does "
                    "not.",
                    row=is_off.argmax(),
                )

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return one_hot_targets(labels, self.n_outputs), None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        if len(labels.y) > 1:
            class_weights: Array = labels.allreduce_mean(labels.y)
        else:
            class_weights = np.bincount(labels.y[0].astype(np.intp), labels.weight, self.n_outputs)
            class_weights = labels.comm.allreduce_sum(class_weights)
        logs = np.log(np.maximum(class_weights / class_weights.sum(), _MIN_CLASS_SHARE))
        return logs - logs.mean()
