"""A tree as one flat CASE, over columns named x0, x1 and so on.

A query's common table expressions.
"""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.formats.inputs import cannot_hold
from slopewood.formats.sql.dialects import DOUBLE, chain, exact, number
from slopewood.model.ensemble import Tree
from slopewood.predict.reference import linear_intercepts, padded_terms

NOTHING = "sw_null"  # a column that is always NULL
_LARGEST = exact(sys.float_info.max)
Operand = Callable[[str], str]


def hidden(constant: str) -> str:
    """A constant that the database takes for a variable."""
    return f"coalesce({NOTHING},{constant})"


def _paths(tree: Tree, operand: Operand) -> Iterator[tuple[int, list[str]]]:
    """Each leaf, with conditions that hold for its own rows and for no later leaf's.

    A test's first branch is the one that missing values avoid, as NULL fails every comparison.
    The second needs no condition, since the first one's rows have all been taken by then.
    """
    fields = "left", "column", "threshold", "missing_left", "first", "size"
    nodes = tree.nodes[list(fields)].tolist()
    waiting: list[tuple[int, dict[object, str]]] = [(0, {})]
    bounds: dict[str, float] = {}
    added: dict[object, str]
    while waiting:
        index, conditions = waiting.pop()
        left, column, threshold, missing_left, first, size = nodes[index]
        if not left:
            yield index, [*conditions.values()]
            continue
        if size:
            codes = ",".join(map(str, tree.categories[first : first + size].tolist()))
            added = {index: f"x{column} {'IN' if missing_left else 'NOT IN'} ({codes})"}
        else:
            condition = f"x{column}{'>=' if missing_left else '<'}{operand(exact(threshold))}"
            bounds[condition] = threshold if missing_left else -threshold
            earlier = conditions.get((column, missing_left), condition)
            added = {(column, missing_left): max(earlier, condition, key=bounds.__getitem__)}
        waiting.append((left + (not missing_left), conditions))
        waiting.append((left + missing_left, conditions | added))


def _term(term: tuple[float, float, float, float, int], operand: Operand) -> str:
    """NULL if the value is missing, or is infinite and not clamped."""
    slope, centre, low, high, column = term
    bounds = [
        f"WHEN x{column}{side}{operand(number(bound))} THEN {number(bound)}"
        if math.isfinite(bound)
        else f"WHEN x{column}{side}{operand(sign + _LARGEST)} THEN NULL"
        for side, sign, bound in (("<", "-", low), (">", "", high))
    ]
    clamped = f"CASE {' '.join(bounds)} ELSE x{column} END"
    return f"{operand(number(slope))}*({clamped} + {operand(number(-centre))})"


def _leaf(tree: Tree, index: int, operand: Operand) -> str:
    leaf = tree.nodes[index]
    value = number(leaf["value"])
    first = leaf["first"]
    size = leaf["size"]
    if not size:
        return value
    terms = [_term(term, operand) for term in tree.terms[first : first + size].tolist()]
    if leaf["fills_missing"]:
        terms = [f"coalesce({term},0)" for term in terms]
    return f"coalesce({chain(' + ', [operand(number(leaf['intercept'])), *terms])},{value})"


def _case(tree: Tree, operand: Operand, result: Callable[[int], str], sql_type: str) -> str:
    """The result for the node of a row's leaf."""
    *cases, (last, _) = _paths(tree, operand)
    # Without the cast, PostgreSQL would add the leaves up as slow decimals.
    otherwise = f"CAST({result(last)} AS {sql_type})"
    whens = [f"\nWHEN {chain(' AND ', tests)} THEN {result(index)}" for index, tests in cases]
    return f"CASE{''.join(whens)}\nELSE {otherwise} END" if whens else otherwise


def tree_expression(tree: Tree, operand: Operand) -> str:
    """A tree's output. `operand` wraps the constants that are compared or computed with."""
    return _case(tree, operand, lambda index: _leaf(tree, index, operand), DOUBLE)


def row_arrays(columns: list[int]) -> dict[str, str]:
    """What `from_arrays` reads: a 0 and the columns with slopes, and NULL or 0 for each."""
    values = "".join(f", x{j}" for j in columns)
    gaps = "".join(f", CASE WHEN x{j} IS NOT NULL THEN 0 END" for j in columns)
    zero = f"CAST(0 AS {DOUBLE})"
    return {"xs": f"ARRAY[{zero}{values}]", "gaps": f"ARRAY[{zero}{gaps}]"}


