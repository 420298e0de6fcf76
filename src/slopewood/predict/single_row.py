"""Fast prediction for a single row, without building a table for it.

`RecordReader` encodes a raw record in Python. `RowPredictor` then computes the derived features
and walks all trees in one compiled call. So that no model needs a kernel of its own, its derived
features are recorded as a list of instructions, which that call interprets.
"""

import datetime as dt
import math
import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, NoReturn, cast

import numba
import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, kernel, signed, unsigned
from slopewood._runtime.simd import local_ints
from slopewood.data import encoding, readers
from slopewood.data.readers import ColumnValues
from slopewood.data.transforms import derive_from_text
from slopewood.errors import column_text
from slopewood.model.model import Model
from slopewood.model.preprocessing import (
    DAY,
    FromTicks,
    Symbol,
    Transform,
    Value,
    encode_column,
    total_offset,
)
from slopewood.model.schema import (
    KEY_BITS,
    MAX_LOOKUP_SOURCES,
    PLAIN,
    Column,
    ColumnKind,
    DerivedFeature,
    Schema,
)
from slopewood.model.text import Substrings
from slopewood.predict.lockstep import WALKERS, LockstepTrees, compile_steps, descend, output_at
from slopewood.predict.reference import with_merged_lines

_MAX_COPIED = 128  # columns; copying more takes longer than it saves
_NUMBER_TYPES = frozenset(
    [float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32]
)
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCHS = {ColumnKind.DATES: _EPOCH, ColumnKind.ZONED_DATES: _EPOCH.replace(tzinfo=dt.UTC)}
_FIRST = np.zeros(1, np.int64)
_is_iso_date = re.compile(r"[12]\d{3}-\d\d-\d\d([T ][\d:.]{5,15}(Z|[-+]\d\d:\d\d)?)?").fullmatch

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

_Encoder = Callable[[Any], float]  # for one cell


class Unusual(Exception):
    """The record needs the checks that a table gets, which will raise an error or a warning."""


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
    output, n_left, total = 0, n_rounds, margin[0, 0]
    for first in range(0, len(model.roots), WALKERS):
        places, depth = walkers[: min(WALKERS, len(model.roots) - first)], signed(0)
        for i in range(len(places)):
            tree = unsigned(first + i)
            places[i], depth = model.roots[tree, 0], max(depth, model.roots[tree, 1])
        descend(model, cells, 0, 0, places, depth, has_gaps)
        for i in range(len(places)):
            if n_left == 0:
                margin[output, 0] = total
                output, n_left, total = output + 1, n_rounds, margin[output + 1, 0]
            total, n_left = total + output_at(model, places[i], cells, 0), n_left - 1
    margin[output, 0] = total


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
        self._registers = np.empty(0)
        if derived := [index for index in ensemble.used_features() if index >= schema.n_columns]:
            assembler = _Assembler(schema, derived)
            self._program = assembler.program()
            self._registers = np.array(assembler.registers, np.float64)
        self._baseline = ensemble.baseline[:, None].copy()
        self._compiled: dict[np.dtype, Callable[..., None]] = {}

    def _compile(self, dtype: np.dtype, registers: Floats | None) -> Callable[..., None]:
        """The kernel's machine code. Calling it directly skips Numba's slow dispatch on types."""
        arguments = self._trees, self._program, registers, self._baseline
        trees, program, *rest = map(numba.typeof, arguments)
        given = numba.types.Array(numba.from_dtype(dtype), 2, "A", readonly=True, aligned=False)
        found = cast("Any", _add_trees).compile((trees, program, given, *rest))
        return self._compiled.setdefault(dtype, found)

    def margins(
        self, cells: Array, offset: float = 0.0, text: Mapping[int, float] | None = None
    ) -> Floats:
        """Raw scores (outputs, 1), from encoded cells (1, columns) and any `text` features."""
        margin = self._baseline + offset if offset else self._baseline.copy()
        registers = self._program and self._registers.copy()
        if text and registers is not None:
            registers[[*text]] = [*text.values()]
        add_trees = self._compiled.get(cells.dtype) or self._compile(cells.dtype, registers)
        add_trees(self._trees, self._program, cells, registers, margin)
        return margin


def _as_in_table(cell: Any, column: Column, name: str) -> float:
    """Encode any cell as a table would. This is slow, so common types take a shortcut."""
    if type(cell).__hash__ is None:
        raise Unusual
    if readers.is_missing(cell):
        return math.nan
    found = readers.from_objects(_FIRST, [cell], column_text(name))
    return float(encoding.encode(found, column, name)[0])


