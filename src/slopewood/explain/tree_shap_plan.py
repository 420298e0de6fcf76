"""Rewriting an ensemble as the flat arrays that the TreeSHAP kernel reads.

The kernel keeps its state in *slots*. Slot 0 is a tree's root, and the two edges out of its split
k have the slots 2k + 1 and 2k + 2.

It reads a block of rows from *strips*, which hold one value for each row. Each feature has two: in
one a missing value fails every comparison, and in the other it passes. A categorical split is
first evaluated into a further strip.

A feature's *player* is the column of the table that it comes from, and that gets its credit.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Records
from slopewood.model.ensemble import Ensemble
from slopewood.predict.reference import tree_of_nodes

LANES = 8  # floats in a vector

_SPLIT = np.dtype(
    [
        ("threshold", "f8"),
        ("right_share", "f8"),  # the right child's share of the split's cover
        ("left_value", "f8"),  # the child's value if it is a constant leaf, else 1
        ("right_value", "f8"),
        ("strip", "u4"),
        ("player", "u4"),
        ("slot", "u4"),
        ("earlier", "u4"),  # the nearest slot above that splits on the same player, or 0
    ]
)
# A categorical split. Its bits start at `first`: one for missing values, one for each category
# code, and a last one for all higher codes. A set bit means that the row goes right.
_LOOKUP = np.dtype([("feature", "i8"), ("first", "i8"), ("last_bit", "i8")])
_LEAF = np.dtype(
    [
        ("value", "f8"),
        ("intercept", "f8"),
        ("fills_missing", "f8"),
        ("slot", "i8"),
        ("first", "i8"),
        ("stop", "i8"),
    ]
)
_SLOPE = np.dtype(
    [
        ("slope", "f8"),
        ("centre", "f8"),
        ("low", "f8"),
        ("high", "f8"),
        ("strip", "u4"),
        ("player", "u4"),
        ("slot", "u4"),  # the nearest slot above the leaf that splits on this player, or 0
    ],
    align=True,
)
SPLITS, LOOKUPS, LEAVES, FIRST_POINT, N_POINTS = range(5)  # the columns of `ShapPlan.trees`


class ShapPlan(NamedTuple):
    """What the kernel reads, and the sizes of its scratch space in vectors."""

    splits: Records  # tree by tree, and within a tree level by level
    lookups: Records
    bits: Bytes
    leaves: Records  # only the linear leaves
    slopes: Records
    trees: Ints  # where each tree's splits, lookups, leaves and quadrature points start
    points: Floats
    weights: Floats
    n_strips: int
    n_slots: int
    max_slopes: int


@cache
def _quadrature(n_points: int) -> tuple[Floats, Floats]:
    """Gauss-Legendre points in (0, 1), padded to whole vectors, and weights / (u (1 - u))."""
    roots, weights = np.polynomial.legendre.leggauss(n_points)
    points = np.append((roots + 1) / 2, [0.5] * (-n_points % LANES))
    return points, np.pad(weights / 2, (0, -n_points % LANES)) / (points * (1 - points))


class _TreePaths:
    """The parents and children of all nodes, with the splits in the kernel's order."""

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
        self._edge_player = np.full(len(nodes), -1)
        self._edge_player[children] = players[nodes["column"][self.splits, None]]

    def children(self, splits: Ints) -> Ints:
        return self.left[splits, None] + [0, 1]

    def starts(self, chosen: Ints) -> Ints:
        """Where each tree starts in a list of nodes that is sorted by tree."""
        return np.searchsorted(self.tree[chosen], np.arange(len(self.roots) + 1))

    def ranks(self, chosen: Ints) -> Ints:
        """Each node's position among its tree's nodes in such a list."""
        return np.arange(len(chosen)) - self.starts(chosen)[self.tree[chosen]]

    def last_slots(self, nodes: Ints, players: Array) -> Ints:
        """For each node, the slot of the nearest edge above that splits on a player, or 0."""
        found = np.zeros(len(nodes), np.int64)
        pending = np.arange(len(nodes))
        while len(pending):
            edge_player = self._edge_player[nodes]
            is_hit = edge_player == players[pending]
            found[pending[is_hit]] = self.slot[nodes[is_hit]]
            continues = ~is_hit & (edge_player >= 0)
            pending = pending[continues]
            nodes = self.parent[nodes[continues]]
        return found


def _right_shares(nodes: Records, children: Ints) -> Floats:
    cover = np.nan_to_num(nodes["hess_sum"][children], posinf=0).clip(min=0)
    total = cover.sum(axis=1)
    return np.divide(cover[:, 1], total, out=np.full(len(total), 0.5), where=total > 0)


def _splits(ensemble: Ensemble, paths: _TreePaths) -> Records:
    nodes = ensemble.nodes
    chosen = paths.splits
    children = paths.children(chosen)
    is_constant = paths.is_leaf[children] & (nodes["size"][children] == 0)
    splits = np.zeros(len(chosen), _SPLIT)
    splits["threshold"] = nodes["threshold"][chosen]
    splits["right_share"] = _right_shares(nodes, children)
    values = np.where(is_constant, nodes["value"][children], 1.0)
    splits["left_value"], splits["right_value"] = values.T
    splits["player"] = paths.players[nodes["column"][chosen]]
    splits["strip"] = 2 * nodes["column"][chosen] + ~nodes["missing_left"][chosen]
    splits["slot"] = paths.slot[chosen]
    splits["earlier"] = paths.last_slots(chosen, splits["player"])
    return splits


