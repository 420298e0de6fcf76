"""An ensemble's margins in ONNX, from a matrix of the columns that it reads."""

import numpy as np

from slopewood.arrays import Array, Floats, Ints
from slopewood.formats.onnx.graph import DOUBLE, INT64, ML, Graph, Tensor
from slopewood.model.ensemble import Ensemble
from slopewood.predict.flat import flat_nodes, linear_intercepts, padded_terms, tree_of_nodes

# Codes are given as halves. With whole ones, onnxruntime compares the subtrees of each pair of
# neighbouring equality tests, which takes time exponential in the trees' depth.
CODE_SHIFT = 0.5
_BLOCK_TERMS = 2**16  # in the rows that linear leaves take at a time, so that they fit the cache


def _tree_node(
    graph: Graph, cells: Tensor, ensemble: Ensemble, targets: Ints, weights: Floats
) -> Tensor:
    """For each target, the sum of its trees' weights, which are given by node."""
    nodes = flat_nodes(ensemble)
    tree = tree_of_nodes(ensemble)
    is_leaf = nodes["left"] == 0
    # A list of categories becomes a chain of equality tests that share their true child.
    is_list = ~is_leaf & (nodes["size"] > 0)
    lengths = np.where(is_list, nodes["size"], 1)
    stops = np.cumsum(lengths)
    owner = np.repeat(np.arange(len(nodes)), lengths)
    roots = (stops - lengths)[ensemble.starts[tree, 0]]
    ids = np.arange(len(owner)) - roots[owner]
    left, right = ((stops - lengths)[nodes["left"] + side * ~is_leaf] - roots for side in (0, 1))
    false_ids = ids + 1
    false_ids[stops - 1] = np.where(is_leaf, 0, np.where(is_list, left, right))
    values = nodes["threshold"][owner]
    values[is_list[owner]] = ensemble.categories + CODE_SHIFT
    modes = np.array([b"BRANCH_LT", b"BRANCH_EQ", b"LEAF"], object)[is_list + 2 * is_leaf]
    totals = graph.add(
        "TreeEnsembleRegressor",
        cells,
        domain=ML,
        n_targets=int(targets.max()) + 1,
        nodes_treeids=tree[owner].tolist(),
        nodes_nodeids=ids.tolist(),
        nodes_modes=modes[owner].tolist(),
        nodes_featureids=nodes["column"][owner].tolist(),
        nodes_values_as_tensor=values,
        nodes_truenodeids=np.where(is_leaf, 0, np.where(is_list, right, left))[owner].tolist(),
        nodes_falsenodeids=false_ids.tolist(),
        nodes_missing_value_tracks_true=(1 * (nodes["missing_left"] != is_list))[owner].tolist(),
        target_treeids=tree[is_leaf].tolist(),
        target_nodeids=(stops - 1 - roots)[is_leaf].tolist(),
        target_ids=targets[tree[is_leaf]].tolist(),
        target_weights_as_tensor=weights[is_leaf],
    )
    return totals.cast(DOUBLE)


def _by_output(outputs: Ints, n_outputs: int) -> Floats:
    """The matrix that adds each of some values to its output."""
    return np.equal.outer(outputs, np.arange(n_outputs)).astype(np.float64)


def _constant_trees(
    graph: Graph, cells: Tensor, ensemble: Ensemble, outputs: Ints, n_outputs: int
) -> Tensor:
    """The node's sums are float32, so they are centred and scaled to be near 1."""
    nodes = ensemble.nodes
    tree = tree_of_nodes(ensemble)
    is_leaf = nodes["left"] == 0
    centres = np.bincount(tree, is_leaf * nodes["value"]) / np.bincount(tree, is_leaf)
    weights = is_leaf * (nodes["value"] - centres[tree])
    present, targets = np.unique(outputs, return_inverse=True)
    scales = np.zeros(len(present))
    np.maximum.at(scales, targets[tree], np.abs(weights))
    scales[scales == 0] = 1.0
    totals = _tree_node(graph, cells, ensemble, targets, weights / scales[targets[tree]])
    spread = graph.add("MatMul", totals, scales[:, None] * _by_output(present, n_outputs))
    return spread + np.bincount(outputs, centres, n_outputs)


def _terms(graph: Graph, values: Tensor, fields: dict[str, Tensor | Array]) -> Tensor:
    clamped = graph.add("Min", graph.add("Max", values, fields["low"]), fields["high"])
    return (clamped - fields["centre"]) * fields["slope"]