class _RecordOps:
    """Makes a function that encodes one cell of a column. Plain numbers need none."""

    divmod = staticmethod(divmod)
    to_float = float

    def __init__(self, schema: Schema, watched: Container[int]) -> None:
        self._schema = schema
        self._watched = watched

    def all_missing(self, raw: int) -> _Encoder:
        column, name = self._schema.column(raw), self._schema.name(raw)
        return lambda cell: _as_in_table(cell, column, name)

    def numbers(self, raw: int) -> None:
        return None

    def category_codes(self, raw: int, column: Column) -> _Encoder:
        name, watched = self._schema.name(raw), self._watched
        codes, unseen = column.codes, len(column.categories)
        types = {*map(type, column.categories)}

        def encode(cell: Any) -> float:
            if type(cell).__hash__ is not None and (known := codes.get(cell)) is not None:
                return known
            is_new = type(cell) in types and cell == cell
            code = unseen if is_new else _as_in_table(cell, column, name)
            if code == unseen and raw in watched:
                raise Unusual
            return code

        return encode

    def integers(self, raw: int, column: Column, convert: FromTicks) -> _Encoder:
        name, epoch = self._schema.name(raw), _EPOCHS.get(column.kind)
        takes_integers = column.kind is ColumnKind.NUMBERS
        is_naive = column.kind is ColumnKind.DATES
        takes_durations = column.kind is ColumnKind.DURATIONS

        def encode(cell: Any) -> float:
            kind = type(cell)
            if kind is str and column.date_order and _is_iso_date(cell):
                with suppress(ValueError):
                    if ((moment := dt.datetime.fromisoformat(cell)).tzinfo is None) == is_naive:
                        kind, cell = dt.datetime, moment
            if kind is int and takes_integers and abs(cell) < 2**63:
                return convert(cell, 1)
            if kind.__name__ == "Timestamp" and epoch and (cell.tzinfo is None) == is_naive:
                try:
                    return convert(cell.value, 10**9)
                except OverflowError:  # pandas' nanoseconds cover only the years 1677 to 2262
                    if 0 < cell.year <= dt.MAXYEAR:
                        kind, cell = dt.datetime, cell.to_pydatetime()
            if kind is dt.datetime and epoch and (cell.tzinfo is None) == is_naive:
                span = cell - epoch
            elif kind is dt.date and is_naive:
                span = cell - _EPOCH.date()
            elif kind is dt.timedelta and takes_durations:
                span = cell
            else:
                return _as_in_table(cell, column, name)
            return convert((span.days * DAY + span.seconds) * 10**6 + span.microseconds, 10**6)

        return encode


class RecordReader:
    """Encodes raw records. An unseen category in a `watched` column raises `Unusual`."""

    def __init__(self, schema: Schema, watched: Container[int]) -> None:
        self._schema = schema
        self._offset_columns = schema.offset_columns
        ops = _RecordOps(schema, watched)
        self._encoders: list[tuple[int, _Encoder]] = [
            (index, encode)
            for index, column in schema.encoded.items()
            if (encode := encode_column(ops, index, column))
        ]

    @cached_property
    def _pick(self) -> Callable[[Any], Sequence[Any]]:
        # The extra name makes the result a tuple even for one column.
        return itemgetter(
            *map(self._schema.name, range(self._schema.n_columns)), self._schema.name(0)
        )

    def cells_of(self, record: Any) -> list[Any]:
        """A mapping's values in the order of the columns."""
        try:
            return [*self._pick(record)][:-1]
        except KeyError:
            raise Unusual from None

    def text_features(self, cells: list[Any]) -> dict[int, float]:
        """The values of the text features, from raw cells."""
        found: dict[int, Floats] = {}
        for column in self._schema.text_columns:
            if isinstance(cell := cells[column], str):
                text = ColumnValues(ColumnKind.CATEGORIES, _FIRST, labels=(cell,))
            elif cell is None or (type(cell) is float and math.isnan(cell)):
                text = ColumnValues(ColumnKind.CATEGORIES, _FIRST - 1)
            else:
                raise Unusual
            found |= derive_from_text(self._schema, column, text)
        return {index: values[0] for index, values in found.items()}

    def encode(self, cells: list[Any]) -> list[Any]:
        """Turn raw cells into numbers, or None for missing, in place."""
        for index, encode in self._encoders:
            cells[index] = encode(cells[index])
        if not _NUMBER_TYPES.issuperset(map(type, cells)):
            for index, cell in enumerate(cells):
                if type(cell) not in _NUMBER_TYPES:
                    cells[index] = _as_in_table(cell, PLAIN, self._schema.name(index))
        return cells

    def offset(self, cells: Sequence[Any]) -> float:
        """What the offset and exposure columns add to an encoded record's margins."""
        if not self._offset_columns:
            return 0.0
        schema, encoded = self._schema, {}
        for index in self._offset_columns:
            encoded[index] = np.float64(cells[index])
            amount = encoded[index] + schema.column(index).origin
            if not math.isfinite(amount) or (index == schema.exposure and amount <= 0):
                raise Unusual
        return total_offset(schema, encoded)
