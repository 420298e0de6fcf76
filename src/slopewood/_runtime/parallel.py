"""Thread scheduling: a pool of threads, and a parallel for-loop that never leaves compiled code.

The calling kernel posts a job on a task queue: the address of a task function, the address of its
arguments, and a range of task numbers for each thread. Each thread runs its range first, which
keeps data in one core's cache, and then steals tasks from the others. The caller is thread 0. It
waits only for tasks that have begun, so a worker that is asleep or never started costs nothing.

An idle worker polls only its own range. After about a millisecond it blocks on a lock, which the
next job releases. Those are CPython's portable locks, which do not need the GIL.

A pool lives for one fit or one prediction. No thread or lock outlives that call, so forked
children and concurrent callers share nothing.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Self, TypeVar

import joblib
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from slopewood._runtime.jit import inline_jit, internal_jit, kernel, signed, specialise
from slopewood._runtime.numba_hooks import CHECKS_BOUNDS, TRIPLE, emit_call
from slopewood._runtime.simd import address, primitive

TaskQueue = NDArray[np.int64]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# Words that different threads write are kept a pair of cache lines apart, against false sharing.
LINE = 16
# Indices into a task queue. `N_THREADS` is the pool's size, by which scratch space is allocated,
# and `N_ACTIVE` is how many of those threads take part in jobs now.
N_THREADS, N_ACTIVE, _CLOSED, _YIELD, _ACQUIRE, _RELEASE = range(6)
RUNNER = 6  # if set, a C function that runs each job in place of the threads, for benchmarks
_FUNCTION, _ARGUMENTS, _N_RANGES, _UNFINISHED = LINE, LINE + 1, LINE + 2, 2 * LINE
# From here on, each thread has two lines. The first holds its range, as stop << 32 | next task.
_RANGE, _IS_ASLEEP, _LOCK, _STRIDE = 3 * LINE, 4 * LINE, 4 * LINE + 1, 2 * LINE

_SPINS_BEFORE_YIELD = 1000  # after these, an idle thread offers its core to others at each spin
_SPINS_BEFORE_SLEEP = 4000

_INT64 = ir.IntType(64)
_VOID_FUNCTION = ir.FunctionType(ir.VoidType(), [])
_TASK_FUNCTION = ir.FunctionType(ir.VoidType(), [_INT64, _INT64, _INT64])


@primitive
def _atomic_load(_: Any, queue: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address(context, builder, signature, args), "seq_cst", 8)

    return types.int64(queue, index), emit


def _atomic(operation: str) -> Callable[..., Any]:
    def define(_: Any, queue: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = address(context, builder, signature, args)
            return builder.atomic_rmw(operation, pointer, args[2], "seq_cst")

        return types.int64(queue, index, types.int64), emit

    return primitive(define)


_atomic_add, _atomic_swap = _atomic("add"), _atomic("xchg")


@primitive
def _atomic_store(_: Any, queue: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store_atomic(args[2], address(context, builder, signature, args), "release", 8)

    return types.void(queue, index, types.int64), emit


@primitive
def _pause(_: Any) -> Any:
    """Tell an x86 processor that this is a spin loop, so that it spares the core's other thread."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if TRIPLE.startswith("x86_64"):
            pause = builder.module.declare_intrinsic("llvm.x86.sse2.pause", (), _VOID_FUNCTION)
            builder.call(pause, [])

    return types.void(), emit


