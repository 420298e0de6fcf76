"""Array types, allocation, and the two matrix layouts that kernels accept."""

import math
import tempfile
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Records = Any  # a structured array, whose rows have attributes inside kernels
Record = Any

FLOATS = frozenset([np.dtype(np.float32), np.dtype(np.float64)])  # kernels read these in place
_CACHE_LINE = 64


def aligned_zeros(shape: int | tuple[int, ...], dtype: DTypeLike) -> Array:
    """Zeros that start on a cache line. A page uses memory only once it is touched."""
    n_bytes = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    raw = np.zeros(n_bytes + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + n_bytes].view(dtype).reshape(shape)


def disk_backed(size: int, dtype: DTypeLike, parts: Iterable[tuple[int, Array]] = ()) -> Array:
    """A flat array in a temporary file. It is zero except for `parts`, given as (start, values).

    The operating system keeps as much of it in memory as fits.
    """
    itemsize = np.dtype(dtype).itemsize
    with tempfile.TemporaryFile() as file:
        file.truncate(max(size, 1) * itemsize)
        for start, values in parts:
            file.seek(start * itemsize)
            file.write(np.ascontiguousarray(values, dtype).data)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+"))[:size]


def active_rows(n_rows: int, weight: Floats | None) -> Ints:
    """The rows of positive weight."""
    return np.arange(n_rows) if weight is None else np.flatnonzero(weight)


def read_only(array: Array) -> Array:
    """A read-only view.

    Numba compiles a kernel again for a read-only array. The user's arrays may be either kind, so
    they are all passed as read-only.
    """
    view = array.view()
    view.setflags(write=False)
    return view


class Matrix(NamedTuple):
    """A float32 or float64 matrix whose cells are at `row * row_step + column * column_step`.

    Every memory layout has the same Numba type in this form, so a kernel is compiled only once.
    """

    cells: Array
    row_step: int
    column_step: int


class SparseMatrix(NamedTuple):
    """A CSR matrix with sorted column indices. A cell that is not stored is zero."""

    cells: Floats
    columns: NDArray[np.int32]
    row_starts: Ints


def is_viewable(array: Array) -> bool:
    """Whether `as_matrix` can read this array in place."""
    return array.dtype in FLOATS and array.flags.aligned and min(array.strides) >= 0


def as_matrix(array: Array) -> Matrix:
    """View a two-dimensional array that `is_viewable`."""
    row_step, column_step = array.strides[0] // array.itemsize, array.strides[1] // array.itemsize
    if array.flags.forc:
        cells = array.ravel("K")
    else:
        extent = (array.shape[0] - 1) * row_step + (array.shape[1] - 1) * column_step + 1
        cells = np.lib.stride_tricks.as_strided(array, (extent,), (array.itemsize,))
    cells.setflags(write=False)
    return Matrix(cells, row_step, column_step)
