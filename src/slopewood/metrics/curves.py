"""Areas under the ROC, precision-recall and Lorenz curves, for one output."""

from collections.abc import Callable
from functools import partial

import numpy as np

from slopewood._runtime.arrays import Floats, Ints
from slopewood._runtime.jit import internal_jit, unsigned
from slopewood._runtime.parallel import TaskQueue, parallel
from slopewood._runtime.simd import local_ints

Area = Callable[[Floats], float]  # of the rows' scores
BindArea = Callable[[Floats, Floats | None, TaskQueue], Area]  # takes the targets and the weights

_TASK_ROWS, _BATCH_ROWS = 512, 64


@internal_jit
def _count_below(ordered: Floats, score: Floats, rows: Ints, with_ties: bool, counts: Ints) -> None:
    """Count the `ordered` values below each row's score, or up to it. The searches overlap."""
    size = len(ordered) + 1
    for i in range(len(rows)):
        counts[i] = 0
    while size > 1:
        half = size >> 1
        for i in range(len(rows)):
            found, value = ordered[unsigned(counts[i] + half - 1)], score[unsigned(rows[i])]
            counts[i] += half * (found <= value if with_ties else found < value)
        size -= half


@parallel
def _sum_pairs(
    task: int,
    thread: int,
    ordered: Floats,
    cumulative: Floats,
    score: Floats,
    rows: Ints,
    weight: Floats,
    sums: Floats,
) -> None:
    """Sum the weights of the pairs in which one of the `rows` outscores an `ordered` value.

    A tie counts half. `cumulative` holds the weight before each position in `ordered`.
    """
    below, up_to, total = local_ints(_BATCH_ROWS), local_ints(_BATCH_ROWS), 0.0
    for start in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, len(rows)), _BATCH_ROWS):
        batch, has_ties = rows[start : start + _BATCH_ROWS], False
        _count_below(ordered, score, batch, has_ties, below)
        for i in range(len(batch)):
            has_ties |= ordered[min(below[i], len(ordered) - 1)] == score[batch[i]]
        if has_ties:
            _count_below(ordered, score, batch, has_ties, up_to)
        for i in range(len(batch)):
            last = up_to[i] if has_ties else below[i]
            total += weight[start + i] * (cumulative[below[i]] + cumulative[last])
    sums[task] = total / 2


def roc_auc(y: Floats, weight: Floats | None, queue: TaskQueue) -> Area:
    """The area under the ROC curve; NaN unless both classes occur.

    Only the rarer class is sorted, and the other one's rows are looked up in it in parallel.
    """
    by_class = np.array([1 - y, y]) * (1.0 if weight is None else weight / (weight.max() or 1.0))
    rarer = int(np.count_nonzero(by_class, axis=1).argmin())
    sorted_rows, rows = np.flatnonzero(by_class[rarer]), np.flatnonzero(by_class[1 - rarer])
    if not len(sorted_rows):
        return lambda _: np.nan
    sorted_weight, row_weight = by_class[rarer, sorted_rows], by_class[1 - rarer, rows]
    cumulative, is_even = np.append(0.0, sorted_weight.cumsum()), not np.ptp(sorted_weight)
    n_pairs, sums = cumulative[-1] * row_weight.sum(), np.empty(-(-len(rows) // _TASK_ROWS))

    def area(score: Floats) -> float:
        score = np.require(score, np.float64, ["C", "W"])
        ordered = score.take(sorted_rows)
        if is_even:
            ordered.sort()
        else:
            order = ordered.argsort()
            ordered, cumulative[1:] = ordered.take(order), sorted_weight.take(order).cumsum()
        _sum_pairs(queue, len(sums), ordered, cumulative, score, rows, row_weight, sums)
        share = float(sums.sum() / n_pairs)
        return 1 - share if rarer else share

    return area


def _cumulative_counts(y: Floats, score: Floats, weight: Floats | None) -> tuple[Floats, Floats]:
    """The weight of true and false positives at each distinct threshold, from the highest."""
    order = np.argsort(-score)
    ends = np.append(np.flatnonzero(np.diff(score[order])), len(y) - 1)
    class_weights = np.array([y, 1 - y]) * (1.0 if weight is None else weight)
    true_pos, false_pos = np.pad(
        np.cumsum(class_weights[:, order], axis=1)[:, ends], ((0, 0), (1, 0))
    )
    return true_pos, false_pos


def _pr_area(y: Floats, weight: Floats | None, score: Floats) -> float:
    true_pos, false_pos = _cumulative_counts(y, score, weight)
    steps = np.flatnonzero(np.diff(true_pos) > 0)
    gained = np.diff(true_pos)[steps]
    predicted = (true_pos + false_pos)[steps]
    slope = np.diff(true_pos + false_pos)[steps] / gained
    # The integral of (true_pos + t) / (predicted + slope * t), for t from 0 to `gained`.
    growth = np.log1p(slope * gained / np.where(predicted > 0, predicted, np.inf))
    areas = (gained + (true_pos[steps] - predicted / slope) * growth) / slope
    return float(areas.sum() / true_pos[-1]) if true_pos[-1] else np.nan


def pr_auc(y: Floats, weight: Floats | None, _: TaskQueue) -> Area:
    """The area under the precision-recall curve, interpolating linearly within tied scores."""
    return partial(_pr_area, y, weight)


def lorenz_area(rates: Floats, score: Floats, weight: Floats) -> float:
    """The area between a Lorenz curve and its diagonal, times a factor that `rates` fixes."""
    found, others = _cumulative_counts(rates / (np.abs(rates).max() or 1.0), score, weight)
    return float(np.trapezoid(found, others) - found[-1] * others[-1] / 2)
