"""Margins from an ensemble: a thread walks one row down every tree of one output."""

from typing import Any, cast

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Matrix, Records
from slopewood.backends.cuda import binning, device
from slopewood.backends.cuda.device import Buffer, Kernel, cuda, helper
from slopewood.data.table import Table
from slopewood.model.ensemble import Ensemble
from slopewood.predict.reference import walk_tree, with_merged_lines

_walk_tree = helper(cast("Any", walk_tree).py_func)


@Kernel
def _walk_rows(
    nodes: Records,
    categories: Array,
    terms: Records,
    starts: Ints,
    raw: Matrix,
    n_outputs: int,
    n_rows: int,
    margin: Floats,
) -> None:
    index = cuda.grid(1)
    output, row = divmod(index, n_rows)
    if output < n_outputs:
        total = margin[index]
        for tree in range(output, len(starts) - 1, n_outputs):
            total += _walk_tree(nodes, categories, terms, starts, tree, raw, row)
        margin[index] = total


def add_trees(ensemble: Ensemble, margin: Floats, table: Table) -> None:
    """Add the trees' outputs for a table to `margin`, which is (outputs, rows)."""
    ensemble = with_merged_lines(ensemble)
    buffer = Buffer(np.float64)
    parts = ensemble.nodes, ensemble.categories, ensemble.terms, ensemble.starts
    trees = [*map(device.upload, parts)]
    for first, size, raw in binning.runs(table):
        own = margin[:, first : first + size]
        sums = buffer.put(own)
        _walk_rows.each(own.size, *trees, raw, *own.shape, sums)
        own[:] = device.read(sums, own.shape)
