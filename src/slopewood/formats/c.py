"""Exporting a model as one C99 file, and compiling and running that file to verify it."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.data.table import Table
from slopewood.errors import ModelFileError
from slopewood.formats.c_tables import items, number, table, tree_tables
from slopewood.formats.inputs import (
    CellType,
    Outputs,
    cell_type,
    class_labels,
    encode_input,
    raw_columns,
    refuse_zero_bytes,
    replacements_of,
    string_columns,
    used_columns,
    used_derived,
)
from slopewood.model.date_strings import MARKS, N_RUNS, DigitRun
from slopewood.model.model import Link, LinkOps, Model, inverse_link
from slopewood.model.preprocessing import FromTicks, Symbol, Value, total_offset
from slopewood.model.schema import KEY_BITS, Column, DerivedFeature, Label, Schema
from slopewood.model.text import CODE_POINT_BITS, Substrings
from slopewood.predict.reference import narrowed

# The member of the C union that holds each type of cell.
_MEMBERS = {
    CellType.NUMBER: "number",
    CellType.TEXT: "text",
    CellType.INTEGER: "whole",
    CellType.TIME: "whole",
}
_TYPES = {"number": "double", "text": "char *const", "whole": "int64_t"}
_OUTPUT = "out[k]"  # an output inside a loop over them
_PRIMITIVES = {
    "add": "({0} + {1})",
    "subtract": "({0} - {1})",
    "multiply": "({0} * {1})",
    "divide": "({0} / {1})",
    "negative": "(- {0})",
    "floor": "floor({0})",
    "sqrt": "sqrt({0})",
    "absolute": "fabs({0})",
    "log": "log({0})",
    "exp": "exp({0})",
    "expm1": "expm1({0})",
    "equal": "({0} == {1})",
    "less": "({0} < {1})",
    "greater": "({0} > {1})",
    "bitwise_or": "({0} || {1})",
    "where": "({0} ? {1} : {2})",
}


def _text(text: str) -> str:
    """A literal in which nothing can end a string, line or comment, or form a trigraph."""
    refuse_zero_bytes("C", [text])
    plain = range(ord(" "), ord("~") + 1)
    bytes_ = text.encode(errors="surrogatepass")
    escaped = (chr(b) if b in plain and b not in b'"\\?*' else f"\\{b:03o}" for b in bytes_)
    return f'"{"".join(escaped)}"'


def _label(label: Label, member: str) -> str:
    if isinstance(label, str):
        return _text(label)
    return number(label) if member == "number" else str(int(label))


def _expression(value: Value) -> str:
    return value.handle if isinstance(value, Symbol) else number(value)


class _COps(LinkOps):
    """Writes the preprocessing steps and the link in C. A symbol is an expression."""

    primitives = _PRIMITIVES

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.tables: list[str] = []  # the constant arrays that expressions refer to
        self.statements: list[str] = []  # these declare the variables that expressions refer to
        self.link_statements: list[str] = []
        self._keys: dict[bytes, str] = {}  # lookups by the same columns share a table of keys
        self.max_nodes = 1  # in any trie

    def _table(self, kind: str, listed: Iterable[object]) -> str:
        name = f"table{len(self.tables)}"
        self.tables.append(f"static const {kind} {name}[] = {{{items(listed)}}};")
        return name

    def emit(self, primitive: str, *operands: Value) -> Symbol:
        return Symbol(self, primitive.format(*map(_expression, operands)))

    def all_missing(self, raw: int) -> Symbol:
        return Symbol(self, "NAN")

    def numbers(self, raw: int) -> Symbol:
        return Symbol(self, f"row[{raw}].number")

    def category_codes(self, raw: int, column: Column) -> Symbol:
        member = _MEMBERS[cell_type(self._schema, raw)]
        ordered = sorted(column.categories)  # code points sort as their UTF-8 bytes do
        labels = self._table(_TYPES[member], (_label(label, member) for label in ordered))
        codes = self._table("int32_t", map(column.codes.get, ordered))
        cell = f"row[{raw}].{member}"
        return Symbol(self, f"{member}_code({cell}, {labels}, {codes}, {len(ordered)})")

    def integers(self, raw: int, column: Column, convert: FromTicks) -> Symbol:
        ticks = Symbol(self, f"row[{raw}].whole")
        values = convert(ticks, cell_type(self._schema, raw).ticks_per_unit)
        return self.emit("({0} == INT64_MIN ? NAN : {1})", ticks, values)

    def divmod(self, integers: Symbol, divisor: int) -> tuple[Symbol, Symbol]:
        arguments = f"({integers.handle}, {divisor})"
        return Symbol(self, f"floor_div{arguments}"), Symbol(self, f"floor_mod{arguments}")

    def to_float(self, integers: Symbol) -> Symbol:
        return self.emit("(double){0}", integers)

    def look_up(self, feature: DerivedFeature, codes: Sequence[Symbol]) -> Symbol:
        name = f"lookup{len(self.tables)}"
        keys = self._keys.setdefault(feature.keys.tobytes(), f"{name}_key")
        self.tables += [table(keys, feature.keys)] if keys == f"{name}_key" else []
        arguments = f"{keys.upper()}_AT, {name.upper()}_AT, {len(feature.keys)}"
        self.tables += [
            table(name, feature.values, may_pack=True),
            f"LOOKUP({name}, {arguments}, {number(feature.default)})",
        ]
        key = "0"
        for code in codes:
            key = f"add_code({key}, {code.handle})"
        return Symbol(self, f"{name}({key})")

    def text_length(self, column: int) -> Symbol:
        return Symbol(self, f"text_length(row[{column}].text)")

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> Symbol:
        edges, ends, *_ = substrings.trie
        order = np.argsort(edges)
        tables = (
            self._table("int64_t", edges[order]),
            self._table("double", order + 1),
            self._table("double", map(number, np.append(weights, 0.0)[ends])),
        )
        self.max_nodes = max(self.max_nodes, len(ends))
        return Symbol(self, f"substring_sum(row[{column}].text, {', '.join(tables)}, {len(edges)})")

    def digit_runs(self, column: int) -> list[DigitRun]:
        name = f"runs{column}"
        self.statements += [
            f"double {name}[{N_RUNS}][3];",
            f"digit_runs(row[{column}].text, {name});",
        ]
        return [
            DigitRun(*(Symbol(self, f"{name}[{run}][{field}]") for field in range(3)))
            for run in range(N_RUNS)
        ]

    def stored(self, *values: Value) -> list[Value]:
        name = f"parts{len(self.statements)}"
        self.statements.append(
            f"const double {name}[] = {{{', '.join(map(_expression, values))}}};"
        )
        return [Symbol(self, f"{name}[{position}]") for position in range(len(values))]

    def store_outputs(self, outputs: Symbol) -> None:
        if outputs.handle != _OUTPUT:
            loop = "for (int k = 0; k < N_OUTPUTS; k++)"
            self.link_statements.append(f"{loop} {_OUTPUT} = {outputs.handle};")

    def _in_place(self, margins: Symbol, statement: str) -> Symbol:
        self.store_outputs(margins)
        self.link_statements.append(statement)
        return Symbol(self, _OUTPUT)

    def sort_levels(self, margins: Symbol, n_levels: int) -> Symbol:
        return self._in_place(margins, f"sort_levels(out, {n_levels});")

    def softmax(self, margins: Symbol) -> Symbol:
        return self._in_place(margins, "softmax(out);")


def _template(model: Model, has_predictions: bool) -> Template:
    """The parts of model.c.in that a model needs."""
    wanted = ["helpers", *(["strings"] if string_columns(model) else []), "tables"]
    wanted += ["linear" if len(model.ensemble.terms) else "constant", "margins"]
    if has_predictions and model.classes is None:
        wanted += ["link", "regressor"]
    elif has_predictions:
        wanted += ["classifier"]
        wanted += [] if model.link is Link.IDENTITY else ["link", "probabilities"]
    _, *marked = files("slopewood.formats").joinpath("model.c.in").read_text().split("//@ ")
    parts = dict(part.split("\n", 1) for part in marked)
    return Template("".join(parts[name] for name in wanted))


def _column_comments(schema: Schema) -> Iterator[str]:
    for index in range(schema.n_columns) if schema.names else sorted(schema.encoded):
        cell = cell_type(schema, index)
        unit = ", in microseconds" if cell is CellType.TIME else ""
        yield f" *   [{index}].{_MEMBERS[cell]}: {_text(schema.name(index))}{unit}\n"


def to_bytes(model: Model, has_predictions: bool) -> bytes:
    """The file's contents."""
    schema, ensemble = model.schema, model.ensemble
    ops = _COps(schema)
    columns, derived = used_columns(model), used_derived(model)
    used = [*columns, *derived]
    stored = {index: Symbol(ops, f"x[{position}]") for position, index in enumerate(used)}
    values = {index: encode_input(ops, schema, index) for index in columns}
    for index, transform in derived.items():
        values[index] = transform.compute(ops, [stored[j] for j in transform.feature.sources])
    ops.store_outputs(inverse_link(ops, model.link, model.n_levels, Symbol(ops, _OUTPUT)))
    labels = [] if model.classes is None else class_labels(model)
    replacements = replacements_of(schema)
    filled = _template(model, has_predictions).substitute(
        trees=tree_tables(narrowed(ensemble, used)),
        n_lines=ensemble.is_line.sum(),
        columns="".join(_column_comments(schema)),
        n_columns=schema.n_columns,
        n_outputs=ensemble.n_outputs,
        n_trees=ensemble.n_trees,
        n_classes=len(labels),
        n_inputs=max(len(used), 1),
        key_bits=KEY_BITS,
        classes=items(_text(str(label)) for label in labels),
        tables="\n".join(ops.tables),
        replaced=items(map(ord, replacements)),
        replacements=items(map(ord, replacements.values())),
        n_replaced=len(replacements),
        code_point_bits=CODE_POINT_BITS,
        max_nodes=ops.max_nodes,
        n_runs=N_RUNS,
        marks=MARKS,
        encode="\n    ".join(
            [*ops.statements, *(f"{stored[j].handle} = {values[j].handle};" for j in used)]
        ),
        offset=_expression(total_offset(schema, stored)),
        link="\n    ".join(ops.link_statements),
    )
    return filled.encode()


