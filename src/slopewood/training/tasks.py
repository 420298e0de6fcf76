"""What differs between the tasks: how the target is read, the loss, and the rows' weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import Communicator
from slopewood.boosting.dataset import Dataset, exposure_weights
from slopewood.config.declaration import SHARE, Interval
from slopewood.config.resolve import Config
from slopewood.data import arguments
from slopewood.data.readers import refuse_rows
from slopewood.errors import DataError, ParameterError, message
from slopewood.fitted import FittedModel
from slopewood.losses import regression
from slopewood.losses.base import Labels, Loss
from slopewood.losses.classification import Hinge, Logistic, Softmax
from slopewood.losses.custom import user_loss
from slopewood.losses.likelihood import FAMILIES
from slopewood.losses.ranking import Ranking
from slopewood.losses.survival import Cox, FailureTime
from slopewood.model.model import Link

_REGRESSION_LOSSES: dict[str, Any] = {
    kind.name: kind
    for kind in (
        regression.Squared,
        regression.Absolute,
        regression.Huber,
        regression.SquaredLog,
        regression.Quantile,
        regression.Expectile,
        regression.Poisson,
        regression.Gamma,
        regression.Tweedie,
        Logistic,
        Softmax,
    )
}


@dataclass(frozen=True)
class Task:
    """The base of the tasks. A target has the shape (targets, rows)."""

    config: Config

    def check_config(self) -> None:
        """Refuse settings that have no meaning for this task."""

    def for_model(self, model: FittedModel) -> "Task":
        """The task as it applies to a model that is already fitted."""
        return self

    def check_classes(self, classes: Array | None) -> None:
        """Refuse settings that name a class which is not among these."""

    def learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        """Read the target of a new fit. Return its classes, if it has any, and its values."""
        return None, self.read_target(y, n_rows, None)

    def read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        """Read a target whose classes are known."""
        return arguments.read_numbers(y, n_rows, arguments.Y)[None]

    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        """The loss that the configuration asks for."""
        raise NotImplementedError

    def weigh(self, dataset: Dataset, classes: Array | None) -> Dataset:
        """Apply the weights that parameters give to rows, such as `class_weight`."""
        return dataset


class _RegressionTask(Task):
    def read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return arguments.read_targets(y, n_rows)

    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        config, n_targets = self.config, len(labels.y)
        options: dict[str, Any] = {}
        if callable(config.loss):
            return user_loss(config.loss, n_targets)
        if config.loss in ("quantile", "expectile"):
            options["levels"] = levels = tuple(np.ravel(config.quantile).astype(float).tolist())
            if (np.diff(levels) <= 0).any():
                raise ParameterError.of("{quantile} must be a rising list; got {}.", list(levels))
        if config.loss in ("absolute", "quantile"):
            options["refits_leaves"] = bool(config.leaf_refit)
        elif config.loss == "huber":
            if config.huber_delta == "auto":
                options["deltas"] = regression.allreduce_median_deviations(labels)
            else:
                options["deltas"] = (float(config.huber_delta),) * n_targets
        elif config.loss == "tweedie":
            options["power"] = float(config.tweedie_power)
        return _REGRESSION_LOSSES[config.loss](n_targets=n_targets, **options)

    def weigh(self, dataset: Dataset, classes: Array | None) -> Dataset:
        labels = dataset.labels
        if dataset.table.schema.exposure is None:
            return dataset
        if (factors := exposure_weights(dataset, self.make_loss(labels, classes))) is None:
            return dataset
        weight = factors if labels.weight is None else factors * labels.weight
        scaled = arguments.normalised(weight, labels.comm)
        return replace(dataset, labels=replace(labels, weight=scaled))


def _by_class(given: Mapping[Any, float], classes: Array, name: str, allowed: Interval) -> Floats:
    """The values of a parameter for each class, with 1 for those that it leaves out."""
    for label, value in given.items():
        if value not in allowed:
            raise ParameterError.of(
                "{parameter} must be {} for each class; got {!r} for {!r}.",
                allowed,
                value,
                label,
                parameter=name,
            )
    return np.array([given.get(label, 1.0) for label in classes.tolist()], float)


class _ClassificationTask(Task):
    def _unknown_classes(self, labels: list[Any]) -> Iterator[tuple[str, Any]]:
        """As in scikit-learn, a dict that covers every class may name more: a fold can lack one."""
        for name in "class_weight", "class_subsample":
            given = getattr(self.config, name)
            if isinstance(given, Mapping) and any(label not in given for label in labels):
                yield from ((name, label) for label in given if label not in labels)

    def check_classes(self, classes: Array | None) -> None:
        assert classes is not None
        for name, label in self._unknown_classes(classes.tolist()):
            raise ParameterError.of(
                "{parameter} names {!r}, which is not a class of {y}. If only these rows lack it, "
                "list every class in {parameter}.",
                label,
                parameter=name,
            )

    def learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        if len(columns := arguments.target_columns(y)) > 1:
            dtype = np.asarray(y).dtype
            classes = np.array([0, 1], dtype if dtype.kind in "biuf" else int)
            return classes, self.read_target(y, n_rows, None)
        classes, codes = arguments.read_classes(columns[0], n_rows, weight, comm)
        if any(self._unknown_classes(classes.tolist())):
            # A class that only rows of weight 0 have may still be named.
            labels = arguments.read_labels(columns[0], n_rows, arguments.Y)[0].tolist()
            self.check_classes(np.array(comm.allreduce_sum(labels), object))
        return classes, codes[None]

    def read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        if classes is not None and len(columns := arguments.target_columns(y)) == 1:
            return arguments.match_classes(columns[0], n_rows, classes, arguments.Y)[None]
        labels = arguments.read_targets(y, n_rows)
        allowed = "0 or 1 (BoostRegressor with loss='softmax' takes soft labels)"
        for column in labels:
            refuse_rows(
                (column != 0) & (column != 1),
                column,
                message("{y} has several columns, so it"),
                allowed,
            )
        return labels

    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        assert classes is not None
        loss, is_multiclass = self.config.loss, len(classes) > 2
        n_outputs = len(classes) if is_multiclass else len(labels.y)
        if callable(loss):
            return user_loss(loss, n_outputs, Link.SOFTMAX if is_multiclass else Link.LOGIT)
        if loss == "hinge":
            return Hinge(is_multiclass, n_targets=n_outputs)
        return (Softmax if is_multiclass else Logistic)(n_targets=n_outputs)

    def weigh(self, dataset: Dataset, classes: Array | None) -> Dataset:
        class_weight, class_subsample = self.config.class_weight, self.config.class_subsample
        if class_weight is None and class_subsample is None:
            return dataset
        assert classes is not None
        labels = dataset.labels
        codes = labels.y[0].astype(np.intp)
        if len(labels.y) > 1:
            name = "class_subsample" if class_weight is None else "class_weight"
            raise ParameterError.of(
                "{parameter} has no meaning with several labels; use {sample_weight}.",
                parameter=name,
            )
        if class_subsample is not None:
            shares = _by_class(class_subsample, classes, "class_subsample", SHARE)
            dataset = replace(dataset, shares=shares[codes])
        if class_weight is None:
            return dataset
        if class_weight == "balanced":
            totals = labels.comm.allreduce_sum(np.bincount(codes, labels.weight, len(classes)))
            factors = 1 / totals.clip(1e-300)
        else:
            factors = _by_class(class_weight, classes, "class_weight", Interval(at_least=0))
        weight = factors[codes] * (1.0 if labels.weight is None else labels.weight)
        scaled = arguments.read_weight(weight, len(codes), "class_weight", labels.comm)
        return replace(dataset, labels=replace(labels, weight=scaled))


class _RankingTask(Task):
    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        return Ranking(self.config.loss, int(self.config.rank_cutoff))


class _SurvivalTask(Task):
    def for_model(self, model: FittedModel) -> Task:
        return replace(self, config=self.config.with_defaults(aft_scale=model.aft_scale or "auto"))

    def learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        times = self.read_target(y, n_rows, None)
        if not Labels(times, weight).allreduce_mean(times[1] < np.inf):
            raise DataError.of("{y} has no event: every time is censored.")
        return None, times

    def read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return arguments.read_times(y, n_rows)

    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        config = self.config
        if config.loss == "cox":
            return Cox()
        scale = 1.0 if config.aft_scale == "auto" else config.aft_scale  # a new fit then learns it
        return FailureTime(config.aft_distribution, float(scale))


class _DistributionTask(Task):
    def check_config(self) -> None:
        family = FAMILIES[self.config.distribution]
        for name in "offset", "exposure":
            if name in self.config.fixed and family.link is not Link.LOG:
                raise ParameterError.of(
                    "{parameter} needs {distribution:'poisson'}, 'negative_binomial' or 'gamma'.",
                    parameter=name,
                )
        if self.config.monotone_constraints is not None and family.n_outputs > 1:
            raise ParameterError.of(
                "{monotone_constraints} needs {distribution:'poisson'}, as a scale that varies "
                "would make some quantiles move the other way. "
                "BoostRegressor(intervals=True) has monotone bounds."
            )

    def for_model(self, model: FittedModel) -> Task:
        if self.config.distribution != model.distribution:
            raise ParameterError.of(
                "{distribution} is {!r}, but the model was fitted with {!r}.",
                self.config.distribution,
                model.distribution,
            )
        return self

    def learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        values = self.read_target(y, n_rows, None)
        column_or_1d(y, warn=True)  # scikit-learn's convention for a single target in a table
        return None, values

    def make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        return FAMILIES[self.config.distribution]


_TASKS = {
    "regression": _RegressionTask,
    "classification": _ClassificationTask,
    "ranking": _RankingTask,
    "survival": _SurvivalTask,
    "distribution": _DistributionTask,
}


def task_of(config: Config) -> Task:
    """The task that a configuration names."""
    return _TASKS[config.task](config)
