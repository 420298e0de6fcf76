"""`Rows` on the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import (
    Array,
    Floats,
    Ints,
    Matrix,
    Records,
    SparseMatrix,
    aligned_zeros,
    read_only,
)
from slopewood._runtime.parallel import ThreadPool
from slopewood.backends.cpu import linear
from slopewood.backends.cpu.binning import TILE, Bins, DenseBins, SparseBins, bin_tables, pack
from slopewood.backends.cpu.gradients import Drawer, Gradients, Packed, gradient_pass
from slopewood.backends.cpu.grow import expand, narrowed, new_workspace
from slopewood.backends.cpu.leaves import RUN, MomentSummer, add_leaves, set_quantiles, sum_leaves
from slopewood.backends.cpu.partition import SAMPLED, fill_root, follow_tree, new_partition
from slopewood.backends.cpu.split_search import STATE_SIZE, Extras
from slopewood.data.binning import Feature, Rebinner
from slopewood.data.table import Table
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.predict.predictor import Predictor
from slopewood.tree.coordinate_descent import DescentParams
from slopewood.tree.growth_policy import Frontier
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.linear_leaves import Moments
from slopewood.tree.monotone_spline import MonotoneSpline
from slopewood.tree.quantization import choose_scale, probe_stride
from slopewood.tree.sampling import RowSampling

_CELLS_PER_CALL = 2**28  # returning to Python this often lets Ctrl-C through
_PACKED_SHARE = 0.8  # below this share of the columns, packing a tree's own saves time


@dataclass
class Binned:
    """Some tables, of which the first is trained on, with their features and bins."""

    tables: Sequence[Table]
    features: Sequence[Feature]
    bins: Bins
    recutter: Rebinner | None = None
    has_slope: Array | None = None  # by column, if the others' raw cells are not to be kept
    is_narrowed: bool = False  # whether the panels hold only the last tree's features

    @cached_property
    def raw(self) -> list[Matrix | SparseMatrix]:
        """Each table's cells."""
        return [table.raw(self.has_slope) for table in self.tables]


