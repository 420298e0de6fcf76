"""The block kernel, which evaluates each split for a whole block of rows without a branch.

`predict.program` explains its bitmaps, ladders and places. Row `i` of a block is bit `i // 64` of
a bitmap's byte `i % 64`. In that order, eight bitmaps turn into a byte for each row, and back, by
shifts within their words.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import (
    Array,
    Bytes,
    Floats,
    Ints,
    Matrix,
    Record,
    Records,
    SparseMatrix,
)
from slopewood._runtime.jit import by_first_argument, inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import (
    HAS_WIDE_VECTORS,
    Vector,
    lane_bits,
    load,
    load_alone,
    local_ints,
    no_inline,
    prefetch,
    splat,
    store,
    trailing_zeros,
)
from slopewood.data.bin_edges import SEARCH_TABLE_SIZE, bin_values
from slopewood.predict.linear import BLOCK, Slopes, add_linear, fill_block, tail
from slopewood.predict.program import ALL, FOUND, FUSED, LAZY, PLACE_BITS, WORDS, Program
from slopewood.predict.reference import read_cell

# A column of wide rows maps to only a few cache sets, so such rows are binned in short runs.
_WIDE_ROW_BYTES, _WIDE_RUN, _RUN = 256, 32, 128
_BYTES = 8 * WORDS  # in a bitmap
_LANES = 8 if HAS_WIDE_VECTORS else 4  # words of which eight vectors fit the registers
_PLACE_WORDS = BLOCK // 2
_WALKERS = 64
_MAX_SHALLOW_STEPS = 4  # with this few steps, some walker is likely to need them all


class SparseRows(NamedTuple):
    """A CSR matrix, with the tables that bin it for a program."""

    cells: Floats
    columns: Array
    row_starts: Ints
    first_ladders: Array  # by column, up to one past the last that has a split
    zero_bins: Bytes  # by ladder: the bin of 0


def sparse_rows(program: Program, matrix: SparseMatrix) -> SparseRows:
    """Prepare compressed rows for a program."""
    columns, edges = program.ladders["column"], program.edges.reshape(-1, SEARCH_TABLE_SIZE)[:, 16:]
    first_ladders = np.searchsorted(columns, np.arange(columns.max(initial=0) + 2))
    return SparseRows(*matrix, first_ladders, (edges <= 0).sum(axis=1, dtype=np.uint8))


def _bin_dense(cells: Matrix, program: Program, start: int, n_rows: int, bins: Bytes) -> Matrix:
    n_ladders = len(program.ladders)
    row_step = cells.row_step
    line = 64 // cells.cells.itemsize
    run = _WIDE_RUN if row_step * cells.cells.itemsize >= _WIDE_ROW_BYTES else _RUN
    run = BLOCK if row_step == 1 else run
    # The processor does not prefetch the next rows itself, so each column prefetches a share.
    is_all_read = cells.column_step == 1 and row_step <= line * n_ladders
    share = -(-run * row_step // n_ladders) if is_all_read and n_ladders else 0
    for first in range(start, start + n_rows, run):
        size = min(run, start + n_rows - first)
        ahead = wanted = (first + run) * row_step
        for index in range(n_ladders):
            wanted += share
            while ahead < wanted:
                prefetch(cells.cells, ahead)
                ahead += line
            ladder = program.ladders[index]
            at = ladder.bins * _BYTES + first - start
            bin_values(cells, ladder.column, first, size, program.edges, index, bins, at)
    return cells


def _bin_sparse(
    rows: SparseRows, program: Program, start: int, n_rows: int, bins: Bytes
) -> SparseMatrix:
    for index in range(len(program.ladders)):
        store(bins, program.ladders[index].bins * _BYTES, splat(rows.zero_bins[index], BLOCK))
    stored, one = Matrix(rows.cells, signed(1), signed(0)), signed(1)
    for i in range(n_rows):
        for cell in range(rows.row_starts[start + i], rows.row_starts[start + i + 1]):
            column = signed(rows.columns[unsigned(cell)])
            if column + 1 < len(rows.first_ladders):
                for index in range(rows.first_ladders[column], rows.first_ladders[column + 1]):
                    at = program.ladders[unsigned(index)].bins * _BYTES + i
                    bin_values(stored, column, cell, one, program.edges, index, bins, at)
    return SparseMatrix(rows.cells, rows.columns, rows.row_starts)


# Writes each ladder's bins over its bitmaps, and gives the rows in a form that `read_cell` takes.
_bin_block = by_first_argument({Matrix: _bin_dense, SparseRows: _bin_sparse})


@inline_jit
def _swap_bits(low: Vector, high: Vector, shift: int, mask: int) -> tuple[Vector, Vector]:
    return (low & mask) | (high << shift & ~mask), (low >> shift & mask) | (high & ~mask)


@inline_jit
def _swap_in_four(bitmaps: Ints, at: int) -> tuple[Vector, Vector, Vector, Vector]:
    a, b = load(bitmaps, at, _LANES), load(bitmaps, at + WORDS, _LANES)
    c, d = load(bitmaps, at + 2 * WORDS, _LANES), load(bitmaps, at + 3 * WORDS, _LANES)
    a, b = _swap_bits(a, b, 1, 0x5555555555555555)
    c, d = _swap_bits(c, d, 1, 0x5555555555555555)
    a, c = _swap_bits(a, c, 2, 0x3333333333333333)
    b, d = _swap_bits(b, d, 2, 0x3333333333333333)
    return a, b, c, d


@internal_jit
def _transpose(bitmaps: Ints, source: int, target: int) -> None:
    """Turn eight bitmaps into a byte for each row, or the reverse."""
    for word in range(0, WORDS, _LANES):
        lows = _swap_in_four(bitmaps, source * WORDS + word)
        highs = _swap_in_four(bitmaps, (source + 4) * WORDS + word)
        for i in range(4):
            low, high = _swap_bits(lows[i], highs[i], 4, 0x0F0F0F0F0F0F0F0F)
            store(bitmaps, (target + i) * WORDS + word, low)
            store(bitmaps, (target + i + 4) * WORDS + word, high)


@inline_jit
def _at_least(bitmaps: Ints, first_bit: int, digit: int) -> Vector:
    """The rows whose digit, of which four bitmaps have the bits, is at least a given one."""
    rows = splat(-1, WORDS)
    for bit in range(4):
        has_bit, is_optional = (
            load(bitmaps, (first_bit + bit) * WORDS, WORDS),
            (digit >> bit & 1) - 1,
        )
        rows = (has_bit & rows) | ((has_bit | rows) & is_optional)
    return rows & (digit >> 4) - 1


@internal_jit
def _encode_ranges(program: Program, bitmaps: Ints) -> None:
    """Replace each ladder's bins with its bitmaps."""
    for ladder in program.ladders:
        _transpose(bitmaps, ladder.bins, signed(PLACE_BITS))
        if len(program.steps):
            bins = bitmaps.view(np.uint8)[ladder.bins * _BYTES :]
            for i in range(BLOCK):
                bins[BLOCK + i] = bins[i] - 1
        missing = -1 - (_at_least(bitmaps, PLACE_BITS, 1) | _at_least(bitmaps, PLACE_BITS + 4, 1))
        for digit in range(ladder.n_low):
            store(bitmaps, (ladder.first + digit) * WORDS, _at_least(bitmaps, PLACE_BITS, digit))
        for digit in range(ladder.n_high):
            at = (ladder.first + ladder.n_low + 2 * digit) * WORDS
            rows = _at_least(bitmaps, PLACE_BITS + 4, digit)
            store(bitmaps, at, rows)
            store(bitmaps, at + WORDS, rows | missing)


