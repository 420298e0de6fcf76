"""Passes over the rows of a finished tree's leaves: their sums, and the tree's outputs."""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import Chunk, DeviceTree, find_leaf
from slopewood.backends.cuda.blocks import (
    RANGE_FIELDS,
    RowRanges,
    block_reduce,
    find_rows,
    upload_ranges,
)
from slopewood.backends.cuda.device import THREADS, Buffer, DeviceArray, Kernel, cuda
from slopewood.backends.cuda.partition import Partitioner
from slopewood.predict.reference import leaf_output

_LEAF = np.dtype(RANGE_FIELDS, align=True)


@Kernel
def _sum_tasks(leaves: RowRanges, rows: Array, pairs: Floats, output: int, sums: Floats) -> None:
    scratch = cuda.shared.array(THREADS, np.float64)
    task = cuda.blockIdx.x
    _, start, stop = find_rows(leaves, task)
    grad = hess = 0.0
    for i in range(start + cuda.threadIdx.x, stop, THREADS):
        grad += pairs[output, rows[i], 0]
        hess += pairs[output, rows[i], 1]
    grad, hess = block_reduce(grad, False, scratch), block_reduce(hess, False, scratch)
    if cuda.threadIdx.x == 0:
        sums[2 * task], sums[2 * task + 1] = grad, hess


class LeafSummer:
    """Sums each task's rows on the device, and then the tasks in order on the host."""

    def __init__(self, partitioner: Partitioner) -> None:
        self._partitioner = partitioner
        self._leaves = Buffer(_LEAF)
        self._sums = Buffer(np.float64)

    def sum(self, nodes: Records, pairs: DeviceArray, output: int) -> None:
        """Set each leaf's sums."""
        indices = np.flatnonzero(nodes["left"] == 0)
        leaves = self._partitioner.ranges(indices, _LEAF)
        n_tasks, ranges = upload_ranges(leaves, self._leaves)
        sums = self._sums.reserve(2 * n_tasks)
        _sum_tasks.launch(n_tasks, ranges, self._partitioner.rows, pairs, output, sums)
        totals = np.add.reduceat(device.read(sums, (n_tasks, 2)), leaves["first_task"])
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
