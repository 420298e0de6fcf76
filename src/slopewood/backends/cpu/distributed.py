"""The CPU back end on one worker of a cluster.

Every sum is all-reduced across the workers, so they all grow the same trees.
"""

import ctypes
import operator
from functools import cached_property

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records, active_rows
from slopewood._runtime.jit import kernel
from slopewood._runtime.parallel import ThreadPool
from slopewood._runtime.simd import load, store
from slopewood.backends.cpu.backend import Binned, CpuBackend
from slopewood.backends.cpu.binning import TILE
from slopewood.backends.cpu.grow import COUNTS, GrowState
from slopewood.backends.cpu.split_search import Extras
from slopewood.losses.base import Labels, Loss
from slopewood.model.ensemble import copy_records
from slopewood.tree.growth_policy import N_OPEN
from slopewood.tree.interfaces import TreeParams
from slopewood.tree.leaf_values import quantile_rank
from slopewood.tree.linear_leaves import Moments, merge_moments
from slopewood.tree.monotone_spline import MonotoneSpline
from slopewood.tree.quantization import QuantizationScale, choose_scale, scale_stride

_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


@kernel
def _to_bin_sums(running: Floats, tiles: Ints, bin_size: int, bin_sums: Array) -> int:
    """Turn each tile's running sums into sums by bin, and return a bound on their magnitude."""
    bits = 0
    for tile in range(len(tiles)):
        sums, out = running[tiles[tile, 0] : tiles[tile, 1]], bin_sums[tiles[tile, 0] :]
        for i in range(bin_size):
            out[i] = value = int(sums[i])
            bits |= abs(value)
        later, out = sums[bin_size:], out[bin_size:]
        for i in range(len(later)):
            out[i] = value = int(later[i] - sums[i])
            bits |= abs(value)
    return bits


@kernel
def _to_running_sums(bin_sums: Array, tiles: Ints, bin_size: int, running: Floats) -> None:
    for tile in range(len(tiles)):
        sums, given = running[tiles[tile, 0] : tiles[tile, 1]], bin_sums[tiles[tile, 0] :]
        for i in range(len(sums)):
            sums[i] = given[i]
        for at in range(bin_size, len(sums), TILE):
            store(sums, at, load(sums, at, TILE) + load(sums, at - bin_size, TILE))


