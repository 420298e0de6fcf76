"""What the boosting loop and its learners ask of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood.data.binning import Feature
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
    rules: SplitParams
    limits: LeafConstraints
    choices: FeatureSampling
    has_random_cuts: bool
    n_planes: int  # outputs that share a tree
    needs_residuals: bool
    is_general: bool  # whether to use the kernel that can do everything, and so compile no other


class Rows(Protocol):
    """Owns everything that is as long as the data, and hands back only small results."""

    def compute_gradients(self, round_: int) -> None:
        """Take the loss's derivatives at the current margins."""

    def recut(self) -> Sequence[Feature]:
        """Bin the rows anew, into bins of equal Hessian."""

    def sample(self, draw: RowSampling) -> None:
        """Choose the rows that the next trees learn from."""

    def open_root(self, outputs: range, allowed: Array) -> None:
        """Start a tree for some outputs, on the allowed features, with every row in its root."""

    def expand(self, frontier: Frontier) -> None:
        """Send the batch's rows to their children, and find the best split of each new leaf.

        To save round trips, a back end may then `advance` and repeat.
        """

    def follow(self, nodes: Records, categories: Array) -> None:
        """Send the root's rows down a finished tree, and count those in each leaf."""

    def leaf_sums(self, nodes: Records, output: int) -> None:
        """Give each leaf the unrounded sums of its sampled rows' gradients and Hessians."""

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        """Give each leaf a quantile of the residuals that its rows' gradients were taken at."""

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        """Moments of each leaf's sampled rows over its terms' columns; sets the terms' ranges."""

    def add(self, tree: Tree, output: int) -> None:
        """Add the tree just grown to the margins of all rows, sampled or not."""

    def open_line(self, columns: Array, is_clamped: Array) -> tuple[Records, Floats]:
        """Prepare some columns for `descend`; return their terms and standard deviations."""

    def descend(self, output: int, descent: DescentParams) -> Floats:
        """Step the intercept and then each slope in turn, margins included; return the steps."""

    def ramp_sums(self, curve: MonotoneSpline, output: int) -> Floats:
        """The sums that `solve_ramps` takes."""

    def add_curve(self, curve: MonotoneSpline, feet: Floats, rises: Floats, output: int) -> None:
        """Add a curve to the margins: each ramp's foot and rise, then those of missing values."""

    def hide(self, hidden: Ensemble) -> None:
        """Take some earlier trees out of the margins."""

    def restore(self, factor: float) -> None:
        """Put the hidden trees back, multiplied by a factor."""

    def margins(self, rows: Array | slice) -> Floats:
        """The margins (outputs, rows) of some rows."""


class Learner(Protocol):
    """Turns the current gradients into trees, and adds those to the margins."""

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        """A whole number of trees for each output."""
