"""The flat arrays in which all trees are stored, whichever booster grew them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Records

NODE = np.dtype(
    [
        ("threshold", "f8"),  # a number below it goes left
        ("value", "f8"),  # the constant output, learning rate included
        ("column", "i4"),  # the feature that a split reads
        ("left", "i4"),  # within the tree; the right child is next; 0 in a leaf
        ("first", "i4"),  # within the tree: a split's first category, or a leaf's first term
        ("size", "i4"),  # the number of categories or terms; the listed categories go right
        ("missing_left", "?"),
        ("fills_missing", "?"),  # in a leaf, a missing value counts as its term's centre
        ("intercept", "f8"),  # of a leaf with terms
        ("grad_sum", "f8"),
        ("hess_sum", "f8"),
        ("gain", "f8"),
        ("n_rows", "i8"),
    ],
    align=True,
)
# A linear leaf's term adds slope * (clip(x, low, high) - centre) to the leaf's intercept.
TERM = np.dtype(
    [("slope", "f8"), ("centre", "f8"), ("low", "f8"), ("high", "f8"), ("column", "i8")]
)
NO_CATEGORIES = np.empty(0, np.int32)
NO_TERMS = np.empty(0, TERM)
_EMPTY = np.empty(0, NODE), NO_CATEGORIES, NO_TERMS


class Tree(NamedTuple):
    """Nodes, each after its parent, with the sorted category codes and terms they point to."""

    nodes: Records
    categories: NDArray[np.int32]
    terms: Records
    rate: float = 1.0  # the learning rate, which its values already include

    def scaled(self, factor: float) -> "Tree":
        """A copy whose outputs are multiplied."""
        nodes, terms = _scaled(self.nodes, self.terms, factor, factor)
        return Tree(nodes, self.categories, terms, factor * self.rate)


def copy_records(*parts: Records) -> Records:
    """Join record arrays as bytes: faster than field by field, and the padding is defined."""
    return np.frombuffer(bytearray().join([part.tobytes() for part in parts]), parts[0].dtype)


def _scaled(nodes: Records, terms: Records, by_node: Any, by_term: Any) -> tuple[Records, Records]:
    nodes, terms = copy_records(nodes), copy_records(terms)
    nodes["value"] *= by_node
    nodes["intercept"] *= by_node
    terms["slope"] *= by_term
    return nodes, terms


def _starts(sizes: Any, shape: tuple[int, ...] = ()) -> Ints:
    """Cumulative sums that start at 0. Each size has the given shape."""
    padded = np.concatenate([np.zeros((1, *shape), np.int64), np.reshape(sizes, (-1, *shape))])
    return padded.cumsum(0, np.int64)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees stored end to end.

    Tree t adds to output `t % n_outputs`, and a round has equally many trees for each output.
    """

    baseline: Floats
    nodes: Records
    categories: NDArray[np.int32]
    terms: Records
    starts: Ints  # (n_trees + 1, 3): where each tree begins in the three arrays above
    rates: Floats  # by tree
    round_starts: Ints  # each round's first tree, and then the number of trees

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Dask and joblib can unpickle read-only arrays, for which Numba would compile again.
        for name, array in state.items():
            vars(self)[name] = array if array.flags.writeable else np.array(array)

    @classmethod
    def of(cls, baseline: Floats, rounds: Sequence[Sequence[Tree]] = ()) -> "Ensemble":
        """An ensemble from each round's trees."""
        trees = [tree for round_trees in rounds for tree in round_trees]
        starts = _starts([[len(part) for part in tree[:3]] for tree in trees], (3,))
        nodes, categories, terms = (copy_records(*p) for p in zip(_EMPTY, *trees, strict=False))
        rates = np.array([tree.rate for tree in trees], np.float64)
        round_starts = _starts([len(round_trees) for round_trees in rounds if round_trees])
        return cls(baseline, nodes, categories, terms, starts, rates, round_starts)

    def followed_by(self, other: "Ensemble") -> "Ensemble":
        """An ensemble whose margins are the sum of both."""
        return Ensemble(
            self.baseline + other.baseline,
            copy_records(self.nodes, other.nodes),
            np.append(self.categories, other.categories),
            copy_records(self.terms, other.terms),
            np.concatenate([self.starts, other.starts[1:] + self.starts[-1]]),
            np.append(self.rates, other.rates),
            np.append(self.round_starts, other.round_starts[1:] + self.n_trees),
        )

    def with_last_round_extended(self, trees: Sequence[Tree]) -> "Ensemble":
        """A copy with more trees in its last round. They add to the outputs in turn."""
        if not trees:
            return self
        joined = self.followed_by(Ensemble.of(np.zeros_like(self.baseline), [trees]))
        round_starts = np.delete(joined.round_starts, -2) if self.n_rounds else joined.round_starts
        return replace(joined, round_starts=round_starts)

    def scaled(self, factors: Floats | float) -> "Ensemble":
        """A copy in which each tree's outputs are multiplied. The baseline stays."""
        factors = np.broadcast_to(factors, self.n_trees)
        n_nodes, _, n_terms = np.diff(self.starts, axis=0).T
        by_node, by_term = factors.repeat(n_nodes), factors.repeat(n_terms)
        nodes, terms = _scaled(self.nodes, self.terms, by_node, by_term)
        return replace(self, nodes=nodes, terms=terms, rates=self.rates * factors)

    def regrouped(self, trees: Ints, rounds: Ints) -> "Ensemble":
        """A copy with the listed trees. `rounds` has a rising label for each one's round."""
        sizes = np.diff(self.starts, axis=0)[trees]
        starts = _starts(sizes, (3,))
        parts = []
        for j, part in enumerate((self.nodes, self.categories, self.terms)):
            shifts = (self.starts[trees, j] - starts[:-1, j]).repeat(sizes[:, j])
            cells = part.view(f"V{part.itemsize}").take(np.arange(len(shifts)) + shifts)
            parts.append(cells.view(part.dtype))
        round_starts = np.append(np.unique(rounds, return_index=True)[1], len(trees))
        nodes, categories, terms = parts
        return Ensemble(
            self.baseline, nodes, categories, terms, starts, self.rates[trees], round_starts
        )

    def only(self, is_kept: Array) -> "Ensemble":
        """A copy with only some trees, and the rounds that keep any."""
        trees = np.flatnonzero(is_kept)
        return self.regrouped(trees, np.searchsorted(self.round_starts, trees, "right"))

    def sliced(self, first_round: int, stop_round: int) -> "Ensemble":
        """A copy with only a range of rounds."""
        trees = np.arange(self.n_trees)
        first, stop = self.round_starts[[first_round, stop_round]]
        return self.only((first <= trees) & (trees < stop))

    @property
    def n_outputs(self) -> int:
        """The number of raw scores for each row."""
        return len(self.baseline)

    @property
    def n_trees(self) -> int:
        """The number of trees, over all outputs."""
        return len(self.starts) - 1

    @property
    def n_rounds(self) -> int:
        """The number of boosting rounds."""
        return len(self.round_starts) - 1

    @property
    def is_line(self) -> Array:
        """Which trees are lines: linear models, stored as one leaf that fills in gaps."""
        return self.nodes["fills_missing"][self.starts[:-1, 0]]

    def used_features(self) -> list[int]:
        """The features that splits or linear leaves read, in order."""
        split_on = self.nodes["column"][self.nodes["left"] > 0]
        return np.union1d(split_on, self.terms["column"]).tolist()

    def starting_margins(
        self, n_rows: int, start_margin: Floats | None, offset: Floats | None
    ) -> Floats:
        """Margins (outputs, rows) before the first tree."""
        if start_margin is None:
            margin = self.baseline[:, None].repeat(n_rows, 1)
        else:
            margin = start_margin.copy()
        return margin if offset is None else margin + offset

    def tree(self, index: int) -> Tree:
        """A view of one tree."""
        node, category, term = map(slice, self.starts[index], self.starts[index + 1])
        return Tree(
            self.nodes[node], self.categories[category], self.terms[term], self.rates[index]
        )

    def rounds(self) -> list[list[Tree]]:
        """Views of the trees, round by round."""
        return [[*map(self.tree, range(*span))] for span in pairwise(self.round_starts.tolist())]
