"""Running the kernels on a table, and keeping what was prepared for them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, as_matrix
from slopewood.data.table import Table
from slopewood.explain import branching, synthetic
from slopewood.explain.coalitions import Coalitions
from slopewood.explain.inputs import Inputs, new_result
from slopewood.explain.plan import LANES, Plan, make_plan
from slopewood.explain.sweep import scratch_size, sweep_rows
from slopewood.explain.walks import TASK_ROWS, add_slopes, find_leaves
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.spread import Board
from slopewood.threads import Team, count_threads

# Work is counted in visits of a row to a node, each about half a nanosecond.
_WORK_PER_THREAD = 10**6
_WORK_PER_CALL = 10**9  # returning to Python this often lets Ctrl-C through
_WORK_PER_WALK = 40
_CELLS_PER_CALL = 2**22
_LEAST_BLOCK_ROWS = 4
_TASKS_PER_THREAD = 4
_BACKGROUND_ROWS = slice(1, None, 2)  # of the synthetic rows
_ALONE = Team(1)  # has no helpers, so all callers can share it
_KEPT: WeakKeyDictionary[Ensemble, "Explainer"] = WeakKeyDictionary()
Sweep = Callable[[Floats, Floats, Floats], None]  # from rows' inputs, fills in values and pairs
Runs = Iterator[tuple[slice, Floats]]
Sweeper = Callable[[Plan, Floats], Sweep]  # from a plan and the background's inputs


def _team(work: int, n_jobs: int | None) -> Team:
    wanted = work // _WORK_PER_THREAD
    return _ALONE if wanted < 2 else Team(min(wanted, count_threads(n_jobs)))


def _sweep_on(
    team: Team, plan: Plan, others: Floats, n_players: int, n_pairs: int, task_rows: int
) -> Sweep:
    scratch = np.zeros((team.size, scratch_size(plan, n_players, n_pairs)))

    def sweep(cells: Floats, earned: Floats, pairs: Floats) -> None:
        n_tasks = -(-len(cells) // task_rows)
        sweep_rows(team.board, n_tasks, plan, cells, others, task_rows, earned, pairs, scratch)

    return sweep


def _interactions(earned: Floats, pairs: Floats) -> Floats:
    pairs = pairs.reshape(*earned.shape, earned.shape[2])
    matrix = (pairs + pairs.swapaxes(2, 3)) / 2
    diagonal = np.arange(earned.shape[2])
    matrix[..., diagonal, diagonal] = 0.0
    matrix[..., diagonal, diagonal] = earned - matrix.sum(axis=3)
    return matrix


def _walk(board: Board, ensemble: Ensemble, cells: Floats, found: NDArray[np.int32]) -> None:
    parts = ensemble.nodes, ensemble.categories, ensemble.starts
    find_leaves(board, -(-len(cells) // TASK_ROWS), *parts, as_matrix(cells), found)


class Explainer:
    """Results by source column, for one model."""

    def __init__(self, model: Model) -> None:
        self.schema = model.schema
        self.inputs = Inputs.of(model)
        self._is_line = model.ensemble.is_line
        self._effects: Floats | None = None

    @staticmethod
    def of(model: Model) -> "Explainer":
        """The explainer that is kept for as long as an ensemble lives."""
        explainer = _KEPT.get(model.ensemble)
        if explainer is None or explainer.schema is not model.schema:
            explainer = _KEPT[model.ensemble] = Explainer(model)
        return explainer

    @cached_property
    def _planned(self) -> tuple[Plan, Floats]:
        players = np.array([places[0] for places in self.inputs.places], np.int64)
        return make_plan(self.inputs.ensemble, players)

    @cached_property
    def coalitions(self) -> Coalitions:
        """The walk that takes the sweep's place if an input combines columns."""
        return Coalitions(self.schema, self.inputs)

    @cached_property
    def synthetic_rows(self) -> Floats:
        """Rows (rows, sources) that stand in for the training data."""
        return synthetic.synthetic_rows(self.schema, self.inputs)

    @cached_property
    def _default_background(self) -> tuple[Floats, Floats, Floats]:
        """Its rows, their weights in each tree's mean, and each output's sum of those means."""
        rows = self.synthetic_rows[_BACKGROUND_ROWS]
        cells = self.inputs.cells(synthetic.as_table(self.schema, self.inputs, rows))
        return rows, *synthetic.share_among_trees(self.inputs, cells)

    @property
    def expected_sums(self) -> Floats:
        """Each output's sum of the trees when no column is known, and no background is given."""
        return self._default_background[2] if self.inputs.combines_columns else self._planned[1]

    def shapley(
        self,
        table: Table,
        background: Table | None,
        wants_pairs: bool,
        n_jobs: int | None,
        sweeper: Sweeper | None,
    ) -> tuple[Floats, Floats | None]:
        """The trees' values (rows, outputs, sources), and their interactions if wanted."""
        inputs = self.inputs
        shape = table.n_rows, inputs.ensemble.n_outputs, len(inputs.sources)
        values = new_result(shape, "values")
        interactions = new_result((*shape, shape[2]), "interactions") if wants_pairs else None
        n_pairs = shape[2] ** 2 * wants_pairs
        with ExitStack() as stack:
            if inputs.combines_columns:
                sweep, runs = self._by_walk(stack, table, background, n_jobs)
            else:
                sweep, runs = self._by_sweep(stack, table, background, n_jobs, n_pairs, sweeper)
            for rows, cells in runs:
                pairs = np.empty((len(cells), shape[1], n_pairs))
                sweep(cells, values[rows], pairs)
                if interactions is not None:
                    interactions[rows] = _interactions(values[rows], pairs)
        return values, interactions

    def _by_sweep(
        self,
        stack: ExitStack,
        table: Table,
        background: Table | None,
        n_jobs: int | None,
        n_pairs: int,
        sweeper: Sweeper | None,
    ) -> tuple[Sweep, Runs]:
        inputs, plan, ensemble = self.inputs, self._planned[0], self.inputs.ensemble
        others = np.empty((0, len(inputs.used))) if background is None else inputs.cells(background)
        max_rows = _CELLS_PER_CALL // (ensemble.n_outputs * n_pairs + 1)
        if sweeper:
            return sweeper(plan, others), inputs.chunks(table, max_rows)
        row_work = (len(ensemble.nodes) + len(ensemble.terms) + 1) * max(len(others), 1)
        team = stack.enter_context(_team(row_work * table.n_rows, n_jobs))
        task_rows = LANES if table.n_rows >= _LEAST_BLOCK_ROWS else 1
        sweep = _sweep_on(team, plan, others, len(inputs.sources), n_pairs, task_rows)
        size = LANES * max(team.size, min(_WORK_PER_CALL // row_work, max_rows) // LANES)
        return sweep, inputs.chunks(table, size)

    def _by_walk(
        self, stack: ExitStack, table: Table, background: Table | None, n_jobs: int | None
    ) -> tuple[Sweep, Runs]:
        """This runs on the CPU whatever the device."""
        sources = self.inputs.sources
        if background is None:
            others, shares, _ = self._default_background
        else:
            others = background.cells(sources)
            shares = np.broadcast_to(1 / len(others), (len(others), self.inputs.ensemble.n_trees))
        n_tasks = -(-table.n_rows // branching.TASK_ROWS)
        team = stack.enter_context(Team(max(1, min(n_tasks, count_threads(n_jobs)))))
        cells, size = table.cells(sources), _TASKS_PER_THREAD * branching.TASK_ROWS * team.size
        runs = (slice(start, start + size) for start in range(0, table.n_rows, size))
        sweep = partial(self.coalitions.fill, team, others, shares)
        return sweep, ((rows, cells[rows]) for rows in runs)

    def effects(self, n_jobs: int | None) -> Floats:
        """The mean size of each source's values on the synthetic rows, summed over outputs."""
        if self._effects is None:
            table = synthetic.as_table(self.schema, self.inputs, self.synthetic_rows)
            values = self.shapley(table, None, False, n_jobs, None)[0]
            self._effects = np.abs(values).sum(axis=1).mean(axis=0)
        return self._effects

    def leaves(self, table: Table, n_jobs: int | None) -> NDArray[np.int32]:
        """The node at which each row ends in each tree."""
        ensemble = self.inputs.ensemble
        has_splits = ~self._is_line
        found = np.zeros((table.n_rows, ensemble.n_trees), np.int32)
        with _team(found.size * _WORK_PER_WALK, n_jobs) as team:
            for rows, cells in self.inputs.chunks(table, self._walked_rows):
                _walk(team.board, ensemble, cells, found[rows])
        if has_splits.all():
            return found
        every = np.zeros((table.n_rows, len(has_splits)), np.int32)
        every[:, has_splits] = found[:, ~ensemble.is_line]
        return every

    @property
    def _walked_rows(self) -> int:
        return max(16 * TASK_ROWS, _CELLS_PER_CALL // (self.inputs.ensemble.n_trees + 1))

    def input_slopes(self, table: Table, n_jobs: int | None) -> Iterator[tuple[slice, Floats]]:
        """Runs of rows, each with its derivatives (rows, outputs, inputs); none if all are 0."""
        ensemble = self.inputs.ensemble
        if not len(ensemble.terms):
            return
        parts = ensemble.nodes, ensemble.terms, ensemble.starts
        with _team(table.n_rows * ensemble.n_trees * _WORK_PER_WALK, n_jobs) as team:
            for rows, cells in self.inputs.chunks(table, self._walked_rows):
                found = np.zeros((len(cells), ensemble.n_trees), np.int32)
                slopes = np.zeros((len(cells), ensemble.n_outputs, cells.shape[1]))
                _walk(team.board, ensemble, cells, found)
                n_tasks = -(-len(cells) // TASK_ROWS)
                add_slopes(team.board, n_tasks, *parts, as_matrix(cells), found, slopes)
                yield rows, slopes
