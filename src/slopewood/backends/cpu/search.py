"""Finding the best split in one tile of a histogram, eight features at a time."""

from typing import NamedTuple

from slopewood.arrays import Array, Floats, Ints, Record
from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import Group, pooled_hess, reorder, sort_bins
from slopewood.backends.cpu.extras import Extras, around_cuts, random_cuts
from slopewood.backends.cpu.scan import scan
from slopewood.data.features import MISSING_BIN
from slopewood.growth.sides import choose_sides
from slopewood.growth.split import Rules, beats
from slopewood.jit import signed, step
from slopewood.simd import count, lane, load, splat


class Search(NamedTuple):
    """The features in use, by place, and each thread's scratch space."""

    features: Ints
    columns: Ints
    n_bins: Ints
    n_numeric: int  # categorical features come after these
    allowed: Array  # (searches, features); the first row is for the whole tree
    keys: Floats  # (threads, bins)
    orders: Ints  # (threads, lanes, bins)
    spare_starts: Ints  # where in the pool each thread has room to scan in


@step
def _settle_numeric(group: Group, lane: int, n_bins: int, split: Record) -> None:
    """Find the gap after a cut. If no row is missing, later ones go with most of the rows."""
    split.last_cut = split.cut
    while split.last_cut < n_bins - 1 and pooled_hess(group, lane, split.last_cut + 1) == 0:
        split.last_cut += 1
    if pooled_hess(group, lane, signed(MISSING_BIN)) == 0:
        lean = 0.0
        for start in group.starts:
            at = start + group.offset + TILE + lane
            total = group.pool[at + (group.n_bins - 1) * group.bin_size]
            lean += 2 * group.pool[at + split.cut * group.bin_size] - total
        split.missing_left = lean >= 0


@step
def search_tile(
    group: Group,
    tile: int,
    search: Search,
    allowed: Array,
    member: int,
    rules: Rules,
    extras: Extras | None,
    best: Record,
) -> None:
    """Replace `best` if one of the tile's allowed features splits the group better."""
    first, orders = tile * TILE, search.orders[member]
    n_lanes, n_numeric = min(TILE, len(search.columns) - first), max(search.n_numeric - first, 0)
    n_allowed = 0
    for place in range(first, first + n_lanes):
        n_allowed += allowed[search.features[place]]
    if n_allowed == 0 and tile > 0:  # the first tile's scan also records the nodes' bounds
        return
    for j in range(n_numeric, n_lanes):
        sort_bins(group, j, search.n_bins[first + j], rules, search.keys[member], orders[j])
    n_missing = 0
    for start in group.starts:
        n_missing += count(load(group.pool, start + group.offset + TILE, TILE) > 0.0)
    reordered = search.spare_starts[member]
    gains = reordered + group.n_planes * group.n_bins * group.bin_size
    only = splat(-1.0, TILE)
    if extras is not None:
        only = random_cuts(group, tile, n_numeric, orders, extras, member)
    gain = cut = splat(0.0, TILE)
    winner = signed(-1)
    for direction in range(2 if n_missing else 1):
        for i in range(len(group.starts)):
            at = group.starts[i] + group.offset
            if n_numeric < n_lanes:
                reorder(
                    group, at, n_numeric, search.n_bins[first : first + n_lanes], orders, reordered
                )
                at = reordered
            scanned, wanted, room = group, only, gains
            if extras is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
                if extras.has_random_cuts:
                    scanned, wanted = around_cuts(group, at, only, gains), min(only, 1.0)
                    at, room = gains, gains + 3 * group.n_planes * group.bin_size
            gain, cut = scan(scanned, i, at, tile, direction == 0, wanted, room, rules, extras)
        for j in range(n_lanes):
            feature, column = search.features[first + j], search.columns[first + j]
            if allowed[feature] and beats(lane(gain, j), column, feature, best):
                best.gain, best.feature, best.column = lane(gain, j), feature, column
                best.cut = lane(cut, j) if lane(only, j) < 0 else lane(only, j)
                best.place, best.missing_left, winner = first + j, direction == 0, j
    if winner >= 0:
        best.is_categorical = winner >= n_numeric
        if best.is_categorical:
            hess = search.keys[member]
            for bin_ in range(search.n_bins[first + winner]):
                hess[bin_] = pooled_hess(group, winner, bin_)
            choose_sides(hess, orders[winner], best)
        else:
            _settle_numeric(group, winner, search.n_bins[first + winner], best)
