"""Passes over the rows for linear leaves and for monotone splines.

A leaf's moments take two passes. The first finds each term's range and mean. The second sums the
moments about that mean, which avoids cancellation in a column far from zero. A block copies a few
rows at a time to shared memory. There, each thread adds up one *entry* of the result over its
share, or *lane*, of those rows.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, kernel
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import Chunk
from slopewood.backends.cuda.blocks import (
    RANGE_FIELDS,
    RowRanges,
    block_reduce,
    find_rows,
    task_bounds,
    upload_ranges,
)
from slopewood.backends.cuda.device import THREADS, Buffer, DeviceArray, Kernel, cuda
from slopewood.backends.cuda.partition import Partitioner
from slopewood.errors import ParameterError
from slopewood.model.ensemble import TERM
from slopewood.predict.reference import read_cell
from slopewood.tree.linear_leaves import (
    COUNT,
    GRAD,
    HESS,
    VECTORS,
    Moments,
    move_to_means,
    new_moments,
)
from slopewood.tree.monotone_spline import N_SUMS, add_to_segment, find_segment

_LEAF = np.dtype([*RANGE_FIELDS, ("first_term", "i8"), ("n_terms", "i8")], align=True)
_STAGED_CELLS = 2560  # 20 KiB: a row for each thread, with up to seven terms
_SUM, _LOW, _HIGH = range(3)  # the first pass has these three entries for each term


class DeviceSpline(NamedTuple):
    """A monotone spline on the device."""

    column: int
    n_knots: int
    values: Floats  # the knots; for `add_spline`, the offsets and the increments follow


class _RowData(NamedTuple):
    """What the moments are summed from."""

    rows: Array
    raw: Matrix
    pairs: Floats
    output: int


class _Entry(NamedTuple):
    """How an entry combines the rows, and the three staged cells that it multiplies in each."""

    reduction: int
    weight: int
    first: int
    second: int


@inline_jit
def _stage(data: _RowData, row: int, leaf: Record, terms: Records, staged: Floats) -> None:
    """Copy a row's count, Hessian, gradient and terms. All are 0 unless every term is finite."""
    is_finite = True
    for j in range(leaf.n_terms):
        term = terms[leaf.first_term + j]
        value = read_cell(data.raw, row, term.column)
        staged[VECTORS + j] = value - term.centre
        is_finite = is_finite and abs(value) < np.inf
    pair = data.pairs[data.output, row]
    staged[COUNT], staged[GRAD], staged[HESS] = 1.0, pair[0], pair[1]
    for at in range(0 if is_finite else VECTORS + leaf.n_terms):
        staged[at] = 0.0


@inline_jit
def _describe_entry(entry: int, n_terms: int, is_second_pass: bool) -> _Entry:
    reduction, weight, first, second = _SUM, entry, COUNT, COUNT
    if is_second_pass:  # the vector and matrix of `Moments`, and then sums of hess * d
        j, k = divmod(entry, n_terms)
        weight, second = HESS if j else GRAD, VECTORS + k
        first = VECTORS + j - 1 if 0 < j <= n_terms else COUNT
    elif entry >= VECTORS:
        j, reduction = divmod(entry - VECTORS, 3)
        weight, second = HESS if reduction == _SUM else COUNT, VECTORS + j
    return _Entry(reduction, weight, first, second)


@inline_jit
def _combine(reduction: int, total: float, value: float) -> float:
    if reduction == _SUM:
        return total + value
    return min(total, value) if reduction == _LOW else max(total, value)


