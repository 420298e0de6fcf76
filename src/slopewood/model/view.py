"""A tree as linked, readable objects."""

from dataclasses import dataclass, field

from slopewood.model.ensemble import Tree
from slopewood.model.schema import Label, Schema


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
    """A test or a leaf.

    A row goes left if its value is below `threshold` or, where `categories` are listed, is not
    among them. A leaf outputs `value`; with `slopes`, it outputs `intercept` plus their terms
    unless one of their columns is missing; with `fills_missing`, only that term is left out.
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
    """The root of a stored tree."""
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
