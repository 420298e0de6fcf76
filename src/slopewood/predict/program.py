"""An ensemble rewritten as tests on bytes, for the block kernel.

For a block of rows, each column is first turned into *strips* of one byte a row. A numeric column
has two for each 254 thresholds: its bins with missing values lowest, and with them highest. A
categorical column has one for each eight categories, with a bit for each.

How the block kernel finds a row's leaf in each tree: by tests that give a byte, then by steps.

The byte is a *place* in a list of the tree's nodes. A tree is laid out in one of three ways:

- Usually every test is made, and the places are the leaves from left to right.
- A symmetric tree has few distinct tests. Each sets a bit of the byte, and leaves are listed for
  every combination.
- A tree with more leaves than a byte can number is tested only at the top. Its list has the nodes
  just below the top and then all its nodes, and rows walk on from place to place.

Linear leaves for a block of rows, two terms at a time.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed, unsigned
from slopewood._runtime.simd import HAS_WIDE_VECTORS, lane, load, vector
from slopewood.data.bin_edges import MAX_EDGES, ladders
from slopewood.model.ensemble import Ensemble
from slopewood.predict.reference import by_output, flat_nodes, linear_intercepts, read_cell

_MAX_BITS = 8
_MAX_LEAVES = 2**_MAX_BITS
_MAX_TOP_TESTS = 200 if HAS_WIDE_VECTORS else 112  # a step costs as much as 60 tests, or 30

TREE = np.dtype(
    [
        ("first_test", "i8"),
        ("first_mark", "i8"),  # categorical tests below the top, whose results the steps read
        ("stop_test", "i8"),
        ("first_place", "i8"),
        ("stop_place", "i8"),
        ("n_steps", "i8"),
        ("depth", "i8"),
        ("sets_bits", "i8"),
    ]
)
# A row stands at the first place under its current node. A test that sets a bit has it as `right`.
PLACED_TEST = np.dtype([("node", "i8"), ("left", "i8"), ("right", "i8")])
_HEIGHT, _WIDTH, _FIRST, _BIT, _COUNT = range(5)  # rows of the scratch space, by node


class Layout(NamedTuple):
    """Trees output by output, with their tests and places. Nodes are as in `flat_nodes`."""

    trees: Records
    tests: Records
    places: Ints


@inline_jit
def _is_same_test(nodes: Records, categories: Array, one: int, other: int) -> bool:
    a, b = nodes[one], nodes[other]
    is_same = (a.column == b.column) & (a.threshold == b.threshold) & (a.size == b.size)
    for i in range(a.size * is_same):
        is_same &= categories[a.first + i] == categories[b.first + i]
    return is_same & (a.missing_left == b.missing_left)


@internal_jit
def _lay_out_bits(
    nodes: Records, categories: Array, root: int, stop: int, tree: Records, out: Layout, bits: Ints
) -> bool:
    """Say whether the tree has so few distinct tests."""
    tests, n_bits = out.tests, 0
    for index in range(root, stop):
        if nodes[index].left:
            bit = 0
            while bit < n_bits:
                if _is_same_test(nodes, categories, index, tests[tree.first_test + bit].node):
                    break
                bit += 1
            if bit == n_bits:
                if bit == _MAX_BITS or 2 << bit > stop - root:
                    return False
                tests[tree.first_test + bit].node = index
                tests[tree.first_test + bit].right = 1 << bit
                n_bits += 1
            bits[index - root] = bit
    for code in range(1 << n_bits):
        index = root
        while nodes[index].left:
            index = nodes[index].left + (code >> bits[index - root] & 1)
        out.places[tree.first_place + code] = index
    tree.first_mark = tree.stop_test = tree.first_test + n_bits
    tree.stop_place = tree.first_place + (1 << n_bits)
    return True


@internal_jit
def _lay_out_top(
    nodes: Records, root: int, stop: int, tree: Records, out: Layout, scratch: Ints
) -> None:
    """The top is the nodes that are over `n_steps` above their lowest leaf."""
    height, width, first = scratch[_HEIGHT], scratch[_WIDTH], scratch[_FIRST]
    n_tests = (stop - root) // 2
    max_tests = n_tests if n_tests < _MAX_LEAVES else _MAX_TOP_TESTS
    while n_tests > max_tests:
        tree.n_steps += 1
        n_tests -= scratch[_COUNT, tree.n_steps]
    for own in range(stop - root - 1, -1, -1):
        left = nodes[root + own].left - root
        width[own] = width[left] + width[left + 1] if height[own] > tree.n_steps else 1
    tree.stop_test, tree.stop_place = tree.first_test, tree.first_place + width[0]
    first[0], out.places[tree.first_place] = 0, root
    for own in range(stop - root):
        left = nodes[root + own].left - root
        if height[own] > tree.n_steps:
            test = out.tests[tree.stop_test]
            test.node = root + own
            test.left = first[own]
            test.right = first[own] + width[left]
            first[left], first[left + 1] = test.left, test.right
            out.places[tree.first_place + test.left] = root + left
            out.places[tree.first_place + test.right] = root + left + 1
            tree.stop_test += 1
    tree.first_mark = tree.stop_test
    for index in range(root, stop if tree.n_steps else root):
        out.places[tree.stop_place] = index
        tree.stop_place += 1
        if nodes[index].size and 0 < height[index - root] <= tree.n_steps:
            out.tests[tree.stop_test].node = index
            tree.stop_test += 1


@kernel
def _lay_out(nodes: Records, categories: Array, spans: Ints, out: Layout, scratch: Ints) -> None:
    height, counts, n_tests, n_places = scratch[_HEIGHT], scratch[_COUNT], signed(0), signed(0)
    for i in range(len(spans)):
        root, stop, tree = spans[i, 0], spans[i, 1], out.trees[i]
        for own in range(stop - root):
            counts[own] = 0
        for own in range(stop - root - 1, -1, -1):
            left = nodes[root + own].left - root
            height[own] = 1 + max(height[left], height[left + 1]) if left > 0 else 0
            counts[height[own]] += 1
        tree.first_test, tree.first_place, tree.depth = n_tests, n_places, height[0]
        tree.sets_bits = _lay_out_bits(nodes, categories, root, stop, tree, out, scratch[_BIT])
        if not tree.sets_bits:
            _lay_out_top(nodes, root, stop, tree, out, scratch)
        n_tests, n_places = tree.stop_test, tree.stop_place


def lay_out(ensemble: Ensemble, nodes: Records) -> Layout:
    """The layout of an ensemble, given its `flat_nodes`."""
    spans = np.column_stack([ensemble.starts[:-1, 0], ensemble.starts[1:, 0]])[by_output(ensemble)]
    out = Layout(
        np.zeros(ensemble.n_trees, TREE),
        np.zeros(len(nodes) // 2, PLACED_TEST),
        np.zeros(len(nodes) + (_MAX_TOP_TESTS + 1) * ensemble.n_trees, np.int64),
    )
    scratch = np.zeros((_COUNT + 1, np.diff(spans).max()), np.int64)
    _lay_out(nodes, ensemble.categories, spans, out, scratch)
    last = out.trees[-1]
    return Layout(out.trees, out.tests[: last["stop_test"]], out.places[: last["stop_place"]])


STRIDE = 264  # between the columns of a block: no power of 2, which would crowd the cache's sets
_FIELDS = "low", "high", "centre", "slope"
LEAF = np.dtype([("intercept", "f8"), ("first", "u4"), ("stop", "u4")])  # a range of pairs


class Slopes(NamedTuple):
    """Terms in pairs, filled up with ones that add 0."""

    columns: Ints  # which follow a column of zeros in a block
    leaves: Records
    pairs: Floats  # for each pair, a cache line: both terms' values of each of _FIELDS
    offsets: NDArray[np.uint32]  # of each term's column in a block
    is_linear: NDArray[np.bool_]  # by tree


def compile_slopes(leaves: dict[str, Array], firsts: Ints, terms: Records) -> Slopes:
    """Lay out the terms of some trees' leaves, whose `first` counts from the start of `terms`."""
    sizes, n_places = leaves["size"].astype(np.int64), np.diff(firsts, append=len(leaves["size"]))
    n_pairs = (sizes + 1) // 2
    # Most leaves of a tree get as many pairs, so that the processor foresees their loop's end.
    most, n_linear = np.maximum.reduceat(n_pairs, firsts), np.add.reduceat(sizes > 0, firsts)
    usual = np.minimum(most, -(-np.add.reduceat(n_pairs, firsts) // np.maximum(n_linear, 1)) + 1)
    n_pairs = np.maximum(n_pairs, usual.repeat(n_places) * leaves["is_leaf"])
    laid_out = np.zeros(len(sizes), LEAF)
    laid_out["intercept"] = linear_intercepts(leaves)
    laid_out["stop"] = n_pairs.cumsum()
    laid_out["first"] = laid_out["stop"] - n_pairs
    ranks = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    chosen = leaves["first"].repeat(sizes) + ranks
    places = 2 * laid_out["first"].repeat(sizes) + ranks
    pairs = aligned_zeros(8 * n_pairs.sum(), np.float64)
    for index, name in enumerate(_FIELDS):
        pairs[places // 2 * 8 + 2 * index + places % 2] = terms[name][chosen]
    columns, positions = np.unique(terms["column"][chosen], return_inverse=True)
    offsets = np.zeros(2 * n_pairs.sum(), np.uint32)
    offsets[places] = (positions + 1) * STRIDE
    return Slopes(columns, laid_out, pairs, offsets, most > 0)


@internal_jit
def fill_block(slopes: Slopes, cells: Matrix, start: int, n_rows: int, block: Floats) -> None:
    """Copy some rows of the columns that have slopes."""
    for j in range(len(slopes.columns)):
        for i in range(n_rows):
            block[unsigned((j + 1) * STRIDE + i)] = read_cell(cells, start + i, slopes.columns[j])


@internal_jit
def add_linear(
    slopes: Slopes, first_leaf: int, values: Floats, found: Ints, block: Floats, sums: Floats
) -> None:
    """Add what `leaf_output` gives, for the leaves of one tree that a block's rows have found."""
    pairs, offsets = slopes.pairs, slopes.offsets
    for i in range(len(sums)):
        index = unsigned(first_leaf + found[i])
        leaf = slopes.leaves[index]
        total = leaf.intercept
        for pair in range(signed(leaf.first), signed(leaf.stop)):
            first, second = offsets[unsigned(2 * pair)], offsets[unsigned(2 * pair + 1)]
            both = vector((block[unsigned(first + i)], block[unsigned(second + i)]))
            at = 8 * pair
            both = min(max(both, load(pairs, at, 2)), load(pairs, at + 2, 2))
            both = load(pairs, at + 6, 2) * (both - load(pairs, at + 4, 2))
            total = total + lane(both, 0) + lane(both, 1)
        sums[i] += total if abs(total) < np.inf else values[index]


BLOCK = 256
FUSED = 4  # trees that share a pass over the margins, each with a strip for its leaves
_MAX_PLACES = 2**24
# What a row costs in nanoseconds: a pair of strips, a test or mask, and a step on the raw cells.
_PAIR_COST, _TEST_COST, _WALK_COST = 0.5, 0.01, 1.0
_LIST_FACTOR = 2  # on every step, if any test is categorical

TEST = np.dtype(
    [
        ("strip", "i4"),  # for categories, the first of `n_masks` entries in `masks`
        ("n_masks", "i4"),
        ("cut", "u1"),  # bins from this one up go right
        ("left", "u1"),
        ("right", "u1"),
    ],
    align=True,
)
# Adding a row's byte to `turn` carries into the next place, which is above the low byte.
STEP = np.dtype([("first_byte", "u4"), ("turn", "u4")])


class Program(NamedTuple):
    """Strips to compute, and the trees as `Layout` has them."""

    numeric: Ints  # the column of each pair of strips
    ladders: Array
    categorical: Ints  # (columns, 3): column, first strip, stop strip
    masks: Ints  # (entries, 2): a strip, and its bits that go right
    trees: Records
    tests: Records
    steps: Records  # by place, if any tree has steps
    values: Floats  # by place, and then a zero
    n_strips: int  # those of the columns; the leaves' and the marks' follow
    n_marks: int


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
    rank = (distinct - np.maximum.accumulate(np.where(new_column, distinct, 0))) % (MAX_EDGES - 1)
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
    tests["cut"][chosen] = 1
    tests["n_masks"][chosen] = np.bincount(owner[firsts])[chosen]
    return np.column_stack([columns, stops - n_strips, stops]), masks


def _steps(layout: Layout, nodes: Records, tests: Records, first_mark: int) -> Records:
    """Each place's step. A leaf stays where it is."""
    trees, places = layout.trees, layout.places
    if not trees["n_steps"].any():
        return np.zeros(0, STEP)
    owners = trees.repeat(trees["stop_test"] - trees["first_test"])
    marks = np.arange(len(owners)) - owners["first_mark"]
    strips, cuts = tests["strip"].copy(), tests["cut"].astype(np.int64)
    marked = layout.tests["node"][marks >= 0]
    strips[marked] = first_mark + marks[marks >= 0]
    sizes = trees["stop_place"] - trees["first_place"]
    # A tree's list ends with its nodes in order.
    shifts = (sizes - 1 - places[trees["stop_place"] - 1]).repeat(sizes)
    own = np.arange(len(places)) - trees["first_place"].repeat(sizes)
    lefts = nodes["left"][places]
    steps = np.zeros(len(places), STEP)
    steps["first_byte"] = strips[places] * BLOCK
    steps["turn"] = np.where(lefts, 256 * (lefts + shifts + 1) - cuts[places], 256 * own)
    return steps


def compile_program(
    ensemble: Ensemble, dtype: DTypeLike, is_sparse: bool = False
) -> tuple[Program, Slopes | None] | None:
    """The program for cells of one float type, with its linear leaves; None if walks are faster."""
    nodes = flat_nodes(ensemble)
    layout = lay_out(ensemble, nodes)
    trees = layout.trees
    tests = np.zeros(len(nodes), TEST)
    inner = np.flatnonzero(nodes["left"])
    has_list = nodes["size"][inner] > 0
    numeric, edges = _numeric_tests(nodes, inner[~has_list], tests)
    n_strips = 2 * len(numeric)
    categorical, masks = np.zeros((0, 3), np.int64), np.zeros((0, 2), np.int64)
    if has_list.any():
        codes = ensemble.categories
        categorical, masks = _categorical_tests(nodes, inner[has_list], codes, n_strips, tests)
        n_strips = int(categorical[-1, 2])
    made = tests[layout.tests["node"]]
    made["left"], made["right"] = layout.tests["left"], layout.tests["right"]
    cost = _TEST_COST * (len(made) + len(masks)) + _PAIR_COST * len(numeric) * (not is_sparse)
    walk_cost = _WALK_COST * trees["depth"].sum() * (_LIST_FACTOR if has_list.any() else 1)
    if cost > walk_cost or len(layout.places) > _MAX_PLACES:
        return None
    is_leaf = nodes["left"][layout.places] == 0
    leaves = {
        name: np.where(is_leaf, nodes[name][layout.places], 0)
        for name in ("value", "intercept", "first", "size")
    } | {"is_leaf": is_leaf}
    program = Program(
        numeric,
        ladders(edges, dtype),
        categorical,
        masks,
        trees,
        made,
        _steps(layout, nodes, tests, n_strips + FUSED),
        np.append(leaves["value"], 0.0),
        n_strips,
        int((trees["stop_test"] - trees["first_mark"]).max()),
    )
    terms = ensemble.terms
    return program, compile_slopes(leaves, trees["first_place"], terms) if len(terms) else None
