"""Everything that touches numba-cuda: compiling, launching, allocating and copying.

Work goes to the default stream, so it runs in order, and reading an array waits for it. Host code
never indexes or slices a device array; kernels take offsets instead.

The module also has what most kernels need: dividing rows among blocks, and block-wide sums.
"""

import contextlib
import math
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, cast

import numba
import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood._runtime.jit import Function, inline_jit, stamp
from slopewood.errors import DeviceError
from slopewood.tree.quantization import CHUNK_BITS

try:
    import_module("numba_cuda")  # without it, numba.cuda is Numba's own deprecated target
    cuda: Any = import_module("numba.cuda")
except ImportError as error:
    raise DeviceError(f"device='cuda' needs numba-cuda: pip install '.[cuda]' ({error}).") from None
if cuda.config.ENABLE_CUDASIM:
    raise DeviceError(
        "device='cuda' does not run on Numba's simulator; unset NUMBA_ENABLE_CUDASIM."
    )
_driver: Any = import_module("numba.cuda.cudadrv.driver")

DeviceArray = Any
# A power of two. Blocks of this size can be launched however many registers a kernel takes.
MAX_THREADS = 256
THREADS = MAX_THREADS
MAX_BLOCK_ROWS = 2**CHUNK_BITS
MIN_BLOCK_ROWS = 2048  # fewer would not repay clearing and flushing a histogram in shared memory
WORD_BITS = 32
RANGE_FIELDS = [("start", "i8"), ("size", "i8"), ("first_block", "i8")]
_WANTED_BLOCKS = 1024  # about eight for each multiprocessor of a large GPU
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
        raise DeviceError("device='cuda' needs CUDA's compiler: pip install '.[cuda]'.")


def current_gpu() -> contextlib.AbstractContextManager[None]:
    """A context in which any thread uses this thread's GPU."""
    return cuda.gpus[cuda.current_context().device.id]


def free_bytes() -> float:
    """The device memory that is left, or infinity if that is not known."""
    context = cuda.current_context()
    context.deallocations.clear()  # numba-cuda frees arrays in batches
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


def _kind(value: Any) -> Any:
    """A quick key for an argument's type. numba-cuda's type lookup takes longer than a launch."""
    if isinstance(value, tuple):
        return type(value), *map(_kind, value)
    return getattr(value, "_numba_type_", None) or type(value)


