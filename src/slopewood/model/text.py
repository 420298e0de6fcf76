"""Values, tests and leaves in words, under the user's own names and units."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from slopewood.arrays import Array, Record
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.model.model import Link
from slopewood.model.schema import Column, Kind, Label, Schema

DATE_KINDS = (Kind.DATES, Kind.ZONED_DATES)
_FEW_LETTERS = 30
_MARGINS = {
    Link.IDENTITY: "margin",
    Link.LOG: "margin (log scale)",
    Link.LOG_1P: "margin (log scale)",
    Link.LOGIT: "margin (log odds)",
    Link.SOFTMAX: "margin (log odds)",
}
_MOST_SECONDS = 2.0**62
_UNITS = ((86400, "days"), (3600, "h"), (60, "min"))


def number_text(number: float, digits: int = 6) -> str:
    """Some significant digits, but all of those before the point in an everyday number."""
    return f"{number:.0f}" if 10**digits <= abs(number) < 1e15 else f"{number + 0.0:.{digits}g}"


def time_unit(seconds: float) -> tuple[int, str]:
    """The size and name of the unit that suits a duration."""
    return next((own for own in _UNITS if abs(seconds) >= own[0]), (1, "s"))


def plain_value(column: Column, number: float) -> Label | None:
    """An encoded value as its label, its date in ISO form or a number. None is missing."""
    if math.isnan(number):
        return None
    if column.kind is Kind.CATEGORIES:
        is_listed = number < len(column.categories)
        return column.categories[int(number)] if is_listed else "(other)"
    if math.isinf(number):
        return str(number)
    if column.kind in DATE_KINDS and abs(number + column.origin) < _MOST_SECONDS:
        moment = str(np.datetime64(column.origin + math.floor(number), "s"))
        zone = " UTC" if column.kind is Kind.ZONED_DATES else ""
        return moment.removesuffix("T00:00:00").replace("T", " ") + zone
    if column.origin and column.kind is Kind.NUMBERS:
        return column.origin + math.ceil(number)
    return float(number) + column.origin


def value_text(column: Column, number: float, digits: int = 6) -> str:
    """An encoded value as a person would write it."""
    value = plain_value(column, number)
    if value is None:
        return "missing"
    if column.kind is Kind.CATEGORIES or not isinstance(value, float):
        return str(value)
    if column.kind is Kind.DURATIONS:
        size, unit = time_unit(value)
        return f"{number_text(value / size, digits)} {unit}"
    return number_text(value, digits)


def listed_categories(tree: Tree, node: Record, schema: Schema) -> tuple[Label, ...]:
    """The categories that a test sends right."""
    labels = schema.column(int(node["column"])).categories
    return tuple(labels[code] for code in tree.categories[node["first"] :][: node["size"]])


def branch_texts(
    tree: Tree, node: Record, schema: Schema, shorten: Callable[[str], str] | None = None
) -> tuple[str, str]:
    """What the rows that go left satisfy, and those that go right."""
    index = int(node["column"])
    threshold = float(node["threshold"])
    name = (shorten or str)(schema.name(index))
    missing_left = bool(node["missing_left"])
    if node["size"]:
        labels = [(shorten or str)(str(own)) for own in listed_categories(tree, node, schema)]
        if shorten and sum(map(len, labels)) > _FEW_LETTERS and len(labels) > 3:
            labels[2:] = [f"{len(labels) - 2:,} more"]
        listed = ", ".join(labels)
        left, right = f"{name} not in {{{listed}}}", f"{name} in {{{listed}}}"
    elif threshold == -math.inf and missing_left:
        return f"{name} is missing", f"{name} is present"
    else:
        cut = value_text(schema.column(index), threshold, 6 if shorten else 9)
        left, right = f"{name} < {cut}", f"{name} >= {cut}"
    return (f"{left} or missing", right) if missing_left else (left, f"{right} or missing")


def term_texts(
    tree: Tree, node: Record, schema: Schema, shorten: Callable[[str], str] | None = None
) -> Iterator[str]:
    """Each term of a linear leaf, with its sign. A shortened one has three digits and no clamp."""
    digits = 3 if shorten else 6
    for slope, centre, low, high, index in tree.terms[node["first"] :][: node["size"]].tolist():
        column = schema.column(index)
        name = schema.name(index)
        if shorten:
            name = shorten(name)
        elif math.isfinite(low) or math.isfinite(high):
            name = f"clip({name}, {value_text(column, low)}, {value_text(column, high)})"
        shift = f"- {value_text(column, centre, digits)}".replace("- -", "+ ")
        unit = "/s" if column.kind in (*DATE_KINDS, Kind.DURATIONS) else ""
        size = number_text(abs(slope), digits)
        yield f"{'-' if slope < 0 else '+'} {size}{unit} * ({name} {shift})"


def leaf_text(tree: Tree, node: Record, schema: Schema) -> str:
    """A leaf's constant or equation."""
    if not node["size"]:
        return number_text(node["value"])
    equation = " ".join([number_text(node["intercept"]), *term_texts(tree, node, schema)])
    if node["fills_missing"]:
        return equation
    return f"{equation}, or {number_text(node['value'])} if a value is missing"


