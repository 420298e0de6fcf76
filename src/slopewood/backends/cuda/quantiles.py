"""Exact quantiles of each leaf's residuals, found a byte at a time from the top.

Weights are rounded to integers of about 40 bits, so that their sums are the same in any order.
"""

import numpy as np

from slopewood.arrays import Array, Ints, Records
from slopewood.backends.cuda import device
from slopewood.backends.cuda.bins import find_leaf
from slopewood.backends.cuda.device import Buffer, DeviceArray, Kernel, cuda
from slopewood.backends.cuda.gradients import ByRow, of_row
from slopewood.growth.values import quantile_rank
from slopewood.jit import rule

_DIGITS = 256
_SIZE, _MASS, _LIGHTEST, _HEAVIEST, _N_FACTS = range(5)
_LARGEST = 2**63 - 1


@rule
def _in_order(bits: int) -> int:
    """A float's bits as an integer in the same order, and back. This also takes arrays."""
    return bits ^ (bits >> 63 & _LARGEST)


@rule
def _mass(weight: ByRow, row: int, unit: float) -> int:
    own = of_row(weight, row)
    return round(max(own * unit, 1.0)) if own > 0 else 0


@Kernel
def _weigh_leaves(
    nodes: Records,
    splits: Records,
    bins: Ints,
    weight: ByRow,
    unit: float,
    ends: Array,
    facts: Ints,
) -> None:
    row = cuda.grid(1)
    if row < len(ends):
        leaf = ends[row] = find_leaf(nodes, splits, bins, row)
        mass = _mass(weight, row, unit)
        if mass:
            cuda.atomic.add(facts, leaf * _N_FACTS + _SIZE, 1)
        if mass and weight.step:
            cuda.atomic.add(facts, leaf * _N_FACTS + _MASS, mass)
            cuda.atomic.min(facts, leaf * _N_FACTS + _LIGHTEST, mass)
            cuda.atomic.max(facts, leaf * _N_FACTS + _HEAVIEST, mass)


@Kernel
def _count_digits(
    residuals: Ints,
    output: int,
    ends: Array,
    weight: ByRow,
    unit: float,
    floors: Ints,
    shift: int,
    counts: Ints,
) -> None:
    """Each leaf has two searches. `floors` are the least values that each may still find."""
    row = cuda.grid(1)
    if row < len(ends):
        top = _in_order(residuals[output, row]) >> shift
        mass = _mass(weight, row, unit)
        for search in range(2 * ends[row], 2 * ends[row] + 2):
            floor = floors[search] >> shift
            if mass and floor <= top <= floor + (_DIGITS - 1):
                cuda.atomic.add(counts, search * _DIGITS + (top - floor), mass)


@Kernel
def _choose_digits(n_searches: int, ranks: Ints, floors: Ints, shift: int, counts: Ints) -> None:
    """Narrow each search to the digit in which it reaches its rank, and clear its counts."""
    search = cuda.grid(1)
    if search < n_searches:
        left = ranks[search]
        chosen = 0
        for digit in range(_DIGITS):
            count = counts[search * _DIGITS + digit]
            counts[search * _DIGITS + digit] = 0
            if count and left > 0:
                ranks[search] = left
                left = left - count
                chosen = digit
        floors[search] = (floors[search] >> shift) + chosen << shift


class QuantileFinder:
    """For the training rows, sampled or not."""

    def __init__(self, bins: DeviceArray, weight: ByRow, residuals: DeviceArray, mass: float):
        self._bins = bins
        self._weight = weight
        self._residuals = residuals.view(np.int64)
        self._n_rows = residuals.shape[1]
        self._unit = 2.0 ** (61 - int(mass).bit_length()) if weight.step else 1.0
        self._ends = device.empty((self._n_rows,), np.int32)
        self._facts, self._ranks, self._floors, self._counts = (Buffer(np.int64) for _ in range(4))

    def _weigh(self, tree: tuple[DeviceArray, DeviceArray], n_nodes: int) -> Ints:
        facts = np.zeros((n_nodes, _N_FACTS), np.int64)
        facts[:, _LIGHTEST], facts[:, _HEAVIEST] = (_LARGEST, 0) if self._weight.step else (1, 1)
        found = self._facts.put(facts)
        weight = self._weight, self._unit
        _weigh_leaves.each(self._n_rows, *tree, self._bins, *weight, self._ends, found)
        return device.read(found, facts.shape)

    def set_values(
        self, nodes: Records, tree: tuple[DeviceArray, DeviceArray], output: int, level: float
    ) -> None:
        """Set each leaf's value. `tree` is the nodes and their splits on the device."""
        facts = self._weigh(tree, len(nodes))
        ranks = np.zeros((len(nodes), 2), np.int64)
        leaves = np.flatnonzero(facts[:, _SIZE])
        shares = np.zeros(len(nodes))
        for leaf in leaves.tolist():
            size, mass, lightest, heaviest = facts[leaf].tolist()
            rank = quantile_rank(level, size, mass, lightest == heaviest)
            if lightest == heaviest:
                ranks[leaf] = int(rank) * lightest, (int(rank) + 1) * lightest
                shares[leaf] = rank % 1
            else:
                ranks[leaf] = max(np.ceil(rank), 1)
        wanted = self._ranks.put(ranks)
        floors = self._floors.put(np.full(ranks.shape, -_LARGEST - 1))
        counts = self._counts.put(np.zeros(ranks.size * _DIGITS, np.int64))
        rows = self._residuals, output, self._ends, self._weight, self._unit
        for shift in range(56, -1, -8):
            _count_digits.each(self._n_rows, *rows, floors, shift, counts)
            _choose_digits.each(ranks.size, ranks.size, wanted, floors, shift, counts)
        bits: Array = _in_order(device.read(floors, ranks.shape)[leaves])  # type: ignore[assignment, arg-type]
        low, high = bits.view(np.float64).T
        nodes["value"][leaves] = low + shares[leaves] * (high - low)
