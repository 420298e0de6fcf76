"""Passes over a finished tree's leaves: their sums, and their outputs.

Exact quantiles of each leaf's residuals, found a byte at a time from the top.

Weights are rounded to integers of about 40 bits, so that their sums are the same in any order.
"""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records
from slopewood._runtime.jit import inline_jit
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import find_leaf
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
from slopewood.backends.cuda.gradients import ByRow, of_row
from slopewood.backends.cuda.partition import DevicePartition
from slopewood.predict.reference import leaf_output
from slopewood.tree.leaf_values import quantile_rank

_LEAF = np.dtype(RUN_FIELDS, align=True)


@Kernel
def _sum_blocks(
    leaves: Records,
    n_leaves: int,
    block_rows: int,
    rows: Array,
    pairs: Floats,
    output: int,
    sums: Floats,
) -> None:
    scratch = cuda.shared.array(MAX_THREADS, np.float64)
    block = cuda.blockIdx.x
    leaf = leaves[find_run(leaves, n_leaves, block)]
    start, stop = piece_of(leaf.start, leaf.size, block - leaf.first_block, block_rows)
    grad = hess = 0.0
    for i in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        grad += pairs[output, rows[i], 0]
        hess += pairs[output, rows[i], 1]
    grad, hess = fold(grad, False, scratch), fold(hess, False, scratch)
    if cuda.threadIdx.x == 0:
        sums[2 * block], sums[2 * block + 1] = grad, hess


class LeafSummer:
    """Adds up each block on the device, and then the blocks in order."""

    def __init__(self, partition: DevicePartition) -> None:
        self._partition = partition
        self._leaves = Buffer(_LEAF)
        self._sums = Buffer(np.float64)

    def sum(self, nodes: Records, pairs: DeviceArray, output: int) -> None:
        """Set each leaf's sums."""
        indices = np.flatnonzero(nodes["left"] == 0)
        leaves = self._partition.runs(indices, _LEAF)
        n_blocks, block_rows = share_out(leaves)
        sums = self._sums.room(2 * n_blocks)
        listed = self._leaves.put(leaves), len(leaves)
        _sum_blocks(n_blocks, *listed, block_rows, self._partition.rows, pairs, output, sums)
        totals = np.add.reduceat(device.read(sums, (n_blocks, 2)), leaves["first_block"])
        nodes["grad_sum"][indices], nodes["hess_sum"][indices] = totals.T


@Kernel
def add_leaves(
    nodes: Records,
    splits: Records,
    terms: Records,
    bins: Ints,
    raw: Matrix,
    first_row: int,
    n_rows: int,
    margin: Floats,
    output: int,
) -> None:
    """Add a tree's outputs to some margins; `raw` holds the rows from `first_row` on."""
    row = cuda.grid(1)
    if row < n_rows:
        leaf = nodes[find_leaf(nodes, splits, bins, first_row + row)]
        margin[output, first_row + row] += leaf_output(leaf, terms, 0, raw, row)


@Kernel
def take_margins(
    margin: Floats, first_row: int, rows: Ints, is_listed: bool, n_rows: int, taken: Floats
) -> None:
    """Copy the margins of the listed rows, or else of those from `first_row` on."""
    i = cuda.grid(1)
    for output in range(len(margin) if i < n_rows else 0):
        taken[output * n_rows + i] = margin[output, rows[i] if is_listed else first_row + i]


_DIGITS = 256
_SIZE, _MASS, _LIGHTEST, _HEAVIEST, _N_FACTS = range(5)
_LARGEST = 2**63 - 1


@inline_jit
def _in_order(bits: int) -> int:
    """A float's bits as an integer in the same order, and back. This also takes arrays."""
    return bits ^ (bits >> 63 & _LARGEST)


@inline_jit
def _mass(weight: ByRow, row: int, unit: float) -> int:
    own = of_row(weight, row)
    return round(max(own * unit, 1.0)) if own > 0 else 0


@Kernel
def _weigh_leaves(
    nodes: Records,
    splits: Records,
    bins: Ints,
    weight: ByRow,
    unit: float,
    ends: Array,
    facts: Ints,
) -> None:
    row = cuda.grid(1)
    if row < len(ends):
        leaf = ends[row] = find_leaf(nodes, splits, bins, row)
        mass = _mass(weight, row, unit)
        if mass:
            cuda.atomic.add(facts, leaf * _N_FACTS + _SIZE, 1)
        if mass and weight.step:
            cuda.atomic.add(facts, leaf * _N_FACTS + _MASS, mass)
            cuda.atomic.min(facts, leaf * _N_FACTS + _LIGHTEST, mass)
            cuda.atomic.max(facts, leaf * _N_FACTS + _HEAVIEST, mass)


