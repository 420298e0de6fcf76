"""A name for a plain fit, which is the same in any process and differs for any other fit."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from slopewood.losses.user import CustomLoss
from slopewood.metrics.catalogue import Metric
from slopewood.params.shared import Params
from slopewood.training.examples import Examples

_WITHOUT_EFFECT = ("n_jobs", "verbose", "callbacks", "checkpoint", "checkpoint_every")


def _constants(values: Iterable[Any]) -> list[Any]:
    """Numbers and text. Anything else may print its address, or be a log that grows."""
    return [value for value in values if isinstance(value, Number | str)]


def _captured(function: FunctionType) -> Iterable[Any]:
    """What a function reads besides its arguments."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    yield from map(function.__globals__.get, function.__code__.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not set yet
            yield cell.cell_contents


def _attributes(owner: object) -> list[Any]:
    """An object's public constants, and the functions in a `CustomLoss` or a `Metric`."""
    public = [own for name, own in getattr(owner, "__dict__", {}).items() if name[:1] != "_"]
    functions = filter(callable, public) if isinstance(owner, CustomLoss | Metric) else ()
    return [*_constants(public), *functions]


def _callable_parts(value: Any) -> list[Any]:
    """A name is not enough: all lambdas share one, and an edited function keeps its own."""
    if isinstance(value, FunctionType):
        return [value.__code__, *_constants(_captured(value))]
    if isinstance(value, partial):
        return [value.func, *_constants([*value.args, *value.keywords.values()])]
    if isinstance(value, MethodType):
        return [value.__func__, *_attributes(value.__self__)]
    call = type(value).__call__
    name = getattr(value, "__qualname__", type(value).__name__)
    return [name, *_attributes(value), call if isinstance(call, FunctionType) else None]


def _describe(value: Any) -> str:
    """A setting in words that hold no memory address."""
    if isinstance(value, CodeType):
        value = value.co_code, value.co_consts, value.co_names
    elif callable(value):
        value = _callable_parts(value)
    elif hasattr(value, "items"):
        value = [*value.items()]  # a long pandas series prints only its ends
    if isinstance(value, list | tuple | np.ndarray):
        return f"[{', '.join(map(_describe, value))}]"
    if isinstance(value, set | frozenset):
        return str(sorted(map(_describe, value)))
    return repr(value)


def _arrays(examples: Examples) -> Iterable[Any]:
    table, truth = examples.table, examples.truth
    yield from (truth.y, truth.weight, truth.group, examples.shares)
    if table.sparse is None:
        yield from map(table.column, range(table.schema.n_inputs))
    else:
        yield from (table.sparse.data, table.sparse.indices, table.sparse.indptr)


def digest(sets: Sequence[Examples], params: Params, *others: Any) -> str:
    """A fingerprint of some data, settings, and other arrays or numbers."""
    names = (own.name for own in fields(params) if own.name not in _WITHOUT_EFFECT)
    found = hashlib.sha256(_describe([getattr(params, name) for name in names]).encode())
    for array in (array for parts in (*map(_arrays, sets), others) for array in parts):
        found.update(b"-" if array is None else np.ascontiguousarray(array).data)
    return found.hexdigest()[:20]
