"""Callbacks besides early stopping: the time limit, the user's functions and progress."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.kernel_cache import is_interactive
from slopewood.boosting.early_stopping import EarlyStopping

_LONG_FIT_SECONDS = 2.0  # with verbose="auto", the progress bar appears after this long


@dataclass(frozen=True)
class Round:
    """What a function in `callbacks` is given after each boosting round.

    Attributes
    ----------
    index : int
        The number of the round, counted from 0.
    scores : list of dict
        The latest score of each metric, for each evaluation set and then for the holdout, if there
        is one.
    is_trial : bool
        Whether this fit serves to choose settings, such as the number of rounds or the weights of
        the default ensemble's candidates.
    candidate : int or None
        Which of the default ensemble's candidates is being fitted, as its position in
        `recipe_["members"]`. It is None in a plain fit and in a pilot fit.
    fold : int or None
        Which fold of the training rows is held out, counted from 0, or None if none is.
    is_pilot : bool
        Whether this is one of the default ensemble's pilot fits, which are short, rough trials.
    validation_loss : float or None
        The score that early stopping watches: the last metric on the last set, negated if higher is
        better. It is None if no rows are scored.
    """

    index: int
    scores: list[dict[str, float]]
    is_trial: bool
    candidate: int | None = None
    fold: int | None = None
    is_pilot: bool = False
    validation_loss: float | None = None


_UserFunctions = Callable[[Round], object] | Sequence[Callable[[Round], object]]


class Clock:
    """Ends a fit at its time limit, and remembers whether the user has asked to stop."""

    def __init__(self, time_limit: float | None, comm: Communicator = LOCAL) -> None:
        self._start = time.monotonic()
        self._limit = time_limit
        self._comm = comm
        self.is_stopped = False  # if set, all later fits end too
        self.share = 1.0  # the current fit ends when this share of the time limit is used

    def allreduce_used(self) -> float:
        """The share of the time limit that has been used. All workers must ask together."""
        if self.is_stopped or self._limit is None:
            return float(self.is_stopped)
        return self._comm.allreduce_max(time.monotonic() - self._start) / self._limit

    def after_round(self, round_: int) -> bool:
        return self.allreduce_used() >= self.share


@dataclass(frozen=True)
class RoundLimit:
    """Ends a fit that began before its limit was known. The limit is 0, or `min_rounds` or more."""

    limit: Future[int]
    min_rounds: int

    def after_round(self, round_: int) -> bool:
        must_know = round_ + 1 >= self.min_rounds
        return (must_know or self.limit.done()) and round_ + 1 >= self.limit.result()


def asks_to_stop(functions: _UserFunctions, round_: Round) -> bool:
    """Call all of the user's functions, and return whether any of them asks to stop."""
    answers = [function(round_) for function in ([functions] if callable(functions) else functions)]
    return any(answers)


@dataclass(frozen=True)
class UserCallbacks:
    """Calls the user's functions with the latest scores."""

    functions: _UserFunctions
    monitors: Sequence[EarlyStopping]
    is_trial: bool
    clock: Clock
    candidate: int | None = None
    fold: int | None = None
    is_pilot: bool = False

    def after_round(self, round_: int) -> bool:
        latest = [
            {name: scores[-1] for name, scores in monitor.scores.items()}
            for monitor in self.monitors
        ]
        loss = self.monitors[-1].latest_loss if self.monitors else None
        seen = Round(round_, latest, self.is_trial, self.candidate, self.fold, self.is_pilot, loss)
        stops = asks_to_stop(self.functions, seen)
        self.clock.is_stopped |= stops
        return stops


class Progress:
    """A progress bar on standard error. With "auto", only long interactive fits show it."""

    def __init__(self, verbose: object) -> None:
        is_auto = verbose == "auto"
        self.is_shown = is_interactive() if is_auto else bool(verbose)
        self.is_held = False  # if set, later fits add to the current count, under the same label
        self._delay = _LONG_FIT_SECONDS if is_auto else 0.0
        self._shown_at: float | None = None
        self._bar: Any = None
        self._label = ""
        self._total: int | None = None
        self._monitor: EarlyStopping | None = None
        self._n_rounds = 0

    def begin(self, label: str, total: int | None, monitor: EarlyStopping | None) -> None:
        """Start to count the rounds of another fit."""
        if self.is_held:
            return
        self._label = label
        self._total = total
        self._monitor = monitor
        self._n_rounds = 0
        if self._bar is not None:
            self._bar.total = total
            self._bar.postfix = None
            self._bar.initial = 0
            self._bar.set_description_str(label, refresh=False)
            self._bar.reset()

    def after_round(self, round_: int) -> bool:
        self.advance()
        return False

    def advance(self, n_rounds: int = 1) -> None:
        """Count some rounds."""
        if not self.is_shown:
            return
        if self._shown_at is None:  # the delay starts now, as the first round may have compiled
            self._shown_at = time.monotonic() + self._delay
        self._n_rounds += n_rounds
        if self._bar is not None:
            if self._monitor:
                score = self._monitor.monitored_scores[-1]
                self._bar.set_postfix_str(f"held-out score {score:.5g}", False)
            self._bar.update(n_rounds)
        elif time.monotonic() >= self._shown_at:
            self._shown_at = np.inf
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
