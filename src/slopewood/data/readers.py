"""Reading columns from NumPy arrays, Python objects and pandas, polars or Arrow tables.

Every reader returns `ColumnValues`, so later code does not depend on the library that was used.
An argument called `what` is the name of the data in error messages.
"""

import datetime as dt
import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from importlib.util import find_spec
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.errors import ColumnTypeError, DataError, column_text, message
from slopewood.model.schema import ColumnKind, Label

DASK = "a Dask collection"
_MAX_LISTED_ROWS = 500  # a dict factorizes this many strings faster than polars does
_ONE_FLOAT_TYPE = ({np.dtype(np.float32)}, {np.dtype(np.float64)})
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class ColumnValues:
    """One column. `data` holds numbers, time ticks, or indices into `labels` (-1 if missing)."""

    kind: ColumnKind
    data: Array
    missing: Array | None = None  # for integers, which have no NaN
    ticks_per_second: int = 1
    labels: tuple[Label, ...] = ()
    order: tuple[Label, ...] = ()  # every category that an ordered type declares, lowest first
    is_declared: bool = False  # whether the type is categorical, so never read as dates or text

    def present(self) -> Array:
        """Which rows have a value."""
        if self.kind is ColumnKind.CATEGORIES:
            return self.data >= 0
        present = self.data == self.data
        return present if self.missing is None else present & ~self.missing


def from_array(array: Array, what: str) -> ColumnValues:
    """Read a one-dimensional array of any dtype."""
    if isinstance(array, np.ma.MaskedArray):
        return from_array(np.array(array.tolist(), dtype=object), what)
    if array.dtype.kind in "biuf":
        return ColumnValues(ColumnKind.NUMBERS, array)
    if array.dtype.kind in "Mm":
        return _from_times(
            array, ColumnKind.DATES if array.dtype.kind == "M" else ColumnKind.DURATIONS
        )
    if array.dtype.kind == "c":
        raise DataError.of("Complex data not supported: {} holds complex numbers.", what)
    return from_objects(*factorize(array, what), what)


def _from_times(times: Array, kind: ColumnKind) -> ColumnValues:
    """Read datetime64 or timedelta64 values."""
    unit, multiple = np.datetime_data(times.dtype)
    if unit not in TICKS_PER_SECOND or multiple != 1 or not times.dtype.isnative:
        unit = "ns" if unit in ("ms", "us", "ns", "ps", "fs", "as") else "s"
        times = times.astype(f"{times.dtype.kind}8[{unit}]")
    return ColumnValues(kind, times.view(np.int64), np.isnat(times), TICKS_PER_SECOND[unit])


def factorize(array: Array, what: str) -> tuple[Array, list[Any]]:
    """Each element's index among the distinct elements, and the list of those."""
    items = array.tolist()
    try:
        return _factorize_list(items)
    except TypeError:
        raise _unusable_cell_error(
            what, next(item for item in items if not item.__hash__)
        ) from None


def _factorize_list(items: list[Any]) -> tuple[Array, list[Any]]:
    positions = {item: position for position, item in enumerate(dict.fromkeys(items))}
    return np.fromiter(map(positions.__getitem__, items), np.int64, len(items)), list(positions)


def _unusable_cell_error(what: str, example: object) -> ColumnTypeError:
    """The error for a cell that is not a single plain value."""
    return ColumnTypeError.of(
        "{} holds {!r:.60}; each argument must be a string, a number, a date or a duration.",
        what,
        example,
    )


def is_missing(item: Any) -> bool:
    """Whether an object is None, NaN, NaT or pandas' NA."""
    return item is None or item is getattr(sys.modules.get("pandas"), "NA", None) or item != item


def refuse_rows(bad: Array, array: Array, what: str, rule: str) -> None:
    """Raise a `DataError` that names the first `bad` row, if there is one."""
    if bad.any():
        row = int(np.argmax(bad))
        found = "NaN or missing" if is_missing(array[row]) else array[row]
        raise DataError.of("{} must be {}, but row {row} is {}.", what, rule, found, row=row)


def _from_categories(codes: Array, labels: list[Any], order: Sequence[Any] = ()) -> ColumnValues:
    """Read a column that is given as indices into a list of labels of any type."""
    absent = [is_missing(label) for label in labels]
    if any(absent):
        codes = np.where(np.array([*absent, True])[codes], -1, codes)
    return _from_labels(codes, tuple(map(_as_label, labels)), tuple(map(_as_label, order)))


