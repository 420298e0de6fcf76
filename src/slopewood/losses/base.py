"""The interface of a loss, the labels that it is computed on, and the link functions.

A *margin* is a raw score: the sum of the baseline and the trees, before the link function turns it
into a prediction. Arrays of margins are shaped (outputs, rows).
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
from slopewood.errors import DataError, parameter_text
from slopewood.model.model import Link, LinkOps, inverse_link

MIN_HESSIAN = 1e-16
# Takes the round's random key and the margins. Fills its third argument, shaped (outputs,
# 2 * rows), with each row's unweighted gradient and Hessian.
GradientFunction = Callable[[int, Floats, Floats], None]
Derivatives = Callable[..., tuple[float, float]]


@inline_jit
def exp(x: float) -> float:
    """exp to about 1e-14, as a polynomial that vectorises and gives the same bits everywhere."""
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
    """The probability for a log-odds."""
    return 1.0 / (1.0 + exp(-margin))


@kernel
def softmax(margin: Floats, start: int, stop: int, probabilities: Floats) -> None:
    """Write the class probabilities of the rows from `start` to `stop` into `probabilities`.

    Both arrays have a row for each class. `probabilities` has one more, which is scratch space.
    """
    n_classes = len(margin)
    n_rows = stop - start
    scratch = probabilities[n_classes]
    for i in range(n_rows):
        scratch[i] = -np.inf
    for k in range(n_classes):
        scores = margin[k, start:stop]
        for i in range(n_rows):
            scratch[i] = max(scratch[i], scores[i])
    for k in range(n_classes):
        scores, out = margin[k, start:stop], probabilities[k]
        for i in range(n_rows):
            out[i] = exp(scores[i] - scratch[i])
    for k in range(n_classes):
        out = probabilities[k]
        for i in range(n_rows):
            scratch[i] = out[i] + (scratch[i] if k else 0.0)
    for k in range(n_classes):
        out = probabilities[k]
        for i in range(n_rows):
            out[i] /= scratch[i]


@kernel
def _sigmoids(margin: Floats, probabilities: Floats) -> None:
    for i in range(len(margin)):
        probabilities[i] = sigmoid(margin[i])


@kernel
def _both_sigmoids(margin: Floats, probabilities: Floats) -> None:
    for i in range(len(margin)):
        probabilities[2 * i] = sigmoid(-margin[i])
        probabilities[2 * i + 1] = sigmoid(margin[i])


def binary_probabilities(margin: Floats) -> Floats:
    """The probabilities of two classes, shaped (rows, 2), from the second one's margins."""
    probabilities = np.empty(2 * len(margin))
    _both_sigmoids(margin, probabilities)
    return probabilities.reshape(-1, 2)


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
    """Predictions from margins. Each target's quantile levels are sorted, so they never cross."""
    return inverse_link(_LINK_OPS, link, n_levels, margin)


@dataclass(frozen=True)
class Labels:
    """The targets, weights and groups of this worker's rows."""

    y: Floats  # (targets, rows)
    weight: Floats | None = None
    group: Ints | None = None  # numbered from 0
    comm: Communicator = LOCAL
    exposure: Floats | None = None  # for the metrics that rank rates; a loss sees it as an offset
    queue: TaskQueue | None = None  # of the threads that may help to compute a metric

    def __len__(self) -> int:
        return self.y.shape[1]

    def take(self, rows: Array) -> "Labels":
        """Some of the rows."""
        weight = None if self.weight is None else self.weight[rows]
        group = None if self.group is None else self.group[rows]
        exposure = None if self.exposure is None else self.exposure[rows]
        y = np.ascontiguousarray(self.y[:, rows])
        return Labels(y, weight, group, self.comm.take(rows), exposure)

    def allgather(self) -> "Labels":
        """The labels of all workers' rows, in the order of `Communicator.allgather_arrays`."""
        if (comm := self.comm).is_local:
            return self
        weight = None if self.weight is None else comm.allgather_arrays(self.weight)
        group = None
        if self.group is not None:
            group = comm.allgather_arrays(comm.group_ids(self.group))
        exposure = None if self.exposure is None else comm.allgather_arrays(self.exposure)
        return Labels(comm.allgather_arrays(self.y), weight, group, exposure=exposure)

    def allreduce_n_active(self) -> int:
        """The number of rows of positive weight, on all workers."""
        return self.comm.allreduce_sum(
            len(self) if self.weight is None else int(np.count_nonzero(self.weight))
        )

    def without(self, rows: Array) -> "Labels":
        """The same labels, with the weight of some rows set to 0."""
        weight = np.ones(len(self)) if self.weight is None else self.weight.copy()
        weight[rows] = 0.0
        return replace(self, weight=weight)

    def allreduce_mean(self, values: Array) -> Floats:
        """The weighted mean over the last axis, on all workers."""
        total_weight = values.shape[-1]
        if self.weight is not None:
            values = np.where(self.weight > 0, values, 0.0) * self.weight
            total_weight = self.weight.sum()
        total, total_weight = self.comm.allreduce_sums(values.sum(axis=-1), total_weight)
        return total / total_weight


