"""The one boosting loop.

Which earlier trees count in a round, and at what rate the new ones are added.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.rng import RandomStream, generator
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.tree.interfaces import Learner, Rows


class History:
    """The rounds that a fit began with, and those that it has grown, each as it was made."""

    def __init__(self, earlier: Ensemble) -> None:
        self.earlier = earlier
        self.grown: list[list[Tree]] = []

    def __len__(self) -> int:
        return self.earlier.n_rounds + len(self.grown)

    def append(self, trees: list[Tree]) -> None:
        """Add a round."""
        self.grown.append(trees)

    def trees(self, round_: int) -> list[Tree]:
        """One round."""
        if round_ >= self.earlier.n_rounds:
            return self.grown[round_ - self.earlier.n_rounds]
        return [*map(self.earlier.tree, range(*self.earlier.round_starts[round_ : round_ + 2]))]

    def ensemble(self, n_grown: int) -> Ensemble:
        """The earlier rounds and the first grown ones."""
        grown = Ensemble.of(np.zeros(self.earlier.n_outputs), self.grown[:n_grown])
        return self.earlier.followed_by(grown)


class Schedule:
    """Plain boosting: every tree counts, always."""

    def __init__(self, rate: Callable[[int], float]) -> None:
        self._rate = rate

    def open(self, round_: int, rows: Rows, history: History) -> float:
        """Prepare the margins for a round, and return its rate."""
        return self._rate(round_)

    def close(self, rows: Rows) -> None:
        """Finish the margins, once the round's trees are in them."""

    def result(self, history: History, n_grown: int) -> Ensemble:
        """The model as it stood after some of the grown rounds."""
        return history.ensemble(n_grown)


@dataclass(frozen=True)
class Dropout:
    """How DART picks rounds to hide."""

    drop_rate: float
    skip_drop: float
    one_drop: bool
    seed: int

    def hidden(self, round_: int) -> Array:
        """The earlier rounds that a round does without."""
        rng = generator(self.seed, RandomStream.DROPOUT, round_)
        if round_ == 0 or rng.random() < self.skip_drop:
            return np.empty(0, np.int64)
        hidden = np.flatnonzero(rng.random(round_) < self.drop_rate)
        return rng.integers(round_, size=1) if self.one_drop and not len(hidden) else hidden


class Dart(Schedule):
    """Each round hides some earlier ones, and then shares their weight (Rashmi et al., 2015).

    Lines are never hidden.
    """

    def __init__(self, rate: Callable[[int], float], dropout: Dropout, history: History) -> None:
        super().__init__(rate)
        self._dropout = dropout
        self._first_round = history.earlier.n_rounds
        self._weights = self._weights_after(len(history))
        self._factor = 0.0

    def _shrink(self, weights: Floats, hidden: Array, round_: int) -> float:
        factor = len(hidden) / (len(hidden) + self._rate(round_))
        weights[hidden] *= factor
        return factor

    def _weights_after(self, n_rounds: int) -> Floats:
        weights = np.ones(n_rounds)
        for round_ in range(self._first_round, n_rounds):
            self._shrink(weights, self._dropout.hidden(round_), round_)
        return weights

    @staticmethod
    def _weighted(ensemble: Ensemble, weights: Floats, line_weight: float) -> Ensemble:
        by_tree = weights.repeat(np.diff(ensemble.round_starts))
        return ensemble.scaled(np.where(ensemble.is_line, line_weight, by_tree))

    def open(self, round_: int, rows: Rows, history: History) -> float:
        hidden = self._dropout.hidden(round_)
        rate = self._rate(round_)
        if len(hidden):
            rounds = Ensemble.of(history.earlier.baseline, [*map(history.trees, hidden)])
            rows.hide(self._weighted(rounds, self._weights[hidden], 0.0))
        self._factor = self._shrink(self._weights, hidden, round_)
        self._weights = np.append(self._weights, 1.0)
        return rate / (len(hidden) + rate) if len(hidden) else rate

    def close(self, rows: Rows) -> None:
        if self._factor:
            rows.restore(self._factor)

    def result(self, history: History, n_grown: int) -> Ensemble:
        ensemble = history.ensemble(n_grown)
        return self._weighted(ensemble, self._weights_after(ensemble.n_rounds), 1.0)


class Callback(Protocol):
    """Observes training. It may stop it, but changes nothing."""

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        """Say whether to stop."""


class Checkpointer(Protocol):
    """Saves progress, once the callbacks have seen a round."""

    def keep(self, rows: Rows, history: History, is_finished: bool) -> None:
        """Save, if it is time to."""


def boost(
    rows: Rows,
    learners: Sequence[Learner],
    schedule: Schedule,
    callbacks: Sequence[Callback],
    history: History,
    n_rounds: int,
    keeper: Checkpointer | None,
) -> None:
    """Add rounds to the history until it has `n_rounds`."""
    for round_ in range(len(history), n_rounds):
        rate = schedule.open(round_, rows, history)
        trees = []
        for learner in learners:
            rows.compute_gradients(round_)
            trees += learner.learn(rows, round_, rate)
        schedule.close(rows)
        history.append(trees)
        verdicts = [callback.after_round(round_, rows, history) for callback in callbacks]
        if keeper:
            keeper.keep(rows, history, any(verdicts) or len(history) == n_rounds)
        if any(verdicts):
            break
