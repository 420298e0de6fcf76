"""A tree as one flat SQL CASE, over features named x0, x1 and so on."""

import math
import sys
from collections.abc import Callable, Iterator

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.formats.sql.dialects import DOUBLE, chain, exact, number
from slopewood.model.ensemble import Tree
from slopewood.predict.reference import linear_intercepts, padded_terms

NOTHING = "sw_null"  # a column that is always NULL
_LARGEST = exact(sys.float_info.max)
Operand = Callable[[str], str]


def hidden(constant: str) -> str:
    """Disguise a constant as a variable. `Dialect.hides_constants` gives the reason."""
    return f"coalesce({NOTHING},{constant})"


def _paths(tree: Tree, operand: Operand) -> Iterator[tuple[int, list[str]]]:
    """Each leaf, with conditions that hold for its rows and for no later leaf's.

    A split's first branch is the one that missing values do not take, as NULL fails any comparison.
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
    """A linear leaf's term. It is NULL if the value is missing, or is infinite and unclamped."""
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
    """A CASE that gives `result(node)` for the leaf that a row reaches."""
    *cases, (last, _) = _paths(tree, operand)
    # Without the cast, PostgreSQL would add the leaves up as slow decimals.
    otherwise = f"CAST({result(last)} AS {sql_type})"
    whens = [
        f"\nWHEN {chain(' AND ', conditions)} THEN {result(index)}" for index, conditions in cases
    ]
    return f"CASE{''.join(whens)}\nELSE {otherwise} END" if whens else otherwise


def tree_expression(tree: Tree, operand: Operand) -> str:
    """A tree's output. `operand` wraps the constants that are compared or computed with."""
    return _case(tree, operand, lambda index: _leaf(tree, index, operand), DOUBLE)


def row_arrays(columns: list[int]) -> dict[str, str]:
    """The arrays that `from_arrays` reads.

    `xs` has a 0 and then the features with slopes. `gaps` has NULL where `xs` has, and otherwise 0.
    """
    values = "".join(f", x{j}" for j in columns)
    gaps = "".join(f", CASE WHEN x{j} IS NOT NULL THEN 0 END" for j in columns)
    zero = f"CAST(0 AS {DOUBLE})"
    return {"xs": f"ARRAY[{zero}{values}]", "gaps": f"ARRAY[{zero}{gaps}]"}


def suits_arrays(tree: Tree) -> bool:
    """Whether a tree has linear leaves, and their outputs are sure to be finite."""
    is_clamped = np.isfinite([tree.terms["low"], tree.terms["high"]]).all()
    return bool(len(tree.terms) and len(tree.nodes) > 1 and is_clamped)


def from_arrays(tree: Tree, name: str, columns: list[int], brackets: str) -> tuple[str, str]:
    """Expressions for a row's leaf, and for the tree's output given that leaf in column `name`.

    All leaves share one formula, whose constants come from arrays. The database plans that several
    times faster than a formula for each leaf.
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
        # least and greatest ignore NULL, so adding the gap makes a missing value NULL again.
        clamped = f"least(greatest(xs[{place}], {low}), {high})"
        parts.append(f"\n{slope} * ({clamped} - {centre} + gaps[{place}])")
    leaf = _case(tree, str, lambda index: str(positions[index]), "INTEGER")
    return leaf, f"coalesce({chain(' + ', parts)},\n{picked(leaves['value'])})"
