"""The factors on a forecast's interval: its series' scale, and its distance beyond the data."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood.automl.series import Series, series_tree, spline_terms
from slopewood.model.ensemble import TERM, Tree
from slopewood.model.schema import Schema

# Distances are in units of the time that the training rows span.
_KNOTS = np.append(0, np.geomspace(1e-3, 30, 19))
# At such a distance the errors' variance has doubled. None is infinite, so intervals always widen.
_DOUBLING_DISTANCES = np.geomspace(0.03, 1, 12)
_POWERS = 1, 2  # the variance grows so for a random walk, and for a wrong slope
_PRIOR_ROWS = 5.0
_MIN_SCALE = 1e-4  # of the mean scale
# An error that whole periods share is seen only a few times, so its size is uncertain and its rarer
# changes are missed. Intervals widen by this times the share of the variance that such errors have.
# On 32 real tables and cut dates, 90% intervals covered 86% with 0, 92% with 1 and 95% with 2.
_SHARED_MARGIN = 1.0


def date_range(schema: Schema, column: int) -> tuple[float, float] | None:
    """A model's first and last training date, if they are known and differ."""
    if schema.profile is None or (at := schema.profile.find(column)) is None:
        return None
    low, high = schema.profile.spans[["low", "high"]][at].tolist()
    return (low, high) if low < high else None


def _log_growth(distances: Floats, doubling: float, power: float) -> Floats:
    return np.log1p((distances / doubling) ** power) / 2


def _shared_variance(residuals: Floats, weight: Floats, cells: Ints) -> float:
    """The share of the residuals' mean square that the means of some cells explain."""
    limit = np.quantile(np.abs(residuals), 0.9)
    residuals, cells = residuals.clip(-limit, limit), np.unique(cells, return_inverse=True)[1]
    between = (np.bincount(cells, weight * residuals) ** 2 / np.bincount(cells, weight)).sum()
    return float(between / ((weight * residuals**2).sum() or 1.0))


@dataclass(frozen=True)
class ForecastWidths:
    """Some rows of a dated table. The first have a `distance`; the others were trained on."""

    schema: Schema
    column: int
    series: Series
    rows: Ints
    distances: Floats  # beyond the training data of the model that predicted each row

    def _series_logs(self, sizes: Floats, weight: Floats) -> Floats:
        """The logarithm of each series' scale, and then of the scale for other rows.

        Residuals in training show a series' noise, and those of forecasts also how far its level
        moves, but from only a few origins. Each kind gets half the say.
        """
        n_series, by_row = len(self.series) + 1, self.series.by_row[self.rows]
        cells = by_row + n_series * (np.arange(len(sizes)) >= len(self.distances))
        counts, totals, sums = (
            np.bincount(cells, part, 2 * n_series).reshape(2, n_series)
            for part in (weight > 0, weight, weight * sizes)
        )
        mean = sums[0].sum() / totals[0].sum() or 1.0
        logs = np.log(np.maximum(sums / np.where(counts > 0, totals, 1) / mean, _MIN_SCALE))
        reliability = 1.0
        if (both := logs[:, counts.all(axis=0)]).size:
            logs[1] += np.median(both[0] - both[1])
            # Differences between series count as far as both kinds of residual show them.
            both -= both.mean(axis=1, keepdims=True)
            reliability = max(both.prod(axis=0).sum() / ((both.mean(axis=0) ** 2).sum() or 1), 0)
        says = counts / (counts + _PRIOR_ROWS)
        centre = np.average(logs, weights=says)
        found = (says * (logs - centre)).sum(axis=0) / np.maximum(says.sum(axis=0), 1)
        return np.where(counts.any(axis=0), centre + reliability * found, 0.0)

    def fit(self, residuals: Floats, weight: Floats, folds: Ints) -> tuple[Floats, list[Tree]]:
        """Each row's factor, learned without its fold, and trees for a new row's log factor."""
        sizes = np.abs(residuals)
        n_unseen, by_row = len(self.distances), self.series.by_row[self.rows]
        first, last = date_range(self.schema, self.column) or (0.0, 1.0)
        distances = np.append(self.distances / (last - first), np.zeros(len(sizes) - n_unseen))
        scaled = (sizes * np.exp(-self._series_logs(sizes, weight)[by_row]))[:n_unseen]

        def deviance(shape: tuple[float, float]) -> float:
            """Of exponentially distributed sizes."""
            logs = _log_growth(distances[:n_unseen], *shape)
            mean = np.average(scaled * np.exp(-logs), weights=weight[:n_unseen])
            return float(np.log(mean or 1.0) + np.average(logs, weights=weight[:n_unseen]))

        shape = min(product(_DOUBLING_DISTANCES[::-1], _POWERS), key=deviance)
        logs = _log_growth(distances, *shape)
        sizes = sizes * np.exp(-logs)
        by_series = self._series_logs(sizes, weight)
        logs[n_unseen:] += by_series[by_row[n_unseen:]]
        for fold in np.unique(folds):
            held_out = np.flatnonzero(folds == fold)
            others = np.where(np.isin(np.arange(len(weight)), held_out), 0.0, weight)
            logs[held_out] += self._series_logs(sizes, others)[by_row[held_out]]
        cells = 2 * folds + (self.distances > np.median(self.distances))
        shared = _shared_variance((residuals * np.exp(-logs))[:n_unseen], weight[:n_unseen], cells)
        growth = _log_growth(_KNOTS, *shape)[None]
        terms = spline_terms(self.column, last + _KNOTS * (last - first), growth)
        trees = [
            series_tree(Series.none(0), self.schema, np.log1p([_SHARED_MARGIN * shared]), terms),
            series_tree(self.series, self.schema, by_series, np.zeros((len(by_series), 0), TERM)),
        ]
        return np.exp(logs), trees
