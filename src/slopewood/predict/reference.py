"""The reference definition of prediction, which walks one row through one tree at a time.

Every faster kernel and every export must match it. The module also has the rearrangements of an
ensemble that those share.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Floats, Ints, Matrix, Record, Records, SparseMatrix
from slopewood._runtime.jit import by_first_argument, inline_jit, internal_jit, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import fetch
from slopewood.model.ensemble import Ensemble, Tree, copy_records

TASK_ROWS = 256
_MAX_FETCHED_BYTES = 256


@inline_jit
def _position(ordered: NDArray[np.int32], low: int, stop: int, wanted: float) -> int:
    """The position of a number in a sorted range, or -1."""
    size = stop - low
    while size > 1:  # the steps depend only on the size, so the CPU can predict them
        half = size >> 1
        low += half * (ordered[unsigned(low + half)] <= wanted)
        size -= half
    return (low + 1) * (ordered[unsigned(low)] == wanted) - 1 if size else -1


def _dense_cell(matrix: Matrix, row: int, column: int) -> float:
    return np.float64(matrix.cells[unsigned(row * matrix.row_step + column * matrix.column_step)])


def _sparse_cell(matrix: SparseMatrix, row: int, column: int) -> float:
    at = _position(matrix.columns, matrix.row_starts[row], matrix.row_starts[row + 1], column)
    return matrix.cells[at] if at >= 0 else 0.0


def _fetch_dense(matrix: Matrix, start: int, stop: int) -> None:
    if matrix.column_step == 1 and matrix.row_step * matrix.cells.itemsize <= _MAX_FETCHED_BYTES:
        fetch(matrix.cells, start * matrix.row_step, stop * matrix.row_step)


def _fetch_sparse(matrix: SparseMatrix, start: int, stop: int) -> None:
    pass


# Prefetching a range of narrow rows in order is much faster than a cache miss for each row.
fetch_rows = by_first_argument({Matrix: _fetch_dense, SparseMatrix: _fetch_sparse})
read_cell = by_first_argument({Matrix: _dense_cell, SparseMatrix: _sparse_cell})


@inline_jit
def term_output(value: float, low: float, high: float, centre: float, slope: float) -> float:
    """What one term adds. NaN passes through."""
    value = low if value < low else value
    return slope * ((high if value > high else value) - centre)


@inline_jit
def leaf_output(
    leaf: Record, terms: Records, first_term: int, cells: Matrix | SparseMatrix, row: int
) -> float:
    """A leaf's output. A linear leaf falls back to its constant if its sum is not finite."""
    total = leaf.intercept
    for j in range(leaf.size):
        term = terms[unsigned(first_term + leaf.first + j)]
        value = read_cell(cells, row, term.column)
        value = term.centre if leaf.fills_missing and value != value else value
        total += term_output(value, term.low, term.high, term.centre, term.slope)
    return total if leaf.size and abs(total) < np.inf else leaf.value


@inline_jit
def goes_right(
    node: Record, categories: NDArray[np.int32], first_category: int, value: float
) -> bool:
    """Whether a split sends a value right."""
    is_right = value >= node.threshold
    if node.size:
        first = first_category + node.first
        is_right = _position(categories, first, first + node.size, value) >= 0
    return is_right | (value != value) & (not node.missing_left)  # NaN has failed both tests


@internal_jit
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
    thread_id: int,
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


def tree_of_nodes(ensemble: Ensemble) -> Ints:
    """The tree that each node belongs to."""
    return np.repeat(np.arange(ensemble.n_trees), np.diff(ensemble.starts[:, 0]))


def by_output(ensemble: Ensemble) -> Ints:
    """The first output's trees in order, then the second's, and so on."""
    return np.arange(ensemble.n_trees).reshape(-1, ensemble.n_outputs).T.ravel()


def flat_nodes(ensemble: Ensemble) -> Records:
    """A copy of the nodes whose `left` and `first` count from the ensemble's start."""
    nodes = copy_records(ensemble.nodes)
    starts = ensemble.starts[tree_of_nodes(ensemble)]
    is_split = nodes["left"] > 0
    nodes["left"] += np.where(is_split, starts[:, 0], 0)
    nodes["first"] += np.where(is_split, starts[:, 1], starts[:, 2])
    return nodes


def narrowed(ensemble: Ensemble, features: list[int]) -> Ensemble:
    """A copy that numbers features by their position in a sorted list, which has all it reads."""
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    nodes["column"] = np.where(nodes["left"] > 0, np.searchsorted(features, nodes["column"]), 0)
    terms["column"] = np.searchsorted(features, terms["column"])
    return replace(ensemble, nodes=nodes, terms=terms)


def linear_intercepts(leaves: Records) -> Floats:
    """Each leaf's intercept, treating a constant leaf as a linear one without terms."""
    return np.where(leaves["size"] > 0, leaves["intercept"], leaves["value"])


def padded_terms(leaves: Records, terms: Records, zeros_column: int) -> Records:
    """The leaves' terms as a (leaves, max terms) matrix, padded with terms that add 0."""
    is_real = np.arange(leaves["size"].max()) < leaves["size"][:, None]
    padded = np.zeros(is_real.shape, terms.dtype)
    padded["column"] = zeros_column
    padded[is_real] = terms
    return padded


def with_merged_lines(ensemble: Ensemble) -> Ensemble:
    """An equivalent ensemble in which all rounds' lines are summed into one first round."""
    is_line = ensemble.is_line
    if ensemble.n_trees == ensemble.n_outputs or not is_line.any():
        return ensemble
    lines, trees = ensemble.only(is_line), []
    outputs = np.arange(lines.n_trees) % lines.n_outputs
    for output in range(lines.n_outputs):
        parts = lines.only(outputs == output)
        if parts.n_trees == 1:  # merging would sort its terms, and so change the sum's last bit
            trees.append(parts.tree(0))
            continue
        node, shapes = copy_records(parts.nodes[:1]), copy_records(parts.terms)
        shapes["slope"] = 0.0
        distinct, inverse = np.unique(shapes.view(f"V{shapes.itemsize}"), return_inverse=True)
        terms = distinct.view(shapes.dtype)
        terms["slope"] = np.bincount(inverse, parts.terms["slope"], len(terms))
        node["value"] = node["intercept"] = parts.nodes["value"].sum()
        node["size"] = len(terms)
        trees.append(Tree(node, parts.categories, terms))
    return Ensemble.of(np.zeros(lines.n_outputs), [trees]).followed_by(ensemble.only(~is_line))
