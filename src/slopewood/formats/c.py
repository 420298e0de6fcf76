"""A model as one C99 file: constant tables, and a few loops that read them.

Compiling and calling an exported C file.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from slopewood.data.table import Table
from slopewood.data.transforms import CALENDAR, calendar_column
from slopewood.errors import ModelFileError
from slopewood.formats.formulas import SYMBOLS, Formula
from slopewood.formats.inputs import (
    MICROSECONDS,
    Cell,
    Outputs,
    cell_of,
    class_labels,
    own_columns,
    raw_columns,
    refuse_zero_bytes,
)
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link, Model
from slopewood.model.schema import KEY_BITS, LOOKUPS, ColumnKind, Label, Schema
from slopewood.predict.reference import flat_nodes, narrowed, tree_columns

_MEMBERS = {Cell.NUMBER: "number", Cell.TEXT: "text", Cell.WHOLE: "whole", Cell.TIME: "whole"}
_TYPES = {"number": "double", "text": "char *const", "whole": "int64_t"}
_EACH = "for (int k = 0; k < N_OUTPUTS; k++) out[k] = {};"
_LINKS = {
    Link.IDENTITY: "",
    Link.LOG: _EACH.format("exp(out[k])"),
    Link.LOG_1P: _EACH.format("expm1(out[k])"),
    Link.LOGIT: _EACH.format("1 / (1 + exp(-out[k]))"),
    Link.SOFTMAX: "softmax(out);",
}


def _number(value: float) -> str:
    """Hexadecimal, as C lets a compiler round decimals to either neighbour."""
    if np.isfinite(value):
        return float(value).hex() if value else "0"
    return {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}[str(float(value))]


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
    return _number(label) if member == "number" else str(int(label))


def _items(items: Iterable[object], per_line: int = 8) -> str:
    """An initialiser's items. C has no empty array, so a zero stands in."""
    texts = [*map(str, items)] or ["0"]
    lines = (", ".join(texts[i : i + per_line]) for i in range(0, len(texts), per_line))
    return "\n    " + ",\n    ".join(lines) + "\n"


def _table(kind: str, name: str, items: Iterable[object]) -> str:
    return f"static const {kind} {name}[] = {{{_items(items)}}};"


def _own_column(schema: Schema, index: int, tables: list[str]) -> str:
    """The expression for a column as trees see it. What it looks things up in joins `tables`."""
    column = schema.column(index)
    cell = cell_of(schema, index)
    member = _MEMBERS[cell]
    given = f"row[{index}].{member}"
    if column.kind is ColumnKind.NOTHING:
        return "NAN"
    if column.kind is ColumnKind.CATEGORIES:
        labels = sorted(column.categories)  # code points sort as their UTF-8 bytes do
        tables.append(_table(_TYPES[member], f"labels{index}", (_label(x, member) for x in labels)))
        tables.append(_table("int32_t", f"codes{index}", map(column.codes.get, labels)))
        return f"{member}_code({given}, labels{index}, codes{index}, {len(labels)})"
    if cell is Cell.NUMBER:
        return given
    return f"from_origin({given}, {column.origin}, {MICROSECONDS if cell is Cell.TIME else 1})"


def _derived_column(schema: Schema, index: int, place: dict[int, str], tables: list[str]) -> str:
    derived = schema.derived[index - schema.n_columns]
    sources = [place[source] for source in derived.sources]
    if derived.operation in LOOKUPS:
        tables.append(_table("int64_t", f"keys{index}", derived.keys))
        tables.append(_table("double", f"values{index}", map(_number, derived.values)))
        key = "0"
        for source in sources:
            key = f"add_code({key}, {source})"
        size = len(derived.keys)
        default = _number(derived.default)
        return f"look_up({key}, keys{index}, values{index}, {size}, {default})"
    if derived.min_divisor > 0:
        floor = _number(derived.min_divisor)
        divisor = f"fabs({sources[1]})" if derived.abs_divisor else sources[1]
        sources[1] = f"({divisor} < {floor} ? {floor} : {divisor})"
    if derived.operation in SYMBOLS:
        return f" {SYMBOLS[derived.operation]} ".join(sources)
    if derived.operation in CALENDAR:
        return str(calendar_column(derived, schema, Formula(sources[0])))
    low, high = map(_number, derived.masked)
    return f"{sources[0]} < {low} || {sources[0]} > {high} ? {sources[0]} : NAN"


