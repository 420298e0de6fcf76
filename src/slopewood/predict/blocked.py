"""The block kernel, which evaluates each split for a whole block of rows without a branch.

`predict.program` explains its strips, places and steps.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Bytes, Floats, Ints, Matrix, Record, SparseMatrix
from slopewood._runtime.jit import by_first_argument, inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import (
    HAS_WIDE_VECTORS,
    Vector,
    load,
    load_alone,
    local_ints,
    prefetch,
    splat,
    store,
    where,
)
from slopewood.data.bin_edges import SEARCH_TABLE_SIZE, bin_values
from slopewood.predict.program import BLOCK, FUSED, Program, Slopes, add_linear, fill_block
from slopewood.predict.reference import read_cell

# A column of wide rows maps to only a few cache sets, so such rows are binned in short runs.
_WIDE_ROW_BYTES, _WIDE_RUN = 256, 32
_RUN = BLOCK if HAS_WIDE_VECTORS else BLOCK // 2  # rows whose places stay in registers
_WALKERS = 32
_MAX_SHALLOW_STEPS = 4  # with this few steps, some walker is likely to need them all


class SparseRows(NamedTuple):
    """A CSR matrix, with the tables that fill a program's strips from it."""

    cells: Floats
    columns: Array
    row_starts: Ints
    first_pairs: Array  # by column, up to one past the last that has a split
    zero_bins: Bytes  # by pair of strips: the bin of 0


def sparse_rows(program: Program, matrix: SparseMatrix) -> SparseRows:
    """Prepare compressed rows for a program."""
    first_pairs = np.searchsorted(program.numeric, np.arange(program.numeric.max(initial=0) + 2))
    zero_bins = (program.ladders.reshape(-1, SEARCH_TABLE_SIZE)[:, 16:] <= 0).sum(
        axis=1, dtype=np.uint8
    )
    return SparseRows(*matrix, first_pairs, zero_bins)


