"""SIMD vectors of fixed width for kernels, with prefetching and small arrays on the stack.

Everything here is generic LLVM IR, so one source serves AVX2, AVX-512 and NEON. Operators act lane
by lane and broadcast a scalar operand, so a formula written for scalars also works on vectors.

Use a mask right where it is computed. On a processor without mask registers, a mask that is chosen
by an `if` has to be packed and unpacked again, which is slow.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    overload,
    register_model,
    type_callable,
)

from slopewood._runtime.jit import INLINE_OPTIONS, inline_jit
from slopewood._runtime.kernel_cache import TARGET
from slopewood._runtime.numba_hooks import CHECKS_BOUNDS

Vector: TypeAlias = Any
# Compiled code is kept separately for each value of this, so it may depend on it.
HAS_WIDE_VECTORS = TARGET.has_wide_vectors
_INT32 = ir.IntType(32)
# For each mask of eight bits, the permutation that puts its clear lanes first.
_CLEAR_LANES_FIRST = bytes(
    i for bits in range(256) for i in sorted(range(8), key=lambda i: bits >> i & 1)
)


class VectorType(types.Type):
    """Numba's type for `width` lanes of one scalar type."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"{dtype}x{width}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        lane = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane, vector.width))


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define an operation by the LLVM IR that it emits."""
    return intrinsic(prefer_literal=True)(definition)


@primitive
def no_inline(_: Any) -> Any:
    """Keep the calling function from being inlined, so that its loop always compiles alike."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.function.attributes.discard("alwaysinline")  # inherited from an inlined caller
        builder.function.attributes.add("noinline")

    return types.void(), emit


def address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of `args[0]` at the flat index `args[1]`, whatever its dimensions."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [context.cast(builder, args[1], signature.args[1], types.intp)])


def _checked_address(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    """The address of `width` elements, with a bounds check if NUMBA_BOUNDSCHECK is set."""
    if CHECKS_BOUNDS:
        size = context.make_array(signature.args[0])(context, builder, args[0]).nitems
        first = context.cast(builder, args[1], signature.args[1], types.intp)
        for index in first, builder.add(first, first.type(width - 1)):
            cgutils.do_boundscheck(context, builder, index, size)
    return address(context, builder, signature, args)


def _broadcast(context: Any, builder: Any, value: Any, source: Any, target: VectorType) -> Any:
    if isinstance(source, VectorType):
        return value
    lane = context.cast(builder, value, source, target.dtype)
    first = builder.insert_element(context.get_value_type(target)(ir.Undefined), lane, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, target.width)(None))


def _shared_type(*operands: Any) -> VectorType | None:
    vectors = {operand for operand in operands if isinstance(operand, VectorType)}
    return vectors.pop() if len(vectors) == 1 else None


@primitive
def load(_: Any, array: Any, index: Any, width: Any) -> Any:
    """`width` elements of a contiguous array, from a flat index on."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = VectorType(array.dtype, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_value_type(vector).as_pointer()
        pointer = _checked_address(context, builder, signature, args, vector.width)
        return builder.load(builder.bitcast(pointer, kind), align=1)

    return vector(array, index, width), emit


@primitive
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector into a contiguous array, from a flat index on."""
    if vector.dtype != array.dtype:
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer = _checked_address(context, builder, signature, args, vector.width)
        builder.store(args[2], builder.bitcast(pointer, args[2].type.as_pointer()), align=1)

    return types.void(array, index, vector), emit


