"""Structural time series models (Harvey, 1989), averaged by their likelihood.

A series is the sum of noise and of some of these: a random walk, a slope that drifts or is fixed,
passing deviations, and a yearly season. Each candidate model gives each component a variance, which
makes it a Gaussian process over the means of a few periods. The forecast is the candidates' mean,
so it follows a trend only as far as the series gives evidence for one.

Time runs from 0 at the first training date to 1 at the last.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.jit import kernel
from slopewood.boosting.dataset import Dataset
from slopewood.model.preprocessing import DAY

YEAR = 365.2425 * DAY
N_PERIODS = 64
MIN_PERIODS = 4
N_SEASON_KNOTS = 24
# The distances beyond the last date at which a forecast is given. After them it is constant.
HORIZONS = np.array([0, 0.01, 0.03, 0.06, 0.1, 0.15, 0.22, 0.33, 0.5, 1])
_PERIOD_POWER = 1.5  # makes the latest periods the shortest
_MIN_SEASON_YEARS = 0.8
_SLOPE_MEMORIES, _DEVIATION_MEMORIES = (0.05, 0.2, 1.0), (0.02, 0.1)
# Real trends break more often than their past suggests, so a drifting slope fades over this
# distance. On 36 real tables and cut dates, 0.08 and 0.15 did equally well, and 1% better than
# no fading.
_DAMPING = 0.15
# Residuals are not independent, so the likelihood overstates the evidence.
_LIKELIHOOD_POWER = 0.75
_N_MODELS, _N_MODELS_FOR_MANY = 512, 128
_POOLING_STEPS, _PRIOR_SERIES = 5, 3.0
_MIN_PROBABILITY = 1e-4


@dataclass(frozen=True)
class Timeline:
    """The training rows that have a date, in periods. All workers have the same periods."""

    rows: Ints
    periods: Ints  # by those rows
    first: float  # the encoded dates at times 0 and 1
    last: float
    times: Floats  # by period
    seasons: Floats  # (periods, knots): each period's share of each part of the year, or zeros

    @classmethod
    def of(cls, train: Dataset, n_periods: int = N_PERIODS) -> "Timeline":
        """Divide the rows by the splitter's date column."""
        column, comm = train.collective_splitter().time_column, train.labels.comm
        assert column is not None
        dates = train.table.exact_column(column)
        rows = train.collective_splitter().rows[
            np.isfinite(dates[train.collective_splitter().rows])
        ]
        dates = dates[rows].astype(np.float64)
        last, first = comm.allreduce_max(
            np.array([dates.max(initial=-np.inf), -dates.min(initial=np.inf)])
        ) * [1, -1]
        times = (dates - first) / (last - first or 1.0)
        distinct = comm.allreduce(np.unique(dates)[: n_periods + 1], np.union1d)
        if len(distinct) <= n_periods:
            periods = np.searchsorted(distinct, dates)
        else:
            ages = (1 - times) ** (1 / _PERIOD_POWER) * n_periods
            periods = n_periods - 1 - np.minimum(ages.astype(np.intp), n_periods - 1)
        places = (dates + train.table.schema.column(column).origin) / YEAR % 1 * N_SEASON_KNOTS
        knots, shares = places.astype(np.intp), places % 1
        size = n_periods * N_SEASON_KNOTS
        seasons = sum(
            np.bincount(periods * N_SEASON_KNOTS + knot % N_SEASON_KNOTS, share, size)
            for knot, share in ((knots, 1 - shares), (knots + 1, shares))
        )
        counts, sums, seasons = comm.allreduce_sums(
            np.bincount(periods, None, n_periods), np.bincount(periods, times, n_periods), seasons
        )
        is_used, years = counts > 0, (last - first) / YEAR
        has_season = years > _MIN_SEASON_YEARS and len(distinct) > min(2 * years, n_periods)
        seasons = seasons.reshape(n_periods, -1)[is_used] / counts[is_used, None] * has_season
        periods = (np.cumsum(is_used) - 1)[periods]
        return cls(rows, periods, first, last, sums[is_used] / counts[is_used], seasons)

    def sums(self, train: Dataset, values: Floats, series: Ints | int = 0, size: int = 1) -> Floats:
        """The sums (series, periods) of some values of `rows`, over all workers."""
        n_periods = len(self.times)
        sums = np.bincount(series * n_periods + self.periods, values, size * n_periods)
        return train.labels.comm.allreduce_sum(sums.astype(np.float64)).reshape(size, n_periods)


