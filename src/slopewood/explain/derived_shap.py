"""Exact Shapley values of a table's columns, for trees whose features combine several columns.

In a coalition, each column comes either from the explained row or from a background row. The walk
down a tree leaves a column undecided until a split's outcome depends on it, and then follows both
cases. Each case ends in a constant that applies when `a` columns come from the row and `b` from the
background. With B(a, b) = a! b! / (a + b + 1)!, that constant is credited with the weight
B(a - 1, b) to each of the first columns, and with -B(a, b - 1) to each of the others.

An input has at most three source columns, so one vector holds its value in all eight coalitions
of them. Bit k of a lane's index says whether source k comes from the row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import beta

from slopewood._runtime.arrays import Array, Floats, Ints, Record, Records, aligned_zeros
from slopewood._runtime.jit import inline_jit, internal_jit, signed, unsigned
from slopewood._runtime.parallel import LINE, ThreadPool, parallel
from slopewood._runtime.simd import Vector, lane_bits, load, splat, store, total, vector, where
from slopewood.data.transforms import derive
from slopewood.explain.leaf_paths import Inputs
from slopewood.model.schema import TEXT_OPERATIONS, Schema
from slopewood.predict.lockstep import tree_depths
from slopewood.predict.reference import flat_nodes, goes_right

_MAX_SOURCES = 3
_N_LANES = 2**_MAX_SOURCES
TASK_ROWS = 16
# A column's state. The states of an input's three sources pack into six bits: the low three are a
# lane index, and the high three mark the undecided sources.
_FROM_BACKGROUND, _FROM_ROW, _UNDECIDED = 0, 1, _N_LANES
_PADDING = 2  # an interaction looks up B(a - 2, b)
# Input values plus tree walks in one kernel call. This bounds the memory, and the wait for Ctrl-C.
_WORK_PER_CALL = 2**20


class _Trees(NamedTuple):
    """An ensemble's arrays, and the tables that the walk reads beside them."""

    nodes: Records
    categories: NDArray[np.int32]
    terms: Records
    starts: Ints
    sources: Ints  # (inputs, 3), padded with a spare column that is never undecided
    weights: Floats  # from `_shapley_weights`


class _Walk(NamedTuple):
    """The state of one row's walk against one background row."""

    inputs: Floats  # (inputs, coalitions)
    states: NDArray[np.uint8]  # by column
    stack: Ints  # the decided columns, each with the node at which it was decided
    values: Floats  # (columns, lanes); a column's value is the sum of its lanes
    pairs: Floats  # (columns, columns), each pair in one order only; may be empty


def _shapley_weights(max_decided: int) -> Floats:
    """B for each count of decided columns (a, b), set of undecided sources, and lane."""
    counts = np.arange(-_PADDING, max_decided + 1)
    lanes = np.arange(_N_LANES)
    set_sizes = np.array([lane.bit_count() for lane in range(_N_LANES)])
    a = counts[:, None, None, None] + set_sizes[lanes[:, None] & lanes]
    b = counts[:, None, None] + set_sizes[lanes[:, None] & ~lanes]
    return np.where((a >= 0) & (b >= 0), beta(a.clip(0) + 1, b.clip(0) + 1), 0.0)


@inline_jit
def _weights(trees: _Trees, a: int, b: int, undecided: int) -> Vector:
    at = (a + _PADDING) * len(trees.weights) + b + _PADDING
    return load(trees.weights, (at * _N_LANES + undecided) * _N_LANES, _N_LANES)


@inline_jit
def _lanes() -> Vector:
    return vector((0, 1, 2, 3, 4, 5, 6, 7))


@inline_jit
def _input_state(trees: _Trees, walk: _Walk, index: int) -> int:
    state = 0
    for k in range(_MAX_SOURCES):
        state |= signed(walk.states[unsigned(trees.sources[unsigned(index), k])]) << k
    return state


@inline_jit
def _is_possible(state: int) -> Vector:
    """The lanes that agree with the columns that are already decided."""
    return _lanes() & ~(state >> _MAX_SOURCES) == state & _N_LANES - 1


