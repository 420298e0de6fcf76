"""The kernel that grows a whole tree, and the memory that it works in.

It is a cooperative kernel, whose blocks wait for each other after each phase of a step. The host
therefore launches it once for a tree, and not several times for each level or leaf.
"""

import math
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.backends.cpu.binning import PACKED_SHARE, FeaturePacker, count_bins, is_skewed
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import DeviceBinned
from slopewood.backends.cuda.blocks import RowRanges, shared_memory
from slopewood.backends.cuda.device import CooperativeKernel, DeviceArray, Mirror, cuda
from slopewood.backends.cuda.feature_sampling import FeatureDraw, new_feature_draw, sample_features
from slopewood.backends.cuda.histogram import (
    Histograms,
    Layout,
    clear_slots,
    count_passes,
    fill_slots,
    quantize,
    subtract_slots,
)
from slopewood.backends.cuda.partition import Partition, Partitioner, mark_rows, move_rows
from slopewood.backends.cuda.schedule import (
    Schedule,
    new_schedule,
    plan_histograms,
    plan_moves,
    start_tree,
)
from slopewood.backends.cuda.split_search import Search, pick_splits, search_features
from slopewood.tree.growth_policy import N_NODES, Frontier, new_frontier, thresholds_of
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.quantization import QuantizationScale
from slopewood.tree.split_gain import SPLIT
from slopewood.tree.split_policy import STATE_SIZE, TreeBounds

_MAX_KEPT_BYTES = 2**29  # beyond this, histograms are rebuilt instead of kept for subtraction
_MAX_SLOTS = 4096
# Returning this often lets Ctrl-C through, and stays under the time limit of a GPU with a display.
_STEPS_PER_LAUNCH = 64


class _GrowState(NamedTuple):
    """Everything that the kernel works on."""

    frontier: Frontier
    schedule: Schedule
    partition: Partition
    histograms: Histograms
    search: Search
    draw: FeatureDraw


@CooperativeKernel
def _grow_tree(state: _GrowState, is_new_tree: bool, max_steps: int) -> None:
    """Grow the tree until it is finished, or for `max_steps`."""
    frontier, schedule, partition = state.frontier, state.schedule, state.partition
    histograms, search, progress = state.histograms, state.search, state.schedule.progress[0]
    grid, shared, is_planner = cuda.cg.this_grid(), shared_memory(), cuda.grid(1) == 0
    has_features = histograms.layout.n_features > 0
    if is_planner and is_new_tree:
        start_tree(schedule, frontier)
        state.draw.sampling.key[0] = state.draw.key
    for _ in range(max_steps):
        if is_planner:
            plan_moves(schedule, frontier, partition)
        grid.sync()
        if progress.is_finished:
            return
        moves = RowRanges(schedule.moves, progress.n_moves)
        mark_rows(partition, moves, frontier.splits, histograms.bins, shared)
        grid.sync()
        move_rows(partition, moves, shared)
        grid.sync()
        if is_planner:
            plan_histograms(schedule, frontier, partition, count_passes(histograms), has_features)
        grid.sync()
        jobs = RowRanges(schedule.jobs, progress.n_jobs)
        clear_slots(histograms.pool, jobs)
        sample_features(state.draw, frontier, schedule)
        grid.sync()
        fill_slots(histograms, jobs, partition.rows, shared.ints)
        grid.sync()
        subtract_slots(histograms.pool, jobs)
        grid.sync()
        search_features(search, state.draw, shared)
        grid.sync()
        pick_splits(search, frontier.splits)
        grid.sync()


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


def _device_frontier(frontier: Frontier) -> Frontier:
    """Device arrays like those of a new frontier."""

    def empty_like(array: Array) -> DeviceArray:
        return device.empty(array.shape, array.dtype)

    return frontier._replace(
        nodes=device.upload(frontier.nodes),  # the policy sets only some fields; the rest stay 0
        splits=empty_like(frontier.splits),
        depth=empty_like(frontier.depth),
        parents=empty_like(frontier.parents),
        open=empty_like(frontier.open),
        batch=empty_like(frontier.batch),
        accepted=empty_like(frontier.accepted),
        sizes=empty_like(frontier.sizes),
        thresholds=frontier.thresholds._replace(
            edges=device.upload(frontier.thresholds.edges),
            first_edge=device.upload(frontier.thresholds.first_edge),
        ),
    )


