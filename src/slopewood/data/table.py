"""One interface for every accepted `X`.

`open_source` recognises a user's table. `Table` matches it to a model's schema, and computes its
columns and derived features as numbers when they are asked for.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import (
    Array,
    Floats,
    Ints,
    Matrix,
    SparseMatrix,
    as_matrix,
    disk_backed,
    is_viewable,
    read_only,
)
from slopewood._runtime.communicator import LOCAL, Communicator
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, map_tasks
from slopewood.data import dates, encoding, readers
from slopewood.data.profiling import DeviceCells, Profiler, profile_sparse
from slopewood.data.readers import ColumnValues, refuse_rows
from slopewood.data.transforms import derive, derive_from_text
from slopewood.errors import ColumnTypeError, DataError, ParameterError, column_text, message
from slopewood.model.preprocessing import offset_term
from slopewood.model.schema import PLAIN, TEXT_OPERATIONS, ColumnKind, Label, Schema, merge_profiles

_MAX_ROWS = 2**31 - 1
_COPIED_ROWS, _COPIED_COLUMNS = 2**13, 8  # at a time, so that whole cache lines are written
_CHUNK_CELLS = 2**22


@dataclass
class TableSource:
    """A user's table, opened but not yet matched to a schema."""

    n_rows: int
    n_columns: int
    names: tuple[str, ...] | None = None
    read: Callable[[int], ColumnValues] | None = None
    array: Array | None = None  # floats that kernels can read in place
    sparse: Any = None  # a CSR matrix of float64, with sorted and distinct indices
    comm: Communicator = LOCAL
    disk_type: type | None = None  # the cells' float type, if they are too many for memory
    remote: DeviceCells | None = None  # floats that a GPU's kernels can read in place
    integers: Array | None = None  # the table itself, if it is an array of integers


def open_source(table: Any) -> TableSource:
    """Recognise a table without converting it."""
    if isinstance(table, np.ndarray):
        return _open_array(table)
    if isinstance(table, TableSource):
        return table
    if lazy := readers.lazy_kind(table):
        raise ColumnTypeError.of(
            "{X} is {}, which fit, the predict methods and explain take; here it must be a table "
            "in memory.",
            lazy,
        )
    if sparse.issparse(table):
        return _open_sparse(table)
    if frame := readers.open_frame(table):
        array = frame.as_floats()
        array = array if array is not None and is_viewable(array) else None
        return TableSource(frame.n_rows, len(frame.names), frame.names, frame.read, array)
    if readers.is_on_gpu(table):
        raise ColumnTypeError.of(
            "{X} is on a GPU, where an estimator with {device:'cuda'} takes it; here it must be "
            "on the host."
        )
    try:
        array = np.asarray(table)
    except ValueError as error:
        raise DataError.of("the rows of {X} differ in length.") from error
    # NumPy would turn the numbers of a mixed list into text.
    return _open_array(np.asarray(table, object) if array.dtype.kind in "US" else array)


def check_dimensions(table: Any) -> None:
    """Refuse an array that is not two-dimensional."""
    if table.ndim != 2:
        raise DataError.of(
            "{X} must be a table of rows and columns; got shape {}. Reshape your data with "
            "X.reshape(-1, 1) for one column, or X.reshape(1, -1) for one row.",
            table.shape,
        )


def _open_array(array: Array) -> TableSource:
    if (names := array.dtype.names) and array.ndim == 1:
        return TableSource(
            len(array),
            len(names),
            names,
            lambda j: readers.from_array(array[names[j]], column_text(names[j])),
        )
    check_dimensions(array)
    is_masked = isinstance(array, np.ma.MaskedArray)
    array = array if is_masked else np.asarray(array)
    return TableSource(
        len(array),
        array.shape[1],
        read=lambda j: readers.from_array(array[:, j], column_text(f"x{j}")),
        array=array if not is_masked and is_viewable(array) else None,
        integers=array if array.dtype.kind in "iu" else None,
    )


def _open_sparse(table: Any) -> TableSource:
    check_dimensions(table)
    if table.dtype.kind == "c":
        raise DataError.of("Complex data not supported: {X} holds complex numbers.")
    rows = sparse.csr_array(table, dtype=np.float64)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    return TableSource(rows.shape[0], rows.shape[1], sparse=rows)


def _declared_categorical(values: ColumnValues, source: TableSource, index: int) -> ColumnValues:
    if values.kind not in (ColumnKind.NUMBERS, ColumnKind.CATEGORIES):
        raise ParameterError.of(
            "{categorical_features} names {column}, which holds {}, not numbers or strings.",
            values.kind,
            column=Schema(source.n_columns, source.names).name(index),
        )
    return encoding.as_categories(values)