@inline_jit
def _deciding_column(trees: _Trees, index: int, possible: int, outcomes: int) -> int:
    """A source column that changes the outcome. Both masks have a bit for each lane."""
    by_first = (outcomes ^ outcomes >> 1) & possible & possible >> 1 & 0b01010101
    by_second = (outcomes ^ outcomes >> 2) & possible & possible >> 2 & 0b00110011
    return trees.sources[unsigned(index), (by_first == 0) * (1 + (by_second == 0))]


@inline_jit
def _right_lanes(trees: _Trees, tree: int, node: Record, walk: _Walk) -> int:
    if node.size:
        lanes = 0
        for lane in range(2):
            code = walk.inputs[node.column, lane]
            lanes |= goes_right(node, trees.categories, trees.starts[tree, 1], code) << lane
        return lanes * 0b01010101
    values = load(walk.inputs, node.column * _N_LANES, _N_LANES)
    is_missing = ~lane_bits(values == values)
    return lane_bits(values >= node.threshold) | is_missing * (1 - node.missing_left)


@inline_jit
def _term_outputs(term: Record, walk: _Walk) -> Vector:
    values = load(walk.inputs, term.column * _N_LANES, _N_LANES)
    return term.slope * (min(max(values, term.low), term.high) - term.centre)


@inline_jit
def _add(walk: _Walk, column: int, amounts: Vector) -> None:
    at = column * _N_LANES
    store(walk.values, at, load(walk.values, at, _N_LANES) + amounts)


@inline_jit
def _player(trees: _Trees, walk: _Walk, index: int, undecided: int, k: int) -> tuple[int, int]:
    """Player k's column, and a mask for the lanes in which it comes from the row.

    The first players are the input's sources, with the column -1 for a decided one. The rest are
    the columns on the stack.
    """
    if k < _MAX_SOURCES:
        return (trees.sources[index, k] if undecided >> k & 1 else -1), 1 << k
    column = walk.stack[k - _MAX_SOURCES, 0]
    return column, _N_LANES * signed(walk.states[column])


@internal_jit
def _add_pairs(
    trees: _Trees, walk: _Walk, a: int, b: int, index: int, undecided: int, outputs: Vector
) -> None:
    """Credit each pair of the columns on which some outputs depend."""
    both = outputs * _weights(trees, a - 2, b, undecided)
    one = 0.0 - outputs * _weights(trees, a - 1, b - 1, undecided)
    neither = outputs * _weights(trees, a, b - 2, undecided)
    lanes = _lanes() | _N_LANES
    for j in range(_MAX_SOURCES + a + b):
        first, first_bit = _player(trees, walk, index, undecided, j)
        with_second = where(lanes & first_bit > 0, both, one)
        without_second = where(lanes & first_bit > 0, one, neither)
        for k in range(j if first >= 0 else 0):
            second, second_bit = _player(trees, walk, index, undecided, k)
            if second >= 0:
                amounts = where(lanes & second_bit > 0, with_second, without_second)
                walk.pairs[first, second] += total(amounts)


@inline_jit
def _complete_lanes(trees: _Trees, terms: Records, walk: _Walk) -> tuple[int, int, int]:
    """An input that a linear leaf may lack, its possible lanes, and those where it is present."""
    for term in terms:
        outputs = _term_outputs(term, walk)
        finite = lane_bits(outputs - outputs == 0.0)
        if finite < 2**_N_LANES - 1:
            possible = lane_bits(_is_possible(_input_state(trees, walk, term.column)))
            if possible & ~finite:
                return term.column, possible, possible & finite
    return 0, 1, 1


