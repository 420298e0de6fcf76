"""Early stopping on a holdout, and the refit to all rows with the rounds that it finds.

`FoldFitter` is the only place that fits without some rows, so only it must keep target encodings
from learning from them. `fit_single` is a fit of one model, with or without early stopping.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.parallel import ThreadPool, count_threads
from slopewood.boosting.callbacks import Clock, Progress
from slopewood.boosting.checkpoint import Folder, Store
from slopewood.boosting.constraints import with_dropped_encodings, with_target_encoding
from slopewood.boosting.dataset import Dataset, with_schema
from slopewood.boosting.devices import add_trees
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.boosting.holdout import MIN_HELD_OUT, Fold
from slopewood.boosting.trainer import FitContext, FitResult, RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LEARNED_LOOKUPS, Schema
from slopewood.predict.predictor import Predictor

_MAX_AUTO_ROUNDS = 3000
_PATIENCE = 50
_TRIAL_TIME_SHARE = 0.45  # of a time limit; the refit has more rows, and gets the rest
_ROUNDS_WITHOUT_HOLDOUT = 100
_MIN_THREADED_CELLS = 10_000


@contextmanager
def open_context(
    train: Dataset, loss: Loss, config: Config, store: Store | None = None
) -> Iterator[FitContext]:
    """Start the threads, clock and progress bar for some fits. Success deletes the checkpoints."""
    n_cells = train.table.n_rows * train.table.schema.n_columns
    # Each thread adds about the same overhead, so the best number grows like the square root of
    # the work. Rows are divided into a power of two of blocks.
    n_useful = 2 ** int(math.log2(math.isqrt(n_cells // _MIN_THREADED_CELLS) + 1))
    thread_pool = ThreadPool(min(count_threads(config.n_jobs), n_useful))
    if config.checkpoint is not None:
        store = store or Folder(Path(config.checkpoint))
    with thread_pool, closing(Progress(config.verbose)) as bar:
        clock = Clock(config.time_limit, train.labels.comm)
        yield FitContext(thread_pool, loss, config.draw_seed(), clock, bar, store)
    if store:
        store.clear()


def blended(ensembles: Sequence[Ensemble], weights: Floats, scale: float) -> Ensemble:
    """The weighted mean of some ensembles, with the trees' outputs multiplied by `scale`.

    Their rounds are interleaved, so that the first rounds of the blend are a blend too.
    """
    n_rounds = max(ensemble.n_rounds for ensemble in ensembles)
    parts, rounds = [], []
    for ensemble, weight in zip(ensembles, weights, strict=True):
        parts.append(replace(ensemble.scaled(scale * weight), baseline=weight * ensemble.baseline))
        stretched = np.arange(ensemble.n_rounds) * n_rounds // max(ensemble.n_rounds, 1)
        rounds.append(stretched.repeat(np.diff(ensemble.round_starts)))
    by_tree = np.concatenate(rounds)
    order = np.argsort(by_tree, kind="stable")
    return reduce(Ensemble.followed_by, parts).regrouped(order, by_tree[order])


@dataclass(frozen=True)
class FoldResult:
    """A fit without one fold."""

    ensemble: Ensemble
    output: Floats  # what the trees add to the margins of the fold's validation rows
    scores: list[EvalHistory]


class FoldFitter:
    """Fits models to one schema's features: without each fold, and then to all rows.

    A fold of None scores the last `eval_set`, and holds out nothing.
    """

    def __init__(
        self,
        sets: Sequence[Dataset],
        config: Config,
        schema: Schema,
        folds: Sequence[Fold | None],
    ) -> None:
        self.schema, self.folds, self._sets, self._config = schema, folds, sets, config
        self._has_lookups = any(d.operation in LEARNED_LOOKUPS for d in schema.derived)
        self._prepared: dict[int | None, tuple[Trainer, list[Dataset]]] = {}
        self._scored: dict[int, Table] = {}
        self._lock = threading.RLock()

    def _prepare(self, context: FitContext, index: int | None) -> tuple[Trainer, list[Dataset]]:
        """A fold's trainer and datasets, with lookups that have not seen its held-out rows.

        If there are no lookups, all random folds share one trainer, and so bin the table once.
        """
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
                self._prepared[index] = Trainer(context, sets, self._config), sets
            return self._prepared[index]

    def trainer(self, context: FitContext, index: int | None) -> Trainer:
        """A fold's trainer. The first call bins the tables, on the context's threads."""
        with self._lock:
            return self._prepare(context, index)[0].on(context)

    def fit(
        self, context: FitContext, index: int | None, config: Config, run: RunSpec
    ) -> FitResult:
        """Fit without the fold at `index`, or to all rows if that is None."""
        fold = None if index is None else self.folds[index]
        run = replace(run, held_out=fold and fold.test, fold=index if fold else None)
        return self.trainer(context, index).fit(config, run)

    def _scored_table(self, context: FitContext, index: int) -> Table:
        with self._lock:
            if index not in self._scored:
                table = self._prepare(context, index)[1][-1].table
                if (fold := self.folds[index]) is not None:
                    cells = _cells(table, fold.test)
                    table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
                self._scored[index] = table
            return self._scored[index]

    def learned_schema(self, context: FitContext) -> Schema:
        """The schema, with its lookups learned from all rows."""
        return self._prepare(context, None)[1][0].table.schema

    def output(self, context: FitContext, index: int, ensemble: Ensemble) -> Floats:
        """What some trees add to the margins of a fold's validation rows."""
        table = self._scored_table(context, index)
        output = np.zeros((context.loss.n_outputs, table.n_rows))
        add_trees(Predictor(ensemble), output, table, self._config.device, context.thread_pool)
        return output

    def fit_and_predict(
        self, context: FitContext, index: int, config: Config, run: RunSpec
    ) -> FoldResult:
        """Fit without one fold, and predict that fold."""
        fitted = self.fit(context, index, config, run)
        return FoldResult(
            fitted.ensemble, self.output(context, index, fitted.ensemble), fitted.scores
        )

    def refit(
        self, context: FitContext, config: Config, run: RunSpec | None, trials: Sequence[Ensemble]
    ) -> Ensemble:
        """Fit to all rows if `run` is given and there is time; otherwise average the trials."""
        if run and self.folds[0] is not None and context.clock.allreduce_used() < 1:
            final = self.fit(context, None, config, run).ensemble
            if final.n_rounds == run.n_rounds:
                return final
        weights = np.full(len(trials), 1 / len(trials))
        return trials[0] if len(trials) == 1 else blended(trials, weights, 1.0)


