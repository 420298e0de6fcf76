"""Exporting a model as one SELECT, whose steps encode, derive, add the trees and link."""

import warnings
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood.data.transforms import values_at
from slopewood.errors import ParameterError
from slopewood.formats.inputs import (
    CellType,
    cannot_hold,
    cell_type,
    class_labels,
    encode_input,
    replacements_of,
    string_columns,
    used_columns,
    used_derived,
)
from slopewood.formats.sql.dialects import (
    DOUBLE,
    INFINITY,
    MAX_COLUMNS,
    ROW,
    TABLE,
    CommonTables,
    Dialect,
    Join,
    chain,
    exact,
    number,
)
from slopewood.formats.sql.strings import SqlStrings
from slopewood.formats.sql.tree_table import suit_tables, sums_from_tables
from slopewood.formats.sql.trees import (
    NOTHING,
    Operand,
    Spans,
    clamped_columns,
    from_arrays,
    hidden,
    row_arrays,
    spans_of,
    suits_arrays,
    tree_expression,
)
from slopewood.model.date_strings import DigitRun
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link, LinkOps, Model, inverse_link
from slopewood.model.preprocessing import FromTicks, Symbol, Value, total_offset
from slopewood.model.schema import KEY_BITS, Column, ColumnKind, DerivedFeature, Schema
from slopewood.model.text import Substrings

PREFIX = "sw_"
_PART_SIZE = 1000  # nodes and terms; DuckDB planned both 300 and 20,000 more slowly
_MAX_COMPARISONS = 2 * 10**7  # of constants with nodes, or about 0.2 s of SQLite's planning
_EACH = "<k>"  # in a column's name, stands for the number of each output in turn
_QUOTIENT = "({0} / {1})"
_PRIMITIVES = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    # The databases differ on dividing by zero.
    "divide": f"CASE WHEN {{1}} = 0 THEN {{0}} * {INFINITY} ELSE {_QUOTIENT} END",
    "negative": "(- {0})",
    "floor": "floor({0})",
    "sqrt": "sqrt({0})",
    "absolute": "abs({0})",
    "log": f"CASE WHEN {{0}} > 0 THEN ln({{0}}) WHEN {{0}} = 0 THEN -{INFINITY} END",
    # PostgreSQL raises an error where the result would round to 0 or to infinity.
    "exp": "CASE WHEN {0} < -700 THEN 0 WHEN {0} > 700 THEN exp(700e0) ELSE exp({0}) END",
    "equal": "({0} = {1})",
    "less": "({0} < {1})",
    "greater": "({0} > {1})",
    "bitwise_or": "({0} OR {1})",
    "where": "CASE WHEN {0} THEN {1} ELSE {2} END",
}
_PRIMITIVES["expm1"] = f"({_PRIMITIVES['exp']} - 1)"


def _expression(value: Value) -> str:
    return value.handle if isinstance(value, Symbol) else exact(float(value))


def _first_largest(margins: list[str], results: list[str]) -> str:
    """The result for the first largest margin, which is the first that no later one exceeds."""
    whens = []
    for k, margin in enumerate(margins):
        conditions = [f"{margin} >= {later}" for later in margins[k + 1 :]] or ["1 = 1"]
        whens.append(f"WHEN {chain(' AND ', conditions)} THEN {results[k]}")
    return f"CASE {' '.join(whens)} END"


