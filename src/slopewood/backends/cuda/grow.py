"""Finding the splits of a batch of new leaves: which histograms to build, and in which slots.

The host plans a level before it knows the children's sizes, so it waits for the GPU only once.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Ints
from slopewood._runtime.jit import gil_kernel, kernel
from slopewood.backends.cpu.binning import PACKED_SHARE, FeaturePacker, count_bins, is_skewed
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import DeviceBinned
from slopewood.backends.cuda.device import Buffer
from slopewood.backends.cuda.histogram import JOB, Histograms, Layout, TreeGradients
from slopewood.backends.cuda.partition import SIZE, DevicePartition
from slopewood.backends.cuda.split_search import (
    SEARCHED_NODE,
    Allowed,
    Search,
    pick_splits,
    search_features,
)
from slopewood.model.ensemble import NODE
from slopewood.tree.growth_policy import N_BATCH, N_NODES, N_OPEN, Frontier, advance
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.sampling import FeatureSampling, node_features
from slopewood.tree.split_gain import SPLIT
from slopewood.tree.split_policy import STATE_SIZE, TreeBounds

_MAX_KEPT_BYTES = 2**29  # beyond this, histograms are rebuilt instead of kept for subtraction
_MAX_SLOTS = 4096


class _Job(NamedTuple):
    """The fields of `JOB` that the plan decides."""

    size: int
    node: int
    slot: int
    sibling: int = -1
    sibling_slot: int = -1


class _TreeState(NamedTuple):
    """What the searches of one tree have in common."""

    gradients: TreeGradients
    allowed: Array  # by feature
    positions: Ints  # by feature, for `draw_number`
    n_positions: int


@gil_kernel
def _advance(frontier: Frontier) -> bool:
    return advance(frontier)


@kernel
def _list_features(
    frontier: Frontier, nodes: Ints, sampling: FeatureSampling, in_tree: Array, in_nodes: Array
) -> None:
    for i in range(len(nodes)):
        node_features(frontier, nodes[i], sampling, in_tree, in_nodes[i])


def _cpu_packer(binned: DeviceBinned, params: TreeParams) -> FeaturePacker | None:
    """The packer that the CPU would use, if the order of its features matters here too.

    A feature's random threshold depends on its position in the CPU's histograms. Following that
    order gives the same trees on both devices.
    """
    if not params.has_random_thresholds or params.feature_sampling.shares[0] >= PACKED_SHARE:
        return None
    if is_skewed(len(binned.features), binned.tables[0].n_rows, binned.bins_of):
        return None
    return FeaturePacker(count_bins(binned.features))


class Splitter:
    """Grows the frontier, and holds the histograms of the leaves that may still split."""

    def __init__(
        self,
        binned: DeviceBinned,
        params: TreeParams,
        frontier: Frontier,
        partition: DevicePartition,
    ) -> None:
        self._features = binned.records
        self._params = params
        self._frontier = frontier
        self._partition = partition
        self._packer = _cpu_packer(binned, params)
        policy = params.policy
        n_words = 3 if params.split_params.min_count > 0 else 2
        n_bins = max((feature.n_bins for feature in binned.features), default=0)
        layout = Layout(params.n_outputs, n_bins, len(binned.features), n_words)
        slot_bytes = 8 * max(int(np.prod(layout)), 1)
        affordable = max(min(_MAX_KEPT_BYTES // slot_bytes, _MAX_SLOTS), 2)
        wanted = max(min(policy.max_leaves, 2 ** min(policy.max_depth - 1, 31)), 2)
        self._n_slots = wanted if policy.is_symmetric else min(wanted, affordable)
        max_jobs = 2 if policy.is_leafwise else max(min(wanted, affordable) // 2, 2)
        self._histograms = Histograms(layout, binned.bins, self._n_slots, max_jobs)
        self._slots: dict[int, int] = {}  # by node
        self._free_slots: list[int] = []
        is_constrained = params.constraints.is_active
        n_nodes = len(frontier.nodes) * is_constrained
        self._bounds = TreeBounds(
            constraints=params.constraints._replace(signs=device.upload(params.constraints.signs)),
            is_active=is_constrained,
            nodes=device.empty((n_nodes,), NODE),
            parents=device.empty((n_nodes,), frontier.parents.dtype),
            states=device.empty((n_nodes, params.n_outputs, STATE_SIZE), np.float64),
        )
        self._searched = Buffer(SEARCHED_NODE)
        self._positions = Buffer(np.int64)
        self._node_gains = Buffer(np.float64)
        self._feature_splits = Buffer(SPLIT)
        self._found = Buffer(SPLIT)

    def grow(self, gradients: TreeGradients, allowed: Array) -> None:
        """Grow a new tree from the rows in the root."""
        frontier = self._frontier
        features = self._packer.choose(allowed)[0] if self._packer else np.arange(len(allowed))
        positions = np.searchsorted(features, np.arange(len(allowed)))
        tree = _TreeState(gradients, allowed, positions, len(features))
        self._slots, self._free_slots = {}, [*range(self._n_slots)]
        frontier.sizes[:] = 0
        while _advance(frontier):
            if len(parents := frontier.batch[: frontier.sizes[N_BATCH]]):
                self._partition.split(frontier, parents)
            if len(features) and frontier.sizes[N_OPEN]:
                self._find_splits(tree, parents)
            n_nodes = frontier.sizes[N_NODES]
            frontier.nodes["n_rows"][:n_nodes] = self._partition.fetch(n_nodes)

    def _claim(self, node: int) -> int:
        slot = self._slots[node] = self._free_slots.pop()
        return slot

    def _release(self, node: int) -> None:
        if node in self._slots:
            self._free_slots.append(self._slots.pop(node))

    def _plan(self, parents: Array) -> Iterator[list[_Job]]:
        """Batches of jobs. Each must be finished before the next, which may take its slots."""
        frontier, max_jobs = self._frontier, self._histograms.max_jobs
        jobs: list[_Job] = []
        if not len(parents):
            jobs.append(_Job(self._partition.n_rows, 0, self._claim(0)))
        is_open = frontier.depth[frontier.nodes["left"][parents]] < frontier.policy.max_depth
        for parent in parents[~is_open].tolist():
            self._release(parent)
        parents = parents[is_open]
        lefts, sizes = frontier.nodes["left"][parents], self._partition.host_spans[parents, SIZE]
        for parent, left, size in zip(
            parents.tolist(), lefts.tolist(), sizes.tolist(), strict=True
        ):
            slot = self._slots.pop(parent, -1)
            n_needed = 1 + (slot < 0)
            if jobs and (len(jobs) + n_needed > max_jobs or len(self._free_slots) < n_needed):
                yield jobs
                jobs = []
            if len(self._free_slots) < n_needed:
                for node in [*self._slots][-max_jobs:]:
                    self._release(node)
            if slot < 0:
                jobs += [_Job(size, node, self._claim(node)) for node in (left, left + 1)]
            else:
                self._slots[left] = slot
                jobs.append(_Job(size // 2, left, slot, left + 1, self._claim(left + 1)))
        if jobs:
            yield jobs

    def _find_splits(self, tree: _TreeState, parents: Array) -> None:
        """Search the children of some nodes, or the root if there are none."""
        frontier, policy = self._frontier, self._frontier.policy
        for planned in self._plan(parents):
            jobs = np.zeros(len(planned), JOB)
            jobs[list(_Job._fields)] = planned
            self._histograms.fill(jobs, self._partition, tree.gradients)
            if not policy.is_symmetric:
                nodes = np.append(jobs["node"], jobs["sibling"][jobs["sibling"] >= 0])
                self._search(tree, nodes, 1)
                is_last = frontier.depth[nodes] + 1 >= policy.max_depth
                for node in nodes[is_last | (frontier.splits["gain"][nodes] <= 0)].tolist():
                    self._release(node)
        if policy.is_symmetric:
            # Leaves that are too small to split must not affect the choice, so sizes are needed.
            sizes = self._partition.fetch(frontier.sizes[N_NODES])
            nodes = frontier.open[: frontier.sizes[N_OPEN]].astype(np.int64)
            if len(nodes := nodes[sizes[nodes] >= 2 * policy.min_rows]):
                self._search(tree, nodes, len(nodes))

    def _allowed(self, tree: _TreeState, nodes: Ints) -> Allowed:
        """What the groups may try, given the last node of each."""
        sampling = self._params.feature_sampling
        allowed, step = tree.allowed, 0
        if sampling.differs_by_node:
            step = len(allowed)
            allowed = np.empty((len(nodes), step), bool)
            _list_features(self._frontier, nodes.copy(), sampling, tree.allowed, allowed)
        return Allowed(
            positions=self._positions.put(np.where(allowed, tree.positions, -1)),
            step=step,
            n_positions=tree.n_positions,
            has_random_thresholds=self._params.has_random_thresholds,
            key=int(sampling.key[0]),
        )

    def _search(self, tree: _TreeState, nodes: Ints, group_size: int) -> None:
        frontier, layout, bounds = self._frontier, self._histograms.layout, self._bounds
        grad_scale, hess_scale, _ = tree.gradients.scale
        searched = np.zeros(len(nodes), SEARCHED_NODE)
        searched["node"] = nodes
        searched["slot"] = [self._slots[node] for node in nodes.tolist()]
        if bounds.is_active:
            device.write(bounds.nodes, frontier.nodes[: frontier.sizes[N_NODES]])
            device.write(bounds.parents, frontier.parents[: frontier.sizes[N_NODES]])
        n_blocks = len(nodes) // group_size * layout.n_features
        n_gains = (group_size > 1) * group_size * layout.n_features * 2 * layout.n_bins
        search = Search(
            pool=self._histograms.pool,
            layout=layout,
            nodes=self._searched.put(searched),
            n_nodes=len(nodes),
            group_size=group_size,
            spans=self._partition.spans,
            params=self._params.split_params.rescaled(grad_scale, hess_scale),
            bounds=bounds._replace(constraints=bounds.constraints.rescaled(grad_scale, hess_scale)),
            node_gains=self._node_gains.reserve(n_gains),
            feature_splits=self._feature_splits.reserve(n_blocks),
        )
        allowed = self._allowed(tree, nodes[group_size - 1 :: group_size])
        found = self._found.reserve(len(nodes))
        search_features(n_blocks, search, self._features, allowed)
        pick_splits.each(len(nodes), search, found)
        frontier.splits[nodes] = device.read(found, (len(nodes),))
