"""Choosing how to predict, and keeping what was prepared for it."""

from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from slopewood.arrays import Array, Floats, aligned_zeros, as_matrix
from slopewood.data.table import Table
from slopewood.model.ensemble import Ensemble, Tree, copy_records
from slopewood.predict.blocks import FUSED, predict_block
from slopewood.predict.program import BLOCK, MOST_LEAVES, Program, compile_program
from slopewood.predict.walk import TASK_ROWS, walk_rows
from slopewood.spread import Board
from slopewood.threads import SOLO, Team, count_threads

_LEAST_BLOCK_ROWS = 16
_LEAST_BLOCK_WALKS = 20_000  # fewer walks through a tree are done before a program is compiled
_WALKS_PER_THREAD = 400_000  # about twice what starting a thread costs
_WALKS_PER_CALL = 10**8  # returning to Python this often lets Ctrl-C through
_KEPT: WeakKeyDictionary[Ensemble, "Predictor"] = WeakKeyDictionary()


def _merge_lines(lines: Ensemble) -> Ensemble:
    """One line for each output, as the sum of all rounds' lines."""
    trees, outputs = [], np.arange(lines.n_trees) % lines.n_outputs
    for output in range(lines.n_outputs):
        own = lines.only(outputs == output)
        node, shapes = copy_records(own.nodes[:1]), copy_records(own.terms)
        shapes["slope"] = 0.0
        distinct, inverse = np.unique(shapes.view(f"V{shapes.itemsize}"), return_inverse=True)
        terms = distinct.view(shapes.dtype)
        terms["slope"] = np.bincount(inverse, own.terms["slope"], len(terms))
        node["value"] = node["intercept"] = own.nodes["value"].sum()
        node["size"] = len(terms)
        trees.append(Tree(node, own.categories, terms))
    return Ensemble.of(lines.baseline, [trees])


class Predictor:
    """Adds an ensemble's outputs to margins. Every route gives the same bits."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._lines: Predictor | None = None
        if ensemble.n_trees > ensemble.n_outputs and (is_line := ensemble.is_line).any():
            self._lines = Predictor(_merge_lines(ensemble.only(is_line)))
            ensemble = ensemble.only(~is_line)
        self._ensemble = ensemble
        self._n_walks = ensemble.n_trees + len(ensemble.terms) * (
            ensemble.n_trees == len(ensemble.nodes)
        )
        self._programs: dict[np.dtype, Program] = {}

    @staticmethod
    def of(ensemble: Ensemble) -> "Predictor":
        """The predictor that is kept for as long as an ensemble lives."""
        if (predictor := _KEPT.get(ensemble)) is None:
            # It holds a copy, as a reference to its own key would keep both alive.
            predictor = _KEPT[ensemble] = Predictor(replace(ensemble))
        return predictor

    @cached_property
    def _fits_bytes(self) -> bool:
        return bool(np.diff(self._ensemble.starts[:, 0]).max(initial=0) < 2 * MOST_LEAVES)

    @cached_property
    def _narrowed(self) -> tuple[Array, "Predictor"]:
        """The columns that the trees use, and a predictor for a table of only those."""
        nodes, terms = copy_records(self._ensemble.nodes), copy_records(self._ensemble.terms)
        used = np.union1d(nodes["column"][nodes["left"] > 0], terms["column"])
        nodes["column"] = np.searchsorted(used, nodes["column"])
        terms["column"] = np.searchsorted(used, terms["column"])
        return used, Predictor(replace(self._ensemble, nodes=nodes, terms=terms))

    def add_to(self, margin: Floats, table: Table, n_jobs: int | None) -> None:
        """Add the trees' outputs for a table to `margin`, which is (outputs, rows)."""
        n_walks = self._n_walks + (self._lines._n_walks if self._lines else 0)
        wanted = table.n_rows * n_walks // _WALKS_PER_THREAD
        if wanted < 2:
            self.add_with(SOLO, 1, margin, table)
        else:
            with Team(min(wanted, count_threads(n_jobs))) as team:
                self.add_with(team.board, team.size, margin, table)

    def add_with(
        self, board: Board, n_threads: int, margin: Floats, table: Table, offset: int = 0
    ) -> None:
        """The same on a running team, into `margin[:, offset:]`."""
        if self._lines:
            self._lines.add_with(board, n_threads, margin, table, offset)
        if table.array is not None:
            self._add_array(board, n_threads, margin, table.array, offset)
            return
        used, narrowed = self._narrowed
        for start, array in table.chunks(used):
            narrowed._add_array(board, n_threads, margin, array, offset + start)

    def _add_array(
        self, board: Board, n_threads: int, margin: Floats, array: Array, offset: int
    ) -> None:
        ensemble, n_rows = self._ensemble, len(array)
        n_walks = n_rows * self._n_walks
        if n_walks > _WALKS_PER_CALL and n_rows > BLOCK * n_threads:
            self._add_array(board, n_threads, margin, array[: n_rows // 2], offset)
            self._add_array(board, n_threads, margin, array[n_rows // 2 :], offset + n_rows // 2)
            return
        rows = ensemble.starts, as_matrix(array), n_rows, margin, offset
        is_worth_it = n_rows >= _LEAST_BLOCK_ROWS and (
            n_walks >= _LEAST_BLOCK_WALKS or self._programs
        )
        if not (is_worth_it and self._fits_bytes):
            n_tasks = -(-n_rows // TASK_ROWS)
            walk_rows(board, n_tasks, ensemble.nodes, ensemble.categories, ensemble.terms, *rows)
            return
        if array.dtype not in self._programs:
            self._programs[array.dtype] = compile_program(ensemble, array.dtype)
        program, terms = (
            self._programs[array.dtype],
            ensemble.terms if len(ensemble.terms) else None,
        )
        scratch = aligned_zeros(n_threads * (program.n_strips + FUSED) * BLOCK, np.uint8)
        n_tasks = -(-n_rows // BLOCK)
        predict_block(
            board, n_tasks, program, ensemble.nodes, terms, *rows, scratch.reshape(n_threads, -1)
        )
