"""A tree as one SQL CASE, over features named x0, x1 and so on."""

import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Records
from slopewood.formats.sql.dialects import DOUBLE, chain, exact, is_short, number
from slopewood.model.ensemble import Tree
from slopewood.predict.reference import linear_intercepts, padded_terms

NOTHING = "n"  # a column that is always NULL
_LARGEST = exact(sys.float_info.max)
_MAX_NESTING = 6  # SQLite's parser has a stack of 100, and each CASE takes 6 places
_MAX_CANCELLATION = 2.0**16  # a shorter formula may multiply its rounding error by up to this
_MAX_OFFSET = 2.0**8  # the same, for a range's distance from 0 over its width
_SPARE = re.compile(r"(\.0)?e0$|(?<![\d.])0(?=\.\d*[1-9])")
Operand = Callable[[str], str]
Spans = Mapping[int, tuple[float, float]]


def hidden(constant: str) -> str:
    """Disguise a constant as a variable. `Dialect.hides_constants` gives the reason."""
    return f"coalesce({NOTHING},{constant})"


def _brief(literal: str) -> str:
    """A literal without its spare characters, for a place where it can only become a float64."""
    return _SPARE.sub("", literal)


def _condition(tree: Tree, node: tuple[Any, ...], operand: Operand) -> str:
    """What holds in the branch that missing values do not take, as NULL fails any comparison."""
    _, column, threshold, missing_left, first, size = node
    if not size:
        literal = _brief(number(threshold)) if is_short(threshold) else exact(threshold)
        return f"x{column}{'>=' if missing_left else '<'}{operand(literal)}"
    codes = ",".join(map(str, tree.categories[first : first + size].tolist()))
    return f"x{column} {'IN' if missing_left else 'NOT IN'}({codes})"


def _branches(
    tree: Tree, nodes: list[tuple[Any, ...]], root: int, is_flat: bool, operand: Operand
) -> Iterator[tuple[int, list[str]]]:
    """The branches of one CASE: nodes, with conditions that hold for their rows and no later ones.

    A split's second branch needs no condition, since the first one's rows have been taken by then.
    Its first is left to a nested CASE, unless this one `is_flat`.
    """
    waiting: list[tuple[int, dict[object, str]]] = [(root, {})]
    bounds: dict[str, float] = {}
    added: dict[object, str]
    while waiting:
        index, conditions = waiting.pop()
        left, column, threshold, missing_left, _, size = nodes[index]
        if not left or (conditions and not is_flat):
            yield index, [*conditions.values()]
            continue
        condition = _condition(tree, nodes[index], operand)
        if size:
            added = {index: condition}
        else:
            bounds[condition] = threshold if missing_left else -threshold
            earlier = conditions.get((column, missing_left), condition)
            added = {(column, missing_left): max(earlier, condition, key=bounds.__getitem__)}
        waiting.append((left + (not missing_left), conditions))
        waiting.append((left + missing_left, conditions | added))


def _clamped(column: int, low: float, high: float, operand: Operand) -> str:
    """A clamped feature. It is NULL if the value is missing, or is infinite and unclamped."""
    bounds = [
        f"WHEN x{column}{side}{operand(number(bound))} THEN {number(bound)}"
        if math.isfinite(bound)
        else f"WHEN x{column}{side}{operand(sign + _LARGEST)} THEN NULL"
        for side, sign, bound in (("<", "-", low), (">", "", high))
    ]
    return f"CASE {' '.join(bounds)} ELSE x{column} END"


def spans_of(terms: Records) -> Spans:
    """For each feature, the range that contains those of all its clamped terms."""
    terms = terms[np.isfinite(terms["high"] - terms["low"])]
    by_column = {j: terms[terms["column"] == j] for j in np.unique(terms["column"]).tolist()}
    return {j: (its["low"].min(), its["high"].max()) for j, its in by_column.items()}


def clamped_columns(spans: Spans) -> dict[str, str]:
    """The columns that `tree_expression` reads for some spans."""
    return {f"c{j}": _clamped(j, low, high, str) for j, (low, high) in spans.items()}


