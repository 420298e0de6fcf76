"""Finding the best split in one tile of a histogram, eight features at a time."""

from typing import NamedTuple

from slopewood.arrays import Array, Floats, Ints, Record
from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import Group, choose_sides, pooled_hess, reorder, sort_bins
from slopewood.data.features import MISSING_BIN
from slopewood.growth.split import Rules, beats, is_legal, pair_score, score_to_beat
from slopewood.jit import rule, signed, step
from slopewood.simd import Vector, count, lane, load, splat, store, where


class Search(NamedTuple):
    """The features, and each thread's scratch space."""

    columns: Ints
    n_bins: Ints
    n_numeric: int  # categorical features come after these
    allowed: Array
    keys: Floats  # (threads, bins)
    orders: Ints  # (threads, lanes, bins)
    spare_starts: Ints  # where in the pool each thread has room for two tiles


@rule
def _scan(
    group: Group, at: int, missing_left: bool, rules: Rules, gains: int, adds: bool
) -> tuple[Vector, Vector]:
    """Each feature's best gain and cut, for the tile at `at`.

    If nodes share a split, gains are kept at `gains`, and `adds` includes those already there.
    """
    pool, bin_size = group.pool, group.bin_size
    last, counts = at + (group.n_bins - 1) * bin_size, bin_size - TILE
    grad, hess = load(pool, last, TILE), load(pool, last + TILE, TILE)
    n_rows, bar = load(pool, last + counts, TILE), score_to_beat(grad, hess, rules)
    moved = 0.0 if missing_left else 1.0
    missing_grad, missing_hess = moved * load(pool, at, TILE), moved * load(pool, at + TILE, TILE)
    missing_rows = moved * load(pool, at + counts, TILE)
    best, best_cut, cut = splat(0.0, TILE), splat(0.0, TILE), splat(0.0, TILE)
    for _ in range(group.n_bins - 1):
        left_grad = load(pool, at, TILE) - missing_grad
        left_hess = load(pool, at + TILE, TILE) - missing_hess
        left_rows = load(pool, at + counts, TILE) - missing_rows
        right_hess = hess - left_hess
        score = pair_score(left_grad, left_hess, grad - left_grad, right_hess, rules)
        legal = is_legal(left_hess, right_hess, left_rows, n_rows - left_rows, rules)
        gain = where(legal, score - bar, 0.0)
        if len(group.starts) > 1:
            gain = max(gain, 0.0) + (load(pool, gains, TILE) if adds else splat(0.0, TILE))
            store(pool, gains, gain)
            gains += TILE
        best_cut = where(gain > best, cut, best_cut)
        best = max(best, gain)
        cut += 1.0
        at += bin_size
    return best, best_cut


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
    group: Group, tile: int, search: Search, member: int, rules: Rules, best: Record
) -> None:
    """Replace `best` if one of the tile's features splits the group better."""
    first, orders = tile * TILE, search.orders[member]
    n_lanes, n_numeric = min(TILE, len(search.columns) - first), max(search.n_numeric - first, 0)
    for j in range(n_numeric, n_lanes):
        sort_bins(group, j, search.n_bins[first + j], rules, search.keys[member], orders[j])
    n_missing = 0
    for start in group.starts:
        n_missing += count(load(group.pool, start + group.offset + TILE, TILE) > 0.0)
    reordered = search.spare_starts[member]
    gains = reordered + group.n_bins * group.bin_size
    gain = cut = splat(0.0, TILE)
    winner = signed(-1)
    for direction in range(2 if n_missing else 1):
        for i in range(len(group.starts)):
            at = group.starts[i] + group.offset
            if n_numeric < n_lanes:
                reorder(group, at, n_numeric, n_lanes, orders, reordered)
                at = reordered
            gain, cut = _scan(group, at, direction == 0, rules, gains, i > 0)
        for j in range(n_lanes):
            feature, column = first + j, search.columns[first + j]
            if search.allowed[feature] and beats(lane(gain, j), column, feature, best):
                best.gain, best.feature, best.column = lane(gain, j), feature, column
                best.cut, best.missing_left, winner = lane(cut, j), direction == 0, j
    if winner >= 0:
        best.is_categorical = winner >= n_numeric
        if best.is_categorical:
            choose_sides(group, winner, orders[winner], best)
        else:
            _settle_numeric(group, winner, search.n_bins[first + winner], best)
