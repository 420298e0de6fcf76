"""Building an ONNX graph with Python's operators."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

ML = "ai.onnx.ml"
DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING


@dataclass(frozen=True)
class Tensor:
    """A value in a graph. The operators take float64 operands."""

    graph: "Graph"
    name: str

    def _with(self, operator: str, other: Any) -> "Tensor":
        is_number = isinstance(other, int | float)
        return self.graph.add(operator, self, float(other) if is_number else other)

    def __add__(self, other: Any) -> "Tensor":
        return self._with("Add", other)

    def __sub__(self, other: Any) -> "Tensor":
        return self._with("Sub", other)

    def __mul__(self, other: Any) -> "Tensor":
        return self._with("Mul", other)

    def __truediv__(self, other: Any) -> "Tensor":
        return self._with("Div", other)

    def __floor__(self) -> "Tensor":
        return self.graph.add("Floor", self)

    def cast(self, kind: int) -> "Tensor":
        """The same values in another type."""
        return self.graph.add("Cast", self, to=kind)

    def reshaped(self, *shape: int) -> "Tensor":
        """The same values in another shape; 0 keeps an axis as it is."""
        return self.graph.add("Reshape", self, shape)

    def filled(self, value: float) -> "Tensor":
        """The same values, with another in place of NaN."""
        return self.graph.add("Where", self.graph.add("IsNaN", self), value, self)


class Graph:
    """Nodes and constants. Their names begin with a prefix that no column's name has."""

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
        self._nodes.append(helper.make_node("Identity", [value.name], [self._outputs[-1].name]))

    def constant(self, value: Any) -> Tensor:
        """A number or an array, as a tensor of its NumPy type."""
        self._constants.append(numpy_helper.from_array(np.asarray(value), self._name()))
        return Tensor(self, self._constants[-1].name)

    def add(self, operator: str, *inputs: Any, n_outputs: int = 1, **attributes: Any) -> Tensor:
        """Add a node, and return its first output. An input is a tensor, a constant or None."""
        tensors = (x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs)
        names = ["" if tensor is None else tensor.name for tensor in tensors]
        for name, value in attributes.items():
            if isinstance(value, np.ndarray):
                attributes[name] = numpy_helper.from_array(value)
        outputs = [self._name() for _ in range(n_outputs)]
        self._nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return Tensor(self, outputs[0])

    def finish(self, name: str) -> GraphProto:
        """The graph in ONNX's own form."""
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)
