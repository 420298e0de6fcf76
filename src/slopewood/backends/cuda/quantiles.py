"""Exact quantiles of each leaf's residuals, by radix selection: a byte at a time from the top.

Weights are rounded to integers of about 40 bits, so that their sums are the same in any order.

Most rows add to the same few counters, and atomics on one address in global memory run one at a
time. A block therefore sums its rows in a direct-mapped cache in shared memory, and adds each
cached counter to the global one once. Only a counter that finds its line taken goes there directly.
"""

from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Ints, Records
from slopewood._runtime.jit import inline_jit, signed
from slopewood.backends.cuda import device
from slopewood.backends.cuda.binning import DeviceTree, find_leaf
from slopewood.backends.cuda.blocks import rows_per_task, task_bounds
from slopewood.backends.cuda.device import (
    THREADS,
    Buffer,
    CooperativeKernel,
    DeviceArray,
    Kernel,
    cuda,
    device_function,
)
from slopewood.backends.cuda.gradients import RowValues, row_value
from slopewood.tree.leaf_values import quantile_rank

_RADIX = 256
_CACHE_LINES = 2039  # a prime, so that the same digit of different selections seldom shares a line
_MAX_INT64 = 2**63 - 1
# A leaf's counters. The first two are sums and the others maxima, so all of them start at 0.
_SIZE, _WEIGHT, _HEAVIEST, _LIGHTEST_COMPLEMENT, _N_TOTALS = range(5)
_SELECTION = np.dtype(
    [
        ("rank", "i8"),  # the cumulative weight that it must still reach
        ("floor", "i8"),  # the smallest key that it may still find
    ],
    align=True,
)


class _WeightedRows(NamedTuple):
    """The training rows, for finding quantiles."""

    residuals: Ints  # (outputs, rows): the floats' bits
    weight: RowValues
    weight_scale: float
    leaves: Array  # by row
    task_rows: int


class _Selections(NamedTuple):
    """The state of the radix selections. Each node has two, for the values to interpolate."""

    records: Records
    n_selections: int
    counts: Ints  # (selections, _RADIX): the weight of each value of the current byte


class _Cache(NamedTuple):
    """A block's cache of some counters in global memory."""

    counters: Ints
    indices: Ints  # by line: the counter that it holds, or -1
    values: Ints
    are_leaf_totals: bool  # if not, all the counters are sums


@device_function
def _new_cache(counters: Ints, are_leaf_totals: bool) -> _Cache:
    indices = cuda.shared.array(_CACHE_LINES, np.int64)
    return _Cache(counters, indices, cuda.shared.array(_CACHE_LINES, np.int64), are_leaf_totals)


@device_function
def _clear(cache: _Cache) -> None:
    for line in range(cuda.threadIdx.x, _CACHE_LINES, THREADS):
        cache.indices[line], cache.values[line] = -1, 0
    cuda.syncthreads()


@device_function
def _update(cache: _Cache, index: int, target: Ints, at: int, amount: int) -> None:
    """Update the counter `index`, which is kept at `target[at]`."""
    if cache.are_leaf_totals and index % _N_TOTALS >= _HEAVIEST:
        cuda.atomic.max(target, at, amount)
    else:
        cuda.atomic.add(target, at, amount)


@device_function
def _count(cache: _Cache, index: int, amount: int) -> None:
    line = index % _CACHE_LINES
    holder = cuda.atomic.cas(cache.indices, line, -1, index)
    if holder < 0 or holder == index:
        _update(cache, index, cache.values, line, amount)
    else:
        _update(cache, index, cache.counters, index, amount)


@device_function
def _flush(cache: _Cache) -> None:
    cuda.syncthreads()
    for line in range(cuda.threadIdx.x, _CACHE_LINES, THREADS):
        index = cache.indices[line]
        if index >= 0:
            _update(cache, index, cache.counters, index, cache.values[line])


@inline_jit
def _sort_key(bits: Any) -> Any:
    """Map a float's bits to an integer that sorts the same way, or back. This also takes arrays."""
    return bits ^ (bits >> 63 & _MAX_INT64)


@inline_jit
def _rounded_weight(rows: _WeightedRows, row: int) -> int:
    weight = row_value(rows.weight, row)
    return round(max(weight * rows.weight_scale, 1.0)) if weight > 0 else 0


@Kernel
def _weigh_leaves(tree: DeviceTree, rows: _WeightedRows, totals: Ints) -> None:
    """Find each row's leaf, and each leaf's totals. Without weights, only rows are counted."""
    cache = _new_cache(totals, True)
    _clear(cache)
    start, stop = task_bounds(len(rows.leaves), cuda.blockIdx.x, rows.task_rows)
    for row in range(start + cuda.threadIdx.x, stop, THREADS):
        leaf = rows.leaves[row] = find_leaf(tree, row)
        weight = _rounded_weight(rows, row)
        if weight:
            _count(cache, leaf * _N_TOTALS + _SIZE, signed(1))
        if weight and rows.weight.step:
            _count(cache, leaf * _N_TOTALS + _WEIGHT, weight)
            _count(cache, leaf * _N_TOTALS + _HEAVIEST, weight)
            _count(cache, leaf * _N_TOTALS + _LIGHTEST_COMPLEMENT, _MAX_INT64 - weight)
    _flush(cache)


