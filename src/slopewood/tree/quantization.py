"""Gradient quantization: the scales at which gradients and Hessians are rounded to integers.

Histograms add up those integers, so their sums are exact in any order. A narrow row packs both into
one 64-bit word. A wide row takes two words, for more digits and a row count.
"""

import math
from typing import NamedTuple

from slopewood._runtime.arrays import Floats
from slopewood._runtime.jit import gil_kernel, inline_jit
from slopewood.errors import DataError

CHUNK_BITS = 13  # 32 bits can hold a sum of narrow values over 2 ** CHUNK_BITS rows
_WIDE_BITS = 35  # a chunk's Hessians, shifted above its row count, stay within 63 bits
_SAMPLE_ROWS = 512


class QuantizationScale(NamedTuple):
    """The powers of two that gradients and Hessians are multiplied by, and the width of a row."""

    grad_scale: float
    hess_scale: float
    is_wide: bool


@inline_jit
def scaled(grad: float, hess: float, scale: QuantizationScale) -> tuple[float, float]:
    """A row's values, ready to be rounded to the nearest integer. This also takes vectors."""
    # Every Hessian is at least 1, so a positive sum means that there are rows.
    return grad * scale.grad_scale, max(hess * scale.hess_scale, 1.0)


@gil_kernel
def _measure(
    pairs: Floats, stride: int, max_abs: Floats, small: float
) -> tuple[float, float, bool]:
    """The largest gradient and Hessian, and whether many rows would lose most of their digits.

    That is so if over a quarter of the sampled rows are below `small` times the largest value.
    """
    max_grad = max_hess = 0.0
    for output in range(len(max_abs)):
        for block in range(max_abs.shape[1]):
            max_grad = max(max_grad, max_abs[output, block, 0])
            max_hess = max(max_hess, max_abs[output, block, 1])
    n_nonzero = n_small = 0
    for row in range(0, pairs.shape[1] // 2, stride):
        grad = hess = 0.0
        for output in range(len(pairs)):
            grad = max(grad, abs(pairs[output, 2 * row]))
            hess = max(hess, pairs[output, 2 * row + 1])
        n_nonzero += (grad > 0) | (hess > 0)
        n_small += (grad > 0) & (grad < small * max_grad) | (hess > 0) & (hess < small * max_hess)
    return max_grad, max_hess, 4 * n_small > n_nonzero


def scale_stride(n_rows: int) -> int:
    """The distance between the rows that `choose_scale` samples."""
    return n_rows // _SAMPLE_ROWS | 1


def choose_scale(
    pairs: Floats, stride: int, n_rows: int, max_abs: Floats, needs_counts: bool
) -> QuantizationScale:
    """The finest scale that cannot overflow. Rows are narrow unless that loses too many digits."""
    row_bits = (n_rows - 1).bit_length()
    bits = 31 - min(max(row_bits, 1), CHUNK_BITS)
    max_grad, max_hess, underflows = _measure(pairs, stride, max_abs, 2.0 ** (4 - bits))
    if not math.isfinite(max_grad * 2.0**32 + max_hess * 2.0**32):
        raise DataError.of("the gradients overflowed; lower {learning_rate} or rescale the target.")
    is_wide = underflows or needs_counts
    if is_wide:
        bits = min(_WIDE_BITS, 53 - row_bits)  # sums over all rows stay exact in float64

    def scale(largest: float) -> float:
        # The factor keeps a value just under a power of two from being rounded up to it.
        return math.ldexp(1.0, min(bits - math.frexp(largest * 1.001)[1], 1000))

    return QuantizationScale(scale(max_grad), scale(max_hess), is_wide)