@dataclass(frozen=True)
class Loss:
    """What boosting minimises.

    The back ends compile the derivatives of a `Pointwise` or `Softmax` loss into their own loops.
    Any other loss implements `gradient_function`. On a cluster, any method that takes `Labels` may
    make collective calls, so all workers must call it.
    """

    name: ClassVar[str]
    chosen_by: ClassVar[str] = "loss"  # the estimator parameter that takes `name` as its value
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
        """The outputs for each target: one for each quantile level, or else 1."""
        return 1

    @property
    def n_outputs(self) -> int:
        """The margins for each row."""
        return self.n_targets * self.n_levels

    @property
    def is_in_target_units(self) -> bool:
        """Whether margins are in the target's unit."""
        return False

    @property
    def n_encodings(self) -> int:
        """How many target encodings a categorical column gets."""
        return self.n_targets

    @property
    def refit_levels(self) -> Floats | None:
        """For each output, the quantile of a leaf's residuals that replaces its Newton step."""
        return None

    def strata(self, labels: Labels) -> Array:
        """A small integer for each row, by which holdouts are stratified."""
        return np.zeros(len(labels))

    def check(self, labels: Labels) -> None:
        """Refuse targets for which the loss is not defined."""

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        """The best constant for each output, to add to the rows' offsets."""
        return np.zeros(self.n_outputs)

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        """What target encoding averages, shaped (encodings, rows), and any extra row weights."""
        return labels.y, None

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        """The function that computes these rows' derivatives."""
        raise NotImplementedError

    def predictions(self, margin: Floats) -> Floats:
        """Predictions from margins, both (outputs, rows)."""
        return apply_link(self.link, self.n_levels, margin)

    def require(self, holds: Array, labels: Labels, what: str) -> None:
        """Raise a `DataError` for the first target for which `holds` is false."""
        if not holds.all():
            target, row = np.argwhere(~holds)[0]
            raise DataError.of(
                "{y} must be {} with {}, but row {row} is {}.",
                what,
                parameter_text(self.chosen_by, repr(self.name)),
                labels.y[target, row],
                row=row,
            )


@dataclass(frozen=True)
class Pointwise(Loss):
    """A loss whose derivatives depend only on one row's target and margin.

    `derivatives` takes the target, the margin and the output's two `settings`, and returns the
    gradient and Hessian. Each back end compiles it into its own loop.
    """

    derivatives: ClassVar[Derivatives]
    has_unit_hessian: ClassVar[bool] = False  # whether every Hessian is 1
    # Whether the second setting is the residuals' scale, which the back end updates each round.
    is_smoothed: ClassVar[bool] = False

    def targets(self, labels: Labels) -> Floats:
        """The first argument of `derivatives`, shaped (targets, rows)."""
        return labels.y

    def settings(self, labels: Labels) -> Floats:
        """The last two arguments of `derivatives`, shaped (outputs, 2)."""
        return np.zeros((self.n_outputs, 2))