class Table:
    """A source whose columns are matched to a schema and read as numbers on demand."""

    def __init__(
        self,
        source: TableSource,
        schema: Schema,
        positions: Sequence[int],
        categories: dict[int, ColumnValues] | None = None,
    ) -> None:
        self.schema = schema
        self.n_rows = source.n_rows
        self.comm = source.comm
        self.is_on_disk = source.disk_type is not None
        self.sparse = None if schema.derived else source.sparse
        self._source = source
        self.positions = positions
        self._categories = categories or {}  # kept, because reading strings again is slow
        self._overrides: dict[int, Floats] = {}
        self._kept: dict[int, Array] = {}
        self._rounding: Mapping[int, Floats] = {}
        in_place = isinstance(positions, range) and not schema.encoded and not schema.derived
        self.array = source.array if in_place else None
        self.remote = source.remote if in_place else None

    def with_schema(self, schema: Schema, overrides: dict[int, Floats] | None = None) -> "Table":
        """The same rows under another schema, with fixed values for the features in `overrides`."""
        table = Table(self._source, schema, self.positions, self._categories)
        table._overrides = self._overrides | (overrides or {})
        table._rounding = self._rounding
        if self._rounding:
            table.array = table.remote = None
        return table

    def rounded(self, values: Mapping[int, Floats]) -> "Table":
        """The same rows, with some columns rounded to the nearest of their sorted `values`.

        Derived features are still computed from the exact values.
        """
        table = copy(self)
        table._rounding = values
        return table.with_schema(self.schema)

    @classmethod
    def learn(
        cls,
        source: TableSource,
        weight: Floats | None,
        keeps_rare: bool = False,
        n_threads: int = 1,
        n_copies: Ints | None = None,
        categorical: Collection[int] = (),
        never_dates: Collection[int] = (),
    ) -> "Table":
        """Read a training table and learn its schema. On a cluster, this is a collective.

        The `categorical` columns are read as categories. Other columns of strings are read as
        dates if that is what they hold, unless they are `never_dates`.
        """
        if source.sparse is not None:
            schema = Schema(source.n_columns, profile=profile_sparse(source.sparse, weight))
            return cls(source, schema, range(source.n_columns))
        encoded, categories = {}, {}
        profiler = Profiler(source.n_rows, source.n_columns, weight)
        if source.remote is not None:
            profiler.add_device_cells(source.remote)
        elif source.array is not None and not categorical:
            profiler.add_array(source.array, n_threads)
        else:
            assert source.read is not None
            for index in range(source.n_columns):
                values, date_order = source.read(index), ""
                if index in categorical:
                    values = _declared_categorical(values, source, index)
                elif values.kind is ColumnKind.CATEGORIES and index not in never_dates:
                    values, date_order = dates.recognise(values, source.comm) or (values, "")
                column = encoding.describe(values, weight, keeps_rare, source.comm, n_copies)
                if date_order and column.kind is values.kind:
                    column = replace(column, date_order=date_order)
                if column != PLAIN:
                    encoded[index] = column
                if values.kind is ColumnKind.CATEGORIES or date_order:
                    categories[index] = values
                profiler.add_column(index, values, column)
        profile = profiler.profile(source.comm)
        schema = Schema(source.n_columns, source.names, encoded, profile=profile)
        return cls(source, schema, range(source.n_columns), categories)

    @classmethod
    def of_columns(cls, schema: Schema, columns: Mapping[int, Array], n_rows: int) -> "Table":
        """A table of encoded columns. Those that will never be read may be left out."""
        table = cls(TableSource(n_rows, schema.n_columns), schema, ())
        table._overrides = dict(columns)
        return table

    def described(
        self, columns: Sequence[int], weight: Floats | None, keeps_rare: bool, n_copies: Ints | None
    ) -> "Table":
        """The same table, with the categories of some columns learned from its rows."""
        encoded = dict(self.schema.encoded)
        for index in columns:
            values = self.values(index)
            if values.kind is ColumnKind.NUMBERS and not encoded[index].is_text:
                values = encoding.as_categories(values)
            column = encoding.describe(values, weight, keeps_rare, self.comm, n_copies)
            if column.kind is ColumnKind.CATEGORIES:
                encoded[index] = column
        return self.with_schema(replace(self.schema, encoded=encoded))

    def profiled(self, weight: Floats | None) -> "Table":
        """The same table, with the schema's profile widened to cover its rows."""
        if self.schema.profile is None:
            return self
        if self._source.sparse is not None:
            profile = profile_sparse(self._source.sparse, weight)
        else:
            profiler = Profiler(self.n_rows, self.schema.n_columns, weight)
            if self.array is not None:
                profiler.add_array(self.array)
            elif self.remote is not None:
                profiler.add_device_cells(self.remote)
            else:
                for index in range(self.schema.n_columns):
                    profiler.add_encoded(index, self.column(index), self.schema.column(index))
            profile = profiler.profile(self.comm)
        merged = merge_profiles([self.schema.profile, profile])
        return self.with_schema(replace(self.schema, profile=merged))

    @classmethod
    def match(cls, source: TableSource, schema: Schema, owner: str) -> "Table":
        """Find a schema's columns in a new table: by name if both have names, else by position."""
        if schema.names and source.names and schema.names != source.names:
            # LightGBM saves the column "a b" as "a_b".
            position_of = {name.replace(" ", "_"): at for at, name in enumerate(source.names)}
            position_of |= {name: at for at, name in enumerate(source.names)}
            if absent := [name for name in schema.names if name not in position_of]:
                others = "".join(f", {name!r}" for name in absent[1:5]) + ", ..." * (
                    len(absent) > 5
                )
                raise DataError.of(
                    "{X} lacks {} of the training columns: {column}{}.",
                    len(absent),
                    others,
                    column=absent[0],
                )
            return cls(source, schema, [position_of[name] for name in schema.names])
        if source.n_columns != schema.n_columns:
            raise DataError.of(
                "{X} has {} features, but {} is expecting {} features as input.",
                source.n_columns,
                owner,
                schema.n_columns,
            )
        if schema.rounds_integers and source.integers is not None:
            source = _open_array(source.integers.astype(np.float32))
        if source.sparse is not None:
            if schema.needs_dense:
                raise ColumnTypeError.of(
                    "{X} is sparse, and XGBoost, which made this model, reads an absent cell as "
                    "missing; give a dense table with NaN there."
                )
            for index, column in schema.encoded.items():
                if column.kind is not ColumnKind.NOTHING:
                    name = schema.name(index)
                    raise ColumnTypeError.of(
                        "{X} is sparse, but column {column} needs a dense table.", column=name
                    )
        return cls(source, schema, range(source.n_columns))

    def column(self, index: int) -> Array:
        """One column or derived feature, as float32 or float64."""
        exact = self.exact_column(index)
        if (values := self._rounding.get(index)) is None:
            return exact
        nearest = values[np.searchsorted(values[:-1] / 2 + values[1:] / 2, exact)]
        return np.where(np.isnan(exact), exact, nearest)

    def exact_column(self, index: int) -> Array:
        """Like `column`, but before any rounding."""
        if index in self._overrides:
            return self._overrides[index]
        if index >= self.schema.n_columns:
            derived = self.schema.derived[index - self.schema.n_columns]
            if derived.operation in TEXT_OPERATIONS:
                if index not in self._kept:
                    source = derived.sources[0]
                    self._kept |= derive_from_text(self.schema, source, self.text(source))
                return self._kept[index]
            read = (
                self.exact_column if self._rounding.keys() & derived.sources else self.kept_column
            )
            return derive(derived, self.schema, [*map(read, derived.sources)])
        if self._source.sparse is not None:
            return self._source.sparse[:, [index]].toarray().ravel()
        if self.array is not None:
            return self.array[:, index]
        values = self.values(index)
        return encoding.encode(values, self.schema.column(index), self.schema.name(index))

    def values(self, index: int) -> ColumnValues:
        """One of a dense table's columns as it was read, before encoding."""
        assert self._source.read is not None
        return self._categories.get(index) or self._source.read(self.positions[index])

    def text(self, index: int) -> ColumnValues:
        """The strings of a text column."""
        if index not in self._categories:
            self._categories[index] = self.values(index)
        return encoding.as_text(self._categories[index], self.schema.name(index))

    def present(self, index: int) -> Array:
        """Which rows have a value in a column, whatever its type."""
        return self.values(index).present() if self._source.read else ~np.isnan(self.column(index))

    def labels(self, index: int, rows: Array) -> list[Label]:
        """The distinct values of a categorical column in some rows, commonest first."""
        values = self.values(index)
        distinct, counts = np.unique(values.data[rows], return_counts=True)
        ranked = distinct[np.argsort(-counts, kind="stable")].tolist()
        return [values.labels[code] for code in ranked] if values.labels else ranked

    def kept_column(self, index: int) -> Array:
        """Like `column`, but cached."""
        if index not in self._kept:
            values = self.column(index)
            self._kept[index] = (
                disk_backed(len(values), values.dtype, [(0, values)]) if self.is_on_disk else values
            )
        return self._kept[index]

    def distinct(self, index: int) -> Ints:
        """Number a column's distinct values, with a separate number for each rare category."""
        if self.schema.column(index).kind is ColumnKind.CATEGORIES and self._source.read:
            return np.unique(self.values(index).data, return_inverse=True)[1]
        return np.unique(self.column(index), return_inverse=True)[1]

    def offsets(self) -> Floats | None:
        """What the offset and exposure columns add to each row's raw scores."""
        parts = self.offsets_by_column().values()
        return reduce(np.add, parts) if parts else None

    def offsets_by_column(self) -> dict[int, Floats]:
        """Like `offsets`, for each of those columns separately."""
        schema = self.schema
        parts = {}
        for role, index in (("offset", schema.offset), ("exposure", schema.exposure)):
            if index is not None:
                encoded = self.column(index).astype(np.float64)
                values = encoded + schema.column(index).origin
                what = message(
                    "the {parameter} column {column}", parameter=role, column=schema.name(index)
                )
                refuse_rows(~np.isfinite(values), values, what, "finite")
                if role == "exposure":
                    refuse_rows(values < 0, values, what, "zero or more")
                with np.errstate(divide="ignore"):  # no exposure is a margin of minus infinity
                    parts[index] = offset_term(schema, index, encoded)
        return parts

    def raw(
        self, needed: Array | None = None, queue: TaskQueue = SERIAL_QUEUE
    ) -> Matrix | SparseMatrix:
        """The unbinned features, for kernels. Those that are not `needed` may be left at zero."""
        if self.sparse is not None:
            rows = self.sparse
            columns = rows.indices.astype(np.int32)
            starts = rows.indptr.astype(np.int64)
            return SparseMatrix(read_only(rows.data), columns, starts)
        if self.array is not None:
            return as_matrix(self.array)
        n_rows = self.n_rows
        n_inputs = self.schema.n_inputs
        if dtype := self._source.disk_type:
            listed = range(n_inputs) if needed is None else np.flatnonzero(needed).tolist()
            runs = ((index * n_rows, self.column(index)) for index in listed)
            cells = disk_backed(
                n_rows * n_inputs, np.float64 if self.schema.derived else dtype, runs
            )
            return as_matrix(cells.reshape(n_inputs, n_rows).T)
        array = np.empty((n_rows, n_inputs))

        def copy_columns(first: int) -> None:
            columns = [*map(self.column, range(first, min(first + _COPIED_COLUMNS, n_inputs)))]
            for start in range(0, n_rows, _COPIED_ROWS):
                rows = slice(start, start + _COPIED_ROWS)
                cells = np.array([column[rows] for column in columns])
                array[rows, first : first + len(columns)] = cells.T

        map_tasks(queue, copy_columns, range(0, n_inputs, _COPIED_COLUMNS))
        return as_matrix(array)

    def cells(self, columns: Ints, rows: Ints | slice = slice(None)) -> Floats:
        """A copy of some rows and columns, as float64."""
        if self.array is not None:
            return self.array[rows][:, columns].astype(np.float64, copy=False)
        if self.sparse is not None:
            return self.sparse[rows][:, columns].toarray()
        cells = np.empty((len(np.arange(self.n_rows)[rows]), len(columns)), order="F")
        for position, index in enumerate(columns.tolist()):
            cells[:, position] = self.kept_column(index)[rows]
        return cells

    def chunks(self, used: Array) -> Iterator[tuple[int, Array]]:
        """The first row index and the cells of each chunk of rows, for the `used` features."""
        n_rows = max(256, _CHUNK_CELLS // max(len(used), 1))
        if self.sparse is None:
            # Unused columns are read too, so that a changed type is reported.
            checked = range(self.schema.n_columns) if self._source.read else ()
            picked: Any = {j: self.kept_column(j) for j in {*checked, *used}}
        else:
            picked = self.sparse[:, used]
        for start in range(0, self.n_rows, n_rows):
            rows = slice(start, start + n_rows)
            if self.sparse is not None:
                yield start, picked[rows].toarray()
            elif len(used):
                yield start, np.stack([picked[index][rows] for index in used]).T
            else:
                yield start, np.empty((min(n_rows, self.n_rows - start), 0))


def check_trainable(source: TableSource) -> None:
    """Refuse a table that is empty on all workers, or has too many rows to index."""
    shape = source.comm.allreduce_sum(source.n_rows), source.n_columns
    for size, unit in zip(shape, ("sample", "feature"), strict=True):
        if size == 0:
            raise DataError.of(
                "{X} is empty: it has 0 {}(s) (shape={}) while a minimum of 1 is required.",
                unit,
                shape,
            )
    if source.n_rows > _MAX_ROWS:
        raise DataError.of("{X} has {:,} rows; the limit is {:,}.", source.n_rows, _MAX_ROWS)
