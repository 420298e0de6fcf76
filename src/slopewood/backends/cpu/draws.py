"""Row samples that are not uniform: by class, by group, and by the size of the gradient."""

import numpy as np

from slopewood.arrays import Floats, Ints, aligned_zeros, read_only
from slopewood.backends.cpu.gradients import Gradients, weigh
from slopewood.growth.chances import chance_stride, drawn_factor, gradient_scales
from slopewood.growth.sampling import Draw
from slopewood.jit import unsigned
from slopewood.rng import uniform
from slopewood.shards import Shard
from slopewood.spread import Board, parallel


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

    def __init__(self, board: Board, source: Gradients, shard: Shard) -> None:
        n_rows = shard.sum(source.pairs.shape[1] // 2)
        self._shard = shard
        self._probes = shard.find(np.arange(0, n_rows, chance_stride(n_rows)))
        self._board = board
        self._source = source
        self._kept = np.zeros(source.pairs.shape[1] // 2)
        pairs = aligned_zeros(source.pairs.size, np.float64).reshape(source.pairs.shape)
        self._drawn = Gradients(
            pairs, source.peaks.copy(), read_only(self._kept), source.block_starts
        )

    def draw(self, draw: Draw) -> Gradients:
        """Sample the source's current gradients."""
        board = self._board
        source = self._source
        n_blocks = self._source.peaks.shape[1]
        groups = np.empty(0, np.int64) if draw.groups is None else draw.groups
        if draw.by_gradient:
            peaks = self._shard.max(source.peaks.max(axis=(0, 1)))
            probes = np.stack([source.pairs[:, 2 * self._probes + part] for part in (0, 1)])
            scales = gradient_scales(peaks, self._shard.joined(probes), draw.share)
            _draw_by_gradient(
                board, n_blocks, source, *scales, draw.key, groups, self._kept, self._drawn
            )
            return self._drawn
        shares = np.empty(0) if draw.shares is None else draw.shares
        _draw_units(board, n_blocks, source, draw.share, draw.key, shares, groups, self._kept)
        return source._replace(weight=self._drawn.weight)