def _from_labels(
    codes: Array, labels: tuple[Label, ...], order: tuple[Label, ...] = ()
) -> ColumnValues:
    small = codes.astype(np.min_scalar_type(-len(labels) - 1))
    return ColumnValues(ColumnKind.CATEGORIES, small, labels=labels, order=order)


def _as_label(item: Any) -> Label:
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, np.bool_ | np.number):
        item = item.item()
    return item if type(item) in (int, float, bool) else str(item)


def from_objects(codes: Array, items: list[Any], what: str) -> ColumnValues:
    """Read a column that is given as indices into a list of objects, whose types set its kind."""
    if {*map(type, items)} <= {str}:
        return _from_labels(codes, tuple(items))
    kinds = [None if is_missing(item) else _kind_of(item, what) for item in items]
    examples = {kind: index for index, kind in reversed(list(enumerate(kinds))) if kind}
    if len(examples) > 1:
        found = [
            message("{!r} in row {row}", items[i], row=np.argmax(codes == i))
            for i in sorted(examples.values())
        ]
        raise ColumnTypeError.of(
            "{} mixes types: {} and {}. Convert it to numbers, or to text if its values are "
            "categories.",
            what,
            *found[:2],
        )
    kind = next(iter(examples), ColumnKind.CATEGORIES)
    if kind is ColumnKind.CATEGORIES:
        return _from_categories(codes, items)
    # The extra last entry is for the code -1, which means missing.
    missing = np.array([found is None for found in kinds] + [True])
    present = [item for item, found in zip(items, kinds, strict=True) if found]
    if kind is ColumnKind.NUMBERS:
        are_integers = all(isinstance(n, Integral) and abs(int(n)) < 2**63 for n in present)
        distinct = ColumnValues(kind, np.array(present, np.int64 if are_integers else np.float64))
    else:
        distinct = _from_times(np.array([_as_time(item) for item in present]), kind)
    data = np.zeros(len(missing), distinct.data.dtype)
    data[~missing] = distinct.data
    return ColumnValues(kind, data[codes], missing[codes], distinct.ticks_per_second)


def _kind_of(item: Any, what: str) -> ColumnKind:
    if isinstance(item, dt.timedelta | np.timedelta64 | dt.time):
        return ColumnKind.DURATIONS
    if isinstance(item, Real | Decimal | np.bool_):
        return ColumnKind.NUMBERS
    if isinstance(item, dt.date | np.datetime64) or hasattr(item, "start_time"):
        return ColumnKind.ZONED_DATES if getattr(item, "tzinfo", None) else ColumnKind.DATES
    # An object with neither `__str__` nor `__repr__` would be labelled by its memory address.
    is_anonymous = all(
        getattr(type(item), n) is getattr(object, n) for n in ("__str__", "__repr__")
    )
    if is_anonymous or isinstance(item, complex | tuple | frozenset):
        raise _unusable_cell_error(what, item)
    return ColumnKind.CATEGORIES


def _as_time(item: Any) -> Any:
    item = getattr(item, "start_time", item)  # a pandas Period
    if hasattr(item, "asm8"):  # pandas' own scalars keep nanoseconds
        return item.asm8
    if isinstance(item, dt.time):
        item = dt.datetime.combine(dt.date.min, item, tzinfo=None) - dt.datetime.min
    if isinstance(item, dt.timedelta | np.timedelta64):
        return np.timedelta64(item)
    if getattr(item, "tzinfo", None):
        item = item.astimezone(dt.UTC).replace(tzinfo=None)
    return np.datetime64(item)


