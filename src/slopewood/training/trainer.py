"""Binning once, and then any number of plain fits."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.backends.cpu.binning import bin_tables
from slopewood.backends.cpu.rows import Binned, CpuRows
from slopewood.backends.cpu.sharing import SharedRows
from slopewood.boosting.callbacks import Clock, Progress, Scores, UserCallbacks, Watch
from slopewood.boosting.loop import Callback, boost
from slopewood.boosting.schedules import Dart, Dropout, History, Schedule
from slopewood.data.features import Recutter, find_features
from slopewood.errors import DataError
from slopewood.growth.learners import Refresher
from slopewood.growth.seams import Growth, Learner, Rows
from slopewood.growth.values import Limits
from slopewood.losses.base import Loss, Truth
from slopewood.metrics.catalogue import bind_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import Schema
from slopewood.params.shared import Params
from slopewood.params.usual import settled
from slopewood.threads import Team
from slopewood.training import devices, settings
from slopewood.training.checkpoints import Checkpoint, Store
from slopewood.training.columns import ColumnRules
from slopewood.training.examples import Examples
from slopewood.training.fingerprint import FunctionProbe, digest
from slopewood.training.learners import LearnerBuilder

if TYPE_CHECKING:
    from slopewood.backends.cuda.bins import DeviceBinned


@dataclass(frozen=True)
class Session:
    """What all the plain fits behind one call of `fit` share."""

    team: Team
    loss: Loss
    seed: int
    clock: Clock
    progress: Progress
    store: Store | None = None  # for checkpoints


@dataclass(frozen=True)
class Run:
    """Boost until there are `n_rounds`, going on from an `earlier` ensemble if there is one."""

    n_rounds: int
    earlier: Ensemble | None = None
    patience: int | None = None  # on the last scored set
    held_out: Array | None = None  # training rows that are only scored, after the other sets
    refreshed: Ensemble | None = None  # whose splits are used instead of new ones
    tolerance: float = 0.0
    is_general: bool = False  # one of many kinds of fit, which had better share their kernels


@dataclass(frozen=True)
class Fitted:
    """An ensemble, and each watched set's scores after every round that was tried."""

    schema: Schema
    ensemble: Ensemble
    scores: list[Scores]
    recipe: dict[str, Any] = field(default_factory=dict)  # what was chosen, as JSON holds it


