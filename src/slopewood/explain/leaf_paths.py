"""The features that a model's trees read, and the leaves, outputs and slopes that rows reach."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records
from slopewood._runtime.jit import inline_jit, kernel, unsigned
from slopewood._runtime.parallel import ThreadPool, parallel
from slopewood.data.table import Table, open_source
from slopewood.model.ensemble import NO_TERMS, Ensemble, copy_records
from slopewood.model.model import Model
from slopewood.model.schema import Schema
from slopewood.predict.predictor import Predictor
from slopewood.predict.reference import (
    narrowed,
    read_cell,
    tree_of_nodes,
    walk_tree,
    with_merged_lines,
)

SERIAL_POOL = ThreadPool(1)  # it starts no threads, so all callers can share it
TASK_ROWS = 64
_CHUNK_CELLS = 2**20


@dataclass(frozen=True)
class Inputs:
    """A model's *inputs*: the features, derived ones included, that some split or slope reads."""

    used: Ints  # the inputs' indices in the schema, sorted, so derived features come last
    ensemble: Ensemble  # renumbered to index into `used`, with any linear model first
    sources: Ints  # the table's columns that the margins depend on, offset and exposure included
    direct: Ints  # for each input that is not derived, its index in `sources`
    source_indices: list[list[int]]  # for each input, the indices in `sources` of its columns
    stored: Ints  # what the inputs are computed from: `sources`, and then any text features

    @classmethod
    def of(cls, model: Model) -> "Inputs":
        """Find a model's inputs."""
        schema = model.schema
        ensemble = with_merged_lines(model.ensemble)
        used = np.array(ensemble.used_features(), np.int64)
        by_input = [sorted(set(schema.sources(index))) for index in used.tolist()]
        offsets = {index for index in (schema.offset, schema.exposure) if index is not None}
        sources = np.array(sorted(offsets.union(*by_input)), np.int64)
        direct = np.searchsorted(sources, used[used < schema.n_columns])
        source_indices = [np.searchsorted(sources, listed).tolist() for listed in by_input]
        stored = np.append(sources, used[np.isin(used, schema.text_features)])
        return cls(used, narrowed(ensemble, used.tolist()), sources, direct, source_indices, stored)

    @cached_property
    def combines_columns(self) -> bool:
        """Whether any input comes from several columns, as a ratio does."""
        return any(len(listed) > 1 for listed in self.source_indices)

    def chunks(self, table: Table, max_rows: int = 2**31) -> Iterator[tuple[slice, Floats]]:
        """Chunks of rows, each with its inputs as contiguous float64."""
        size = max(1, min(max_rows, _CHUNK_CELLS // max(len(self.used), 1)))
        parts = table.chunks(self.used) if table.array is None else [(0, table.array)]
        for first, part in parts:
            for start in range(0, len(part), size):
                cells: Array = part[start : start + size]
                cells = cells if table.array is None else cells[:, self.used]
                rows = slice(first + start, first + start + len(cells))
                yield rows, np.ascontiguousarray(cells, np.float64)

    def cells(self, table: Table) -> Floats:
        """The inputs of all rows."""
        parts = [cells for _, cells in self.chunks(table)]
        return np.concatenate([np.empty((0, len(self.used))), *parts])


@kernel
def tree_outputs(
    nodes: Records,
    categories: NDArray[np.int32],
    terms: Records,
    starts: Ints,
    cells: Matrix,
    outputs: Floats,
) -> None:
    """Fill in `outputs` (rows, trees)."""
    for tree in range(len(starts) - 1):
        for row in range(len(outputs)):
            outputs[row, tree] = walk_tree(nodes, categories, terms, starts, tree, cells, row)


def leaf_predictor(ensemble: Ensemble) -> Predictor:
    """A predictor with an output for each tree, which is the index of the leaf in that tree."""
    nodes = copy_records(ensemble.nodes)
    nodes["value"] = np.arange(len(nodes)) - ensemble.starts[tree_of_nodes(ensemble), 0]
    for name in "first", "size", "fills_missing":
        nodes[name][nodes["left"] == 0] = 0
    starts = ensemble.starts * np.array([1, 1, 0], np.int64)
    trees = replace(ensemble, nodes=nodes, terms=NO_TERMS, starts=starts)
    one_round = np.unique([0, trees.n_trees])
    return Predictor(replace(trees, baseline=np.zeros(trees.n_trees), round_starts=one_round))


def outputs_of(
    predictor: Predictor, cells: Floats, thread_pool: ThreadPool = SERIAL_POOL
) -> Floats:
    """The trees' sums (outputs, rows), for rows of inputs."""
    outputs = np.zeros((predictor.ensemble.n_outputs, len(cells)))
    if outputs.size:
        cells = cells if cells.size else np.zeros((len(cells), 1))  # a table needs a column
        table = Table.match(open_source(cells), Schema(cells.shape[1]), "")
        predictor.add_with(thread_pool.queue, thread_pool.size, outputs, table)
    return outputs


@inline_jit
def _uses_slopes(terms: Records, cells: Matrix, row: int) -> bool:
    """Whether a linear leaf applies its slopes: no input is missing, and the sum is finite."""
    total = 0.0
    for term in terms:
        value = read_cell(cells, row, term.column)
        if value != value:
            return False
        total += term.slope * (min(max(value, term.low), term.high) - term.centre)
    return bool(abs(total) < np.inf)


@parallel
def add_slopes(
    task: int,
    thread_id: int,
    nodes: Records,
    terms: Records,
    starts: Ints,
    cells: Matrix,
    leaves: Floats,
    slopes: Floats,
) -> None:
    """Add the reached leaves' slopes to `slopes` (rows, outputs, inputs), unless clamped."""
    for tree in range(len(starts) - 1):
        output = tree % slopes.shape[1]
        for row in range(task * TASK_ROWS, min(len(slopes), (task + 1) * TASK_ROWS)):
            leaf = nodes[unsigned(starts[tree, 0] + int(leaves[tree, row]))]
            first = starts[tree, 2] + leaf.first
            leaf_terms = terms[first : first + leaf.size]
            if leaf.fills_missing or _uses_slopes(leaf_terms, cells, row):
                for term in leaf_terms:
                    value = read_cell(cells, row, term.column)
                    # Exactly at a clamp's bound, use the mean of the one-sided derivatives.
                    n_sides = int(term.low <= value < term.high) + (term.low < value <= term.high)
                    slopes[row, output, term.column] += 0.5 * n_sides * term.slope
