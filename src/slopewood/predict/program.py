"""Compiling an ensemble into a program of comparisons on bytes, for the block kernel.

For a block of rows, each feature is first turned into *strips* of one byte a row. A numeric
feature has two strips for each 254 thresholds: its bins with missing values lowest, and with them
highest. A categorical feature has one strip for each eight categories, with a bit for each.

The kernel evaluates a tree's splits for all rows of the block, which gives a byte for each row.
That byte is a *place*: a position in a list of the tree's nodes. There are three layouts:

- Usually every split is evaluated, and the places are the leaves from left to right.
- A symmetric tree has few distinct splits. Each sets one bit of the byte, and a leaf is listed for
  every combination of bits.
- If a tree has more leaves than a byte can number, only the splits at its top are evaluated so.
  Its list has the nodes just below the top, and then all its nodes. Each row then takes *steps*
  from place to place until it reaches a leaf.

Linear leaves are evaluated two terms at a time.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed, unsigned
from slopewood._runtime.simd import HAS_WIDE_VECTORS, lane, load, vector
from slopewood.data.bin_edges import MAX_EDGES, search_tables
from slopewood.model.ensemble import Ensemble
from slopewood.predict.reference import by_output, flat_nodes, linear_intercepts, read_cell

BLOCK = 256  # rows
FUSED = 4  # trees that are added in one pass over the margins; each needs a strip for its places
_MAX_BITS = 8
_MAX_LEAVES = 2**_MAX_BITS
# A step costs as much as 60 splits with wide vectors, and as much as 30 without them.
_MAX_TOP_SPLITS = 200 if HAS_WIDE_VECTORS else 112

_TREE = np.dtype(
    [
        ("first_split", "i8"),
        # Marks are the categorical splits below the top. The steps read their results.
        ("first_mark", "i8"),
        ("stop_split", "i8"),
        ("first_place", "i8"),
        ("stop_place", "i8"),
        ("n_steps", "i8"),
        ("depth", "i8"),
        ("sets_bits", "i8"),
    ]
)
# While splits are evaluated, a row's byte is the first place under its current node. `left` and
# `right` are those of a split's children. In a symmetric tree, `right` is the split's bit.
_PLACED_SPLIT = np.dtype([("node", "i8"), ("left", "i8"), ("right", "i8")])
_HEIGHT, _WIDTH, _FIRST, _BIT, _COUNT = range(5)  # the rows of the scratch array

_MAX_PLACES = 2**24
# Nanoseconds for each row: to fill a pair of strips, evaluate a split or mask, and walk one level.
_PAIR_COST, _SPLIT_COST, _WALK_COST = 0.5, 0.01, 1.0
_LIST_FACTOR = 2  # how much slower a walk is if any split is categorical

_SPLIT = np.dtype(
    [
        ("strip", "i4"),  # for categories, the first of `n_masks` entries in `masks`
        ("n_masks", "i4"),
        ("threshold", "u1"),  # bins from this one up go right
        ("left", "u1"),
        ("right", "u1"),
    ],
    align=True,
)
# A row's next place is (turn + its byte) >> 8: the sum carries exactly if the row goes right.
_STEP = np.dtype([("first_byte", "u4"), ("turn", "u4")])

STRIDE = 264  # between a block's columns; a power of 2 would map them to the same cache sets
_TERM_FIELDS = "low", "high", "centre", "slope"
_LEAF = np.dtype([("intercept", "f8"), ("first", "u4"), ("stop", "u4")])  # a range of pairs


class Layout(NamedTuple):
    """Trees output by output, with their splits and places. Nodes are as in `flat_nodes`."""

    trees: Records
    splits: Records
    places: Ints


@inline_jit
def _is_same_split(nodes: Records, categories: Array, one: int, other: int) -> bool:
    a, b = nodes[one], nodes[other]
    is_same = (a.column == b.column) & (a.threshold == b.threshold) & (a.size == b.size)
    for i in range(a.size * is_same):
        is_same &= categories[a.first + i] == categories[b.first + i]
    return is_same & (a.missing_left == b.missing_left)


@internal_jit
def _lay_out_bits(
    nodes: Records, categories: Array, root: int, stop: int, tree: Records, out: Layout, bits: Ints
) -> bool:
    """Try the layout for symmetric trees. Say whether the tree has few enough distinct splits."""
    splits, n_bits = out.splits, 0
    for index in range(root, stop):
        if nodes[index].left:
            bit = 0
            while bit < n_bits:
                if _is_same_split(nodes, categories, index, splits[tree.first_split + bit].node):
                    break
                bit += 1
            if bit == n_bits:
                if bit == _MAX_BITS or 2 << bit > stop - root:
                    return False
                splits[tree.first_split + bit].node = index
                splits[tree.first_split + bit].right = 1 << bit
                n_bits += 1
            bits[index - root] = bit
    for code in range(1 << n_bits):
        index = root
        while nodes[index].left:
            index = nodes[index].left + (code >> bits[index - root] & 1)
        out.places[tree.first_place + code] = index
    tree.first_mark = tree.stop_split = tree.first_split + n_bits
    tree.stop_place = tree.first_place + (1 << n_bits)
    return True


@internal_jit
def _lay_out_top(
    nodes: Records, root: int, stop: int, tree: Records, out: Layout, scratch: Ints
) -> None:
    """The other two layouts. The top is the nodes over `n_steps` above their deepest leaf."""
    height, width, first = scratch[_HEIGHT], scratch[_WIDTH], scratch[_FIRST]
    n_splits = (stop - root) // 2
    max_splits = n_splits if n_splits < _MAX_LEAVES else _MAX_TOP_SPLITS
    while n_splits > max_splits:
        tree.n_steps += 1
        n_splits -= scratch[_COUNT, tree.n_steps]
    for node in range(stop - root - 1, -1, -1):
        left = nodes[root + node].left - root
        width[node] = width[left] + width[left + 1] if height[node] > tree.n_steps else 1
    tree.stop_split, tree.stop_place = tree.first_split, tree.first_place + width[0]
    first[0], out.places[tree.first_place] = 0, root
    for node in range(stop - root):
        left = nodes[root + node].left - root
        if height[node] > tree.n_steps:
            split = out.splits[tree.stop_split]
            split.node = root + node
            split.left = first[node]
            split.right = first[node] + width[left]
            first[left], first[left + 1] = split.left, split.right
            out.places[tree.first_place + split.left] = root + left
            out.places[tree.first_place + split.right] = root + left + 1
            tree.stop_split += 1
    tree.first_mark = tree.stop_split
    for index in range(root, stop if tree.n_steps else root):
        out.places[tree.stop_place] = index
        tree.stop_place += 1
        if nodes[index].size and 0 < height[index - root] <= tree.n_steps:
            out.splits[tree.stop_split].node = index
            tree.stop_split += 1


@kernel
def _lay_out(nodes: Records, categories: Array, spans: Ints, out: Layout, scratch: Ints) -> None:
    height, counts, n_splits, n_places = scratch[_HEIGHT], scratch[_COUNT], signed(0), signed(0)
    for i in range(len(spans)):
        root, stop, tree = spans[i, 0], spans[i, 1], out.trees[i]
        for node in range(stop - root):
            counts[node] = 0
        for node in range(stop - root - 1, -1, -1):
            left = nodes[root + node].left - root
            height[node] = 1 + max(height[left], height[left + 1]) if left > 0 else 0
            counts[height[node]] += 1
        tree.first_split, tree.first_place, tree.depth = n_splits, n_places, height[0]
        tree.sets_bits = _lay_out_bits(nodes, categories, root, stop, tree, out, scratch[_BIT])
        if not tree.sets_bits:
            _lay_out_top(nodes, root, stop, tree, out, scratch)
        n_splits, n_places = tree.stop_split, tree.stop_place


def lay_out(ensemble: Ensemble, nodes: Records) -> Layout:
    """The layout of an ensemble, given its `flat_nodes`."""
    spans = np.column_stack([ensemble.starts[:-1, 0], ensemble.starts[1:, 0]])[by_output(ensemble)]
    out = Layout(
        np.zeros(ensemble.n_trees, _TREE),
        np.zeros(len(nodes) // 2, _PLACED_SPLIT),
        np.zeros(len(nodes) + (_MAX_TOP_SPLITS + 1) * ensemble.n_trees, np.int64),
    )
    scratch = np.zeros((_COUNT + 1, np.diff(spans).max()), np.int64)
    _lay_out(nodes, ensemble.categories, spans, out, scratch)
    last = out.trees[-1]
    return Layout(out.trees, out.splits[: last["stop_split"]], out.places[: last["stop_place"]])


class Slopes(NamedTuple):
    """The linear leaves' terms in pairs, padded with terms that add 0."""

    columns: Ints  # the features with slopes; in a block, they follow a column of zeros
    leaves: Records
    pairs: Floats  # for each pair, a cache line: both terms' values of each of _TERM_FIELDS
    offsets: NDArray[np.uint32]  # of each term's column in a block
    is_linear: NDArray[np.bool_]  # by tree


