"""An ensemble rewritten for the Shapley sweep.

Within a tree, the edges out of split k have the *slots* 2k + 1 and 2k + 2, and slot 0 is the root.
For a block of rows each input has two *strips* of values: one whose missing values fail every
comparison, and one in which they pass. A test on categories is looked up into a further strip.
An input's *player* is the one column of the table that it comes from, and that gets its credit.

The columns that a model's trees read, and the table's columns that they come from.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Records
from slopewood.data.table import Table
from slopewood.errors import DataError
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.predict.reference import narrowed, tree_of_nodes, with_merged_lines

LANES = 8

SPLIT = np.dtype(
    [
        ("threshold", "f8"),
        ("right_share", "f8"),  # of the split's cover
        ("left_value", "f8"),  # of a constant leaf, else 1
        ("right_value", "f8"),
        ("strip", "u4"),
        ("player", "u4"),
        ("slot", "u4"),
        ("earlier", "u4"),  # the last slot above that tested the same player, or 0
    ]
)
# From `first` on, a bit for missing values, for each code, and for all higher codes.
LOOKUP = np.dtype([("input", "i8"), ("first", "i8"), ("last_bit", "i8")])
LEAF = np.dtype(
    [
        ("value", "f8"),
        ("intercept", "f8"),
        ("fills_missing", "f8"),
        ("slot", "i8"),
        ("first", "i8"),
        ("stop", "i8"),
    ]
)
SLOPE = np.dtype(
    [
        ("slope", "f8"),
        ("centre", "f8"),
        ("low", "f8"),
        ("high", "f8"),
        ("strip", "u4"),
        ("player", "u4"),
        ("slot", "u4"),  # the last one above the leaf that tested this player, or 0
    ],
    align=True,
)
SPLITS, LOOKUPS, LEAVES, FIRST_POINT, N_POINTS = range(5)


class ShapPlan(NamedTuple):
    """What the sweep reads, and the sizes of its scratch space in vectors."""

    splits: Records  # each tree's, level by level
    lookups: Records
    bits: Bytes
    leaves: Records  # the linear ones
    slopes: Records
    trees: Ints  # (n_trees + 1, 5): where its splits, lookups and leaves begin; its quadrature
    points: Floats
    weights: Floats
    n_strips: int
    n_slots: int
    max_slopes: int


@cache
def _quadrature(n_points: int) -> tuple[Floats, Floats]:
    """Gauss-Legendre points in (0, 1), padded to whole vectors, and weights over u(1 - u)."""
    roots, weights = np.polynomial.legendre.leggauss(n_points)
    points = np.append((roots + 1) / 2, [0.5] * (-n_points % LANES))
    return points, np.pad(weights / 2, (0, -n_points % LANES)) / (points * (1 - points))


class _Paths:
    """The links between all trees' nodes, with the splits in the sweep's order."""

    def __init__(self, ensemble: Ensemble, players: Ints) -> None:
        nodes = ensemble.nodes
        self.players = players
        self.roots = ensemble.starts[:-1, 0]
        self.tree = tree_of_nodes(ensemble)
        self.is_leaf = nodes["left"] == 0
        self.left = nodes["left"] + self.roots[self.tree]
        self.levels = [self.roots[~self.is_leaf[self.roots]]]
        while len(self.levels[-1]):
            children = self.children(self.levels[-1]).ravel()
            self.levels.append(children[~self.is_leaf[children]])
        by_level = np.concatenate(self.levels)
        self.splits = by_level[np.argsort(self.tree[by_level], kind="stable")]
        children = self.children(self.splits)
        self.slot, self.parent = np.zeros((2, len(nodes)), np.int64)
        self.slot[children] = 2 * self.ranks(self.splits)[:, None] + [1, 2]
        self.parent[children] = self.splits[:, None]
        self._tested = np.full(len(nodes), -1)
        self._tested[children] = players[nodes["column"][self.splits, None]]

    def children(self, splits: Ints) -> Ints:
        return self.left[splits, None] + [0, 1]

    def starts(self, chosen: Ints) -> Ints:
        """Where each tree begins among nodes that are in the order of their trees."""
        return np.searchsorted(self.tree[chosen], np.arange(len(self.roots) + 1))

    def ranks(self, chosen: Ints) -> Ints:
        return np.arange(len(chosen)) - self.starts(chosen)[self.tree[chosen]]

    def last_slots(self, nodes: Ints, players: Array) -> Ints:
        """The slot of the last edge that tested a player on the way to each node, or 0."""
        found = np.zeros(len(nodes), np.int64)
        asking = np.arange(len(nodes))
        while len(asking):
            tested = self._tested[nodes]
            is_hit = tested == players[asking]
            found[asking[is_hit]] = self.slot[nodes[is_hit]]
            goes_on = ~is_hit & (tested >= 0)
            asking = asking[goes_on]
            nodes = self.parent[nodes[goes_on]]
        return found


def _right_shares(nodes: Records, children: Ints) -> Floats:
    cover = np.nan_to_num(nodes["hess_sum"][children], posinf=0).clip(min=0)
    total = cover.sum(axis=1)
    return np.divide(cover[:, 1], total, out=np.full(len(total), 0.5), where=total > 0)


def _splits(ensemble: Ensemble, paths: _Paths) -> Records:
    nodes = ensemble.nodes
    chosen = paths.splits
    children = paths.children(chosen)
    is_constant = paths.is_leaf[children] & (nodes["size"][children] == 0)
    splits = np.zeros(len(chosen), SPLIT)
    splits["threshold"] = nodes["threshold"][chosen]
    splits["right_share"] = _right_shares(nodes, children)
    values = np.where(is_constant, nodes["value"][children], 1.0)
    splits["left_value"], splits["right_value"] = values.T
    splits["player"] = paths.players[nodes["column"][chosen]]
    splits["strip"] = 2 * nodes["column"][chosen] + ~nodes["missing_left"][chosen]
    splits["slot"] = paths.slot[chosen]
    splits["earlier"] = paths.last_slots(chosen, splits["player"])
    return splits


def _lookups(ensemble: Ensemble, paths: _Paths, chosen: Ints) -> tuple[Records, Bytes]:
    nodes = ensemble.nodes
    sizes = ensemble.nodes["size"][chosen]
    first_codes = ensemble.starts[paths.tree[chosen], 1] + nodes["first"][chosen]
    lookups = np.zeros(len(chosen), LOOKUP)
    lookups["input"] = nodes["column"][chosen]
    lookups["last_bit"] = ensemble.categories[first_codes + sizes - 1].astype(np.int64) + 2
    lookups["first"] = np.cumsum(lookups["last_bit"] + 1) - lookups["last_bit"] - 1
    places = np.arange(sizes.sum()) + (first_codes - np.cumsum(sizes) + sizes).repeat(sizes)
    ones = lookups["first"].repeat(sizes) + ensemble.categories[places] + 1
    ones = np.append(ones, lookups["first"][~nodes["missing_left"][chosen]])
    bits = np.zeros((lookups["last_bit"] + 1).sum() // 8 + 1, np.uint8)
    np.add.at(bits, ones >> 3, (1 << (ones & 7)).astype(np.uint8))
    return lookups, bits


def _linear_leaves(ensemble: Ensemble, paths: _Paths, chosen: Ints) -> tuple[Records, Records]:
    nodes, terms = ensemble.nodes, ensemble.terms
    owners = chosen.repeat(nodes["size"][chosen])
    if len(np.unique(paths.players)) < len(paths.players):
        # The sweep needs each player's slopes in a leaf to be adjacent.
        terms = terms[np.lexsort((paths.players[terms["column"]], owners))]
    leaves, slopes = np.zeros(len(chosen), LEAF), np.zeros(len(terms), SLOPE)
    for name in "value", "intercept", "fills_missing":
        leaves[name] = nodes[name][chosen]
    leaves["slot"] = paths.slot[chosen]
    leaves["stop"] = np.cumsum(nodes["size"][chosen])
    leaves["first"] = leaves["stop"] - nodes["size"][chosen]
    for name in "slope", "centre", "low", "high":
        slopes[name] = terms[name]
    slopes["strip"] = 2 * terms["column"]
    slopes["player"] = paths.players[terms["column"]]
    slopes["slot"] = paths.last_slots(owners, slopes["player"])
    return leaves, slopes


def _along_paths(paths: _Paths, at_splits: Array, operation: np.ufunc) -> Floats:
    """For each node, what its path's edges add or multiply up to. `at_splits` is (splits, 2)."""
    totals = np.full(len(paths.tree), float(operation.identity))
    totals[paths.children(paths.splits)] = at_splits
    for level in paths.levels:
        children = paths.children(level)
        totals[children] = operation(totals[children], totals[level, None])
    return totals


