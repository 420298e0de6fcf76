"""On random trees of every layout, each route through the kernels matches a walk in Python."""

import numpy as np
import pytest
from scipy import sparse

from slopewood.data.table import Table, open_source
from slopewood.model.ensemble import NO_TERMS, NODE, Ensemble, Tree
from slopewood.model.model import Model
from slopewood.model.schema import Schema
from slopewood.predict import program
from slopewood.predict.predictor import Predictor
from slopewood.predict.program import lay_out
from slopewood.predict.reference import flat_nodes
from slopewood.predict.single_row import RowPredictor

N_CODES = 40  # in column 0, which is categorical


def random_split(rng, n_columns):
    column = rng.integers(n_columns) if rng.random() < 0.8 else 0
    codes = np.unique(rng.integers(N_CODES, size=20)) if column == 0 else []
    threshold = np.inf if column == 0 else rng.choice([-np.inf, *rng.normal(size=9).round(1)])
    return column, threshold, rng.random() < 0.5, codes


def random_tree(rng, n_columns, n_leaves, n_distinct=None):
    """Random leaves split in turn. With `n_distinct`, they share that many splits."""
    shared = [random_split(rng, n_columns) for _ in range(n_distinct or 0)]
    nodes, leaves, lists = np.zeros(2 * n_leaves - 1, NODE), [0], {}
    nodes["value"] = rng.normal(size=len(nodes))
    for left in range(1, len(nodes), 2):
        node = nodes[index := leaves.pop(rng.integers(len(leaves)))]
        split = shared[rng.integers(n_distinct)] if shared else random_split(rng, n_columns)
        node["column"], node["threshold"], node["missing_left"], lists[index] = split
        node["left"], node["size"] = left, len(lists[index])
        leaves += [left, left + 1]
    nodes["first"] = np.where(nodes["size"], nodes["size"].cumsum() - nodes["size"], 0)
    codes = [code for index in sorted(lists) for code in lists[index]]
    return Tree(nodes, np.array(codes, np.int32), NO_TERMS)


def walked(tree, X):
    outputs, stack = np.empty(len(X)), [(0, np.arange(len(X)))]
    while stack:
        index, rows = stack.pop()
        node = tree.nodes[index]
        if not node["left"]:
            outputs[rows] = node["value"]
            continue
        values, codes = X[rows, node["column"]], tree.categories[node["first"] :][: node["size"]]
        right = np.isin(values, codes) if len(codes) else values >= node["threshold"]
        right = np.where(np.isnan(values), not node["missing_left"], right)
        stack += [(node["left"], rows[~right]), (node["left"] + 1, rows[right])]
    return outputs


@pytest.mark.parametrize("route", ["blocks", "lazy splits", "lockstep", "sparse", "one row"])
@pytest.mark.parametrize(("n_columns", "n_outputs"), [(5, 1), (70, 3)])
def test_every_route_follows_trees_of_every_layout(route, n_columns, n_outputs, monkeypatch):
    rng = np.random.default_rng(n_columns)
    shapes = [(1,), (2,), (40,), (64, 6), (256,), (257,), (300, 8), (300, 9), (1500,)] * n_outputs
    # Large and symmetric trees need bins for their features, so they leave some features out.
    widths = [n_columns if shape in [(40,), (256,)] else n_columns - 2 for shape in shapes]
    trees = [random_tree(rng, widths[i], *shapes[i]) for i in rng.permutation(len(shapes))]
    ensemble = Ensemble.of(np.zeros(n_outputs), [trees])
    X = rng.normal(size=(2500, n_columns)).round(1)
    X[:, 0] = rng.integers(-1, N_CODES + 9, size=len(X))
    X = np.where(rng.random(X.shape) < 0.1, rng.choice([np.nan, 0.0], X.shape), X)
    X[:, 1::3] = np.where(rng.random(X.shape) < 0.1, rng.choice([-np.inf, np.inf], X.shape), X)[
        :, 1::3
    ]
    expected = np.zeros((n_outputs, len(X)))
    for index, tree in enumerate(trees):
        expected[index % n_outputs] += walked(tree, X)
    layout = lay_out(ensemble, flat_nodes(ensemble)).trees
    assert layout["is_symmetric"].any()
    assert layout["n_steps"].any()

    monkeypatch.setattr(program, "_WALK_COST", 0.0 if route == "lockstep" else np.inf)
    if route == "lazy splits":
        ensemble.nodes["n_rows"] = 1
        monkeypatch.setattr(program, "_VISIT_COST", 0.0)
        monkeypatch.setattr(program, "_LAZY_COST", 0.0)
        assert len(program.compile_program(ensemble, np.float64)[0].lazy) > 10
    if route == "one row":
        predictor = RowPredictor(Model(Schema(n_columns), ensemble))
        margin = np.column_stack([predictor.margins(row[None]) for row in X])
    else:
        margin, cells = np.zeros_like(expected), sparse.csr_array(X) if route == "sparse" else X
        Predictor(ensemble).add_to(
            margin, Table.match(open_source(cells), Schema(n_columns), ""), 2
        )

    np.testing.assert_array_equal(margin, expected)


@pytest.mark.parametrize(("n_columns", "is_walked"), [(30, False), (5000, True)])
def test_only_a_table_with_far_more_split_features_than_steps_is_walked(n_columns, is_walked):
    rng = np.random.default_rng(0)
    ensemble = Ensemble.of(np.zeros(1), [[random_tree(rng, n_columns, 200)] for _ in range(9)])
    assert (program.compile_program(ensemble, np.float64) is None) == is_walked
