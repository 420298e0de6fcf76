"""A model as one SELECT, in steps: read the columns, derive others, add the trees, link.

From a step that holds the margins m0, m1 and so on to a query's results.
"""

import warnings
from collections import defaultdict

import numpy as np

from slopewood._runtime.arrays import Ints
from slopewood.data.transforms import CALENDAR, calendar_column, look_up
from slopewood.errors import ParameterError
from slopewood.formats.formulas import SYMBOLS, Formula
from slopewood.formats.inputs import (
    MICROSECONDS,
    Cell,
    cannot_hold,
    cell_of,
    class_labels,
    own_columns,
)
from slopewood.formats.sql.dialects import (
    DOUBLE,
    INFINITY,
    Dialect,
    chain,
    exact,
    number,
)
from slopewood.formats.sql.trees import (
    MAX_COLUMNS,
    NOTHING,
    ROW,
    TABLE,
    CommonTables,
    Operand,
    from_arrays,
    hidden,
    row_arrays,
    suits_arrays,
    tree_expression,
)
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link, Model
from slopewood.model.schema import KEY_BITS, LOOKUPS, ColumnKind, DerivedFeature, Operation, Schema
from slopewood.predict.reference import tree_columns

PREFIX = "sw_"


def _exp(power: str) -> str:
    """PostgreSQL raises an error where the result would round to 0 or to infinity."""
    return (
        f"CASE WHEN {power} < -700 THEN 0 WHEN {power} > 700 THEN exp(700e0) ELSE exp({power}) END"
    )


def _first_largest(margins: list[str], results: list[str]) -> str:
    """The earliest margin that no later one exceeds is the earliest of the largest."""
    whens = (
        f"WHEN {chain(' AND ', [f'{own} >= {later}' for later in margins[k + 1 :]] or ['1 = 1'])} "
        f"THEN {results[k]}"
        for k, own in enumerate(margins)
    )
    return f"CASE {' '.join(whens)} END"


def _sort_levels(query: CommonTables, margins: list[str], n_levels: int) -> list[str]:
    """Rank each target's levels, and then pick them by rank."""
    groups = [margins[k : k + n_levels] for k in range(0, len(margins), n_levels)]
    ranks = {}
    picks = []
    for group in groups:
        for k, own in enumerate(group):
            before = [f"{x} <= {own}" for x in group[:k]] + [f"{x} < {own}" for x in group[k + 1 :]]
            ranks[f"r{own}"] = chain(" + ", [f"CAST({test} AS INTEGER)" for test in before])
            picks.append(f"CASE {k} {' '.join(f'WHEN r{x} THEN {x}' for x in group)} END")
    query.assign("ranks", ranks)
    return picks


def _linked(query: CommonTables, model: Model, margins: list[str]) -> list[str]:
    if model.n_levels > 1:
        margins = _sort_levels(query, margins, model.n_levels)
    if model.link is Link.SOFTMAX:
        query.assign("largest", {"largest": _first_largest(margins, margins)})
        query.assign("powers", {f"e{own}": _exp(f"{own} - largest") for own in margins})
        query.assign("total", {"total": chain(" + ", [f"e{own}" for own in margins])})
        return [f"e{own} / total" for own in margins]
    if model.link is Link.LOGIT:
        is_binary = model.classes is not None and len(margins) == 1
        powers = ["m0", "-m0"] if is_binary else [f"-({own})" for own in margins]
        return [f"1 / (1 + {_exp(power)})" for power in powers]
    if model.link is Link.IDENTITY:
        return margins
    return [_exp(own) + " - 1" * (model.link is Link.LOG_1P) for own in margins]


def named(stem: str, values: list[str]) -> dict[str, str]:
    """Values by their columns' names, which are numbered if there are several."""
    if len(values) == 1:
        return {stem: values[0]}
    return {f"{stem}_{k}": value for k, value in enumerate(values)}