@device_function
def _count_digits(rows: _WeightedRows, output: int, selections: _Selections, shift: int) -> None:
    cache, n_rows = _new_cache(selections.counts, False), len(rows.leaves)
    _clear(cache)
    for row in range(cuda.grid(1), n_rows, cuda.gridsize(1)):
        top = _sort_key(rows.residuals[output, row]) >> shift
        weight = _rounded_weight(rows, row)
        for index in range(2 * rows.leaves[row], 2 * rows.leaves[row] + 2):
            floor = selections.records[index].floor >> shift
            if weight and floor <= top <= floor + (_RADIX - 1):
                _count(cache, index * _RADIX + (top - floor), weight)
    _flush(cache)


@device_function
def _choose_digits(selections: _Selections, shift: int) -> None:
    """Narrow each selection to the digit at which it reaches its rank, and clear its counts."""
    for index in range(cuda.grid(1), selections.n_selections, cuda.gridsize(1)):
        selection = selections.records[index]
        remaining, chosen = selection.rank, 0
        for digit in range(_RADIX):
            count = selections.counts[index * _RADIX + digit]
            selections.counts[index * _RADIX + digit] = 0
            if count and remaining > 0:
                selection.rank, chosen = remaining, digit
                remaining = remaining - count
        selection.floor = (selection.floor >> shift) + chosen << shift


@CooperativeKernel
def _select(rows: _WeightedRows, output: int, selections: _Selections) -> None:
    """Raise each selection's floor to the key at its rank."""
    grid = cuda.cg.this_grid()
    for at in range(cuda.grid(1), selections.n_selections * _RADIX, cuda.gridsize(1)):
        selections.counts[at] = 0
    for shift in range(56, -1, -8):
        grid.sync()
        _count_digits(rows, output, selections, shift)
        grid.sync()
        _choose_digits(selections, shift)


class QuantileFinder:
    """Finds quantiles of each leaf's residuals, over all its training rows, sampled or not."""

    def __init__(self, weight: RowValues, residuals: DeviceArray, total_weight: float) -> None:
        n_rows = residuals.shape[1]
        self._rows = _WeightedRows(
            residuals=residuals.view(np.int64),
            weight=weight,
            weight_scale=2.0 ** (61 - int(total_weight).bit_length()) if weight.step else 1.0,
            leaves=device.empty((n_rows,), np.int32),
            task_rows=rows_per_task(n_rows),
        )
        self._n_tasks = -(-n_rows // self._rows.task_rows)
        self._totals, self._counts = Buffer(np.int64), Buffer(np.int64)
        self._selections = Buffer(_SELECTION)

    def _leaf_totals(self, tree: DeviceTree, n_nodes: int) -> Ints:
        totals = self._totals.put(np.zeros((n_nodes, _N_TOTALS), np.int64))
        _weigh_leaves.launch(self._n_tasks, tree, self._rows, totals)
        return device.read(totals, (n_nodes, _N_TOTALS))

    def set_values(self, nodes: Records, tree: DeviceTree, output: int, level: float) -> None:
        """Set each leaf's value."""
        totals = self._leaf_totals(tree, len(nodes))
        records = np.zeros((len(nodes), 2), _SELECTION)
        records["floor"] = -_MAX_INT64 - 1
        leaves = np.flatnonzero(totals[:, _SIZE])
        fractions = np.zeros(len(nodes))
        for leaf in leaves.tolist():
            total = totals[leaf].tolist()
            heaviest, lightest = total[_HEAVIEST], _MAX_INT64 - total[_LIGHTEST_COMPLEMENT]
            if not self._rows.weight.step:
                heaviest = lightest = 1
            rank = quantile_rank(level, total[_SIZE], total[_WEIGHT], lightest == heaviest)
            if lightest == heaviest:
                records["rank"][leaf] = int(rank) * lightest, (int(rank) + 1) * lightest
                fractions[leaf] = rank % 1
            else:
                records["rank"][leaf] = max(np.ceil(rank), 1)
        counts = self._counts.reserve(records.size * _RADIX)
        selections = _Selections(self._selections.put(records), records.size, counts)
        _select(self._rows, output, selections)
        keys = device.read(selections.records, records.shape)["floor"][leaves]
        low, high = _sort_key(keys).view(np.float64).T
        nodes["value"][leaves] = low + fractions[leaves] * (high - low)