class TreeGrower:
    """Allocates the kernel's memory once for a fit, and grows trees in it."""

    def __init__(self, binned: DeviceBinned, params: TreeParams, n_rows: int) -> None:
        self._params = params
        self._n_rows = n_rows
        self._packer = _cpu_packer(binned, params)
        self._has_categories = any(feature.edges is None for feature in binned.features)
        self._in_tree, self._positions = Mirror(bool), Mirror(np.int64)
        policy, n_features = params.policy, len(binned.features)
        self._frontier = new_frontier(policy, thresholds_of(binned.features, False))
        n_nodes = len(self._frontier.nodes)
        layout = Layout(
            n_outputs=params.n_outputs,
            n_bins=max((feature.n_bins for feature in binned.features), default=0),
            n_features=n_features,
            n_words=3 if params.split_params.min_count > 0 else 2,
        )
        n_cells = max(math.prod(layout), 1)
        wanted = max(min(policy.max_leaves, 2 ** min(policy.max_depth - 1, 31)), 2)
        affordable = min(wanted, max(min(_MAX_KEPT_BYTES // (8 * n_cells), _MAX_SLOTS), 2))
        n_slots = wanted if policy.is_symmetric else affordable
        max_moves = 1 if policy.is_leafwise else affordable // 2
        max_groups = 1 if policy.is_symmetric else 2 * max_moves
        gains_shape = n_slots * policy.is_symmetric, n_features, 2 * layout.n_bins
        n_bytes = 8 * (n_slots * n_cells + math.prod(gains_shape) + 2 * params.n_outputs * n_rows)
        device.require_memory(n_bytes, "growing a tree")

        self.partitioner = Partitioner(n_rows, n_nodes, max_moves)
        frontier = _device_frontier(self._frontier)
        schedule = new_schedule(n_nodes, n_slots, max_moves)
        histograms = Histograms(
            pool=device.empty((n_slots, n_cells), np.int64),
            layout=layout,
            bins=binned.bins,
            quantized=device.empty((params.n_outputs, 2, n_rows), np.int64),
            n_parts=1,
        )
        is_constrained = params.constraints.is_active
        bounds = TreeBounds(
            constraints=params.constraints._replace(signs=device.upload(params.constraints.signs)),
            is_active=is_constrained,
            nodes=frontier.nodes,
            parents=frontier.parents,
            states=device.empty((n_nodes * is_constrained, params.n_outputs, STATE_SIZE), float),
        )
        search = Search(
            pool=histograms.pool,
            layout=layout,
            features=binned.records,
            progress=schedule.progress,
            nodes=schedule.searched,
            slots=schedule.slots,
            params=params.split_params,
            bounds=bounds,
            node_gains=device.empty(gains_shape, np.float64),
            feature_splits=device.empty((max_groups, n_features), SPLIT),
        )
        draw = new_feature_draw(params, max_groups)
        partition = self.partitioner.arrays
        self._state = _GrowState(frontier, schedule, partition, histograms, search, draw)

    @property
    def splits(self) -> DeviceArray:
        """The splits of the last tree, by node."""
        return self._state.frontier.splits

    def grow(
        self, pairs: Floats, first_output: int, scale: QuantizationScale, allowed: Array
    ) -> Frontier:
        """Grow a tree from the rows in the root, and copy it to the host."""
        state = self._state_for_tree(scale, allowed)
        quantize.each(self._n_rows, pairs, first_output, scale, state.histograms.quantized)
        _grow_tree(state, True, _STEPS_PER_LAUNCH)
        while not (progress := device.read(state.schedule.progress)[0])["is_finished"]:
            _grow_tree(state, False, _STEPS_PER_LAUNCH)
        frontier, n_nodes = self._frontier, int(progress["n_nodes"])
        frontier.sizes[N_NODES] = n_nodes
        frontier.nodes[:n_nodes] = device.read(state.frontier.nodes, (n_nodes,))
        if self._has_categories:  # the nodes describe a numeric split in full
            frontier.splits[:n_nodes] = device.read(self.splits, (n_nodes,))
        self.partitioner.read_spans(n_nodes)
        return frontier

    def _state_for_tree(self, scale: QuantizationScale, allowed: Array) -> _GrowState:
        """The kernel's state, with one tree's units and features."""
        state, search, bounds = self._state, self._state.search, self._state.search.bounds
        constraints = bounds.constraints.rescaled(scale.grad_scale, scale.hess_scale)
        features = self._packer.choose(allowed)[0] if self._packer else np.arange(len(allowed))
        n_parts = search.layout.n_words if scale.is_wide else 1
        return state._replace(
            histograms=state.histograms._replace(n_parts=n_parts),
            search=search._replace(
                params=search.params.rescaled(scale.grad_scale, scale.hess_scale),
                bounds=bounds._replace(constraints=constraints),
            ),
            draw=state.draw._replace(
                key=int(self._params.feature_sampling.key[0]),
                in_tree=self._in_tree.put(allowed),
                positions=self._positions.put(np.searchsorted(features, np.arange(len(allowed)))),
                n_positions=len(features),
            ),
        )
