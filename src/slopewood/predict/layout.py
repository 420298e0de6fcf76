"""How the block kernel finds a row's leaf in each tree: by tests that give a byte, then by steps.

The byte is a *place* in a list of the tree's nodes. A tree is laid out in one of three ways:

- Usually every test is made, and the places are the leaves from left to right.
- A symmetric tree has few distinct tests. Each sets a bit of the byte, and leaves are listed for
  every combination.
- A tree with more leaves than a byte can number is tested only at the top. Its list has the nodes
  just below the top and then all its nodes, and rows walk on from place to place.
"""

from typing import NamedTuple

import numpy as np

from slopewood.arrays import Array, Ints, Records
from slopewood.jit import kernel, rule, signed, step
from slopewood.model.ensemble import Ensemble
from slopewood.predict.flat import by_output
from slopewood.simd import HAS_WIDE_VECTORS

_MOST_BITS = 8
_MOST_LEAVES = 2**_MOST_BITS
_MOST_TOP_TESTS = 200 if HAS_WIDE_VECTORS else 112  # a step costs as much as 60 tests, or 30

TREE = np.dtype(
    [
        ("first_test", "i8"),
        ("first_mark", "i8"),  # categorical tests below the top, whose results the steps read
        ("stop_test", "i8"),
        ("first_place", "i8"),
        ("stop_place", "i8"),
        ("n_steps", "i8"),
        ("depth", "i8"),
        ("sets_bits", "i8"),
    ]
)
# A row stands at the first place under its current node. A test that sets a bit has it as `right`.
PLACED_TEST = np.dtype([("node", "i8"), ("left", "i8"), ("right", "i8")])
_HEIGHT, _WIDTH, _FIRST, _BIT, _COUNT = range(5)  # rows of the scratch space, by node


class Layout(NamedTuple):
    """Trees output by output, with their tests and places. Nodes are as in `flat_nodes`."""

    trees: Records
    tests: Records
    places: Ints


@rule
def _is_same_test(nodes: Records, categories: Array, one: int, other: int) -> bool:
    a, b = nodes[one], nodes[other]
    is_same = (a.column == b.column) & (a.threshold == b.threshold) & (a.size == b.size)
    for i in range(a.size * is_same):
        is_same &= categories[a.first + i] == categories[b.first + i]
    return is_same & (a.missing_left == b.missing_left)


@step
def _lay_out_bits(
    nodes: Records, categories: Array, root: int, stop: int, tree: Records, out: Layout, bits: Ints
) -> bool:
    """Say whether the tree has so few distinct tests."""
    tests, n_bits = out.tests, 0
    for index in range(root, stop):
        if nodes[index].left:
            bit = 0
            while bit < n_bits:
                if _is_same_test(nodes, categories, index, tests[tree.first_test + bit].node):
                    break
                bit += 1
            if bit == n_bits:
                if bit == _MOST_BITS or 2 << bit > stop - root:
                    return False
                tests[tree.first_test + bit].node = index
                tests[tree.first_test + bit].right = 1 << bit
                n_bits += 1
            bits[index - root] = bit
    for code in range(1 << n_bits):
        index = root
        while nodes[index].left:
            index = nodes[index].left + (code >> bits[index - root] & 1)
        out.places[tree.first_place + code] = index
    tree.first_mark = tree.stop_test = tree.first_test + n_bits
    tree.stop_place = tree.first_place + (1 << n_bits)
    return True


@step
def _lay_out_top(
    nodes: Records, root: int, stop: int, tree: Records, out: Layout, scratch: Ints
) -> None:
    """The top is the nodes that are over `n_steps` above their lowest leaf."""
    height, width, first = scratch[_HEIGHT], scratch[_WIDTH], scratch[_FIRST]
    n_tests = (stop - root) // 2
    most_tests = n_tests if n_tests < _MOST_LEAVES else _MOST_TOP_TESTS
    while n_tests > most_tests:
        tree.n_steps += 1
        n_tests -= scratch[_COUNT, tree.n_steps]
    for own in range(stop - root - 1, -1, -1):
        left = nodes[root + own].left - root
        width[own] = width[left] + width[left + 1] if height[own] > tree.n_steps else 1
    tree.stop_test, tree.stop_place = tree.first_test, tree.first_place + width[0]
    first[0], out.places[tree.first_place] = 0, root
    for own in range(stop - root):
        left = nodes[root + own].left - root
        if height[own] > tree.n_steps:
            test = out.tests[tree.stop_test]
            test.node = root + own
            test.left = first[own]
            test.right = first[own] + width[left]
            first[left], first[left + 1] = test.left, test.right
            out.places[tree.first_place + test.left] = root + left
            out.places[tree.first_place + test.right] = root + left + 1
            tree.stop_test += 1
    tree.first_mark = tree.stop_test
    for index in range(root, stop if tree.n_steps else root):
        out.places[tree.stop_place] = index
        tree.stop_place += 1
        if nodes[index].size and 0 < height[index - root] <= tree.n_steps:
            out.tests[tree.stop_test].node = index
            tree.stop_test += 1


@kernel
def _lay_out(nodes: Records, categories: Array, spans: Ints, out: Layout, scratch: Ints) -> None:
    height, counts, n_tests, n_places = scratch[_HEIGHT], scratch[_COUNT], signed(0), signed(0)
    for i in range(len(spans)):
        root, stop, tree = spans[i, 0], spans[i, 1], out.trees[i]
        for own in range(stop - root):
            counts[own] = 0
        for own in range(stop - root - 1, -1, -1):
            left = nodes[root + own].left - root
            height[own] = 1 + max(height[left], height[left + 1]) if left > 0 else 0
            counts[height[own]] += 1
        tree.first_test, tree.first_place, tree.depth = n_tests, n_places, height[0]
        tree.sets_bits = _lay_out_bits(nodes, categories, root, stop, tree, out, scratch[_BIT])
        if not tree.sets_bits:
            _lay_out_top(nodes, root, stop, tree, out, scratch)
        n_tests, n_places = tree.stop_test, tree.stop_place


def lay_out(ensemble: Ensemble, nodes: Records) -> Layout:
    """The layout of an ensemble, given its `flat_nodes`."""
    spans = np.column_stack([ensemble.starts[:-1, 0], ensemble.starts[1:, 0]])[by_output(ensemble)]
    out = Layout(
        np.zeros(ensemble.n_trees, TREE),
        np.zeros(len(nodes) // 2, PLACED_TEST),
        np.zeros(len(nodes) + (_MOST_TOP_TESTS + 1) * ensemble.n_trees, np.int64),
    )
    scratch = np.zeros((_COUNT + 1, np.diff(spans).max()), np.int64)
    _lay_out(nodes, ensemble.categories, spans, out, scratch)
    last = out.trees[-1]
    return Layout(out.trees, out.tests[: last["stop_test"]], out.places[: last["stop_place"]])
