"""Passes over the rows of a finished tree's leaves.

They take the leaves' sums, quantiles and moments, and add the tree's outputs to the margins.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import (
    Floats,
    Ints,
    Matrix,
    Record,
    Records,
    SparseMatrix,
    aligned_zeros,
)
from slopewood._runtime.jit import internal_jit, kernel, signed, unsigned
from slopewood._runtime.numba_hooks import with_fixed_types
from slopewood._runtime.parallel import TaskQueue, parallel, parallel_for
from slopewood._runtime.simd import fetch, lane, load, splat, store, total
from slopewood._runtime.sorting import quickselect
from slopewood.backends.cpu.partition import SAMPLED, Partition, RowIds, count_rows, gather_rows
from slopewood.predict.reference import fetch_rows, read_cell, term_output
from slopewood.tree.leaf_values import quantile_rank
from slopewood.tree.linear_leaves import (
    COUNT,
    GRAD,
    HESS,
    VECTORS,
    Moments,
    merge_leaf,
    move_to_means,
    new_moments,
)

BATCH_ROWS = 256  # so many rows' values stay in the L1 cache from one term to the next
_WIDTH = 8
# Where a batch's arrays begin in the scratch space for moments. The terms' columns come last.
_ONES, _GRAD, _HESS, _WEIGHTED, _FIRST_COLUMN = (BATCH_ROWS * i for i in range(5))
_CACHED_ROWS = 60_000  # with more rows, moments are summed in sections that fit in the cache
_MIN_SECTION_ROWS = 64  # for each node
_MAX_SUMS = 2**21


class LeafQuantiles(NamedTuple):
    """Which quantile of which residuals to find, and the scratch space for that."""

    residuals: Floats
    weight: Floats  # empty if all are equal
    level: float
    starts: Ints  # where each leaf's scratch space begins; the kernel fills this in
    scratch: Floats  # (2, rows + 1): the leaves' residuals and weights


class _MomentSums(NamedTuple):
    """The moments and terms of each section of the rows, and each thread's scratch space."""

    terms: Records  # (sections, terms)
    sums: Floats  # (sections, sums)
    starts: Ints  # as in `Moments`
    rows: RowIds  # (threads, BATCH_ROWS)
    scratch: Floats


