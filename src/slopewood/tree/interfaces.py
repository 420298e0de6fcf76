"""The interfaces between the boosting loop, its learners and a back end.

A back end owns every array that is as long as the data, and returns only small results. Each of
its clients asks for one of the narrow interfaces below. Every back end provides `Backend`. Only the
CPU provides `TreeRefitter`, `DartOps` and `LinearSolver`.
"""

from dataclasses import dataclass
from typing import Protocol

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.tree.coordinate_descent import DescentParams
from slopewood.tree.growth_policy import Frontier, GrowthPolicy
from slopewood.tree.leaf_values import LeafConstraints
from slopewood.tree.linear_leaves import Moments
from slopewood.tree.monotone_spline import MonotoneSpline
from slopewood.tree.sampling import FeatureSampling, RowSampling
from slopewood.tree.split_gain import SplitParams


@dataclass(frozen=True)
class TreeParams:
    """Everything that decides a split."""

    policy: GrowthPolicy
    split_params: SplitParams
    constraints: LeafConstraints
    feature_sampling: FeatureSampling
    has_random_thresholds: bool  # as in extremely randomised trees
    is_exact: bool  # whether each distinct value has a bin
    n_outputs: int  # of one tree; more than 1 with vector leaves
    needs_residuals: bool  # whether the leaves' values are quantiles of the residuals
    is_general: bool  # whether to use the kernel that supports every setting, and compile no other


class Learner(Protocol):
    """Turns the current gradients into trees, and adds those to the margins."""

    def learn(self, round_: int, rate: float) -> list[Tree]:
        """The round's trees. Every output gets the same number."""


class Margins(Protocol):
    """What evaluation and early stopping need."""

    def margins(self, rows: Array | slice) -> Floats:
        """The current margins of some rows, as (outputs, rows)."""


class TreeBuilder(Protocol):
    """Grows a tree and fits its leaves. The methods are called in the order below."""

    def sample(self, sampling: RowSampling) -> None:
        """Choose the rows that the next trees learn from."""

    def grow(self, outputs: range, allowed: Array) -> Frontier:
        """Find a tree's splits among the allowed features. The next call overwrites the result."""

    def leaf_sums(self, nodes: Records, output: int) -> None:
        """Give each leaf the unrounded sums of its sampled rows' gradients and Hessians."""

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        """Set each leaf's value to a quantile of the residuals from before this round's trees."""

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        """Sum the moments for linear leaves, and set the terms' centres and ranges."""

    def add_tree(self, tree: Tree, output: int) -> None:
        """Add the tree's outputs to the margins of all rows, sampled or not."""


class SplineOps(Protocol):
    """The passes over the rows that a monotone spline needs."""

    def spline_sums(self, spline: MonotoneSpline, output: int) -> Floats:
        """The sums by segment that `solve_spline` takes."""

    def add_spline(
        self, spline: MonotoneSpline, offsets: Floats, increments: Floats, output: int
    ) -> None:
        """Add a spline to the margins, given each segment's first value and its increase.

        The last entry of both arrays is for missing values.
        """


class Backend(Margins, TreeBuilder, SplineOps, Protocol):
    """What every device provides."""

    def compute_gradients(self, round_: int) -> None:
        """Evaluate the loss's derivatives at the current margins."""


class TreeRefitter(TreeBuilder, Protocol):
    """Fits new leaves to an existing tree."""

    def follow(self, nodes: Records, categories: Array, output: int) -> None:
        """In place of `grow`, send the rows down a finished tree and count those in each node."""


class DartOps(Margins, Protocol):
    """Takes earlier trees out of the margins, and puts them back, for DART and Boulevard."""

    def predict(self, ensemble: Ensemble) -> Floats:
        """The sum of some trees' outputs for all rows, without the baseline."""

    def add_to_margins(self, change: Floats) -> None:
        """Add an array of shape (outputs, rows) to the margins."""


class LinearSolver(Protocol):
    """Runs coordinate descent on a fixed set of columns."""

    terms: Records  # each column's centre and range
    deviations: Floats  # each column's standard deviation

    def descend(self, output: int, params: DescentParams) -> Floats:
        """Step the intercept and then each slope, update the margins, and return the steps."""
