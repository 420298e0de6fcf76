"""Prediction on the GPU: each thread walks one row down every tree of one output."""

from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, Records
from slopewood.backends.cuda import binning, device
from slopewood.backends.cuda.device import Buffer, Kernel, cuda, device_copy
from slopewood.data.table import Table
from slopewood.model.ensemble import Ensemble
from slopewood.predict import reference

_walk_tree = device_copy(reference).walk_tree


class _Trees(NamedTuple):
    """An `Ensemble` on the device."""

    nodes: Records
    categories: Array
    terms: Records
    starts: Ints
    n_outputs: int


@Kernel
def _walk_rows(trees: _Trees, chunk: binning.Chunk, margin: Floats) -> None:
    index = cuda.grid(1)
    output, row = divmod(index, chunk.n_rows)
    if output < trees.n_outputs:
        total = margin[index]
        for tree in range(output, len(trees.starts) - 1, trees.n_outputs):
            total += _walk_tree(
                trees.nodes, trees.categories, trees.terms, trees.starts, tree, chunk.cells, row
            )
        margin[index] = total


def add_trees(ensemble: Ensemble, margin: Floats, table: Table) -> None:
    """Add the trees' outputs for a table to `margin`, which is (outputs, rows)."""
    ensemble = reference.with_merged_lines(ensemble)
    buffer = Buffer(np.float64)
    trees = _Trees(
        nodes=device.upload(ensemble.nodes),
        categories=device.upload(ensemble.categories),
        terms=device.upload(ensemble.terms),
        starts=device.upload(ensemble.starts),
        n_outputs=len(margin),
    )
    for chunk in binning.chunks(table):
        part = margin[:, chunk.first_row : chunk.first_row + chunk.n_rows]
        sums = buffer.put(part)
        _walk_rows.each(part.size, trees, chunk, sums)
        part[:] = device.read(sums, part.shape)