def _bin_dense(cells: Matrix, program: Program, start: int, n_rows: int, strips: Bytes) -> Matrix:
    n_pairs = len(program.numeric)
    row_step = cells.row_step
    line = 64 // cells.cells.itemsize
    run = _WIDE_RUN if row_step * cells.cells.itemsize >= _WIDE_ROW_BYTES else BLOCK
    # The processor does not prefetch the next rows itself, so each column prefetches a share.
    is_all_read = cells.column_step == 1 and row_step <= line * n_pairs
    share = -(-run * row_step // n_pairs) if is_all_read and n_pairs else 0
    for first in range(start, start + n_rows, run):
        size = min(run, start + n_rows - first)
        ahead = wanted = (first + run) * row_step
        for pair in range(n_pairs):
            wanted += share
            while ahead < wanted:
                prefetch(cells.cells, ahead)
                ahead += line
            column, at = program.numeric[pair], 2 * pair * BLOCK + first - start
            bin_values(cells, column, first, size, program.ladders, pair, strips, at)
    for pair in range(n_pairs):
        store(strips, (2 * pair + 1) * BLOCK, load(strips, 2 * pair * BLOCK, BLOCK) - 1)
    return cells


def _bin_sparse(
    rows: SparseRows, program: Program, start: int, n_rows: int, strips: Bytes
) -> SparseMatrix:
    for pair in range(len(program.numeric)):
        store(strips, 2 * pair * BLOCK, splat(rows.zero_bins[pair], BLOCK))
        store(strips, (2 * pair + 1) * BLOCK, splat(rows.zero_bins[pair], BLOCK) - 1)
    stored, one = Matrix(rows.cells, signed(1), signed(0)), signed(1)
    for i in range(n_rows):
        for cell in range(rows.row_starts[start + i], rows.row_starts[start + i + 1]):
            column = signed(rows.columns[unsigned(cell)])
            if column + 1 < len(rows.first_pairs):
                for pair in range(rows.first_pairs[column], rows.first_pairs[column + 1]):
                    at = 2 * pair * BLOCK + i
                    bin_values(stored, column, cell, one, program.ladders, pair, strips, at)
                    strips[unsigned(at + BLOCK)] = strips[unsigned(at)] - 1
    return SparseMatrix(rows.cells, rows.columns, rows.row_starts)


# Fills the numeric strips, and gives the rows in a form that `read_cell` takes.
_bin_block = by_first_argument({Matrix: _bin_dense, SparseRows: _bin_sparse})


@internal_jit
def _mark_categories(
    program: Program, cells: Matrix | SparseMatrix, start: int, n_rows: int, strips: Bytes
) -> None:
    for j in range(len(program.categorical)):
        column = program.categorical[j, 0]
        first = program.categorical[j, 1]
        stop = program.categorical[j, 2]
        for strip in range(first, stop):
            store(strips, strip * BLOCK, splat(np.uint8(0), BLOCK))
        for i in range(n_rows):
            code = read_cell(cells, start + i, column)
            if not (code < 0 or code + 1 >= 8 * (stop - first)):
                bit = int(code) + 1 if code == code else 0
                strips[unsigned((first + (bit >> 3)) * BLOCK + i)] = 1 << (bit & 7)


@inline_jit
def _hits(program: Program, split: Record, strips: Bytes, first_row: int) -> Vector:
    """Bytes that are not 0 for the rows that a categorical split sends right."""
    hits = splat(np.uint8(0), _RUN)
    for entry in range(split.strip, split.strip + split.n_masks):
        strip, bits = program.masks[unsigned(entry), 0], program.masks[unsigned(entry), 1]
        hits |= load(strips, strip * BLOCK + first_row, _RUN) & bits
    return hits


@internal_jit
def _apply_splits(program: Program, tree: Record, strips: Bytes, found: Bytes, at: int) -> None:
    """Write each row's place after a tree's splits to `found[at:]`."""
    sets_bits = tree.sets_bits > 0
    for first_row in range(0, BLOCK, _RUN):
        place = splat(np.uint8(0), _RUN)
        for index in range(tree.first_split, tree.first_mark):
            split = program.splits[unsigned(index)]
            if split.n_masks:
                bins = _hits(program, split, strips, first_row)
            else:
                bins = load(strips, split.strip * BLOCK + first_row, _RUN)
            if sets_bits:
                place = where(bins >= split.threshold, place + split.right, place)
            else:
                place = where((bins >= split.threshold) & (place == split.left), split.right, place)
        store(found, at + first_row, place)


@inline_jit  # a call would copy the whole program for each tree
def _find_leaves(program: Program, tree: Record, strips: Bytes, found: Bytes, places: Ints) -> None:
    """Write each row's leaf in a tree of any size to `places`."""
    _apply_splits(program, tree, strips, found, 0)
    for mark in range(tree.stop_split - tree.first_mark):
        for first_row in range(0, BLOCK, _RUN):
            hits = _hits(program, program.splits[tree.first_mark + mark], strips, first_row)
            store(found, (FUSED + mark) * BLOCK + first_row, hits)
    for i in range(BLOCK):
        places[i] = found[i]
    steps = program.steps[tree.first_place :]
    may_end_early = tree.n_steps > _MAX_SHALLOW_STEPS
    for first in range(0, BLOCK if tree.n_steps else 0, _WALKERS):
        moved, n_steps = 1, tree.n_steps
        while moved and n_steps:
            moved, n_steps = signed(not may_end_early), n_steps - 1
            for walker in range(_WALKERS):
                i = unsigned(first + walker)
                place = load_alone(places, i)
                step = steps[unsigned(place)]
                places[i] = below = signed(step.turn + strips[step.first_byte + i]) >> 8
                if may_end_early:
                    moved |= below ^ place


@inline_jit
def _first_place(program: Program, index: int, stop: int) -> int:
    """From `stop` on, this is a leaf of value 0."""
    return program.trees[index].first_place if index < stop else len(program.values) - 1


@internal_jit
def _add_constants(program: Program, first: int, stop: int, strips: Bytes, sums: Floats) -> None:
    """Add up to `FUSED` trees without slopes or steps."""
    found, values = strips[program.n_strips * BLOCK :], program.values
    for slot in range(FUSED):
        if first + slot < stop:
            _apply_splits(program, program.trees[first + slot], strips, found, slot * BLOCK)
        else:
            store(found, slot * BLOCK, splat(np.uint8(0), BLOCK))
    a, b = _first_place(program, first, stop), _first_place(program, first + 1, stop)
    c, d = _first_place(program, first + 2, stop), _first_place(program, first + 3, stop)
    for i in range(len(sums)):
        total = sums[i] + values[unsigned(a + found[i])]
        total += values[unsigned(b + found[unsigned(i + BLOCK)])]
        total += values[unsigned(c + found[unsigned(i + 2 * BLOCK)])]
        sums[i] = total + values[unsigned(d + found[unsigned(i + 3 * BLOCK)])]


@parallel
def predict_block(
    block: int,
    thread_id: int,
    program: Program,
    slopes: Slopes | None,
    rows: Matrix | SparseRows,
    n_rows: int,
    margin: Floats,
    offset: int,
    all_strips: Bytes,
    all_columns: Floats,
) -> None:
    """Add every tree's output for a block of rows to `margin[:, offset:]`, in the trees' order."""
    start, strips, columns = block * BLOCK, all_strips[thread_id], all_columns[thread_id]
    size, found = min(BLOCK, n_rows - start), strips[program.n_strips * BLOCK :]
    cells = _bin_block(rows, program, start, size, strips)
    _mark_categories(program, cells, start, size, strips)
    if slopes is not None:
        fill_block(slopes, cells, start, size, columns)
    n_rounds, places = len(program.trees) // len(margin), local_ints(BLOCK)
    for output in range(len(margin)):
        sums = margin[output, offset + start : offset + start + size]
        first, last = output * n_rounds, (output + 1) * n_rounds
        while first < last:
            stop = min(first + FUSED, last)
            for index in range(stop - 1, first - 1, -1):
                stop = index if program.trees[index].n_steps else stop
                if slopes is not None:
                    stop = index if slopes.is_linear[index] else stop
            if stop > first:
                _add_constants(program, first, stop, strips, sums)
            else:
                tree = program.trees[first]
                _find_leaves(program, tree, strips, found, places)
                if slopes is not None:
                    add_linear(slopes, tree.first_place, program.values, places, columns, sums)
                else:
                    values = program.values[tree.first_place :]
                    for i in range(len(sums)):
                        sums[i] += values[unsigned(load_alone(places, i))]
            first = max(stop, first + 1)
