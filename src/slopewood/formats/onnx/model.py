"""Exporting a model to ONNX, from raw columns to predictions, and running it to verify it."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
from onnx import helper

from slopewood._runtime.arrays import Floats
from slopewood.data.table import Table, open_source
from slopewood.formats.inputs import (
    MISSING_INTEGER,
    CellType,
    Outputs,
    cannot_hold,
    cell_type,
    class_labels,
    encode_input,
    raw_columns,
    replacements_of,
    string_columns,
    used_columns,
    used_derived,
)
from slopewood.formats.onnx.graph import (
    CODE_SHIFT,
    DOUBLE,
    INT64,
    ML,
    RUNTIME,
    STRING,
    Graph,
    Tensor,
    add_trees,
    look_up,
)
from slopewood.formats.onnx.strings import OnnxStrings
from slopewood.model.date_strings import DigitRun
from slopewood.model.ensemble import copy_records
from slopewood.model.model import Link, LinkOps, Model, inverse_link
from slopewood.model.preprocessing import FromTicks, Value, total_offset
from slopewood.model.schema import KEY_BITS, Column, ColumnKind, DerivedFeature, Schema
from slopewood.model.text import Substrings
from slopewood.predict.reference import narrowed

_OPSETS = {"": 20, ML: 4}
_IR_VERSION = 9
_MAX_BYTES = 2**31 - 1  # of a protocol buffer
_OUTPUTS = ("prediction", "probability", "margin")
# ONNX has no missing text, and onnxruntime passes str() of any other object, such as NaN or
# pandas' NA. None cannot be listed too, because "None" is an ordinary word.
_MISSING_TEXTS = ("", "nan", "<NA>")
_TYPES = {
    CellType.NUMBER: DOUBLE,
    CellType.TEXT: STRING,
    CellType.INTEGER: INT64,
    CellType.TIME: INT64,
}


def _takes_matrix(schema: Schema) -> bool:
    is_plain = all(cell_type(schema, j) is CellType.NUMBER for j in schema.encoded)
    return is_plain and schema.names is None


def _missing_texts(column: Column) -> list[str]:
    return [text for text in _MISSING_TEXTS if text not in column.codes] or ["\0"]


def _declare_inputs(graph: Graph, schema: Schema, used: list[int]) -> dict[int, Tensor]:
    if _takes_matrix(schema):
        matrix = graph.input(DOUBLE, ["rows", schema.n_columns], "X", "NaN if missing")
        return {j: graph.add("Gather", matrix, j, axis=1) for j in used}
    inputs = {}
    for index in range(schema.n_columns):
        cell = cell_type(schema, index)
        name = schema.name(index)
        if not name or name in _OUTPUTS:
            raise cannot_hold("ONNX", f"a column named {name!r}")
        missing = {
            CellType.NUMBER: "NaN",
            CellType.TEXT: repr(_missing_texts(schema.column(index))[0]),
        }
        doc = f"{cell.value}; {missing.get(cell, MISSING_INTEGER)} if missing"
        inputs[index] = graph.input(_TYPES[cell], ["rows"], name, doc)
    return inputs


class _OnnxOps(LinkOps):
    """Adds the preprocessing steps and the link to a graph, and declares its inputs."""

    def __init__(self, graph: Graph, model: Model) -> None:
        self.graph = graph
        self.inputs = _declare_inputs(graph, model.schema, used_columns(model) or [0])
        self._schema = model.schema
        self._n_outputs = model.ensemble.n_outputs
        replacements = replacements_of(model.schema)
        self.strings = {j: OnnxStrings(self.inputs[j], replacements) for j in string_columns(model)}

    def all_missing(self, raw: int) -> Tensor:
        return self.inputs[raw] * np.nan

    def numbers(self, raw: int) -> Tensor:
        return self.inputs[raw]

    def category_codes(self, raw: int, column: Column) -> Tensor:
        given, cell = self.inputs[raw], cell_type(self._schema, raw)
        n_known = len(column.categories)
        if cell is CellType.NUMBER:
            keys = np.array(column.categories or [0], np.float64)  # a table may not be empty
            codes = look_up(given, keys, range(len(keys)), float(n_known))
            return self.graph.add("Where", self.graph.add("IsNaN", given), np.nan, codes)
        is_text = cell is CellType.TEXT
        missing = _missing_texts(column) if is_text else [MISSING_INTEGER]
        keys = np.array([*column.categories, *missing], object if is_text else np.int64)
        return look_up(given, keys, [*range(n_known)] + [np.nan] * len(missing), float(n_known))

    def integers(self, raw: int, column: Column, convert: FromTicks) -> Tensor:
        values = convert(self.inputs[raw], cell_type(self._schema, raw).ticks_per_unit)
        is_missing = self.graph.add("Equal", self.inputs[raw], MISSING_INTEGER)
        return self.graph.add("Where", is_missing, np.nan, values)

    def divmod(self, integers: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
        rest = self.graph.add("Mod", integers, divisor)
        return self.graph.add("Div", self.graph.add("Sub", integers, rest), divisor), rest

    def to_float(self, integers: Tensor) -> Tensor:
        return integers.cast(DOUBLE)

    def look_up(self, feature: DerivedFeature, codes: Sequence[Tensor]) -> Tensor:
        key, *others = ((code + 1).filled(0.0).cast(INT64) for code in codes)
        for other in others:
            key = self.graph.add("Add", self.graph.add("Mul", key, 2**KEY_BITS), other)
        return look_up(key, feature.keys, feature.values, float(feature.default))

    def text_length(self, column: int) -> Tensor:
        missing = _missing_texts(self._schema.column(column))
        gaps = look_up(self.inputs[column], np.array(missing, object), [np.nan] * len(missing), 0.0)
        return self.strings[column].length + gaps

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Tensor:
        return self.strings[column].substring_sum(substrings, weights)

    def digit_runs(self, column: int) -> list[DigitRun]:
        return self.strings[column].digit_runs()

    def stored(self, *values: Value) -> list[Value]:
        return [*values]

    def sort_levels(self, margins: Tensor, n_levels: int) -> Tensor:
        levels = margins.reshaped(-1, n_levels)
        ordered = self.graph.add("TopK", levels, [n_levels], largest=0, n_outputs=2)
        return ordered.reshaped(-1, self._n_outputs)

    def softmax(self, margins: Tensor) -> Tensor:
        return self.graph.add("Softmax", margins)

    def sigmoid(self, margins: Tensor) -> Tensor:
        return self.graph.add("Sigmoid", margins)


def _margins(ops: _OnnxOps, model: Model) -> Tensor:
    graph, schema, used = ops.graph, model.schema, model.ensemble.used_features()
    features = {j: encode_input(ops, schema, j) for j in used_columns(model)}
    for index, transform in used_derived(model).items():
        features[index] = transform.compute(ops, [features[j] for j in transform.feature.sources])
    n_rows = graph.add("Shape", next(iter(ops.inputs.values())))
    zeros = graph.add("ConstantOfShape", n_rows, value=np.zeros(1))
    is_coded = np.array([schema.column(j).kind is ColumnKind.CATEGORIES for j in used] + [False])
    parts = [features[j] + CODE_SHIFT if is_coded[i] else features[j] for i, j in enumerate(used)]
    cells = graph.add("Concat", *(part.reshaped(-1, 1) for part in [*parts, zeros]), axis=1)
    ensemble = narrowed(model.ensemble, used)
    nodes = copy_records(ensemble.nodes)
    nodes["threshold"][is_coded[nodes["column"]]] += CODE_SHIFT
    start = (zeros + total_offset(schema, features)).reshaped(-1, 1) + ensemble.baseline
    return add_trees(start, cells, replace(ensemble, nodes=nodes), len(used))


def _output(name: str, values: Tensor, kind: int, width: int) -> None:
    """Declare an output, in the shape that the estimator's method returns."""
    if width == 1:
        values.target.output(values.reshaped(-1), kind, ["rows"], name)
    else:
        values.target.output(values, kind, ["rows", width], name)


