"""Metrics that depend only on the order of the scores."""

from collections.abc import Callable

import numpy as np

from slopewood.arrays import Floats, Ints
from slopewood.jit import kernel
from slopewood.losses.base import Truth
from slopewood.losses.ranking import list_groups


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


def ranking_scorer(truth: Truth, kind: str, cutoff: int) -> Callable[[Floats], float]:
    """The mean "ndcg", "map" or "pre" of the groups' first `cutoff` rows."""
    groups = list_groups(truth, "ndcg" if kind == "ndcg" else "map", cutoff)
    firsts = groups.starts[:-1]
    sizes = np.diff(groups.starts)
    owner = np.arange(len(sizes)).repeat(sizes)
    rows = groups.rows[np.lexsort((groups.rows, owner))]
    positions = np.arange(len(owner)) - firsts[owner]
    weight = None if truth.weight is None else truth.weight[rows[firsts]]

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
        return float(Truth(shares[None], weight, shard=truth.shard).mean(shares))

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


def concordance(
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
