"""`Rows` on the GPU."""

from collections.abc import Iterator
from functools import cached_property
from typing import NoReturn

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Matrix, Records
from slopewood.backends.cuda import device, linear
from slopewood.backends.cuda.binning import DeviceBinned
from slopewood.backends.cuda.device import Buffer, DeviceArray, rows_per_block
from slopewood.backends.cuda.gradients import ByRow, Gradients
from slopewood.backends.cuda.grow import Splitter
from slopewood.backends.cuda.leaves import LeafSummer, QuantileFinder, add_leaves, take_margins
from slopewood.backends.cuda.linear import MomentSummer
from slopewood.backends.cuda.partition import DevicePartition
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import NODE, TERM, Tree
from slopewood.tree.growth_policy import N_BATCH, N_NODES, N_OPEN, Frontier
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.linear_leaves import Moments
from slopewood.tree.monotone_spline import N_SUMS, MonotoneSpline
from slopewood.tree.quantization import choose_scale, probe_stride
from slopewood.tree.sampling import RowSampling
from slopewood.tree.split_gain import SPLIT


class CudaRows:
    """`margin` covers the rows of all tables. It is copied, and not changed."""

    def __init__(
        self, binned: DeviceBinned, labels: Labels, margin: Floats, loss: Loss, growth: TreeParams
    ) -> None:
        self._binned = binned
        self._growth = growth
        self._labels = labels
        self._margin = device.upload(margin)
        self._gradients = Gradients(loss, labels, self._margin)
        self._partition = DevicePartition(
            binned.bins, len(labels), 2 * growth.policy.max_leaves - 1
        )
        self._splitter = Splitter(binned, growth, self._partition) if binned.features else None
        self._leaves = LeafSummer(self._partition)
        self._nodes = Buffer(NODE)
        self._splits = Buffer(SPLIT)
        self._terms = Buffer(TERM)
        self._sent, self._fetched = Buffer(np.float64), Buffer(np.float64)
        self._no_rows = device.empty((1,), np.int64)
        self._no_cells = Matrix(device.empty((1,), np.float32), 0, 0)
        self._copies: dict[int, tuple[Array, DeviceArray]] = {}
        self._has_all_rows = False  # in the root, which then need not be filled again

    def _copy_of(self, array: Array) -> DeviceArray:
        """For an array that is passed again every round."""
        if id(array) not in self._copies:
            wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
            self._copies[id(array)] = array, device.upload(wide)
        return self._copies[id(array)][1]

    def compute_gradients(self, round_: int) -> None:
        self._gradients.compute()

    def sample(self, draw: RowSampling) -> None:
        gradients = self._gradients
        groups = draw.groups
        weight = gradients.weight
        self._pairs = gradients.pairs
        is_whole = draw.share == 1 and draw.shares is None
        if draw.by_gradient:
            weight, self._pairs = gradients.draw_by_gradient(draw)
        if not (is_whole and self._has_all_rows):
            if draw.shares is None:
                share = 1.0 if draw.by_gradient else draw.share
                shares = ByRow(self._sent.put(np.array([share])), 0)
            else:
                shares = ByRow(self._copy_of(draw.shares), 1)
            units = self._no_rows if groups is None else self._copy_of(groups)
            self._partition.fill_root(weight, shares, units, groups is not None, draw.key)
        self._has_all_rows = is_whole
        self._peaks, self._probes = gradients.survey(self._pairs, probe_stride(len(self._labels)))

    def open_root(self, outputs: range, allowed: Array) -> None:
        own = slice(outputs.start, outputs.stop)
        has_unit_hessian = self._growth.rules.min_count > 0
        probes = self._probes[own].reshape(len(outputs), -1)
        scale = choose_scale(probes, 1, len(self._labels), self._peaks[own], has_unit_hessian)
        if self._splitter:
            self._splitter.open_root(self._pairs, outputs.start, scale, allowed)

    def expand(self, frontier: Frontier) -> None:
        self._frontier = frontier
        n_nodes = frontier.sizes[N_NODES]
        if len(parents := frontier.batch[: frontier.sizes[N_BATCH]]):
            self._partition.split(frontier, parents)
        if self._splitter and frontier.sizes[N_OPEN]:
            self._splitter.find_splits(frontier, parents)
        frontier.nodes["n_rows"][:n_nodes] = self._partition.fetch(n_nodes)

    def _upload(self, nodes: Records) -> tuple[DeviceArray, DeviceArray]:
        return self._nodes.put(nodes), self._splits.put(self._frontier.splits[: len(nodes)])

    def leaf_sums(self, nodes: Records, output: int) -> None:
        self._leaves.sum(nodes, self._pairs, output)

    @cached_property
    def _quantiles(self) -> QuantileFinder:
        gradients = self._gradients
        return QuantileFinder(
            self._binned.bins, gradients.weight, gradients.residuals, gradients.mass
        )

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        self._quantiles.set_values(nodes, self._upload(nodes), output, level)

    @cached_property
    def _moments(self) -> MomentSummer:
        return MomentSummer(self._partition, self._binned.raw[0])

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        return self._moments.sum(nodes, terms, self._pairs, output)

    def _tables(self) -> Iterator[tuple[Matrix, int, int]]:
        """Each table's cells, first row and number of rows."""
        sizes = (table.n_rows for table in self._binned.tables)
        return zip(self._binned.raw, self._binned.starts, sizes, strict=False)

    def add(self, tree: Tree, output: int) -> None:
        shared = *self._upload(tree.nodes), self._terms.put(tree.terms), self._binned.bins
        tables = (
            self._tables() if len(tree.terms) else [(self._no_cells, 0, self._binned.starts[-1])]
        )
        for raw, first, size in tables:
            add_leaves.each(size, *shared, raw, first, size, self._margin, output)

    def ramp_sums(self, curve: MonotoneSpline, output: int) -> Floats:
        block_rows = rows_per_block(len(self._labels))
        n_knots = len(curve.knots)
        n_blocks = -(-len(self._labels) // block_rows) * n_knots
        knots = self._sent.put(curve.knots)
        sums = self._fetched.room(n_blocks * N_SUMS)
        column = self._binned.raw[0], curve.column, knots, n_knots
        linear.sum_ramps(n_blocks, *column, block_rows, self._gradients.pairs, output, sums)
        return device.read(sums, (n_blocks // n_knots, n_knots, N_SUMS)).sum(axis=0)

    def add_curve(self, curve: MonotoneSpline, feet: Floats, rises: Floats, output: int) -> None:
        shape = curve.column, self._sent.put(np.stack([curve.knots, feet, rises])), len(feet)
        for raw, first, size in self._tables():
            linear.add_ramps.each(size, raw, *shape, first, size, self._margin, output)

    def margins(self, rows: Array | slice) -> Floats:
        n_outputs, n_rows = self._margin.shape
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(n_rows)
            if (size := stop - first) == n_rows:
                return device.read(self._margin)
            wanted = first, self._no_rows, False
        else:
            size = len(rows)
            wanted = 0, self._copy_of(rows), True
        taken = self._fetched.room(n_outputs * size)
        take_margins.each(size, self._margin, *wanted, size, taken)
        return device.read(taken, (n_outputs, size))

    def _refused(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("only settings that device='cuda' refuses ask for this.")

    recut = follow = open_line = descend = hide = restore = _refused