class Kernel:
    """A GPU kernel. Call it with the number of blocks, and then the function's arguments."""

    def __init__(self, function: Callable[..., None]) -> None:
        stamp(function)
        self.function = function
        self._by_kind: dict[Any, Any] = {}
        self._by_signature: dict[Any, Any] = {}

    def _compile(self, args: tuple[Any, ...]) -> Any:
        signature = tuple(map(numba.typeof, args))
        if signature not in self._by_signature:
            try:
                cuda.jit(self.function, cache=True)
                can_cache = True
            except RuntimeError:  # no folder is writable
                can_cache = False
            self._by_signature[signature] = cuda.jit(signature, cache=can_cache)(self.function)
        return self._by_signature[signature]

    def __call__(self, n_blocks: int, *args: Any) -> None:
        if n_blocks <= 0:
            return
        if (compiled := self._by_kind.get(kind := _kind(args))) is None:
            compiled = self._by_kind[kind] = self._compile(args)
        # Some launches are small on purpose, and users can do nothing about that warning.
        warns, cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS, 0
        try:
            launch = compiled[int(n_blocks), THREADS]
        finally:
            cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = warns
        launch(*args)

    def each(self, n_items: int, *args: Any) -> None:
        """Launch a thread for each item, and maybe a few more."""
        self(-(-n_items // THREADS), *args)


def device_function(function: Function) -> Function:
    """Mark a function that only GPU kernels call."""
    return cast("Function", cuda.jit(device=True, forceinline=True)(function))


def borrow(foreign: Any) -> DeviceArray:
    """View another library's array, once all work on it is done."""
    described = foreign.__cuda_array_interface__
    if described.get("mask") is not None:
        raise DeviceError("a masked array on the GPU cannot be read; put NaN in its gaps.")
    if address := described["data"][0]:
        wanted = _driver.binding.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        home = int(_driver.driver.cuPointerGetAttribute(wanted, address))
        if home != (current := int(cuda.current_context().device.id)):
            raise DeviceError(
                f"an array is on GPU {home}, but the current one is {current}; choose one GPU "
                "with CUDA_VISIBLE_DEVICES."
            )
    cuda.synchronize()  # PyTorch names no stream, and other streams do not wait for the default one
    return cuda.from_cuda_array_interface(described | {"stream": None}, foreign)


def span_of(array: DeviceArray) -> DeviceArray:
    """A flat view from an array's first element to its last. No stride may be negative."""
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    flat = {"shape": (last // array.dtype.itemsize + 1,), "strides": None}
    return cuda.from_cuda_array_interface(array.__cuda_array_interface__ | flat, array)


class RowRanges(NamedTuple):
    """Ranges of rows on the device, each of which is divided among one or more blocks."""

    records: Records  # with `RANGE_FIELDS`, and any others
    n_ranges: int
    block_rows: int


def rows_per_block(n_rows: int) -> int:
    """A multiple of `WORD_BITS`. It is the same on every GPU, so float sums are too."""
    even = n_rows // (_WANTED_BLOCKS * WORD_BITS) * WORD_BITS
    return int(min(max(even, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS))


def assign_blocks(records: Records, buffer: Buffer, n_passes: int = 1) -> tuple[int, RowRanges]:
    """Set each range's `first_block` and upload the ranges. Also returns the number of blocks."""
    block_rows = rows_per_block(int(records["size"].sum()) * n_passes)
    counts = np.maximum(-(-records["size"] // block_rows), 1)
    records["first_block"] = counts.cumsum() - counts
    return int(counts.sum()), RowRanges(buffer.put(records), len(records), block_rows)


@inline_jit
def find_range(ranges: RowRanges, block: int) -> int:
    """The index of the range that a block works on."""
    low, high = 0, ranges.n_ranges - 1
    while low < high:
        middle = (low + high + 1) >> 1
        has_begun = ranges.records[middle].first_block <= block
        low, high = (middle, high) if has_begun else (low, middle - 1)
    return low


@inline_jit
def block_bounds(start: int, size: int, rank: int, block_rows: int) -> tuple[int, int]:
    """Where the rows of one of a range's blocks start and stop."""
    return start + rank * block_rows, start + min((rank + 1) * block_rows, size)


@inline_jit
def find_rows(ranges: RowRanges, block: int) -> tuple[int, int, int]:
    """The index of a block's range, and where the block's rows start and stop."""
    index = find_range(ranges, block)
    record = ranges.records[index]
    rank = block - record.first_block
    start, stop = block_bounds(record.start, record.size, rank, ranges.block_rows)
    return index, start, stop


@inline_jit
def search_sorted(edges: Floats, first: int, size: int, value: float) -> int:
    """How many of some sorted edges are at most a value; none if it is NaN."""
    low, high = 0, size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if edges[first + middle] <= value else (low, middle)
    return low


@device_function
def block_reduce(value: float, is_max: bool, scratch: Floats) -> float:
    """The sum or the maximum of the threads' values, taken in a fixed order.

    Every thread of the block must call this, as it has barriers, and every thread gets the result.
    """
    thread = cuda.threadIdx.x
    half = cuda.blockDim.x >> 1
    scratch[thread] = value
    cuda.syncthreads()
    while half:
        if thread < half:
            left, right = scratch[thread], scratch[thread + half]
            scratch[thread] = max(left, right) if is_max else left + right
        cuda.syncthreads()
        half >>= 1
    result = scratch[0]
    cuda.syncthreads()
    return result


@device_function
def block_cumsum(sums: Floats | Ints | Array, n_lines: int, size: int) -> int:
    """Take running sums along the last axis of `sums[0]`, and return which half then holds them.

    Every thread of the block must call this, as it has barriers.
    """
    side, gap = 0, 1
    cuda.syncthreads()
    while gap < size:
        for i in range(cuda.threadIdx.x, size, cuda.blockDim.x):
            for line in range(n_lines):
                earlier = sums[side, line, i - gap] if i >= gap else 0
                sums[1 - side, line, i] = sums[side, line, i] + earlier
        cuda.syncthreads()
        side, gap = 1 - side, 2 * gap
    return side
