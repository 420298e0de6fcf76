"""Gradients and Hessians of all rows."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.jit import specialise, step, unsigned
from slopewood.losses import Loss, Pointwise, Softmax, UserLoss, softmax, softmax_derivatives
from slopewood.simd import lane, load, splat
from slopewood.spread import Board, parallel

_RUN = 512  # rows whose class probabilities stay in L1


class Targets(NamedTuple):
    """What gradients are computed from, and where they go."""

    y: Floats
    weight: Floats  # empty if all are equal
    margin: Floats  # (outputs, rows)
    pairs: Floats  # (outputs, 2 * training rows): each gradient, followed by its Hessian
    peaks: Floats  # (outputs, blocks, 2): the largest of each
    block_starts: Ints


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