@inline_jit
def _credit_leaf(
    trees: _Trees, walk: _Walk, a: int, b: int, constant: float, terms: Records, share: float
) -> tuple[Vector, Vector]:
    """Credit the undecided columns, and return the amounts for the decided ones.

    A column from the row gains the first amount, and one from the background loses the second.
    """
    nothing = signed(0)
    outputs = where(_lanes() == 0, splat(share * constant, _N_LANES), 0.0)
    all_gains = outputs * _weights(trees, a - 1, b, nothing)
    all_losses = outputs * _weights(trees, a, b - 1, nothing)
    if len(walk.pairs):
        _add_pairs(trees, walk, a, b, nothing, nothing, outputs)
    for term in terms:
        state = _input_state(trees, walk, term.column)
        undecided = state >> _MAX_SOURCES
        outputs = _term_outputs(term, walk)
        outputs = where(_is_possible(state) & (outputs - outputs == 0.0), share * outputs, 0.0)
        gains = outputs * _weights(trees, a - 1, b, undecided)
        losses = outputs * _weights(trees, a, b - 1, undecided)
        all_gains += gains
        all_losses += losses
        for k in range(_MAX_SOURCES):
            # Branch only on the third source: few inputs have one, so the CPU predicts it well.
            if k < 2 or undecided >> k:
                amounts = where(_lanes() & 1 << k > 0, gains, 0.0 - losses)
                column = trees.sources[unsigned(term.column), k]
                _add(walk, column, amounts * np.float64(undecided >> k & 1))
        if len(walk.pairs):
            _add_pairs(trees, walk, a, b, term.column, undecided, outputs)
    return all_gains, all_losses


@inline_jit
def _walk_tree(trees: _Trees, tree: int, share: float, walk: _Walk) -> None:
    root = at = trees.starts[tree, 0]
    a = b = signed(0)
    # Running totals over the leaves. A column is credited with their growth while it is decided.
    gained = lost = splat(0.0, _N_LANES)
    while True:
        node = trees.nodes[unsigned(at)]
        first = trees.starts[tree, 2] + node.first
        terms = trees.terms[first : first + node.size]
        if node.left:
            index = signed(node.column)
            possible = lane_bits(_is_possible(_input_state(trees, walk, index)))
            outcomes = _right_lanes(trees, tree, node, walk) & possible
        else:
            # A missing value turns a linear leaf into its constant, unless it `fills_missing`.
            needed = terms[: node.size * (1 - node.fills_missing)]
            index, possible, outcomes = _complete_lanes(trees, needed, walk)
        if outcomes * (outcomes ^ possible):
            column = _deciding_column(trees, index, possible, outcomes)
            walk.stack[a + b, 0], walk.stack[a + b, 1] = column, at
            walk.states[column] = _FROM_ROW
            _add(walk, column, 0.0 - gained)
            a += 1
        elif node.left:
            at = root + node.left + (outcomes > 0)
        else:
            terms = terms[: node.size * (outcomes > 0)]
            constant = node.intercept if len(terms) else node.value
            gains, losses = _credit_leaf(trees, walk, a, b, constant, terms, share)
            gained += gains
            lost += losses
            while b and walk.states[walk.stack[a + b - 1, 0]] == _FROM_BACKGROUND:
                b -= 1
                walk.states[walk.stack[a + b, 0]] = _UNDECIDED
                _add(walk, walk.stack[a + b, 0], 0.0 - lost)
            if not a:
                return
            column, at = walk.stack[a + b - 1, 0], walk.stack[a + b - 1, 1]
            walk.states[column] = _FROM_BACKGROUND
            _add(walk, column, gained + lost)
            a -= 1
            b += 1


@parallel
def _walk_coalitions(
    task: int,
    thread_id: int,
    trees: _Trees,
    shares: Floats,
    inputs: Floats,
    states: Array,
    stacks: Ints,
    values: Floats,
    pairs: Floats,
) -> None:
    """Add to `values` and `pairs`, which have those of a `_Walk` for each row and output.

    `shares` (background rows, trees) weights each background row in each tree's mean. `inputs` and
    `states` have those of a `_Walk` for each background row and row.
    """
    for other in range(len(shares)):
        for tree in range(shares.shape[1]):
            if shares[other, tree]:
                output = tree % values.shape[1]
                for row in range(task * TASK_ROWS, min(len(values), (task + 1) * TASK_ROWS)):
                    results = values[row, output], pairs[row, output]
                    walk = _Walk(
                        inputs[other, row], states[other, row], stacks[thread_id], *results
                    )
                    _walk_tree(trees, tree, shares[other, tree], walk)