class Trainer:
    """Holds a training set and its evaluation sets."""

    def __init__(self, session: Session, sets: Sequence[Examples], params: Params) -> None:
        self._session = session
        self._sets = sets
        self._loss = session.loss
        self._binning = settled(params)
        self._schema = sets[0].table.schema

    @cached_property
    def _binned(self) -> "Binned | DeviceBinned":
        params = self._binning
        truth = self._sets[0].truth
        team, seed = self._session.team, self._session.seed
        tables = [examples.table for examples in self._sets]
        features = []
        recutter = None
        if params.device == "cuda":
            from slopewood.backends.cuda.bins import DeviceBinned

            team.dismiss()  # idle helpers would take the GIL from the thread that launches
            sizes = self._loss.n_outputs, int(params.max_bins)
            return DeviceBinned(tables, truth.weight, *sizes, seed, team.size)
        if params.booster != "linear":
            max_bins = None if params.splits == "exact" else int(params.max_bins)
            features = find_features(tables, truth.weight, max_bins, seed, team.size)
        if params.splits == "approx" and not settings.has_unit_hessians(self._loss, truth):
            recutter = Recutter(tables[0], features, truth.weight, int(params.max_bins), seed)
        has_slope = None
        if tables[0].is_spilled:
            has_slope = ColumnRules.of(params, self._schema, self._loss).has_slope
        bins = bin_tables(team.board, tables, features)
        return Binned(tables, features, bins, recutter, has_slope)

    def on(self, session: Session) -> "Trainer":
        """A trainer with the same bins, for another thread."""
        own = copy(self)
        own._session = session
        self._binned = own._binned
        return own

    def fit(self, params: Params, run: Run) -> Fitted:
        """One plain fit."""
        params = settled(params)
        train = self._sets[0]
        loss = self._loss
        truth = train.truth if run.held_out is None else train.truth.without(run.held_out)
        columns = ColumnRules.of(params, self._schema, loss)
        history = History(run.earlier or Ensemble.of(self._baseline(truth)))
        margin = self._margins(history.earlier)
        checkpoint = self._checkpoint(params, run, margin, history)
        schedule = self._schedule(params, history, run)
        growth = self._growth(params, truth, columns, run)
        rows = self._rows(truth, margin, growth)
        builder = LearnerBuilder(params, loss, train, columns, history)
        learners = self._learners(builder, rows, growth, run.refreshed)
        watches = self._watches(params, rows, run)
        callbacks = self._callbacks(params, run, watches, run.n_rounds - len(history))
        if checkpoint:
            checkpoint.watch(watches)
        if not (checkpoint and checkpoint.is_finished):
            boost(rows, learners, schedule, callbacks, history, run.n_rounds, checkpoint)
        if not np.isfinite(rows.margins(slice(None))).all():
            raise DataError("the margins overflowed; lower learning_rate or rescale the target.")
        n_grown = watches[-1].n_best_rounds if run.patience else len(history.grown)
        scores = [{name: own[1:] for name, own in watch.scores.items()} for watch in watches]
        return Fitted(self._schema, schedule.result(history, n_grown), scores)

    def _learners(
        self, builder: LearnerBuilder, rows: Rows, growth: Growth, refreshed: Ensemble | None
    ) -> list[Learner]:
        lines = builder.lines(rows, refreshed)
        if builder.params.booster == "linear":
            return lines
        leaves = builder.leaves(self._session.team.board, growth)
        if refreshed:
            return [*lines, Refresher(refreshed, leaves)]
        recuts = self._binned.recutter is not None
        grower = builder.grower(self._binned.features, recuts, growth, leaves, self._session.seed)
        return [*lines, grower]

    def _rows(self, truth: Truth, margin: Floats, growth: Growth) -> Rows:
        session, binned = self._session, self._binned
        if isinstance(binned, Binned):
            back_end = CpuRows if truth.shard.is_whole else SharedRows
            return back_end(session.team, binned, truth, margin, self._loss, growth, session.seed)
        from slopewood.backends.cuda.rows import CudaRows

        return CudaRows(binned, truth, margin, self._loss, growth)

    def _checkpoint(
        self, params: Params, run: Run, margin: Floats, history: History
    ) -> Checkpoint | None:
        """Resume the history and the margins, if they were saved.

        Shards may be laid out anew, so they keep no margins; their store names the data.
        """
        if params.checkpoint is None or (store := self._session.store) is None:
            return None
        is_whole = self._sets[0].truth.shard.is_whole
        sets, rows = (self._sets, (margin, run.held_out)) if is_whole else ((), ())
        splits = run.refreshed.nodes["threshold"] if run.refreshed else None
        probe = FunctionProbe(params, self._loss, self._sets[0].truth, self._scored(run))
        functions = probe.signature(margin, range(len(history), run.n_rounds)[:1])
        name = digest(sets, params, *rows, run.n_rounds, run.patience, splits, functions.encode())
        checkpoint = Checkpoint(store, name, params.checkpoint_every, probe, is_whole)

        def predict(saved: History) -> Floats:
            return self._margins(self._schedule(params, saved, run).result(saved, len(saved.grown)))

        checkpoint.resume(history, margin, self._schema, predict)
        return checkpoint

    def _baseline(self, truth: Truth) -> Floats:
        if self._sets[0].start_margin is not None:
            return np.zeros(self._loss.n_outputs)
        return self._loss.baseline(truth, self._sets[0].offset)

    def _callbacks(
        self, params: Params, run: Run, watches: list[Watch], n_rounds: int
    ) -> list[Callback]:
        clock, bar = self._session.clock, self._session.progress
        label = "Finding the rounds" if run.patience else "Boosting"
        bar.begin(label, None if run.patience else n_rounds, watches[-1] if watches else None)
        callbacks: list[Callback] = [*watches, bar, clock]
        if params.callbacks is not None:
            is_trial = run.held_out is not None
            callbacks.append(UserCallbacks(params.callbacks, watches, is_trial, clock))
        return callbacks

    def _margins(self, earlier: Ensemble) -> Floats:
        parts = []
        team = self._session.team
        for own in self._sets:
            parts.append(earlier.starting_margins(len(own.truth), own.start_margin, own.offset))
            if earlier.n_trees:
                devices.add_trees(self._binning, earlier, parts[-1], own.table, team)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _growth(self, params: Params, truth: Truth, columns: ColumnRules, run: Run) -> Growth:
        policy = settings.policy_of(params, truth.shard.sum(len(truth)))
        refreshed = run.refreshed
        if refreshed:
            policy = policy._replace(
                max_leaves=int(np.diff(refreshed.starts[:, 0]).max(initial=1) + 1) // 2,
                is_symmetric=False,
            )
        return Growth(
            policy=policy,
            rules=settings.rules_of(params, self._loss, truth),
            limits=Limits(
                columns.signs, float(params.max_delta_step or np.inf), float(params.path_smooth)
            ),
            choices=columns.choices(params, self._schema, self._binned.features),
            has_random_cuts=bool(params.extra_trees),
            n_planes=self._loss.n_outputs if params.vector_leaves and not refreshed else 1,
            needs_residuals=self._loss.refit_levels is not None,
            is_general=run.is_general,
        )

    def _schedule(self, params: Params, history: History, run: Run) -> Schedule:
        rate = settings.rate_of(params.learning_rate)
        if params.booster != "dart" or run.refreshed:
            return Schedule(rate)
        dropout = Dropout(params.drop_rate, params.skip_drop, params.one_drop, self._session.seed)
        return Dart(rate, dropout, history)

    def _scored(self, run: Run) -> list[tuple[Array | slice, Truth]]:
        """Each scored set's place among the margins, and its targets."""
        stops = np.cumsum([len(examples.truth) for examples in self._sets]).tolist()
        scored: list[tuple[Array | slice, Truth]] = [
            (slice(*stops[i : i + 2]), own.truth) for i, own in enumerate(self._sets[1:])
        ]
        if run.held_out is not None:
            scored.append((run.held_out, self._sets[0].truth.take(run.held_out)))
        return scored

    def _watches(self, params: Params, rows: Rows, run: Run) -> list[Watch]:
        scored = self._scored(run)
        return [
            Watch(
                rows,
                where,
                bind_metrics(params.metric, self._loss, truth),
                run.patience if i == len(scored) else None,
                run.tolerance,
            )
            for i, (where, truth) in enumerate(scored, 1)
        ]
