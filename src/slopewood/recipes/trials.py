"""Fits that are scored on rows they have not seen."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.boosting.callbacks import Scores
from slopewood.data.table import Table, open_source
from slopewood.metrics.catalogue import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LOOKUPS, Schema
from slopewood.params.shared import Params
from slopewood.training.devices import add_trees
from slopewood.training.examples import Examples, with_schema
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
    """The rows under one schema, binned for each fold. A fold of None is the last `eval_set`."""

    def __init__(
        self,
        sets: Sequence[Examples],
        params: Params,
        schema: Schema,
        folds: Sequence[Array | None],
    ) -> None:
        self.schema, self._sets, self._params, self._folds = schema, sets, params, folds
        self._has_lookups = any(own.operation in LOOKUPS for own in schema.derived)
        self._prepared: dict[int | None, tuple[Trainer, list[Examples]]] = {}
        self._scored: dict[int, Table] = {}
        self._lock = threading.RLock()

    def _prepare(self, session: Session, fold: int | None) -> tuple[Trainer, list[Examples]]:
        """Lookups must not learn from held-out rows. Without any, all folds share their bins."""
        held_out = self._folds[fold] if fold is not None and self._has_lookups else None
        key = None if held_out is None else fold
        with self._lock:
            if key not in self._prepared:
                sets = with_schema(self._sets, self.schema, session.loss, session.seed, held_out)
                self._prepared[key] = Trainer(session, sets, self._params), sets
            return self._prepared[key]

    def _fit(self, session: Session, fold: int | None, params: Params, run: Run) -> Fitted:
        with self._lock:
            trainer = self._prepare(session, fold)[0].on(session)
        held_out = None if fold is None else self._folds[fold]
        return trainer.fit(params, replace(run, held_out=held_out, is_general=True))

    def _scored_table(self, session: Session, fold: int) -> Table:
        with self._lock:
            if fold not in self._scored:
                table = self._prepare(session, fold)[1][-1].table
                rows = self._folds[fold]
                if rows is not None:
                    cells = _cells(table, rows)
                    table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
                self._scored[fold] = table
            return self._scored[fold]

    def learned(self, session: Session) -> Schema:
        """The schema, with its lookups learned from all rows."""
        return self._prepare(session, None)[1][0].table.schema

    def scout(self, session: Session, params: Params, run: Run) -> Ensemble:
        """A fit to the first fold."""
        return self._fit(session, 0, params, run).ensemble

    def attempt(self, session: Session, fold: int, params: Params, run: Run) -> Part:
        """A fit to one fold, and its output for the scored rows."""
        fitted, table = self._fit(session, fold, params, run), self._scored_table(session, fold)
        output = np.zeros((session.loss.n_outputs, table.n_rows))
        add_trees(params, fitted.ensemble, output, table, session.team)
        return Part(fitted.ensemble, output, fitted.scores)

    def refit(self, session: Session, params: Params, n_rounds: int) -> Ensemble:
        """A fit to all rows."""
        return self._fit(session, None, params, Run(n_rounds)).ensemble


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
        folds: Sequence[Array | None],
        baselines: Sequence[Floats],
    ) -> None:
        scored, starts = sets[-1], []
        listed = [np.arange(len(scored.truth)) if rows is None else rows for rows in folds]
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
        if self.name != "loss-change":
            return self.sign * self._score(self._start + output)
        score = bind_metrics(self._metric, self._loss, self._truth)[-1].score
        path = np.linspace(0, 1, _PATH_STEPS + 1)
        return [score(self._start + share * output) for share in path][-1]
