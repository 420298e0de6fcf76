"""Trees in readable forms, in the user's names and units: as text, a table or linked nodes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array, Record
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.model.model import Link
from slopewood.model.schema import Column, ColumnKind, Label, Schema

DATE_KINDS = (ColumnKind.DATES, ColumnKind.ZONED_DATES)
_MAX_LIST_LETTERS = 30  # a longer list of categories is shortened
_MARGIN_NAMES = {
    Link.IDENTITY: "prediction",
    Link.LOG: "prediction (log scale)",
    Link.LOG_1P: "prediction (log scale)",
    Link.LOGIT: "log odds",
    Link.SOFTMAX: "log odds",
}
_MAX_SECONDS = 2.0**62
_MIN_IDENTIFIER_SHARE = 0.9  # not 1, as the share of missing values comes from a sample
_UNITS = ((86400, "days"), (3600, "h"), (60, "min"))


def number_text(number: float, digits: int = 6) -> str:
    """A number to some significant digits. A large one below 1e15 is written out in full."""
    return f"{number:.0f}" if 10**digits <= abs(number) < 1e15 else f"{number + 0.0:.{digits}g}"


def time_unit(seconds: float) -> tuple[int, str]:
    """The size and name of the unit that suits a duration."""
    return next((unit for unit in _UNITS if abs(seconds) >= unit[0]), (1, "s"))


def read_as(schema: Schema, index: int) -> str:
    """How a column was read: its kind, unless it is text or strings that never repeat."""
    column, profile = schema.column(index), schema.profile
    if index in schema.text_columns:
        return "text"
    if column.kind is ColumnKind.CATEGORIES and profile and (at := profile.find(index)) is not None:
        missing, rare = profile.spans[["missing", "rare"]][at].item()
        if not column.categories and missing + rare > _MIN_IDENTIFIER_SHARE:
            return "identifiers (left out)"
    return str(column.kind)


def plain_value(column: Column, number: float) -> Label | None:
    """An encoded value as its label, its date in ISO form or a number. None is missing."""
    if math.isnan(number):
        return None
    if column.kind is ColumnKind.CATEGORIES:
        is_listed = number < len(column.categories)
        return column.categories[int(number)] if is_listed else "(other)"
    if math.isinf(number):
        return str(number)
    if column.kind in DATE_KINDS and abs(number + column.origin) < _MAX_SECONDS:
        moment = str(np.datetime64(column.origin + math.floor(number), "s"))
        zone = " UTC" if column.kind is ColumnKind.ZONED_DATES else ""
        return moment.removesuffix("T00:00:00").replace("T", " ") + zone
    if column.origin and column.kind is ColumnKind.NUMBERS:
        return column.origin + math.ceil(number)
    return float(number) + column.origin


def value_text(column: Column, number: float, digits: int = 6) -> str:
    """An encoded value as a person would write it."""
    value = plain_value(column, number)
    if value is None:
        return "missing"
    if column.kind is ColumnKind.CATEGORIES or not isinstance(value, float):
        return str(value)
    if column.kind is ColumnKind.DURATIONS:
        size, unit = time_unit(value)
        return f"{number_text(value / size, digits)} {unit}"
    return number_text(value, digits)


def _listed_categories(tree: Tree, node: Record, schema: Schema) -> tuple[Label, ...]:
    """The categories that a split sends right."""
    labels = schema.column(int(node["column"])).categories
    return tuple(labels[code] for code in tree.categories[node["first"] :][: node["size"]])


def branch_texts(
    tree: Tree, node: Record, schema: Schema, shorten: Callable[[str], str] | None = None
) -> tuple[str, str]:
    """The conditions for going left and for going right."""
    index = int(node["column"])
    threshold = float(node["threshold"])
    name = (shorten or str)(schema.name(index))
    missing_left = bool(node["missing_left"])
    if node["size"]:
        labels = [(shorten or str)(str(label)) for label in _listed_categories(tree, node, schema)]
        if shorten and sum(map(len, labels)) > _MAX_LIST_LETTERS and len(labels) > 3:
            labels[2:] = [f"{len(labels) - 2:,} more"]
        listed = ", ".join(labels)
        left, right = f"{name} not in {{{listed}}}", f"{name} in {{{listed}}}"
    elif threshold == -math.inf and missing_left:
        return f"{name} is missing", f"{name} is present"
    else:
        bound = value_text(schema.column(index), threshold, 6 if shorten else 9)
        left, right = f"{name} < {bound}", f"{name} >= {bound}"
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
        unit = "/s" if column.kind in (*DATE_KINDS, ColumnKind.DURATIONS) else ""
        size = number_text(abs(slope), digits)
        yield f"{'-' if slope < 0 else '+'} {size}{unit} * ({name} {shift})"


def _leaf_text(tree: Tree, node: Record, schema: Schema) -> str:
    """A leaf's constant or equation."""
    if not node["size"]:
        return number_text(node["value"])
    equation = " ".join([number_text(node["intercept"]), *term_texts(tree, node, schema)])
    if node["fills_missing"]:
        return equation
    return f"{equation}, or {number_text(node['value'])} if a value is missing"


