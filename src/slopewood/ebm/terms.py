"""The terms of an additive model, and their conversion to and from trees.

During the fit, a term is a table of values over a grid of cells. The model stores each table as an
ordinary tree, and `list_shapes` reads the tables back.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.data.bin_edges import search_edges
from slopewood.data.table import Table
from slopewood.errors import ParameterError
from slopewood.model.ensemble import NO_TERMS, NODE, Ensemble, Tree, copy_records
from slopewood.model.inspect import value_text
from slopewood.model.model import Model
from slopewood.model.schema import Column, ColumnKind, Label
from slopewood.predict.predictor import Predictor

N_SPARE = 2  # a categorical grid's cells for other categories and for missing values
BAND_LEVEL = 0.95


@dataclass(frozen=True, eq=False)
class Grid:
    """One column's cells, in order.

    A numeric column has a cell for missing values, and then one from each of `edges` on. A
    categorical column has a cell for the categories that are not in `codes`, one for missing
    values, and then one for each code.
    """

    column: int
    edges: Floats | None = None
    codes: Ints | None = None

    @property
    def n_cells(self) -> int:
        """The number of cells, including those for missing values and other categories."""
        if self.edges is not None:
            return len(self.edges) + 1
        assert self.codes is not None
        return len(self.codes) + N_SPARE

    def cells(self, values: Array) -> Array:
        """The cell of each encoded value."""
        if self.edges is not None:
            return search_edges(self.edges, values).astype(np.uint16)
        assert self.codes is not None
        beyond = self.codes.max(initial=-1) + 1
        places = np.zeros(beyond + 2, np.uint16)
        places[self.codes] = np.arange(N_SPARE, self.n_cells)
        places[-1] = 1
        return places[np.nan_to_num(np.minimum(values, beyond), nan=-1).astype(np.intp)]


@dataclass(frozen=True, eq=False)
class Term:
    """One column or two, and each row's cell in their table."""

    grids: tuple[Grid, ...]
    cells: Array

    @classmethod
    def of(cls, first: "Term", second: "Term") -> "Term":
        """The pair of two terms of one column each."""
        cells = first.cells * np.uint16(second.shape[0]) + second.cells
        return cls(first.grids + second.grids, cells)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The table's height and width."""
        height, width = [*(grid.n_cells for grid in self.grids), 1][:2]
        return height, width

    def totals(self, amounts: Floats) -> Floats:
        """Sum an amount by cell. There may be fewer amounts than rows; the first rows are used."""
        sums = np.bincount(self.cells[: len(amounts)], amounts, math.prod(self.shape))
        return sums.astype(np.float64).reshape(self.shape)


class CellTotals(NamedTuple):
    """Sums over the training rows in each of a term's cells."""

    weight: Floats
    counts: Floats
    exposure: Floats


@lru_cache(maxsize=32)  # many pairs have the same shape
def _boxes(height: int, width: int) -> tuple[Ints, Ints]:
    """Halve a table down to single cells. Returns each node's two ranges and its left child."""
    levels = [np.array([[[0, height], [0, width]]])]
    lefts = []
    n_nodes = 1
    while len(boxes := levels[-1]):
        is_long = boxes[:, :, 1] - boxes[:, :, 0] > 1
        is_split = is_long.any(axis=1)
        lefts.append(np.where(is_split, n_nodes + 2 * np.cumsum(is_split) - 2, 0))
        axes = is_long[is_split].argmax(axis=1).repeat(2)
        children = boxes[is_split].repeat(2, axis=0)
        at = np.arange(len(children))
        children[at, axes, 1 - at % 2] = children[at, axes].sum(axis=1) // 2
        levels.append(children)
        n_nodes += len(children)
    return np.concatenate(levels), np.concatenate(lefts)


def _node_sums(table: Floats, boxes: Ints, left: Ints) -> Floats:
    """Each node's sum. Adding up from the leaves makes an empty node's sum exactly 0."""
    sums = table[boxes[:, 0, 0], boxes[:, 1, 0]]
    splits = np.flatnonzero(left)
    for _ in range(sum(int(size).bit_length() for size in table.shape)):
        sums[splits] = sums[left[splits]] + sums[left[splits] + 1]
    return sums


def _set_splits(nodes: Records, boxes: Ints, grids: Sequence[Grid]) -> Array:
    """Make each inner node send its right child's cells right. Returns the listed categories."""
    splits = np.flatnonzero(nodes["left"])
    right = boxes[nodes["left"][splits] + 1]
    axes = right[:, 0, 0] == boxes[splits, 0, 0]
    owners = [np.empty(0, np.int64)]
    codes = [np.empty(0, np.int64)]
    for axis, grid in enumerate(grids):
        on_axis = splits[axes == axis]
        start, stop = right[axes == axis, axis].T
        nodes["column"][on_axis] = grid.column
        if grid.edges is not None:
            nodes["threshold"][on_axis] = grid.edges[start - 1]
            nodes["missing_left"][on_axis] = True
            continue
        assert grid.codes is not None
        first = np.maximum(start, N_SPARE)
        sizes = stop - first
        nodes["threshold"][on_axis] = np.inf
        nodes["missing_left"][on_axis] = start >= N_SPARE
        nodes["size"][on_axis] = sizes
        owners.append(on_axis.repeat(sizes))
        cells = np.arange(sizes.sum()) + (stop - np.cumsum(sizes)).repeat(sizes)
        codes.append(grid.codes[cells - N_SPARE])
    nodes["first"] = (np.cumsum(nodes["size"]) - nodes["size"]) * (nodes["size"] > 0)
    listed = np.concatenate(codes)
    return listed[np.lexsort((listed, np.concatenate(owners)))].astype(np.int32)


