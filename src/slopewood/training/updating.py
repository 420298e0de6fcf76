"""Adding and removing training rows: keeping them, and deciding between new leaves and a refit.

Every update starts from the last full fit and all changes since, so errors do not add up.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.communicator import LOCAL
from slopewood.automl.outliers import clip_outliers
from slopewood.automl.pilot import derivatives_at
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.leaf_update import update_leaves
from slopewood.boosting.refit import open_context
from slopewood.boosting.trainer import FitContext, RunSpec, Trainer
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs, normalised, read_numbers, read_weight
from slopewood.data.copies import add_to_hash
from slopewood.data.kept_rows import KeptRows, find_rows
from slopewood.data.readers import lazy_kind
from slopewood.data.table import Table, open_source
from slopewood.errors import ColumnTypeError, DataError, ParameterError, parameter_text
from slopewood.fitted import FittedModel
from slopewood.losses.base import Labels
from slopewood.losses.regression import Squared
from slopewood.model.ensemble import Ensemble
from slopewood.model.inspect import DATE_KINDS
from slopewood.model.schema import Schema
from slopewood.training.reading import read_dataset, read_further_training_set
from slopewood.training.tasks import task_of

_MAX_CHANGED_SHARE = 0.1  # of the rows of the last full fit
_SAMPLE_SHARE, _MIN_SAMPLE_ROWS = 0.03, 2000
_MAX_GAIN = 0.01  # that a refit may be expected to bring, as a share of the squared gradients
_PILOT = Config.of(learning_rate=0.5, vector_leaves=True, min_samples_leaf=3)
_PILOT_RUN = RunSpec(8, patience=2, is_general=True)


@dataclass(frozen=True, eq=False)
class TrainingRows:
    """The rows of the last full fit, and the changes since."""

    config: Config
    classes: Array | None
    eval_sets: list[tuple[Any, ...]]
    fitted: KeptRows
    added: KeptRows
    removed: Ints  # positions in `fitted`

    @classmethod
    def of(cls, config: Config, sets: Sequence[FitArgs]) -> "TrainingRows":
        """Copy the arguments of a fit."""
        given = sets[0]
        source = open_source(given.X)
        table = Table.match(source, Schema(source.n_columns, source.names), config.owner)
        classes, y = task_of(config).learn_target(given.y, source.n_rows, None, LOCAL)
        rows, none = KeptRows.of(table, y, _weights(given, source.n_rows)), np.empty(0, np.int64)
        eval_sets = deepcopy([scored[:4] for scored in sets[1:]])
        return cls(config, classes, eval_sets, rows, rows.take(none), none)

    def _read(self, model: FittedModel, given: FitArgs) -> KeptRows | None:
        source = open_source(given.X)
        if not source.n_rows:
            return None
        given.warn_of_other_order()
        if (source.sparse is None) != isinstance(self.fitted.cells, list):
            raise ColumnTypeError.of("{X} must be sparse if and only if it was in training.")
        # Whatever a fit would refuse is refused now, and not by some later update.
        next(read_dataset(self.config, model, given)[1].table.chunks(np.empty(0, np.int64)))
        y = task_of(self.config).read_target(given.y, source.n_rows, self.classes)
        table = Table.match(source, self.fitted.schema, model.owner)
        return KeptRows.of(table, y, _weights(given, source.n_rows))

    def without(self, model: FittedModel, given: FitArgs) -> "TrainingRows":
        """Without some rows, which are found by their values."""
        with _naming("remove"):
            if (rows := self._read(model, given._replace(sample_weight=None))) is None:
                return self
            hashes, wanted = np.append(self.fitted.hashes, self.added.hashes), rows.hashes
            if given.sample_weight is not None:
                hashes = add_to_hash(hashes, np.append(self.fitted.weight, self.added.weight))
                wanted = add_to_hash(wanted, _weights(given, len(rows)))
            is_present = np.ones(len(hashes), bool)
            is_present[self.removed] = False
            is_present[find_rows(hashes, is_present, wanted)] = False
        is_fitted, is_added = np.split(is_present, [len(self.fitted)])
        added = self.added.take(np.flatnonzero(is_added))
        return replace(self, added=added, removed=np.flatnonzero(~is_fitted))

    def with_added(self, model: FittedModel, given: FitArgs) -> "TrainingRows":
        """With some more rows at the end."""
        with _naming("add"):
            if (rows := self._read(model, given)) is None:
                return self
            if given.sample_weight is None and (self.fitted.weight != 1).any():
                raise DataError.of("{sample_weight} is needed, as the training rows have weights.")
            return replace(self, added=self.added.followed_by(rows))

    def arguments(self, rows: KeptRows | None = None) -> FitArgs:
        """Some rows as `fit` takes them. By default they are all that are now in training."""
        if rows is None:
            kept = np.delete(np.arange(len(self.fitted)), self.removed)
            rows = self.fitted.take(kept).followed_by(self.added)
        y: Any = rows.y[0] if len(rows.y) == 1 else rows.y.T
        if self.classes is not None:
            y = self.classes[y.astype(np.intp)]
        elif self.config.task == "survival":
            y = {"lower": rows.y[0], "upper": rows.y[1]}
        return FitArgs(rows.source(), y, rows.weight if (rows.weight != 1).any() else None)


@dataclass(frozen=True, eq=False)
class LastFit:
    """What an updatable estimator keeps in memory. It is pickled as None, as it holds the rows."""

    rows: TrainingRows
    params: dict[str, Any]
    model: FittedModel
    current: Ensemble  # the estimator's own trees; any others are an edit's

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "LastFit":
        return replace(self, current=deepcopy(self.current, memo))


def check_updatable(given: FitArgs) -> None:
    """Refuse the arguments of `fit` that cannot be kept, before any row is read."""
    if kind := lazy_kind(given.X):
        raise ParameterError.of("{updatable} needs a table in memory, not {}.", kind)
    for name, other in ("start_margin", "offset"), ("group", "validation_group"):
        if getattr(given, name) is not None:
            texts = parameter_text(name), parameter_text(other)
            raise ParameterError.of("{updatable} cannot be used with {}; use {}.", *texts)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except (DataError, ColumnTypeError) as error:
        raise error.of("in {parameter}, {}", error, parameter=name) from None


def _weights(given: FitArgs, n_rows: int) -> Floats:
    """The weights on the user's scale, which added rows share."""
    weight = 1 if given.sample_weight is None else given.sample_weight
    weight = np.full(n_rows, weight) if np.isscalar(weight) else weight
    read_weight(weight, n_rows)
    return read_numbers(weight, n_rows, parameter_text("sample_weight"))


