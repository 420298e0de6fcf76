"""One tree, drawn from left to right so that its leaves have room for equations."""

import heapq
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from slopewood.errors import ParameterError
from slopewood.model import inspect
from slopewood.model.ensemble import Tree
from slopewood.model.schema import Schema
from slopewood.plot import canvas

# Lengths are in points.
_FONT = 8
_LINE = 10
_ROW_GAP = 9
_LEVEL_GAP = 24
_LEAF_GAP = 10
_CONDITION_WIDTH, _EQUATION_WIDTH = 24, 64  # in characters
_MAX_TERMS = 12
_MAX_LEVELS = 16
_NAME_WIDTH = 30


@dataclass(frozen=True)
class _Subject:
    """The tree to draw, and how to name its features."""

    tree: Tree
    schema: Schema
    shorten: Callable[[str], str]


@dataclass
class _Box:
    """A node as it is drawn."""

    condition: list[str]
    depth: int
    parent: int | None = None
    output: list[str] | None = None  # for a leaf, or a node whose children are not drawn
    y: float = 0.0


def _width(lines: list[str]) -> float:
    font = FontProperties(size=_FONT)
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines)


def _choose_boxes(subject: _Subject, root: int, max_leaves: int) -> dict[int, _Box]:
    """Choose the nodes to draw, by expanding the splits of highest gain first."""
    tree = subject.tree
    boxes = {root: _Box([f"node {root}" if root else "all rows"], 0)}
    waiting = [(0.0, root)]
    while waiting and len(boxes) < 2 * max_leaves - 1:
        index = heapq.heappop(waiting)[1]
        if (left := int(tree.nodes["left"][index])) and boxes[index].depth < _MAX_LEVELS:
            conditions = inspect.branch_texts(
                tree, tree.nodes[index], subject.schema, subject.shorten
            )
            for child, condition in enumerate(conditions, left):
                condition = condition.replace(" >= ", " ≥ ").replace("or missing", "or\xa0missing")
                lines = textwrap.wrap(
                    condition, _CONDITION_WIDTH, break_long_words=False, break_on_hyphens=False
                )
                boxes[child] = _Box(lines, boxes[index].depth + 1, index)
                heapq.heappush(waiting, (-tree.nodes["gain"][child], child))
    return boxes


def _output_lines(subject: _Subject, index: int) -> list[str]:
    tree = subject.tree
    node = tree.nodes[index]
    size = "" if node["fills_missing"] else f"   [{inspect.size_text(node)}]"
    if node["left"]:
        return [f"… splits further: node={index}{size}"]
    terms = [*inspect.term_texts(tree, node, subject.schema, subject.shorten)]
    if len(terms) > _MAX_TERMS:
        terms[_MAX_TERMS:] = [f"+ {len(terms) - _MAX_TERMS:,} more terms"]
    lines = [inspect.number_text(node["intercept" if terms else "value"], 4).replace("-", "−")]
    for term in terms:
        term = term.replace(" * (", "·(").replace("- ", "− ")
        if len(lines[-1]) + len(term) < _EQUATION_WIDTH:
            lines[-1] += f" {term}"
        else:
            lines.append(f"    {term}")
    return [*lines[:-1], lines[-1] + size]


def _place(subject: _Subject, boxes: dict[int, _Box], index: int, top: float) -> float:
    """Set the heights of a subtree's boxes, and return where it ends."""
    box = boxes[index]
    left = int(subject.tree.nodes["left"][index])
    if left and left in boxes:
        bottom = _place(subject, boxes, left + 1, _place(subject, boxes, left, top))
        box.y = (boxes[left].y + boxes[left + 1].y) / 2
        return bottom
    box.output = _output_lines(subject, index)
    height = _LINE * max(len(box.condition), len(box.output)) + _ROW_GAP
    box.y = top + height / 2
    return top + height


def _write(ax: Axes, x: float, y: float, lines: list[str], **style: Any) -> None:
    ax.text(x, y, canvas.literal("\n".join(lines)), va="center", fontsize=_FONT, **style)


def _draw(ax: Axes | None, subject: _Subject, boxes: dict[int, _Box], root: int) -> Axes:
    """Each level begins where the widest box of the one before ends."""
    height = _place(subject, boxes, root, 0.0)
    widths = {at: _width(box.condition) for at, box in boxes.items()}
    starts = [_LEAF_GAP / 2]
    for depth in range(max(box.depth for box in boxes.values())):
        widest = max(widths[at] for at, box in boxes.items() if box.depth == depth)
        starts.append(starts[-1] + widest + _LEVEL_GAP)
    ends = {at: starts[box.depth] + widths[at] for at, box in boxes.items()}
    width = max(ends[at] + _LEAF_GAP + _width(box.output or [""]) for at, box in boxes.items())
    ax = canvas.new_axes(ax, 1.03 * width / 72 + 0.3, height / 72 + 0.5)
    cover = subject.tree.nodes["hess_sum"] / (subject.tree.nodes["hess_sum"][root] or 1.0)
    for at, box in boxes.items():
        start = starts[box.depth]
        if box.parent is not None:
            turn = start - _LEVEL_GAP / 2
            from_y = boxes[box.parent].y
            path = [ends[box.parent], turn, turn, start], [from_y, from_y, box.y, box.y]
            ax.plot(*path, color="#b3b3b3", linewidth=0.6 + 4 * cover[at], zorder=1)
        frame = {"boxstyle": "round,pad=0.3", "facecolor": "#e8f1f8", "edgecolor": "none"}
        _write(ax, start, box.y, box.condition, color=canvas.INK, bbox=frame)
        if box.output:
            colour = canvas.GREY if subject.tree.nodes["left"][at] else canvas.BLUE
            _write(ax, ends[at] + _LEAF_GAP, box.y, box.output, color=colour)
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax


def tree(
    model: Any, index: int = 0, *, node: int = 0, max_leaves: int = 64, ax: Axes | None = None
) -> Axes:
    """A tree's conditions, and each leaf's constant or equation. Thicker branches have more cover.

    Equations leave out the ranges that their inputs are clipped to, which
    `model.tree_text(index)` shows.

    Parameters
    ----------
    model : fitted estimator
    index : int
        Which tree. With several outputs, the trees serve each output in turn.
    node : int
        Where to begin, to look into a branch that was cut short.
    max_leaves : int
        A larger tree is cut short where its splits gain least.
    """
    fitted = canvas.fitted(model)
    names = fitted.output_names()
    index = fitted.tree_index(index)
    drawn = fitted.ensemble.tree(index)
    schema = fitted.schema
    canvas.check_count("max_leaves", max_leaves)
    if node not in range(len(drawn.nodes)):
        raise ParameterError.of(
            "{node} must be a position below {}; got {!r}.", len(drawn.nodes), node
        )
    texts = [*(schema.names or ()), *map(schema.name, range(schema.n_columns, schema.n_inputs))]
    subject = _Subject(drawn, schema, canvas.shortener(texts, _NAME_WIDTH))
    ax = _draw(ax, subject, _choose_boxes(subject, node, max_leaves), node)
    output = f", output {names[index % len(names)]}" * (len(names) > 1)
    canvas.set_title(ax, f"Tree {index}{output}")
    return ax
