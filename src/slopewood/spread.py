"""Share a kernel's tasks among threads without leaving compiled code.

The caller posts a job on a *board*: the address of a task function, the address of its arguments
and a range of task numbers for each member of the team. Members take their own range first, which
keeps data in one core's cache, and then help the others. The caller works too and waits only for
tasks that have begun, so a helper that is asleep or never started costs nothing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray

from slopewood.jit import CHECKS_BOUNDS, kernel, signed, specialise, step
from slopewood.simd import address, primitive

Board = NDArray[np.int64]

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
def _read(_: Any, board: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(address(context, builder, signature, args), "acquire", 8)

    return types.int64(board, index), emit


def _atomic(operation: str) -> Callable[..., Any]:
    def define(_: Any, board: Any, index: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            pointer = address(context, builder, signature, args)
            return builder.atomic_rmw(operation, pointer, args[2], "acq_rel")

        return types.int64(board, index, types.int64), emit

    return primitive(define)


_add, _swap = _atomic("add"), _atomic("xchg")


@primitive
def call(_: Any, function: Any, arguments: Any, task: Any, member: Any) -> Any:
    """Call the C function at an address with three integers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _TASK.as_pointer()), args[1:])

    return types.void(*[types.int64] * 4), emit


@step
def _work(board: Board, member: int) -> bool:
    """Run every task that is still unclaimed; say whether there was one."""
    n_members, n_done = board[N_MEMBERS], 0
    for turn in range(member, member + n_members):
        at = RANGES + LINE * (turn if turn < n_members else turn - n_members)
        # Others' tasks are taken from the end, so that the same few move each time.
        move = 1 if turn == member else -(1 << 32)
        word = _read(board, at)
        while word & 0xFFFFFFFF < word >> 32:
            word = _add(board, at, move)
            first, stop = word & 0xFFFFFFFF, word >> 32
            if first < stop:
                # The job cannot end while we hold a task, so these two words are its own.
                call(board[_FUNCTION], board[_ARGUMENTS], first if move > 0 else stop - 1, member)
                n_done += 1
                word += move
    if n_done:
        _add(board, _UNFINISHED, -n_done)
    return n_done > 0


@step
def _run(board: Board, n_tasks: int, function: int, arguments: int) -> None:
    n_members = board[N_MEMBERS]
    if n_members == 1 or n_tasks == 1:
        for task in range(n_tasks):
            call(function, arguments, task, 0)
        return
    board[_FUNCTION] = function
    board[_ARGUMENTS] = arguments
    _swap(board, _UNFINISHED, n_tasks)
    for member in range(n_members):
        start, stop = n_tasks * member // n_members, n_tasks * (member + 1) // n_members
        _swap(board, RANGES + LINE * member, stop << 32 | start)
    _work(board, signed(0))
    spins = 0
    while _read(board, _UNFINISHED):
        spins += 1
        if spins > _EAGER_SPINS:
            call(board[YIELD], 0, 0, 0)


@kernel
def serve(board: Board, member: int) -> None:
    """A helper's loop. It returns when the team closes or has had no work for a while."""
    spins = 0
    while spins < _PATIENT_SPINS and not _read(board, CLOSED):
        spins = 0 if _work(board, member) else spins + 1
        if spins > _EAGER_SPINS:
            call(board[YIELD], 0, 0, 0)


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


def spread(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, member, *args)` into `run(board, n_tasks, args)`, for use in kernels.

    `member` numbers the thread, for scratch space. A task must not raise.
    """
    task = step(task)

    def define(_: Any, board: Any, n_tasks: Any, arguments: Any) -> Any:
        plain = tuple(types.unliteral(kind) for kind in arguments)
        body = _compiled(task, (types.int64, types.int64, *plain))
        runner = _compiled(_run, (board, types.int64, types.int64, types.int64))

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

        return types.void(board, types.int64, arguments), emit

    return primitive(define)


_spread_task: Any = None  # bound anew in each copy of `_launch`


def _launch(board: Board, n_tasks: int, *args: Any) -> None:
    _spread_task(board, n_tasks, args)


def parallel(task: Callable[..., None]) -> Callable[..., None]:
    """Turn `task(index, member, *args)` into the kernel `run(board, n_tasks, *args)`."""
    name = f"{task.__module__}.{task.__qualname__}"
    return kernel(specialise(_launch, name, task, _spread_task=spread(task)))
