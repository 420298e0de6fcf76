"""Scoring held-out rows, stopping early and showing progress."""

import sys
import time
from typing import Any

from slopewood.arrays import Array
from slopewood.growth.seams import Rows
from slopewood.losses import Scorer

_LONG_FIT_SECONDS = 2.0


class Watch:
    """Scores some rows after each round, and stops once `patience` rounds bring no new best."""

    def __init__(self, rows: Rows, watched: Array | slice, scorer: Scorer, patience: int | None):
        self._watched, self._scorer, self._patience = watched, scorer, patience
        self._best_loss = scorer(rows.margins(watched))
        self.losses: list[float] = []
        self.n_best_rounds = 0

    def after_round(self, round_: int, rows: Rows) -> bool:
        self.losses.append(self._scorer(rows.margins(self._watched)))
        if self.losses[-1] < self._best_loss:
            self._best_loss, self.n_best_rounds = self.losses[-1], len(self.losses)
        n_stale = len(self.losses) - self.n_best_rounds
        return self._patience is not None and n_stale >= self._patience


class Progress:
    """A progress bar on standard error. With "auto", only if a person waits for a long fit."""

    def __init__(self, verbose: object, label: str, total: int | None, watch: Watch | None):
        is_auto = verbose == "auto"
        self._is_shown = _is_interactive() if is_auto else bool(verbose)
        self._delay = _LONG_FIT_SECONDS if is_auto else 0.0
        self._label, self._total, self._watch = label, total, watch
        self._n_rounds, self._due = 0, 0.0
        self._bar: Any = None

    def after_round(self, round_: int, rows: Rows) -> bool:
        if not self._is_shown:
            return False
        if not self._n_rounds:  # the first round may have waited for the compiler
            self._due = time.monotonic() + self._delay
        self._n_rounds += 1
        if self._bar is not None:
            if self._watch:
                self._bar.set_postfix_str(f"held-out loss {self._watch.losses[-1]:.5g}", False)
            self._bar.update()
        elif time.monotonic() >= self._due:
            from tqdm import tqdm

            # tqdm's monitor thread would outlive the fit, and make forking unsafe.
            bar = type("Bar", (tqdm,), {"monitor_interval": 0})
            self._bar = bar(
                desc=self._label, total=self._total, initial=self._n_rounds, unit=" rounds"
            )
        return False

    def close(self) -> None:
        """Finish the bar's line."""
        if self._bar is not None:
            self._bar.close()


def _is_interactive() -> bool:
    in_notebook = "ipykernel" in sys.modules or "marimo" in sys.modules
    return in_notebook or bool(sys.stderr and sys.stderr.isatty())
