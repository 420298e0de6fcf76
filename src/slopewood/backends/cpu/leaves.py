"""Passes over a finished tree's leaves: their sums and quantiles, and their outputs.

The sums that linear leaves are solved from, over the grower's own partition of the rows.
"""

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
    merge_moments,
    move_to_means,
    new_moments,
)

RUN = 256  # rows whose cells stay in L1 from one term to the next


def _sum_block(
    block: int, member: int, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    rows, spans = partition.rows, partition.spans[block, SAMPLED]
    # Leaves read their rows out of order, which the hardware cannot foresee.
    fetch(pairs, 2 * partition.block_starts[block], 2 * partition.block_starts[block + 1])
    for index in range(len(nodes)):
        if not nodes[index].left:
            start, stop = signed(spans[index, 0]), signed(spans[index, 1])
            even = odd = splat(0.0, 2)  # two sums, so that an addition need not wait for the last
            for i in range(start, stop - 1, 2):
                even += load(pairs, 2 * rows[unsigned(i)], 2)
                odd += load(pairs, 2 * rows[unsigned(i + 1)], 2)
            if (stop - start) & 1:
                even += load(pairs, 2 * rows[stop - 1], 2)
            store(sums, 2 * (block * len(nodes) + index), even + odd)


_spread_sums = parallel_for(_sum_block)


@kernel
def sum_leaves(
    queue: TaskQueue, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    """Set each leaf's sums, adding up the blocks in order."""
    _spread_sums(queue, partition.n_train_blocks, (partition, nodes, pairs, sums))
    for index in range(len(nodes)):
        if not nodes[index].left:
            total = splat(0.0, 2)
            for block in range(partition.n_train_blocks):
                total += load(sums, 2 * (block * len(nodes) + index), 2)
            nodes[index].grad_sum, nodes[index].hess_sum = lane(total, 0), lane(total, 1)


def _leaf_quantile(
    index: int,
    member: int,
    partition: Partition,
    nodes: Records,
    residual: Floats,
    weight: Floats,
    level: float,
    starts: Ints,
    scratch: Floats,
) -> None:
    values, masses, size = scratch[0, starts[index] :], scratch[1, starts[index] :], 0
    for block in range(0 if nodes[index].left else partition.n_train_blocks):
        for group in range(2):
            spans = partition.spans[block, group]
            for row in partition.rows[spans[index, 0] : spans[index, 1]]:
                values[unsigned(size)] = residual[row]
                if len(weight):
                    masses[unsigned(size)] = weight[row]
                size += weight[row] > 0 if len(weight) else 1
    whole, is_even = 0.0, True
    for i in range(size if len(weight) else 0):
        whole, is_even = whole + masses[i], is_even and masses[i] == masses[0]
    if size:
        rank = quantile_rank(level, size, whole, is_even)
        whole_rank = np.floor(rank) if is_even else rank
        low, high = quickselect(values[:size], masses[: 0 if is_even else size], whole_rank)
        nodes[index].value = low + (rank - whole_rank) * (high - low)


_spread_quantiles = parallel_for(_leaf_quantile)


@kernel
def set_quantiles(
    queue: TaskQueue,
    partition: Partition,
    nodes: Records,
    residual: Floats,
    weight: Floats,
    level: float,
    starts: Ints,
    scratch: Floats,
) -> None:
    """Set each leaf's value to a quantile of all its training rows, sampled or not."""
    for index in range(len(nodes)):
        starts[index + 1] = starts[index]
        for block in range(0 if nodes[index].left else partition.n_train_blocks):
            for group in range(2):
                spans = partition.spans[block, group]
                starts[index + 1] += spans[index, 1] - spans[index, 0]
    shared = partition, nodes, residual, weight, level, starts, scratch
    _spread_quantiles(queue, len(nodes), shared)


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
    """What `leaf_output` gives, a term at a time, so that no row waits for another's cells."""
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
    member: int,
    partition: Partition,
    nodes: Records,
    terms: Records,
    raw: Matrix | SparseMatrix | None,
    first_row: int,
    first_block: int,
    margin: Floats,
    scratch: Floats,
) -> None:
    """Add a tree's outputs to a block's margins; `raw` holds the rows from `first_row` on."""
    rows, starts = partition.rows, partition.block_starts[first_block + block :]
    fetch(margin, starts[0], starts[1])
    if raw is not None:
        fetch_rows(raw, starts[0] - first_row, starts[1] - first_row)
    for group in range(2):
        spans = partition.spans[first_block + block, group]
        for index in range(len(nodes)):
            leaf = nodes[index]
            value = leaf.value
            start = signed(spans[index, 0])
            stop = signed(spans[index, 0 if leaf.left else 1])
            if raw is not None:
                while leaf.size and start < stop:
                    run = rows[start : min(start + RUN, stop)]
                    _add_linear(leaf, terms, raw, run, first_row, scratch[member], margin)
                    start += RUN
            for i in range(start, stop):
                margin[unsigned(rows[unsigned(i)])] += value


_WIDTH = 8
_CACHED_ROWS = 60_000
_MIN_RUN = 64  # rows of a stretch for each node
_MAX_SUMS = 2**21
_ONES, _GRAD, _HESS, _WEIGHTED, FIRST_COLUMN = (RUN * i for i in range(5))


@internal_jit
def _dot(scratch: Floats, left: int, right: int, size: int) -> float:
    even = odd = splat(0.0, _WIDTH)
    for i in range(0, size, 2 * _WIDTH):
        even += load(scratch, left + i, _WIDTH) * load(scratch, right + i, _WIDTH)
        odd += load(scratch, left + i + _WIDTH, _WIDTH) * load(scratch, right + i + _WIDTH, _WIDTH)
    return total(even + odd)


@internal_jit
def _copy_run(
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    rows: RowIds,
    n_rows: int,
    terms: Records,
    scratch: Floats,
) -> int:
    """Copy out the rows that have a finite value for every term; count them."""
    for i in range(n_rows):
        pair = load(pairs, 2 * signed(rows[i]), 2)
        scratch[unsigned(_GRAD + i)], scratch[unsigned(_HESS + i)] = lane(pair, 0), lane(pair, 1)
    n_spoilt = 0
    for j in range(len(terms)):  # a term at a time, so that no row waits for another's cells
        column, values = terms[j].column, scratch[FIRST_COLUMN + j * RUN :]
        for i in range(n_rows):
            values[i] = read_cell(raw, signed(rows[i]), column)
        for i in range(n_rows):
            n_spoilt += not abs(values[i]) < np.inf
    n_kept = 0 if n_spoilt else n_rows
    for i in range(n_kept, n_rows):
        is_whole = True
        for at in range(_GRAD, FIRST_COLUMN + len(terms) * RUN, RUN):
            value = scratch[unsigned(at + n_kept)] = scratch[unsigned(at + i)]
            is_whole &= (abs(value) < np.inf) | (at < FIRST_COLUMN)
        n_kept += is_whole
    return n_kept


@internal_jit
def _add_run(scratch: Floats, n_rows: int, terms: Records, sums: Floats, at: int) -> None:
    """Add the copied rows' moments about each term's `centre`. Its `slope` sums hess * d."""
    size, padded = len(terms), -(-n_rows // (2 * _WIDTH)) * 2 * _WIDTH
    for i in range(padded):
        scratch[_ONES + i] = 1.0
    for i in range(n_rows, padded):
        scratch[_GRAD + i] = scratch[_HESS + i] = 0.0
    for j in range(size):
        term, column = terms[j], FIRST_COLUMN + j * RUN
        if sums[at + COUNT] == 0:
            # Measuring from a member keeps a large offset from cancelling the variance.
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
        column, matrix_row = FIRST_COLUMN + j * RUN, at + VECTORS + size * (j + 1)
        for i in range(0, padded, _WIDTH):
            weighted = load(scratch, _HESS + i, _WIDTH) * load(scratch, column + i, _WIDTH)
            store(scratch, _WEIGHTED + i, weighted)
        terms[j].slope += _dot(scratch, signed(_HESS), column, padded)
        sums[at + VECTORS + j] += _dot(scratch, signed(_GRAD), column, padded)
        for k in range(j + 1):
            sums[matrix_row + k] += _dot(scratch, signed(_WEIGHTED), FIRST_COLUMN + k * RUN, padded)


@parallel
def _sum_moments(
    task: int,
    member: int,
    whole: Partition,
    nodes: Records,
    terms: Records,
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    starts: Ints,
    sums: Floats,
    chunks: RowIds,
    scratch: Floats,
) -> None:
    """Fill one leaf's moments over one stretch of blocks, and its terms' centres and ranges."""
    stretch, index = divmod(task, len(nodes))
    n_blocks = whole.n_train_blocks // len(sums)
    first = stretch * n_blocks
    partition = Partition(
        whole.rows, whole.block_starts[first:], whole.spans[first:], whole.spare, n_blocks
    )
    leaf, rows, at = nodes[index], chunks[member], starts[index]
    if index == 0 and len(sums) > 1:
        start, stop = partition.block_starts[0], partition.block_starts[n_blocks]
        fetch_rows(raw, start, stop)
        fetch(pairs, 2 * start, 2 * stop)
    if leaf.left:
        return
    own = terms[stretch, leaf.first : leaf.first + leaf.size]
    size = count_rows(partition, index) if leaf.size else 0
    cursor = signed(0), signed(0)
    for done in range(0, size, RUN):
        n_rows = min(RUN, size - done)
        cursor = gather_rows(partition, index, cursor, n_rows, rows)
        n_kept = _copy_run(raw, pairs, rows, n_rows, own, scratch[member])
        if n_kept:
            _add_run(scratch[member], n_kept, own, sums[stretch], at)
    move_to_means(own, sums[stretch], at)


class MomentSummer:
    """Sums stretches of rows that fit in the cache apart, and keeps the space for that."""

    def __init__(self, n_threads: int) -> None:
        self._chunks = np.empty((n_threads, RUN), np.uint32)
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
        """Every leaf's moments."""
        moments, n_threads = new_moments(nodes), len(self._chunks)
        if (size := FIRST_COLUMN + RUN * moments.max_terms) > self._scratch.shape[1]:
            self._scratch = aligned_zeros((n_threads, size), np.float64)
        n_rows, parts, sums = len(pairs) // 2, terms[None], moments.sums[None]
        n_stretches = 1
        if n_rows > _CACHED_ROWS:
            most = max(min(n_rows // (_MIN_RUN * len(nodes)), _MAX_SUMS // sums.size), 1)
            n_stretches = min(partition.n_train_blocks, 1 << most.bit_length() - 1)
            self._sums = self._sums if len(self._sums) else np.empty(_MAX_SUMS)
        if n_stretches > 1:
            sums = self._sums[: n_stretches * sums.size].reshape(n_stretches, -1)
            sums[:] = 0.0
            parts = np.tile(terms.view(np.uint8), (n_stretches, 1)).view(terms.dtype)
        rows = partition, nodes, parts, raw, pairs, moments.starts, sums
        _sum_moments(queue, n_stretches * len(nodes), *rows, self._chunks, self._scratch)
        for part in range(n_stretches if n_stretches > 1 else 0):
            merge_moments(nodes, moments.starts, terms, moments.sums, parts[part], sums[part])
        return moments
