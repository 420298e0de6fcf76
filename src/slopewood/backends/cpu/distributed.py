"""`Rows` for one shard among several. Every sum is over all shards, so all grow the same trees."""

import ctypes
from functools import cached_property
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records, active_rows
from slopewood._runtime.jit import kernel
from slopewood._runtime.simd import load, store
from slopewood.backends.cpu.backend import CpuRows
from slopewood.backends.cpu.binning import TILE
from slopewood.backends.cpu.grow import COUNTS
from slopewood.model.ensemble import copy_records
from slopewood.tree.growth_policy import N_OPEN, Frontier
from slopewood.tree.leaf_values import quantile_rank
from slopewood.tree.linear_leaves import Moments, merge_moments
from slopewood.tree.monotone_spline import MonotoneSpline
from slopewood.tree.quantization import probe_stride

_EXCHANGE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)


@kernel
def _difference(running: Floats, runs: Ints, width: int, own: Array) -> int:
    """Turn each run's running sums into each bin's own; return a bound on their size."""
    bits = 0
    for run in range(len(runs)):
        sums, out = running[runs[run, 0] : runs[run, 1]], own[runs[run, 0] :]
        for i in range(width):
            out[i] = value = int(sums[i])
            bits |= abs(value)
        later, out = sums[width:], out[width:]
        for i in range(len(later)):
            out[i] = value = int(later[i] - sums[i])
            bits |= abs(value)
    return bits


@kernel
def _accumulate(own: Array, runs: Ints, width: int, running: Floats) -> None:
    for run in range(len(runs)):
        sums, given = running[runs[run, 0] : runs[run, 1]], own[runs[run, 0] :]
        for i in range(len(sums)):
            sums[i] = given[i]
        for at in range(width, len(sums), TILE):
            store(sums, at, load(sums, at, TILE) + load(sums, at - width, TILE))