class Frame:
    """Reads a data frame's columns by position."""

    def __init__(self, native: Any) -> None:
        self._is_pandas = nw.dependencies.is_pandas_dataframe(native)
        # On a pandas frame, this attribute could be a column called "column_names".
        arrow_names = None if self._is_pandas else getattr(native, "column_names", None)
        labels = native.columns.tolist() if self._is_pandas else arrow_names or list(native.columns)
        self.names = tuple(map(str, labels))
        if len(set(self.names)) < len(self.names):
            name = Counter(self.names).most_common(1)[0][0]
            raise DataError.of("the table has more than one column named {column}.", column=name)
        self._native = native
        self.labels = labels
        self.n_rows = len(native)

    def read(self, position: int) -> ColumnValues:
        """One column's values."""
        return read_series(self._native[self.labels[position]], column_text(self.names[position]))

    def rows(self, is_mixed: bool) -> list[list[Any]] | None:
        """A pandas or polars frame's cells, unless the type of a column needs `read_series`."""
        native = self._native
        if not self._is_pandas:
            columns = [*map(_cells_of, native.get_columns())]
            return None if None in columns else [*map(list, zip(*columns, strict=True))]
        dtypes = native.dtypes.tolist()
        if not all(map(_has_plain_cells, dtypes)):
            return None
        # `iloc` is the faster for strings, but it casts a row of numbers to one type.
        if is_mixed and self.n_rows == 1 and (row := native.iloc[0]).dtype == object:
            return [row.tolist()]
        cells, infer_dtype = native.to_numpy(object), sys.modules["pandas"].api.types.infer_dtype
        kinds = (
            infer_dtype(cells[:, j]) for j, dtype in enumerate(dtypes) if dtype.type is np.object_
        )
        return None if any(kind.startswith("mixed") for kind in kinds) else cells.tolist()

    def as_floats(self) -> Array | None:
        """The whole frame without a copy, if pandas holds it as one array of floats."""
        if not self._is_pandas or set(self._native.dtypes) not in _ONE_FLOAT_TYPE:
            return None
        # Asking for two rows shows, without a copy, whether the columns share one array.
        head = self._native.iloc[:2]
        shared = np.may_share_memory(head.to_numpy(), self._native[self.labels[0]].to_numpy())
        return self._native.to_numpy() if shared else None


def _has_plain_cells(dtype: Any) -> bool:
    """Whether a pandas type's cells mean the same as objects."""
    if isinstance(dtype, np.dtype) or dtype.kind in "biufmM" or dtype.type is str:
        return True
    return hasattr(dtype, "categories") and dtype.categories.inferred_type in ("string", "integer")


def _cells_of(series: Any) -> list[Any] | None:
    """The cells of a polars series, or None for an unusual type."""
    dtype = series.dtype
    name = type(dtype).__name__
    if name.startswith(("Float", "Int", "UInt", "Bool", "String", "Categorical", "Enum")):
        return series.to_list()
    if name not in ("Date", "Datetime", "Duration"):
        return None
    if getattr(dtype, "time_zone", None):
        return None if dtype.time_unit == "ns" else series.to_list()
    times = series.to_numpy()  # Python's types have fewer years, and no nanoseconds
    return [*(times.astype("M8[s]") if name == "Date" else times)]


def is_common_frame(table: Any) -> bool:
    """Whether this is a data frame of pandas or polars."""
    return nw.dependencies.is_pandas_dataframe(table) or nw.dependencies.is_polars_dataframe(table)


def lazy_kind(table: Any) -> str:
    """A description of a table whose rows are not in memory, or "" for any other table."""
    if hasattr(type(table), "__dask_graph__"):
        return DASK
    if isinstance(table, str | os.PathLike):
        if not find_spec("polars"):
            raise ModuleNotFoundError('reading a path needs polars: pip install ".[parquet]"')
        return "a path"
    if nw.dependencies.is_polars_lazyframe(table):
        return "a lazy frame"
    return getattr(type(table), "lazy_kind", "")


def is_on_gpu(array: Any) -> bool:
    """Whether something is an array in a GPU's memory, such as CuPy's or PyTorch's."""
    # Check the class first, because `hasattr` on a data frame searches its columns.
    name = "__cuda_array_interface__"
    is_declared = hasattr(type(array), name) or name in getattr(array, "__dict__", ())
    return is_declared and hasattr(array, name)


def open_frame(table: Any) -> Frame | None:
    """Wrap a data frame, or return None for anything else."""
    if is_common_frame(table):
        return Frame(table)
    if type(table).__name__ == "RecordBatch":
        table = sys.modules["pyarrow"].table(table)
    if isinstance(getattr(table, "column_names", None), list):
        return Frame(table)
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ColumnTypeError.of("{X} is a lazy frame; collect it first.")
    return Frame(table) if isinstance(frame, nw.DataFrame) else None


def _to_64_bits(series: nw.Series[Any]) -> nw.Series[Any]:
    """Cast 128-bit integers, which NumPy lacks, to int64 if they fit and else to float64."""
    if not isinstance(series.dtype, nw.Int128 | nw.UInt128):
        return series
    fits = (series.min() or 0) >= -(2**63) and (series.max() or 0) < 2**63
    return series.cast(nw.Int64 if fits else nw.Float64)


