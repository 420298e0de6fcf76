"""Dropping what no tree uses, so that a model tells no more of its training data than it must."""

from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Ints
from slopewood.model.ensemble import Ensemble, copy_records
from slopewood.model.model import Model
from slopewood.model.schema import Schema


def used_features(ensemble: Ensemble) -> Ints:
    """The columns, own and derived, that splits or linear leaves read."""
    return np.union1d(
        ensemble.nodes["column"][ensemble.nodes["left"] > 0], ensemble.terms["column"]
    )


def without_unused_features(schema: Schema, ensemble: Ensemble) -> tuple[Schema, Ensemble]:
    """Drop the derived features that no tree reads, and number the others anew."""
    if not schema.derived:
        return schema, ensemble
    is_kept = np.arange(schema.n_inputs) < schema.n_columns
    is_kept[used_features(ensemble)] = True
    numbers = np.cumsum(is_kept) - 1
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    nodes["column"], terms["column"] = numbers[nodes["column"]], numbers[terms["column"]]
    derived = [own for i, own in enumerate(schema.derived, schema.n_columns) if is_kept[i]]
    return replace(schema, derived=tuple(derived)), replace(ensemble, nodes=nodes, terms=terms)


def without_unused_categories(model: Model) -> Model:
    """Forget the categories of each column that neither the trees nor the intervals read."""
    schema = model.schema
    if not any(column.categories for column in schema.encoded.values()):
        return model
    widths = [band.width.trees for band in model.calibration.bands] if model.calibration else []
    used = {source for derived in schema.derived for source in derived.sources}
    used.update(*(used_features(ensemble).tolist() for ensemble in (model.ensemble, *widths)))
    encoded = {
        j: column if j in used else replace(column, categories=())
        for j, column in schema.encoded.items()
    }
    return replace(model, schema=replace(schema, encoded=encoded))