def _count_points(paths: _Paths, splits: Records, n_off_path: Array) -> Ints:
    """n points integrate a leaf's polynomial exactly if it depends on up to 2n inputs."""
    n_inputs = _along_paths(paths, (splits["earlier"] == 0)[:, None], np.add) + n_off_path
    return (np.maximum.reduceat(n_inputs, paths.roots).astype(np.int64) + 1) // 2


def make_plan(ensemble: Ensemble, players: Ints) -> tuple[ShapPlan, Floats]:
    """The plan for each input's player, and each output's sum of the trees when none is known."""
    nodes, n_inputs = ensemble.nodes, len(players)
    paths = _Paths(ensemble, players)
    splits = _splits(ensemble, paths)
    is_lookup = nodes["size"][paths.splits] > 0
    looked_up = paths.splits[is_lookup]
    splits["strip"][is_lookup] = 2 * n_inputs + paths.ranks(looked_up)
    splits["threshold"][is_lookup] = 0.5
    linear = np.flatnonzero(paths.is_leaf & (nodes["size"] > 0))
    leaves, slopes = _linear_leaves(ensemble, paths, linear)
    owners = linear.repeat(nodes["size"][linear])
    n_off_path = np.bincount(owners, slopes["slot"] == 0, len(nodes))
    # The terms of a line only add up, however many they are.
    n_off_path[nodes["fills_missing"]] = n_off_path[nodes["fills_missing"]].clip(max=1)
    n_points = _count_points(paths, splits, n_off_path)
    counts, which = np.unique(n_points.clip(min=1), return_inverse=True)
    points, weights = zip(*map(_quadrature, [*counts.tolist(), 1]), strict=True)
    trees = np.zeros((ensemble.n_trees + 1, 5), np.int64)
    trees[:, :FIRST_POINT] = np.transpose([*map(paths.starts, (paths.splits, looked_up, linear))])
    trees[:-1, FIRST_POINT] = np.cumsum([0, *map(len, points)])[which]
    trees[:-1, N_POINTS] = n_points
    most = np.diff(trees, axis=0).max(axis=0, initial=0).tolist()
    plan = ShapPlan(
        splits,
        *_lookups(ensemble, paths, looked_up),
        leaves,
        slopes,
        trees,
        np.concatenate(points),
        np.concatenate(weights),
        n_strips=2 * n_inputs + most[LOOKUPS],
        n_slots=2 * most[SPLITS] + 1,
        max_slopes=int(nodes["size"][linear].max(initial=0)),
    )
    return plan, _expected_sums(ensemble, paths, splits["right_share"])


