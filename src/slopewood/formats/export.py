"""Writing a model in another format, and checking the result by running it."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.table import Table
from slopewood.errors import DataError, ModelFileError, ParameterError
from slopewood.formats.inputs import Outputs, cannot_hold, class_labels
from slopewood.formats.names import FORMATS, SUFFIXES
from slopewood.losses.base import apply_link
from slopewood.model.model import Link, Model
from slopewood.predict.reference import with_merged_lines

TOLERANCE = 1e-5  # as a share of the margins' scale
_ROUNDING = 1e-13  # of a margin: what float64 may lose in a long sum


class Exported(NamedTuple):
    """A file's contents, and a function that runs them on a `Table` and on the user's X."""

    contents: bytes
    run: Callable[[bytes, Model, Table, Any], Outputs]


def choose_format(path: str | os.PathLike[str], format: str | None) -> str:
    """The format that is asked for, or else the one that the suffix stands for."""
    listed = ", ".join(map(repr, FORMATS))
    if format is None:
        if (suffix := Path(path).suffix.lower()) in SUFFIXES:
            return SUFFIXES[suffix]
        raise ParameterError.of(
            "the suffix of {!r} is none of {}, so {format} must be given: one of {}.",
            os.fspath(path),
            ", ".join(SUFFIXES),
            listed,
        )
    if format not in FORMATS:
        raise ParameterError.of("{format} must be one of {}; got {!r}.", listed, format)
    return format


def convert(model: Model, format: str, suffix: str, connection: str | None) -> Exported:
    """Convert a model. Only the writer for the chosen format is imported."""
    if model.needs_start_margin:
        raise cannot_hold("an export", "a model fitted with start_margin; use an offset column")
    model = replace(model, ensemble=with_merged_lines(model.ensemble))
    has_predictions = model.distribution is None  # a distribution exports only its margins
    if format == "xgboost":
        from slopewood.formats.xgboost import writer as xgboost

        return Exported(xgboost.to_bytes(model, suffix == ".ubj"), xgboost.run)
    if format == "lightgbm":
        from slopewood.formats.lightgbm import writer as lightgbm

        return Exported(lightgbm.to_bytes(model), lightgbm.run)
    if format == "onnx":
        if not find_spec("onnx"):
            raise ModuleNotFoundError("ONNX needs the extra: pip install '.[onnx]'", name="onnx")
        from slopewood.formats.onnx import model as onnx

        return Exported(onnx.to_bytes(model, has_predictions), onnx.run)
    if format == "c":
        from slopewood.formats import c

        return Exported(c.to_bytes(model, has_predictions), c.run)
    from slopewood.formats.sql import dialects, query
    from slopewood.formats.sql.run import run_query

    contents = query.to_bytes(model, has_predictions, dialects.DIALECTS[format])
    return Exported(contents, partial(run_query, dialect=format, connection=connection))


def _refuse_differences(
    found: Array, expected: Array, is_close: Array, what: str, caveat: str = ""
) -> None:
    if not is_close.all():
        row, output = np.argwhere(~is_close)[0]
        raise ModelFileError(
            f"the export differs from the model in {np.count_nonzero(~is_close.all(axis=1)):,} of "
            f"{len(found):,} rows, so it was not written. Row {row} has the {what} "
            f"{found[row, output]} in place of {expected[row, output]}. {caveat}".rstrip()
        )


def _error_scale(model: Model, margins: Floats) -> Floats:
    """The scale of each output's errors: its standard deviation, unless the rows hardly differ."""
    ensemble = model.ensemble
    nodes = ensemble.nodes
    n_nodes = np.diff(ensemble.starts[:, 0])
    sizes = np.abs(nodes["value"][(nodes["left"] == 0) & (n_nodes > 1).repeat(n_nodes)])
    # What the trees with splits would add up to if they were independent.
    of_trees = sizes.mean() * np.sqrt((n_nodes > 1).sum() / ensemble.n_outputs) if len(sizes) else 0
    finite = np.ma.masked_invalid(margins)
    scale = np.maximum(finite.std(axis=0).filled(0.0), of_trees)
    # A constant output varies only by rounding, so its magnitude is the scale.
    size = np.ma.abs(finite).max(axis=0).filled(0.0)
    is_constant = scale <= _ROUNDING * size
    return np.where(is_constant, np.where(size > 0, size, 1.0), scale)


def _check_link(model: Model, margins: Floats, outputs: Outputs) -> None:
    """The export's predictions must follow from the margins that it gave."""
    if outputs.linked is not None:
        found = np.asarray(outputs.linked, np.float64).reshape(len(margins), -1)
        expected = apply_link(model.link, model.n_levels, np.ascontiguousarray(margins.T)).T
        if found.shape[1] > expected.shape[1]:
            expected = np.column_stack([1 - expected, expected])
        slack = 0.0 if model.link is Link.IDENTITY else 1e-7
        is_close = np.isclose(found, expected, rtol=TOLERANCE, atol=slack)
        _refuse_differences(found, expected, is_close, "prediction")
    if outputs.labels is not None:
        labels = np.array(class_labels(model), object)
        positions = margins.argmax(axis=1, keepdims=True) if len(labels) > 2 else 1 * (margins > 0)
        given = outputs.labels.reshape(positions.shape)
        _refuse_differences(given, labels[positions], given == labels[positions], "class")


def verify(exported: Exported, model: Model, table: Table, X: Any, expected: Floats) -> float:
    """The largest error as a share of the scale, given the model's margins (outputs, rows)."""
    if not table.n_rows:
        raise DataError.of("{verify} has no rows.")
    outputs = exported.run(exported.contents, model, table, X)
    expected = expected.T
    found = np.asarray(outputs.margins, np.float64).reshape(expected.shape)
    with np.errstate(invalid="ignore"):  # no exposure is a margin of minus infinity
        errors = np.where(found == expected, 0.0, np.abs(found - expected))
    errors /= _error_scale(model, expected)
    _refuse_differences(found, expected, errors <= TOLERANCE, "raw score", outputs.caveat)
    _check_link(model, found, outputs)
    return float(errors.max())
