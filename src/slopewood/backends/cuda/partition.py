"""Partitioning: which sampled rows are in which node.

Row numbers fill three regions of one array. The root's rows stay in the first. A node's children go
to whichever of the other two the node is not in. One pass marks the rows that go left, and a second
moves them. Rows keep their order, so reads stay local and float sums are reproducible.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Ints, Record, Records
from slopewood._runtime.jit import inline_jit, signed
from slopewood._runtime.rng import uniform
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import row_goes_right
from slopewood.backends.cuda.blocks import (
    MAX_TASK_ROWS,
    MIN_TASK_ROWS,
    RANGE_FIELDS,
    RowRanges,
    SharedMemory,
    block_cumsum,
    block_reduce,
    count_tasks,
    find_rows,
    shared_memory,
    upload_ranges,
)
from slopewood.backends.cuda.device import (
    THREADS,
    Buffer,
    DeviceArray,
    Kernel,
    cuda,
    device_function,
)
from slopewood.backends.cuda.gradients import RowValues, row_value

# The rows of `parent` go to its children `left` and `left + 1`, from position `target` on.
MOVE = np.dtype([*RANGE_FIELDS, ("target", "i8"), ("parent", "i8"), ("left", "i8")], align=True)
_SPAN = np.dtype([("start", "i8"), ("size", "i8")], align=True)
_MASK_BITS = MAX_TASK_ROWS // THREADS


class Partition(NamedTuple):
    """The rows of each node, and scratch space for moving them."""

    rows: Ints
    spans: Records  # by node: where its rows are
    masks: Ints  # (tasks, THREADS): a bit for each row, which is set if it goes left
    left_counts: Ints  # by task


class RowDraw(NamedTuple):
    """`RowSampling` on the device. Rows of zero weight are never drawn."""

    weight: RowValues
    shares: RowValues
    groups: Ints
    has_groups: bool
    key: int


@inline_jit
def plan_move(move: Record, partition: Partition, parent: int, left: int) -> None:
    """Fill in the record that sends a node's rows to its children."""
    n_rows, span = len(partition.rows) // 3, partition.spans[parent]
    region, offset = divmod(span.start, n_rows)
    move.start, move.size = span.start, span.size
    move.target = offset + n_rows * (2 if region == 1 else 1)
    move.parent, move.left = parent, left


@device_function
def _store_marks(partition: Partition, task: int, n_rows: int, shared: SharedMemory) -> None:
    """Pack a task's flags from `shared.ints` into masks, and count those that are set."""
    thread = cuda.threadIdx.x
    mask = 0
    cuda.syncthreads()
    for step in range(_MASK_BITS):
        bit = (thread + step) % _MASK_BITS  # each thread of a warp reads another bank
        if thread * _MASK_BITS + bit < n_rows:
            mask |= signed(shared.ints[thread * _MASK_BITS + bit]) << bit
    partition.masks[task, thread] = mask
    n_left = block_reduce(float(cuda.popc(mask)), False, shared.scratch)
    if thread == 0:
        partition.left_counts[task] = int(n_left)


@device_function
def mark_rows(
    partition: Partition, moves: RowRanges, splits: Records, bins: Ints, shared: SharedMemory
) -> None:
    """Mark the rows that their nodes' splits send left."""
    for task in range(signed(cuda.blockIdx.x), count_tasks(moves), cuda.gridDim.x):
        index, start, stop = find_rows(moves, task)
        split = splits[moves.records[index].parent]
        for i in range(start + cuda.threadIdx.x, stop, THREADS):
            shared.ints[i - start] = not row_goes_right(bins, partition.rows[i], split)
        _store_marks(partition, task, stop - start, shared)


