"""Passes over a finished tree's leaves: their sums and quantiles, and their outputs."""

import numpy as np

from slopewood.arrays import Floats, Ints, Matrix, Record, Records, SparseMatrix
from slopewood.backends.cpu.partition import SAMPLED, Partition, RowIds
from slopewood.growth.values import quantile_rank
from slopewood.jit import kernel, signed, step, unsigned
from slopewood.memory import fetch
from slopewood.ordering import select
from slopewood.predict.walk import fetch_rows, read_cell, term_output
from slopewood.simd import lane, load, splat, store
from slopewood.spread import Board, parallel, spread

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


_spread_sums = spread(_sum_block)


@kernel
def sum_leaves(
    board: Board, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    """Set each leaf's sums, adding up the blocks in order."""
    _spread_sums(board, partition.n_train_blocks, (partition, nodes, pairs, sums))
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
        low, high = select(values[:size], masses[: 0 if is_even else size], whole_rank)
        nodes[index].value = low + (rank - whole_rank) * (high - low)


_spread_quantiles = spread(_leaf_quantile)


@kernel
def set_quantiles(
    board: Board,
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
    _spread_quantiles(board, len(nodes), shared)


@step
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
