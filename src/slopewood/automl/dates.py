"""Choosing what to learn from dates, so that it holds for later ones.

Rows of one day often share a shock, such as the weather. Trees that see the date learn each
day's shock, and then predict the last one for ever. So in a table that is held out by time, the
date and each calendar part stay only if they help to predict later rows.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl.candidates import MAX_ENCODINGS
from slopewood.automl.features import extended, is_free
from slopewood.automl.holidays import holiday_features
from slopewood.automl.pilot import loss_of, pilot_margins, take_sample
from slopewood.automl.structural import Timeline, forecast
from slopewood.boosting.constraints import FeatureConstraints
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Fold
from slopewood.boosting.trainer import FitContext
from slopewood.data.date_order import date_columns
from slopewood.losses.base import Loss
from slopewood.model.schema import ColumnKind, DerivedFeature, Operation

_DAY = 86400
# Each calendar part's cycle, which the dates must exceed. The likeliest to be noise come first.
_CYCLES = {
    Operation.DAY: 31 * _DAY,
    Operation.DAY_OF_YEAR: 365 * _DAY,
    Operation.WEEKDAY: 7 * _DAY,
    Operation.HOUR: _DAY,
}
_MIN_CORRELATION = 0.95
_RANKED_ROWS = 5000
_N_PERIODS = 16  # each is long enough to average away the shocks of its days
# Short blocks from all through the table are held out. A few forecasts from its end would be
# closer to the real task, but each would depend on the shock of a single last day.
_N_BLOCKS, _BLOCK_STRIDE, _N_FOLDS = 40, 5, 3
# The standard errors by which a choice must win. A needless date costs far more than a needless
# calendar part, whose errors average out over its cycle.
_MIN_Z_SCORE, _MIN_DATE_Z_SCORE = 1.0, 2.0
_CLEAR_GAIN = 0.05  # a gain this large wins even if few blocks have it, as after a recent change
_MIN_SEASON_PROBABILITY = 0.3  # it is 0.5 before any evidence


def calendar_parts(train: Dataset, constraints: FeatureConstraints) -> list[DerivedFeature]:
    """The parts of each date column that vary and recur."""
    schema, comm, rows = train.table.schema, train.labels.comm, train.collective_splitter().rows
    found = []
    for column in date_columns(schema):
        if is_free(schema, constraints, column):
            seconds = train.table.column(column)[rows]
            seconds = seconds[np.isfinite(seconds)]
            ends = np.array([seconds.max(initial=-np.inf), -seconds.min(initial=np.inf)])
            span = comm.allreduce_max(ends).sum()
            has_hours = comm.allreduce_any((seconds % _DAY).any())
            found += [
                DerivedFeature(part, (column,))
                for part, cycle in _CYCLES.items()
                if span > 1.5 * cycle and (has_hours or part is not Operation.HOUR)
            ]
    return found


def time_columns(sample: Dataset) -> list[int]:
    """The columns that rise or fall with time, such as the date, the year or a row number."""
    schema, times = sample.table.schema, sample.collective_splitter().times
    if times is None or sample.table.sparse is not None:
        return []
    found, rows = (
        [],
        sample.collective_splitter().rows[
            :: len(sample.collective_splitter().rows) // _RANKED_ROWS + 1
        ],
    )
    for column in range(schema.n_columns):
        if schema.column(column).kind is not ColumnKind.CATEGORIES:
            pair = np.stack([sample.table.column(column)[rows], times[rows]])
            pair = pair[:, ~np.isnan(pair).any(axis=0)]
            ranks = np.array([np.searchsorted(np.sort(values), values) for values in pair])
            if ranks.any(axis=1).all() and abs(np.corrcoef(ranks)[0, 1]) > _MIN_CORRELATION:
                found.append(column)
    return found


def _periods(values: Floats) -> Floats:
    """The middles of some periods with equally many rows."""
    return np.unique(
        np.nanquantile(values, (np.arange(_N_PERIODS) + 0.5) / _N_PERIODS, method="lower")
    )


def is_better(
    losses: Floats,
    simpler: Floats,
    min_z_score: float = _MIN_Z_SCORE,
    clear_gain: float = _CLEAR_GAIN,
) -> bool:
    """Whether a choice beats a simpler one, block by block, by more than noise explains."""
    gains = (simpler - losses) / (abs(simpler.mean()) or 1.0)
    error = gains.std(ddof=1) / np.sqrt(len(gains))
    return bool(gains.mean() > min(min_z_score * error, clear_gain))


def has_later_rows(sets: Sequence[Dataset]) -> bool:
    """Whether the model is meant for later rows. Not so if `eval_set` is of the same period."""
    splitter, comm = sets[0].collective_splitter(), sets[0].labels.comm
    if splitter.times is None or len(sets) == 1:
        return splitter.times is not None
    assert splitter.time_column is not None
    last = comm.allreduce_max(np.fmax.reduce(splitter.times[splitter.rows]))
    return bool(
        sets[-1].labels.allreduce_mean(sets[-1].table.column(splitter.time_column) >= last) > 0.5
    )


def ordering_date(train: Dataset) -> int | None:
    """The column of dates by which the latest rows are held out, if there is one."""
    dates = date_columns(train.table.schema)
    return (
        train.collective_splitter().time_column
        if dates and train.collective_splitter().time_column in dates
        else None
    )


def _has_season(sample: Dataset, loss: Loss) -> bool:
    """Whether the target may have a yearly season, as opposed to changes that do not recur."""
    timeline, labels = Timeline.of(sample), sample.labels
    weight = (np.ones(len(labels)) if labels.weight is None else labels.weight)[timeline.rows]
    weights = timeline.sums(sample, weight)
    targets = loss.encoding_targets(labels, sample.offset)[0][:MAX_ENCODINGS, timeline.rows]
    means = (timeline.sums(sample, weight * y) / weights for y in targets)
    return any(
        forecast(timeline, by_period, weights).season_probability[0] > _MIN_SEASON_PROBABILITY
        for by_period in means
    )


def _recurring(sample: Dataset, loss: Loss, parts: list[DerivedFeature]) -> list[DerivedFeature]:
    """Leave out the parts that could only tell dates apart, as the weekday of monthly rows does."""
    column = ordering_date(sample)
    if column is None or not any(column in part.sources for part in parts):
        return parts
    dates = np.unique(sample.table.column(column))
    step = np.quantile(np.diff(dates[np.isfinite(dates)], append=np.inf), 0.25, method="lower")
    operations = {operation for operation, cycle in _CYCLES.items() if step < 0.9 * cycle}
    if any(p.operation is Operation.DAY_OF_YEAR for p in parts) and not _has_season(sample, loss):
        operations.discard(Operation.DAY_OF_YEAR)
    return [part for part in parts if part.operation in operations or column not in part.sources]


def with_date_features(
    context: FitContext,
    sets: Sequence[Dataset],
    constraints: FeatureConstraints,
    parts: list[DerivedFeature],
) -> tuple[Dataset, str | None]:
    """The training set with those calendar `parts` that help, and a note of how time is used."""
    train = sets[0]
    schema = train.table.schema
    unchanged = replace(train, table=train.table.with_schema(extended(schema, parts))), None
    if not has_later_rows(sets):
        return unchanged
    sample = take_sample(train, context.seed)
    blocks = sample.collective_splitter().partition(_N_BLOCKS, context.seed)
    turns = np.unique(-blocks, return_inverse=True)[1] % _BLOCK_STRIDE
    folds = [Fold(np.flatnonzero(turns == turn)) for turn in range(_N_FOLDS)]
    timed = [
        j
        for j in time_columns(sample)
        if j not in schema.unused_columns and not constraints.is_required(j)
    ]
    scored = [np.flatnonzero(blocks == block) for block in np.unique(blocks[turns < _N_FOLDS])]
    if not timed or turns.max() < _N_FOLDS:
        return unchanged
    has_calendar = any(ordering_date(train) in part.sources for part in parts)
    parts = _recurring(sample, context.loss, parts)
    parts += holiday_features(train, context.loss) if has_calendar else []
    periods = {column: _periods(sample.table.column(column)) for column in timed}
    uses = {
        "not used": (replace(schema, unused_columns=schema.unused_columns | set(timed)), {}),
        "used in periods": (schema, periods),
        "used": (schema, {}),
    }

    def prepared(dataset: Dataset, use: str, parts: list[DerivedFeature]) -> Dataset:
        base, rounding = uses[use]
        return replace(
            dataset, table=dataset.table.rounded(rounding).with_schema(extended(base, parts))
        )

    def losses(use: str, parts: list[DerivedFeature]) -> Floats:
        margins = pilot_margins(context, prepared(sample, use, parts), folds)
        return np.array(
            [
                loss_of(context.loss, sample.labels.take(rows), margins.take(rows, axis=1))
                for rows in scored
            ]
        )

    found = {"used in periods": losses("used in periods", parts)}
    for operation in _CYCLES:
        fewer = [p for p in parts if p.operation is not operation or p.sources[0] not in timed]
        if len(fewer) < len(parts):
            without = losses("used in periods", fewer)
            if not is_better(found["used in periods"], without):
                found["used in periods"], parts = without, fewer
    found |= {use: losses(use, parts) for use in ("not used", "used")}
    use = "not used"
    for finer in "used in periods", "used":
        min_z_score = _MIN_DATE_Z_SCORE if use == "not used" else _MIN_Z_SCORE
        if is_better(found[finer], found[use], min_z_score):
            use = finer
    names = ", ".join(map(schema.name, timed))
    kept = ", ".join(dict.fromkeys(part.operation for part in parts if part.sources[0] in timed))
    return prepared(train, use, parts), f"{names}: {use}" + (
        kept and f"; calendar features: {kept}"
    )
