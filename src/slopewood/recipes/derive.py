"""Derived columns that may help, and never break a constraint."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from slopewood.arrays import Floats
from slopewood.model.ensemble import Ensemble, copy_records
from slopewood.model.schema import ARITHMETIC, LOOKUPS, Derived, Kind, Operation, Schema
from slopewood.training.columns import ColumnRules, category_counts
from slopewood.training.examples import Examples

_COUNTED_CATEGORIES = 32
_COUNTED_PAIRS = 1000
_DAY = 86400
# Each part needs the dates to span a few of its cycles.
_CYCLES = {
    Operation.HOUR: _DAY,
    Operation.WEEKDAY: 7 * _DAY,
    Operation.DAY: 31 * _DAY,
    Operation.DAY_OF_YEAR: 365 * _DAY,
}


def extended(schema: Schema, derived: list[Derived]) -> Schema:
    """A schema with further columns, after those that it has."""
    return replace(schema, derived=(*schema.derived, *derived))


def _is_free(schema: Schema, rules: ColumnRules, column: int) -> bool:
    is_aside = column in (schema.offset, schema.exposure)
    return not (is_aside or rules.signs[column]) and rules.weights.get(column, 1) > 0


def single_columns(train: Examples, schema: Schema, rules: ColumnRules) -> list[Derived]:
    """Counts of the categories that have a mean target, and the calendar parts of dates."""
    means = {own.sources[0] for own in schema.derived}
    found = [
        Derived(Operation.COUNT, (column,))
        for column, size in category_counts(schema).items()
        if column in means and size >= _COUNTED_CATEGORIES
    ]
    weight = train.truth.weight
    for column, described in schema.encoded.items():
        if described.kind in (Kind.DATES, Kind.ZONED_DATES) and _is_free(schema, rules, column):
            seconds = train.table.column(column)
            seconds = seconds[np.isfinite(seconds) & (True if weight is None else weight > 0)]
            ends = np.array([seconds.max(initial=-np.inf), -seconds.min(initial=np.inf)])
            span = train.truth.shard.max(ends).sum()
            found += [Derived(part, (column,)) for part, own in _CYCLES.items() if span > 1.5 * own]
    return found


def gains(ensemble: Ensemble, schema: Schema) -> Floats:
    """The gain of all splits on each column, own or derived."""
    tests = ensemble.nodes[ensemble.nodes["left"] > 0]
    shares = np.nan_to_num(tests["gain"].clip(0), posinf=0.0)
    return np.bincount(tests["column"], shares, schema.n_inputs).astype(np.float64)


def strongest(schema: Schema, rules: ColumnRules, gain: Floats) -> list[int]:
    """The table's own columns that may be combined, by falling gain."""
    own = gain[: schema.n_columns].copy()
    np.add.at(own, [derived.sources[0] for derived in schema.derived], gain[schema.n_columns :])
    ranked = np.argsort(-own, kind="stable")[: np.count_nonzero(own)].tolist()
    return [column for column in ranked if _is_free(schema, rules, column)]


def number_pairs(
    train: Examples, rules: ColumnRules, ranked: list[int], n_columns: int
) -> list[Derived]:
    """Arithmetic on each two of the first numeric columns, and the time between two dates."""
    schema, numbers, shard = train.table.schema, list[int](), train.truth.shard
    n_rows = shard.sum(len(train.truth))
    probes = shard.find(np.arange(0, n_rows, n_rows // 1000 + 1))
    for column in ranked:
        if len(numbers) < n_columns and schema.column(column).kind is not Kind.CATEGORIES:
            values = shard.joined(train.table.column(column)[probes])
            # A split on a flag does all that arithmetic with it could.
            if len(np.unique(values)) > 2:
                numbers.append(column)
    found = []
    for pair in filter(rules.may_interact, combinations(numbers, 2)):
        first, second = map(schema.column, pair)
        if first.kind is second.kind:
            is_plain = first.kind is Kind.NUMBERS and not (first.origin or second.origin)
            found += [Derived(own, pair) for own in (ARITHMETIC if is_plain else ARITHMETIC[:1])]
    return found


def category_pairs(
    schema: Schema, rules: ColumnRules, ranked: list[int], n_columns: int, n_statistics: int
) -> list[Derived]:
    """The mean target, and perhaps the count, of each two of the first columns of categories."""
    sizes, found = category_counts(schema), []
    columns = [column for column in ranked if column in sizes][:n_columns]
    for pair in filter(rules.may_interact, combinations(columns, 2)):
        found += [Derived(Operation.MEAN, pair, statistic=k) for k in range(n_statistics)]
        if sizes[pair[0]] * sizes[pair[1]] > _COUNTED_PAIRS:
            found.append(Derived(Operation.COUNT, pair))
    return found


def best_of(
    candidates: list[Derived], gain: Floats, n_numbers: int, n_lookups: int
) -> list[Derived]:
    """The candidates of each sort that gained most."""
    ranked = [candidates[i] for i in np.argsort(-gain, kind="stable") if gain[i] > 0]
    numbers = [own for own in ranked if own.operation not in LOOKUPS][:n_numbers]
    lookups = [own for own in ranked if own.operation in LOOKUPS][:n_lookups]
    return numbers + sorted(lookups, key=lambda own: own.sources)


def pruned(schema: Schema, ensemble: Ensemble) -> tuple[Schema, Ensemble]:
    """Drop the unused derived columns, except those that stand in for a column."""
    nodes, terms = copy_records(ensemble.nodes), copy_records(ensemble.terms)
    is_kept = np.arange(schema.n_inputs) < schema.n_columns
    is_kept[nodes["column"][nodes["left"] > 0]] = is_kept[terms["column"]] = True
    for index, own in enumerate(schema.derived, schema.n_columns):
        is_kept[index] |= own.operation is Operation.MEAN and len(own.sources) == 1
    numbers = np.cumsum(is_kept) - 1
    nodes["column"], terms["column"] = numbers[nodes["column"]], numbers[terms["column"]]
    derived = [own for i, own in enumerate(schema.derived, schema.n_columns) if is_kept[i]]
    return replace(schema, derived=tuple(derived)), replace(ensemble, nodes=nodes, terms=terms)
