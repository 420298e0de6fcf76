"""How each metric is computed.

A metric is first bound to some rows' truth, a loss and the number after its @, if any. That gives
a function of the margins, so what does not depend on them is done once for all rounds.

Metrics that depend only on the order of the scores.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.jit import kernel
from slopewood.losses.base import Labels, Loss
from slopewood.losses.classification import Hinge, indicators
from slopewood.losses.custom import UserLoss
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.losses.ranking import check_relevance, list_groups
from slopewood.losses.regression import Huber, Quantile, Tweedie
from slopewood.losses.survival import Cox, FailureTime, RiskSets
from slopewood.model.model import Link


def _curve(y: Floats, score: Floats, weight: Floats | None) -> tuple[Floats, Floats]:
    """Positive and negative weight from the top down to each distinct score, starting at 0."""
    order = np.argsort(-score)
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(y) - 1)
    mass = np.array([y, 1 - y]) * (1.0 if weight is None else weight)
    hits, misses = np.pad(np.cumsum(mass[:, order], axis=1)[:, ends], ((0, 0), (1, 0)))
    return hits, misses


def roc_area(y: Floats, score: Floats, weight: Floats | None) -> float:
    """The area under the ROC curve; NaN unless both classes occur."""
    hits, misses = _curve(y, score, weight)
    whole = hits[-1] * misses[-1]
    return float(np.trapezoid(hits, misses) / whole) if whole else np.nan


def precision_area(y: Floats, score: Floats, weight: Floats | None) -> float:
    """The area under the precision-recall curve, with misses growing evenly within a tie."""
    hits, misses = _curve(y, score, weight)
    rises = np.flatnonzero(np.diff(hits) > 0)
    gained = np.diff(hits)[rises]
    called = (hits + misses)[rises]
    pace = np.diff(hits + misses)[rises] / gained
    # The integral of (hits + t) / (called + pace * t), for t from 0 to `gained`.
    growth = np.log1p(pace * gained / np.where(called > 0, called, np.inf))
    areas = (gained + (hits[rises] - called / pace) * growth) / pace
    return float(areas.sum() / hits[-1]) if hits[-1] else np.nan


def ranking_scorer(labels: Labels, kind: str, cutoff: int) -> Callable[[Floats], float]:
    """The mean "ndcg", "map" or "pre" of the groups' first `cutoff` rows."""
    groups = list_groups(labels, "ndcg" if kind == "ndcg" else "map", cutoff)
    firsts = groups.starts[:-1]
    sizes = np.diff(groups.starts)
    owner = np.arange(len(sizes)).repeat(sizes)
    rows = groups.rows[np.lexsort((groups.rows, owner))]
    positions = np.arange(len(owner)) - firsts[owner]
    weight = None if labels.weight is None else labels.weight[rows[firsts]]

    def score(margin: Floats) -> float:
        gains = groups.gains[rows[np.lexsort((-margin[0, rows], owner))]] * (positions < cutoff)
        best = groups.ideals
        if kind == "ndcg":
            gains = gains * groups.discounts[positions]
        elif kind == "map":
            found = np.cumsum(gains)
            gains = gains * (found - (found - gains)[firsts][owner]) / (positions + 1)
            best = np.minimum(best, cutoff)
        else:
            best = np.minimum(sizes, cutoff)
        # With nothing relevant, any order is the best.
        shares = np.divide(np.add.reduceat(gains, firsts), best, np.ones(len(best)), where=best > 0)
        return float(Labels(shares[None], weight, comm=labels.comm).mean(shares))

    return score


@kernel
def _count_pairs(
    groups: Ints, levels: Floats, counted: Floats, ranks: Ints, weight: Floats, seen: Floats
) -> tuple[float, float]:
    """Rows come by group, then by falling level. `seen` is a Fenwick tree over the ranks."""
    agreeing = n_pairs = n_seen = 0.0
    group_start = level_start = 0
    for i in range(len(ranks) + 1):
        is_new_group = i == len(ranks) or groups[i] != groups[group_start]
        if is_new_group or levels[i] != levels[level_start]:
            # A new group empties the tree, and a new level adds the one before to it.
            first = group_start if is_new_group else level_start
            stop = level_start if is_new_group else i
            for j in range(first, stop):
                at = ranks[j] + 1
                while at < len(seen):
                    seen[at] = 0.0 if is_new_group else seen[at] + weight[j]
                    at += at & -at
                n_seen = 0.0 if is_new_group else n_seen + weight[j]
            level_start = i
            if is_new_group:
                group_start = i
        if i < len(ranks):
            n_pairs += counted[i] * n_seen
            agreeing += counted[i] * n_seen
            for at in (ranks[i], ranks[i] + 1):  # a lower score is all wrong, and a tie half
                while at:
                    agreeing -= 0.5 * counted[i] * seen[at]
                    at -= at & -at
    return agreeing, n_pairs


