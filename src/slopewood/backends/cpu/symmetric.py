"""One split for a whole level: the one with the largest sum of gains over the leaves it suits."""

from slopewood.arrays import Ints, Record
from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import MOST_BINS, Group, bin_sum
from slopewood.backends.cpu.expand import pick_best
from slopewood.backends.cpu.extras import Extras
from slopewood.backends.cpu.histogram import Histograms
from slopewood.backends.cpu.jobs import Plan
from slopewood.backends.cpu.scan import scan
from slopewood.backends.cpu.search import Search, search_tile
from slopewood.growth.frontier import N_OPEN, Frontier
from slopewood.growth.sampling import node_features
from slopewood.growth.split import Rules, category_goes_right, number_goes_right
from slopewood.jit import rule, signed, step, unsigned
from slopewood.simd import lane, splat, store
from slopewood.spread import Board, spread


@rule
def _tile_of(histograms: Histograms, nodes: Ints, starts: Ints, tile: int) -> Group:
    first, stop = histograms.tile_starts[tile], histograms.tile_starts[tile + 1]
    bin_size, n_planes = histograms.bin_size, histograms.n_planes
    offset = first * bin_size * n_planes
    return Group(histograms.pool, nodes, starts, offset, stop - first, bin_size, n_planes)


def _search_level(
    tile: int,
    member: int,
    plan: Plan,
    histograms: Histograms,
    nodes: Ints,
    starts: Ints,
    search: Search,
    rules: Rules,
    extras: Extras | None,
) -> None:
    group = _tile_of(histograms, nodes, starts, tile)
    allowed = search.allowed[0 if extras is None else 1]
    search_tile(group, tile, search, allowed, member, rules, extras, plan.best[member, 0])


_spread_search = spread(_search_level)


@step
def _own_gain(
    group: Group, split: Record, spare: int, rules: Rules, extras: Extras | None
) -> float:
    """What the shared split gains in one node, from a histogram of three bins with cut 1 for it."""
    pool, bin_size, own = group.pool, group.bin_size, split.place % TILE
    for plane in range(group.n_planes):
        for word in range(0, bin_size, TILE):
            at = group.starts[0] + group.offset + plane * group.n_bins * bin_size + word + own
            whole = left = pool[at + (group.n_bins - 1) * bin_size]
            if split.is_categorical:
                # A numeric feature in the same tile may have more bins than a category can.
                for bin_ in range(min(group.n_bins, MOST_BINS)):
                    left -= bin_sum(pool, at, bin_, bin_size) * category_goes_right(bin_, split)
            else:
                left = pool[at + split.cut * bin_size]
                left -= pool[at] * number_goes_right(unsigned(0), split.cut, split.missing_left)
            target = spare + 3 * plane * bin_size + word
            store(pool, target, splat(0.0 if split.cut else left, TILE))
            store(pool, target + bin_size, splat(left, TILE))
            store(pool, target + 2 * bin_size, splat(whole, TILE))
    small = Group(pool, group.nodes, group.starts, signed(0), signed(3), bin_size, group.n_planes)
    gains, tile = spare + 3 * group.n_planes * bin_size, split.place // TILE
    missing_left = tile >= 0  # true; for a literal, Numba would compile the scan again
    any_cut = splat(-1.0, TILE)
    found = scan(small, signed(0), spare, tile, missing_left, any_cut, gains, rules, extras)
    return lane(found[0], own)


@step
def share_split(
    board: Board,
    frontier: Frontier,
    plan: Plan,
    histograms: Histograms,
    search: Search,
    rules: Rules,
    extras: Extras | None,
    level: Ints,
) -> None:
    """Give every open leaf the level's best split, with the gain that it has there."""
    splits, n_nodes = frontier.splits, 0
    for node in frontier.open[: frontier.sizes[N_OPEN]]:
        if plan.slots[node] >= 0:
            level[0, n_nodes] = node
            level[1, n_nodes] = plan.slots[node] * plan.histogram_size
            n_nodes += 1
    if n_nodes == 0:
        return
    nodes, starts = level[0, :n_nodes], level[1, :n_nodes]
    last, n_tiles = nodes[n_nodes - 1], len(histograms.tile_starts) - 1
    if extras is not None:
        node_features(frontier, last, extras.choices, search.allowed[0], search.allowed[1])
    _spread_search(board, n_tiles, (plan, histograms, nodes, starts, search, rules, extras))
    pick_best(plan.best, signed(0), splits, last)
    for i in range(n_nodes):
        splits[nodes[i]] = splits[last]
        split = splits[nodes[i]]
        if split.gain > 0:
            group = _tile_of(histograms, nodes[i : i + 1], starts[i : i + 1], split.place // TILE)
            split.gain = _own_gain(group, split, search.spare_starts[0], rules, extras)
