"""Feature engineering: the derived features to try, none of which can break a constraint."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl.arithmetic import Arithmetic, with_variances
from slopewood.automl.candidates import Effort
from slopewood.automl.pilot import (
    PILOT_RUN,
    pilot_config,
    pilot_context,
    pilot_derivatives,
    take_sample,
)
from slopewood.boosting.constraints import FeatureConstraints, category_counts
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.refit import FoldFitter
from slopewood.boosting.trainer import FitContext
from slopewood.data.date_order import date_columns
from slopewood.model.ensemble import Ensemble
from slopewood.model.schema import LOOKUPS, DerivedFeature, Operation, Schema

# A count feature needs a column with this many categories, or a pair with more combinations.
_COUNTED_CATEGORIES, _COUNTED_PAIRS = 32, 1000
# Target encodings of pairs of categorical columns lowered the error on Amazon access by 7%.
_PAIRED_CATEGORIES = 9
_KEPT_ARITHMETIC, _KEPT_LOOKUPS = 25, 40
_N_FOLDS = 3  # for the gradients on which features are screened
# Sampling the features spreads the gain over similar ones, and few bins are enough to rank them.
_SELECTION_SETTINGS = {"colsample_bynode": 0.7, "max_bins": 63}


def extended(schema: Schema, derived: list[DerivedFeature]) -> Schema:
    """A schema with further derived features, after those that it has."""
    return replace(schema, derived=(*schema.derived, *derived))


def is_free(schema: Schema, constraints: FeatureConstraints, column: int) -> bool:
    """Whether features may be derived from a column."""
    is_aside = column in (schema.offset, schema.exposure)
    return not (is_aside or constraints.signs[column]) and constraints.weights.get(column, 1) > 0


def counts(schema: Schema) -> list[DerivedFeature]:
    """Count encodings of the columns that are target-encoded and have many categories."""
    means = {d.sources[0] for d in schema.derived if d.operation is Operation.MEAN}
    return [
        DerivedFeature(Operation.COUNT, (column,))
        for column, size in category_counts(schema).items()
        if column in means and size >= _COUNTED_CATEGORIES
    ]


def gains(ensemble: Ensemble, schema: Schema) -> Floats:
    """The total gain of the splits on each feature."""
    splits = ensemble.nodes[ensemble.nodes["left"] > 0]
    amounts = np.nan_to_num(splits["gain"].clip(0), posinf=0.0)
    return np.bincount(splits["column"], amounts, schema.n_inputs).astype(np.float64)


def _strongest(schema: Schema, constraints: FeatureConstraints, gain: Floats) -> list[int]:
    """The columns that may be combined, by falling gain, with that of their derived features."""
    totals = gain[: schema.n_columns].copy()
    np.add.at(totals, [derived.sources[0] for derived in schema.derived], gain[schema.n_columns :])
    ranked = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)].tolist()
    # A date that trees may not use can still give the time since another one.
    ranked += [
        column for column in date_columns(schema) if column in schema.unused_columns - {*ranked}
    ]
    return [column for column in ranked if is_free(schema, constraints, column)]


def _categorical_pairs(
    schema: Schema, constraints: FeatureConstraints, ranked: list[int], n_encodings: int
) -> list[DerivedFeature]:
    """The target encoding, and perhaps the count, of each pair of the top categorical columns."""
    sizes, found = category_counts(schema), []
    columns = [column for column in ranked if column in sizes][:_PAIRED_CATEGORIES]
    for pair in filter(constraints.may_interact, combinations(columns, 2)):
        found += [DerivedFeature(Operation.MEAN, pair, statistic=k) for k in range(n_encodings)]
        if sizes[pair[0]] * sizes[pair[1]] > _COUNTED_PAIRS:
            found.append(DerivedFeature(Operation.COUNT, pair))
    return found


def _best_of(candidates: list[DerivedFeature], gain: Floats) -> list[DerivedFeature]:
    """The arithmetic features and the lookups that gained most."""
    ranked = [candidates[i] for i in np.argsort(-gain, kind="stable") if gain[i] > 0]
    arithmetic = [d for d in ranked if d.operation not in LOOKUPS][:_KEPT_ARITHMETIC]
    lookups = [d for d in ranked if d.operation in LOOKUPS][:_KEPT_LOOKUPS]
    return arithmetic + sorted(lookups, key=lambda lookup: lookup.sources)


def combine_columns(
    context: FitContext,
    train: Dataset,
    schema: Schema,
    constraints: FeatureConstraints,
    pilot: Ensemble,
    effort: Effort,
    crosses_categories: bool,
) -> list[DerivedFeature]:
    """The features from several columns that gain most in a pilot fit to a sample of the rows.

    `pilot` is an earlier fit to the schema's own features, which shows the strongest columns.
    """
    context, sample = pilot_context(context), take_sample(train, context.seed)
    if not (folds := sample.collective_splitter().folds(_N_FOLDS, 1 / _N_FOLDS, context.seed)):
        return []
    ranked = _strongest(schema, constraints, gains(pilot, schema))
    arithmetic = Arithmetic(sample.table, constraints, ranked, effort.n_screened_columns)
    found = arithmetic.candidates(
        context.thread_pool.queue,
        effort.n_paired_columns,
        lambda: with_variances(*pilot_derivatives(context, sample, folds)),
    )
    if crosses_categories:
        found += _categorical_pairs(schema, constraints, ranked, context.loss.n_encodings)
    if not found:
        return []
    config, wide = pilot_config(context, **_SELECTION_SETTINGS), extended(schema, found)
    selector = FoldFitter([sample], config, wide, folds).fit(context, 0, config, PILOT_RUN)
    return _best_of(found, gains(selector.ensemble, wide)[schema.n_inputs :])
