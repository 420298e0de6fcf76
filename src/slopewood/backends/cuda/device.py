"""Compiling, launching, allocating and copying. Only this module uses numba-cuda's internals.

Work goes to the default stream, so it runs in order, and a copy in either direction waits for it.
Host code never indexes or slices a device array; kernels take offsets instead.
"""

import contextlib
import math
from collections.abc import Callable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, cast

import numba
import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array
from slopewood._runtime.jit import Function, stamp
from slopewood.errors import DeviceError

_INSTALL = "pip install '.[cuda13]', or '.[cuda12]' for a driver older than 580"

try:
    import_module("numba_cuda")  # without it, numba.cuda is Numba's own deprecated target
    cuda: Any = import_module("numba.cuda")
except ImportError as error:
    raise DeviceError(f"device='cuda' needs numba-cuda: {_INSTALL} ({error}).") from None
if cuda.config.ENABLE_CUDASIM:
    raise DeviceError(
        "device='cuda' does not run on Numba's simulator; unset NUMBA_ENABLE_CUDASIM."
    )
_driver: Any = import_module("numba.cuda.cudadrv.driver")
if not hasattr(np, "row_stack"):
    # NumPy 2.5 removed this alias, and numba-cuda looks it up while importing one module.
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]

DeviceArray = Any
# Threads in a block: a power of two, with a thread for each bin of a feature.
THREADS = 256
# A cooperative kernel has only as many blocks as can run at once. Asking for this many on each
# multiprocessor limits a thread to 64 registers.
_COOPERATIVE_BLOCKS = 4
_OUT_OF_MEMORY = 2  # the driver's error code
_MIN_CAPABILITY = (7, 5)


def require_gpu() -> None:
    """Make sure that this thread has a GPU to launch on."""
    try:
        capability = cuda.current_context().device.compute_capability
    except (ImportError, IndexError, RuntimeError, cuda.cudadrv.error.CudaDriverError) as error:
        raise DeviceError(
            "device='cuda' needs an NVIDIA GPU and its driver, for CUDA 12 or later; "
            f"device='cpu' needs neither. CUDA says: {' '.join(str(error).split())}"
        ) from None
    if capability < _MIN_CAPABILITY:
        raise DeviceError(
            f"device='cuda' needs compute capability {_MIN_CAPABILITY}; the GPU has {capability}."
        )
    if not cuda.is_available():
        raise DeviceError(f"device='cuda' needs CUDA's compiler: {_INSTALL}.")


def current_gpu() -> contextlib.AbstractContextManager[None]:
    """A context in which any thread uses this thread's GPU."""
    return cuda.gpus[cuda.current_context().device.id]


def free_bytes() -> float:
    """The device memory that is left, or infinity if that is not known."""
    context = cuda.current_context()
    with contextlib.suppress(AttributeError):  # another library's allocator may have no such queue
        context.memory_manager.deallocations.clear()  # dead arrays wait here to be freed in batches
    with contextlib.suppress(NotImplementedError):  # a pool allocator cannot tell
        return float(context.get_memory_info().free)
    return math.inf


def _lack_of_memory(n_bytes: int, what: str) -> DeviceError:
    return DeviceError(
        f"{what} needs {n_bytes / 2**20:,.0f} MiB of GPU memory, but {free_bytes() / 2**20:,.0f} "
        "MiB is free. Use fewer rows or columns, a GPU with more free memory, or device='cpu'."
    )


def require_memory(n_bytes: int, what: str) -> None:
    """Raise an error before some work begins if the GPU has too little memory for it."""
    if n_bytes > free_bytes():
        raise _lack_of_memory(n_bytes, what)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> DeviceArray:
    """A new array. No axis is shorter than 1, so that no kernel is passed a null pointer."""
    shape = tuple(max(int(size), 1) for size in shape)
    dtype = np.dtype(dtype)
    if dtype.names and not dtype.isalignedstruct:  # kernels would read it a byte at a time
        aligned = np.dtype(dtype.descr, align=True)
        assert aligned.itemsize == dtype.itemsize
        dtype = aligned
    try:
        return cuda.device_array(shape, dtype)
    except _driver.CudaAPIError as error:
        if error.code != _OUT_OF_MEMORY:
            raise
        raise _lack_of_memory(math.prod(shape) * dtype.itemsize, "one more array") from None


def write(target: DeviceArray, array: Array) -> DeviceArray:
    """Copy a host array over the start of a device array, and return that."""
    assert array.nbytes <= target.nbytes
    assert array.dtype == target.dtype
    if array.size:
        # numba-cuda's array methods copy only whole arrays, and their checks are slow.
        cells = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        _driver.host_to_device(target, cells, cells.nbytes)
    return target


def read(source: DeviceArray, shape: tuple[int, ...] | None = None) -> Array:
    """A host copy of a device array, or of as much of its start as fills a shape."""
    array = np.empty(source.shape if shape is None else shape, source.dtype)
    assert array.nbytes <= source.nbytes
    if array.size:
        _driver.device_to_host(array.reshape(-1).view(np.uint8), source, array.nbytes)
    return array


def upload(array: Array) -> DeviceArray:
    """A device copy of a host array."""
    return write(empty(array.shape, array.dtype), array)


