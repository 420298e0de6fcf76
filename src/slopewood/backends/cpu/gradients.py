"""Gradients and Hessians of all rows.

Rounding gradients and Hessians to the integers that histograms add up.

Row samples that are not uniform: by class, by group, and by the size of the gradient.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, aligned_zeros, read_only
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.jit import inline_jit, internal_jit, specialise, unsigned
from slopewood._runtime.parallel import N_THREADS, TaskQueue, parallel
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood._runtime.simd import Vector, lane, load, splat, store, to_int, unzip, vector
from slopewood.losses.base import Labels, Loss, Pointwise, softmax
from slopewood.losses.classification import Softmax, softmax_derivatives
from slopewood.tree.quantization import CHUNK_BITS, scaled
from slopewood.tree.sampling import RowSampling, chance_stride, drawn_factor, gradient_scales

_RUN = 512  # rows whose class probabilities stay in L1


class Gradients(NamedTuple):
    """Weighted derivatives of the training rows."""

    pairs: Floats  # (outputs, 2 * rows): each gradient, followed by its Hessian
    peaks: Floats  # (outputs, blocks, 2): the largest of each
    weight: Floats  # empty if all are equal
    block_starts: Ints


@internal_jit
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
    queue: TaskQueue, loss: Loss, labels: Labels, margin: Floats, gradients: Gradients, seed: int
) -> Callable[[int], None]:
    """A function that fills `pairs` and `peaks` from the margins, given the round."""
    n_blocks = gradients.peaks.shape[1]
    if isinstance(loss, Softmax):
        scratch, y = np.empty((queue[N_THREADS], loss.n_outputs + 1, _RUN)), read_only(labels.y)
        return lambda _: _multiclass(queue, n_blocks, gradients, y, margin, scratch)
    if isinstance(loss, Pointwise):
        run, settings = _pointwise_kernel(type(loss).derivatives), loss.settings(labels)
        rows = (gradients, read_only(loss.targets(labels)), margin)
        sums = np.empty((len(margin), n_blocks))
        mass = labels.comm.allreduce_sum(
            len(labels) if labels.weight is None else labels.weight.sum()
        )

        def run_rule(_: int) -> None:
            if loss.is_smoothed:
                _sum_roots(queue, n_blocks, *rows, sums)
                settings[:, 1] = (labels.comm.allreduce_sum(sums.sum(axis=1)) / mass) ** 2
            run(queue, n_blocks, *rows, settings)

        return run_rule
    fill = loss.gradient_function(queue, labels)

    def run_filler(round_: int) -> None:
        fill(draw_key(seed, RandomStream.LOSS, round_), margin, gradients.pairs)
        _weigh_given(queue, n_blocks, gradients)

    return run_filler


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


@inline_jit
def _round(pairs: Vector, packed: Packed) -> tuple[Vector, Vector]:
    grad, hess = unzip(pairs)
    grad, hess = scaled(grad, hess, packed.grad_scale, packed.hess_scale)
    return to_int(grad), to_int(hess)


@internal_jit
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


@parallel
def _draw_units(
    block: int,
    member: int,
    source: Gradients,
    share: float,
    key: int,
    shares: Floats,
    groups: Ints,
    kept: Floats,
) -> None:
    for row in range(source.block_starts[block], source.block_starts[block + 1]):
        is_kept = uniform(key, groups[row] if len(groups) else row) < (
            shares[row] if len(shares) else share
        )
        kept[row] = is_kept * (source.weight[row] if len(source.weight) else 1.0)


@parallel
def _draw_by_gradient(
    block: int,
    member: int,
    source: Gradients,
    grad_scale: float,
    hess_scale: float,
    key: int,
    numbers: Ints,
    factors: Floats,
    drawn: Gradients,
) -> None:
    start, stop = source.block_starts[block], source.block_starts[block + 1]
    own = factors[start:stop]
    for output in range(len(source.pairs)):
        pairs, copy = source.pairs[output, 2 * start :], drawn.pairs[output, 2 * start :]
        for i in range(len(own)):
            grad = copy[unsigned(2 * i)] = pairs[unsigned(2 * i)]
            hess = copy[unsigned(2 * i + 1)] = pairs[unsigned(2 * i + 1)]
            own[i] = (
                (own[i] if output else 0.0) + (grad * grad_scale) ** 2 + (hess * hess_scale) ** 2
            )
    for i in range(len(own)):
        own[i] = drawn_factor(own[i], key, numbers[start + i] if len(numbers) else start + i)
    weigh(drawn, block)


class Drawer:
    """Gives the gradients that a tree learns from. Their `weight` is positive in sampled rows."""

    def __init__(self, queue: TaskQueue, source: Gradients, comm: Communicator) -> None:
        n_rows = comm.allreduce_sum(source.pairs.shape[1] // 2)
        self._comm = comm
        self._probes = comm.rows_with_ids(np.arange(0, n_rows, chance_stride(n_rows)))
        self._queue = queue
        self._source = source
        self._kept = np.zeros(source.pairs.shape[1] // 2)
        pairs = aligned_zeros(source.pairs.size, np.float64).reshape(source.pairs.shape)
        self._drawn = Gradients(
            pairs, source.peaks.copy(), read_only(self._kept), source.block_starts
        )

    def draw(self, draw: RowSampling) -> Gradients:
        """Sample the source's current gradients."""
        queue = self._queue
        source = self._source
        n_blocks = self._source.peaks.shape[1]
        groups = np.empty(0, np.int64) if draw.groups is None else draw.groups
        if draw.by_gradient:
            peaks = self._comm.allreduce_max(source.peaks.max(axis=(0, 1)))
            probes = np.stack([source.pairs[:, 2 * self._probes + part] for part in (0, 1)])
            scales = gradient_scales(peaks, self._comm.allgather_arrays(probes), draw.share)
            _draw_by_gradient(
                queue, n_blocks, source, *scales, draw.key, groups, self._kept, self._drawn
            )
            return self._drawn
        shares = np.empty(0) if draw.shares is None else draw.shares
        _draw_units(queue, n_blocks, source, draw.share, draw.key, shares, groups, self._kept)
        return source._replace(weight=self._drawn.weight)
