"""Finding holidays in the target: days that stand out from the weeks around them in most years.

A holiday has a fixed date, such as 25 December, or is a weekday within seven dates, such as the
fourth Thursday of November. Trees would need five splits to isolate one, and rarely find them.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slopewood._runtime.arrays import Floats, Ints
from slopewood.automl.candidates import MAX_ENCODINGS
from slopewood.boosting.dataset import Dataset
from slopewood.data.transforms import lookup_keys
from slopewood.losses.base import Loss
from slopewood.model.preprocessing import DAY, days_since_march, weekday
from slopewood.model.schema import DerivedFeature, Operation

_N_DATES = 366
_NEARBY_DAYS = np.array([-21, -14, -7, 7, 14, 21])
_MIN_DAYS = 50
_MAX_HOLIDAYS = 40
_MIN_Z_SCORE = 4.0  # about 3,000 rules are tried
_MAD_TO_STD = 1.4826


def _anomalies(days: Ints, means: Floats) -> Floats:
    """Each day's mean less the median of the same weekday in nearby weeks, or NaN without those."""
    wanted = days[:, None] + _NEARBY_DAYS
    places = np.searchsorted(days, wanted).clip(max=len(days) - 1)
    nearby = np.where(days[places] == wanted, means[places], np.nan)
    is_known = np.isfinite(nearby).sum(axis=1) >= len(_NEARBY_DAYS) // 2
    anomalies = np.full(len(days), np.nan)
    anomalies[is_known] = means[is_known] - np.nanmedian(nearby[is_known], axis=1)
    return anomalies


def _rules() -> Ints:
    """The seven cells of each rule, in a flat table by date and weekday."""
    cells = np.arange(_N_DATES * 7).reshape(_N_DATES, 7)
    return np.vstack([cells, sliding_window_view(cells, 7, axis=0).reshape(-1, 7)])


def _effects(days: Ints, anomalies: Floats) -> Floats:
    """The mean anomaly of each cell's holiday, or 0. The clearest holidays are taken first."""
    effects, rules = np.zeros(_N_DATES * 7), _rules()
    cells = (days_since_march(days) * 7 + weekday(days)).astype(np.intp)
    noise = _MAD_TO_STD * np.median(np.abs(anomalies)) or anomalies.std()
    counts, sums = (np.bincount(cells, amounts, len(effects)) for amounts in (None, anomalies))
    highest, lowest = np.zeros((2, len(effects)))
    np.maximum.at(highest, cells, anomalies)
    np.minimum.at(lowest, cells, anomalies)
    for _ in range(_MAX_HOLIDAYS):
        n_days, totals = counts[rules].sum(axis=1), sums[rules].sum(axis=1)
        # The most extreme year is left out, so that one storm does not make a holiday.
        others = np.maximum(totals - highest[rules].max(axis=1), lowest[rules].min(axis=1) - totals)
        evidence = others / np.sqrt(np.maximum(n_days - 1, 1))
        if evidence[best := evidence.argmax()] <= _MIN_Z_SCORE * noise:
            break
        rule = rules[best]
        effects[rule[effects[rule] == 0]] = totals[best] / n_days[best]
        counts[rule] = sums[rule] = highest[rule] = lowest[rule] = 0
    return effects


def holiday_features(train: Dataset, loss: Loss) -> list[DerivedFeature]:
    """For each class or target that has holidays, their effects by the date of the time column."""
    column, labels, rows = (
        train.collective_splitter().time_column,
        train.labels,
        train.collective_splitter().rows,
    )
    assert column is not None
    if loss.n_encodings > MAX_ENCODINGS:
        return []
    seconds = train.table.exact_column(column)[rows] + train.table.schema.column(column).origin
    rows, seconds = rows[np.isfinite(seconds)], seconds[np.isfinite(seconds)]
    days, places = np.unique(seconds // DAY, return_inverse=True)
    targets, mass = loss.encoding_targets(labels, train.offset)
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    weight = (weight if mass is None else weight * mass)[rows]
    sums = [np.bincount(places, part, len(days)) for part in (weight, *targets[:, rows] * weight)]
    listed, totals = labels.comm.allreduce_tally(days.tolist(), np.array(sums))
    order = np.argsort(listed)
    days, found = np.array(listed, np.int64)[order], []
    for statistic, means in enumerate(totals[1:, order] / totals[0, order]):
        anomalies = _anomalies(days, means)
        is_known = np.isfinite(anomalies)
        if is_known.sum() >= _MIN_DAYS:
            effects = _effects(days[is_known], anomalies[is_known])
            if len(cells := np.flatnonzero(effects)):
                keys = lookup_keys(np.divmod(cells, 7))
                found.append(
                    DerivedFeature(
                        Operation.HOLIDAY, (column,), keys, effects[cells], 0.0, statistic
                    )
                )
    return found
