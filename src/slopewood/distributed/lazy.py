"""Predictions and explanations that Dask computes later, a partition at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter, itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd

from slopewood._runtime.arrays import Array
from slopewood.distributed.partitions import delayed_parts
from slopewood.explain.explanation import ROW_FIELDS, Explanation


@dataclass(frozen=True, eq=False)
class LazyExplanation:
    """An `Explanation` whose fields with an entry for each row are Dask arrays."""

    values: Any
    base: Any
    interactions: Any
    data: Any
    texts: Any
    _empty: Explanation

    @property
    def feature_names(self) -> list[str]:
        """The columns' names."""
        return self._empty.feature_names

    def compute(self) -> Explanation:
        """All of it, in this process's memory."""
        found = dask.compute(*(getattr(self, name) for name in ROW_FIELDS))
        return replace(self._empty, **dict(zip(ROW_FIELDS, found, strict=True)))


def _as_pandas(table: Any, method: Callable[[Any], Any]) -> Any:
    """A pair of bounds becomes one frame, with the columns of one after those of the other."""
    found = method(table)
    return _like(table, np.column_stack(found) if isinstance(found, tuple) else found)


def _like(table: Any, found: Array) -> Any:
    if found.ndim == 1:
        return pd.Series(found, table.index, name="prediction")
    return pd.DataFrame(found, table.index)


def _bound(both: Any, side: int, n_axes: int) -> Any:
    found = np.hsplit(both.to_numpy(), 2)[side]
    return _like(both, found[:, 0] if n_axes == 1 else found)


def apply_lazily(method: Callable[[Any], Any], X: Any) -> Any:
    """Apply a method to each partition, later.

    A Dask frame gives frames or series with its index. Everything else gives Dask arrays.
    """
    is_array = hasattr(X, "chunks")
    no_rows = np.empty((0, *X.shape[1:]), X.dtype) if is_array else X._meta
    empty = method(no_rows)  # shows the result's type and shape
    shipped = dask.delayed(method, traverse=False)  # so that the graph holds the model once

    @cache
    def results() -> list[Any]:
        parts = delayed_parts(X) if is_array else X.to_delayed()
        return [
            dask.delayed(lambda function, part: function(part))(shipped, part) for part in parts
        ]

    def as_array(pick: Callable[[Any], Any]) -> Any:
        if (example := pick(empty)) is None:
            return None
        sizes = X.chunks[0] if is_array else [np.nan] * len(results())
        blocks = [
            da.from_delayed(dask.delayed(pick)(result), (size, *example.shape[1:]), meta=example)
            for result, size in zip(results(), sizes, strict=True)
        ]
        return da.concatenate(blocks)

    def as_pandas() -> Any:
        return X.map_partitions(_as_pandas, shipped, meta=_as_pandas(no_rows, method))

    if isinstance(empty, Explanation):
        arrays = {name: as_array(attrgetter(name)) for name in ROW_FIELDS}
        return LazyExplanation(**arrays, _empty=empty)
    if not isinstance(empty, tuple):
        return as_array(np.asarray) if is_array or empty.ndim > 2 else as_pandas()
    if is_array:
        return as_array(itemgetter(0)), as_array(itemgetter(1))
    both = as_pandas()  # so that computing the two bounds together predicts once
    meta = _like(no_rows, empty[0])
    return tuple(both.map_partitions(_bound, side, empty[0].ndim, meta=meta) for side in (0, 1))