class Forecast(NamedTuple):
    """For each series, the mean of the models. A later value is its level plus its season."""

    levels: Floats  # (series, horizons)
    seasons: Floats  # (series, knots), from 1 January
    fitted: Floats  # (series, periods)
    season_probability: Floats  # by series


def _variances(n_models: int) -> Floats:
    """The candidates, as each component's variance over that of the noise (models, components).

    They are spread evenly over the prior, in which a component is absent or log-uniform in size.
    """
    draws = np.sqrt([2, 3, 5, 7, 11, 13, 17])[:, None] * np.arange(1, n_models + 1) % 1

    def sizes(draw: Floats, probability: float, low: float, high: float) -> Floats:
        return np.where(draw < probability, low * (high / low) ** (draw / probability), 0.0)

    def one_of(draw: Floats, n_choices: int) -> Floats:
        return np.eye(n_choices)[(draw * n_choices).astype(np.intp)].T

    walk = sizes(draws[0], 0.75, 1, 1e5)
    slopes = sizes(draws[1], 0.5, 1, 1e6) * one_of(draws[2], len(_SLOPE_MEMORIES))
    deviations = sizes(draws[3], 0.6, 0.3, 1e3) * one_of(draws[4], len(_DEVIATION_MEMORIES))
    # Only a series that is a straight line apart from its noise goes on without damping.
    is_line = draws[5] < 0.12
    line = sizes(draws[1], 1, 1, 1e8) * is_line
    season = sizes(draws[6], 0.5, 0.3, 1e4)
    return np.vstack([np.vstack([walk, slopes, deviations]) * ~is_line, line, season]).T.copy()


def _covariances(times: Floats, others: Floats) -> Floats:
    """The covariance of each component but the season, as (components, times, others)."""
    line = times[:, None] * others
    times = np.minimum(times, 1) - _DAMPING * np.expm1(-np.maximum(times - 1, 0) / _DAMPING)
    early, late = np.minimum(times[:, None], others), np.maximum(times[:, None], others)

    def slope(early: Floats | float, late: Floats | float, memory: float) -> Floats:
        """The integral of an Ornstein–Uhlenbeck process."""
        decays = np.exp(-early / memory) + np.exp(-late / memory) - np.exp((early - late) / memory)
        return 2 * early + memory * (decays - 1)

    slopes = [slope(early, late, memory) / slope(1.0, 1.0, memory) for memory in _SLOPE_MEMORIES]
    deviations = [np.exp((early - late) / memory) for memory in _DEVIATION_MEMORIES]
    return np.array([early, *slopes, *deviations, line])


