"""A whole model in ONNX: raw columns in, predictions out."""

import operator
import warnings
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
from onnx import helper

from slopewood._runtime.arrays import Array
from slopewood.data.table import Table, open_source
from slopewood.data.transforms import CALENDAR, calendar_column
from slopewood.formats.inputs import (
    MICROSECONDS,
    NO_WHOLE,
    Cell,
    Outputs,
    cannot_hold,
    cell_of,
    class_labels,
    own_columns,
    raw_columns,
)
from slopewood.formats.onnx.graph import (
    CODE_SHIFT,
    DOUBLE,
    INT64,
    ML,
    STRING,
    Graph,
    Tensor,
    add_trees,
)
from slopewood.model.ensemble import copy_records
from slopewood.model.model import Link, Model
from slopewood.model.schema import (
    KEY_BITS,
    LOOKUPS,
    Column,
    ColumnKind,
    DerivedFeature,
    Operation,
    Schema,
)
from slopewood.predict.reference import narrowed, tree_columns

_OPSETS = {"": 20, ML: 4}
_IR_VERSION = 9
_MAX_BYTES = 2**31 - 1  # of a protocol buffer
_OUTPUTS = ("prediction", "probability", "margin")
# ONNX has no missing text, and onnxruntime passes str() of any other object, such as NaN or
# pandas' NA. None cannot join them, as "None" is an ordinary word.
_NO_TEXT = ("", "nan", "<NA>")
_TYPES = {Cell.NUMBER: DOUBLE, Cell.TEXT: STRING, Cell.WHOLE: INT64, Cell.TIME: INT64}
_ARITHMETIC = {
    Operation.DIFFERENCE: operator.sub,
    Operation.SUM: operator.add,
    Operation.PRODUCT: operator.mul,
    Operation.RATIO: operator.truediv,
}


def _takes_matrix(schema: Schema) -> bool:
    is_plain = all(cell_of(schema, j) is Cell.NUMBER for j in schema.encoded)
    return is_plain and schema.names is None


def _missing_texts(column: Column) -> list[str]:
    return [text for text in _NO_TEXT if text not in column.codes] or ["\0"]


def _declare_inputs(graph: Graph, schema: Schema, used: list[int]) -> dict[int, Tensor]:
    if _takes_matrix(schema):
        matrix = graph.input(DOUBLE, ["rows", schema.n_columns], "X", "NaN if missing")
        return {j: graph.add("Gather", matrix, j, axis=1) for j in used}
    inputs = {}
    for index in range(schema.n_columns):
        cell = cell_of(schema, index)
        name = schema.name(index)
        if not name or name in _OUTPUTS:
            raise cannot_hold("ONNX", f"a column named {name!r}")
        missing = {Cell.NUMBER: "NaN", Cell.TEXT: repr(_missing_texts(schema.column(index))[0])}
        doc = f"{cell.value}; {missing.get(cell, NO_WHOLE)} if missing"
        inputs[index] = graph.input(_TYPES[cell], ["rows"], name, doc)
    return inputs


def _look_up(given: Tensor, keys: Array, values: Any, default: float) -> Tensor:
    return given.graph.add(
        "LabelEncoder",
        given,
        domain=ML,
        keys_tensor=keys,
        values_tensor=np.array(values, np.float64),
        default_tensor=np.array([default], np.float64),
    )


def _codes(given: Tensor, column: Column, cell: Cell) -> Tensor:
    graph = given.graph
    n_known = len(column.categories)
    if cell is Cell.NUMBER:
        keys = np.array(column.categories or [0], np.float64)  # a table may not be empty
        codes = _look_up(given, keys, range(len(keys)), n_known)
        return graph.add("Where", graph.add("IsNaN", given), np.nan, codes)
    missing = _missing_texts(column) if cell is Cell.TEXT else [NO_WHOLE]
    keys = np.array([*column.categories, *missing], object if cell is Cell.TEXT else np.int64)
    return _look_up(given, keys, [*range(n_known)] + [np.nan] * len(missing), n_known)