def read_series(native: Any, what: str) -> ColumnValues:
    """Read a pandas, polars or Arrow column."""
    if isinstance(getattr(native, "dtype", None), np.dtype) and native.dtype.kind != "O":
        return from_array(native.to_numpy(), what)
    # For a short column, these shortcuts take a fraction of the time of going through Narwhals.
    if nw.dependencies.is_polars_series(native):
        name = type(native.dtype).__name__
        if name.startswith("Float") or (name in ("Int32", "Int64") and not native.has_nulls()):
            return ColumnValues(ColumnKind.NUMBERS, native.to_numpy())
        if name == "String":
            return from_objects(*_factorize_polars(native), what)
    elif nw.dependencies.is_pandas_series(native) and native.dtype.type is str:
        return from_objects(*_factorize_pandas(native, what), what)
    series = _to_64_bits(nw.from_native(native, series_only=True))
    dtype = series.dtype
    if dtype.is_nested():
        raise ColumnTypeError.of(
            "{} is of type {}; give each part a column of its own.", what, dtype
        )
    if dtype.is_float() or dtype.is_decimal():
        floats = series if dtype == nw.Float32 else series.cast(nw.Float64)
        return ColumnValues(ColumnKind.NUMBERS, floats.to_numpy())
    if dtype.is_integer() or dtype == nw.Boolean:
        if not series.null_count():
            return ColumnValues(ColumnKind.NUMBERS, series.to_numpy())
        filled = series.fill_null(False if dtype == nw.Boolean else 0)
        return ColumnValues(ColumnKind.NUMBERS, filled.to_numpy(), series.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime | nw.Date):
        is_zoned = isinstance(dtype, nw.Datetime) and dtype.time_zone is not None
        unit = dtype.time_unit if isinstance(dtype, nw.Datetime) else "ms"
        if is_zoned:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = np.asarray(series.cast(nw.Datetime(unit)).to_numpy(), f"M8[{unit}]")
        return _from_times(times, ColumnKind.ZONED_DATES if is_zoned else ColumnKind.DATES)
    if isinstance(dtype, nw.Duration):
        times = np.asarray(series.to_numpy(), f"m8[{dtype.time_unit}]")
        return _from_times(times, ColumnKind.DURATIONS)
    codes, items = _factorize_series(series, what)
    if isinstance(dtype, nw.Categorical | nw.Enum):
        return replace(_from_categories(codes, items, _declared_order(series)), is_declared=True)
    return from_objects(codes, items, what)


def _declared_order(series: nw.Series[Any]) -> Sequence[Any]:
    """The categories of an ordered type, lowest first; Narwhals would list them as they occur."""
    if not nw.is_ordered_categorical(series):
        return ()
    if isinstance(series.dtype, nw.Enum):
        return series.dtype.categories
    return series.to_arrow().dictionary.to_pylist()


def _factorize_series(series: nw.Series[Any], what: str) -> tuple[Array, list[Any]]:
    """Like `factorize`, but with the hash table of the series' library."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        return _factorize_pandas(native, what)
    if series.implementation.is_pyarrow():
        plain = native.cast(getattr(native.type, "value_type", native.type))
        encoded = plain.combine_chunks().dictionary_encode()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    if not isinstance(series.dtype, nw.String | nw.Categorical | nw.Enum):
        return factorize(np.fromiter(native.to_list(), object), what)
    return _factorize_polars(native)


def _factorize_pandas(native: Any, what: str) -> tuple[Array, list[Any]]:
    try:
        codes, distinct = native.factorize()
    except TypeError:
        return factorize(native.to_numpy(), what)
    return codes, distinct.tolist()


def _factorize_polars(native: Any) -> tuple[Array, list[Any]]:
    if len(native) <= _MAX_LISTED_ROWS and not native.has_nulls():
        return _factorize_list(native.to_list())
    polars = sys.modules["polars"]
    text = native.cast(polars.String)
    # Without a fixed order, messages that list categories would differ between runs.
    distinct = text.drop_nulls().unique(maintain_order=True)
    codes = text.cast(polars.Enum(distinct)).to_physical().cast(polars.Int64).fill_null(-1)
    return codes.to_numpy(), distinct.to_list()
