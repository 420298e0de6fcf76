"""Growing as much of a tree as is quick in one compiled call."""

from slopewood.arrays import Array, Ints
from slopewood.backends.cpu.bins import Bins
from slopewood.backends.cpu.expand import find_splits
from slopewood.backends.cpu.extras import Extras
from slopewood.backends.cpu.histogram import Histograms
from slopewood.backends.cpu.jobs import SEARCH_ROWS, Plan
from slopewood.backends.cpu.packing import Packed
from slopewood.backends.cpu.partition import Partition, split_batch
from slopewood.backends.cpu.search import Search
from slopewood.backends.cpu.symmetric import share_split
from slopewood.growth.frontier import N_BATCH, Frontier, advance
from slopewood.growth.split import Rules
from slopewood.jit import kernel
from slopewood.spread import Board, spread

_spread_split = spread(split_batch)


@kernel
def expand(
    board: Board,
    frontier: Frontier,
    plan: Plan,
    histograms: Histograms,
    bins: Bins,
    partition: Partition,
    search: Search,
    packed: Packed,
    rules: Rules,
    extras: Extras | None,
    level: Ints | None,
    scratch: Array,
    most_rows: int,
) -> None:
    """Route the batch's rows and search its children; then go on while that took few rows."""
    while True:
        if frontier.sizes[N_BATCH]:
            _spread_split(board, len(partition.spans), (partition, bins, frontier, scratch))
        find_splits(
            board, frontier, plan, histograms, bins, partition, search, packed, rules, extras
        )
        if level is not None:  # noqa: SIM102 (Numba compiles away only a bare test for None)
            if frontier.policy.is_symmetric:
                share_split(board, frontier, plan, histograms, search, rules, extras, level)
        for i in range(max(frontier.sizes[N_BATCH], 1)):
            node = frontier.batch[i] if frontier.sizes[N_BATCH] else 0
            most_rows -= frontier.nodes[node].n_rows + SEARCH_ROWS
        if most_rows <= 0 or not advance(frontier):
            return
