"""Opening a model and its table, and guarding the files that a command writes."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import slopewood as sw
from slopewood.errors import UsageError
from slopewood.model.model import Model
from slopewood.model.schema import Schema
from slopewood.tables.options import Conventions, Reading
from slopewood.tables.reader import Reader, Trained


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, to write where it would fail or destroy what is being read."""
    taken = [path for path in inputs if path]
    for path in filter(None, outputs):
        for other in taken:
            is_link = path.exists() and other.exists() and path.samefile(other)
            if is_link or path.resolve() == other.resolve():
                raise UsageError(f"writing {path} would replace {other}; choose another name.")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not an ordinary file.")
        if not path.resolve().parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no such folder.")
        if not os.access(path.resolve().parent, os.W_OK):
            raise UsageError(f"cannot write {path}: its folder is read-only.")
        taken.append(path)


def load_model(path: Path, n_jobs: int | None) -> Any:
    """A fitted estimator."""
    if n_jobs == 0:
        raise UsageError("--n-jobs must not be 0.")
    estimator = sw.load(path).set_params(n_jobs=n_jobs)
    try:
        Conventions.from_json(estimator.model_.reading)
    except UsageError as mistake:
        raise UsageError(f"cannot load {path}: {mistake}") from None
    return estimator


def has_intervals(estimator: Any) -> bool:
    """Whether a fitted estimator can say how sure it is."""
    return estimator.model_.calibration is not None or estimator.model_.distribution is not None


def input_names(schema: Schema) -> list[str]:
    """The names of a model's own columns."""
    return [schema.name(index) for index in range(schema.n_columns)]


def open_table(path: Path, model: Model, further: Sequence[str], reading: Reading) -> Reader:
    """A table with a model's columns and some `further` ones, to be read as in training."""
    reading = reading.following(Conventions.from_json(model.reading))
    return Reader(path, [*input_names(model.schema), *further], reading)


def _largest_sizes(schema: Schema) -> dict[int, float]:
    if schema.profile is None:
        return {}
    spans = schema.profile.spans
    sizes = np.nan_to_num(np.maximum(np.abs(spans["low"]), np.abs(spans["high"])))
    return dict(zip(spans["column"].tolist(), sizes.tolist(), strict=True))


def find_inputs(reader: Reader, schema: Schema, others: Collection[int] = ()) -> dict[str, Trained]:
    """Where a model's columns are. Those without names are the ones that have no other role."""
    names = input_names(schema)
    if schema.names or set(names) <= set(reader.names):
        positions = reader.find(names, "needed by the model")
    else:
        positions = [i for i, name in enumerate(reader.names) if name and i not in others]
        if len(positions) != len(names):
            raise UsageError(
                f"the model's {len(names)} columns have no names, so the table must have just "
                f"those, in order, and any that a flag names; it has {len(positions)}."
            )
    sizes = _largest_sizes(schema)
    return {
        name: Trained(positions[i], schema.column(i), sizes.get(i, 0.0))
        for i, name in enumerate(names)
    }
