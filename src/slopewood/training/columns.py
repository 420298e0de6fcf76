"""The parameters that name columns, as arrays by column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.data.features import Feature
from slopewood.data.references import by_column, find_column, find_columns
from slopewood.errors import ParameterError
from slopewood.growth.sampling import Choices
from slopewood.losses.base import Loss
from slopewood.losses.classification import Hinge
from slopewood.model.model import Link
from slopewood.model.schema import Derived, Kind, Operation, Schema
from slopewood.params.declare import LIST, PENALTY, Interval
from slopewood.params.shared import Params

MANY_CATEGORIES = 16
_LEAST_WEIGHT = 1e-12


def with_roles(schema: Schema, offset: Any, exposure: Any) -> Schema:
    """Set aside the offset and exposure columns."""
    roles = {}
    for role, reference in ("offset", offset), ("exposure", exposure):
        if reference is not None:
            roles[role] = position = find_column(schema, reference, role, is_ordered=True)
            if (kind := schema.column(position).kind) is not Kind.NUMBERS:
                raise ParameterError(
                    f"{role} names {reference!r}, which holds {kind}, not numbers."
                )
    if len(set(roles.values())) < len(roles):
        raise ParameterError(f"offset and exposure both name {offset!r}.")
    unsplit = schema.unsplit | set(roles.values())
    return replace(
        schema, offset=roles.get("offset"), exposure=roles.get("exposure"), unsplit=unsplit
    )


def category_counts(schema: Schema) -> dict[int, int]:
    """How many categories each column of them has."""
    return {j: len(c.categories) for j, c in schema.encoded.items() if c.kind is Kind.CATEGORIES}


def with_statistics(schema: Schema, params: Params, n_statistics: int) -> Schema:
    """Replace the columns that `target_statistics` asks for. A line needs numbers throughout."""
    asked = params.target_statistics
    counts = category_counts(schema)
    is_flag = isinstance(asked, bool | np.bool_)
    is_auto = isinstance(asked, str) and asked == "auto"
    if is_flag or is_auto:
        least = 0 if params.booster == "linear" else np.inf if is_auto else MANY_CATEGORIES + 1
        columns = [j for j, count in counts.items() if count >= least and (is_auto or asked)]
    else:
        columns = find_columns(schema, asked, "target_statistics")
        for column in set(columns) - set(counts):
            raise ParameterError(
                f"target_statistics names {schema.name(column)!r}, which holds no categories."
            )
    for column in set(counts) - set(columns) if params.booster == "linear" else ():
        raise ParameterError(
            f"booster='linear' needs target_statistics for column {schema.name(column)!r}."
        )
    means = [
        Derived(Operation.MEAN, (j,), statistic=k) for j in columns for k in range(n_statistics)
    ]
    return replace(schema, derived=(*schema.derived, *means), unsplit=schema.unsplit | set(columns))


@dataclass(frozen=True)
class ColumnRules:
    """What may be done with each column, own or derived."""

    signs: Floats
    has_slope: Array
    extrapolated: list[int]
    weights: dict[int, float]
    groups: list[set[int]] | None

    @classmethod
    def of(cls, params: Params, schema: Schema, loss: Loss) -> "ColumnRules":
        """Check the parameters against a table's columns."""
        signs = np.zeros(schema.n_inputs)
        has_slope = np.ones(schema.n_inputs, bool)
        for column, sign in by_column(
            schema, params.monotone_constraints, "monotone_constraints"
        ).items():
            if sign not in Interval(at_least=-1, at_most=1) or sign % 1:
                raise ParameterError(
                    f"monotone_constraints must be -1, 0 or 1; got {sign!r} for "
                    f"{schema.name(column)!r}."
                )
            if sign:
                signs[
                    find_columns(
                        schema,
                        schema.names[column] if schema.names else column,
                        "monotone_constraints",
                        True,
                    )
                ] = sign
        is_multiclass = loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)
        if is_multiclass and signs.any():
            raise ParameterError("monotone_constraints have no meaning with three classes or more.")
        if params.linear_features is not None:
            listed = set(find_columns(schema, params.linear_features, "linear_features", True))
            has_slope[:] = False
            has_slope[[*listed]] = True
            has_slope[schema.n_columns :] = [
                listed.issuperset(own.sources) for own in schema.derived
            ]
        has_slope[[*category_counts(schema), *schema.unsplit]] = False
        weights = by_column(schema, params.feature_weights, "feature_weights")
        for column, weight in weights.items():
            if weight not in PENALTY:
                raise ParameterError(
                    f"feature_weights must be {PENALTY}; got {weight!r} for "
                    f"{schema.name(column)!r}."
                )
        extrapolated = find_columns(schema, params.extrapolate, "extrapolate", True)
        return cls(
            signs, has_slope, extrapolated, weights, _groups(schema, params.interaction_constraints)
        )

    def may_interact(self, columns: Sequence[int]) -> bool:
        """Whether some of the table's own columns may share a path."""
        return (
            self.groups is None
            or len(set(columns)) == 1
            or any(g.issuperset(columns) for g in self.groups)
        )

    def choices(self, params: Params, schema: Schema, features: Sequence[Feature]) -> Choices:
        """How nodes pick among these features."""
        columns, ranks = np.unique(
            np.array([f.column for f in features], np.int64), return_inverse=True
        )
        sources = (
            [schema.sources(j) for j in columns.tolist()]
            if self.weights or self.groups is not None
            else []
        )
        weights = np.array([min(self.weights.get(j, 1.0) for j in own) for own in sources], float)
        softness = 1 / np.maximum(weights / (weights.max(initial=0) or 1), _LEAST_WEIGHT)
        members = [[group.issuperset(own) for group in self.groups or ()] for own in sources]
        owners = [own[0] if len(own) == 1 else -1 for own in sources if self.groups is not None]
        return Choices(
            ranks=ranks,
            softness=softness if self.weights else np.empty(0),
            shares=(
                float(params.colsample),
                float(params.colsample_bylevel),
                float(params.colsample_bynode),
            ),
            member_of=np.array(members, bool).reshape(len(sources), len(self.groups or ())),
            owners=np.array(owners, np.int64),
            key=np.zeros(1, np.int64),
            is_kept=np.ones(len(columns), bool),
            priorities=np.zeros((2, len(columns))),
        )


def _groups(schema: Schema, given: Any) -> list[set[int]] | None:
    if given is None:
        return None
    for group in given:
        if group not in LIST:
            raise ParameterError(
                f"interaction_constraints must be a list of lists; it holds {group!r}."
            )
    return [set(find_columns(schema, group, "interaction_constraints")) for group in given]
