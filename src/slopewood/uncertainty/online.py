"""Online conformal prediction: adapting intervals to labels as they arrive.

Each level's cutoff moves by a step times (miss − α), so the share of misses tends to α whatever the
drift (Gibbs and Candès, 2021; Angelopoulos, Candès and Tibshirani, 2023). The steps are taken in
the inverse hyperbolic sine of the cutoff, so that they are relative to a large cutoff's size.
"""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from slopewood._runtime.arrays import Array, Floats
from slopewood.model.model import ADAPTED_LEVELS, ConformalScores

_STEP = 0.05  # a miss widens a 90% interval by about 4.5%, and a hit narrows it by 0.5%
_MAX_BATCH_STEP = 1.5  # twice this would overshoot
_BATCH_ROWS = 50


def _batches(dates: Floats) -> list[Array]:
    """The rows in order of time, in batches that are not too short and keep each date whole."""
    n_rows, order = len(dates), np.argsort(dates, kind="stable")
    n_batches = max(n_rows // _BATCH_ROWS, 1)
    first_dates = dates[order][np.arange(1, n_batches) * n_rows // n_batches]
    starts = np.unique(np.searchsorted(dates[order], first_dates))
    return np.split(order, starts[starts > 0])


def _normal_scores(scores: Floats) -> Floats:
    """The distances from the mean at which a normal distribution has such tail scores."""
    return -ndtri((-scores).clip(1e-300, 1 - 1e-9))


def adapted(band: ConformalScores, scores: Floats, dates: Floats, is_tail: bool) -> ConformalScores:
    """A band whose cutoffs have seen some further scores.

    All rows of a batch are compared with the same cutoffs, as their intervals were issued together.
    `is_tail` says that the scores are a distribution's, whose cutoffs are kept as normal scores.
    """
    if not len(scores):
        return band
    cutoffs, reference = band.quantiles(ADAPTED_LEVELS), band.quantiles(np.array([0.1, 0.9]))
    if is_tail:
        cutoffs, reference, scores = map(_normal_scores, (cutoffs, reference, scores))
    cutoffs = band.adapted if len(band.adapted) else cutoffs
    unit = np.ptp(reference) / 4 or np.abs(scores).mean() or 1.0
    places, scores = np.arcsinh(cutoffs / unit), np.arcsinh(scores / unit)
    for rows in _batches(dates):
        misses = 1 - np.searchsorted(np.sort(scores[rows]), places, "right") / len(rows)
        step = min(_STEP * len(rows), _MAX_BATCH_STEP)
        # Sorting keeps the intervals of different levels nested.
        places = np.sort(places + step * (misses - (1 - ADAPTED_LEVELS)))
    return replace(band, adapted=unit * np.sinh(places))
