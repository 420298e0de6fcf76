"""An ensemble rewritten as tests on bytes, for the block kernel.

For a block of rows, each column is first turned into *strips* of one byte a row. A numeric column
has two for each 254 thresholds: its bins with missing values lowest, and with them highest. A
categorical column has one for each eight categories, with a bit for each.

A row's leaf is a byte too, so a larger tree is cut into *pieces*. Each has a run of its leaves and
the tests above them, and gives 0 for the rows that turn away from that run.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slopewood.arrays import Array, Floats, Ints, Records
from slopewood.data.search import MOST_EDGES, ladders
from slopewood.jit import kernel
from slopewood.model.ensemble import Ensemble
from slopewood.predict.flat import flat_nodes, tree_of_nodes
from slopewood.predict.slopes import Slopes, compile_slopes

BLOCK = 256
MOST_LEAVES = 256
_PIECE_LEAVES = 200  # of a larger tree; the other numbers are for the ways that lead elsewhere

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
    """Strips to compute, and each piece's tests and leaves, output by output."""

    numeric: Ints  # the column of each pair of strips
    ladders: Array
    categorical: Ints  # (columns, 3): column, first strip, stop strip
    masks: Ints  # (entries, 2): a strip, and its bits that go right
    tests: Records
    test_starts: Ints
    leaf_values: Floats
    leaf_starts: Ints
    output_starts: Ints  # each output's first piece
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


class _Pieces(NamedTuple):
    tests: Ints  # the node of each
    sides: Ints  # (2, tests): the first leaf on the left and on the right, within the piece
    test_starts: Ints
    leaves: Ints  # the node of each, or -1 where it stands for other pieces' leaves
    leaf_starts: Ints
    output_starts: Ints


def _cut_pieces(ensemble: Ensemble, nodes: Records) -> _Pieces | None:
    """None if some tree is so deep that a piece has too many leaves."""
    n_leaves, first_leaf = np.zeros((2, len(nodes)), np.int64)
    _number_leaves(ensemble.nodes, ensemble.starts, n_leaves, first_leaf)
    tree, totals = tree_of_nodes(ensemble), n_leaves[ensemble.starts[:-1, 0]]
    runs = np.where(totals <= MOST_LEAVES, totals, _PIECE_LEAVES)
    # Leaves are numbered so that a piece's own are those from its number times MOST_LEAVES on.
    by_output = np.arange(ensemble.n_trees).reshape(-1, ensemble.n_outputs).T
    stops = np.cumsum(-(-totals // runs)[by_output])
    first_piece = np.empty(ensemble.n_trees, np.int64)
    first_piece[by_output.ravel()] = np.append(0, stops[:-1])
    pieces, ranks = np.divmod(first_leaf, runs[tree])
    numbers = (first_piece[tree] + pieces) * MOST_LEAVES + ranks
    spans = (first_leaf + n_leaves - 1) // runs[tree] - pieces + 1
    if spans.sum() > 2 * len(nodes):
        return None
    # Each node is listed once for each piece that it has leaves in.
    listed = np.arange(len(nodes)).repeat(spans)
    piece = (
        numbers[listed] // MOST_LEAVES + np.arange(len(listed)) - (spans.cumsum() - spans)[listed]
    )
    is_test = nodes["left"][listed] > 0
    order = np.argsort(piece[is_test], kind="stable")
    tests, owners = listed[is_test][order], piece[is_test][order]
    n_numbers = stops[-1] * MOST_LEAVES
    sides = [owners * n_numbers + numbers[own] for own in (tests, nodes["left"][tests] + 1)]
    own_leaves = piece[~is_test] * n_numbers + numbers[listed[~is_test]]
    reached, places = np.unique(np.concatenate([*sides, own_leaves]), return_inverse=True)
    leaf_starts = np.searchsorted(reached, np.arange(stops[-1] + 1) * n_numbers)
    if np.diff(leaf_starts).max() > MOST_LEAVES:
        return None
    leaves = np.full(len(reached), -1)
    leaves[places[2 * len(tests) :]] = listed[~is_test]
    return _Pieces(
        tests,
        places[: 2 * len(tests)].reshape(2, -1) - leaf_starts[owners],
        np.searchsorted(owners, np.arange(stops[-1] + 1)),
        leaves,
        leaf_starts,
        np.append(0, stops.reshape(by_output.shape)[:, -1]),
    )


def compile_program(ensemble: Ensemble, dtype: DTypeLike) -> tuple[Program, Slopes | None] | None:
    """The program for cells of one float type, with its linear leaves; None for very deep trees."""
    nodes = flat_nodes(ensemble)
    if (pieces := _cut_pieces(ensemble, nodes)) is None:
        return None
    tests, inner = np.zeros(len(nodes), TEST), np.flatnonzero(nodes["left"])
    has_list = nodes["size"][inner] > 0
    numeric, edges = _numeric_tests(nodes, inner[~has_list], tests)
    n_strips = 2 * len(numeric)
    categorical, masks = np.zeros((0, 3), np.int64), np.zeros((0, 2), np.int64)
    if has_list.any():
        codes = ensemble.categories
        categorical, masks = _categorical_tests(nodes, inner[has_list], codes, n_strips, tests)
        n_strips = int(categorical[-1, 2])
    tests = tests[pieces.tests]
    tests["first_leaf"], tests["right_leaf"] = pieces.sides
    leaves = {
        name: np.append(nodes[name], 0)[pieces.leaves]
        for name in ("value", "intercept", "first", "size")
    }
    program = Program(
        numeric,
        ladders(edges, dtype),
        categorical,
        masks,
        tests,
        pieces.test_starts,
        np.append(leaves["value"], 0.0),
        pieces.leaf_starts,
        pieces.output_starts,
        n_strips,
    )
    terms = ensemble.terms
    return program, compile_slopes(leaves, pieces.leaf_starts, terms) if len(terms) else None
