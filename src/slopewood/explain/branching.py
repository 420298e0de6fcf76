"""Exact Shapley values of a table's columns, for trees whose inputs combine several columns.

In a coalition, each column comes from the explained row or from a background row. The walk down a
tree leaves a column undecided until a test's outcome depends on it, and then follows both cases.
Each case ends in a constant that applies when `a` columns come from the row and `b` from the
background. With B(a, b) = a! b! / (a + b + 1)!, such a constant earns B(a - 1, b) for each of the
first columns and -B(a, b - 1) for each of the others.

An input has at most three source columns, so one vector holds its value in all eight coalitions
of them. Bit k of a lane's number says whether source k comes from the row.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import beta

from slopewood.arrays import Array, Floats, Ints, Record, Records
from slopewood.jit import rule, signed, step, unsigned
from slopewood.predict.walk import goes_right
from slopewood.simd import Vector, lane_bits, load, splat, store, total, vector, where
from slopewood.spread import parallel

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


@rule
def _weights(trees: Trees, a: int, b: int, undecided: int) -> Vector:
    at = (a + _PADDING) * len(trees.weights) + b + _PADDING
    return load(trees.weights, (at * N_COALITIONS + undecided) * N_COALITIONS, N_COALITIONS)


@rule
def _lanes() -> Vector:
    return vector((0, 1, 2, 3, 4, 5, 6, 7))


@rule
def _input_state(trees: Trees, walk: Walk, index: int) -> int:
    state = 0
    for k in range(MAX_SOURCES):
        state |= signed(walk.states[unsigned(trees.sources[unsigned(index), k])]) << k
    return state


@rule
def _is_possible(state: int) -> Vector:
    """The lanes that agree with what is decided."""
    return _lanes() & ~(state >> MAX_SOURCES) == state & N_COALITIONS - 1


@rule
def _deciding_column(trees: Trees, index: int, possible: int, outcomes: int) -> int:
    """A source that changes an outcome. Both arguments have a bit for each lane."""
    by_first = (outcomes ^ outcomes >> 1) & possible & possible >> 1 & 0b01010101
    by_second = (outcomes ^ outcomes >> 2) & possible & possible >> 2 & 0b00110011
    return trees.sources[unsigned(index), (by_first == 0) * (1 + (by_second == 0))]


@rule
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


@rule
def _term_outputs(term: Record, walk: Walk) -> Vector:
    values = load(walk.inputs, term.column * N_COALITIONS, N_COALITIONS)
    return term.slope * (min(max(values, term.low), term.high) - term.centre)


@rule
def _add(walk: Walk, column: int, amounts: Vector) -> None:
    at = column * N_COALITIONS
    store(walk.values, at, load(walk.values, at, N_COALITIONS) + amounts)


@rule
def _player(trees: Trees, walk: Walk, index: int, undecided: int, k: int) -> tuple[int, int]:
    """An input's source k if undecided, or a column of the stack, and its lanes from the row."""
    if k < MAX_SOURCES:
        return (trees.sources[index, k] if undecided >> k & 1 else -1), 1 << k
    column = walk.stack[k - MAX_SOURCES, 0]
    return column, N_COALITIONS * signed(walk.states[column])


@step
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


@rule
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


@rule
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


@rule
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
