"""Linear leaves for a block of rows, two terms at a time."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Array, Floats, Ints, Matrix, Records, aligned_zeros
from slopewood.jit import signed, step, unsigned
from slopewood.predict.flat import linear_intercepts
from slopewood.predict.walk import read_cell
from slopewood.simd import lane, load, vector

STRIDE = 264  # between the columns of a block: no power of 2, which would crowd the cache's sets
_FIELDS = "low", "high", "centre", "slope"
LEAF = np.dtype([("intercept", "f8"), ("first", "u4"), ("stop", "u4")])  # a range of pairs


class Slopes(NamedTuple):
    """Terms in pairs, filled up with ones that add 0."""

    columns: Ints  # which follow a column of zeros in a block
    leaves: Records
    pairs: Floats  # for each pair, a cache line: both terms' values of each of _FIELDS
    offsets: NDArray[np.uint32]  # of each term's column in a block
    is_linear: NDArray[np.bool_]  # by tree


def compile_slopes(leaves: dict[str, Array], firsts: Ints, terms: Records) -> Slopes:
    """Lay out the terms of some trees' leaves, whose `first` counts from the start of `terms`."""
    sizes, n_places = leaves["size"].astype(np.int64), np.diff(firsts, append=len(leaves["size"]))
    n_pairs = (sizes + 1) // 2
    # Most leaves of a tree get as many pairs, so that the processor foresees their loop's end.
    most, n_linear = np.maximum.reduceat(n_pairs, firsts), np.add.reduceat(sizes > 0, firsts)
    usual = np.minimum(most, -(-np.add.reduceat(n_pairs, firsts) // np.maximum(n_linear, 1)) + 1)
    n_pairs = np.maximum(n_pairs, usual.repeat(n_places) * leaves["is_leaf"])
    laid_out = np.zeros(len(sizes), LEAF)
    laid_out["intercept"] = linear_intercepts(leaves)
    laid_out["stop"] = n_pairs.cumsum()
    laid_out["first"] = laid_out["stop"] - n_pairs
    ranks = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    chosen = leaves["first"].repeat(sizes) + ranks
    places = 2 * laid_out["first"].repeat(sizes) + ranks
    pairs = aligned_zeros(8 * n_pairs.sum(), np.float64)
    for index, name in enumerate(_FIELDS):
        pairs[places // 2 * 8 + 2 * index + places % 2] = terms[name][chosen]
    columns, positions = np.unique(terms["column"][chosen], return_inverse=True)
    offsets = np.zeros(2 * n_pairs.sum(), np.uint32)
    offsets[places] = (positions + 1) * STRIDE
    return Slopes(columns, laid_out, pairs, offsets, most > 0)


@step
def fill_block(slopes: Slopes, cells: Matrix, start: int, n_rows: int, block: Floats) -> None:
    """Copy some rows of the columns that have slopes."""
    for j in range(len(slopes.columns)):
        for i in range(n_rows):
            block[unsigned((j + 1) * STRIDE + i)] = read_cell(cells, start + i, slopes.columns[j])


@step
def add_linear(
    slopes: Slopes, first_leaf: int, values: Floats, found: Ints, block: Floats, sums: Floats
) -> None:
    """Add what `leaf_output` gives, for the leaves of one tree that a block's rows have found."""
    pairs, offsets = slopes.pairs, slopes.offsets
    for i in range(len(sums)):
        index = unsigned(first_leaf + found[i])
        leaf = slopes.leaves[index]
        total = leaf.intercept
        for pair in range(signed(leaf.first), signed(leaf.stop)):
            first, second = offsets[unsigned(2 * pair)], offsets[unsigned(2 * pair + 1)]
            both = vector((block[unsigned(first + i)], block[unsigned(second + i)]))
            at = 8 * pair
            both = min(max(both, load(pairs, at, 2)), load(pairs, at + 2, 2))
            both = load(pairs, at + 6, 2) * (both - load(pairs, at + 4, 2))
            total = total + lane(both, 0) + lane(both, 1)
        sums[i] += total if abs(total) < np.inf else values[index]
