"""One run of the boosting loop, assembled from a configuration and some datasets."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.parallel import ThreadPool
from slopewood.backends.cpu.backend import Binned, CpuBackend, cpu_only
from slopewood.backends.cpu.binning import bin_tables
from slopewood.backends.cpu.distributed import DistributedBackend
from slopewood.boosting import devices, tree_params
from slopewood.boosting.callbacks import Clock, Progress, UserCallbacks
from slopewood.boosting.checkpoint import Checkpoint, FunctionProbe, Store, digest
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.early_stopping import EarlyStopping, EvalHistory
from slopewood.boosting.loop import Boulevard, Callback, Dart, Dropout, History, Schedule, boost
from slopewood.boosting.tree_params import LearnerBuilder
from slopewood.config.resolve import Config
from slopewood.data.binning import Rebinner, find_features
from slopewood.errors import DataError
from slopewood.losses.base import Labels, Loss
from slopewood.metrics.registry import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Flow, Inference
from slopewood.model.schema import Schema
from slopewood.predict.predictor import Predictor
from slopewood.tree.grower import Refresher
from slopewood.tree.interfaces import Backend, Learner, TreeParams
from slopewood.tree.leaf_values import LeafConstraints

if TYPE_CHECKING:
    from slopewood.backends.cuda.binning import DeviceBinned


@dataclass(frozen=True)
class FitContext:
    """What all the plain fits behind one call of `fit` share."""

    thread_pool: ThreadPool
    loss: Loss
    seed: int
    clock: Clock
    progress: Progress
    store: Store | None = None  # for checkpoints


@dataclass(frozen=True)
class RunSpec:
    """Boost until there are `n_rounds`, continuing an `earlier` ensemble if there is one."""

    n_rounds: int
    earlier: Ensemble | None = None
    patience: int | None = None  # for early stopping on the last scored set
    held_out: Array | None = None  # training rows that are only scored, after the other sets
    refreshed: Ensemble | None = None  # an ensemble whose splits are used instead of new ones
    tolerance: float = 0.0  # a smaller relative gain does not count for early stopping
    is_general: bool = False  # use kernels that suit any settings, so that fewer are compiled
    callback: Callback | None = None
    # These only tell the user's callbacks which fit they are seeing.
    is_trial: bool = False  # held-out rows make a fit a trial too
    candidate: int | None = None
    fold: int | None = None


@dataclass(frozen=True)
class FitResult:
    """An ensemble, and each validation set's scores after every round that was tried."""

    schema: Schema
    ensemble: Ensemble
    scores: list[EvalHistory]
    recipe: dict[str, Any] = field(default_factory=dict)  # what was chosen, as JSON holds it
    inference: Inference | None = None
    flow: Flow | None = None


class Boosting(NamedTuple):
    """The state of a plain fit between rounds."""

    backend: Backend
    learners: list[Learner]
    schedule: Schedule
    history: History
    checkpoint: Checkpoint | None


def refuse_overflow(backend: Backend) -> None:
    """Refuse a fit whose margins are no longer finite."""
    if not np.isfinite(backend.margins(slice(None))).all():
        raise DataError.of(
            "the predictions overflowed; lower {learning_rate} or rescale the target."
        )


