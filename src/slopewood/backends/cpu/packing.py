"""Rounding gradients and Hessians to the integers that histograms add up."""

from typing import NamedTuple

from slopewood.arrays import Floats, Ints
from slopewood.growth.rounding import CHUNK_BITS, scaled
from slopewood.jit import rule, step
from slopewood.simd import Vector, lane, load, store, to_int, unzip, vector

CHUNK = 2**CHUNK_BITS  # rows that packed cells take between flushes
COUNT_BITS = CHUNK_BITS + 1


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
    grad, hess = scaled(grad, hess, packed.grad_scale, packed.hess_scale)
    return to_int(grad), to_int(hess)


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