def size_text(node: Record) -> str:
    """A node's rows or, where an imported model does not count them, its cover."""
    if node["n_rows"]:
        return f"{node['n_rows']:,} row{'s' * int(node['n_rows'] != 1)}"
    return f"cover {number_text(node['hess_sum'], 3)}"


def tree_lines(tree: Tree, schema: Schema) -> Iterator[str]:
    """A line for each node: the condition that leads to it and, at a leaf, the output."""
    waiting = [(0, 0, "all rows")]
    while waiting:
        index, depth, condition = waiting.pop()
        node = tree.nodes[index]
        size = "" if node["fills_missing"] else f" ({size_text(node)})"
        line = f"{'|  ' * depth}{condition}{size}"
        if left := int(node["left"]):
            to_left, to_right = branch_texts(tree, node, schema)
            waiting += [(left + 1, depth + 1, to_right), (left, depth + 1, to_left)]
        yield line if left else f"{line}: {leaf_text(tree, node, schema)}"


def node_table(ensemble: Ensemble, schema: Schema) -> dict[str, Any]:
    """Every node, as columns that a data frame accepts."""
    nodes = ensemble.nodes
    is_test = ensemble.nodes["left"] > 0
    owners: Array = np.arange(ensemble.n_trees).repeat(np.diff(ensemble.starts[:, 0]))
    trees = [*map(ensemble.tree, range(ensemble.n_trees))]
    categories: list[list[str] | None] = [None] * len(nodes)
    equations: list[str | None] = [None] * len(nodes)
    for index in np.flatnonzero(nodes["size"]).tolist():
        tree = trees[owners[index]]
        node = nodes[index]
        if is_test[index]:
            categories[index] = [*map(str, listed_categories(tree, node, schema))]
        else:
            equations[index] = leaf_text(tree, node, schema)
    tested, which = np.unique(np.where(is_test, nodes["column"], -1), return_inverse=True)
    names = [schema.name(index) if index >= 0 else None for index in tested.tolist()]
    origins = np.array([schema.column(index).origin for index in tested.tolist()], float)
    is_numeric = is_test & (nodes["size"] == 0)
    return {
        "tree": owners,
        "output": owners % ensemble.n_outputs,
        "node": np.arange(len(nodes)) - ensemble.starts[owners, 0],
        "left": np.where(is_test, nodes["left"], -1),
        "right": np.where(is_test, nodes["left"] + 1, -1),
        "column": [names[index] for index in which.tolist()],
        "threshold": np.where(is_numeric, nodes["threshold"] + origins[which], np.nan),
        "categories": categories,
        "missing_left": nodes["missing_left"] & is_test,
        "value": nodes["value"].copy(),
        "equation": equations,
        "gain": np.where(is_test, nodes["gain"], 0.0),
        "cover": nodes["hess_sum"].copy(),
        "n_rows": nodes["n_rows"].copy(),
    }


def margin_name(link: Link) -> str:
    """What to call a margin, with its scale."""
    return _MARGINS[link]
