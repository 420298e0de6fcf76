"""Fast prediction for a single row, without building a table for it.

`RowPredictor` computes an encoded row's derived features and walks all trees in one compiled call.
So that no model needs a kernel of its own, its derived features are recorded as a list of
instructions, which that call interprets.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, cast

import numba
import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, kernel, signed, unsigned
from slopewood._runtime.simd import local_ints
from slopewood.model.model import Model
from slopewood.model.preprocessing import (
    Symbol,
    Transform,
    Value,
)
from slopewood.model.schema import (
    KEY_BITS,
    MAX_LOOKUP_SOURCES,
    DerivedFeature,
    Schema,
)
from slopewood.model.text import Substrings
from slopewood.predict.lockstep import WALKERS, LockstepTrees, compile_steps, descend, output_at
from slopewood.predict.reference import with_merged_lines

_MAX_COPIED = 128  # columns; copying more takes longer than it saves

_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _FLOOR, _ABS = range(6)
_LESS, _GREATER, _OR, _WHERE, _COPY, _LOOK_UP = range(6, 12)
_OPCODES = {
    "add": _ADD,
    "subtract": _SUBTRACT,
    "multiply": _MULTIPLY,
    "divide": _DIVIDE,
    "floor": _FLOOR,
    "absolute": _ABS,
    "less": _LESS,
    "greater": _GREATER,
    "bitwise_or": _OR,
    "where": _WHERE,
}
_N_OPERANDS = MAX_LOOKUP_SOURCES
_INSTRUCTION = np.dtype(
    [
        ("opcode", "u4"),
        ("result", "u4"),  # a register
        ("operands", "u4", _N_OPERANDS),  # registers
        ("first", "i8"),  # a lookup's range among all keys; its default is the value at `stop`
        ("stop", "i8"),
    ],
    align=True,
)


class _FeatureProgram(NamedTuple):
    """Instructions that compute derived features, and the tables of their lookups."""

    instructions: Records
    keys: Ints
    values: Floats


class _Assembler:
    """Records derived features as instructions.

    The registers hold a row's features, and then the constants and intermediate results.
    """

    primitives = _OPCODES

    def __init__(self, schema: Schema, features: list[int]) -> None:
        self.registers = [0.0] * schema.n_inputs
        self._instructions: list[tuple[Any, ...]] = []
        self._keys: list[Ints] = []
        self._values: list[Floats] = []
        self._n_keys = 0
        for index in sorted({*features} - {*schema.text_features}):
            feature = schema.derived[index - schema.n_columns]
            sources = [Symbol(self, source) for source in feature.sources]
            self._add(_COPY, index, [Transform.of(feature, schema).compute(self, sources)])

    def _new_register(self, constant: float = 0.0) -> int:
        self.registers.append(constant)
        return len(self.registers) - 1

    def _add(
        self, opcode: int, result: int, operands: Sequence[Value], first: int = 0, stop: int = 0
    ) -> Symbol:
        read = [x.handle if isinstance(x, Symbol) else self._new_register(x) for x in operands]
        self._instructions.append((opcode, result, np.resize(read, _N_OPERANDS), first, stop))
        return Symbol(self, result)

    def emit(self, primitive: int, *operands: Value) -> Symbol:
        return self._add(primitive, self._new_register(), operands)

    def look_up(self, feature: DerivedFeature, codes: Sequence[Value]) -> Symbol:
        first, stop = self._n_keys, self._n_keys + len(feature.keys)
        self._keys.append(np.append(feature.keys, 0))
        self._values.append(np.append(feature.values, feature.default))
        self._n_keys = stop + 1
        padding = [math.nan] * (_N_OPERANDS - len(codes))  # leading missing codes add 0 to a key
        return self._add(_LOOK_UP, self._new_register(), [*padding, *codes], first, stop)

    def text_length(self, column: int) -> NoReturn:
        raise NotImplementedError("text features are computed before the program runs.")

    def substring_sum(self, column: int, substrings: Substrings, weights: Floats) -> NoReturn:
        self.text_length(column)

    def program(self) -> _FeatureProgram:
        return _FeatureProgram(
            np.array(self._instructions, _INSTRUCTION),
            np.concatenate([np.empty(0, np.int64), *self._keys]),
            np.concatenate([np.empty(0), *self._values]),
        )


@inline_jit
def _look_up(program: _FeatureProgram, instruction: Record, registers: Floats) -> float:
    key = 0
    for place in range(_N_OPERANDS):
        code = registers[instruction.operands[place]]
        key = key << KEY_BITS | (int(code) + 1 if code == code else 0)
    at, size = instruction.first, instruction.stop - instruction.first
    while size > 1:
        half = size >> 1
        at += half * (program.keys[unsigned(at + half)] <= key)
        size -= half
    return program.values[at if program.keys[at] == key else instruction.stop]


@inline_jit
def _execute(program: _FeatureProgram, instruction: Record, registers: Floats) -> float:
    """One instruction's result. A condition is 1.0 or 0.0."""
    opcode, operands = instruction.opcode, instruction.operands
    first, second = registers[operands[0]], registers[operands[1]]
    if opcode == _ADD:
        return first + second
    if opcode == _SUBTRACT:
        return first - second
    if opcode == _MULTIPLY:
        return first * second
    if opcode == _DIVIDE:
        return first / second
    if opcode == _FLOOR:
        return np.floor(first)
    if opcode == _ABS:
        return abs(first)
    if opcode == _LESS:
        return 1.0 if first < second else 0.0
    if opcode == _GREATER:
        return 1.0 if first > second else 0.0
    if opcode == _OR:
        return 1.0 if first or second else 0.0
    if opcode == _WHERE:
        return second if first else registers[operands[2]]
    if opcode == _COPY:
        return first
    if opcode == _LOOK_UP:
        return _look_up(program, instruction, registers)
    raise NotImplementedError("an opcode is not implemented.")


