"""Prediction that applies each test to a whole block of rows at once, without a branch."""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Array, Bytes, Floats, Ints, Matrix, SparseMatrix
from slopewood.data.search import LADDER, bin_values
from slopewood.jit import by_first_argument, rule, signed, step, unsigned
from slopewood.predict.program import BLOCK, Program
from slopewood.predict.slopes import Slopes, add_linear, fill_block
from slopewood.predict.walk import read_cell
from slopewood.simd import fetch, load, splat, store, where
from slopewood.spread import parallel

FUSED = 4  # pieces that share a pass over the margins
_WIDE_ROW = 64


class SparseRows(NamedTuple):
    """Compressed rows, with what a program's strips hold for them."""

    cells: Floats
    columns: Array
    row_starts: Ints
    first_pairs: Array  # by column, up to one past the last that is tested
    zero_bins: Bytes  # by pair


def sparse_rows(program: Program, matrix: SparseMatrix) -> SparseRows:
    """Prepare compressed rows for a program."""
    first_pairs = np.searchsorted(program.numeric, np.arange(program.numeric.max(initial=0) + 2))
    zero_bins = (program.ladders.reshape(-1, LADDER)[:, 16:] <= 0).sum(axis=1, dtype=np.uint8)
    return SparseRows(*matrix, first_pairs, zero_bins)


def _bin_dense(cells: Matrix, program: Program, start: int, n_rows: int, strips: Bytes) -> Matrix:
    row_step = cells.row_step
    # Strips read a column at a time, which the processor cannot foresee in wide rows.
    if cells.column_step == 1 and _WIDE_ROW <= row_step <= 8 * len(program.numeric):
        fetch(cells.cells, start * row_step, (start + n_rows) * row_step)
    for pair in range(len(program.numeric)):
        at = 2 * pair * BLOCK
        bin_values(cells, program.numeric[pair], start, n_rows, program.ladders, pair, strips, at)
        store(strips, at + BLOCK, load(strips, at, BLOCK) - 1)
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


@step
def _mark_categories(
    program: Program, cells: Matrix | SparseMatrix, start: int, n_rows: int, strips: Bytes
) -> None:
    for j in range(len(program.categorical)):
        column, first, stop = (
            program.categorical[j, 0],
            program.categorical[j, 1],
            program.categorical[j, 2],
        )
        for strip in range(first, stop):
            store(strips, strip * BLOCK, splat(np.uint8(0), BLOCK))
        for i in range(n_rows):
            code = read_cell(cells, start + i, column)
            if not (code < 0 or code + 1 >= 8 * (stop - first)):
                bit = int(code) + 1 if code == code else 0
                strips[unsigned((first + (bit >> 3)) * BLOCK + i)] = 1 << (bit & 7)


@step
def _find_leaves(program: Program, piece: int, strips: Bytes, found: Bytes, at: int) -> None:
    leaf = splat(np.uint8(0), BLOCK)
    for index in range(program.test_starts[piece], program.test_starts[piece + 1]):
        test = program.tests[unsigned(index)]
        if test.n_masks:
            hits = splat(np.uint8(0), BLOCK)
            for entry in range(test.strip, test.strip + test.n_masks):
                hits |= (
                    load(strips, program.masks[entry, 0] * BLOCK, BLOCK) & program.masks[entry, 1]
                )
            leaf = where((leaf == test.first_leaf) & (hits != 0), test.right_leaf, leaf)
        else:
            goes_right = load(strips, test.strip * BLOCK, BLOCK) >= test.cut
            leaf = where((leaf == test.first_leaf) & goes_right, test.right_leaf, leaf)
    store(found, at, leaf)


@rule
def _first_leaf(program: Program, piece: int, stop: int) -> int:
    """From `stop` on, this is a leaf of value 0."""
    return program.leaf_starts[piece if piece < stop else len(program.leaf_starts) - 1]


@step
def _add_constants(program: Program, first: int, stop: int, strips: Bytes, sums: Floats) -> None:
    """Add up to `FUSED` pieces without slopes."""
    found, values = strips[program.n_strips * BLOCK :], program.leaf_values
    for turn in range(FUSED):
        if first + turn < stop:
            _find_leaves(program, first + turn, strips, found, turn * BLOCK)
        else:
            store(found, turn * BLOCK, splat(np.uint8(0), BLOCK))
    a, b = _first_leaf(program, first, stop), _first_leaf(program, first + 1, stop)
    c, d = _first_leaf(program, first + 2, stop), _first_leaf(program, first + 3, stop)
    for i in range(len(sums)):
        total = sums[i] + values[unsigned(a + found[i])]
        total += values[unsigned(b + found[unsigned(i + BLOCK)])]
        total += values[unsigned(c + found[unsigned(i + 2 * BLOCK)])]
        sums[i] = total + values[unsigned(d + found[unsigned(i + 3 * BLOCK)])]


@parallel
def predict_block(
    block: int,
    member: int,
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
    start, strips, columns = block * BLOCK, all_strips[member], all_columns[member]
    size, found = min(BLOCK, n_rows - start), strips[program.n_strips * BLOCK :]
    cells = _bin_block(rows, program, start, size, strips)
    _mark_categories(program, cells, start, size, strips)
    if slopes is not None:
        fill_block(slopes, cells, start, size, columns)
    for output in range(len(margin)):
        sums = margin[output, offset + start : offset + start + size]
        first, last = program.output_starts[output], program.output_starts[output + 1]
        while first < last:
            stop = min(first + FUSED, last)
            if slopes is not None:
                for piece in range(stop - 1, first - 1, -1):
                    stop = piece if slopes.is_linear[piece] else stop
                if stop == first:
                    _find_leaves(program, first, strips, found, 0)
                    first_leaf = program.leaf_starts[first]
                    add_linear(slopes, first_leaf, program.leaf_values, found, columns, sums)
                    first += 1
                    continue
            _add_constants(program, first, stop, strips, sums)
            first = stop
