"""Building histograms in shared memory. They hold integers, so the order of the sums is free.

A block adds one tile of up to `MAX_BLOCK_ROWS` rows into 32-bit cells, for which the GPU has native
atomics, and then adds those to 64-bit cells in a staging area. The high digits of wide values and
the row counts take further blocks, called *parts*. A second kernel moves the sums to their slot in
the pool, gets the sibling's by subtraction, and clears the staging area.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records
from slopewood._runtime.jit import inline_jit
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import MAX_BINS, TILE
from slopewood.backends.cuda.device import (
    RANGE_FIELDS,
    Buffer,
    DeviceArray,
    Kernel,
    RowRanges,
    assign_blocks,
    block_bounds,
    cuda,
    find_range,
)
from slopewood.backends.cuda.partition import SIZE, START, DevicePartition
from slopewood.tree.quantization import CHUNK_BITS, QuantizationScale, scaled

GRAD, HESS, COUNT = range(3)  # the words of a cell
_LOW_PART, _HIGH_PART, _COUNT_PART = range(3)
_LOW_BITS = 31 - CHUNK_BITS
_BANKS = 2 * TILE
_SHARED_CELLS = MAX_BINS * _BANKS  # 32 KiB; a block may declare 48
# If a job has a sibling, then `slot` holds their parent's histogram, and `size` is an upper bound
# on the rows of the smaller of the two.
JOB = np.dtype(
    [*RANGE_FIELDS, ("node", "i8"), ("slot", "i8"), ("sibling", "i8"), ("sibling_slot", "i8")],
    align=True,
)


class Layout(NamedTuple):
    """The axes of a histogram, outermost first."""

    n_outputs: int
    n_bins: int
    n_features: int
    n_words: int


class TreeGradients(NamedTuple):
    """The gradients that a tree learns from, and the scale at which they are rounded."""

    pairs: Floats
    first_output: int
    scale: QuantizationScale


@inline_jit
def cell_of(layout: Layout, output: int, bin_: int, feature: int) -> int:
    """Where a bin's first word is in a histogram."""
    return ((output * layout.n_bins + bin_) * layout.n_features + feature) * layout.n_words


@inline_jit
def _smaller(job: Record, spans: Ints) -> int:
    is_sibling = job.sibling >= 0 and spans[job.sibling, SIZE] < spans[job.node, SIZE]
    return job.sibling if is_sibling else job.node


@inline_jit
def _digits(grad: float, hess: float, scale: QuantizationScale, part: int) -> tuple[int, int]:
    if part == _COUNT_PART:
        return 1, 0
    grad, hess = scaled(grad, hess, scale)
    int_grad, int_hess = round(grad), round(hess)
    if part == _HIGH_PART:
        return int_grad >> _LOW_BITS, int_hess >> _LOW_BITS
    mask = (1 << _LOW_BITS) - 1 if scale.is_wide else -1
    return int_grad & mask, int_hess & mask


@Kernel
def _fill(
    jobs: RowRanges,
    n_parts: int,
    spans: Ints,
    rows: Array,
    bins: Ints,
    gradients: TreeGradients,
    layout: Layout,
    staged: Ints,
) -> None:
    cells = cuda.shared.array(_SHARED_CELLS, np.int32)
    thread, n_threads = cuda.threadIdx.x, cuda.blockDim.x
    # Neighbouring blocks read the same rows, and so share them in the cache.
    rest, tile = divmod(cuda.blockIdx.x, bins.shape[1] // 2)
    rest, part = divmod(rest, n_parts)
    block, output = divmod(rest, layout.n_outputs)
    index = find_range(jobs, block)
    node = _smaller(jobs.records[index], spans)
    rank = block - jobs.records[index].first_block
    start, stop = block_bounds(spans[node, START], spans[node, SIZE], rank, jobs.block_rows)
    if start >= stop:
        return
    for at in range(thread, layout.n_bins * _BANKS, n_threads):
        cells[at] = 0
    cuda.syncthreads()
    n_lanes = layout.n_features - tile * TILE
    word = thread // TILE & 1
    pairs = gradients.pairs[gradients.first_output + output]
    for i in range(start + thread, stop, n_threads):
        row = rows[i]
        grad, hess = _digits(pairs[row, 0], pairs[row, 1], gradients.scale, part)
        first, second = (hess, grad) if word else (grad, hess)
        low, high = bins[row, 2 * tile], bins[row, 2 * tile + 1]
        # Each thread of a warp starts at another feature or word, which avoids bank conflicts.
        for step in range(TILE):
            lane = (thread + step) & (TILE - 1)
            if lane < n_lanes:
                at = ((high if lane & 8 else low) >> 8 * (lane & 7) & 255) * _BANKS + 2 * lane
                cuda.atomic.add(cells, at + word, first)
                cuda.atomic.add(cells, at + 1 - word, second)
    cuda.syncthreads()
    shift = _LOW_BITS if part == _HIGH_PART else 0
    first_word = COUNT if part == _COUNT_PART else 0
    for at in range(thread, layout.n_bins * _BANKS, n_threads):
        if cells[at]:
            cell = cell_of(layout, output, at // _BANKS, tile * TILE + at % _BANKS // 2)
            cuda.atomic.add(staged[index], cell + first_word + at % 2, np.int64(cells[at]) << shift)


@Kernel
def _store(jobs: RowRanges, spans: Ints, staged: Ints, pool: Ints) -> None:
    index, cell = divmod(cuda.grid(1), staged.shape[1])
    if index < jobs.n_ranges:
        job = jobs.records[index]
        value = staged[index, cell]
        staged[index, cell] = 0
        if job.sibling >= 0:
            other = pool[job.slot, cell] - value
            value, other = (value, other) if _smaller(job, spans) == job.node else (other, value)
            pool[job.sibling_slot, cell] = other
        pool[job.slot, cell] = value


@Kernel
def _clear(staged: Ints) -> None:
    index, cell = divmod(cuda.grid(1), staged.shape[1])
    if index < len(staged):
        staged[index, cell] = 0


class Histograms:
    """A pool of slots. Up to `max_jobs` of them are filled at once."""

    def __init__(self, layout: Layout, bins: DeviceArray, n_slots: int, max_jobs: int) -> None:
        self.layout = layout
        self.max_jobs = max_jobs
        self._bins = bins
        self._size = int(np.prod(layout))
        device.require_memory(8 * self._size * (n_slots + max_jobs), "a tree's histograms")
        self.pool = device.empty((n_slots, self._size), np.int64)
        self._staged = device.empty((max_jobs, self._size), np.int64)
        self._jobs = Buffer(JOB)
        _clear.each(max_jobs * self._size, self._staged)

    def fill(self, jobs: Records, partition: DevicePartition, gradients: TreeGradients) -> None:
        """Build the jobs' histograms."""
        layout, bins, staged, spans = self.layout, self._bins, self._staged, partition.spans
        n_parts = layout.n_words if gradients.scale.is_wide else 1
        n_passes = bins.shape[1] // 2 * n_parts * layout.n_outputs
        n_blocks, ranges = assign_blocks(jobs, self._jobs, n_passes)
        n_blocks *= n_passes
        _fill(n_blocks, ranges, n_parts, spans, partition.rows, bins, gradients, layout, staged)
        _store.each(len(jobs) * self._size, ranges, spans, staged, self.pool)