def _linear_block(graph: Graph, cells: Tensor, ensemble: Ensemble, zeros_column: int) -> Tensor:
    """Each tree's output, as (rows, trees). The tree node only finds the leaves."""
    is_leaf = ensemble.nodes["left"] == 0
    tree = tree_of_nodes(ensemble)
    leaves = ensemble.nodes[is_leaf]
    before = np.cumsum(is_leaf) - is_leaf
    firsts = before[ensemble.starts[:-1, 0]].astype(np.float64)
    found = _tree_node(graph, cells, ensemble, np.arange(ensemble.n_trees), before - firsts[tree])
    found = (found + firsts).cast(INT64)
    terms = padded_terms(leaves, ensemble.terms, zeros_column)
    fields: dict[str, Tensor | Array] = {
        name: graph.add("Gather", terms[name], found).reshaped(0, -1)
        for name in ("column", "low", "high", "centre", "slope")
    }
    values = graph.add("GatherElements", cells, fields["column"], axis=1)
    products = _terms(graph, values, fields).reshaped(0, ensemble.n_trees, -1)
    intercepts = linear_intercepts(leaves)
    totals = graph.add("ReduceSum", products, [2], keepdims=0)
    totals = totals + graph.add("Gather", intercepts, found)
    is_finite = graph.add("Less", graph.add("Abs", totals), np.inf)
    return graph.add("Where", is_finite, totals, graph.add("Gather", leaves["value"], found))


def _linear_trees(
    graph: Graph,
    cells: Tensor,
    ensemble: Ensemble,
    outputs: Ints,
    n_outputs: int,
    zeros_column: int,
) -> Tensor:
    """A loop over blocks of rows, as all rows' terms at once would not fit in memory."""
    most_terms = int(ensemble.nodes["size"][ensemble.nodes["left"] == 0].max())
    most_rows = max(1, _BLOCK_TERMS // (ensemble.n_trees * most_terms))
    n_rows = graph.add("Shape", cells, end=1)
    size = graph.add("Max", graph.add("Min", n_rows, most_rows), 1)
    n_blocks = graph.add(
        "Max", graph.add("Div", graph.add("Add", n_rows, graph.add("Sub", size, 1)), size), 1
    )
    padding = graph.add("Sub", graph.add("Mul", n_blocks, size), n_rows)
    padded = graph.add("Pad", cells, graph.add("Concat", [0, 0], padding, [0], axis=0))
    blocks = graph.add("Reshape", padded, graph.add("Concat", n_blocks, size, [-1], axis=0))
    body = graph.inner()
    each = _linear_block(body, body.input(DOUBLE, [None, None]), ensemble, zeros_column)
    body.output(body.add("MatMul", each, _by_output(outputs, n_outputs)), DOUBLE, [None, n_outputs])
    totals = graph.add("Scan", blocks, body=body.finish("linear leaves"), num_scan_inputs=1)
    return graph.add("Slice", totals.reshaped(-1, n_outputs), [0], n_rows, [0])


def _lines(
    graph: Graph, cells: Tensor, ensemble: Ensemble, outputs: Ints, n_outputs: int
) -> Tensor:
    terms = ensemble.terms
    values = graph.add("Gather", cells, terms["column"], axis=1)
    products = _terms(graph, values, {name: terms[name] for name in terms.dtype.names})
    owners = _by_output(outputs.repeat(ensemble.nodes["size"]), n_outputs)
    intercepts = np.bincount(outputs, ensemble.nodes["intercept"], n_outputs)
    return graph.add("MatMul", products.filled(0.0), owners) + intercepts


def add_trees(margins: Tensor, cells: Tensor, ensemble: Ensemble, zeros_column: int) -> Tensor:
    """Margins (rows, outputs) with the trees' outputs added."""
    graph = margins.graph
    n_outputs = ensemble.n_outputs
    outputs = np.arange(ensemble.n_trees) % n_outputs
    has_terms = np.diff(ensemble.starts[:, 2]) > 0
    if (kept := ~has_terms).any():
        margins += _constant_trees(graph, cells, ensemble.only(kept), outputs[kept], n_outputs)
    if (kept := has_terms & ensemble.is_line).any():
        margins += _lines(graph, cells, ensemble.only(kept), outputs[kept], n_outputs)
    if (kept := has_terms & ~ensemble.is_line).any():
        margins += _linear_trees(
            graph, cells, ensemble.only(kept), outputs[kept], n_outputs, zeros_column
        )
    return margins
