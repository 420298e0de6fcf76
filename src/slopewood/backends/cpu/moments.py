"""The sums that linear leaves are solved from, over the grower's own partition of the rows."""

import numpy as np

from slopewood.arrays import Floats, Matrix, Records, SparseMatrix, aligned_zeros
from slopewood.backends.cpu.partition import Partition, RowIds, count_rows, gather_rows
from slopewood.growth.linear import COUNT, GRAD, HESS, VECTORS, Moments, new_moments
from slopewood.jit import signed, step, unsigned
from slopewood.predict.walk import prefetch_cell, read_cell
from slopewood.simd import lane, load, prefetch, splat, store, total
from slopewood.spread import Board, parallel

RUN = 256  # rows whose values are copied out, column by column, to stay in L1
_WIDTH = 8
_AHEAD = 16
_ONES, _GRAD, _HESS, _WEIGHTED, FIRST_COLUMN = (RUN * i for i in range(5))


@step
def _dot(scratch: Floats, left: int, right: int, size: int) -> float:
    even = odd = splat(0.0, _WIDTH)
    for i in range(0, size, 2 * _WIDTH):
        even += load(scratch, left + i, _WIDTH) * load(scratch, right + i, _WIDTH)
        odd += load(scratch, left + i + _WIDTH, _WIDTH) * load(scratch, right + i + _WIDTH, _WIDTH)
    return total(even + odd)


@step
def _copy_run(
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    rows: RowIds,
    n_rows: int,
    terms: Records,
    scratch: Floats,
) -> int:
    """Copy out the rows that have a finite value for every term; count them."""
    n_kept = 0
    for i in range(n_rows):
        row, spoilt = signed(rows[i]), 0.0
        ahead = signed(rows[min(i + _AHEAD, n_rows - 1)])
        prefetch(pairs, 2 * ahead)
        for j in range(len(terms)):
            prefetch_cell(raw, ahead, terms[j].column)
            value = read_cell(raw, row, terms[j].column)
            scratch[unsigned(FIRST_COLUMN + j * RUN + n_kept)] = value
            spoilt += value - value
        scratch[unsigned(_GRAD + n_kept)] = pairs[unsigned(2 * row)]
        scratch[unsigned(_HESS + n_kept)] = pairs[unsigned(2 * row + 1)]
        if spoilt == 0:
            n_kept += 1
    return n_kept


@step
def _add_run(scratch: Floats, n_rows: int, terms: Records, sums: Floats, at: int) -> None:
    """Add the copied rows' moments about each term's `centre`. Its `slope` sums hess * d."""
    size, padded = len(terms), -(-n_rows // (2 * _WIDTH)) * 2 * _WIDTH
    for i in range(padded):
        scratch[_ONES + i] = 1.0
    for i in range(n_rows, padded):
        scratch[_GRAD + i] = scratch[_HESS + i] = 0.0
    for j in range(size):
        term, column = terms[j], FIRST_COLUMN + j * RUN
        if sums[at + COUNT] == 0:
            # Measuring from a member keeps a large offset from cancelling the variance.
            term.centre = term.low = term.high = scratch[column]
        for i in range(n_rows, padded):
            scratch[column + i] = term.centre
        low, high = splat(term.low, _WIDTH), splat(term.high, _WIDTH)
        for i in range(column, column + padded, _WIDTH):
            values = load(scratch, i, _WIDTH)
            low, high = min(low, values), max(high, values)
            store(scratch, i, values - term.centre)
        for i in range(_WIDTH):
            term.low, term.high = min(term.low, lane(low, i)), max(term.high, lane(high, i))
    sums[at + COUNT] += n_rows
    sums[at + GRAD] += _dot(scratch, signed(_GRAD), signed(_ONES), padded)
    sums[at + HESS] += _dot(scratch, signed(_HESS), signed(_ONES), padded)
    for j in range(size):
        column, matrix_row = FIRST_COLUMN + j * RUN, at + VECTORS + size * (j + 1)
        for i in range(0, padded, _WIDTH):
            store(
                scratch,
                _WEIGHTED + i,
                load(scratch, _HESS + i, _WIDTH) * load(scratch, column + i, _WIDTH),
            )
        terms[j].slope += _dot(scratch, signed(_HESS), column, padded)
        sums[at + VECTORS + j] += _dot(scratch, signed(_GRAD), column, padded)
        for k in range(j + 1):
            sums[matrix_row + k] += _dot(scratch, signed(_WEIGHTED), FIRST_COLUMN + k * RUN, padded)


@step
def _move_to_means(terms: Records, sums: Floats, at: int) -> None:
    size, hess = len(terms), sums[at + HESS]
    matrix = at + VECTORS + size
    for j in range(size if hess > 0 else 0):
        shift = terms[j].slope / hess
        terms[j].centre += shift
        sums[at + VECTORS + j] -= shift * sums[at + GRAD]
        for k in range(j + 1):
            sums[matrix + j * size + k] -= shift * terms[k].slope
            sums[matrix + k * size + j] = sums[matrix + j * size + k]
    for j in range(size):
        terms[j].slope = 0.0


@parallel
def _sum_moments(
    index: int,
    member: int,
    partition: Partition,
    nodes: Records,
    terms: Records,
    raw: Matrix | SparseMatrix,
    pairs: Floats,
    moments: Moments,
    chunks: RowIds,
    scratch: Floats,
) -> None:
    """Fill one leaf's moments, and its terms' centres and ranges."""
    leaf, rows, at = nodes[index], chunks[member], moments.starts[index]
    if leaf.left:
        return
    own = terms[leaf.first : leaf.first + leaf.size]
    size = count_rows(partition, index) if leaf.size else 0
    for done in range(0, size, RUN):
        n_rows = min(RUN, size - done)
        gather_rows(partition, index, done, n_rows, rows)
        n_kept = _copy_run(raw, pairs, rows, n_rows, own, scratch[member])
        if n_kept:
            _add_run(scratch[member], n_kept, own, moments.sums, at)
    _move_to_means(own, moments.sums, at)


class MomentSummer:
    """Keeps each thread's scratch space from tree to tree."""

    def __init__(self, n_threads: int) -> None:
        self._chunks, self._scratch = (
            np.empty((n_threads, RUN), np.uint32),
            np.empty((n_threads, 0)),
        )

    def sum(
        self,
        board: Board,
        partition: Partition,
        nodes: Records,
        terms: Records,
        raw: Matrix | SparseMatrix,
        pairs: Floats,
    ) -> Moments:
        """Every leaf's moments."""
        moments, n_threads = new_moments(nodes), len(self._chunks)
        if (size := FIRST_COLUMN + RUN * moments.most_terms) > self._scratch.shape[1]:
            self._scratch = aligned_zeros(n_threads * size, np.float64).reshape(n_threads, -1)
        rows = partition, nodes, terms, raw, pairs
        _sum_moments(board, len(nodes), *rows, moments, self._chunks, self._scratch)
        return moments
