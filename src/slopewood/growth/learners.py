"""What a round can add: new trees, or new leaves on old trees."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slopewood.arrays import Array, Records
from slopewood.data.features import FIRST_CATEGORY_BIN, Feature
from slopewood.growth.frontier import N_NODES, Policy, advance, new_frontier, thresholds_of
from slopewood.growth.leaves import LeafFitter
from slopewood.growth.sampling import Draw, Sampler
from slopewood.growth.seams import Rows
from slopewood.model.ensemble import NO_CATEGORIES, Ensemble, Tree, copy_records


@dataclass(frozen=True)
class Forest:
    """The trees of one round."""

    outputs: Sequence[range]  # those that share a tree
    n_members: int
    is_linear: bool
    recuts: bool


class Grower:
    """The one grower."""

    def __init__(
        self,
        features: Sequence[Feature],
        is_exact: bool,
        policy: Policy,
        forest: Forest,
        sampler: Sampler,
        leaves: LeafFitter,
    ) -> None:
        self._forest, self._sampler, self._leaves = forest, sampler, leaves
        self._frontier = new_frontier(policy, thresholds_of(features, is_exact))
        self._has_categories = any(feature.edges is None for feature in features)
        self._first_category = np.array([feature.first_category for feature in features], np.int32)

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        frontier, forest, trees = self._frontier, self._forest, []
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
        splits = self._frontier.splits[: len(nodes)]
        tests = np.flatnonzero(splits["is_categorical"] & (nodes["left"] > 0))
        if not len(tests):
            return NO_CATEGORIES
        words = splits["right_bins"][tests].astype("<u8")
        bits = np.unpackbits(words.view(np.uint8), axis=1, bitorder="little")
        test, offset = np.nonzero(bits[:, FIRST_CATEGORY_BIN:])
        sizes = np.bincount(test, minlength=len(tests))
        nodes["first"][tests], nodes["size"][tests] = np.cumsum(sizes) - sizes, sizes
        codes: Array = self._first_category[splits["feature"][tests]][test] + offset
        return codes.astype(np.int32)


class Refresher:
    """Fits new leaves to an ensemble's trees, each at the rate that it had."""

    def __init__(self, old: Ensemble, leaves: LeafFitter) -> None:
        self._old, self._is_line, self._leaves = old, old.is_line, leaves

    def learn(self, rows: Rows, round_: int, rate: float) -> list[Tree]:
        trees = []
        rows.sample(Draw(1.0))
        for index in range(*self._old.round_starts[round_ : round_ + 2]):
            if not self._is_line[index]:
                old, output = self._old.tree(index), index % self._old.n_outputs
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
