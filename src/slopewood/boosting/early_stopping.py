"""Early stopping: scoring validation rows after each round, and stopping when the score stalls."""

from collections.abc import Sequence

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.errors import DataError
from slopewood.metrics.registry import Scorer
from slopewood.tree.interfaces import Margins

EvalHistory = dict[str, list[float]]  # by metric, then by round


def score_or_worst(scorer: Scorer, margin: Floats) -> float:
    """The score, or the worst possible one if it is undefined, as a constant's correlation is."""
    try:
        return scorer.score(margin)
    except DataError:  # a metric that is simply wrong will fail again after the first round
        return scorer.sign * np.inf


class EarlyStopping:
    """A callback that scores some rows after each round. Without `patience`, that is all it does.

    Otherwise it monitors the last metric. It stops the fit when the best score is `patience` rounds
    old. It also stops it when the last `patience` rounds gained less than a share `tolerance` of
    both the best score and the total improvement.
    """

    def __init__(
        self,
        source: Margins,
        rows: Array | slice,
        scorers: Sequence[Scorer],
        patience: int | None,
        tolerance: float = 0.0,
    ) -> None:
        self._source = source
        self._rows = rows
        self._scorers = scorers
        self._patience = patience
        self._tolerance = tolerance
        margin = source.margins(rows)
        # Each list begins with the score before the first round.
        self.scores: EvalHistory = {
            scorer.name: [score_or_worst(scorer, margin)] for scorer in scorers
        }
        self._offsets = dict.fromkeys(self.scores, 0.0)
        self.n_best_rounds = 0

    def resume(self, saved: EvalHistory) -> None:
        """Continue from saved scores.

        A metric that measures the change in loss has just restarted from 0, so each metric is
        shifted to continue from its last saved score.
        """
        self._offsets = {name: saved[name][-1] - now[0] for name, now in self.scores.items()}
        self.scores = saved
        self.n_best_rounds = int(
            np.argmin(self._scorers[-1].sign * np.array(self.monitored_scores))
        )

    @property
    def monitored_scores(self) -> list[float]:
        """The scores of the metric that decides when to stop."""
        return self.scores[self._scorers[-1].name]

    @property
    def latest_loss(self) -> float:
        """The latest of those scores, with the sign that makes lower better."""
        return self._scorers[-1].sign * self.monitored_scores[-1]

    def after_round(self, round_: int) -> bool:
        margin = self._source.margins(self._rows)
        for name, _, score in self._scorers:
            self.scores[name].append(score(margin) + self._offsets[name])
        name, sign, _ = self._scorers[-1]
        scores = self.monitored_scores
        n_rounds = len(scores) - 1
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
