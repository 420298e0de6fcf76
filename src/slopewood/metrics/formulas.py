"""How each metric is computed.

A metric is first bound to some rows' truth, a loss and the number after its @, if any. That gives
a function of the margins, so what does not depend on them is done once for all rounds.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln

from slopewood.arrays import Floats
from slopewood.losses.base import Loss, Truth
from slopewood.losses.classification import Hinge, indicators
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.losses.ranking import check_relevance
from slopewood.losses.regression import Huber, Quantile, Tweedie
from slopewood.losses.survival import Cox, FailureTime, RiskSets
from slopewood.losses.user import UserLoss
from slopewood.metrics import ordering
from slopewood.model.model import Link

Score = Callable[[Floats], float]  # from margins (outputs, rows)
Bind = Callable[[Truth, Any, float | None], Score]  # from the truth, the loss and the number
Formula = Callable[[Floats, Floats, Any, float | None], Floats]  # y, prediction, loss, number
_LEAST_CHANCE = 1e-16
_MAX_SQUARED = 1e140


def is_multiclass(loss: Loss) -> bool:
    """Whether each row is in one of several classes."""
    return loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)


def on_all_rows(bind: Callable[..., Score]) -> Callable[..., Score]:
    """For a metric that is no mean: every shard gets all targets and margins."""

    def bind_all(truth: Truth, *others: Any) -> Score:
        score = bind(truth.gathered(), *others)
        return lambda margin: score(truth.shard.joined(margin))

    return bind_all


def _targets(truth: Truth, loss: Loss) -> Floats:
    """One for each output."""
    if loss.link is Link.SOFTMAX or isinstance(loss, Hinge):
        return indicators(truth, loss.n_outputs)
    return truth.y.repeat(loss.n_levels, axis=0)


def _mean_of(formula: Formula) -> Bind:
    def bind(truth: Truth, loss: Loss, number: float | None) -> Score:
        y = _targets(truth, loss)
        return lambda m: float(truth.mean(formula(y, loss.predictions(m), loss, number)).mean())

    return bind


def _largest(values: Floats, truth: Truth) -> float:
    return float(truth.shard.max(np.abs(values).max(initial=0)))


def _root_mean_square(transform: Callable[[Floats], Floats]) -> Bind:
    def bind(truth: Truth, loss: Loss, _: object) -> Score:
        y = transform(_targets(truth, loss))
        # This keeps the squares within float64's range.
        unit = _largest(y, truth) or 1.0

        def score(margin: Floats) -> float:
            errors = (transform(loss.predictions(margin)) - y) / unit
            return unit * math.sqrt(truth.mean(errors * errors).mean())

        return score

    return bind


def _tweedie(y: Floats, mean: Floats, loss: Loss, power: float | None) -> Floats:
    power = power or (loss.power if isinstance(loss, Tweedie) else 1.5)
    mean = mean.clip(1e-300)
    if power == 1:
        return mean - y * np.log(mean) + gammaln(y + 1)
    if power == 2:
        return y / mean + np.log(mean)
    return mean ** (2 - power) / (2 - power) - y * mean ** (1 - power) / (1 - power)


def _log(chance: Floats) -> Floats:
    return np.log(np.maximum(chance, _LEAST_CHANCE))


rmse = _root_mean_square(lambda y: y)
rmsle = _root_mean_square(lambda y: np.log1p(y.clip(-1 + 1e-6)))
mae = _mean_of(lambda y, predicted, *_: np.abs(y - predicted))
mape = _mean_of(lambda y, predicted, *_: np.abs(y - predicted) / np.abs(y).clip(2e-16))
poisson = _mean_of(lambda y, mean, loss, _: _tweedie(y, mean, loss, 1))
gamma = _mean_of(lambda y, mean, loss, _: _tweedie(y, mean, loss, 2))
tweedie = _mean_of(_tweedie)
log_loss = _mean_of(lambda y, chance, *_: (y - 1) * _log(1 - chance) - y * _log(chance))
hinge = _mean_of(lambda y, margin, *_: (1 - (2 * y - 1) * margin).clip(0))
class_error = _mean_of(lambda y, chances, *_: 1 - np.take_along_axis(y, chances.argmax(0)[None], 0))


def _unit_for_squares(size: float) -> float:
    """1, unless the square of `size` is beyond float64, where early stopping would see nothing."""
    return size / min(max(size, 1 / _MAX_SQUARED), _MAX_SQUARED) if size else 1.0


@_mean_of
def pseudo_huber(y: Floats, predicted: Floats, loss: Loss, delta: float | None) -> Floats:
    """It bends where the loss does, unless told otherwise."""
    own = loss.deltas if isinstance(loss, Huber) else [1.0]
    deltas = np.array([delta] if delta else own, float)[:, None]
    sizes = deltas / _unit_for_squares(deltas.max())
    return sizes**2 * (np.hypot(1, (y - predicted) / deltas) - 1)


def asymmetric(power: int) -> Bind:
    """The quantile loss, or with a power of 2 the expectile loss."""

    def bind(truth: Truth, loss: Loss, level: float | None) -> Score:
        own = loss.levels * loss.n_targets if isinstance(loss, Quantile) else [0.5]
        levels = np.array([level] if level else own)[:, None]
        unit = _unit_for_squares(_largest(truth.y, truth)) if power == 2 else 1.0

        def formula(y: Floats, predicted: Floats, *_: object) -> Floats:
            sizes = np.abs(y - predicted) / unit
            return np.where(y > predicted, levels, 1 - levels) * sizes**power

        return _mean_of(formula)(truth, loss, level)

    return bind


@_mean_of
def error(y: Floats, predicted: Floats, loss: Loss, threshold: float | None) -> Floats:
    """The share of wrong labels."""
    usual = 0.0 if isinstance(loss, Hinge) else 0.5
    return np.where(predicted > (usual if threshold is None else threshold), 1 - y, y)


def class_log_loss(truth: Truth, loss: Loss, _: object) -> Score:
    """For soft labels, or else for each row's own class."""
    if len(truth.y) > 1:
        return lambda m: -float(truth.mean(truth.y * _log(loss.predictions(m))).sum())
    own = truth.y[0].astype(np.intp), np.arange(len(truth))
    return lambda margin: -float(truth.mean(_log(loss.predictions(margin)[own])))