def run(contents: bytes, model: Model, table: Table, X: Any) -> Outputs:
    """Compile the file with the compiler that `CC` names, or `cc`, and call it."""
    cells = np.zeros((table.n_rows, model.schema.n_columns), np.int64)
    strings = []  # the cells point into these, so they must outlive the calls
    indices = used_columns(model)
    for index, column in zip(indices, raw_columns(table, indices), strict=True):
        if column.dtype == object:
            texts = [None if x is None else str(x).encode(errors="surrogatepass") for x in column]
            strings.append((ctypes.c_char_p * len(texts))(*texts))
            column = np.frombuffer(bytes(strings[-1]), np.uintp).astype(np.int64)
        cells[:, index] = column.view(np.int64)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = ctypes.CDLL(_compile(contents, Path(folder)))

    def call(name: str, width: int, dtype: type) -> np.ndarray | None:
        if not hasattr(library, f"slopewood_{name}"):
            return None
        out: np.ndarray = np.empty((table.n_rows, width), dtype)
        library[f"slopewood_{name}"](cells.ctypes, ctypes.c_size_t(table.n_rows), out.ctypes)
        return out

    width = model.ensemble.n_outputs
    margins = call("margins", width, np.float64)
    assert margins is not None
    if model.classes is None:
        return Outputs(margins, call("predict", width, np.float64))
    positions = call("predict", 1 if len(model.classes) > 2 else width, np.intc)
    labels = None if positions is None else np.array(class_labels(model))[positions]
    return Outputs(margins, call("probabilities", max(width, 2), np.float64), labels)


def _compile(contents: bytes, folder: Path) -> str:
    source = folder / "model.c"
    library = str(folder / "model.so")
    source.write_bytes(contents)
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    command = [*compiler, "-std=c99", "-O2", "-shared", "-fPIC", str(source), "-o", library, "-lm"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except FileNotFoundError:
        raise ModelFileError(f"verify needs a C compiler, and {compiler[0]!r} is absent.") from None
    if done.returncode:
        raise ModelFileError(f"the C file did not compile: {done.stderr[:500]}")
    return library
