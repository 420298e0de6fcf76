"""Prediction one row at a time. This is the definition that the block kernel must match."""

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, Ints, Matrix, Record, Records, SparseMatrix
from slopewood.jit import by_first_argument, rule, step, unsigned
from slopewood.memory import fetch
from slopewood.spread import parallel

TASK_ROWS = 256
_MOST_FETCHED_BYTES = 256


@rule
def _position(ordered: NDArray[np.int32], low: int, stop: int, wanted: float) -> int:
    """Where a sorted range holds a number, or -1."""
    high = stop
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if ordered[middle] < wanted else (low, middle)
    return low if low < stop and ordered[low] == wanted else -1


def _dense_cell(matrix: Matrix, row: int, column: int) -> float:
    return np.float64(matrix.cells[unsigned(row * matrix.row_step + column * matrix.column_step)])


def _sparse_cell(matrix: SparseMatrix, row: int, column: int) -> float:
    at = _position(matrix.columns, matrix.row_starts[row], matrix.row_starts[row + 1], column)
    return matrix.cells[at] if at >= 0 else 0.0


def _fetch_dense(matrix: Matrix, start: int, stop: int) -> None:
    if matrix.column_step == 1 and matrix.row_step * matrix.cells.itemsize <= _MOST_FETCHED_BYTES:
        fetch(matrix.cells, start * matrix.row_step, stop * matrix.row_step)


def _fetch_sparse(matrix: SparseMatrix, start: int, stop: int) -> None:
    pass


# Fetching a range of narrow rows in order is much faster than missing on each in turn.
fetch_rows = by_first_argument({Matrix: _fetch_dense, SparseMatrix: _fetch_sparse})
read_cell = by_first_argument({Matrix: _dense_cell, SparseMatrix: _sparse_cell})


@rule
def term_output(value: float, low: float, high: float, centre: float, slope: float) -> float:
    """What one term adds. NaN passes through."""
    value = low if value < low else value
    return slope * ((high if value > high else value) - centre)


@rule
def leaf_output(
    leaf: Record, terms: Records, first_term: int, cells: Matrix | SparseMatrix, row: int
) -> float:
    """A leaf's output for a row: its constant, unless it has slopes and the row their values."""
    total = leaf.intercept
    for j in range(leaf.size):
        term = terms[unsigned(first_term + leaf.first + j)]
        value = read_cell(cells, row, term.column)
        value = term.centre if leaf.fills_missing and value != value else value
        total += term_output(value, term.low, term.high, term.centre, term.slope)
    return total if leaf.size and abs(total) < np.inf else leaf.value


@rule
def goes_right(
    node: Record, categories: NDArray[np.int32], first_category: int, value: float
) -> bool:
    """Which way a test sends a value."""
    is_right = value >= node.threshold
    if node.size:
        first = first_category + node.first
        is_right = _position(categories, first, first + node.size, value) >= 0
    return not node.missing_left if value != value else is_right


@step
def walk_tree(
    nodes: Records,
    categories: NDArray[np.int32],
    terms: Records,
    starts: Ints,
    tree: int,
    cells: Matrix,
    row: int,
) -> float:
    """One tree's output for a row."""
    root = starts[tree, 0]
    node = nodes[unsigned(root)]
    while node.left:
        is_right = goes_right(node, categories, starts[tree, 1], read_cell(cells, row, node.column))
        node = nodes[unsigned(root + node.left + is_right)]
    return leaf_output(node, terms, starts[tree, 2], cells, row)


@parallel
def walk_rows(
    task: int,
    member: int,
    nodes: Records,
    categories: NDArray[np.int32],
    terms: Records,
    starts: Ints,
    cells: Matrix,
    n_rows: int,
    margin: Floats,
    offset: int,
) -> None:
    """Add every tree's output for a run of rows to `margin[:, offset:]`."""
    output = 0
    for tree in range(len(starts) - 1):
        for row in range(task * TASK_ROWS, min(n_rows, (task + 1) * TASK_ROWS)):
            margin[output, offset + row] += walk_tree(
                nodes, categories, terms, starts, tree, cells, row
            )
        output = output + 1 if output + 1 < len(margin) else 0
