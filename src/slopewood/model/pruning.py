"""Dropping what no tree uses, so that a model reveals as little training data as it can."""

from dataclasses import replace

import numpy as np

from slopewood.model.ensemble import Ensemble, copy_records
from slopewood.model.model import Model
from slopewood.model.schema import TEXT_OPERATIONS, Schema


def without_unused_features(schema: Schema, ensemble: Ensemble) -> tuple[Schema, Ensemble]:
    """Drop the derived features that no tree reads, and renumber the others."""
    if not schema.derived:
        return schema, ensemble
    is_kept = np.arange(schema.n_inputs) < schema.n_columns
    is_kept[ensemble.used_features()] = True
    numbers = np.cumsum(is_kept) - 1
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    nodes["column"], terms["column"] = numbers[nodes["column"]], numbers[terms["column"]]
    derived = [feature for i, feature in enumerate(schema.derived, schema.n_columns) if is_kept[i]]
    return replace(schema, derived=tuple(derived)), replace(ensemble, nodes=nodes, terms=terms)


def without_unused_categories(model: Model) -> Model:
    """Forget the categories of each column that neither the trees nor the intervals read."""
    schema = model.schema
    if not any(column.categories for column in schema.encoded.values()):
        return model
    scales = [band.width.trees for band in model.calibration.bands] if model.calibration else []
    if model.inference and model.inference.log_errors:
        scales.append(model.inference.log_errors)
    coded = (derived for derived in schema.derived if derived.operation not in TEXT_OPERATIONS)
    used = {source for derived in coded for source in derived.sources}
    used.update(*(ensemble.used_features() for ensemble in (model.ensemble, *scales)))
    used.update(model.flow.used_columns() if model.flow else ())
    encoded = {
        j: column if j in used else replace(column, categories=())
        for j, column in schema.encoded.items()
    }
    return replace(model, schema=replace(schema, encoded=encoded))
