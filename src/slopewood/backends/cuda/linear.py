"""The sums that linear leaves are solved from.

A first pass finds each term's range and mean, and a second the moments about that mean, so a large
offset cannot cancel a variance. A block copies a few rows at a time to shared memory, where each
thread adds up one *entry* of the result over its share, or *lane*, of them.

Passes over the rows for a monotone column's curve.
"""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, kernel
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import (
    MAX_THREADS,
    RUN_FIELDS,
    Buffer,
    DeviceArray,
    Kernel,
    cuda,
    find_run,
    fold,
    piece_of,
    share_out,
)
from slopewood.backends.cuda.partition import DevicePartition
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
from slopewood.tree.monotone_spline import N_SUMS, add_to_ramp, place_on_ramp

_LEAF = np.dtype([*RUN_FIELDS, ("first_term", "i8"), ("n_terms", "i8")], align=True)
_STAGED_CELLS = 2560  # 20 KiB: a row for each thread, with up to seven terms
_SUM, _LOW, _HIGH = range(3)  # the first pass has these three entries for each term


@inline_jit
def _stage(
    raw: Matrix, row: int, leaf: Record, terms: Records, grad: float, hess: float, staged: Floats
) -> None:
    """Copy a row as its count, Hessian, gradient and terms: all 0 unless every term is finite."""
    is_whole = True
    for j in range(leaf.n_terms):
        term = terms[leaf.first_term + j]
        value = read_cell(raw, row, term.column)
        staged[VECTORS + j] = value - term.centre
        is_whole = is_whole and abs(value) < np.inf
    staged[COUNT], staged[HESS], staged[GRAD] = 1.0, hess, grad
    for at in range(0 if is_whole else VECTORS + leaf.n_terms):
        staged[at] = 0.0


@inline_jit
def _entry_factors(entry: int, n_terms: int, is_second: bool) -> tuple[int, int, int, int]:
    """How an entry joins rows, and the three staged cells whose product it takes of each."""
    if is_second:  # the vector and matrix of `Moments`, and then sums of hess * d
        j, k = divmod(entry, n_terms)
        second = VECTORS + j - 1 if 0 < j <= n_terms else COUNT
        return _SUM, HESS if j else GRAD, second, VECTORS + k
    if entry < VECTORS:
        return _SUM, entry, COUNT, COUNT
    j, kind = divmod(entry - VECTORS, 3)
    return kind, HESS if kind == _SUM else COUNT, COUNT, VECTORS + j


@inline_jit
def _joined(kind: int, total: float, value: float) -> float:
    if kind == _SUM:
        return total + value
    return min(total, value) if kind == _LOW else max(total, value)


