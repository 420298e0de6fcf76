"""Losses for ordering each group's rows: LambdaMART (Burges, 2010) and XE-NDCG (Bruch, 2021)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from slopewood._runtime.arrays import Floats, Ints, active_rows
from slopewood._runtime.jit import inline_jit, internal_jit
from slopewood._runtime.parallel import N_MEMBERS, TaskQueue, parallel
from slopewood._runtime.rng import uniform
from slopewood._runtime.simd import load, splat, store, total, vector, where
from slopewood._runtime.sorting import sort_by
from slopewood.config.parameters import RANKING_LOSSES
from slopewood.errors import DataError
from slopewood.losses.base import SMALLEST_HESS, GradientFunction, Labels, Loss, exp

_PAIRWISE, _NDCG, _MAP = range(3)
_MAX_RELEVANCE = 31
_TASK_GROUPS = 16
_WIDTH = 8
_SCORE, _ODDS, _GAIN, _UPPER, _LOWER, _GRAD, _HESS = range(7)


class Groups(NamedTuple):
    """The rows of positive weight, group by group."""

    rows: Ints
    starts: Ints
    gains: Floats  # by row
    ideals: Floats  # by group: what the best order would score
    discounts: Floats  # by position


def list_groups(labels: Labels, kind: str, cutoff: int) -> Groups:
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
        return Groups(rows, starts, gains, np.ones(len(sizes)), discounts)
    gains = (y > 0).astype(np.float64) if kind == "map" else 2.0**y - 1
    worth = 1.0 if kind == "map" else discounts[positions] * (positions < cutoff)
    return Groups(rows, starts, gains, np.add.reduceat(gains[rows] * worth, starts[:-1]), discounts)


@internal_jit
def _lay_out(groups: Groups, rows: Ints, margin: Floats, kind: int, lines: Floats) -> None:
    """Swapping places i < j changes the metric by their gains' gap times upper[i] - lower[j]."""
    n_relevant = reciprocals = 0.0
    for i in range(len(rows) + _WIDTH):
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
        lines[_SCORE, i] = margin[row]
        lines[_ODDS, i] = exp(margin[row] - margin[rows[0]])
        lines[_GAIN, i], lines[_UPPER, i], lines[_LOWER, i] = gain, upper, lower
        lines[_GRAD, i] = lines[_HESS, i] = 0.0


@internal_jit
def _add_pairs(lines: Floats, size: int, cutoff: int, max_gap: float, ideal: float) -> float:
    """Pair each of the first rows with all below it; return the sum of the pulls."""
    pulls = splat(0.0, _WIDTH)
    places = vector((0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0))
    floor = 1.0 if lines[_SCORE, 0] == lines[_SCORE, size - 1] else 0.01
    for i in range(min(size - 1, cutoff)):
        grad = hess = splat(0.0, _WIDTH)
        for j in range(i + 1, size, _WIDTH):
            gap = lines[_GAIN, i] - load(lines[_GAIN], j, _WIDTH)
            change = min(max(gap, 0.0 - gap), max_gap)
            change *= lines[_UPPER, i] - load(lines[_LOWER], j, _WIDTH)
            change /= ideal * (lines[_SCORE, i] - load(lines[_SCORE], j, _WIDTH) + floor)
            change = where(places < size - j, change, 0.0)
            odds = load(lines[_ODDS], j, _WIDTH)
            upset = odds / (odds + lines[_ODDS, i])
            pull = where(gap > 0.0, upset, upset - 1.0) * change
            bend = 2.0 * change * max(upset * (1.0 - upset), SMALLEST_HESS)
            store(lines[_GRAD], j, load(lines[_GRAD], j, _WIDTH) + pull)
            store(lines[_HESS], j, load(lines[_HESS], j, _WIDTH) + bend)
            grad = grad - pull
            hess = hess + bend
            pulls = pulls + max(pull, 0.0 - pull)
        lines[_GRAD, i] += total(grad)
        lines[_HESS, i] += total(hess)
    return 2 * total(pulls)


