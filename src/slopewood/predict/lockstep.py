"""Many walks at once, a level at a time, so that none waits for its own loads or mispredicts.

A walker is one row in one tree. A row is first spread over *slots*, each a column in the form
that makes some tests a single comparison.
"""

from typing import Any, NamedTuple

import numpy as np

from slopewood.arrays import Array, Bytes, Floats, Ints, Matrix, Records
from slopewood.jit import rule, signed, step, unsigned
from slopewood.model.ensemble import Ensemble
from slopewood.predict.flat import flat_nodes
from slopewood.predict.walk import leaf_output, read_cell
from slopewood.simd import reinterpret
from slopewood.spread import parallel

WALKERS = 16  # enough to hide a step's latency; more would wait longer for the deepest
TASK_ROWS = 64 * WALKERS  # many, as each task must fetch every tree anew
# A slot holds a whole number that sorts as its value does, or else a category's code plus 1.
_MISSING_LOWEST, _MISSING_HIGHEST, _CODE = range(3)
_LARGEST = 2**63 - 1

STEP = np.dtype(
    [
        ("cut", "i8"),  # a slot goes right from here up; none reaches a leaf's or a list's
        ("slot", "u4"),
        ("left", "u4"),  # a leaf is its own
        ("first_byte", "u4"),  # of a list's bits, which are set for the slots that go right
        ("last_bit", "u4"),  # which is clear, and stands for all later ones
    ]
)


class Steps(NamedTuple):
    """An ensemble's nodes for walking, and in full."""

    slots: Ints  # (slots, 2): column and form
    steps: Records
    bits: Bytes
    roots: Ints
    values: Floats
    nodes: Records
    terms: Records
    depth: int


@rule
def _sortable(bits: Any) -> Any:
    """From the bits of a float64 that is not NaN or -0, an int64 with the same order."""
    return bits ^ (bits >> 63 & _LARGEST)


def _list_bits(nodes: Records, codes: Array, lists: Ints, steps: Records) -> Bytes:
    """Fill in the lists' steps. The first byte is clear, for all other steps."""
    sizes = nodes["size"][lists]
    steps["last_bit"][lists] = last_bits = codes[sizes.cumsum() - 1] + 2
    stops = np.cumsum(np.append(1, last_bits // 8 + 1), dtype=np.int64)
    steps["first_byte"][lists] = firsts = stops[:-1]
    bits = np.zeros(stops[-1], np.uint8)
    bits[firsts] = ~nodes["missing_left"][lists]
    set_bits = np.left_shift(1, (codes + 1) % 8).astype(np.uint8)
    np.bitwise_or.at(bits, firsts.repeat(sizes) + (codes + 1) // 8, set_bits)
    return bits


def compile_steps(ensemble: Ensemble) -> Steps:
    """Lay an ensemble out for walking."""
    nodes = flat_nodes(ensemble)
    is_test, has_list = nodes["left"] > 0, nodes["size"] > 0
    steps = np.zeros(len(nodes), STEP)
    steps["left"] = np.where(is_test, nodes["left"], np.arange(len(nodes)))
    cuts = _sortable((nodes["threshold"] + 0.0).view(np.int64))
    steps["cut"] = np.where(is_test & ~has_list, cuts, _LARGEST)
    bits = _list_bits(nodes, ensemble.categories, np.flatnonzero(is_test & has_list), steps)
    forms = np.select([has_list, nodes["missing_left"]], [_CODE, _MISSING_LOWEST], _MISSING_HIGHEST)
    wanted = (3 * nodes["column"].astype(np.int64) + forms)[is_test]
    distinct, steps["slot"][is_test] = np.unique(wanted, return_inverse=True)
    slots = np.column_stack(np.divmod(distinct, 3))
    roots = ensemble.starts[:-1, 0].copy()
    depth, level = 0, roots[is_test[roots]]
    while len(level):
        level = np.append(nodes["left"][level], nodes["left"][level] + 1)
        depth, level = depth + 1, level[is_test[level]]
    return Steps(slots, steps, bits, roots, nodes["value"].copy(), nodes, ensemble.terms, depth)


def count_slots(steps: Steps) -> int:
    """Slots for a row. Leaves read the first, so there always is one."""
    return max(len(steps.slots), 1)


@step
def fill_slots(slots: Ints, cells: Matrix, row: int, filled: Ints, at: int) -> None:
    """Write a row's slots to `filled[at:]`."""
    filled[at] = 0
    for slot in range(len(slots)):
        value, form = read_cell(cells, row, slots[slot, 0]), slots[slot, 1]
        if form == _CODE:
            key = int(value) + 1 if value == value else 0
        else:
            missing = _LARGEST - 1 if form == _MISSING_HIGHEST else -_LARGEST
            key = _sortable(reinterpret(value + 0.0)) if value == value else missing
        filled[unsigned(at + slot)] = key


@rule
def descend(model: Steps, filled: Ints, row_step: int, places: Ints) -> None:
    """Move each of `WALKERS` from its node in `places` to a leaf."""
    moved, n_levels, has_lists = 1, model.depth, len(model.bits) > 1
    while moved and n_levels:
        moved, n_levels = 0, n_levels - 1
        for walker in range(WALKERS):
            place = places[walker]
            own = model.steps[unsigned(place)]
            key = filled[unsigned(own.slot + walker * row_step)]
            turn = signed(key >= own.cut)
            if has_lists:
                bit = signed(min(unsigned(key), unsigned(own.last_bit)))
                turn |= signed(model.bits[unsigned(own.first_byte + (bit >> 3))]) >> (bit & 7) & 1
            places[walker] = own.left + turn
            moved |= own.left ^ place


@rule
def output_at(model: Steps, leaf: int, cells: Matrix, row: int) -> float:
    """A leaf's output for a row."""
    if len(model.terms):
        return leaf_output(model.nodes[unsigned(leaf)], model.terms, 0, cells, row)
    return model.values[unsigned(leaf)]


@parallel
def walk_in_step(
    task: int,
    member: int,
    model: Steps,
    cells: Matrix,
    n_rows: int,
    margin: Floats,
    offset: int,
    all_filled: Ints,
    all_places: Ints,
) -> None:
    """Add every tree's output for a run of rows to `margin[:, offset:]`."""
    start, filled, places = task * TASK_ROWS, all_filled[member], all_places[member]
    size, row_step = min(TASK_ROWS, n_rows - start), len(filled) // TASK_ROWS
    for i in range(size):
        fill_slots(model.slots, cells, start + i, filled, i * row_step)
    for tree in range(len(model.roots)):
        sums = margin[tree % len(margin), offset + start : offset + start + size]
        for first in range(0, size, WALKERS):
            for i in range(WALKERS):
                places[i] = model.roots[tree]
            descend(model, filled[first * row_step :], row_step, places)
            for i in range(min(WALKERS, size - first)):
                sums[first + i] += output_at(model, places[i], cells, start + first + i)
