"""The one form in which trees are stored, whatever grew them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, Ints, Records

NODE = np.dtype(
    [
        ("threshold", "f8"),  # a number below it goes left
        ("value", "f8"),  # the constant output, learning rate included
        ("column", "i4"),
        ("left", "i4"),  # within the tree; the right child is next; 0 in a leaf
        ("first", "i4"),  # within the tree: a test's first category, or a leaf's first term
        ("size", "i4"),  # how many of those; the listed categories go right
        ("missing_left", "?"),
        ("intercept", "f8"),  # of a leaf with terms
        ("grad_sum", "f8"),
        ("hess_sum", "f8"),
        ("gain", "f8"),
        ("n_rows", "i8"),
    ],
    align=True,
)
# A term adds slope * (clip(x, low, high) - centre) to its leaf's intercept.
TERM = np.dtype(
    [("slope", "f8"), ("centre", "f8"), ("low", "f8"), ("high", "f8"), ("column", "i8")]
)


class Tree(NamedTuple):
    """Nodes, each after its parent, with the sorted category codes and terms they point to."""

    nodes: Records
    categories: NDArray[np.int32]
    terms: Records


NO_CATEGORIES = np.empty(0, np.int32)
NO_TERMS = np.empty(0, TERM)
_EMPTY = Tree(np.empty(0, NODE), NO_CATEGORIES, NO_TERMS)


def copy_records(*parts: Records) -> Records:
    """Join record arrays as bytes: faster than field by field, and the padding is defined."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


@dataclass(frozen=True, eq=False)
class Ensemble:
    """Trees end to end. Tree t adds to output `t % n_outputs`, so a round is `n_outputs` trees."""

    baseline: Floats
    nodes: Records
    categories: NDArray[np.int32]
    terms: Records
    starts: Ints  # (n_trees + 1, 3): where each tree begins in the three arrays above

    @classmethod
    def of(cls, baseline: Floats, trees: Sequence[Tree]) -> "Ensemble":
        """Join trees."""
        trees = [_EMPTY, *trees]
        starts = np.cumsum([[len(part) for part in tree] for tree in trees], axis=0, dtype=np.int64)
        nodes, categories, terms = (copy_records(*parts) for parts in zip(*trees, strict=True))
        return cls(baseline, nodes, categories, terms, starts)

    @property
    def n_outputs(self) -> int:
        """Margins for each row."""
        return len(self.baseline)

    @property
    def n_trees(self) -> int:
        """Trees over all outputs."""
        return len(self.starts) - 1

    @property
    def n_rounds(self) -> int:
        """Trees for each output."""
        return self.n_trees // self.n_outputs

    def starting_margins(self, n_rows: int, start_margin: Floats | None) -> Floats:
        """Margins (outputs, rows) before the first tree."""
        return (
            self.baseline[:, None].repeat(n_rows, 1)
            if start_margin is None
            else start_margin.copy()
        )

    def tree(self, index: int) -> Tree:
        """A view of one tree."""
        node, category, term = map(slice, self.starts[index], self.starts[index + 1])
        return Tree(self.nodes[node], self.categories[category], self.terms[term])

    def trees(self, first_round: int, stop_round: int) -> list[Tree]:
        """Views of the trees of a range of rounds."""
        n_outputs = self.n_outputs
        return [self.tree(t) for t in range(first_round * n_outputs, stop_round * n_outputs)]
