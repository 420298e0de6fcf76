"""Which rows and columns a tree and its nodes see, from the seed and the tree's number alone.

Rows' chances under minimal variance sampling (Ibragimov and Gusev, 2019).
"""

import math
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import gil_kernel, inline_jit, internal_jit
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood._runtime.sorting import quickselect
from slopewood.tree.growth_policy import N_NODES, Frontier

_NO_TEST, _SEVERAL = -2, -1  # in place of the one column that a path tests


class RowSampling(NamedTuple):
    """Rows are kept if `uniform(key, row) < share`, unless one of the other fields is set."""

    share: float
    key: int = 0
    shares: Floats | None = None  # by row
    groups: Ints | None = None  # drawn for in place of the row: its number, or its group's first
    by_gradient: bool = False  # chances follow the gradients' sizes, and kept rows weigh more


class FeatureSampling(NamedTuple):
    """What decides a node's features. Columns that have any are numbered densely, by *rank*."""

    ranks: Ints  # by feature
    softness: Floats  # by rank: 1 over the column's weight; empty if all are equal
    shares: tuple[float, float, float]  # for a tree, a level and a node
    member_of: Array  # (ranks, groups that may interact)
    owners: Ints  # by rank: the one column that it stands for, else -1; empty if all may interact
    key: Ints  # one number, which is the current tree's
    is_kept: Array  # scratch space, by rank
    priorities: Floats  # (2, ranks), scratch space

    @property
    def differ_by_node(self) -> bool:
        """Whether a node may have fewer features than its tree."""
        return min(self.shares[1:]) < 1 or len(self.owners) > 0


@gil_kernel
def _keep_share(choices: FeatureSampling, share: float, stream: int) -> None:
    """Of the columns that are kept, keep a share, drawn by weight without replacement."""
    is_kept = choices.is_kept
    priorities = choices.priorities
    n_kept = 0
    for rank in range(len(is_kept) if share < 1 else 0):
        if is_kept[rank]:
            drawn = uniform(choices.key[0], stream * len(is_kept) + rank)
            if len(choices.softness):
                drawn = -math.log1p(-drawn) * choices.softness[rank]
            priorities[0, rank] = priorities[1, n_kept] = drawn
            n_kept += 1
    if n_kept:
        wanted = max(1.0, np.floor(share * n_kept + 1e-9))
        last = quickselect(priorities[1, :n_kept], priorities[1, :0], wanted)[0]
        for rank in range(len(is_kept)):
            is_kept[rank] &= priorities[0, rank] <= last


@internal_jit
def _keep_interacting(frontier: Frontier, node: int, choices: FeatureSampling) -> None:
    """Keep the columns that one group holds together with the node's whole path."""
    member_of, owners, is_kept = choices.member_of, choices.owners, choices.is_kept
    fits = choices.priorities[0]
    for group in range(member_of.shape[1] + 1):  # the last turn is for a path of one column
        owner = _NO_TEST
        holds_path = True
        above = node
        if frontier.policy.is_symmetric:
            above = frontier.sizes[N_NODES] - 1
        while above:  # a symmetric level's test must suit the path of every node
            rank = choices.ranks[frontier.splits[frontier.parents[above]].feature]
            above = above - 2 if frontier.policy.is_symmetric else frontier.parents[above]
            owner = owners[rank] if owner in (_NO_TEST, owners[rank]) else _SEVERAL
            holds_path = holds_path and group < member_of.shape[1] and member_of[rank, group]
        for rank in range(len(is_kept)):
            fits[rank] = fits[rank] if group else 0.0
            if group < member_of.shape[1]:
                fits[rank] += holds_path and member_of[rank, group]
            else:
                is_alone = owner == _NO_TEST or (owner >= 0 and owners[rank] == owner)
                is_kept[rank] &= is_alone or fits[rank] > 0


@internal_jit
def node_features(
    frontier: Frontier, node: int, choices: FeatureSampling, tree: Array, own: Array
) -> None:
    """Mark which of the tree's features a node may split on."""
    for feature in range(len(tree)):
        choices.is_kept[choices.ranks[feature]] = tree[feature]
    _keep_share(choices, choices.shares[1], 2 * frontier.depth[node] + 1)
    if len(choices.owners):
        _keep_interacting(frontier, node, choices)
    _keep_share(choices, choices.shares[2], 2 * node + 2)
    for feature in range(len(tree)):
        own[feature] = choices.is_kept[choices.ranks[feature]]


@inline_jit
def random_cut(key: int, draw: int, low: float, high: float) -> int:
    """For extra trees, one of the cuts from `low` to just below `high`, by a tree's key."""
    return int(low + uniform(key ^ 1, draw) * (high - low)) if low < high else 0


class Sampler:
    """Draws rows for each member of a round, and features for each tree."""

    def __init__(
        self, draw: RowSampling, choices: FeatureSampling, seed: int, needs_key: bool
    ) -> None:
        self._draw = draw
        self._choices = choices
        self._seed = seed
        self._needs_key = needs_key or min(choices.shares) < 1
        self._all = np.ones(len(choices.ranks), bool)

    def rows(self, round_: int, member: int) -> RowSampling:
        """The sample that one tree of a forest shares among its outputs."""
        if self._draw.share == 1 and self._draw.shares is None:
            return RowSampling(1.0)
        return self._draw._replace(key=draw_key(self._seed, RandomStream.ROWS, round_, member))

    def features(self, round_: int, member: int, output: int) -> Array:
        """Begin a tree's draws; return the features that it may split on."""
        choices = self._choices
        if self._needs_key:
            choices.key[0] = draw_key(self._seed, RandomStream.FEATURES, round_, member, output)
        if choices.shares[0] == 1:
            return self._all
        choices.is_kept[:] = True
        _keep_share(choices, choices.shares[0], 0)
        return choices.is_kept[choices.ranks]


_PROBES = 4096
_HESS_SHARE = 0.1


def chance_stride(n_rows: int) -> int:
    """Every so many rows are looked at to choose the scales."""
    return n_rows // _PROBES | 1


def gradient_scales(peaks: Floats, probes: Floats, share: float) -> tuple[float, float]:
    """Factors that make a row's chance the length of its scaled gradients and Hessians.

    They come from the two `peaks` and from evenly spaced rows, as (2, outputs, rows). Sums stay
    unbiased whatever the factors are.
    """
    grad_unit, hess_unit = peaks.clip(1e-300)
    grad, hess = np.abs(probes[0]) / grad_unit, probes[1] / hess_unit
    typical_step = np.sqrt(_HESS_SHARE) * (grad.sum() / (hess.sum() or 1.0) or 1.0)
    sizes = np.sort(np.sqrt((grad**2 + (typical_step * hess) ** 2).sum(axis=0)))
    sizes = sizes[sizes > 0]
    # With the i largest rows certain, the others share what is left of the sample.
    left = share * len(sizes) - np.arange(len(sizes))[::-1]
    thresholds = np.cumsum(sizes)[left > 0] / left[left > 0]
    threshold = thresholds.min(initial=np.inf) if len(sizes) else 1.0
    return 1 / (threshold * grad_unit), typical_step / (threshold * hess_unit)


@inline_jit
def drawn_factor(squared_length: float, key: int, number: int) -> float:
    """What a row's gradients are multiplied by: 1 over its chance if it is drawn, or else 0."""
    chance = min(math.sqrt(squared_length), 1.0)
    return 1.0 / chance if uniform(key, number) < chance else 0.0