def with_updated_leaves(
    rows: TrainingRows, model: FittedModel, n_jobs: int | None
) -> FittedModel | None:
    """The model of the last full fit, moved to the changed rows, or None if they need a refit."""
    config, fitted = rows.config, rows.fitted
    is_kept = fitted.weight > 0
    removed = rows.removed[is_kept[rows.removed]]
    added = rows.added.take(np.flatnonzero(rows.added.weight))
    if (
        config.updatable == "exact"
        or len(added) + len(removed) > _MAX_CHANGED_SHARE * is_kept.sum()
    ):
        return None
    is_kept[removed] = False
    kept = np.flatnonzero(is_kept)
    n_sampled = min(max(int(_SAMPLE_SHARE * len(kept)), _MIN_SAMPLE_ROWS), len(kept))
    sample = np.sort(np.random.default_rng(0).choice(kept, n_sampled, replace=False))
    used = fitted.take(np.append(sample, removed)).followed_by(added)
    used.weight[:n_sampled] *= len(kept) / n_sampled
    _, loss, dataset = read_further_training_set(config, model, rows.arguments(used))
    if config.is_automatic:
        if _is_later(model.schema, dataset.table, slice(len(used) - len(added), None)):
            return None
        dataset = clip_outliers(dataset, loss)[0]
    role = np.repeat([0, -1, 1], [n_sampled, len(removed), len(added)])  # kept, removed, added
    before, after = dataset.labels.without(role > 0), dataset.labels.without(role < 0)
    with open_context(dataset, loss, Config.of(n_jobs=n_jobs, verbose=False)) as context:
        ensemble, *margins = update_leaves(context, dataset, before, after, config, model.ensemble)
        old, new = (derivatives_at(context, dataset.labels, margin, None)[0] for margin in margins)
        if _needs_new_splits(context, used, dataset.labels, role, old, new):
            return None
    return replace(model, schema=dataset.table.schema, ensemble=ensemble)


def _is_later(schema: Schema, table: Table, added: slice) -> bool:
    """Whether most added rows are past the last date, and so would move any trend and holdout."""
    for column, high in schema.profile.spans[["column", "high"]].tolist() if schema.profile else ():
        if schema.column(column).kind in DATE_KINDS:
            dates = table.column(column)[added]
            if 2 * np.count_nonzero(dates > high) > len(dates):
                return True
    return False


def _needs_new_splits(
    context: FitContext, rows: KeptRows, labels: Labels, role: Ints, old: Floats, new: Floats
) -> bool:
    """Whether a refit may be clearly better, judged by the gradients before and after the update.

    Their squares stand in for the loss. They are the squared error, and the Brier score.
    """
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    unit = np.abs(old).max() or 1.0
    old_errors, new_errors = (np.square(side / unit).sum(axis=0) for side in (old, new))
    typical = np.average(old_errors, weights=weight * (role == 0))
    old_excess, new_excess = weight * (old_errors - typical), weight * (new_errors - typical)
    limit = _MAX_GAIN * typical * weight.sum()
    # Splits were spent on removed rows that fitted badly, or the update has harmed the kept rows.
    if not (old_excess[role < 0].sum() <= limit and new_excess[role == 0].sum() <= limit):
        return True
    if new_excess[role != 0].sum() <= limit:
        return False
    # Rows that a model has not seen always fit worse. A pilot fit tells whether it is by a pattern.
    residuals = Labels(new / unit * (role != 0), normalised(weight))
    pilot = Dataset(Table.learn(rows.source(), None), residuals)
    held_out = np.flatnonzero(np.random.default_rng(0).random(len(role)) < 0.5)
    trainer = Trainer(replace(context, loss=Squared(n_targets=len(new))), [pilot], _PILOT)
    rmse = min(trainer.fit(_PILOT, replace(_PILOT_RUN, held_out=held_out)).scores[0]["rmse"])
    total = np.average((new_errors * (role != 0))[held_out], weights=weight[held_out])
    return bool(total - len(new) * rmse**2 > _MAX_GAIN * typical)
