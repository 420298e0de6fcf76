"""Winsorising outliers and heavy tails in the target, so that a few rows do not decide the fit."""

from dataclasses import dataclass, replace

import numpy as np

from slopewood._runtime.arrays import Floats
from slopewood.automl.pilot import pilot_margins, take_sample
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext
from slopewood.losses.base import Labels, Loss
from slopewood.losses.likelihood import Likelihood
from slopewood.losses.regression import Squared, Tweedie, allreduce_quantile
from slopewood.model.ensemble import Ensemble

_MAX_OUTLIERS = 3  # on each side; more extreme rows than this are part of the distribution
_TAIL_ROWS, _MIN_TAIL_ROWS = 50, 5
_MAX_P_VALUE = 1e-4
_MIN_GAP = 3.0  # in a short tail, even a modest gap is improbable
# A tail is heavy if this share of the rows holds over half of the variance. For a normal
# distribution it holds 4%, and for a log-normal one of sigma 1 about 45%.
_EXTREME_SHARE = 0.01
_CLIPPED_SHARE = 0.03
_MAX_EXPLAINED = 0.5  # if the tail's rows are predicted this far toward it, it is signal
_MIN_Z_SCORE = 2.5


def _outlier_limit(values: Floats, train: Dataset) -> float:
    """The largest value that belongs with the others, if a few lie far beyond it; else infinity.

    Hill's estimator measures how fast the upper tail thins out, from its highest values. A gap is
    improbable if even a power law that thins out as slowly would almost never leave it.
    """
    labels, rows, n_copies = (
        train.labels,
        train.collective_splitter().rows,
        train.collective_splitter().n_copies,
    )
    median, comm = allreduce_quantile(values, labels, 0.5), labels.comm
    repeats = 1 if n_copies is None else int(comm.allreduce_max(n_copies[rows].max(initial=1)))
    n_wanted = (_MAX_OUTLIERS + _TAIL_ROWS) * repeats
    above = rows[values[rows] > median]
    highest = above[np.argsort(values[above])[-n_wanted:]]
    shares = np.ones(len(highest)) if n_copies is None else 1 / n_copies[highest]
    tail, shares = comm.allgather_arrays(np.stack([values[highest], shares]))
    order = np.argsort(-tail, kind="stable")[: min(n_wanted, comm.allreduce_sum(len(above)) // 2)]
    # Each distinct row counts once.
    tail = tail[order][np.diff((shares[order].cumsum() + 1e-6) // 1, prepend=0) > 0]
    logs = np.log(tail[: _MAX_OUTLIERS + _TAIL_ROWS] - median)
    for n_outliers in range(min(_MAX_OUTLIERS, len(logs) - _MIN_TAIL_ROWS - 1), 0, -1):
        gap, excess = logs[n_outliers - 1] - logs[n_outliers], logs[n_outliers:-1] - logs[-1]
        p_value = (1 + n_outliers * gap / max(excess.sum(), 1e-9)) ** -len(excess)
        if gap > np.log(_MIN_GAP) and p_value < _MAX_P_VALUE:
            return float(tail[n_outliers])
    return np.inf


def clip_outliers(train: Dataset, loss: Loss) -> tuple[Dataset, int]:
    """Move isolated targets, such as typing errors, to the nearest other one, and count them."""
    if not isinstance(loss, Squared | Tweedie | Likelihood):
        return train, 0
    y = train.labels.y.copy()
    for target, rates in zip(y, loss.encoding_targets(train.labels, train.offset)[0], strict=False):
        for sign in 1, -1:
            if (limit := _outlier_limit(sign * target, train)) < np.inf:
                is_outlier = sign * target > limit
                if train.offset is not None:  # a large exposure explains a large target
                    is_outlier &= sign * rates > allreduce_quantile(
                        sign * rates, train.labels, 0.99
                    )
                target[is_outlier] = sign * limit
    n_clipped = train.labels.comm.allreduce_sum(
        int((y != train.labels.y).any(axis=0)[train.collective_splitter().rows].sum())
    )
    return replace(train, labels=replace(train.labels, y=y)) if n_clipped else train, n_clipped


@dataclass(frozen=True)
class HeavyTail:
    """A training set whose target is winsorised, and what gives its model the true mean again."""

    train: Dataset
    shift: float  # the mean of what clipping removed
    factor: float  # for the trees, as the tail may grow with the prediction

    def restored(self, ensemble: Ensemble) -> Ensemble:
        """A model of the winsorised target, as one of the real target."""
        return replace(ensemble.scaled(self.factor), baseline=ensemble.baseline + self.shift)


def _tail_limits(values: Floats, labels: Labels) -> tuple[float, float] | None:
    """The range to clip to, if the few rows beyond one end of it hold most of the variance."""
    deviations = (values - labels.allreduce_mean(values)) * (
        True if labels.weight is None else labels.weight > 0
    )
    squares = (
        deviations / (labels.comm.allreduce_max(np.abs(deviations).max(initial=0)) or 1.0)
    ) ** 2
    for sign in 1, -1:
        is_extreme = sign * values > allreduce_quantile(sign * values, labels, 1 - _EXTREME_SHARE)
        is_heavy = labels.allreduce_mean(squares * is_extreme) > labels.allreduce_mean(squares) / 2
        limit = allreduce_quantile(sign * values, labels, 1 - _CLIPPED_SHARE)
        if is_heavy and labels.allreduce_mean(
            sign * values < limit
        ):  # or the rest would be a constant
            return (-np.inf, limit) if sign > 0 else (-limit, np.inf)
    return None


def _winsorised(train: Dataset, limits: tuple[float, float]) -> tuple[Dataset, Floats]:
    """The dataset with its target clipped, and what that takes from each row."""
    values = train.labels.y[0] - (0.0 if train.offset is None else train.offset)
    excess = values - values.clip(*limits)
    return replace(train, labels=replace(train.labels, y=train.labels.y - excess)), excess


def find_heavy_tail(context: FitContext, train: Dataset) -> HeavyTail | None:
    """With squared error, a heavy tail of the target that the features do not explain.

    Its few largest rows would decide every split and every held-out score.
    """
    if context.loss != Squared() or train.start_margin is not None:
        return None
    if not (
        limits := _tail_limits(
            context.loss.encoding_targets(train.labels, train.offset)[0][0], train.labels
        )
    ):
        return None
    sample, excess = _winsorised(take_sample(train, context.seed), limits)
    if not (excess.any() and (folds := sample.collective_splitter().folds(5, 0.2, context.seed))):
        return None
    rows = np.concatenate([fold.test for fold in folds])
    offset = 0.0 if sample.offset is None else sample.offset
    predicted = (pilot_margins(context, sample, folds)[0] - offset)[rows]
    weight = np.ones(len(rows)) if sample.labels.weight is None else sample.labels.weight[rows]
    centre, excess = np.average(predicted, weights=weight), np.abs(excess[rows]) * weight
    # In units of the distance to the limit, so that a row predicted at the limit has 1.
    reach = min(limits, key=abs) - centre
    predicted = (predicted - centre) / reach
    if not excess.any() or np.average(predicted, weights=excess) > _MAX_EXPLAINED:
        return None
    # The slope of the excess on the prediction. Square roots keep the largest row from deciding.
    is_extreme = excess >= np.quantile(excess, 1 - _EXTREME_SHARE)
    tamed = np.sqrt(excess / excess.max()) * is_extreme
    variance = np.average(predicted**2, weights=weight)
    lift, n_effective = np.average(predicted, weights=tamed), tamed.sum() ** 2 / (tamed**2).sum()
    is_evident = lift > _MIN_Z_SCORE * np.sqrt(variance / n_effective)
    winsorised, excess = _winsorised(train, limits)
    shift = float(train.labels.allreduce_mean(excess))
    return HeavyTail(winsorised, shift, 1 + shift / reach * lift / variance if is_evident else 1.0)
