"""Thread scheduling: a pool of threads, and a parallel for-loop that never leaves compiled code.

The calling kernel posts a job on a task queue: the address of a task function, the address of its
arguments, and a range of task numbers for each thread. Each thread runs its range first, which
keeps data in one core's cache, and then steals tasks from the others. The caller is thread 0. It
waits only for tasks that have begun, so a worker that is asleep or never started costs nothing.

A pool lives for one fit or one prediction. No thread or lock outlives that call, so forked
children and concurrent callers share nothing.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, Self, TypeVar

import joblib
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from slopewood._runtime.jit import internal_jit, kernel, signed, specialise
from slopewood._runtime.numba_hooks import CHECKS_BOUNDS, emit_call
from slopewood._runtime.simd import address, primitive

TaskQueue = NDArray[np.int64]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Words that different threads write are kept a pair of cache lines apart, against false sharing.
LINE = 16
# Indices into a task queue.
N_THREADS, _YIELD, _CLOSED = 0, 1, 2
_FUNCTION, _ARGUMENTS, _UNFINISHED = LINE, LINE + 1, 2 * LINE
_RANGES = 3 * LINE  # from here on, each thread has a word that holds stop << 32 | next task

_SPINS_BEFORE_YIELD = 2000  # after these, an idle thread offers its core to others at each spin
_SPINS_BEFORE_SLEEP = 6000  # about a millisecond; after these, a worker sleeps in Python
_SLEEP_SECONDS = 2e-4

_INT64 = ir.IntType(64)
_VOID_FUNCTION = ir.FunctionType(ir.VoidType(), [])
_TASK_FUNCTION = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _INT64])


@primitive
def _atomic_load(_: Any, queue: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address(context, builder, signature, args), "acquire", 8)

    return types.int64(queue, index), emit


def _atomic(operation: str) -> Callable[..., Any]:
    def define(_: Any, queue: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = address(context, builder, signature, args)
            return builder.atomic_rmw(operation, pointer, args[2], "acq_rel")

        return types.int64(queue, index, types.int64), emit

    return primitive(define)


_atomic_add, _atomic_swap = _atomic("add"), _atomic("xchg")


@primitive
def call_address(_: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at an address with three integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TASK_FUNCTION.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@internal_jit
def _run_tasks(queue: TaskQueue, thread: int) -> bool:
    """Run every task that no thread has claimed yet, and return whether there was one."""
    n_threads, n_done = queue[N_THREADS], 0
    for owner in range(thread, thread + n_threads):
        at = _RANGES + LINE * (owner if owner < n_threads else owner - n_threads)
        # Tasks are stolen from the end of a range, so that the same few change cores in each job.
        claim = 1 if owner == thread else -(1 << 32)
        word = _atomic_load(queue, at)
        while word & 0xFFFFFFFF < word >> 32:
            word = _atomic_add(queue, at, claim)
            first, stop = word & 0xFFFFFFFF, word >> 32
            if first < stop:
                task = first if claim > 0 else stop - 1
                # A job cannot end while this thread holds a task, so both addresses are its job's.
                call_address(queue[_FUNCTION], queue[_ARGUMENTS], task, thread)
                n_done += 1
                word += claim
    if n_done:
        _atomic_add(queue, _UNFINISHED, -n_done)
    return n_done > 0


@internal_jit
def _run_job(queue: TaskQueue, n_tasks: int, function: int, arguments: int) -> None:
    """Post a job, work on it, and wait until all of its tasks are done."""
    n_threads = queue[N_THREADS]
    if n_threads == 1 or n_tasks == 1:
        for task in range(n_tasks):
            call_address(function, arguments, task, 0)
        return
    queue[_FUNCTION] = function
    queue[_ARGUMENTS] = arguments
    _atomic_swap(queue, _UNFINISHED, n_tasks)
    for thread in range(n_threads):
        start, stop = n_tasks * thread // n_threads, n_tasks * (thread + 1) // n_threads
        _atomic_swap(queue, _RANGES + LINE * thread, stop << 32 | start)
    _run_tasks(queue, signed(0))
    spins = 0
    while _atomic_load(queue, _UNFINISHED):
        spins += 1
        if spins > _SPINS_BEFORE_YIELD:
            call_address(queue[_YIELD], 0, 0, 0)


@kernel
def _worker_loop(queue: TaskQueue, thread: int) -> None:
    """Run tasks until the pool closes, or until there has been no work for a while."""
    spins = 0
    while spins < _SPINS_BEFORE_SLEEP and not _atomic_load(queue, _CLOSED):
        spins = 0 if _run_tasks(queue, thread) else spins + 1
        if spins > _SPINS_BEFORE_YIELD:
            call_address(queue[_YIELD], 0, 0, 0)


def _compiled(function: Any, argument_types: tuple[Any, ...]) -> Any:
    function.compile(argument_types)
    return function.overloads[argument_types]


def _emit_task_call(context: Any, builder: Any, compiled: Any, args: list[Any]) -> None:
    has_raised = emit_call(context, builder, compiled, args)
    if CHECKS_BOUNDS:  # a task has no caller to raise an error to, so it ends the process
        with builder.if_then(has_raised):
            cgutils.printf(builder, f"index out of bounds in {compiled.fndesc.qualname}\n")
            builder.call(builder.module.declare_intrinsic("llvm.trap", (), _VOID_FUNCTION), [])


def parallel_for(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, thread, *args)` into `run(queue, n_tasks, args)`, for use in kernels.

    `thread` is the number of the running thread, which selects its scratch space. A task must not
    raise an error.
    """
    task = internal_jit(task)

    def define(_: Any, queue: Any, n_tasks: Any, arguments: Any) -> Any:
        plain = tuple(types.unliteral(kind) for kind in arguments)
        body = _compiled(task, (types.int64, types.int64, *plain))
        runner = _compiled(_run_job, (queue, types.int64, types.int64, types.int64))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            packed = cgutils.alloca_once_value(builder, args[2])
            name = builder.module.get_unique_name("task")
            entry = ir.Function(builder.module, _TASK_FUNCTION, name)
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            values = inner.load(inner.inttoptr(entry.args[0], packed.type))
            unpacked = cgutils.unpack_tuple(inner, values, len(plain))
            _emit_task_call(context, inner, body, [*entry.args[1:], *unpacked])
            inner.ret_void()
            pointers = [builder.ptrtoint(pointer, _INT64) for pointer in (entry, packed)]
            _emit_task_call(context, builder, runner, [args[0], args[1], *pointers])

        return types.void(queue, types.int64, arguments), emit

    return primitive(define)