@parallel
def _lambdas(
    task: int,
    member: int,
    groups: Groups,
    kind: int,
    cutoff: int,
    margin: Floats,
    keys: Floats,
    pairs: Floats,
    scratch: Floats,
) -> None:
    lines = scratch[member]
    max_gap = 1.0 if kind == _PAIRWISE else np.inf
    for group in range(task * _TASK_GROUPS, min((task + 1) * _TASK_GROUPS, len(groups.ideals))):
        rows = groups.rows[groups.starts[group] : groups.starts[group + 1]]
        sort_by(keys, rows)
        _lay_out(groups, rows, margin, kind, lines)
        pulls = _add_pairs(lines, len(rows), cutoff, max_gap, groups.ideals[group] or 1.0)
        scale = math.log2(1 + pulls) / pulls if pulls > 0 else 0.0
        for i in range(len(rows)):
            pairs[2 * rows[i]] = scale * lines[_GRAD, i]
            pairs[2 * rows[i] + 1] = scale * lines[_HESS, i]


@inline_jit
def _rest(chance: float) -> float:
    return max(1.0 - chance, 1e-15)


@parallel
def _cross_entropy(
    task: int, member: int, groups: Groups, key: int, margin: Floats, pairs: Floats, scratch: Floats
) -> None:
    chances, terms = scratch[member, 0], scratch[member, 1]
    for group in range(task * _TASK_GROUPS, min((task + 1) * _TASK_GROUPS, len(groups.ideals))):
        rows = groups.rows[groups.starts[group] : groups.starts[group + 1]]
        top = -np.inf
        odds = 0.0
        worth = 0.0
        for row in rows:
            top = max(top, margin[row])
        for i in range(len(rows)):
            chances[i] = exp(margin[rows[i]] - top)
            terms[i] = groups.gains[rows[i]] + 1 - uniform(key, rows[i])
            odds, worth = odds + chances[i], worth + terms[i]
        for i in range(len(rows)):
            chances[i] /= odds
            pairs[2 * rows[i]] = terms[i] = chances[i] - terms[i] / worth
            pairs[2 * rows[i] + 1] = chances[i] * (1 - chances[i])
        for _ in range(2):  # two more terms of the inverse Hessian's Neumann series
            whole = 0.0
            for i in range(len(rows)):
                terms[i] /= _rest(chances[i])
                whole += terms[i]
            for i in range(len(rows)):
                terms[i] = chances[i] * (whole - terms[i])
                pairs[2 * rows[i]] += terms[i]


def check_relevance(labels: Labels, loss: Loss) -> None:
    """Refuse relevance that cannot be an exponent."""
    holds = (labels.y >= 0) & (labels.y <= _MAX_RELEVANCE)
    loss.require(holds, labels, f"from 0 to {_MAX_RELEVANCE} for NDCG")


@dataclass(frozen=True)
class Ranking(Loss):
    """One of `RANKING_LOSSES`. Pairs need a member among a group's first `cutoff` rows."""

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
            raise DataError(
                "a ranker needs group, which gives each row's query; an eval_set needs eval_group."
            )
        if self.kind == "map":
            self.require((labels.y == 0) | (labels.y == 1), labels, "0 or 1")
        elif self.kind != "pairwise":
            check_relevance(labels, self)
        if labels.weight is not None:
            heaviest = np.zeros(labels.group.max(initial=0) + 1)
            np.maximum.at(heaviest, labels.group, labels.weight)
            if (differs := (labels.weight > 0) & (labels.weight < heaviest[labels.group])).any():
                raise DataError(
                    "a ranker's sample_weight must be the same, or 0, throughout a group, but row "
                    f"{differs.argmax()} differs."
                )

    def gradient_function(self, queue: TaskQueue, labels: Labels) -> GradientFunction:
        groups = list_groups(labels, self.kind, self.cutoff)
        n_tasks = -(-len(groups.ideals) // _TASK_GROUPS)
        kind = RANKING_LOSSES.index(self.kind)
        scratch = np.zeros((queue[N_MEMBERS], _HESS + 1, len(groups.discounts) + _WIDTH))

        def fill(key: int, margin: Floats, pairs: Floats) -> None:
            if self.kind == "xe_ndcg":
                _cross_entropy(queue, n_tasks, groups, key, margin[0], pairs[0], scratch)
            else:
                scores = margin[0], -margin[0]
                _lambdas(queue, n_tasks, groups, kind, self.cutoff, *scores, pairs[0], scratch)

        return fill