@device_function
def move_rows(partition: Partition, moves: RowRanges, shared: SharedMemory) -> None:
    """Move the marked rows to the left children and the others to the right, and set the spans."""
    thread, ranks = cuda.threadIdx.x, shared.ints
    for task in range(signed(cuda.blockIdx.x), count_tasks(moves), cuda.gridDim.x):
        index, start, stop = find_rows(moves, task)
        move = moves.records[index]
        in_earlier_tasks = in_all_tasks = 0
        for other in range(move.first_task + thread, move.first_task + move.n_tasks, THREADS):
            in_all_tasks += partition.left_counts[other]
            in_earlier_tasks += partition.left_counts[other] if other < task else 0
        n_before = int(block_reduce(float(in_earlier_tasks), False, shared.scratch))
        n_left = int(block_reduce(float(in_all_tasks), False, shared.scratch))
        n_marked = float(cuda.popc(partition.masks[task, thread]))
        ranks[thread] = int(block_cumsum(n_marked, signed(THREADS), shared.scratch))
        cuda.syncthreads()
        for i in range(thread, stop - start, THREADS):
            from_here = partition.masks[task, i // _MASK_BITS] >> i % _MASK_BITS
            rank = n_before + ranks[i // _MASK_BITS] - cuda.popc(from_here)
            position = rank if from_here & 1 else n_left + start - move.start + i - rank
            partition.rows[move.target + position] = partition.rows[start + i]
        if thread == 0 and task == move.first_task:
            left, right = partition.spans[move.left], partition.spans[move.left + 1]
            left.start, left.size = move.target, n_left
            right.start, right.size = move.target + n_left, move.size - n_left


@Kernel
def _mark_drawn(partition: Partition, moves: RowRanges, draw: RowDraw) -> None:
    """Mark the drawn rows, and list all rows in the second region, to be moved from there."""
    shared, task = shared_memory(), signed(cuda.blockIdx.x)
    _, start, stop = find_rows(moves, task)
    for i in range(start + cuda.threadIdx.x, stop, THREADS):
        row = partition.rows[i] = i - moves.records[0].start
        number = draw.groups[row] if draw.has_groups else row
        is_drawn = uniform(draw.key, number) < row_value(draw.shares, row)
        shared.ints[i - start] = is_drawn and row_value(draw.weight, row) > 0
    _store_marks(partition, task, stop - start, shared)


@Kernel
def _move_drawn(partition: Partition, moves: RowRanges) -> None:
    move_rows(partition, moves, shared_memory())


class Partitioner:
    """Owns a `Partition`, in which up to `max_moves` nodes are split at once."""

    def __init__(self, n_rows: int, n_nodes: int, max_moves: int) -> None:
        max_tasks = n_rows // MIN_TASK_ROWS + max_moves
        self.arrays = Partition(
            rows=device.empty((3 * n_rows,), np.int32),
            spans=device.empty((n_nodes + 1,), _SPAN),  # rows that are not drawn go to node 1
            masks=device.empty((max_tasks, THREADS), np.int64),
            left_counts=device.empty((max_tasks,), np.int64),
        )
        root_move = np.zeros(1, MOVE)
        root_move["start"] = root_move["size"] = n_rows
        self._n_root_tasks, self._root_move = upload_ranges(root_move, Buffer(MOVE))
        self._host_spans = np.empty(0, _SPAN)

    @property
    def rows(self) -> DeviceArray:
        """The row numbers that `ranges` point into."""
        return self.arrays.rows

    def fill_root(self, draw: RowDraw) -> None:
        """Put the drawn rows in the root."""
        _mark_drawn.launch(self._n_root_tasks, self.arrays, self._root_move, draw)
        _move_drawn.launch(self._n_root_tasks, self.arrays, self._root_move)

    def read_spans(self, n_nodes: int) -> None:
        """Copy a finished tree's spans to the host."""
        self._host_spans = device.read(self.arrays.spans, (n_nodes,))

    def ranges(self, nodes: Ints, dtype: np.dtype) -> Records:
        """Records with `RANGE_FIELDS`, for the rows of some of the finished tree's nodes."""
        ranges = np.zeros(len(nodes), dtype)
        for name in "start", "size":
            ranges[name] = self._host_spans[name][nodes]
        return ranges
