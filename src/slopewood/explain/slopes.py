"""How fast the margin changes with each numeric column."""

from collections.abc import Iterator, Mapping

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.table import Table
from slopewood.data.transforms import divisor
from slopewood.explain.explainer import Explainer
from slopewood.explain.tree_shap_plan import new_result
from slopewood.model.schema import DerivedFeature, Operation, Schema
from slopewood.predict.predictor import Predictor


def _partials(derived: DerivedFeature, columns: list[Floats]) -> list[Floats | float]:
    """A derived column's derivative by each source. Lookups and whole days have none."""
    match derived.operation:
        case Operation.DIFFERENCE:
            return [1.0, -1.0]
        case Operation.SUM:
            return [1.0, 1.0]
        case Operation.PRODUCT:
            return [columns[1], columns[0]]
        case Operation.RATIO:
            below = divisor(derived, columns[1])
            change = np.sign(columns[1]) if derived.abs_divisor else 1.0
            return [1 / below, -columns[0] / below**2 * change * (below > derived.min_divisor)]
        case Operation.HOUR:
            return [1 / 3600]
        case Operation.MASKED:
            return [1.0]
    return [0.0] * len(columns)


def _chain(derived: DerivedFeature, cells: Floats, slopes: Floats) -> Iterator[Floats]:
    """What a derived column's slopes (rows, outputs) add to each of its sources'."""
    with np.errstate(all="ignore"):
        partials = _partials(derived, list(cells.T[:, :, None]))
        added = [slopes * partial for partial in partials]
    return (np.where(np.isfinite(own), own, 0.0) for own in added)


def _derivatives(explainer: Explainer, table: Table, cells: Floats, n_jobs: int | None) -> Floats:
    """Derivatives (rows, outputs, sources), by the chain rule through derived columns."""
    schema = explainer.schema
    inputs = explainer.inputs
    n_direct = len(explainer.inputs.direct)
    result = new_result((table.n_rows, inputs.ensemble.n_outputs, len(inputs.sources)), "slopes")
    for rows, slopes in explainer.input_slopes(table, n_jobs):
        result[rows, :, inputs.direct] = slopes[:, :, :n_direct]
        for place in range(n_direct, len(inputs.used)):
            derived = schema.derived[inputs.used[place] - schema.n_columns]
            at = np.searchsorted(inputs.sources, derived.sources)
            added = _chain(derived, cells[rows, at], slopes[:, :, place])
            for source, own in zip(at, added, strict=True):
                result[rows, :, source] += own
    for index in table.offsets_by_column():
        source = np.searchsorted(inputs.sources, index)
        amounts = cells[:, source, None] + schema.column(index).origin
        with np.errstate(divide="ignore"):
            result[:, :, source] += 1.0 if index == schema.offset else 1 / amounts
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
    cells = table.cells(sources)
    columns = dict(zip(sources.tolist(), cells.T, strict=True))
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
