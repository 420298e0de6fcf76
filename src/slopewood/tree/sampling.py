"""Row and feature sampling, and interaction constraints.

Every draw depends only on the seed and on which tree it is for. Sampling by gradient is minimal
variance sampling, or MVS (Ibragimov and Gusev, 2019).
"""

import math
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import gil_kernel, inline_jit, internal_jit
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood._runtime.sorting import quickselect
from slopewood.tree.growth_policy import N_NODES, Frontier

_NO_SPLIT, _SEVERAL = -2, -1  # these stand in for the single column that a path splits on
_MVS_SAMPLE_ROWS = 4096
_MVS_HESS_WEIGHT = 0.1  # a row's squared norm is grad² + this * (typical step * hess)²


class RowSampling(NamedTuple):
    """How rows are sampled. In the simplest case, a row is kept if `uniform(key, row) < share`."""

    share: float
    key: int = 0
    shares: Floats | None = None  # by row, in place of `share`
    groups: Ints | None = None  # by row: the number to draw by, which a group's rows have in common
    by_gradient: bool = False  # whether to use MVS, which also reweights the rows that it keeps


ALL_ROWS = RowSampling(1.0)


class FeatureSampling(NamedTuple):
    """What decides a node's features.

    All features of one column are kept or dropped together. Here, the columns that have features
    are numbered from 0 without gaps.
    """

    columns: Ints  # by feature
    inverse_weights: Floats  # by column; empty if all weights are equal
    shares: tuple[float, float, float]  # for a tree, a level and a node
    in_group: Array  # (columns, groups of the interaction constraints)
    # By column: the one column of the user's table that it comes from, or -1 if there are several.
    # This is empty without interaction constraints.
    sources: Ints
    key: Ints  # holds one number, the current tree's random key
    is_kept: Array  # scratch space, by column
    priorities: Floats  # scratch space, (2, columns)

    @property
    def differs_by_node(self) -> bool:
        """Whether a node may have fewer features than its tree."""
        return min(self.shares[1:]) < 1 or len(self.sources) > 0


@gil_kernel
def _keep_share(sampling: FeatureSampling, share: float, stream: int) -> None:
    """Keep a share of the columns that are still kept, drawn by weight without replacement."""
    is_kept = sampling.is_kept
    priorities = sampling.priorities
    n_kept = 0
    for column in range(len(is_kept) if share < 1 else 0):
        if is_kept[column]:
            priority = uniform(sampling.key[0], stream * len(is_kept) + column)
            if len(sampling.inverse_weights):
                priority = -math.log1p(-priority) * sampling.inverse_weights[column]
            priorities[0, column] = priorities[1, n_kept] = priority
            n_kept += 1
    if n_kept:
        n_wanted = max(1.0, float(int(share * n_kept + 1e-9)))
        last = quickselect(priorities[1, :n_kept], priorities[1, :0], n_wanted)[0]
        for column in range(len(is_kept)):
            is_kept[column] &= priorities[0, column] <= last


@internal_jit
def _keep_interacting(frontier: Frontier, node: int, sampling: FeatureSampling) -> None:
    """Keep the columns that are in one group with all the columns on the node's path."""
    in_group, sources, is_kept = sampling.in_group, sampling.sources, sampling.is_kept
    n_matches = sampling.priorities[0]
    # After the groups comes one more pass, which lets a path split on a single column again.
    for group in range(in_group.shape[1] + 1):
        source = _NO_SPLIT
        holds_path = True
        above = node
        if frontier.policy.is_symmetric:
            above = frontier.sizes[N_NODES] - 1
        while above:  # the split of a symmetric level must suit the path of every node
            column = sampling.columns[frontier.splits[frontier.parents[above]].feature]
            above = above - 2 if frontier.policy.is_symmetric else frontier.parents[above]
            source = sources[column] if source in (_NO_SPLIT, sources[column]) else _SEVERAL
            holds_path = holds_path and group < in_group.shape[1] and in_group[column, group]
        for column in range(len(is_kept)):
            n_matches[column] = n_matches[column] if group else 0.0
            if group < in_group.shape[1]:
                n_matches[column] += holds_path and in_group[column, group]
            else:
                is_alone = source == _NO_SPLIT or (source >= 0 and sources[column] == source)
                is_kept[column] &= is_alone or n_matches[column] > 0


