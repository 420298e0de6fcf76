"""The learners that make trees: one grows new trees, and one fits new leaves to old trees."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood._runtime.jit import gil_kernel
from slopewood._runtime.numba_hooks import with_fixed_types
from slopewood._runtime.parallel import TaskQueue
from slopewood.data.binning import FIRST_CATEGORY_BIN, Feature
from slopewood.data.encoding import CATEGORIES_PER_FEATURE
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, Ensemble, Tree, copy_records
from slopewood.tree.growth_policy import N_NODES
from slopewood.tree.interfaces import TreeBuilder, TreeRefitter
from slopewood.tree.leaf_values import LeafConstraints, apply_constraints, set_steps
from slopewood.tree.linear_leaves import Ridge, list_terms, solve_leaves
from slopewood.tree.sampling import ALL_ROWS, Sampler
from slopewood.tree.split_gain import SplitParams
from slopewood.tree.split_policy import category_goes_right

_NO_BOUNDS = np.empty((0, 2))


@dataclass(frozen=True)
class LeafFitter:
    """Fits the leaves of the tree that a back end has just grown or followed."""

    backend: TreeBuilder
    queue: TaskQueue
    split_params: SplitParams
    constraints: LeafConstraints
    ridge: Ridge
    has_slope: Array  # by column
    levels: Floats | None  # by output: the quantile of the residuals that replaces a Newton step

    @cached_property
    def _is_constrained(self) -> bool:
        return self.constraints.is_active

    @cached_property
    def _set_steps(self) -> Callable[..., None]:
        return with_fixed_types(set_steps)

    def fit(
        self, nodes: Records, categories: Array, output: int, rate: float, is_linear: bool
    ) -> Tree:
        """Fill in the nodes' values for one output, and add the tree to the margins."""
        backend = self.backend
        backend.leaf_sums(nodes, output)
        if self.levels is not None:
            backend.leaf_quantiles(nodes, output, self.levels[output])
        bounds, step_rate = _NO_BOUNDS, 1.0 if self._is_constrained else float(rate)
        self._set_steps(nodes, self.split_params, self.levels is not None, step_rate)
        if self._is_constrained:
            apply_constraints(nodes, self.constraints, bounds := np.empty((len(nodes), 2)))
            nodes["value"] *= rate
        terms = NO_TERMS
        if is_linear:
            terms = list_terms(nodes, self.has_slope)
            moments = backend.leaf_moments(nodes, terms, output)
            terms = solve_leaves(
                self.queue, nodes, terms, moments, self.ridge, self.constraints, bounds, rate
            )
        tree = Tree(nodes, categories, terms, rate)
        backend.add_tree(tree, output)
        return tree


@dataclass(frozen=True)
class Forest:
    """Which trees one round grows."""

    outputs: Sequence[range]  # the outputs in each range share a tree's splits
    n_parallel_trees: int
    is_linear: bool


@gil_kernel
def _list_categories(nodes: Records, splits: Records, first_codes: Array, codes: Array) -> int:
    """List the category codes that go right, and count them. If `codes` is empty, only count."""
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
    """Grows a round's trees, for every growth policy and on every back end."""

    def __init__(
        self, features: Sequence[Feature], forest: Forest, sampler: Sampler, leaves: LeafFitter
    ) -> None:
        self._backend = leaves.backend
        self._forest = forest
        self._sampler = sampler
        self._leaves = leaves
        self._has_categories = any(feature.edges is None for feature in features)
        self._first_codes = np.array([feature.first_category for feature in features], np.int32)

    def learn(self, round_: int, rate: float) -> list[Tree]:
        backend, forest, sampler = self._backend, self._forest, self._sampler
        # Without the guard, linear leaves work as in LightGBM, whose first round is constant.
        is_linear = forest.is_linear and (round_ > 0 or self._leaves.ridge.is_guarded)
        tree_rate = rate / forest.n_parallel_trees
        trees = []
        for index in range(forest.n_parallel_trees):
            backend.sample(sampler.rows(round_, index))
            for outputs in forest.outputs:
                frontier = backend.grow(outputs, sampler.features(round_, index, outputs[0]))
                grown = copy_records(frontier.nodes[: frontier.sizes[N_NODES]])
                codes = self._category_codes(grown, frontier.splits)
                for output in outputs:
                    nodes = grown if output == outputs[-1] else copy_records(grown)
                    trees.append(self._leaves.fit(nodes, codes, output, tree_rate, is_linear))
        return trees

    def _category_codes(self, nodes: Records, splits: Records) -> Array:
        """Turn each categorical split's bins into the category codes that go right."""
        if not self._has_categories:
            return NO_CATEGORIES
        n_codes = _list_categories(nodes, splits, self._first_codes, NO_CATEGORIES)
        codes = np.empty(n_codes, np.int32)
        if n_codes:
            _list_categories(nodes, splits, self._first_codes, codes)
        return codes


class Refresher:
    """Fits new leaves to an ensemble's trees. Each tree keeps its splits and its learning rate."""

    def __init__(self, backend: TreeRefitter, ensemble: Ensemble, leaves: LeafFitter) -> None:
        self._backend = backend
        self._ensemble = ensemble
        self._is_line = ensemble.is_line
        self._leaves = leaves

    def learn(self, round_: int, rate: float) -> list[Tree]:
        trees = []
        self._backend.sample(ALL_ROWS)
        for index in range(*self._ensemble.round_starts[round_ : round_ + 2]):
            if not self._is_line[index]:
                old = self._ensemble.tree(index)
                output = index % self._ensemble.n_outputs
                nodes = copy_records(old.nodes)
                for name in "first", "size", "value", "intercept":
                    nodes[name][nodes["left"] == 0] = 0
                self._backend.follow(nodes, old.categories, output)
                is_linear = len(old.terms) > 0
                trees.append(self._leaves.fit(nodes, old.categories, output, old.rate, is_linear))
        return trees
