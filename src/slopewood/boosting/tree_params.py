"""From a configuration to the parameters of tree growth, and to the learners of each round."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.parallel import TaskQueue
from slopewood.backends.cpu.backend import cpu_only
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.loop import History
from slopewood.config.declaration import Interval
from slopewood.config.resolve import Config
from slopewood.data.binning import Feature
from slopewood.errors import ParameterError
from slopewood.losses.base import Labels, Loss, Pointwise
from slopewood.model.ensemble import Ensemble
from slopewood.tree.grower import Forest, Grower, LeafFitter
from slopewood.tree.growth_policy import GrowthPolicy
from slopewood.tree.interfaces import Backend, Learner, TreeParams
from slopewood.tree.linear_learners import LinearLearner, LinearParams, SplineLearner
from slopewood.tree.linear_leaves import Ridge
from slopewood.tree.monotone_spline import spline_of
from slopewood.tree.sampling import RowSampling, Sampler
from slopewood.tree.split_gain import SplitParams


def policy_of(config: Config, n_rows: int) -> GrowthPolicy:
    """The limits on a tree's shape, no larger than the rows can fill."""
    depth, leaves = int(config.max_depth or n_rows), config.max_leaves
    min_rows = int(config.min_samples_leaf)
    possible = min(max(n_rows // min_rows, 1), 2 ** min(depth, 31))
    # Without a limit that binds, the order of splits cannot matter, and whole levels are faster.
    is_leafwise = config.growth == "leafwise" and leaves is not None and leaves < possible
    leaves = min(possible, int(leaves or possible))
    return GrowthPolicy(depth, leaves, min_rows, bool(is_leafwise), config.growth == "symmetric")


def has_unit_hessians(loss: Loss, labels: Labels) -> bool:
    """Whether every row's Hessian is 1, or else 0."""
    is_even = labels.weight is None or bool(((labels.weight == 0) | (labels.weight == 1)).all())
    return (
        isinstance(loss, Pointwise)
        and loss.has_unit_hessian
        and not labels.comm.allreduce_any(not is_even)
    )


def rules_of(config: Config, loss: Loss, labels: Labels) -> SplitParams:
    """The penalties, and the minimum sizes of a leaf."""
    min_sum_hessian, min_count = float(config.min_child_weight), float(config.min_samples_leaf)
    if has_unit_hessians(loss, labels) and config.sampling != "gradient":
        min_sum_hessian = max(min_sum_hessian, min_count)
        min_count = 0.0
    penalties = float(config.reg_lambda), float(config.reg_alpha)
    minimums = float(config.min_gain), float(config.min_category_weight)
    min_count *= min_count > 1
    must_count = config.growth == "symmetric" or config.vector_leaves or config.device != "cpu"
    if config.estimate_leaf_rows and not must_count:
        return SplitParams(*penalties, min_sum_hessian, 0.0, *minimums, min_count)
    return SplitParams(*penalties, min_sum_hessian, min_count, *minimums)


def draw_of(config: Config, train: Dataset) -> RowSampling:
    """How rows are sampled."""
    labels = train.labels
    groups = labels.comm.row_ids
    if config.sampling == "group":
        if labels.group is None:
            raise ParameterError.of("{sampling:'group'} needs {group}.")
        groups = labels.comm.group_ids(labels.group)
    share = float(config.subsample)
    shares = None if train.shares is None else share * train.shares
    return RowSampling(share, 0, shares, groups, config.sampling == "gradient")


def rate_of(learning_rate: Any) -> Callable[[int], float]:
    """The learning rate by round."""
    if not callable(learning_rate):
        return lambda _: float(learning_rate)

    def checked(round_: int) -> float:
        if (rate := learning_rate(round_)) not in Interval(above=0):
            raise ParameterError.of(
                "{learning_rate} must give a number above 0; got {!r} in round {}.", rate, round_
            )
        return float(rate)

    return checked


@dataclass(frozen=True)
class LearnerBuilder:
    """Builds a round's learners: first any linear terms and monotone splines, and then trees."""

    config: Config
    loss: Loss
    train: Dataset
    constraints: FeatureConstraints
    history: History

    @cached_property
    def _earlier(self) -> Ensemble:
        return self.history.ensemble(len(self.history.grown))

    def lines(self, backend: Backend, refreshed: Ensemble | None) -> list[Learner]:
        """The learners of the linear booster or a trend, and of the monotone columns' splines."""
        is_booster = self.config.booster == "linear"
        learners = list[Learner]()
        if is_booster or self.constraints.extrapolated:
            line = self._line(is_booster)
            solver = cpu_only(backend).linear_solver(line.columns, line.is_clamped)
            learners.append(LinearLearner(solver, line, self._earlier))
        has_slopes = len(refreshed.terms) if refreshed else self.config.linear_leaves
        return learners + ([*self._splines(backend)] if has_slopes and not is_booster else [])

    def leaves(self, backend: Backend, queue: TaskQueue, growth: TreeParams) -> LeafFitter:
        """What gives a tree's leaves their outputs."""
        config = self.config
        levels = self.loss.refit_levels
        keeps_values = levels is not None or config.path_smooth > 0
        ridge = Ridge(float(config.linear_lambda), bool(config.linear_guard), keeps_values)
        return LeafFitter(
            backend,
            queue,
            growth.split_params,
            growth.constraints,
            ridge,
            self.constraints.has_slope,
            levels,
        )

    def grower(
        self,
        features: Sequence[Feature],
        growth: TreeParams,
        leaves: LeafFitter,
        seed: int,
    ) -> Grower:
        """What grows the trees."""
        config = self.config
        per_tree = growth.n_outputs
        outputs = [range(k, k + per_tree) for k in range(0, self.loss.n_outputs, per_tree)]
        forest = Forest(outputs, int(config.n_parallel_trees), bool(config.linear_leaves))
        draw = draw_of(config, self.train)
        is_random, period = growth.has_random_thresholds, int(config.subsample_every)
        sampler = Sampler(draw, period, growth.feature_sampling, seed, is_random)
        return Grower(features, forest, sampler, leaves)

    def _splines(self, backend: Backend) -> Iterator[Learner]:
        config = self.config
        constraints = self.constraints
        labels = self.train.labels

        def max_change(rate: float) -> float:
            return self._max_change(config.max_delta_step and rate * config.max_delta_step)

        for column in np.flatnonzero(constraints.signs * constraints.has_slope).tolist():
            values = self.train.table.column(column)
            spline = spline_of(
                column, constraints.signs[column], values, labels.weight, labels.comm
            )
            if spline and column not in constraints.extrapolated:
                yield SplineLearner(
                    backend, spline, float(config.reg_lambda), max_change, self._earlier
                )

    def _max_change(self, asked: float | None) -> float:
        # On a logarithmic scale, a longer Newton step may overshoot.
        return float(asked or (np.inf if self.loss.is_in_target_units else 2.0))

    def _line(self, is_booster: bool) -> LinearParams:
        """The linear booster's model, or else the unpenalised trend that the trees add to."""
        config, constraints = self.config, self.constraints
        columns = np.array(constraints.extrapolated, np.int64)
        if is_booster:
            has_slope = constraints.has_slope
            cells = self.train.table.sparse
            if cells is not None:
                has_slope = has_slope & (np.bincount(cells.indices, minlength=len(has_slope)) > 0)
            columns = np.union1d(columns, np.flatnonzero(has_slope))
        return LinearParams(
            columns=columns,
            is_clamped=~np.isin(columns, constraints.extrapolated) & bool(config.linear_guard),
            signs=constraints.signs[columns],
            reg_lambda=float(config.reg_lambda) * is_booster,
            reg_alpha=float(config.reg_alpha) * is_booster,
            is_standardised=bool(config.linear_guard),
            rate=None if is_booster else 1.0,
            max_change=self._max_change(config.max_delta_step if is_booster else None),
        )
