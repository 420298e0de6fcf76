"""How rows are shared among blocks, and what a block's threads work out together.

Every thread of a block must reach these helpers, as they hold barriers. None uses a warp operation.
"""

import numpy as np

from slopewood.arrays import Array, Floats, Ints, Records
from slopewood.backends.cuda.device import cuda, helper
from slopewood.growth.rounding import CHUNK_BITS
from slopewood.jit import rule

MOST_BLOCK_ROWS = 2**CHUNK_BITS
WORD_BITS = 32
LEAST_BLOCK_ROWS = 2048  # fewer would not repay clearing and flushing a shared histogram
_WANTED_BLOCKS = 1024  # about eight for each multiprocessor of a large GPU
RUN_FIELDS = [("start", "i8"), ("size", "i8"), ("first_block", "i8")]


def rows_per_block(n_rows: int) -> int:
    """A multiple of `WORD_BITS`. It does not depend on the GPU, so float sums do not either."""
    even = n_rows // (_WANTED_BLOCKS * WORD_BITS) * WORD_BITS
    return int(min(max(even, LEAST_BLOCK_ROWS), MOST_BLOCK_ROWS))


def share_out(runs: Records, n_passes: int = 1) -> tuple[int, int]:
    """Give each run of rows its `first_block`, of one or more; return blocks and their rows."""
    block_rows = rows_per_block(int(runs["size"].sum()) * n_passes)
    counts = np.maximum(-(-runs["size"] // block_rows), 1)
    runs["first_block"] = counts.cumsum() - counts
    return int(counts.sum()), block_rows


@rule
def find_run(runs: Records, n_runs: int, block: int) -> int:
    """The run that a block works on."""
    low, high = 0, n_runs - 1
    while low < high:
        middle = (low + high + 1) >> 1
        low, high = (middle, high) if runs[middle].first_block <= block else (low, middle - 1)
    return low


@rule
def piece_of(start: int, size: int, rank: int, block_rows: int) -> tuple[int, int]:
    """Where the rows of one of a run's blocks start and stop."""
    return start + rank * block_rows, start + min((rank + 1) * block_rows, size)


@rule
def count_reached(edges: Floats, first: int, size: int, value: float) -> int:
    """How many of some sorted edges are at most a value; none if it is NaN."""
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[first + middle] <= value else (low, middle)
    return low


@helper
def fold(value: float, is_max: bool, scratch: Floats) -> float:
    """The sum or the largest of the threads' values, in a fixed order. All threads get it."""
    thread = cuda.threadIdx.x
    half = cuda.blockDim.x >> 1
    scratch[thread] = value
    cuda.syncthreads()
    while half:
        if thread < half:
            own, other = scratch[thread], scratch[thread + half]
            scratch[thread] = max(own, other) if is_max else own + other
        cuda.syncthreads()
        half >>= 1
    result = scratch[0]
    cuda.syncthreads()
    return result


@helper
def accumulate(sums: Floats | Ints | Array, n_lines: int, size: int) -> int:
    """Take running sums along the last axis of `sums[0]`; return which half then holds them."""
    side, gap = 0, 1
    cuda.syncthreads()
    while gap < size:
        for i in range(cuda.threadIdx.x, size, cuda.blockDim.x):
            for line in range(n_lines):
                earlier = sums[side, line, i - gap] if i >= gap else 0
                sums[1 - side, line, i] = sums[side, line, i] + earlier
        cuda.syncthreads()
        side, gap = 1 - side, 2 * gap
    return side
