"""What each round of a plain fit adds, from its parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood.boosting.schedules import History
from slopewood.data.features import Feature
from slopewood.growth.learners import Forest, Grower
from slopewood.growth.leaves import LeafFitter
from slopewood.growth.linear import Ridge
from slopewood.growth.ramps import curve_of
from slopewood.growth.sampling import Sampler
from slopewood.growth.seams import Growth, Learner, Rows
from slopewood.growth.trends import CurveLearner, Line, LineLearner
from slopewood.losses.base import Loss
from slopewood.model.ensemble import Ensemble
from slopewood.params.conflicts import wants_slopes
from slopewood.params.shared import Params
from slopewood.spread import Board
from slopewood.training import settings
from slopewood.training.columns import ColumnRules
from slopewood.training.examples import Examples


@dataclass(frozen=True)
class LearnerBuilder:
    """A round first refits any lines and curves, and then grows its trees."""

    params: Params
    loss: Loss
    train: Examples
    columns: ColumnRules
    history: History

    @cached_property
    def _earlier(self) -> Ensemble:
        return self.history.ensemble(len(self.history.grown))

    def lines(self, rows: Rows, refreshed: Ensemble | None) -> list[Learner]:
        """The linear booster's line or a trend, and the monotone columns' curves."""
        is_booster = self.params.booster == "linear"
        learners = list[Learner]()
        if is_booster or self.columns.extrapolated:
            learners.append(LineLearner(rows, self._line(is_booster), self._earlier))
        has_slopes = len(refreshed.terms) if refreshed else wants_slopes(self.params)
        return learners + ([*self._curves()] if has_slopes and not is_booster else [])

    def leaves(self, board: Board, growth: Growth) -> LeafFitter:
        """What gives a tree's leaves their outputs."""
        params = self.params
        levels = self.loss.refit_levels
        keeps_values = levels is not None or params.path_smooth > 0
        ridge = Ridge(float(params.linear_lambda), bool(params.linear_guard), keeps_values)
        return LeafFitter(board, growth.rules, growth.limits, ridge, self.columns.has_slope, levels)

    def grower(
        self,
        features: Sequence[Feature],
        recuts: bool,
        growth: Growth,
        leaves: LeafFitter,
        seed: int,
    ) -> Grower:
        """What grows the trees."""
        params = self.params
        n_planes = growth.n_planes
        outputs = [range(k, k + n_planes) for k in range(0, self.loss.n_outputs, n_planes)]
        forest = Forest(outputs, int(params.n_parallel_trees), wants_slopes(params), recuts)
        draw = settings.draw_of(params, self.train)
        sampler = Sampler(draw, growth.choices, seed, growth.has_random_cuts)
        return Grower(features, params.splits == "exact", growth.policy, forest, sampler, leaves)

    def _curves(self) -> Iterator[Learner]:
        params = self.params
        rules = self.columns
        truth = self.train.truth

        def most_change(rate: float) -> float:
            return self._most_change(params.max_delta_step and rate * params.max_delta_step)

        for column in np.flatnonzero(rules.signs * rules.has_slope).tolist():
            values = self.train.table.column(column)
            curve = curve_of(column, rules.signs[column], values, truth.weight, truth.shard)
            if curve and column not in rules.extrapolated:
                yield CurveLearner(curve, float(params.reg_lambda), most_change, self._earlier)

    def _most_change(self, asked: float | None) -> float:
        # On a logarithmic scale, a longer Newton step may overshoot.
        return float(asked or (np.inf if self.loss.has_unit else 2.0))

    def _line(self, is_booster: bool) -> Line:
        """The linear booster's line, or else the unpenalised trend that trees work around."""
        params, rules = self.params, self.columns
        columns = np.array(rules.extrapolated, np.int64)
        if is_booster:
            has_slope = rules.has_slope
            cells = self.train.table.sparse
            if cells is not None:
                has_slope = has_slope & (np.bincount(cells.indices, minlength=len(has_slope)) > 0)
            columns = np.union1d(columns, np.flatnonzero(has_slope))
        return Line(
            columns=columns,
            is_clamped=~np.isin(columns, rules.extrapolated) & bool(params.linear_guard),
            signs=rules.signs[columns],
            reg_lambda=float(params.reg_lambda) * is_booster,
            reg_alpha=float(params.reg_alpha) * is_booster,
            is_standardised=bool(params.linear_guard),
            rate=None if is_booster else 1.0,
            most_change=self._most_change(params.max_delta_step if is_booster else None),
        )
