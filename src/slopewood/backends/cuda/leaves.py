"""Passes over the rows of a finished tree's leaves: sums, quantiles, and the tree's outputs.

Quantiles are exact. They are found by radix selection, a byte at a time from the top. Weights are
rounded to integers of about 40 bits, so that their sums are the same in any order.
"""

from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood._runtime.jit import inline_jit
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import Chunk, DeviceTree, find_leaf
from slopewood.backends.cuda.device import (
    MAX_THREADS,
    RANGE_FIELDS,
    Buffer,
    DeviceArray,
    Kernel,
    RowRanges,
    assign_blocks,
    block_reduce,
    cuda,
    find_rows,
)
from slopewood.backends.cuda.gradients import RowValues, of_row
from slopewood.backends.cuda.partition import DevicePartition
from slopewood.predict.reference import leaf_output
from slopewood.tree.leaf_values import quantile_rank

_LEAF = np.dtype(RANGE_FIELDS, align=True)
_RADIX = 256
_SIZE, _WEIGHT, _LIGHTEST, _HEAVIEST, _N_TOTALS = range(5)  # what is found for each leaf
_MAX_INT64 = 2**63 - 1


class _WeightedRows(NamedTuple):
    """The training rows, for finding quantiles."""

    residuals: Ints  # (outputs, rows): the floats' bits
    weight: RowValues
    weight_scale: float
    leaves: Array  # by row


class _Selections(NamedTuple):
    """The state of the radix selections. Each node has two, for the values to interpolate."""

    n_selections: int
    ranks: Ints  # the cumulative weight that each must still reach
    floors: Ints  # the smallest key that each may still find
    counts: Ints  # (selections, _RADIX): the weight of each value of the current byte


@Kernel
def _sum_blocks(leaves: RowRanges, rows: Array, pairs: Floats, output: int, sums: Floats) -> None:
    scratch = cuda.shared.array(MAX_THREADS, np.float64)
    block = cuda.blockIdx.x
    _, start, stop = find_rows(leaves, block)
    grad = hess = 0.0
    for i in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        grad += pairs[output, rows[i], 0]
        hess += pairs[output, rows[i], 1]
    grad, hess = block_reduce(grad, False, scratch), block_reduce(hess, False, scratch)
    if cuda.threadIdx.x == 0:
        sums[2 * block], sums[2 * block + 1] = grad, hess


class LeafSummer:
    """Sums each block's rows on the device, and then the blocks in order on the host."""

    def __init__(self, partition: DevicePartition) -> None:
        self._partition = partition
        self._leaves = Buffer(_LEAF)
        self._sums = Buffer(np.float64)

    def sum(self, nodes: Records, pairs: DeviceArray, output: int) -> None:
        """Set each leaf's sums."""
        indices = np.flatnonzero(nodes["left"] == 0)
        leaves = self._partition.ranges(indices, _LEAF)
        n_blocks, ranges = assign_blocks(leaves, self._leaves)
        sums = self._sums.reserve(2 * n_blocks)
        _sum_blocks(n_blocks, ranges, self._partition.rows, pairs, output, sums)
        totals = np.add.reduceat(device.read(sums, (n_blocks, 2)), leaves["first_block"])
        nodes["grad_sum"][indices], nodes["hess_sum"][indices] = totals.T


@Kernel
def add_leaves(tree: DeviceTree, terms: Records, chunk: Chunk, margin: Floats, output: int) -> None:
    """Add a tree's outputs to the margins of a chunk's rows."""
    row = cuda.grid(1)
    if row < chunk.n_rows:
        leaf = tree.nodes[find_leaf(tree, chunk.first_row + row)]
        margin[output, chunk.first_row + row] += leaf_output(leaf, terms, 0, chunk.cells, row)


@Kernel
def take_margins(
    margin: Floats, first_row: int, rows: Ints, is_listed: bool, n_rows: int, taken: Floats
) -> None:
    """Copy the margins of the listed rows, or else of those from `first_row` on."""
    i = cuda.grid(1)
    for output in range(len(margin) if i < n_rows else 0):
        taken[output * n_rows + i] = margin[output, rows[i] if is_listed else first_row + i]


@inline_jit
def _sort_key(bits: Any) -> Any:
    """Map a float's bits to an integer that sorts the same way, or back. This also takes arrays."""
    return bits ^ (bits >> 63 & _MAX_INT64)


@inline_jit
def _rounded_weight(rows: _WeightedRows, row: int) -> int:
    weight = of_row(rows.weight, row)
    return round(max(weight * rows.weight_scale, 1.0)) if weight > 0 else 0