class CpuRows:
    """`margin` covers the rows of all tables."""

    _exchange = 0  # see `Plan`

    def __init__(
        self,
        thread_pool: ThreadPool,
        binned: Binned,
        labels: Labels,
        margin: Floats,
        loss: Loss,
        growth: TreeParams,
        seed: int,
    ) -> None:
        self._thread_pool, self._queue = thread_pool, thread_pool.queue
        self._binned, self._bins = binned, binned.bins
        self._labels, self._margin, self._growth = labels, margin, growth
        self._n_rows = labels.comm.allreduce_sum(len(labels))
        n_nodes = 2 * growth.policy.max_leaves - 1
        n_outputs = len(margin)
        n_train = len(labels)
        sizes = [table.n_rows for table in binned.tables]
        self._partition = new_partition(sizes, n_nodes, thread_pool.size)
        self._n_blocks = len(self._partition.spans)
        n_train_blocks = self._partition.n_train_blocks
        self._gradients = self._sampled = Gradients(
            pairs=aligned_zeros((n_outputs, 2 * n_train), np.float64),
            peaks=np.zeros((n_outputs, n_train_blocks, 2)),
            weight=read_only(np.empty(0) if labels.weight is None else labels.weight),
            block_starts=self._partition.block_starts,
        )
        self._derive = gradient_pass(thread_pool.queue, loss, labels, margin, self._gradients, seed)
        self._words = aligned_zeros((growth.n_planes, 2 * n_train), np.int64)
        self._sums = np.zeros(2 * n_train_blocks * n_nodes)
        self._totals = np.zeros((thread_pool.size, RUN))
        self._prepare_bins()
        self._prepare_search()

    def _prepare_bins(self) -> None:
        bins, binned = self._bins, self._binned
        is_sampled = self._growth.choices.shares[0] < _PACKED_SHARE
        self._packs_trees = isinstance(bins, DenseBins) and is_sampled
        if isinstance(bins, DenseBins) and binned.is_narrowed:
            pack(self._queue, bins, np.arange(len(binned.features)))
        binned.is_narrowed = self._packs_trees
        # Sparse bins are spread out a block at a time, to be partitioned like dense ones.
        if isinstance(bins, SparseBins):
            self._column: Array = np.zeros(self._partition.spare.shape, bins.bins.dtype)
        else:
            self._column = np.zeros((self._thread_pool.size, 0), bins[0].dtype)

    def _prepare_search(self) -> None:
        growth, features = self._growth, self._binned.features
        self._has_extras = growth.limits.is_active or growth.choices.differ_by_node
        self._has_extras |= growth.has_random_cuts or growth.n_planes > 1 or growth.is_general
        self._extras: Extras | None = None
        layout = (
            growth.rules.min_count > 0,
            growth.n_planes,
            self._has_extras,
            self._thread_pool.size,
        )
        self._plan, self._histograms, self._search = new_workspace(
            features, self._bins, self._n_rows, growth.policy, *layout, self._exchange
        )
        self._whole = self._histograms, self._search
        self._level = None
        if growth.policy.is_symmetric or growth.is_general:
            self._level = np.zeros((2, len(self._plan.owners)), np.int64)
        self._rows_per_call = _CELLS_PER_CALL // ((len(features) + TILE) * growth.n_planes)

    def compute_gradients(self, round_: int) -> None:
        self._derive(round_)
        if self._growth.needs_residuals:
            y = self._labels.y
            margin = self._margin[:, : y.shape[1]]
            self._residuals = y[:, None] - margin.reshape(len(y), -1, y.shape[1])

    def recut(self) -> Sequence[Feature]:
        assert self._binned.recutter
        features = self._binned.recutter.features(self._gradients.pairs[:, 1::2].sum(axis=0))
        self._bins = bin_tables(self._queue, self._binned.tables, features)
        return features

    @cached_property
    def _drawer(self) -> Drawer:
        return Drawer(self._queue, self._gradients, self._labels.comm)

    def sample(self, draw: RowSampling) -> None:
        is_uniform = draw.shares is None and draw.groups is None and not draw.by_gradient
        self._sampled = self._gradients if is_uniform else self._drawer.draw(draw)
        self._share_and_key = (draw.share, draw.key) if is_uniform else (1.0, 0)

    def open_root(self, outputs: range, allowed: Array) -> None:
        sampled = self._sampled
        own = slice(outputs.start, outputs.stop)
        rules = self._growth.rules
        pairs = sampled.pairs[own]
        probes, stride, peaks = self._probes(pairs, sampled.peaks[own])
        scale = choose_scale(probes, stride, self._n_rows, peaks, rules.min_count > 0)
        packed = self._packed = Packed(self._words, *scale)
        self._scaled_rules = rules.rescaled(packed.grad_scale, packed.hess_scale)
        self._search.allowed[0] = allowed
        if self._packs_trees and allowed.any():
            self._pack(np.flatnonzero(allowed))
        rows = self._partition, pairs, packed, sampled.weight
        fill_root(self._queue, self._n_blocks, *rows, *self._share_and_key)

    def _probes(self, pairs: Floats, peaks: Floats) -> tuple[Floats, int, Floats]:
        return pairs, probe_stride(self._n_rows), peaks

    def _pack(self, features: Ints) -> None:
        assert isinstance(self._bins, DenseBins)
        self._histograms, self._search = narrowed(self._plan, *self._whole, features)
        self._bins = pack(self._queue, self._bins, self._search.features)
        self._extras = None

    def _scaled_extras(self, frontier: Frontier) -> Extras:
        growth, limits, columns = self._growth, self._growth.limits, self._search.columns
        self._extras = self._extras or Extras(
            limits=limits,
            is_limited=limits.is_active,
            signs=np.pad(limits.signs[columns], (0, -len(columns) % TILE)),
            choices=growth.choices,
            has_random_cuts=growth.has_random_cuts,
            nodes=frontier.nodes,
            parents=frontier.parents,
            states=np.zeros((len(frontier.nodes), growth.n_planes, STATE_SIZE)),
            cuts=np.zeros((self._thread_pool.size, 2 * TILE)),
        )
        if limits.max_step == np.inf:
            return self._extras
        max_step = limits.max_step * self._packed.grad_scale / self._packed.hess_scale
        return self._extras._replace(limits=limits._replace(max_step=max_step))

    def expand(self, frontier: Frontier) -> None:
        queue, plan, histograms, search = self._queue, self._plan, self._histograms, self._search
        rows = self._bins, self._partition, search, self._packed
        rules = self._scaled_rules, self._scaled_extras(frontier) if self._has_extras else None
        scratch = self._level, self._column
        expand(queue, frontier, plan, histograms, *rows, *rules, *scratch, self._rows_per_call)

    def follow(self, nodes: Records, categories: Array) -> None:
        follow_tree(
            self._queue, self._n_blocks, self._partition, nodes, categories, self._binned.raw[0]
        )
        nodes["n_rows"] = self._count_rows(len(nodes))

    def _count_rows(self, n_nodes: int) -> Array:
        return np.diff(self._partition.spans[:, SAMPLED, :n_nodes]).sum(axis=(0, 2))

    def leaf_sums(self, nodes: Records, output: int) -> None:
        sum_leaves(self._queue, self._partition, nodes, self._sampled.pairs[output], self._sums)

    @cached_property
    def _selection(self) -> Floats:
        return np.zeros((2, len(self._labels) + 1))

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        rows = self._residuals.reshape(len(self._margin), -1)[output], self._gradients.weight
        starts = np.zeros(len(nodes) + 1, np.int64)
        set_quantiles(self._queue, self._partition, nodes, *rows, level, starts, self._selection)

    @cached_property
    def _moments(self) -> MomentSummer:
        return MomentSummer(self._thread_pool.size)

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        rows = self._binned.raw[0], self._sampled.pairs[output]
        return self._moments.sum(self._queue, self._partition, nodes, terms, *rows)

    def add(self, tree: Tree, output: int) -> None:
        shared = (self._partition, tree.nodes, tree.terms)
        margin = self._margin[output]
        if not len(tree.terms):
            add_leaves(self._queue, self._n_blocks, *shared, None, 0, 0, margin, self._totals)
            return
        for n_blocks, *where in self._tables:
            add_leaves(self._queue, n_blocks, *shared, *where, margin, self._totals)

    @cached_property
    def _tables(self) -> list[tuple[int, Matrix | SparseMatrix, int, int]]:
        """Each table's number of blocks, cells, first row and first block."""
        rows = np.cumsum([0, *(table.n_rows for table in self._binned.tables)]).tolist()
        blocks = np.searchsorted(self._partition.block_starts, rows).tolist()
        return [
            (blocks[i + 1] - blocks[i], raw, rows[i], blocks[i])
            for i, raw in enumerate(self._binned.raw)
        ]

    def open_line(self, columns: Array, is_clamped: Array) -> tuple[Records, Floats]:
        found = linear.standardise(self._binned.tables, self._labels.weight, columns, is_clamped)
        self._line, self._change = found[0], np.zeros(self._margin.shape[1] + TILE)
        return found[1:]

    def descend(self, output: int, descent: DescentParams) -> Floats:
        steps, pairs = np.zeros(1 + len(descent.slopes)), self._gradients.pairs[output]
        linear.descend(self._line, pairs, descent, self._margin[output], self._change, steps)
        return steps

    def ramp_sums(self, curve: MonotoneSpline, output: int) -> Floats:
        sums = np.zeros((self._partition.n_train_blocks, len(curve.knots), TILE))
        rows = self._partition.block_starts, self._binned.raw[0]
        linear.sum_ramps(self._queue, len(sums), *rows, curve, self._gradients.pairs[output], sums)
        return sums.sum(axis=0)

    def add_curve(self, curve: MonotoneSpline, feet: Floats, rises: Floats, output: int) -> None:
        margin = self._margin[output]
        for table, raw in zip(self._binned.tables, self._binned.raw, strict=True):
            n_tasks = -(-table.n_rows // linear.TASK_ROWS)
            linear.add_ramps(self._queue, n_tasks, raw, curve, feet, rises, margin[: table.n_rows])
            margin = margin[table.n_rows :]

    def hide(self, hidden: Ensemble) -> None:
        self._hidden = np.zeros_like(self._margin)
        predictor = Predictor(hidden)
        offset = 0
        for table in self._binned.tables:
            predictor.add_with(self._queue, self._thread_pool.size, self._hidden, table, offset)
            offset += table.n_rows
        self._margin -= self._hidden

    def restore(self, factor: float) -> None:
        self._margin += factor * self._hidden

    def margins(self, rows: Array | slice) -> Floats:
        return np.ascontiguousarray(self._margin[:, rows])
