"""The rows on which a small model learns to imitate a large one: training rows, and synthetic ones.

A synthetic row mixes the cells of a training row with those of a near neighbour, as in MUNGE
(Buciluǎ, Caruana and Niculescu-Mizil, "Model compression", 2006).
"""

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints, active_rows
from slopewood._runtime.rng import RandomStream, draw_key, generator, uniform
from slopewood.automl.features import gains
from slopewood.boosting.dataset import Dataset, with_schema
from slopewood.boosting.trainer import FitContext
from slopewood.data.table import Table
from slopewood.losses.base import Labels
from slopewood.model.model import Model
from slopewood.model.schema import LEARNED_LOOKUPS, ColumnKind, Schema
from slopewood.training.text import with_out_of_fold_scores

_MAX_CELLS = 2 * 10**7
_N_NEIGHBOURS, _N_AXES = 10, 8
_NEW_CATEGORY_SHARE = 0.005


def _lookups(schema: Schema) -> list[int]:
    listed = enumerate(schema.derived, schema.n_columns)
    return [index for index, feature in listed if feature.operation in LEARNED_LOOKUPS]


def _neighbours(table: Table, gain: Floats) -> Ints:
    """Each row's nearest rows, by the ranks of the features that gain most."""
    # Importing these takes 0.4 s, which every command would otherwise pay.
    from scipy.spatial import KDTree
    from scipy.stats import rankdata

    axes = np.argsort(-gain, kind="stable")[: min(_N_AXES, np.count_nonzero(gain))]
    points = np.zeros((table.n_rows, _N_AXES))
    for place, index in enumerate(axes.tolist()):
        ranks = rankdata(np.nan_to_num(table.column(index), nan=-np.inf))
        points[:, place] = ranks * (gain[index] / gain.sum()) ** 0.25
    return KDTree(points).query(points, [*range(1, min(_N_NEIGHBOURS, len(points)) + 1)], eps=1)[1]


def _mixed(values: Array, rows: Ints, others: Ints, rng: np.random.Generator) -> Floats:
    """A numeric column's values, moved at random by about the distance to the neighbours'."""
    steps = rng.normal(0, 0.7, len(rows))
    with np.errstate(all="ignore"):
        moved = values[rows] + steps * (values[others] - values[rows])
    # The next value that training had keeps whole numbers whole, and stays within the range.
    known = np.unique(values[np.isfinite(values)])
    if not len(known):
        return values[rows]
    nearest = known[np.searchsorted(known[:-1] / 2 + known[1:] / 2, moved)]
    return np.where(np.isfinite(moved), nearest, values[rows])


def seen_through(table: Table, schema: Schema, features: list[int]) -> Table:
    """Some features of a transfer set, for a schema that may list fewer categories."""
    cells = {}
    for index in features:
        cells[index] = values = table.column(index)
        is_lookup = index in _lookups(schema)
        for source in schema.sources(index) if is_lookup or index < schema.n_columns else ():
            n_listed = len(schema.column(source).categories)
            if n_listed < len(table.schema.column(source).categories):
                other = schema.derived[index - schema.n_columns].default if is_lookup else n_listed
                cells[index] = values = np.where(table.column(source) >= n_listed, other, values)
    return Table.of_columns(schema, cells, table.n_rows)


def collective_transfer_set(
    context: FitContext, train: Dataset, model: Model, n_rows: int
) -> Dataset:
    """About `n_rows` rows without targets. The training rows come first, or a sample of them.

    All workers of a cluster get the same. The rows' `start_margin` includes the baseline.
    """
    schema, labels, comm = model.schema, train.labels, train.labels.comm
    # Target encodings and text scores are out of fold, so that they look like a new row's.
    train = with_schema([train], schema, context.loss, context.seed, keeps_lookups=True)[0]
    table = with_out_of_fold_scores(context, train).table
    used = model.ensemble.used_features()
    columns = sorted({source for index in used for source in schema.sources(index)})
    lookups = _lookups(schema)
    learned = [*lookups, *schema.text_features]
    n_rows = min(
        n_rows, _MAX_CELLS // (len(columns) + len(schema.derived) + model.ensemble.n_outputs)
    )
    start = train.starting_margins(model.ensemble)
    real = active_rows(len(labels), labels.weight)
    draws = uniform(draw_key(context.seed, RandomStream.HOLDOUT, 2), comm.ids_of(real))
    real = real[(draws * labels.allreduce_n_active() < n_rows) & np.isfinite(start[0, real])]
    gather, n_real = comm.allgather_rows(real)
    cells = {j: gather(table.column(j)).astype(np.float64) for j in [*columns, *learned]}
    rng = generator(context.seed, RandomStream.ROWS)
    rows = np.arange(max(n_rows, n_real)) % n_real
    nearest = _neighbours(Table.of_columns(schema, cells, n_real), gains(model.ensemble, schema))
    others = nearest[rows, rng.integers(nearest.shape[1], size=len(rows))]
    others[:n_real] = rows[:n_real]
    origins, is_new = {}, {}
    for j in columns:
        origins[j] = np.where(rng.random(len(rows)) < 0.5, rows, others)
        if (column := schema.column(j)).kind is ColumnKind.CATEGORIES:
            is_new[j] = (rng.random(len(rows)) < _NEW_CATEGORY_SHARE) & (
                np.arange(len(rows)) >= n_real
            )
            cells[j] = np.where(is_new[j], len(column.categories), cells[j][origins[j]])
        else:
            cells[j] = _mixed(cells[j], rows, others, rng)
    for j in learned:
        feature = schema.derived[j - schema.n_columns]
        cells[j] = cells[j][origins[feature.sources[0]]]
        if j in lookups:
            cells[j][np.any([is_new[source] for source in feature.sources], 0)] = feature.default
    weight = None if labels.weight is None else gather(labels.weight)[rows]
    unlabelled = Labels(np.empty((0, len(rows))), weight)
    table = Table.of_columns(schema, cells, len(rows))
    return Dataset(table, unlabelled, gather(start).take(rows, axis=1))
