"""What the boosting loop needs from a loss.

From margins to predictions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.jit import inline_jit, kernel
from slopewood._runtime.parallel import TaskQueue
from slopewood._runtime.simd import reinterpret
from slopewood.errors import DataError
from slopewood.model.model import Link, LinkOps, inverse_link


@inline_jit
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


@inline_jit
def sigmoid(margin: float) -> float:
    """The probability that a margin stands for."""
    return 1.0 / (1.0 + exp(-margin))


@kernel
def softmax(margin: Floats, start: int, stop: int, chances: Floats) -> None:
    """Probabilities for a range of rows of `margin`, into the first columns of `chances`.

    Both have a row for each class; `chances` has one more, which is used as scratch.
    """
    n_classes = len(margin)
    n_rows = stop - start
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
def _sigmoids(margin: Floats, chances: Floats) -> None:
    for i in range(len(margin)):
        chances[i] = sigmoid(margin[i])


@kernel
def _both_chances(margin: Floats, chances: Floats) -> None:
    for i in range(len(margin)):
        chances[2 * i] = sigmoid(-margin[i])
        chances[2 * i + 1] = sigmoid(margin[i])


def binary_probabilities(margin: Floats) -> Floats:
    """The probabilities (rows, 2) of two classes, from the second one's margins."""
    chances = np.empty(2 * len(margin))
    _both_chances(margin, chances)
    return chances.reshape(-1, 2)


class _ArrayLinkOps(LinkOps):
    """The links' primitives, for margins of shape (outputs, rows)."""

    def sort_levels(self, margins: Floats, n_levels: int) -> Floats:
        by_target = margins.reshape(len(margins) // n_levels, n_levels, margins.shape[1])
        return np.sort(by_target, axis=1).reshape(margins.shape)

    def softmax(self, margins: Floats) -> Floats:
        n_outputs, n_rows = margins.shape
        probabilities = np.empty((n_outputs + 1, n_rows))
        softmax(margins, 0, n_rows, probabilities)
        return probabilities[:n_outputs]

    def sigmoid(self, margins: Floats) -> Floats:
        probabilities = np.empty(margins.shape)
        _sigmoids(margins.ravel(), probabilities.ravel())
        return probabilities


_LINK_OPS = _ArrayLinkOps()


def apply_link(link: Link, n_levels: int, margin: Floats) -> Floats:
    """Predictions from margins, both (outputs, rows). A target's levels come out in order."""
    return inverse_link(_LINK_OPS, link, n_levels, margin)


SMALLEST_HESS = 1e-16
# Fills (outputs, 2 * rows) with unweighted gradients and Hessians, from a round's key and margins.
GradientFunction = Callable[[int, Floats, Floats], None]
Derivatives = Callable[..., tuple[float, float]]


@dataclass(frozen=True)
class Labels:
    """What is known about each row."""

    y: Floats  # (targets, rows)
    weight: Floats | None = None
    group: Ints | None = None  # numbered from 0
    comm: Communicator = LOCAL

    def __len__(self) -> int:
        return self.y.shape[1]

    def take(self, rows: Array) -> "Labels":
        """Some of the rows."""
        weight = None if self.weight is None else self.weight[rows]
        group = None if self.group is None else self.group[rows]
        return Labels(np.ascontiguousarray(self.y[:, rows]), weight, group, self.comm.take(rows))

    def gathered(self) -> "Labels":
        """The rows of all shards, in the order of `shard.joined`."""
        if (comm := self.comm).is_local:
            return self
        weight = None if self.weight is None else comm.allgather_arrays(self.weight)
        group = (
            None if self.group is None else comm.allgather_arrays(comm.first_numbers(self.group))
        )
        return Labels(comm.allgather_arrays(self.y), weight, group)

    @property
    def n_counted(self) -> int:
        """Rows of positive weight, in all shards."""
        return self.comm.allreduce_sum(
            len(self) if self.weight is None else int(np.count_nonzero(self.weight))
        )

    def without(self, rows: Array) -> "Labels":
        """The same rows, with a weight of 0 for some."""
        weight = np.ones(len(self)) if self.weight is None else self.weight.copy()
        weight[rows] = 0.0
        return replace(self, weight=weight)

    def mean(self, values: Array) -> Floats:
        """The weighted mean over the last axis, and over all shards."""
        if self.weight is None:
            total, mass = self.comm.allreduce_sums(values.sum(axis=-1), values.shape[-1])
        else:
            weighted = np.where(self.weight > 0, values, 0.0) * self.weight
            total, mass = self.comm.allreduce_sums(weighted.sum(axis=-1), self.weight.sum())
        return total / mass


@dataclass(frozen=True)
class Loss:
    """Subclasses are `Pointwise` or `Softmax`, which back ends wrap, or they give a `filler`."""

    name: ClassVar[str]
    chosen_by: ClassVar[str] = "loss"  # the parameter whose value is the name
    n_targets: int = field(default=1, kw_only=True)

    @property
    def link(self) -> Link:
        """How margins become predictions."""
        return Link.IDENTITY

    @property
    def metric(self) -> str:
        """The name of the metric that measures this loss."""
        return self.name

    @property
    def n_levels(self) -> int:
        """Outputs for each target."""
        return 1

    @property
    def n_outputs(self) -> int:
        """Margins for each row."""
        return self.n_targets * self.n_levels

    @property
    def is_in_target_units(self) -> bool:
        """Whether margins are in the target's unit."""
        return False

    @property
    def n_encodings(self) -> int:
        """Rows of `signal`."""
        return self.n_targets

    @property
    def refit_levels(self) -> Floats | None:
        """By output, the quantile of a leaf's residuals that replaces its Newton step."""
        return None

    def strata(self, labels: Labels) -> Array:
        """Small integers, by row, that a holdout should keep in proportion."""
        return np.zeros(len(labels))

    def check(self, labels: Labels) -> None:
        """Refuse a target that the loss has no meaning for."""

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        """The best constant for each output, to add to the rows' offsets."""
        return np.zeros(self.n_outputs)

    def signal(self, labels: Labels, offset: Floats | None) -> tuple[Floats, Floats | None]:
        """Values (statistics, rows) to average by category, and each row's mass if not 1."""
        return labels.y, None

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        """The function that computes these rows' derivatives."""
        raise NotImplementedError

    def predictions(self, margin: Floats) -> Floats:
        """Predictions from margins, both (outputs, rows)."""
        return apply_link(self.link, self.n_levels, margin)

    def require(self, holds: Array, labels: Labels, what: str) -> None:
        """Refuse the first target for which `holds` is false."""
        if not holds.all():
            target, row = np.argwhere(~holds)[0]
            raise DataError(
                f"with {self.chosen_by}={self.name!r}, y must be {what}, but row {row} is "
                f"{labels.y[target, row]}."
            )


@dataclass(frozen=True)
class Pointwise(Loss):
    """A loss whose scalar rule each back end wraps in its own loop.

    The rule takes a row's target and margin, then its output's two `settings`.
    """

    derivatives: ClassVar[Derivatives]
    has_unit_hessian: ClassVar[bool] = False  # whether every Hessian is 1
    # Whether the second setting is the residuals' scale, which a back end renews each round.
    is_smoothed: ClassVar[bool] = False

    def targets(self, labels: Labels) -> Floats:
        """The rule's first argument, as (targets, rows)."""
        return labels.y

    def settings(self, labels: Labels) -> Floats:
        """The rule's last two arguments, as (outputs, 2)."""
        return np.zeros((self.n_outputs, 2))