def distinct_names(names: list[str], model: Model, dialect: Dialect) -> list[str]:
    """The results' names, with a prefix on any that a column of the training table has."""
    roles = (name for role in model.roles.values() for name in role)
    taken = {dialect.folded(name) for name in (*(model.schema.names or ()), *roles)}
    distinct = []
    for wanted in names:
        name = wanted
        while dialect.folded(name) in taken:
            name = f"{PREFIX}{name}"
        if name != wanted:
            warnings.warn(
                f"the table has a column {wanted!r}, so the query names that result {name!r}.",
                UserWarning,
                stacklevel=5,
            )
        taken.add(dialect.folded(name))
        distinct.append(name)
    return distinct


def result_columns(query: CommonTables, model: Model, dialect: Dialect) -> dict[str, str]:
    """The predictions and probabilities, by their columns' names."""
    margins = query.columns[1:]
    if model.classes is None:
        return named("prediction", _linked(query, model, margins))
    names = class_labels(model)
    labels = [*map(dialect.literal, names)]
    if len(labels) > 2:
        results = {"prediction": _first_largest(margins, labels)}
    else:
        chosen = [f"CASE WHEN {own} > 0 THEN {labels[1]} ELSE {labels[0]} END" for own in margins]
        results = named("prediction", chosen)
    if model.link is Link.IDENTITY:
        return results
    is_distinct = len({dialect.folded(f"probability_{name}") for name in names}) == len(names)
    n_columns = len(margins) if len(results) > 1 else len(names)
    suffixes = names if is_distinct and len(results) == 1 else range(n_columns)
    chances = zip(suffixes, _linked(query, model, margins), strict=True)
    return results | {f"probability_{suffix}": chance for suffix, chance in chances}


_PART_SIZE = 1000  # nodes and terms; DuckDB planned both 300 and 20,000 more slowly
_MAX_COMPARISONS = 2 * 10**7  # of constants with nodes, or about 0.2 s of SQLite's planning


def _read(schema: Schema, index: int, dialect: Dialect) -> str:
    """A column in the type of its cell."""
    # SQLite reads an unknown name in quotes as text, unless a table precedes it.
    given = f"t.{dialect.identifier(schema.name(index))}"
    kind = schema.column(index).kind
    cell = cell_of(schema, index)
    if kind is ColumnKind.NOTHING:
        return f"CAST(NULL AS {DOUBLE})"
    if cell is Cell.NUMBER:
        return dialect.number.format(given)
    if cell is Cell.TEXT:
        return dialect.text.format(given)
    if cell is Cell.WHOLE:
        return f"CAST(NULLIF(CAST({given} AS TEXT), '') AS BIGINT)"
    template = dialect.duration if kind is ColumnKind.DURATIONS else dialect.date
    if template is None:
        raise ParameterError(
            f"column {schema.name(index)!r} holds {kind}, which each database reads in its own "
            "way; give the format 'sqlite', 'duckdb' or 'postgresql'."
        )
    return template.format(given)


def _from_origin(column: str, origin: int, cell: Cell, dialect: Dialect) -> str:
    unit = MICROSECONDS if cell is Cell.TIME else 2**32
    rest = f"({column} & {unit - 1})"
    if cell is Cell.TIME:  # which only the dialects of a single database read
        rest = dialect.remainder.format(
            f"({dialect.remainder.format(column, unit)} + {unit})", unit
        )
    whole = f"CAST(({column} - {rest}) / {unit} AS {DOUBLE})"
    if cell is Cell.TIME:
        return f"{whole} - {origin} + CAST({rest} AS {DOUBLE}) / {unit}"
    # Subtracting by halves is exact and cannot overflow.
    return f"({whole} - {origin // unit}) * {unit} + ({rest} - {origin % unit})"