def area(under_curve: Callable[[Floats, Floats, Floats | None], float]) -> Bind:
    """Several classes each stand against the rest, and count by their share of the rows."""

    def bind(truth: Truth, loss: Loss, _: object) -> Score:
        y = _targets(truth, loss)
        shares = truth.mean(y) if is_multiclass(loss) else np.ones(len(y))

        def score(margin: Floats) -> float:
            outputs = zip(y, loss.predictions(margin), strict=True)
            areas = np.array([under_curve(*own, truth.weight) for own in outputs])
            has_area = np.isfinite(areas)  # a class that is absent has none
            if not shares[has_area].any():
                return np.nan
            return float(np.average(areas[has_area], weights=shares[has_area]))

        return score

    return on_all_rows(bind)


def top(kind: str, usual_cutoff: int) -> Bind:
    """The "ndcg", "map" or "pre" of each group's first rows."""

    def bind(truth: Truth, loss: Loss, cutoff: float | None) -> Score:
        if kind == "ndcg":
            check_relevance(truth, loss)
        return ordering.ranking_scorer(truth, kind, int(cutoff or usual_cutoff))

    return bind


@on_all_rows
def pair_accuracy(truth: Truth, loss: Loss, _: object) -> Score:
    """The share of the pairs within a group that are in the right order."""
    weight = None if truth.weight is None else np.sqrt(truth.weight)
    is_exact = np.ones(len(truth))
    return lambda m: ordering.concordance(truth.y[0], is_exact, m[0], weight, truth.group)


def cox_log_loss(truth: Truth, loss: Loss, _: object) -> Score:
    """Minus the log partial likelihood."""
    return RiskSets(truth).loss


def failure_log_loss(truth: Truth, loss: FailureTime, _: object) -> Score:
    """Minus the log likelihood of the times or intervals."""
    return lambda margin: loss.mean_loss(truth, margin)


def within_bounds(truth: Truth, loss: Loss, _: object) -> Score:
    """The share of predicted times that lie within their row's interval."""
    return lambda m: float(truth.mean((truth.y[0] <= np.exp(m[0])) & (np.exp(m[0]) <= truth.y[1])))


def concordance(truth: Truth, loss: Loss, _: object) -> Score:
    """Harrell's index. A time censored at t outlasts an event at t."""
    is_exact = truth.y[0] == truth.y[1]
    sign = -1.0 if isinstance(loss, Cox) else 1.0  # a high hazard means a short time
    level = 2.0 * np.unique(truth.y[0], return_inverse=True)[1] + ~is_exact
    return lambda m: ordering.concordance(level, is_exact * 1.0, sign * m[0], truth.weight, None)


def density_log_loss(truth: Truth, loss: Likelihood, _: object) -> Score:
    """Minus the log likelihood."""
    return lambda margin: -float(truth.mean(loss.log_density(truth.y[0], margin)))


def rescaled_log_loss(truth: Truth, loss: Likelihood, _: object) -> Score:
    """The same, once the spread is corrected by the constant that suits these rows best."""
    rescale = Rescaler(loss, truth)
    score = density_log_loss(truth, loss, None)
    return lambda margin: score(margin + rescale(margin)[:, None])


def crps(truth: Truth, loss: Likelihood, _: object) -> Score:
    """The continuous ranked probability score."""
    return lambda margin: float(truth.mean(loss.crps(truth.y[0], margin)))


def loss_change(truth: Truth, loss: UserLoss, _: object) -> Score:
    """A user's function gives no loss, so integrate its gradient along the margins' path."""
    before: tuple[Floats, Floats] | None = None
    change = 0.0

    def score(margin: Floats) -> float:
        nonlocal before, change
        grad = loss.evaluate(truth, margin)[0]
        if before is not None:
            change += float(truth.mean(0.5 * (grad + before[1]) * (margin - before[0])).sum())
        before = margin.copy(), grad
        return change

    return score
