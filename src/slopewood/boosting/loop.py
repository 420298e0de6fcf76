"""The one boosting loop."""

from collections.abc import Sequence
from typing import Protocol

from slopewood.boosting.schedules import History, Schedule
from slopewood.growth.seams import Learner, Rows


class Callback(Protocol):
    """Observes training. It may stop it, but changes nothing."""

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        """Say whether to stop."""


class Keeper(Protocol):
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
    keeper: Keeper | None,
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