@primitive
def splat(_: Any, value: Any, width: Any) -> Any:
    """A vector with `value` in every lane."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    vector = VectorType(types.unliteral(value), width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(context, builder, args[0], value, vector)

    return vector(value, width), emit


@primitive
def vector(_: Any, values: Any) -> Any:
    """A vector from a tuple of numbers of one type."""
    kind = VectorType(types.unliteral(values[0]), len(values))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result = context.get_value_type(kind)(ir.Undefined)
        for i, value in enumerate(cgutils.unpack_tuple(builder, args[0], len(values))):
            result = builder.insert_element(result, value, _INT32(i))
        return result

    return kind(values), emit


def where(mask: Any, chosen: Any, other: Any) -> Any:
    """Lanes of `chosen` where the mask is set, and of `other` elsewhere.

    This also takes scalars, so formulas that use it run in Python and on a GPU too.
    """
    return chosen if mask else other


@overload(where, jit_options=INLINE_OPTIONS)
def _scalar_where(mask: Any, chosen: Any, other: Any) -> Any:
    return None if isinstance(mask, VectorType) else where


def _vector_where(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vector = signature.return_type
    sides = (_broadcast(context, builder, args[i], signature.args[i], vector) for i in (1, 2))
    return builder.select(args[0], *sides)


lower_builtin(where, VectorType, types.Any, types.Any)(_vector_where)
type_callable(where)(lambda context: lambda mask, chosen, other: _shared_type(chosen, other))


@primitive
def separate(_: Any, vector: Any, mask: Any) -> Any:
    """Split eight lanes by a mask.

    The first result begins with the lanes where the mask is clear, and the second with the others.
    """
    both = types.UniTuple(vector, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = context.insert_const_bytes(builder.module, _CLEAR_LANES_FIRST, "orders")
        orders = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
        bits, parts = builder.zext(builder.bitcast(args[1], ir.IntType(8)), _INT32), []
        for side_bits in bits, builder.xor(bits, _INT32(255)):
            order = builder.load(builder.gep(orders, [side_bits]), align=1)
            order, part = builder.zext(order, ir.VectorType(_INT32, 8)), args[0]
            for i in map(_INT32, range(8)):  # LLVM turns this loop into one permutation
                chosen = builder.extract_element(args[0], builder.extract_element(order, i))
                part = builder.insert_element(part, chosen, i)
            parts.append(part)
        return context.make_tuple(builder, both, parts)

    return both(vector, mask), emit


@primitive
def count(_: Any, mask: Any) -> Any:
    """How many lanes of a mask of up to 32 lanes are set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(mask.width))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.int64(mask), emit


@primitive
def lane_bits(_: Any, mask: Any) -> Any:
    """A mask of up to 32 lanes as an integer, with its first lane in the lowest bit."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.bitcast(args[0], ir.IntType(mask.width)), ir.IntType(64))

    return types.int64(mask), emit


@primitive
def trailing_zeros(_: Any, word: Any) -> Any:
    """The position of the lowest set bit in an integer that is not 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return word(word), emit


@primitive
def lane(_: Any, vector: Any, index: Any) -> Any:
    """One lane of a vector."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(*args)

    return vector.dtype(vector, index), emit


@primitive
def total(_: Any, vector: Any) -> Any:
    """The sum of float lanes, in their order."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = (builder.extract_element(args[0], _INT32(i)) for i in range(vector.width))
        return functools.reduce(builder.fadd, lanes)

    return vector.dtype(vector), emit


