"""Running the kernels on a table, and keeping what was prepared for them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from slopewood.arrays import Floats, as_matrix
from slopewood.data.table import Table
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
_ALONE = Team(1)  # has no helpers, so all callers can share it
_KEPT: WeakKeyDictionary[Ensemble, "Explainer"] = WeakKeyDictionary()
Sweep = Callable[[Floats, Floats, Floats], None]  # from rows' inputs, fills in values and pairs
Sweeper = Callable[[Plan, Floats], Sweep]  # from a plan and the background's inputs


def _team(work: int, n_jobs: int | None) -> Team:
    wanted = work // _WORK_PER_THREAD
    return _ALONE if wanted < 2 else Team(min(wanted, count_threads(n_jobs)))


def _sweep_on(team: Team, plan: Plan, others: Floats, n_pairs: int, task_rows: int) -> Sweep:
    scratch = np.zeros((team.size, scratch_size(plan, others.shape[1], n_pairs)))

    def sweep(cells: Floats, earned: Floats, pairs: Floats) -> None:
        n_tasks = -(-len(cells) // task_rows)
        sweep_rows(team.board, n_tasks, plan, cells, others, task_rows, earned, pairs, scratch)

    return sweep


def _walk(board: Board, ensemble: Ensemble, cells: Floats, found: NDArray[np.int32]) -> None:
    parts = ensemble.nodes, ensemble.categories, ensemble.starts
    find_leaves(board, -(-len(cells) // TASK_ROWS), *parts, as_matrix(cells), found)


class Explainer:
    """Results by source column, for one model."""

    def __init__(self, model: Model) -> None:
        self.schema = model.schema
        self.inputs = Inputs.of(model)
        self._is_line = model.ensemble.is_line

    @staticmethod
    def of(model: Model) -> "Explainer":
        """The explainer that is kept for as long as an ensemble lives."""
        explainer = _KEPT.get(model.ensemble)
        if explainer is None or explainer.schema is not model.schema:
            explainer = _KEPT[model.ensemble] = Explainer(model)
        return explainer

    @cached_property
    def _planned(self) -> tuple[Plan, Floats]:
        return make_plan(self.inputs.ensemble, len(self.inputs.used))

    @property
    def expected_sums(self) -> Floats:
        """Each output's sum of the trees when no input is known."""
        return self._planned[1]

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
        plan = self._planned[0]
        ensemble = inputs.ensemble
        n_inputs = len(inputs.used)
        shape = table.n_rows, ensemble.n_outputs, len(inputs.sources)
        values = new_result(shape, "values")
        interactions = new_result((*shape, shape[2]), "interactions") if wants_pairs else None
        others = np.empty((0, n_inputs)) if background is None else inputs.cells(background)
        n_pairs = n_inputs**2 * wants_pairs
        row_work = (len(ensemble.nodes) + len(ensemble.terms) + 1) * max(len(others), 1)
        most_rows = _CELLS_PER_CALL // (shape[1] * n_pairs + 1)
        with ExitStack() as stack:
            if sweeper:
                sweep = sweeper(plan, others)
                size = most_rows
            else:
                team = stack.enter_context(_team(row_work * table.n_rows, n_jobs))
                task_rows = LANES if table.n_rows >= _LEAST_BLOCK_ROWS else 1
                sweep = _sweep_on(team, plan, others, n_pairs, task_rows)
                size = LANES * max(team.size, min(_WORK_PER_CALL // row_work, most_rows) // LANES)
            for rows, cells in inputs.chunks(table, size):
                earned = np.empty((len(cells), shape[1], n_inputs))
                pairs = np.empty((len(cells), shape[1], n_pairs))
                sweep(cells, earned, pairs)
                values[rows] = inputs.credited(earned)
                if interactions is not None:
                    interactions[rows] = self._interactions(earned, pairs)
        return values, interactions

    def _interactions(self, earned: Floats, pairs: Floats) -> Floats:
        pairs = pairs.reshape(*earned.shape, earned.shape[2])
        matrix = (pairs + pairs.swapaxes(2, 3)) / 2
        diagonal = np.arange(earned.shape[2])
        matrix[..., diagonal, diagonal] = 0.0
        matrix[..., diagonal, diagonal] = earned - matrix.sum(axis=3)
        return self.inputs.credited(self.inputs.credited(matrix).swapaxes(2, 3))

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
