"""The columns that a model's trees read, and how their credit passes to the table's own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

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
    """An input is a column that some test or slope reads, of the table or derived from it.

    What a derived input earns is shared equally among its source columns.
    """

    used: Ints  # sorted, so the derived ones come last
    ensemble: Ensemble  # which numbers its columns by their place in `used`, with any line first
    sources: Ints  # the table's columns that the margins depend on, offset and exposure included
    direct: Ints  # the place in `sources` of each input that is not derived
    shares: Floats  # (derived inputs, sources)

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        """Find a model's inputs."""
        schema = model.schema
        ensemble = with_merged_lines(model.ensemble)
        used = np.array(tree_columns(ensemble), np.int64)
        own = used[used < schema.n_columns]
        derived = [sorted(set(schema.sources(index))) for index in used[len(own) :].tolist()]
        others = [index for index in (schema.offset, schema.exposure) if index is not None]
        others += [index for listed in derived for index in listed]
        sources = np.union1d(own, np.array(others, np.int64))
        shares = np.zeros((len(derived), len(sources)))
        for row, listed in zip(shares, derived, strict=True):
            row[np.searchsorted(sources, listed)] = 1 / len(listed)
        direct = np.searchsorted(sources, own)
        return cls(used, narrowed(ensemble, used.tolist()), sources, direct, shares)

    def credited(self, earned: Floats) -> Floats:
        """Amounts by source column, from amounts by input, along the last axis."""
        n_direct = len(self.direct)
        if n_direct == len(self.used) == len(self.sources):
            return earned
        credited = earned[..., n_direct:] @ self.shares
        credited[..., self.direct] += earned[..., :n_direct]
        return credited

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
