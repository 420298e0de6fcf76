"""An estimator's parameters as a model file holds them, and its model as skops holds it."""

import io
from collections.abc import Mapping
from dataclasses import fields
from numbers import Real
from typing import Any

import numpy as np

from slopewood.config.declaration import LIST, non_default
from slopewood.config.parameters import CommonParams
from slopewood.errors import ParameterError
from slopewood.fitted import FittedModel
from slopewood.formats import native
from slopewood.model.model import Model
from slopewood.model.schema import is_labelled

# These describe a machine or a moment, not a model.
_UNSAVED = ("n_jobs", "device", "verbose", "callbacks", "checkpoint", "checkpoint_every")


def _lost_function(*_: Any, **__: Any) -> Any:
    raise ParameterError.of(
        "a {loss}, {metric} or {learning_rate} that was a function is not saved with its model; "
        "set "
        "it again."
    )


def _to_json(value: Any) -> Any:
    if isinstance(value, np.random.RandomState):
        return None
    if callable(value):
        return {"function": None}
    if isinstance(value, Mapping) or is_labelled(value):
        return {"dict": [[_to_json(key), _to_json(item)] for key, item in value.items()]}
    if value in LIST:
        items = [*map(_to_json, value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int):
        return value
    return float(value) if isinstance(value, Real) else str(value)


def _from_json(value: Any) -> Any:
    match value:
        case {"function": None}:
            return _lost_function
        case {"dict": items}:
            return {_from_json(key): _from_json(item) for key, item in items}
        case {"tuple": items}:
            return tuple(map(_from_json, items))
        case [*items]:
            return [*map(_from_json, items)]
    return value


def describe_params(params: CommonParams) -> dict[str, Any]:
    """The parameters as JSON holds them. Of a function, it only records that there was one."""
    # The defaults would take 500 bytes of a budget.
    given = non_default(params) if getattr(params, "max_bytes", None) else vars(params)
    return {name: _to_json(value) for name, value in given.items() if name not in _UNSAVED}


def restore_params(described: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `describe_params`. A file cannot set the unsaved ones, such as a folder."""
    return {name: _from_json(value) for name, value in described.items() if name not in _UNSAVED}


def pack_model(model: FittedModel) -> dict[str, Any]:
    """A model as plain values: a model file's bytes, and the fields that a file does not hold."""
    contents = native.to_bytes(model, {})
    added = (field.name for field in fields(model) if field.name not in Model.__dataclass_fields__)
    return {"contents": contents, **{name: getattr(model, name) for name in added}}


def unpack_model(contents: bytes, **added: Any) -> FittedModel:
    """The reverse of `pack_model`. The model is checked as a file's is."""
    model = native.parse(io.BytesIO(contents))[0]
    stored = {field.name: getattr(model, field.name) for field in fields(Model)}
    return FittedModel(**stored, **added)