def size_text(node: Record) -> str:
    """A node's number of rows, or its cover (sum of Hessians) if an imported model lacks that."""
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
        yield line if left else f"{line}: {_leaf_text(tree, node, schema)}"


def node_table(ensemble: Ensemble, schema: Schema) -> dict[str, Any]:
    """Every node, as columns that a data frame accepts."""
    nodes = ensemble.nodes
    is_split = ensemble.nodes["left"] > 0
    owners: Array = np.arange(ensemble.n_trees).repeat(np.diff(ensemble.starts[:, 0]))
    trees = [*map(ensemble.tree, range(ensemble.n_trees))]
    categories: list[list[str] | None] = [None] * len(nodes)
    equations: list[str | None] = [None] * len(nodes)
    for index in np.flatnonzero(nodes["size"]).tolist():
        tree = trees[owners[index]]
        node = nodes[index]
        if is_split[index]:
            categories[index] = [*map(str, _listed_categories(tree, node, schema))]
        else:
            equations[index] = _leaf_text(tree, node, schema)
    features, which = np.unique(np.where(is_split, nodes["column"], -1), return_inverse=True)
    names = [schema.name(index) if index >= 0 else None for index in features.tolist()]
    origins = np.array([schema.column(index).origin for index in features.tolist()], float)
    is_numeric = is_split & (nodes["size"] == 0)
    return {
        "tree": owners,
        "output": owners % ensemble.n_outputs,
        "node": np.arange(len(nodes)) - ensemble.starts[owners, 0],
        "left": np.where(is_split, nodes["left"], -1),
        "right": np.where(is_split, nodes["left"] + 1, -1),
        "column": [names[index] for index in which.tolist()],
        "threshold": np.where(is_numeric, nodes["threshold"] + origins[which], np.nan),
        "categories": categories,
        "missing_left": nodes["missing_left"] & is_split,
        "value": nodes["value"].copy(),
        "equation": equations,
        "gain": np.where(is_split, nodes["gain"], 0.0),
        "cover": nodes["hess_sum"].copy(),
        "n_rows": nodes["n_rows"].copy(),
    }


def margin_name(link: Link) -> str:
    """What plots and reports call the raw score, as "margin" would suggest profit."""
    return _MARGIN_NAMES[link]


@dataclass(frozen=True)
class Slope:
    """A linear leaf's term: `slope * (clip(x, low, high) - centre)`."""

    column: str
    slope: float
    centre: float
    low: float
    high: float


@dataclass(frozen=True)
class Node:
    """A split or a leaf.

    A row goes left if its value is below `threshold` or, where `categories` are listed, is not
    among them. A leaf outputs `value`; with `slopes`, it outputs `intercept` plus their terms
    unless one of their features is missing. With `fills_missing`, only that term is left out.
    Outputs include the learning rate. Dates and durations are in seconds.
    """

    value: float
    grad_sum: float
    hess_sum: float
    n_rows: int
    gain: float = 0.0
    column: str | None = None
    threshold: float | None = None
    categories: tuple[Label, ...] = ()
    missing_left: bool = True
    left: "Node | None" = field(default=None, repr=False)
    right: "Node | None" = field(default=None, repr=False)
    intercept: float = 0.0
    slopes: tuple[Slope, ...] = ()
    fills_missing: bool = False

    @property
    def is_leaf(self) -> bool:
        """Whether the node has no children."""
        return self.left is None


def link_nodes(tree: Tree, schema: Schema) -> Node:
    """A stored tree as linked `Node`s, by its root."""
    linked: dict[int, Node] = {}
    for index in reversed(range(len(tree.nodes))):
        node = dict(zip(tree.nodes.dtype.names, tree.nodes[index].item(), strict=True))
        sums = node["value"], node["grad_sum"], node["hess_sum"], node["n_rows"]
        listed = slice(node["first"], node["first"] + node["size"])
        if not node["left"]:
            slopes = tuple(
                Slope(schema.name(column), slope, *(x + schema.column(column).origin for x in span))
                for slope, *span, column in tree.terms[listed].tolist()
            )
            linked[index] = Node(
                *sums,
                intercept=node["intercept"],
                slopes=slopes,
                fills_missing=node["fills_missing"],
            )
            continue
        column = schema.column(node["column"])
        linked[index] = Node(
            *sums,
            gain=node["gain"],
            column=schema.name(node["column"]),
            threshold=None if node["size"] else node["threshold"] + column.origin,
            categories=tuple(column.categories[code] for code in tree.categories[listed]),
            missing_left=node["missing_left"],
            left=linked[node["left"]],
            right=linked[node["left"] + 1],
        )
    return linked[0]
