"""Building histograms in shared memory. They hold integers, so the order of the sums is free.

A block adds one tile of one task's rows into 32-bit cells, for which the GPU has native atomics,
and then adds those to the 64-bit cells of a slot in the pool. The high digits of wide values and
the row counts take further passes over the rows, called *parts*.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import inline_jit, signed
from slopewood.backends.cuda.binning import TILE
from slopewood.backends.cuda.blocks import RANGE_FIELDS, RowRanges, count_tasks, find_rows
from slopewood.backends.cuda.device import THREADS, Kernel, cuda, device_function
from slopewood.tree.quantization import CHUNK_BITS, QuantizationScale, scaled

GRAD, HESS, COUNT = range(3)  # the words of a cell
# A range of rows to sum into `slot`. Unless `parent_slot` is -1, the sums are then subtracted from
# that slot, which turns the parent's histogram into the sibling's.
JOB = np.dtype([*RANGE_FIELDS, ("slot", "i8"), ("parent_slot", "i8")], align=True)
_LOW_PART, _HIGH_PART, _COUNT_PART = range(3)
_LOW_BITS = 31 - CHUNK_BITS
_BANKS = 2 * TILE


class Layout(NamedTuple):
    """The axes of a histogram, outermost first."""

    n_outputs: int
    n_bins: int
    n_features: int
    n_words: int


class Histograms(NamedTuple):
    """The pool of histograms, and what they are built from."""

    pool: Ints  # (slots, cells)
    layout: Layout
    bins: Ints
    # (outputs, 2, rows): the low and the high digits. Each word holds a gradient above a Hessian.
    quantized: Ints
    n_parts: int


@inline_jit
def cell_of(layout: Layout, output: int, bin_: int, feature: int) -> int:
    """Where a bin's first word is in a histogram."""
    return ((output * layout.n_bins + bin_) * layout.n_features + feature) * layout.n_words


@inline_jit
def count_passes(histograms: Histograms) -> int:
    """How many times a job's rows are read."""
    return histograms.bins.shape[1] // 2 * histograms.n_parts * histograms.layout.n_outputs


@Kernel
def quantize(pairs: Floats, first_output: int, scale: QuantizationScale, quantized: Ints) -> None:
    """Round a tree's gradients and Hessians, so that no level of it needs float arithmetic."""
    row = cuda.grid(1)
    for output in range(len(quantized) if row < pairs.shape[1] else 0):
        pair = pairs[first_output + output, row]
        scaled_grad, scaled_hess = scaled(pair[0], pair[1], scale)
        grad, hess = round(scaled_grad), round(scaled_hess)
        if scale.is_wide:
            quantized[output, _HIGH_PART, row] = grad >> _LOW_BITS << 32 | hess >> _LOW_BITS
            grad, hess = grad & (1 << _LOW_BITS) - 1, hess & (1 << _LOW_BITS) - 1
        quantized[output, _LOW_PART, row] = grad << 32 | hess


@device_function
def clear_slots(pool: Ints, jobs: RowRanges) -> None:
    """Zero the slots that the jobs will sum into."""
    for index in range(jobs.n_ranges):
        slot = jobs.records[index].slot
        for cell in range(cuda.grid(1), pool.shape[1], cuda.gridsize(1)):
            pool[slot, cell] = 0


@device_function
def fill_slots(histograms: Histograms, jobs: RowRanges, rows: Ints, cells: Array) -> None:
    """Sum the jobs' rows. `cells` is shared memory."""
    layout, bins, thread = histograms.layout, histograms.bins, cuda.threadIdx.x
    word = thread // TILE & 1
    n_items = count_tasks(jobs) * count_passes(histograms)
    for item in range(signed(cuda.blockIdx.x), n_items, cuda.gridDim.x):
        # Neighbouring blocks read the same rows, and so share them in the cache.
        rest, tile = divmod(item, bins.shape[1] // 2)
        rest, part = divmod(rest, histograms.n_parts)
        task, output = divmod(rest, layout.n_outputs)
        index, start, stop = find_rows(jobs, task)
        for at in range(thread, layout.n_bins * _BANKS, THREADS):
            cells[at] = 0
        cuda.syncthreads()
        n_lanes = layout.n_features - tile * TILE
        for i in range(start + thread, stop, THREADS):
            row = rows[i]
            digits = 1 << 32 if part == _COUNT_PART else histograms.quantized[output, part, row]
            grad, hess = digits >> 32, digits & 0xFFFFFFFF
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
        histogram = histograms.pool[jobs.records[index].slot]
        for at in range(thread, layout.n_bins * _BANKS, THREADS):
            if cells[at]:
                cell = cell_of(layout, output, at // _BANKS, tile * TILE + at % _BANKS // 2)
                cuda.atomic.add(histogram, cell + first_word + at % 2, signed(cells[at]) << shift)


@device_function
def subtract_slots(pool: Ints, jobs: RowRanges) -> None:
    """Turn the parents' histograms into those of the larger children."""
    for at in range(cuda.grid(1), jobs.n_ranges * pool.shape[1], cuda.gridsize(1)):
        index, cell = divmod(at, pool.shape[1])
        job = jobs.records[index]
        if job.parent_slot >= 0:
            pool[job.parent_slot, cell] -= pool[job.slot, cell]
