"""A plain fit that its caller advances, one round at a time."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.parallel import ThreadPool
from slopewood.boosting import devices
from slopewood.boosting.constraints import with_dropped_encodings, with_target_encoding
from slopewood.boosting.dataset import Dataset, with_schema
from slopewood.boosting.loop import boost
from slopewood.boosting.refit import open_context
from slopewood.boosting.trainer import RunSpec, Trainer, refuse_overflow
from slopewood.boosting.tree_params import rate_of
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseBoostEstimator, config_of, with_model
from slopewood.fitted import FittedModel
from slopewood.losses.base import Labels
from slopewood.losses.custom import by_row
from slopewood.model.pruning import without_unused_categories, without_unused_features
from slopewood.training.fit import check_fit, with_baseline_hazard
from slopewood.training.reading import read_further_training_set, read_training_set

# These act before the first round or after the last, or do what is now the caller's job.
_FOR_A_WHOLE_FIT = """
    early_stopping_rounds callbacks checkpoint time_limit intervals text_features metric updatable
    max_bytes
"""
_SECONDS_PER_THREAD = 5e-4  # outside a `with` block, a quicker step is not worth starting them


def _check(config: Config, has_group: bool) -> None:
    if config.task == "distribution" or config.booster not in ("trees", "dart", "linear"):
        raise ParameterError(f"{config.owner} cannot be fitted stepwise with these settings.")
    for name in _FOR_A_WHOLE_FIT.split():
        if name in config.fixed:
            raise ParameterError.of("{parameter} needs fit, not a StepwiseFit.", parameter=name)
    if config.loss == "aft" and config.aft_scale == "auto":
        raise ParameterError.of("in a StepwiseFit, {aft_scale} must be a number.")
    check_fit(config, False, has_group)


class StepwiseFit:
    """A plain fit that you advance one round at a time, to write a training loop of your own.

    The tables are binned once. After `n` steps, `model()` is the model that `fit` gives with
    `n_estimators=n`. In a `with` block the threads keep running between steps, which is faster.

    Parameters
    ----------
    estimator : BoostRegressor, BoostClassifier, BoostRanker or BoostSurvival
        It gives the settings other than `n_estimators`, and is not changed. With `warm_start`, the
        steps add to its fitted trees.
    X, y, sample_weight, start_margin, group : as for fit
        The table must be in memory.
    watch : list of tables, optional
        Other tables whose raw scores are kept up to date, without any `start_margin`.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> with sw.StepwiseFit(sw.BoostRegressor(), X, X[:, 0]) as fit:
    ...     while np.abs(fit.margins() - X[:, 0]).max() > 0.1:
    ...         fit.step()
    >>> fit.model().n_estimators_
    21
    """

    def __init__(
        self,
        estimator: BaseBoostEstimator,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        start_margin: Any = None,
        group: Any = None,
        watch: Sequence[Any] = (),
    ) -> None:
        config = config_of(estimator).with_settings(n_estimators=1)
        _check(config, group is not None)
        given = FitArgs(X, y, sample_weight, start_margin, group)
        earlier = getattr(estimator, "model_", None) if config.warm_start else None
        if earlier is None:
            model, loss, train = read_training_set(config, given)
        else:
            model, loss, train = read_further_training_set(config, earlier, given)
        sets = [train]
        for table in (model.read(table, config.device) for table in watch):
            sets.append(Dataset(table, Labels(np.empty((0, table.n_rows))), None, table.offsets()))
        self._estimator = with_model(estimator, model)
        self._stops = np.cumsum([0, *(len(dataset.labels) for dataset in sets)]).tolist()
        self._default_rate = rate_of(config.learning_rate)
        self._rates: dict[int, float] = {}  # by round, as DART looks back
        self._config = config = config.with_settings(learning_rate=self._rates.__getitem__)
        add_encodings = with_target_encoding if earlier is None else with_dropped_encodings
        schema = add_encodings(train.table.schema, config, loss.n_encodings)
        with open_context(train, loss, config) as context:
            sets = with_schema(sets, schema, loss, context.seed, None, earlier is not None)
            devices.check_fit(config, loss, [dataset.table for dataset in sets])
            run = RunSpec(0, earlier and earlier.ensemble)
            self._boosting = Trainer(context, sets, config).start(config, run)
        self._train, self._loss = sets[0], loss
        self._queue, self._n_threads = context.thread_pool.queue, context.thread_pool.size
        self._threads: ThreadPool | None = None
        self._step_seconds = np.inf

    def __enter__(self) -> Self:
        threads = ThreadPool(self._n_threads if self._config.device == "cpu" else 1)
        if threads.size > 1:
            # The back end holds the first pool's queue, so each later pool takes that one over.
            self._queue[:], threads.queue = threads.queue, self._queue
        self._threads = threads.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.__exit__()
        self._threads = None

    @property
    def n_rounds(self) -> int:
        """The number of rounds so far, including those of a warm start."""
        return len(self._boosting.history)

    def step(self, learning_rate: float | None = None) -> None:
        """Add one round, at the estimator's learning rate unless another is given."""
        rate = self._default_rate if learning_rate is None else rate_of(lambda _: learning_rate)
        self._rates[self.n_rounds] = rate(self.n_rounds)
        backend, learners, schedule, history, _ = self._boosting
        is_slow = self._step_seconds > self._n_threads * _SECONDS_PER_THREAD
        start = time.perf_counter()
        with self if is_slow and not self._threads else nullcontext():
            boost(backend, learners, schedule, (), history, self.n_rounds + 1, None)
        self._step_seconds = time.perf_counter() - start

    def margins(self, watched: int | None = None) -> Floats:
        """The current raw scores of the training rows, or of the table at a position in `watch`."""
        index = 0 if watched is None else range(1, len(self._stops) - 1)[watched]
        rows = slice(*self._stops[index : index + 2])
        return by_row(self._boosting.backend.margins(rows).copy())

    def model(self) -> Any:
        """A fitted copy of the estimator, with the rounds so far. Later steps do not change it."""
        backend, _, schedule, history, _ = self._boosting
        refuse_overflow(backend)
        ensemble = schedule.result(history, len(history.grown))
        schema, ensemble = without_unused_features(self._train.table.schema, ensemble)
        config = self._config
        model = replace(self._estimator.model_, schema=schema, ensemble=ensemble)
        model = with_baseline_hazard(config, model, self._loss, self._train)
        recipe = {"aft_scale": config.aft_scale} if config.loss == "aft" else {}
        fitted = FittedModel.of(
            without_unused_categories(model), config.owner, config.quantile, recipe
        )
        estimator = with_model(self._estimator, fitted)
        estimator.recipe_ = recipe
        return estimator.set_params(n_estimators=max(self.n_rounds, 1))