def _predictions(ops: _OnnxOps, margins: Tensor, model: Model) -> None:
    graph = ops.graph
    width = model.ensemble.n_outputs
    if model.classes is None:
        _output("prediction", inverse_link(ops, model.link, model.n_levels, margins), DOUBLE, width)
        return
    labels = np.array(class_labels(model))
    is_exclusive = len(labels) > 2
    if is_exclusive:
        positions = graph.add("ArgMax", margins, axis=1)
    else:
        positions = graph.add("Greater", margins, 0.0).cast(INT64)
    kind = STRING if labels.dtype.kind == "U" else helper.np_dtype_to_tensor_dtype(labels.dtype)
    _output(
        "prediction", graph.add("Gather", labels, positions), kind, 1 if is_exclusive else width
    )
    if model.link is not Link.IDENTITY:
        by_class = margins * np.array([-1.0, 1.0]) if width == 1 else margins
        probabilities = inverse_link(ops, model.link, model.n_levels, by_class)
        _output("probability", probabilities, DOUBLE, max(width, 2))


def to_bytes(model: Model, has_predictions: bool) -> bytes:
    """The file's contents."""
    prefix = "_"
    while any(name.startswith(prefix) for name in model.schema.names or ()):
        prefix += "_"
    graph = Graph(prefix)
    ops = _OnnxOps(graph, model)
    margins = _margins(ops, model)
    if has_predictions:
        _predictions(ops, margins, model)
    _output("margin", margins, DOUBLE, model.ensemble.n_outputs)
    opsets = _OPSETS | ({RUNTIME: 1} if ops.strings else {})
    proto = helper.make_model(
        graph.finish("slopewood"),
        producer_name="slopewood",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in opsets.items()],
    )
    if proto.ByteSize() > _MAX_BYTES:
        raise cannot_hold("ONNX", "a model of over 2 GiB")
    return proto.SerializeToString()


