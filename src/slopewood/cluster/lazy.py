"""Predictions and explanations that Dask computes later, a partition at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from operator import attrgetter, itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np
import pandas as pd

from slopewood.arrays import Array
from slopewood.cluster.placing import delayed_parts
from slopewood.explain.explanation import ROW_FIELDS, Explanation


@dataclass(frozen=True, eq=False)
class LazyExplanation:
    """An `Explanation` whose `values`, `base`, `interactions` and `data` are Dask arrays."""

    values: Any
    base: Any
    interactions: Any
    data: Any
    _empty: Explanation

    @property
    def feature_names(self) -> list[str]:
        """The columns' names."""
        return self._empty.feature_names

    def compute(self) -> Explanation:
        """All of it, in this process's memory."""
        found = dask.compute(*(getattr(self, name) for name in ROW_FIELDS))
        return replace(self._empty, **dict(zip(ROW_FIELDS, found, strict=True)))


def _as_pandas(table: Any, method: Callable[[Any], Any], pick: Callable[[Any], Array]) -> Any:
    found = pick(method(table))
    return (
        pd.Series(found, table.index, name="prediction")
        if found.ndim == 1
        else pd.DataFrame(found, table.index)
    )


def apply_lazily(method: Callable[[Any], Any], X: Any) -> Any:
    """Frames give frames and series with the same index; all else is Dask arrays."""
    is_array = hasattr(X, "chunks")
    none = np.empty((0, *X.shape[1:]), X.dtype) if is_array else X._meta
    empty, shipped = method(none), dask.delayed(method, traverse=False)

    @cache
    def results() -> list[Any]:
        parts = delayed_parts(X) if is_array else X.to_delayed()
        return [dask.delayed(lambda own, part: own(part))(shipped, part) for part in parts]

    def as_array(pick: Callable[[Any], Any]) -> Any:
        if (example := pick(empty)) is None:
            return None
        sizes = X.chunks[0] if is_array else [np.nan] * len(results())
        blocks = [
            da.from_delayed(dask.delayed(pick)(own), (size, *example.shape[1:]), meta=example)
            for own, size in zip(results(), sizes, strict=True)
        ]
        return da.concatenate(blocks)

    def like_input(pick: Callable[[Any], Any]) -> Any:
        if is_array or pick(empty).ndim > 2:
            return as_array(pick)
        convert = partial(_as_pandas, pick=pick)
        return X.map_partitions(convert, shipped, meta=convert(none, method))

    if isinstance(empty, Explanation):
        arrays = {name: as_array(attrgetter(name)) for name in ROW_FIELDS}
        return LazyExplanation(**arrays, _empty=empty)
    if isinstance(empty, tuple):
        return tuple(like_input(itemgetter(index)) for index in range(len(empty)))
    return like_input(np.asarray)