@internal_jit
def _mark_categories(
    program: Program, cells: Matrix | SparseMatrix, start: int, n_rows: int, marks: Bytes
) -> None:
    for j in range(len(program.categorical)):
        column = program.categorical[j, 0]
        first = program.categorical[j, 1]
        stop = program.categorical[j, 2]
        for bitmap in range(first, stop):
            store(marks, bitmap * _BYTES, splat(np.uint8(0), _BYTES))
        for i in range(n_rows):
            code = read_cell(cells, start + i, column)
            if not (code < 0 or code + 1 >= stop - first):
                bitmap = first + (int(code) + 1 if code == code else 0)
                marks[unsigned(bitmap * _BYTES + (i & _BYTES - 1))] |= 1 << i // _BYTES


@inline_jit
def _apply_splits(splits: Records, first: int, stop: int, bitmaps: Ints) -> None:
    for index in range(first, stop):
        split = splits[unsigned(index)]
        rows = load(bitmaps, split.level, WORDS) & load(bitmaps, split.rest, WORDS)
        rows = (rows | load(bitmaps, split.above, WORDS)) & load(bitmaps, split.first, WORDS)
        store(bitmaps, split.result, rows | load(bitmaps, split.after, WORDS))


@internal_jit
def _apply_lazy_splits(
    lazies: Records,
    splits: Records,
    first: int,
    cells: Matrix | SparseMatrix,
    block: tuple[int, int],
    bitmaps: Ints,
) -> int:
    """Apply the splits from `first` until the last lazy one, which is returned ready to apply."""
    no_inline()
    start, n_rows = block
    for lazy in lazies:
        _apply_splits(splits, first, lazy.split, bitmaps)
        first, split = lazy.split, splits[lazy.split]
        reached = load(bitmaps, split.first, WORDS) - load(bitmaps, split.after, WORDS)
        store(bitmaps, LAZY * WORDS, reached)
        words = lane_bits(reached != 0)
        while words:
            word, words = trailing_zeros(words), words & words - 1
            unread, right = bitmaps[unsigned(LAZY * WORDS + word)], 0
            while unread:
                bit, unread = trailing_zeros(unread), unread & unread - 1
                row = min((bit & 7) * _BYTES + word * 8 + (bit >> 3), n_rows - 1)
                value = read_cell(cells, start + row, lazy.column)
                right |= ((value >= lazy.threshold) | (value != value) & lazy.missing_right) << bit
            bitmaps[unsigned(LAZY * WORDS + word)] = right
    return first