@primitive
def unzip(_: Any, vector: Any) -> Any:
    """The even lanes and the odd lanes."""
    width = vector.width // 2
    halves = types.UniTuple(VectorType(vector.dtype, width), 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        picks = (ir.VectorType(_INT32, width)(list(range(i, 2 * width, 2))) for i in (0, 1))
        parts = [builder.shuffle_vector(args[0], args[0], pick) for pick in picks]
        return context.make_tuple(builder, halves, parts)

    return halves(vector), emit


def _magic_number(width: int) -> Any:
    """Near 1.5 * 2**52, one step in a float64's bit pattern is one unit in its value."""
    return ir.VectorType(ir.DoubleType(), width)([1.5 * 2.0**52] * width)


@primitive
def to_int(_: Any, vector: Any) -> Any:
    """Round float64 lanes to the nearest int64. Their magnitude must be below 2**51."""
    integers = VectorType(types.int64, vector.width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, magic = context.get_value_type(integers), _magic_number(vector.width)
        shifted = builder.bitcast(builder.fadd(args[0], magic), kind)
        return builder.sub(shifted, builder.bitcast(magic, kind))

    return integers(vector), emit


@primitive
def to_float(_: Any, vector: Any) -> Any:
    """Convert int64 lanes of magnitude below 2**51 to float64, which AVX2 cannot do directly."""
    floats = VectorType(types.float64, vector.width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind, magic = context.get_value_type(floats), _magic_number(vector.width)
        shifted = builder.add(args[0], builder.bitcast(magic, args[0].type))
        return builder.fsub(builder.bitcast(shifted, kind), magic)

    return floats(vector), emit


@primitive
def reinterpret(_: Any, value: Any) -> Any:
    """The bits of a float64 as an int64, or the reverse."""
    result = types.int64 if value == types.float64 else types.float64

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(value), emit


def _compare(builder: Any, dtype: Any, symbol: str, left: Any, right: Any) -> Any:
    if isinstance(dtype, types.Float):
        return builder.fcmp_ordered(symbol, left, right)
    return (builder.icmp_signed if dtype.signed else builder.icmp_unsigned)(symbol, left, right)


def _define(operation: Any, emit: Callable[..., Any], gives_mask: bool = False) -> None:
    def result_type(left: Any, right: Any) -> VectorType | None:
        vector = _shared_type(left, right)
        return VectorType(types.boolean, vector.width) if vector and gives_mask else vector

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, VectorType))
        pairs = zip(args, signature.args, strict=True)
        return emit(
            builder, vector.dtype, *(_broadcast(context, builder, *p, vector) for p in pairs)
        )

    type_callable(operation)(lambda context: result_type)
    lower_builtin(operation, VectorType, VectorType)(lower)
    lower_builtin(operation, VectorType, types.Number)(lower)
    lower_builtin(operation, types.Number, VectorType)(lower)


def _define_arithmetic(name: str, on_integers: str, on_floats: str) -> None:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        instruction = on_floats if isinstance(dtype, types.Float) else on_integers
        return getattr(builder, instruction)(left, right)

    _define(getattr(operator, name), emit)
    _define(getattr(operator, "i" + name.rstrip("_")), emit)


def _define_comparison(operation: Any, symbol: str) -> None:
    _define(operation, lambda builder, dtype, a, b: _compare(builder, dtype, symbol, a, b), True)


def _define_choice(operation: Any, symbol: str) -> None:
    def emit(builder: Any, dtype: Any, left: Any, right: Any) -> Any:
        # As in Python, a NaN on the left stays and a NaN on the right loses.
        return builder.select(_compare(builder, dtype, symbol, right, left), right, left)

    _define(operation, emit)


_define_arithmetic("add", "add", "fadd")
_define_arithmetic("sub", "sub", "fsub")
_define_arithmetic("mul", "mul", "fmul")
_define_arithmetic("truediv", "", "fdiv")
_define_arithmetic("and_", "and_", "")
_define_arithmetic("or_", "or_", "")
_define_arithmetic("lshift", "shl", "")
_define_arithmetic("rshift", "ashr", "")
_define_comparison(operator.lt, "<")
_define_comparison(operator.le, "<=")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ne, "!=")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.gt, ">")
_define_choice(max, ">")
_define_choice(min, "<")


def _prefetcher(for_writing: bool) -> Callable[..., Any]:
    def define(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            pointer = builder.bitcast(address(context, builder, signature, args), cgutils.voidptr_t)
            kind = ir.FunctionType(ir.VoidType(), [pointer.type, _INT32, _INT32, _INT32])
            function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
            builder.call(function, [pointer, _INT32(int(for_writing)), _INT32(3), _INT32(1)])

        return types.void(array, index), emit

    return primitive(define)


# Both start to fetch the cache line at a flat index, which may lie outside the array. The second
# also invalidates other cores' copies of the line, which a store would otherwise wait for.
prefetch, prefetch_for_write = _prefetcher(False), _prefetcher(True)


@primitive
def load_alone(_: Any, array: Any, index: Any) -> Any:
    """Load an element's bits in a way that LLVM neither removes nor vectorises.

    LLVM would vectorise a loop of look-ups with gather instructions, which are slower.
    """
    bits = ir.IntType(array.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _checked_address(context, builder, signature, args, 1)
        pointer = builder.bitcast(pointer, bits.as_pointer())
        return builder.load_atomic(pointer, "monotonic", bits.width // 8, typ=bits)

    return types.Integer.from_bitwidth(bits.width)(array, index), emit


@inline_jit
def fetch(array: Any, start: int, stop: int) -> None:
    """Load a range into the cache. The processor would drop a long run of prefetches."""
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