def suits_arrays(tree: Tree) -> bool:
    """Whether a tree has linear leaves, whose outputs are sure to be finite."""
    is_clamped = np.isfinite([tree.terms["low"], tree.terms["high"]]).all()
    return bool(len(tree.terms) and len(tree.nodes) > 1 and is_clamped)


def from_arrays(tree: Tree, name: str, columns: list[int], brackets: str) -> tuple[str, str]:
    """A row's leaf, and the tree's output from a column of that name.

    All leaves share one formula, whose constants come from arrays. That is several times less to
    plan than a formula for each leaf.
    """
    is_leaf = tree.nodes["left"] == 0
    leaves = tree.nodes[is_leaf]
    positions = is_leaf.cumsum().tolist()

    def picked(values: Array) -> str:
        listed = ",".join(map(repr, values.tolist())).join(brackets)
        return (
            f"(CAST('{listed}' AS {DOUBLE if values.dtype.kind == 'f' else 'INTEGER'}[]))[{name}]"
        )

    parts = [picked(linear_intercepts(leaves))]
    for terms in padded_terms(leaves, tree.terms, -1).T:
        place = picked(np.searchsorted(columns, terms["column"], "right") + 1)
        low, high, centre, slope = (picked(terms[x]) for x in ("low", "high", "centre", "slope"))
        # least and greatest skip NULL, so the gap puts it back.
        clamped = f"least(greatest(xs[{place}], {low}), {high})"
        parts.append(f"\n{slope} * ({clamped} - {centre} + gaps[{place}])")
    leaf = _case(tree, str, lambda index: str(positions[index]), "INTEGER")
    return leaf, f"coalesce({chain(' + ', parts)},\n{picked(leaves['value'])})"


TABLE = "input"
ROW = "sw_row"
MAX_COLUMNS = 1600  # in a step; PostgreSQL allows 1,664 and SQLite 2,000
_MAX_JOINS = 32  # in a step; SQLite allows 64 tables


class CommonTables:
    """Steps, each a table that follows from the one before. Its columns have fixed names."""

    def __init__(self) -> None:
        # Unless steps are materialised, databases copy their expressions into every use.
        self.steps = [
            f"sw_rows AS MATERIALIZED (SELECT row_number() OVER () AS {ROW}, * FROM {TABLE})"
        ]
        self.last = "sw_rows"
        self.columns = [ROW]

    def add(self, name: str, select: str, columns: Iterable[str]) -> None:
        """A step with these columns."""
        self.last = f"sw_{name}{len(self.steps)}"
        self.columns = list(columns)
        if len(self.columns) > MAX_COLUMNS:
            raise cannot_hold("SQL", f"a model that uses over {MAX_COLUMNS:,} columns")
        self.steps.append(f"{self.last} AS MATERIALIZED (\n{select})")

    def assign(self, name: str, values: dict[str, str], joins: Sequence[str] = ()) -> None:
        """A step that adds or replaces some columns. The table before is `t`."""
        if values:
            values = {column: f"t.{column}" for column in self.columns} | values
            listed = ",\n".join(f"{value} AS {column}" for column, value in values.items())
            self.add(name, "\n".join([f"SELECT {listed}\nFROM {self.last} t", *joins]), values)

    def join(self, name: str, tables: list[tuple[str, list[str], dict[str, str]]]) -> None:
        """Steps that look rows up: a key, rows that begin with one, and columns from `{0}`."""
        for start in range(0, len(tables), _MAX_JOINS):
            joins = []
            values: dict[str, str] = {}
            for key, rows, taken in tables[start : start + _MAX_JOINS]:
                table = f"sw_table{len(self.steps)}"
                names = ", ".join(["k", *(f"v{i}" for i in range(len(taken)))])
                self.steps.append(
                    f"{table}({names}) AS MATERIALIZED (VALUES\n({'),('.join(rows)}))"
                )
                joins.append(f"LEFT JOIN {table} ON {table}.k = {key}")
                for i, (column, value) in enumerate(taken.items()):
                    values[column] = value.format(f"{table}.v{i}")
            self.assign(name, values, joins)