class _SqlOps(LinkOps):
    """Writes the preprocessing steps and the link in SQL. A symbol is an expression.

    NULL stands for NaN. A lookup is a join, which `assign` puts in a step before its use.
    """

    primitives = _PRIMITIVES

    def __init__(self, model: Model, dialect: Dialect) -> None:
        self.query = CommonTables()
        self.strings = SqlStrings(self.query, dialect)
        self._dialect = dialect
        self._schema = model.schema
        self._outputs = range(model.ensemble.n_outputs)
        self._joins: list[Join] = []
        # Lookups with the same key share a table. Each has the name of a temporary column.
        self._lookups = defaultdict[str, dict[str, DerivedFeature]](dict)

    def feature(self, index: int) -> Symbol:
        return Symbol(self, f"x{index}")

    def assign(self, step: str, features: dict[int, Symbol], **others: str) -> None:
        """Add the steps that store some features, and other columns."""
        joins = [*self._joins, *map(_lookup_join, self._lookups, self._lookups.values())]
        self.query.join(f"{step}_joins", joins)
        values = {f"x{j}": x.handle for j, x in features.items() if x.handle != f"x{j}"}
        temporary = {name for sharing in self._lookups.values() for name in sharing}
        self.query.assign(step, values | others, dropped=temporary)
        self._joins.clear()
        self._lookups.clear()

    def emit(self, primitive: str, *operands: Value) -> Symbol:
        last = operands[-1]
        if primitive == _PRIMITIVES["divide"] and not isinstance(last, Symbol) and last != 0:
            primitive = _QUOTIENT
        return Symbol(self, primitive.format(*map(_expression, operands)))

    def all_missing(self, raw: int) -> Symbol:
        return self.feature(raw)  # which `_read` has made NULL

    def numbers(self, raw: int) -> Symbol:
        return self.feature(raw)

    def category_codes(self, raw: int, column: Column) -> Symbol:
        name = f"x{raw}"
        if not column.categories:
            return Symbol(self, f"CASE WHEN {name} IS NOT NULL THEN 0 END")
        is_number = cell_type(self._schema, raw) is CellType.NUMBER
        labels = [
            exact(float(label)) if is_number else self._dialect.literal(label)
            for label in column.categories
        ]
        rows = [f"{label},{code}" for code, label in enumerate(labels)]
        code = f"CASE WHEN t.{name} IS NOT NULL THEN coalesce({{0}}, {len(labels)}) END"
        self._joins.append(Join(f"t.{name}", rows, {name: code}))
        return self.feature(raw)

    def integers(self, raw: int, column: Column, convert: FromTicks) -> Symbol:
        return convert(self.feature(raw), cell_type(self._schema, raw).ticks_per_unit)

    def divmod(self, integers: Symbol, divisor: int) -> tuple[Symbol, Symbol]:
        number, remainder = integers.handle, self._dialect.remainder.format
        if divisor.bit_count() == 1:  # the three databases share no other form of remainder
            rest = f"({number} & {divisor - 1})"
        else:
            rest = f"({remainder(f'({remainder(number, divisor)} + {divisor})', divisor)})"
        return Symbol(self, f"(({number} - {rest}) / {divisor})"), Symbol(self, rest)

    def to_float(self, integers: Symbol) -> Symbol:
        return self.emit(f"CAST({{0}} AS {DOUBLE})", integers)

    def look_up(self, feature: DerivedFeature, codes: Sequence[Symbol]) -> Symbol:
        key = " + ".join(
            f"CAST(coalesce({code.handle} + 1, 0) AS BIGINT) * {1 << KEY_BITS * place}"
            for place, code in enumerate(reversed(codes))
        )
        name = f"lookup{sum(map(len, self._lookups.values()))}"
        self._lookups[key][name] = feature
        return Symbol(self, name)

    def text_length(self, column: int) -> Symbol:
        return Symbol(self, self.strings.length(column))

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Symbol:
        return Symbol(self, self.strings.substring_sum(column, substrings, weights))

    def digit_runs(self, column: int) -> list[DigitRun]:
        runs = self.strings.digit_runs(column)
        return [DigitRun(*(Symbol(self, field) for field in run)) for run in runs]

    def stored(self, *values: Value) -> list[Value]:
        names = [f"part{len(self.query.steps)}_{position}" for position in range(len(values))]
        cast = (f"CAST({_expression(value)} AS {DOUBLE})" for value in values)
        self.query.assign("parts", dict(zip(names, cast, strict=True)))
        return [Symbol(self, name) for name in names]

    def by_output(self, value: Symbol) -> list[str]:
        """Each output's expression."""
        return [value.handle.replace(_EACH, str(k)) for k in self._outputs]

    def _store_outputs(self, stem: str, values: Sequence[str]) -> Symbol:
        self.query.assign(stem, {f"{stem}{k}": value for k, value in enumerate(values)})
        return Symbol(self, stem + _EACH)

    def sort_levels(self, margins: Symbol, n_levels: int) -> Symbol:
        """Rank each target's levels, and then pick them by rank."""
        values, ranks, picks = self.by_output(margins), [], []
        for k, value in enumerate(values):
            level = k % n_levels
            group = range(k - level, k - level + n_levels)
            earlier = (f"{values[j]} {'<=' if j < k else '<'} {value}" for j in group if j != k)
            ranks.append(chain(" + ", [f"CAST({condition} AS INTEGER)" for condition in earlier]))
            whens = " ".join(f"WHEN rank{j} THEN {values[j]}" for j in group)
            picks.append(f"CASE {level} {whens} END")
        self._store_outputs("rank", ranks)
        return self._store_outputs("sorted", picks)

    def softmax(self, margins: Symbol) -> Symbol:
        values = self.by_output(margins)
        self.query.assign("largest", {"largest": _first_largest(values, values)})
        shifted = margins - Symbol(self, "largest")
        powers = self._store_outputs("power", self.by_output(np.exp(shifted)))
        self.query.assign("total", {"total": chain(" + ", self.by_output(powers))})
        return self.emit(_QUOTIENT, powers, Symbol(self, "total"))


