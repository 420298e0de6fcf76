"""A table's raw cells on the device: copied from the host, or borrowed where they already are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slopewood.arrays import Array, Floats, Ints, Matrix, as_matrix
from slopewood.backends.cuda import device
from slopewood.backends.cuda.blocks import count_reached
from slopewood.backends.cuda.device import Buffer, Kernel, cuda
from slopewood.data.table import Source, Table, check_dimensions
from slopewood.data.values import Values
from slopewood.errors import ColumnTypeError
from slopewood.model.schema import Kind
from slopewood.predict.walk import read_cell

RUN_BYTES = 2**28
_COPIED_SHARE = 0.25
_SURVEY_THREADS = 2**16


@Kernel
def _take(cells: Matrix, rows: Ints, n_rows: int, n_columns: int, taken: Floats) -> None:
    index = cuda.grid(1)
    if index < n_rows * n_columns:
        taken[index] = read_cell(cells, rows[index // n_columns], index % n_columns)


@Kernel
def _take_column(cells: Matrix, column: int, n_rows: int, taken: Floats) -> None:
    row = cuda.grid(1)
    if row < n_rows:
        taken[row] = read_cell(cells, row, column)


@Kernel
def _find_extremes(
    cells: Matrix, n_rows: int, is_counted: Array, counts_all: bool, extremes: Floats
) -> None:
    n_stripes, n_columns = extremes.shape[1], extremes.shape[2]
    stripe, column = divmod(cuda.grid(1), n_columns)
    if stripe < n_stripes:
        low = high = np.nan
        has_missing = False
        for row in range(stripe, n_rows, n_stripes):
            if counts_all or is_counted[row]:
                value = read_cell(cells, row, column)
                if value == value:
                    low = low if low <= value else value  # which replaces the first NaN
                    high = high if high >= value else value
                else:
                    has_missing = True
        extremes[0, stripe, column], extremes[1, stripe, column] = low, high
        extremes[2, stripe, column] = 1.0 if has_missing else 0.0


@Kernel
def _find_strangers(
    cells: Matrix, n_rows: int, columns: Ints, known: Floats, starts: Ints, found: Ints
) -> None:
    row, place = divmod(cuda.grid(1), len(columns))
    if row < n_rows:
        first = starts[place]
        size = starts[place + 1] - starts[place]
        value = read_cell(cells, row, columns[place])
        n_reached = count_reached(known, first, size, value)
        is_known = n_reached > 0 and known[first + n_reached - 1] == value
        # Missing values decide whether a column with one value is a feature.
        if not is_known and (value == value or size < 2):
            cuda.atomic.max(found, place, 1)


class Resident:
    """A `Remote` table."""

    def __init__(self, matrix: Matrix, shape: tuple[int, ...]) -> None:
        self.matrix = matrix
        self.n_rows, self.n_columns = shape
        self._gpu = device.current_gpu()

    def take(self, rows: Ints) -> Floats:
        shape = len(rows), self.n_columns
        taken = device.empty((shape[0] * shape[1],), np.float64)
        _take.each(shape[0] * shape[1], self.matrix, device.upload(rows), *shape, taken)
        return device.read(taken, shape)

    def read(self, column: int) -> Values:
        """A host copy of a column, for any thread."""
        with self._gpu:
            taken = device.empty((self.n_rows,), np.float64)
            _take_column.each(self.n_rows, self.matrix, column, self.n_rows, taken)
            return Values(Kind.NUMBERS, device.read(taken, (self.n_rows,)))

    def extremes(self, is_counted: Array | None) -> Floats:
        n_stripes = min(_SURVEY_THREADS // self.n_columns + 1, self.n_rows)
        found = device.empty((3, n_stripes, self.n_columns), np.float64)
        counted = device.upload(np.ones(1, bool) if is_counted is None else is_counted)
        rows = self.matrix, self.n_rows, counted, is_counted is None
        _find_extremes.each(n_stripes * self.n_columns, *rows, found)
        lows, highs, gaps = device.read(found)
        low = np.fmin.reduce(lows)
        return np.stack([low, np.fmax.reduce(highs), np.where(gaps.any(axis=0), np.nan, low)])

    def beyond(self, known: dict[int, Floats]) -> list[int]:
        """Which of some columns hold a value that is not among their sorted, known ones."""
        if not known:
            return []
        columns = np.array([*known], np.int64)
        starts = np.cumsum([0, *map(len, known.values())], dtype=np.int64)
        listed = map(device.upload, (columns, np.concatenate([*known.values()]), starts))
        found = device.upload(np.zeros(len(known), np.int64))
        _find_strangers.each(self.n_rows * len(known), self.matrix, self.n_rows, *listed, found)
        return columns[device.read(found) > 0].tolist()


def open_resident(table: Any) -> Source:
    """Open a table that has `__cuda_array_interface__`."""
    array = device.borrow(table)
    check_dimensions(array)
    if array.dtype not in (np.float32, np.float64):
        raise ColumnTypeError(f"X on the GPU must be float32 or float64; got {array.dtype}.")
    if any(stride < 0 or stride % array.dtype.itemsize for stride in array.strides):
        raise ColumnTypeError("X on the GPU is reversed or misaligned; pass a contiguous copy.")
    row_step, column_step = (stride // array.dtype.itemsize for stride in array.strides)
    flat = device.span_of(array) if array.size else device.empty((1,), array.dtype)
    cells = Resident(Matrix(flat, row_step, column_step), array.shape)
    return Source(cells.n_rows, cells.n_columns, read=cells.read, remote=cells)


def host_copy(given: Any) -> Array:
    """A NumPy copy of an array that has `__cuda_array_interface__`."""
    array = device.borrow(given)
    if min(array.strides, default=0) < 0:
        raise ColumnTypeError("an array on the GPU is reversed; pass a contiguous copy.")
    if not array.size:
        return np.empty(array.shape, array.dtype)
    return np.ndarray(
        array.shape, array.dtype, device.read(device.span_of(array)), 0, array.strides
    )


def _packed(array: Array) -> Matrix:
    return as_matrix(array if array.flags.forc else array.copy("K"))


def _uploaded(matrix: Matrix) -> Matrix:
    return matrix._replace(cells=device.upload(matrix.cells))


def with_copy(source: Source) -> Source:
    """If an array fits with ease, copy it once, to be profiled, binned and read for slopes."""
    array = source.array
    if array is None or array.nbytes > _COPIED_SHARE * device.free_bytes():
        return source
    return replace(source, remote=Resident(_uploaded(_packed(array)), array.shape))


def runs(table: Table) -> Iterator[tuple[int, int, Matrix]]:
    """Each run's first row, its number of rows and its cells, which the next run overwrites."""
    if isinstance(table.remote, Resident):
        yield 0, table.n_rows, table.remote.matrix
        return
    if (array := table.array) is None:
        parts = table.chunks(np.arange(table.schema.n_inputs))
    else:
        size = max(RUN_BYTES // (array.shape[1] * array.itemsize), 1)
        parts = ((first, array[first : first + size]) for first in range(0, len(array), size))
    buffers: dict[np.dtype, Buffer] = {}
    for first, part in parts:
        matrix = _packed(part)
        buffer = buffers.setdefault(part.dtype, Buffer(part.dtype))
        yield first, len(part), matrix._replace(cells=buffer.put(matrix.cells))


def whole(table: Table) -> Matrix:
    """All of a table's cells."""
    if isinstance(table.remote, Resident):
        return table.remote.matrix
    matrix = table.raw() if table.array is None else _packed(table.array)
    assert isinstance(matrix, Matrix)
    device.require_memory(matrix.cells.nbytes, "linear_leaves")
    return _uploaded(matrix)