class DistributedBackend(CpuBackend):
    """The compiled grower calls back into Python to all-reduce row counts and histograms."""

    def __init__(
        self,
        thread_pool: ThreadPool,
        binned: Binned,
        labels: Labels,
        margin: Floats,
        loss: Loss,
        params: TreeParams,
        seed: int,
    ) -> None:
        self._callback = _CALLBACK(self._allreduce)
        address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        super().__init__(thread_pool, binned, labels, margin, loss, params, seed, address)
        self._comm = labels.comm
        self._n_workers = self._comm.allreduce_sum(1)
        self._errors: list[BaseException] = []
        self._tile_starts: Ints | None = None  # of the tree being grown
        schedule = self._state.schedule
        self._message = np.zeros(len(schedule.jobs) * schedule.histogram_size, np.int32)

    def _grow_some(
        self, state: GrowState, extras: Extras | None, allowed: Array, is_new_tree: bool
    ) -> bool:
        if (tile_starts := state.histograms.tile_starts) is not self._tile_starts:
            schedule, histograms = state.schedule, state.histograms
            lengths = np.diff(tile_starts).repeat(histograms.n_outputs) * histograms.bin_size
            stops = np.arange(len(schedule.jobs))[:, None] * schedule.histogram_size
            stops = stops + np.cumsum(lengths)
            self._tile_starts, self._tiles = tile_starts, np.dstack([stops - lengths, stops])
        is_finished = super()._grow_some(state, extras, allowed, is_new_tree)
        if self._errors:
            raise self._errors.pop()
        return is_finished

    def _allreduce(self, what: int, first: int, second: int) -> None:
        """A kernel cannot be interrupted, so after an error it finishes with the local sums."""
        try:
            if not self._errors:
                reduce = self._allreduce_counts if what == COUNTS else self._allreduce_histograms
                reduce(first, second)
        except BaseException as error:
            self._errors.append(error)

    def _allreduce_counts(self, start: int, stop: int) -> None:
        if self._frontier.sizes[N_OPEN]:  # the last leaves' counts are sent with their sums
            counts = self._frontier.nodes["n_rows"][start:stop]
            counts[:] = self._comm.allreduce_sum(counts)

    def _allreduce_histograms(self, n_jobs: int, n_parts: int) -> None:
        """Leave each job with a single part, which holds its histogram over all workers."""
        schedule, histograms = self._state.schedule, self._state.histograms
        jobs, size, bin_size = schedule.jobs[:n_jobs], schedule.histogram_size, histograms.bin_size
        pool = histograms.pool[schedule.first_part_slot * size :]
        if n_parts > n_jobs:
            parts = pool[: n_parts * size].reshape(n_parts, size)
            parts[:n_jobs] = np.add.reduceat(parts, jobs["first_part"])
        tiles = self._tiles[:n_jobs].reshape(-1, 2)
        # Unlike running sums, sums by bin usually fit in 32 bits, which halves the message.
        message: Array = self._message[: n_jobs * size]
        if _to_bin_sums(pool, tiles, bin_size, message) * self._n_workers >= 2**31:
            message = np.zeros(len(message), np.int64)
            _to_bin_sums(pool, tiles, bin_size, message)
        _to_running_sums(self._comm.allreduce(message, operator.iadd), tiles, bin_size, pool)
        jobs["first_part"], jobs["n_parts"] = np.arange(n_jobs), 1

    @cached_property
    def _scale_sample(self) -> Array:
        """Where this worker's part of the sample for `choose_scale` is among its pairs."""
        rows = self._comm.rows_with_ids(np.arange(0, self._n_rows, scale_stride(self._n_rows)))
        return np.column_stack([2 * rows, 2 * rows + 1]).ravel()

    def _choose_scale(self, pairs: Floats, max_abs: Floats) -> QuantizationScale:
        local = pairs.take(self._scale_sample, axis=1), max_abs.max(axis=1, keepdims=True)
        sample, largest = map(np.hstack, zip(*self._comm.allgather(local), strict=True))
        needs_counts = self._params.split_params.min_count > 0
        return choose_scale(sample, 1, self._n_rows, largest, needs_counts)

    def leaf_sums(self, nodes: Records, output: int) -> None:
        super().leaf_sums(nodes, output)
        local = np.array([nodes["grad_sum"], nodes["hess_sum"], self._count_rows(len(nodes))])
        nodes["grad_sum"], nodes["hess_sum"], nodes["n_rows"] = self._comm.allreduce_sum(local)

    def _leaf_of_rows(self, leaves: Ints) -> Ints:
        """For each training row, the index of its leaf within `leaves`."""
        partition, leaf_of = self._partition, np.empty(len(self._labels), np.int64)
        spans = partition.spans[: partition.n_train_blocks, :, leaves].reshape(-1, 2).astype(int)
        order = np.argsort(spans[:, 0], kind="stable")
        sizes = np.diff(spans)[order, 0]
        leaf_of[partition.rows[: len(leaf_of)]] = (order % len(leaves)).repeat(sizes)
        return leaf_of

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        comm = self._comm
        leaves = np.flatnonzero(nodes["left"] == 0)
        given = self._labels.weight
        rows = active_rows(len(self._labels), given)
        leaf_of = self._leaf_of_rows(leaves)[rows]
        weight = np.ones(len(rows)) if given is None else given[rows]
        residuals = self._residuals[output, rows]
        heaviest = np.zeros(len(leaves))
        np.maximum.at(heaviest, leaf_of, weight)
        is_lighter = weight < comm.allreduce_max(heaviest)[leaf_of]
        sums = [np.bincount(leaf_of, amount, len(leaves)) for amount in (None, weight, is_lighter)]
        sizes, totals, n_lighter = comm.allreduce_sum(np.array(sums, float))
        has_equal_weights = n_lighter == 0
        ranks: Floats = np.vectorize(quantile_rank)(level, sizes, totals, has_equal_weights)
        lower: Floats = np.where(has_equal_weights, np.floor(ranks), ranks)
        weight = np.where(has_equal_weights[leaf_of], 1.0, weight)
        low = comm.allreduce_select(residuals, weight, leaf_of, lower)
        high = comm.allreduce_select(residuals, weight, leaf_of, lower + 1)
        nodes["value"][leaves[sizes > 0]] = (low + (ranks - lower) * (high - low))[sizes > 0]

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        moments = super().leaf_moments(nodes, terms, output)

        def merged(
            left: tuple[Records, Floats], right: tuple[Records, Floats]
        ) -> tuple[Records, Floats]:
            joint_terms, joint_sums = copy_records(left[0]), left[1].copy()
            # Copies are writable and aligned, so the kernel is compiled only once.
            more_terms, more_sums = copy_records(right[0]), right[1].copy()
            merge_moments(nodes, moments.starts, joint_terms, joint_sums, more_terms, more_sums)
            return joint_terms, joint_sums

        local = copy_records(terms), moments.sums.copy()
        terms[:], moments.sums[:] = self._comm.allreduce(local, merged)
        return moments

    def spline_sums(self, spline: MonotoneSpline, output: int) -> Floats:
        return self._comm.allreduce_sum(super().spline_sums(spline, output))
