"""What most kernels need: dividing rows into tasks, and sums over a block's threads.

A *task* is a run of consecutive rows that one block works on. Tasks are the same on every GPU, so
float sums are too.
"""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Records
from slopewood._runtime.jit import gil_kernel, inline_jit, signed
from slopewood.backends.cuda.device import THREADS, Buffer, cuda, device_function
from slopewood.tree.quantization import CHUNK_BITS

MAX_TASK_ROWS = 2**CHUNK_BITS
MIN_TASK_ROWS = 2048  # fewer would not repay clearing and flushing a histogram in shared memory
RANGE_FIELDS = [(name, "i8") for name in ("start", "size", "first_task", "n_tasks", "task_rows")]
SCRATCH_SIZE = 2 * THREADS  # the floats that `block_reduce` and `block_cumsum` work in
_SHARED_FLOATS = 4096  # 32 KiB; a block may declare 48
_WANTED_TASKS = 1024  # about eight for each multiprocessor of a large GPU


class RowRanges(NamedTuple):
    """Ranges of rows on the device, each of which is divided into one or more tasks."""

    records: Records  # with `RANGE_FIELDS`, and any others
    n_ranges: int


class SharedMemory(NamedTuple):
    """A block's shared memory, which the phases of a kernel use in turn."""

    floats: Floats
    ints: Array  # the same memory as `floats`, as int32
    scratch: Floats


@device_function
def shared_memory() -> SharedMemory:
    """Declare a kernel's shared memory."""
    floats = cuda.shared.array(_SHARED_FLOATS, np.float64)
    return SharedMemory(floats, floats.view(np.int32), cuda.shared.array(SCRATCH_SIZE, np.float64))


@inline_jit
def rows_per_task(n_rows: int) -> int:
    """The size of a task in a pass over this many rows."""
    return min(max(n_rows // _WANTED_TASKS, MIN_TASK_ROWS), MAX_TASK_ROWS)


@inline_jit
def assign_tasks(ranges: RowRanges, n_passes: int) -> None:
    """Divide ranges with a start and a size into tasks. The rows are read `n_passes` times."""
    n_rows = n_tasks = 0
    for index in range(ranges.n_ranges):
        n_rows += ranges.records[index].size
    task_rows = rows_per_task(n_rows * n_passes)
    for index in range(ranges.n_ranges):
        record = ranges.records[index]
        record.task_rows = task_rows
        record.first_task = n_tasks
        record.n_tasks = max(-(-record.size // task_rows), 1)
        n_tasks += record.n_tasks


@inline_jit
def count_tasks(ranges: RowRanges) -> int:
    """The tasks of all the ranges."""
    if ranges.n_ranges == 0:
        return 0
    last = ranges.records[ranges.n_ranges - 1]
    return last.first_task + last.n_tasks


@gil_kernel
def _assign_on_host(ranges: RowRanges) -> int:
    assign_tasks(ranges, signed(1))
    return count_tasks(ranges)


def upload_ranges(records: Records, buffer: Buffer) -> tuple[int, RowRanges]:
    """Divide ranges into tasks and upload them. Also returns the number of tasks."""
    n_tasks = _assign_on_host(RowRanges(records, len(records)))
    return n_tasks, RowRanges(buffer.put(records), len(records))


@inline_jit
def task_bounds(n_rows: int, task: int, task_rows: int) -> tuple[int, int]:
    """Where a task's rows start and stop, in a pass over `n_rows`."""
    return task * task_rows, min((task + 1) * task_rows, n_rows)


@inline_jit
def find_rows(ranges: RowRanges, task: int) -> tuple[int, int, int]:
    """The index of a task's range, and where the task's rows start and stop."""
    low, high = 0, ranges.n_ranges - 1
    while low < high:
        middle = (low + high + 1) >> 1
        has_begun = ranges.records[middle].first_task <= task
        low, high = (middle, high) if has_begun else (low, middle - 1)
    record = ranges.records[low]
    start, stop = task_bounds(record.size, task - record.first_task, record.task_rows)
    return low, record.start + start, record.start + stop


@device_function
def block_reduce(value: float, is_max: bool, scratch: Floats) -> float:
    """The sum or the maximum of the threads' values, taken in a fixed order.

    Every thread of the block must call this, as it has barriers, and every thread gets the result.
    """
    thread = cuda.threadIdx.x
    half = THREADS >> 1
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
def block_cumsum(value: float, size: int, scratch: Floats) -> float:
    """The sum of the values up to this thread's, for the first `size` threads.

    Every thread of the block must call this, as it has barriers.
    """
    at, gap = signed(cuda.threadIdx.x), 1
    total = value
    while gap < size:
        scratch[at] = total
        cuda.syncthreads()
        if cuda.threadIdx.x >= gap:
            total += scratch[at - gap]
        at ^= THREADS  # steps alternate between the halves, so one barrier each is enough
        gap *= 2
    cuda.syncthreads()
    return total
