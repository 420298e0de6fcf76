"""Prediction that applies each test to a whole block of rows at once, without a branch."""

import numpy as np

from slopewood.arrays import Bytes, Floats, Ints, Matrix, Records
from slopewood.data.search import bin_values
from slopewood.jit import rule, step, unsigned
from slopewood.predict.program import BLOCK, Program
from slopewood.predict.walk import leaf_output, read_cell
from slopewood.simd import load, splat, store, where
from slopewood.spread import parallel

FUSED = 4  # trees that share a pass over the margins


@step
def _fill_strips(program: Program, cells: Matrix, start: int, n_rows: int, strips: Bytes) -> None:
    for pair in range(len(program.numeric)):
        at = 2 * pair * BLOCK
        bin_values(cells, program.numeric[pair], start, n_rows, program.ladders, pair, strips, at)
        store(strips, at + BLOCK, load(strips, at, BLOCK) - 1)
    for j in range(len(program.categorical)):
        column, first, stop = (
            program.categorical[j, 0],
            program.categorical[j, 1],
            program.categorical[j, 2],
        )
        for strip in range(first, stop):
            store(strips, strip * BLOCK, splat(np.uint8(0), BLOCK))
        for i in range(n_rows):
            code = read_cell(cells, start + i, column)
            if not (code < 0 or code + 1 >= 8 * (stop - first)):
                bit = int(code) + 1 if code == code else 0
                strips[unsigned((first + (bit >> 3)) * BLOCK + i)] = 1 << (bit & 7)


@step
def _find_leaves(program: Program, tree: int, strips: Bytes, found: Bytes, at: int) -> None:
    leaf = splat(np.uint8(0), BLOCK)
    for index in range(program.test_starts[tree], program.test_starts[tree + 1]):
        test = program.tests[unsigned(index)]
        if test.n_masks:
            hits = splat(np.uint8(0), BLOCK)
            for entry in range(test.strip, test.strip + test.n_masks):
                hits |= (
                    load(strips, program.masks[entry, 0] * BLOCK, BLOCK) & program.masks[entry, 1]
                )
            leaf = where((leaf == test.first_leaf) & (hits != 0), test.right_leaf, leaf)
        else:
            goes_right = load(strips, test.strip * BLOCK, BLOCK) >= test.cut
            leaf = where((leaf == test.first_leaf) & goes_right, test.right_leaf, leaf)
    store(found, at, leaf)


@rule
def _first_leaf(program: Program, tree: int) -> int:
    """Past the last tree, this is a leaf of value 0."""
    return program.leaf_starts[min(tree, len(program.leaf_starts) - 1)]


@parallel
def predict_block(
    block: int,
    member: int,
    program: Program,
    nodes: Records,
    terms: Records | None,
    starts: Ints,
    cells: Matrix,
    n_rows: int,
    margin: Floats,
    offset: int,
    scratch: Bytes,
) -> None:
    """Add every tree's output for a block of rows to `margin[:, offset:]`, in the trees' order."""
    start, n_outputs, n_trees = block * BLOCK, len(margin), len(starts) - 1
    size, strips = min(BLOCK, n_rows - start), scratch[member]
    found, values = strips[program.n_strips * BLOCK :], program.leaf_values
    _fill_strips(program, cells, start, size, strips)
    for output in range(n_outputs):
        sums = margin[output, offset + start : offset + start + size]
        for first in range(output, n_trees, FUSED * n_outputs):
            for turn in range(FUSED):
                tree = first + turn * n_outputs
                if tree >= n_trees:
                    store(found, turn * BLOCK, splat(np.uint8(0), BLOCK))
                    continue
                _find_leaves(program, tree, strips, found, turn * BLOCK)
                if terms is not None:
                    leaves, first_term = program.leaf_starts[tree], starts[tree, 2]
                    for i in range(len(sums)):
                        node = program.leaf_nodes[
                            unsigned(leaves + found[unsigned(turn * BLOCK + i)])
                        ]
                        sums[i] += leaf_output(
                            nodes[unsigned(node)], terms, first_term, cells, start + i
                        )
            if terms is None:
                a, b = _first_leaf(program, first), _first_leaf(program, first + n_outputs)
                c = _first_leaf(program, first + 2 * n_outputs)
                d = _first_leaf(program, first + 3 * n_outputs)
                for i in range(len(sums)):
                    total = sums[i] + values[unsigned(a + found[i])]
                    total += values[unsigned(b + found[unsigned(i + BLOCK)])]
                    total += values[unsigned(c + found[unsigned(i + 2 * BLOCK)])]
                    sums[i] = total + values[unsigned(d + found[unsigned(i + 3 * BLOCK)])]
