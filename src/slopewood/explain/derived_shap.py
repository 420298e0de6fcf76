"""Exact Shapley values of a table's columns, for trees whose inputs combine several columns.

In a coalition, each column comes from the explained row or from a background row. The walk down a
tree leaves a column undecided until a test's outcome depends on it, and then follows both cases.
Each case ends in a constant that applies when `a` columns come from the row and `b` from the
background. With B(a, b) = a! b! / (a + b + 1)!, such a constant earns B(a - 1, b) for each of the
first columns and -B(a, b - 1) for each of the others.

An input has at most three source columns, so one vector holds its value in all eight coalitions
of them. Bit k of a lane's number says whether source k comes from the row.

Running the walk of `branching` on rows and background rows.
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
from slopewood.explain.tree_shap_plan import Inputs
from slopewood.model.schema import Schema
from slopewood.predict.lockstep import tree_depths
from slopewood.predict.reference import flat_nodes, goes_right

MAX_SOURCES = 3
N_COALITIONS = 2**MAX_SOURCES
TASK_ROWS = 16
# A column's state. Those of an input's sources pack into six bits: lane number, then undecided.
FROM_BACKGROUND, FROM_ROW, UNDECIDED = 0, 1, N_COALITIONS
_PADDING = 2  # an interaction looks up B(a - 2, b)


class Trees(NamedTuple):
    """An ensemble's arrays, and the tables that the walk reads beside them."""

    nodes: Records
    categories: NDArray[np.int32]
    terms: Records
    starts: Ints
    sources: Ints  # (inputs, 3), padded with a spare column that is never undecided
    weights: Floats  # from `shapley_weights`


class Walk(NamedTuple):
    """The state of one row's walk against one background row."""

    inputs: Floats  # (inputs, coalitions)
    states: NDArray[np.uint8]  # by column
    stack: Ints  # the decided columns, each with the node at which it was decided
    values: Floats  # (columns, lanes); a column's value is the sum of its lanes
    pairs: Floats  # (columns, columns), each pair in one order only; may be empty


def shapley_weights(max_decided: int) -> Floats:
    """B for each count of decided columns (a, b), set of undecided sources, and lane."""
    counts = np.arange(-_PADDING, max_decided + 1)
    lanes = np.arange(N_COALITIONS)
    set_sizes = np.array([lane.bit_count() for lane in range(N_COALITIONS)])
    a = counts[:, None, None, None] + set_sizes[lanes[:, None] & lanes]
    b = counts[:, None, None] + set_sizes[lanes[:, None] & ~lanes]
    return np.where((a >= 0) & (b >= 0), beta(a.clip(0) + 1, b.clip(0) + 1), 0.0)


@inline_jit
def _weights(trees: Trees, a: int, b: int, undecided: int) -> Vector:
    at = (a + _PADDING) * len(trees.weights) + b + _PADDING
    return load(trees.weights, (at * N_COALITIONS + undecided) * N_COALITIONS, N_COALITIONS)


@inline_jit
def _lanes() -> Vector:
    return vector((0, 1, 2, 3, 4, 5, 6, 7))


@inline_jit
def _input_state(trees: Trees, walk: Walk, index: int) -> int:
    state = 0
    for k in range(MAX_SOURCES):
        state |= signed(walk.states[unsigned(trees.sources[unsigned(index), k])]) << k
    return state


@inline_jit
def _is_possible(state: int) -> Vector:
    """The lanes that agree with what is decided."""
    return _lanes() & ~(state >> MAX_SOURCES) == state & N_COALITIONS - 1


@inline_jit
def _deciding_column(trees: Trees, index: int, possible: int, outcomes: int) -> int:
    """A source that changes an outcome. Both arguments have a bit for each lane."""
    by_first = (outcomes ^ outcomes >> 1) & possible & possible >> 1 & 0b01010101
    by_second = (outcomes ^ outcomes >> 2) & possible & possible >> 2 & 0b00110011
    return trees.sources[unsigned(index), (by_first == 0) * (1 + (by_second == 0))]


