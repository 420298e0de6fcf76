"""Share a kernel's tasks among threads without leaving compiled code.

The caller posts a job on a *board*: the address of a task function, the address of its arguments
and a range of task numbers for each member of the team. Members take their own range first, which
keeps data in one core's cache, and then help the others. The caller works too and waits only for
tasks that have begun, so a helper that is asleep or never started costs nothing.

A team of threads that lives for one fit or one prediction.

No thread or lock outlives a call, so forked children and concurrent callers share nothing.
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

from slopewood._runtime.jit import CHECKS_BOUNDS, internal_jit, kernel, signed, specialise
from slopewood._runtime.simd import address, primitive

TaskQueue = NDArray[np.int64]

LINE = 16  # words between two that different threads write: a pair of cache lines
N_MEMBERS, YIELD, CLOSED = 0, 1, 2
_FUNCTION, _ARGUMENTS, _UNFINISHED = LINE, LINE + 1, 2 * LINE
RANGES = 3 * LINE  # a word for each member: stop << 32 | next task
_EAGER_SPINS = 2000  # then each idle turn offers the core to another thread
_PATIENT_SPINS = 6000  # about a millisecond; then a helper goes back to Python and naps

_LONG = ir.IntType(64)
_NOTHING = ir.FunctionType(ir.VoidType(), [])
_TASK = ir.FunctionType(ir.VoidType(), [_LONG, _LONG, _LONG])


@primitive
def _read(_: Any, queue: Any, index: Any) -> Any:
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


_add, _swap = _atomic("add"), _atomic("xchg")


@primitive
def call(_: Any, function: Any, arguments: Any, task: Any, member: Any) -> Any:
    """Call the C function at an address with three integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TASK.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@internal_jit
def _work(queue: TaskQueue, member: int) -> bool:
    """Run every task that is still unclaimed; say whether there was one."""
    n_members, n_done = queue[N_MEMBERS], 0
    for turn in range(member, member + n_members):
        at = RANGES + LINE * (turn if turn < n_members else turn - n_members)
        # Others' tasks are taken from the end, so that the same few move each time.
        move = 1 if turn == member else -(1 << 32)
        word = _read(queue, at)
        while word & 0xFFFFFFFF < word >> 32:
            word = _add(queue, at, move)
            first, stop = word & 0xFFFFFFFF, word >> 32
            if first < stop:
                # The job cannot end while we hold a task, so these two words are its own.
                call(queue[_FUNCTION], queue[_ARGUMENTS], first if move > 0 else stop - 1, member)
                n_done += 1
                word += move
    if n_done:
        _add(queue, _UNFINISHED, -n_done)
    return n_done > 0


@internal_jit
def _run(queue: TaskQueue, n_tasks: int, function: int, arguments: int) -> None:
    n_members = queue[N_MEMBERS]
    if n_members == 1 or n_tasks == 1:
        for task in range(n_tasks):
            call(function, arguments, task, 0)
        return
    queue[_FUNCTION] = function
    queue[_ARGUMENTS] = arguments
    _swap(queue, _UNFINISHED, n_tasks)
    for member in range(n_members):
        start, stop = n_tasks * member // n_members, n_tasks * (member + 1) // n_members
        _swap(queue, RANGES + LINE * member, stop << 32 | start)
    _work(queue, signed(0))
    spins = 0
    while _read(queue, _UNFINISHED):
        spins += 1
        if spins > _EAGER_SPINS:
            call(queue[YIELD], 0, 0, 0)


@kernel
def worker_loop(queue: TaskQueue, member: int) -> None:
    """A helper's loop. It returns when the team closes or has had no work for a while."""
    spins = 0
    while spins < _PATIENT_SPINS and not _read(queue, CLOSED):
        spins = 0 if _work(queue, member) else spins + 1
        if spins > _EAGER_SPINS:
            call(queue[YIELD], 0, 0, 0)


def _compiled(function: Any, argument_types: tuple[Any, ...]) -> Any:
    function.compile(argument_types)
    return function.overloads[argument_types]


def _emit_call(context: Any, builder: Any, compiled: Any, args: list[Any]) -> None:
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(
        builder, compiled.fndesc, compiled.signature, args
    )
    if CHECKS_BOUNDS:  # a task has no caller to raise to
        with builder.if_then(status.is_error):
            cgutils.printf(builder, f"index out of bounds in {compiled.fndesc.qualname}\n")
            builder.call(builder.module.declare_intrinsic("llvm.trap", (), _NOTHING), [])


def parallel_for(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, member, *args)` into `run(board, n_tasks, args)`, for use in kernels.

    `member` numbers the thread, for scratch space. A task must not raise.
    """
    task = internal_jit(task)

    def define(_: Any, queue: Any, n_tasks: Any, arguments: Any) -> Any:
        plain = tuple(types.unliteral(kind) for kind in arguments)
        body = _compiled(task, (types.int64, types.int64, *plain))
        runner = _compiled(_run, (queue, types.int64, types.int64, types.int64))

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            packed = cgutils.alloca_once_value(builder, args[2])
            entry = ir.Function(builder.module, _TASK, builder.module.get_unique_name("task"))
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            values = inner.load(inner.inttoptr(entry.args[0], packed.type))
            unpacked = cgutils.unpack_tuple(inner, values, len(plain))
            _emit_call(context, inner, body, [*entry.args[1:], *unpacked])
            inner.ret_void()
            pointers = [builder.ptrtoint(pointer, _LONG) for pointer in (entry, packed)]
            _emit_call(context, builder, runner, [args[0], args[1], *pointers])

        return types.void(queue, types.int64, arguments), emit

    return primitive(define)


_spread_task: Any = None  # bound anew in each copy of `_launch`


def _launch(queue: TaskQueue, n_tasks: int, *args: Any) -> None:
    _spread_task(queue, n_tasks, args)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, member, *args)` into the kernel `run(board, n_tasks, *args)`."""
    name = f"{task.__module__}.{task.__qualname__}"
    return kernel(specialise(_launch, name, task, _spread_task=parallel_for(task)))


Item = TypeVar("Item")
Result = TypeVar("Result")

_NAP_SECONDS = 2e-4


@cache
def _usable_cores() -> int:
    """Cores that affinity and a container's quota allow."""
    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None) -> int:
    """Threads for `n_jobs`, which may count back from all cores as in scikit-learn."""
    cores = _usable_cores()
    if n_jobs is None:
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


def new_task_queue(n_members: int) -> TaskQueue:
    """An empty board. Nothing writes to one that has a single member."""
    queue = np.zeros(RANGES + LINE * n_members, np.int64)
    queue[N_MEMBERS], queue[YIELD] = n_members, _yield_address()
    return queue


SERIAL_QUEUE = new_task_queue(1)


class ThreadPool:
    """Within a `with` block, helpers take tasks that kernels post on `board`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.queue = new_task_queue(size)
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        try:
            for member in range(1, self.size):
                helper = threading.Thread(target=self._help, args=(member,), daemon=True)
                helper.start()
                self._helpers.append(helper)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """End the helpers. Whoever posts tasks after this does them all."""
        self.queue[CLOSED] = 1
        for helper in self._helpers:
            helper.join()

    def _help(self, member: int) -> None:
        worker_loop(self.queue, member)
        while not self.queue[CLOSED]:
            time.sleep(_NAP_SECONDS)
            worker_loop(self.queue, member)


def map_threads(
    function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Map Python code that spends its time outside the GIL."""
    if n_threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))
