"""Predicting and explaining tables that are not in memory, one batch of rows at a time."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy import ndarray

from slopewood.data.readers import DASK, lazy_kind
from slopewood.errors import DataError
from slopewood.explain.explanation import ROW_FIELDS, Explanation

Method = TypeVar("Method", bound=Callable[..., Any])


def _joined(results: list[Any]) -> Any:
    """The results of all batches, as one."""
    first = results[0]
    if isinstance(first, Explanation):
        by_field = {name: [getattr(result, name) for result in results] for name in ROW_FIELDS}
        return replace(first, **{name: _joined(parts) for name, parts in by_field.items()})
    if isinstance(first, tuple):
        return tuple(_joined([*parts]) for parts in zip(*results, strict=True))
    return None if first is None else np.concatenate(results)


def _call(estimator: Any, name: str, args: Any, kwargs: dict[str, Any], X: Any) -> Any:
    return getattr(estimator, name)(X, *args, **kwargs)


def by_batches(method: Method) -> Method:
    """Let a method's X be a Dask collection, for a lazy result, or a stream of batches."""

    @wraps(method)
    def wrapper(self: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        if type(X) is ndarray and not (args or kwargs):  # unpacking would slow a single row
            return method(self, X)
        if not (kind := lazy_kind(X)):
            return method(self, X, *args, **kwargs)
        if self.model_.needs_start_margin:
            raise DataError.of(
                "a model that needs {start_margin} cannot take {}; fit with {offset}.", kind
            )
        # The copy keeps a lazy result as it is if the estimator is fitted again meanwhile.
        on_rows = partial(_call, copy(self), method.__name__, args, kwargs)
        if kind == DASK:
            from slopewood.distributed.lazy import apply_lazily

            return apply_lazily(on_rows, X)
        from slopewood.data.streaming import batches_of

        return _joined([*map(on_rows, batches_of(X))])

    return cast("Method", wrapper)
