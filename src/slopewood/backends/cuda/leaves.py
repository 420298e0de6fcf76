"""Passes over a finished tree's leaves: their sums, and their outputs."""

import numpy as np

from slopewood.arrays import Array, Floats, Ints, Matrix, Records
from slopewood.backends.cuda import device
from slopewood.backends.cuda.bins import find_leaf
from slopewood.backends.cuda.blocks import RUN_FIELDS, find_run, fold, piece_of, share_out
from slopewood.backends.cuda.device import MOST_THREADS, Buffer, DeviceArray, Kernel, cuda
from slopewood.backends.cuda.partition import Partition
from slopewood.predict.walk import leaf_output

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
    scratch = cuda.shared.array(MOST_THREADS, np.float64)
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

    def __init__(self, partition: Partition) -> None:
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
