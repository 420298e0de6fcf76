"""The rows' gradients and Hessians: computing, sampling and quantizing them."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, aligned_zeros, read_only
from slopewood._runtime.communicator import Communicator
from slopewood._runtime.jit import inline_jit, internal_jit, specialise, unsigned
from slopewood._runtime.numba_hooks import with_fixed_types
from slopewood._runtime.parallel import N_THREADS, TaskQueue, parallel
from slopewood._runtime.rng import RandomStream, draw_key, uniform
from slopewood._runtime.simd import (
    Vector,
    lane,
    load,
    prefetch_for_write,
    splat,
    store,
    to_int,
    unzip,
    vector,
)
from slopewood.losses.base import Labels, Loss, Pointwise, softmax
from slopewood.losses.classification import Softmax, softmax_derivatives
from slopewood.tree.quantization import CHUNK_BITS, QuantizationScale, scaled
from slopewood.tree.sampling import RowSampling, mvs_scales, mvs_stride, mvs_weight

CHUNK = 2**CHUNK_BITS  # rows that can be added up as packed integers without overflow
COUNT_BITS = CHUNK_BITS + 1
_PREFETCH_WORDS = 512
_SOFTMAX_ROWS = 512  # so many rows' class probabilities stay in the L1 cache


class Gradients(NamedTuple):
    """The weighted derivatives of the training rows."""

    pairs: Floats  # (outputs, 2 * rows): each gradient, followed by its Hessian
    max_abs: Floats  # (outputs, blocks, 2): the largest absolute gradient and Hessian
    weight: Floats  # empty if all are equal
    block_starts: Ints


class Quantized(NamedTuple):
    """Each row's rounded gradient and Hessian, packed into one word, or two if rows are wide."""

    words: Ints  # (outputs of one tree, words)
    scale: QuantizationScale


def new_gradients(n_outputs: int, weight: Floats | None, block_starts: Ints) -> Gradients:
    """Room for the derivatives of the rows in some blocks."""
    return Gradients(
        pairs=aligned_zeros((n_outputs, 2 * int(block_starts[-1])), np.float64),
        max_abs=np.zeros((n_outputs, len(block_starts) - 1, 2)),
        weight=read_only(np.empty(0) if weight is None else weight),
        block_starts=block_starts,
    )


@internal_jit
def _finish_block(gradients: Gradients, block: int) -> None:
    """Apply the weights to a block's derivatives, and find the largest absolute values."""
    start, stop = gradients.block_starts[block], gradients.block_starts[block + 1]
    for output in range(len(gradients.pairs)):
        pairs = gradients.pairs[output]
        for row in range(start, stop if len(gradients.weight) else start):
            weight, at = gradients.weight[unsigned(row)], unsigned(2 * row)
            pairs[at] = weight * pairs[at] if weight > 0 else 0.0
            pairs[at + unsigned(1)] = weight * pairs[at + unsigned(1)] if weight > 0 else 0.0
        by_lane, tail = splat(0.0, 16), start + (stop - start) // 8 * 8
        for row in range(start, tail, 8):
            values = load(pairs, 2 * row, 16)
            by_lane = max(by_lane, max(values, 0.0 - values))
        for part in range(2):
            largest = 0.0
            for i in range(8):
                largest = max(largest, lane(by_lane, 2 * i + part))
            for row in range(tail, stop):
                largest = max(largest, abs(pairs[2 * row + part]))
            gradients.max_abs[output, block, part] = largest


_derivatives: Any = None  # `specialise` binds this in each copy of `_pointwise`


def _pointwise(
    block: int,
    thread: int,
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
    _finish_block(gradients, block)


@cache
def _pointwise_kernel(derivatives: Callable[..., Any]) -> Callable[..., None]:
    return parallel(
        specialise(_pointwise, derivatives.__name__, derivatives, _derivatives=derivatives)
    )


@parallel
def _sum_roots(
    block: int, thread: int, gradients: Gradients, targets: Floats, margins: Floats, sums: Floats
) -> None:
    """Take a block's weighted sum of the square roots of the absolute residuals."""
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
    block: int, thread: int, gradients: Gradients, targets: Floats, margins: Floats, scratch: Floats
) -> None:
    n_classes, probabilities, is_soft = len(margins), scratch[thread], len(targets) > 1
    end = gradients.block_starts[block + 1]
    for start in range(gradients.block_starts[block], end, _SOFTMAX_ROWS):
        stop = min(start + _SOFTMAX_ROWS, end)
        softmax(margins, start, stop, probabilities)
        for k in range(n_classes):
            y = targets[k * is_soft, start:stop]
            proba = probabilities[k]
            pairs = gradients.pairs[k, 2 * start :]
            for i in range(len(y)):
                target = y[i] if is_soft else 1.0 if y[i] == k else 0.0
                pairs[2 * i], pairs[2 * i + 1] = softmax_derivatives(target, proba[i], n_classes)
    _finish_block(gradients, block)


@parallel
def _finish_blocks(block: int, thread: int, gradients: Gradients) -> None:
    _finish_block(gradients, block)


