"""The one boosting loop."""

from collections.abc import Sequence
from typing import Protocol

from slopewood.growth.grower import Grower
from slopewood.growth.sampling import Sampler
from slopewood.growth.seams import Rows
from slopewood.model.ensemble import Tree


class Callback(Protocol):
    """Observes training. It may stop it, but changes nothing."""

    def after_round(self, round_: int, rows: Rows) -> bool:
        """Say whether to stop."""


def boost(
    rows: Rows,
    grower: Grower,
    sampler: Sampler,
    n_outputs: int,
    rounds: range,
    callbacks: Sequence[Callback],
) -> list[Tree]:
    """Grow a tree for each output in each round."""
    trees = []
    for round_ in rounds:
        rows.begin_round(*sampler.rows(round_))
        for output in range(n_outputs):
            trees.append(grower.grow(rows, round_, output, sampler.features(round_, output)))
            rows.add(trees[-1])
        verdicts = [callback.after_round(round_, rows) for callback in callbacks]
        if any(verdicts):
            break
    return trees