class Buffer:
    """A flat device array that is reused, because allocating waits for the GPU. It can grow."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._dtype = dtype
        self._size = -1
        self._array: DeviceArray = None

    def reserve(self, size: int) -> DeviceArray:
        """An array of at least this size, with any contents."""
        if size > self._size:
            wanted = max(size, 2 * self._size)
            self._array = empty((wanted,), self._dtype)
            self._size = wanted
        return self._array

    def put(self, array: Array) -> DeviceArray:
        """An array that begins with a copy of this one."""
        return write(self.reserve(array.size), array)


class Mirror:
    """A device copy of a small flat array that seldom changes."""

    def __init__(self, dtype: DTypeLike) -> None:
        self._buffer = Buffer(dtype)
        self._contents: bytes | None = None

    def put(self, array: Array) -> DeviceArray:
        """Like `Buffer.put`, but nothing is copied if the device has these values already."""
        if (contents := array.tobytes()) != self._contents:
            self._buffer.put(array)
            self._contents = contents
        return self._buffer.reserve(array.size)


def _type_key(value: Any) -> Any:
    """A quick key for an argument's type. numba-cuda's type lookup takes longer than a launch."""
    if isinstance(value, tuple):
        return type(value), *map(_type_key, value)
    return getattr(value, "_numba_type_", None) or type(value)


class Kernel:
    """A GPU kernel, compiled when it is first launched with each set of argument types."""

    _launch_bounds: tuple[int, ...] = (THREADS,)

    def __init__(self, function: Callable[..., None]) -> None:
        stamp(function)
        self.function = function
        self._by_type_key: dict[Any, Any] = {}
        self._by_signature: dict[Any, Any] = {}

    def _compile(self, args: tuple[Any, ...]) -> Any:
        signature = tuple(map(numba.typeof, args))
        if signature not in self._by_signature:
            try:
                cuda.jit(self.function, cache=True)
                can_cache = True
            except RuntimeError:  # no folder is writable
                can_cache = False
            # Nothing is linked that could be optimised, so link-time optimisation only adds a wait.
            jit = cuda.jit(signature, cache=can_cache, lto=False, launch_bounds=self._launch_bounds)
            self._by_signature[signature] = jit(self.function)
        return self._by_signature[signature]

    def _dispatcher(self, args: tuple[Any, ...]) -> Any:
        if (compiled := self._by_type_key.get(key := _type_key(args))) is None:
            compiled = self._by_type_key[key] = self._compile(args)
        return compiled

    def launch(self, n_blocks: int, *args: Any) -> None:
        """Launch some blocks of `THREADS` threads."""
        if n_blocks > 0:
            _launch(self._dispatcher(args), n_blocks, args)

    def each(self, n_items: int, *args: Any) -> None:
        """Launch a thread for each item, and maybe a few more."""
        self.launch(-(-n_items // THREADS), *args)


class CooperativeKernel(Kernel):
    """A kernel whose blocks all run at once, so that they can wait for each other.

    Its result must not depend on the number of blocks, which differs between GPUs.
    """

    _launch_bounds = THREADS, _COOPERATIVE_BLOCKS

    def __call__(self, *args: Any) -> None:
        """Launch as many blocks as the GPU can hold."""
        dispatcher = self._dispatcher(args)
        (compiled,) = dispatcher.overloads.values()
        _launch(dispatcher, compiled.max_cooperative_grid_blocks(THREADS), args)


def _launch(dispatcher: Any, n_blocks: int, args: tuple[Any, ...]) -> None:
    # Some launches are small on purpose, and users can do nothing about that warning.
    warns, cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS, 0
    try:
        configured = dispatcher[int(n_blocks), THREADS]
    finally:
        cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = warns
    configured(*args)


def device_function(function: Function) -> Function:
    """Mark a function that only GPU kernels call."""
    return cast("Function", cuda.jit(device=True, forceinline=True)(function))


def device_copy(module: ModuleType, **replacements: Any) -> Any:
    """A copy of a module of CPU kernels, with its functions compiled for the GPU.

    In the copy, `replacements` take the place of the globals with those names.
    """
    copy = ModuleType(module.__name__)
    names = vars(copy)
    names.update(vars(module) | replacements)
    for name, value in vars(module).items():
        function = getattr(value, "py_func", value)
        if isinstance(function, FunctionType) and function.__globals__ is vars(module):
            names[name] = device_function(FunctionType(function.__code__, names, name))
    return copy


def borrow(array: Any) -> DeviceArray:
    """View another library's array, once all work on it is done."""
    interface = array.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise DeviceError("a masked array on the GPU cannot be read; put NaN in its gaps.")
    if address := interface["data"][0]:
        wanted = _driver.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        device_id = int(_driver.driver.cuPointerGetAttribute(wanted, address))
        if device_id != (current := int(cuda.current_context().device.id)):
            raise DeviceError(
                f"an array is on GPU {device_id}, but the current one is {current}; choose one GPU "
                "with CUDA_VISIBLE_DEVICES."
            )
    cuda.synchronize()  # PyTorch names no stream, and other streams do not wait for the default one
    return cuda.from_cuda_array_interface(interface | {"stream": None}, array)


def flat_view(array: DeviceArray) -> DeviceArray:
    """A flat view from an array's first element to its last. No stride may be negative."""
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    flat = {"shape": (last // array.dtype.itemsize + 1,), "strides": None}
    return cuda.from_cuda_array_interface(array.__cuda_array_interface__ | flat, array)
