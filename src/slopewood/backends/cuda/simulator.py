"""What Numba's CUDA simulator, chosen by NUMBA_ENABLE_CUDASIM=1, lacks for these kernels.

Its own arrays hide a record's field called `size`, and compute in their elements' narrow types.
Two of its threads that ask for a shared array at once may each get their own.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.losses import base

_ONE_LAUNCH = threading.Lock()


class Fields:
    """A record, as a kernel sees it."""

    def __init__(self, record: Any) -> None:
        vars(self)["record"] = record

    def __getattr__(self, name: str) -> Any:
        return _seen(self.record[name])

    def __setattr__(self, name: str, value: Any) -> None:
        self.record[name] = value


class View:
    """An array, as a kernel sees it."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.nbytes = array.nbytes

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return _seen(self.array[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.array[index] = value.record if isinstance(value, Fields) else value

    def view(self, dtype: Any) -> "View":
        """The same memory as another type."""
        return View(self.array.view(dtype))


def _seen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return View(value)
    if isinstance(value, np.void):
        return Fields(value)
    return int(value) if isinstance(value, np.signedinteger) else value


def host_to_device(target: View, cells: Array, n_bytes: int) -> None:
    """As the driver's."""
    target.array.reshape(-1).view(np.uint8)[:n_bytes] = cells


def device_to_host(cells: Array, source: View, n_bytes: int) -> None:
    """As the driver's."""
    cells[:] = source.array.reshape(-1).view(np.uint8)[:n_bytes]


def _reinterpret(value: Any) -> Any:
    is_float = isinstance(value, float)
    return np.float64(value).view(np.int64) if is_float else np.int64(value).view(np.float64)


def shared_array(memory: Any, shape: Any, dtype: Any) -> Array:
    """As `cuda.shared.array`: all threads get the array of the first to reach the caller's line."""
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


def launch(run: Callable[..., None], args: tuple[Any, ...]) -> None:
    """Run a kernel as Python, which cannot call the one LLVM primitive among the shared rules."""
    with _ONE_LAUNCH:
        names = vars(base)
        primitive, names["reinterpret"] = names["reinterpret"], _reinterpret
        try:
            run(*args)
        finally:
            names["reinterpret"] = primitive
