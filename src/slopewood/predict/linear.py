"""Linear leaves for the block kernel, evaluated for eight rows of one leaf at a time.

The rows of a block are first listed by leaf. In a tree of few terms, it is faster to evaluate every
leaf for every row.
"""

from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Record, Records
from slopewood._runtime.jit import inline_jit, internal_jit, unsigned
from slopewood._runtime.simd import (
    HAS_WIDE_VECTORS,
    Vector,
    address,
    lane,
    load,
    local_ints,
    no_inline,
    primitive,
    splat,
    store,
    vector,
    where,
)
from slopewood.model.ensemble import copy_records
from slopewood.predict.reference import linear_intercepts, read_cell

BLOCK = 1024  # rows
_LANES = 8
_RUN = 32 if HAS_WIDE_VECTORS else 16  # rows whose totals stay in registers
# Between a block's columns, and between the leaves' lists. It leaves room for the row `BLOCK`,
# which pads the lists. A power of 2 would map them all to the same cache sets.
_STRIDE = BLOCK + _LANES
_MAX_UNLISTED = 24 if HAS_WIDE_VECTORS else 12  # terms and leaves; more take longer than listing
_N_COUNTERS = 4
# A tree's leaves take turns in the order of their numbers of terms, so that the processor predicts
# where their loops end. The nth leaf's `in_turn` is the place of the one whose turn is nth.
_LEAF = np.dtype([("intercept", "f8"), ("first", "u4"), ("stop", "u4"), ("in_turn", "i8")])


class Slopes(NamedTuple):
    """An ensemble's linear leaves."""

    columns: Ints  # the features with slopes
    leaves: Records  # by place
    terms: Records  # `column` is where the feature begins in a block


def compile_slopes(nodes: Records, terms: Records, places: Ints, trees: Records) -> Slopes:
    """Lay out the terms of some leaves among `flat_nodes`."""
    found = {name: nodes[name][places] for name in ("value", "intercept", "first", "size")}
    found["size"] *= nodes["left"][places] == 0  # a split's size counts categories
    leaves, terms = np.empty(len(places), _LEAF), copy_records(terms)
    leaves["intercept"] = linear_intercepts(found)
    leaves["first"], leaves["stop"] = found["first"], found["first"] + found["size"]
    firsts = trees["first_place"].repeat(trees["n_places"])
    leaves["in_turn"] = np.argsort(firsts << 8 | found["size"].clip(max=255)) - firsts
    trees["n_terms"] = np.add.reduceat(found["size"], trees["first_place"])
    is_used = np.bincount(terms["column"]) > 0
    terms["column"] = (is_used.cumsum() * _STRIDE)[terms["column"]]  # the outputs come first
    return Slopes(np.flatnonzero(is_used), leaves, terms)


def scratch_for(slopes: Slopes | None, n_places: int, n_threads: int) -> tuple[Floats, Array]:
    """Each thread's `block` and `lists`."""
    n_columns, n_lists = (len(slopes.columns) + 1, n_places) if slopes else (0, 0)
    block = np.zeros((n_threads, n_columns * _STRIDE))
    return block, np.empty((n_threads, _STRIDE + n_lists * (_N_COUNTERS + _LANES)), np.uint32)


@internal_jit
def fill_block(slopes: Slopes, cells: Matrix, start: int, n_rows: int, block: Floats) -> None:
    """Copy a block's values of the features that have slopes."""
    for j in range(len(slopes.columns)):
        for i in range(n_rows):
            block[unsigned((j + 1) * _STRIDE + i)] = read_cell(cells, start + i, slopes.columns[j])