def _encode(query: CommonTables, schema: Schema, indices: list[int], dialect: Dialect) -> None:
    seen: dict[bytes, str] = {}
    for name in ROW, *(schema.names or ()):
        if (other := seen.get(dialect.folded(name))) is not None:
            raise cannot_hold(
                "SQL",
                f"two columns named {other!r} and {name!r}, as a database may ignore letter case "
                "and cut long names short",
            )
        seen[dialect.folded(name)] = name
    query.assign("read", {f"x{j}": _read(schema, j, dialect) for j in indices})
    shifted = {}
    tables = []
    for index in indices:
        column = schema.column(index)
        cell = cell_of(schema, index)
        name = f"x{index}"
        if column.kind is ColumnKind.CATEGORIES and not column.categories:
            shifted[name] = f"CASE WHEN {name} IS NOT NULL THEN 0 END"
        elif column.kind is ColumnKind.CATEGORIES:
            labels = [
                exact(float(label)) if cell is Cell.NUMBER else dialect.literal(label)
                for label in column.categories
            ]
            rows = [f"{label},{code}" for code, label in enumerate(labels)]
            code = f"CASE WHEN t.{name} IS NOT NULL THEN coalesce({{0}}, {len(labels)}) END"
            tables.append((f"t.{name}", rows, {name: code}))
        elif cell is not Cell.NUMBER:
            shifted[name] = _from_origin(name, column.origin, cell, dialect)
    query.assign("origins", shifted)
    query.join("codes", tables)


def _computed(derived: DerivedFeature, schema: Schema) -> str:
    first, last = f"x{derived.sources[0]}", f"x{derived.sources[-1]}"
    if derived.operation in CALENDAR:
        return str(calendar_column(derived, schema, Formula(first)))
    if derived.operation not in SYMBOLS:
        low, high = map(exact, derived.masked)
        return f"CASE WHEN {first} < {low} OR {first} > {high} THEN {first} END"
    result = f"{first} {SYMBOLS[derived.operation]} {last}"
    if derived.min_divisor > 0:
        floor, last = exact(derived.min_divisor), f"abs({last})" if derived.abs_divisor else last
        result = f"{first} / CASE WHEN {last} < {floor} THEN {floor} ELSE {last} END"
    elif derived.operation is Operation.RATIO:  # the databases differ on dividing by zero
        result = f"CASE WHEN {last} = 0 THEN {first} * {INFINITY} ELSE {result} END"
    return f"NULLIF({result}, {INFINITY} - {INFINITY})"  # NaN, or in SQLite NULL


def _derive(query: CommonTables, schema: Schema, indices: list[int]) -> None:
    computed = {}
    lookups = defaultdict[tuple[int, ...], dict[str, DerivedFeature]](dict)
    for index in indices:
        derived = schema.derived[index - schema.n_columns]
        if derived.operation in LOOKUPS:
            lookups[derived.sources][f"x{index}"] = derived
        else:
            computed[f"x{index}"] = _computed(derived, schema)
    tables = []
    for sources, sharing in lookups.items():
        key = " + ".join(
            f"CAST(coalesce(t.x{source} + 1, 0) AS BIGINT) * {1 << KEY_BITS * place}"
            for place, source in enumerate(reversed(sources))
        )
        keys = np.unique(np.concatenate([derived.keys for derived in sharing.values()]))
        values = (map(exact, look_up(derived, keys).tolist()) for derived in sharing.values())
        rows = [",".join(row) for row in zip(map(str, keys), *values, strict=True)]
        taken = {
            name: f"CAST(coalesce({{0}}, {exact(derived.default)}) AS {DOUBLE})"
            for name, derived in sharing.items()
        }
        tables.append((key, rows, taken))
    query.join("lookups", tables)
    query.assign("derived", computed | {NOTHING: f"CAST(NULL AS {DOUBLE})"})


def _offset(schema: Schema) -> str:
    parts = ["0"]
    if schema.offset is not None:
        parts.append(f"(x{schema.offset} + {schema.column(schema.offset).origin})")
    if schema.exposure is not None:
        own = f"(x{schema.exposure} + {schema.column(schema.exposure).origin})"
        parts.append(f"CASE WHEN {own} > 0 THEN ln({own}) WHEN {own} = 0 THEN -{INFINITY} END")
    return " + ".join(parts)


