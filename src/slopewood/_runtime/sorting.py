"""Sorting and selection for kernels, which cannot allocate and so work in the caller's memory."""

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.jit import inline_jit, internal_jit, unsigned


@inline_jit
def sorts_before(key: float, index: int, other_key: float, other_index: int) -> bool:
    """Compare two items by their keys, and break a tie by their indices."""
    return key < other_key or (key == other_key and index < other_index)


@internal_jit
def sort_by(keys: Floats, order: Ints) -> None:
    """Sort the indices in `order` by `sorts_before`. Shell sort is quick on nearly sorted input."""
    gap = 1
    while 12 * gap < len(order):
        gap = 3 * gap + 1
    while gap:
        for i in range(gap, len(order)):
            moved, j = order[unsigned(i)], i
            key = keys[unsigned(moved)]
            while j >= gap:
                other = order[unsigned(j - gap)]
                if sorts_before(keys[unsigned(other)], other, key, moved):
                    break
                order[unsigned(j)] = other
                j -= gap
            order[unsigned(j)] = moved
        gap //= 3


@internal_jit
def quickselect(values: Floats, weight: Floats, rank: float) -> tuple[float, float]:
    """The smallest value whose cumulative weight reaches `rank`, and the same for `rank + 1`.

    An empty `weight` means that all weights are 1, and only then is the second result meaningful.
    Both arrays are overwritten.
    """
    size, ceiling, is_weighted = len(values), np.inf, len(weight) > 0
    while True:
        a, b, c = values[size >> 2], values[size >> 1], values[3 * size >> 2]
        pivot = max(min(a, b), min(max(a, b), c))
        n_below = n_above = 0
        for i in range(size):
            n_below += values[i] < pivot
            n_above += values[i] > pivot
        below, reached = float(n_below), float(size - n_above)
        if is_weighted:
            below = reached = 0.0
            for i in range(size):
                below += weight[i] * (values[i] < pivot)
                reached += weight[i] * (values[i] <= pivot)
        goes_down = n_below > 0 and rank <= below
        if not goes_down and (n_above == 0 or rank <= reached):
            for i in range(size):
                ceiling = min(ceiling, values[i] if values[i] > pivot else np.inf)
            return pivot, pivot if rank + 1 <= reached or ceiling == np.inf else ceiling
        ceiling, rank = (pivot, rank) if goes_down else (ceiling, rank - reached)
        side, n_kept = -1.0 if goes_down else 1.0, 0
        for i in range(size):
            value = values[unsigned(n_kept)] = values[i]
            if is_weighted:
                weight[unsigned(n_kept)] = weight[i]
            n_kept += side * value > side * pivot
        size = n_kept