@primitive
def tail(_: Any, array: Any, index: Any) -> Any:
    """`array[index:]` for an index that is in bounds. A slice would spend time on checking that."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rest = context.make_array(array)(context, builder, args[0])
        rest.data = address(context, builder, signature, args)
        return rest._getvalue()

    return array(array, index), emit


@inline_jit
def _term_outputs(term: Record, values: Vector) -> Vector:
    return term.slope * (min(max(values, term.low), term.high) - term.centre)


@inline_jit
def _or_constant(totals: Vector, constant: float) -> Vector:
    return where(totals - totals == 0.0, totals, constant)


@internal_jit
def _every_leaf(
    leaves: Records, terms: Records, values: Floats, places: Array, block: Floats
) -> None:
    for i in range(len(places)):
        block[i] = places[i]
    for first in range(0, len(places), _RUN):
        found = outputs = load(block, first, _RUN)
        for place in range(len(leaves)):
            leaf = leaves[place]
            totals = splat(leaf.intercept, _RUN)
            for index in range(leaf.first, leaf.stop):
                term = terms[index]
                totals += _term_outputs(term, load(block, term.column + first, _RUN))
            outputs = where(found == place, _or_constant(totals, values[place]), outputs)
        store(block, first, outputs)


@inline_jit
def _gather(block: Floats, first: int, rows: tuple[int, ...]) -> Vector:
    a, b, c, d, e, f, g, h = rows
    x = tail(block, first)
    return vector((x[a], x[b], x[c], x[d], x[e], x[f], x[g], x[h]))


@internal_jit
def _list_rows(leaves: Records, places: Array, counts: Array, lists: Array) -> int:
    """Sort the rows by leaf, with each leaf's list padded to whole vectors. Return the length.

    Consecutive rows have separate counters, so that one row need not wait for the last.
    """
    ranks, n_listed = local_ints(BLOCK), 0
    for place in range(len(leaves)):
        store(counts, place * _N_COUNTERS, splat(np.uint32(0), _N_COUNTERS))
    n_runs = (len(places) + _N_COUNTERS - 1) // _N_COUNTERS
    for run in range(n_runs):
        for i in range(_N_COUNTERS):
            row = unsigned(run * _N_COUNTERS + i)
            at = unsigned(places[row] * _N_COUNTERS + i)
            ranks[row] = rank = counts[at]
            counts[at] = rank + 1
    for leaf in leaves:
        own = tail(counts, leaf.in_turn * _N_COUNTERS)
        for i in range(_N_COUNTERS):
            own[i], n_listed = n_listed, n_listed + own[i]
        store(lists, n_listed, splat(np.uint32(BLOCK), _LANES))
        n_listed = n_listed + _LANES - 1 & -_LANES
    for run in range(n_runs):
        for i in range(_N_COUNTERS):
            row = unsigned(run * _N_COUNTERS + i)
            lists[unsigned(counts[unsigned(places[row] * _N_COUNTERS + i)] + ranks[row])] = row
    return n_listed


@internal_jit
def _by_leaf(
    leaves: Records, terms: Records, values: Floats, places: Array, block: Floats, lists: Array
) -> None:
    no_inline()
    for at in range(len(lists) // _LANES):
        r = tail(lists, at * _LANES)
        rows = r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7]
        place = places[rows[0]]
        leaf = leaves[place]
        totals, index = splat(leaf.intercept, _LANES), unsigned(leaf.first)
        while index < leaf.stop:
            term = terms[index]
            totals += _term_outputs(term, _gather(block, term.column, rows))
            index += unsigned(1)
        totals = _or_constant(totals, values[place])
        for i in range(_LANES):
            block[rows[i]] = lane(totals, i)


@inline_jit
def add_linear(
    slopes: Slopes,
    tree: Record,
    values: Floats,
    places: Array,
    block: Floats,
    lists: Array,
    sums: Floats,
) -> None:
    """Add what `leaf_output` gives, for the places that a block's rows have found in one tree."""
    leaves = slopes.leaves[tree.first_place : tree.first_place + tree.n_places]
    if tree.n_terms + tree.n_places <= _MAX_UNLISTED:
        _every_leaf(leaves, slopes.terms, values, places, block)
    else:
        counts, rows = lists[: tree.n_places * _N_COUNTERS], lists[tree.n_places * _N_COUNTERS :]
        n_listed = _list_rows(leaves, places, counts, rows)
        _by_leaf(leaves, slopes.terms, values, places, block, rows[:n_listed])
    for i in range(len(sums)):
        sums[i] += block[i]
