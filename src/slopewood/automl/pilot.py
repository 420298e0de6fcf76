"""Pilot fits: short, rough fits to a sample of the rows, which decide how the real fit is made."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import LOCAL
from slopewood._runtime.parallel import ThreadPool
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood.automl.blend import ValidationScorer
from slopewood.automl.candidates import MAX_ENCODINGS
from slopewood.automl.executor import open_executor
from slopewood.backends.cpu.gradients import gradient_pass, new_gradients
from slopewood.boosting.callbacks import Clock, Progress
from slopewood.boosting.constraints import with_target_encoding
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.devices import add_trees
from slopewood.boosting.holdout import Fold
from slopewood.boosting.refit import FoldFitter
from slopewood.boosting.trainer import FitContext, RunSpec
from slopewood.config.resolve import Config
from slopewood.data.table import Table, open_source
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import Ensemble
from slopewood.predict.predictor import Predictor

PILOT_RATE, PILOT_ROUNDS, PILOT_PATIENCE = 0.3, 40, 8
PILOT_RUN = RunSpec(PILOT_ROUNDS, patience=PILOT_PATIENCE, is_general=True, is_trial=True)
_MAX_CELLS = 2_000_000


def take_sample(train: Dataset, seed: int, max_rows: int = 20_000) -> Dataset:
    """Sample rows of positive weight, in whole groups. All workers of a cluster get the same."""
    table, labels, splitter = train.table, train.labels, train.collective_splitter()
    n_columns = table.schema.n_columns if table.sparse is None else table.sparse.nnz / len(labels)
    fraction = min(max_rows, _MAX_CELLS / max(n_columns, 1)) / labels.allreduce_n_active()
    rows = splitter.rows
    keys = labels.comm.ids_of(rows) if labels.group is None else splitter.units[rows]
    return take_rows(train, rows[uniform(draw_key(seed, RandomStream.HOLDOUT, 1), keys) < fraction])


def take_rows(train: Dataset, rows: Array) -> Dataset:
    """Some rows of a training set, in its order. All workers of a cluster get those of all."""
    table, labels, splitter = train.table, train.labels, train.collective_splitter()
    gather, n_rows = labels.comm.allgather_rows(rows)

    def optional(values: Array | None) -> Array | None:
        return None if values is None else gather(values)

    if table.sparse is None:
        stored = [*range(table.schema.n_columns), *table.schema.text_features]
        columns = {j: gather(table.exact_column(j)) for j in stored}
        table = Table.of_columns(table.schema, columns, n_rows)
    else:
        table = Table(open_source(table.sparse[rows]), table.schema, range(table.schema.n_columns))
    sampled = replace(
        splitter,
        comm=LOCAL,
        rows=np.arange(n_rows),
        strata=gather(splitter.strata),
        units=gather(splitter.units),
        n_copies=optional(splitter.n_copies),
        times=optional(splitter.times),
    )
    group = None if labels.group is None else np.unique(sampled.units, return_inverse=True)[1]
    exposure = optional(labels.exposure)
    labels = Labels(gather(labels.y), optional(labels.weight), group, exposure=exposure)
    return Dataset(
        table, labels, optional(train.start_margin), optional(train.offset), None, lambda: sampled
    )


def pilot_context(context: FitContext) -> FitContext:
    """A context whose fits show no progress, keep no checkpoints and always finish."""
    return replace(context, clock=Clock(None), progress=Progress(False), store=None)


def pilot_config(context: FitContext, **settings: object) -> Config:
    """The settings of a pilot fit, which do not depend on the user's."""
    loss = context.loss
    defaults = {
        "learning_rate": PILOT_RATE,
        "max_depth": 5,
        "min_child_weight": 3.0,
        "reg_lambda": 3.0,
        "vector_leaves": loss.n_outputs > 1 and loss.n_outputs == loss.n_targets,
        "target_statistics": loss.n_encodings <= MAX_ENCODINGS,
    }
    return Config.of(**defaults | settings)


def margins_of(
    rows: Dataset,
    trees: Ensemble | Predictor,
    threads: ThreadPool | int | None,
    device: str = "cpu",
) -> Floats:
    """The margins of some rows. `threads` is a running pool, or `n_jobs`."""
    predictor = Predictor(trees) if isinstance(trees, Ensemble) else trees
    margin = rows.starting_margins(predictor.ensemble)
    add_trees(predictor, margin, rows.table, device, threads)
    return margin


def derivatives_at(
    context: FitContext, labels: Labels, margins: Floats, weight: Floats | None
) -> tuple[Floats, Floats]:
    """Each row's gradients and Hessians, times any `weight`."""
    gradients = new_gradients(len(margins), weight, np.array([0, len(labels)]))
    queue = context.thread_pool.queue
    gradient_pass(queue, context.loss, labels, margins, gradients, context.seed)(0)
    return gradients.pairs[:, 0::2], gradients.pairs[:, 1::2]


def pilot_margins(context: FitContext, sample: Dataset, folds: Sequence[Fold]) -> Floats:
    """Each row's margins from the pilot fit that held it out; 0 if it is in no fold."""
    context, config = pilot_context(context), pilot_config(context)
    schema = with_target_encoding(sample.table.schema, config, context.loss.n_encodings)
    fitter = FoldFitter([sample], config, schema, folds)
    margins = np.zeros((context.loss.n_outputs, len(sample.labels)))
    fit = partial(fitter.fit_and_predict, config=config, run=PILOT_RUN)
    with open_executor(context, sample, config, context.thread_pool.size) as executor:
        futures = [executor.submit(partial(fit, index=index)) for index in range(len(folds))]
        trials = [future.result() for future in futures]
    for fold, trial in zip(folds, trials, strict=True):
        margins[:, fold.test] = sample.starting_margins(trial.ensemble)[:, fold.test] + trial.output
    return margins


def pilot_derivatives(
    context: FitContext, sample: Dataset, folds: Sequence[Fold]
) -> tuple[Floats, Floats]:
    """Each row's gradients and Hessians at its `pilot_margins`; 0 if it is in no fold."""
    margins, n_rows = pilot_margins(context, sample, folds), len(sample.labels)
    unscored = np.setdiff1d(np.arange(n_rows), np.concatenate([fold.test for fold in folds]))
    labels = sample.labels.without(unscored)
    return derivatives_at(context, labels, margins, labels.weight)


def loss_of(loss: Loss, labels: Labels, margins: Floats) -> float:
    """The loss's metric, with lower better. A custom loss is measured from margins of 0."""
    return ValidationScorer("auto", loss, labels, np.zeros_like(margins))(margins)
