"""Knowledge distillation: a small model (the student) is fitted to a large one's predictions.

Those have no noise, so the student can take large steps, and needs no early stopping. The changes
in error that are quoted here are for 8 kB, on some of the tables that docs/defaults.md lists.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl.pilot import margins_of, pilot_context
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.table import Table
from slopewood.losses.base import Labels
from slopewood.losses.regression import Squared, Tweedie
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.model.rounding import rounded_trees
from slopewood.model.schema import Schema
from slopewood.predict.reference import narrowed
from slopewood.training.transfer_set import seen_through

_LEAF_BYTES, _VECTOR_LEAF_BYTES = 1.5, 0.7  # for each output, on average
_LOG_BYTES, _DEPTHS = (10, 20), (2.4, 8)  # depth 4 at 8 kB, and 6 at 100 kB
_MANY_OUTPUTS = 8  # more than these need another level
_MAX_ROUNDS = 2000
# Many trees need not each see every feature. At 100 kB, this saved a quarter of the time.
_MANY_ROUNDS, _TREE_FEATURES, _MIN_COLSAMPLE = 500, 12, 0.4
# Two passes of backfitting lowered the error by 1% to 5%. Larger models get one, as it is slow.
_MAX_BYTES_FOR_TWO_PASSES = 32_000
_MAX_STEP = 2.0  # larger Newton steps for rare classes raised the error by half
_DISTANCES = (2.0**-12, 1.0)  # in raw scores of about unit spread, which the precision follows
_TEACHER_PRECISION = 2.0**-8  # of the spread of its raw scores


def _student_config(
    config: Config, n_outputs: int, n_features: int, n_bytes: int
) -> tuple[Config, int]:
    """The student's settings, and about how many rounds fill the bytes."""
    n_leaves = n_bytes / (_LEAF_BYTES if n_outputs == 1 else _VECTOR_LEAF_BYTES * n_outputs)
    depth = round(float(np.interp(math.log2(n_bytes + 1), _LOG_BYTES, _DEPTHS)))
    depth += n_outputs > _MANY_OUTPUTS
    depth = min(depth, config.fixed.get("max_depth") or depth)
    max_leaves = min(2**depth, config.fixed.get("max_leaves") or 2**depth)
    n_rounds = min(math.ceil(n_leaves / max_leaves), _MAX_ROUNDS)
    # A level of a symmetric tree stores one split, which lowered the error by 2% on average.
    student = Config.of(
        growth="symmetric",
        max_depth=depth,
        max_leaves=max_leaves,
        vector_leaves=n_outputs > 1,
        learning_rate=min(8 / math.sqrt(n_rounds), 0.7),
        max_bins=int(np.clip(n_bytes / 128, 16, 255)),
        min_child_weight=0.02,
        colsample=max(_MIN_COLSAMPLE, min(_TREE_FEATURES / n_features, 1.0))
        if n_rounds > _MANY_ROUNDS
        else 1.0,
    )
    return student, n_rounds