@Kernel
def _sum_entries(
    leaves: RowRanges,
    data: _RowData,
    terms: Records,
    is_second_pass: bool,
    max_entries: int,
    sums: Floats,
) -> None:
    staged = cuda.shared.array(_STAGED_CELLS, np.float64)
    totals = cuda.shared.array(THREADS, np.float64)
    thread, task = cuda.threadIdx.x, cuda.blockIdx.x
    index, start, stop = find_rows(leaves, task)
    leaf = leaves.records[index]
    n_terms = leaf.n_terms
    width = VECTORS + leaf.n_terms
    n_entries = n_terms * (n_terms + 2) if is_second_pass else VECTORS + 3 * n_terms
    n_concurrent, n_staged = min(n_entries, THREADS), min(_STAGED_CELLS // width, THREADS)
    n_lanes = THREADS // n_concurrent
    lane, entry = divmod(thread, n_concurrent)
    for first_entry in range(0, n_entries, n_concurrent):
        is_busy = lane < n_lanes and first_entry + entry < n_entries
        factors = _describe_entry(first_entry + entry, n_terms, is_second_pass)
        reduction = factors.reduction
        total = 0.0 if reduction == _SUM else np.inf if reduction == _LOW else -np.inf
        for first in range(start, stop, n_staged):
            size = min(n_staged, stop - first)
            for i in range(thread, size, THREADS):
                _stage(data, data.rows[first + i], leaf, terms, staged[i * width :])
            cuda.syncthreads()
            for at in range(lane * width, size * width if is_busy else 0, n_lanes * width):
                if reduction == _SUM or staged[at + COUNT]:
                    product = staged[at + factors.first] * staged[at + factors.second]
                    total = _combine(reduction, total, staged[at + factors.weight] * product)
            cuda.syncthreads()
        totals[thread] = total
        cuda.syncthreads()
        if is_busy and lane == 0:
            for other in range(1, n_lanes):
                total = _combine(reduction, total, totals[other * n_concurrent + entry])
            sums[task * max_entries + first_entry + entry] = total
        cuda.syncthreads()


@kernel
def _store_moments(
    leaves: Records, totals: Floats, terms: Records, starts: Ints, sums: Floats
) -> None:
    """Store the second pass's totals, and correct for the rounding of the first pass's means."""
    for i in range(len(leaves)):
        size = leaves[i].n_terms
        leaf_terms = terms[leaves[i].first_term : leaves[i].first_term + size]
        for entry in range(size * (size + 1)):
            sums[starts[i] + VECTORS + entry] = totals[i, entry]
        for j in range(size):
            leaf_terms[j].slope = totals[i, size * (size + 1) + j]
        move_to_means(leaf_terms, sums, starts[i])


class MomentSummer:
    """Sums the moments for linear leaves, and keeps its buffers from tree to tree."""

    def __init__(self, partitioner: Partitioner, raw: Matrix) -> None:
        self._partitioner = partitioner
        self._raw = raw
        self._leaves = Buffer(_LEAF)
        self._terms = Buffer(TERM)
        self._sums = Buffer(np.float64)

    def sum(self, nodes: Records, terms: Records, pairs: DeviceArray, output: int) -> Moments:
        """Every leaf's moments. This also sets the terms' centres and ranges."""
        moments = new_moments(nodes)
        indices = np.flatnonzero((nodes["left"] == 0) & (nodes["size"] > 0))
        max_terms = moments.max_terms
        if VECTORS + max_terms > _STAGED_CELLS:
            raise ParameterError(
                f"device='cuda' fits up to {_STAGED_CELLS - VECTORS} slopes in a leaf; lower "
                "max_depth, or set linear_features."
            )
        if not len(indices):
            return moments
        leaves = self._partitioner.ranges(indices, _LEAF)
        sizes = nodes["size"][indices]
        leaves["first_term"] = nodes["first"][indices]
        leaves["n_terms"] = sizes
        n_tasks, ranges = upload_ranges(leaves, self._leaves)
        firsts = leaves["first_task"]
        data = _RowData(self._partitioner.rows, self._raw, pairs, output)

        def by_task(is_second_pass: bool, width: int) -> Floats:
            sums = self._sums.reserve(n_tasks * width)
            _sum_entries.launch(
                n_tasks, ranges, data, self._terms.put(terms), is_second_pass, width, sums
            )
            return device.read(sums, (n_tasks, width))

        starts = moments.starts[indices]
        is_term = np.arange(max_terms) < sizes[:, None]
        with np.errstate(all="ignore"):  # the entries after a leaf's last term are undefined
            found = by_task(False, VECTORS + 3 * max_terms)
            totals = np.add.reduceat(found, firsts)
            moments.sums[starts[:, None] + np.arange(VECTORS)] = totals[:, :VECTORS]
            is_filled = (totals[:, COUNT] > 0).repeat(sizes)
            for name, reduction, ufunc in (
                ("low", _LOW, np.minimum),
                ("high", _HIGH, np.maximum),
            ):
                ends = ufunc.reduceat(found[:, VECTORS + reduction :: 3], firsts)[is_term]
                terms[name] = np.where(is_filled, ends, 0.0)
            means = (totals[:, VECTORS + _SUM :: 3] / totals[:, HESS, None])[is_term]
            terms["centre"] = np.fmin(np.fmax(means, terms["low"]), terms["high"])
            totals = np.add.reduceat(by_task(True, max_terms * (max_terms + 2)), firsts)
        _store_moments(leaves, totals, terms, starts, moments.sums)
        return moments


@Kernel
def sum_segments(
    raw: Matrix, spline: DeviceSpline, task_rows: int, pairs: Floats, output: int, sums: Floats
) -> None:
    """Fill (tasks, segments, sums), with a block for each task and segment."""
    scratch = cuda.shared.array(THREADS, np.float64)
    thread_sums = cuda.local.array(N_SUMS, np.float64)
    task, wanted = divmod(cuda.blockIdx.x, spline.n_knots)
    start, stop = task_bounds(pairs.shape[1], task, task_rows)
    knots = spline.values[: spline.n_knots]
    for i in range(N_SUMS):
        thread_sums[i] = 0.0
    for row in range(start + cuda.threadIdx.x, stop, THREADS):
        segment, t = find_segment(read_cell(raw, row, spline.column), knots)
        if segment == wanted:
            add_to_segment(thread_sums, pairs[output, row, 0], pairs[output, row, 1], t)
    for i in range(N_SUMS):
        total = block_reduce(thread_sums[i], False, scratch)
        if cuda.threadIdx.x == 0:
            sums[cuda.blockIdx.x * N_SUMS + i] = total


@Kernel
def add_spline(chunk: Chunk, spline: DeviceSpline, margin: Floats, output: int) -> None:
    """Add a spline to the margins of a chunk's rows."""
    n_knots, values = spline.n_knots, spline.values
    row = cuda.grid(1)
    if row < chunk.n_rows:
        segment, t = find_segment(read_cell(chunk.cells, row, spline.column), values[:n_knots])
        offset, increment = values[n_knots + segment], values[2 * n_knots + segment]
        margin[output, chunk.first_row + row] += offset + t * increment