@internal_jit
def node_features(
    frontier: Frontier, node: int, sampling: FeatureSampling, in_tree: Array, in_node: Array
) -> None:
    """Mark in `in_node` which of the tree's features a node may split on."""
    for feature in range(len(in_tree)):
        sampling.is_kept[sampling.columns[feature]] = in_tree[feature]
    _keep_share(sampling, sampling.shares[1], 2 * frontier.depth[node] + 1)
    if len(sampling.sources):
        _keep_interacting(frontier, node, sampling)
    _keep_share(sampling, sampling.shares[2], 2 * node + 2)
    for feature in range(len(in_tree)):
        in_node[feature] = sampling.is_kept[sampling.columns[feature]]


class Sampler:
    """Draws the rows and the features of each tree. `index` counts a round's parallel trees."""

    def __init__(
        self, rows: RowSampling, period: int, features: FeatureSampling, seed: int, needs_key: bool
    ) -> None:
        self._rows = rows
        self._period = period  # the number of rounds that share a sample of rows
        self._features = features
        self._seed = seed
        self._needs_key = needs_key or min(features.shares) < 1
        self._all_features = np.ones(len(features.columns), bool)

    def rows(self, round_: int, index: int) -> RowSampling:
        """The sample of rows, which all outputs share."""
        if self._rows.share == 1 and self._rows.shares is None:
            return ALL_ROWS
        key = draw_key(self._seed, RandomStream.ROWS, round_ // self._period, index)
        return self._rows._replace(key=key)

    def features(self, round_: int, index: int, output: int) -> Array:
        """Set a tree's random key, and return a mask of the features that it may split on."""
        sampling = self._features
        if self._needs_key:
            sampling.key[0] = draw_key(self._seed, RandomStream.FEATURES, round_, index, output)
        if sampling.shares[0] == 1:
            return self._all_features
        sampling.is_kept[:] = True
        _keep_share(sampling, sampling.shares[0], 0)
        return sampling.is_kept[sampling.columns]


def mvs_stride(n_rows: int) -> int:
    """The distance between the rows that `mvs_scales` samples."""
    return n_rows // _MVS_SAMPLE_ROWS | 1


def mvs_scales(max_abs: Floats, sample: Floats, share: float) -> tuple[float, float]:
    """Scales for gradients and Hessians that make a row's norm its probability of being kept.

    `max_abs` holds the largest gradient and Hessian, and `sample` evenly spaced rows as
    (2, outputs, rows). The sampled sums are unbiased whatever the scales are.
    """
    grad_unit, hess_unit = max_abs.clip(1e-300)
    grad, hess = np.abs(sample[0]) / grad_unit, sample[1] / hess_unit
    typical_step = np.sqrt(_MVS_HESS_WEIGHT) * (grad.sum() / (hess.sum() or 1.0) or 1.0)
    norms = np.sort(np.sqrt((grad**2 + (typical_step * hess) ** 2).sum(axis=0)))
    norms = norms[norms > 0]
    # If the i largest rows are always kept, the others share what remains of the sample.
    remaining = share * len(norms) - np.arange(len(norms))[::-1]
    thresholds = np.cumsum(norms)[remaining > 0] / remaining[remaining > 0]
    threshold = thresholds.min(initial=np.inf) if len(norms) else 1.0
    return 1 / (threshold * grad_unit), typical_step / (threshold * hess_unit)


@inline_jit
def mvs_weight(squared_norm: float, key: int, number: int) -> float:
    """A row's weight in the sample: 1 over its probability if it is drawn, and otherwise 0."""
    probability = min(math.sqrt(squared_norm), 1.0)
    return 1.0 / probability if uniform(key, number) < probability else 0.0
