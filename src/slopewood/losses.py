"""Losses: each gives a baseline, derivatives by the margin, and a score for held-out rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.errors import DataError
from slopewood.jit import kernel, rule
from slopewood.simd import reinterpret

Scorer = Callable[[Floats], float]  # from margins (outputs, rows) to a loss; lower is better

SMALLEST_HESS = 1e-16


class Loss(Protocol):
    """What the boosting loop needs from a loss."""

    @property
    def n_outputs(self) -> int:
        """Margins for each row."""

    def baseline(self, y: Floats, weight: Floats | None) -> Floats:
        """The best constant margin for each output."""

    def scorer(self, y: Floats, weight: Floats | None) -> Scorer:
        """A function that scores these rows' margins, round after round."""


@rule
def exp(x: float) -> float:
    """exp to about 1e-14 as a polynomial: it vectorises, and gives the same bits everywhere."""
    x = min(max(x, -700.0), 700.0)
    shifted = x * 1.4426950408889634 + 1.5 * 2.0**52  # the low bits now hold round(x / ln 2)
    twos = shifted - 1.5 * 2.0**52
    r = x - twos * 0.6931471803691238 - twos * 1.9082149292705877e-10
    r2 = r * r
    r4 = r2 * r2
    low = (1.0 + r) + r2 * (1 / 2 + r * (1 / 6))
    middle = (1 / 24 + r * (1 / 120)) + r2 * (1 / 720 + r * (1 / 5040))
    high = (1 / 40320 + r * (1 / 362880)) + r2 * (1 / 3628800 + r * (1 / 39916800))
    power: float = reinterpret((reinterpret(shifted) + 1023) << 52)
    return (low + r4 * (middle + r4 * high)) * power


@rule
def sigmoid(margin: float) -> float:
    """The probability that a margin stands for."""
    return 1.0 / (1.0 + exp(-margin))


@rule
def squared_derivatives(y: float, margin: float) -> tuple[float, float]:
    """Gradient and Hessian of (margin - y)² / 2."""
    return margin - y, 1.0


@rule
def logistic_derivatives(y: float, margin: float) -> tuple[float, float]:
    """Gradient and Hessian of log(1 + exp(margin)) - y * margin."""
    chance = sigmoid(margin)
    return chance - y, max(chance * (1.0 - chance), SMALLEST_HESS)


@rule
def softmax_derivatives(y: float, chance: float, n_classes: int) -> tuple[float, float]:
    """One class's gradient, and a Hessian scaled for steps that all classes take at once."""
    scale = n_classes / (n_classes - 1.0)
    return chance - y, max(scale * chance * (1.0 - chance), SMALLEST_HESS)


@kernel
def softmax(margin: Floats, start: int, stop: int, chances: Floats) -> None:
    """Probabilities for a range of rows of `margin`, into the first columns of `chances`.

    Both have a row for each class; `chances` has one more, which is used as scratch.
    """
    n_classes, n_rows = len(margin), stop - start
    work = chances[n_classes]
    for i in range(n_rows):
        work[i] = -np.inf
    for k in range(n_classes):
        own = margin[k, start:stop]
        for i in range(n_rows):
            work[i] = max(work[i], own[i])
    for k in range(n_classes):
        own, out = margin[k, start:stop], chances[k]
        for i in range(n_rows):
            out[i] = exp(own[i] - work[i])
    for k in range(n_classes):
        out = chances[k]
        for i in range(n_rows):
            work[i] = out[i] + (work[i] if k else 0.0)
    for k in range(n_classes):
        out = chances[k]
        for i in range(n_rows):
            out[i] /= work[i]


@kernel
def _both_chances(margin: Floats, chances: Floats) -> None:
    for i in range(len(margin)):
        chances[2 * i] = sigmoid(-margin[i])
        chances[2 * i + 1] = sigmoid(margin[i])


def probabilities(margin: Floats) -> Floats:
    """Class probabilities (rows, classes) from margins (outputs, rows)."""
    n_outputs, n_rows = margin.shape
    if n_outputs == 1:
        chances = np.empty(2 * n_rows)
        _both_chances(margin[0], chances)
        return chances.reshape(n_rows, 2)
    chances = np.empty((n_outputs + 1, n_rows))
    softmax(margin, 0, n_rows, chances)
    return chances[:n_outputs].T