class Trainer:
    """Bins a training set and its validation sets once, for any number of fits."""

    _cached_binned: "Binned | DeviceBinned | None" = None

    def __init__(self, context: FitContext, sets: Sequence[Dataset], config: Config) -> None:
        self._context = context
        self._sets = sets
        self._loss = context.loss
        self._binning_config = config
        self._schema = sets[0].table.schema

    def _collective_binned(self) -> "Binned | DeviceBinned":
        """The first call makes collective calls, and later ones return the same object."""
        if self._cached_binned is None:
            self._cached_binned = self._make_binned()
        return self._cached_binned

    def _make_binned(self) -> "Binned | DeviceBinned":
        config = self._binning_config
        labels = self._sets[0].labels
        thread_pool, seed = self._context.thread_pool, self._context.seed
        tables = [dataset.table for dataset in self._sets]
        features = []
        rebinner = None
        if config.device == "cuda":
            from slopewood.backends.cuda.binning import DeviceBinned

            n_outputs, n_bins = self._loss.n_outputs, int(config.max_bins)
            return DeviceBinned(tables, labels.weight, n_outputs, n_bins, seed, thread_pool.queue)
        if config.booster != "linear":
            max_bins = None if config.splits == "exact" else int(config.max_bins)
            features = find_features(thread_pool.queue, tables, labels.weight, max_bins, seed)
        if config.splits == "approx" and not tree_params.has_unit_hessians(self._loss, labels):
            rebinner = Rebinner(tables[0], features, labels.weight, int(config.max_bins), seed)
        has_slope = None
        if tables[0].is_on_disk:
            has_slope = FeatureConstraints.of(config, self._schema, self._loss).has_slope
        bins = bin_tables(thread_pool.queue, tables, features)
        return Binned(tables, features, bins, rebinner, has_slope)

    def on(self, context: FitContext) -> "Trainer":
        """A trainer with the same bins, for another thread."""
        trainer = copy(self)
        trainer._context = context
        self._cached_binned = trainer._collective_binned()  # now, and once for all copies
        return trainer

    def start(self, config: Config, run: RunSpec) -> Boosting:
        """Prepare one plain fit, up to its first round."""
        train = self._sets[0]
        loss = self._loss
        labels = train.labels if run.held_out is None else train.labels.without(run.held_out)
        constraints = FeatureConstraints.of(config, self._schema, loss)
        history = History(run.earlier or Ensemble.of(self._baseline(labels)))
        margin = self._margins(history.earlier)
        growth = self._growth(config, labels, constraints, run)
        backend = self._backend(labels, margin, growth)
        checkpoint = self._checkpoint(config, run, backend, history)
        schedule = self._schedule(config, history, run, backend)
        builder = LearnerBuilder(config, loss, train, constraints, history)
        learners = self._learners(builder, backend, growth, run.refreshed)
        return Boosting(backend, learners, schedule, history, checkpoint)

    def fit(self, config: Config, run: RunSpec) -> FitResult:
        """One plain fit."""
        backend, learners, schedule, history, checkpoint = self.start(config, run)
        monitors = self._monitors(config, backend, run)
        callbacks = self._callbacks(config, run, monitors, run.n_rounds - len(history))
        if checkpoint:
            checkpoint.track(monitors)
        if not (checkpoint and checkpoint.is_finished):
            boost(backend, learners, schedule, callbacks, history, run.n_rounds, checkpoint)
        refuse_overflow(backend)
        n_grown = monitors[-1].n_best_rounds if run.patience else len(history.grown)
        scores = [{name: s[1:] for name, s in monitor.scores.items()} for monitor in monitors]
        return FitResult(self._schema, schedule.result(history, n_grown), scores)

    def follower(self, labels: Labels, margin: Floats, ensemble: Ensemble) -> CpuBackend:
        """A back end that can send the training rows down an ensemble's trees."""
        config, run = self._binning_config, RunSpec(0, refreshed=ensemble)
        constraints = FeatureConstraints.of(config, self._schema, self._loss)
        growth = self._growth(config, labels, constraints, run)
        return cpu_only(self._backend(labels, margin, growth))

    def _learners(
        self,
        builder: LearnerBuilder,
        backend: Backend,
        growth: TreeParams,
        refreshed: Ensemble | None,
    ) -> list[Learner]:
        lines = builder.lines(backend, refreshed)
        if builder.config.booster == "linear":
            return lines
        leaves = builder.leaves(backend, self._context.thread_pool.queue, growth)
        if refreshed:
            return [*lines, Refresher(cpu_only(backend), refreshed, leaves)]
        grower = builder.grower(
            self._collective_binned().features, growth, leaves, self._context.seed
        )
        return [*lines, grower]

    def _backend(self, labels: Labels, margin: Floats, growth: TreeParams) -> Backend:
        context, binned = self._context, self._collective_binned()
        if isinstance(binned, Binned):
            kind = CpuBackend if labels.comm.is_local else DistributedBackend
            return kind(
                context.thread_pool, binned, labels, margin, self._loss, growth, context.seed
            )
        from slopewood.backends.cuda.backend import CudaBackend

        return CudaBackend(binned, labels, margin, self._loss, growth)

    def _checkpoint(
        self, config: Config, run: RunSpec, backend: Backend, history: History
    ) -> Checkpoint | None:
        """Resume the history and the margins, if they were saved.

        A cluster may place the rows differently next time, so it saves no margins, and its store
        identifies the data.
        """
        if config.checkpoint is None or (store := self._context.store) is None:
            return None
        margin = cpu_only(backend).margin
        is_local = self._sets[0].labels.comm.is_local
        sets, rows = (self._sets, (margin, run.held_out)) if is_local else ((), ())
        splits = run.refreshed.nodes["threshold"] if run.refreshed else None
        probe = FunctionProbe(config, self._loss, self._sets[0].labels, self._scored(run))
        functions = probe.signature(margin, range(len(history), run.n_rounds)[:1])
        name = digest(sets, config, *rows, run.n_rounds, run.patience, splits, functions.encode())
        checkpoint = Checkpoint(
            store, name, config.checkpoint_every, probe, is_local, history, margin
        )

        def predict(saved: History) -> Floats:
            schedule = self._schedule(config, saved, run, backend)
            return self._margins(schedule.result(saved, len(saved.grown)))

        checkpoint.resume(self._schema, predict)
        return checkpoint

    def _baseline(self, labels: Labels) -> Floats:
        if self._sets[0].start_margin is not None:
            return np.zeros(self._loss.n_outputs)
        return self._loss.baseline(labels, self._sets[0].offset)

    def _callbacks(
        self, config: Config, run: RunSpec, monitors: list[EarlyStopping], n_rounds: int
    ) -> list[Callback]:
        clock, bar = self._context.clock, self._context.progress
        label = "Finding the rounds" if run.patience else "Boosting"
        bar.begin(label, None if run.patience else n_rounds, monitors[-1] if monitors else None)
        callbacks: list[Callback] = [*monitors, bar, clock, *filter(None, [run.callback])]
        if config.callbacks is not None:
            is_trial = run.is_trial or run.held_out is not None
            is_pilot = run.is_trial and run.candidate is None
            place = run.candidate, run.fold, is_pilot
            callbacks.append(UserCallbacks(config.callbacks, monitors, is_trial, clock, *place))
        return callbacks

    def _margins(self, earlier: Ensemble) -> Floats:
        parts = [dataset.starting_margins(earlier) for dataset in self._sets]
        if earlier.n_trees:
            predictor, thread_pool = Predictor(earlier), self._context.thread_pool
            for dataset, part in zip(self._sets, parts, strict=True):
                devices.add_trees(
                    predictor, part, dataset.table, self._binning_config.device, thread_pool
                )
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _growth(
        self, config: Config, labels: Labels, constraints: FeatureConstraints, run: RunSpec
    ) -> TreeParams:
        policy = tree_params.policy_of(config, labels.comm.allreduce_sum(len(labels)))
        refreshed = run.refreshed
        if refreshed:
            policy = policy._replace(
                max_leaves=int(np.diff(refreshed.starts[:, 0]).max(initial=1) + 1) // 2,
                is_symmetric=False,
            )
        return TreeParams(
            policy=policy,
            split_params=tree_params.rules_of(config, self._loss, labels),
            constraints=LeafConstraints(
                constraints.signs, float(config.max_delta_step or np.inf), float(config.path_smooth)
            ),
            feature_sampling=constraints.choices(
                config, self._schema, self._collective_binned().features
            ),
            has_random_thresholds=bool(config.extra_trees),
            is_exact=config.splits == "exact",
            n_outputs=self._loss.n_outputs if config.vector_leaves and not refreshed else 1,
            needs_residuals=self._loss.refit_levels is not None,
            is_general=run.is_general,
        )

    def _schedule(
        self, config: Config, history: History, run: RunSpec, backend: Backend
    ) -> Schedule:
        rate = tree_params.rate_of(config.learning_rate)
        if config.booster == "boulevard":
            return Boulevard(rate(0), run.n_rounds, cpu_only(backend))
        if config.booster != "dart" or run.refreshed:
            return Schedule(rate)
        rates, seed = (config.drop_rate, config.skip_drop), self._context.seed
        is_equal = config.drop_scaling == "equal"
        dropout = Dropout(*rates, config.one_drop, seed, config.max_drop, is_equal)
        return Dart(rate, dropout, history, cpu_only(backend))

    def _scored(self, run: RunSpec) -> list[tuple[Array | slice, Labels]]:
        """Each validation set's place among the margins, and its labels."""
        stops = np.cumsum([len(dataset.labels) for dataset in self._sets]).tolist()
        scored: list[tuple[Array | slice, Labels]] = [
            (slice(*stops[i : i + 2]), dataset.labels) for i, dataset in enumerate(self._sets[1:])
        ]
        if run.held_out is not None:
            scored.append((run.held_out, self._sets[0].labels.take(run.held_out)))
        return scored

    def _monitors(self, config: Config, backend: Backend, run: RunSpec) -> list[EarlyStopping]:
        scored, queue = self._scored(run), self._context.thread_pool.queue
        return [
            EarlyStopping(
                backend,
                where,
                bind_metrics(config.metric, self._loss, replace(labels, queue=queue)),
                run.patience if i == len(scored) else None,
                run.tolerance,
            )
            for i, (where, labels) in enumerate(scored, 1)
        ]
