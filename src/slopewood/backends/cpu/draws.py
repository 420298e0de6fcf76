"""Row samples that are not uniform: by class, by group, and by the size of the gradient."""

import numpy as np

from slopewood.arrays import Floats, Ints, aligned_zeros, read_only
from slopewood.backends.cpu.gradients import Gradients, weigh
from slopewood.growth.sampling import Draw
from slopewood.jit import unsigned
from slopewood.rng import uniform
from slopewood.shards import Shard
from slopewood.spread import Board, parallel

_PROBES = 4096
_HESS_SHARE = 0.1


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
    """Minimal variance sampling (Ibragimov and Gusev, 2019)."""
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
        chance = min(np.sqrt(own[i]), 1.0)
        number = numbers[start + i] if len(numbers) else start + i
        own[i] = 1.0 / chance if uniform(key, number) < chance else 0.0
    weigh(drawn, block)


def _gradient_scales(
    source: Gradients, share: float, shard: Shard, probes: Ints
) -> tuple[float, float]:
    """Factors that make a row's chance the length of its scaled gradients and Hessians.

    They come from evenly spaced rows. Sums stay unbiased whatever the factors are.
    """
    grad_unit, hess_unit = shard.max(source.peaks.max(axis=(0, 1))).clip(1e-300)
    grad, hess = shard.joined(np.stack([source.pairs[:, 2 * probes + part] for part in (0, 1)]))
    grad, hess = np.abs(grad) / grad_unit, hess / hess_unit
    typical_step = np.sqrt(_HESS_SHARE) * (grad.sum() / (hess.sum() or 1.0) or 1.0)
    sizes = np.sort(np.sqrt((grad**2 + (typical_step * hess) ** 2).sum(axis=0)))
    sizes = sizes[sizes > 0]
    # With the i largest rows certain, the others share what is left of the sample.
    left = share * len(sizes) - np.arange(len(sizes))[::-1]
    threshold = (
        (np.cumsum(sizes)[left > 0] / left[left > 0]).min(initial=np.inf) if len(sizes) else 1.0
    )
    return 1 / (threshold * grad_unit), typical_step / (threshold * hess_unit)


class Drawer:
    """Gives the gradients that a tree learns from. Their `weight` is positive in sampled rows."""

    def __init__(self, board: Board, source: Gradients, shard: Shard) -> None:
        n_rows = shard.sum(source.pairs.shape[1] // 2)
        self._shard, self._probes = shard, shard.find(np.arange(0, n_rows, n_rows // _PROBES | 1))
        self._board, self._source, self._kept = board, source, np.zeros(source.pairs.shape[1] // 2)
        pairs = aligned_zeros(source.pairs.size, np.float64).reshape(source.pairs.shape)
        self._drawn = Gradients(
            pairs, source.peaks.copy(), read_only(self._kept), source.block_starts
        )

    def draw(self, draw: Draw) -> Gradients:
        """Sample the source's current gradients."""
        board, source, n_blocks = self._board, self._source, self._source.peaks.shape[1]
        groups = np.empty(0, np.int64) if draw.groups is None else draw.groups
        if draw.by_gradient:
            scales = _gradient_scales(source, draw.share, self._shard, self._probes)
            _draw_by_gradient(
                board, n_blocks, source, *scales, draw.key, groups, self._kept, self._drawn
            )
            return self._drawn
        shares = np.empty(0) if draw.shares is None else draw.shares
        _draw_units(board, n_blocks, source, draw.share, draw.key, shares, groups, self._kept)
        return source._replace(weight=self._drawn.weight)
