"""Compiling an ensemble into a program of operations on bitmaps, for the block kernel.

A *bitmap* has one bit for each row of a block, so one vector instruction serves hundreds of rows.

A numeric feature is binned, with up to 254 thresholds for each *ladder*. A bin has two hexadecimal
digits, and each digit is range-encoded: bitmap `d` has the rows whose digit is at least `d`. Three
of these bitmaps then give the rows that any split sends right. A categorical feature has a bitmap
for each category, and a split takes the union of those that it lists.

A feature that few rows are ever tested on is not worth binning. Its splits are *lazy*: they compare
the raw values of only the rows that reach them.

A tree's splits give each row a *place*, which is a position in a list of the tree's leaves:

- Usually the leaves are listed from left to right. A split lies between two of them, and computes
  the bitmap of the rows that end to its right.
- A symmetric tree has few distinct splits. Each gives one bit of the place, and a leaf is listed
  for every combination of bits.
- If a tree has more leaves than a byte can number, only the splits at its top are evaluated so.
  Its list has the nodes just below the top, and then all its nodes. Each row then takes *steps*
  from place to place until it reaches a leaf.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed
from slopewood._runtime.simd import HAS_WIDE_VECTORS
from slopewood.data.bin_edges import MAX_EDGES, search_tables
from slopewood.model.ensemble import Ensemble
from slopewood.predict.linear import BLOCK, Slopes, compile_slopes
from slopewood.predict.reference import by_output, flat_nodes

WORDS = BLOCK // 64  # in a bitmap
FUSED = 8  # trees that are added in one pass over the margins
_MAX_BITS = 8  # of the place that a tree's splits give
# A step costs as much as 180 splits with wide vectors, and as much as 110 without them.
_MAX_TOP_SPLITS = 255 if HAS_WIDE_VECTORS else 200
_MAX_PLACES, _MAX_BITMAPS = 2**24, 2**20

# A thread's bitmaps begin with these. Eight bitmaps take the room of a byte for each row.
NONE = 0
LAZY = 1  # the rows that a lazy split sends right
PLACE_BITS = 2
FOUND = PLACE_BITS + _MAX_BITS  # a byte of each row's place, for each of `FUSED` trees
ALL = FOUND + 8 * FUSED  # the bitmap `ALL + p` has the rows whose place is at least `p`

# Nanoseconds for each row: to bin a feature, evaluate a split, add a category, and walk one level.
_LADDER_COST, _SPLIT_COST, _CATEGORY_COST, _WALK_COST = 0.5, 0.003, 0.001, 1.0
# A lazy split costs the first for each row of a block, and the second for each that reaches it.
_LAZY_COST, _VISIT_COST = 0.03, 3.0
_LIST_FACTOR = 2  # how much slower a walk is if any split is categorical

_TREE = np.dtype(
    [
        ("first_split", "i8"),
        ("stop_split", "i8"),
        ("first_union", "i8"),
        ("stop_union", "i8"),
        ("first_lazy", "i8"),
        ("stop_lazy", "i8"),
        ("first_place", "i8"),
        ("n_places", "i8"),
        ("n_top", "i8"),  # the places that its splits give
        ("n_bits", "i8"),  # of such a place
        ("n_steps", "i8"),
        ("n_terms", "i8"),
        ("depth", "i8"),
        ("is_symmetric", "i8"),
        ("is_fused", "i8"),
    ]
)
# Each field is a bitmap's first word. The split sends `above | (level & rest)` right, and writes
# `after | (first & those)` to `result`. `first` and `after` enclose the rows that reach it.
_SPLIT = np.dtype([(name, "u4") for name in ("above", "level", "rest", "first", "after", "result")])
# A union has a range of `members`. If a step reads it, `as_bytes` is the bitmap where those begin.
_UNION = np.dtype([(name, "u4") for name in ("first", "stop", "result", "as_bytes")])
_LAZY = np.dtype([("split", "i8"), ("column", "i8"), ("threshold", "f8"), ("missing_right", "i8")])
# A row's next place is (turn + its byte) >> 8: the sum carries exactly if the row goes right.
_STEP = np.dtype([("first_byte", "u4"), ("turn", "u4")])
# For each split: what `_SPLIT` needs to know of its feature, and what `_STEP` does.
_TEST = np.dtype([(name, "u4") for name in ("above", "level", "rest", "bytes", "threshold")])
# From its first bitmap on, a ladder has `n_low` for the low digit. Each value of the high digit
# then has two: without the missing values, and with them.
_LADDER = np.dtype([(name, "i8") for name in ("column", "bins", "first", "n_low", "n_high")])
_HEIGHT, _WIDTH, _FIRST, _BIT, _COUNT = range(5)  # the rows of the scratch array


class Layout(NamedTuple):
    """Trees output by output, with their splits and places. Nodes are as in `flat_nodes`."""

    trees: Records
    splits: Records
    split_nodes: Ints
    places: Ints


@inline_jit
def _is_same_split(nodes: Records, categories: Array, one: int, other: int) -> bool:
    a, b = nodes[one], nodes[other]
    is_same = (a.column == b.column) & (a.threshold == b.threshold) & (a.size == b.size)
    for i in range(a.size * is_same):
        is_same &= categories[a.first + i] == categories[b.first + i]
    return is_same & (a.missing_left == b.missing_left)


@inline_jit
def _add_split(tree: Records, out: Layout, node: int, first: int, after: int, result: int) -> None:
    split = out.splits[tree.stop_split]
    split.first, split.after, split.result = first * WORDS, after * WORDS, result * WORDS
    out.split_nodes[tree.stop_split] = node
    tree.stop_split += 1


@internal_jit
def _lay_out_symmetric(
    nodes: Records, categories: Array, root: int, stop: int, tree: Records, out: Layout, bits: Ints
) -> bool:
    """Try the layout for symmetric trees. Say whether the tree has few enough distinct splits."""
    distinct, n_bits = out.split_nodes[tree.first_split :], 0
    for index in range(root, stop):
        if nodes[index].left:
            bit = 0
            while bit < n_bits and not _is_same_split(nodes, categories, index, distinct[bit]):
                bit += 1
            if bit == n_bits:
                if bit == _MAX_BITS or 2 << bit > stop - root:
                    return False
                _add_split(tree, out, index, signed(ALL), signed(NONE), PLACE_BITS + bit)
                n_bits += 1
            bits[index - root] = bit
    tree.n_top = tree.n_places = 1 << n_bits
    for code in range(tree.n_places):
        index = root
        while nodes[index].left:
            index = nodes[index].left + (code >> bits[index - root] & 1)
        out.places[tree.first_place + code] = index
    return True


@internal_jit
def _lay_out_in_order(
    nodes: Records, root: int, stop: int, tree: Records, out: Layout, scratch: Ints
) -> None:
    """The other two layouts. The top is the nodes over `n_steps` above their deepest leaf."""
    height, width, first = scratch[_HEIGHT], scratch[_WIDTH], scratch[_FIRST]
    n_splits = (stop - root) // 2
    max_splits = n_splits if n_splits < 1 << _MAX_BITS else _MAX_TOP_SPLITS
    while n_splits > max_splits:
        tree.n_steps += 1
        n_splits -= scratch[_COUNT, tree.n_steps]
    for node in range(stop - root - 1, -1, -1):
        left = nodes[root + node].left - root
        width[node] = width[left] + width[left + 1] if height[node] > tree.n_steps else 1
    tree.stop_split, tree.n_top, tree.n_places = tree.first_split, width[0], width[0]
    places = out.places[tree.first_place :]
    first[0], places[0] = 0, root
    for node in range(stop - root):
        left = nodes[root + node].left - root
        if height[node] > tree.n_steps:
            middle, end = first[node] + width[left], first[node] + width[node]
            first[left], first[left + 1] = first[node], middle
            places[first[node]], places[middle] = root + left, root + left + 1
            after = ALL + end if end < tree.n_top else NONE
            _add_split(tree, out, root + node, ALL + first[node], after, ALL + middle)
    for index in range(root, stop if tree.n_steps else root):
        places[tree.n_places] = index
        tree.n_places += 1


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
        tree.first_split = tree.stop_split = n_splits
        tree.first_place, tree.depth = n_places, height[0]
        bits = scratch[_BIT]
        tree.is_symmetric = _lay_out_symmetric(nodes, categories, root, stop, tree, out, bits)
        if not tree.is_symmetric:
            _lay_out_in_order(nodes, root, stop, tree, out, scratch)
        while 1 << tree.n_bits < tree.n_top:
            tree.n_bits += 1
        n_splits, n_places = tree.stop_split, n_places + tree.n_places


def lay_out(ensemble: Ensemble, nodes: Records) -> Layout:
    """The layout of an ensemble, given its `flat_nodes`."""
    spans = np.column_stack([ensemble.starts[:-1, 0], ensemble.starts[1:, 0]])[by_output(ensemble)]
    trees, splits = np.zeros(ensemble.n_trees, _TREE), np.zeros(len(nodes) // 2, _SPLIT)
    split_nodes = np.zeros(len(splits), np.int64)
    places = np.zeros(len(nodes) + (_MAX_TOP_SPLITS + 1) * len(trees), np.int64)
    scratch = np.zeros((_COUNT + 1, np.diff(spans).max()), np.int64)
    _lay_out(nodes, ensemble.categories, spans, Layout(trees, splits, split_nodes, places), scratch)
    n_splits, n_places = trees["stop_split"][-1], trees["n_places"].sum()
    return Layout(trees, splits[:n_splits], split_nodes[:n_splits], places[:n_places])


class Program(NamedTuple):
    """The bitmaps to compute, and the trees in the order of `Layout`."""

    ladders: Records
    edges: Array  # the ladders' search tables
    categorical: Ints  # (columns, 3): column, first bitmap, stop bitmap
    unions: Records
    members: NDArray[np.uint32]  # the first words of categories' bitmaps
    trees: Records
    splits: Records
    lazy: Records  # which of the splits are lazy, and what they compare
    steps: Records  # by place, if any tree has steps
    values: Floats  # by place
    n_bitmaps: int


def _ranges(firsts: Ints, sizes: Ints) -> Ints:
    """Ranges of consecutive integers, one after another."""
    return np.arange(sizes.sum()) + (firsts - sizes.cumsum() + sizes).repeat(sizes)


def _run_starts(*keys: Array) -> Array:
    """Which elements differ from the one before in any key."""
    changed = np.zeros(len(keys[0]), bool)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed


class _Compiler:
    """Gives each feature its bitmaps, and each split the `_TEST` that reads them."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.nodes, self._codes = flat_nodes(ensemble), ensemble.categories
        self.layout = lay_out(ensemble, self.nodes)
        trees = self.layout.trees
        self.has_steps = bool(trees["n_steps"].any())
        self.n_bitmaps = ALL + int(trees["n_top"].max())
        self._tests = np.zeros(len(self.nodes), _TEST)
        self._is_evaluated = np.zeros(len(self.nodes), bool)
        self._is_evaluated[self.layout.split_nodes] = True
        # The splits of trees with steps are among their places. A tree's are kept together.
        order = by_output(ensemble)
        every = _ranges(ensemble.starts[order, 0], sizes := np.diff(ensemble.starts[:, 0])[order])
        is_needed = self._is_evaluated[every] | (trees["n_steps"] > 0).repeat(sizes)
        is_needed &= self.nodes["left"][every] > 0
        self._needed, self._owners = (
            every[is_needed],
            np.arange(len(trees)).repeat(sizes)[is_needed],
        )
        self._root_rows = self.nodes["n_rows"][ensemble.starts[order, 0]]
        self.has_list = self.nodes["size"][self._needed] > 0

    def _allot(self, sizes: Ints) -> Ints:
        """The first of each of some runs of new bitmaps."""
        firsts = self.n_bitmaps + sizes.cumsum() - sizes
        self.n_bitmaps += int(sizes.sum())
        return firsts

    def lazy_splits(self, is_allowed: bool) -> tuple[Records, float]:
        """The splits whose features cost more to bin than to read as needed, and their cost."""
        trees, split_nodes = self.layout.trees, self.layout.split_nodes
        chosen, owners = self._needed[~self.has_list], self._owners[~self.has_list]
        # The training rows predict how many reach a split. A model may have no counts of those.
        n_rows, root_rows = self.nodes["n_rows"][chosen], self._root_rows[owners]
        costs = _LAZY_COST + _VISIT_COST * n_rows / np.maximum(root_rows, 1)
        needs_bins = ~self._is_evaluated[chosen] | (trees["is_symmetric"][owners] > 0)
        costs[needs_bins | (root_rows == 0)] = np.inf
        column = self.nodes["column"][chosen]
        is_lazy = (np.bincount(column, costs)[column] < _LADDER_COST) & is_allowed
        self._binned = chosen[~is_lazy]
        self._tests["above"][chosen[is_lazy]] = LAZY
        at = np.flatnonzero(self._tests["above"][split_nodes] == LAZY)
        lazy = np.zeros(len(at), _LAZY)
        lazy["split"], lazy["missing_right"] = at, ~self.nodes["missing_left"][split_nodes[at]]
        for name in "column", "threshold":
            lazy[name] = self.nodes[name][split_nodes[at]]
        trees["first_lazy"] = np.searchsorted(at, trees["first_split"])
        trees["stop_lazy"] = np.searchsorted(at, trees["stop_split"])
        return lazy, costs[is_lazy].sum()

    def ladders(self) -> tuple[Records, list[Floats]]:
        """The ladders of the numeric splits that `lazy_splits` has left, and their edges."""
        chosen = self._binned[np.argsort(self.nodes["threshold"][self._binned])]
        column = self.nodes["column"][chosen]
        narrow = column.astype(np.min_scalar_type(column.max(initial=0)))  # for a radix sort
        chosen = chosen[np.argsort(narrow, kind="stable")]
        column, threshold = self.nodes["column"][chosen], self.nodes["threshold"][chosen]
        is_new, new_column = _run_starts(column, threshold), _run_starts(column)
        distinct = np.cumsum(is_new) - 1
        rank = (distinct - np.maximum.accumulate(distinct * new_column)) % (MAX_EDGES - 1)
        opens_ladder = is_new & (rank == 0)
        # Bin 0 is for missing values, and bin 1 for those below every threshold.
        last_bins = np.diff(distinct[opens_ladder], append=is_new.sum()) + 1
        ladders = np.zeros(len(last_bins), _LADDER)
        ladders["column"] = column[opens_ladder]
        ladders["n_low"], ladders["n_high"] = np.minimum(last_bins + 1, 16), last_bins // 16 + 2
        # The bitmaps overwrite the bins, unless steps need those, and a copy with 1 subtracted.
        sizes, n_kept = ladders["n_low"] + 2 * ladders["n_high"], 16 * self.has_steps
        ladders["bins"] = self._allot(np.maximum(n_kept + sizes, 8))
        ladders["first"] = ladders["bins"] + n_kept
        owner, bins = np.cumsum(opens_ladder) - 1, rank + 2
        missing_right = ~self.nodes["missing_left"][chosen]
        level = (ladders["first"] + ladders["n_low"])[owner] + 2 * (bins >> 4)
        self._tests["above"][chosen], self._tests["level"][chosen] = (
            level + 2 + missing_right,
            level,
        )
        self._tests["rest"][chosen] = ladders["first"][owner] + (bins & 15)
        self._tests["bytes"][chosen] = ladders["bins"][owner] + 8 * missing_right
        self._tests["threshold"][chosen] = bins - missing_right
        edges = np.insert(threshold[is_new], distinct[opens_ladder], -np.inf)
        return ladders, np.split(edges, last_bins.cumsum())[:-1]

    def unions(self) -> tuple[Ints, Records, Array]:
        """The `categorical`, `unions` and `members` of a program."""
        chosen, trees = self._needed[self.has_list], self.layout.trees
        column, first, size, missing_left = (
            self.nodes[name][chosen] for name in ("column", "first", "size", "missing_left")
        )
        columns, column_rank = np.unique(column, return_inverse=True)
        n_bitmaps = np.zeros(len(columns), np.int64)
        np.maximum.at(n_bitmaps, column_rank, self._codes[first + size - 1].astype(np.int64) + 2)
        firsts = self._allot(n_bitmaps)
        # A column's first bitmap is for missing values. In a union, it follows the categories.
        sizes = size.astype(np.int64) + ~missing_left
        members = self._codes.take(_ranges(first, sizes), mode="clip") + 1
        members[sizes.cumsum()[~missing_left] - 1] = 0
        members = (members + firsts[column_rank].repeat(sizes)) * WORDS
        counts = np.bincount(self._owners[self.has_list], minlength=len(trees))
        trees["first_union"], trees["stop_union"] = counts.cumsum() - counts, counts.cumsum()
        # All trees use the same bitmaps for their unions.
        rank = _ranges(np.zeros_like(counts), counts)
        first_result, first_bytes = self._allot(counts.max() * np.array([1, 8 * self.has_steps]))
        self._tests["above"][chosen] = first_result + rank
        self._tests["bytes"][chosen], self._tests["threshold"][chosen] = first_bytes + 8 * rank, 128
        unions = np.zeros(len(chosen), _UNION)
        unions["first"], unions["stop"] = sizes.cumsum() - sizes, sizes.cumsum()
        unions["result"] = (first_result + rank) * WORDS
        unions["as_bytes"] = (first_bytes + 8 * rank) * ~self._is_evaluated[chosen]
        categorical = np.column_stack([columns, firsts, firsts + n_bitmaps])
        return categorical, unions, members.astype(np.uint32)

    def splits(self) -> Records:
        """The layout's splits, with their tests."""
        for name in "above", "level", "rest":
            self.layout.splits[name] = self._tests[name][self.layout.split_nodes] * WORDS
        return self.layout.splits

    def steps(self) -> Records:
        """Each place's step. A leaf stays where it is."""
        if not self.has_steps:
            return np.zeros(0, _STEP)
        trees, places = self.layout.trees, self.layout.places
        sizes = trees["n_places"]
        # A tree's list ends with its nodes in order.
        shifts = (sizes - 1 - places[trees["first_place"] + sizes - 1]).repeat(sizes)
        lefts, steps = self.nodes["left"][places], np.zeros(len(places), _STEP)
        steps["first_byte"] = self._tests["bytes"][places] * (8 * WORDS)
        turns = 256 * (lefts + shifts + 1) - self._tests["threshold"][places]
        steps["turn"] = np.where(lefts, turns, 256 * _ranges(np.zeros_like(sizes), sizes))
        return steps


