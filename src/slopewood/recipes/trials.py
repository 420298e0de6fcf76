"""Fits that are scored on rows they have not seen."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.boosting.callbacks import Scores
from slopewood.data.table import Table, open_source
from slopewood.metrics.catalogue import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LOOKUPS, Schema
from slopewood.params.shared import Params
from slopewood.predict.predictor import Predictor
from slopewood.training.examples import Examples, with_schema
from slopewood.training.trainer import Run, Session, Trainer

_PATH_STEPS = 4
_TOLERANCE = 1e-3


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


class Bench:
    """The rows under one schema, binned for each fold. A fold of None is the last `eval_set`."""

    def __init__(
        self,
        session: Session,
        sets: Sequence[Examples],
        params: Params,
        schema: Schema,
        folds: Sequence[Array | None],
    ) -> None:
        self.schema, self._session, self._sets, self._params = schema, session, sets, params
        self._folds, self._has_lookups = folds, any(d.operation in LOOKUPS for d in schema.derived)
        self._prepared: dict[int | None, tuple[Trainer, list[Examples]]] = {}
        self._scored: dict[int, Table] = {}

    def _prepare(self, fold: int | None) -> tuple[Trainer, list[Examples]]:
        """Lookups must not learn from held-out rows. Without any, all folds share their bins."""
        held_out = self._folds[fold] if fold is not None and self._has_lookups else None
        key = None if held_out is None else fold
        if key not in self._prepared:
            loss, seed = self._session.loss, self._session.seed
            sets = with_schema(self._sets, self.schema, loss, seed, held_out)
            self._prepared[key] = Trainer(self._session, sets, self._params), sets
        return self._prepared[key]

    @property
    def whole(self) -> Trainer:
        """For fits to all rows."""
        return self._prepare(None)[0]

    @property
    def learned(self) -> Schema:
        """The schema, with its lookups learned from all rows."""
        return self._prepare(None)[1][0].table.schema

    def _scored_table(self, fold: int) -> Table:
        if fold not in self._scored:
            sets, rows = self._prepare(fold)[1], self._folds[fold]
            table = sets[-1].table
            if rows is not None:
                cells = _cells(table, rows)
                table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
            self._scored[fold] = table
        return self._scored[fold]

    def scout(self, params: Params, n_rounds: int, patience: int) -> Ensemble:
        """A fit to the first fold alone."""
        run = Run(n_rounds, None, patience, self._folds[0], is_general=True, label="Scouting")
        return self._prepare(0)[0].fit(params, run).ensemble

    def attempt(self, params: Params, n_rounds: int, patience: int, label: str) -> Trial:
        """Fit to each fold."""
        tolerance = 0.0 if params.early_stopping_rounds else _TOLERANCE
        fits, outputs, team = [], [], self._session.team
        for fold, held_out in enumerate(self._folds):
            run = Run(
                n_rounds,
                None,
                patience,
                held_out,
                tolerance=tolerance,
                is_general=True,
                label=label,
            )
            fits.append(self._prepare(fold)[0].fit(params, run))
            table = self._scored_table(fold)
            outputs.append(np.zeros((self._session.loss.n_outputs, table.n_rows)))
            Predictor(fits[-1].ensemble).add_with(team.board, team.size, outputs[-1], table)
        return Trial([fit.ensemble for fit in fits], np.hstack(outputs), fits[0].scores)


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
        return len(self._truth)

    def __call__(self, output: Floats) -> float:
        """Lower is better."""
        if self.name != "loss-change":
            return self.sign * self._score(self._start + output)
        score = bind_metrics(self._metric, self._loss, self._truth)[-1].score
        path = np.linspace(0, 1, _PATH_STEPS + 1)
        return [score(self._start + share * output) for share in path][-1]