@Kernel
def _count_digits(
    residuals: Ints,
    output: int,
    ends: Array,
    weight: ByRow,
    unit: float,
    floors: Ints,
    shift: int,
    counts: Ints,
) -> None:
    """Each leaf has two searches. `floors` are the least values that each may still find."""
    row = cuda.grid(1)
    if row < len(ends):
        top = _in_order(residuals[output, row]) >> shift
        mass = _mass(weight, row, unit)
        for search in range(2 * ends[row], 2 * ends[row] + 2):
            floor = floors[search] >> shift
            if mass and floor <= top <= floor + (_DIGITS - 1):
                cuda.atomic.add(counts, search * _DIGITS + (top - floor), mass)


@Kernel
def _choose_digits(n_searches: int, ranks: Ints, floors: Ints, shift: int, counts: Ints) -> None:
    """Narrow each search to the digit in which it reaches its rank, and clear its counts."""
    search = cuda.grid(1)
    if search < n_searches:
        left = ranks[search]
        chosen = 0
        for digit in range(_DIGITS):
            count = counts[search * _DIGITS + digit]
            counts[search * _DIGITS + digit] = 0
            if count and left > 0:
                ranks[search] = left
                left = left - count
                chosen = digit
        floors[search] = (floors[search] >> shift) + chosen << shift


class QuantileFinder:
    """For the training rows, sampled or not."""

    def __init__(self, bins: DeviceArray, weight: ByRow, residuals: DeviceArray, mass: float):
        self._bins = bins
        self._weight = weight
        self._residuals = residuals.view(np.int64)
        self._n_rows = residuals.shape[1]
        self._unit = 2.0 ** (61 - int(mass).bit_length()) if weight.step else 1.0
        self._ends = device.empty((self._n_rows,), np.int32)
        self._facts, self._ranks, self._floors, self._counts = (Buffer(np.int64) for _ in range(4))

    def _weigh(self, tree: tuple[DeviceArray, DeviceArray], n_nodes: int) -> Ints:
        facts = np.zeros((n_nodes, _N_FACTS), np.int64)
        facts[:, _LIGHTEST], facts[:, _HEAVIEST] = (_LARGEST, 0) if self._weight.step else (1, 1)
        found = self._facts.put(facts)
        weight = self._weight, self._unit
        _weigh_leaves.each(self._n_rows, *tree, self._bins, *weight, self._ends, found)
        return device.read(found, facts.shape)

    def set_values(
        self, nodes: Records, tree: tuple[DeviceArray, DeviceArray], output: int, level: float
    ) -> None:
        """Set each leaf's value. `tree` is the nodes and their splits on the device."""
        facts = self._weigh(tree, len(nodes))
        ranks = np.zeros((len(nodes), 2), np.int64)
        leaves = np.flatnonzero(facts[:, _SIZE])
        shares = np.zeros(len(nodes))
        for leaf in leaves.tolist():
            size, mass, lightest, heaviest = facts[leaf].tolist()
            rank = quantile_rank(level, size, mass, lightest == heaviest)
            if lightest == heaviest:
                ranks[leaf] = int(rank) * lightest, (int(rank) + 1) * lightest
                shares[leaf] = rank % 1
            else:
                ranks[leaf] = max(np.ceil(rank), 1)
        wanted = self._ranks.put(ranks)
        floors = self._floors.put(np.full(ranks.shape, -_LARGEST - 1))
        counts = self._counts.put(np.zeros(ranks.size * _DIGITS, np.int64))
        rows = self._residuals, output, self._ends, self._weight, self._unit
        for shift in range(56, -1, -8):
            _count_digits.each(self._n_rows, *rows, floors, shift, counts)
            _choose_digits.each(ranks.size, ranks.size, wanted, floors, shift, counts)
        bits: Array = _in_order(device.read(floors, ranks.shape)[leaves])  # type: ignore[assignment, arg-type]
        low, high = bits.view(np.float64).T
        nodes["value"][leaves] = low + shares[leaves] * (high - low)
