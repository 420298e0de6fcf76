"""One split for a whole level: the one with the largest sum of gains over the leaves it suits."""

from slopewood.arrays import Ints, Record
from slopewood.backends.cpu.bins import TILE
from slopewood.backends.cpu.categories import Group, bin_sum
from slopewood.backends.cpu.expand import Plan, pick_best
from slopewood.backends.cpu.histogram import Histograms
from slopewood.backends.cpu.search import Search, search_tile
from slopewood.growth.frontier import N_OPEN, Frontier
from slopewood.growth.split import (
    Rules,
    category_goes_right,
    is_legal,
    number_goes_right,
    pair_score,
    score_to_beat,
)
from slopewood.jit import kernel, signed, step
from slopewood.spread import Board, spread


def _search_level(
    tile: int,
    member: int,
    plan: Plan,
    histograms: Histograms,
    starts: Ints,
    search: Search,
    rules: Rules,
) -> None:
    first, stop = histograms.tile_starts[tile], histograms.tile_starts[tile + 1]
    bin_size = histograms.bin_size
    group = Group(histograms.pool, starts, first * bin_size, stop - first, bin_size)
    search_tile(group, tile, search, member, rules, plan.best[member, 0])


_spread_search = spread(_search_level)


@step
def _own_gain(
    histograms: Histograms, start: int, n_bins: int, split: Record, rules: Rules
) -> float:
    """What the shared split gains in the node whose histogram is at `start`."""
    pool, bin_size = histograms.pool, histograms.bin_size
    at = start + histograms.tile_starts[split.feature // TILE] * bin_size + split.feature % TILE
    grad = hess = n_rows = 0.0
    for bin_ in range(n_bins):
        if split.is_categorical:
            goes_right = category_goes_right(bin_, split)
        else:
            goes_right = number_goes_right(bin_, split.cut, split.missing_left)
        if goes_right:
            grad += bin_sum(pool, at, bin_, bin_size)
            hess += bin_sum(pool, at + TILE, bin_, bin_size)
            n_rows += bin_sum(pool, at + bin_size - TILE, bin_, bin_size)
    last = at + (n_bins - 1) * bin_size
    all_grad, all_hess, all_rows = pool[last], pool[last + TILE], pool[last + bin_size - TILE]
    if not is_legal(all_hess - hess, hess, all_rows - n_rows, n_rows, rules):
        return 0.0
    score = pair_score(all_grad - grad, all_hess - hess, grad, hess, rules)
    return max(score - score_to_beat(all_grad, all_hess, rules), 0.0)


@kernel
def share_split(
    board: Board,
    frontier: Frontier,
    plan: Plan,
    histograms: Histograms,
    search: Search,
    rules: Rules,
    starts: Ints,
) -> None:
    """Give every open leaf the level's best split, with the gain that it has there."""
    splits, n_nodes, first = frontier.splits, 0, signed(0)
    for i in range(frontier.sizes[N_OPEN]):
        if plan.slots[frontier.open[i]] >= 0:
            first = signed(frontier.open[i])
            starts[n_nodes] = plan.slots[first] * plan.histogram_size
            n_nodes += 1
    if n_nodes == 0:
        return
    n_tiles = len(histograms.tile_starts) - 1
    _spread_search(board, n_tiles, (plan, histograms, starts[:n_nodes], search, rules))
    pick_best(plan.best, signed(0), splits, first)
    is_found = splits[first].gain > 0
    for i in range(frontier.sizes[N_OPEN]):
        node = frontier.open[i]
        if plan.slots[node] >= 0:
            splits[node] = splits[first]
            if is_found:
                split, start = splits[node], plan.slots[node] * plan.histogram_size
                split.gain = _own_gain(
                    histograms, start, search.n_bins[split.feature], split, rules
                )
