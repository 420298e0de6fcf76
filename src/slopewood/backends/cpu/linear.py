"""Standardised columns, and a pass of coordinate descent over them.

Passes over the rows for a monotone column's curve.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records, SparseMatrix
from slopewood._runtime.jit import internal_jit, kernel, unsigned
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import load, splat, store, total, unzip
from slopewood.data.binning import stack_sparse
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table
from slopewood.model.ensemble import TERM
from slopewood.predict.reference import read_cell
from slopewood.tree.coordinate_descent import MAX_CELL, DescentParams, intercept_step, slope_step
from slopewood.tree.monotone_spline import MonotoneSpline, add_to_ramp, place_on_ramp

_WIDTH = 8
_FAR = 1e100  # standard deviations: an unclamped term stays finite, and in order, at infinity


class Columns(NamedTuple):
    """All tables' cells, column by column, in standard deviations from the term's centre."""

    cells: Floats
    starts: Ints
    rows: Ints  # of each cell; empty if columns are whole, padded to whole vectors
    reaches: Floats  # each column's largest size in training


def _standardise(
    values: Floats, mass: Floats, zero_mass: float, is_clamped: bool, term: Records
) -> tuple[float, float]:
    """Fill in a term from a column's training values, and standardise all `values` in place.

    Absent zeros have `zero_mass`, and keep the centre at zero. Returns deviation and reach.
    """
    own = values[: len(mass)]
    counted = np.isfinite(own) & (mass > 0)
    np.clip(values, -MAX_CELL, MAX_CELL, out=values)
    own, mass = (own, mass) if counted.all() else (own[counted], mass[counted])
    if zero_mass or not len(own):
        own, mass = np.append(own, 0.0), np.append(mass, zero_mass or 1.0)
    low, high = own.min(), own.max()
    unit = high / 2 - low / 2 or 1.0
    scaled = (own - low) / unit
    mean = (scaled * mass).sum() / mass.sum()
    deviation = unit * np.sqrt(((scaled - mean) ** 2 * mass).sum() / mass.sum())
    if deviation < 1 / MAX_CELL:  # the column is constant, or too small for a finite slope
        deviation = 1.0
    centre = term["centre"] = 0.0 if zero_mass else low + unit * mean
    reach = max(high - centre, centre - low) / deviation
    if not is_clamped:
        far = _FAR * min(deviation, 2 * MAX_CELL / _FAR)
        low, high = max(centre - far, -MAX_CELL), min(centre + far, MAX_CELL)
    term["low"], term["high"] = low, high
    np.clip(values, term["low"], term["high"], out=values)
    values -= centre
    values /= deviation
    values[np.isnan(values)] = 0.0
    return deviation, reach


def standardise(
    tables: Sequence[Table], weight: Floats | None, columns: Array, is_clamped: Array
) -> tuple[Columns, Records, Floats]:
    """The columns, their terms and their standard deviations."""
    train, n_rows = tables[0], sum(table.n_rows for table in tables)
    weight = np.ones(train.n_rows) if weight is None else weight
    if train.sparse is None:
        starts = np.arange(len(columns) + 1) * (-(-n_rows // _WIDTH) * _WIDTH)
        cells, rows = np.zeros(starts[-1]), np.empty(0, np.int64)
    else:
        picked = stack_sparse(tables)[:, columns]
        picked.sort_indices()
        cells = picked.data
        rows = picked.indices.astype(np.int64)
        starts = picked.indptr.astype(np.int64)
    terms, (deviations, reaches) = np.zeros(len(columns), TERM), np.ones((2, len(columns)))
    terms["column"], whole, n_counted = columns, weight.sum(), np.count_nonzero(weight)
    for j, column in enumerate(columns.tolist()):
        values = cells[starts[j] : starts[j + 1]][:n_rows]
        mass = weight
        zero_mass = 0.0
        if train.sparse is None:
            np.concatenate([table.column(column) for table in tables], out=values)
        else:
            own = rows[starts[j] : starts[j + 1]]
            mass = weight[own[own < train.n_rows]]
            zero_mass = max(whole - mass.sum(), 1e-300) * (np.count_nonzero(mass) < n_counted)
        if not is_clamped[j] and np.isinf(values[: len(mass)]).any():
            raw, what = train.column(column), f"column {train.schema.name(column)!r}"
            refuse_rows(np.isinf(raw) & (weight > 0), raw, what, "finite for its trend to go on")
        deviations[j], reaches[j] = _standardise(values, mass, zero_mass, is_clamped[j], terms[j])
    return Columns(cells, starts, rows, reaches), terms, deviations


@internal_jit
def _dense_step(
    x: Floats, pairs: Floats, change: Floats, reach: float, term: int, descent: DescentParams
) -> float:
    grad = hess = splat(0.0, _WIDTH)
    whole = len(pairs) // (2 * _WIDTH) * _WIDTH
    for row in range(0, whole, _WIDTH):
        (own_grad, own_hess), values = unzip(load(pairs, 2 * row, 16)), load(x, row, _WIDTH)
        grad += (own_grad + own_hess * load(change, row, _WIDTH)) * values
        hess += own_hess * values * values
    grad_sum, hess_sum = total(grad), total(hess)
    for row in range(whole, len(pairs) // 2):
        grad_sum += (pairs[2 * row] + pairs[2 * row + 1] * change[row]) * x[row]
        hess_sum += pairs[2 * row + 1] * x[row] * x[row]
    size = slope_step(grad_sum, hess_sum, reach, term, descent)
    for row in range(0, len(x) if size else 0, _WIDTH):
        store(change, row, load(change, row, _WIDTH) + size * load(x, row, _WIDTH))
    return size


@internal_jit
def _sparse_step(
    x: Floats,
    rows: Ints,
    pairs: Floats,
    change: Floats,
    reach: float,
    term: int,
    descent: DescentParams,
) -> float:
    grad = hess = 0.0
    for i in range(len(x)):
        if 2 * rows[i] < len(pairs):
            own_hess = pairs[unsigned(2 * rows[i] + 1)]
            grad += (pairs[unsigned(2 * rows[i])] + own_hess * change[unsigned(rows[i])]) * x[i]
            hess += own_hess * x[i] * x[i]
    size = slope_step(grad, hess, reach, term, descent)
    for i in range(len(x) if size else 0):
        change[unsigned(rows[i])] += size * x[i]
    return size


@kernel
def descend(
    columns: Columns,
    pairs: Floats,
    descent: DescentParams,
    margin: Floats,
    change: Floats,
    steps: Floats,
) -> None:
    """Each step sees the gradients as the earlier ones' `change` of the margins has moved them."""
    sums = splat(0.0, 2)
    for at in range(0, len(pairs), 2):
        sums += load(pairs, at, 2)
    grad, hess = unzip(sums)
    steps[0] = intercept_step(total(grad), total(hess), descent)
    for row in range(len(change)):
        change[row] = steps[0]
    for term in range(len(columns.reaches)):
        start, stop, reach = columns.starts[term], columns.starts[term + 1], columns.reaches[term]
        x, rows = columns.cells[start:stop], columns.rows[start:stop]
        if len(columns.rows):
            steps[term + 1] = _sparse_step(x, rows, pairs, change, reach, term, descent)
        elif stop > start:
            steps[term + 1] = _dense_step(x, pairs, change, reach, term, descent)
    for row in range(len(margin)):
        margin[row] += change[row]


TASK_ROWS = 8192


@parallel
def sum_ramps(
    block: int,
    member: int,
    block_starts: Ints,
    raw: Matrix | SparseMatrix,
    curve: MonotoneSpline,
    pairs: Floats,
    sums: Floats,
) -> None:
    """Add a block's rows to `sums[block]`, ramp by ramp."""
    for row in range(block_starts[block], block_starts[block + 1]):
        ramp, share = place_on_ramp(read_cell(raw, row, curve.column), curve.knots)
        add_to_ramp(sums[block, ramp], pairs[2 * row], pairs[2 * row + 1], share)


@parallel
def add_ramps(
    task: int,
    member: int,
    raw: Matrix | SparseMatrix,
    curve: MonotoneSpline,
    feet: Floats,
    rises: Floats,
    margin: Floats,
) -> None:
    """Add a curve, given each ramp's foot and rise, to some of a table's margins."""
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(margin))):
        ramp, share = place_on_ramp(read_cell(raw, row, curve.column), curve.knots)
        margin[row] += feet[ramp] + share * rises[ramp]