def gradient_pass(
    queue: TaskQueue, loss: Loss, labels: Labels, margin: Floats, gradients: Gradients, seed: int
) -> Callable[[int], None]:
    """A function of the round that fills in `gradients` from the current margins."""
    n_blocks = gradients.max_abs.shape[1]
    if isinstance(loss, Softmax):
        scratch = np.empty((queue[N_THREADS], loss.n_outputs + 1, _SOFTMAX_ROWS))
        classes = read_only(labels.y)
        return lambda _: _multiclass(queue, n_blocks, gradients, classes, margin, scratch)
    if isinstance(loss, Pointwise):
        run = with_fixed_types(_pointwise_kernel(type(loss).derivatives))
        settings, targets = loss.settings(labels), read_only(loss.targets(labels))
        sums = np.empty((len(margin), n_blocks))
        total_weight = labels.comm.allreduce_sum(
            len(labels) if labels.weight is None else labels.weight.sum()
        )

        def run_pointwise(_: int) -> None:
            if loss.is_smoothed:
                _sum_roots(queue, n_blocks, gradients, targets, margin, sums)
                settings[:, 1] = (labels.comm.allreduce_sum(sums.sum(axis=1)) / total_weight) ** 2
            run(queue, n_blocks, gradients, targets, margin, settings)

        return run_pointwise
    fill = loss.gradient_function(queue, labels)

    def run_function(round_: int) -> None:
        fill(draw_key(seed, RandomStream.LOSS, round_), margin, gradients.pairs)
        _finish_blocks(queue, n_blocks, gradients)

    return run_function


@parallel
def _draw_rows(
    block: int, thread: int, source: Gradients, sampling: RowSampling, weight: Floats
) -> None:
    """Set the weight of each row that is not drawn to 0. Unused arrays are empty, not None."""
    shares: Any = sampling.shares
    groups: Any = sampling.groups
    for row in range(source.block_starts[block], source.block_starts[block + 1]):
        share = shares[row] if len(shares) else sampling.share
        is_kept = uniform(sampling.key, groups[row] if len(groups) else row) < share
        weight[row] = is_kept * (source.weight[row] if len(source.weight) else 1.0)


@parallel
def _draw_by_gradient(
    block: int,
    thread: int,
    source: Gradients,
    scales: tuple[float, float],
    key: int,
    row_ids: Ints,
    weight: Floats,
    drawn: Gradients,
) -> None:
    """Copy a block's derivatives to `drawn`, whose weights are a read-only view of `weight`."""
    start, stop = source.block_starts[block], source.block_starts[block + 1]
    grad_scale, hess_scale = scales
    norms = weight[start:stop]  # holds the squared norms until the weights replace them
    for output in range(len(source.pairs)):
        pairs, copy = source.pairs[output, 2 * start :], drawn.pairs[output, 2 * start :]
        for i in range(len(norms)):
            grad = copy[unsigned(2 * i)] = pairs[unsigned(2 * i)]
            hess = copy[unsigned(2 * i + 1)] = pairs[unsigned(2 * i + 1)]
            norms[i] = (
                (norms[i] if output else 0.0) + (grad * grad_scale) ** 2 + (hess * hess_scale) ** 2
            )
    for i in range(len(norms)):
        norms[i] = mvs_weight(norms[i], key, row_ids[start + i] if len(row_ids) else start + i)
    _finish_block(drawn, block)


class RowSampler:
    """Draws the samples that are not uniform: by class, by group, and by gradient."""

    def __init__(self, queue: TaskQueue, source: Gradients, comm: Communicator) -> None:
        n_rows = comm.allreduce_sum(source.pairs.shape[1] // 2)
        self._comm = comm
        self._queue = queue
        self._source = source
        self._spaced_rows = comm.rows_with_ids(np.arange(0, n_rows, mvs_stride(n_rows)))
        self._weight = np.zeros(source.pairs.shape[1] // 2)
        self._drawn = new_gradients(len(source.pairs), self._weight, source.block_starts)

    def draw(self, sampling: RowSampling) -> Gradients:
        """The gradients that a tree learns from. Only the sampled rows have a positive weight."""
        queue, source, drawn = self._queue, self._source, self._drawn
        n_blocks = source.max_abs.shape[1]
        groups = np.empty(0, np.int64) if sampling.groups is None else sampling.groups
        if sampling.by_gradient:
            max_abs = self._comm.allreduce_max(source.max_abs.max(axis=(0, 1)))
            sample = np.stack([source.pairs[:, 2 * self._spaced_rows + part] for part in (0, 1)])
            scales = mvs_scales(max_abs, self._comm.allgather_arrays(sample), sampling.share)
            _draw_by_gradient(
                queue, n_blocks, source, scales, sampling.key, groups, self._weight, drawn
            )
            return drawn
        shares = np.empty(0) if sampling.shares is None else sampling.shares
        sampling = sampling._replace(shares=shares, groups=groups)
        _draw_rows(queue, n_blocks, source, sampling, self._weight)
        return source._replace(weight=drawn.weight)


@inline_jit
def _round(pairs: Vector, scale: QuantizationScale) -> tuple[Vector, Vector]:
    grad, hess = unzip(pairs)
    grad, hess = scaled(grad, hess, scale)
    return to_int(grad), to_int(hess)


@internal_jit
def quantize_rows(pairs: Floats, start: int, stop: int, quantized: Quantized) -> None:
    """Fill in the words of a range of rows."""
    scale = quantized.scale
    tail = start if scale.is_wide else start + (stop - start) // 8 * 8
    for output in range(len(pairs)):
        values, words = pairs[output], quantized.words[output]
        for row in range(start, tail, 8):
            prefetch_for_write(words, row + _PREFETCH_WORDS)  # other cores have read these
            grad, hess = _round(load(values, 2 * row, 16), scale)
            store(words, row, (grad << 32) + hess)
        for row in range(tail, stop):
            grad, hess = _round(load(values, 2 * row, 2), scale)
            if scale.is_wide:
                store(words, 2 * row, vector((lane(grad, 0), (lane(hess, 0) << COUNT_BITS) + 1)))
            else:
                store(words, row, (grad << 32) + hess)