@inline_jit  # a call would copy the whole program for each tree
def _find_places(
    program: Program,
    tree: Record,
    cells: Matrix | SparseMatrix,
    block: tuple[int, int],
    bitmaps: Ints,
    slot: int,
) -> None:
    """Write each row's place after a tree's splits to a slot of `FOUND`."""
    for index in range(tree.first_union, tree.stop_union):
        union, rows = program.unions[unsigned(index)], splat(0, WORDS)
        for member in range(union.first, union.stop):
            rows |= load(bitmaps, program.members[member], WORDS)
        store(bitmaps, union.result, rows)
    for bit in range(8):
        store(bitmaps, (PLACE_BITS + bit) * WORDS, splat(0, WORDS))
    first = tree.first_split
    if tree.first_lazy < tree.stop_lazy:
        lazies = program.lazy[tree.first_lazy : tree.stop_lazy]
        first = _apply_lazy_splits(lazies, program.splits, first, cells, block, bitmaps)
    _apply_splits(program.splits, first, tree.stop_split, bitmaps)
    # A bit of the place turns on at each odd multiple of its value, and off at each even one.
    even = splat(0, WORDS)
    for bit in range(-1 if tree.is_symmetric else tree.n_bits - 1, -1, -1):
        odd, place = splat(0, WORDS), 1 << bit
        while place < tree.n_top:
            odd += load(bitmaps, (ALL + place) * WORDS, WORDS)
            place += 2 << bit
        store(bitmaps, (PLACE_BITS + bit) * WORDS, odd - even)
        even += odd
    _transpose(bitmaps, signed(PLACE_BITS), FOUND + 8 * slot)