def _lookup_join(key: str, features: dict[str, DerivedFeature]) -> Join:
    keys = np.unique(np.concatenate([feature.keys for feature in features.values()]))
    values = (map(exact, values_at(feature, keys).tolist()) for feature in features.values())
    rows = [",".join(row) for row in zip(map(str, keys), *values, strict=True)]
    columns = {
        name: f"CAST(coalesce({{0}}, {exact(feature.default)}) AS {DOUBLE})"
        for name, feature in features.items()
    }
    return Join(key, rows, columns)


def _read(schema: Schema, index: int, dialect: Dialect) -> str:
    """A raw column, cast to its `CellType`."""
    # SQLite reads an unknown name in quotes as text, unless a table precedes it.
    given = f"t.{dialect.identifier(schema.name(index))}"
    kind = schema.column(index).kind
    cell = cell_type(schema, index)
    if kind is ColumnKind.NOTHING:
        return f"CAST(NULL AS {DOUBLE})"
    if cell is CellType.NUMBER:
        return dialect.number.format(given)
    if cell is CellType.TEXT:
        return dialect.text.format(given)
    if cell is CellType.INTEGER:
        return f"CAST(NULLIF(CAST({given} AS TEXT), '') AS BIGINT)"
    template = dialect.duration if kind is ColumnKind.DURATIONS else dialect.date
    if template is None:
        raise ParameterError.of(
            "column {column} holds {}, which each database reads in its own way; give {format} "
            "'sqlite', 'duckdb' or 'postgresql'.",
            kind,
            column=schema.name(index),
        )
    return template.format(given)


def _refuse_similar_names(schema: Schema, dialect: Dialect) -> None:
    seen: dict[bytes, str] = {}
    for name in ROW, *(schema.names or ()):
        if (other := seen.get(dialect.folded(name))) is not None:
            raise cannot_hold(
                "SQL",
                f"two columns named {other!r} and {name!r}, as a database may ignore letter case "
                "and cut long names short",
            )
        seen[dialect.folded(name)] = name


def _add_features(ops: _SqlOps, model: Model, dialect: Dialect) -> None:
    schema, columns = model.schema, used_columns(model)
    ops.query.assign("read", {f"x{j}": _read(schema, j, dialect) for j in columns})
    ops.strings.normalise(string_columns(model), replacements_of(schema))
    dates = [j for j in columns if schema.column(j).date_order]
    for index in dates:  # one at a time, as each needs many temporary columns
        kept = {*ops.query.columns}
        seconds = encode_input(ops, schema, index).handle
        ops.query.assign("date", {f"x{index}": seconds}, dropped={*ops.query.columns} - kept)
    ops.assign("encoded", {j: encode_input(ops, schema, j) for j in columns if j not in dates})
    derived = {}
    for index, transform in used_derived(model).items():
        value = transform.compute(ops, [*map(ops.feature, transform.feature.sources)])
        # Arithmetic on infinities gives NULL in SQLite, but NaN in the other two.
        without_nan = ops.emit(f"NULLIF({{0}}, {INFINITY} - {INFINITY})", value)
        derived[index] = (
            value if transform.takes_codes or index in schema.text_features else without_nan
        )
    ops.assign("derived", derived, **{NOTHING: f"CAST(NULL AS {DOUBLE})"})


def _part(
    ensemble: Ensemble,
    trees: Ints,
    source: str,
    operand: Operand,
    has_arrays: bool,
    sloped: list[int],
    spans: Spans,
) -> str:
    """A SELECT of each row's sums over some trees. `sloped` lists the features in `row_arrays`."""
    sums = [["0"] for _ in range(ensemble.n_outputs)]
    inner = [ROW, "xs", "gaps"]
    for index in trees.tolist():
        tree = ensemble.tree(index)
        name = f"tree{index}"
        if has_arrays and suits_arrays(tree):
            case, output = from_arrays(tree, name, sloped)
        else:
            case = tree_expression(tree, operand, spans)
            output = name if has_arrays else case
        inner.append(f"{case} AS {name}")
        sums[index % ensemble.n_outputs].append(output)
    if has_arrays:  # OFFSET keeps a CASE from being copied into each of its uses
        source = "(SELECT " + ",\n".join(inner) + f"\nFROM {source} OFFSET 0) t"
    totals = ",\n".join(chain(" +\n", outputs) for outputs in sums)
    return f"SELECT {ROW}, NULL,\n{totals}\nFROM {source}"