def _own_column(given: Tensor, column: Column, cell: Cell) -> Tensor:
    """A column as trees see it."""
    graph = given.graph
    if column.kind is ColumnKind.NOTHING:
        return given * np.nan
    if column.kind is ColumnKind.CATEGORIES:
        return _codes(given, column, cell)
    if cell is Cell.NUMBER:
        return given
    unit = MICROSECONDS if cell is Cell.TIME else 2**32
    rest = graph.add("Mod", given, unit)
    whole = graph.add("Div", graph.add("Sub", given, rest), unit).cast(DOUBLE)
    if cell is Cell.TIME:
        values = whole - column.origin + rest.cast(DOUBLE) / unit
    else:  # subtracting by halves is exact and cannot overflow
        values = (whole - column.origin // unit) * unit + (rest.cast(DOUBLE) - column.origin % unit)
    return graph.add("Where", graph.add("Equal", given, NO_WHOLE), np.nan, values)


def _derived_column(derived: DerivedFeature, schema: Schema, sources: list[Tensor]) -> Tensor:
    graph = sources[0].graph
    first = sources[0]
    if derived.operation in LOOKUPS:
        key, *others = ((source + 1).filled(0.0).cast(INT64) for source in sources)
        for other in others:
            key = graph.add("Add", graph.add("Mul", key, 2**KEY_BITS), other)
        return _look_up(key, derived.keys, derived.values, derived.default)
    if derived.min_divisor > 0:
        divisor = graph.add("Abs", sources[1]) if derived.abs_divisor else sources[1]
        is_low = graph.add("Less", divisor, derived.min_divisor)
        sources = [first, graph.add("Where", is_low, derived.min_divisor, divisor)]
    if derived.operation in _ARITHMETIC:
        return _ARITHMETIC[derived.operation](*sources)
    if derived.operation in CALENDAR:
        return calendar_column(derived, schema, first)
    low, high = derived.masked
    is_kept = graph.add("Or", graph.add("Less", first, low), graph.add("Greater", first, high))
    return graph.add("Where", is_kept, first, np.nan)


def _margins(graph: Graph, model: Model) -> Tensor:
    schema = model.schema
    own = own_columns(model)
    used = tree_columns(model.ensemble)
    inputs = _declare_inputs(graph, schema, own or [0])
    columns = {j: _own_column(inputs[j], schema.column(j), cell_of(schema, j)) for j in own}
    for index in used:
        if index >= schema.n_columns:
            derived = schema.derived[index - schema.n_columns]
            columns[index] = _derived_column(derived, schema, [columns[j] for j in derived.sources])
    n_rows = graph.add("Shape", next(iter(inputs.values())))
    zeros = graph.add("ConstantOfShape", n_rows, value=np.zeros(1))
    is_coded = np.array([schema.column(j).kind is ColumnKind.CATEGORIES for j in used] + [False])
    parts = [columns[j] + CODE_SHIFT if is_coded[i] else columns[j] for i, j in enumerate(used)]
    cells = graph.add("Concat", *(part.reshaped(-1, 1) for part in [*parts, zeros]), axis=1)
    ensemble = narrowed(model.ensemble, used)
    nodes = copy_records(ensemble.nodes)
    nodes["threshold"][is_coded[nodes["column"]]] += CODE_SHIFT
    offset = zeros
    if schema.offset is not None:
        offset += columns[schema.offset] + schema.column(schema.offset).origin
    if schema.exposure is not None:
        offset += graph.add("Log", columns[schema.exposure] + schema.column(schema.exposure).origin)
    start = offset.reshaped(-1, 1) + ensemble.baseline
    return add_trees(start, cells, replace(ensemble, nodes=nodes), len(used))


def _linked(margins: Tensor, model: Model) -> Tensor:
    graph = margins.graph
    n_outputs = model.ensemble.n_outputs
    if model.n_levels > 1:
        levels = margins.reshaped(-1, model.n_levels)
        ordered = graph.add("TopK", levels, [model.n_levels], largest=0, n_outputs=2)
        margins = ordered.reshaped(-1, n_outputs)
    if model.link is Link.IDENTITY:
        return margins
    if model.link is Link.SOFTMAX:
        return graph.add("Softmax", margins)
    if model.link is Link.LOGIT:
        is_binary = model.classes is not None and n_outputs == 1
        return graph.add("Sigmoid", margins * np.array([-1.0, 1.0]) if is_binary else margins)
    return graph.add("Exp", margins) - (model.link is Link.LOG_1P)


def _output(name: str, values: Tensor, kind: int, width: int) -> None:
    """An output of the shape that the estimator's own method gives."""
    if width == 1:
        values.graph.output(values.reshaped(-1), kind, ["rows"], name)
    else:
        values.graph.output(values, kind, ["rows", width], name)


def _predictions(margins: Tensor, model: Model) -> None:
    graph = margins.graph
    width = model.ensemble.n_outputs
    if model.classes is None:
        _output("prediction", _linked(margins, model), DOUBLE, width)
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
        _output("probability", _linked(margins, model), DOUBLE, max(width, 2))


def to_bytes(model: Model, has_predictions: bool) -> bytes:
    """The file's contents."""
    prefix = "_"
    while any(name.startswith(prefix) for name in model.schema.names or ()):
        prefix += "_"
    graph = Graph(prefix)
    margins = _margins(graph, model)
    if has_predictions:
        _predictions(margins, model)
    _output("margin", margins, DOUBLE, model.ensemble.n_outputs)
    proto = helper.make_model(
        graph.finish("slopewood"),
        producer_name="slopewood",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in _OPSETS.items()],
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
    for index in own_columns(model):
        if cell_of(schema, index) is Cell.TEXT:
            _warn_of_gaps(X, table, index)
    if _takes_matrix(schema):
        feed = {"X": np.column_stack([*feed.values()])}
    context = onnxruntime.InferenceSession(contents, providers=["CPUExecutionProvider"])
    names = (output.name for output in context.get_outputs())
    found = dict(zip(names, context.run(None, feed), strict=True))
    if model.classes is None:
        return Outputs(found["margin"], found.get("prediction"))
    return Outputs(found["margin"], found.get("probability"), found.get("prediction"))
