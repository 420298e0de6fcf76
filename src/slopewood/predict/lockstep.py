"""Walking many trees or rows at once, a level at a time, to hide load latency and avoid branches.

A walker is one row in one tree. This kernel serves single rows, and tables so wide that binning
their columns for the block kernel would cost more than the walks.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Matrix, Records
from slopewood._runtime.jit import inline_jit, signed, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import lane, load_alone, local_ints, prefetch, splat, where
from slopewood.model.ensemble import Ensemble
from slopewood.predict.reference import by_output, flat_nodes, leaf_output, read_cell

WALKERS = 32  # enough to hide a step's latency; more would wait longer for the deepest
_MAX_SHALLOW_DEPTH = 8  # in trees this shallow, some walker is likely to reach the bottom
_MAX_TASK_ROWS = 1024  # large, because each task must load every tree again
_TASK_BYTES = 2**18  # a task's rows, and the next task's, must fit the L2 cache

_STEP = np.dtype(
    [
        ("threshold", "f8"),  # NaN in a leaf or a categorical split
        ("column", "u4"),
        # Twice the left child's index, plus 1 if missing goes right. A leaf points to itself.
        ("turns", "u4"),
    ]
)


class LockstepTrees(NamedTuple):
    """An ensemble's nodes in a compact form for walking, and in full for their outputs."""

    steps: Records
    lists: NDArray[np.uint32]  # (nodes, 2): first byte and last bit; empty without categories
    bits: Bytes  # bit code + 1 is set if the code goes right; a list's last bit is clear
    roots: Ints  # (trees, 2): root and depth, output by output
    values: Floats
    nodes: Records
    terms: Records


def _list_bits(nodes: Records, codes: Array, has_list: Array) -> tuple[Array, Bytes]:
    """The `lists` and `bits` of categorical splits. Other nodes point to a first byte of 0."""
    lists = np.zeros((len(nodes) * has_list.any(), 2), np.uint32)
    sizes = nodes["size"][has_list]
    last_bits = codes[sizes.cumsum() - 1] + 2
    stops = np.cumsum(np.append(1, last_bits // 8 + 1), dtype=np.int64)
    firsts, bits = stops[:-1], np.zeros(stops[-1], np.uint8)
    lists[np.flatnonzero(has_list)] = np.column_stack([firsts, last_bits])
    bits[firsts] = ~nodes["missing_left"][has_list]
    set_bits = np.left_shift(1, (codes + 1) % 8).astype(np.uint8)
    np.bitwise_or.at(bits, firsts.repeat(sizes) + (codes + 1) // 8, set_bits)
    return lists, bits


def tree_depths(left: Array, roots: Ints) -> Ints:
    """Each tree's depth, given the `left` field of `flat_nodes`."""
    depths, trees, level = np.zeros(len(roots), np.int64), np.arange(len(roots)), roots
    while len(level):
        is_split = left[level] > 0
        trees, level = trees[is_split], left[level[is_split]]
        depths[trees] += 1
        trees, level = np.append(trees, trees), np.append(level, level + 1)
    return depths


def compile_steps(ensemble: Ensemble) -> LockstepTrees:
    """Lay an ensemble out for walking."""
    nodes, roots = flat_nodes(ensemble), ensemble.starts[by_output(ensemble), 0]
    is_split = nodes["left"] > 0
    is_numeric = is_split & (nodes["size"] == 0)
    steps = np.zeros(len(nodes), _STEP)
    steps["threshold"] = np.where(is_numeric, nodes["threshold"], np.nan)
    steps["column"] = np.where(is_split, nodes["column"], 0)
    lefts = np.where(is_split, nodes["left"], np.arange(len(nodes)))
    steps["turns"] = 2 * lefts + (is_numeric & ~nodes["missing_left"])
    lists, bits = _list_bits(nodes, ensemble.categories, is_split & ~is_numeric)
    roots = np.column_stack([roots, tree_depths(nodes["left"], roots)])
    return LockstepTrees(steps, lists, bits, roots, nodes["value"].copy(), nodes, ensemble.terms)


@inline_jit
def descend(
    model: LockstepTrees,
    cells: Matrix,
    row: int,
    row_step: int,
    places: Ints,
    depth: int,
    has_gaps: bool,
) -> None:
    """Move each walker from its node in `places` to a leaf. The first walker reads `row`."""
    moved, has_lists, may_end_early = 1, len(model.lists) > 0, depth > _MAX_SHALLOW_DEPTH
    while moved and depth:
        moved, depth = signed(not may_end_early), depth - 1
        for walker in range(len(places)):
            place = unsigned(load_alone(places, walker))
            step = model.steps[place]
            value = read_cell(cells, row + walker * row_step, signed(step.column))
            if has_gaps or has_lists:  # this adds 2 from the threshold up, and 1 if either is NaN
                turns = (
                    signed(step.turns) + (value >= step.threshold) + (not value < step.threshold)
                )
            else:
                turns = 2 * ((signed(step.turns) >> 1) + (value >= step.threshold))
            if has_lists:
                first, last = signed(model.lists[place, 0]), float(model.lists[place, 1])
                code = splat(value, 2)  # a choice between scalar floats would compile to a branch
                other = where(code == code, splat(last, 2), 0.0)
                bit = int(lane(where(code >= 0.0, min(code + 1.0, last), other), 0))
                turns += signed(model.bits[unsigned(first + (bit >> 3))]) >> (bit & 7) & 1
            places[walker] = turns >> 1
            if may_end_early:
                moved |= turns >> 1 ^ signed(place)


@inline_jit
def output_at(model: LockstepTrees, leaf: int, cells: Matrix, row: int) -> float:
    """A leaf's output for a row."""
    if len(model.terms):
        return leaf_output(model.nodes[unsigned(leaf)], model.terms, 0, cells, row)
    return model.values[unsigned(leaf)]


def task_rows(array: Array) -> int:
    """How many rows `walk_in_step` should take at a time."""
    return min(max(_TASK_BYTES // array[0].nbytes // WALKERS, 1) * WALKERS, _MAX_TASK_ROWS)


@parallel
def walk_in_step(
    task: int,
    thread_id: int,
    model: LockstepTrees,
    run: int,
    cells: Matrix,
    n_rows: int,
    margin: Floats,
    offset: int,
) -> None:
    """Add every tree's output for a `run` of rows to `margin[:, offset:]`."""
    start = task * run
    stop = min((task + 1) * run, n_rows)
    walkers = local_ints(WALKERS)
    n_trees, n_cells = len(model.roots), run * cells.row_step
    # Walks that reach most of a row would miss the cache at each step, so the next run is fetched.
    is_dense = cells.column_step == 1 and cells.row_step * cells.cells.itemsize < 512 * n_trees
    for tree in range(n_trees):
        if is_dense:
            ahead = stop * cells.row_step + tree * n_cells // n_trees
            for index in range(ahead, ahead + n_cells // n_trees, 64 // cells.cells.itemsize):
                prefetch(cells.cells, index)
        sums = margin[tree * len(margin) // n_trees, offset:]
        for first in range(start, stop, WALKERS):
            places = walkers[: min(WALKERS, stop - first)]
            for i in range(len(places)):
                places[i] = model.roots[tree, 0]
            descend(model, cells, first, 1, places, model.roots[tree, 1], True)
            for i in range(len(places)):
                sums[first + i] += output_at(model, load_alone(places, i), cells, first + i)
