"""The growing tree, and the policies that choose which of its leaves split next.

A leaf-wise tree splits one leaf at a time, which is too little work for several threads. The next
best leaves may therefore be split *speculatively*, in the same batch. Such a split is *accepted*
only when its turn comes, and its children are not open before that. The back end finally removes
the splits that were never accepted, so the tree is the same with any amount of speculation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit, internal_jit
from slopewood.data.binning import Feature
from slopewood.model.ensemble import NODE
from slopewood.tree.split_gain import SPLIT
from slopewood.tree.split_policy import place_threshold

N_NODES, N_OPEN, N_BATCH, N_ACCEPTED, _N_RANKED, _LEVEL = range(6)  # indices into `Frontier.sizes`
_MAX_SPECULATIVE = 128  # splits that wait to be accepted
_SPLIT_ROWS = 2400  # searching a split's children takes about as long as this many of its rows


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
    open: NDArray[np.int32]  # the leaves that may still split
    batch: NDArray[np.int32]  # the nodes that have just split; empty while there is only a root
    accepted: NDArray[np.int32]  # the splits of a leaf-wise tree, in their order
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
    if policy.is_leafwise:  # the last node is never used, so two others can be swapped through it
        n_nodes += 2 * min(policy.max_leaves // 2, _MAX_SPECULATIVE) + 1
    depth, parents, open_, batch, accepted = (np.zeros(n_nodes, np.int32) for _ in range(5))
    nodes, splits, sizes = np.zeros(n_nodes, NODE), np.zeros(n_nodes, SPLIT), np.zeros(6, np.int64)
    return Frontier(
        nodes, splits, depth, parents, open_, batch, accepted, sizes, policy, thresholds
    )


@inline_jit
def make_leaf(node: Record) -> None:
    """Clear what a split has set in a node."""
    node.left = node.column = 0
    node.threshold = 0.0
    node.missing_left = False


@internal_jit
def _add_leaf(frontier: Frontier, depth: int, is_open: bool) -> None:
    sizes = frontier.sizes
    index = sizes[N_NODES]
    make_leaf(frontier.nodes[index])
    frontier.nodes[index].n_rows = 0
    frontier.splits[index].gain = 0.0
    frontier.depth[index] = depth
    frontier.open[sizes[N_OPEN]] = index
    sizes[N_OPEN] += is_open
    sizes[N_NODES] += 1


@internal_jit
def _rank_open(frontier: Frontier) -> None:
    """Sort the open leaves by rising gain, the oldest of equals last. Drop those without a gain."""
    splits, open_, sizes = frontier.splits, frontier.open, frontier.sizes
    for i in range(sizes[_N_RANKED], sizes[N_OPEN]):
        node, at = open_[i], sizes[_N_RANKED]
        gain = splits[node].gain
        if gain > 0:
            while at and splits[open_[at - 1]].gain >= gain:
                open_[at] = open_[at - 1]
                at -= 1
            open_[at] = node
            sizes[_N_RANKED] += 1
    sizes[N_OPEN] = sizes[_N_RANKED]


@internal_jit
def _choose_level(frontier: Frontier, policy: GrowthPolicy) -> None:
    """Move all leaves with a gain from `open` to `batch`, or the best ones if not all fit."""
    splits, open_, sizes = frontier.splits, frontier.open, frontier.sizes
    n_ready = n_open = 0
    for i in range(sizes[N_OPEN]):
        n_ready += splits[open_[i]].gain > 0
    room = policy.max_leaves - 1 - sizes[N_ACCEPTED]
    if n_ready > room:
        _rank_open(frontier)
        for i in range(room):
            frontier.batch[i] = open_[n_ready - 1 - i]
        sizes[N_BATCH] = room
    for i in range(0 if n_ready > room else sizes[N_OPEN]):
        if splits[open_[i]].gain > 0:
            frontier.batch[sizes[N_BATCH]] = open_[i]
            sizes[N_BATCH] += 1
        elif policy.is_symmetric:  # a leaf that gains nothing from one level's split stays open
            open_[n_open] = open_[i]
            n_open += 1
    sizes[N_OPEN] = n_open
    sizes[N_ACCEPTED] += sizes[N_BATCH]


@internal_jit
def _choose_best(frontier: Frontier, policy: GrowthPolicy) -> None:
    """Accept the best leaves, up to one that is yet to be split. That one begins the batch."""
    nodes, open_, sizes = frontier.nodes, frontier.open, frontier.sizes
    while not sizes[N_BATCH]:
        _rank_open(frontier)
        if sizes[N_OPEN] == 0 or sizes[N_ACCEPTED] == policy.max_leaves - 1:
            return
        sizes[N_OPEN] = sizes[_N_RANKED] = last = sizes[N_OPEN] - 1
        frontier.batch[0] = frontier.accepted[sizes[N_ACCEPTED]] = open_[last]
        sizes[N_ACCEPTED] += 1
        left = nodes[open_[last]].left
        if left:
            open_[last], open_[last + 1] = left, left + 1
            sizes[N_OPEN] += 2
        else:
            sizes[N_BATCH] = 1


@internal_jit
def _speculate(frontier: Frontier, policy: GrowthPolicy, batch_rows: int) -> None:
    """Add the leaves to the batch that are likely to be accepted later, the best ones first."""
    nodes, splits, sizes = frontier.nodes, frontier.splits, frontier.sizes
    room = policy.max_leaves - 1 - sizes[N_ACCEPTED]
    max_batch = (len(nodes) - 1 - sizes[N_NODES]) // 2 - room
    rows_left = batch_rows - nodes[frontier.batch[0]].n_rows - _SPLIT_ROWS
    # Later leaves may outrank these, so only half as many are tried as the tree has room for.
    n_stacked = min(sizes[N_OPEN], room // 2) if rows_left >= _SPLIT_ROWS else 0
    stack, first = frontier.accepted[sizes[N_ACCEPTED] :], sizes[N_OPEN] - n_stacked
    for i in range(n_stacked):
        stack[i] = frontier.open[first + i]
    min_gain = splits[stack[n_stacked // 2]].gain if n_stacked else 0.0
    while n_stacked and rows_left >= _SPLIT_ROWS and sizes[N_BATCH] < max_batch:
        n_stacked -= 1
        index = stack[n_stacked]
        left = nodes[index].left
        for child in range(left, left + 2 * (left > 0)):
            stack[n_stacked] = child
            n_stacked += splits[child].gain >= min_gain
        if not left and nodes[index].n_rows + _SPLIT_ROWS <= rows_left:
            rows_left -= nodes[index].n_rows + _SPLIT_ROWS
            frontier.batch[sizes[N_BATCH]] = index
            sizes[N_BATCH] += 1


@internal_jit
def advance(frontier: Frontier, batch_rows: int) -> bool:
    """Add the root, or split the next batch of leaves. Returns whether there are new leaves.

    Speculative splits fill a batch until it is as much work as `batch_rows` rows.
    """
    sizes, policy, thresholds = frontier.sizes, frontier.policy, frontier.thresholds
    if sizes[N_NODES] == 0:
        # With literal arguments, Numba would compile a second `_add_leaf`.
        _add_leaf(frontier, sizes[_LEVEL], sizes[N_NODES] == 0)
        return True
    sizes[N_BATCH] = 0
    if policy.is_leafwise:
        _choose_best(frontier, policy)
        if sizes[N_BATCH] and batch_rows:
            _speculate(frontier, policy, batch_rows)
    else:
        _choose_level(frontier, policy)
    sizes[_LEVEL] += 1
    has_room = sizes[N_ACCEPTED] + 1 < policy.max_leaves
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
        is_accepted = i == 0 or not policy.is_leafwise
        for _ in range(2):
            frontier.parents[sizes[N_NODES]] = index
            _add_leaf(frontier, depth, is_accepted and has_room and depth < policy.max_depth)
    if not has_room or (policy.is_symmetric and sizes[_LEVEL] == policy.max_depth):
        sizes[N_OPEN] = sizes[_N_RANKED] = 0
    return bool(sizes[N_BATCH] > 0)
