"""Running the walk of `branching` on rows and background rows."""

import numpy as np

from slopewood.arrays import Floats, Ints, aligned_zeros
from slopewood.data.derived import derive
from slopewood.explain.branching import (
    FROM_BACKGROUND,
    MAX_SOURCES,
    N_COALITIONS,
    TASK_ROWS,
    UNDECIDED,
    Trees,
    shapley_weights,
    walk_coalitions,
)
from slopewood.explain.inputs import Inputs
from slopewood.model.schema import Schema
from slopewood.predict.flat import flat_nodes
from slopewood.predict.lockstep import tree_depths
from slopewood.spread import LINE
from slopewood.threads import Team

# Input values and tree walks together. This bounds the memory, and lets Ctrl-C through.
_WORK_PER_CALL = 2**20


class Coalitions:
    """Shapley values by source column. Rows are given as (rows, sources), encoded."""

    def __init__(self, schema: Schema, inputs: Inputs) -> None:
        self._schema, self._inputs = schema, inputs
        ensemble, n_sources = inputs.ensemble, len(inputs.sources)
        sources = np.full((len(inputs.used), MAX_SOURCES), n_sources)
        for row, places in zip(sources, inputs.places, strict=True):
            row[: len(places)] = places
        nodes = flat_nodes(ensemble)
        depth = tree_depths(nodes["left"], ensemble.starts[:-1, 0]).max()
        n_terms = nodes["size"][(nodes["left"] == 0) & ~nodes["fills_missing"]].max(initial=0)
        self._max_decided = int(min(n_sources, MAX_SOURCES * (depth + n_terms)))
        parts = ensemble.nodes, ensemble.categories, ensemble.terms, ensemble.starts
        self._trees = Trees(*parts, sources, shapley_weights(self._max_decided))

    def mixed_inputs(self, rows: Floats, background: Floats) -> Floats:
        """Each input in each coalition of its sources: (background rows, rows, inputs, 8)."""
        inputs, schema = self._inputs, self._schema
        mixed = aligned_zeros(
            (len(background), len(rows), len(inputs.used), N_COALITIONS), np.float64
        )
        n_direct = len(inputs.direct)
        mixed[:, :, :n_direct, 0::2] = background[:, None, inputs.direct, None]
        mixed[:, :, :n_direct, 1::2] = rows[:, inputs.direct, None]
        for index in range(n_direct, len(inputs.used)):
            derived = schema.derived[inputs.used[index] - schema.n_columns]
            places = inputs.places[index]
            lanes: Ints = np.arange(2 ** len(places))[:, None, None]
            columns = {
                inputs.sources[j]: np.where(lanes >> k & 1, rows[:, j], background[:, j, None])
                for k, j in enumerate(places)
            }
            found = derive(derived, schema, [columns[j].ravel() for j in derived.sources])
            found = found.reshape(len(lanes), len(background), len(rows))
            for lane in range(N_COALITIONS):
                mixed[:, :, index, lane] = found[lane % len(lanes)]
        return mixed

    def fill(
        self,
        team: Team,
        background: Floats,
        shares: Floats,
        rows: Floats,
        values: Floats,
        pairs: Floats,
    ) -> None:
        """Fill in `values` (rows, outputs, sources) and `pairs` (rows, outputs, sources² or 0).

        `shares` (background rows, trees) weighs each background row in each tree's mean.
        """
        n_places = rows.shape[1] + 1  # with the spare column
        lanes = aligned_zeros((*values.shape[:2], n_places, N_COALITIONS), np.float64)
        pair_sums = np.zeros((*values.shape[:2], *[n_places if pairs.size else 0] * 2))
        # The spare rows keep the threads' stacks on different cache lines.
        stacks = np.zeros((team.size, self._max_decided + LINE, 2), np.int64)
        n_tasks = -(-len(rows) // TASK_ROWS)
        work = len(self._inputs.used) * N_COALITIONS + np.count_nonzero(shares[0])
        size = _WORK_PER_CALL // (work * len(rows)) + 1
        for start in range(0, len(background), size):
            others = background[start : start + size]
            # A column with the same bits in both rows changes nothing, and so gets exactly 0.
            states = np.full((len(others), len(rows), n_places), FROM_BACKGROUND, np.uint8)
            states[:, :, :-1][rows.view(np.int64) != others.view(np.int64)[:, None]] = UNDECIDED
            weighed = np.array(shares[start : start + size], order="C")
            given = weighed, self.mixed_inputs(rows, others), states, stacks
            walk_coalitions(team.board, n_tasks, self._trees, *given, lanes, pair_sums)
        values[:] = lanes[:, :, :-1].sum(axis=3)
        pairs[:] = pair_sums[:, :, :-1, :-1].reshape(pairs.shape)
