"""A loss that the user writes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.parallel import TaskQueue
from slopewood.errors import DataError, ParameterError
from slopewood.losses.base import GradientFunction, Labels, Loss
from slopewood.losses.classification import class_of_rows, one_hot_targets
from slopewood.model.model import Link


@dataclass(frozen=True)
class CustomLoss:
    """A custom loss function, together with its link, number of outputs and baseline.

    Parameters
    ----------
    function : callable
        Maps `(y, margin)` to `(gradient, Hessian)`, each shaped like the raw scores `margin`.
    link : "identity", "log", "log1p", "logit" or "softmax", default="identity"
        The link function. The raw score is this function of a regressor's prediction.
    n_outputs : int, optional
        The number of raw scores for each row. The default is one for each target.
    baseline : callable, optional
        Maps `(y, sample_weight)` to the raw score that boosting starts from. The default is 0.
    """

    function: Callable[[Floats, Floats], tuple[Any, Any]]
    link: str = "identity"
    n_outputs: int | None = None
    baseline: Callable[[Floats, Floats | None], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ParameterError.of("{function} must be callable; got {!r}.", self.function)
        if not (self.baseline is None or callable(self.baseline)):
            raise ParameterError.of("{baseline} must be None or callable; got {!r}.", self.baseline)
        if self.link not in list(Link):
            raise ParameterError.of(
                "{link} must be one of {}; got {!r}.", ", ".join(Link), self.link
            )
        if not (self.n_outputs is None or (isinstance(self.n_outputs, int) and self.n_outputs > 0)):
            raise ParameterError.of(
                "{n_outputs} must be None or at least 1; got {!r}.", self.n_outputs
            )

    def __call__(self, y: Floats, margin: Floats) -> tuple[Any, Any]:
        return self.function(y, margin)


def by_row(values: Floats) -> Floats:
    """Reshape (outputs, rows) to what users see: (rows,) or (rows, outputs)."""
    return values[0] if len(values) == 1 else values.T


@dataclass(frozen=True)
class UserLoss(Loss):
    """Calls a user's function, and checks what it returns."""

    custom: CustomLoss
    has_classes: bool
    name = "custom"

    @property
    def link(self) -> Link:
        return Link(self.custom.link)

    @property
    def n_outputs(self) -> int:
        return self.custom.n_outputs or self.n_targets

    @property
    def is_in_target_units(self) -> bool:
        return self.link is Link.IDENTITY

    @property
    def metric(self) -> str:
        return "loss-change"

    def strata(self, labels: Labels) -> Array:
        return class_of_rows(labels) if self.has_classes else super().strata(labels)

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        return one_hot_targets(labels, self.n_targets), None

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        if self.custom.baseline is None:
            return np.zeros(self.n_outputs)
        labels = labels.allgather()
        found = np.ravel(self.custom.baseline(by_row(labels.y).copy(), labels.weight)).astype(float)
        if len(found) not in (1, self.n_outputs) or not np.isfinite(found).all():
            raise DataError(
                f"the loss's baseline must be finite, one for each output; got {found}."
            )
        return np.resize(found, self.n_outputs)

    def evaluate(self, labels: Labels, margin: Floats) -> tuple[Floats, Floats]:
        """Checked gradients and Hessians, shaped (outputs, rows) like the margins."""
        user_margin = by_row(margin).copy()
        result = self.custom.function(by_row(labels.y).copy(), user_margin)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DataError("the loss function must return a pair: gradient and Hessian.")
        grad, hess = (np.asarray(part, np.float64) for part in result)
        shape = user_margin.shape
        hess = np.broadcast_to(hess, shape) if hess.ndim == 0 else hess
        for name, part, minimum in (("gradient", grad, -np.inf), ("Hessian", hess, 0.0)):
            if part.shape != shape:
                raise DataError(
                    f"the loss function's {name} has shape {part.shape}; expected {shape}."
                )
            if (bad := ~np.isfinite(part) | (part < minimum)).any():
                raise DataError.of(
                    "the loss function's {} is {} in row {row}; gradients must be finite, and "
                    "Hessians finite and not negative.",
                    name,
                    part[bad][0],
                    row=np.nonzero(bad)[0][0],
                )
        return grad.T.reshape(margin.shape), hess.T.reshape(margin.shape)

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        def fill(_: int, margin: Floats, pairs: Floats) -> None:
            pairs[:, 0::2], pairs[:, 1::2] = self.evaluate(labels, margin[:, : len(labels)])

        return fill


def user_loss(function: Any, n_targets: int, class_link: Link | None = None) -> UserLoss:
    """The loss for a function or `CustomLoss`. A classifier sets the link and the outputs."""
    custom = function if isinstance(function, CustomLoss) else CustomLoss(function)
    if class_link:
        sets_link = custom.link not in (Link.IDENTITY, class_link)
        if sets_link or custom.n_outputs not in (None, n_targets):
            raise ParameterError("a classifier's loss cannot set its own link or n_outputs.")
        custom = replace(custom, link=class_link)
    return UserLoss(custom, class_link is not None, n_targets=n_targets)