def _mean(values: Array, weight: Floats | None) -> float:
    return float(values.mean() if weight is None else (values * weight).sum() / weight.sum())


class Pointwise:
    """A loss with one output, whose `derivatives` rule each back end wraps in its own loop."""

    n_outputs = 1
    derivatives: Callable[[float, float], tuple[float, float]]


class Squared(Pointwise):
    """Squared error, scored as its root mean."""

    derivatives = staticmethod(squared_derivatives)

    def baseline(self, y: Floats, weight: Floats | None) -> Floats:
        # Measured from a member, the mean of a constant target is exact.
        anchor = y[0 if weight is None else np.argmax(weight > 0)]
        return np.array([anchor + _mean(y - anchor, weight)])

    def scorer(self, y: Floats, weight: Floats | None) -> Scorer:
        unit = float(np.abs(y).max()) or 1.0  # keeps the squares within float64's range
        return lambda margin: unit * math.sqrt(_mean(((margin[0] - y) / unit) ** 2, weight))


class Logistic(Pointwise):
    """Log loss for two classes."""

    derivatives = staticmethod(logistic_derivatives)

    def baseline(self, y: Floats, weight: Floats | None) -> Floats:
        return np.array([math.log(_mean(y, weight)) - math.log(_mean(1 - y, weight))])

    def scorer(self, y: Floats, weight: Floats | None) -> Scorer:
        return _log_loss_scorer(y, weight)


@dataclass(frozen=True)
class Softmax:
    """Log loss for three classes or more."""

    n_outputs: int

    def baseline(self, y: Floats, weight: Floats | None) -> Floats:
        logs: Floats = np.log(np.bincount(y.astype(np.intp), weight, self.n_outputs))
        return logs - logs.mean()

    def scorer(self, y: Floats, weight: Floats | None) -> Scorer:
        return _log_loss_scorer(y, weight)


def _log_loss_scorer(y: Floats, weight: Floats | None) -> Scorer:
    truth = np.arange(len(y)), y.astype(np.intp)
    return lambda margin: -_mean(np.log(probabilities(margin)[truth]), weight)


@dataclass(frozen=True)
class UserLoss:
    """A function from `(y, margin)` to `(grad, hess)`; margins are (rows, outputs) if several."""

    function: Callable[[Floats, Floats], tuple[Any, Any]]
    n_outputs: int

    def baseline(self, y: Floats, weight: Floats | None) -> Floats:
        return np.zeros(self.n_outputs)

    def evaluate(self, y: Floats, margin: Floats) -> tuple[Floats, Floats]:
        """Checked gradients and Hessians, shaped (outputs, rows) like the margins."""
        shown = margin[0].copy() if self.n_outputs == 1 else margin.T.copy()
        result = self.function(y.copy(), shown)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DataError("the loss function must return a pair: gradient and Hessian.")
        grad, hess = (np.asarray(part, np.float64) for part in result)
        hess = np.broadcast_to(hess, shown.shape) if hess.ndim == 0 else hess
        for name, part, least in (("gradient", grad, -np.inf), ("Hessian", hess, 0.0)):
            if part.shape != shown.shape:
                raise DataError(
                    f"the loss function's {name} has shape {part.shape}; expected {shown.shape}."
                )
            if (bad := ~np.isfinite(part) | (part < least)).any():
                raise DataError(
                    f"the loss function's {name} is {part[bad][0]} in row {np.nonzero(bad)[0][0]};"
                    " gradients must be finite, and Hessians finite and not negative."
                )
        return grad.T.reshape(margin.shape), hess.T.reshape(margin.shape)

    def scorer(self, y: Floats, weight: Floats | None) -> Scorer:
        """The function gives no loss, so integrate its gradient along the margins' path."""
        before: tuple[Floats, Floats] | None = None
        change = 0.0

        def score(margin: Floats) -> float:
            nonlocal before, change
            grad = self.evaluate(y, margin)[0]
            if before is not None:
                trapezoid = 0.5 * (grad + before[1]) * (margin - before[0])
                change += _mean(trapezoid.sum(axis=0), weight)
            before = margin.copy(), grad
            return change

        return score