@Kernel
def _sum_entries(
    leaves: Records,
    n_leaves: int,
    block_rows: int,
    rows: Array,
    raw: Matrix,
    pairs: Floats,
    output: int,
    terms: Records,
    is_second: bool,
    max_entries: int,
    sums: Floats,
) -> None:
    staged = cuda.shared.array(_STAGED_CELLS, np.float64)
    totals = cuda.shared.array(MAX_THREADS, np.float64)
    thread, n_threads, block = cuda.threadIdx.x, cuda.blockDim.x, cuda.blockIdx.x
    leaf = leaves[find_run(leaves, n_leaves, block)]
    start, stop = piece_of(leaf.start, leaf.size, block - leaf.first_block, block_rows)
    n_terms = leaf.n_terms
    width = VECTORS + leaf.n_terms
    n_entries = n_terms * (n_terms + 2) if is_second else VECTORS + 3 * n_terms
    n_concurrent, n_staged = min(n_entries, n_threads), min(_STAGED_CELLS // width, MAX_THREADS)
    n_lanes = n_threads // n_concurrent
    lane, place = divmod(thread, n_concurrent)
    for first_entry in range(0, n_entries, n_concurrent):
        is_busy = lane < n_lanes and first_entry + place < n_entries
        kind, a, b, c = _entry_factors(first_entry + place, n_terms, is_second)
        total = 0.0 if kind == _SUM else np.inf if kind == _LOW else -np.inf
        for first in range(start, stop, n_staged):
            size = min(n_staged, stop - first)
            for i in range(thread, size, n_threads):
                row = rows[first + i]
                grad, hess = pairs[output, row, 0], pairs[output, row, 1]
                _stage(raw, row, leaf, terms, grad, hess, staged[i * width :])
            cuda.syncthreads()
            for at in range(lane * width, size * width if is_busy else 0, n_lanes * width):
                if kind == _SUM or staged[at + COUNT]:
                    total = _joined(kind, total, staged[at + a] * (staged[at + b] * staged[at + c]))
            cuda.syncthreads()
        totals[thread] = total
        cuda.syncthreads()
        if is_busy and lane == 0:
            for other in range(1, n_lanes):
                total = _joined(kind, total, totals[other * n_concurrent + place])
            sums[block * max_entries + first_entry + place] = total
        cuda.syncthreads()


@kernel
def _settle(leaves: Records, totals: Floats, terms: Records, starts: Ints, sums: Floats) -> None:
    """Take the second pass's totals, and mend the rounding of the first pass's means."""
    for i in range(len(leaves)):
        size = leaves[i].n_terms
        own = terms[leaves[i].first_term : leaves[i].first_term + size]
        for entry in range(size * (size + 1)):
            sums[starts[i] + VECTORS + entry] = totals[i, entry]
        for j in range(size):
            own[j].slope = totals[i, size * (size + 1) + j]
        move_to_means(own, sums, starts[i])


class MomentSummer:
    """Keeps its buffers from tree to tree."""

    def __init__(self, partition: DevicePartition, raw: Matrix) -> None:
        self._partition = partition
        self._raw = raw
        self._leaves = Buffer(_LEAF)
        self._terms = Buffer(TERM)
        self._sums = Buffer(np.float64)

    def sum(self, nodes: Records, terms: Records, pairs: DeviceArray, output: int) -> Moments:
        """Every leaf's moments; this also sets the terms' centres and ranges."""
        moments = new_moments(nodes)
        indices = np.flatnonzero((nodes["left"] == 0) & (nodes["size"] > 0))
        most = moments.max_terms
        if VECTORS + most > _STAGED_CELLS:
            raise ParameterError(
                f"device='cuda' fits up to {_STAGED_CELLS - VECTORS} slopes in a leaf; lower "
                "max_depth, or set linear_features."
            )
        if not len(indices):
            return moments
        leaves = self._partition.runs(indices, _LEAF)
        sizes = nodes["size"][indices]
        leaves["first_term"] = nodes["first"][indices]
        leaves["n_terms"] = sizes
        n_blocks, block_rows = share_out(leaves)
        listed = self._leaves.put(leaves), len(leaves), block_rows
        firsts = leaves["first_block"]
        rows = self._partition.rows, self._raw, pairs, output

        def by_block(is_second: bool, width: int) -> Floats:
            sums = self._sums.room(n_blocks * width)
            _sum_entries(n_blocks, *listed, *rows, self._terms.put(terms), is_second, width, sums)
            return device.read(sums, (n_blocks, width))

        starts = moments.starts[indices]
        is_term = np.arange(most) < sizes[:, None]
        with np.errstate(all="ignore"):  # entries beyond a leaf's own hold anything
            found = by_block(False, VECTORS + 3 * most)
            totals = np.add.reduceat(found, firsts)
            moments.sums[starts[:, None] + np.arange(VECTORS)] = totals[:, :VECTORS]
            is_filled = (totals[:, COUNT] > 0).repeat(sizes)
            for name, kind, operation in ("low", _LOW, np.minimum), ("high", _HIGH, np.maximum):
                ends = operation.reduceat(found[:, VECTORS + kind :: 3], firsts)[is_term]
                terms[name] = np.where(is_filled, ends, 0.0)
            means = (totals[:, VECTORS + _SUM :: 3] / totals[:, HESS, None])[is_term]
            terms["centre"] = np.fmin(np.fmax(means, terms["low"]), terms["high"])
            totals = np.add.reduceat(by_block(True, most * (most + 2)), firsts)
        _settle(leaves, totals, terms, starts, moments.sums)
        return moments


@Kernel
def sum_ramps(
    raw: Matrix,
    column: int,
    knots: Floats,
    n_knots: int,
    block_rows: int,
    pairs: Floats,
    output: int,
    sums: Floats,
) -> None:
    """Fill (runs of rows, ramps, sums), with a block for each run and ramp."""
    scratch = cuda.shared.array(MAX_THREADS, np.float64)
    own = cuda.local.array(N_SUMS, np.float64)
    run, wanted = divmod(cuda.blockIdx.x, n_knots)
    start, stop = piece_of(0, pairs.shape[1], run, block_rows)
    for part in range(N_SUMS):
        own[part] = 0.0
    for row in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        ramp, share = place_on_ramp(read_cell(raw, row, column), knots[:n_knots])
        if ramp == wanted:
            add_to_ramp(own, pairs[output, row, 0], pairs[output, row, 1], share)
    for part in range(N_SUMS):
        total = fold(own[part], False, scratch)
        if cuda.threadIdx.x == 0:
            sums[cuda.blockIdx.x * N_SUMS + part] = total


@Kernel
def add_ramps(
    raw: Matrix,
    column: int,
    curve: Floats,
    n_knots: int,
    first_row: int,
    n_rows: int,
    margin: Floats,
    output: int,
) -> None:
    """Add a curve to some margins. It is given as its knots, then its feet, then its rises."""
    row = cuda.grid(1)
    if row < n_rows:
        ramp, share = place_on_ramp(read_cell(raw, row, column), curve[:n_knots])
        margin[output, first_row + row] += curve[n_knots + ramp] + share * curve[2 * n_knots + ramp]
