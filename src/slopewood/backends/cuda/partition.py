"""Which sampled rows are in which node.

Row numbers fill three regions of one array. The root's stay in the first, and children's go to
whichever other their parent's are not in. One kernel marks the rows that go left, and a second
moves them. The order is kept, so reads stay local and float sums are the same in every run.
"""

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood._runtime.jit import signed
from slopewood._runtime.rng import uniform
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import row_goes_right
from slopewood.backends.cuda.device import (
    MAX_BLOCK_ROWS,
    RUN_FIELDS,
    WORD_BITS,
    Buffer,
    DeviceArray,
    Kernel,
    accumulate,
    cuda,
    find_run,
    helper,
    piece_of,
    share_out,
)
from slopewood.backends.cuda.gradients import ByRow, of_row
from slopewood.tree.growth_policy import Frontier
from slopewood.tree.split_gain import SPLIT

START, SIZE = range(2)  # of a span
MOVE = np.dtype(
    [*RUN_FIELDS, ("target", "i8"), ("left", "i8"), ("first_mask", "i8"), ("split", SPLIT)],
    align=True,
)
_MAX_MASKS = MAX_BLOCK_ROWS // WORD_BITS


@helper
def _keep_marks(marks: Array, size: int, first_mask: int, masks: Ints, counts: Ints) -> None:
    """Turn a block's marks into masks of a bit for each row, and count them."""
    count = cuda.shared.array(1, np.int32)
    if cuda.threadIdx.x == 0:
        count[0] = 0
    cuda.syncthreads()
    for word in range(cuda.threadIdx.x, -(-size // WORD_BITS), cuda.blockDim.x):
        mask = 0
        for bit in range(min(WORD_BITS, size - word * WORD_BITS)):
            mask |= signed(marks[word * WORD_BITS + bit]) << bit
        masks[first_mask + word] = mask
        cuda.atomic.add(count, 0, cuda.popc(mask))
    cuda.syncthreads()
    if cuda.threadIdx.x == 0:
        counts[cuda.blockIdx.x] = count[0]


@Kernel
def _mark_sampled(
    weight: ByRow,
    shares: ByRow,
    groups: Ints,
    has_groups: bool,
    key: int,
    block_rows: int,
    rows: Array,
    masks: Ints,
    counts: Ints,
) -> None:
    """Also list all rows in the second region, to be moved from there."""
    marks = cuda.shared.array(MAX_BLOCK_ROWS, np.uint8)
    n_rows = len(rows) // 3
    start, stop = piece_of(0, n_rows, cuda.blockIdx.x, block_rows)
    for row in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        rows[n_rows + row] = row
        is_drawn = uniform(key, groups[row] if has_groups else row) < of_row(shares, row)
        marks[row - start] = is_drawn and of_row(weight, row) > 0
    _keep_marks(marks, stop - start, start // WORD_BITS, masks, counts)


@Kernel
def _mark_left(
    moves: Records,
    n_moves: int,
    bins: Ints,
    block_rows: int,
    rows: Array,
    masks: Ints,
    counts: Ints,
) -> None:
    marks = cuda.shared.array(MAX_BLOCK_ROWS, np.uint8)
    move = moves[find_run(moves, n_moves, cuda.blockIdx.x)]
    start, stop = piece_of(move.start, move.size, cuda.blockIdx.x - move.first_block, block_rows)
    for i in range(start + cuda.threadIdx.x, stop, cuda.blockDim.x):
        marks[i - start] = not row_goes_right(bins, rows[i], move.split)
    first_mask = move.first_mask + (start - move.start) // WORD_BITS
    _keep_marks(marks, stop - start, first_mask, masks, counts)


@Kernel
def _move(
    moves: Records,
    n_moves: int,
    block_rows: int,
    rows: Array,
    masks: Ints,
    counts: Ints,
    spans: Ints,
) -> None:
    ranks = cuda.shared.array((2, 1, _MAX_MASKS), np.int32)
    totals = cuda.shared.array(2, np.int32)
    thread, n_threads, block = cuda.threadIdx.x, cuda.blockDim.x, cuda.blockIdx.x
    move = moves[find_run(moves, n_moves, block)]
    first, size, target, first_block = move.start, move.size, move.target, move.first_block
    start, stop = piece_of(0, size, block - first_block, block_rows)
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
    side = accumulate(ranks, 1, n_masks)
    n_before, n_left = signed(totals[0]), signed(totals[1])
    for i in range(thread, stop - start, n_threads):
        from_here = masks[first_mask + i // WORD_BITS] >> i % WORD_BITS
        rank = n_before + ranks[side, 0, i // WORD_BITS] - cuda.popc(from_here)
        place = rank if from_here & 1 else n_left + start + i - rank
        rows[target + place] = rows[first + start + i]
    if thread == 0 and block == first_block:
        spans[move.left, START], spans[move.left, SIZE] = target, n_left
        spans[move.left + 1, START], spans[move.left + 1, SIZE] = target + n_left, size - n_left


class DevicePartition:
    """`spans` say where each node's rows are in `rows`; `known` is the host's latest copy."""

    def __init__(self, bins: DeviceArray, n_rows: int, n_nodes: int) -> None:
        self._bins = bins
        self.n_rows = n_rows
        self.rows = device.empty((3 * n_rows,), np.int32)
        self.spans = device.empty((n_nodes + 1, 2), np.int64)
        self.known: Ints = np.empty((0, 2), np.int64)
        self._moves = Buffer(MOVE)
        self._masks = Buffer(np.int64)
        self._counts = Buffer(np.int64)

    def _prepare(self, moves: Records) -> tuple[int, DeviceArray, tuple[object, ...]]:
        n_blocks, block_rows = share_out(moves)
        n_masks = -(-moves["size"] // WORD_BITS)
        moves["first_mask"] = n_masks.cumsum() - n_masks
        marks = self._masks.room(int(n_masks.sum())), self._counts.room(n_blocks)
        return n_blocks, self._moves.put(moves), (block_rows, self.rows, *marks)

    def fill_root(
        self, weight: ByRow, shares: ByRow, groups: DeviceArray, has_groups: bool, key: int
    ) -> None:
        """Put the rows that are drawn, and have a weight, in the root."""
        moves = np.zeros(1, MOVE)
        moves["start"] = moves["size"] = self.n_rows
        n_blocks, listed, rows = self._prepare(moves)
        _mark_sampled(n_blocks, weight, shares, groups, has_groups, key, *rows)
        _move(n_blocks, listed, 1, *rows, self.spans)

    def split(self, frontier: Frontier, parents: Array) -> None:
        """Send some nodes' rows to their children."""
        moves = np.zeros(len(parents), MOVE)
        moves["start"], moves["size"] = self.known[parents].T
        region, offset = np.divmod(moves["start"], self.n_rows)
        moves["target"] = offset + self.n_rows * (1 + (region == 1))
        moves["left"] = frontier.nodes["left"][parents]
        moves["split"] = frontier.splits[parents]
        n_blocks, listed, rows = self._prepare(moves)
        _mark_left(n_blocks, listed, len(moves), self._bins, *rows)
        _move(n_blocks, listed, len(moves), *rows, self.spans)

    def fetch(self, n_nodes: int) -> Ints:
        """Bring `known` up to date; return each node's number of rows."""
        self.known = device.read(self.spans, (n_nodes, 2))
        return self.known[:, SIZE]

    def runs(self, nodes: Ints, dtype: np.dtype) -> Records:
        """Records with `RUN_FIELDS`, for some nodes' rows."""
        runs = np.zeros(len(nodes), dtype)
        runs["start"], runs["size"] = self.known[nodes].T
        return runs