@parallel_for
def _sum_block(
    block: int, thread: int, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    rows, spans = partition.rows, partition.spans[block, SAMPLED]
    # The leaves read their rows out of order, which defeats the hardware prefetcher.
    fetch(pairs, 2 * partition.block_starts[block], 2 * partition.block_starts[block + 1])
    for index in range(len(nodes)):
        start = signed(spans[index, 0])
        stop = signed(spans[index, 0 if nodes[index].left else 1])
        even = odd = splat(0.0, 2)  # two sums, so that an addition need not wait for the last
        for i in range(start, stop - 1, 2):
            even += load(pairs, 2 * rows[unsigned(i)], 2)
            odd += load(pairs, 2 * rows[unsigned(i + 1)], 2)
        if (stop - start) & 1:
            even += load(pairs, 2 * rows[stop - 1], 2)
        store(sums, 2 * (block * len(nodes) + index), even + odd)


@kernel
def sum_leaves(
    queue: TaskQueue, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    """Set each leaf's sums, adding up the blocks in order."""
    _sum_block(queue, partition.n_train_blocks, (partition, nodes, pairs, sums))
    size = 2 * len(nodes)
    for block in range(1, partition.n_train_blocks):
        more = sums[block * size :]
        for i in range(size):
            sums[i] += more[i]
    for index in range(len(nodes)):
        if not nodes[index].left:
            nodes[index].grad_sum, nodes[index].hess_sum = sums[2 * index], sums[2 * index + 1]


@parallel_for
def _leaf_quantile(
    index: int, thread: int, partition: Partition, nodes: Records, quantiles: LeafQuantiles
) -> None:
    residuals, weight, start = quantiles.residuals, quantiles.weight, quantiles.starts[index]
    values, weights, size = quantiles.scratch[0, start:], quantiles.scratch[1, start:], 0
    for block in range(0 if nodes[index].left else partition.n_train_blocks):
        for subset in range(2):
            spans = partition.spans[block, subset]
            for row in partition.rows[spans[index, 0] : spans[index, 1]]:
                values[unsigned(size)] = residuals[row]
                if len(weight):
                    weights[unsigned(size)] = weight[row]
                size += weight[row] > 0 if len(weight) else 1
    total_weight, are_equal = 0.0, True
    for i in range(size if len(weight) else 0):
        total_weight += weights[i]
        are_equal = are_equal and weights[i] == weights[0]
    if size:
        rank = quantile_rank(quantiles.level, size, total_weight, are_equal)
        lower = np.floor(rank) if are_equal else rank
        low, high = quickselect(values[:size], weights[: 0 if are_equal else size], lower)
        nodes[index].value = low + (rank - lower) * (high - low)


@kernel
def set_quantiles(
    queue: TaskQueue, partition: Partition, nodes: Records, quantiles: LeafQuantiles
) -> None:
    """Set each leaf's value to a quantile of all its training rows, sampled or not."""
    starts = quantiles.starts
    for index in range(len(nodes)):
        starts[index + 1] = starts[index]
        for block in range(0 if nodes[index].left else partition.n_train_blocks):
            for subset in range(2):
                spans = partition.spans[block, subset]
                starts[index + 1] += spans[index, 1] - spans[index, 0]
    _leaf_quantile(queue, len(nodes), (partition, nodes, quantiles))


@internal_jit
def _add_linear(
    leaf: Record,
    terms: Records,
    raw: Matrix | SparseMatrix,
    rows: RowIds,
    first_row: int,
    totals: Floats,
    margin: Floats,
) -> None:
    """Add `leaf_output` to some margins. Going term by term lets the rows' cache misses overlap."""
    for i in range(len(rows)):
        totals[i] = leaf.intercept
    for term in terms[leaf.first : leaf.first + leaf.size]:
        column, low, high, centre, slope = term.column, term.low, term.high, term.centre, term.slope
        for i in range(len(rows)):
            value = read_cell(raw, signed(rows[i]) - first_row, column)
            totals[i] += term_output(value, low, high, centre, slope)
    constant = leaf.value
    for i in range(len(rows)):
        margin[unsigned(rows[i])] += totals[i] if abs(totals[i]) < np.inf else constant


@parallel
def add_leaves(
    block: int,
    thread: int,
    first_block: int,
    partition: Partition,
    nodes: Records,
    terms: Records,
    raw: Matrix | SparseMatrix | None,
    margin: Floats,
    scratch: Floats,
) -> None:
    """Add a tree's outputs to the margins of block `first_block + block`.

    `raw` is the table that begins at `first_block`, or None if all leaves are constant.
    """
    first_row = partition.block_starts[first_block]
    rows, starts = partition.rows, partition.block_starts[first_block + block :]
    fetch(margin, starts[0], starts[1])
    if raw is not None:
        fetch_rows(raw, starts[0] - first_row, starts[1] - first_row)
    for subset in range(2):
        spans = partition.spans[first_block + block, subset]
        for index in range(len(nodes)):
            leaf = nodes[index]
            value = leaf.value
            start = signed(spans[index, 0])
            stop = signed(spans[index, 0 if leaf.left else 1])
            if raw is not None:
                while leaf.size and start < stop:
                    batch = rows[start : min(start + BATCH_ROWS, stop)]
                    _add_linear(leaf, terms, raw, batch, first_row, scratch[thread], margin)
                    start += BATCH_ROWS
            for i in range(start, stop):
                margin[unsigned(rows[unsigned(i)])] += value


@internal_jit
def _dot(scratch: Floats, left: int, right: int, size: int) -> float:
    even = odd = splat(0.0, _WIDTH)
    for i in range(0, size, 2 * _WIDTH):
        even += load(scratch, left + i, _WIDTH) * load(scratch, right + i, _WIDTH)
        odd += load(scratch, left + i + _WIDTH, _WIDTH) * load(scratch, right + i + _WIDTH, _WIDTH)
    return total(even + odd)


@internal_jit
def _copy_batch(
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    rows: RowIds,
    n_rows: int,
    terms: Records,
    scratch: Floats,
) -> int:
    """Copy the rows that have a finite value for every term to `scratch`, and count them."""
    for i in range(n_rows):
        pair = load(pairs, 2 * signed(rows[i]), 2)
        scratch[unsigned(_GRAD + i)], scratch[unsigned(_HESS + i)] = lane(pair, 0), lane(pair, 1)
    n_not_finite = 0
    for j in range(len(terms)):  # going term by term lets the rows' cache misses overlap
        column, values = terms[j].column, scratch[_FIRST_COLUMN + j * BATCH_ROWS :]
        for i in range(n_rows):
            values[i] = read_cell(raw, signed(rows[i]), column)
        for i in range(n_rows):
            n_not_finite += not abs(values[i]) < np.inf
    n_kept = 0 if n_not_finite else n_rows
    for i in range(n_kept, n_rows):
        is_finite = True
        for at in range(_GRAD, _FIRST_COLUMN + len(terms) * BATCH_ROWS, BATCH_ROWS):
            value = scratch[unsigned(at + n_kept)] = scratch[unsigned(at + i)]
            is_finite &= (abs(value) < np.inf) | (at < _FIRST_COLUMN)
        n_kept += is_finite
    return n_kept


@internal_jit
def _add_batch(scratch: Floats, n_rows: int, terms: Records, sums: Floats, at: int) -> None:
    """Add the copied rows' moments about each term's `centre`, and hess * d to its `slope`."""
    size, padded = len(terms), -(-n_rows // (2 * _WIDTH)) * 2 * _WIDTH
    for i in range(padded):
        scratch[_ONES + i] = 1.0
    for i in range(n_rows, padded):
        scratch[_GRAD + i] = scratch[_HESS + i] = 0.0
    for j in range(size):
        term, column = terms[j], _FIRST_COLUMN + j * BATCH_ROWS
        if sums[at + COUNT] == 0:
            # Centring on one of the values avoids cancellation in a column far from zero.
            term.centre = term.low = term.high = scratch[column]
        for i in range(n_rows, padded):
            scratch[column + i] = term.centre
        low, high = splat(term.low, _WIDTH), splat(term.high, _WIDTH)
        for i in range(column, column + padded, _WIDTH):
            values = load(scratch, i, _WIDTH)
            low, high = min(low, values), max(high, values)
            store(scratch, i, values - term.centre)
        for i in range(_WIDTH):
            term.low, term.high = min(term.low, lane(low, i)), max(term.high, lane(high, i))
    sums[at + COUNT] += n_rows
    sums[at + GRAD] += _dot(scratch, signed(_GRAD), signed(_ONES), padded)
    sums[at + HESS] += _dot(scratch, signed(_HESS), signed(_ONES), padded)
    for j in range(size):
        column, matrix_row = _FIRST_COLUMN + j * BATCH_ROWS, at + VECTORS + size * (j + 1)
        for i in range(0, padded, _WIDTH):
            weighted = load(scratch, _HESS + i, _WIDTH) * load(scratch, column + i, _WIDTH)
            store(scratch, _WEIGHTED + i, weighted)
        terms[j].slope += _dot(scratch, signed(_HESS), column, padded)
        sums[at + VECTORS + j] += _dot(scratch, signed(_GRAD), column, padded)
        for k in range(j + 1):
            sums[matrix_row + k] += _dot(
                scratch, signed(_WEIGHTED), _FIRST_COLUMN + k * BATCH_ROWS, padded
            )


@parallel_for
def _sum_section(
    task: int,
    thread: int,
    all_blocks: Partition,
    nodes: Records,
    listed: Records,
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    moments: _MomentSums,
) -> None:
    """Sum one leaf's moments over one section of the blocks, and find its terms' ranges."""
    section, index = divmod(task, len(nodes))
    n_blocks = all_blocks.n_train_blocks // len(moments.sums)
    first = section * n_blocks
    block_starts, spans = all_blocks.block_starts[first:], all_blocks.spans[first:]
    partition = Partition(all_blocks.rows, block_starts, spans, all_blocks.spare, n_blocks)
    if index == 0 and len(moments.sums) > 1:
        start, stop = block_starts[0], block_starts[n_blocks]
        fetch_rows(raw, start, stop)
        fetch(pairs, 2 * start, 2 * stop)
    leaf = nodes[index]
    if leaf.left:
        return
    rows, scratch = moments.rows[thread], moments.scratch[thread]
    sums, at = moments.sums[section], moments.starts[index]
    terms = moments.terms[section, leaf.first : leaf.first + leaf.size]
    for j in range(leaf.size):
        terms[j] = listed[leaf.first + j]
    for i in range(at, at + VECTORS + leaf.size * (leaf.size + 1)):
        sums[i] = 0.0
    size = count_rows(partition, index) if leaf.size else 0
    cursor = signed(0), signed(0)
    for done in range(0, size, BATCH_ROWS):
        n_rows = min(BATCH_ROWS, size - done)
        cursor = gather_rows(partition, index, cursor, n_rows, rows)
        n_kept = _copy_batch(raw, pairs, rows, n_rows, terms, scratch)
        if n_kept:
            _add_batch(scratch, n_kept, terms, sums, at)
    move_to_means(terms, sums, at)


@parallel_for
def _merge_sections(
    index: int, thread: int, nodes: Records, terms: Records, sums: Floats, moments: _MomentSums
) -> None:
    for section in range(len(moments.sums)):
        more_terms, more = moments.terms[section], moments.sums[section]
        merge_leaf(nodes[index], moments.starts[index], terms, sums, more_terms, more)


@kernel
def _sum_moments(
    queue: TaskQueue,
    partition: Partition,
    nodes: Records,
    terms: Records,
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    sums: Floats,
    moments: _MomentSums,
) -> None:
    n_sections = len(moments.sums)
    _sum_section(queue, n_sections * len(nodes), (partition, nodes, terms, raw, pairs, moments))
    if n_sections > 1:  # a single section's sums are `sums` themselves
        _merge_sections(queue, len(nodes), (nodes, terms, sums, moments))


class MomentSummer:
    """Sums the moments for linear leaves, and keeps its scratch space from tree to tree."""

    def __init__(self, n_threads: int) -> None:
        self._kernel = with_fixed_types(_sum_moments)
        self._rows = np.empty((n_threads, BATCH_ROWS), np.uint32)
        self._scratch, self._sums = np.empty((n_threads, 0)), np.empty(0)

    def sum(
        self,
        queue: TaskQueue,
        partition: Partition,
        nodes: Records,
        terms: Records,
        raw: Matrix | SparseMatrix,
        pairs: Floats,
    ) -> Moments:
        """Every leaf's moments. This also sets the terms' centres and ranges."""
        moments = new_moments(nodes)
        if (size := _FIRST_COLUMN + BATCH_ROWS * moments.max_terms) > self._scratch.shape[1]:
            self._scratch = aligned_zeros((len(self._rows), size), np.float64)
        n_rows, section_terms, sums = len(pairs) // 2, terms[None], moments.sums[None]
        n_sections = 1
        if n_rows > _CACHED_ROWS:
            limit = max(min(n_rows // (_MIN_SECTION_ROWS * len(nodes)), _MAX_SUMS // sums.size), 1)
            n_sections = min(partition.n_train_blocks, 1 << limit.bit_length() - 1)
            self._sums = self._sums if len(self._sums) else np.empty(_MAX_SUMS)
        if n_sections > 1:
            sums = self._sums[: n_sections * sums.size].reshape(n_sections, -1)
            section_terms = np.empty((n_sections, len(terms)), terms.dtype)
        by_section = _MomentSums(section_terms, sums, moments.starts, self._rows, self._scratch)
        self._kernel(queue, partition, nodes, terms, raw, pairs, moments.sums, by_section)
        return moments
