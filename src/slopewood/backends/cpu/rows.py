"""`Rows` on the CPU."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from slopewood.arrays import Array, Floats, Matrix, Records, SparseMatrix, aligned_zeros, read_only
from slopewood.backends.cpu.bins import DenseBins, SparseBins
from slopewood.backends.cpu.expand import expand
from slopewood.backends.cpu.gradients import Targets, gradient_pass
from slopewood.backends.cpu.leaves import add_leaves, sum_leaves
from slopewood.backends.cpu.moments import leaf_moments
from slopewood.backends.cpu.packing import choose_scale
from slopewood.backends.cpu.partition import fill_root, new_partition
from slopewood.backends.cpu.symmetric import share_split
from slopewood.backends.cpu.workspace import new_workspace
from slopewood.data.features import Feature
from slopewood.data.table import Table
from slopewood.growth.frontier import Frontier, Policy
from slopewood.growth.linear import Moments
from slopewood.growth.split import Rules
from slopewood.losses import Loss
from slopewood.model.ensemble import Tree
from slopewood.threads import Team

_CELLS_PER_CALL = 2**28  # returning to Python this often lets Ctrl-C through


class CpuRows:
    """The rows of some tables, of which the first is trained on; `margin` covers them all."""

    def __init__(
        self,
        team: Team,
        tables: Sequence[Table],
        features: Sequence[Feature],
        bins: DenseBins | SparseBins,
        y: Floats,
        weight: Floats | None,
        margin: Floats,
        loss: Loss,
        policy: Policy,
        rules: Rules,
    ) -> None:
        self._board, self._tables = team.board, tables
        self._bins, self._rules = bins, rules
        self._rows_per_call = 0 if policy.is_symmetric else _CELLS_PER_CALL // (len(features) + 8)
        n_nodes = 2 * policy.max_leaves - 1
        self._partition = new_partition([table.n_rows for table in tables], n_nodes, team.size)
        self._n_blocks, n_train_blocks = len(self._partition.spans), self._partition.n_train_blocks
        self._plan, self._histograms, self._search = new_workspace(
            features, bins, len(y), policy, rules.least_count > 0, team.size
        )
        self._targets = Targets(
            y=read_only(y),
            weight=read_only(np.empty(0) if weight is None else weight),
            margin=margin,
            pairs=aligned_zeros(len(margin) * 2 * len(y), np.float64).reshape(len(margin), -1),
            peaks=np.zeros((len(margin), n_train_blocks, 2)),
            block_starts=self._partition.block_starts,
        )
        self._compute_gradients = gradient_pass(team.board, team.size, loss, self._targets)
        self._words = aligned_zeros(2 * len(y), np.int64)
        self._sums = np.zeros(2 * n_train_blocks * n_nodes)
        self._level_starts = np.zeros(len(self._plan.owners), np.int64)
        is_dense = isinstance(bins, DenseBins)
        self._column = np.zeros(
            (team.size, 0 if is_dense else self._partition.spare.shape[1]),
            (bins.columns if isinstance(bins, DenseBins) else bins.bins).dtype,
        )

    def begin_round(self, share: float, key: int) -> None:
        self._sample = share, key
        self._compute_gradients()

    def open_root(self, output: int, allowed: Array) -> None:
        targets, needs_counts = self._targets, self._rules.least_count > 0
        self._pairs, self._margin = targets.pairs[output], targets.margin[output]
        packed = choose_scale(self._pairs, targets.peaks[output], needs_counts, self._words)
        self._packed = packed
        self._scaled_rules = self._rules.rescaled(packed.grad_scale, packed.hess_scale)
        self._search.allowed[:] = allowed
        rows = self._partition, self._pairs, packed, targets.weight
        fill_root(self._board, self._n_blocks, *rows, *self._sample)

    def expand(self, frontier: Frontier) -> None:
        board, plan, histograms, search = self._board, self._plan, self._histograms, self._search
        rows, rules = (self._bins, self._partition, search, self._packed), self._scaled_rules
        expand(board, frontier, plan, histograms, *rows, rules, self._column, self._rows_per_call)
        if frontier.policy.is_symmetric:
            share_split(board, frontier, plan, histograms, search, rules, self._level_starts)

    def leaf_sums(self, nodes: Records) -> None:
        sum_leaves(self._board, self._partition, nodes, self._pairs, self._sums)

    @cached_property
    def _raw(self) -> list[Matrix | SparseMatrix]:
        return [table.raw() for table in self._tables]

    def leaf_moments(self, nodes: Records, terms: Records) -> Moments:
        return leaf_moments(self._board, self._partition, nodes, terms, self._raw[0], self._pairs)

    def add(self, tree: Tree) -> None:
        shared = self._partition, tree.nodes, tree.terms
        if not len(tree.terms):
            add_leaves(self._board, self._n_blocks, *shared, None, 0, 0, self._margin)
            return
        first_row = 0
        for table, raw in zip(self._tables, self._raw, strict=True):
            rows = first_row, first_row + table.n_rows
            first, stop = np.searchsorted(self._partition.block_starts, rows).tolist()
            add_leaves(self._board, stop - first, *shared, raw, first_row, first, self._margin)
            first_row += table.n_rows

    def margins(self, rows: Array | slice) -> Floats:
        return np.ascontiguousarray(self._targets.margin[:, rows])