class Coalitions:
    """Computes Shapley values by source column, for rows that hold `Inputs.stored`."""

    def __init__(self, schema: Schema, inputs: Inputs) -> None:
        self._schema, self._inputs = schema, inputs
        ensemble, n_sources = inputs.ensemble, len(inputs.sources)
        sources = np.full((len(inputs.used), _MAX_SOURCES), n_sources)
        for row, source_indices in zip(sources, inputs.source_indices, strict=True):
            row[: len(source_indices)] = source_indices
        nodes = flat_nodes(ensemble)
        depth = tree_depths(nodes["left"], ensemble.starts[:-1, 0]).max()
        n_terms = nodes["size"][(nodes["left"] == 0) & ~nodes["fills_missing"]].max(initial=0)
        self._max_decided = int(min(n_sources, _MAX_SOURCES * (depth + n_terms)))
        parts = ensemble.nodes, ensemble.categories, ensemble.terms, ensemble.starts
        self._trees = _Trees(*parts, sources, _shapley_weights(self._max_decided))

    def mixed_inputs(self, rows: Floats, background: Floats) -> Floats:
        """Each input in each coalition of its sources: (background rows, rows, inputs, 8)."""
        inputs, schema = self._inputs, self._schema
        mixed = aligned_zeros((len(background), len(rows), len(inputs.used), _N_LANES), np.float64)
        n_direct = len(inputs.direct)
        mixed[:, :, :n_direct, 0::2] = background[:, None, inputs.direct, None]
        mixed[:, :, :n_direct, 1::2] = rows[:, inputs.direct, None]
        for index in range(n_direct, len(inputs.used)):
            derived = schema.derived[inputs.used[index] - schema.n_columns]
            source_indices = inputs.source_indices[index]
            lanes: Ints = np.arange(2 ** len(source_indices))[:, None, None]
            if derived.operation in TEXT_OPERATIONS:
                j = int(np.searchsorted(inputs.stored, inputs.used[index]))
                found = np.where(lanes, rows[:, j], background[:, j, None])
            else:
                columns = {
                    inputs.sources[j]: np.where(lanes >> k & 1, rows[:, j], background[:, j, None])
                    for k, j in enumerate(source_indices)
                }
                found = derive(derived, schema, [columns[j].ravel() for j in derived.sources])
            found = found.reshape(len(lanes), len(background), len(rows))
            for lane in range(_N_LANES):
                mixed[:, :, index, lane] = found[lane % len(lanes)]
        return mixed

    def fill(
        self,
        thread_pool: ThreadPool,
        background: Floats,
        shares: Floats,
        rows: Floats,
        values: Floats,
        pairs: Floats,
    ) -> None:
        """Fill in `values` (rows, outputs, sources) and `pairs` (rows, outputs, sources² or 0).

        `shares` (background rows, trees) weights each background row in each tree's mean.
        """
        sources = self._inputs.sources
        n_columns = len(sources) + 1  # with the spare column
        lanes = aligned_zeros((*values.shape[:2], n_columns, _N_LANES), np.float64)
        pair_sums = np.zeros((*values.shape[:2], *[n_columns if pairs.size else 0] * 2))
        # The spare rows keep the threads' stacks on different cache lines.
        stacks = np.zeros((thread_pool.size, self._max_decided + LINE, 2), np.int64)
        n_tasks = -(-len(rows) // TASK_ROWS)
        work = len(self._inputs.used) * _N_LANES + np.count_nonzero(shares[0])
        size = _WORK_PER_CALL // (work * len(rows)) + 1
        for start in range(0, len(background), size):
            batch = background[start : start + size]
            # A column with the same bits in both rows changes nothing, and so gets exactly 0.
            states = np.full((len(batch), len(rows), n_columns), _FROM_BACKGROUND, np.uint8)
            differs = rows.view(np.int64) != batch.view(np.int64)[:, None]
            for j, index in enumerate(self._inputs.stored[len(sources) :], len(sources)):
                source = np.searchsorted(sources, self._schema.sources(index)[0])
                differs[:, :, source] |= differs[:, :, j]
            states[:, :, :-1][differs[:, :, : len(sources)]] = _UNDECIDED
            batch_shares = np.array(shares[start : start + size], order="C")
            mixed = self.mixed_inputs(rows, batch)
            _walk_coalitions(
                thread_pool.queue,
                n_tasks,
                self._trees,
                batch_shares,
                mixed,
                states,
                stacks,
                lanes,
                pair_sums,
            )
        values[:] = lanes[:, :, :-1].sum(axis=3)
        pairs[:] = pair_sums[:, :, :-1, :-1].reshape(pairs.shape)
