"""For kernels: moving memory into the cache ahead of its use, and small arrays on the stack."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from slopewood.jit import rule
from slopewood.simd import address, checked_address, primitive


def _prefetcher(for_writing: bool) -> Callable[..., Any]:
    def define(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pointer = builder.bitcast(address(context, builder, signature, args), cgutils.voidptr_t)
            word = ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
            function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
            builder.call(function, [pointer, word(int(for_writing)), word(3), word(1)])

        return types.void(array, index), emit

    return primitive(define)


# Both start to fetch the cache line at a flat index, which may lie outside the array. `claim` also
# takes it from the other cores that have read it, which a store would otherwise wait for.
prefetch, claim = _prefetcher(False), _prefetcher(True)


@primitive
def load_alone(_: Any, array: Any, index: Any) -> Any:
    """An element's bits, by a load that is never dropped, and keeps its loop out of vectors.

    LLVM would vectorise a loop of look-ups with gather instructions, which are slower.
    """
    bits = ir.IntType(array.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = checked_address(context, builder, signature, args, 1)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        return builder.load_atomic(pointer, "monotonic", bits.width // 8, typ=bits)

    return types.Integer.from_bitwidth(bits.width)(array, index), emit


@rule
def fetch(array: Any, start: int, stop: int) -> None:
    """Bring a range into the cache. The processor would drop a long run of prefetches."""
    for index in range(start, min(stop, len(array)), 64 // array.itemsize):
        load_alone(array, index)


@primitive
def local_ints(_: Any, size: Any) -> Any:
    """A small array on the stack, which must not outlive the function that makes it."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    kind = types.Array(types.int64, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, long = context.make_array(kind)(context, builder), ir.IntType(64)
        data = cgutils.alloca_once(builder, long, size.literal_value)
        layout = {"shape": [long(size.literal_value)], "strides": [long(8)], "itemsize": long(8)}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()

    return kind(size), emit