def choose_folds(
    sets: Sequence[Dataset], n_folds: int, fraction: float, seed: int
) -> Sequence[Fold | None]:
    """The folds to validate on: the last `eval_set`, or holdouts. Too few rows give no folds."""
    if len(sets) > 1:
        return [None]
    folds = sets[0].collective_splitter().folds(n_folds, fraction, seed)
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


def refresh(
    context: FitContext, sets: Sequence[Dataset], config: Config, old: Ensemble
) -> FitResult:
    """Fit new leaves to an ensemble's splits."""
    # Neither a callback nor the clock may end this fit, as that would lose trees.
    config, context = config.with_settings(callbacks=None), replace(context, clock=Clock(None))
    sets = with_schema(sets, sets[0].table.schema, context.loss, context.seed)
    return Trainer(context, sets, config).fit(config, RunSpec(old.n_rounds, refreshed=old))


def stop_and_refit(
    context: FitContext, fitter: FoldFitter, config: Config, run: RunSpec
) -> tuple[FitResult, Ensemble]:
    """Stop early on the first fold, and refit that many rounds. Also return the trial's trees."""
    context.clock.share = 1.0 if fitter.folds[0] is None else _TRIAL_TIME_SHARE
    trial = fitter.fit(context, 0, config, run)
    context.clock.share = 1.0
    final = fitter.refit(context, config, RunSpec(trial.ensemble.n_rounds), [trial.ensemble])
    return FitResult(fitter.learned_schema(context), final, trial.scores), trial.ensemble


def fit_single(
    context: FitContext, sets: Sequence[Dataset], config: Config, earlier: Ensemble | None
) -> FitResult:
    """Fit one model to the first dataset, and score it on the others."""
    loss, schema = context.loss, sets[0].table.schema
    if config.is_automatic:
        n_rounds = _MAX_AUTO_ROUNDS + (earlier.n_rounds if earlier else 0)
        run = RunSpec(n_rounds, earlier, config.early_stopping_rounds or _PATIENCE)
    else:
        run = RunSpec(int(config.n_estimators), earlier, config.early_stopping_rounds)
    add_encodings = with_target_encoding if earlier is None else with_dropped_encodings
    schema = add_encodings(schema, config, loss.n_encodings)
    if run.patience and len(sets) == 1:
        if earlier:
            raise ParameterError.of(
                "{warm_start} with early stopping needs an {eval_set}, as the fitted trees have "
                "seen every training row. Pass one, or set {n_estimators} to an integer."
            )
        fraction = config.holdout_fraction()
        if folds := choose_folds(sets, 1, fraction, context.seed):
            return stop_and_refit(context, FoldFitter(sets, config, schema, folds), config, run)[0]
        if config.early_stopping_rounds:
            raise ParameterError.of(
                "{early_stopping_rounds} needs {} held-out rows, but {validation_fraction:{}} "
                "gives fewer.",
                MIN_HELD_OUT,
                fraction,
            )
        run = RunSpec(_ROUNDS_WITHOUT_HOLDOUT)
    prepared = with_schema(sets, schema, loss, context.seed, None, earlier is not None)
    return Trainer(context, prepared, config).fit(config, run)