class Student:
    """Imitates a teacher's trees on a transfer set, from some features of a smaller schema."""

    def __init__(
        self,
        context: FitContext,
        rows: Dataset,
        teacher: Ensemble,
        schema: Schema,
        features: list[int],
    ) -> None:
        self._teacher, self._features = teacher, np.array(features)
        self._schema, loss = schema, context.loss
        start = rows.starting_margins(teacher)
        margin = margins_of(rows, teacher, context.thread_pool)
        self._spreads = (margin - start).std(axis=1)
        self._units = np.ones(loss.n_outputs)
        if isinstance(loss, Tweedie):  # penalties suit a mean of 1
            shift = np.log(loss.predictions(margin).mean(axis=1, keepdims=True))
            start, margin = start - shift, margin - shift
        elif loss.link not in (Link.LOGIT, Link.SOFTMAX):
            loss = Squared(n_targets=loss.n_outputs)
            self._units = np.exp2(np.frexp(self._spreads)[1])
            start, margin = np.zeros_like(start), (margin - start) / self._units[:, None]
        self._context = replace(pilot_context(context), loss=loss)
        seen = seen_through(rows.table, schema, features)
        cells = np.array([seen.column(index) for index in features])
        encoded = {place: schema.column(index) for place, index in enumerate(features)}
        columns = dict(enumerate(cells))
        table = Table.of_columns(Schema(len(features), None, encoded), columns, seen.n_rows)
        table.array = cells.T  # backfitting reads one feature at a time
        self._rows = Dataset(table, Labels(loss.predictions(margin), rows.labels.weight), start)
        self._sorted = {place: np.sort(x[~np.isnan(x)]) for place, x in columns.items()}

    def _finished(self, trees: Ensemble, steps: Floats, units: Floats | float) -> Ensemble:
        """Rounded trees, with the teacher's baseline, units and numbers of features."""
        small = rounded_trees(trees, self._sorted, steps).scaled(np.resize(units, trees.n_trees))
        nodes = small.nodes
        nodes["column"] = np.where(nodes["left"] > 0, self._features[nodes["column"]], 0)
        # A student that has learned everything adds only zeros after that.
        last = np.flatnonzero(nodes["value"]).max(initial=-1)
        n_rounds = int(np.count_nonzero(small.starts[small.round_starts[:-1], 0] <= last))
        small = replace(small, baseline=self._teacher.baseline, rates=trees.rates)
        return small.sliced(0, n_rounds)

    def rounded_teacher(self) -> Ensemble:
        """The teacher's trees, rounded. They must have constant leaves, and no other features."""
        steps = _TEACHER_PRECISION * self._spreads / math.sqrt(self._teacher.n_rounds)
        return self._finished(narrowed(self._teacher, self._features.tolist()), steps, 1.0)

    def _step(self, trees: Ensemble) -> Floats:
        """A precision for the leaves that adds a few percent to the distance from the teacher."""
        loss, wanted = self._context.loss, self._rows.labels.y
        errors = loss.predictions(margins_of(self._rows, trees, self._context.thread_pool)) - wanted
        slopes = {Link.IDENTITY: np.ones(1), Link.LOG: wanted}.get(loss.link, wanted * (1 - wanted))
        distance = np.sqrt([np.mean(errors**2) / np.mean(slopes**2)])
        return distance.clip(*_DISTANCES) / math.sqrt(trees.n_rounds)

    def _constrained(self, student: Config, constraints: FeatureConstraints) -> Config:
        sources = [{*self._schema.sources(index)} for index in self._features.tolist()]
        groups = constraints.groups
        if groups is not None:  # a column may always interact with itself
            groups = [*groups, *(used for used in sources if len(used) == 1)]
        return student.with_settings(
            monotone_constraints=constraints.signs[self._features].tolist(),
            interaction_constraints=groups
            and [[j for j, used in enumerate(sources) if used <= group] for group in groups],
            max_delta_step=None if self._context.loss.link is Link.IDENTITY else _MAX_STEP,
        )

    def fit(
        self,
        config: Config,
        constraints: FeatureConstraints,
        n_bytes: int,
        size_of: Callable[[Ensemble], int],
    ) -> Ensemble:
        """As many new trees as fit in some bytes, which the trees' `size_of` counts."""
        student, n_rounds = _student_config(
            config, self._teacher.n_outputs, len(self._features), n_bytes
        )
        student = self._constrained(student, constraints)
        trainer = Trainer(self._context, [self._rows], student)
        trees, size = Ensemble.of(np.zeros(self._teacher.n_outputs)), 0
        while size < n_bytes and trees.n_rounds < _MAX_ROUNDS:
            trees = trainer.fit(student, RunSpec(n_rounds, trees, is_general=True)).ensemble
            step = self._step(trees)
            size = size_of(self._finished(trees, step, self._units))
            n_rounds = min(math.ceil(1.05 * n_rounds * n_bytes / max(size, 1)), _MAX_ROUNDS)
        for n_left in range(1 + (n_bytes <= _MAX_BYTES_FOR_TWO_PASSES), -1, -1):
            while (size := size_of(small := self._finished(trees, step, self._units))) > n_bytes:
                trees = trees.sliced(0, trees.n_rounds * n_bytes // size)
            if not (n_left and trees.n_rounds):
                break
            # Backfitting: each tree takes another full step, now that the later trees are known.
            twice = replace(trees, rates=np.ones(trees.n_trees))
            twice = twice.followed_by(twice)
            run = RunSpec(twice.n_rounds, earlier=trees, refreshed=twice, is_general=True)
            values = trainer.fit(student, run).ensemble.nodes["value"]
            trees.nodes["value"] = values.reshape(2, -1).sum(axis=0)
        return small
