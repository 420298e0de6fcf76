"""One fit with the user's settings, after a search for the number of rounds if they ask for it.

Fits that are scored on rows they have not seen.

One ensemble from several, with weights that held-out rows choose.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.parallel import ThreadPool, count_threads
from slopewood.boosting.callbacks import Clock, EvalHistory, Progress
from slopewood.boosting.checkpoint import Folder, Store
from slopewood.boosting.constraints import with_dropped_encodings, with_target_encoding
from slopewood.boosting.dataset import Dataset, with_schema
from slopewood.boosting.devices import add_trees
from slopewood.boosting.holdout import MIN_HELD_OUT, Fold, validation_fraction
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec, Trainer
from slopewood.boosting.tree_params import seed_of
from slopewood.config.parameters import Params
from slopewood.data.table import Table, open_source
from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
from slopewood.metrics.registry import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LEARNED_LOOKUPS, Schema

Objective = Callable[[Floats], float]  # from what trees add to the margins; lower is better
_STEPS = 6
_SCALES = np.arange(0.8, 1.41, 0.05)


def choose_weights(outputs: Sequence[Floats], objective: Objective) -> Floats:
    """Add the member that helps the mean most, again and again (Caruana et al., 2004)."""
    counts, total = np.zeros(len(outputs)), np.zeros_like(outputs[0])
    for size in range(1, _STEPS + 1 if len(outputs) > 1 else 2):
        best = int(np.argmin([objective((total + own) / size) for own in outputs]))
        counts[best] += 1
        total += outputs[best]
    return counts / counts.sum()


def choose_scale(output: Floats, objective: Objective) -> float:
    """The factor on the trees that calibrates probabilities: 1 over the temperature."""
    scales = sorted(_SCALES.round(2).tolist(), key=lambda scale: abs(scale - 1))
    return min(scales, key=lambda scale: objective(scale * output))


def blended(members: Sequence[Ensemble], weights: Floats, scale: float) -> Ensemble:
    """The weighted mean, in which all members advance in step, so that any stage is a model."""
    n_rounds = max(member.n_rounds for member in members)
    parts, rounds = [], []
    for member, weight in zip(members, weights, strict=True):
        parts.append(replace(member.scaled(scale * weight), baseline=weight * member.baseline))
        own = np.arange(member.n_rounds) * n_rounds // max(member.n_rounds, 1)
        rounds.append(own.repeat(np.diff(member.round_starts)))
    labels = np.concatenate(rounds)
    order = np.argsort(labels, kind="stable")
    return reduce(Ensemble.followed_by, parts).regrouped(order, labels[order])


_PATH_STEPS = 4


@dataclass(frozen=True)
class Trial:
    """One kind of fit, stopped early on each fold."""

    ensembles: list[Ensemble]
    output: Floats  # what the trees add to the margins of all folds' scored rows
    scores: list[EvalHistory]  # of the first fold

    @property
    def n_rounds(self) -> float:
        """The mean of the folds' best rounds."""
        return float(np.mean([ensemble.n_rounds for ensemble in self.ensembles]))


@dataclass(frozen=True)
class FoldResult:
    """The same for one fold."""

    ensemble: Ensemble
    output: Floats
    scores: list[EvalHistory]


def joined(parts: Sequence[Future[FoldResult]]) -> Trial:
    """Wait for all folds."""
    done = [part.result() for part in parts]
    output = np.hstack([own.output for own in done])
    return Trial([own.ensemble for own in done], output, done[0].scores)