def _expected_sums(ensemble: Ensemble, paths: _Paths, right_shares: Floats) -> Array:
    nodes = ensemble.nodes
    reach = _along_paths(paths, np.transpose([1 - right_shares, right_shares]), np.multiply)
    outputs = np.where(nodes["size"] > 0, nodes["intercept"], nodes["value"]) * paths.is_leaf
    return np.bincount(paths.tree % ensemble.n_outputs, reach * outputs, ensemble.n_outputs)


MAX_RESULT_BYTES = 2**33
_CHUNK_CELLS = 2**20


@dataclass(frozen=True)
class Inputs:
    """An input is a column that some test or slope reads, of the table or derived from it."""

    used: Ints  # sorted, so the derived ones come last
    ensemble: Ensemble  # which numbers its columns by their place in `used`, with any line first
    sources: Ints  # the table's columns that the margins depend on, offset and exposure included
    direct: Ints  # the place in `sources` of each input that is not derived
    places: list[list[int]]  # by input: the places in `sources` of the columns that it comes from

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        """Find a model's inputs."""
        schema = model.schema
        ensemble = with_merged_lines(model.ensemble)
        used = np.array(ensemble.used_features(), np.int64)
        by_input = [sorted(set(schema.sources(index))) for index in used.tolist()]
        offsets = {index for index in (schema.offset, schema.exposure) if index is not None}
        sources = np.array(sorted(offsets.union(*by_input)), np.int64)
        direct = np.searchsorted(sources, used[used < schema.n_columns])
        places = [np.searchsorted(sources, listed).tolist() for listed in by_input]
        return cls(used, narrowed(ensemble, used.tolist()), sources, direct, places)

    @cached_property
    def combines_columns(self) -> bool:
        """Whether any input comes from several columns, as a ratio does."""
        return any(len(listed) > 1 for listed in self.places)

    def chunks(self, table: Table, max_rows: int = 2**31) -> Iterator[tuple[slice, Floats]]:
        """Runs of rows, each with its inputs as contiguous float64."""
        size = max(1, min(max_rows, _CHUNK_CELLS // max(len(self.used), 1)))
        parts = table.chunks(self.used) if table.array is None else [(0, table.array)]
        for first, part in parts:
            for start in range(0, len(part), size):
                cells: Array = part[start : start + size]
                cells = cells if table.array is None else cells[:, self.used]
                rows = slice(first + start, first + start + len(cells))
                yield rows, np.ascontiguousarray(cells, np.float64)

    def cells(self, table: Table) -> Floats:
        """The inputs of all rows."""
        parts = [cells for _, cells in self.chunks(table)]
        return np.concatenate([np.empty((0, len(self.used))), *parts])


def check_size(shape: tuple[int, ...], what: str) -> None:
    """Refuse a result that would fill the memory."""
    if (n_bytes := 8 * math.prod(shape)) > MAX_RESULT_BYTES:
        raise DataError(
            f"{what} of shape {shape} would take {n_bytes / 2**30:,.0f} GiB; the limit is "
            f"{MAX_RESULT_BYTES >> 30} GiB. Pass fewer rows, or used_only=True."
        )


def new_result(shape: tuple[int, ...], what: str) -> Floats:
    """Zeros, unless they are too many."""
    check_size(shape, what)
    return np.zeros(shape)
