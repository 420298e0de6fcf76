"""Passes over the rows for the linear booster, for trends and for monotone splines."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records, SparseMatrix
from slopewood._runtime.jit import internal_jit, kernel, unsigned
from slopewood._runtime.numba_hooks import with_fixed_types
from slopewood._runtime.parallel import parallel
from slopewood._runtime.simd import load, splat, store, total, unzip
from slopewood.data.binning import stack_sparse
from slopewood.data.readers import refuse_rows
from slopewood.data.table import Table
from slopewood.errors import column_text
from slopewood.model.ensemble import TERM
from slopewood.predict.reference import read_cell
from slopewood.tree.coordinate_descent import MAX_CELL, DescentParams, intercept_step, slope_step
from slopewood.tree.monotone_spline import MonotoneSpline, add_to_segment, find_segment

TASK_ROWS = 8192
_WIDTH = 8
# A term that is not clamped to the training range is clipped at this many standard deviations, so
# that it stays finite and monotone for infinite inputs.
_MAX_DEVIATIONS = 1e100


class _Columns(NamedTuple):
    """The standardised values of all tables, column by column."""

    cells: Floats
    starts: Ints
    rows: Ints  # by cell; empty for dense columns, which are padded to whole vectors
    max_abs: Floats  # by column, over the training rows


class CoordinateDescent:
    """The CPU's `LinearSolver`. It reads the gradients in `pairs`, and updates `margin`."""

    def __init__(
        self,
        tables: Sequence[Table],
        weight: Floats | None,
        columns: Array,
        is_clamped: Array,
        pairs: Floats,
        margin: Floats,
    ) -> None:
        self._columns, self.terms, self.deviations = _standardise_columns(
            tables, weight, columns, is_clamped
        )
        self._kernel = with_fixed_types(_descend)
        self._pairs = pairs
        self._margin = margin
        self._change = np.zeros(margin.shape[1] + _WIDTH)

    def descend(self, output: int, params: DescentParams) -> Floats:
        steps, pairs = np.zeros(1 + len(params.slopes)), self._pairs[output]
        self._kernel(self._columns, pairs, params, self._margin[output], self._change, steps)
        return steps


def _standardise(
    values: Floats, weight: Floats, zero_weight: float, is_clamped: bool, term: Records
) -> tuple[float, float]:
    """Standardise `values` in place, and fill in the term, from the training values that lead them.

    `zero_weight` is the weight of a sparse column's implicit zeros. If there are any, the centre is
    0, which keeps the column sparse. Returns the standard deviation and the largest magnitude.
    """
    train = values[: len(weight)]
    is_used = np.isfinite(train) & (weight > 0)
    np.clip(values, -MAX_CELL, MAX_CELL, out=values)
    train, weight = (train, weight) if is_used.all() else (train[is_used], weight[is_used])
    if zero_weight or not len(train):
        train, weight = np.append(train, 0.0), np.append(weight, zero_weight or 1.0)
    low, high = train.min(), train.max()
    unit = high / 2 - low / 2 or 1.0
    scaled = (train - low) / unit
    mean = (scaled * weight).sum() / weight.sum()
    deviation = unit * np.sqrt(((scaled - mean) ** 2 * weight).sum() / weight.sum())
    if deviation < 1 / MAX_CELL:  # the column is constant, or too small for a finite slope
        deviation = 1.0
    centre = term["centre"] = 0.0 if zero_weight else low + unit * mean
    max_abs = max(high - centre, centre - low) / deviation
    if not is_clamped:
        far = _MAX_DEVIATIONS * min(deviation, 2 * MAX_CELL / _MAX_DEVIATIONS)
        low, high = np.clip([centre - far, centre + far], -MAX_CELL, MAX_CELL)
    term["low"], term["high"] = low, high
    np.clip(values, term["low"], term["high"], out=values)
    values -= centre
    values /= deviation
    values[np.isnan(values)] = 0.0
    return deviation, max_abs


def _standardise_columns(
    tables: Sequence[Table], weight: Floats | None, columns: Array, is_clamped: Array
) -> tuple[_Columns, Records, Floats]:
    """The standardised columns, their terms and their standard deviations."""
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
    terms, (deviations, max_abs) = np.zeros(len(columns), TERM), np.ones((2, len(columns)))
    terms["column"] = columns
    total_weight, n_active = weight.sum(), np.count_nonzero(weight)
    for j, column in enumerate(columns.tolist()):
        values = cells[starts[j] : starts[j + 1]][:n_rows]
        cell_weight, zero_weight = weight, 0.0
        if train.sparse is None:
            np.concatenate([table.column(column) for table in tables], out=values)
        else:
            stored = rows[starts[j] : starts[j + 1]]
            cell_weight = weight[stored[stored < train.n_rows]]
            if np.count_nonzero(cell_weight) < n_active:
                zero_weight = max(total_weight - cell_weight.sum(), 1e-300)
        if not is_clamped[j] and np.isinf(values[: len(cell_weight)]).any():
            raw, what = train.column(column), column_text(train.schema.name(column))
            refuse_rows(np.isinf(raw) & (weight > 0), raw, what, "finite to be extrapolated")
        deviations[j], max_abs[j] = _standardise(
            values, cell_weight, zero_weight, is_clamped[j], terms[j]
        )
    return _Columns(cells, starts, rows, max_abs), terms, deviations


