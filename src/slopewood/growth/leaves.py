"""From a tree's shape to its outputs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood.arrays import Array, Floats, Records
from slopewood.growth.linear import Ridge, list_terms, solve_leaves
from slopewood.growth.seams import Rows
from slopewood.growth.split import Rules
from slopewood.growth.values import Limits, apply_limits, set_steps
from slopewood.model.ensemble import NO_TERMS, Tree
from slopewood.spread import Board


@dataclass(frozen=True)
class LeafFitter:
    """Fits the leaves that a back end's rows are in."""

    board: Board
    rules: Rules
    limits: Limits
    ridge: Ridge
    has_slope: Array  # by column
    levels: Floats | None  # by output: the quantile of the residuals that replaces a Newton step

    @cached_property
    def _is_limited(self) -> bool:
        return self.limits.is_active

    def fit(
        self,
        rows: Rows,
        nodes: Records,
        categories: Array,
        output: int,
        rate: float,
        is_linear: bool,
    ) -> Tree:
        """Fill in the nodes for one output, and add the tree to the margins."""
        rows.leaf_sums(nodes, output)
        if self.levels is not None:
            rows.leaf_quantiles(nodes, output, self.levels[output])
        set_steps(nodes, self.rules, self.levels is not None)
        bounds = np.empty((len(nodes) * self._is_limited, 2))
        if self._is_limited:
            apply_limits(nodes, self.limits, bounds)
        nodes["value"] *= rate
        terms = NO_TERMS
        if is_linear:
            terms = list_terms(nodes, self.has_slope)
            moments = rows.leaf_moments(nodes, terms, output)
            terms = solve_leaves(
                self.board, nodes, terms, moments, self.ridge, self.limits, bounds, rate
            )
        tree = Tree(nodes, categories, terms, rate)
        rows.add(tree, output)
        return tree
