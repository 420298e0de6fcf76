"""Building ONNX graphs, and the part of a graph that adds up an ensemble's trees."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.model.ensemble import Ensemble
from slopewood.model.preprocessing import Symbol
from slopewood.predict.reference import flat_nodes, linear_intercepts, padded_terms, tree_of_nodes

ML, RUNTIME = "ai.onnx.ml", "com.microsoft"
DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING
# Category codes are shifted by a half. With whole numbers, onnxruntime compares the subtrees of
# each pair of neighbouring equality splits, which takes time exponential in the trees' depth.
CODE_SHIFT = 0.5
_BLOCK_TERMS = 2**16  # linear leaves take rows in blocks of this many terms, which fit the cache
# Each NumPy function is an operator, or a formula where ONNX has none.
_PRIMITIVES: dict[str, str | Callable[..., Any]] = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "floor": "Floor",
    "sqrt": "Sqrt",
    "absolute": "Abs",
    "log": "Log",
    "exp": "Exp",
    "expm1": lambda powers: np.exp(powers) - 1,
    "equal": "Equal",
    "less": "Less",
    "greater": "Greater",
    "bitwise_or": "Or",
    "where": "Where",
}


class Tensor(Symbol):
    """A value in a graph, by its name. Python's operators and NumPy's functions take float64."""

    target: "Graph"

    def cast(self, kind: int) -> "Tensor":
        """The same values in another type."""
        return self.target.add("Cast", self, to=kind)

    def reshaped(self, *shape: int) -> "Tensor":
        """The same values in another shape; 0 keeps an axis as it is."""
        return self.target.add("Reshape", self, shape)

    def filled(self, value: float) -> "Tensor":
        """The same values, with another in place of NaN."""
        return self.target.add("Where", self.target.add("IsNaN", self), value, self)


class Graph:
    """Nodes and constants. Their names begin with a prefix that no column's name has."""

    primitives = _PRIMITIVES

    def __init__(self, prefix: str, numbers: Iterator[int] | None = None) -> None:
        self._prefix = prefix
        self._numbers = numbers or count()
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []

    def _name(self) -> str:
        return f"{self._prefix}{next(self._numbers)}"

    def inner(self) -> "Graph":
        """A loop's body, which may read this graph's values."""
        return Graph(self._prefix, self._numbers)

    def input(self, kind: int, shape: list[Any], name: str = "", doc: str = "") -> Tensor:
        """Declare the next input."""
        self._inputs.append(helper.make_tensor_value_info(name or self._name(), kind, shape, doc))
        return Tensor(self, self._inputs[-1].name)

    def output(self, value: Tensor, kind: int, shape: list[Any], name: str = "") -> None:
        """Declare the next output."""
        self._outputs.append(helper.make_tensor_value_info(name or self._name(), kind, shape))
        self._nodes.append(helper.make_node("Identity", [value.handle], [self._outputs[-1].name]))

    def constant(self, value: Any) -> Tensor:
        """A number or an array, as a tensor of its NumPy type."""
        self._constants.append(numpy_helper.from_array(np.asarray(value), self._name()))
        return Tensor(self, self._constants[-1].name)

    def add(self, operator: str, *inputs: Any, n_outputs: int = 1, **attributes: Any) -> Tensor:
        """Add a node, and return its first output. An input is a tensor, a constant or None."""
        tensors = (x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs)
        names = ["" if tensor is None else tensor.handle for tensor in tensors]
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[name] = numpy_helper.from_array(value)
        outputs = [self._name() for _ in range(n_outputs)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return Tensor(self, outputs[0])

    def emit(self, primitive: str | Callable[..., Tensor], *operands: Any) -> Tensor:
        """Apply one of the `primitives`."""
        if callable(primitive):
            return primitive(*operands)
        return self.add(primitive, *(float(x) if isinstance(x, int) else x for x in operands))

    def finish(self, name: str) -> GraphProto:
        """The graph in ONNX's own form."""
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)


def look_up(given: Tensor, keys: Array, values: Any, default: float) -> Tensor:
    """The value of each element's key, in the type of `default`."""
    dtype = np.asarray(default).dtype
    return given.target.add(
        "LabelEncoder",
        given,
        domain=ML,
        keys_tensor=keys,
        values_tensor=np.array(values, dtype),
        default_tensor=np.array([default], dtype),
    )


def _tree_node(
    graph: Graph, cells: Tensor, ensemble: Ensemble, targets: Ints, weights: Floats
) -> Tensor:
    """A tree ensemble operator. It sums the leaves' `weights` into each tree's target."""
    nodes = flat_nodes(ensemble)
    tree = tree_of_nodes(ensemble)
    is_leaf = nodes["left"] == 0
    # A list of categories becomes a chain of equality splits that share their true child.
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
    """The operator sums in float32, so the leaves are first centred and scaled to be near 1."""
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
    by_output = graph.add("MatMul", totals, scales[:, None] * _by_output(present, n_outputs))
    return by_output + np.bincount(outputs, centres, n_outputs)


def _terms(graph: Graph, values: Tensor, fields: dict[str, Tensor | Array]) -> Tensor:
    clamped = graph.add("Min", graph.add("Max", values, fields["low"]), fields["high"])
    return (clamped - fields["centre"]) * fields["slope"]


def _linear_block(graph: Graph, cells: Tensor, ensemble: Ensemble, zeros_column: int) -> Tensor:
    """Each tree's output, as (rows, trees). The tree operator only finds the leaves."""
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
    max_terms = int(ensemble.nodes["size"][ensemble.nodes["left"] == 0].max())
    max_rows = max(1, _BLOCK_TERMS // (ensemble.n_trees * max_terms))
    n_rows = graph.add("Shape", cells, end=1)
    size = graph.add("Max", graph.add("Min", n_rows, max_rows), 1)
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
    graph = margins.target
    n_outputs = ensemble.n_outputs
    outputs = np.arange(ensemble.n_trees) % n_outputs
    has_terms = np.diff(ensemble.starts[:, 2]) > 0
    if (kept := ~has_terms).any():
        margins = margins + _constant_trees(
            graph, cells, ensemble.only(kept), outputs[kept], n_outputs
        )
    if (kept := has_terms & ensemble.is_line).any():
        margins = margins + _lines(graph, cells, ensemble.only(kept), outputs[kept], n_outputs)
    if (kept := has_terms & ~ensemble.is_line).any():
        margins = margins + _linear_trees(
            graph, cells, ensemble.only(kept), outputs[kept], n_outputs, zeros_column
        )
    return margins
