"""Explanations of a table: SHAP values, leaves and slopes, and the caches that they need."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, as_matrix
from slopewood._runtime.parallel import ThreadPool, count_threads
from slopewood.data.table import Table
from slopewood.explain import background as synthetic
from slopewood.explain import derived_shap
from slopewood.explain.derived_shap import Coalitions
from slopewood.explain.explanation import Explanation, check_size, new_result
from slopewood.explain.leaf_paths import (
    SERIAL_POOL,
    TASK_ROWS,
    Inputs,
    add_slopes,
    leaf_predictor,
    outputs_of,
)
from slopewood.explain.tree_shap import scratch_size, sweep_rows
from slopewood.explain.tree_shap_plan import LANES, ShapPlan, make_plan
from slopewood.model.model import Model
from slopewood.predict.predictor import Predictor

# Work is counted in visits of a row to a node, each about half a nanosecond.
_WORK_PER_THREAD = 10**6
_WORK_PER_CALL = 10**9  # returning to Python this often lets Ctrl-C through
_WORK_PER_WALK = 10
_CELLS_PER_CALL = 2**22
_MIN_BLOCK_ROWS = 4
_TASKS_PER_THREAD = 4
_BACKGROUND_ROWS = slice(1, None, 2)  # of the synthetic rows

Sweep = Callable[[Floats, Floats, Floats], None]  # takes rows' features; fills in values and pairs
Chunks = Iterator[tuple[slice, Floats]]
Sweeper = Callable[[ShapPlan, Floats], Sweep]  # takes a plan and the background's features


def _thread_pool(work: int, n_jobs: int | None) -> ThreadPool:
    wanted = work // _WORK_PER_THREAD
    return SERIAL_POOL if wanted < 2 else ThreadPool(min(wanted, count_threads(n_jobs)))


def _sweep_on(
    thread_pool: ThreadPool,
    plan: ShapPlan,
    references: Floats,
    n_players: int,
    n_pairs: int,
    task_rows: int,
) -> Sweep:
    scratch = np.zeros((thread_pool.size, scratch_size(plan, n_players, n_pairs)))

    def sweep(cells: Floats, values: Floats, pairs: Floats) -> None:
        n_tasks = -(-len(cells) // task_rows)
        sweep_rows(
            thread_pool.queue, n_tasks, plan, cells, references, task_rows, values, pairs, scratch
        )

    return sweep


def _interactions(values: Floats, pairs: Floats) -> Floats:
    pairs = pairs.reshape(*values.shape, values.shape[2])
    matrix = (pairs + pairs.swapaxes(2, 3)) / 2
    diagonal = np.arange(values.shape[2])
    matrix[..., diagonal, diagonal] = 0.0
    matrix[..., diagonal, diagonal] = values - matrix.sum(axis=3)
    return matrix


class Explainer:
    """Explains one model. Its results are by source: a column that the model depends on."""

    def __init__(self, model: Model) -> None:
        self.schema = model.schema
        self.inputs = Inputs.of(model)
        self._is_line = model.ensemble.is_line
        # A model that was made for `max_bytes` has no covers for TreeSHAP to follow.
        roots = model.ensemble.nodes[model.ensemble.starts[:-1, 0]]
        self.has_covers = bool(roots["hess_sum"][roots["left"] > 0].all())
        self._needs_rows = self.inputs.combines_columns or not self.has_covers
        self._effects: Floats | None = None

    @cached_property
    def _planned(self) -> tuple[ShapPlan, Floats]:
        players = np.array([places[0] for places in self.inputs.source_indices], np.int64)
        return make_plan(self.inputs.ensemble, players)

    @cached_property
    def coalitions(self) -> Coalitions:
        """What computes SHAP values in TreeSHAP's place if a feature combines several columns."""
        return Coalitions(self.schema, self.inputs)

    @cached_property
    def synthetic_rows(self) -> Floats:
        """Rows of `Inputs.stored` that stand in for the training data."""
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
        return self._default_background[2] if self._needs_rows else self._planned[1]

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
            if self._needs_rows:
                sweep, chunks = self._by_walk(stack, table, background, n_jobs)
            else:
                sweep, chunks = self._by_sweep(stack, table, background, n_jobs, n_pairs, sweeper)
            for rows, cells in chunks:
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
    ) -> tuple[Sweep, Chunks]:
        inputs, plan, ensemble = self.inputs, self._planned[0], self.inputs.ensemble
        references = (
            np.empty((0, len(inputs.used))) if background is None else inputs.cells(background)
        )
        max_rows = _CELLS_PER_CALL // (ensemble.n_outputs * n_pairs + 1)
        if sweeper:
            return sweeper(plan, references), inputs.chunks(table, max_rows)
        row_work = (len(ensemble.nodes) + len(ensemble.terms) + 1) * max(len(references), 1)
        thread_pool = stack.enter_context(_thread_pool(row_work * table.n_rows, n_jobs))
        task_rows = LANES if table.n_rows >= _MIN_BLOCK_ROWS else 1
        sweep = _sweep_on(thread_pool, plan, references, len(inputs.sources), n_pairs, task_rows)
        size = LANES * max(thread_pool.size, min(_WORK_PER_CALL // row_work, max_rows) // LANES)
        return sweep, inputs.chunks(table, size)

    def _by_walk(
        self, stack: ExitStack, table: Table, background: Table | None, n_jobs: int | None
    ) -> tuple[Sweep, Chunks]:
        """Enumerate the coalitions of combined columns, on the CPU whatever the device."""
        stored = self.inputs.stored
        if background is None:
            references, shares, _ = self._default_background
        else:
            references = background.cells(stored)
            shares = np.broadcast_to(
                1 / len(references), (len(references), self.inputs.ensemble.n_trees)
            )
        n_tasks = -(-table.n_rows // derived_shap.TASK_ROWS)
        thread_pool = stack.enter_context(ThreadPool(max(1, min(n_tasks, count_threads(n_jobs)))))
        cells = table.cells(stored)
        size = _TASKS_PER_THREAD * derived_shap.TASK_ROWS * thread_pool.size
        chunks = (slice(start, start + size) for start in range(0, table.n_rows, size))
        sweep = partial(self.coalitions.fill, thread_pool, references, shares)
        return sweep, ((rows, cells[rows]) for rows in chunks)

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
        with _thread_pool(found.size * _WORK_PER_WALK, n_jobs) as thread_pool:
            for rows, cells in self.inputs.chunks(table, self._walked_rows):
                found[rows] = outputs_of(self._leaf_predictor, cells, thread_pool).T
        if has_splits.all():
            return found
        every = np.zeros((table.n_rows, len(has_splits)), np.int32)
        every[:, has_splits] = found[:, ~ensemble.is_line]
        return every

    @cached_property
    def _leaf_predictor(self) -> Predictor:
        return leaf_predictor(self.inputs.ensemble)

    @property
    def _walked_rows(self) -> int:
        return max(16 * TASK_ROWS, _CELLS_PER_CALL // (self.inputs.ensemble.n_trees + 1))

    def input_slopes(self, table: Table, n_jobs: int | None) -> Iterator[tuple[slice, Floats]]:
        """Chunks of rows with their derivatives (rows, outputs, features); none if all are 0."""
        ensemble = self.inputs.ensemble
        if not len(ensemble.terms):
            return
        parts = ensemble.nodes, ensemble.terms, ensemble.starts
        with _thread_pool(table.n_rows * ensemble.n_trees * _WORK_PER_WALK, n_jobs) as thread_pool:
            for rows, cells in self.inputs.chunks(table, self._walked_rows):
                found = outputs_of(self._leaf_predictor, cells, thread_pool)
                slopes = np.zeros((len(cells), ensemble.n_outputs, cells.shape[1]))
                n_tasks = -(-len(cells) // TASK_ROWS)
                add_slopes(thread_pool.queue, n_tasks, *parts, as_matrix(cells), found, slopes)
                yield rows, slopes


def by_column(amounts: Floats, sources: Ints, n_columns: int, what: str) -> Floats:
    """Rearrange amounts (rows, outputs, sources...) to have every column, and the outputs last."""
    n_axes = amounts.ndim - 2
    amounts = amounts[:, 0] if amounts.shape[1] == 1 else np.moveaxis(amounts, 1, -1)
    if len(sources) == n_columns:
        return amounts
    result = new_result((len(amounts), *[n_columns] * n_axes, *amounts.shape[1 + n_axes :]), what)
    places: Any = (slice(None), *np.ix_(*[sources] * n_axes))
    result[places] = amounts
    return result


def _finite_mean(values: Floats) -> float:
    counted = values[np.isfinite(values)]
    return float(counted.mean()) if len(counted) else 0.0


def _texts(table: Table) -> Array:
    texts = np.empty((table.n_rows, len(table.schema.text_columns)), object)
    for position, index in enumerate(table.schema.text_columns):
        values = table.text(index)
        texts[:, position] = np.array([*map(str, values.labels), None], object)[values.data]
    return texts


def explain(
    model: Model,
    explainer: Explainer,
    table: Table,
    start_margin: Floats | None,
    background: Table | None,
    wants_pairs: bool,
    used_only: bool,
    output_names: list[str],
    add_trees: Callable[[Floats, Table], None],
    n_jobs: int | None,
    sweeper: Sweeper | None,
) -> Explanation:
    """Explain a table's margins. The offset and the exposure are credited to their columns.

    `add_trees` adds the model's outputs to some margins. `sweeper` is given on a GPU.
    """
    ensemble = model.ensemble
    sources = explainer.inputs.sources
    columns = sources.copy() if used_only else np.arange(model.schema.n_columns)
    n_outputs = ensemble.n_outputs
    check_size((table.n_rows, *[len(columns)] * (1 + wants_pairs), n_outputs), "an explanation")
    values, pairs = explainer.shapley(table, background, wants_pairs, n_jobs, sweeper)
    base = ensemble.starting_margins(table.n_rows, start_margin, None)
    if background is None:
        base += explainer.expected_sums[:, None]
    else:
        sums = np.zeros((n_outputs, background.n_rows))
        add_trees(sums, background)
        base += sums.mean(axis=1, keepdims=True)
    background_offsets = {} if background is None else background.offsets_by_column()
    for index, offsets in table.offsets_by_column().items():
        mean = _finite_mean(background_offsets.get(index, np.zeros(1)))
        place = np.searchsorted(sources, index)
        base += mean
        values[:, :, place] += offsets[:, None] - mean
        if pairs is not None:
            pairs[:, :, place, place] += offsets[:, None] - mean
    return Explanation(
        by_column(values, sources, len(columns), "values"),
        base[0] if n_outputs == 1 else base.T,
        None if pairs is None else by_column(pairs, sources, len(columns), "interactions"),
        output_names,
        columns,
        table.cells(columns),
        _texts(table),
        model.schema,
        model.link,
    )
