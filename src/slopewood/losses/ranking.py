"""Learning-to-rank losses: LambdaMART (Burges, 2010) and XE-NDCG (Bruch, 2021)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, active_rows
from slopewood._runtime.jit import inline_jit, internal_jit
from slopewood._runtime.parallel import N_THREADS, TaskQueue, parallel
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import load, splat, store, total, vector, where
from slopewood._runtime.sorting import sort_by
from slopewood.config.parameters import RANKING_LOSSES
from slopewood.errors import DataError
from slopewood.losses.base import MIN_HESSIAN, GradientFunction, Labels, Loss, exp

_PAIRWISE, _NDCG, _MAP = range(3)
_MAX_RELEVANCE = 31  # the gain is 2**relevance - 1
_TASK_GROUPS = 16
_LANES = 8
# The rows of a thread's scratch array `items`, which has a column for each item of one group.
_SCORE, _ODDS, _GAIN, _UPPER, _LOWER, _GRAD, _HESS = range(7)


class QueryGroups(NamedTuple):
    """The rows of positive weight, sorted by group."""

    rows: Ints
    starts: Ints
    gains: Floats  # by row
    ideal_scores: Floats  # by group: the unnormalised metric of the best order
    discounts: Floats  # by position


def list_groups(labels: Labels, kind: str, cutoff: int) -> QueryGroups:
    """List each group's rows, the most relevant first."""
    assert labels.group is not None
    y = labels.y[0]
    rows = active_rows(len(y), labels.weight)
    rows = rows[np.lexsort((-y[rows], labels.group[rows]))]
    starts = np.append(np.flatnonzero(np.diff(labels.group[rows], prepend=-1)), len(rows))
    sizes = np.diff(starts)
    positions = np.arange(len(rows)) - starts[:-1].repeat(sizes)
    discounts = 1 / np.log2(np.arange(sizes.max(initial=1)) + 2.0)
    if kind == "pairwise":
        gains = np.unique(y, return_inverse=True)[1].astype(np.float64)
        return QueryGroups(rows, starts, gains, np.ones(len(sizes)), discounts)
    gains = (y > 0).astype(np.float64) if kind == "map" else 2.0**y - 1
    position_weights = 1.0 if kind == "map" else discounts[positions] * (positions < cutoff)
    return QueryGroups(
        rows, starts, gains, np.add.reduceat(gains[rows] * position_weights, starts[:-1]), discounts
    )


@internal_jit
def _fill_items(groups: QueryGroups, rows: Ints, margin: Floats, kind: int, items: Floats) -> None:
    """Copy one group, sorted by score, into `items`, and pad it to whole vectors.

    Swapping positions i < j changes the metric by their difference in gain, times
    upper[i] - lower[j].
    """
    n_relevant = reciprocals = 0.0
    for i in range(len(rows) + _LANES):
        row = rows[min(i, len(rows) - 1)]
        gain = groups.gains[row]
        upper = 1.0
        lower = 0.0
        if kind == _NDCG:
            upper = lower = groups.discounts[min(i, len(rows) - 1)]
        elif kind == _MAP:
            lower = (n_relevant + gain) / (i + 1) - reciprocals
            reciprocals += gain / (i + 1)
            upper = (n_relevant + 1) / (i + 1) - reciprocals
            n_relevant += gain
        items[_SCORE, i] = margin[row]
        items[_ODDS, i] = exp(margin[row] - margin[rows[0]])
        items[_GAIN, i], items[_UPPER, i], items[_LOWER, i] = gain, upper, lower
        items[_GRAD, i] = items[_HESS, i] = 0.0


@internal_jit
def _add_pairs(items: Floats, size: int, cutoff: int, max_gap: float, ideal: float) -> float:
    """Add the lambdas of all pairs with an item among the top `cutoff`.

    Returns the sum of the lambdas' absolute values, which normalises the group.
    """
    lambda_sum = splat(0.0, _LANES)
    lanes = vector((0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0))
    min_score_gap = 1.0 if items[_SCORE, 0] == items[_SCORE, size - 1] else 0.01
    for i in range(min(size - 1, cutoff)):
        grad = hess = splat(0.0, _LANES)
        for j in range(i + 1, size, _LANES):
            gap = items[_GAIN, i] - load(items[_GAIN], j, _LANES)
            change = min(max(gap, 0.0 - gap), max_gap)
            change *= items[_UPPER, i] - load(items[_LOWER], j, _LANES)
            change /= ideal * (items[_SCORE, i] - load(items[_SCORE], j, _LANES) + min_score_gap)
            change = where(lanes < size - j, change, 0.0)
            odds = load(items[_ODDS], j, _LANES)
            p_swap = odds / (odds + items[_ODDS, i])
            lambda_ = where(gap > 0.0, p_swap, p_swap - 1.0) * change
            curvature = 2.0 * change * max(p_swap * (1.0 - p_swap), MIN_HESSIAN)
            store(items[_GRAD], j, load(items[_GRAD], j, _LANES) + lambda_)
            store(items[_HESS], j, load(items[_HESS], j, _LANES) + curvature)
            grad = grad - lambda_
            hess = hess + curvature
            lambda_sum = lambda_sum + max(lambda_, 0.0 - lambda_)
        items[_GRAD, i] += total(grad)
        items[_HESS, i] += total(hess)
    return 2 * total(lambda_sum)


