"""Passes over a finished tree's leaves: their sums, and their outputs into the margins."""

from slopewood.arrays import Floats, Matrix, Records, SparseMatrix
from slopewood.backends.cpu.partition import SAMPLED, Partition
from slopewood.jit import kernel, unsigned
from slopewood.predict.walk import leaf_output, prefetch_cell
from slopewood.simd import lane, load, prefetch, splat, store
from slopewood.spread import Board, parallel, spread

_AHEAD = 16


def _sum_block(
    block: int, member: int, partition: Partition, nodes: Records, pairs: Floats, sums: Floats
) -> None:
    rows, spans = partition.rows, partition.spans[block, SAMPLED]
    # Leaves read their rows out of order, which the hardware cannot foresee.
    for row in range(partition.block_starts[block], partition.block_starts[block + 1], 4):
        prefetch(pairs, 2 * row)
    for index in range(len(nodes)):
        if not nodes[index].left:
            total = splat(0.0, 2)
            for i in range(spans[index, 0], spans[index, 1]):
                total += load(pairs, 2 * rows[i], 2)
            store(sums, 2 * (block * len(nodes) + index), total)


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
) -> None:
    """Add a tree's outputs to a block's margins; `raw` holds the rows from `first_row` on."""
    rows, starts = partition.rows, partition.block_starts[first_block + block :]
    for row in range(starts[0], starts[1], 8):
        prefetch(margin, row)
    for group in range(2):
        spans = partition.spans[first_block + block, group]
        for index in range(len(nodes)):
            leaf = nodes[index]
            value = leaf.value
            for i in range(spans[index, 0], spans[index, 0 if leaf.left else 1]):
                if raw is not None:
                    ahead = rows[min(i + _AHEAD, starts[1] - 1)] - first_row
                    for j in range(leaf.first, leaf.first + leaf.size):
                        prefetch_cell(raw, ahead, terms[unsigned(j)].column)
                    value = leaf_output(leaf, terms, 0, raw, rows[i] - first_row)
                margin[unsigned(rows[i])] += value