def _table_tree(
    grids: Sequence[Grid], values: Floats, totals: CellTotals, boxes: Ints, left: Ints
) -> Tree:
    """A balanced tree with a leaf for each cell. Its gains add up to the term's sum of squares."""
    weight, counts, _ = totals
    nodes = np.zeros(len(left), NODE)
    nodes["left"] = left
    nodes["n_rows"] = _node_sums(counts, boxes, left)
    nodes["hess_sum"] = hess_sum = _node_sums(weight, boxes, left)
    nodes["grad_sum"] = -_node_sums(weight * values, boxes, left)
    means = -nodes["grad_sum"] / np.where(hess_sum > 0, hess_sum, 1.0)
    nodes["value"] = np.where(left > 0, means, values[boxes[:, 0, 0], boxes[:, 1, 0]])
    splits = np.flatnonzero(left)
    for child in left[splits], left[splits] + 1:
        with np.errstate(over="ignore"):  # as in other trees, a target beyond 1e154 has no gains
            nodes["gain"][splits] += (
                np.sqrt(hess_sum[child]) * (means[child] - means[splits])
            ) ** 2
    return Tree(nodes, _set_splits(nodes, boxes, grids), NO_TERMS)


def term_trees(
    grids: Sequence[Grid], values: Floats, errors: Floats, totals: CellTotals
) -> tuple[list[Tree], Floats]:
    """A tree for each output's table, without the thresholds that change nothing.

    Also returns the standard errors and the exposure, as (2, the leaves of all those trees).
    """
    grids = list(grids)
    for axis, grid in enumerate(grids):
        if grid.edges is not None:
            is_needed = np.asarray(np.diff(values.swapaxes(0, axis + 1), axis=0).any(axis=(1, 2)))
            is_needed[0] = True
            starts = np.flatnonzero(np.append(True, is_needed))
            grids[axis] = replace(grid, edges=grid.edges[is_needed])
            values = values.take(starts, axis + 1)
            counts = totals.counts + 1  # so that a mean of empty cells exists
            errors = np.add.reduceat(errors * counts, starts, axis + 1)
            errors /= np.add.reduceat(counts, starts, axis)
            totals = CellTotals(*(np.add.reduceat(sums, starts, axis) for sums in totals))
    boxes, left = _boxes(*values.shape[1:])
    rows, columns = boxes[left == 0, :, 0].T
    by_leaf = errors[:, rows, columns].ravel(), np.tile(totals.exposure[rows, columns], len(values))
    return [_table_tree(grids, table, totals, boxes, left) for table in values], np.array(by_leaf)


