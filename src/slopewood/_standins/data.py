"""Tables as the peers read them: a matrix of floats, in which categories are integer codes."""

import os
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import narwhals as nw
import numpy as np
from scipy import sparse

from slopewood._runtime.arrays import FLOATS, Array
from slopewood.data.readers import Frame, open_frame
from slopewood.data.table import check_dimensions
from slopewood.errors import ColumnTypeError, DataError
from slopewood.model.schema import ColumnKind

Categories = dict[int, list[Any]]  # by column: its labels, in the order of their codes


@dataclass(frozen=True)
class Cells:
    """A table's values, as an array or a CSR matrix, and what its frame said of the columns."""

    values: Any
    names: list[str] | None = None
    categories: Categories = field(default_factory=dict)
    ordered: frozenset[int] = frozenset()
    is_frame: bool = False

    def recoded(self, categories: Categories) -> Any:
        """The values, with each category's code in other lists, or NaN if they lack it."""
        differing = [j for j, own in self.categories.items() if categories.get(j, own) != own]
        values = self.values.copy(order="K") if differing else self.values
        for j in differing:
            code_of = {label: code for code, label in enumerate(categories[j])}
            codes = np.array([*(code_of.get(x, np.nan) for x in self.categories[j]), np.nan])
            values[:, j] = codes[np.nan_to_num(values[:, j], nan=-1).astype(np.intp)]
        return values

    def named(self, names: Any) -> "Cells":
        """The same table with other names."""
        listed = [*map(str, names)]
        if not len(listed) == len(set(listed)) == self.values.shape[1]:
            raise DataError(
                f"expected {self.values.shape[1]} distinct feature names; got {listed}."
            )
        return replace(self, names=listed)

    def in_order(self, names: Sequence[str]) -> "Cells":
        """The same table with its columns in another order."""
        assert self.names
        order = [*map(self.names.index, names)]
        categories = {order.index(j): labels for j, labels in self.categories.items()}
        return Cells(self.values[:, order], [*names], categories, is_frame=True)


def _read_frame(data: Any, frame: Frame, dtype: Any) -> Cells:
    is_pandas = nw.dependencies.is_pandas_dataframe(data)
    kinds = [*data.dtypes] if is_pandas else []
    is_number = [isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds]
    if kinds and all(is_number):
        dtype = dtype or np.result_type(np.float32, *set(kinds))
        return Cells(data.to_numpy(dtype), [*frame.names], is_frame=True)
    values = np.empty((frame.n_rows, len(frame.names)), dtype or np.float64, order="F")
    categories, ordered = {}, set()
    series = [column for _, column in data.items()] if is_pandas else []
    for j, name in enumerate(frame.names):
        if is_pandas and is_number[j]:
            values[:, j] = series[j].to_numpy()
            continue
        if is_pandas and kinds[j].name == "category":  # its unused categories have codes too
            codes, labels = series[j].array.codes, kinds[j].categories
            is_plain = labels.inferred_type in ("string", "integer", "floating", "boolean")
            categories[j] = (labels if is_plain else labels.astype(str)).tolist()
            values[:, j] = np.where(codes < 0, np.nan, codes)
            ordered |= {j} if kinds[j].ordered else set()
            continue
        column = frame.read(j)
        cells = column.data
        if column.kind is ColumnKind.CATEGORIES and column.present().any():
            present = {column.labels[code] for code in np.unique(cells[cells >= 0]).tolist()}
            categories[j] = [*column.order] or sorted(present)
            code_of = {label: code for code, label in enumerate(categories[j])}
            cells = np.array([code_of.get(label, 0) for label in column.labels])[cells]
            ordered |= {j} if column.order else set()
        elif column.kind not in (ColumnKind.NUMBERS, ColumnKind.CATEGORIES):
            raise ColumnTypeError.of(
                "column {column} holds {}; convert it to numbers.", column.kind, column=name
            )
        values[:, j] = np.where(column.present(), cells, np.nan)
    return Cells(values, [*frame.names], categories, frozenset(ordered), True)


def read_cells(data: Any, dtype: Any = None) -> Cells:
    """Read a table. Without a `dtype`, it keeps its precision, as in LightGBM."""
    if isinstance(data, str | os.PathLike):
        raise DataError("a stand-in reads no data files; load the table first, as with pandas.")
    if sparse.issparse(data):
        values = sparse.csr_array(data, dtype=dtype or np.float64, copy=True)
        values.sum_duplicates()
        return Cells(values)
    if not isinstance(data, np.ndarray | list) and (frame := open_frame(data)):
        return _read_frame(data, frame, dtype)
    array = np.ma.filled(data.astype(float), np.nan) if np.ma.isMA(data) else np.asarray(data)
    if array.dtype.kind == "c":
        raise DataError.of("Complex data not supported: {X} holds complex numbers.")
    check_dimensions(array)
    return Cells(np.asarray(array, dtype or (array.dtype if array.dtype in FLOATS else np.float32)))


def as_vector(values: Any) -> Any:
    """Labels, weights or raw scores as an array of floats. One column becomes a vector."""
    if values is None:
        return None
    array = np.array(values, np.float64)
    return array[:, 0] if array.shape[1:] == (1,) else array if array.size else None


def run_lengths(ids: Array) -> Array:
    """The sizes of the runs of equal neighbours."""
    return np.diff(np.flatnonzero(np.r_[True, ids[1:] != ids[:-1], True]))


def random_folds(size: int, n_folds: int, shuffle: bool, seed: int) -> list[tuple[Array, Array]]:
    """The training and test rows of the peers' plain folds."""
    order = np.random.RandomState(seed).permutation(size) if shuffle else np.arange(size)
    return [(order[~np.isin(order, test)], test) for test in np.array_split(order, n_folds)]


class Rows:
    """A table with its labels: the base of `Dataset` and `DMatrix`."""

    _by_row: tuple[str, ...] = ("label", "weight", "init_score")
    label: Any = None
    weight: Any = None
    init_score: Any = None  # XGBoost's base_margin
    group: Any = None  # the sizes of the queries

    @cached_property
    def cells(self) -> Cells:
        """The table, as it was read."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.cells.values.shape[0]

    def query_ids(self) -> Array | None:
        """The number of each row's query."""
        if self.group is None:
            return None
        sizes = np.ravel(self.group).astype(np.int64)
        if sizes.sum() != len(self):
            raise DataError.of(
                "{group} must hold the sizes of the queries, which add up to the {} rows; they add "
                "up to {}.",
                len(self),
                sizes.sum(),
            )
        return np.arange(len(sizes)).repeat(sizes)

    def vector(self, name: str) -> Any:
        """One of the fields that have a value for each row, or None."""
        values = as_vector(getattr(self, name))
        if values is not None and name != "init_score" and values.shape[:1] != (len(self),):
            raise DataError.of(
                "{parameter} must hold a value for each of the {} rows; got shape {}.",
                len(self),
                values.shape,
                parameter=name,
            )
        return values

    def take(self, rows: Any) -> Self:
        """A copy with some of the rows."""
        part, rows = copy(self), np.arange(len(self))[np.asarray(rows)]
        part.cells = replace(self.cells, values=self.cells.values[rows])
        for name in self._by_row:
            if (values := self.vector(name)) is not None:
                setattr(part, name, values[rows])
        if (ids := self.query_ids()) is not None:
            part.group = run_lengths(ids[rows])
        return part