@inline_jit
def _add_outputs(model: LockstepTrees, cells: Matrix, margin: Floats, has_gaps: bool) -> None:
    """Add each output's trees to `margin` in order, walking `WALKERS` trees at a time."""
    walkers, n_rounds = local_ints(WALKERS), len(model.roots) // len(margin)
    output, n_left, total = 0, n_rounds, margin[0]
    for first in range(0, len(model.roots), WALKERS):
        places, depth = walkers[: min(WALKERS, len(model.roots) - first)], signed(0)
        for i in range(len(places)):
            tree = unsigned(first + i)
            places[i], depth = model.roots[tree, 0], max(depth, model.roots[tree, 1])
        descend(model, cells, 0, 0, places, depth, has_gaps)
        for i in range(len(places)):
            if n_left == 0:
                margin[output] = total
                output, n_left, total = output + 1, n_rounds, margin[output + 1]
            total, n_left = total + output_at(model, places[i], cells, 0), n_left - 1
    margin[output] = total


@inline_jit
def _copy_row(given: Array, copy: Floats) -> bool:
    """Copy a row as contiguous float64, the fastest to walk. Say if it fits and has no gaps."""
    is_complete = len(given) <= len(copy)
    for column in range(len(given) if is_complete else 0):
        copy[column] = given[column]
        is_complete &= copy[column] == copy[column]
    return is_complete


@kernel
def _add_trees(
    model: LockstepTrees,
    program: _FeatureProgram | None,
    given: Array,
    registers: Any,
    margin: Floats,
) -> None:
    """Without derived features, both `program` and `registers` are None."""
    if program is not None:
        for column in range(given.shape[1]):
            registers[column] = given[0, column]
        for index in range(len(program.instructions)):
            instruction = program.instructions[index]
            registers[instruction.result] = _execute(program, instruction, registers)
        _add_outputs(model, Matrix(registers, 0, 1), margin, True)
    else:
        copy = local_ints(_MAX_COPIED).view(np.float64)
        if _copy_row(given[0], copy):
            _add_outputs(model, Matrix(copy, 0, 1), margin, False)
        else:
            _add_outputs(model, Matrix(given[0], 0, 1), margin, True)


class RowPredictor:
    """Gives the same bits as `Predictor`. Any number of threads may share one."""

    def __init__(self, model: Model) -> None:
        schema, ensemble = model.schema, with_merged_lines(model.ensemble)
        self._trees = compile_steps(ensemble)
        self._program: _FeatureProgram | None = None
        self._registers: Floats | None = None
        if derived := [index for index in ensemble.used_features() if index >= schema.n_columns]:
            assembler = _Assembler(schema, derived)
            self._program = assembler.program()
            self._registers = np.array(assembler.registers, np.float64)
        self._baseline = ensemble.baseline.copy()
        self._compiled: dict[np.dtype, Callable[..., None]] = {}

    def _compile(self, dtype: np.dtype) -> Callable[..., None]:
        """The kernel's machine code. Calling it directly skips Numba's slow dispatch on types."""
        arguments = self._trees, self._program, self._registers, self._baseline
        trees, program, *rest = map(numba.typeof, arguments)
        given = numba.types.Array(numba.from_dtype(dtype), 2, "A", readonly=True, aligned=False)
        found = cast("Any", _add_trees).compile((trees, program, given, *rest))
        return self._compiled.setdefault(dtype, found)

    def bound_to(self, dtype: np.dtype) -> Callable[[Array], Floats]:
        """`margins` with the least overhead, for one type of cells."""
        if self._program:
            return self.margins
        add_trees, trees, new_margin = self._compile(dtype), self._trees, self._baseline.copy

        def margins(cells: Array) -> Floats:
            add_trees(trees, None, cells, None, margin := new_margin())
            return margin

        return margins

    def margins(
        self, cells: Array, offset: float = 0.0, text: Mapping[int, float] | None = None
    ) -> Floats:
        """A raw score for each output, from encoded cells (1, columns) and any `text` features."""
        margin = self._baseline + offset if offset else self._baseline.copy()
        if (registers := self._registers) is not None:
            registers = registers.copy()
            if text:
                registers[[*text]] = [*text.values()]
        add_trees = self._compiled.get(cells.dtype) or self._compile(cells.dtype)
        add_trees(self._trees, self._program, cells, registers, margin)
        return margin