def _part(
    ensemble: Ensemble,
    trees: Ints,
    source: str,
    operand: Operand,
    brackets: str | None,
    sloped: list[int],
) -> str:
    """A SELECT of each row's sums over some trees. `sloped` has the columns in the row's arrays."""
    sums = [["0"] for _ in range(ensemble.n_outputs)]
    inner = [ROW, "xs", "gaps"]
    for index in trees.tolist():
        tree = ensemble.tree(index)
        name = f"tree{index}"
        if brackets and suits_arrays(tree):
            case, output = from_arrays(tree, name, sloped, brackets)
        else:
            case = tree_expression(tree, operand)
            output = name if brackets else case
        inner.append(f"{case} AS {name}")
        sums[index % ensemble.n_outputs].append(output)
    if brackets:  # OFFSET keeps a CASE from being copied into each of its uses
        source = "(SELECT " + ",\n".join(inner) + f"\nFROM {source} OFFSET 0) t"
    totals = ",\n".join(chain(" +\n", outputs) for outputs in sums)
    return f"SELECT {ROW}, NULL,\n{totals}\nFROM {source}"


def _add_trees(query: CommonTables, ensemble: Ensemble, offset: str, dialect: Dialect) -> None:
    """Sum parts of the ensemble, each in a SELECT of its own."""
    sizes = ensemble.starts[:, 0] + ensemble.starts[:, 2]
    n_constants = len(np.unique(ensemble.nodes["threshold"])) + 4 * len(ensemble.terms)
    is_large = n_constants * int(sizes[-1]) > _MAX_COMPARISONS
    operand = hidden if dialect.hides_constants and is_large else str
    sloped = np.unique(ensemble.terms["column"]).tolist()
    trees = np.arange(ensemble.n_trees)
    parts = sizes[:-1] // max(_PART_SIZE, sizes[-1] // dialect.max_parts + 1)
    if brackets := dialect.brackets if sloped else None:
        query.assign("arrays", row_arrays(sloped))
        parts += trees // (MAX_COLUMNS - 3)  # each tree is a column
    starts = (f"CAST({number(x)} AS {DOUBLE}) AS m{k}" for k, x in enumerate(ensemble.baseline))
    selects = [f"SELECT {ROW}, {offset} AS shift, {', '.join(starts)} FROM {query.last}"]
    for part in np.unique(parts):
        selects.append(_part(ensemble, trees[parts == part], query.last, operand, brackets, sloped))
    margins = [f"m{k}" for k in range(ensemble.n_outputs)]
    totals = ", ".join(f"sum({margin}) + sum(shift) AS {margin}" for margin in margins)
    union = "\nUNION ALL\n".join(selects)
    select = f"SELECT {ROW}, {totals} FROM (\n{union}\n) t GROUP BY {ROW}"
    query.add("trees", select, [ROW, *margins])


def to_bytes(model: Model, has_predictions: bool, dialect: Dialect) -> bytes:
    """The query's text."""
    schema = model.schema
    query = CommonTables()
    _encode(query, schema, own_columns(model), dialect)
    _derive(query, schema, [j for j in tree_columns(model.ensemble) if j >= schema.n_columns])
    _add_trees(query, model.ensemble, _offset(schema), dialect)
    margins = named("margin", query.columns[1:])
    results = (result_columns(query, model, dialect) if has_predictions else {}) | margins
    query.assign("results", {f"y{k}": value for k, value in enumerate(results.values())})
    names = map(dialect.identifier, distinct_names([*results], model, dialect))
    listed = "".join(f",\ns.y{k} AS {name}" for k, name in enumerate(names))
    steps = ",\n".join(query.steps)
    return (
        f"-- A model that slopewood exported, for {dialect.title}.\n"
        f"-- It scores the table or view named {TABLE}, which only the first step names.\n"
        f"{dialect.preamble}WITH {steps}\nSELECT r.*{listed}\n"
        f"FROM sw_rows r JOIN {query.last} s ON s.{ROW} = r.{ROW}\nORDER BY r.{ROW}\n"
    ).encode()