def _warn_of_gaps(X: Any, table: Table, index: int) -> None:
    """Warn if a text column's missing cells, passed as they are, would be read as text."""
    schema = table.schema
    names = open_source(X).names
    name = schema.name(index)
    markers = _missing_texts(schema.column(index))
    if names is None:
        cells = np.asarray(X, object)[:, index]
    else:
        labels = [*X.columns] if nw.dependencies.is_pandas_dataframe(X) else names
        position = names.index(name) if name in names else index
        cells = np.asarray(X[labels[position]], object)
    for text in {*map(str, cells[~table.present(index)])} - {*markers}:
        warnings.warn(
            f"onnxruntime would read the missing cells of column {name!r} as the text {text!r}. "
            f"Give it {markers[0]!r} in their place, as verify does.",
            UserWarning,
            stacklevel=5,
        )


def run(contents: bytes, model: Model, table: Table, X: Any) -> Outputs:
    """Run the file in onnxruntime."""
    import onnxruntime

    schema = model.schema
    feed = {}
    for index, column in enumerate(raw_columns(table, [*range(schema.n_columns)])):
        if column.dtype == object:
            column[[cell is None for cell in column]] = _missing_texts(schema.column(index))[0]
        feed[schema.name(index)] = column
    for index in used_columns(model):
        if cell_type(schema, index) is CellType.TEXT and not schema.column(index).date_order:
            _warn_of_gaps(X, table, index)
    if _takes_matrix(schema):
        feed = {"X": np.column_stack([*feed.values()])}
    runtime = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    names = (output.name for output in runtime.get_outputs())
    found = dict(zip(names, runtime.run(None, feed), strict=True))
    if model.classes is None:
        return Outputs(found["margin"], found.get("prediction"))
    return Outputs(found["margin"], found.get("probability"), found.get("prediction"))