def _add_trees(query: CommonTables, ensemble: Ensemble, offset: str, dialect: Dialect) -> None:
    """Sum parts of the ensemble, each in a separate SELECT."""
    is_in_table = suit_tables(ensemble) & dialect.has_lists
    trees = np.flatnonzero(~is_in_table)
    cases = ensemble.regrouped(trees, trees)
    sizes = cases.starts[:, 0] + cases.starts[:, 2]
    n_constants = len(np.unique(cases.nodes["threshold"])) + 4 * len(cases.terms)
    is_large = n_constants * int(sizes[-1]) > _MAX_COMPARISONS
    operand = hidden if dialect.hides_constants and is_large else str
    sloped = np.unique(cases.terms["column"]).tolist()
    parts = sizes[:-1] // max(_PART_SIZE, sizes[-1] // dialect.max_parts + 1)
    spans: Spans = {}
    if has_arrays := dialect.has_arrays and bool(sloped):
        query.assign("arrays", row_arrays(sloped))
        parts += trees // (MAX_COLUMNS - 3)  # each tree is a column
    elif len(query.columns) + len(sloped) <= MAX_COLUMNS:
        spans = spans_of(cases.terms)
        query.assign("clamped", clamped_columns(spans))
    starts = (f"CAST({number(x)} AS {DOUBLE}) AS m{k}" for k, x in enumerate(ensemble.baseline))
    selects = [f"SELECT {ROW}, {offset} AS shift, {', '.join(starts)} FROM {query.last}"]
    selects += sums_from_tables(query, ensemble, np.flatnonzero(is_in_table))
    for part in np.unique(parts):
        chosen = trees[parts == part]
        selects.append(_part(ensemble, chosen, query.last, operand, has_arrays, sloped, spans))
    margins = [f"m{k}" for k in range(ensemble.n_outputs)]
    totals = ", ".join(f"sum({margin}) + sum(shift) AS {margin}" for margin in margins)
    union = "\nUNION ALL\n".join(selects)
    select = f"SELECT {ROW}, {totals} FROM (\n{union}\n) t GROUP BY {ROW}"
    query.add("trees", select, [ROW, *margins])


def _named(stem: str, values: list[str]) -> dict[str, str]:
    """Values by their columns' names, which are numbered if there are several."""
    if len(values) == 1:
        return {stem: values[0]}
    return {f"{stem}_{k}": value for k, value in enumerate(values)}


def _distinct_names(names: list[str], model: Model, dialect: Dialect) -> list[str]:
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


def _result_columns(ops: _SqlOps, model: Model, dialect: Dialect) -> dict[str, str]:
    """The predictions and probabilities, by their columns' names."""
    outputs = Symbol(ops, f"m{_EACH}")
    margins = ops.by_output(outputs)

    def predictions(values: Symbol) -> list[str]:
        return ops.by_output(inverse_link(ops, model.link, model.n_levels, values))

    if model.classes is None:
        return _named("prediction", predictions(outputs))
    names = class_labels(model)
    labels = [*map(dialect.literal, names)]
    if len(labels) > 2:
        results = {"prediction": _first_largest(margins, labels)}
    else:
        chosen = [
            f"CASE WHEN {margin} > 0 THEN {labels[1]} ELSE {labels[0]} END" for margin in margins
        ]
        results = _named("prediction", chosen)
    if model.link is Link.IDENTITY:
        return results
    is_distinct = len({dialect.folded(f"probability_{name}") for name in names}) == len(names)
    n_columns = len(margins) if len(results) > 1 else len(names)
    suffixes = names if is_distinct and len(results) == 1 else range(n_columns)
    of_first_class = predictions(-outputs) if len(margins) == 1 else []
    probabilities = zip(suffixes, of_first_class + predictions(outputs), strict=True)
    return results | {f"probability_{suffix}": probability for suffix, probability in probabilities}


def to_bytes(model: Model, has_predictions: bool, dialect: Dialect) -> bytes:
    """The query's text."""
    schema = model.schema
    _refuse_similar_names(schema, dialect)
    ops = _SqlOps(model, dialect)
    query = ops.query
    _add_features(ops, model, dialect)
    offset = total_offset(schema, {j: ops.feature(j) for j in schema.offset_columns})
    _add_trees(query, model.ensemble, _expression(offset), dialect)
    margins = _named("margin", query.columns[1:])
    results = (_result_columns(ops, model, dialect) if has_predictions else {}) | margins
    query.assign("results", {f"y{k}": value for k, value in enumerate(results.values())})
    names = map(dialect.identifier, _distinct_names([*results], model, dialect))
    listed = "".join(f",\ns.y{k} AS {name}" for k, name in enumerate(names))
    steps = ",\n".join(query.steps)
    return (
        f"-- A model that slopewood exported, for {dialect.title}.\n"
        f"-- It scores the table or view named {TABLE}, which only the first step names.\n"
        f"{dialect.preamble}WITH {steps}\nSELECT r.*{listed}\n"
        f"FROM sw_rows r JOIN {query.last} s ON s.{ROW} = r.{ROW}\nORDER BY r.{ROW}\n"
    ).encode()
