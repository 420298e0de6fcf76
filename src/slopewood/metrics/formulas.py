"""The formulas of the evaluation metrics.

A metric is first *bound* to some rows' labels, a loss and the number after the @ in its name, if
any. That returns a function of the margins, so work that does not depend on them is done once for
all rounds. On a cluster, binding and scoring are both collectives.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import gammaln

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.jit import kernel
from slopewood._runtime.parallel import SERIAL_QUEUE, TaskQueue, parallel
from slopewood._runtime.sorting import sort_by
from slopewood.errors import DataError
from slopewood.losses.base import Labels, Loss, exp
from slopewood.losses.classification import Hinge, one_hot_targets
from slopewood.losses.custom import UserLoss
from slopewood.losses.likelihood import Likelihood, Rescaler
from slopewood.losses.ranking import check_relevance, list_groups
from slopewood.losses.regression import Huber, Quantile, Tweedie
from slopewood.losses.survival import Cox, FailureTime, RiskSets
from slopewood.metrics.curves import BindArea, lorenz_area
from slopewood.model.model import Link

Score = Callable[[Floats], float]  # of margins shaped (outputs, rows)
Bind = Callable[[Labels, Any, float | None], Score]  # takes the labels, the loss and the number
# Takes the targets, the predictions, the loss and the number, and returns each row's score.
_Formula = Callable[[Floats, Floats, Any, float | None], Floats]

_MIN_PROBABILITY = 1e-16
_MAX_LOG_LOSS = -math.log(_MIN_PROBABILITY)
_N_LOG_TERMS = 15  # each is at most a ninth of the last
_TASK_ROWS = 1024
_MAX_SQUARED = 1e140  # the largest value that is squared without scaling it down


def is_multiclass(loss: Loss) -> bool:
    """Whether each row is in one of several classes."""
    return loss.link is Link.SOFTMAX or (isinstance(loss, Hinge) and loss.is_exclusive)


def on_all_rows(bind: Callable[..., Score]) -> Callable[..., Score]:
    """Wrap a metric that is not a mean, so that each worker scores the rows of all workers."""

    def bind_all(labels: Labels, *others: Any) -> Score:
        score = bind(labels.allgather(), *others)
        return lambda margin: score(labels.comm.allgather_arrays(margin))

    return bind_all


def _queue_of(labels: Labels) -> TaskQueue:
    return SERIAL_QUEUE if labels.queue is None else labels.queue


def _targets_by_output(labels: Labels, loss: Loss) -> Floats:
    """The targets, shaped (outputs, rows) like the predictions."""
    if loss.link is Link.SOFTMAX or isinstance(loss, Hinge):
        return one_hot_targets(labels, loss.n_outputs)
    return labels.y.repeat(loss.n_levels, axis=0)


def _mean_of(formula: _Formula) -> Bind:
    def bind(labels: Labels, loss: Loss, number: float | None) -> Score:
        y = _targets_by_output(labels, loss)
        return lambda m: float(
            labels.allreduce_mean(formula(y, loss.predictions(m), loss, number)).mean()
        )

    return bind


def _allreduce_max_abs(values: Floats, labels: Labels) -> float:
    return float(labels.comm.allreduce_max(np.abs(values).max(initial=0)))


def _root_mean_square(transform: Callable[[Floats], Floats]) -> Bind:
    def bind(labels: Labels, loss: Loss, _: object) -> Score:
        y = transform(_targets_by_output(labels, loss))
        # This keeps the squares within float64's range.
        unit = _allreduce_max_abs(y, labels) or 1.0

        def score(margin: Floats) -> float:
            errors = (transform(loss.predictions(margin)) - y) / unit
            return unit * math.sqrt(labels.allreduce_mean(errors * errors).mean())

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


def deviance(fixed_power: float | None) -> Bind:
    """The mean Tweedie deviance. Unless its power is fixed, the name or else the loss gives it."""

    def bind(labels: Labels, loss: Loss, number: float | None) -> Score:
        power = fixed_power or number or (loss.power if isinstance(loss, Tweedie) else 1.5)
        is_valid = labels.y > 0 if power >= 2 else labels.y >= 0
        for target, row in np.argwhere(~is_valid)[:1]:
            raise DataError.of(
                "a deviance of power {:g} needs {y} to be {}, but row {row} is {}.",
                power,
                "above 0" if power >= 2 else "zero or more",
                labels.y[target, row],
                row=row,
            )

        def formula(y: Floats, mean: Floats, *_: object) -> Floats:
            # This is twice the excess over the loss of a perfect prediction.
            return 2 * (_tweedie(y, mean, loss, power) - _tweedie(y, y, loss, power))

        return _mean_of(formula)(labels, loss, number)

    return bind


def _clipped_log(p: Floats) -> Floats:
    return np.log(np.maximum(p, _MIN_PROBABILITY))


rmse = _root_mean_square(lambda y: y)
rmsle = _root_mean_square(lambda y: np.log1p(y.clip(-1 + 1e-6)))
mae = _mean_of(lambda y, predicted, *_: np.abs(y - predicted))
mape = _mean_of(lambda y, predicted, *_: np.abs(y - predicted) / np.abs(y).clip(2e-16))
poisson = _mean_of(lambda y, mean, loss, _: _tweedie(y, mean, loss, 1))
gamma = _mean_of(lambda y, mean, loss, _: _tweedie(y, mean, loss, 2))
tweedie = _mean_of(_tweedie)
hinge = _mean_of(lambda y, margin, *_: (1 - (2 * y - 1) * margin).clip(0))
multiclass_error = _mean_of(lambda y, p, *_: 1 - np.take_along_axis(y, p.argmax(0)[None], 0))


@parallel
def _log_losses(task: int, thread: int, y: Floats, margin: Floats, losses: Floats) -> None:
    rows = slice(task * _TASK_ROWS, (task + 1) * _TASK_ROWS)
    y, margin, losses = y[rows], margin[rows], losses[rows]
    for i in range(len(y)):
        # The series of log(1 + x) = 2 atanh(x / (2 + x)) vectorises, and a call of log would not.
        z = 1.0 / (1.0 + 2.0 * exp(abs(margin[i])))
        series = 0.0
        for term in range(_N_LOG_TERMS):
            series = series * (z * z) + 2.0 / (2 * (_N_LOG_TERMS - term) - 1)
        if_one = min(z * series + max(-margin[i], 0.0), _MAX_LOG_LOSS)
        if_zero = min(z * series + max(margin[i], 0.0), _MAX_LOG_LOSS)
        losses[i] = y[i] * if_one + (1.0 - y[i]) * if_zero


def log_loss(labels: Labels, loss: Loss, _: object) -> Score:
    """The cross-entropy of binary or soft labels."""
    y, queue = _targets_by_output(labels, loss), _queue_of(labels)
    if loss.link is not Link.LOGIT:  # the margins are probabilities already
        return lambda p: (
            -float(
                labels.allreduce_mean((1 - y) * _clipped_log(1 - p) + y * _clipped_log(p)).mean()
            )
        )

    def score(margin: Floats) -> float:
        losses, flat = np.empty(y.shape), np.require(margin, np.float64, ["C", "W"]).ravel()
        _log_losses(queue, -(-y.size // _TASK_ROWS), y.ravel(), flat, losses.ravel())
        return float(labels.allreduce_mean(losses).sum()) / len(y)

    return score


def _unit_for_squares(size: float) -> float:
    """A unit in which `size` can be squared without overflow or underflow; usually 1.

    Early stopping would see no change in a score that is infinite or zero.
    """
    return size / min(max(size, 1 / _MAX_SQUARED), _MAX_SQUARED) if size else 1.0


@_mean_of
def pseudo_huber(y: Floats, predicted: Floats, loss: Loss, delta: float | None) -> Floats:
    """The pseudo-Huber error, with the loss's delta unless the metric's name gives one."""
    default = loss.deltas if isinstance(loss, Huber) else [1.0]
    deltas = np.array([delta] if delta else default, float)[:, None]
    sizes = deltas / _unit_for_squares(deltas.max())
    return sizes**2 * (np.hypot(1, (y - predicted) / deltas) - 1)


def asymmetric_error(power: int) -> Bind:
    """The quantile loss, or with a power of 2 the expectile loss."""

    def bind(labels: Labels, loss: Loss, level: float | None) -> Score:
        default = loss.levels * loss.n_targets if isinstance(loss, Quantile) else [0.5]
        levels = np.array([level] if level else default)[:, None]
        unit = _unit_for_squares(_allreduce_max_abs(labels.y, labels)) if power == 2 else 1.0

        def formula(y: Floats, predicted: Floats, *_: object) -> Floats:
            sizes = np.abs(y - predicted) / unit
            return np.where(y > predicted, levels, 1 - levels) * sizes**power

        return _mean_of(formula)(labels, loss, level)

    return bind


@_mean_of
def error(y: Floats, predicted: Floats, loss: Loss, threshold: float | None) -> Floats:
    """The share of wrong labels."""
    default = 0.0 if isinstance(loss, Hinge) else 0.5
    return np.where(predicted > (default if threshold is None else threshold), 1 - y, y)


def multiclass_log_loss(labels: Labels, loss: Loss, _: object) -> Score:
    """The cross-entropy with soft labels or with class indices."""
    if len(labels.y) > 1:
        return lambda m: (
            -float(labels.allreduce_mean(labels.y * _clipped_log(loss.predictions(m))).sum())
        )
    true_class = labels.y[0].astype(np.intp), np.arange(len(labels))
    return lambda margin: (
        -float(labels.allreduce_mean(_clipped_log(loss.predictions(margin)[true_class])))
    )


@on_all_rows
def gini(labels: Labels, loss: Loss, _: object) -> Score:
    """The normalised Gini coefficient: 1 for the best order of the rows, and 0 for a random one.

    With an exposure, the rows are ranked by their rates, or the exposure itself would earn credit.
    """
    weight = np.ones(len(labels)) if labels.weight is None else labels.weight
    exposure = np.ones(len(labels)) if labels.exposure is None else labels.exposure
    weight, exposure = weight * exposure, np.where(exposure > 0, exposure, 1.0)
    rates = _targets_by_output(labels, loss) / exposure
    best = np.array([lorenz_area(y, y, weight) if np.ptp(y) else np.nan for y in rates])

    def score(margin: Floats) -> float:
        predicted = loss.predictions(margin)
        if labels.exposure is not None:  # rounding keeps equal rates tied after the division
            predicted = (predicted / exposure).astype(np.float32)
        areas = [lorenz_area(y, p, weight) for y, p in zip(rates, predicted, strict=True)]
        return float(np.mean(areas / best))

    return score


def auc(bind_area: BindArea) -> Bind:
    """An area under a curve. Several classes are one-vs-rest, weighted by their frequency."""

    def bind(labels: Labels, loss: Loss, _: object) -> Score:
        y = _targets_by_output(labels, loss)
        shares = labels.allreduce_mean(y) if is_multiclass(loss) else np.ones(len(y))
        by_output = [bind_area(targets, labels.weight, _queue_of(labels)) for targets in y]
        if len(y) == 1 and loss.link is Link.LOGIT:  # the link keeps the rows' order
            # Adding 1024 rounds away the last bits, so that equal leaves tie on a cluster too.
            return lambda margin: by_output[0](margin[0] + 1024.0)

        def score(margin: Floats) -> float:
            outputs = zip(by_output, loss.predictions(margin), strict=True)
            areas = np.array([area(predicted) for area, predicted in outputs])
            has_area = np.isfinite(areas)  # false for a class that does not occur
            if not shares[has_area].any():
                return np.nan
            return float(np.average(areas[has_area], weights=shares[has_area]))

        return score

    return on_all_rows(bind)


@kernel
def _sort_groups(keys: Floats, order: Ints, starts: Ints) -> None:
    for group in range(len(starts) - 1):
        sort_by(keys, order[starts[group] : starts[group + 1]])


def _bind_ranking(labels: Labels, kind: str, cutoff: int) -> Callable[[Floats], float]:
    """The mean NDCG ("ndcg"), average precision ("map") or precision ("pre") at `cutoff`."""
    groups = list_groups(labels, "ndcg" if kind == "ndcg" else "map", cutoff)
    orders = [groups.rows.astype(np.int64)]
    # Only the top rows of each group count, and these arrays describe those.
    sizes = np.diff(groups.starts).clip(max=min(cutoff, len(groups.rows)))
    starts, group_of = sizes.cumsum() - sizes, np.arange(len(sizes)).repeat(sizes)
    positions = np.arange(len(group_of)) - starts[group_of]
    top = groups.starts[group_of] + positions
    first_rows = np.minimum.reduceat(groups.rows, groups.starts[:-1])
    weight = None if labels.weight is None else labels.weight[first_rows]

    def score(margin: Floats) -> float:
        order = orders[0].copy()  # the last round's is nearly right, and so is quick to sort
        _sort_groups(np.negative(margin[0], dtype=np.float64), order, groups.starts)
        orders[0] = order
        gains = groups.gains[order[top]]
        best = groups.ideal_scores
        if kind == "ndcg":
            gains = gains * groups.discounts[positions]
        elif kind == "map":
            n_found = np.cumsum(gains)
            gains = gains * (n_found - (n_found - gains)[starts][group_of]) / (positions + 1)
            best = np.minimum(best, cutoff)
        else:
            best = sizes
        # A group with nothing relevant scores 1, because any order is the best.
        scores = np.divide(np.add.reduceat(gains, starts), best, np.ones(len(best)), where=best > 0)
        return float(Labels(scores[None], weight, comm=labels.comm).allreduce_mean(scores))

    return score


def ranking(kind: str, default_cutoff: int) -> Bind:
    """NDCG ("ndcg"), MAP ("map") or precision ("pre") over the top rows of each group."""

    def bind(labels: Labels, loss: Loss, cutoff: float | None) -> Score:
        if kind == "ndcg":
            check_relevance(labels, loss)
        return _bind_ranking(labels, kind, int(cutoff or default_cutoff))

    return bind


@kernel
def _count_pairs(
    groups: Ints, levels: Floats, exact_weight: Floats, ranks: Ints, weight: Floats, seen: Floats
) -> tuple[float, float]:
    """The weight of the concordant pairs, and that of all comparable pairs.

    The rows are sorted by group and then by descending level. `seen` is a Fenwick tree over the
    ranks of the scores, which holds the weight of the group's rows at higher levels.
    """
    n_concordant = n_pairs = n_seen = 0.0
    group_start = level_start = 0
    for i in range(len(ranks) + 1):
        is_new_group = i == len(ranks) or groups[i] != groups[group_start]
        if is_new_group or levels[i] != levels[level_start]:
            # A new group empties the tree, and a new level adds the previous level's rows to it.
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
            n_pairs += exact_weight[i] * n_seen
            n_concordant += exact_weight[i] * n_seen
            # Both sums include lower scores, which count as discordant. Only one includes ties.
            for at in (ranks[i], ranks[i] + 1):
                while at:
                    n_concordant -= 0.5 * exact_weight[i] * seen[at]
                    at -= at & -at
    return n_concordant, n_pairs


def _concordance_index(
    level: Floats, is_exact: Floats, score: Floats, weight: Floats | None, group: Ints | None
) -> float:
    """The share of comparable pairs in which the row of the lower level has the lower score.

    A pair is comparable if both rows are in one group and the lower level is exact.
    """
    group = np.zeros(len(level), np.int64) if group is None else group
    order = np.lexsort((-level, group))
    ranks = np.unique(score, return_inverse=True)[1]
    row_weight = np.ones(len(level)) if weight is None else weight
    exact_weight = is_exact * row_weight
    seen = np.zeros(len(level) + 1)
    n_concordant, n_pairs = _count_pairs(
        group[order], level[order], exact_weight[order], ranks[order], row_weight[order], seen
    )
    return n_concordant / n_pairs if n_pairs else np.nan


@on_all_rows
def pair_accuracy(labels: Labels, loss: Loss, _: object) -> Score:
    """The share of the pairs within a group that are in the right order."""
    weight = None if labels.weight is None else np.sqrt(labels.weight)
    is_exact = np.ones(len(labels))
    return lambda m: _concordance_index(labels.y[0], is_exact, m[0], weight, labels.group)


def cox_log_loss(labels: Labels, loss: Loss, _: object) -> Score:
    """The negative log partial likelihood."""
    return RiskSets(labels).loss


def aft_log_loss(labels: Labels, loss: FailureTime, _: object) -> Score:
    """The negative log likelihood of the times or intervals."""
    return lambda margin: loss.mean_loss(labels, margin)


def interval_accuracy(labels: Labels, loss: Loss, _: object) -> Score:
    """The share of predicted times that lie within their row's interval."""
    return lambda m: float(
        labels.allreduce_mean((labels.y[0] <= np.exp(m[0])) & (np.exp(m[0]) <= labels.y[1]))
    )


