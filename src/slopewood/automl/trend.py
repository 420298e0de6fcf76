"""Forecasting the level of a dated table beyond its last date.

Trees predict the last level for ever. Holding the date at its last value shows how each training
row's level differed from that one, and `structural` forecasts that difference: for the table, and
then for each series. The forecast becomes one more tree, which gives earlier rows 0.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl import structural
from slopewood.automl.candidates import MAX_ENCODINGS
from slopewood.automl.dates import has_later_rows, ordering_date, time_columns
from slopewood.automl.features import extended, is_free
from slopewood.automl.pilot import loss_of, margins_of, take_sample
from slopewood.automl.series import Series, find_series, series_tree, spline_terms
from slopewood.automl.structural import HORIZONS, MIN_PERIODS, N_PERIODS, YEAR, Timeline
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.resolve import Config
from slopewood.data.table import Table
from slopewood.losses.base import Loss
from slopewood.losses.classification import Logistic, Softmax
from slopewood.losses.regression import Huber, Quantile, Squared, Tweedie
from slopewood.model.ensemble import Ensemble, Tree
from slopewood.model.model import Link
from slopewood.model.preprocessing import DAY
from slopewood.model.schema import DerivedFeature, Operation, Schema

_MANY_SERIES = 100  # more get half the periods, which takes an eighth of the time
_RECENT_PERIODS = 16  # a series is forecast by itself if it has rows in half of these
_MAX_LOG_CHANGE, _NEWTON_STEPS = 4.0, 3
_MIN_VARIANCE = 1e-4  # of a class, so that a confident mistake has a finite residual
_CLIPPED_SHARE = 0.01
_MIN_EFFECT = 0.03  # in standard deviations of the residuals; less is left out
_REPORTED_HORIZON = 4  # a position in HORIZONS


def can_forecast(sets: Sequence[Dataset], loss: Loss) -> bool:
    """Whether the model is for later dates, and its margins have a level that can be measured."""
    has_level = isinstance(loss, Squared | Tweedie | Logistic | Softmax)
    is_dated = ordering_date(sets[0]) is not None
    return has_level and loss.n_outputs <= MAX_ENCODINGS and is_dated and has_later_rows(sets)


def working_residuals(loss: Loss, dataset: Dataset, margin: Floats) -> tuple[Floats, Floats]:
    """The residuals on the scale of the margins, and their weights, both as (outputs, rows)."""
    labels = dataset.labels
    weight = np.ones_like(margin) * (1.0 if labels.weight is None else labels.weight)
    if isinstance(loss, Squared):
        return loss.targets(labels).repeat(loss.n_levels, axis=0) - margin, weight
    means = loss.predictions(margin)
    if isinstance(loss, Tweedie):
        weight *= means ** (2 - loss.power)
        return labels.y / means - 1, weight
    variances = np.maximum(means * (1 - means), _MIN_VARIANCE)
    if isinstance(loss, Softmax):  # all classes move at once, so each takes a shorter step
        variances *= loss.n_outputs / (loss.n_outputs - 1)
    return (loss.encoding_targets(labels, None)[0] - means) / variances, weight * variances


def _with_period_shifts(loss: Loss, train: Dataset, timeline: Timeline, margin: Floats) -> Floats:
    """Margins that fit each period's mean, as working residuals hold only for a small error."""
    margin, rows = margin.copy(), timeline.rows
    for _ in range(0 if isinstance(loss, Squared) else _NEWTON_STEPS):
        for by_row, residuals, weight in zip(
            margin, *working_residuals(loss, train, margin), strict=True
        ):
            sums, totals = (timeline.sums(train, w[rows])[0] for w in (weight * residuals, weight))
            by_row[rows] += _ratio(sums, totals).clip(-1, 1)[timeline.periods]
    return margin


