"""Choosing how much more recent rows count, by forecasting the latest ones with pilot fits."""

from dataclasses import replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl.dates import is_better
from slopewood.automl.pilot import loss_of, pilot_margins, take_sample
from slopewood.automl.series import panel_series
from slopewood.automl.structural import Timeline
from slopewood.automl.trend import working_residuals
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext
from slopewood.model.preprocessing import DAY

_HALF_LIVES = 0.3, 0.1  # as shares of the time that the table spans
_MIN_WEIGHT = 0.02  # old rows still teach rare categories and days
_N_FOLDS, _FOLD_FRACTION, _BLOCKS_PER_FOLD = 3, 0.12, 4
_MIN_BLOCK_ROWS = 10
# Splits on the date already follow most changes. On 36 real tables and cut dates, weights that were
# chosen on weaker evidence than this raised the error more often than they lowered it.
_MIN_Z_SCORE, _MIN_GAIN = 2.5, 0.02


def _decayed(dataset: Dataset, last: float, half_life: float) -> Dataset:
    """The same rows, with weights that fall with their age. The total weight stays."""
    labels, times = dataset.labels, dataset.collective_splitter().times
    assert times is not None
    ages = np.fmax(last - times, 0)  # a row without a date counts as new
    factors = np.maximum(0.5 ** (ages / half_life), _MIN_WEIGHT)
    weight = (
        factors / labels.allreduce_mean(factors) * (1.0 if labels.weight is None else labels.weight)
    )
    return replace(dataset, labels=replace(labels, weight=weight))


def with_recency_weights(context: FitContext, train: Dataset) -> tuple[Dataset, str]:
    """The training set, with less weight on old rows if that clearly helps, and a note of it."""
    loss, sample, timeline = context.loss, take_sample(train, context.seed), Timeline.of(train)
    times, span = sample.collective_splitter().times, timeline.last - timeline.first
    assert times is not None
    folds = sample.collective_splitter().folds(_N_FOLDS, _FOLD_FRACTION, context.seed)
    series = panel_series(sample, context.seed)
    blocks = [
        rows
        for fold in folds
        for rows in np.array_split(
            fold.test[np.argsort(times[fold.test], kind="stable")], _BLOCKS_PER_FOLD
        )
    ]

    def losses(dataset: Dataset) -> Floats:
        margins = pilot_margins(context, dataset, folds)
        residuals, weight = working_residuals(loss, sample, margins)
        # The level is forecast separately, so an error in it must not decide.
        for rows in blocks:
            places = np.unique(series.by_row[rows], return_inverse=True)[1]
            for margin, residual, mass in zip(margins, residuals, weight, strict=True):
                sums, totals = (np.bincount(places, part[rows]) for part in (residual * mass, mass))
                shifts = (sums / totals)[places]
                margin[rows] += shifts if loss.is_in_target_units else shifts.clip(-1, 1)
        return np.array(
            [loss_of(loss, sample.labels.take(rows), margins.take(rows, axis=1)) for rows in blocks]
        )

    chosen = None
    if blocks and min(map(len, blocks)) >= _MIN_BLOCK_ROWS:
        best = losses(sample)
        for half_life in span * np.array(_HALF_LIVES):
            found = losses(_decayed(sample, timeline.last, half_life))
            is_lower = found.mean() < best.mean() - _MIN_GAIN * abs(best.mean())
            if is_lower and is_better(found, best, _MIN_Z_SCORE, clear_gain=np.inf):
                chosen, best = half_life, found
    if chosen is None:
        return train, "count as much as old ones"
    note = f"count more: a row's weight halves every {chosen / DAY:,.4g} days"
    return _decayed(train, timeline.last, chosen), note