@internal_jit
def _dense_step(
    x: Floats, pairs: Floats, change: Floats, max_abs: float, term: int, params: DescentParams
) -> float:
    grad = hess = splat(0.0, _WIDTH)
    tail = len(pairs) // (2 * _WIDTH) * _WIDTH
    for row in range(0, tail, _WIDTH):
        (row_grad, row_hess), values = unzip(load(pairs, 2 * row, 16)), load(x, row, _WIDTH)
        grad += (row_grad + row_hess * load(change, row, _WIDTH)) * values
        hess += row_hess * values * values
    grad_sum, hess_sum = total(grad), total(hess)
    for row in range(tail, len(pairs) // 2):
        grad_sum += (pairs[2 * row] + pairs[2 * row + 1] * change[row]) * x[row]
        hess_sum += pairs[2 * row + 1] * x[row] * x[row]
    size = slope_step(grad_sum, hess_sum, max_abs, term, params)
    for row in range(0, len(x) if size else 0, _WIDTH):
        store(change, row, load(change, row, _WIDTH) + size * load(x, row, _WIDTH))
    return size


@internal_jit
def _sparse_step(
    x: Floats,
    rows: Ints,
    pairs: Floats,
    change: Floats,
    max_abs: float,
    term: int,
    params: DescentParams,
) -> float:
    grad = hess = 0.0
    for i in range(len(x)):
        if 2 * rows[i] < len(pairs):
            row_hess = pairs[unsigned(2 * rows[i] + 1)]
            grad += (pairs[unsigned(2 * rows[i])] + row_hess * change[unsigned(rows[i])]) * x[i]
            hess += row_hess * x[i] * x[i]
    size = slope_step(grad, hess, max_abs, term, params)
    for i in range(len(x) if size else 0):
        change[unsigned(rows[i])] += size * x[i]
    return size


@kernel
def _descend(
    columns: _Columns,
    pairs: Floats,
    params: DescentParams,
    margin: Floats,
    change: Floats,
    steps: Floats,
) -> None:
    """Step the intercept, and then each slope.

    `change` holds the change in the margins so far. Each step sees the gradients updated for it, to
    first order.
    """
    sums = splat(0.0, 2)
    for at in range(0, len(pairs), 2):
        sums += load(pairs, at, 2)
    grad, hess = unzip(sums)
    steps[0] = intercept_step(total(grad), total(hess), params)
    for row in range(len(change)):
        change[row] = steps[0]
    for term in range(len(columns.max_abs)):
        start, stop, max_abs = columns.starts[term], columns.starts[term + 1], columns.max_abs[term]
        x, rows = columns.cells[start:stop], columns.rows[start:stop]
        if len(columns.rows):
            steps[term + 1] = _sparse_step(x, rows, pairs, change, max_abs, term, params)
        elif stop > start:
            steps[term + 1] = _dense_step(x, pairs, change, max_abs, term, params)
    for row in range(len(margin)):
        margin[row] += change[row]


@parallel
def sum_segments(
    block: int,
    thread: int,
    block_starts: Ints,
    raw: Matrix | SparseMatrix,
    spline: MonotoneSpline,
    pairs: Floats,
    sums: Floats,
) -> None:
    """Add each of a block's rows to its segment's sums in `sums[block]`."""
    for row in range(block_starts[block], block_starts[block + 1]):
        segment, t = find_segment(read_cell(raw, row, spline.column), spline.knots)
        add_to_segment(sums[block, segment], pairs[2 * row], pairs[2 * row + 1], t)


@parallel
def add_spline(
    task: int,
    thread: int,
    raw: Matrix | SparseMatrix,
    spline: MonotoneSpline,
    offsets: Floats,
    increments: Floats,
    margin: Floats,
) -> None:
    """Add a spline to some of a table's margins."""
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, len(margin))):
        segment, t = find_segment(read_cell(raw, row, spline.column), spline.knots)
        margin[row] += offsets[segment] + t * increments[segment]
