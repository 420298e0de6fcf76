"""The GPU back end's state, and its implementation of `tree.interfaces.Backend`."""

from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Matrix, Records
from slopewood.backends.cuda import device, linear
from slopewood.backends.cuda.binning import Chunk, DeviceBinned, DeviceTree
from slopewood.backends.cuda.blocks import rows_per_task
from slopewood.backends.cuda.device import Buffer, DeviceArray, Mirror
from slopewood.backends.cuda.gradients import Gradients, RowValues
from slopewood.backends.cuda.grow import TreeGrower
from slopewood.backends.cuda.leaves import LeafSummer, add_leaves, take_margins
from slopewood.backends.cuda.linear import DeviceSpline, MomentSummer
from slopewood.backends.cuda.partition import RowDraw
from slopewood.backends.cuda.quantiles import QuantileFinder
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import NODE, TERM, Tree
from slopewood.tree.growth_policy import Frontier
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.linear_leaves import Moments
from slopewood.tree.monotone_spline import N_SUMS, MonotoneSpline
from slopewood.tree.quantization import choose_scale, scale_stride
from slopewood.tree.sampling import RowSampling


class CudaBackend:
    """The state of one fit on a GPU. `margin` covers all tables. It is copied, and not changed."""

    def __init__(
        self, binned: DeviceBinned, labels: Labels, margin: Floats, loss: Loss, params: TreeParams
    ) -> None:
        self._binned = binned
        self._params = params
        self._n_rows = len(labels)
        self._margin = device.upload(margin)
        self._gradients = Gradients(loss, labels, self._margin)
        self._grower = TreeGrower(binned, params, len(labels))
        self._partitioner = self._grower.partitioner
        self._leaves = LeafSummer(self._partitioner)
        # The current sample: the gradients to learn from, and what their scales are chosen by.
        self._pairs = self._gradients.pairs
        self._max_abs = self._scale_sample = np.zeros((len(margin), 0, 2))
        self._root_has_all_rows = False
        self._nodes, self._terms, self._share = Buffer(NODE), Buffer(TERM), Mirror(np.float64)
        self._splines, self._outputs = Buffer(np.float64), Buffer(np.float64)
        self._copies: dict[int, tuple[Array, DeviceArray]] = {}
        # Kernels are passed these in place of arrays that they will not read.
        self._no_rows = device.empty((1,), np.int64)
        self._no_cells = Matrix(device.empty((1,), np.float32), 0, 0)

    def _copy_of(self, array: Array) -> DeviceArray:
        """A device copy of an array that is passed again in every round."""
        if id(array) not in self._copies:
            wide = array.astype(np.float64 if array.dtype.kind == "f" else np.int64, copy=False)
            self._copies[id(array)] = array, device.upload(wide)
        return self._copies[id(array)][1]

    def margins(self, rows: Array | slice) -> Floats:
        n_outputs, n_rows = self._margin.shape
        if isinstance(rows, slice):
            first, stop, _ = rows.indices(n_rows)
            if (size := stop - first) == n_rows:
                return device.read(self._margin)
            listed = self._no_rows
        else:
            first, size, listed = 0, len(rows), self._copy_of(rows)
        taken, is_listed = self._outputs.reserve(n_outputs * size), listed is not self._no_rows
        take_margins.each(size, self._margin, first, listed, is_listed, size, taken)
        return device.read(taken, (n_outputs, size))

    def compute_gradients(self, round_: int) -> None:
        self._gradients.compute()

    def sample(self, sampling: RowSampling) -> None:
        gradients = self._gradients
        weight, self._pairs = gradients.weight, gradients.pairs
        if sampling.by_gradient:
            weight, self._pairs = gradients.draw_by_gradient(sampling)
        takes_all = sampling.share == 1 and sampling.shares is None
        if not (takes_all and self._root_has_all_rows):
            if sampling.shares is None:
                share = 1.0 if sampling.by_gradient else sampling.share
                shares = RowValues(self._share.put(np.array([share])), step=0)
            else:
                shares = RowValues(self._copy_of(sampling.shares), step=1)
            groups = self._no_rows if sampling.groups is None else self._copy_of(sampling.groups)
            has_groups = sampling.groups is not None
            self._partitioner.fill_root(RowDraw(weight, shares, groups, has_groups, sampling.key))
        self._root_has_all_rows = takes_all
        stride = scale_stride(self._n_rows)
        self._max_abs, self._scale_sample = gradients.summarise(self._pairs, stride)

    def grow(self, outputs: range, allowed: Array) -> Frontier:
        sample = self._scale_sample[outputs.start : outputs.stop].reshape(len(outputs), -1)
        max_abs = self._max_abs[outputs.start : outputs.stop]
        needs_counts = self._params.split_params.min_count > 0
        scale = choose_scale(sample, 1, self._n_rows, max_abs, needs_counts)
        return self._grower.grow(self._pairs, outputs.start, scale, allowed)

    def _upload_tree(self, nodes: Records) -> DeviceTree:
        return DeviceTree(self._nodes.put(nodes), self._grower.splits, self._binned.bins)

    def leaf_sums(self, nodes: Records, output: int) -> None:
        self._leaves.sum(nodes, self._pairs, output)

    @cached_property
    def _quantiles(self) -> QuantileFinder:
        gradients = self._gradients
        return QuantileFinder(gradients.weight, gradients.residuals, gradients.total_weight)

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        self._quantiles.set_values(nodes, self._upload_tree(nodes), output, level)

    @cached_property
    def _moments(self) -> MomentSummer:
        return MomentSummer(self._partitioner, self._binned.raw[0].cells)

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        return self._moments.sum(nodes, terms, self._pairs, output)

    def add_tree(self, tree: Tree, output: int) -> None:
        uploaded, terms = self._upload_tree(tree.nodes), self._terms.put(tree.terms)
        all_rows = Chunk(self._no_cells, 0, self._margin.shape[1])
        for chunk in self._binned.raw if len(tree.terms) else [all_rows]:
            add_leaves.each(chunk.n_rows, uploaded, terms, chunk, self._margin, output)

    def _upload_spline(self, spline: MonotoneSpline, by_segment: list[Floats]) -> DeviceSpline:
        values = self._splines.put(np.stack(by_segment))
        return DeviceSpline(spline.column, len(spline.knots), values)

    def spline_sums(self, spline: MonotoneSpline, output: int) -> Floats:
        task_rows = rows_per_task(self._n_rows)
        n_tasks, n_knots = -(-self._n_rows // task_rows), len(spline.knots)
        sums = self._outputs.reserve(n_tasks * n_knots * N_SUMS)
        raw, pairs = self._binned.raw[0].cells, self._gradients.pairs
        uploaded = self._upload_spline(spline, [spline.knots])
        n_blocks = n_tasks * n_knots
        linear.sum_segments.launch(n_blocks, raw, uploaded, task_rows, pairs, output, sums)
        return device.read(sums, (n_tasks, n_knots, N_SUMS)).sum(axis=0)

    def add_spline(
        self, spline: MonotoneSpline, offsets: Floats, increments: Floats, output: int
    ) -> None:
        uploaded = self._upload_spline(spline, [spline.knots, offsets, increments])
        for chunk in self._binned.raw:
            linear.add_spline.each(chunk.n_rows, chunk, uploaded, self._margin, output)