class FoldFitter:
    """Fits to one schema's features: on each fold, and then on all rows.

    A fold of None scores the last `eval_set`, and holds out nothing.
    """

    def __init__(
        self,
        sets: Sequence[Dataset],
        params: Params,
        schema: Schema,
        folds: Sequence[Fold | None],
    ) -> None:
        self.schema, self.folds, self._sets, self._params = schema, folds, sets, params
        self._has_lookups = any(own.operation in LEARNED_LOOKUPS for own in schema.derived)
        self._prepared: dict[int | None, tuple[Trainer, list[Dataset]]] = {}
        self._scored: dict[int, Table] = {}
        self._lock = threading.RLock()

    def _prepare(self, context: FitContext, index: int | None) -> tuple[Trainer, list[Dataset]]:
        """Lookups must not learn from held-out rows. Without any, random folds share their bins."""
        fold = None if index is None else self.folds[index]
        has_later_rows = fold is not None and fold.later is not None
        if fold is None or not (self._has_lookups or has_later_rows):
            fold = index = None
        with self._lock:
            if index not in self._prepared:
                train, *others = self._sets
                if fold and fold.later is not None:
                    train = replace(train, labels=train.labels.without(fold.later))
                held_out = fold and fold.test
                sets = with_schema(
                    [train, *others], self.schema, context.loss, context.seed, held_out
                )
                self._prepared[index] = Trainer(context, sets, self._params), sets
            return self._prepared[index]

    def fit(
        self, context: FitContext, index: int | None, params: Params, run: RunSpec
    ) -> FitResult:
        """A fit without one fold, or with None to all rows."""
        with self._lock:
            trainer = self._prepare(context, index)[0].on(context)
        fold = None if index is None else self.folds[index]
        return trainer.fit(params, replace(run, held_out=fold and fold.test))

    def _scored_table(self, context: FitContext, index: int) -> Table:
        with self._lock:
            if index not in self._scored:
                table = self._prepare(context, index)[1][-1].table
                if (fold := self.folds[index]) is not None:
                    cells = _cells(table, fold.test)
                    table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
                self._scored[index] = table
            return self._scored[index]

    def learned(self, context: FitContext) -> Schema:
        """The schema, with its lookups learned from all rows."""
        return self._prepare(context, None)[1][0].table.schema

    def output(self, context: FitContext, index: int, ensemble: Ensemble) -> Floats:
        """What some trees add to the margins of a fold's scored rows."""
        table = self._scored_table(context, index)
        output = np.zeros((context.loss.n_outputs, table.n_rows))
        add_trees(self._params, ensemble, output, table, context.thread_pool)
        return output

    def attempt(self, context: FitContext, index: int, params: Params, run: RunSpec) -> FoldResult:
        """A fit to one fold, and its output for the scored rows."""
        fitted = self.fit(context, index, params, run)
        return FoldResult(
            fitted.ensemble, self.output(context, index, fitted.ensemble), fitted.scores
        )

    def refit(
        self, context: FitContext, params: Params, run: RunSpec | None, trials: Sequence[Ensemble]
    ) -> Ensemble:
        """A fit to all rows, if one is asked for and can be finished; else the trials' mean."""
        if run and self.folds[0] is not None and context.clock.used < 1:
            final = self.fit(context, None, params, run).ensemble
            if final.n_rounds == run.n_rounds:
                return final
        shares = np.full(len(trials), 1 / len(trials))
        return trials[0] if len(trials) == 1 else blended(trials, shares, 1.0)


def choose_folds(
    sets: Sequence[Dataset], n_folds: int, fraction: float, seed: int
) -> Sequence[Fold | None]:
    """The folds to score: the last `eval_set`, or holdouts. None at all if rows are too few."""
    if len(sets) > 1:
        return [None]
    folds = sets[0].splitter.folds(n_folds, fraction, seed)
    n_held = sets[0].labels.comm.allreduce_sum(sum(len(fold.test) for fold in folds))
    return folds if n_held >= MIN_HELD_OUT else []


def scored_rows(sets: Sequence[Dataset], fold: Fold | None) -> Ints:
    """Which rows of the last set a fold scores."""
    return np.arange(len(sets[-1].labels)) if fold is None else fold.test


def _cells(table: Table, rows: Array) -> Array:
    if table.sparse is not None:
        return table.sparse[rows]
    if table.array is not None:
        return table.array[rows]
    return np.stack([table.column(j)[rows] for j in range(table.schema.n_inputs)]).T


class ValidationScorer:
    """Scores what trees add to the margins of the scored rows, by the metric that decides."""

    def __init__(
        self,
        context: FitContext,
        sets: Sequence[Dataset],
        metric: object,
        folds: Sequence[Fold | None],
        baselines: Sequence[Floats],
    ) -> None:
        scored, starts = sets[-1], []
        listed = [scored_rows(sets, fold) for fold in folds]
        for rows, baseline in zip(listed, baselines, strict=True):
            given = len(scored.labels), scored.start_margin, scored.offset
            starts.append(Ensemble.of(baseline).starting_margins(*given)[:, rows])
        self._start, self._labels = np.hstack(starts), scored.labels.take(np.concatenate(listed))
        self._metric, self._loss = metric, context.loss
        self.name, self.sign, self._score = bind_metrics(metric, self._loss, self._labels)[-1]

    def __len__(self) -> int:
        return self._labels.comm.allreduce_sum(len(self._labels))

    def __call__(self, output: Floats) -> float:
        """Lower is better."""
        if self.name == "loss-change":  # which keeps the margins that it last saw
            self._score = bind_metrics(self._metric, self._loss, self._labels)[-1].score
        return self.sign * score_from(self.name, self._score, self._start, output)


