"""Turning encoded cells back into the kind of table that they came from."""

import datetime as dt
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, cast

import narwhals as nw
import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.readers import open_frame
from slopewood.data.table import Table
from slopewood.errors import ColumnTypeError
from slopewood.model.model import require
from slopewood.model.preprocessing import DAY, HOUR
from slopewood.model.schema import Column, ColumnKind, Schema

_STEPS = (DAY, HOUR, 100, 60, 10, 1, 0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6)
# pandas keeps these as Python objects, so its types do not convert to them.
_OBJECT_TYPES: dict[str, Callable[[Any], Any]] = {
    "boolean": bool,
    "date": dt.datetime.date,
    "time": lambda duration: (dt.datetime.min + duration).time(),
}


def snapped(values: Floats, step: float, column: Column) -> Floats:
    """Values rounded to multiples of a step. Those of dates are counted from midnight."""
    if not step:
        return values
    if step < 1:
        return np.round(values, round(-np.log10(step)))
    shift = column.origin % DAY
    return np.round((values + shift) / step) * step - shift


def find_step(values: Array, column: Column) -> float:
    """The largest of the usual steps that all of a column's values are multiples of, or 0."""
    distinct = np.unique(values[~np.isnan(values)])
    for step in _STEPS:
        if (snapped(distinct.astype(float), step, column).astype(values.dtype) == distinct).all():
            return float(step)
    return 0.0


def _decode(cells: Floats, column: Column) -> list[Any]:
    """A column as Python objects, with None for missing."""
    is_missing, cells = np.isnan(cells), np.nan_to_num(cells)
    if column.kind is ColumnKind.CATEGORIES:
        items = np.array([*column.categories, None], object)[cells.astype(int)].tolist()
    elif column.kind in (ColumnKind.NUMBERS, ColumnKind.NOTHING):
        is_whole = column.origin or ((cells % 1 == 0) & (np.abs(cells) < 2**53)).all()
        items = [int(x) + column.origin for x in cells.tolist()] if is_whole else cells.tolist()
    else:
        zone = dt.UTC if column.kind is ColumnKind.ZONED_DATES else None
        is_duration = column.kind is ColumnKind.DURATIONS
        zero: Any = dt.timedelta() if is_duration else dt.datetime(1970, 1, 1, tzinfo=zone)
        items = [zero + dt.timedelta(0, column.origin) + dt.timedelta(0, x) for x in cells.tolist()]
    return [None if gap else item for gap, item in zip(is_missing.tolist(), items, strict=True)]


def _narwhals_type(dtype: Any) -> list[Any]:
    """A type's name and arguments."""
    names = ("precision", "scale", "time_unit", "time_zone", "categories")
    return [type(dtype).__name__, {n: getattr(dtype, n) for n in names if hasattr(dtype, n)}]


def _read_type(name: str, arguments: dict[str, Any]) -> Any:
    """The reverse of `_narwhals_type`. The name may come from a file, so it must be a type's."""
    kind = getattr(nw.dtypes, name, None)
    require(isinstance(kind, type) and issubclass(kind, nw.dtypes.DType), "a bad column type")
    return cast("type", kind)(**arguments)


def _array_type(X: Any) -> str:
    """The type of an array or of nested lists. Strings become objects, which may be missing."""
    dtype = np.asarray(X).dtype
    return dtype.str if dtype.kind in "biufMm" else "O"


def describe_layout(X: Any, table: Table) -> dict[str, Any]:
    """What `build_table` must know of a table: its library, and its columns' types."""
    if (frame := open_frame(X)) is None:
        return {"library": "numpy", "types": _array_type(X)}
    if not nw.dependencies.is_pandas_dataframe(X):
        native = nw.from_native(X)
        types: list[Any] = [*map(_narwhals_type, native.schema.dtypes())]
        return {"library": str(native.implementation), "types": types, "large": _large_strings(X)}
    types = []
    for index, dtype in enumerate(X.dtypes):
        if dtype.name == "category":
            values, column = table.values(index), table.schema.column(index)
            # A category that only one row has may identify it, so it is not kept.
            listed = [label for label in values.labels if label in column.codes]
            place = {str(label): place for place, label in enumerate(dtype.categories)}
            listed = list(values.order) or sorted(listed, key=lambda x: place.get(str(x), 0))
            types.append([listed, bool(dtype.ordered)])
        else:
            types.append(str(dtype))
    contents = [_content(column) for _, column in X.items()]
    labels = [label if type(label) is int else str(label) for label in frame.labels]
    return {"library": "pandas", "types": types, "labels": labels, "contents": contents}


