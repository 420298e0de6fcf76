"""What the boosting loop needs from a loss."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from slopewood.arrays import Array, Floats, Ints
from slopewood.errors import DataError
from slopewood.losses.links import apply_link
from slopewood.model.model import Link
from slopewood.shards import WHOLE, Shard
from slopewood.spread import Board

SMALLEST_HESS = 1e-16
# Fills (outputs, 2 * rows) with unweighted gradients and Hessians, from a round's key and margins.
Filler = Callable[[int, Floats, Floats], None]
Derivatives = Callable[..., tuple[float, float]]


@dataclass(frozen=True)
class Truth:
    """What is known about each row."""

    y: Floats  # (targets, rows)
    weight: Floats | None = None
    group: Ints | None = None  # numbered from 0
    shard: Shard = WHOLE

    def __len__(self) -> int:
        return self.y.shape[1]

    def take(self, rows: Array) -> "Truth":
        """Some of the rows."""
        weight = None if self.weight is None else self.weight[rows]
        group = None if self.group is None else self.group[rows]
        return Truth(np.ascontiguousarray(self.y[:, rows]), weight, group, self.shard.take(rows))

    def gathered(self) -> "Truth":
        """The rows of all shards, in the order of `shard.joined`."""
        if (shard := self.shard).is_whole:
            return self
        weight = None if self.weight is None else shard.joined(self.weight)
        group = None if self.group is None else shard.joined(shard.first_numbers(self.group))
        return Truth(shard.joined(self.y), weight, group)

    @property
    def n_counted(self) -> int:
        """Rows of positive weight, in all shards."""
        return self.shard.sum(
            len(self) if self.weight is None else int(np.count_nonzero(self.weight))
        )

    def without(self, rows: Array) -> "Truth":
        """The same rows, with a weight of 0 for some."""
        weight = np.ones(len(self)) if self.weight is None else self.weight.copy()
        weight[rows] = 0.0
        return replace(self, weight=weight)

    def mean(self, values: Array) -> Floats:
        """The weighted mean over the last axis, and over all shards."""
        if self.weight is None:
            total, mass = self.shard.sums(values.sum(axis=-1), values.shape[-1])
        else:
            weighted = np.where(self.weight > 0, values, 0.0) * self.weight
            total, mass = self.shard.sums(weighted.sum(axis=-1), self.weight.sum())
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
    def has_unit(self) -> bool:
        """Whether margins are in the target's unit."""
        return False

    @property
    def n_statistics(self) -> int:
        """Rows of `signal`."""
        return self.n_targets

    @property
    def refit_levels(self) -> Floats | None:
        """By output, the quantile of a leaf's residuals that replaces its Newton step."""
        return None

    def strata(self, truth: Truth) -> Array:
        """Small integers, by row, that a holdout should keep in proportion."""
        return np.zeros(len(truth))

    def check(self, truth: Truth) -> None:
        """Refuse a target that the loss has no meaning for."""

    def baseline(self, truth: Truth, offset: Floats | None) -> Floats:
        """The best constant for each output, to add to the rows' offsets."""
        return np.zeros(self.n_outputs)

    def signal(self, truth: Truth, offset: Floats | None) -> tuple[Floats, Floats | None]:
        """Values (statistics, rows) to average by category, and each row's mass if not 1."""
        return truth.y, None

    def filler(self, board: Board, truth: Truth) -> Filler:
        """The function that computes these rows' derivatives."""
        raise NotImplementedError

    def predictions(self, margin: Floats) -> Floats:
        """Predictions from margins, both (outputs, rows)."""
        return apply_link(self.link, self.n_levels, margin)

    def require(self, holds: Array, truth: Truth, what: str) -> None:
        """Refuse the first target for which `holds` is false."""
        if not holds.all():
            target, row = np.argwhere(~holds)[0]
            raise DataError(
                f"with {self.chosen_by}={self.name!r}, y must be {what}, but row {row} is "
                f"{truth.y[target, row]}."
            )


@dataclass(frozen=True)
class Pointwise(Loss):
    """A loss whose scalar rule each back end wraps in its own loop.

    The rule takes a row's target and margin, then its output's two `settings`.
    """

    derivatives: ClassVar[Derivatives]
    counts_rows: ClassVar[bool] = False  # whether every Hessian is 1
    # Whether the second setting is the residuals' scale, which a back end renews each round.
    is_smoothed: ClassVar[bool] = False

    def targets(self, truth: Truth) -> Floats:
        """The rule's first argument, as (targets, rows)."""
        return truth.y

    def settings(self, truth: Truth) -> Floats:
        """The rule's last two arguments, as (outputs, 2)."""
        return np.zeros((self.n_outputs, 2))
