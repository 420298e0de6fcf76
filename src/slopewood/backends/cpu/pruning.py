"""Removing a leaf-wise tree's speculative splits, which `tree.growth_policy` describes.

The nodes get the numbers, and their rows the order, that they would have had without speculation.
"""

from slopewood._runtime.arrays import Array
from slopewood._runtime.jit import internal_jit, signed, unsigned
from slopewood._runtime.parallel import TaskQueue, parallel_for
from slopewood.backends.cpu.partition import Partition, RowIds
from slopewood.tree.growth_policy import N_ACCEPTED, N_NODES, Frontier, make_leaf


@internal_jit
def _merge_rows(rows: RowIds, start: int, middle: int, stop: int, spare: RowIds) -> None:
    """Merge two neighbouring runs of rising row numbers."""
    n_left, i = middle - start, 0
    for j in range(n_left):
        spare[unsigned(j)] = rows[unsigned(start + j)]
    while i < n_left:
        left = spare[unsigned(i)]
        right = rows[unsigned(middle)] if middle < stop else left
        rows[unsigned(start)] = min(left, right)
        start, i, middle = start + 1, i + (left <= right), middle + (right < left)


@parallel_for
def _prune_block(
    block: int, thread: int, partition: Partition, left_children: Array, swaps: Array
) -> None:
    for subset in range(2):
        spans, spare = partition.spans[block, subset], partition.spare[thread]
        for left in left_children:
            start, middle = signed(spans[left, 0]), signed(spans[left, 1])
            _merge_rows(partition.rows, start, middle, signed(spans[left + 1, 1]), spare)
        for i in range(len(swaps)):
            for end in range(2):
                spans[i, end], spans[swaps[i], end] = spans[swaps[i], end], spans[i, end]


@internal_jit
def prune(queue: TaskQueue, frontier: Frontier, partition: Partition) -> None:
    """Undo the splits that were not accepted, and number the nodes by the order of the others."""
    nodes, splits, n_splits = frontier.nodes, frontier.splits, frontier.sizes[N_ACCEPTED]
    swaps, left_children = frontier.open[: 2 * n_splits + 1], frontier.batch  # no longer in use
    swaps[0] = 0
    for i in range(n_splits):
        node = nodes[frontier.accepted[i]]
        swaps[2 * i + 1], swaps[2 * i + 2] = node.left, node.left + 1
        node.left = -(2 * i + 1)  # the sign marks a split as accepted
    n_undone = n_swapped = 0
    for old in range(frontier.sizes[N_NODES] - 1, 0, -1):  # a child's rows must be merged first
        if nodes[old].left > 0:
            left_children[n_undone] = nodes[old].left
            n_undone += 1
            make_leaf(nodes[old])
    for new in range(len(swaps)):
        old = swaps[new]
        while old < new:  # an earlier swap has moved that node on
            old = swaps[old]
        swaps[new] = old
        if old != new:
            n_swapped = new + 1
            for source, target in (new, signed(-1)), (signed(old), new), (signed(-1), signed(old)):
                nodes[target], splits[target] = nodes[source], splits[source]
        nodes[new].left = -nodes[new].left
    frontier.sizes[N_NODES] = len(swaps)
    n_blocks = len(partition.spans) if n_undone or n_swapped else 0
    _prune_block(queue, n_blocks, (partition, left_children[:n_undone], swaps[:n_swapped]))
