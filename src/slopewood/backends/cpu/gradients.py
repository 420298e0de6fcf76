"""Gradients and Hessians of all rows."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slopewood.arrays import Floats, Ints, read_only
from slopewood.jit import specialise, step, unsigned
from slopewood.losses.base import Loss, Pointwise, Truth
from slopewood.losses.classification import Softmax, softmax_derivatives
from slopewood.losses.links import softmax
from slopewood.rng import Stream, draw_key
from slopewood.simd import lane, load, splat
from slopewood.spread import N_MEMBERS, Board, parallel

_RUN = 512  # rows whose class probabilities stay in L1


class Gradients(NamedTuple):
    """Weighted derivatives of the training rows."""

    pairs: Floats  # (outputs, 2 * rows): each gradient, followed by its Hessian
    peaks: Floats  # (outputs, blocks, 2): the largest of each
    weight: Floats  # empty if all are equal
    block_starts: Ints


@step
def weigh(gradients: Gradients, block: int) -> None:
    """Apply a block's weights, and find its peaks."""
    start, stop = gradients.block_starts[block], gradients.block_starts[block + 1]
    for output in range(len(gradients.pairs)):
        pairs = gradients.pairs[output]
        for row in range(start, stop if len(gradients.weight) else start):
            weight, at = gradients.weight[unsigned(row)], unsigned(2 * row)
            pairs[at] = weight * pairs[at] if weight > 0 else 0.0
            pairs[at + unsigned(1)] = weight * pairs[at + unsigned(1)] if weight > 0 else 0.0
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
            gradients.peaks[output, block, part] = peak


_derivatives: Any = None  # bound anew in each copy of `_pointwise`


def _pointwise(
    block: int,
    member: int,
    gradients: Gradients,
    targets: Floats,
    margins: Floats,
    settings: Floats,
) -> None:
    start, stop = gradients.block_starts[block], gradients.block_starts[block + 1]
    for output in range(len(margins)):
        y = targets[output * len(targets) // len(margins), start:stop]
        margin = margins[output, start:]
        pairs = gradients.pairs[output, 2 * start :]
        first = settings[output, 0]
        second = settings[output, 1]
        for i in range(len(y)):
            pairs[2 * i], pairs[2 * i + 1] = _derivatives(y[i], margin[i], first, second)
    weigh(gradients, block)


@cache
def _pointwise_kernel(derivatives: Callable[..., Any]) -> Callable[..., None]:
    return parallel(
        specialise(_pointwise, derivatives.__name__, derivatives, _derivatives=derivatives)
    )


@parallel
def _sum_roots(
    block: int, member: int, gradients: Gradients, targets: Floats, margins: Floats, sums: Floats
) -> None:
    """Weighted sums of the square roots of the residuals' sizes."""
    start, stop = gradients.block_starts[block], gradients.block_starts[block + 1]
    weight = gradients.weight[start:stop]
    for output in range(len(margins)):
        y = targets[output * len(targets) // len(margins), start:stop]
        margin = margins[output, start:]
        total = 0.0
        for i in range(len(y)):
            total += math.sqrt(abs(y[i] - margin[i])) * (weight[i] if len(weight) else 1.0)
        sums[output, block] = total


@parallel
def _multiclass(
    block: int, member: int, gradients: Gradients, targets: Floats, margins: Floats, scratch: Floats
) -> None:
    n_classes, chances, is_soft = len(margins), scratch[member], len(targets) > 1
    for start in range(gradients.block_starts[block], gradients.block_starts[block + 1], _RUN):
        stop = min(start + _RUN, gradients.block_starts[block + 1])
        softmax(margins, start, stop, chances)
        for k in range(n_classes):
            y = targets[k * is_soft, start:stop]
            own = chances[k]
            pairs = gradients.pairs[k, 2 * start :]
            for i in range(len(y)):
                share = y[i] if is_soft else 1.0 if y[i] == k else 0.0
                pairs[2 * i], pairs[2 * i + 1] = softmax_derivatives(share, own[i], n_classes)
    weigh(gradients, block)


@parallel
def _weigh_given(block: int, member: int, gradients: Gradients) -> None:
    weigh(gradients, block)


def gradient_pass(
    board: Board, loss: Loss, truth: Truth, margin: Floats, gradients: Gradients, seed: int
) -> Callable[[int], None]:
    """A function that fills `pairs` and `peaks` from the margins, given the round."""
    n_blocks = gradients.peaks.shape[1]
    if isinstance(loss, Softmax):
        scratch, y = np.empty((board[N_MEMBERS], loss.n_outputs + 1, _RUN)), read_only(truth.y)
        return lambda _: _multiclass(board, n_blocks, gradients, y, margin, scratch)
    if isinstance(loss, Pointwise):
        run, settings = _pointwise_kernel(type(loss).derivatives), loss.settings(truth)
        rows = (gradients, read_only(loss.targets(truth)), margin)
        sums = np.empty((len(margin), n_blocks))
        mass = truth.shard.sum(len(truth) if truth.weight is None else truth.weight.sum())

        def run_rule(_: int) -> None:
            if loss.is_smoothed:
                _sum_roots(board, n_blocks, *rows, sums)
                settings[:, 1] = (truth.shard.sum(sums.sum(axis=1)) / mass) ** 2
            run(board, n_blocks, *rows, settings)

        return run_rule
    fill = loss.filler(board, truth)

    def run_filler(round_: int) -> None:
        fill(draw_key(seed, Stream.LOSS, round_), margin, gradients.pairs)
        _weigh_given(board, n_blocks, gradients)

    return run_filler
