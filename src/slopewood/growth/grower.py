"""The one grower."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Array, Records
from slopewood.data.features import FIRST_CATEGORY_BIN, Feature
from slopewood.growth.frontier import N_NODES, Policy, Thresholds, advance, new_frontier, set_values
from slopewood.growth.linear import Ridge, list_terms, solve_leaves
from slopewood.growth.seams import Rows
from slopewood.growth.split import Rules
from slopewood.model.ensemble import NO_CATEGORIES, NO_TERMS, Tree, copy_records
from slopewood.spread import Board


class Grower:
    """Grows a tree on a back end's current gradients. `ridge` makes its leaves linear."""

    def __init__(
        self,
        board: Board,
        features: Sequence[Feature],
        is_exact: bool,
        policy: Policy,
        rules: Rules,
        learning_rate: float,
        ridge: Ridge | None,
    ) -> None:
        self._board, self._rules = board, rules
        self._learning_rate, self._ridge = learning_rate, ridge
        numeric = [feature for feature in features if feature.edges is not None]
        edges = [part for feature in numeric for part in (feature.edges, [np.inf])]
        first_edge = np.cumsum([0, *(feature.n_bins for feature in numeric)], dtype=np.int64)
        thresholds = Thresholds(np.concatenate([[], *edges]), first_edge, is_exact)
        self._frontier = new_frontier(policy, thresholds)
        self._has_categories = len(numeric) < len(features)
        self._first_category = np.array([feature.first_category for feature in features], np.int32)
        self._has_slope = np.zeros(max((f.column for f in features), default=0) + 1, bool)
        self._has_slope[[feature.column for feature in numeric]] = True

    def grow(self, rows: Rows, round_: int, output: int, allowed: Array) -> Tree:
        """One output's tree for a round, split on the `allowed` features."""
        frontier = self._frontier
        frontier.sizes[:] = 0
        rows.open_root(output, allowed)
        while advance(frontier):
            rows.expand(frontier)
        nodes = copy_records(frontier.nodes[: frontier.sizes[N_NODES]])
        rows.leaf_sums(nodes)
        set_values(nodes, self._rules, self._learning_rate)
        terms = NO_TERMS
        # Unguarded leaves follow LightGBM's, whose first round is constant.
        if self._ridge and (round_ > 0 or self._ridge.is_guarded):
            terms = list_terms(nodes, frontier.depth, self._has_slope)
            moments = rows.leaf_moments(nodes, terms)
            terms = solve_leaves(self._board, nodes, terms, moments, self._ridge)
        categories = self._list_categories(nodes) if self._has_categories else NO_CATEGORIES
        return Tree(nodes, categories, terms)

    def _list_categories(self, nodes: Records) -> Array:
        """Turn each categorical test's bins into the codes that go right."""
        splits = self._frontier.splits[: len(nodes)]
        tests = np.flatnonzero(splits["is_categorical"] & (nodes["left"] > 0))
        words = splits["right_bins"][tests].astype("<u8")
        bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
        test, offset = np.nonzero(bits[:, FIRST_CATEGORY_BIN:])
        sizes = np.bincount(test, minlength=len(tests))
        nodes["first"][tests], nodes["size"][tests] = np.cumsum(sizes) - sizes, sizes
        codes: Array = self._first_category[splits["feature"][tests]][test] + offset
        return codes.astype(np.int32)
