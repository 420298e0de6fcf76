"""Derived columns that may help, and never break a constraint."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.boosting.constraints import FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset
from slopewood.data.date_order import date_columns
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LOOKUPS, ColumnKind, DerivedFeature, Operation, Schema

_COUNTED_CATEGORIES = 32
_COUNTED_PAIRS = 1000
_SIGNED_FLOOR_LEVEL = 0.02  # sizes come as near to 0 as chance has it, so the least is no floor


def extended(schema: Schema, derived: list[DerivedFeature]) -> Schema:
    """A schema with further columns, after those that it has."""
    return replace(schema, derived=(*schema.derived, *derived))


def is_free(schema: Schema, rules: FeatureConstraints, column: int) -> bool:
    """Whether features may be derived from a column."""
    is_aside = column in (schema.offset, schema.exposure)
    return not (is_aside or rules.signs[column]) and rules.weights.get(column, 1) > 0


def counts(schema: Schema) -> list[DerivedFeature]:
    """Counts of the categories that have a mean target."""
    means = {own.sources[0] for own in schema.derived if own.operation is Operation.MEAN}
    return [
        DerivedFeature(Operation.COUNT, (column,))
        for column, size in category_counts(schema).items()
        if column in means and size >= _COUNTED_CATEGORIES
    ]


def gains(ensemble: Ensemble, schema: Schema) -> Floats:
    """The gain of all splits on each column, own or derived."""
    tests = ensemble.nodes[ensemble.nodes["left"] > 0]
    shares = np.nan_to_num(tests["gain"].clip(0), posinf=0.0)
    return np.bincount(tests["column"], shares, schema.n_inputs).astype(np.float64)


def strongest(schema: Schema, rules: FeatureConstraints, gain: Floats) -> list[int]:
    """The table's own columns that may be combined, by falling gain."""
    own = gain[: schema.n_columns].copy()
    np.add.at(own, [derived.sources[0] for derived in schema.derived], gain[schema.n_columns :])
    ranked = np.argsort(-own, kind="stable")[: np.count_nonzero(own)].tolist()
    # A date that trees may not use can still give the time since another one.
    ranked += [
        column for column in date_columns(schema) if column in schema.unused_columns - {*ranked}
    ]
    return [column for column in ranked if is_free(schema, rules, column)]


def number_pairs(
    train: Dataset, rules: FeatureConstraints, ranked: list[int], n_columns: int
) -> list[DerivedFeature]:
    """Arithmetic on each two of the first numeric columns, and the time between two dates."""
    schema, numbers, comm = train.table.schema, list[int](), train.labels.comm
    n_rows = comm.allreduce_sum(len(train.labels))
    probes = comm.find(np.arange(0, n_rows, n_rows // 1000 + 1))
    for column in ranked:
        if len(numbers) < n_columns and schema.column(column).kind is not ColumnKind.CATEGORIES:
            values = comm.allgather_arrays(train.table.column(column)[probes])
            # A split on a flag does all that arithmetic with it could.
            if len(np.unique(values)) > 2:
                numbers.append(column)
    floors = {column: _divisor_floor(train, column) for column in numbers}
    found = []
    for pair in filter(rules.may_interact, combinations(numbers, 2)):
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
    """The least that a column counts for as a divisor, and whether it has negative values.

    A plain ratio jumps from +∞ to −∞ as its divisor passes 0. With a floor, a value below the
    training range acts as the lowest one in it. A column with both signs divides by its size.
    """
    values, comm = train.table.exact_column(column)[train.splitter.rows], train.labels.comm
    is_signed, sizes = comm.allreduce_any((values < 0).any()), np.abs(values[np.isfinite(values)])
    if not comm.allreduce_any(sizes.any()):
        return 1.0, is_signed
    level = _SIGNED_FLOOR_LEVEL if is_signed else 1e-12
    floor = float(comm.allreduce_quantile(sizes[sizes > 0], None, level))
    return floor / 2 if comm.allreduce_any(not sizes.all()) else floor, is_signed  # 0 stays apart


def category_pairs(
    schema: Schema, rules: FeatureConstraints, ranked: list[int], n_columns: int, n_encodings: int
) -> list[DerivedFeature]:
    """The mean target, and perhaps the count, of each two of the first columns of categories."""
    sizes, found = category_counts(schema), []
    columns = [column for column in ranked if column in sizes][:n_columns]
    for pair in filter(rules.may_interact, combinations(columns, 2)):
        found += [DerivedFeature(Operation.MEAN, pair, statistic=k) for k in range(n_encodings)]
        if sizes[pair[0]] * sizes[pair[1]] > _COUNTED_PAIRS:
            found.append(DerivedFeature(Operation.COUNT, pair))
    return found


def best_of(
    candidates: list[DerivedFeature], gain: Floats, n_numbers: int, n_lookups: int
) -> list[DerivedFeature]:
    """The candidates of each sort that gained most."""
    ranked = [candidates[i] for i in np.argsort(-gain, kind="stable") if gain[i] > 0]
    numbers = [own for own in ranked if own.operation not in LOOKUPS][:n_numbers]
    lookups = [own for own in ranked if own.operation in LOOKUPS][:n_lookups]
    return numbers + sorted(lookups, key=lambda own: own.sources)
