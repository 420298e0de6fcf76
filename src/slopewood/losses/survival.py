"""Survival losses: Cox's proportional hazards, and accelerated failure time (AFT).

The target has two rows, the lower and the upper bound of the event time. They are equal for an
observed event, and the upper one is infinite for a right-censored time.
"""

import math
from dataclasses import dataclass

import numpy as np

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood._runtime.jit import inline_jit, internal_jit, kernel, unsigned
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, parallel
from slopewood.config.parameters import AFT_DISTRIBUTIONS
from slopewood.errors import DataError
from slopewood.losses.base import MIN_HESSIAN, GradientFunction, Labels, Loss, exp, sigmoid
from slopewood.model.model import Link

_NORMAL, _LOGISTIC, _EXTREME = range(3)
_NEWTON_STEPS = 30
# In log hazard. An unexpected event has almost no true Hessian, so its step needs a limit.
_MAX_COX_STEP = 10.0
_MAX_OVERSHOOT = 2.0  # in units of the scale: how far past its own time a row's Newton step may go
_MAX_EXTREME_Z = 5.0  # the extreme value distribution exceeds this with a probability of 1e-64
# A narrower interval counts as an observed time, because its probability would be rounding error.
_MIN_LOG_WIDTH = 1e-9
_TASK_ROWS = 2048


@dataclass(frozen=True)
class Survival(Loss):
    """The base of both survival losses."""

    @property
    def link(self) -> Link:
        return Link.LOG

    @property
    def metric(self) -> str:
        return f"{self.name}-nloglik"

    def strata(self, labels: Labels) -> Array:
        return labels.y[1] < np.inf

    def encoding_targets(
        self, labels: Labels, offset: Floats | None
    ) -> tuple[Floats, Floats | None]:
        """Event rates, weighted by the time at risk."""
        has_event = labels.y[1] < np.inf
        time = np.where(has_event, labels.y[0] / 2 + labels.y[1] / 2, labels.y[0])
        time = np.maximum(time, 1e-6 * labels.allreduce_mean(time) or 1.0)
        return has_event[None] / time, time


@kernel
def _cox_derivatives(
    order: Ints,
    time: Floats,
    events: Floats,
    weight: Floats,
    hazard: Floats,
    risk: Floats,
    pairs: Floats,
) -> None:
    """Fill `pairs` with gradients and Hessians, and `risk` with each risk set's total hazard.

    All arrays but `pairs` are sorted by time.
    """
    at_risk = 0.0
    stop = len(time)
    for i in range(len(time) - 1, -1, -1):
        at_risk += weight[i] * hazard[i]
        if i == 0 or time[i - 1] < time[i]:
            for j in range(i, stop):
                risk[j] = max(at_risk, 1e-150)
            stop = i
    cumulative_hazard = squared_sum = 0.0
    start = 0
    for i in range(len(time)):
        cumulative_hazard += weight[i] * events[i] / risk[i]
        squared_sum += weight[i] * events[i] / (risk[i] * risk[i])
        if i + 1 == len(time) or time[i] < time[i + 1]:
            for j in range(start, i + 1):
                at = unsigned(2 * order[j])
                expected = hazard[j] * cumulative_hazard
                pairs[at] = expected - events[j]
                # A weight above 1 counts as several rows, but one below 1 as part of a single row.
                hess = expected - min(weight[j], 1.0) * hazard[j] * hazard[j] * squared_sum
                pairs[at + unsigned(1)] = max(hess, abs(pairs[at]) / _MAX_COX_STEP, MIN_HESSIAN)
            start = i + 1


class RiskSets:
    """Cox's partial likelihood for some rows, with Breslow's rule for ties."""

    def __init__(self, labels: Labels) -> None:
        self._order = np.argsort(labels.y[0], kind="stable")
        ordered = labels.take(self._order)
        self._time = ordered.y[0]
        self._events = (ordered.y[1] < np.inf).astype(np.float64)
        self._weight = np.ones(len(labels)) if ordered.weight is None else ordered.weight
        self._risk = np.empty(len(labels))

    def fill(self, _: int, margin: Floats, pairs: Floats) -> None:
        """Compute the derivatives; this is a `GradientFunction`."""
        logs = margin[0].take(self._order)
        self._log_hazard = np.minimum(logs - logs.max(where=self._weight > 0, initial=-np.inf), 0.0)
        hazard = np.exp(self._log_hazard)
        _cox_derivatives(
            self._order, self._time, self._events, self._weight, hazard, self._risk, pairs[0]
        )

    def loss(self, margin: Floats) -> float:
        """The negative log partial likelihood of an average event."""
        self.fill(0, margin, np.empty((1, 2 * len(self._order))))
        event_weight = self._weight * self._events
        return float(
            (event_weight * (np.log(self._risk) - self._log_hazard)).sum()
            / (event_weight.sum() or 1.0)
        )


@dataclass(frozen=True)
class Cox(Survival):
    """Proportional hazards (Cox, 1972)."""

    name = "cox"

    def check(self, labels: Labels) -> None:
        if (is_interval := (labels.y[0] < labels.y[1]) & (labels.y[1] < np.inf)).any():
            raise DataError.of(
                "{loss:'cox'} takes only events and right-censored times, but row {row} of {y} is "
                "an interval. Use {loss:'aft'}.",
                row=is_interval.argmax(),
            )

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        return RiskSets(labels).fill