@inline_jit
def _right_lanes(trees: Trees, tree: int, node: Record, walk: Walk) -> int:
    if node.size:
        lanes = 0
        for lane in range(2):
            code = walk.inputs[node.column, lane]
            lanes |= goes_right(node, trees.categories, trees.starts[tree, 1], code) << lane
        return lanes * 0b01010101
    values = load(walk.inputs, node.column * N_COALITIONS, N_COALITIONS)
    is_missing = ~lane_bits(values == values)
    return lane_bits(values >= node.threshold) | is_missing * (1 - node.missing_left)


@inline_jit
def _term_outputs(term: Record, walk: Walk) -> Vector:
    values = load(walk.inputs, term.column * N_COALITIONS, N_COALITIONS)
    return term.slope * (min(max(values, term.low), term.high) - term.centre)


@inline_jit
def _add(walk: Walk, column: int, amounts: Vector) -> None:
    at = column * N_COALITIONS
    store(walk.values, at, load(walk.values, at, N_COALITIONS) + amounts)


@inline_jit
def _player(trees: Trees, walk: Walk, index: int, undecided: int, k: int) -> tuple[int, int]:
    """An input's source k if undecided, or a column of the stack, and its lanes from the row."""
    if k < MAX_SOURCES:
        return (trees.sources[index, k] if undecided >> k & 1 else -1), 1 << k
    column = walk.stack[k - MAX_SOURCES, 0]
    return column, N_COALITIONS * signed(walk.states[column])


@internal_jit
def _add_pairs(
    trees: Trees, walk: Walk, a: int, b: int, index: int, undecided: int, outputs: Vector
) -> None:
    """Credit each pair of the columns on which some outputs depend."""
    both = outputs * _weights(trees, a - 2, b, undecided)
    one = 0.0 - outputs * _weights(trees, a - 1, b - 1, undecided)
    neither = outputs * _weights(trees, a, b - 2, undecided)
    lanes = _lanes() | N_COALITIONS
    for j in range(MAX_SOURCES + a + b):
        first, first_bit = _player(trees, walk, index, undecided, j)
        with_second = where(lanes & first_bit > 0, both, one)
        without_second = where(lanes & first_bit > 0, one, neither)
        for k in range(j if first >= 0 else 0):
            second, second_bit = _player(trees, walk, index, undecided, k)
            if second >= 0:
                amounts = where(lanes & second_bit > 0, with_second, without_second)
                walk.pairs[first, second] += total(amounts)


@inline_jit
def _complete_lanes(trees: Trees, terms: Records, walk: Walk) -> tuple[int, int, int]:
    """An input that may be missing from a leaf's terms, its possible lanes, and its whole ones."""
    for term in terms:
        outputs = _term_outputs(term, walk)
        finite = lane_bits(outputs - outputs == 0.0)
        if finite < 2**N_COALITIONS - 1:
            possible = lane_bits(_is_possible(_input_state(trees, walk, term.column)))
            if possible & ~finite:
                return term.column, possible, possible & finite
    return 0, 1, 1


