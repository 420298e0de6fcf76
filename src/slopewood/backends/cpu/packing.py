"""Rounding gradients and Hessians to the integers that histograms add up."""

import math
from typing import NamedTuple

from slopewood.arrays import Floats, Ints
from slopewood.errors import DataError
from slopewood.jit import kernel, rule, step
from slopewood.simd import Vector, lane, load, store, to_int, unzip, vector

CHUNK_BITS = 13
CHUNK = 2**CHUNK_BITS  # rows that packed cells take between flushes
COUNT_BITS = CHUNK_BITS + 1
_WIDE_BITS = 35  # a chunk's Hessians, shifted above its count, stay within 63 bits
_PROBES = 512


class Packed(NamedTuple):
    """Each row's gradient and Hessian, times two powers of two and rounded.

    A narrow row packs both into one word. A wide one has two, for more digits and a row count.
    """

    words: Ints  # (planes, words): a tree with vector leaves has a plane for each output
    grad_scale: float
    hess_scale: float
    is_wide: bool


@rule
def _round(pairs: Vector, packed: Packed) -> tuple[Vector, Vector]:
    grad, hess = unzip(pairs)
    # A Hessian of at least 1 makes a positive sum mean that there are rows.
    return to_int(grad * packed.grad_scale), to_int(max(hess * packed.hess_scale, 1.0))


@step
def pack_rows(pairs: Floats, start: int, stop: int, packed: Packed) -> None:
    """Fill in the words of a range of rows."""
    whole = start if packed.is_wide else start + (stop - start) // 8 * 8
    for plane in range(len(pairs)):
        own, words = pairs[plane], packed.words[plane]
        for row in range(start, whole, 8):
            grad, hess = _round(load(own, 2 * row, 16), packed)
            store(words, row, (grad << 32) + hess)
        for row in range(whole, stop):
            grad, hess = _round(load(own, 2 * row, 2), packed)
            if packed.is_wide:
                store(words, 2 * row, vector((lane(grad, 0), (lane(hess, 0) << COUNT_BITS) + 1)))
            else:
                store(words, row, (grad << 32) + hess)


@kernel
def _survey(pairs: Floats, stride: int, peaks: Floats, faint: float) -> tuple[float, float, bool]:
    """The two peaks, and whether over a quarter of the rows are below `faint` times one."""
    grad = hess = 0.0
    for plane in range(len(peaks)):
        for block in range(peaks.shape[1]):
            grad, hess = max(grad, peaks[plane, block, 0]), max(hess, peaks[plane, block, 1])
    n_counted = n_faint = 0
    for row in range(0, pairs.shape[1] // 2, stride):
        size = curvature = 0.0
        for plane in range(len(pairs)):
            size = max(size, abs(pairs[plane, 2 * row]))
            curvature = max(curvature, pairs[plane, 2 * row + 1])
        n_counted += (size > 0) | (curvature > 0)
        n_faint += (size > 0) & (size < faint * grad) | (curvature > 0) & (curvature < faint * hess)
    return grad, hess, 4 * n_faint > n_counted


def probe_stride(n_rows: int) -> int:
    """Every so many rows are looked at to choose a cell."""
    return n_rows // _PROBES | 1


def choose_scale(
    pairs: Floats, stride: int, n_rows: int, peaks: Floats, needs_counts: bool, words: Ints
) -> Packed:
    """The finest scale that cannot overflow, in the narrowest cell that keeps rows apart."""
    row_bits = (n_rows - 1).bit_length()
    bits = 31 - min(max(row_bits, 1), CHUNK_BITS)
    grad, hess, is_uneven = _survey(pairs, stride, peaks, 2.0 ** (4 - bits))
    if not math.isfinite(grad * 2.0**32 + hess * 2.0**32):
        raise DataError("the gradients overflowed; lower learning_rate or rescale the target.")
    is_wide = is_uneven or needs_counts
    if is_wide:
        bits = min(_WIDE_BITS, 53 - row_bits)  # sums over all rows stay exact in float64

    def scale(peak: float) -> float:
        # The factor keeps a peak just under a power of two from being rounded up to it.
        return math.ldexp(1.0, min(bits - math.frexp(peak * 1.001)[1], 1000))

    return Packed(words, scale(grad), scale(hess), is_wide)
