"""Applying the parameters that name columns: constraints, offsets and target encoding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.config.declaration import LIST, PENALTY, Interval
from slopewood.config.resolve import Config
from slopewood.data.binning import Feature
from slopewood.data.table import Table
from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
from slopewood.losses.classification import Hinge
from slopewood.model.model import Link
from slopewood.model.schema import (
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Schema,
    by_column,
    find_column,
    find_columns,
)
from slopewood.tree.sampling import FeatureSampling

# Columns with more categories are target-encoded. Encoding every categorical column raised the
# error on the diamonds table by 38%.
MANY_CATEGORIES = 16
_MIN_WEIGHT = 1e-12


def with_roles(schema: Schema, offset: Any, exposure: Any) -> Schema:
    """Mark the offset and exposure columns, which are not features."""
    roles = {}
    for role, reference in ("offset", offset), ("exposure", exposure):
        if reference is not None:
            roles[role] = position = find_column(schema, reference, role, is_ordered=True)
            if (kind := schema.column(position).kind) is not ColumnKind.NUMBERS:
                raise ParameterError.of(
                    "{parameter} names {column}, which holds {}, not numbers.",
                    kind,
                    parameter=role,
                    column=reference,
                )
    if len(set(roles.values())) < len(roles):
        raise ParameterError.of("{offset} and {exposure} both name {column}.", column=offset)
    unused_columns = schema.unused_columns | set(roles.values())
    return replace(
        schema,
        offset=roles.get("offset"),
        exposure=roles.get("exposure"),
        unused_columns=unused_columns,
    )


def with_ranks(table: Table, constraints: Any) -> Schema:
    """Let trees see each constrained, ordered categorical column as its categories' ranks."""
    schema = table.schema
    for index, sign in by_column(schema, constraints, "monotone_constraints").items():
        is_categorical = schema.column(index).kind is ColumnKind.CATEGORIES
        if is_categorical and sign in (-1, 1) and (order := table.values(index).order):
            ranks = np.arange(len(order))
            # A missing or undeclared category counts as the middle one.
            rank = DerivedFeature(
                Operation.RANK, (index,), ranks + 1, ranks.astype(float), float(len(order) // 2)
            )
            schema = replace(
                schema,
                encoded={**schema.encoded, index: Column(ColumnKind.CATEGORIES, order)},
                derived=(*schema.derived, rank),
                unused_columns=schema.unused_columns | {index},
            )
    return schema


def without_group_column(schema: Schema, config: Config, loss: Loss) -> Schema:
    """Keep trees off the `validation_group` column, as the groups to be predicted are new."""
    if config.validation_group is None:
        return schema
    column = find_column(schema, config.validation_group, "validation_group")
    if FeatureConstraints.of(config, schema, loss).is_required(column):
        return schema
    return replace(schema, unused_columns=schema.unused_columns | {column})


def category_counts(schema: Schema) -> dict[int, int]:
    """The number of categories in each categorical column."""
    return {
        j: len(c.categories) for j, c in schema.encoded.items() if c.kind is ColumnKind.CATEGORIES
    }


def _encoded_columns(schema: Schema, config: Config) -> list[int]:
    """The columns to target-encode. The linear booster needs all categorical ones encoded."""
    asked = config.target_statistics
    counts = {j: n for j, n in category_counts(schema).items() if j not in schema.unused_columns}
    is_linear = config.booster == "linear"
    if isinstance(asked, bool):
        suited = [j for j, count in counts.items() if is_linear or count > MANY_CATEGORIES]
        columns = suited if asked else []
    else:
        columns = find_columns(schema, asked, "target_statistics")
    if numeric := set(columns) - set(category_counts(schema)):
        raise ParameterError.of(
            "{target_statistics} names {column}, which holds no categories.",
            column=schema.name(min(numeric)),
        )
    if is_linear and (left_out := set(counts) - set(columns)):
        raise ParameterError.of(
            "{booster:'linear'} needs {target_statistics} for column {column}.",
            column=schema.name(min(left_out)),
        )
    return columns


def with_target_encoding(schema: Schema, config: Config, n_encodings: int) -> Schema:
    """Replace categorical columns by target encodings, whose values are learned later."""
    columns = _encoded_columns(schema, config)
    means = _means(columns, n_encodings)
    return replace(
        schema,
        derived=(*schema.derived, *means),
        unused_columns=schema.unused_columns | set(columns),
    )


def with_dropped_encodings(schema: Schema, config: Config, n_encodings: int) -> Schema:
    """For a warm start, restore the target encodings that were pruned because no tree used them."""
    group = config.validation_group
    columns = category_counts(schema).keys() & schema.unused_columns
    columns -= set() if group is None else {find_column(schema, group, "validation_group")}
    columns -= {j for j, sign in by_column(schema, config.monotone_constraints, "").items() if sign}
    kept = {(d.sources, d.statistic) for d in schema.derived if d.operation is Operation.MEAN}
    means = [
        mean
        for mean in _means(sorted(columns), n_encodings)
        if (mean.sources, mean.statistic) not in kept
    ]
    return replace(schema, derived=(*schema.derived, *means))


def _means(columns: list[int], n_encodings: int) -> list[DerivedFeature]:
    return [
        DerivedFeature(Operation.MEAN, (j,), statistic=k)
        for j in columns
        for k in range(n_encodings)
    ]


@dataclass(frozen=True)
class FeatureConstraints:
    """What the parameters allow for each feature, whether it is a column or derived from some."""

    signs: Floats  # by feature: the monotone constraint
    has_slope: Array  # by feature: whether a linear model may use it
    extrapolated: list[int]  # the columns whose trend continues
    weights: dict[int, float]  # by column, for feature sampling
    groups: list[set[int]] | None  # the sets of columns that may interact

    @classmethod
    def of(cls, config: Config, schema: Schema, loss: Loss) -> "FeatureConstraints":
        """Check the parameters against a table's columns."""
        return cls(
            signs=_signs(schema, config.monotone_constraints, loss),
            has_slope=_has_slope(schema, config.linear_features),
            weights=_weights(schema, config.feature_weights),
            extrapolated=find_columns(schema, config.extrapolate, "extrapolate", is_ordered=True),
            groups=_groups(schema, config.interaction_constraints),
        )

    def is_required(self, column: int) -> bool:
        """Whether the user has said how the model must depend on a column."""
        return bool(self.signs[column]) or column in self.extrapolated

    def may_interact(self, columns: Sequence[int]) -> bool:
        """Whether some columns may be on one path through a tree."""
        return (
            self.groups is None
            or len(set(columns)) == 1
            or any(g.issuperset(columns) for g in self.groups)
        )

    def choices(
        self, config: Config, schema: Schema, features: Sequence[Feature]
    ) -> FeatureSampling:
        """The sampling weights and interaction constraints by which nodes choose among features."""
        by_feature = np.array([feature.column for feature in features], np.int64)
        columns, ranks = np.unique(by_feature, return_inverse=True)
        needs_sources = self.weights or self.groups is not None
        sources = [schema.sources(j) for j in columns.tolist()] if needs_sources else []
        weights = np.array([min(self.weights.get(j, 1.0) for j in used) for used in sources], float)
        inverse = 1 / np.maximum(weights / (weights.max(initial=0) or 1), _MIN_WEIGHT)
        in_group = [[group.issuperset(used) for group in self.groups or ()] for used in sources]
        owners = [used[0] if len(used) == 1 else -1 for used in sources if self.groups is not None]
        return FeatureSampling(
            columns=ranks,
            inverse_weights=inverse if self.weights else np.empty(0),
            shares=(
                float(config.colsample),
                float(config.colsample_bylevel),
                float(config.colsample_bynode),
            ),
            in_group=np.array(in_group, bool).reshape(len(sources), len(self.groups or ())),
            sources=np.array(owners, np.int64),
            key=np.zeros(1, np.int64),
            is_kept=np.ones(len(columns), bool),
            priorities=np.zeros((2, len(columns))),
        )


def _signs(schema: Schema, given: Any, loss: Loss) -> Floats:
    signs = np.zeros(schema.n_inputs)
    for column, sign in by_column(schema, given, "monotone_constraints").items():
        if sign not in Interval(at_least=-1, at_most=1) or sign % 1:
            raise ParameterError.of(
                "{monotone_constraints} must be -1, 0 or 1; got {!r} for {column}.",
                sign,
                column=schema.name(column),
            )
        if sign:
            # By name, as a position could be taken for another column's name.
            reference = schema.names[column] if schema.names else column
            find_columns(schema, reference, "monotone_constraints")
            if (
                schema.column(column).kind is ColumnKind.CATEGORIES
                and column not in schema.unused_columns
            ):
                raise ParameterError.of(
                    "{monotone_constraints} names {column}, which holds categories without an "
                    "order. Give it an ordered categorical type.",
                    column=schema.name(column),
                )
            signs[column] = sign
    for index, derived in enumerate(schema.derived, schema.n_columns):
        if derived.operation is Operation.RANK:
            signs[index] = signs[derived.sources[0]]
        elif derived.operation is Operation.MEAN and signs[derived.sources[0]]:
            raise ParameterError.of(
                "{monotone_constraints} names {column}, which {target_statistics} replaces by its "
                "mean target.",
                column=schema.name(derived.sources[0]),
            )
    is_multiclass = loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)
    if is_multiclass and signs.any():
        raise ParameterError.of(
            "{monotone_constraints} have no meaning with three classes or more."
        )
    return signs


def _has_slope(schema: Schema, given: Any) -> Array:
    has_slope = np.full(schema.n_inputs, given is None)
    if given is not None:
        listed = set(find_columns(schema, given, "linear_features", is_ordered=True))
        has_slope[[*listed]] = True
        has_slope[schema.n_columns :] = [listed.issuperset(d.sources) for d in schema.derived]
    has_slope[[*category_counts(schema), *schema.unused_columns]] = False
    return has_slope


def _weights(schema: Schema, given: Any) -> dict[int, float]:
    weights = by_column(schema, given, "feature_weights")
    for column, weight in weights.items():
        if weight not in PENALTY:
            raise ParameterError.of(
                "{feature_weights} must be {}; got {!r} for {column}.",
                PENALTY,
                weight,
                column=schema.name(column),
            )
    return weights


def _groups(schema: Schema, given: Any) -> list[set[int]] | None:
    if given is None:
        return None
    for group in given:
        if group not in LIST:
            raise ParameterError.of(
                "{interaction_constraints} must be a list of lists; it holds {!r}.", group
            )
    return [set(find_columns(schema, group, "interaction_constraints")) for group in given]
