"""Binning into lists of the cells that are not in their feature's commonest bin."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from slopewood.arrays import Array, Ints
from slopewood.backends.cpu.bins import (
    PANEL,
    TILE,
    SkewedBins,
    SparseBins,
    count_bins,
    tile_starts,
)
from slopewood.data.features import Feature, stack_sparse
from slopewood.data.table import Table
from slopewood.jit import kernel, unsigned

_RUN_ROWS = 4096
_MOST_UNCOMMON = 0.2  # of the cells; a listed one costs as much as four of a panel's
_LEAST_SKEWED_CELLS = 2**22  # fewer do not repay compiling another grower


def _first_cells(features: Sequence[Feature]) -> NDArray[np.uint32]:
    """Each feature's place in a histogram."""
    numbers = np.arange(len(features))
    return (tile_starts(count_bins(features))[numbers // TILE] * TILE + numbers % TILE).astype(
        np.uint32
    )


@kernel
def _list_uncommon(
    columns: Array, common: Array, firsts: Array, starts: Ints, cells: Array
) -> None:
    """Without room for cells, count each row's; else list them, moving each start to its stop."""
    for start in range(0, len(starts), _RUN_ROWS):
        own = starts[start : start + _RUN_ROWS]
        for feature in range(len(columns)):
            bins, usual, first = columns[feature, start:], common[feature], firsts[feature]
            for i in range(0 if len(cells) else len(own)):
                own[i] += bins[i] != usual
            for i in range(len(own) if len(cells) else 0):
                if bins[i] != usual:
                    cells[unsigned(own[i])] = first + TILE * bins[i]
                    own[i] += 1


def as_skewed(columns: Array, features: Sequence[Feature], n_train: int) -> SkewedBins | None:
    """A dense table's bins as lists, if that is faster."""
    if len(features) < PANEL or len(features) * n_train < _LEAST_SKEWED_CELLS:
        return None
    sample = columns[:, : n_train : n_train // 256 | 1]
    common = np.sort(sample)[:, sample.shape[1] // 2].copy()  # the median, where it matters
    if np.mean(sample != common[:, None]) > _MOST_UNCOMMON:
        return None
    firsts, starts = _first_cells(features), np.zeros(n_train + 2, np.int64)
    _list_uncommon(columns, common, firsts, starts[2:], firsts[:0])
    cells = np.empty(np.cumsum(starts, out=starts)[-1] + 1, np.uint32)
    _list_uncommon(columns, common, firsts, starts[1:-1], cells)
    return SkewedBins(columns, cells, starts[:-1], common)


def bin_sparse(tables: Sequence[Table], features: Sequence[Feature], dtype: np.dtype) -> SparseBins:
    """Bin sparse tables, without making them dense."""
    picked = stack_sparse(tables)[:, [feature.column for feature in features]]
    picked.sort_indices()
    bins, zero_bins = np.empty(picked.nnz, dtype), np.empty(len(features), dtype)
    for index, feature in enumerate(features):
        stored = slice(picked.indptr[index], picked.indptr[index + 1])
        found = feature.bins(np.append(picked.data[stored], 0.0))
        bins[stored], zero_bins[index] = found[:-1], found[-1]
    cells = np.repeat(_first_cells(features), np.diff(picked.indptr)) + bins * np.uint32(TILE)
    by_row = sparse.csc_array((cells, picked.indices, picked.indptr), picked.shape).tocsr()
    return SparseBins(
        by_row.data,
        by_row.indptr.astype(np.int64),
        bins,
        picked.indices.astype(np.int32, copy=False),
        picked.indptr.astype(np.int64),
        zero_bins,
    )
