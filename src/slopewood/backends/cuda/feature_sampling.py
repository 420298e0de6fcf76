"""Which features each searched node may split on. `tree.sampling` makes the draws."""

from typing import NamedTuple

import numpy as np

from slopewood._runtime import sorting
from slopewood._runtime.arrays import Array, Ints
from slopewood._runtime.jit import inline_jit
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import cuda, device_copy, device_function
from slopewood.backends.cuda.schedule import Schedule
from slopewood.tree import sampling
from slopewood.tree.growth_policy import Frontier
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.sampling import FeatureSampling

_node_features = device_copy(sampling, quickselect=device_copy(sorting).quickselect).node_features


class FeatureDraw(NamedTuple):
    """The features and thresholds that one tree may try. A group is the nodes of one split."""

    sampling: FeatureSampling  # its scratch arrays have a further first axis, for the groups
    # A device array is never empty, so these are the true sizes of some in `sampling`.
    n_weights: int
    n_sources: int
    n_constraint_groups: int
    differs_by_node: bool
    has_random_thresholds: bool
    key: int
    in_tree: Array  # by feature
    in_group: Array  # (groups, features), if `differs_by_node`
    positions: Ints  # by feature, for `draw_number`
    n_positions: int


def new_feature_draw(params: TreeParams, max_groups: int) -> FeatureDraw:
    """Upload what all trees have in common. Each tree replaces the key and the features."""
    on_host = params.feature_sampling
    n_groups, n_columns = max_groups * on_host.differs_by_node, len(on_host.is_kept)
    return FeatureDraw(
        sampling=FeatureSampling(
            columns=device.upload(on_host.columns),
            inverse_weights=device.upload(on_host.inverse_weights),
            shares=on_host.shares,
            in_group=device.upload(on_host.in_group),
            sources=device.upload(on_host.sources),
            key=device.upload(on_host.key),
            is_kept=device.empty((n_groups, n_columns), bool),
            priorities=device.empty((n_groups, 2, n_columns), np.float64),
        ),
        n_weights=len(on_host.inverse_weights),
        n_sources=len(on_host.sources),
        n_constraint_groups=on_host.in_group.shape[1],
        differs_by_node=on_host.differs_by_node,
        has_random_thresholds=params.has_random_thresholds,
        key=0,
        in_tree=np.empty(0, bool),
        in_group=device.empty((n_groups, len(on_host.columns)), bool),
        positions=np.empty(0, np.int64),
        n_positions=0,
    )


@device_function
def sample_features(draw: FeatureDraw, frontier: Frontier, schedule: Schedule) -> None:
    """Fill `in_group`, with a thread for each group. A group draws by its last node."""
    progress, common = schedule.progress[0], draw.sampling
    n_groups = progress.n_searched // progress.group_size if draw.differs_by_node else 0
    for group in range(cuda.grid(1), n_groups, cuda.gridsize(1)):
        for_group = FeatureSampling(
            columns=common.columns,
            inverse_weights=common.inverse_weights[: draw.n_weights],
            shares=common.shares,
            in_group=common.in_group[:, : draw.n_constraint_groups],
            sources=common.sources[: draw.n_sources],
            key=common.key,
            is_kept=common.is_kept[group],
            priorities=common.priorities[group],
        )
        node = schedule.searched[(group + 1) * progress.group_size - 1]
        _node_features(frontier, node, for_group, draw.in_tree, draw.in_group[group])


@inline_jit
def is_allowed(draw: FeatureDraw, group: int, feature: int) -> bool:
    """Whether a group may split on a feature."""
    return draw.in_group[group, feature] if draw.differs_by_node else draw.in_tree[feature]
