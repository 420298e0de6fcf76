"""Finding the splits of a batch of new leaves: which histograms to build, and in which slots.

The host plans a level before it knows the children's sizes, so it waits for the GPU only once.
"""

from collections.abc import Iterator

import numpy as np

from slopewood._runtime.arrays import Array, Ints
from slopewood._runtime.jit import kernel
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import DeviceBinned
from slopewood.backends.cuda.device import Buffer, DeviceArray
from slopewood.backends.cuda.histogram import JOB, Histograms, Layout
from slopewood.backends.cuda.partition import SIZE, DevicePartition
from slopewood.backends.cuda.split_search import (
    MEMBER,
    STATE_SIZE,
    Allowed,
    Scan,
    pick_splits,
    search_features,
)
from slopewood.tree.growth_policy import N_NODES, N_OPEN, Frontier
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.quantization import QuantizationScale
from slopewood.tree.sampling import FeatureSampling, node_features
from slopewood.tree.split_gain import SPLIT

KEPT_BYTES = 2**29  # beyond this, histograms are rebuilt instead of kept for subtraction
_MAX_SLOTS = 4096
Job = tuple[int, ...]  # the fields of `JOB`


@kernel
def _list_features(
    frontier: Frontier, nodes: Ints, choices: FeatureSampling, tree: Array, allowed: Array
) -> None:
    for i in range(len(nodes)):
        node_features(frontier, nodes[i], choices, tree, allowed[i])


