"""Fits that are scored on rows they have not seen."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from slopewood.arrays import Array, Floats, Ints
from slopewood.boosting.callbacks import Scores
from slopewood.data.table import Table, open_source
from slopewood.metrics.catalogue import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import STATISTICS, Schema
from slopewood.params.shared import Params
from slopewood.recipes.blend import blended
from slopewood.training.devices import add_trees
from slopewood.training.examples import Examples, with_schema
from slopewood.training.splitter import MIN_HELD_OUT, Fold
from slopewood.training.trainer import Fitted, Run, Session, Trainer

_PATH_STEPS = 4


@dataclass(frozen=True)
class Trial:
    """One kind of fit, stopped early on each fold."""

    ensembles: list[Ensemble]
    output: Floats  # what the trees add to the margins of all folds' scored rows
    scores: list[Scores]  # of the first fold

    @property
    def n_rounds(self) -> float:
        """The mean of the folds' best rounds."""
        return float(np.mean([ensemble.n_rounds for ensemble in self.ensembles]))


@dataclass(frozen=True)
class Part:
    """The same for one fold."""

    ensemble: Ensemble
    output: Floats
    scores: list[Scores]


def joined(parts: Sequence[Future[Part]]) -> Trial:
    """Wait for all folds."""
    done = [part.result() for part in parts]
    output = np.hstack([own.output for own in done])
    return Trial([own.ensemble for own in done], output, done[0].scores)


class Bench:
    """Fits to one schema's features: on each fold, and then on all rows.

    A fold of None scores the last `eval_set`, and holds out nothing.
    """

    def __init__(
        self,
        sets: Sequence[Examples],
        params: Params,
        schema: Schema,
        folds: Sequence[Fold | None],
    ) -> None:
        self.schema, self.folds, self._sets, self._params = schema, folds, sets, params
        self._has_lookups = any(own.operation in STATISTICS for own in schema.derived)
        self._prepared: dict[int | None, tuple[Trainer, list[Examples]]] = {}
        self._scored: dict[int, Table] = {}
        self._lock = threading.RLock()

    def _prepare(self, session: Session, index: int | None) -> tuple[Trainer, list[Examples]]:
        """Lookups must not learn from held-out rows. Without any, random folds share their bins."""
        fold = None if index is None else self.folds[index]
        has_later_rows = fold is not None and fold.later is not None
        if fold is None or not (self._has_lookups or has_later_rows):
            fold = index = None
        with self._lock:
            if index not in self._prepared:
                train, *others = self._sets
                if fold and fold.later is not None:
                    train = replace(train, truth=train.truth.without(fold.later))
                held_out = fold and fold.test
                sets = with_schema(
                    [train, *others], self.schema, session.loss, session.seed, held_out
                )
                self._prepared[index] = Trainer(session, sets, self._params), sets
            return self._prepared[index]

    def fit(self, session: Session, index: int | None, params: Params, run: Run) -> Fitted:
        """A fit without one fold, or with None to all rows."""
        with self._lock:
            trainer = self._prepare(session, index)[0].on(session)
        fold = None if index is None else self.folds[index]
        return trainer.fit(params, replace(run, held_out=fold and fold.test))

    def _scored_table(self, session: Session, index: int) -> Table:
        with self._lock:
            if index not in self._scored:
                table = self._prepare(session, index)[1][-1].table
                if (fold := self.folds[index]) is not None:
                    cells = _cells(table, fold.test)
                    table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
                self._scored[index] = table
            return self._scored[index]

    def learned(self, session: Session) -> Schema:
        """The schema, with its lookups learned from all rows."""
        return self._prepare(session, None)[1][0].table.schema

    def output(self, session: Session, index: int, ensemble: Ensemble) -> Floats:
        """What some trees add to the margins of a fold's scored rows."""
        table = self._scored_table(session, index)
        output = np.zeros((session.loss.n_outputs, table.n_rows))
        add_trees(self._params, ensemble, output, table, session.team)
        return output

    def attempt(self, session: Session, index: int, params: Params, run: Run) -> Part:
        """A fit to one fold, and its output for the scored rows."""
        fitted = self.fit(session, index, params, run)
        return Part(fitted.ensemble, self.output(session, index, fitted.ensemble), fitted.scores)

    def refit(
        self, session: Session, params: Params, run: Run | None, trials: Sequence[Ensemble]
    ) -> Ensemble:
        """A fit to all rows, if one is asked for and can be finished; else the trials' mean."""
        if run and self.folds[0] is not None and session.clock.used < 1:
            final = self.fit(session, None, params, run).ensemble
            if final.n_rounds == run.n_rounds:
                return final
        shares = np.full(len(trials), 1 / len(trials))
        return trials[0] if len(trials) == 1 else blended(trials, shares, 1.0)


def choose_folds(
    sets: Sequence[Examples], n_folds: int, fraction: float, seed: int
) -> Sequence[Fold | None]:
    """What a `Bench` scores: the last `eval_set`, or holdouts. None at all if rows are too few."""
    if len(sets) > 1:
        return [None]
    folds = sets[0].splitter.folds(n_folds, fraction, seed)
    n_held = sets[0].truth.shard.sum(sum(len(fold.test) for fold in folds))
    return folds if n_held >= MIN_HELD_OUT else []


def scored_rows(sets: Sequence[Examples], fold: Fold | None) -> Ints:
    """Which rows of the last set a fold scores."""
    return np.arange(len(sets[-1].truth)) if fold is None else fold.test


def _cells(table: Table, rows: Array) -> Array:
    if table.sparse is not None:
        return table.sparse[rows]
    if table.array is not None:
        return table.array[rows]
    return np.stack([table.column(j)[rows] for j in range(table.schema.n_inputs)]).T


class Judge:
    """Scores what trees add to the margins of the scored rows, by the metric that decides."""

    def __init__(
        self,
        session: Session,
        sets: Sequence[Examples],
        metric: object,
        folds: Sequence[Fold | None],
        baselines: Sequence[Floats],
    ) -> None:
        scored, starts = sets[-1], []
        listed = [scored_rows(sets, fold) for fold in folds]
        for rows, baseline in zip(listed, baselines, strict=True):
            given = len(scored.truth), scored.start_margin, scored.offset
            starts.append(Ensemble.of(baseline).starting_margins(*given)[:, rows])
        self._start, self._truth = np.hstack(starts), scored.truth.take(np.concatenate(listed))
        self._metric, self._loss = metric, session.loss
        self.name, self.sign, self._score = bind_metrics(metric, self._loss, self._truth)[-1]

    def __len__(self) -> int:
        return self._truth.shard.sum(len(self._truth))

    def __call__(self, output: Floats) -> float:
        """Lower is better."""
        if self.name == "loss-change":  # which keeps the margins that it last saw
            self._score = bind_metrics(self._metric, self._loss, self._truth)[-1].score
        return self.sign * score_from(self.name, self._score, self._start, output)


def score_from(name: str, score: Callable[[Floats], float], start: Floats, output: Floats) -> float:
    """The score of `start + output`. A custom loss has none, so its change is summed on the way."""
    path = np.linspace(0, 1, _PATH_STEPS + 1) if name == "loss-change" else [1.0]
    return [score(start + share * output) for share in path][-1]
