"""What the boosting loop and the grower ask of a back end."""

from typing import Protocol

from slopewood.arrays import Array, Floats, Records
from slopewood.growth.frontier import Frontier
from slopewood.growth.linear import Moments
from slopewood.model.ensemble import Tree


class Rows(Protocol):
    """Owns everything that is as long as the data, and hands back only small results."""

    def begin_round(self, share: float, key: int) -> None:
        """Compute gradients, and sample the rows for which `uniform(key, row) < share`."""

    def open_root(self, output: int, allowed: Array) -> None:
        """Start a tree that may split on the allowed features, with every row in its root."""

    def expand(self, frontier: Frontier) -> None:
        """Send the batch's rows to their children, and find the best split of each new leaf.

        To save round trips, a back end may then `advance` and repeat.
        """

    def leaf_sums(self, nodes: Records) -> None:
        """Give each leaf the unrounded sums of its sampled rows' gradients and Hessians."""

    def leaf_moments(self, nodes: Records, terms: Records) -> Moments:
        """Moments of each leaf's sampled rows over its terms' columns; sets the terms' ranges."""

    def add(self, tree: Tree) -> None:
        """Add the tree just grown to the margins of all rows, sampled or not."""

    def margins(self, rows: Array | slice) -> Floats:
        """The margins (outputs, rows) of some rows."""
