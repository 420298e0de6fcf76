"""The derivative of the raw scores with respect to each numeric column."""

from collections.abc import Iterator, Mapping

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.table import Table
from slopewood.explain.explainer import Explainer
from slopewood.explain.explanation import new_result
from slopewood.model.preprocessing import Transform, offset_slope
from slopewood.model.schema import Schema
from slopewood.predict.predictor import Predictor


def _chain_rule(transform: Transform, cells: Floats, slopes: Floats) -> Iterator[Floats]:
    """What a derived feature's slopes (rows, outputs) add to the slopes of each of its sources."""
    with np.errstate(all="ignore"):
        partials = transform.partials(list(cells.T[:, :, None]))
        added = [slopes * partial for partial in partials]
    return (np.where(np.isfinite(part), part, 0.0) for part in added)


def _derivatives(explainer: Explainer, table: Table, cells: Floats, n_jobs: int | None) -> Floats:
    """Derivatives (rows, outputs, sources), by the chain rule through derived features."""
    schema = explainer.schema
    inputs = explainer.inputs
    n_direct = len(explainer.inputs.direct)
    result = new_result((table.n_rows, inputs.ensemble.n_outputs, len(inputs.sources)), "slopes")
    for rows, slopes in explainer.input_slopes(table, n_jobs):
        result[rows, :, inputs.direct] = slopes[:, :, :n_direct]
        for place in range(n_direct, len(inputs.used)):
            derived = schema.derived[inputs.used[place] - schema.n_columns]
            at = np.searchsorted(inputs.sources, derived.sources)
            added = _chain_rule(Transform.of(derived, schema), cells[rows, at], slopes[:, :, place])
            for source, part in zip(at, added, strict=True):
                result[rows, :, source] += part
    for index in table.offsets_by_column():
        source = np.searchsorted(inputs.sources, index)
        with np.errstate(divide="ignore"):
            result[:, :, source] += offset_slope(schema, index, cells[:, source, None])
    return result


def tree_sums(
    predictor: Predictor,
    schema: Schema,
    columns: Mapping[int, Array],
    n_rows: int,
    n_jobs: int | None,
) -> Floats:
    """The margins (outputs, rows) without the baseline, from the encoded source columns."""
    table = Table.of_columns(schema, columns, n_rows)
    sums = np.zeros((predictor.ensemble.n_outputs, n_rows))
    offsets = table.offsets()
    predictor.add_to(sums, table, n_jobs)
    return sums if offsets is None else sums + offsets


def find_slopes(
    explainer: Explainer,
    predictor: Predictor,
    table: Table,
    widths: Mapping[int, float],
    n_jobs: int | None,
) -> Floats:
    """Derivatives (rows, outputs, sources), or slopes across a window where one is given."""
    sources = explainer.inputs.sources
    cells = table.cells(explainer.inputs.stored)
    columns = dict(zip(explainer.inputs.stored.tolist(), cells.T, strict=True))
    result = _derivatives(explainer, table, cells, n_jobs)
    for place, index in enumerate(sources.tolist()):
        if width := widths.get(index):
            low, high = (
                tree_sums(
                    predictor,
                    table.schema,
                    columns | {index: columns[index] + shift},
                    table.n_rows,
                    n_jobs,
                )
                for shift in (-width / 2, width / 2)
            )
            change = np.subtract(high, low, out=np.zeros_like(low), where=np.isfinite(low))
            result[:, :, place] = change.T / width
    return result
