"""The margins of a single row, in one compiled call: derived columns, and all trees in step."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numba
import numpy as np

from slopewood.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood.data.derived import CALENDAR, DAY, LEAST_NONZERO, calendar_part
from slopewood.jit import kernel, rule, unsigned
from slopewood.model.model import Model
from slopewood.model.schema import ARITHMETIC, KEY_BITS, LOOKUPS, Operation, Schema
from slopewood.predict.flat import tree_columns, with_merged_lines
from slopewood.predict.lockstep import (
    WALKERS,
    Steps,
    compile_steps,
    count_slots,
    descend,
    fill_slots,
    output_at,
)

_OPERATIONS = (*CALENDAR, *ARITHMETIC, Operation.NONZERO, *LOOKUPS)
_DIFFERENCE, _SUM, _PRODUCT, _RATIO, _NONZERO = range(len(CALENDAR), len(CALENDAR) + 5)
RECIPE = np.dtype(
    [
        ("column", "i8"),
        ("operation", "i8"),  # its place in _OPERATIONS
        ("n_sources", "i8"),
        ("sources", "i8", 3),
        ("first", "i8"),  # a lookup's range among all keys
        ("stop", "i8"),
        ("default", "f8"),
        ("origin_days", "f8"),
        ("origin_seconds", "f8"),
    ]
)


class Recipes(NamedTuple):
    """How to compute the derived columns that trees use."""

    recipes: Records
    keys: Ints
    values: Floats


def _compile_recipes(schema: Schema, used: list[int]) -> Recipes | None:
    chosen = {j: schema.derived[j - schema.n_columns] for j in used if j >= schema.n_columns}
    recipes, first = np.zeros(len(chosen), RECIPE), 0
    for at, (index, own) in enumerate(chosen.items()):
        sources = len(own.sources), np.resize(own.sources, 3)
        lookup = first, first + len(own.keys), own.default
        origin = divmod(schema.column(own.sources[0]).origin, DAY)
        recipes[at] = index, _OPERATIONS.index(own.operation), *sources, *lookup, *origin
        first += len(own.keys)
    keys = np.concatenate([np.empty(0, np.int64), *(own.keys for own in chosen.values())])
    values = np.concatenate([np.empty(0), *(own.values for own in chosen.values())])
    return Recipes(recipes, keys, values) if chosen else None


@rule
def _look_up(recipe: Record, tables: Recipes, row: Floats) -> float:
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


@rule
def _derive(recipe: Record, tables: Recipes, row: Floats) -> float:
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
        return first / second
    if recipe.operation == _NONZERO:
        return first if abs(first) > LEAST_NONZERO else np.nan
    return _look_up(recipe, tables, row)


@kernel
def _add_trees(
    model: Steps, tables: Recipes | None, given: Array, n_inputs: int, work: Floats
) -> None:
    """`work` has the margins, and then room for the own and derived columns, walkers and slots."""
    n_outputs = work.shape[0] - n_inputs - WALKERS - max(len(model.slots), 1)
    margin, row = work[:n_outputs], work[n_outputs:]
    for column in range(given.shape[1]):
        row[column] = given[0, column]
    if tables is not None:
        for index in range(len(tables.recipes)):
            recipe = tables.recipes[index]
            row[recipe.column] = _derive(recipe, tables, row)
    cells, scratch, output = Matrix(row, 0, 1), row[n_inputs:].view(np.int64), 0
    places, filled = scratch[:WALKERS], scratch[WALKERS:]
    fill_slots(model.slots, cells, 0, filled, 0)
    for first in range(0, len(model.roots), WALKERS):
        size = min(WALKERS, len(model.roots) - first)
        for i in range(WALKERS):
            places[i] = model.roots[first + min(i, size - 1)]
        descend(model, filled, 0, places)
        for i in range(size):
            margin[unsigned(output)] += output_at(model, places[i], cells, 0)
            output = output + 1 if output + 1 < len(margin) else 0


class RowPredictor:
    """Gives the same bits as `Predictor`. Any number of threads may share one."""

    def __init__(self, model: Model) -> None:
        schema, ensemble = model.schema, with_merged_lines(model.ensemble)
        self._steps = compile_steps(ensemble)
        self._recipes = _compile_recipes(schema, tree_columns(ensemble))
        self._n_inputs, self._n_outputs = schema.n_inputs, ensemble.n_outputs
        room = np.zeros(schema.n_inputs + WALKERS + count_slots(self._steps))
        self._work = np.append(ensemble.baseline, room)
        self._compiled: dict[np.dtype, Callable[..., None]] = {}

    def _compile(self, dtype: np.dtype) -> Callable[..., None]:
        """Calling the compiled code itself spares a look at each array's type, which is slow."""
        steps, tables, work = map(numba.typeof, (self._steps, self._recipes, self._work))
        given = numba.types.Array(numba.from_dtype(dtype), 2, "A", readonly=True, aligned=False)
        found = cast("Any", _add_trees).compile((steps, tables, given, numba.int64, work))
        return self._compiled.setdefault(dtype, found)

    def margins(self, cells: Array, offset: float = 0.0) -> Floats:
        """Margins (outputs, 1), from (1, own columns) of float32 or float64 as trees see them."""
        work = self._work + offset if offset else self._work.copy()
        add_trees = self._compiled.get(cells.dtype) or self._compile(cells.dtype)
        add_trees(self._steps, self._recipes, cells, self._n_inputs, work)
        return work[: self._n_outputs, None]