@inline_jit
def _log_density(z: float, kind: int) -> tuple[float, float, float]:
    """The log density of the noise, and its first two derivatives."""
    if kind == _NORMAL:
        return -0.5 * z * z - 0.5 * math.log(2 * math.pi), -z, -1.0
    if kind == _LOGISTIC:
        below = sigmoid(z)
        log_density = -abs(z) + 2 * math.log(max(below, 1 - below))
        return log_density, 1 - 2 * below, -2 * below * (1 - below)
    return z - exp(z), 1 - exp(z), -exp(z)


@inline_jit
def _tail_probability(z: float, side: float, kind: int) -> float:
    """The probability that the noise is above z if `side` is 1, or below z if it is -1."""
    if abs(z) == np.inf:
        return 1.0 if side * z < 0 else 0.0
    if kind == _NORMAL:
        return 0.5 * math.erfc(side * z / math.sqrt(2.0))
    if kind == _LOGISTIC:
        return sigmoid(-side * z)
    return math.exp(-exp(z)) if side > 0 else -math.expm1(-exp(z))


@internal_jit
def _aft_derivatives(
    low: float, high: float, kind: int, needs_loss: bool
) -> tuple[float, float, float]:
    """The negative log likelihood of noise in a range, and its derivatives by the location."""
    side = 1.0 if low > 0 else -1.0  # subtracting the smaller tails keeps more digits
    probability = (
        side * (_tail_probability(low, side, kind) - _tail_probability(high, side, kind))
        if low < high
        else 0.0
    )
    # The time is observed, or so far out in a tail that only the nearer bound matters.
    if probability < 1e-250:
        log_density, slope, curvature = _log_density(low if low > 0 else high, kind)
        return -log_density, slope, -curvature
    grad = curvature = 0.0
    for end in range(2):
        z = high if end else low
        if abs(z) < np.inf:
            log_density, slope, _ = _log_density(z, kind)
            share = (1.0 if end else -1.0) * exp(log_density) / probability
            grad, curvature = grad + share, curvature + share * slope
    return -math.log(probability) if needs_loss else 0.0, grad, grad * grad - curvature


@parallel
def _aft_rows(
    task: int,
    thread_id: int,
    log_times: Floats,
    kind: int,
    scale: float,
    margin: Floats,
    pairs: Floats,
    losses: Floats,
) -> None:
    """Fill `losses`, or if that is empty, fill `pairs` with the derivatives."""
    for row in range(task * _TASK_ROWS, min(log_times.shape[1], (task + 1) * _TASK_ROWS)):
        low, high = (
            (log_times[0, row] - margin[row]) / scale,
            (log_times[1, row] - margin[row]) / scale,
        )
        if log_times[1, row] - log_times[0, row] < _MIN_LOG_WIDTH:
            high = low
        # Where the extreme value loss grows exponentially, the derivatives follow a parabola.
        excess = max(low - _MAX_EXTREME_Z, 0.0) if kind == _EXTREME and not len(losses) else 0.0
        loss, grad, hess = _aft_derivatives(low - excess, high - excess, kind, len(losses) > 0)
        if len(losses):
            losses[row] = loss + (math.log(scale) + log_times[0, row] if low == high else 0.0)
        else:
            grad -= hess * excess
            # In a linear tail the true Hessian vanishes, and a Newton step would be unbounded.
            hess = max(hess, abs(grad) / (max(low, -high, 0.0) + _MAX_OVERSHOOT))
            pairs[2 * row] = grad / scale
            pairs[2 * row + 1] = max(hess / scale**2, MIN_HESSIAN)


@dataclass(frozen=True)
class FailureTime(Survival):
    """AFT: the log time is the margin plus scaled noise (Barnwal, Cho and Hocking, 2022)."""

    distribution: str = "normal"
    scale: float = 1.0
    name = "aft"

    def _log_bounds(self, labels: Labels) -> Floats:
        """An event at time 0 is taken to lie before the first positive time."""
        first = labels.y.min(where=(labels.y > 0) & (labels.y < np.inf), initial=1e300)
        with np.errstate(divide="ignore"):
            return np.log([labels.y[0], np.where(labels.y[1] > 0, labels.y[1], first)])

    def _run(
        self, queue: TaskQueue, log_times: Floats, margin: Floats, pairs: Floats, losses: Floats
    ) -> None:
        kind = AFT_DISTRIBUTIONS.index(self.distribution)
        n_tasks = -(-log_times.shape[1] // _TASK_ROWS)
        _aft_rows(queue, n_tasks, log_times, kind, self.scale, margin, pairs, losses)

    def baseline(self, labels: Labels, offset: Floats | None) -> Floats:
        log_times = self._log_bounds(labels) - (0.0 if offset is None else offset)
        known = np.isfinite(log_times)
        baseline = labels.allreduce_mean(np.where(known, log_times, 0.0)).sum() / (
            labels.allreduce_mean(known).sum() or 1.0
        )
        pairs = np.empty((len(labels), 2))
        for _ in range(_NEWTON_STEPS):
            self._run(
                SERIAL_QUEUE, log_times, np.full(len(labels), baseline), pairs.ravel(), np.empty(0)
            )
            grad, hess = labels.allreduce_mean(pairs.T)
            baseline -= (step := grad / hess)
            if abs(step) < 1e-2 * self.scale:
                break
        return np.array([baseline])

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        log_times = self._log_bounds(labels)
        return lambda _, margin, pairs: self._run(
            queue, log_times, margin[0], pairs[0], np.empty(0)
        )

    def mean_loss(self, labels: Labels, margin: Floats) -> float:
        """The negative log likelihood of an average row."""
        losses = np.empty(len(labels))
        self._run(SERIAL_QUEUE, self._log_bounds(labels), margin[0], np.empty(0), losses)
        return float(labels.allreduce_mean(losses))
