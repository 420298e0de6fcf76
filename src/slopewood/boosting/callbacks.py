"""Scoring held-out rows, stopping early and showing progress."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood.boosting.loop import History
from slopewood.errors import DataError
from slopewood.metrics.registry import Scorer
from slopewood.tree.interfaces import Rows

_LONG_FIT_SECONDS = 2.0

EvalHistory = dict[str, list[float]]  # by metric, then by round


def score_or_worst(scorer: Scorer, margin: Floats) -> float:
    """The worst score if there is none, as for a correlation with the constant baseline."""
    try:
        return scorer.score(margin)
    except DataError:  # a metric that is simply wrong fails again after the first round
        return scorer.sign * np.inf


class EarlyStopping:
    """Scores some rows after each round. With `patience`, stops when the last metric stalls.

    It also counts as stalled if it moves by less than `tolerance` of its size and of its progress.
    """

    def __init__(
        self,
        rows: Rows,
        watched: Array | slice,
        scorers: Sequence[Scorer],
        patience: int | None,
        tolerance: float = 0.0,
    ) -> None:
        self._tolerance = tolerance
        self._watched = watched
        self._scorers = scorers
        self._patience = patience
        margin = rows.margins(watched)
        # Each list begins with the score before the first round.
        self.scores: EvalHistory = {own.name: [score_or_worst(own, margin)] for own in scorers}
        self._shifts = dict.fromkeys(self.scores, 0.0)
        self.n_best_rounds = 0

    def resume(self, scores: EvalHistory) -> None:
        """Go on from saved scores. A metric of change has just begun again at 0."""
        self._shifts = {name: scores[name][-1] - own[0] for name, own in self.scores.items()}
        self.scores = scores
        self.n_best_rounds = int(
            np.argmin(self._scorers[-1].sign * np.array(self.monitored_scores))
        )

    @property
    def monitored_scores(self) -> list[float]:
        """The last metric's scores."""
        return self.scores[self._scorers[-1].name]

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        margin = rows.margins(self._watched)
        for name, _, score in self._scorers:
            self.scores[name].append(score(margin) + self._shifts[name])
        name, sign, _ = self._scorers[-1]
        scores = self.monitored_scores
        n_rounds = len(self.monitored_scores) - 1
        if self._patience and np.isnan(scores[-1]):
            raise DataError(
                f"the metric {name!r} is undefined on the rows that decide early stopping."
            )
        if sign * scores[-1] < sign * scores[self.n_best_rounds]:
            self.n_best_rounds = n_rounds
        if self._patience is None or n_rounds < self._patience:
            return False
        if n_rounds - self.n_best_rounds >= self._patience:
            return True
        best, earlier = scores[self.n_best_rounds], scores[n_rounds - self._patience]
        return abs(earlier - best) < self._tolerance * min(abs(best), abs(scores[0] - best))


@dataclass(frozen=True)
class Round:
    """What a callback is told after each round.

    `scores` has each evaluation set's latest metrics, and then the holdout's if there is one.
    `is_trial` is true in a fit that only serves to choose settings.
    """

    index: int
    scores: list[dict[str, float]]
    is_trial: bool


class Clock:
    """Ends a fit at its deadline, or when one of the user's functions returns True."""

    def __init__(self, time_limit: float | None, comm: Communicator = LOCAL) -> None:
        self._start = time.monotonic()
        self._limit = time_limit
        self._comm = comm
        self.is_stopped = False  # by the user, for good
        self.share = 1.0  # of the time limit, at which the current fit ends

    @property
    def used(self) -> float:
        """The share of the time that is gone."""
        if self.is_stopped or self._limit is None:
            return float(self.is_stopped)
        return self._comm.allreduce_max(time.monotonic() - self._start) / self._limit

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        return self.used >= self.share


Functions = Callable[[Round], object] | Sequence[Callable[[Round], object]]


def asks_to_stop(functions: Functions, round_: Round) -> bool:
    """Whether any of the user's functions does. All of them are called."""
    verdicts = [own(round_) for own in ([functions] if callable(functions) else functions)]
    return any(verdicts)


@dataclass(frozen=True)
class UserCallbacks:
    """Calls the user's functions."""

    functions: Functions
    watches: Sequence[EarlyStopping]
    is_trial: bool
    clock: Clock

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        latest = [{name: own[-1] for name, own in watch.scores.items()} for watch in self.watches]
        stops = asks_to_stop(self.functions, Round(round_, latest, self.is_trial))
        self.clock.is_stopped |= stops
        return stops


class Progress:
    """A progress bar on standard error. With "auto", only if a person waits for a long fit."""

    def __init__(self, verbose: object) -> None:
        is_auto = verbose == "auto"
        self.is_shown = _is_interactive() if is_auto else bool(verbose)
        self._delay = _LONG_FIT_SECONDS if is_auto else 0.0
        self._due: float | None = None
        self._bar: Any = None
        self.is_held = False  # whether further fits count on, under the same label

    def begin(self, label: str, total: int | None, watch: EarlyStopping | None) -> None:
        """Count the rounds of another fit."""
        if self.is_held:
            return
        self._label = label
        self._total = total
        self._watch = watch
        self._n_rounds = 0
        if self._bar is not None:
            self._bar.total = total
            self._bar.postfix = None
            self._bar.initial = 0
            self._bar.set_description_str(label, refresh=False)
            self._bar.reset()

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        self.advance()
        return False

    def advance(self, n_rounds: int = 1) -> None:
        """Count some rounds."""
        if not self.is_shown:
            return
        if self._due is None:  # the first round may have waited for the compiler
            self._due = time.monotonic() + self._delay
        self._n_rounds += n_rounds
        if self._bar is not None:
            if self._watch:
                self._bar.set_postfix_str(
                    f"held-out score {self._watch.monitored_scores[-1]:.5g}", False
                )
            self._bar.update(n_rounds)
        elif time.monotonic() >= self._due:
            self._due = np.inf
            from tqdm import tqdm

            # tqdm's monitor thread would outlive the fit, and make forking unsafe.
            bar = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar(
                desc=self._label, total=self._total, initial=self._n_rounds, unit=" rounds"
            )

    def close(self) -> None:
        """Finish the bar's line."""
        if self._bar is not None:
            self._bar.close()


def _is_interactive() -> bool:
    in_notebook = "ipykernel" in sys.modules or "marimo" in sys.modules
    return in_notebook or bool(sys.stderr and sys.stderr.isatty())
