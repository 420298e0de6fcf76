"""Trees that apply only to rows whose category is new, such as those of a new customer.

Training rows all have known categories, so nothing teaches the other trees what to do without
one. For each column that matters, a few more trees are boosted on rows in which that column is
made to look new. Each goes behind a split that only new categories pass.
"""

from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Array
from slopewood.automl import features
from slopewood.automl.dates import time_columns
from slopewood.automl.pilot import (
    PILOT_RUN,
    loss_of,
    margins_of,
    pilot_config,
    pilot_context,
    take_sample,
)
from slopewood.boosting.constraints import MANY_CATEGORIES, FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset, with_schema
from slopewood.boosting.trainer import FitContext, FitResult, Trainer
from slopewood.config.resolve import Config
from slopewood.data.table import Table
from slopewood.model.ensemble import NODE, Ensemble, Tree, copy_records
from slopewood.model.schema import DerivedFeature, Operation, Schema
from slopewood.predict.predictor import Predictor

_MAX_COLUMNS = 4
_MIN_GAIN_SHARE = 0.03
_ENOUGH_RARE_ROWS = 50  # with this many rows of rare categories, the other trees have learned it
_MIN_IMPROVEMENT = 0.01
_DEPTH = 4
_MAX_LOG_STEP = 4.0  # from confident, wrong margins, a Newton step overshoots
_SAMPLE_ROWS = 5000
NO_COVER = 1e-9  # explanations weigh a branch by its training rows, and these branches have none


def important_columns(schema: Schema, ensemble: Ensemble) -> list[int]:
    """The categorical columns on which the trees rely most, directly or by derived features."""
    gain = features.gains(ensemble, schema)
    by_column = gain[: schema.n_columns].copy()
    for derived, its_gain in zip(schema.derived, gain[schema.n_columns :], strict=True):
        by_column[[*derived.sources]] += its_gain / len(derived.sources)
    ranked = sorted(category_counts(schema), key=lambda column: -by_column[column])
    return [j for j in ranked[:_MAX_COLUMNS] if by_column[j] > _MIN_GAIN_SHARE * gain.sum()]


def has_attributes(train: Dataset, column: int) -> bool:
    """Whether another column identifies this one's categories, as age may identify customers."""
    table, rows = train.table, train.collective_splitter().rows
    n_categories = len(table.schema.column(column).categories)
    if n_categories <= MANY_CATEGORIES:
        return False
    codes = table.column(column)
    rows = rows[codes[rows] < n_categories]
    _, firsts, places = np.unique(codes[rows], return_index=True, return_inverse=True)
    for other in set(range(table.schema.n_columns)) - {column}:
        values = np.nan_to_num(table.column(other)[rows])
        if (
            np.mean(values == values[firsts][places]) > 0.95
            and len(np.unique(values)) > MANY_CATEGORIES
        ):
            return True
    return False


def with_new_category(table: Table, column: int) -> Table:
    """The same rows, each with a category in one column that the model has not seen."""
    code = len(table.schema.column(column).categories)
    return table.with_schema(table.schema, {column: np.full(table.n_rows, code, np.float32)})


def _n_rare(train: Dataset, column: int) -> int:
    codes = train.table.column(column)[train.collective_splitter().rows]
    n_listed = len(train.table.schema.column(column).categories)
    return train.labels.comm.allreduce_sum(int(np.count_nonzero(codes == n_listed)))


def _constrained_config(
    context: FitContext, config: Config, constraints: FeatureConstraints, column: int
) -> Config:
    """Pilot settings within the user's limits, which must leave room for one more split."""
    depth = config.fixed.get("max_depth") or _DEPTH + 1
    leaves = config.fixed.get("max_leaves") or 2**_DEPTH + 1
    groups = config.interaction_constraints and [
        given
        for given, group in zip(
            config.interaction_constraints, constraints.groups or (), strict=True
        )
        if column in group
    ]
    return pilot_config(
        context,
        max_depth=min(depth - 1, _DEPTH),
        max_leaves=leaves - 1,
        max_delta_step=None if context.loss.is_in_target_units else _MAX_LOG_STEP,
        monotone_constraints=config.monotone_constraints,
        interaction_constraints=groups or None,
    )