@dataclass(frozen=True, eq=False)
class Axis:
    """The cells along one column of a `Shape`. The last cell is for missing values.

    Attributes
    ----------
    labels : tuple of str
        A description of each cell.
    edges : ndarray or None
        For a numeric column, the boundaries between the cells. There is a cell below the first
        edge, and one from each edge on. Dates and durations are in seconds.
    categories : tuple
        For a categorical column, the categories that have a cell each. One more cell, after those,
        is for all other categories.
    """

    labels: tuple[str, ...]
    edges: Floats | None = None
    categories: tuple[Label, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Shape:
    """The shape function of one term: what a column, or a pair of columns, adds to the raw score.

    Attributes
    ----------
    columns : tuple of str
        The names of the term's one or two columns.
    axes : tuple of Axis
        The cells along each of those columns.
    values : ndarray
        The term's value in each cell. It has an axis for each column, and one more if the model has
        several outputs.
    importance : float
        The mean absolute value of the term over the training rows.
    lower, upper : ndarray or None
        The ends of each value's confidence band, if the model has bands.
    n_rows, exposure : ndarray or None
        The number of training rows in each cell, and their total exposure if they had any. A model
        whose trees were edited, as by `sw.average`, has neither.
    """

    columns: tuple[str, ...]
    axes: tuple[Axis, ...]
    values: Floats
    importance: float
    lower: Floats | None = None
    upper: Floats | None = None
    n_rows: Ints | None = None
    exposure: Floats | None = None

    @property
    def name(self) -> str:
        """The name of the column, or the names of both."""
        return " × ".join(self.columns)

    def __repr__(self) -> str:
        return f"Shape({self.name!r}, cells={self.values.shape}, importance={self.importance:.4g})"


def _axis(trees: Ensemble, index: int, column: Column) -> tuple[Axis, Floats]:
    """A column's cells, and an encoded value from each."""
    splits = trees.nodes[trees.nodes["left"] > 0]
    if column.kind is ColumnKind.CATEGORIES:
        codes = np.unique(trees.categories[splits["column"].repeat(splits["size"]) == index])
        listed = tuple(column.categories[code] for code in codes)
        axis = Axis((*map(str, listed), "(other)", "missing"), categories=listed)
        return axis, np.append(codes, [len(column.categories), np.nan])
    starts = np.union1d(splits["threshold"][splits["column"] == index], [-np.inf])
    texts = [value_text(column, edge) for edge in starts[1:].tolist()]
    ranges = [f"{low} to {high}" for low, high in pairwise(texts)]
    labels = [f"below {texts[0]}", *ranges, f"{texts[-1]} and up"] if texts else ["present"]
    return Axis((*labels, "missing"), starts[1:] + column.origin), np.append(starts, np.nan)


def _importance(trees: Ensemble) -> float:
    nodes = trees.nodes
    starts = trees.starts[:, 0]
    shares = nodes["hess_sum"] / nodes["hess_sum"][starts[:-1]].repeat(np.diff(starts))
    return float((shares * np.abs(nodes["value"]))[nodes["left"] == 0].sum() / trees.n_outputs)


def _shape(model: Model, columns: tuple[int, ...], in_term: Array, level: float) -> Shape:
    schema, ensemble = model.schema, model.ensemble
    trees = ensemble.only(in_term)
    axes, points = zip(*(_axis(trees, j, schema.column(j)) for j in columns), strict=True)
    mesh = np.meshgrid(*points, indexing="ij")
    cells = {column: values.ravel() for column, values in zip(columns, mesh, strict=True)}
    table = Table.of_columns(schema, cells, mesh[0].size)
    outputs = () if trees.n_outputs == 1 else (trees.n_outputs,)

    def by_cell(nodes: Records) -> Floats:
        margin = np.zeros((trees.n_outputs, table.n_rows))
        Predictor(replace(trees, nodes=nodes)).add_to(margin, table, 1)
        return margin.T.reshape(*mesh[0].shape, *outputs)

    values = by_cell(trees.nodes)
    shape = Shape(tuple(map(schema.name, columns)), axes, values, _importance(trees))
    if (inference := model.inference) is None:
        return shape
    # Each cell is one leaf. With their positions as their values, the trees say which.
    first, is_leaf = ensemble.starts[in_term.argmax(), 0], trees.nodes["left"] == 0
    numbered = copy_records(trees.nodes)
    numbered["value"] = np.cumsum(is_leaf) - 1
    leaves = by_cell(numbered).astype(np.intp)
    first_output = leaves[..., 0] if outputs else leaves
    shape = replace(shape, n_rows=trees.nodes["n_rows"][is_leaf][first_output])
    n_earlier = np.count_nonzero(ensemble.nodes["left"][:first] == 0)
    if len(inference.leaf_exposure):
        shape = replace(shape, exposure=inference.leaf_exposure[n_earlier + first_output])
    if len(inference.leaf_errors):
        factor = stdtrit(inference.degrees_of_freedom, (1 + level) / 2)
        widths = factor * inference.leaf_errors[n_earlier + leaves]
        shape = replace(shape, lower=values - widths, upper=values + widths)
    return shape


def intercept(model: Model) -> Floats:
    """The baseline, plus the values of any trees that are a single leaf."""
    ensemble = model.ensemble
    roots = ensemble.nodes[ensemble.starts[:-1, 0]].reshape(-1, ensemble.n_outputs)
    return ensemble.baseline + np.where(roots["left"] > 0, 0.0, roots["value"]).sum(axis=0)


def list_shapes(model: Model, level: float | None) -> list[Shape]:
    """Each term, the most important first. Rounds on the same columns are added up."""
    if level is not None and not (model.inference and model.inference.degrees_of_freedom):
        raise ParameterError.of(
            "{level} needs confidence bands, which come from a fit with {n_bags} above 1, and "
            "are dropped when its trees are edited."
        )
    ensemble = model.ensemble
    trees_by_term: dict[tuple[int, ...], Array] = defaultdict(
        lambda: np.zeros(ensemble.n_trees, bool)
    )
    has_splits = np.diff(ensemble.starts[:, 0]) > 1  # the other trees are in the intercept
    for first, stop in pairwise(ensemble.round_starts.tolist()):
        nodes = ensemble.nodes[ensemble.starts[first, 0] : ensemble.starts[stop, 0]]
        if columns := tuple(np.unique(nodes["column"][nodes["left"] > 0]).tolist()):
            trees_by_term[columns][first:stop] = has_splits[first:stop]
    shapes = [_shape(model, *term, level or BAND_LEVEL) for term in trees_by_term.items()]
    return sorted(shapes, key=lambda shape: -shape.importance)
