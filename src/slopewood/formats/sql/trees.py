"""A tree as one flat CASE, over columns named x0, x1 and so on."""

import math
import sys
from collections.abc import Callable, Iterator

from slopewood.formats.sql.dialects import DOUBLE, chain, exact, number
from slopewood.model.ensemble import Tree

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
    value, first, size = number(leaf["value"]), leaf["first"], leaf["size"]
    if not size:
        return value
    terms = [_term(term, operand) for term in tree.terms[first : first + size].tolist()]
    if leaf["fills_missing"]:
        terms = [f"coalesce({term},0)" for term in terms]
    return f"coalesce({chain(' + ', [operand(number(leaf['intercept'])), *terms])},{value})"


def tree_expression(tree: Tree, operand: Operand) -> str:
    """A tree's output. `operand` wraps the constants that are compared or computed with."""
    *cases, (last, _) = _paths(tree, operand)
    # Without the cast, PostgreSQL would add the leaves up as slow decimals.
    otherwise = f"CAST({_leaf(tree, last, operand)} AS {DOUBLE})"
    whens = [
        f"\nWHEN {chain(' AND ', conditions)} THEN {_leaf(tree, index, operand)}"
        for index, conditions in cases
    ]
    return f"CASE{''.join(whens)}\nELSE {otherwise} END" if whens else otherwise
