"""The scale at which gradients and Hessians are rounded to the integers that histograms add up."""

import math
from typing import NamedTuple

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import gil_kernel, inline_jit
from slopewood.errors import DataError

CHUNK_BITS = 13  # 32 bits hold a sum of narrow values over 2 ** CHUNK_BITS rows
_WIDE_BITS = 35  # a chunk's Hessians, shifted above its count, stay within 63 bits
_PROBES = 512


class QuantizationScale(NamedTuple):
    """Two powers of two, and whether the rounded values need more than a narrow cell."""

    grad_scale: float
    hess_scale: float
    is_wide: bool


@inline_jit
def scaled(grad: float, hess: float, grad_scale: float, hess_scale: float) -> tuple[float, float]:
    """A row's values, to be rounded to the nearest integer. This also takes vectors."""
    # A Hessian of at least 1 makes a positive sum mean that there are rows.
    return grad * grad_scale, max(hess * hess_scale, 1.0)


@gil_kernel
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
    pairs: Floats, stride: int, n_rows: int, peaks: Floats, needs_counts: bool
) -> QuantizationScale:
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

    return QuantizationScale(scale(grad), scale(hess), is_wide)
