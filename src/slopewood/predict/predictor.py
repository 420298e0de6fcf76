"""Choosing the fastest way to run an ensemble on a table, and caching what it compiles."""

from functools import cached_property
from typing import cast

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Matrix, SparseMatrix, aligned_zeros, as_matrix
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, ThreadPool, count_threads
from slopewood.data.table import Table
from slopewood.model.ensemble import Ensemble
from slopewood.predict.blocked import SparseRows, predict_block, sparse_rows
from slopewood.predict.linear import BLOCK, Slopes, scratch_for
from slopewood.predict.lockstep import LockstepTrees, compile_steps, task_rows, walk_in_step
from slopewood.predict.program import WORDS, Program, compile_program
from slopewood.predict.reference import (
    TASK_ROWS,
    narrowed,
    walk_rows,
    with_merged_lines,
)

_MIN_BLOCK_ROWS = 16
_MIN_SPARSE_ROWS = 2000  # fewer rows are made dense, which saves compiling the sparse kernel
# Work is counted in walks: one row through one tree.
_MIN_BLOCK_WALKS = 20_000  # fewer walks take less time than compiling a program for blocks
_WALKS_PER_THREAD = 400_000  # about twice what starting a thread costs
_WALKS_PER_CALL = 10**8  # returning to Python this often lets Ctrl-C through


def _run_program(
    queue: TaskQueue,
    n_threads: int,
    compiled: tuple[Program, Slopes | None],
    cells: Matrix | SparseRows,
    n_rows: int,
    margin: Floats,
    offset: int,
) -> None:
    program, slopes = compiled
    bitmaps = aligned_zeros((n_threads, program.n_bitmaps * WORDS), np.int64)
    scratch = scratch_for(slopes, program.trees["n_places"].max(), n_threads)
    # Smaller blocks give each thread an equal share of a small table.
    n_blocks = -(-n_rows // (BLOCK * n_threads)) * n_threads
    block_rows = -(-n_rows // (n_blocks * 32)) * 32
    rows = block_rows, cells, n_rows, margin, offset
    predict_block(queue, -(-n_rows // block_rows), program, slopes, *rows, bitmaps, *scratch)


class Predictor:
    """Adds an ensemble's outputs to margins. Every route gives the same bits."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.ensemble = ensemble
        # Linear models are merged and run apart, so `_trees` holds the rest of the ensemble.
        self._lines: Predictor | None = None
        if ensemble.n_trees > ensemble.n_outputs and (is_line := ensemble.is_line).any():
            self._lines = Predictor(with_merged_lines(ensemble.only(is_line)))
            ensemble = ensemble.only(~is_line)
        self._trees = ensemble
        self._has_no_splits = ensemble.n_trees == len(ensemble.nodes)
        self._n_walks = ensemble.n_trees + len(ensemble.terms) * self._has_no_splits
        self._programs: dict[tuple[np.dtype, bool], tuple[Program, Slopes | None] | None] = {}

    @cached_property
    def _narrowed(self) -> tuple[Array, "Predictor"]:
        """The features that the trees use, and a predictor for a table of only those."""
        used = self._trees.used_features()
        return np.array(used, np.int64), Predictor(narrowed(self._trees, used))

    @cached_property
    def _steps(self) -> LockstepTrees:
        return compile_steps(self._trees)

    def add_to(self, margin: Floats, table: Table, n_jobs: int | None) -> None:
        """Add the trees' outputs for a table to `margin`, which is (outputs, rows)."""
        n_walks = self._n_walks + (self._lines._n_walks if self._lines else 0)
        wanted = table.n_rows * n_walks // _WALKS_PER_THREAD
        if wanted < 2:
            self.add_with(SERIAL_QUEUE, 1, margin, table)
        else:
            with ThreadPool(min(wanted, count_threads(n_jobs))) as thread_pool:
                self.add_with(thread_pool.queue, thread_pool.size, margin, table)

    def add_with(
        self, queue: TaskQueue, n_threads: int, margin: Floats, table: Table, offset: int = 0
    ) -> None:
        """Like `add_to`, but on a thread pool that is running, and into `margin[:, offset:]`."""
        if self._lines:
            self._lines.add_with(queue, n_threads, margin, table, offset)
        if table.array is not None:
            self._add_array(queue, n_threads, margin, table.array, offset)
            return
        if table.sparse is not None and self._add_sparse(queue, n_threads, margin, table, offset):
            return
        used, predictor = self._narrowed
        for start, array in table.chunks(used):
            predictor._add_array(queue, n_threads, margin, array, offset + start)

    def _add_sparse(
        self, queue: TaskQueue, n_threads: int, margin: Floats, table: Table, offset: int
    ) -> bool:
        """Predict from the sparse rows directly if that pays, and return whether it did."""
        is_many = table.n_rows >= _MIN_SPARSE_ROWS and not self._has_no_splits
        if not (compiled := is_many and self._program(np.dtype(np.float64), True)):
            return False
        rows = sparse_rows(compiled[0], cast("SparseMatrix", table.raw()))
        step = max(_WALKS_PER_CALL // self._n_walks, BLOCK * n_threads)
        for start in range(0, table.n_rows, step):
            chunk = rows._replace(row_starts=rows.row_starts[start:])
            n_rows = min(step, table.n_rows - start)
            _run_program(queue, n_threads, compiled, chunk, n_rows, margin, offset + start)
        return True

    def _add_array(
        self, queue: TaskQueue, n_threads: int, margin: Floats, array: Array, offset: int
    ) -> None:
        ensemble, n_rows = self._trees, len(array)
        n_walks = n_rows * self._n_walks
        if n_walks > _WALKS_PER_CALL and n_rows > BLOCK * n_threads:
            self._add_array(queue, n_threads, margin, array[: n_rows // 2], offset)
            self._add_array(queue, n_threads, margin, array[n_rows // 2 :], offset + n_rows // 2)
            return
        rows = as_matrix(array), n_rows, margin, offset
        is_prepared = bool(self._programs)
        is_many = n_rows >= _MIN_BLOCK_ROWS and (n_walks >= _MIN_BLOCK_WALKS or is_prepared)
        if not is_many or self._has_no_splits:
            trees = ensemble.nodes, ensemble.categories, ensemble.terms, ensemble.starts
            walk_rows(queue, -(-n_rows // TASK_ROWS), *trees, *rows)
        elif compiled := self._program(array.dtype):
            _run_program(queue, n_threads, compiled, *rows)
        else:
            rows_per_task = task_rows(array)
            walk_in_step(queue, -(-n_rows // rows_per_task), self._steps, rows_per_task, *rows)

    def _program(
        self, dtype: np.dtype, is_sparse: bool = False
    ) -> tuple[Program, Slopes | None] | None:
        if (key := (dtype, is_sparse)) not in self._programs:
            self._programs[key] = compile_program(self._trees, *key)
        return self._programs[key]