@Kernel
def _weigh_leaves(tree: DeviceTree, rows: _WeightedRows, totals: Ints) -> None:
    """Find each row's leaf, and each leaf's totals."""
    row = cuda.grid(1)
    if row < len(rows.leaves):
        leaf = rows.leaves[row] = find_leaf(tree, row)
        weight = _rounded_weight(rows, row)
        if weight:
            cuda.atomic.add(totals, leaf * _N_TOTALS + _SIZE, 1)
        if weight and rows.weight.step:
            cuda.atomic.add(totals, leaf * _N_TOTALS + _WEIGHT, weight)
            cuda.atomic.min(totals, leaf * _N_TOTALS + _LIGHTEST, weight)
            cuda.atomic.max(totals, leaf * _N_TOTALS + _HEAVIEST, weight)


@Kernel
def _count_digits(rows: _WeightedRows, output: int, selections: _Selections, shift: int) -> None:
    row = cuda.grid(1)
    if row < len(rows.leaves):
        top = _sort_key(rows.residuals[output, row]) >> shift
        weight = _rounded_weight(rows, row)
        for index in range(2 * rows.leaves[row], 2 * rows.leaves[row] + 2):
            floor = selections.floors[index] >> shift
            if weight and floor <= top <= floor + (_RADIX - 1):
                cuda.atomic.add(selections.counts, index * _RADIX + (top - floor), weight)


@Kernel
def _choose_digits(selections: _Selections, shift: int) -> None:
    """Narrow each selection to the digit at which it reaches its rank, and clear its counts."""
    n_selections, ranks, floors, counts = selections
    index = cuda.grid(1)
    if index < n_selections:
        remaining = ranks[index]
        chosen = 0
        for digit in range(_RADIX):
            count = counts[index * _RADIX + digit]
            counts[index * _RADIX + digit] = 0
            if count and remaining > 0:
                ranks[index] = remaining
                remaining = remaining - count
                chosen = digit
        floors[index] = (floors[index] >> shift) + chosen << shift


class QuantileFinder:
    """Finds quantiles of each leaf's residuals, over all its training rows, sampled or not."""

    def __init__(self, weight: RowValues, residuals: DeviceArray, total_weight: float) -> None:
        self._n_rows = residuals.shape[1]
        self._rows = _WeightedRows(
            residuals=residuals.view(np.int64),
            weight=weight,
            weight_scale=2.0 ** (61 - int(total_weight).bit_length()) if weight.step else 1.0,
            leaves=device.empty((self._n_rows,), np.int32),
        )
        self._totals, self._ranks, self._floors, self._counts = (Buffer(np.int64) for _ in range(4))

    def _leaf_totals(self, tree: DeviceTree, n_nodes: int) -> Ints:
        totals = np.zeros((n_nodes, _N_TOTALS), np.int64)
        has_weights = self._rows.weight.step
        totals[:, _LIGHTEST], totals[:, _HEAVIEST] = (_MAX_INT64, 0) if has_weights else (1, 1)
        found = self._totals.put(totals)
        _weigh_leaves.each(self._n_rows, tree, self._rows, found)
        return device.read(found, totals.shape)

    def set_values(self, nodes: Records, tree: DeviceTree, output: int, level: float) -> None:
        """Set each leaf's value."""
        totals = self._leaf_totals(tree, len(nodes))
        ranks = np.zeros((len(nodes), 2), np.int64)
        leaves = np.flatnonzero(totals[:, _SIZE])
        fractions = np.zeros(len(nodes))
        for leaf in leaves.tolist():
            size, weight, lightest, heaviest = totals[leaf].tolist()
            rank = quantile_rank(level, size, weight, lightest == heaviest)
            if lightest == heaviest:
                ranks[leaf] = int(rank) * lightest, (int(rank) + 1) * lightest
                fractions[leaf] = rank % 1
            else:
                ranks[leaf] = max(np.ceil(rank), 1)
        selections = _Selections(
            n_selections=ranks.size,
            ranks=self._ranks.put(ranks),
            floors=self._floors.put(np.full(ranks.shape, -_MAX_INT64 - 1)),
            counts=self._counts.put(np.zeros(ranks.size * _RADIX, np.int64)),
        )
        for shift in range(56, -1, -8):
            _count_digits.each(self._n_rows, self._rows, output, selections, shift)
            _choose_digits.each(ranks.size, selections, shift)
        keys = device.read(selections.floors, ranks.shape)[leaves]
        low, high = _sort_key(keys).view(np.float64).T
        nodes["value"][leaves] = low + fractions[leaves] * (high - low)
