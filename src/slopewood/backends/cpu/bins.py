"""Bins in memory: by row for histograms, and by column for partitioning.

Eight neighbouring features form a *tile*, whose cells for one bin fill a vector. Dense rows are
stored in *panels* of four tiles, so that one cache line brings 32 features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Array, Ints
from slopewood.data.features import Feature
from slopewood.jit import rule

QUAD, TILE, PANEL = 4, 8, 32


class DenseBins(NamedTuple):
    """Every cell twice. Only training rows are in `panels`, and only the features in use."""

    columns: Array  # (features, rows)
    panels: Array
    n_rows: int  # in a panel
    n_packed: int
    width: int  # of all panels, with the last one's padding


class PanelBins(NamedTuple):
    """Every cell once, for a table that is larger than memory. Partitioning is slower."""

    panels: Array
    n_rows: int
    n_packed: int
    width: int


class SparseBins(NamedTuple):
    """The stored cells, twice. Every other cell is in its feature's bin for zero."""

    cells: NDArray[np.uint32]  # by row: positions in a histogram
    row_starts: Ints
    bins: Array  # by feature
    rows: NDArray[np.int32]
    feature_starts: Ints
    zero_bins: Array


class SkewedBins(NamedTuple):
    """A dense table's, if most cells are in their feature's commonest bin, as with one-hot columns.

    It is partitioned as a dense table, and its histograms are filled as a sparse one's.
    """

    columns: Array
    cells: NDArray[np.uint32]
    row_starts: Ints
    zero_bins: Array  # the commonest


Bins = DenseBins | PanelBins | SparseBins | SkewedBins


def tile_starts(n_bins: Ints) -> Ints:
    """Where each tile's bins begin in a histogram. A tile is as long as its longest feature."""
    starts = np.zeros(-(-len(n_bins) // TILE) + 1, np.int64)
    np.cumsum(np.maximum.reduceat(n_bins, np.arange(0, len(n_bins), TILE)), out=starts[1:])
    return starts


def count_bins(features: Sequence[Feature]) -> Ints:
    """Each feature's number of bins."""
    return np.array([feature.n_bins for feature in features], np.int64)


def padded_width(n_features: int) -> int:
    """The last panel's is a power of two, so that no row straddles a cache line."""
    whole = max(n_features - 1, 0) // PANEL * PANEL
    return whole + max(1 << (n_features - whole - 1).bit_length(), QUAD)


@rule
def panel_stride(width: int, panel: int) -> int:
    """Bins stored for each row of a panel."""
    return min(width - panel * PANEL, PANEL)
