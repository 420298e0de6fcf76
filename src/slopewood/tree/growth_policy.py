"""The growing tree, and the policies that choose which of its leaves split next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Floats, Ints, Records
from slopewood._runtime.jit import internal_jit
from slopewood.data.binning import Feature
from slopewood.model.ensemble import NODE
from slopewood.tree.split_gain import SPLIT
from slopewood.tree.split_policy import place_threshold

N_NODES, N_OPEN, N_BATCH, _LEVEL = range(4)  # indices into `Frontier.sizes`


class GrowthPolicy(NamedTuple):
    """Limits on a tree's shape. With neither flag set, the tree grows depth-wise."""

    max_depth: int
    max_leaves: int
    min_rows: int
    is_leafwise: bool
    is_symmetric: bool  # an oblivious tree, in which the nodes of a level share one split


class Thresholds(NamedTuple):
    """The bin edges of all numeric features, end to end. Each feature's end with infinity."""

    edges: Floats
    first_edge: Ints  # by feature
    is_exact: bool


class Frontier(NamedTuple):
    """A tree under construction. A back end fills `splits` and each node's `n_rows`."""

    nodes: Records
    splits: Records
    depth: NDArray[np.int32]
    parents: NDArray[np.int32]
    open: NDArray[np.int32]  # the leaves that may still split, oldest first
    batch: NDArray[np.int32]  # the nodes that have just split; empty while there is only a root
    sizes: Ints  # setting these to 0 starts a new tree
    policy: GrowthPolicy
    thresholds: Thresholds


def thresholds_of(features: Sequence[Feature], is_exact: bool) -> Thresholds:
    """Lay out the numeric features' edges."""
    numeric = [feature for feature in features if feature.edges is not None]
    edges = [part for feature in numeric for part in (feature.edges, [np.inf])]
    first_edge = np.cumsum([0, *(feature.n_bins for feature in numeric)], dtype=np.int64)
    return Thresholds(np.concatenate([[], *edges]), first_edge, is_exact)


def new_frontier(policy: GrowthPolicy, thresholds: Thresholds) -> Frontier:
    """A frontier with room for the largest tree that the policy allows."""
    n_nodes = 2 * policy.max_leaves - 1
    depth, parents, open_, batch = (np.zeros(n_nodes, np.int32) for _ in range(4))
    nodes, splits = np.zeros(n_nodes, NODE), np.zeros(n_nodes, SPLIT)
    return Frontier(
        nodes, splits, depth, parents, open_, batch, np.zeros(4, np.int64), policy, thresholds
    )


@internal_jit
def _add_leaf(frontier: Frontier, depth: int, is_open: bool) -> None:
    sizes = frontier.sizes
    index = sizes[N_NODES]
    node = frontier.nodes[index]
    node.left = node.column = node.first = node.size = node.n_rows = 0
    node.threshold = node.intercept = node.gain = 0.0
    node.missing_left = False
    frontier.splits[index].gain = 0.0
    frontier.depth[index] = depth
    frontier.open[sizes[N_OPEN]] = index
    sizes[N_OPEN] += is_open
    sizes[N_NODES] += 1


@internal_jit
def _choose_batch(frontier: Frontier, policy: GrowthPolicy) -> int:
    """Move the leaves that split next from `open` to `batch`, and count them."""
    splits, open_, sizes = frontier.splits, frontier.open, frontier.sizes
    n_ready = 0
    for i in range(sizes[N_OPEN]):
        n_ready += splits[open_[i]].gain > 0
    room = policy.max_leaves - (sizes[N_NODES] + 1) // 2
    n_batch = min(n_ready, min(room, 1) if policy.is_leafwise else room)
    best = -1
    for taken in range(n_batch):
        if n_batch == n_ready:
            best += 1
            while open_[best] < 0 or splits[open_[best]].gain <= 0:
                best += 1
        else:
            best_gain = 0.0
            for i in range(sizes[N_OPEN]):
                if open_[i] >= 0 and splits[open_[i]].gain > best_gain:
                    best, best_gain = i, splits[open_[i]].gain
        frontier.batch[taken] = open_[best]
        open_[best] = -1
    n_open = 0
    for i in range(sizes[N_OPEN]):
        # In a symmetric tree, a leaf that gains nothing from one level's split stays open.
        if open_[i] >= 0 and (policy.is_symmetric or splits[open_[i]].gain > 0):
            open_[n_open] = open_[i]
            n_open += 1
    sizes[N_OPEN] = n_open
    return int(n_batch)


@internal_jit
def advance(frontier: Frontier) -> bool:
    """Add the root, or split the next batch of leaves. Returns whether there are new leaves."""
    sizes, policy, thresholds = frontier.sizes, frontier.policy, frontier.thresholds
    if sizes[N_NODES] == 0:
        # With literal arguments, Numba would compile a second `_add_leaf`.
        _add_leaf(frontier, sizes[_LEVEL], sizes[N_NODES] == 0)
        return True
    sizes[N_BATCH] = _choose_batch(frontier, policy)
    sizes[_LEVEL] += 1
    has_room = (sizes[N_NODES] + 1) // 2 + sizes[N_BATCH] < policy.max_leaves
    for i in range(sizes[N_BATCH]):
        index = frontier.batch[i]
        node, split = frontier.nodes[index], frontier.splits[index]
        node.left = sizes[N_NODES]
        node.column = split.column
        node.missing_left = split.missing_left
        node.threshold = np.inf
        if not split.is_categorical:
            first = thresholds.first_edge[split.feature]
            node.threshold = place_threshold(split, thresholds.edges, first, thresholds.is_exact)
        depth = sizes[_LEVEL] if policy.is_symmetric else frontier.depth[index] + 1
        for _ in range(2):
            frontier.parents[sizes[N_NODES]] = index
            _add_leaf(frontier, depth, has_room and depth < policy.max_depth)
    if not has_room or (policy.is_symmetric and sizes[_LEVEL] == policy.max_depth):
        sizes[N_OPEN] = 0
    return bool(sizes[N_BATCH] > 0)
