"""Partitioning: which rows are in which node.

Rows never leave their *block*, a fixed range of row numbers. Threads therefore partition blocks
independently and in cache, and float sums taken block by block do not depend on the thread count.
Rows that a tree does not learn from (not sampled, of zero weight, or held out) are routed too.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records, SparseMatrix
from slopewood._runtime.jit import by_first_argument, inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import parallel, parallel_for
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import (
    count,
    load,
    local_ints,
    prefetch_for_write,
    separate,
    store,
    vector,
)
from slopewood.backends.cpu.binning import (
    PANEL,
    Bins,
    DenseBins,
    PanelBins,
    SkewedBins,
    SparseBins,
    panel_stride,
)
from slopewood.backends.cpu.gradients import Quantized, quantize_rows
from slopewood.predict.reference import goes_right, read_cell
from slopewood.tree.growth_policy import N_BATCH, Frontier
from slopewood.tree.split_policy import category_goes_right, number_goes_right

RowIds = NDArray[np.uint32]
SAMPLED, OTHERS = 0, 1
_BLOCK_ROWS = 16384  # a block's gradients, margins and row numbers fit in the L2 cache
_MIN_BLOCK_ROWS = 1000
_MAX_SPANS = 2**22
_N_WORDS = 16  # of a bit set of category codes
_LAST_BIT = 64 * _N_WORDS - 1
_PREFETCH_ROWS = 512  # how far ahead of the rows being moved to prefetch


class Partition(NamedTuple):
    """Row numbers, ordered by block, then sampled before others, then by node."""

    rows: RowIds
    block_starts: Ints
    spans: NDArray[np.uint32]  # (blocks, sampled or others, nodes, start and stop) within `rows`
    spare: RowIds  # (threads, rows of a block), scratch space
    n_train_blocks: int


def new_partition(table_sizes: Sequence[int], n_nodes: int, n_threads: int) -> Partition:
    """Divide tables into blocks. The training table's blocks depend only on it and on `n_nodes`."""
    n_train, n_blocks = table_sizes[0], 1
    wanted = max(-(-n_train // _BLOCK_ROWS), min(n_train // (2 * _MIN_BLOCK_ROWS) + 1, 16))
    while n_blocks < wanted and n_blocks * n_nodes <= _MAX_SPANS:
        n_blocks *= 2
    starts = [block * n_train // n_blocks for block in range(n_blocks)]
    n_rows = n_train
    for size in table_sizes[1:]:
        starts += range(n_rows, n_rows + size, max(n_train // n_blocks, _BLOCK_ROWS))
        n_rows += size
    block_starts = np.array([*starts, n_rows], np.int64)
    spans = np.zeros((len(starts), 2, n_nodes, 2), np.uint32)
    spare = np.zeros((n_threads, np.diff(block_starts).max() + 32), np.uint32)
    return Partition(np.empty(n_rows, np.uint32), block_starts, spans, spare, n_blocks)


@internal_jit
def _append(rows: RowIds, at: int, spare: RowIds, n_spare: int) -> None:
    for i in range(n_spare):
        rows[unsigned(at + i)] = spare[unsigned(i)]


@parallel
def fill_root(
    block: int,
    thread: int,
    partition: Partition,
    pairs: Floats,
    quantized: Quantized,
    weight: Floats,
    share: float,
    key: int,
) -> None:
    """Quantize a block's rows and put them in the root. `weight` is empty if all are equal."""
    rows, spare = partition.rows, partition.spare[thread]
    start, stop = partition.block_starts[block], partition.block_starts[block + 1]
    middle, n_others = start, signed(0)
    if block < partition.n_train_blocks:
        quantize_rows(pairs, start, stop, quantized)
    if block >= partition.n_train_blocks or (share == 1 and len(weight) == 0):
        for first in range(start, stop, 64):
            for line in range(first, first + 64, 16):
                prefetch_for_write(rows, line + 2 * _PREFETCH_ROWS)
            for row in range(first, min(first + 64, stop)):
                rows[unsigned(row)] = row
        middle = stop if block < partition.n_train_blocks else start
    else:
        for row in range(start, stop):
            is_sampled = uniform(key, row) < share
            if len(weight):
                is_sampled &= weight[unsigned(row)] > 0
            rows[unsigned(middle)] = spare[unsigned(n_others)] = row
            middle += is_sampled
            n_others += 1 - is_sampled
        _append(rows, middle, spare, n_others)
    spans = partition.spans
    spans[block, SAMPLED, 0, 0], spans[block, SAMPLED, 0, 1] = start, middle
    spans[block, OTHERS, 0, 0], spans[block, OTHERS, 0, 1] = middle, stop


def _dense_column(
    bins: DenseBins, feature: int, start: int, stop: int, scratch: Array
) -> tuple[Array, int]:
    return bins.columns[feature], signed(0)


def _panel_column(
    bins: PanelBins, feature: int, start: int, stop: int, scratch: Array
) -> tuple[Array, int]:
    panel = feature // PANEL
    first = panel * PANEL * bins.n_rows + feature % PANEL
    stride = panel_stride(bins.width, panel)
    return bins.panels[first::stride], signed(0)


def _sparse_column(
    bins: SparseBins, feature: int, start: int, stop: int, scratch: Array
) -> tuple[Array, int]:
    zero_bin = bins.zero_bins[feature]
    for i in range(stop - start):
        scratch[i] = zero_bin
    low, end = bins.feature_starts[feature], bins.feature_starts[feature + 1]
    high = end
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if bins.rows[middle] < start else (low, middle)
    while low < end and bins.rows[low] < stop:
        scratch[bins.rows[low] - start] = bins.bins[low]
        low += 1
    return scratch, start


# Gives a feature's bins for a range of rows, and the number of the row that the array begins with.
_column = by_first_argument(
    {
        DenseBins: _dense_column,
        SkewedBins: _dense_column,
        PanelBins: _panel_column,
        SparseBins: _sparse_column,
    }
)


@inline_jit
def _four_bins(column: Array, origin: int, rows: RowIds, i: int) -> tuple[int, ...]:
    return (
        column[unsigned(rows[unsigned(i)] - origin)],
        column[unsigned(rows[unsigned(i + 1)] - origin)],
        column[unsigned(rows[unsigned(i + 2)] - origin)],
        column[unsigned(rows[unsigned(i + 3)] - origin)],
    )


@internal_jit
def _partition_rows(
    column: Array, origin: int, split: Record, rows: RowIds, start: int, stop: int, spare: RowIds
) -> int:
    """Move the rows that go left to the front, in order, and return where the others begin."""
    threshold, missing_left = split.bin_threshold, split.missing_left
    is_categorical = split.is_categorical
    tail, n_right = start if is_categorical else stop - ((stop - start) & 7), 0
    # Storing on both sides avoids a branch the CPU cannot predict.
    for i in range(start, tail, 8):
        prefetch_for_write(rows, i + _PREFETCH_ROWS)
        bins = vector(_four_bins(column, origin, rows, i) + _four_bins(column, origin, rows, i + 4))
        is_right = number_goes_right(bins, threshold, missing_left)
        left, right = separate(load(rows, i, 8), is_right)
        store(rows, i - n_right, left)
        store(spare, n_right, right)
        n_right += count(is_right)
    for i in range(tail, stop):
        row = rows[unsigned(i - n_right)] = spare[unsigned(n_right)] = rows[unsigned(i)]
        bin_ = column[unsigned(row - origin)]
        if is_categorical:
            n_right += category_goes_right(bin_, split)
        else:
            n_right += number_goes_right(bin_, threshold, missing_left)
    _append(rows, stop - n_right, spare, n_right)
    return stop - n_right


@parallel_for
def split_batch(
    block: int,
    thread: int,
    partition: Partition,
    bins: Bins,
    frontier: Frontier,
    scratch: Array,
    n_left: Array,
) -> None:
    """Send one block's rows of each node in the batch to its children.

    The thread's row of `n_left` counts the sampled rows that go left, for each node in the batch.
    """
    first, last = partition.block_starts[block], partition.block_starts[block + 1]
    for i in range(frontier.sizes[N_BATCH]):
        node = frontier.batch[i]
        split, left = frontier.splits[node], frontier.nodes[node].left
        column, origin = _column(bins, split.feature, first, last, scratch[thread])
        for subset in range(2):
            spans = partition.spans[block, subset]
            start, stop = signed(spans[node, 0]), signed(spans[node, 1])
            spare = partition.spare[thread]
            middle = _partition_rows(column, origin, split, partition.rows, start, stop, spare)
            spans[left, 0], spans[left, 1] = start, middle
            spans[left + 1, 0], spans[left + 1, 1] = middle, stop
            if subset == SAMPLED:
                n_left[thread, i] += middle - start


@parallel
def follow_tree(
    block: int,
    thread: int,
    partition: Partition,
    nodes: Records,
    categories: NDArray[np.int32],
    raw: Matrix | SparseMatrix,
) -> None:
    """Send one block's rows from the root down a finished tree, by their raw values."""
    rows, spare, bits = partition.rows, partition.spare[thread], local_ints(_N_WORDS)
    for subset in range(2):
        spans = partition.spans[block, subset]
        for index in range(len(nodes)):
            node, n_right = nodes[index], signed(0)
            start, stop = signed(spans[index, 0]), signed(spans[index, 1])
            if node.left:
                column, codes = node.column, categories[node.first : node.first + node.size]
                # Testing a bit is several times as fast as searching the codes.
                has_bits = len(codes) > 0 and codes[-1] < _LAST_BIT
                for word in range(len(bits) * has_bits):
                    bits[word] = 0
                for code in codes[: len(codes) * has_bits]:
                    bits[code >> 6] |= 1 << (code & 63)
                for i in range(start, stop):
                    row = rows[unsigned(i)]
                    value = read_cell(raw, signed(row), column)
                    if has_bits and value >= 0:
                        bit = int(min(value, _LAST_BIT))
                        is_right = bits[unsigned(bit >> 6)] >> (bit & 63) & 1 > 0
                    else:
                        is_right = goes_right(node, categories, 0, value)
                    rows[unsigned(i - n_right)] = spare[unsigned(n_right)] = row
                    n_right += is_right
                _append(rows, stop - n_right, spare, n_right)
                spans[node.left, 0], spans[node.left, 1] = start, stop - n_right
                spans[node.left + 1, 0], spans[node.left + 1, 1] = stop - n_right, stop


@internal_jit
def count_rows(partition: Partition, node: int) -> int:
    """How many of this process's sampled rows are in a node."""
    n_rows = 0
    for block in range(partition.n_train_blocks):
        n_rows += (
            partition.spans[block, SAMPLED, node, 1] - partition.spans[block, SAMPLED, node, 0]
        )
    return n_rows


@internal_jit
def gather_rows(
    partition: Partition, node: int, cursor: tuple[int, int], size: int, out: RowIds
) -> tuple[int, int]:
    """Copy `size` of a node's sampled rows to `out`, and return the cursor for the next call.

    A cursor is a block, and the number of the node's rows to skip from the start of that block.
    """
    rows, (block, skip), n_out = partition.rows, cursor, 0
    while n_out < size:
        start = partition.spans[block, SAMPLED, node, 0] + skip
        n_left = partition.spans[block, SAMPLED, node, 1] - start
        taken = max(min(n_left, size - n_out), 0)
        for i in range(taken):
            out[unsigned(n_out + i)] = rows[unsigned(start + i)]
        n_out += taken
        block, skip = (block, skip + taken) if taken < n_left else (block + 1, taken - n_left)
    return block, skip