@parallel
def _lambdamart_gradients(
    task: int,
    thread_id: int,
    groups: QueryGroups,
    kind: int,
    cutoff: int,
    margin: Floats,
    sort_keys: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    items = scratch[thread_id]
    max_gap = 1.0 if kind == _PAIRWISE else np.inf
    for group in range(
        task * _TASK_GROUPS, min((task + 1) * _TASK_GROUPS, len(groups.ideal_scores))
    ):
        rows = groups.rows[groups.starts[group] : groups.starts[group + 1]]
        sort_by(sort_keys, rows)
        _fill_items(groups, rows, margin, kind, items)
        lambda_sum = _add_pairs(
            items, len(rows), cutoff, max_gap, groups.ideal_scores[group] or 1.0
        )
        scale = math.log2(1 + lambda_sum) / lambda_sum if lambda_sum > 0 else 0.0
        for i in range(len(rows)):
            pairs[2 * rows[i]] = scale * items[_GRAD, i]
            pairs[2 * rows[i] + 1] = scale * items[_HESS, i]


@inline_jit
def _complement(probability: float) -> float:
    return max(1.0 - probability, 1e-15)


@parallel
def _xe_ndcg_gradients(
    task: int,
    thread_id: int,
    groups: QueryGroups,
    key: int,
    margin: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    probabilities, terms = scratch[thread_id, 0], scratch[thread_id, 1]
    for group in range(
        task * _TASK_GROUPS, min((task + 1) * _TASK_GROUPS, len(groups.ideal_scores))
    ):
        rows = groups.rows[groups.starts[group] : groups.starts[group + 1]]
        max_margin = -np.inf
        odds_sum = 0.0
        gain_sum = 0.0
        for row in rows:
            max_margin = max(max_margin, margin[row])
        for i in range(len(rows)):
            probabilities[i] = exp(margin[rows[i]] - max_margin)
            terms[i] = groups.gains[rows[i]] + 1 - uniform(key, rows[i])
            odds_sum, gain_sum = odds_sum + probabilities[i], gain_sum + terms[i]
        for i in range(len(rows)):
            probabilities[i] /= odds_sum
            pairs[2 * rows[i]] = terms[i] = probabilities[i] - terms[i] / gain_sum
            pairs[2 * rows[i] + 1] = probabilities[i] * (1 - probabilities[i])
        for _ in range(2):  # two more terms of the inverse Hessian's Neumann series
            term_sum = 0.0
            for i in range(len(rows)):
                terms[i] /= _complement(probabilities[i])
                term_sum += terms[i]
            for i in range(len(rows)):
                terms[i] = probabilities[i] * (term_sum - terms[i])
                pairs[2 * rows[i]] += terms[i]


def check_relevance(labels: Labels, loss: Loss) -> None:
    """Refuse relevance grades that are negative, or too large for exponential gains."""
    holds = (labels.y >= 0) & (labels.y <= _MAX_RELEVANCE)
    loss.require(holds, labels, f"from 0 to {_MAX_RELEVANCE} for NDCG")


@dataclass(frozen=True)
class Ranking(Loss):
    """One of `RANKING_LOSSES`. `cutoff` is LambdaMART's truncation level."""

    kind: str = "ndcg"
    cutoff: int = 32

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.kind

    @property
    def metric(self) -> str:
        return {"map": "map", "pairwise": "pair-accuracy"}.get(self.kind, "ndcg")

    def check(self, labels: Labels) -> None:
        if labels.group is None:
            raise DataError.of(
                "a ranker needs {group}, which gives each row's query; an {eval_set} needs "
                "{eval_group}."
            )
        if self.kind == "map":
            self.require((labels.y == 0) | (labels.y == 1), labels, "0 or 1")
        elif self.kind != "pairwise":
            check_relevance(labels, self)
        if labels.weight is not None:
            heaviest = np.zeros(labels.group.max(initial=0) + 1)
            np.maximum.at(heaviest, labels.group, labels.weight)
            if (differs := (labels.weight > 0) & (labels.weight < heaviest[labels.group])).any():
                raise DataError.of(
                    "a ranker's {sample_weight} must be the same, or 0, throughout a group, but "
                    "row {row} differs.",
                    row=differs.argmax(),
                )

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        groups = list_groups(labels, self.kind, self.cutoff)
        n_tasks = -(-len(groups.ideal_scores) // _TASK_GROUPS)
        kind = RANKING_LOSSES.index(self.kind)
        scratch = np.zeros((queue[N_THREADS], _HESS + 1, len(groups.discounts) + _LANES))

        def fill(key: int, margin: Floats, pairs: Floats) -> None:
            if self.kind == "xe_ndcg":
                _xe_ndcg_gradients(queue, n_tasks, groups, key, margin[0], pairs[0], scratch)
            else:
                scores, sort_keys = margin[0], -margin[0]
                _lambdamart_gradients(
                    queue, n_tasks, groups, kind, self.cutoff, scores, sort_keys, pairs[0], scratch
                )

        return fill
