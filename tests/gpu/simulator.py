"""Runs the CUDA back end on Numba's simulator, in a process with NUMBA_ENABLE_CUDASIM=1.

The simulator needs some help. Its arrays hide a record's field called `size`, and compute in their
elements' narrow types. Two of its threads that ask for a shared array at once may get two arrays.
"""

import contextlib
import math
import sys
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import numpy as np
from gpu.emulator import python_primitives
from numba import cuda


class Fields:
    """A record, as a kernel sees it."""

    def __init__(self, record):
        vars(self)["record"] = record

    def __getattr__(self, name):
        return wrap(self.record[name])

    def __setattr__(self, name, value):
        self.record[name] = value


class View:
    """An array, as a kernel sees it."""

    def __init__(self, array):
        self.array = array
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return wrap(self.array[index])

    def __setitem__(self, index, value):
        self.array[index] = value.record if isinstance(value, Fields) else value

    def view(self, dtype):
        return View(self.array.view(dtype))


def wrap(value):
    if isinstance(value, np.ndarray):
        return View(value)
    if isinstance(value, np.void):
        return Fields(value)
    return int(value) if isinstance(value, np.signedinteger) else value


def host_to_device(target, cells, n_bytes):
    target.array.reshape(-1).view(np.uint8)[:n_bytes] = cells


def device_to_host(cells, source, n_bytes):
    cells[:] = source.array.reshape(-1).view(np.uint8)[:n_bytes]


def shared_array(memory, shape, dtype):
    """All threads get the array of the first one to reach the caller's line."""
    caller = sys._getframe(1)
    return memory._allocations.setdefault((caller.f_code, caller.f_lineno), np.empty(shape, dtype))


def install():
    """Patch the back end for the rest of the process, and return its `device` module."""
    jit = cuda.jit
    cuda.jit = lambda *args, forceinline=False, **options: jit(*args, **options)
    with mock.patch.object(cuda.config, "ENABLE_CUDASIM", False):
        from slopewood.backends.cuda import device

    def launch(kernel, n_blocks, *args):
        if n_blocks > 0:
            with python_primitives():
                cuda.jit(kernel.function)[int(n_blocks), device.THREADS](*args)

    cuda.device_array = lambda shape, dtype: View(np.empty(shape, dtype))
    import_module("numba.cuda.simulator.kernelapi").FakeCUDAShared.array = shared_array
    device.THREADS = 2
    device.Kernel.__call__ = launch
    device.require_gpu = lambda: None
    device.current_gpu = contextlib.nullcontext
    device.free_bytes = lambda: math.inf
    device._driver = SimpleNamespace(host_to_device=host_to_device, device_to_host=device_to_host)
    return device
