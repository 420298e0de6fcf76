"""A fake CUDA driver, under the real numba-cuda.

Arrays, memory management, typing, argument packing and compilation, down to machine code for an
H100, are numba-cuda's own. Device memory is host memory, and `cpu_runner` runs the launches.
"""

import contextlib
import ctypes
import functools
import logging
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from cuda.core._kernel_arg_handler import ParamHolder
from gpu.cpu_runner import N_RESIDENT_BLOCKS, RUBBISH, CpuKernel
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.cudadrv import devicearray, devices, driver

MAX_ARGUMENT_BYTES = 4096
BITS = {"i8": 8, "i32": 32, "i64": 64, "double": 64, "ptr": 64}


class Launch(NamedTuple):
    name: str
    n_blocks: int
    n_global_atomics: int


def refuse(*_, **__):
    raise AssertionError("host code reads or writes a device array as if it were a host array")


@functools.cache
def for_cpu(kernel):
    # A load through the read-only cache could miss what another block wrote before a barrier.
    assert not (kernel.cooperative and "ld.global.nc" in kernel.inspect_asm(None))
    return CpuKernel(kernel.library.llvm_strs, kernel.entry_name)


def device_arrays(value):
    if isinstance(value, tuple):
        return [array for part in value for array in device_arrays(part)]
    assert not isinstance(value, np.ndarray), "numba-cuda would copy this array there and back"
    return [value] if cuda.is_cuda_array(value) else []


def as_bytes(argument):
    """Python's integers are passed as 64 bits, and its flags as 8."""
    wrap = {bool: ctypes.c_bool, int: ctypes.c_int64}.get(type(argument))
    return bytes(wrap(argument) if wrap else argument)


class FakeDriver(contextlib.nullcontext):
    """A context with one device. It lists its launches and copies, and counts its waits."""

    def __init__(self):
        super().__init__()
        self.device = SimpleNamespace(
            id=0, compute_capability=(9, 0), MULTIPROCESSOR_COUNT=N_RESIDENT_BLOCKS
        )
        self.memory_manager = driver.NumbaCUDAMemoryManager(context=self)
        self.memalloc = self.memory_manager.memalloc
        self.get_memory_info = self.memory_manager.get_memory_info
        self.allocated = {}
        self.reset()

    def reset(self):
        self.capacity, self.device_of_pointers = 2**33, 0
        self.launches, self.copies, self.n_waits, self.is_busy = [], [], 0, False

    def free_and_total(self):
        return self.capacity - sum(map(len, self.allocated.values())), self.capacity

    def allocate(self, size):
        if size > self.free_and_total()[0]:
            raise driver.CudaAPIError(driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "")
        cells = np.full(size, RUBBISH, np.uint8)
        self.allocated[cells.ctypes.data] = cells
        return driver.binding.CUdeviceptr(cells.ctypes.data)

    def free(self, address):
        del self.allocated[int(address)]

    def synchronize(self):
        self.n_waits += self.is_busy
        self.is_busy = False

    def copy(self, target, source, size):
        self.synchronize()
        self.copies.append(size)
        ctypes.memmove(target, source, size)

    def get_active_blocks_per_multiprocessor(self, *_):
        return 1

    def create_module_image(self, cubin, *_):
        assert cubin.code.startswith(b"\x7fELF")
        module = SimpleNamespace(initialized=True)
        module.get_function = lambda _: SimpleNamespace(module=module, kernel=None)
        return module

    def run(self, kernel, args, config, packed):
        assert 8 * len(packed) <= MAX_ARGUMENT_BYTES
        ParamHolder(packed)
        compiled, arguments = for_cpu(kernel), [*map(as_bytes, packed)]
        assert [8 * len(each) for each in arguments] == [BITS[p] for p in compiled.parameters]
        words = np.frombuffer(b"".join(each.ljust(8, b"\0") for each in arguments), np.int64)
        arrays = [(driver.device_pointer(a), a.nbytes) for a in device_arrays(tuple(args))]
        n_blocks, n_threads = config.grid[0], config.block[0]
        n_atomics = compiled.run(n_blocks, n_threads, config.is_cooperative, words, arrays)
        self.launches.append(Launch(kernel.entry_name, n_blocks, n_atomics))
        self.is_busy = True

    def install(self):
        """Replace the driver for the rest of the process, as arrays are freed until it ends."""
        patch, pack_and_launch = pytest.MonkeyPatch(), dispatcher._Kernel.launch

        def launch(kernel, args, *others):
            def run(stream, config, function, *packed):
                self.run(kernel, args, config, packed)

            dispatcher.launch = run
            pack_and_launch(kernel, args, *others)

        calls = {
            "cuMemAlloc": self.allocate,
            "cuMemFree": self.free,
            "cuMemGetInfo": self.free_and_total,
            "cuMemcpyHtoD": self.copy,
            "cuMemcpyDtoH": self.copy,
            "cuPointerGetAttribute": lambda *_: self.device_of_pointers,
        }
        for name, function in calls.items():
            patch.setitem(vars(driver.driver), name, function)
        patch.setattr(devices._runtime, "get_or_create_context", lambda _: self)
        patch.setattr(devices._runtime, "ensure_context", contextlib.nullcontext)
        patch.setattr(cuda, "gpus", [self])
        patch.setattr(cuda, "is_available", lambda: True)
        patch.setattr(dispatcher, "LaunchConfig", SimpleNamespace)  # it would ask the real driver
        patch.setattr(driver, "_logger", logging.getLogger(__name__), raising=False)
        patch.setattr(dispatcher._Kernel, "launch", launch)
        for name in "__getitem__", "__setitem__", "__array__":
            patch.setattr(devicearray.DeviceNDArray, name, refuse)
        self.memory_manager.initialize()
