"""Feature engineering: the derived features to try, none of which can break a constraint."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.boosting.constraints import FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset
from slopewood.data.date_order import date_columns
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LOOKUPS, ColumnKind, DerivedFeature, Operation, Schema

# A count feature needs a column with this many categories, or a pair with more combinations.
_COUNTED_CATEGORIES, _COUNTED_PAIRS = 32, 1000
# A divisor with both signs comes arbitrarily near 0, so its floor is this quantile of its sizes.
_SIGNED_FLOOR_LEVEL = 0.02


def extended(schema: Schema, derived: list[DerivedFeature]) -> Schema:
    """A schema with further derived features, after those that it has."""
    return replace(schema, derived=(*schema.derived, *derived))


def is_free(schema: Schema, constraints: FeatureConstraints, column: int) -> bool:
    """Whether features may be derived from a column."""
    is_aside = column in (schema.offset, schema.exposure)
    return not (is_aside or constraints.signs[column]) and constraints.weights.get(column, 1) > 0


def counts(schema: Schema) -> list[DerivedFeature]:
    """Count encodings of the columns that are target-encoded and have many categories."""
    means = {d.sources[0] for d in schema.derived if d.operation is Operation.MEAN}
    return [
        DerivedFeature(Operation.COUNT, (column,))
        for column, size in category_counts(schema).items()
        if column in means and size >= _COUNTED_CATEGORIES
    ]


def gains(ensemble: Ensemble, schema: Schema) -> Floats:
    """The total gain of the splits on each feature."""
    splits = ensemble.nodes[ensemble.nodes["left"] > 0]
    amounts = np.nan_to_num(splits["gain"].clip(0), posinf=0.0)
    return np.bincount(splits["column"], amounts, schema.n_inputs).astype(np.float64)


def strongest(schema: Schema, constraints: FeatureConstraints, gain: Floats) -> list[int]:
    """The columns that may be combined, by falling gain, with that of their derived features."""
    totals = gain[: schema.n_columns].copy()
    np.add.at(totals, [derived.sources[0] for derived in schema.derived], gain[schema.n_columns :])
    ranked = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist()
    # A date that trees may not use can still give the time since another one.
    ranked += [
        column for column in date_columns(schema) if column in schema.unused_columns - {*ranked}
    ]
    return [column for column in ranked if is_free(schema, constraints, column)]


def numeric_pairs(
    train: Dataset, constraints: FeatureConstraints, ranked: list[int], n_columns: int
) -> list[DerivedFeature]:
    """Arithmetic on each pair of the top numeric columns, and the time between two dates."""
    schema, numbers, comm = train.table.schema, list[int](), train.labels.comm
    n_rows = comm.allreduce_sum(len(train.labels))
    probes = comm.rows_with_ids(np.arange(0, n_rows, n_rows // 1000 + 1))
    for column in ranked:
        if len(numbers) < n_columns and schema.column(column).kind is not ColumnKind.CATEGORIES:
            values = comm.allgather_arrays(train.table.column(column)[probes])
            # A split on a binary column already does all that arithmetic with it could.
            if len(np.unique(values)) > 2:
                numbers.append(column)
    floors = {column: _divisor_floor(train, column) for column in numbers}
    found = []
    for pair in filter(constraints.may_interact, combinations(numbers, 2)):
        first, second = map(schema.column, pair)
        if first.kind is not second.kind:
            continue
        found.append(DerivedFeature(Operation.DIFFERENCE, pair))
        if first.kind is ColumnKind.NUMBERS and not (first.origin or second.origin):
            floor, is_signed = floors[pair[1]]
            ratio = DerivedFeature(Operation.RATIO, pair, min_divisor=floor, abs_divisor=is_signed)
            found += [
                DerivedFeature(Operation.SUM, pair),
                DerivedFeature(Operation.PRODUCT, pair),
                ratio,
            ]
    return found


def _divisor_floor(train: Dataset, column: int) -> tuple[float, bool]:
    """The minimum that a column is raised to as a divisor, and whether it has negative values.

    A plain ratio jumps from +∞ to −∞ as its divisor passes 0. With a floor, a value below the
    training range acts as the lowest one in it. A column with both signs divides by its size.
    """
    values, comm = (
        train.table.exact_column(column)[train.collective_splitter().rows],
        train.labels.comm,
    )
    is_signed, sizes = comm.allreduce_any((values < 0).any()), np.abs(values[np.isfinite(values)])
    if not comm.allreduce_any(sizes.any()):
        return 1.0, is_signed
    level = _SIGNED_FLOOR_LEVEL if is_signed else 1e-12
    floor = float(comm.allreduce_quantile(sizes[sizes > 0], None, level))
    # Halving keeps a divisor of 0 distinct from the smallest other one.
    return floor / 2 if comm.allreduce_any(not sizes.all()) else floor, is_signed


def categorical_pairs(
    schema: Schema,
    constraints: FeatureConstraints,
    ranked: list[int],
    n_columns: int,
    n_encodings: int,
) -> list[DerivedFeature]:
    """The target encoding, and perhaps the count, of each pair of the top categorical columns."""
    sizes, found = category_counts(schema), []
    columns = [column for column in ranked if column in sizes][:n_columns]
    for pair in filter(constraints.may_interact, combinations(columns, 2)):
        found += [DerivedFeature(Operation.MEAN, pair, statistic=k) for k in range(n_encodings)]
        if sizes[pair[0]] * sizes[pair[1]] > _COUNTED_PAIRS:
            found.append(DerivedFeature(Operation.COUNT, pair))
    return found


def best_of(
    candidates: list[DerivedFeature], gain: Floats, n_arithmetic: int, n_lookups: int
) -> list[DerivedFeature]:
    """The arithmetic features and the lookups that gained most."""
    ranked = [candidates[i] for i in np.argsort(-gain, kind="stable") if gain[i] > 0]
    arithmetic = [d for d in ranked if d.operation not in LOOKUPS][:n_arithmetic]
    lookups = [d for d in ranked if d.operation in LOOKUPS][:n_lookups]
    return arithmetic + sorted(lookups, key=lambda lookup: lookup.sources)