def concordance(labels: Labels, loss: Loss, _: object) -> Score:
    """Harrell's index. A time censored at t outlasts an event at t."""
    is_exact = labels.y[0] == labels.y[1]
    sign = -1.0 if isinstance(loss, Cox) else 1.0  # a high hazard means a short time
    level = 2.0 * np.unique(labels.y[0], return_inverse=True)[1] + ~is_exact
    return lambda m: _concordance_index(level, is_exact * 1.0, sign * m[0], labels.weight, None)


def density_log_loss(labels: Labels, loss: Likelihood, _: object) -> Score:
    """The negative log likelihood."""
    return lambda margin: -float(labels.allreduce_mean(loss.log_density(labels.y[0], margin)))


def rescaled_log_loss(labels: Labels, loss: Likelihood, _: object) -> Score:
    """The negative log likelihood, after the best constant correction of the scale."""
    rescale = Rescaler(loss, labels)
    score = density_log_loss(labels, loss, None)
    return lambda margin: score(margin + rescale(margin)[:, None])


def crps(labels: Labels, loss: Likelihood, _: object) -> Score:
    """The continuous ranked probability score."""
    return lambda margin: float(labels.allreduce_mean(loss.crps(labels.y[0], margin)))


def loss_change(labels: Labels, loss: UserLoss, _: object) -> Score:
    """The change in a custom loss since the first call. This scorer is stateful.

    A custom loss gives only derivatives, so its gradient is integrated along the margins' path.
    """
    previous: tuple[Floats, Floats] | None = None
    change = 0.0

    def score(margin: Floats) -> float:
        nonlocal previous, change
        grad = loss.evaluate(labels, margin)[0]
        if previous is not None:
            change += float(
                labels.allreduce_mean(0.5 * (grad + previous[1]) * (margin - previous[0])).sum()
            )
        previous = margin.copy(), grad
        return change

    return score
