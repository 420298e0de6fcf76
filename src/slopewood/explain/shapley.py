"""From the trees' Shapley values to an explanation of the whole margin."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.data.table import Table
from slopewood.explain.explainer import Explainer, Sweeper
from slopewood.explain.explanation import Explanation
from slopewood.explain.inputs import check_size, new_result
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model


class Engine(NamedTuple):
    """Where the trees are run: on some threads, or on a GPU."""

    n_jobs: int | None
    add_trees: Callable[[Ensemble, Floats, Table], None]
    sweeper: Sweeper | None  # on a GPU


def by_column(amounts: Floats, sources: Ints, n_columns: int, what: str) -> Floats:
    """Amounts (rows, outputs, sources...) with a place for every column, and the outputs last."""
    n_axes = amounts.ndim - 2
    amounts = amounts[:, 0] if amounts.shape[1] == 1 else np.moveaxis(amounts, 1, -1)
    if len(sources) == n_columns:
        return amounts
    result = new_result((len(amounts), *[n_columns] * n_axes, *amounts.shape[1 + n_axes :]), what)
    places: Any = (slice(None), *np.ix_(*[sources] * n_axes))
    result[places] = amounts
    return result


def _finite_mean(values: Floats) -> float:
    counted = values[np.isfinite(values)]
    return float(counted.mean()) if len(counted) else 0.0


def explain(
    model: Model,
    table: Table,
    start_margin: Floats | None,
    background: Table | None,
    wants_pairs: bool,
    used_only: bool,
    output_names: list[str],
    engine: Engine,
) -> Explanation:
    """Explain a table's margins. The offset and the exposure are credited to their own columns."""
    explainer = Explainer.of(model)
    ensemble = model.ensemble
    sources = explainer.inputs.sources
    columns = sources.copy() if used_only else np.arange(model.schema.n_columns)
    n_outputs = ensemble.n_outputs
    check_size((table.n_rows, *[len(columns)] * (1 + wants_pairs), n_outputs), "an explanation")
    values, pairs = explainer.shapley(table, background, wants_pairs, engine.n_jobs, engine.sweeper)
    base = ensemble.starting_margins(table.n_rows, start_margin, None)
    if background is None:
        base += explainer.expected_sums[:, None]
    else:
        sums = np.zeros((n_outputs, background.n_rows))
        engine.add_trees(ensemble, sums, background)
        base += sums.mean(axis=1, keepdims=True)
    usual = {} if background is None else background.offsets_by_column()
    for index, offsets in table.offsets_by_column().items():
        mean = _finite_mean(usual.get(index, np.zeros(1)))
        place = np.searchsorted(sources, index)
        base += mean
        values[:, :, place] += offsets[:, None] - mean
        if pairs is not None:
            pairs[:, :, place, place] += offsets[:, None] - mean
    return Explanation(
        by_column(values, sources, len(columns), "values"),
        base[0] if n_outputs == 1 else base.T,
        None if pairs is None else by_column(pairs, sources, len(columns), "interactions"),
        output_names,
        columns,
        table.cells(columns),
        model.schema,
        model.link,
    )
