"""Reading pandas, polars and Arrow tables that are in memory."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import narwhals as nw
import numpy as np

from slopewood.arrays import Array
from slopewood.data import values
from slopewood.data.values import Values
from slopewood.errors import ColumnTypeError, DataError
from slopewood.model.schema import Kind

DASK = "a Dask collection"
_ONE_FLOAT_TYPE = ({np.dtype(np.float32)}, {np.dtype(np.float64)})


class Frame:
    """A data frame's columns by position."""

    def __init__(self, native: Any) -> None:
        self._is_pandas = nw.dependencies.is_pandas_dataframe(native)
        # pandas would answer with a column of that name.
        arrow_names = None if self._is_pandas else getattr(native, "column_names", None)
        labels = arrow_names or list(native.columns)
        self.names = tuple(map(str, labels))
        if len(set(self.names)) < len(self.names):
            name = Counter(self.names).most_common(1)[0][0]
            raise DataError(f"the table has more than one column named {name!r}.")
        self._native = native
        self.labels = labels
        self.n_rows = len(native)

    def read(self, position: int) -> Values:
        """One column's values."""
        return read_series(self._native[self.labels[position]], f"column {self.names[position]!r}")

    def as_floats(self) -> Array | None:
        """The whole frame, where pandas already holds it as one array of floats."""
        if not self._is_pandas or set(self._native.dtypes) not in _ONE_FLOAT_TYPE:
            return None
        # Asking for two rows shows, without a copy, whether the columns share one array.
        head = self._native.iloc[:2]
        shared = np.may_share_memory(head.to_numpy(), self._native[self.labels[0]].to_numpy())
        return self._native.to_numpy() if shared else None


def lazy_kind(table: Any) -> str:
    """What a table is, if its rows are not in memory."""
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
    # Asking the class first spares a frame the search among its columns.
    name = "__cuda_array_interface__"
    is_declared = hasattr(type(array), name) or name in getattr(array, "__dict__", ())
    return is_declared and hasattr(array, name)


def open_frame(table: Any) -> Frame | None:
    """A frame, or None for anything else."""
    if nw.dependencies.is_pandas_dataframe(table):
        return Frame(table)
    if type(table).__name__ == "RecordBatch":
        table = sys.modules["pyarrow"].table(table)
    if isinstance(getattr(table, "column_names", None), list):
        return Frame(table)
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise ColumnTypeError("X is a lazy frame; collect it first.")
    return Frame(table) if isinstance(frame, nw.DataFrame) else None


def _narrowed(series: nw.Series[Any]) -> nw.Series[Any]:
    """NumPy has no 128-bit integers."""
    if not isinstance(series.dtype, nw.Int128 | nw.UInt128):
        return series
    fits = (series.min() or 0) >= -(2**63) and (series.max() or 0) < 2**63
    return series.cast(nw.Int64 if fits else nw.Float64)


def read_series(native: Any, what: str) -> Values:
    """Read a pandas, polars or Arrow column; `what` names it in errors."""
    if isinstance(getattr(native, "dtype", None), np.dtype) and native.dtype.kind != "O":
        return values.from_array(native.to_numpy(), what)
    if nw.dependencies.is_polars_series(native) and native.dtype.is_float():
        return Values(Kind.NUMBERS, native.to_numpy())  # in a tenth of the time of the general way
    series = _narrowed(nw.from_native(native, series_only=True))
    dtype = series.dtype
    if dtype.is_nested():
        raise ColumnTypeError(f"{what} is of type {dtype}; give each part a column of its own.")
    if dtype.is_float() or dtype.is_decimal():
        floats = series if dtype == nw.Float32 else series.cast(nw.Float64)
        return Values(Kind.NUMBERS, floats.to_numpy())
    if dtype.is_integer() or dtype == nw.Boolean:
        if not series.null_count():
            return Values(Kind.NUMBERS, series.to_numpy())
        filled = series.fill_null(False if dtype == nw.Boolean else 0)
        return Values(Kind.NUMBERS, filled.to_numpy(), series.is_null().to_numpy())
    if isinstance(dtype, nw.Datetime | nw.Date):
        is_zoned = isinstance(dtype, nw.Datetime) and dtype.time_zone is not None
        unit = dtype.time_unit if isinstance(dtype, nw.Datetime) else "ms"
        if is_zoned:
            series = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
        times = np.asarray(series.cast(nw.Datetime(unit)).to_numpy(), f"M8[{unit}]")
        return values.from_times(times, Kind.ZONED_DATES if is_zoned else Kind.DATES)
    if isinstance(dtype, nw.Duration):
        times = np.asarray(series.to_numpy(), f"m8[{dtype.time_unit}]")
        return values.from_times(times, Kind.DURATIONS)
    codes, items = _factorize(series, what)
    if isinstance(dtype, nw.Categorical | nw.Enum):
        return values.from_categories(codes, items, _declared_order(series))
    return values.from_objects(codes, items, what)


def _declared_order(series: nw.Series[Any]) -> Sequence[Any]:
    """The categories of an ordered type, lowest first. Narwhals gives them as they appear."""
    if not nw.is_ordered_categorical(series):
        return ()
    if isinstance(series.dtype, nw.Enum):
        return series.dtype.categories
    return series.to_arrow().dictionary.to_pylist()


def _factorize(series: nw.Series[Any], what: str) -> tuple[Array, list[Any]]:
    """Positions among the distinct values, by each library's own hash table."""
    native = series.to_native()
    if series.implementation.is_pandas_like():
        try:
            codes, distinct = native.factorize()
        except TypeError:
            return values.factorize(native.to_numpy(), what)
        return codes, distinct.tolist()
    if series.implementation.is_pyarrow():
        plain = native.cast(getattr(native.type, "value_type", native.type))
        encoded = plain.combine_chunks().dictionary_encode()
        return encoded.indices.fill_null(-1).to_numpy(), encoded.dictionary.to_pylist()
    if not isinstance(series.dtype, nw.String | nw.Categorical | nw.Enum):
        return values.factorize(np.fromiter(native.to_list(), object), what)
    polars = sys.modules["polars"]
    text = native.cast(polars.String)
    distinct = text.drop_nulls().unique(maintain_order=True)  # or messages would vary by run
    codes = text.cast(polars.Enum(distinct)).to_physical().cast(polars.Int64).fill_null(-1)
    return codes.to_numpy(), distinct.to_list()
