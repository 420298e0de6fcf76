"""A stand-in for the CUDA driver, under the real numba-cuda.

Arrays, typing, argument packing and compilation, down to machine code for an H100, are
numba-cuda's own. Device memory is host memory, and a launch runs the kernel's Python.
"""

import collections
import contextlib
import ctypes
import functools
import re
from types import SimpleNamespace

import numpy as np
from cuda.core._kernel_arg_handler import ParamHolder
from gpu.emulator import RUBBISH, run_kernel
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.cudadrv import devicearray, devices, driver

MAX_ARGUMENT_BYTES = 4096


def refuse(*_, **__):
    raise AssertionError("host code reads or writes a device array as if it were its own")


def as_numpy(array):
    cells = (ctypes.c_char * array.nbytes).from_address(array.device_ctypes_pointer.value)
    return np.frombuffer(cells, array.dtype).reshape(array.shape)


@functools.cache
def parameter_widths(kernel):
    declared = re.search(r"\.entry \w+\((.*?)\)", kernel.inspect_asm(None), re.DOTALL)[1]
    return [*map(int, re.findall(r"\.param \.[a-z](\d+)", declared))]


class StandIn(contextlib.nullcontext):
    """A context with one device. It counts launches, and the copies that wait for them."""

    def __init__(self):
        super().__init__()
        self.device = SimpleNamespace(id=0, compute_capability=(9, 0))
        self.deallocations, self.free, self.home = [], 2**33, 0
        self.launches, self.n_waits, self.n_bytes_read = collections.Counter(), 0, 0
        self.is_busy = False

    def memalloc(self, size):
        if size > self.free:
            raise driver.CudaAPIError(driver.binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "")
        cells = np.full(size, RUBBISH, np.uint8)
        address = driver.binding.CUdeviceptr(cells.ctypes.data)
        return driver.MemoryPointer(self, address, size, owner=cells)

    def get_memory_info(self):
        return driver.MemoryInfo(self.free, self.free)

    def synchronize(self):
        self.is_busy = False

    def create_module_image(self, cubin, *_):
        assert cubin.code.startswith(b"\x7fELF")
        module = SimpleNamespace(initialized=True)
        module.get_function = lambda _: SimpleNamespace(module=module, kernel=None)
        return module

    def copy_to_host(self, target, source, size):
        self.n_waits, self.n_bytes_read = self.n_waits + self.is_busy, self.n_bytes_read + size
        self.synchronize()
        ctypes.memmove(target, source, size)

    def install(self, patch):
        pack_and_launch = dispatcher._Kernel.launch

        def check_arguments(stream, config, kernel, *packed):
            assert 8 * len(packed) <= MAX_ARGUMENT_BYTES
            ParamHolder(packed)
            # Python's integers are passed as 64 bits, and its flags as 8.
            widths = [{bool: 8, int: 64}.get(type(arg)) or 8 * ctypes.sizeof(arg) for arg in packed]
            assert widths == parameter_widths(self.kernel)

        def launch(kernel, args, blocks, threads, *others):
            self.kernel = kernel
            pack_and_launch(kernel, args, blocks, threads, *others)
            self.is_busy = True
            self.launches[self.function.__code__] += 1
            run_kernel(self.function, blocks[0], threads[0], args, as_numpy)

        def call(compiled, args, config, call=dispatcher.CUDADispatcher.call):
            self.function = compiled.py_func
            call(compiled, args, config)

        def as_python(compiled, *args):
            return compiled.py_func(*args)

        calls = {
            "cuMemcpyHtoD": ctypes.memmove,
            "cuMemcpyDtoH": self.copy_to_host,
            "cuPointerGetAttribute": lambda *_: self.home,
        }
        for name, function in calls.items():
            patch.setitem(vars(driver.driver), name, function)
        patch.setattr(devices._runtime, "get_or_create_context", lambda _: self)
        patch.setattr(devices._runtime, "ensure_context", contextlib.nullcontext)
        patch.setattr(cuda, "gpus", [self])
        patch.setattr(cuda, "is_available", lambda: True)
        patch.setattr(dispatcher, "launch", check_arguments)
        patch.setattr(dispatcher._Kernel, "launch", launch)
        patch.setattr(dispatcher.CUDADispatcher, "call", call)
        patch.setattr(dispatcher.CUDADispatcher, "__call__", as_python)
        for name in "__getitem__", "__setitem__", "__array__":
            patch.setattr(devicearray.DeviceNDArray, name, refuse)
