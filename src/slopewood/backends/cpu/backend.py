"""The CPU back end's state, and its implementation of `tree.interfaces`."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records, SparseMatrix
from slopewood._runtime.numba_hooks import with_fixed_types
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, ThreadPool
from slopewood.backends.cpu import linear
from slopewood.backends.cpu.binning import (
    PACKED_SHARE,
    TILE,
    Bins,
    DenseBins,
    FeaturePacker,
    SparseBins,
    bin_tables,
    pack,
    with_new_panels,
)
from slopewood.backends.cpu.gradients import Quantized, RowSampler, gradient_pass, new_gradients
from slopewood.backends.cpu.grow import (
    GrowState,
    grow_tree,
    needs_extras,
    new_grow_state,
    restricted,
)
from slopewood.backends.cpu.leaves import (
    BATCH_ROWS,
    LeafQuantiles,
    MomentSummer,
    add_leaves,
    set_quantiles,
    sum_leaves,
)
from slopewood.backends.cpu.partition import SAMPLED, fill_root, follow_tree, new_partition
from slopewood.backends.cpu.split_search import Extras
from slopewood.data.binning import Feature, Rebinner
from slopewood.data.table import Table
from slopewood.losses.base import Labels, Loss, Pointwise
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.predict.predictor import Predictor
from slopewood.tree.growth_policy import Frontier, new_frontier, thresholds_of
from slopewood.tree.interfaces import Backend, TreeParams
from slopewood.tree.linear_leaves import Moments
from slopewood.tree.monotone_spline import MonotoneSpline
from slopewood.tree.quantization import QuantizationScale, choose_scale, scale_stride
from slopewood.tree.sampling import ALL_ROWS, RowSampling
from slopewood.tree.split_policy import STATE_SIZE, TreeBounds

_MAX_SERIAL_ROWS = 4000
_CELLS_PER_CALL = 2**28  # the kernel returns to Python this often, so that Ctrl-C gets through


@dataclass
class Binned:
    """The training table and any evaluation tables, binned. Concurrent fits may share this."""

    tables: Sequence[Table]
    features: Sequence[Feature]
    bins: Bins
    rebinner: Rebinner | None = None  # if set, the tables are binned again in each round
    has_slope: Array | None = None  # by column; if set, only these columns' raw values are kept
    _raw: list[Matrix | SparseMatrix] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def raw(self, queue: TaskQueue) -> list[Matrix | SparseMatrix]:
        """Each table's raw values, which the first call collects."""
        with self._lock:
            self._raw = self._raw or [table.raw(self.has_slope, queue) for table in self.tables]
        return self._raw