_parallel_task: Any = None  # `specialise` binds this in each copy of `_launch`


def _launch(queue: TaskQueue, n_tasks: int, *args: Any) -> None:
    _parallel_task(queue, n_tasks, args)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, thread, *args)` into the kernel `run(queue, n_tasks, *args)`."""
    name = f"{task.__module__}.{task.__qualname__}"
    return kernel(specialise(_launch, name, task, _parallel_task=parallel_for(task)))


@cache
def _usable_cores() -> int:
    """The number of cores that CPU affinity and a container's quota allow."""
    return int(joblib.cpu_count())


@cache
def _openmp() -> Any:
    """The loaded OpenMP runtimes, such as scikit-learn's, on which threadpoolctl sets its limit."""
    return ThreadpoolController().select(user_api="openmp")


def count_threads(n_jobs: int | None) -> int:
    """The number of threads for `n_jobs`. A negative value counts back, as in scikit-learn."""
    cores = _usable_cores()
    if n_jobs is None:
        # threadpoolctl limits every runtime, whereas another library may limit only its own.
        cores = min(cores, max((lib["num_threads"] for lib in _openmp().info()), default=cores))
        # joblib's and Dask's workers state their share of the machine in this variable.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(cores, int(share) or cores) if share.isdecimal() else cores
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _new_task_queue(n_threads: int) -> TaskQueue:
    queue = np.zeros(_RANGES + LINE * n_threads, np.int64)
    queue[N_THREADS], queue[_YIELD] = n_threads, _yield_address()
    return queue


# Nothing writes to the queue of a single thread, so all callers can share this one.
SERIAL_QUEUE = _new_task_queue(1)


class ThreadPool:
    """Within a `with` block, `size - 1` workers help with the jobs that kernels post on `queue`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.queue = _new_task_queue(size)
        self._workers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        try:
            for thread in range(1, self.size):
                worker = threading.Thread(target=self._work, args=(thread,), daemon=True)
                worker.start()
                self._workers.append(worker)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """Stop the workers. After this, the thread that posts a job runs all of its tasks."""
        self.queue[_CLOSED] = 1
        for worker in self._workers:
            worker.join()

    def _work(self, thread: int) -> None:
        _worker_loop(self.queue, thread)
        while not self.queue[_CLOSED]:
            time.sleep(_SLEEP_SECONDS)
            _worker_loop(self.queue, thread)


def map_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], n_threads: int
) -> list[_Result]:
    """Map a Python function in parallel. It should spend its time outside the GIL."""
    if n_threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))
