"""TreeSHAP on the GPU, with a thread for each row.

This compiles the CPU's code, with each SIMD vector replaced by a single float. Back ends do not
import `explain`, so the module that holds that code is passed in.
"""

from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import inline_jit, signed, specialise
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import Kernel, cuda, device_function

_SCRATCH_BYTES = 2**28


@inline_jit
def _load(array: Floats, index: int, width: int) -> float:
    return array[index]


@inline_jit
def _store(array: Floats, index: int, value: float) -> None:
    array[index] = value


@inline_jit
def _splat(value: float, width: int) -> float:
    return value


@inline_jit
def _only_lane(value: float) -> float:
    return value


# As in Python and on vectors, a NaN on the left stays. CUDA's min and max would drop it.
@inline_jit
def _min(left: float, right: float) -> float:
    return right if right < left else left


@inline_jit
def _max(left: float, right: float) -> float:
    return right if right > left else left


_ONE_LANE = {
    "LANES": 1,
    "load": _load,
    "store": _store,
    "splat": _splat,
    "count": _only_lane,
    "total": _only_lane,
    "min": _min,
    "max": _max,
}


def _with_one_lane(module: ModuleType) -> dict[str, Any]:
    """A module's names, with its functions copied for vectors that are plain floats."""
    names = vars(module) | _ONE_LANE
    for name, value in vars(module).items():
        function = getattr(value, "py_func", value)
        if isinstance(function, FunctionType) and function.__globals__ is vars(module):
            names[name] = device_function(FunctionType(function.__code__, names, name))
    return names


_carve: Any = None  # `specialise` binds both in the copy of `_sweep_rows`
_sweep_run: Any = None


def _sweep_rows(
    plan: Any,
    cells: Floats,
    background: Floats,
    n_others: int,
    n_pairs: int,
    values: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    """Each thread's scratch space is a column, so that a warp reads neighbouring cells."""
    thread, n_threads = cuda.grid(1), scratch.shape[1]
    if thread < n_threads:
        column = scratch[:, thread]
        for at in range(len(column)):
            column[at] = 0.0
        work = _carve(column, plan, values.shape[2], n_others > 0)
        others, used_pairs = background[:n_others], pairs[:, :, :n_pairs]
        for row in range(thread, len(cells), n_threads):
            _sweep_run(plan, cells, others, row, signed(1), values, used_pairs, work)


@cache
def _kernel(sweep: ModuleType) -> Kernel:
    names = _with_one_lane(sweep)
    bindings = {"_carve": names["carve"], "_sweep_run": names["sweep_run"]}
    return Kernel(specialise(_sweep_rows, "sweep_rows", sweep.sweep_run, **bindings))


class DeviceSweeper:
    """Holds a plan and any background rows on the device."""

    def __init__(self, sweep: ModuleType, plan: Any, background: Floats) -> None:
        self._sweep = sweep
        self._n_others = len(background)
        self._plan = plan._make(device.upload(p) if isinstance(p, np.ndarray) else p for p in plan)
        self._background = device.upload(background)

    def __call__(self, cells: Floats, values: Floats, pairs: Floats) -> None:
        """Fill in `values` (rows, outputs, players) and `pairs` (rows, outputs, players² or 0)."""
        if not values.size:
            return
        n_pairs = pairs.shape[2]
        size = self._sweep.count_vectors(self._plan, values.shape[2], n_pairs)
        n_threads = min(max(_SCRATCH_BYTES // (8 * size), 1), len(cells))
        device_values = device.empty(values.shape, np.float64)
        device_pairs = device.empty(pairs.shape, np.float64)
        _kernel(self._sweep).each(
            n_threads,
            self._plan,
            device.upload(cells),
            self._background,
            self._n_others,
            n_pairs,
            device_values,
            device_pairs,
            device.empty((size, n_threads), np.float64),
        )
        values[:] = device.read(device_values, values.shape)
        pairs[:] = device.read(device_pairs, pairs.shape)
