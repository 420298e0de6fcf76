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


@inline_jit
def _scale_for(largest: float, bits: int) -> float:
    # The factor keeps a value just under a power of two from being rounded up to it.
    return math.ldexp(1.0, min(bits - math.frexp(largest * 1.001)[1], 1000))


@gil_kernel
def _find_scales(
    pairs: Floats, stride: int, row_bits: int, max_abs: Floats, needs_counts: bool
) -> tuple[float, float, bool]:
    """The fields of a `QuantizationScale`. The scales are 0 if the gradients are too large."""
    bits = 31 - min(max(row_bits, 1), CHUNK_BITS)
    small = 16.0 / (1 << bits)  # below this share of the largest value, most digits are lost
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
    if not max_grad * 2.0**32 + max_hess * 2.0**32 < math.inf:
        return 0.0, 0.0, False
    is_wide = needs_counts or 4 * n_small > n_nonzero
    if is_wide:
        bits = min(_WIDE_BITS, 53 - row_bits)  # sums over all rows stay exact in float64
    return _scale_for(max_grad, bits), _scale_for(max_hess, bits), is_wide


def scale_stride(n_rows: int) -> int:
    """The distance between the rows that `choose_scale` samples."""
    return n_rows // _SAMPLE_ROWS | 1


def choose_scale(
    pairs: Floats, stride: int, n_rows: int, max_abs: Floats, needs_counts: bool
) -> QuantizationScale:
    """The finest scale that cannot overflow. Rows are narrow unless that loses too many digits."""
    found = _find_scales(pairs, stride, (n_rows - 1).bit_length(), max_abs, needs_counts)
    if not found[0]:
        raise DataError.of("the gradients overflowed; lower {learning_rate} or rescale the target.")
    return QuantizationScale(*found)