def _offset(schema: Schema, place: dict[int, str]) -> str:
    parts = [
        f"{function}({place[index]} + {schema.column(index).origin})"
        for function, index in (("", schema.offset), ("log", schema.exposure))
        if index is not None
    ]
    return " + ".join(parts) or "0"


def _tree_tables(ensemble: Ensemble) -> dict[str, str]:
    nodes = flat_nodes(ensemble)
    terms = ensemble.terms
    is_test = nodes["left"] > 0
    has_terms = ~is_test & (nodes["size"] > 0)
    slopes = [
        f"{{{', '.join(map(_number, numbers))}, {column}}}" for *numbers, column in terms.tolist()
    ]
    nodes["column"][has_terms] = np.arange(has_terms.sum())  # its place among the intercepts
    fields = (
        map(_number, np.where(is_test, nodes["threshold"], nodes["value"]).tolist()),
        *(nodes[name].tolist() for name in ("column", "left", "first", "size")),
        np.where(is_test, nodes["missing_left"], nodes["fills_missing"]).astype(int).tolist(),
    )
    records = [f"{{{', '.join(map(str, node))}}}" for node in zip(*fields, strict=True)]
    return {
        "baseline": _items(map(_number, ensemble.baseline)),
        "roots": _items(ensemble.starts[:, 0]),
        "nodes": _items(records or ["{0}"], 2),
        "categories": _items(ensemble.categories, 16),
        "intercepts": _items(map(_number, nodes["intercept"][has_terms])),
        "terms": _items(slopes or ["{0}"], 1),
    }


def _template(model: Model, has_predictions: bool) -> Template:
    """The parts of model.c.in that a model needs."""
    wanted = ["margins"]
    if has_predictions and model.classes is None:
        wanted += ["link", "regressor"]
    elif has_predictions:
        wanted += (
            ["classifier"] if model.link is Link.IDENTITY else ["classifier", "link", "chances"]
        )
    _, *marked = files("slopewood.formats").joinpath("model.c.in").read_text().split("//@ ")
    parts = dict(part.split("\n", 1) for part in marked)
    return Template("".join(parts[name] for name in wanted))


def _column_comments(schema: Schema) -> Iterator[str]:
    for index in range(schema.n_columns) if schema.names else sorted(schema.encoded):
        cell = cell_of(schema, index)
        unit = ", in microseconds" if cell is Cell.TIME else ""
        yield f" *   [{index}].{_MEMBERS[cell]}: {_text(schema.name(index))}{unit}\n"


def to_bytes(model: Model, has_predictions: bool) -> bytes:
    """The file's contents."""
    schema, ensemble = model.schema, model.ensemble
    used = sorted({*own_columns(model), *tree_columns(ensemble)})
    place = {index: f"x[{position}]" for position, index in enumerate(used)}
    tables: list[str] = []
    statements = []
    for index in used:
        if index < schema.n_columns:
            statements.append(f"{place[index]} = {_own_column(schema, index, tables)};")
        else:
            statements.append(f"{place[index]} = {_derived_column(schema, index, place, tables)};")
    labels = [] if model.classes is None else class_labels(model)
    filled = _template(model, has_predictions).substitute(
        _tree_tables(narrowed(ensemble, used)),
        columns="".join(_column_comments(schema)),
        n_columns=schema.n_columns,
        n_outputs=ensemble.n_outputs,
        n_trees=ensemble.n_trees,
        n_levels=model.n_levels,
        n_classes=len(labels),
        n_inputs=max(len(used), 1),
        key_bits=KEY_BITS,
        classes=_items(_text(str(label)) for label in labels),
        tables="\n".join(tables),
        encode="\n    ".join(statements),
        offset=_offset(schema, place),
        link=_LINKS[model.link],
    )
    return filled.encode()


def run(contents: bytes, model: Model, table: Table, X: Any) -> Outputs:
    """Compile the file with the compiler that `CC` names, or `cc`, and call it."""
    cells = np.zeros((table.n_rows, model.schema.n_columns), np.int64)
    kept = []
    indices = own_columns(model)
    for index, column in zip(indices, raw_columns(table, indices), strict=True):
        if column.dtype == object:
            texts = [None if x is None else str(x).encode(errors="surrogatepass") for x in column]
            kept.append((ctypes.c_char_p * len(texts))(*texts))
            column = np.frombuffer(bytes(kept[-1]), np.uintp).astype(np.int64)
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