def _lookups(ensemble: Ensemble, paths: _TreePaths, chosen: Ints) -> tuple[Records, Bytes]:
    nodes = ensemble.nodes
    sizes = ensemble.nodes["size"][chosen]
    first_codes = ensemble.starts[paths.tree[chosen], 1] + nodes["first"][chosen]
    lookups = np.zeros(len(chosen), _LOOKUP)
    lookups["feature"] = nodes["column"][chosen]
    lookups["last_bit"] = ensemble.categories[first_codes + sizes - 1].astype(np.int64) + 2
    lookups["first"] = np.cumsum(lookups["last_bit"] + 1) - lookups["last_bit"] - 1
    positions = np.arange(sizes.sum()) + (first_codes - np.cumsum(sizes) + sizes).repeat(sizes)
    ones = lookups["first"].repeat(sizes) + ensemble.categories[positions] + 1
    ones = np.append(ones, lookups["first"][~nodes["missing_left"][chosen]])
    bits = np.zeros((lookups["last_bit"] + 1).sum() // 8 + 1, np.uint8)
    np.add.at(bits, ones >> 3, (1 << (ones & 7)).astype(np.uint8))
    return lookups, bits


def _linear_leaves(ensemble: Ensemble, paths: _TreePaths, chosen: Ints) -> tuple[Records, Records]:
    nodes, terms = ensemble.nodes, ensemble.terms
    leaf_of_term = chosen.repeat(nodes["size"][chosen])
    if len(np.unique(paths.players)) < len(paths.players):
        # The kernel needs each player's slopes in a leaf to be adjacent.
        terms = terms[np.lexsort((paths.players[terms["column"]], leaf_of_term))]
    leaves, slopes = np.zeros(len(chosen), _LEAF), np.zeros(len(terms), _SLOPE)
    for name in "value", "intercept", "fills_missing":
        leaves[name] = nodes[name][chosen]
    leaves["slot"] = paths.slot[chosen]
    leaves["stop"] = np.cumsum(nodes["size"][chosen])
    leaves["first"] = leaves["stop"] - nodes["size"][chosen]
    for name in "slope", "centre", "low", "high":
        slopes[name] = terms[name]
    slopes["strip"] = 2 * terms["column"]
    slopes["player"] = paths.players[terms["column"]]
    slopes["slot"] = paths.last_slots(leaf_of_term, slopes["player"])
    return leaves, slopes


def _along_paths(paths: _TreePaths, at_splits: Array, operation: np.ufunc) -> Floats:
    """For each node, the sum or product over the edges on its path. `at_splits` is (splits, 2)."""
    totals = np.full(len(paths.tree), float(operation.identity))
    totals[paths.children(paths.splits)] = at_splits
    for level in paths.levels:
        children = paths.children(level)
        totals[children] = operation(totals[children], totals[level, None])
    return totals


def _count_points(paths: _TreePaths, splits: Records, n_off_path: Array) -> Ints:
    """Quadrature points for each tree: n are exact for leaves that depend on up to 2n players."""
    n_players = _along_paths(paths, (splits["earlier"] == 0)[:, None], np.add) + n_off_path
    return (np.maximum.reduceat(n_players, paths.roots).astype(np.int64) + 1) // 2


def make_plan(ensemble: Ensemble, players: Ints) -> tuple[ShapPlan, Floats]:
    """Build the plan from each feature's player. Also returns each output's expected value."""
    nodes, n_features = ensemble.nodes, len(players)
    paths = _TreePaths(ensemble, players)
    splits = _splits(ensemble, paths)
    is_lookup = nodes["size"][paths.splits] > 0
    looked_up = paths.splits[is_lookup]
    splits["strip"][is_lookup] = 2 * n_features + paths.ranks(looked_up)
    splits["threshold"][is_lookup] = 0.5
    linear = np.flatnonzero(paths.is_leaf & (nodes["size"] > 0))
    leaves, slopes = _linear_leaves(ensemble, paths, linear)
    leaf_of_term = linear.repeat(nodes["size"][linear])
    n_off_path = np.bincount(leaf_of_term, slopes["slot"] == 0, len(nodes))
    # The linear model's terms do not interact, so any number of them count as one player.
    n_off_path[nodes["fills_missing"]] = n_off_path[nodes["fills_missing"]].clip(max=1)
    n_points = _count_points(paths, splits, n_off_path)
    counts, inverse = np.unique(n_points.clip(min=1), return_inverse=True)
    points, weights = zip(*map(_quadrature, [*counts.tolist(), 1]), strict=True)
    trees = np.zeros((ensemble.n_trees + 1, 5), np.int64)
    trees[:, :FIRST_POINT] = np.transpose([*map(paths.starts, (paths.splits, looked_up, linear))])
    trees[:-1, FIRST_POINT] = np.cumsum([0, *map(len, points)])[inverse]
    trees[:-1, N_POINTS] = n_points
    max_per_tree = np.diff(trees, axis=0).max(axis=0, initial=0).tolist()
    plan = ShapPlan(
        splits,
        *_lookups(ensemble, paths, looked_up),
        leaves,
        slopes,
        trees,
        np.concatenate(points),
        np.concatenate(weights),
        n_strips=2 * n_features + max_per_tree[LOOKUPS],
        n_slots=2 * max_per_tree[SPLITS] + 1,
        max_slopes=int(nodes["size"][linear].max(initial=0)),
    )
    return plan, _expected_sums(ensemble, paths, splits["right_share"])


def _expected_sums(ensemble: Ensemble, paths: _TreePaths, right_shares: Floats) -> Array:
    nodes = ensemble.nodes
    cover_share = _along_paths(paths, np.transpose([1 - right_shares, right_shares]), np.multiply)
    outputs = np.where(nodes["size"] > 0, nodes["intercept"], nodes["value"]) * paths.is_leaf
    return np.bincount(paths.tree % ensemble.n_outputs, cover_share * outputs, ensemble.n_outputs)
