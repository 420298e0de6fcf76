"""The columns that a model's trees read, and the table's columns that they come from."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from slopewood.arrays import Array, Floats, Ints
from slopewood.data.table import Table
from slopewood.errors import DataError
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.predict.flat import narrowed, tree_columns, with_merged_lines

MOST_RESULT_BYTES = 2**33
_CHUNK_CELLS = 2**20


@dataclass(frozen=True)
class Inputs:
    """An input is a column that some test or slope reads, of the table or derived from it."""

    used: Ints  # sorted, so the derived ones come last
    ensemble: Ensemble  # which numbers its columns by their place in `used`, with any line first
    sources: Ints  # the table's columns that the margins depend on, offset and exposure included
    direct: Ints  # the place in `sources` of each input that is not derived
    places: list[list[int]]  # by input: the places in `sources` of the columns that it comes from

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        """Find a model's inputs."""
        schema = model.schema
        ensemble = with_merged_lines(model.ensemble)
        used = np.array(tree_columns(ensemble), np.int64)
        by_input = [sorted(set(schema.sources(index))) for index in used.tolist()]
        offsets = {index for index in (schema.offset, schema.exposure) if index is not None}
        sources = np.array(sorted(offsets.union(*by_input)), np.int64)
        direct = np.searchsorted(sources, used[used < schema.n_columns])
        places = [np.searchsorted(sources, listed).tolist() for listed in by_input]
        return cls(used, narrowed(ensemble, used.tolist()), sources, direct, places)

    @cached_property
    def combines_columns(self) -> bool:
        """Whether any input comes from several columns, as a ratio does."""
        return any(len(listed) > 1 for listed in self.places)

    def chunks(self, table: Table, most_rows: int = 2**31) -> Iterator[tuple[slice, Floats]]:
        """Runs of rows, each with its inputs as contiguous float64."""
        size = max(1, min(most_rows, _CHUNK_CELLS // max(len(self.used), 1)))
        parts = table.chunks(self.used) if table.array is None else [(0, table.array)]
        for first, part in parts:
            for start in range(0, len(part), size):
                cells: Array = part[start : start + size]
                cells = cells if table.array is None else cells[:, self.used]
                rows = slice(first + start, first + start + len(cells))
                yield rows, np.ascontiguousarray(cells, np.float64)

    def cells(self, table: Table) -> Floats:
        """The inputs of all rows."""
        parts = [cells for _, cells in self.chunks(table)]
        return np.concatenate([np.empty((0, len(self.used))), *parts])


def check_size(shape: tuple[int, ...], what: str) -> None:
    """Refuse a result that would fill the memory."""
    if (n_bytes := 8 * math.prod(shape)) > MOST_RESULT_BYTES:
        raise DataError(
            f"{what} of shape {shape} would take {n_bytes / 2**30:,.0f} GiB; the limit is "
            f"{MOST_RESULT_BYTES >> 30} GiB. Pass fewer rows, or used_only=True."
        )


def new_result(shape: tuple[int, ...], what: str) -> Floats:
    """Zeros, unless they are too many."""
    check_size(shape, what)
    return np.zeros(shape)
