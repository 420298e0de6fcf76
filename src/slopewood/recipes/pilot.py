"""Pilot fits: short, rough fits to a sample of the rows, which settle how the real fit is made."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.boosting.callbacks import Clock, Progress
from slopewood.data.table import Table, open_source
from slopewood.losses.base import Loss, Truth
from slopewood.metrics.catalogue import bind_metrics
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.recipes.trials import Bench, score_from
from slopewood.rng import Stream, draw_key, uniform
from slopewood.shards import WHOLE
from slopewood.training.columns import with_statistics
from slopewood.training.examples import Examples
from slopewood.training.splitter import Fold
from slopewood.training.trainer import Run, Session

_MAX_CELLS = 2_000_000
_MAX_STATISTICS = 10
PILOT_RUN = Run(40, patience=8, is_general=True)


def take_sample(train: Examples, seed: int, max_rows: int = 20_000) -> Examples:
    """Random rows of positive weight, and whole groups. Every shard gets the same ones."""
    table, truth, splitter, shard = train.table, train.truth, train.splitter, train.truth.shard
    n_columns = table.schema.n_columns if table.sparse is None else table.sparse.nnz / len(truth)
    share = min(max_rows, _MAX_CELLS / max(n_columns, 1)) / truth.n_counted
    rows = splitter.rows
    labels = shard.number(rows) if truth.group is None else splitter.units[rows]
    rows = rows[uniform(draw_key(seed, Stream.HOLDOUT, 1), labels) < share]
    order = np.argsort(shard.joined(shard.number(rows)))

    def gather(values: Array) -> Array:
        return shard.joined(values[..., rows]).take(order, axis=-1)

    def optional(values: Array | None) -> Array | None:
        return None if values is None else gather(values)

    if table.sparse is None:
        columns = {j: gather(table.exact_column(j)) for j in range(table.schema.n_columns)}
        table = Table.of_columns(table.schema, columns, len(order))
    else:
        table = Table(open_source(table.sparse[rows]), table.schema, range(table.schema.n_columns))
    sampled = replace(
        splitter,
        shard=WHOLE,
        rows=np.arange(len(order)),
        strata=gather(splitter.strata),
        units=gather(splitter.units),
        n_copies=optional(splitter.n_copies),
        times=optional(splitter.times),
    )
    group = None if truth.group is None else np.unique(sampled.units, return_inverse=True)[1]
    truth = Truth(gather(truth.y), optional(truth.weight), group)
    return Examples(
        table, truth, optional(train.start_margin), optional(train.offset), None, lambda: sampled
    )


def pilot_session(session: Session) -> Session:
    """A session whose fits show no progress, keep no checkpoints and always finish."""
    return replace(session, clock=Clock(None), progress=Progress(False), store=None)


def pilot_params(session: Session, **settings: object) -> Params:
    """The settings of a pilot fit, which do not depend on the user's."""
    loss = session.loss
    usual = {
        "learning_rate": 0.3,
        "max_depth": 5,
        "min_child_weight": 3.0,
        "reg_lambda": 3.0,
        "vector_leaves": loss.n_outputs > 1 and loss.n_outputs == loss.n_targets,
        "target_statistics": loss.n_statistics <= _MAX_STATISTICS,
    }
    return settled(Params(), **usual | settings)


def pilot_margins(session: Session, sample: Examples, folds: Sequence[Fold]) -> Floats:
    """Each row's margins from the pilot fit that did without it; 0 if it is in no fold."""
    session, params = pilot_session(session), pilot_params(session)
    schema = with_statistics(sample.table.schema, params, session.loss.n_statistics)
    bench = Bench([sample], params, schema, folds)
    margins = np.zeros((session.loss.n_outputs, len(sample.truth)))
    for index, fold in enumerate(folds):
        part = bench.attempt(session, index, params, PILOT_RUN)
        start = part.ensemble.starting_margins(
            len(sample.truth), sample.start_margin, sample.offset
        )
        margins[:, fold.test] = start[:, fold.test] + part.output
    return margins


def loss_of(loss: Loss, truth: Truth, margins: Floats) -> float:
    """The loss's own metric, with lower better. A custom loss is measured from margins of 0."""
    name, sign, score = bind_metrics("auto", loss, truth)[-1]
    return sign * score_from(name, score, np.zeros_like(margins), margins)