def _boost_without(
    context: FitContext,
    config: Config,
    sample: Dataset,
    schema: Schema,
    predictor: Predictor,
    column: int,
) -> Ensemble | None:
    """Trees that correct the margins when a column's category is new, if any are needed."""
    labels = sample.labels
    n_categories = len(schema.column(column).categories)
    splitter = sample.collective_splitter()
    if n_categories > MANY_CATEGORIES and labels.group is None:
        splitter = splitter.by_groups(sample.table.distinct(column), "")
    if not (folds := splitter.folds(1, 0.3, context.seed)):
        return None
    table = with_new_category(sample.table.with_schema(schema), column)
    start = margins_of(replace(sample, table=table), predictor, context.thread_pool)
    constraints = FeatureConstraints.of(config, schema, context.loss)
    pilot = _constrained_config(context, config, constraints, column)
    can_split = pilot.max_depth and pilot.max_leaves != 1
    hidden = {
        j
        for j in range(schema.n_columns)
        if not (can_split and constraints.may_interact([column, j]))
    }
    hidden |= {column, *schema.unused_columns, *time_columns(sample)}
    direct = sample.table.with_schema(replace(schema, derived=(), unused_columns=frozenset(hidden)))
    dataset = Dataset(direct, labels, start)
    trainer = Trainer(context, [dataset], pilot)
    rows = folds[0].test
    trial = trainer.fit(pilot, replace(PILOT_RUN, held_out=rows)).ensemble
    corrected = margins_of(dataset, trial, context.thread_pool)
    before, after = (
        loss_of(context.loss, labels.take(rows), margin.take(rows, axis=1))
        for margin in (start, corrected)
    )
    if before - after <= _MIN_IMPROVEMENT * abs(before):
        return None
    run = replace(PILOT_RUN, n_rounds=trial.n_rounds, patience=None)
    return trainer.fit(pilot, run).ensemble


def _gated(tree: Tree, feature: int, known_codes: Array) -> Tree:
    """A tree below a root that sends new categories left, and gives all other rows 0."""
    root, known = np.zeros(1, NODE), np.zeros(1, NODE)
    root["column"], root["threshold"] = feature, 0.5
    root["left"], root["size"] = 1, len(known_codes)
    nodes = copy_records(root, tree.nodes[:1], known, tree.nodes[1:])
    for name in "hess_sum", "n_rows":
        nodes[name][[0, 2]] = tree.nodes[name][0]
    is_below = ~np.isin(np.arange(len(nodes)), [0, 2])
    is_split = is_below & (nodes["left"] > 0)
    nodes["left"][is_split] += 2
    nodes["first"][is_split] += len(known_codes)
    nodes["gain"], nodes["n_rows"][is_below] = 0.0, 0
    for name in "grad_sum", "hess_sum":
        nodes[name][is_below] *= NO_COVER
    return tree._replace(nodes=nodes, categories=np.append(known_codes, tree.categories))


def _gate(
    context: FitContext, train: Dataset, schema: Schema, column: int
) -> tuple[Schema, int, Array]:
    """The feature that shows a category to be new, and any codes that a split on it must list."""
    if column not in schema.unused_columns:
        return schema, column, np.arange(len(schema.column(column).categories), dtype=np.int32)
    # A list of many categories in each tree would be large. Their count is 0 only for new ones.
    wanted = DerivedFeature(Operation.COUNT, (column,))
    listed = [(derived.operation, derived.sources) for derived in schema.derived]
    if (wanted.operation, wanted.sources) not in listed:
        counted = with_schema(
            [train], replace(schema, derived=(wanted,)), context.loss, context.seed
        )
        schema = features.extended(schema, [*counted[0].table.schema.derived])
        listed.append((wanted.operation, wanted.sources))
    feature = schema.n_columns + listed.index((wanted.operation, wanted.sources))
    return schema, feature, np.empty(0, np.int32)


def with_new_category_trees(
    context: FitContext, train: Dataset, config: Config, fitted: FitResult
) -> FitResult:
    """The fit with any further trees in its last round. Rows of known categories are unaffected."""
    schema, ensemble = fitted.schema, fitted.ensemble
    columns = [
        j for j in important_columns(schema, ensemble) if _n_rare(train, j) < _ENOUGH_RARE_ROWS
    ]
    if not columns:
        return fitted
    context, sample = pilot_context(context), take_sample(train, context.seed, _SAMPLE_ROWS)
    predictor, trees = Predictor(ensemble), []
    for column in columns:
        if found := _boost_without(context, config, sample, fitted.schema, predictor, column):
            schema, feature, codes = _gate(context, train, schema, column)
            trees += [_gated(found.tree(index), feature, codes) for index in range(found.n_trees)]
    return replace(fitted, schema=schema, ensemble=ensemble.with_last_round_extended(trees))
