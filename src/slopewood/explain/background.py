"""A synthetic SHAP background: rows that resemble the training data, which a model does not keep.

Candidate rows are drawn one column at a time from the profile. Raking (iterative proportional
fitting) then weights them until they fill the leaves as the training rows did. That restores most
of the dependence between columns.
"""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, as_matrix
from slopewood._runtime.rng import uniform
from slopewood.data.table import Table
from slopewood.explain.leaf_paths import Inputs, leaf_predictor, outputs_of, tree_outputs
from slopewood.model.schema import N_DECILES, ColumnKind, Operation, Schema
from slopewood.predict.predictor import Predictor

N_ROWS = 256
_N_CANDIDATES = 4096
_RAKED_TREES = 200
# Chosen on seven real tables, by comparison with backgrounds of their real rows.
_RAKING_RATE = 0.2
_SMOOTHING = 0.002  # added to a leaf's share of the rows
_TAIL_POWER = 3  # most values beyond an outer decile lie close to it
# The trees share a budget of background rows: one for each tree, but at least this many in all.
# Explaining 1,000 rows of California housing then takes about half as long as its default fit.
_MIN_ROW_BUDGET = 1024
_GOLDEN_FRACTION = (5**0.5 - 1) / 2


def shuffled(size: int, key: int) -> Ints:
    """A permutation that does not depend on the version of NumPy."""
    return np.argsort(uniform(key, np.arange(size)), kind="stable")


def _known_quantiles(schema: Schema, inputs: Inputs, source: int) -> Floats:
    """A numeric column's lowest value, deciles and highest value, as far as they are known."""
    profile = schema.profile
    if profile is None or (at := profile.find(inputs.sources[source])) is None:
        # An average with an imported model has no profile, so use the split thresholds.
        splits = inputs.ensemble.nodes[inputs.ensemble.nodes["left"] > 0]
        known = splits["threshold"][inputs.used[splits["column"]] == inputs.sources[source]]
    else:
        known = np.append(profile.deciles[at : at + 1], profile.spans[["low", "high"]][at].item())
    known = known[np.isfinite(known)]
    levels = np.linspace(0, 1, N_DECILES + 2)
    return np.quantile(known if len(known) else 0.0, levels, method="nearest")


def _draw_numbers(quantiles: Floats, levels: Floats) -> Floats:
    positions = levels * (N_DECILES + 1)
    inner = positions.clip(1, N_DECILES)
    values = np.interp(
        inner + (positions - inner) ** _TAIL_POWER, np.arange(len(quantiles)), quantiles
    )
    return values if (quantiles % 1).any() else values.round()


def _draw_codes(n_categories: int, rare_share: float, levels: Floats) -> Array:
    """Category codes at some quantile levels, assuming Zipf's law; codes go by frequency."""
    shares = 1 / np.arange(1, n_categories + 1)
    return np.searchsorted(np.cumsum(shares / shares.sum() * (1 - rare_share)), levels)


def _draw_column(schema: Schema, inputs: Inputs, source: int, levels: Floats) -> Floats:
    """A source column's values at some quantile levels. The highest levels stand for missing."""
    index, profile = inputs.sources[source], schema.profile
    missing_share = rare_share = 0.0
    if profile is not None and (at := profile.find(index)) is not None:
        missing_share, rare_share = profile.spans[["missing", "rare"]][at].item()
    is_present = levels < 1 - missing_share
    levels = levels[is_present] / (1 - missing_share)
    values = np.full(len(is_present), np.nan)
    if (column := schema.column(index)).kind is ColumnKind.CATEGORIES:
        values[is_present] = _draw_codes(len(column.categories), rare_share, levels)
    else:
        values[is_present] = _draw_numbers(_known_quantiles(schema, inputs, source), levels)
    return values


