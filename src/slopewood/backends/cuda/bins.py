"""Bins on the device: a byte each, by row, eight to a word and sixteen to a *tile*."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from slopewood.arrays import Floats, Ints, Matrix, Record, Records
from slopewood.backends.cuda import cells, device
from slopewood.backends.cuda.blocks import count_reached
from slopewood.backends.cuda.device import Kernel, cuda
from slopewood.data import cuts
from slopewood.data.features import (
    FIRST_CATEGORY_BIN,
    MISSING_BIN,
    OTHER_BIN,
    Feature,
    find_features,
    numeric_features,
    widest_first,
)
from slopewood.data.table import Table
from slopewood.growth.frontier import thresholds_of
from slopewood.growth.split import category_goes_right, number_goes_right
from slopewood.jit import rule, unsigned
from slopewood.predict.walk import read_cell

TILE, MOST_BINS = 16, 256
FEATURE = np.dtype(
    [("column", "i8"), ("n_bins", "i8"), ("first_edge", "i8"), ("first_category", "i8")], align=True
)
_ROW_BYTES, _OUTPUT_BYTES = 13, 32  # three row numbers and a mark; a margin, a target and a pair


@rule
def is_categorical(feature: Record) -> bool:
    """Such a feature has no edges."""
    return bool(feature.first_edge < 0)


@rule
def row_goes_right(bins: Ints, row: int, split: Record) -> bool:
    """Route a row by its bins."""
    bin_ = bins[row, split.feature >> 3] >> 8 * (split.feature & 7) & 255
    if split.is_categorical:
        return category_goes_right(bin_, split)
    return number_goes_right(unsigned(bin_), split.cut, split.missing_left)


@rule
def find_leaf(nodes: Records, splits: Records, bins: Ints, row: int) -> int:
    """Where a row ends in the tree that is being grown."""
    index = 0
    while nodes[index].left:
        index = nodes[index].left + row_goes_right(bins, row, splits[index])
    return index


@rule
def _bin_of(value: float, feature: Record, edges: Floats) -> int:
    if not is_categorical(feature):
        return count_reached(edges, feature.first_edge, feature.n_bins - 1, value)
    bin_ = value + (FIRST_CATEGORY_BIN - feature.first_category)
    if FIRST_CATEGORY_BIN <= bin_ < feature.n_bins:
        return int(bin_)
    return OTHER_BIN if value == value else MISSING_BIN


@Kernel
def _bin_rows(
    raw: Matrix, n_rows: int, features: Records, edges: Floats, first_row: int, bins: Ints
) -> None:
    row, word = divmod(cuda.grid(1), bins.shape[1])
    if row < n_rows:
        packed = 0
        for index in range(8 * word, min(8 * word + 8, len(features))):
            feature = features[index]
            bin_ = _bin_of(read_cell(raw, row, feature.column), feature, edges)
            # As a signed byte, so that the last one is the word's sign.
            packed |= (bin_ - 2 * (bin_ & 128) if index & 7 == 7 else bin_) << 8 * (index & 7)
        bins[first_row + row, word] = packed


def _resident_features(
    table: Table, weight: Floats | None, max_bins: int, seed: int
) -> list[Feature]:
    """Only a sample comes to the host, and any column of few values of which it missed one."""
    assert isinstance(table.remote, cells.Resident)
    rows = cuts.sample_rows(table.n_rows, weight, max_bins, seed)
    columns = [j for j in range(table.schema.n_columns) if j not in table.schema.unsplit]
    sample = table.remote.take(np.arange(table.n_rows) if rows is None else rows).T.copy()
    own_weight = weight if rows is None else None
    values = {j: sample[j] for j in columns}
    edges = {j: cuts.quantile_edges(values[j], own_weight, max_bins) for j in columns}
    if rows is not None:
        few = [j for j in columns if len(edges[j]) < max_bins]
        known = {j: np.unique(values[j][~np.isnan(values[j])]) for j in few}
        for j in table.remote.beyond(known):
            values[j] = table.column(j)
            edges[j] = cuts.quantile_edges(values[j], weight, max_bins)
    return widest_first([own for j in columns for own in numeric_features(j, edges[j], values[j])])


class DeviceBinned:
    """Some tables, of which the first is trained on, with their features and bins."""

    recutter = None

    def __init__(
        self,
        tables: Sequence[Table],
        weight: Floats | None,
        n_outputs: int,
        max_bins: int,
        seed: int,
        n_threads: int,
    ) -> None:
        self.tables = tables
        if tables[0].remote is None or tables[0].array is not None:
            self.features = find_features(tables, weight, max_bins, seed, n_threads)
        else:
            self.features = _resident_features(tables[0], weight, max_bins, seed)
        self.starts = np.cumsum([0, *(table.n_rows for table in tables)]).tolist()
        n_rows = self.starts[-1]
        n_tiles = max(-(-len(self.features) // TILE), 1)
        row_bytes = n_tiles * TILE + _ROW_BYTES + _OUTPUT_BYTES * n_outputs
        device.require_memory(n_rows * row_bytes, "this fit")
        self.bins = device.empty((n_rows, 2 * n_tiles), np.int64)
        thresholds = thresholds_of(self.features, False)
        records = np.zeros(len(self.features), FEATURE)
        for name in "column", "n_bins", "first_category":
            records[name] = [getattr(feature, name) for feature in self.features]
        records["first_edge"] = -1
        records["first_edge"][: len(thresholds.first_edge) - 1] = thresholds.first_edge[:-1]
        self.records = device.upload(records)
        edges = device.upload(thresholds.edges)
        for start, table in zip(self.starts, tables if self.features else (), strict=False):
            for first, size, raw in cells.runs(table):
                rows = raw, size, self.records, edges, start + first
                _bin_rows.each(size * 2 * n_tiles, *rows, self.bins)

    @cached_property
    def raw(self) -> list[Matrix]:
        """Each table's cells, which only slopes need."""
        return [*map(cells.whole, self.tables)]
