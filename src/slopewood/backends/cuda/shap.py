"""TreeSHAP on the GPU, with a thread for each row and each part of the ensemble.

SHAP values add up over trees, so dividing the trees lets even a few rows keep the GPU busy.

This compiles the CPU's code, with each SIMD vector replaced by a single float. Back ends do not
import `explain`, so the module that holds that code is passed in.
"""

from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import inline_jit, signed, specialise
from slopewood.backends.cuda import device
from slopewood.backends.cuda.device import Kernel, cuda, device_copy

_SCRATCH_BYTES = 2**28
_WANTED_THREADS = 2**17  # about four blocks for each multiprocessor of a large GPU


@inline_jit
def _load(array: Floats, index: int, width: int) -> float:
    return array[index]


@inline_jit
def _store(array: Floats, index: int, value: float) -> None:
    array[index] = value


@inline_jit
def _splat(value: float, width: int) -> float:
    return value


@inline_jit
def _only_lane(value: float) -> float:
    return value


# As in Python and on vectors, a NaN on the left stays. CUDA's min and max would drop it.
@inline_jit
def _min(left: float, right: float) -> float:
    return right if right < left else left


@inline_jit
def _max(left: float, right: float) -> float:
    return right if right > left else left


_ONE_LANE = {
    "LANES": 1,
    "load": _load,
    "store": _store,
    "splat": _splat,
    "count": _only_lane,
    "total": _only_lane,
    "min": _min,
    "max": _max,
}


class _Inputs(NamedTuple):
    """The rows to explain, and what they are compared with."""

    cells: Floats
    background: Floats
    n_background: int


class _PartResults(NamedTuple):
    """What each part of the ensemble contributes. A part is a run of `part_trees` trees."""

    values: Floats  # (parts, rows, outputs, players)
    pairs: Floats  # (parts, rows, outputs, n_pairs)
    n_pairs: int
    part_trees: int  # a multiple of the number of outputs


_sweep: Any = None  # `specialise` binds this in the copy of `_sweep_rows`


def _sweep_rows(plan: Any, inputs: _Inputs, results: _PartResults, scratch: Floats) -> None:
    """Each thread's scratch space is a column, so that a warp reads neighbouring cells."""
    thread, n_threads, n_rows = cuda.grid(1), scratch.shape[1], len(inputs.cells)
    if thread >= n_threads:
        return
    column = scratch[:, thread]
    for at in range(len(column)):
        column[at] = 0.0
    work = _sweep.carve(column, plan, results.values.shape[3], inputs.n_background > 0)
    background = inputs.background[: inputs.n_background]
    for item in range(thread, len(results.values) * n_rows, n_threads):
        part, row = divmod(item, n_rows)  # the threads of a warp walk the same trees
        first_tree = part * results.part_trees
        part_plan = _sweep.ShapPlan(
            splits=plan.splits,
            lookups=plan.lookups,
            bits=plan.bits,
            leaves=plan.leaves,
            slopes=plan.slopes,
            trees=plan.trees[first_tree : first_tree + results.part_trees + 1],
            points=plan.points,
            weights=plan.weights,
            n_strips=plan.n_strips,
            n_slots=plan.n_slots,
            max_slopes=plan.max_slopes,
        )
        values, pairs = results.values[part], results.pairs[part, :, :, : results.n_pairs]
        _sweep.sweep_run(part_plan, inputs.cells, background, row, signed(1), values, pairs, work)


@Kernel
def _sum_parts(by_part: Floats) -> None:
    """Add the later parts to the first, in order."""
    rest, column = divmod(cuda.grid(1), by_part.shape[3])
    row, output = divmod(rest, by_part.shape[2])
    for part in range(1, len(by_part) if row < by_part.shape[1] else 0):
        by_part[0, row, output, column] += by_part[part, row, output, column]


@cache
def _kernel(sweep: ModuleType) -> Kernel:
    one_lane = device_copy(sweep, **_ONE_LANE)
    return Kernel(specialise(_sweep_rows, "sweep_rows", sweep.sweep_run, _sweep=one_lane))


class DeviceSweeper:
    """Holds a plan and any background rows on the device."""

    def __init__(self, sweep: ModuleType, plan: Any, background: Floats) -> None:
        self._sweep = sweep
        self._n_trees = len(plan.trees) - 1
        self._n_background = len(background)
        self._plan = plan._make(device.upload(p) if isinstance(p, np.ndarray) else p for p in plan)
        self._background = device.upload(background)

    def __call__(self, cells: Floats, values: Floats, pairs: Floats) -> None:
        """Fill in `values` (rows, outputs, players) and `pairs` (rows, outputs, players² or 0)."""
        if not values.size:
            return
        n_rows, n_outputs, n_players = values.shape
        n_pairs = pairs.shape[2]
        scratch_size = self._sweep.count_vectors(self._plan, n_players, n_pairs)
        thread_bytes = 8 * (scratch_size + n_outputs * (n_players + n_pairs))
        max_threads = max(min(_SCRATCH_BYTES // thread_bytes, _WANTED_THREADS), 1)
        n_rounds = max(-(-self._n_trees // n_outputs), 1)
        part_rounds = -(-n_rounds // max(max_threads // n_rows, 1))
        n_parts = -(-n_rounds // part_rounds)
        n_threads = min(n_parts * n_rows, max_threads)
        inputs = _Inputs(device.upload(cells), self._background, self._n_background)
        results = _PartResults(
            values=device.empty((n_parts, n_rows, n_outputs, n_players), np.float64),
            pairs=device.empty((n_parts, n_rows, n_outputs, n_pairs), np.float64),
            n_pairs=n_pairs,
            part_trees=part_rounds * n_outputs,
        )
        scratch = device.empty((scratch_size, n_threads), np.float64)
        _kernel(self._sweep).each(n_threads, self._plan, inputs, results, scratch)
        for total, by_part in (values, results.values), (pairs, results.pairs):
            _sum_parts.each(total.size, by_part)
            total[:] = device.read(by_part, total.shape)