def _latest_values(sample: Dataset, columns: list[int]) -> dict[int, Floats]:
    """The extreme toward which each column moves with time."""
    times, found = sample.collective_splitter().times, {}
    assert times is not None
    for column in columns:
        values = sample.table.column(column)[np.argsort(times)]
        known = values[np.isfinite(values)]
        rises = np.median(known[len(known) // 2 :]) >= np.median(known[: len(known) // 2])
        found[column] = np.array([known.max() if rises else known.min()], np.float64)
    return found


def _ratio(sums: Floats, weights: Floats) -> Floats:
    return sums / np.where(weights > 0, weights, 1.0)


def _forecast(
    train: Dataset, timeline: Timeline, series: Series, values: Floats, weight: Floats
) -> tuple[Floats, Floats]:
    """The levels and seasons of each series, and then of other rows, from the timeline's rows."""
    by_series = series.by_row[timeline.rows], len(series) + 1
    weights, sums = (timeline.sums(train, part, *by_series) for part in (weight, weight * values))
    totals = weights.sum(axis=1, keepdims=True)
    means = _ratio(sums.sum(axis=1, keepdims=True), totals)
    centred = values - means[by_series[0], 0]
    squares = timeline.sums(train, weight * centred**2, *by_series).sum(axis=1, keepdims=True)
    sums -= means * weights
    all_sums, all_weights = sums.sum(axis=0, keepdims=True), weights.sum(axis=0, keepdims=True)
    shared = structural.forecast(timeline, _ratio(all_sums, all_weights), all_weights)
    # A series takes part in the shared movement in proportion to its scale.
    scales = np.sqrt(_ratio(squares, totals))
    loadings = _ratio(scales, np.average(scales, weights=totals))
    n_recent = np.count_nonzero(weights[:-1, -_RECENT_PERIODS:], axis=1)
    is_known = np.append(
        n_recent >= max(MIN_PERIODS, min(len(timeline.times), _RECENT_PERIODS) / 2), False
    )
    loadings[~is_known], means[~is_known] = 1.0, np.average(means, weights=totals)
    levels, seasons = means + loadings * shared.levels, loadings * shared.seasons
    if is_known.any():
        rest = _ratio(sums, weights) - loadings * shared.fitted
        found = structural.forecast(timeline, rest[is_known], weights[is_known])
        levels[is_known] += found.levels
        seasons[is_known] += found.seasons
    if series.columns and not series.is_panel:
        # A category's rows are too mixed to tell its level better than the trees do, so it adds
        # only its change to the forecast for the whole table.
        level, season = _forecast(train, timeline, Series.none(len(train.labels)), values, weight)
        changes = levels - levels[-1]
        return level + changes - changes[:, :1], season.repeat(len(levels), axis=0)
    return levels, seasons


def _centred(train: Dataset, timeline: Timeline, series: Series, residuals: Floats) -> Floats:
    """Residuals of a loss that does not fit the mean: winsorised, and less their series' mean."""
    comm, by_row = train.labels.comm, series.by_row[timeline.rows]
    levels = _CLIPPED_SHARE, 1 - _CLIPPED_SHARE
    clipped = residuals.clip(*(comm.allreduce_quantile(residuals, None, q) for q in levels))
    sums, counts = (
        timeline.sums(train, part, by_row, len(series) + 1).sum(axis=1)
        for part in (clipped, np.ones(len(clipped)))
    )
    return clipped - _ratio(sums, counts)[by_row]


def _forecast_outputs(
    loss: Loss, train: Dataset, timeline: Timeline, series: Series, margin: Floats, frozen: Floats
) -> tuple[Floats, Floats]:
    """The levels and seasons (outputs, series, knots) to add to `frozen`, or 0 where negligible.

    `margin` has the rows' fitted margins, and `frozen` those with the date held at its last value.
    """
    margin, forecasts = _with_period_shifts(loss, train, timeline, margin), []
    by_output = zip(margin - frozen, *working_residuals(loss, train, margin), strict=True)
    max_change = np.inf if loss.link is Link.IDENTITY else _MAX_LOG_CHANGE
    for effect, residuals, weight in (np.array(parts)[:, timeline.rows] for parts in by_output):
        if isinstance(loss, Quantile | Huber):
            residuals = _centred(train, timeline, series, residuals)
        squares, total = train.labels.comm.allreduce_sums(
            (weight * residuals**2).sum(), weight.sum()
        )
        min_effect = _MIN_EFFECT * np.sqrt(squares / total)
        forecasts.append(
            [
                part.clip(-max_change, max_change) * (np.abs(part).max() > min_effect)
                for part in _forecast(train, timeline, series, effect + residuals, weight)
            ]
        )
    levels, seasons = map(np.array, zip(*forecasts, strict=True))
    return levels, seasons


def _with_day_of_year(schema: Schema, column: int) -> tuple[Schema, int]:
    listed = [(derived.operation, derived.sources) for derived in schema.derived]
    if (wanted := (Operation.DAY_OF_YEAR, (column,))) in listed:
        return schema, schema.n_columns + listed.index(wanted)
    return extended(schema, [DerivedFeature(*wanted)]), schema.n_inputs


def _trees(
    schema: Schema, column: int, timeline: Timeline, series: Series, levels: Floats, seasons: Floats
) -> tuple[Schema, list[Tree]]:
    """A tree for each output, from the forecasts (outputs, series, knots)."""
    dates = timeline.last + HORIZONS * (timeline.last - timeline.first)
    days = np.linspace(0, YEAR / DAY, seasons.shape[-1] + 1) + 0.5
    schema, day_of_year = _with_day_of_year(schema, column)
    trees = []
    for level, season in zip(levels, seasons, strict=True):
        terms = spline_terms(column, dates, level)
        if np.ptp(season, axis=1).any():
            yearly = spline_terms(day_of_year, days, np.column_stack([season, season[:, 0]]))
            terms = np.hstack([terms, yearly], dtype=terms.dtype)
        intercepts = level[:, 0] + season[:, 0]
        trees.append(series_tree(series, schema, intercepts, terms, (column, timeline.last)))
    return schema, trees


def _obstacle(config: Config, constraints: FeatureConstraints, column: int) -> str | None:
    """The parameter, if any, that rules out a slope on the date or has already given it one."""
    obstacles = {
        "extrapolate": column in constraints.extrapolated,
        "monotone_constraints": constraints.signs[column],
        "feature_weights": constraints.weights.get(column, 1) == 0,
        "linear_leaves": config.fixed.get("linear_leaves") is False,
        "linear_features": not constraints.has_slope[column],
        "linear_guard": not config.linear_guard,
    }
    return next((name for name, applies in obstacles.items() if applies), None)


def _fits_limits(config: Config, series: Series) -> bool:
    """Whether a tree over the series is sure to be within the user's depth and leaves."""
    depth = 1 + sum(len(np.unique(ids)).bit_length() for ids in series.keys.T)
    n_leaves = len(series) * len(series.columns) + 2
    max_depth, max_leaves = (config.fixed.get(name) for name in ("max_depth", "max_leaves"))
    return depth <= (max_depth or depth) and n_leaves <= (max_leaves or n_leaves)


def _description(
    schema: Schema, timeline: Timeline, series: Series, levels: Floats, seasons: Floats
) -> str:
    changes = levels[..., _REPORTED_HORIZON] - levels[..., 0]
    days = HORIZONS[_REPORTED_HORIZON] * (timeline.last - timeline.first) / DAY
    listed = ", ".join(f"{change:+.3g}" for change in changes[:, -1])
    text = f"the raw score changes by {listed} over the next {days:,.4g} days"
    if series.columns:
        text += (
            f"; for each {series.names(schema)}, by {changes.min():+.3g} to {changes.max():+.3g}"
        )
    return text + "; the yearly season is adjusted" * bool(np.ptp(seasons, axis=-1).any())


def with_trend(
    context: FitContext, sets: Sequence[Dataset], config: Config, fitted: FitResult
) -> tuple[FitResult, str]:
    """The fit with the forecast in its last round, if there is one to make, and a note of it."""
    train, loss, schema, ensemble = sets[0], context.loss, fitted.schema, fitted.ensemble
    column = ordering_date(train)
    assert column is not None
    constraints = FeatureConstraints.of(config, replace(schema, unused_columns=frozenset()), loss)
    if obstacle := _obstacle(config, constraints, column):
        return fitted, f"not forecast, because of {obstacle}"
    train = replace(train, table=train.table.rounded({}).with_schema(schema))

    def is_allowed(columns: Sequence[int]) -> bool:
        are_free = all(is_free(schema, constraints, j) for j in columns)
        return are_free and constraints.may_interact([column, *columns])

    series = find_series(train, schema, ensemble, is_allowed, context.seed)
    series = series if _fits_limits(config, series) else Series.none(len(train.labels))
    timeline = Timeline.of(train, N_PERIODS // (1 + (len(series) > _MANY_SERIES)))
    if len(timeline.times) < MIN_PERIODS:
        return fitted, "not forecast, because there are too few dates"
    sample = take_sample(train, context.seed)
    timed = [j for j in time_columns(sample) if not constraints.is_required(j)]
    latest = _latest_values(sample, timed) | {column: np.array([timeline.last])}

    def margins(trees: Ensemble, rows: Dataset, table: Table) -> Floats:
        return margins_of(replace(rows, table=table), trees, context.thread_pool, config.device)

    margin = margins(ensemble, train, train.table)
    frozen = margins(ensemble, train, train.table.rounded(latest))
    levels, seasons = _forecast_outputs(loss, train, timeline, series, margin, frozen)
    if not (levels.any() or seasons.any()):
        return fitted, "none"
    schema, trees = _trees(schema, column, timeline, series, levels, seasons)
    extended_ensemble = ensemble.with_last_round_extended(trees)
    if len(sets) > 1:
        scored, table = sets[-1], sets[-1].table.with_schema(schema)
        before, after = (
            loss_of(loss, scored.labels, margins(tried, scored, table))
            for tried in (ensemble, extended_ensemble)
        )
        if after >= before:
            return fitted, "left out, because it does not lower the loss on eval_set"
    note = _description(schema, timeline, series, levels, seasons)
    return replace(fitted, schema=schema, ensemble=extended_ensemble), note