class SharedRows(CpuRows):
    """The compiled grower calls back for each level's counts and histograms."""

    def __init__(self, *arguments: Any) -> None:
        self._errors: list[BaseException] = []
        self._callback = _EXCHANGE(self._serve)
        self._exchange = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        super().__init__(*arguments)
        self._comm, plan = self._labels.comm, self._plan
        self._n_shards = self._comm.allreduce_sum(1)
        self._message = np.zeros(len(plan.jobs) * plan.histogram_size, np.int32)

    def _serve(self, what: int, first: int, second: int) -> None:
        """A kernel cannot be interrupted, so after an error it finishes on this shard's sums."""
        try:
            if not self._errors:
                (self._sum_counts if what == COUNTS else self._sum_parts)(first, second)
        except BaseException as error:
            self._errors.append(error)

    def _sum_counts(self, start: int, stop: int) -> None:
        if self._frontier.sizes[N_OPEN]:  # the last leaves' counts go with their sums
            counts = self._frontier.nodes["n_rows"][start:stop]
            counts[:] = self._comm.allreduce_sum(counts)

    def _sum_parts(self, n_jobs: int, n_parts: int) -> None:
        """Leave each job one part, which holds its whole histogram."""
        plan, histograms, jobs = self._plan, self._histograms, self._plan.jobs[:n_jobs]
        size, width = plan.histogram_size, histograms.bin_size
        pool = histograms.pool[plan.first_part_slot * size :]
        if n_parts > n_jobs:
            parts = pool[: n_parts * size].reshape(n_parts, size)
            parts[:n_jobs] = np.add.reduceat(parts, jobs["first_part"])
        lengths = np.diff(histograms.tile_starts).repeat(histograms.n_planes) * width
        starts = np.add.outer(np.arange(n_jobs) * size, np.cumsum(lengths) - lengths)
        runs = np.stack([starts, starts + lengths], axis=-1).reshape(-1, 2)
        # A bin's own sums mostly fit in half the bytes.
        own: Array = self._message[: n_jobs * size]
        if _difference(pool, runs, width, own) * self._n_shards >= 2**31:
            _difference(pool, runs, width, own := np.zeros(len(own), np.int64))
        _accumulate(self._comm.allreduce_sum(own), runs, width, pool)
        jobs["first_part"], jobs["n_parts"] = np.arange(n_jobs), 1

    def expand(self, frontier: Frontier) -> None:
        self._frontier = frontier
        super().expand(frontier)
        if self._errors:
            raise self._errors.pop()

    @cached_property
    def _probed(self) -> Array:
        rows = self._comm.rows_with_ids(np.arange(0, self._n_rows, probe_stride(self._n_rows)))
        return np.column_stack([2 * rows, 2 * rows + 1]).ravel()

    def _probes(self, pairs: Floats, peaks: Floats) -> tuple[Floats, int, Floats]:
        own = pairs.take(self._probed, axis=1), peaks.max(axis=1, keepdims=True)
        probes, tops = zip(*self._comm.allgather(own), strict=True)
        return np.hstack(probes), 1, np.hstack(tops)

    def leaf_sums(self, nodes: Records, output: int) -> None:
        super().leaf_sums(nodes, output)
        own = np.array([nodes["grad_sum"], nodes["hess_sum"], self._count_rows(len(nodes))])
        nodes["grad_sum"], nodes["hess_sum"], nodes["n_rows"] = self._comm.allreduce_sum(own)

    def _leaf_of_rows(self, leaves: Ints) -> Ints:
        """Each training row's place among the leaves."""
        partition, owners = self._partition, np.empty(len(self._labels), np.int64)
        spans = partition.spans[: partition.n_train_blocks, :, leaves].reshape(-1, 2).astype(int)
        order = np.argsort(spans[:, 0], kind="stable")
        owners[partition.rows[: len(owners)]] = (order % len(leaves)).repeat(
            np.diff(spans)[order, 0]
        )
        return owners

    def leaf_quantiles(self, nodes: Records, output: int, level: float) -> None:
        comm = self._comm
        leaves = np.flatnonzero(nodes["left"] == 0)
        given = self._labels.weight
        rows = active_rows(len(self._labels), given)
        owners = self._leaf_of_rows(leaves)[rows]
        weight = np.ones(len(rows)) if given is None else given[rows]
        residual = self._residuals.reshape(len(self._margin), -1)[output, rows]
        heaviest = np.zeros(len(leaves))
        np.maximum.at(heaviest, owners, weight)
        is_lighter = weight < comm.allreduce_max(heaviest)[owners]
        tallies = [np.bincount(owners, own, len(leaves)) for own in (None, weight, is_lighter)]
        sizes, totals, n_lighter = comm.allreduce_sum(np.array(tallies, float))
        is_even = n_lighter == 0
        ranks: Floats = np.vectorize(quantile_rank)(level, sizes, totals, is_even)
        whole: Floats = np.where(is_even, np.floor(ranks), ranks)
        weight = np.where(is_even[owners], 1.0, weight)
        low, high = (
            comm.allreduce_select(residual, weight, owners, whole + turn) for turn in (0, 1)
        )
        nodes["value"][leaves[sizes > 0]] = (low + (ranks - whole) * (high - low))[sizes > 0]

    def leaf_moments(self, nodes: Records, terms: Records, output: int) -> Moments:
        moments = super().leaf_moments(nodes, terms, output)

        def merged(*sides: tuple[Records, Floats]) -> tuple[Records, Floats]:
            left, right = ((copy_records(own), sums.copy()) for own, sums in sides)
            merge_moments(nodes, moments.starts, *left, *right)
            return left

        own = copy_records(terms), moments.sums.copy()
        terms[:], moments.sums[:] = self._comm.allreduce(own, merged)
        return moments

    def ramp_sums(self, curve: MonotoneSpline, output: int) -> Floats:
        return self._comm.allreduce_sum(super().ramp_sums(curve, output))
