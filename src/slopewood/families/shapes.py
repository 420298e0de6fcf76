"""An additive model's terms as tables, read back from its trees."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.data.table import Table
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.schema import Column, Kind, Label
from slopewood.model.text import value_text
from slopewood.predict.predictor import Predictor


@dataclass(frozen=True, eq=False)
class Axis:
    """One column's cells. The last is for missing values.

    Numbers have a cell below the first of `edges`, and one from each edge on; dates and durations
    are in seconds. Categories have a cell for each of `categories`, and then one for all others.
    """

    labels: tuple[str, ...]
    edges: Floats | None = None
    categories: tuple[Label, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Shape:
    """What one column, or one pair, adds to the margin.

    `values` has an axis for each column, and a further one if there are several outputs.
    `importance` is the mean size of the values over the training rows.
    """

    columns: tuple[str, ...]
    axes: tuple[Axis, ...]
    values: Floats
    importance: float

    @property
    def name(self) -> str:
        """The column, or both."""
        return " × ".join(self.columns)

    def __repr__(self) -> str:
        return f"Shape({self.name!r}, cells={self.values.shape}, importance={self.importance:.4g})"


def _axis(trees: Ensemble, index: int, column: Column) -> tuple[Axis, Floats]:
    """A column's cells, and an encoded value from each."""
    tests = trees.nodes[trees.nodes["left"] > 0]
    if column.kind is Kind.CATEGORIES:
        codes = np.unique(trees.categories[tests["column"].repeat(tests["size"]) == index])
        listed = tuple(column.categories[code] for code in codes)
        axis = Axis((*map(str, listed), "(other)", "missing"), categories=listed)
        return axis, np.append(codes, [len(column.categories), np.nan])
    starts = np.union1d(tests["threshold"][tests["column"] == index], [-np.inf])
    texts = [value_text(column, edge) for edge in starts[1:].tolist()]
    ranges = [f"{low} to {high}" for low, high in pairwise(texts)]
    labels = [f"below {texts[0]}", *ranges, f"{texts[-1]} and up"] if texts else ["present"]
    return Axis((*labels, "missing"), starts[1:] + column.origin), np.append(starts, np.nan)


def _importance(trees: Ensemble) -> float:
    nodes = trees.nodes
    starts = trees.starts[:, 0]
    shares = nodes["hess_sum"] / nodes["hess_sum"][starts[:-1]].repeat(np.diff(starts))
    return float((shares * np.abs(nodes["value"]))[nodes["left"] == 0].sum() / trees.n_outputs)


def _shape(model: Model, columns: tuple[int, ...], is_own: Array) -> Shape:
    schema = model.schema
    trees = model.ensemble.only(is_own)
    axes, points = zip(*(_axis(trees, j, schema.column(j)) for j in columns), strict=True)
    mesh = np.meshgrid(*points, indexing="ij")
    cells = {column: own.ravel() for column, own in zip(columns, mesh, strict=True)}
    margin = np.zeros((trees.n_outputs, mesh[0].size))
    Predictor(trees).add_to(margin, Table.of_columns(schema, cells, mesh[0].size), 1)
    outputs = () if trees.n_outputs == 1 else (trees.n_outputs,)
    values = margin.T.reshape(*mesh[0].shape, *outputs)
    return Shape(tuple(map(schema.name, columns)), axes, values, _importance(trees))


def intercept(model: Model) -> Floats:
    """The baseline, and any tree that is one leaf."""
    ensemble = model.ensemble
    roots = ensemble.nodes[ensemble.starts[:-1, 0]].reshape(-1, ensemble.n_outputs)
    return ensemble.baseline + np.where(roots["left"] > 0, 0.0, roots["value"]).sum(axis=0)


def list_shapes(model: Model) -> list[Shape]:
    """Each term, the most important first. Rounds on the same columns are added up."""
    ensemble = model.ensemble
    members: dict[tuple[int, ...], Array] = defaultdict(lambda: np.zeros(ensemble.n_trees, bool))
    for first, stop in pairwise(ensemble.round_starts.tolist()):
        nodes = ensemble.nodes[ensemble.starts[first, 0] : ensemble.starts[stop, 0]]
        if columns := tuple(np.unique(nodes["column"][nodes["left"] > 0]).tolist()):
            members[columns][first:stop] = True
    shapes = [_shape(model, columns, is_own) for columns, is_own in members.items()]
    return sorted(shapes, key=lambda shape: -shape.importance)