def concordance_index(
    level: Floats, is_exact: Floats, score: Floats, weight: Floats | None, group: Ints | None
) -> float:
    """Among pairs in a group whose lower level is exact, the share in which it scores lower."""
    group = np.zeros(len(level), np.int64) if group is None else group
    order = np.lexsort((-level, group))
    ranks = np.unique(score, return_inverse=True)[1]
    mass = np.ones(len(level)) if weight is None else weight
    counted = is_exact * mass
    seen = np.zeros(len(level) + 1)
    agreeing, n_pairs = _count_pairs(
        group[order], level[order], counted[order], ranks[order], mass[order], seen
    )
    return agreeing / n_pairs if n_pairs else np.nan


Score = Callable[[Floats], float]  # from margins (outputs, rows)
Bind = Callable[[Labels, Any, float | None], Score]  # from the truth, the loss and the number
Formula = Callable[[Floats, Floats, Any, float | None], Floats]  # y, prediction, loss, number
_MIN_CHANCE = 1e-16
_MAX_SQUARED = 1e140


def is_multiclass(loss: Loss) -> bool:
    """Whether each row is in one of several classes."""
    return loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)


def on_all_rows(bind: Callable[..., Score]) -> Callable[..., Score]:
    """For a metric that is no mean: every shard gets all targets and margins."""

    def bind_all(labels: Labels, *others: Any) -> Score:
        score = bind(labels.gathered(), *others)
        return lambda margin: score(labels.comm.allgather_arrays(margin))

    return bind_all


def _targets(labels: Labels, loss: Loss) -> Floats:
    """One for each output."""
    if loss.link is Link.SOFTMAX or isinstance(loss, Hinge):
        return indicators(labels, loss.n_outputs)
    return labels.y.repeat(loss.n_levels, axis=0)


def _mean_of(formula: Formula) -> Bind:
    def bind(labels: Labels, loss: Loss, number: float | None) -> Score:
        y = _targets(labels, loss)
        return lambda m: float(labels.mean(formula(y, loss.predictions(m), loss, number)).mean())

    return bind


def _largest(values: Floats, labels: Labels) -> float:
    return float(labels.comm.allreduce_max(np.abs(values).max(initial=0)))


def _root_mean_square(transform: Callable[[Floats], Floats]) -> Bind:
    def bind(labels: Labels, loss: Loss, _: object) -> Score:
        y = transform(_targets(labels, loss))
        # This keeps the squares within float64's range.
        unit = _largest(y, labels) or 1.0

        def score(margin: Floats) -> float:
            errors = (transform(loss.predictions(margin)) - y) / unit
            return unit * math.sqrt(labels.mean(errors * errors).mean())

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
    return np.log(np.maximum(chance, _MIN_CHANCE))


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

    def bind(labels: Labels, loss: Loss, level: float | None) -> Score:
        own = loss.levels * loss.n_targets if isinstance(loss, Quantile) else [0.5]
        levels = np.array([level] if level else own)[:, None]
        unit = _unit_for_squares(_largest(labels.y, labels)) if power == 2 else 1.0

        def formula(y: Floats, predicted: Floats, *_: object) -> Floats:
            sizes = np.abs(y - predicted) / unit
            return np.where(y > predicted, levels, 1 - levels) * sizes**power

        return _mean_of(formula)(labels, loss, level)

    return bind


@_mean_of
def error(y: Floats, predicted: Floats, loss: Loss, threshold: float | None) -> Floats:
    """The share of wrong labels."""
    usual = 0.0 if isinstance(loss, Hinge) else 0.5
    return np.where(predicted > (usual if threshold is None else threshold), 1 - y, y)