def score_from(name: str, score: Callable[[Floats], float], start: Floats, output: Floats) -> float:
    """The score of `start + output`. A custom loss has none, so its change is summed on the way."""
    path = np.linspace(0, 1, _PATH_STEPS + 1) if name == "loss-change" else [1.0]
    return [score(start + share * output) for share in path][-1]


_MAX_AUTO_ROUNDS = 3000
_PATIENCE = 50
_TRIAL_TIME_SHARE = 0.45
_ROUNDS_WITHOUT_HOLDOUT = 100
_CELLS_PER_THREAD = 10_000


@contextmanager
def open_context(
    train: Dataset, loss: Loss, params: Params, store: Store | None = None
) -> Iterator[FitContext]:
    """Threads for the fits inside; their checkpoints are deleted if all succeed."""
    n_cells = train.table.n_rows * train.table.schema.n_columns
    thread_pool = ThreadPool(min(count_threads(params.n_jobs), n_cells // _CELLS_PER_THREAD + 1))
    if params.checkpoint is not None:
        store = store or Folder(Path(params.checkpoint))
    with thread_pool, closing(Progress(params.verbose)) as bar:
        clock = Clock(params.time_limit, train.labels.comm)
        yield FitContext(thread_pool, loss, seed_of(params.random_state), clock, bar, store)
    if store:
        store.clear()


def refresh(
    context: FitContext, sets: Sequence[Dataset], params: Params, old: Ensemble
) -> FitResult:
    """New leaves on an ensemble's trees."""
    params = copy(params)
    params.callbacks, context = None, replace(context, clock=Clock(None))  # a stop would lose trees
    sets = with_schema(sets, sets[0].table.schema, context.loss, context.seed)
    return Trainer(context, sets, params).fit(params, RunSpec(old.n_rounds, refreshed=old))


def stop_and_refit(
    context: FitContext, fitter: FoldFitter, params: Params, run: RunSpec
) -> tuple[FitResult, Ensemble]:
    """Stop early on the bench's fold, and refit that many rounds. Also gives the trial's trees."""
    context.clock.share = 1.0 if fitter.folds[0] is None else _TRIAL_TIME_SHARE
    trial = fitter.fit(context, 0, params, run)
    context.clock.share = 1.0
    final = fitter.refit(context, params, RunSpec(trial.ensemble.n_rounds), [trial.ensemble])
    return FitResult(fitter.learned(context), final, trial.scores), trial.ensemble


def fit_single(
    context: FitContext, sets: Sequence[Dataset], params: Params, earlier: Ensemble | None
) -> FitResult:
    """Fit to the first set of examples, and score the others."""
    loss, schema = context.loss, sets[0].table.schema
    if isinstance(params.n_estimators, str):
        n_rounds = _MAX_AUTO_ROUNDS + (earlier.n_rounds if earlier else 0)
        run = RunSpec(n_rounds, earlier, params.early_stopping_rounds or _PATIENCE)
    else:
        run = RunSpec(int(params.n_estimators), earlier, params.early_stopping_rounds)
    add_statistics = with_target_encoding if earlier is None else with_dropped_encodings
    schema = add_statistics(schema, params, loss.n_encodings)
    if run.patience and len(sets) == 1:
        if earlier:
            raise ParameterError(
                "warm_start with early stopping needs an eval_set, as the fitted trees have seen "
                "every training row. Pass one, or set n_estimators to an integer."
            )
        fraction = validation_fraction(params)
        if folds := choose_folds(sets, 1, fraction, context.seed):
            return stop_and_refit(context, FoldFitter(sets, params, schema, folds), params, run)[0]
        if params.early_stopping_rounds:
            raise ParameterError(
                f"early_stopping_rounds needs {MIN_HELD_OUT} held-out rows, but "
                f"validation_fraction={fraction} gives fewer."
            )
        run = RunSpec(_ROUNDS_WITHOUT_HOLDOUT)
    derived = with_schema(sets, schema, loss, context.seed, None, earlier is not None)
    return Trainer(context, derived, params).fit(params, run)
