"""Gradients and Hessians of all rows, and the scale at which histograms round them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.errors import DataError
from slopewood.jit import kernel, specialise, step, unsigned
from slopewood.losses import Loss, Pointwise, Softmax, UserLoss, softmax, softmax_derivatives
from slopewood.simd import lane, load, splat
from slopewood.spread import Board, parallel

CHUNK_BITS = 13
CHUNK = 2**CHUNK_BITS  # rows that packed cells take between flushes
_WIDE_BITS = 35  # a chunk's Hessians, shifted above its count, stay within 63 bits
_RUN = 512  # rows whose class probabilities stay in L1
_PROBES = 512


class Targets(NamedTuple):
    """What gradients are computed from, and where they go."""

    y: Floats
    weight: Floats  # empty if all are equal
    margin: Floats  # (outputs, rows)
    pairs: Floats  # (outputs, 2 * training rows): each gradient, followed by its Hessian
    peaks: Floats  # (outputs, blocks, 2): the largest of each
    block_starts: Ints


class Scale(NamedTuple):
    """Powers of two that turn gradients and Hessians into integers.

    A narrow cell packs both into 64 bits. A wide one has 128, for more digits and a row count.
    """

    grad: float
    hess: float
    is_wide: bool


@step
def _weigh(targets: Targets, block: int) -> None:
    """Apply a block's weights, and find its peaks."""
    start, stop = targets.block_starts[block], targets.block_starts[block + 1]
    for output in range(len(targets.pairs)):
        pairs = targets.pairs[output]
        for row in range(start, stop if len(targets.weight) else start):
            weight, at = targets.weight[unsigned(row)], unsigned(2 * row)
            pairs[at] = weight * pairs[at] if weight > 0 else 0.0
            pairs[at + unsigned(1)] *= weight
        wide, whole = splat(0.0, 16), start + (stop - start) // 8 * 8
        for row in range(start, whole, 8):
            values = load(pairs, 2 * row, 16)
            wide = max(wide, max(values, 0.0 - values))
        for part in range(2):
            peak = 0.0
            for i in range(8):
                peak = max(peak, lane(wide, 2 * i + part))
            for row in range(whole, stop):
                peak = max(peak, abs(pairs[2 * row + part]))
            targets.peaks[output, block, part] = peak


_derivatives: Any = None  # bound anew in each copy of `_pointwise`


def _pointwise(block: int, member: int, targets: Targets) -> None:
    start, stop = targets.block_starts[block], targets.block_starts[block + 1]
    y, margin = targets.y[start:stop], targets.margin[0, start:stop]
    pairs = targets.pairs[0, 2 * start :]
    for i in range(len(y)):
        pairs[2 * i], pairs[2 * i + 1] = _derivatives(y[i], margin[i])
    _weigh(targets, block)


@cache
def _pointwise_kernel(derivatives: Callable[..., Any]) -> Callable[..., None]:
    return parallel(specialise(_pointwise, derivatives.__name__, _derivatives=derivatives))


@parallel
def _multiclass(block: int, member: int, targets: Targets, scratch: Floats) -> None:
    n_classes, chances = len(targets.margin), scratch[member]
    for start in range(targets.block_starts[block], targets.block_starts[block + 1], _RUN):
        stop = min(start + _RUN, targets.block_starts[block + 1])
        softmax(targets.margin, start, stop, chances)
        y = targets.y[start:stop]
        for k in range(n_classes):
            own, pairs = chances[k], targets.pairs[k, 2 * start :]
            for i in range(len(y)):
                is_class = 1.0 if y[i] == k else 0.0
                pairs[2 * i], pairs[2 * i + 1] = softmax_derivatives(is_class, own[i], n_classes)
    _weigh(targets, block)


@parallel
def _given(block: int, member: int, targets: Targets) -> None:
    _weigh(targets, block)


def gradient_pass(board: Board, n_threads: int, loss: Loss, targets: Targets) -> Callable[[], None]:
    """A function that fills `pairs` and `peaks` from the current margins."""
    n_blocks = targets.peaks.shape[1]
    if isinstance(loss, Pointwise):
        run = _pointwise_kernel(loss.derivatives)
        return lambda: run(board, n_blocks, targets)
    if isinstance(loss, Softmax):
        scratch = np.empty((n_threads, loss.n_outputs + 1, _RUN))
        return lambda: _multiclass(board, n_blocks, targets, scratch)
    assert isinstance(loss, UserLoss)

    def ask_user() -> None:
        grad, hess = loss.evaluate(targets.y, targets.margin[:, : len(targets.y)])
        targets.pairs[:, 0::2], targets.pairs[:, 1::2] = grad, hess
        _given(board, n_blocks, targets)

    return ask_user


@kernel
def _survey(pairs: Floats, peaks: Floats, faint: float) -> tuple[float, float, bool]:
    """The two peaks, and whether over a quarter of the rows are below `faint` times one."""
    grad = hess = 0.0
    for block in range(len(peaks)):
        grad, hess = max(grad, peaks[block, 0]), max(hess, peaks[block, 1])
    n_rows = len(pairs) // 2
    n_counted = n_faint = 0
    for row in range(0, n_rows, n_rows // _PROBES | 1):
        size, curvature = abs(pairs[2 * row]), pairs[2 * row + 1]
        n_counted += (size > 0) | (curvature > 0)
        n_faint += (size > 0) & (size < faint * grad) | (curvature > 0) & (curvature < faint * hess)
    return grad, hess, 4 * n_faint > n_counted


def choose_scale(pairs: Floats, peaks: Floats, needs_counts: bool) -> Scale:
    """The finest scale that cannot overflow, in the narrowest cell that keeps rows apart."""
    row_bits = (len(pairs) // 2 - 1).bit_length()
    bits = 31 - min(max(row_bits, 1), CHUNK_BITS)
    grad, hess, is_uneven = _survey(pairs, peaks, 2.0 ** (4 - bits))
    if not math.isfinite(grad * 2.0**32 + hess * 2.0**32):
        raise DataError("the gradients overflowed; lower learning_rate or rescale the target.")
    is_wide = is_uneven or needs_counts
    if is_wide:
        bits = min(_WIDE_BITS, 53 - row_bits)  # sums over all rows stay exact in float64

    def scale(peak: float) -> float:
        # The factor keeps a peak just under a power of two from being rounded up to it.
        return math.ldexp(1.0, min(bits - math.frexp(peak * 1.001)[1], 1000))

    return Scale(scale(grad), scale(hess), is_wide)