def _raked_weights(inputs: Inputs, cells: Floats) -> Floats:
    """Iterative proportional fitting, in short steps, to the row counts of some trees' leaves."""
    ensemble = inputs.ensemble
    with_counts = np.flatnonzero(ensemble.nodes["n_rows"][ensemble.starts[:-1, 0]])
    chosen = with_counts[
        np.linspace(0, len(with_counts) - 1, min(len(with_counts), _RAKED_TREES), dtype=int)
    ]
    ensemble = ensemble.regrouped(chosen, chosen)
    leaves = outputs_of(leaf_predictor(ensemble), cells).astype(np.int64)
    weights = np.full(len(cells), 1 / len(cells))
    for tree, reached in enumerate(leaves):
        counts = ensemble.tree(tree).nodes["n_rows"]
        found = np.bincount(reached, weights, len(counts))
        ratios = (counts / counts[0] + _SMOOTHING) / (found + _SMOOTHING)
        weights *= (ratios**_RAKING_RATE)[reached]
        weights /= weights.sum()
    return weights


def as_table(schema: Schema, inputs: Inputs, rows: Floats) -> Table:
    """A table of rows that are given by `Inputs.stored`."""
    columns = dict(zip(inputs.stored.tolist(), rows.T, strict=True))
    return Table.of_columns(schema, columns, len(rows))


def synthetic_rows(schema: Schema, inputs: Inputs) -> Floats:
    """Background rows of `Inputs.stored`, sorted by margin. They are the same each time."""
    candidates = np.empty((_N_CANDIDATES, len(inputs.stored)), order="F")
    for source in range(len(inputs.sources)):
        levels = (shuffled(_N_CANDIDATES, source + 1) + 0.5) / _N_CANDIDATES
        candidates[:, source] = _draw_column(schema, inputs, source, levels)
    for place, index in enumerate(inputs.stored[len(inputs.sources) :], len(inputs.sources)):
        feature = schema.derived[index - schema.n_columns]
        levels = (shuffled(_N_CANDIDATES, place + 1) + 0.5) / _N_CANDIDATES
        # Only deciles are kept, so each tail is taken to be twice as long as the decile beside it.
        low, high = 3 * feature.deciles[[0, -1]] - 2 * feature.deciles[[1, -2]]
        values = _draw_numbers(np.array([low, *feature.deciles, high]), levels)
        source = np.searchsorted(inputs.sources, feature.sources[0])
        if_missing = np.nan if feature.operation is Operation.TEXT_LENGTH else 0.0
        candidates[:, place] = np.where(np.isnan(candidates[:, source]), if_missing, values)
    cells = inputs.cells(as_table(schema, inputs, candidates))
    weights = _raked_weights(inputs, cells)
    margins = outputs_of(Predictor(inputs.ensemble), cells)
    # Systematic sampling along the margin keeps its distribution better than random draws would.
    order = np.argsort(margins[0], kind="stable")
    chosen = np.searchsorted(np.cumsum(weights[order]), (np.arange(N_ROWS) + 0.5) / N_ROWS)
    return candidates[order[chosen]]


def share_among_trees(inputs: Inputs, cells: Floats) -> tuple[Floats, Floats]:
    """The weights (rows, trees) of background rows in each tree's mean, and each output's mean.

    Walking every tree with every row would be too slow. As in Neyman allocation, each tree gets
    evenly spaced rows, in proportion to the mean absolute deviation of its outputs.
    """
    ensemble, n_rows = inputs.ensemble, len(cells)
    outputs = np.zeros((n_rows, ensemble.n_trees))
    parts = ensemble.nodes, ensemble.categories, ensemble.terms, ensemble.starts
    tree_outputs(*parts, as_matrix(cells), outputs)
    deviations = np.abs(outputs - outputs.mean(axis=0)).mean(axis=0)
    budget = max(ensemble.n_trees, _MIN_ROW_BUDGET)
    counts = np.round(budget * deviations / (deviations.sum() or 1.0)).clip(1, n_rows)
    if n_rows * ensemble.n_trees <= budget:
        counts[:] = n_rows
    # Successive trees are alike, so they start at different rows.
    phases = np.floor(np.arange(ensemble.n_trees) * _GOLDEN_FRACTION % 1 * n_rows)
    shares = np.diff((np.arange(n_rows + 1)[:, None] * counts + phases) // n_rows, axis=0) / counts
    return shares, (shares * outputs).sum(axis=0).reshape(-1, ensemble.n_outputs).sum(axis=0)