def _leaf(tree: Tree, index: int, operand: Operand, spans: Spans) -> str:
    """A leaf's output. Where it is precise, a short formula clamps each term's feature.

    That is clamp(x, low, high) = (|x - low| - |x - high| + low + high) / 2.
    """
    leaf = tree.nodes[index]
    intercept, first, terms = float(leaf["intercept"]), leaf["first"], []

    def constant(value: float) -> str:
        return operand(_brief(number(value)))

    for slope, centre, low, high, j in tree.terms[first : first + leaf["size"]].tolist():
        least, most = spans.get(j, (-math.inf, math.inf))
        is_precise = most - least <= _MAX_CANCELLATION * (high - low) < math.inf
        if is_precise and not leaf["fills_missing"]:
            intercept += slope * ((low - centre) + (high - centre)) / 2
            # Far from 0, the bounds need every bit, which DuckDB loses from a decimal.
            write = _brief if abs(low) <= _MAX_OFFSET * (high - low) else str
            to_low, to_high = (
                f"abs(c{j}{'+' if bound < 0 else '-'}{operand(write(number(abs(bound))))})"
                for bound in (low, high)
            )
            terms.append(f"{constant(slope / 2)}*({to_low}-{to_high})")
        else:
            moved = f"{_clamped(j, low, high, operand)} + {operand(number(-centre))}"
            term = f"{constant(slope)}*({moved})"
            terms.append(f"coalesce({term},0)" if leaf["fills_missing"] else term)
    value = _brief(number(leaf["value"]))
    return f"coalesce({chain('+', [constant(intercept), *terms])},{value})" if terms else value


def _case(tree: Tree, operand: Operand, result: Callable[[int, bool], str]) -> str:
    """A CASE that gives `result(node, is_last)` for the leaf that a row reaches."""
    nodes = tree.nodes[["left", "column", "threshold", "missing_left", "first", "size"]].tolist()

    def below(root: int, nesting: int) -> str:
        *cases, (last, _) = _branches(tree, nodes, root, nesting == _MAX_NESTING, operand)
        whens = "".join(
            f"\nWHEN {chain(' AND ', conditions)} THEN {below(index, nesting + 1)}"
            for index, conditions in cases
        )
        return f"CASE{whens} ELSE {result(last, True)} END" if whens else result(last, not root)

    return below(0, 1)


def tree_expression(tree: Tree, operand: Operand, spans: Spans) -> str:
    """A tree's output. `operand` wraps the constants that are compared or computed with."""

    def result(index: int, is_last: bool) -> str:
        output = _leaf(tree, index, operand, spans)
        # Unless one branch is a float64, PostgreSQL takes the leaves for slow decimals.
        return hidden(output) if is_last and not tree.nodes[index]["size"] else output

    return _case(tree, operand, result)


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


def from_arrays(tree: Tree, name: str, columns: list[int]) -> tuple[str, str]:
    """Expressions for a row's leaf, and for the tree's output given that leaf in column `name`.

    All leaves share one formula, whose constants come from arrays. The database plans that several
    times faster than a formula for each leaf.
    """
    is_leaf = tree.nodes["left"] == 0
    leaves = tree.nodes[is_leaf]
    positions = is_leaf.cumsum().tolist()

    def picked(values: Array) -> str:
        listed = ",".join(repr(x).removesuffix(".0") for x in values.tolist()).join("{}")
        return (
            f"(CAST('{listed}' AS {DOUBLE if values.dtype.kind == 'f' else 'INTEGER'}[]))[{name}]"
        )

    intercepts, padded = linear_intercepts(leaves), padded_terms(leaves, tree.terms, -1)
    is_folded = (abs(padded["centre"]) <= _MAX_OFFSET * (padded["high"] - padded["low"])).all()
    if is_folded:  # the centres become part of the intercepts
        intercepts = intercepts - (padded["slope"] * padded["centre"]).sum(axis=1)
    parts = [picked(intercepts)]
    for terms in padded.T:
        place = picked(np.searchsorted(columns, terms["column"], "right") + 1)
        low, high, slope = (picked(terms[x]) for x in ("low", "high", "slope"))
        clamped = f"least(greatest(xs[{place}], {low}), {high})"
        clamped += "" if is_folded else f" - {picked(terms['centre'])}"
        # least and greatest ignore NULL, so adding the gap makes a missing value NULL again.
        parts.append(f"\n{slope} * ({clamped} + gaps[{place}])")
    leaf = _case(tree, str, lambda index, _: str(positions[index]))
    return leaf, f"coalesce({chain(' + ', parts)},\n{picked(leaves['value'])})"