@primitive
def call_address(_: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at an address with three integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TASK_FUNCTION.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@inline_jit
def _has_tasks(word: int) -> bool:
    return word & 0xFFFFFFFF < word >> 32


@inline_jit
def _spin(queue: TaskQueue, n_spins: int) -> None:
    _pause()
    if n_spins > _SPINS_BEFORE_YIELD:
        call_address(queue[_YIELD], 0, 0, 0)


@internal_jit
def _run_tasks(queue: TaskQueue, thread: int) -> None:
    """Run every task that no thread has claimed yet."""
    n_ranges = max(queue[_N_RANGES], thread + 1)
    for owner in range(thread, thread + n_ranges):
        at, n_done = _RANGE + _STRIDE * (owner if owner < n_ranges else owner - n_ranges), 0
        # Tasks are stolen from the end of a range, so that the same few change cores in each job.
        claim = 1 if owner == thread else -(1 << 32)
        word = _atomic_load(queue, at)
        while _has_tasks(word):
            word = _atomic_add(queue, at, claim)
            if _has_tasks(word):
                task = word & 0xFFFFFFFF if claim > 0 else (word >> 32) - 1
                # A job cannot end while this thread holds a task, so both addresses are its job's.
                call_address(queue[_FUNCTION], queue[_ARGUMENTS], task, thread)
                n_done += 1
                word += claim
        if n_done and _atomic_add(queue, _UNFINISHED, -n_done) == n_done:
            return


@internal_jit
def _wake(queue: TaskQueue, n_threads: int) -> None:
    for at in range(_STRIDE, _STRIDE * n_threads, _STRIDE):
        if _atomic_load(queue, _IS_ASLEEP + at) and _atomic_swap(queue, _IS_ASLEEP + at, 0):
            call_address(queue[_RELEASE], queue[_LOCK + at], 0, 0)


@internal_jit
def _run_job(queue: TaskQueue, n_tasks: int, function: int, arguments: int) -> None:
    """Post a job, work on it, and wait until all of its tasks are done."""
    n_threads = min(_atomic_load(queue, N_ACTIVE), n_tasks)
    if queue[RUNNER]:
        call_address(queue[RUNNER], function, arguments, n_tasks)
        return
    if n_threads <= 1:
        for task in range(n_tasks):
            call_address(function, arguments, task, 0)
        return
    queue[_FUNCTION], queue[_ARGUMENTS], queue[_N_RANGES] = function, arguments, n_threads
    _atomic_store(queue, _UNFINISHED, n_tasks)
    for thread in range(n_threads):
        start, stop = n_tasks * thread // n_threads, n_tasks * (thread + 1) // n_threads
        _atomic_store(queue, _RANGE + _STRIDE * thread, stop << 32 | start)
    _wake(queue, n_threads)  # one that falls asleep just now only misses this job
    _run_tasks(queue, signed(0))
    n_spins = 0
    while _atomic_load(queue, _UNFINISHED):
        n_spins += 1
        _spin(queue, n_spins)


@kernel
def _work(queue: TaskQueue, thread: int) -> None:
    """Run tasks until the pool closes."""
    at, n_spins = _STRIDE * thread, 0
    while not _atomic_load(queue, _CLOSED):
        n_spins += 1
        if _has_tasks(_atomic_load(queue, _RANGE + at)):
            _run_tasks(queue, thread)
            n_spins = 0
        elif n_spins < _SPINS_BEFORE_SLEEP:
            _spin(queue, n_spins)
        else:
            _atomic_swap(queue, _IS_ASLEEP + at, 1)
            if not _atomic_load(queue, _CLOSED):  # the last call of `_wake` may have missed this
                call_address(queue[_ACQUIRE], queue[_LOCK + at], 1, 0)
            n_spins = 0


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
def _usable_cores(only_physical: bool) -> int:
    """The number of cores that CPU affinity and a container's quota allow."""
    return int(joblib.cpu_count(only_physical_cores=only_physical))


@cache
def _openmp() -> Any:
    """The loaded OpenMP runtimes, such as scikit-learn's, on which threadpoolctl sets its limit."""
    return ThreadpoolController().select(user_api="openmp")


def count_threads(n_jobs: int | None) -> int:
    """The number of threads for `n_jobs`. A negative value counts back, as in scikit-learn."""
    cores = _usable_cores(n_jobs is None)  # two threads on one core share its L1 cache
    if n_jobs is None:
        # threadpoolctl limits every runtime, whereas another library may limit only its own.
        cores = min(cores, max((lib["num_threads"] for lib in _openmp().info()), default=cores))
        # joblib's and Dask's workers state their share of the machine in this variable.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(cores, int(share) or cores) if share.isdecimal() else cores
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


if sys.platform == "win32":
    _YIELD_ADDRESS = _address_of(ctypes.windll.kernel32.SwitchToThread)
else:
    _YIELD_ADDRESS = _address_of(ctypes.CDLL(None).sched_yield)
_API = ctypes.pythonapi
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThread_allocate_lock", _API))
_free_lock = ctypes.PYFUNCTYPE(None, ctypes.c_int64)(("PyThread_free_lock", _API))
_acquire = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int)(("PyThread_acquire_lock", _API))
_ADDRESSES = _YIELD_ADDRESS, _address_of(_acquire), _address_of(_API.PyThread_release_lock)


