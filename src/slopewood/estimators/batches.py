"""Methods on rows, for tables that are not in memory."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from slopewood.data.readers import DASK, lazy_kind
from slopewood.errors import DataError
from slopewood.explain.explanation import ROW_FIELDS, Explanation

Method = TypeVar("Method", bound=Callable[..., Any])


def _joined(results: list[Any]) -> Any:
    first = results[0]
    if isinstance(first, Explanation):
        return replace(
            first, **{name: _joined([getattr(own, name) for own in results]) for name in ROW_FIELDS}
        )
    if isinstance(first, tuple):
        return tuple(_joined([*own]) for own in zip(*results, strict=True))
    return None if first is None else np.concatenate(results)


def _call(estimator: Any, name: str, others: Any, named: dict[str, Any], X: Any) -> Any:
    return getattr(estimator, name)(X, *others, **named)


def by_batches(method: Method) -> Method:
    """Let X be a Dask collection, for a lazy result, or a stream, which is read in batches."""

    @wraps(method)
    def wrapper(self: Any, X: Any, *others: Any, **named: Any) -> Any:
        if type(X) is np.ndarray and not (others or named):  # unpacking would slow a single row
            return method(self, X)
        if not (kind := lazy_kind(X)):
            return method(self, X, *others, **named)
        if self._fitted().needs_start_margin:
            raise DataError(f"a model that needs start_margin cannot take {kind}; fit with offset.")
        on_rows = partial(_call, copy(self), method.__name__, others, named)
        if kind == DASK:
            from slopewood.distributed.lazy import apply_lazily

            return apply_lazily(on_rows, X)
        from slopewood.data.streaming import batches_of

        return _joined([*map(on_rows, batches_of(X))])

    return cast("Method", wrapper)
