"""Adding up models that were fitted separately, whose category codes and origins may differ."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from slopewood._runtime.arrays import Array, Ints
from slopewood.errors import ParameterError
from slopewood.model.ensemble import Ensemble, copy_records
from slopewood.model.model import Model
from slopewood.model.preprocessing import Transform
from slopewood.model.schema import (
    Column,
    ColumnKind,
    DerivedFeature,
    Profile,
    Schema,
    merge_profiles,
)


def _description(model: Model) -> dict[str, object]:
    schema = model.schema
    return {
        "columns": (schema.n_columns, schema.names),
        "classes": None if model.classes is None else model.classes.tolist(),
        "links": model.link,
        "outputs": (model.ensemble.n_outputs, model.n_levels),
        "offset or exposure columns": (schema.offset, schema.exposure),
        "use of start_margin": model.needs_start_margin,
    }


def _shared_column(schemas: Sequence[Schema], index: int) -> Column:
    columns = [schema.column(index) for schema in schemas]
    known = [column for column in columns if column.kind is not ColumnKind.NOTHING]
    if len({(column.kind, column.date_order) for column in known}) > 1:
        raise ParameterError.of(
            "the models differ in the type of column {column}.", column=schemas[0].name(index)
        )
    labels = dict.fromkeys(label for column in known for label in column.categories)
    return replace(known[0], categories=tuple(labels)) if known else Column(ColumnKind.NOTHING)


def _recoded(ensemble: Ensemble, old: Schema, new: Schema, first_derived: int) -> Ensemble:
    """The same trees for a new schema, which has `first_derived` other derived features first."""
    nodes = copy_records(ensemble.nodes)
    terms = copy_records(ensemble.terms)
    codes = ensemble.categories.copy()
    is_split = nodes["left"] > 0
    owners = np.flatnonzero(is_split).repeat(nodes["size"][is_split])
    for index in {*old.encoded, *new.encoded}:
        before, after = old.column(index), new.column(index)
        nodes["threshold"][is_split & (nodes["column"] == index)] += before.origin - after.origin
        for name in "centre", "low", "high":
            terms[name][terms["column"] == index] += before.origin - after.origin
        renumbered: Ints = np.array([after.codes[label] for label in before.categories], np.int64)
        is_in_column = nodes["column"][owners] == index
        codes[is_in_column] = renumbered[codes[is_in_column]]
    for part in nodes, terms:
        part["column"][part["column"] >= old.n_columns] += first_derived
    return replace(
        ensemble, nodes=nodes, terms=terms, categories=codes[np.lexsort((codes, owners))]
    )


def _recoded_profile(old: Schema, new: Schema) -> Profile | None:
    columns = sorted(new.encoded)
    amounts = [old.column(index).origin - new.column(index).origin for index in columns]
    return old.profile and old.profile.shifted(np.array(columns, int), np.array(amounts, float))


def weighted_sum(models: Sequence[Model], weights: Array) -> Model:
    """One model whose margins are the weighted sum of all. An offset still counts once."""
    first = models[0]
    schemas = [model.schema for model in models]
    for model in models[1:]:
        for what, value in _description(model).items():
            if value != _description(first)[what]:
                raise ParameterError(f"the models cannot be combined: they differ in their {what}.")
    indices = sorted({index for schema in schemas for index in schema.encoded})
    shared = replace(
        first.schema, encoded={index: _shared_column(schemas, index) for index in indices}
    )
    derived: list[DerivedFeature] = []
    ensembles = []
    for model, weight in zip(models, weights, strict=True):
        scaled = replace(model.ensemble.scaled(weight), baseline=weight * model.ensemble.baseline)
        ensembles.append(_recoded(scaled, model.schema, shared, len(derived)))
        derived += [
            Transform.of(feature, model.schema).recoded(shared) for feature in model.schema.derived
        ]
    unused_columns = frozenset.intersection(*(schema.unused_columns for schema in schemas))
    profile = merge_profiles([_recoded_profile(schema, shared) for schema in schemas])
    needs_dense = any(schema.needs_dense for schema in schemas)
    schema = replace(
        shared,
        derived=tuple(derived),
        unused_columns=unused_columns,
        needs_dense=needs_dense,
        profile=profile,
    )
    return replace(first, schema=schema, ensemble=reduce(Ensemble.followed_by, ensembles))
