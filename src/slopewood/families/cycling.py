"""Boosting a set of terms in the one loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.backends.cpu import steps
from slopewood.backends.cpu.bags import Bags
from slopewood.backends.cpu.stumps import LANES
from slopewood.boosting.callbacks import Scores, UserCallbacks, Watch
from slopewood.boosting.loop import Callback, boost
from slopewood.boosting.schedules import History, Schedule
from slopewood.errors import DataError
from slopewood.families.grids import Term
from slopewood.growth.seams import Rows
from slopewood.growth.split import Rules
from slopewood.metrics.catalogue import Scorer
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.params.conflicts import stops_early
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.rng import Stream, draw_key
from slopewood.training.settings import rate_of
from slopewood.training.trainer import Session

_MOST_ROUNDS = 5000
_PATIENCE = 40
_TOLERANCE = 2e-4
_LEAST_STEPS = 12  # in a round, which also costs an evaluation of the loss
_CATEGORY_PENALTY = 10.0


def _describe(term: Term, first: int, signs: Floats) -> tuple[Any, ...]:
    kind = steps.PAIR
    if len(term.grids) == 1:
        kind = steps.CATEGORIES if term.grids[0].edges is None else steps.NUMBERS
    return kind, *term.shape, first, signs[term.grids[0].column]


class Cycler:
    """The learner. It adds to the terms' tables, which only become trees at the end."""

    def __init__(
        self, bags: Bags, terms: Sequence[Term], signs: Floats, rules: Rules, seed: int
    ) -> None:
        self.bags = bags
        self._seed = seed
        self._shapes = [term.shape for term in terms]
        self._is_pairs = len(terms[0].grids) == 2
        sizes = np.prod(self._shapes, axis=1)
        self._firsts = np.cumsum(sizes) - sizes
        records = [_describe(*own, signs) for own in zip(terms, self._firsts, strict=True)]
        self._terms = steps.Terms(
            records=np.array(records, steps.TERM),
            cells=np.stack([term.cells for term in terms]),
            tables=np.zeros((bags.n_tasks, sizes.sum())),
            best_gains=np.zeros((bags.n_tasks, LANES)),
            scales=bags.scales(),
            rules=rules,
            category_rules=rules._replace(
                reg_lambda=rules.reg_lambda + _CATEGORY_PENALTY, least_hess=0.0
            ),
        )
        self._work = bags.workspace(sizes.max())
        self._kept = self._terms.tables

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        key = draw_key(self._seed, Stream.CUTS, round_, self._is_pairs)
        plan = steps.Plan(-(-_LEAST_STEPS // len(self._shapes)), rate, key)
        self.bags.take_steps(self._terms, plan, self._work)
        return []

    def keep(self) -> None:
        """Set the tables aside, as the best so far."""
        self._kept = self._terms.tables.copy()

    def tables(self, n_outputs: int) -> list[Floats]:
        """Each term's kept values (outputs, height, width), averaged over the bags."""
        means = self._kept.reshape(n_outputs, -1, self._kept.shape[1]).sum(1) / self.bags.n_bags
        if not np.isfinite(means).all():
            raise DataError("the margins overflowed; lower learning_rate or rescale the target.")
        parts = np.split(means, self._firsts[1:], axis=1)
        return [own.reshape(-1, *shape) for own, shape in zip(parts, self._shapes, strict=True)]


@dataclass(frozen=True)
class _Keeper:
    """Keeps the best round's tables."""

    cycler: Cycler
    watch: Watch

    def after_round(self, round_: int, rows: Rows, history: History) -> bool:
        if self.watch.n_best_rounds == round_ + 1:
            self.cycler.keep()
        return False


def run_stage(
    session: Session,
    cycler: Cycler,
    params: Params,
    scored: Sequence[tuple[Array | slice, list[Scorer]]],
    label: str,
) -> list[Scores]:
    """Boost, and return the scores of each set of rows. The last may stop it."""
    rows = cast("Rows", cycler.bags)  # of which the loop and its callbacks use only a part
    patience = (params.early_stopping_rounds or _PATIENCE) if stops_early(params) else None
    tolerance = 0.0 if params.early_stopping_rounds else _TOLERANCE
    watches = [
        Watch(rows, *own, patience if own is scored[-1] else None, tolerance) for own in scored
    ]
    n_rounds = _MOST_ROUNDS if isinstance(params.n_estimators, str) else int(params.n_estimators)
    session.progress.begin(label, None if patience else n_rounds, watches[-1] if watches else None)
    callbacks: list[Callback] = [*watches, session.progress]
    if patience:
        cycler.keep()
        callbacks.append(_Keeper(cycler, watches[-1]))
    if params.callbacks is not None:
        callbacks.append(UserCallbacks(params.callbacks, watches, False, session.clock))
    schedule = Schedule(rate_of(settled(params).learning_rate))
    boost(rows, [cycler], schedule, callbacks, History(Ensemble.of(np.zeros(1))), n_rounds, None)
    return [{name: own[1:] for name, own in watch.scores.items()} for watch in watches]