class CpuBackend:
    """The state of one fit on the CPU. `margin` covers all tables, and is updated in place."""

    _cached_row_sampler: RowSampler | None = None

    def __init__(
        self,
        thread_pool: ThreadPool,
        binned: Binned,
        labels: Labels,
        margin: Floats,
        loss: Loss,
        params: TreeParams,
        seed: int,
        allreduce: int = 0,  # see `HistogramSchedule`
    ) -> None:
        self.margin = margin
        self._thread_pool = thread_pool
        self._queue = thread_pool.queue
        # A pass over a few rows takes less time than moving them to another core.
        self._row_queue = thread_pool.queue if margin.shape[1] > _MAX_SERIAL_ROWS else SERIAL_QUEUE
        self._binned = binned
        self._labels = labels
        self._params = params
        self._n_rows = labels.comm.allreduce_sum(len(labels))
        features, bins, n_threads = binned.features, binned.bins, thread_pool.size

        self._frontier = new_frontier(params.policy, thresholds_of(features, params.is_exact))
        n_nodes = len(self._frontier.nodes)
        table_sizes = [table.n_rows for table in binned.tables]
        self._partition = partition = new_partition(table_sizes, n_nodes, n_threads)
        train_blocks = partition.block_starts[: partition.n_train_blocks + 1]
        self._gradients = new_gradients(len(margin), labels.weight, train_blocks)
        self._fill_gradients = gradient_pass(
            self._row_queue if isinstance(loss, Pointwise) else thread_pool.queue,
            loss,
            labels,
            margin,
            self._gradients,
            seed,
        )
        self._residuals = np.empty((len(margin), len(labels) * params.needs_residuals))
        # The current sample: the gradients to learn from, and a uniform draw among their rows.
        self._sampled, self._uniform_draw = self._gradients, ALL_ROWS
        self._needs_rebinning = False

        self._state = new_grow_state(features, bins, partition, params, self._n_rows, allreduce)
        self._extras = self._new_extras() if needs_extras(params) else None
        self._packer = None
        if isinstance(bins, DenseBins) and params.feature_sampling.shares[0] < PACKED_SHARE:
            self._packer = FeaturePacker(self._state.search.n_bins)
        self._rows_per_call = _CELLS_PER_CALL // ((len(features) + TILE) * params.n_outputs)

        # A sparse feature is made dense one block at a time, to be partitioned like a dense one.
        if isinstance(bins, SparseBins):
            self._sparse_scratch: Array = np.zeros(partition.spare.shape, bins.bins.dtype)
        else:
            self._sparse_scratch = np.zeros((n_threads, 0), bins[0].dtype)
        self._sums_scratch = np.zeros(2 * partition.n_train_blocks * n_nodes)
        self._outputs_scratch = np.zeros((n_threads, BATCH_ROWS))
        self._moments = MomentSummer(n_threads)
        kernels = map(with_fixed_types, [fill_root, grow_tree, sum_leaves, add_leaves])
        self._root_kernel, self._grow_kernel, self._sum_kernel, self._add_kernel = kernels

    @cached_property
    def _raw(self) -> list[Matrix | SparseMatrix]:
        return self._binned.raw(self._row_queue)

    def _new_extras(self) -> Extras:
        params, frontier = self._params, self._frontier
        bounds = TreeBounds(
            constraints=params.constraints,
            is_active=params.constraints.is_active,
            nodes=frontier.nodes,
            parents=frontier.parents,
            states=np.zeros((len(frontier.nodes), params.n_outputs, STATE_SIZE)),
        )
        return Extras(
            bounds=bounds,
            signs=self._signs_of(self._state.search.columns),
            sampling=params.feature_sampling,
            has_random_thresholds=params.has_random_thresholds,
            thresholds=np.zeros((self._thread_pool.size, 2 * TILE)),
        )

    def _signs_of(self, columns: Ints) -> Floats:
        return np.append(self._params.constraints.signs[columns], np.zeros(-len(columns) % TILE))

    def margins(self, rows: Array | slice) -> Floats:
        if isinstance(rows, slice):
            return np.ascontiguousarray(self.margin[:, rows])
        return self.margin.take(rows, axis=1)

    def compute_gradients(self, round_: int) -> None:
        self._fill_gradients(round_)
        self._needs_rebinning = True
        if self._params.needs_residuals:
            y = self._labels.y
            by_target = len(y), -1, y.shape[1]
            margin = self.margin[:, : y.shape[1]].reshape(by_target)
            np.subtract(y[:, None], margin, out=self._residuals.reshape(by_target))

    def _collective_row_sampler(self) -> RowSampler:
        """The first call makes collective calls, and later ones return the same object."""
        if self._cached_row_sampler is None:
            self._cached_row_sampler = RowSampler(
                self._row_queue, self._gradients, self._labels.comm
            )
        return self._cached_row_sampler

    def sample(self, sampling: RowSampling) -> None:
        if sampling.shares is None and sampling.groups is None and not sampling.by_gradient:
            self._sampled, self._uniform_draw = self._gradients, sampling
        else:
            self._sampled, self._uniform_draw = (
                self._collective_row_sampler().draw(sampling),
                ALL_ROWS,
            )

    def grow(self, outputs: range, allowed: Array) -> Frontier:
        if self._binned.rebinner and self._needs_rebinning:
            self._rebin(self._binned.rebinner)
        self._fill_root(outputs)
        state, extras = self._state, self._extras
        if self._packer:
            features, starts = self._packer.choose(allowed)
            state = restricted(state, self._pack(features), features, starts)
            extras = extras and extras._replace(signs=self._signs_of(state.search.columns))
        if extras and extras.bounds.constraints.max_step < np.inf:
            constraints = extras.bounds.constraints.rescaled(*state.quantized.scale[:2])
            extras = extras._replace(bounds=extras.bounds._replace(constraints=constraints))
        is_new_tree = True
        while not self._grow_some(state, extras, allowed, is_new_tree):
            is_new_tree = False
        return self._frontier

    def _grow_some(
        self, state: GrowState, extras: Extras | None, allowed: Array, is_new_tree: bool
    ) -> bool:
        scratch, max_rows = self._sparse_scratch, self._rows_per_call
        return self._grow_kernel(
            self._queue,
            self._row_queue,
            self._frontier,
            state,
            extras,
            allowed,
            is_new_tree,
            scratch,
            max_rows,
        )

    def _rebin(self, rebinner: Rebinner) -> None:
        """Bin the tables again, so that the bins have equal sums of Hessians."""
        features = rebinner.features(self._gradients.pairs[:, 1::2].sum(axis=0))
        # The histograms' memory was laid out for one kind of bins, so the kind must not change.
        bins = bin_tables(self._queue, self._binned.tables, features, like=self._state.bins)
        self._state = self._state._replace(bins=bins)
        self._frontier.thresholds.edges[:] = thresholds_of(features, is_exact=False).edges
        self._needs_rebinning = False

    def _fill_root(self, outputs: range) -> None:
        """Quantize some outputs' gradients, and put all rows in the root."""
        sampled, draw = self._sampled, self._uniform_draw
        pairs = sampled.pairs[outputs.start : outputs.stop]
        scale = self._choose_scale(pairs, sampled.max_abs[outputs.start : outputs.stop])
        if scale != self._state.quantized.scale:
            params = self._params.split_params.rescaled(scale.grad_scale, scale.hess_scale)
            quantized = Quantized(self._state.quantized.words, scale)
            self._state = self._state._replace(quantized=quantized, params=params)
        partition, quantized = self._partition, self._state.quantized
        n_blocks, weight = len(partition.spans), sampled.weight
        self._root_kernel(
            self._row_queue, n_blocks, partition, pairs, quantized, weight, draw.share, draw.key
        )

    def _choose_scale(self, pairs: Floats, max_abs: Floats) -> QuantizationScale:
        needs_counts = self._params.split_params.min_count > 0
        return choose_scale(pairs, scale_stride(self._n_rows), self._n_rows, max_abs, needs_counts)

    @cached_property
    def _tree_panels(self) -> Array:
        """This fit's panels for a tree's features. Other fits may be reading the shared ones."""
        bins = self._binned.bins
        assert isinstance(bins, DenseBins)
        return with_new_panels(bins.columns, bins.n_rows).panels

    def _pack(self, features: Ints) -> DenseBins:
        bins = self._state.bins
        assert isinstance(bins, DenseBins)
        if len(features) == bins.n_packed:
            return bins
        return pack(self._row_queue, bins._replace(panels=self._tree_panels), features)

    def follow(self, nodes: Records, categories: Array, output: int) -> None:
        self._fill_root(range(output, output + 1))
        partition, raw = self._partition, self._raw[0]
        follow_tree(self._row_queue, len(partition.spans), partition, nodes, categories, raw)
        nodes["n_rows"] = self._count_rows(len(nodes))

    def _count_rows(self, n_nodes: int) -> Array:
        return np.diff(self._partition.spans[:, SAMPLED, :n_nodes]).sum(axis=(0, 2))

    def leaf_sums(self, nodes: Records, output: int) -> None:
        pairs = self._sampled.pairs[output]
        self._sum_kernel(self._row_queue, self._partition, nodes, pairs, self._sums_scratch)

    @cached_property
    def _quantile_scratch(self) -> Floats:
        return np.zeros((2, len(self._labels) + 1))

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        quantiles = LeafQuantiles(
            residuals=self._residuals[output],
            weight=self._gradients.weight,
            level=level,
            starts=np.zeros(len(nodes) + 1, np.int64),
            scratch=self._quantile_scratch,
        )
        set_quantiles(self._queue, self._partition, nodes, quantiles)

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        raw, pairs = self._raw[0], self._sampled.pairs[output]
        return self._moments.sum(self._queue, self._partition, nodes, terms, raw, pairs)

    @cached_property
    def _table_blocks(self) -> list[int]:
        """Each table's first block, and then the number of blocks."""
        first_rows = np.cumsum([0, *(table.n_rows for table in self._binned.tables)])
        return np.searchsorted(self._partition.block_starts, first_rows).tolist()

    def add_tree(self, tree: Tree, output: int) -> None:
        queue, partition, nodes, terms = self._row_queue, self._partition, tree.nodes, tree.terms
        margin, scratch = self.margin[output], self._outputs_scratch
        if not len(terms):
            n_blocks = len(partition.spans)
            self._add_kernel(queue, n_blocks, 0, partition, nodes, terms, None, margin, scratch)
            return
        for index, raw in enumerate(self._raw):
            first, stop = self._table_blocks[index : index + 2]
            add_leaves(queue, stop - first, first, partition, nodes, terms, raw, margin, scratch)

    def spline_sums(self, spline: MonotoneSpline, output: int) -> Floats:
        sums = np.zeros((self._partition.n_train_blocks, len(spline.knots), TILE))
        starts, raw = self._partition.block_starts, self._raw[0]
        pairs = self._gradients.pairs[output]
        linear.sum_segments(self._row_queue, len(sums), starts, raw, spline, pairs, sums)
        return sums.sum(axis=0)

    def add_spline(
        self, spline: MonotoneSpline, offsets: Floats, increments: Floats, output: int
    ) -> None:
        start = 0
        for table, raw in zip(self._binned.tables, self._raw, strict=True):
            n_tasks = -(-table.n_rows // linear.TASK_ROWS)
            margin = self.margin[output, start : start + table.n_rows]
            linear.add_spline(self._row_queue, n_tasks, raw, spline, offsets, increments, margin)
            start += table.n_rows

    def linear_solver(self, columns: Array, is_clamped: Array) -> linear.CoordinateDescent:
        """A solver for a linear model of some columns, which updates this fit's margins."""
        tables, weight = self._binned.tables, self._labels.weight
        return linear.CoordinateDescent(
            tables, weight, columns, is_clamped, self._gradients.pairs, self.margin
        )

    def predict(self, ensemble: Ensemble) -> Floats:
        outputs = np.zeros_like(self.margin)
        predictor = Predictor(ensemble)
        offset = 0
        for table in self._binned.tables:
            predictor.add_with(self._queue, self._thread_pool.size, outputs, table, offset)
            offset += table.n_rows
        return outputs

    def add_to_margins(self, change: Floats) -> None:
        self.margin += change


def cpu_only(backend: Backend) -> CpuBackend:
    """The back end, for a feature that the parameter checks refuse on any other device."""
    assert isinstance(backend, CpuBackend), "this feature needs device='cpu'"
    return backend