def class_log_loss(labels: Labels, loss: Loss, _: object) -> Score:
    """For soft labels, or else for each row's own class."""
    if len(labels.y) > 1:
        return lambda m: -float(labels.mean(labels.y * _log(loss.predictions(m))).sum())
    own = labels.y[0].astype(np.intp), np.arange(len(labels))
    return lambda margin: -float(labels.mean(_log(loss.predictions(margin)[own])))


def area(under_curve: Callable[[Floats, Floats, Floats | None], float]) -> Bind:
    """Several classes each stand against the rest, and count by their share of the rows."""

    def bind(labels: Labels, loss: Loss, _: object) -> Score:
        y = _targets(labels, loss)
        shares = labels.mean(y) if is_multiclass(loss) else np.ones(len(y))

        def score(margin: Floats) -> float:
            outputs = zip(y, loss.predictions(margin), strict=True)
            areas = np.array([under_curve(*own, labels.weight) for own in outputs])
            has_area = np.isfinite(areas)  # a class that is absent has none
            if not shares[has_area].any():
                return np.nan
            return float(np.average(areas[has_area], weights=shares[has_area]))

        return score

    return on_all_rows(bind)


def top(kind: str, usual_cutoff: int) -> Bind:
    """The "ndcg", "map" or "pre" of each group's first rows."""

    def bind(labels: Labels, loss: Loss, cutoff: float | None) -> Score:
        if kind == "ndcg":
            check_relevance(labels, loss)
        return ranking_scorer(labels, kind, int(cutoff or usual_cutoff))

    return bind


@on_all_rows
def pair_accuracy(labels: Labels, loss: Loss, _: object) -> Score:
    """The share of the pairs within a group that are in the right order."""
    weight = None if labels.weight is None else np.sqrt(labels.weight)
    is_exact = np.ones(len(labels))
    return lambda m: concordance_index(labels.y[0], is_exact, m[0], weight, labels.group)


def cox_log_loss(labels: Labels, loss: Loss, _: object) -> Score:
    """Minus the log partial likelihood."""
    return RiskSets(labels).loss


def failure_log_loss(labels: Labels, loss: FailureTime, _: object) -> Score:
    """Minus the log likelihood of the times or intervals."""
    return lambda margin: loss.mean_loss(labels, margin)


def within_bounds(labels: Labels, loss: Loss, _: object) -> Score:
    """The share of predicted times that lie within their row's interval."""
    return lambda m: float(
        labels.mean((labels.y[0] <= np.exp(m[0])) & (np.exp(m[0]) <= labels.y[1]))
    )


def concordance(labels: Labels, loss: Loss, _: object) -> Score:
    """Harrell's index. A time censored at t outlasts an event at t."""
    is_exact = labels.y[0] == labels.y[1]
    sign = -1.0 if isinstance(loss, Cox) else 1.0  # a high hazard means a short time
    level = 2.0 * np.unique(labels.y[0], return_inverse=True)[1] + ~is_exact
    return lambda m: concordance_index(level, is_exact * 1.0, sign * m[0], labels.weight, None)


def density_log_loss(labels: Labels, loss: Likelihood, _: object) -> Score:
    """Minus the log likelihood."""
    return lambda margin: -float(labels.mean(loss.log_density(labels.y[0], margin)))


def rescaled_log_loss(labels: Labels, loss: Likelihood, _: object) -> Score:
    """The same, once the spread is corrected by the constant that suits these rows best."""
    rescale = Rescaler(loss, labels)
    score = density_log_loss(labels, loss, None)
    return lambda margin: score(margin + rescale(margin)[:, None])


def crps(labels: Labels, loss: Likelihood, _: object) -> Score:
    """The continuous ranked probability score."""
    return lambda margin: float(labels.mean(loss.crps(labels.y[0], margin)))


def loss_change(labels: Labels, loss: UserLoss, _: object) -> Score:
    """A user's function gives no loss, so integrate its gradient along the margins' path."""
    before: tuple[Floats, Floats] | None = None
    change = 0.0

    def score(margin: Floats) -> float:
        nonlocal before, change
        grad = loss.evaluate(labels, margin)[0]
        if before is not None:
            change += float(labels.mean(0.5 * (grad + before[1]) * (margin - before[0])).sum())
        before = margin.copy(), grad
        return change

    return score