def _are_fused(trees: Records, n_outputs: int) -> Array:
    """Which trees are in a group of `FUSED` that has no slopes or steps."""
    is_simple = (trees["n_terms"] + trees["n_steps"] == 0).reshape(n_outputs, -1)
    n_rounds = is_simple.shape[1]
    groups = np.pad(is_simple, ((0, 0), (0, -n_rounds % FUSED))).reshape(n_outputs, -1, FUSED)
    return groups.all(axis=2).repeat(FUSED, axis=1)[:, :n_rounds].ravel()


def compile_program(
    ensemble: Ensemble, dtype: DTypeLike, is_sparse: bool = False
) -> tuple[Program, Slopes | None] | None:
    """The program for cells of one float type, with its linear leaves; None if walks are faster."""
    compiler = _Compiler(ensemble)
    nodes, (trees, splits, _, places) = compiler.nodes, compiler.layout
    lazy, cost = compiler.lazy_splits(not is_sparse)
    ladders, edges = compiler.ladders()
    categorical, unions, members = compiler.unions()
    cost += _SPLIT_COST * len(splits) + _CATEGORY_COST * len(members)
    cost += _LADDER_COST * len(ladders) * (not is_sparse)
    walk_cost = _WALK_COST * trees["depth"].sum() * (_LIST_FACTOR if len(unions) else 1)
    if cost > walk_cost or len(places) > _MAX_PLACES or compiler.n_bitmaps > _MAX_BITMAPS:
        return None
    slopes = compile_slopes(nodes, ensemble.terms, places, trees) if len(ensemble.terms) else None
    trees["is_fused"] = _are_fused(trees, ensemble.n_outputs)
    features = ladders, search_tables(edges, dtype), categorical, unions, members
    rest = compiler.splits(), lazy, compiler.steps(), nodes["value"][places], compiler.n_bitmaps
    return Program(*features, trees, *rest), slopes
