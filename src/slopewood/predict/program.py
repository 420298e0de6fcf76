"""An ensemble rewritten as tests on bytes, for the block kernel.

For a block of rows, each column is first turned into *strips* of one byte a row. A numeric column
has two for each 254 thresholds: its bins with missing values lowest, and with them highest. A
categorical column has one for each eight categories, with a bit for each.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slopewood.arrays import Array, Floats, Ints, Records
from slopewood.data.search import MOST_EDGES, ladders
from slopewood.jit import kernel
from slopewood.model.ensemble import Ensemble

BLOCK = 256
MOST_LEAVES = 256

# Leaves are numbered from the left. A row stands at the first leaf under its current node.
TEST = np.dtype(
    [
        ("strip", "i4"),  # for categories, the first of `n_masks` entries in `masks`
        ("n_masks", "i4"),
        ("cut", "u1"),  # bins from this one up go right
        ("first_leaf", "u1"),
        ("right_leaf", "u1"),
    ],
    align=True,
)


class Program(NamedTuple):
    """Strips to compute, and each tree's tests and leaves."""

    numeric: Ints  # the column of each pair of strips
    ladders: Array
    categorical: Ints  # (columns, 3): column, first strip, stop strip
    masks: Ints  # (entries, 2): a strip, and its bits that go right
    tests: Records
    test_starts: Ints
    leaf_nodes: Ints
    leaf_values: Floats
    leaf_starts: Ints
    n_strips: int


@kernel
def _number_leaves(nodes: Records, starts: Ints, n_leaves: Ints, first_leaf: Ints) -> None:
    for tree in range(len(starts) - 1):
        root, stop = starts[tree, 0], starts[tree + 1, 0]
        for index in range(stop - 1, root - 1, -1):
            left = root + nodes[index].left
            n_leaves[index] = n_leaves[left] + n_leaves[left + 1] if left > root else 1
        for index in range(root, stop):
            left = root + nodes[index].left
            if left > root:
                first_leaf[left] = first_leaf[index]
                first_leaf[left + 1] = first_leaf[index] + n_leaves[left]


def _run_starts(*keys: Array) -> Array:
    """Which elements differ from the one before in any key."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def _numeric_tests(nodes: Records, chosen: Array, tests: Records) -> tuple[Ints, list[Floats]]:
    """Fill in the chosen tests; return the column and edges of each pair of strips."""
    order = chosen[np.lexsort((nodes["threshold"][chosen], nodes["column"][chosen]))]
    column, threshold = nodes["column"][order], nodes["threshold"][order]
    is_new, new_column = _run_starts(column, threshold), _run_starts(column)
    distinct = np.cumsum(is_new) - 1
    rank = (distinct - np.maximum.accumulate(np.where(new_column, distinct, 0))) % (MOST_EDGES - 1)
    opens_pair = is_new & (rank == 0)
    missing_right = ~nodes["missing_left"][order]
    tests["strip"][order] = 2 * (np.cumsum(opens_pair) - 1) + missing_right
    tests["cut"][order] = rank + 2 - missing_right
    edges = np.insert(threshold[is_new], distinct[opens_pair], -np.inf)
    bounds = distinct[opens_pair] + np.arange(opens_pair.sum())
    return column[opens_pair].astype(np.int64), np.split(edges, bounds)[1:]


def _categorical_tests(
    nodes: Records, chosen: Array, codes: Array, first_strip: int, tests: Records
) -> tuple[Ints, Ints]:
    """Fill in the chosen tests; return `categorical` and `masks`. Bit 0 is for missing values."""
    sends_missing = chosen[~nodes["missing_left"][chosen]]
    owner = np.concatenate([sends_missing, np.repeat(chosen, nodes["size"][chosen])])
    order = np.argsort(owner, kind="stable")
    owner, bit = owner[order], np.append(np.zeros(len(sends_missing), np.int64), codes + 1)[order]
    columns, column_rank = np.unique(nodes["column"][owner], return_inverse=True)
    n_strips = np.zeros(len(columns), np.int64)
    np.maximum.at(n_strips, column_rank, bit // 8 + 1)
    stops = first_strip + np.cumsum(n_strips)
    strip = (stops - n_strips)[column_rank] + bit // 8
    firsts = np.flatnonzero(_run_starts(owner, strip))
    masks = np.column_stack([strip[firsts], np.bitwise_or.reduceat(1 << bit % 8, firsts)])
    tests["strip"][chosen] = np.searchsorted(owner[firsts], chosen)
    tests["n_masks"][chosen] = np.bincount(owner[firsts])[chosen]
    return np.column_stack([columns, stops - n_strips, stops]), masks


def compile_program(ensemble: Ensemble, dtype: DTypeLike) -> Program:
    """The program for trees of at most `MOST_LEAVES` leaves, and cells of one float type."""
    nodes, roots = ensemble.nodes, ensemble.starts[:, 0]
    n_leaves, first_leaf = np.zeros((2, len(nodes)), np.int64)
    _number_leaves(nodes, ensemble.starts, n_leaves, first_leaf)
    tree = np.repeat(np.arange(ensemble.n_trees), np.diff(roots))
    inner, leaves = np.flatnonzero(nodes["left"]), np.flatnonzero(nodes["left"] == 0)
    tests = np.zeros(len(nodes), TEST)
    tests["first_leaf"] = first_leaf
    tests["right_leaf"][inner] = first_leaf[roots[tree[inner]] + nodes["left"][inner] + 1]
    has_list = nodes["size"][inner] > 0
    numeric, edges = _numeric_tests(nodes, inner[~has_list], tests)
    n_strips = 2 * len(numeric)
    categorical, masks = np.zeros((0, 3), np.int64), np.zeros((0, 2), np.int64)
    if has_list.any():
        codes = ensemble.categories
        categorical, masks = _categorical_tests(nodes, inner[has_list], codes, n_strips, tests)
        n_strips = int(categorical[-1, 2])
    leaf_starts = (roots + np.arange(len(roots))) // 2
    leaf_nodes = np.empty(len(leaves), np.int64)
    leaf_nodes[leaf_starts[tree[leaves]] + first_leaf[leaves]] = leaves
    return Program(
        numeric,
        ladders(edges, dtype),
        categorical,
        masks,
        tests[inner],
        roots - leaf_starts,
        leaf_nodes,
        np.append(nodes["value"][leaf_nodes], 0.0),
        leaf_starts,
        n_strips,
    )