def _season_covariance() -> Floats:
    """Between the knots of a year: a random walk that ends where it began."""
    gaps = np.arange(N_SEASON_KNOTS)[:, None] - np.arange(N_SEASON_KNOTS)
    harmonics = np.arange(1, N_SEASON_KNOTS // 2 + 1)[:, None, None]
    return (np.cos(2 * np.pi * harmonics * gaps / N_SEASON_KNOTS) / harmonics**2).sum(axis=0)


@kernel
def _solve(
    variances: Floats, covariances: Floats, noise: Floats, y: Floats, factor: Floats, out: Floats
) -> None:
    """Fit each model by generalised least squares, with an unknown mean and scale.

    `factor` is scratch space for the Cholesky factor, with two more rows that whiten `y` and a
    constant. A model's row of `out` gets its inverse covariance times the centred `y`, then its
    mean, and then its log likelihood.
    """
    n = len(y)
    for model in range(len(variances)):
        for j in range(n):
            for i in range(j, n):
                factor[i, j] = noise[j] if i == j else 0.0
                for component in range(len(covariances)):
                    factor[i, j] += variances[model, component] * covariances[component, j, i]
            factor[n, j], factor[n + 1, j] = y[j], 1.0
            for i in range(j, n + 2):
                rest = factor[i, j]
                for k in range(j):
                    rest -= factor[i, k] * factor[j, k]
                factor[i, j] = math.sqrt(max(rest, noise[j])) if i == j else rest / factor[j, j]
        precision = total = squares = log_determinant = 0.0
        for j in range(n):
            precision += factor[n + 1, j] * factor[n + 1, j]
            total += factor[n + 1, j] * factor[n, j]
            log_determinant += 2 * math.log(factor[j, j])
        mean, solved = total / precision, out[model]
        for j in range(n):
            solved[j] = factor[n, j] - mean * factor[n + 1, j]
            squares += solved[j] * solved[j]
        for j in range(n - 1, -1, -1):
            solved[j] /= factor[j, j]
            for k in range(j):
                solved[k] -= factor[j, k] * solved[j]
        log_scale = math.log(max(squares, 1e-300))
        solved[n] = mean
        solved[n + 1] = -(log_determinant + math.log(precision) + (n - 1) * log_scale) / 2


def _posterior(log_likelihoods: Floats) -> Floats:
    """Each series' probability of each model. The series share a prior, which they also learn."""
    n_series, n_models = log_likelihoods.shape
    shifted = log_likelihoods - log_likelihoods.max(axis=1, keepdims=True)
    likelihoods, prior = np.exp(_LIKELIHOOD_POWER * shifted), 1.0
    for _ in range(1 + _POOLING_STEPS * (n_series > 1)):
        posterior = likelihoods * prior
        posterior /= posterior.sum(axis=1, keepdims=True)
        prior = posterior.sum(axis=0) + _PRIOR_SERIES / n_models
    return posterior


def forecast(timeline: Timeline, means: Floats, weights: Floats) -> Forecast:
    """Forecast series from their means (series, periods). A period without rows has weight 0."""
    times, n_series = timeline.times, len(means)
    variances = _variances(_N_MODELS if n_series == 1 else _N_MODELS_FOR_MANY)
    # einsum, unlike a matrix product, gives the same bits with any number of threads.
    seasons = np.einsum("kl,pl->kp", _season_covariance(), timeline.seasons)
    past_seasons = np.einsum("qk,kp->qp", timeline.seasons, seasons)
    past = np.concatenate([_covariances(times, times), past_seasons[None]])
    future = _covariances(1 + HORIZONS, times)

    def solve(series: int, variances: Floats) -> tuple[Ints, Floats]:
        known = np.flatnonzero(weights[series])
        y, weight = means[series, known], weights[series, known]
        covariances = np.ascontiguousarray(past[:, known][:, :, known])
        factor, out = np.empty((len(y) + 2, len(y))), np.empty((len(variances), len(y) + 2))
        _solve(variances, covariances, weight.mean() / weight, y, factor, out)
        return known, out

    posterior = _posterior(np.array([solve(i, variances)[1][:, -1] for i in range(n_series)]))
    constants, loadings = np.zeros((n_series, 1)), np.zeros((n_series, len(past), len(times)))
    for series, probabilities in enumerate(posterior):
        likely = np.flatnonzero(probabilities > _MIN_PROBABILITY)
        known, out = solve(series, variances[likely])
        out *= probabilities[likely, None] / probabilities[likely].sum()
        constants[series] = out[:, -2].sum()
        loadings[series][:, known] = np.einsum("mc,mp->cp", variances[likely], out[:, :-2])
    return Forecast(
        constants + np.einsum("chp,scp->sh", future, loadings[:, :-1]),
        np.einsum("kp,sp->sk", seasons, loadings[:, -1]),
        constants + np.einsum("cqp,scp->sq", past, loadings),
        posterior[:, variances[:, -1] > 0].sum(axis=1),
    )