def _compile_slopes(leaves: dict[str, Array], firsts: Ints, terms: Records) -> Slopes:
    """Lay out the terms of some trees' leaves, whose `first` counts from the start of `terms`."""
    sizes, n_places = leaves["size"].astype(np.int64), np.diff(firsts, append=len(leaves["size"]))
    n_pairs = (sizes + 1) // 2
    # Most leaves of a tree are padded to one length, so that the processor predicts the loop's end.
    max_pairs, n_linear = np.maximum.reduceat(n_pairs, firsts), np.add.reduceat(sizes > 0, firsts)
    usual = np.minimum(
        max_pairs, -(-np.add.reduceat(n_pairs, firsts) // np.maximum(n_linear, 1)) + 1
    )
    n_pairs = np.maximum(n_pairs, usual.repeat(n_places) * leaves["is_leaf"])
    laid_out = np.zeros(len(sizes), _LEAF)
    laid_out["intercept"] = linear_intercepts(leaves)
    laid_out["stop"] = n_pairs.cumsum()
    laid_out["first"] = laid_out["stop"] - n_pairs
    ranks = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    chosen = leaves["first"].repeat(sizes) + ranks
    places = 2 * laid_out["first"].repeat(sizes) + ranks
    pairs = aligned_zeros(8 * n_pairs.sum(), np.float64)
    for index, name in enumerate(_TERM_FIELDS):
        pairs[places // 2 * 8 + 2 * index + places % 2] = terms[name][chosen]
    columns, positions = np.unique(terms["column"][chosen], return_inverse=True)
    offsets = np.zeros(2 * n_pairs.sum(), np.uint32)
    offsets[places] = (positions + 1) * STRIDE
    return Slopes(columns, laid_out, pairs, offsets, max_pairs > 0)


@internal_jit
def fill_block(slopes: Slopes, cells: Matrix, start: int, n_rows: int, block: Floats) -> None:
    """Copy a block's values of the features that have slopes."""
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


class Program(NamedTuple):
    """The strips to compute, and the trees in the order of `Layout`."""

    numeric: Ints  # the column of each pair of strips
    ladders: Array
    categorical: Ints  # (columns, 3): column, first strip, stop strip
    masks: Ints  # (entries, 2): a strip, and its bits that go right
    trees: Records
    splits: Records
    steps: Records  # by place, if any tree has steps
    values: Floats  # by place, and then a zero
    n_strips: int  # of the features; the strips for places and for marks follow them
    n_marks: int


def _run_starts(*keys: Array) -> Array:
    """Which elements differ from the one before in any key."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


def _numeric_splits(nodes: Records, chosen: Array, splits: Records) -> tuple[Ints, list[Floats]]:
    """Fill in the chosen splits; return the column and edges of each pair of strips."""
    order = chosen[np.lexsort((nodes["threshold"][chosen], nodes["column"][chosen]))]
    column, threshold = nodes["column"][order], nodes["threshold"][order]
    is_new, new_column = _run_starts(column, threshold), _run_starts(column)
    distinct = np.cumsum(is_new) - 1
    rank = (distinct - np.maximum.accumulate(np.where(new_column, distinct, 0))) % (MAX_EDGES - 1)
    opens_pair = is_new & (rank == 0)
    missing_right = ~nodes["missing_left"][order]
    splits["strip"][order] = 2 * (np.cumsum(opens_pair) - 1) + missing_right
    splits["threshold"][order] = rank + 2 - missing_right
    edges = np.insert(threshold[is_new], distinct[opens_pair], -np.inf)
    bounds = distinct[opens_pair] + np.arange(opens_pair.sum())
    return column[opens_pair].astype(np.int64), np.split(edges, bounds)[1:]


def _categorical_splits(
    nodes: Records, chosen: Array, codes: Array, first_strip: int, splits: Records
) -> tuple[Ints, Ints]:
    """Fill in the chosen splits; return `categorical` and `masks`. Bit 0 is for missing values."""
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
    splits["strip"][chosen] = np.searchsorted(owner[firsts], chosen)
    splits["threshold"][chosen] = 1
    splits["n_masks"][chosen] = np.bincount(owner[firsts])[chosen]
    return np.column_stack([columns, stops - n_strips, stops]), masks


def _steps(layout: Layout, nodes: Records, splits: Records, first_mark: int) -> Records:
    """Each place's step. A leaf stays where it is."""
    trees, places = layout.trees, layout.places
    if not trees["n_steps"].any():
        return np.zeros(0, _STEP)
    owners = trees.repeat(trees["stop_split"] - trees["first_split"])
    marks = np.arange(len(owners)) - owners["first_mark"]
    strips, thresholds = splits["strip"].copy(), splits["threshold"].astype(np.int64)
    marked = layout.splits["node"][marks >= 0]
    strips[marked] = first_mark + marks[marks >= 0]
    sizes = trees["stop_place"] - trees["first_place"]
    # A tree's list ends with its nodes in order.
    shifts = (sizes - 1 - places[trees["stop_place"] - 1]).repeat(sizes)
    positions = np.arange(len(places)) - trees["first_place"].repeat(sizes)
    lefts = nodes["left"][places]
    steps = np.zeros(len(places), _STEP)
    steps["first_byte"] = strips[places] * BLOCK
    steps["turn"] = np.where(
        lefts, 256 * (lefts + shifts + 1) - thresholds[places], 256 * positions
    )
    return steps


def compile_program(
    ensemble: Ensemble, dtype: DTypeLike, is_sparse: bool = False
) -> tuple[Program, Slopes | None] | None:
    """The program for cells of one float type, with its linear leaves; None if walks are faster."""
    nodes = flat_nodes(ensemble)
    layout = lay_out(ensemble, nodes)
    trees = layout.trees
    splits = np.zeros(len(nodes), _SPLIT)
    inner = np.flatnonzero(nodes["left"])
    has_list = nodes["size"][inner] > 0
    numeric, edges = _numeric_splits(nodes, inner[~has_list], splits)
    n_strips = 2 * len(numeric)
    categorical, masks = np.zeros((0, 3), np.int64), np.zeros((0, 2), np.int64)
    if has_list.any():
        codes = ensemble.categories
        categorical, masks = _categorical_splits(nodes, inner[has_list], codes, n_strips, splits)
        n_strips = int(categorical[-1, 2])
    evaluated = splits[layout.splits["node"]]
    evaluated["left"], evaluated["right"] = layout.splits["left"], layout.splits["right"]
    cost = _SPLIT_COST * (len(evaluated) + len(masks)) + _PAIR_COST * len(numeric) * (not is_sparse)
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
        search_tables(edges, dtype),
        categorical,
        masks,
        trees,
        evaluated,
        _steps(layout, nodes, splits, n_strips + FUSED),
        np.append(leaves["value"], 0.0),
        n_strips,
        int((trees["stop_split"] - trees["first_mark"]).max()),
    )
    terms = ensemble.terms
    return program, _compile_slopes(leaves, trees["first_place"], terms) if len(terms) else None
