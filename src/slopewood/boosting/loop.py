"""The boosting loop, and the schedules that weight its trees: plain, DART and Boulevard."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.rng import RandomStream, generator
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.tree.interfaces import Backend, DartOps, Learner


class Callback(Protocol):
    """Observes training. It may stop the fit, but changes nothing else."""

    def after_round(self, round_: int) -> bool:
        """Return whether to stop."""


class Checkpointer(Protocol):
    """Saves progress, after the callbacks have seen a round."""

    def save(self, is_finished: bool) -> None:
        """Save, if a save is due."""


class History:
    """The ensemble that a fit began with, and the rounds grown since, without DART weights."""

    def __init__(self, earlier: Ensemble) -> None:
        self.earlier = earlier
        self.grown: list[list[Tree]] = []

    def __len__(self) -> int:
        return self.earlier.n_rounds + len(self.grown)

    def trees(self, round_: int) -> list[Tree]:
        """The trees of one round."""
        if round_ >= self.earlier.n_rounds:
            return self.grown[round_ - self.earlier.n_rounds]
        return [*map(self.earlier.tree, range(*self.earlier.round_starts[round_ : round_ + 2]))]

    def ensemble(self, n_grown: int) -> Ensemble:
        """The earlier rounds, followed by the first `n_grown` new ones."""
        if not self.earlier.n_trees:
            return Ensemble.of(self.earlier.baseline + 0.0, self.grown[:n_grown])
        grown = Ensemble.of(np.zeros(self.earlier.n_outputs), self.grown[:n_grown])
        return self.earlier.followed_by(grown)


class Schedule:
    """Plain boosting, in which every tree keeps the weight that it was added with."""

    def __init__(self, rate: Callable[[int], float]) -> None:
        self._rate = rate

    def begin_round(self, round_: int, history: History) -> float:
        """Prepare the margins for a round, and return its learning rate."""
        return self._rate(round_)

    def end_round(self) -> None:
        """Finish the margins, after the round's trees have been added."""

    def result(self, history: History, n_grown: int) -> Ensemble:
        """The model as it was after `n_grown` new rounds."""
        return history.ensemble(n_grown)


@dataclass(frozen=True)
class Dropout:
    """How DART picks the rounds to drop."""

    drop_rate: float
    skip_drop: float
    one_drop: bool
    seed: int
    max_drop: int | None = None
    is_equal: bool = False  # whether the new round counts as 1 in the rescaling, not as its rate

    def dropped(self, round_: int) -> Array:
        """The earlier rounds that are dropped during a round."""
        rng = generator(self.seed, RandomStream.DROPOUT, round_)
        if round_ == 0 or rng.random() < self.skip_drop:
            return np.empty(0, np.int64)
        draws = rng.random(round_)
        dropped = np.flatnonzero(draws < self.drop_rate)
        dropped = np.sort(dropped[np.argsort(draws[dropped])[: self.max_drop]])
        return rng.integers(round_, size=1) if self.one_drop and not len(dropped) else dropped


class Dart(Schedule):
    """DART (Rashmi and Gilad-Bachrach, 2015).

    Each round fits its trees without some earlier rounds, and then shares their weight with them.
    Trends and monotone splines are never dropped.
    """

    def __init__(
        self, rate: Callable[[int], float], dropout: Dropout, history: History, backend: DartOps
    ) -> None:
        super().__init__(rate)
        self._dropout = dropout
        self._dropped = cache(dropout.dropped)
        self._backend = backend
        self._first_round = history.earlier.n_rounds
        self._weights = self._weights_after(len(history))
        self._to_restore: Floats | None = None  # the dropped trees' outputs, at their new weights

    def _total(self, dropped: Array, round_: int) -> float:
        return len(dropped) + (1.0 if self._dropout.is_equal else self._rate(round_))

    def _shrink(self, weights: Floats, dropped: Array, round_: int) -> float:
        factor = len(dropped) / self._total(dropped, round_)
        weights[dropped] *= factor
        return factor

    def _weights_after(self, n_rounds: int) -> Floats:
        weights = np.ones(n_rounds)
        for round_ in range(self._first_round, n_rounds):
            self._shrink(weights, self._dropped(round_), round_)
        return weights

    @staticmethod
    def _weighted(ensemble: Ensemble, weights: Floats, line_weight: float) -> Ensemble:
        by_tree = weights.repeat(np.diff(ensemble.round_starts))
        return ensemble.scaled(np.where(ensemble.is_line, line_weight, by_tree))

    def begin_round(self, round_: int, history: History) -> float:
        dropped = self._dropped(round_)
        rate = self._rate(round_)
        self._weights = np.append(self._weights, 1.0)
        if not len(dropped):
            return rate
        rounds = Ensemble.of(history.earlier.baseline, [*map(history.trees, dropped)])
        outputs = self._backend.predict(self._weighted(rounds, self._weights[dropped], 0.0))
        self._backend.add_to_margins(-outputs)
        outputs *= self._shrink(self._weights, dropped, round_)
        self._to_restore = outputs
        return rate / self._total(dropped, round_)

    def end_round(self) -> None:
        if self._to_restore is not None:
            self._backend.add_to_margins(self._to_restore)
            self._to_restore = None

    def result(self, history: History, n_grown: int) -> Ensemble:
        ensemble = history.ensemble(n_grown)
        return self._weighted(ensemble, self._weights_after(ensemble.n_rounds), 1.0)


class Boulevard(Schedule):
    """Boulevard (Zhou and Hooker, 2022), in which the trees are averaged and not added up.

    With a learning rate r, round b fits what is left by r / (b + r) times the sum of the earlier
    trees. That converges to kernel ridge regression with a penalty of 1 / r, which would shrink
    even a constant by r / (1 + r). Each tree is stored with the final weight that undoes this.
    """

    def __init__(self, rate: float, n_rounds: int, backend: DartOps) -> None:
        super().__init__(lambda _: (1 + rate) / (n_rounds + rate))
        self._learning_rate = rate
        self._backend = backend
        self._start = backend.margins(slice(None)).copy()
        self._change = np.zeros_like(self._start)

    def begin_round(self, round_: int, history: History) -> float:
        weight = self._rate(round_)
        factor = self._learning_rate / (round_ + self._learning_rate) / weight
        self._change = (factor - 1) * (self._backend.margins(slice(None)) - self._start)
        self._backend.add_to_margins(self._change)
        return weight

    def end_round(self) -> None:
        self._backend.add_to_margins(-self._change)


def run_rounds(
    rounds: range,
    run_round: Callable[[int], None],
    callbacks: Sequence[Callback],
    checkpointer: Checkpointer | None = None,
) -> None:
    """Run some rounds of any kind of boosting, until a callback asks to stop."""
    for round_ in rounds:
        run_round(round_)
        answers = [callback.after_round(round_) for callback in callbacks]
        if checkpointer:
            checkpointer.save(any(answers) or round_ == rounds[-1])
        if any(answers):
            break


def boost(
    backend: Backend,
    learners: Sequence[Learner],
    schedule: Schedule,
    callbacks: Sequence[Callback],
    history: History,
    n_rounds: int,
    checkpointer: Checkpointer | None,
) -> None:
    """Add rounds of trees to the history until it has `n_rounds`."""

    def add_round(round_: int) -> None:
        rate = schedule.begin_round(round_, history)
        trees = []
        for learner in learners:
            backend.compute_gradients(round_)
            trees += learner.learn(round_, rate)
        schedule.end_round()
        history.grown.append(trees)

    run_rounds(range(len(history), n_rounds), add_round, callbacks, checkpointer)
