"""The margins of a single row, in one compiled call: derived columns, and all trees in step.

One raw record as the numbers that trees see, without building a table for it.
"""

import datetime as dt
import math
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numba
import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, kernel, signed, unsigned
from slopewood._runtime.simd import local_ints
from slopewood.data import encoding, readers
from slopewood.data.transforms import CALENDAR, DAY, calendar_part
from slopewood.model.model import Model
from slopewood.model.schema import (
    ARITHMETIC,
    KEY_BITS,
    LOOKUPS,
    PLAIN,
    Column,
    ColumnKind,
    Operation,
    Schema,
)
from slopewood.predict.lockstep import WALKERS, LockstepTrees, compile_steps, descend, output_at
from slopewood.predict.reference import tree_columns, with_merged_lines

_MAX_COPIED = 128  # columns; copying more takes longer than it saves
_OPERATIONS = (*CALENDAR, *ARITHMETIC, Operation.MASKED, *LOOKUPS)
_DIFFERENCE, _SUM, _PRODUCT, _RATIO, _MASKED = range(len(CALENDAR), len(CALENDAR) + 5)
RECIPE = np.dtype(
    [
        ("column", "i8"),
        ("operation", "i8"),  # its place in _OPERATIONS
        ("n_sources", "i8"),
        ("sources", "i8", 3),
        ("first", "i8"),  # a lookup's range among all keys
        ("stop", "i8"),
        ("default", "f8"),
        ("min_divisor", "f8"),
        ("abs_divisor", "i8"),
        ("masked_low", "f8"),
        ("masked_high", "f8"),
        ("origin_days", "f8"),
        ("origin_seconds", "f8"),
    ]
)


class TransformTables(NamedTuple):
    """How to compute the derived columns that trees use."""

    recipes: Records
    keys: Ints
    values: Floats


def _compile_recipes(schema: Schema, used: list[int]) -> TransformTables | None:
    chosen = {j: schema.derived[j - schema.n_columns] for j in used if j >= schema.n_columns}
    recipes, first = np.zeros(len(chosen), RECIPE), 0
    for at, (index, own) in enumerate(chosen.items()):
        sources = len(own.sources), np.resize(own.sources, 3)
        table = (
            first,
            first + len(own.keys),
            own.default,
            own.min_divisor,
            own.abs_divisor,
            *own.masked,
        )
        origin = divmod(schema.column(own.sources[0]).origin, DAY)
        recipes[at] = index, _OPERATIONS.index(own.operation), *sources, *table, *origin
        first += len(own.keys)
    keys = np.concatenate([np.empty(0, np.int64), *(own.keys for own in chosen.values())])
    values = np.concatenate([np.empty(0), *(own.values for own in chosen.values())])
    return TransformTables(recipes, keys, values) if chosen else None


@inline_jit
def _look_up(recipe: Record, tables: TransformTables, row: Floats) -> float:
    key = 0
    for place in range(recipe.n_sources):
        code = row[recipe.sources[place]]
        key = key << KEY_BITS | (int(code) + 1 if code == code else 0)
    at, size = recipe.first, recipe.stop - recipe.first
    while size > 1:
        half = size >> 1
        at += half * (tables.keys[unsigned(at + half)] <= key)
        size -= half
    return tables.values[at] if tables.keys[at] == key else recipe.default


@inline_jit
def _derive(recipe: Record, tables: TransformTables, row: Floats) -> float:
    first, second = row[recipe.sources[0]], row[recipe.sources[1]]
    if recipe.operation < _DIFFERENCE:
        return calendar_part(recipe.operation, first, recipe.origin_days, recipe.origin_seconds)
    if recipe.operation == _DIFFERENCE:
        return first - second
    if recipe.operation == _SUM:
        return first + second
    if recipe.operation == _PRODUCT:
        return first * second
    if recipe.operation == _RATIO:
        second = abs(second) if recipe.abs_divisor else second
        return first / (recipe.min_divisor if second < recipe.min_divisor else second)
    if recipe.operation == _MASKED:
        return np.nan if recipe.masked_low <= first <= recipe.masked_high else first
    return _look_up(recipe, tables, row)


@inline_jit
def _add_outputs(model: LockstepTrees, cells: Matrix, margin: Floats, has_gaps: bool) -> None:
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
def _copies_whole(given: Array, copy: Floats) -> bool:
    """Steps are quickest on adjacent float64 cells. Say whether all fit, and none is missing."""
    is_whole = len(given) <= len(copy)
    for column in range(len(given) if is_whole else 0):
        copy[column] = given[column]
        is_whole &= copy[column] == copy[column]
    return is_whole


@kernel
def _add_trees(
    model: LockstepTrees, tables: TransformTables | None, given: Array, row: Any, margin: Floats
) -> None:
    """With derived columns, `row` has room for all columns; otherwise it is None."""
    if tables is not None:
        for column in range(given.shape[1]):
            row[column] = given[0, column]
        for index in range(len(tables.recipes)):
            recipe = tables.recipes[index]
            row[recipe.column] = _derive(recipe, tables, row)
        _add_outputs(model, Matrix(row, 0, 1), margin, True)
    else:
        copy = local_ints(_MAX_COPIED).view(np.float64)
        if _copies_whole(given[0], copy):
            _add_outputs(model, Matrix(copy, 0, 1), margin, False)
        else:
            _add_outputs(model, Matrix(given[0], 0, 1), margin, True)