@inline_jit
def _credit_leaf(
    trees: Trees, walk: Walk, a: int, b: int, constant: float, terms: Records, share: float
) -> tuple[Vector, Vector]:
    """Credit the undecided columns. Return what each decided one gains or loses, by its side."""
    nothing = signed(0)
    outputs = where(_lanes() == 0, splat(share * constant, N_COALITIONS), 0.0)
    all_gains = outputs * _weights(trees, a - 1, b, nothing)
    all_losses = outputs * _weights(trees, a, b - 1, nothing)
    if len(walk.pairs):
        _add_pairs(trees, walk, a, b, nothing, nothing, outputs)
    for term in terms:
        state = _input_state(trees, walk, term.column)
        undecided = state >> MAX_SOURCES
        outputs = _term_outputs(term, walk)
        outputs = where(_is_possible(state) & (outputs - outputs == 0.0), share * outputs, 0.0)
        gains = outputs * _weights(trees, a - 1, b, undecided)
        losses = outputs * _weights(trees, a, b - 1, undecided)
        all_gains += gains
        all_losses += losses
        for k in range(MAX_SOURCES):
            # Few inputs have a third source, so that test is the one that the CPU can predict.
            if k < 2 or undecided >> k:
                amounts = where(_lanes() & 1 << k > 0, gains, 0.0 - losses)
                column = trees.sources[unsigned(term.column), k]
                _add(walk, column, amounts * np.float64(undecided >> k & 1))
        if len(walk.pairs):
            _add_pairs(trees, walk, a, b, term.column, undecided, outputs)
    return all_gains, all_losses


@inline_jit
def _walk_tree(trees: Trees, tree: int, share: float, walk: Walk) -> None:
    root = at = trees.starts[tree, 0]
    a = b = signed(0)
    # Running totals over the leaves. A decided column gets their growth while its case lasts.
    gained = lost = splat(0.0, N_COALITIONS)
    while True:
        node = trees.nodes[unsigned(at)]
        first = trees.starts[tree, 2] + node.first
        terms = trees.terms[first : first + node.size]
        if node.left:
            index = signed(node.column)
            possible = lane_bits(_is_possible(_input_state(trees, walk, index)))
            outcomes = _right_lanes(trees, tree, node, walk) & possible
        else:
            # A missing value turns a leaf into its constant, unless the leaf is a line.
            needed = terms[: node.size * (1 - node.fills_missing)]
            index, possible, outcomes = _complete_lanes(trees, needed, walk)
        if outcomes * (outcomes ^ possible):
            column = _deciding_column(trees, index, possible, outcomes)
            walk.stack[a + b, 0], walk.stack[a + b, 1] = column, at
            walk.states[column] = FROM_ROW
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
            while b and walk.states[walk.stack[a + b - 1, 0]] == FROM_BACKGROUND:
                b -= 1
                walk.states[walk.stack[a + b, 0]] = UNDECIDED
                _add(walk, walk.stack[a + b, 0], 0.0 - lost)
            if not a:
                return
            column, at = walk.stack[a + b - 1, 0], walk.stack[a + b - 1, 1]
            walk.states[column] = FROM_BACKGROUND
            _add(walk, column, gained + lost)
            a -= 1
            b += 1


@parallel
def walk_coalitions(
    task: int,
    member: int,
    trees: Trees,
    shares: Floats,
    inputs: Floats,
    states: Array,
    stacks: Ints,
    values: Floats,
    pairs: Floats,
) -> None:
    """Add to `values` and `pairs`, which have those of a `Walk` for each row and output.

    `shares` (background rows, trees) weighs each background row in each tree's mean. `inputs` and
    `states` have those of a `Walk` for each background row and row.
    """
    for other in range(len(shares)):
        for tree in range(shares.shape[1]):
            if shares[other, tree]:
                output = tree % values.shape[1]
                for row in range(task * TASK_ROWS, min(len(values), (task + 1) * TASK_ROWS)):
                    results = values[row, output], pairs[row, output]
                    walk = Walk(inputs[other, row], states[other, row], stacks[member], *results)
                    _walk_tree(trees, tree, shares[other, tree], walk)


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
        thread_pool: ThreadPool,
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
        stacks = np.zeros((thread_pool.size, self._max_decided + LINE, 2), np.int64)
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
            walk_coalitions(thread_pool.queue, n_tasks, self._trees, *given, lanes, pair_sums)
        values[:] = lanes[:, :, :-1].sum(axis=3)
        pairs[:] = pair_sums[:, :, :-1, :-1].reshape(pairs.shape)
