"""What a round can add: new trees, or new leaves on old trees.

From a tree's shape to its outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood._runtime.jit import gil_kernel
from slopewood._runtime.parallel import TaskQueue
from slopewood.data.binning import FIRST_CATEGORY_BIN, Feature
from slopewood.data.encoding import CATEGORIES_PER_FEATURE
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, Ensemble, Tree, copy_records
from slopewood.tree.growth_policy import N_NODES, GrowthPolicy, advance, new_frontier, thresholds_of
from slopewood.tree.interfaces import Rows
from slopewood.tree.leaf_values import LeafConstraints, apply_limits, set_steps
from slopewood.tree.linear_leaves import Ridge, list_terms, solve_leaves
from slopewood.tree.sampling import RowSampling, Sampler
from slopewood.tree.split_gain import SplitParams, category_goes_right


@dataclass(frozen=True)
class LeafFitter:
    """Fits the leaves that a back end's rows are in."""

    queue: TaskQueue
    rules: SplitParams
    limits: LeafConstraints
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
                self.queue, nodes, terms, moments, self.ridge, self.limits, bounds, rate
            )
        tree = Tree(nodes, categories, terms, rate)
        rows.add(tree, output)
        return tree


@dataclass(frozen=True)
class Forest:
    """The trees of one round."""

    outputs: Sequence[range]  # those that share a tree
    n_members: int
    is_linear: bool
    recuts: bool


@gil_kernel
def _list_categories(nodes: Records, splits: Records, first_codes: Array, codes: Array) -> int:
    """Without room for the codes, only count them."""
    n_codes = 0
    for index in range(len(nodes)):
        node, split = nodes[index], splits[index]
        if node.left and split.is_categorical:
            node.first = n_codes
            for bin_ in range(FIRST_CATEGORY_BIN, FIRST_CATEGORY_BIN + CATEGORIES_PER_FEATURE):
                if category_goes_right(bin_, split):
                    if len(codes):
                        codes[n_codes] = first_codes[split.feature] + bin_ - FIRST_CATEGORY_BIN
                    n_codes += 1
            node.size = n_codes - node.first
    return n_codes


class Grower:
    """The one grower."""

    def __init__(
        self,
        features: Sequence[Feature],
        is_exact: bool,
        policy: GrowthPolicy,
        forest: Forest,
        sampler: Sampler,
        leaves: LeafFitter,
    ) -> None:
        self._forest = forest
        self._sampler = sampler
        self._leaves = leaves
        self._frontier = new_frontier(policy, thresholds_of(features, is_exact))
        self._has_categories = any(feature.edges is None for feature in features)
        self._first_category = np.array([feature.first_category for feature in features], np.int32)

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        frontier = self._frontier
        forest = self._forest
        trees = []
        if forest.recuts:
            frontier.thresholds.edges[:] = thresholds_of(rows.recut(), False).edges
        # Unguarded leaves follow LightGBM's, whose first round is constant.
        is_linear = forest.is_linear and (round_ > 0 or self._leaves.ridge.is_guarded)
        for member in range(forest.n_members):
            rows.sample(self._sampler.rows(round_, member))
            for outputs in forest.outputs:
                frontier.sizes[:] = 0
                rows.open_root(outputs, self._sampler.features(round_, member, outputs[0]))
                while advance(frontier):
                    rows.expand(frontier)
                shape = copy_records(frontier.nodes[: frontier.sizes[N_NODES]])
                codes = self._list_categories(shape) if self._has_categories else NO_CATEGORIES
                for output in outputs:
                    nodes = shape if output == outputs[-1] else copy_records(shape)
                    share = rate / forest.n_members
                    trees.append(self._leaves.fit(rows, nodes, codes, output, share, is_linear))
        return trees

    def _list_categories(self, nodes: Records) -> Array:
        """Turn each categorical test's bins into the codes that go right."""
        splits = self._frontier.splits
        first = self._first_category
        codes = np.empty(_list_categories(nodes, splits, first, NO_CATEGORIES), np.int32)
        if len(codes):
            _list_categories(nodes, splits, first, codes)
        return codes


class Refresher:
    """Fits new leaves to an ensemble's trees, each at the rate that it had."""

    def __init__(self, old: Ensemble, leaves: LeafFitter) -> None:
        self._old = old
        self._is_line = old.is_line
        self._leaves = leaves

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        trees = []
        rows.sample(RowSampling(1.0))
        for index in range(*self._old.round_starts[round_ : round_ + 2]):
            if not self._is_line[index]:
                old = self._old.tree(index)
                output = index % self._old.n_outputs
                nodes = copy_records(old.nodes)
                for name in "first", "size", "value", "intercept":
                    nodes[name][nodes["left"] == 0] = 0
                rows.open_root(range(output, output + 1), np.zeros(1, bool))
                rows.follow(nodes, old.categories)
                is_linear = len(old.terms) > 0
                trees.append(
                    self._leaves.fit(rows, nodes, old.categories, output, old.rate, is_linear)
                )
        return trees