class RowPredictor:
    """Gives the same bits as `Predictor`. Any number of threads may share one."""

    def __init__(self, model: Model) -> None:
        schema, ensemble = model.schema, with_merged_lines(model.ensemble)
        self._steps = compile_steps(ensemble)
        self._recipes = _compile_recipes(schema, tree_columns(ensemble))
        self._n_inputs = schema.n_inputs
        self._baseline = ensemble.baseline[:, None].copy()
        self._compiled: dict[np.dtype, Callable[..., None]] = {}

    def _compile(self, dtype: np.dtype, row: Floats | None) -> Callable[..., None]:
        """Calling the compiled code itself spares a look at each array's type, which is slow."""
        steps, tables, *rest = map(numba.typeof, (self._steps, self._recipes, row, self._baseline))
        given = numba.types.Array(numba.from_dtype(dtype), 2, "A", readonly=True, aligned=False)
        found = cast("Any", _add_trees).compile((steps, tables, given, *rest))
        return self._compiled.setdefault(dtype, found)

    def margins(self, cells: Array, offset: float = 0.0) -> Floats:
        """Margins (outputs, 1), from (1, own columns) of float32 or float64 as trees see them."""
        margin = self._baseline + offset if offset else self._baseline.copy()
        row = self._recipes and np.empty(self._n_inputs)
        add_trees = self._compiled.get(cells.dtype) or self._compile(cells.dtype, row)
        add_trees(self._steps, self._recipes, cells, row, margin)
        return margin


_NUMBERS = frozenset([float, int, bool, type(None), np.float64, np.float32, np.int64, np.int32])
_EPOCH = dt.datetime(1970, 1, 1)
_EPOCHS = {ColumnKind.DATES: _EPOCH, ColumnKind.ZONED_DATES: _EPOCH.replace(tzinfo=dt.UTC)}
_FIRST = np.zeros(1, np.int64)


class Unusual(Exception):
    """The record needs a table's own checks, which will raise an error or give a warning."""


def _as_in_table(cell: Any, column: Column, name: str) -> float:
    """Right for any cell, and slow."""
    if type(cell).__hash__ is None:
        raise Unusual
    if readers.is_missing(cell):
        return math.nan
    found = readers.from_objects(_FIRST, [cell], f"column {name!r}")
    return float(encoding.encode(found, column, name)[0])


def _category_coder(schema: Schema, index: int, watched: Container[int]) -> Callable[[Any], float]:
    column, name = schema.column(index), schema.name(index)
    codes, unseen = column.codes, len(column.categories)
    types = {*map(type, column.categories)}

    def encode(cell: Any) -> float:
        if type(cell).__hash__ is not None and (known := codes.get(cell)) is not None:
            return known
        is_new = type(cell) in types and cell == cell
        code = unseen if is_new else _as_in_table(cell, column, name)
        if code == unseen and index in watched:
            raise Unusual
        return code

    return encode


def _origin_coder(column: Column, name: str) -> Callable[[Any], float]:
    """For dates, durations and large whole numbers."""
    kind, origin, epoch = column.kind, column.origin, _EPOCHS.get(column.kind)

    def encode(cell: Any) -> float:
        if type(cell) is int and kind is ColumnKind.NUMBERS and abs(cell) < 2**63:
            return float(cell - origin)
        nanoseconds = 0
        if type(cell).__name__ == "Timestamp" and 0 < cell.year <= dt.MAXYEAR:  # pandas' own
            nanoseconds = cell.nanosecond
            cell = cell.to_pydatetime(warn=False)
        if type(cell) is dt.date and kind is ColumnKind.DATES:
            span = cell - _EPOCH.date()
        elif type(cell) is dt.datetime and epoch and bool(cell.tzinfo) == bool(epoch.tzinfo):
            span = cell - epoch
        elif type(cell) is dt.timedelta and kind is ColumnKind.DURATIONS:
            span = cell
        else:
            return _as_in_table(cell, column, name)
        fraction = (1000 * span.microseconds + nanoseconds) / 1e9
        return span.days * DAY + span.seconds - origin + fraction

    return encode


class RecordReader:
    """Reads a schema's records. An unseen category in a `watched` column is `Unusual`."""

    def __init__(self, schema: Schema, watched: Container[int]) -> None:
        self._schema = schema
        self._coders = {
            index: _category_coder(schema, index, watched)
            if column.kind is ColumnKind.CATEGORIES
            else _origin_coder(column, schema.name(index))
            for index, column in schema.encoded.items()
        }

    @cached_property
    def _pick(self) -> Callable[[Any], Sequence[Any]]:
        # The spare name makes the result a tuple even for one column.
        return itemgetter(
            *map(self._schema.name, range(self._schema.n_columns)), self._schema.name(0)
        )

    def cells_of(self, record: Any) -> list[Any]:
        """A mapping's values in the order of the columns."""
        try:
            return [*self._pick(record)][:-1]
        except KeyError:
            raise Unusual from None

    def encode(self, cells: list[Any]) -> list[Any]:
        """Turn raw cells into numbers, or None for missing, in place."""
        for index, encode in self._coders.items():
            cells[index] = encode(cells[index])
        if not _NUMBERS.issuperset(map(type, cells)):
            for index, cell in enumerate(cells):
                if type(cell) not in _NUMBERS:
                    cells[index] = _as_in_table(cell, PLAIN, self._schema.name(index))
        return cells

    def offset(self, cells: Sequence[Any]) -> float:
        """What the offset and exposure columns add to an encoded record's margins."""
        schema, total = self._schema, 0.0
        for index in schema.offset, schema.exposure:
            if index is not None:
                value = np.float64(cells[index]) + schema.column(index).origin
                if not math.isfinite(value) or (index == schema.exposure and value <= 0):
                    raise Unusual
                total += np.log(value) if index == schema.exposure else value
        return total
