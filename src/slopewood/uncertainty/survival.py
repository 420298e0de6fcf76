"""Survival curves: Breslow's baseline hazard for a Cox model, and the noise's tail for AFT."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from slopewood._runtime.arrays import Floats, active_rows
from slopewood.data.arguments import read_numbers
from slopewood.data.readers import refuse_rows
from slopewood.errors import DataError, parameter_text
from slopewood.losses.base import Labels
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import BaselineHazard

_MAX_STEPS = 4096  # 64 kB, so that a model's size does not grow with its training rows
_TAILS: dict[str, Callable[[Floats], Floats]] = {
    "normal": lambda z: special.ndtr(-z),
    "logistic": lambda z: special.expit(-z),
    "extreme": lambda z: np.exp(-np.exp(z)),
}


def breslow(ensemble: Ensemble, labels: Labels, margin: Floats) -> BaselineHazard | None:
    """Breslow's estimate from some rows and their margins, or None if they have no event.

    The sums are taken on logarithms, so no margin is too large.
    """
    rows = active_rows(len(labels), labels.weight)
    rows = rows[np.argsort(labels.y[0, rows], kind="stable")]
    time, events = labels.y[0, rows], np.flatnonzero(labels.y[1, rows] < np.inf)
    if not len(events):
        return None
    log_weight = np.zeros(len(rows)) if labels.weight is None else np.log(labels.weight[rows])
    log_risk = np.logaddexp.accumulate((margin[rows] + log_weight)[::-1])[::-1]
    times = time[events]
    # Tied rows share the risk set of the first of them.
    log_hazard = np.logaddexp.accumulate(log_weight[events] - log_risk[time.searchsorted(times)])
    steps = np.flatnonzero(np.diff(times, append=np.inf))
    if len(steps) > _MAX_STEPS:
        ranks = np.linspace(0, len(times) - 1, _MAX_STEPS)
        steps = np.unique(steps[steps.searchsorted(ranks)])
    return BaselineHazard(ensemble, times[steps], log_hazard[steps])


def read_times(times: Any) -> Floats:
    """The times at which to evaluate the curves, from one number or a list of them."""
    what = parameter_text("times")
    if np.ndim(times) > 1:
        raise DataError.of("{times} must be a number or a list; got shape {}.", np.shape(times))
    numbers = read_numbers(np.atleast_1d(times), np.size(times), what)
    refuse_rows(numbers < 0, numbers, what, "zero or more")
    return numbers


@np.errstate(over="ignore")
def cox_survival(baseline: BaselineHazard, margin: Floats, times: Floats) -> Floats:
    """The probability (rows, times) of no event up to and including each time."""
    steps = baseline.times.searchsorted(times, "right")
    return _TAILS["extreme"](margin[:, None] + np.append(-np.inf, baseline.log_hazard)[steps])


@np.errstate(over="ignore", divide="ignore")
def aft_survival(distribution: str, scale: float, margin: Floats, times: Floats) -> Floats:
    """Like `cox_survival`, where the log time is the margin plus scaled noise."""
    return _TAILS[distribution]((np.log(times) - margin[:, None]) / scale)
