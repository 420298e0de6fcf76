"""Which way a test sends each category."""

import numpy as np

from slopewood.arrays import Floats, Ints, Record
from slopewood.data.features import MISSING_BIN, OTHER_BIN
from slopewood.growth.split import category_goes_right
from slopewood.jit import rule


@rule
def _flip(split: Record, bin_: int) -> None:
    split.right_bins[bin_ >> 6] ^= np.uint64(1) << np.uint64(bin_ & 63)


@rule
def choose_sides(hess: Floats, order: Ints, split: Record) -> None:
    """Turn a cut in sorted order into a set of bins that go right.

    `hess` is by bin. Occupied bins are listed from `order[1]` on; `order[0]` says where they stop.
    Categories that the node has not seen go left: with the rare ones if it has any, and otherwise
    with most of its rows.
    """
    for word in range(len(split.right_bins)):
        split.right_bins[word] = 0
    lean = missing = hess[MISSING_BIN]
    if not split.missing_left:
        _flip(split, MISSING_BIN)
        lean = -missing
    for rank in range(1, order[0]):
        lean += hess[order[rank]] if rank <= split.cut else -hess[order[rank]]
        if rank > split.cut:
            _flip(split, order[rank])
    has_rare = hess[OTHER_BIN] > 0
    if category_goes_right(OTHER_BIN, split) if has_rare else lean < 0:
        for rank in range(1, order[0]):
            _flip(split, order[rank])
        _flip(split, MISSING_BIN)
    if missing == 0 and category_goes_right(MISSING_BIN, split):
        _flip(split, MISSING_BIN)
    split.missing_left = not category_goes_right(MISSING_BIN, split)