class Splitter:
    """Holds the histograms of the leaves that may yet split."""

    def __init__(
        self, binned: DeviceBinned, growth: TreeParams, partition: DevicePartition
    ) -> None:
        self._features = binned.records
        self._growth = growth
        self._partition = partition
        policy = growth.policy
        n_words = 2 + (growth.rules.min_count > 0)
        n_bins = max(feature.n_bins for feature in binned.features)
        layout = Layout(growth.n_planes, n_bins, len(binned.features), n_words)
        affordable = max(min(KEPT_BYTES // (8 * int(np.prod(layout))), _MAX_SLOTS), 2)
        wanted = max(min(policy.max_leaves, 2 ** min(policy.max_depth - 1, 31)), 2)
        self._n_slots = wanted if policy.is_symmetric else min(wanted, affordable)
        max_jobs = 2 if policy.is_leafwise else max(min(wanted, affordable) // 2, 2)
        self._histograms = Histograms(layout, binned.bins, self._n_slots, max_jobs)
        self._is_limited = growth.limits.is_active
        self._limits = growth.limits._replace(signs=device.upload(growth.limits.signs))
        n_states = 2 * policy.max_leaves * self._is_limited
        self._states = device.empty((n_states, growth.n_planes, STATE_SIZE), np.float64)
        self._members = Buffer(MEMBER)
        self._allowed = Buffer(bool)
        self._kept = Buffer(np.float64)
        self._candidates = Buffer(SPLIT)
        self._found = Buffer(SPLIT)

    def open_root(
        self, pairs: DeviceArray, output: int, scale: QuantizationScale, allowed: Array
    ) -> None:
        """Start a tree for the outputs from `output` on."""
        self._rows = self._partition, pairs, output, scale
        self._tree_features = allowed
        self._slots: dict[int, int] = {}
        self._free = [*range(self._n_slots)]
        self._rules = self._growth.rules.rescaled(scale.grad_scale, scale.hess_scale)
        max_step = self._growth.limits.max_step
        if max_step < np.inf:
            max_step *= scale.grad_scale / scale.hess_scale
        self._limits = self._limits._replace(max_step=max_step)

    def _claim(self, node: int) -> int:
        slot = self._slots[node] = self._free.pop()
        return slot

    def _release(self, node: int) -> None:
        if node in self._slots:
            self._free.append(self._slots.pop(node))

    def _plan(self, frontier: Frontier, parents: Array) -> Iterator[list[Job]]:
        """Rounds of jobs. Each must be done with before the next, which may take its slots."""
        jobs: list[Job] = []
        if not len(parents):
            jobs.append((0, self._partition.n_rows, 0, 0, self._claim(0), -1, -1))
        lefts = frontier.nodes["left"][parents]
        max_jobs = self._histograms.max_jobs
        is_open = frontier.depth[lefts] < frontier.policy.max_depth
        for parent in parents[~is_open].tolist():
            self._release(parent)
        listed = parents[is_open], lefts[is_open], self._partition.known[parents[is_open], SIZE]
        for parent, left, size in zip(*(own.tolist() for own in listed), strict=True):
            slot = self._slots.pop(parent, -1)
            needed = 1 + (slot < 0)
            if jobs and (len(jobs) + needed > max_jobs or len(self._free) < needed):
                yield jobs
                jobs = []
            if len(self._free) < needed:
                for node in [*self._slots][-max_jobs:]:
                    self._release(node)
            if slot < 0:
                jobs += [(0, size, 0, node, self._claim(node), -1, -1) for node in (left, left + 1)]
            else:
                self._slots[left] = slot
                jobs.append((0, size // 2, 0, left, slot, left + 1, self._claim(left + 1)))
        if jobs:
            yield jobs

    def find_splits(self, frontier: Frontier, parents: Array) -> None:
        """Search the children of some nodes, or the root if there are none."""
        policy = frontier.policy
        for listed in self._plan(frontier, parents):
            jobs = np.array(listed, JOB)
            self._histograms.fill(jobs, *self._rows)
            if not policy.is_symmetric:
                nodes = np.append(jobs["node"], jobs["sibling"][jobs["sibling"] >= 0])
                self._search(frontier, nodes, 1)
                is_last = frontier.depth[nodes] + 1 >= policy.max_depth
                for node in nodes[is_last | (frontier.splits["gain"][nodes] <= 0)].tolist():
                    self._release(node)
        if policy.is_symmetric:
            # Leaves that are too small have no say in the level's test, so their sizes are needed.
            sizes = self._partition.fetch(frontier.sizes[N_NODES])
            nodes = frontier.open[: frontier.sizes[N_OPEN]].astype(np.int64)
            if len(nodes := nodes[sizes[nodes] >= 2 * policy.min_rows]):
                self._search(frontier, nodes, len(nodes))

    def _allow(self, frontier: Frontier, deciding: Ints) -> Allowed:
        choices = self._growth.choices
        allowed = self._tree_features
        step = 0
        if choices.differ_by_node:
            step = len(allowed)
            allowed = np.empty((len(deciding), step), bool)
            _list_features(frontier, deciding.copy(), choices, self._tree_features, allowed)
        draws = self._growth.has_random_cuts, int(choices.key[0])
        return Allowed(self._allowed.put(allowed), step, *draws)

    def _search(self, frontier: Frontier, nodes: Ints, group_size: int) -> None:
        members = np.zeros(len(nodes), MEMBER)
        layout = self._histograms.layout
        members["node"] = nodes
        members["slot"] = [self._slots[node] for node in nodes.tolist()]
        if self._is_limited:
            members["parent"] = frontier.parents[nodes]
            tests = frontier.nodes[members["parent"]]
            members["column"], members["threshold"] = tests["column"], tests["threshold"]
            members["side"] = np.where(nodes > tests["left"], 1.0, -1.0)
        group = self._members.put(members), group_size, self._partition.spans
        limits = self._limits, self._is_limited, self._states
        scan = Scan(self._histograms.pool, layout, *group, self._rules, *limits)
        allowed = self._allow(frontier, nodes[group_size - 1 :: group_size])
        n_blocks = len(nodes) // group_size * layout.n_features
        n_kept = (group_size > 1) * group_size * layout.n_features * 2 * layout.n_bins
        results = self._kept.room(n_kept), self._candidates.room(n_blocks)
        found = self._found.room(len(nodes))
        search_features(n_blocks, scan, self._features, allowed, *results)
        pick_splits.each(len(nodes), scan, len(nodes), *results, found)
        frontier.splits[nodes] = device.read(found, (len(nodes),))
