"""Categorical features: sort their bins, and they can be scanned like numbers (Fisher, 1958)."""

from typing import NamedTuple

from slopewood.arrays import Floats, Ints
from slopewood.backends.cpu.bins import TILE
from slopewood.growth.split import Rules, category_key
from slopewood.jit import rule, signed, step, unsigned
from slopewood.ordering import sort_by
from slopewood.simd import load, store

MOST_BINS = 256


class Group(NamedTuple):
    """One tile of the histograms of the nodes that must share a split."""

    pool: Floats
    nodes: Ints
    starts: Ints  # where each node's histogram begins
    offset: int  # of the tile, within a histogram
    n_bins: int
    bin_size: int
    n_planes: int


@rule
def bin_sum(pool: Floats, at: int, bin_: int, bin_size: int) -> float:
    """One bin's own share of the running sums that begin at `at`."""
    return float(pool[at + bin_ * bin_size] - (pool[at + (bin_ - 1) * bin_size] if bin_ else 0.0))


@step
def pooled_hess(group: Group, lane: int, bin_: int) -> float:
    """One bin's Hessians in all of the group's nodes."""
    total = 0.0
    for start in group.starts:
        total += bin_sum(group.pool, start + group.offset + TILE + lane, bin_, group.bin_size)
    return total


@step
def _find_keys(
    group: Group, lane: int, plane: int, n_bins: int, rules: Rules, keys: Floats, order: Ints
) -> float:
    """List the occupied bins with their keys in one plane; return how far those are spread."""
    pool, bin_size, stop, spread = group.pool, group.bin_size, 1, 0.0
    for bin_ in range(1, n_bins):
        residual = hess = 0.0
        for start in group.starts:
            at = start + group.offset + plane * group.n_bins * bin_size + lane
            last = at + (group.n_bins - 1) * bin_size
            own = bin_sum(pool, at + TILE, bin_, bin_size)
            residual += bin_sum(pool, at, bin_, bin_size) - own * pool[last] / pool[last + TILE]
            hess += own
        if hess > 0:
            keys[bin_], order[stop] = category_key(residual, hess, rules), bin_
            spread += keys[bin_] * residual
            stop += 1
    order[0] = stop
    return spread


@step
def sort_bins(
    group: Group, lane: int, n_bins: int, rules: Rules, keys: Floats, order: Ints
) -> None:
    """List a feature's occupied bins from `order[1]` on; `order[0]` says where the list stops.

    Of several planes, the one in which the categories differ most decides.
    """
    chosen, widest = signed(0), 0.0
    for turn in range(group.n_planes + (group.n_planes > 1)):
        plane = turn if turn < group.n_planes else chosen
        spread = _find_keys(group, lane, plane, n_bins, rules, keys, order)
        if spread > widest:
            chosen, widest = plane, spread
    sort_by(keys, order[1 : order[0]])


@step
def reorder(
    group: Group, at: int, first_lane: int, n_bins: Ints, orders: Ints, target: int
) -> None:
    """Copy a tile's running sums, retaking those of its categorical lanes in sorted order."""
    pool, bin_size, size = group.pool, group.bin_size, group.n_bins * group.bin_size
    for i in range(0, group.n_planes * size, TILE):
        store(pool, target + i, load(pool, at + i, TILE))
    for plane in range(group.n_planes):
        for lane in range(first_lane, len(n_bins)):
            order = orders[lane]
            for word in range(plane * size + lane, plane * size + bin_size, TILE):
                total = pool[at + word]
                for rank in range(1, n_bins[lane]):  # later bins hold the total already
                    if rank < order[0]:
                        total += bin_sum(pool, at + word, order[rank], bin_size)
                    pool[unsigned(target + word + rank * bin_size)] = total