class ThreadPool:
    """Within a `with` block, workers help with the jobs that kernels post on `queue`.

    All `size` threads take part, the caller included, unless `n_active` is given.
    """

    def __init__(self, size: int, n_active: int | None = None) -> None:
        self.size = size
        self.queue = np.zeros(_RANGE + _STRIDE * size, np.int64)
        self.queue[:RUNNER] = size, n_active or size, 0, *_ADDRESSES
        self._workers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        try:
            self.activate(int(self.queue[N_ACTIVE]))
        except BaseException:
            self.__exit__()
            raise
        return self

    def activate(self, n_threads: int) -> None:
        """Give later jobs to this many threads. Another thread may call this during a fit."""
        for thread in range(len(self._workers) + 1, n_threads):
            self.queue[_LOCK + _STRIDE * thread] = lock = _new_lock()
            _acquire(lock, 1)
            worker = threading.Thread(target=_work, args=(self.queue, thread), daemon=True)
            worker.start()
            self._workers.append(worker)
        self.queue[N_ACTIVE] = n_threads

    def __exit__(self, *_: object) -> None:
        self.queue[N_ACTIVE] = 1
        if self._workers:
            _close(self.queue)
        for thread, worker in enumerate(self._workers, 1):
            worker.join()
            _free_lock(int(self.queue[_LOCK + _STRIDE * thread]))


@kernel
def _close(queue: TaskQueue) -> None:
    _atomic_swap(queue, _CLOSED, 1)
    _wake(queue, queue[N_THREADS])


SERIAL_QUEUE = ThreadPool(1).queue  # nothing writes to it, so all callers can share it


_python_tasks: dict[int, Callable[[int], None]] = {}  # those of the running jobs, by their ids
_TASK_TYPE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)
_run_python_task = _TASK_TYPE(lambda job, task, _: _python_tasks[job](task))  # it takes the GIL
_PYTHON_TASK_ADDRESS = _address_of(_run_python_task)


@kernel
def _post(queue: TaskQueue, n_tasks: int, function: int, arguments: int) -> None:
    _run_job(queue, n_tasks, function, arguments)


def map_tasks(
    queue: TaskQueue, function: Callable[[_Item], _Result], items: Sequence[_Item]
) -> list[_Result]:
    """Map a Python function on a pool's threads. As in a loop, the earliest error is raised.

    The function should spend its time outside the GIL, and must not post jobs on the same queue.
    """
    if queue[N_ACTIVE] == 1 or len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, _Result] = {}
    errors: dict[int, BaseException] = {}

    def run(task: int) -> None:
        try:
            if all(isinstance(e, Exception) and task < at for at, e in errors.copy().items()):
                results[task] = function(items[task])
        except BaseException as error:
            errors[task] = error

    _python_tasks[id(run)] = run
    try:
        _post(queue, len(items), _PYTHON_TASK_ADDRESS, id(run))
    finally:
        del _python_tasks[id(run)]
    if len(results) < len(items):
        # ctypes swallows a Ctrl-C that comes just as a task starts.
        raise errors[min(errors)] if errors else KeyboardInterrupt
    return [results[task] for task in range(len(items))]


def map_threads(
    function: Callable[[_Item], _Result], items: Sequence[_Item], n_threads: int
) -> list[_Result]:
    """Like `map_tasks`, on threads that are started for this call."""
    with ThreadPool(max(min(n_threads, len(items)), 1)) as thread_pool:
        return map_tasks(thread_pool.queue, function, items)
