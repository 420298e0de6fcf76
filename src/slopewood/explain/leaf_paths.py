"""The leaf that each row reaches in each tree, and the output and slopes that it meets there."""

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Floats, Ints, Matrix, Records
from slopewood._runtime.jit import inline_jit, kernel, unsigned
from slopewood._runtime.parallel import parallel
from slopewood.predict.reference import goes_right, read_cell, walk_tree

TASK_ROWS = 64


@parallel
def find_leaves(
    task: int,
    member: int,
    nodes: Records,
    categories: NDArray[np.int32],
    starts: Ints,
    cells: Matrix,
    found: NDArray[np.int32],
) -> None:
    """Fill in `found` (rows, trees) with each leaf's place in its tree."""
    first_row = task * TASK_ROWS
    stop_row = min(len(found), (task + 1) * TASK_ROWS)
    for tree in range(len(starts) - 1):
        root = starts[tree, 0]
        is_moving = True
        # All rows take a step in turn, so that no load waits for the one before.
        while is_moving:
            is_moving = False
            for row in range(unsigned(first_row), unsigned(stop_row)):
                node = nodes[unsigned(root + found[row, tree])]
                if node.left:
                    value = read_cell(cells, np.int64(row), node.column)
                    is_right = goes_right(node, categories, starts[tree, 1], value)
                    found[row, tree] = node.left + is_right
                    is_moving = True


@kernel
def tree_outputs(
    nodes: Records,
    categories: NDArray[np.int32],
    terms: Records,
    starts: Ints,
    cells: Matrix,
    outputs: Floats,
) -> None:
    """Fill in `outputs` (rows, trees)."""
    for tree in range(len(starts) - 1):
        for row in range(len(outputs)):
            outputs[row, tree] = walk_tree(nodes, categories, terms, starts, tree, cells, row)


@inline_jit
def _keeps_its_line(terms: Records, cells: Matrix, row: int) -> bool:
    total = 0.0
    for term in terms:
        value = read_cell(cells, row, term.column)
        if value != value:
            return False
        total += term.slope * (min(max(value, term.low), term.high) - term.centre)
    return bool(abs(total) < np.inf)


@parallel
def add_slopes(
    task: int,
    member: int,
    nodes: Records,
    terms: Records,
    starts: Ints,
    cells: Matrix,
    found: NDArray[np.int32],
    slopes: Floats,
) -> None:
    """Add the unclamped slopes of the leaves `found` to `slopes` (rows, outputs, inputs)."""
    for tree in range(len(starts) - 1):
        output = tree % slopes.shape[1]
        for row in range(task * TASK_ROWS, min(len(found), (task + 1) * TASK_ROWS)):
            leaf = nodes[unsigned(starts[tree, 0] + found[row, tree])]
            first = starts[tree, 2] + leaf.first
            own = terms[first : first + leaf.size]
            if leaf.fills_missing or _keeps_its_line(own, cells, row):
                for term in own:
                    value = read_cell(cells, row, term.column)
                    # At a clamp's very end, the mean of the slopes on either side.
                    n_sides = int(term.low <= value < term.high) + (term.low < value <= term.high)
                    slopes[row, output, term.column] += 0.5 * n_sides * term.slope