def _large_strings(X: Any) -> list[str]:
    """An Arrow table's columns of large strings, which Narwhals takes for ordinary ones."""
    is_arrow = nw.dependencies.is_pyarrow_table(X)
    return [field.name for field in X.schema if field.type == "large_string"] if is_arrow else []


def _with_large_strings(X: Any, names: list[str]) -> Any:
    for name in names:
        X = X.set_column(X.column_names.index(name), name, X[name].cast("large_string"))
    return X


def _content(series: Any) -> str:
    """What a pandas column holds, whatever its type, such as "boolean" or "date"."""
    return str(import_module("pandas").api.types.infer_dtype(series))


def _as_objects(items: list[Any], content: str) -> list[Any]:
    convert = _OBJECT_TYPES.get(content)
    return [None if item is None else convert(item) for item in items] if convert else items


def _narwhals_series(name: str, items: list[Any], dtype: Any, library: Any) -> nw.Series[Any]:
    """A series of a type, or of whichever type the items have if that is unknown."""
    if dtype in (nw.Time, nw.Binary, nw.Object):
        raise ColumnTypeError.of(
            "column {column} is of type {}, which cannot be generated; cast it to strings.",
            dtype,
            column=name,
        )
    series = nw.new_series(name, items, backend=library)
    return series if dtype == nw.Unknown else series.cast(dtype)


def build_table(cells: Floats, schema: Schema, layout: Mapping[str, Any]) -> Any:
    """A new table of some cells."""
    columns = [_decode(column, schema.column(j)) for j, column in enumerate(cells.T)]
    library, types = layout["library"], layout["types"]
    if library == "numpy":
        return np.array(columns, types).T
    if library == "pandas":
        pandas = import_module("pandas")
        types = [pandas.CategoricalDtype(*t) if isinstance(t, list) else t for t in types]
        columns = [*map(_as_objects, columns, layout["contents"])]
        series = (pandas.Series(items, dtype=t) for items, t in zip(columns, types, strict=True))
        return pandas.DataFrame(dict(zip(layout["labels"], series, strict=True)))
    by_name = {
        name: _narwhals_series(name, items, _read_type(*dtype), library)
        for name, items, dtype in zip(schema.names or (), columns, types, strict=True)
    }
    return _with_large_strings(nw.from_dict(by_name).to_native(), layout["large"])


def fill_table(X: Any, table: Table, cells: Floats) -> Any:
    """A copy of a table, with its gaps taken from some cells. Other values are not converted."""
    schema, frame = table.schema, open_frame(X)
    is_pandas = nw.dependencies.is_pandas_dataframe(X)
    filled: Any
    if frame is None:
        filled = np.array(X, _array_type(X), subok=True)
    else:
        filled = X.copy() if is_pandas else nw.from_native(X)
    for index in range(schema.n_columns):
        rows = np.flatnonzero(np.isnan(table.column(index)) & ~np.isnan(cells[:, index]))
        if not len(rows):
            continue
        items, position = _decode(cells[rows, index], schema.column(index)), table.positions[index]
        if frame is None:
            filled[rows, position] = items
        elif is_pandas:
            filled.isetitem(position, _filled_pandas(X.iloc[:, position], rows, items))
        else:
            series = filled[frame.names[position]]
            new = _narwhals_series(series.name, items, series.dtype, filled.implementation)
            filled = filled.with_columns(series.cast(new.dtype).scatter(rows, new))
    if frame is None or is_pandas:
        return filled
    return _with_large_strings(filled.to_native(), _large_strings(X))


def _filled_pandas(series: Any, rows: Array, items: list[Any]) -> Any:
    dtype, values = series.dtype, series.to_numpy(object, copy=True)
    if dtype.name == "category":
        known = {str(label): label for label in dtype.categories}  # an interval is read as text
        items = [known.get(str(item), item) for item in items]
        new = [item for item in dict.fromkeys(items) if item not in dtype.categories]
        dtype = series.cat.add_categories(new).dtype
    elif len(rows) == len(series) and not isinstance(items[0], int | float):
        dtype = None  # pandas takes a column of nothing but gaps for numbers
    values[rows] = _as_objects(items, _content(series))
    return type(series)(values.tolist(), series.index, dtype)