@internal_jit
def _take_steps(steps: Records, n_steps: int, as_bytes: Bytes, places: Array) -> None:
    """Move each row from its place below a tree's top to a leaf."""
    no_inline()
    may_end_early = n_steps > _MAX_SHALLOW_STEPS
    for first in range(0, len(places), _WALKERS):
        walkers, their_bytes = tail(places, first), tail(as_bytes, first)
        moved, n_left = 1, n_steps
        while moved and n_left:
            moved, n_left = signed(not may_end_early), n_left - 1
            for i in range(_WALKERS):
                place = np.uint32(load_alone(walkers, i))
                step = steps[place]
                walkers[i] = below = signed(step.turn + tail(their_bytes, i)[step.first_byte]) >> 8
                if may_end_early:
                    moved |= below ^ signed(place)


@internal_jit
def _add_fused(values: Floats, trees: Records, found: Bytes, sums: Floats) -> None:
    """Add the first `FUSED` trees, whose places are in the slots of `found`."""
    a, b = values[trees[0].first_place :], values[trees[1].first_place :]
    c, d = values[trees[2].first_place :], values[trees[3].first_place :]
    e, f = values[trees[4].first_place :], values[trees[5].first_place :]
    g, h = values[trees[6].first_place :], values[trees[7].first_place :]
    for i in range(unsigned(len(sums))):
        total = sums[i]
        for slot, table in enumerate((a, b, c, d, e, f, g, h)):
            total += table[found[unsigned(signed(i) + slot * BLOCK)]]
        sums[i] = total


@parallel
def predict_block(
    task: int,
    thread_id: int,
    program: Program,
    slopes: Slopes | None,
    block_rows: int,
    rows: Matrix | SparseRows,
    n_rows: int,
    margin: Floats,
    offset: int,
    all_bitmaps: Ints,
    all_blocks: Floats,
    all_lists: Array,
) -> None:
    """Add every tree's output for a block of rows to `margin[:, offset:]`, in the trees' order."""
    start, bitmaps = task * block_rows, all_bitmaps[thread_id]
    size, as_bytes = min(block_rows, n_rows - start), bitmaps.view(np.uint8)
    found, block = as_bytes[FOUND * _BYTES :], all_blocks[thread_id]
    store(bitmaps, ALL * WORDS, splat(-1, WORDS))
    cells = _bin_block(rows, program, start, size, as_bytes)
    _encode_ranges(program, bitmaps)
    _mark_categories(program, cells, start, size, as_bytes)
    if slopes is not None:
        fill_block(slopes, cells, start, size, block)
    n_rounds = len(program.trees) // len(margin)
    places = local_ints(_PLACE_WORDS).view(np.uint32)[: size + _WALKERS - 1 & -_WALKERS]
    for output in range(len(margin)):
        sums, slot = margin[output, offset + start : offset + start + size], signed(0)
        for index in range(output * n_rounds, (output + 1) * n_rounds):
            tree = program.trees[index]
            _find_places(program, tree, cells, (start, size), bitmaps, slot)
            if tree.is_fused:
                slot = (slot + 1) % FUSED
                if slot == 0:
                    _add_fused(program.values, program.trees[index + 1 - FUSED :], found, sums)
                continue
            for i in range(len(places)):
                places[i] = found[i]
            if tree.n_steps:
                for union in program.unions[tree.first_union : tree.stop_union]:
                    if union.as_bytes:  # the union becomes each byte's highest bit
                        _transpose(bitmaps, union.result // WORDS - 7, signed(union.as_bytes))
                _take_steps(program.steps[tree.first_place :], tree.n_steps, as_bytes, places)
            values = program.values[tree.first_place :]
            if slopes is not None:  # noqa: SIM102, as Numba removes only this simple a branch
                if tree.n_terms:
                    add_linear(slopes, tree, values, places, block, all_lists[thread_id], sums)
                    continue
            for i in range(len(sums)):
                sums[i] += values[np.uint32(load_alone(places, i))]
