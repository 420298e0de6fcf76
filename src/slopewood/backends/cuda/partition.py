"""Partitioning: which sampled rows are in which node.

Row numbers fill three regions of one array. The root's rows stay in the first. A node's children go
to whichever of the other two the node is not in. One kernel marks the rows that go left, and a
second moves them. Rows keep their order, so reads stay local and float sums are reproducible.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood._runtime.jit import signed
from slopewood._runtime.rng import uniform
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import row_goes_right
from slopewood.backends.cuda.device import (
    MAX_BLOCK_ROWS,
    RANGE_FIELDS,
    WORD_BITS,
    Buffer,
    DeviceArray,
    Kernel,
    RowRanges,
    assign_blocks,
    block_bounds,
    block_cumsum,
    cuda,
    device_function,
    find_range,
    find_rows,
)
from slopewood.backends.cuda.gradients import RowValues, of_row
from slopewood.tree.growth_policy import Frontier
from slopewood.tree.split_gain import SPLIT

START, SIZE = range(2)  # of a span
_MOVE = np.dtype(
    [*RANGE_FIELDS, ("target", "i8"), ("left", "i8"), ("first_mask", "i8"), ("split", SPLIT)],
    align=True,
)
_MAX_MASKS = MAX_BLOCK_ROWS // WORD_BITS


class RowDraw(NamedTuple):
    """`RowSampling` on the device. Rows of zero weight are never drawn."""

    weight: RowValues
    shares: RowValues
    groups: Ints
    has_groups: bool
    key: int


class _Marks(NamedTuple):
    """Which rows go left."""

    masks: Ints  # a bit for each row
    counts: Ints  # by block


@device_function
def _store_marks(goes_left: Array, size: int, first_mask: int, marks: _Marks) -> None:
    """Pack a block's flags into masks, and count those that are set."""
    masks, counts = marks
    count = cuda.shared.array(1, np.int32)
    if cuda.threadIdx.x == 0:
        count[0] = 0
    cuda.syncthreads()
    for word in range(cuda.threadIdx.x, -(-size // WORD_BITS), cuda.blockDim.x):
        mask = 0
        for bit in range(min(WORD_BITS, size - word * WORD_BITS)):
            mask |= signed(goes_left[word * WORD_BITS + bit]) << bit
        masks[first_mask + word] = mask
        cuda.atomic.add(count, 0, cuda.popc(mask))
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counts[cuda.blockIdx.x] = count[0]


@Kernel
def _mark_sampled(draw: RowDraw, block_rows: int, rows: Array, marks: _Marks) -> None:
    """Mark the drawn rows, and list all rows in the second region, to be moved from there."""
    goes_left = cuda.shared.array(MAX_BLOCK_ROWS, np.uint8)
    n_rows = len(rows) // 3
    start, stop = block_bounds(0, n_rows, cuda.blockIdx.x, block_rows)
    for row in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        rows[n_rows + row] = row
        number = draw.groups[row] if draw.has_groups else row
        is_drawn = uniform(draw.key, number) < of_row(draw.shares, row)
        goes_left[row - start] = is_drawn and of_row(draw.weight, row) > 0
    _store_marks(goes_left, stop - start, start // WORD_BITS, marks)


@Kernel
def _mark_left(moves: RowRanges, bins: Ints, rows: Array, marks: _Marks) -> None:
    goes_left = cuda.shared.array(MAX_BLOCK_ROWS, np.uint8)
    index, start, stop = find_rows(moves, cuda.blockIdx.x)
    move = moves.records[index]
    for i in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        goes_left[i - start] = not row_goes_right(bins, rows[i], move.split)
    first_mask = move.first_mask + (start - move.start) // WORD_BITS
    _store_marks(goes_left, stop - start, first_mask, marks)


@Kernel
def _move(moves: RowRanges, rows: Array, marks: _Marks, spans: Ints) -> None:
    (masks, counts), block_rows = marks, moves.block_rows
    ranks = cuda.shared.array((2, 1, _MAX_MASKS), np.int32)
    totals = cuda.shared.array(2, np.int32)
    thread, n_threads, block = cuda.threadIdx.x, cuda.blockDim.x, cuda.blockIdx.x
    move = moves.records[find_range(moves, block)]
    first, size, target, first_block = move.start, move.size, move.target, move.first_block
    start, stop = block_bounds(0, size, block - first_block, block_rows)
    if thread == 0:
        totals[0] = totals[1] = 0
    cuda.syncthreads()
    n_before = n_left = 0
    for other in range(first_block + thread, first_block + -(-size // block_rows), n_threads):
        n_left += counts[other]
        n_before += counts[other] if other < block else 0
    if n_left:
        cuda.atomic.add(totals, 0, n_before)
        cuda.atomic.add(totals, 1, n_left)
    first_mask = move.first_mask + start // WORD_BITS
    n_masks = -(-(stop - start) // WORD_BITS)
    for word in range(thread, n_masks, n_threads):
        ranks[0, 0, word] = cuda.popc(masks[first_mask + word])
    side = block_cumsum(ranks, 1, n_masks)
    n_before, n_left = signed(totals[0]), signed(totals[1])
    for i in range(thread, stop - start, n_threads):
        from_here = masks[first_mask + i // WORD_BITS] >> i % WORD_BITS
        rank = n_before + ranks[side, 0, i // WORD_BITS] - cuda.popc(from_here)
        position = rank if from_here & 1 else n_left + start + i - rank
        rows[target + position] = rows[first + start + i]
    if thread == 0 and block == first_block:
        spans[move.left, START], spans[move.left, SIZE] = target, n_left
        spans[move.left + 1, START], spans[move.left + 1, SIZE] = target + n_left, size - n_left


class DevicePartition:
    """`spans` says where each node's rows are in `rows`, and `host_spans` is its latest copy."""

    def __init__(self, bins: DeviceArray, n_rows: int, n_nodes: int) -> None:
        self._bins = bins
        self.n_rows = n_rows
        self.rows = device.empty((3 * n_rows,), np.int32)
        self.spans = device.empty((n_nodes + 1, 2), np.int64)
        self.host_spans: Ints = np.empty((0, 2), np.int64)
        self._moves = Buffer(_MOVE)
        self._masks = Buffer(np.int64)
        self._counts = Buffer(np.int64)

    def _prepare(self, moves: Records) -> tuple[int, RowRanges, _Marks]:
        n_masks = -(-moves["size"] // WORD_BITS)
        moves["first_mask"] = n_masks.cumsum() - n_masks
        n_blocks, ranges = assign_blocks(moves, self._moves)
        marks = _Marks(self._masks.reserve(int(n_masks.sum())), self._counts.reserve(n_blocks))
        return n_blocks, ranges, marks

    def fill_root(self, draw: RowDraw) -> None:
        """Put the drawn rows in the root."""
        moves = np.zeros(1, _MOVE)
        moves["start"] = moves["size"] = self.n_rows
        n_blocks, ranges, marks = self._prepare(moves)
        _mark_sampled(n_blocks, draw, ranges.block_rows, self.rows, marks)
        _move(n_blocks, ranges, self.rows, marks, self.spans)

    def split(self, frontier: Frontier, parents: Array) -> None:
        """Send some nodes' rows to their children."""
        moves = np.zeros(len(parents), _MOVE)
        moves["start"], moves["size"] = self.host_spans[parents].T
        region, offset = np.divmod(moves["start"], self.n_rows)
        moves["target"] = offset + self.n_rows * (1 + (region == 1))
        moves["left"] = frontier.nodes["left"][parents]
        moves["split"] = frontier.splits[parents]
        n_blocks, ranges, marks = self._prepare(moves)
        _mark_left(n_blocks, ranges, self._bins, self.rows, marks)
        _move(n_blocks, ranges, self.rows, marks, self.spans)

    def fetch(self, n_nodes: int) -> Ints:
        """Bring `host_spans` up to date, and return each node's number of rows."""
        self.host_spans = device.read(self.spans, (n_nodes, 2))
        return self.host_spans[:, SIZE]

    def ranges(self, nodes: Ints, dtype: np.dtype) -> Records:
        """Records with `RANGE_FIELDS`, for some nodes' rows."""
        ranges = np.zeros(len(nodes), dtype)
        ranges["start"], ranges["size"] = self.host_spans[nodes].T
        return ranges
