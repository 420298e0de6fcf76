"""Conformal prediction (Lei et al., 2018; Romano, Patterson and Candès, 2019).

Each kind of answer has a family of nested sets. A row's score says which is the first to hold its
target, so the set at the scores' quantile holds a new target with that chance.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from slopewood.arrays import Floats
from slopewood.data.table import Table
from slopewood.errors import DataError
from slopewood.model.calibration import Width
from slopewood.predict.predictor import Predictor
from slopewood.training.splitter import MAX_TIMED_FOLDS, Fold, Splitter

_LEAST_ROWS = 10
_FOLD_SHARE = 0.2
_MOST_FOLDS = 4
_WANTED_ROWS = 2000  # the coverage of a 90% interval is then known to 0.7%
_MOST_ROWS = 20_000


def calibration_folds(splitter: Splitter, seed: int) -> list[Fold]:
    """Separate sets of rows, each to be predicted by a fit to all the others."""
    n_rows = len(splitter.rows)
    share = min(_FOLD_SHARE, _MOST_ROWS / n_rows)
    n_folds = min(math.ceil(_WANTED_ROWS / (share * n_rows)), _MOST_FOLDS)
    # A forecast's errors go together, so one origin tells little however many rows follow it.
    folds = splitter.folds(n_folds if splitter.times is None else MAX_TIMED_FOLDS, share, seed)
    n_held = sum(len(fold.test) for fold in folds)
    if n_held < _LEAST_ROWS:
        raise DataError(
            f"intervals needs {_LEAST_ROWS} rows to calibrate on, but only {n_held} of the "
            f"{n_rows} can be held out."
        )
    return folds


def factors(width: Width, table: Table, n_jobs: int | None) -> Floats:
    """Each row's own multiple of the width's curves."""
    logs = width.trees.starting_margins(table.n_rows, None, None)
    if width.trees.n_trees:
        Predictor.of(width.trees).add_to(logs, table, n_jobs)
    return np.exp(logs[0])


def _anchors(
    width: Width, predicted: Floats, side: int, is_monotone: bool
) -> Iterator[tuple[Floats, Floats]]:
    """Predictions whose bounds a row's own must enclose, each with its curve's height.

    A bound rises with the prediction if it encloses those of the knots on its inner side.
    """
    curve = width.above if side > 0 else width.below
    yield predicted, np.interp(predicted, width.knots, curve)
    for knot in width.knots if is_monotone else ():
        anchor = np.minimum(predicted, knot) if side > 0 else np.maximum(predicted, knot)
        yield anchor, np.interp(anchor, width.knots, curve)


def interval_scores(
    width: Width, factor: Floats, predicted: Floats, y: Floats, is_monotone: bool
) -> Floats:
    """How far each target is outside its predictions, which are (levels, rows) and sorted."""
    below = [(at - y) / size for at, size in _anchors(width, predicted[0], -1, is_monotone)]
    above = [(y - at) / size for at, size in _anchors(width, predicted[-1], 1, is_monotone)]
    return np.maximum(np.min(below, axis=0), np.min(above, axis=0)) / factor


def interval(
    width: Width, reach: Floats, predicted: Floats, is_monotone: bool
) -> tuple[Floats, Floats]:
    """The bounds of the targets whose score, times their row's factor, is at most `reach`."""
    lower = upper = middle = 0.5 * predicted[0] + 0.5 * predicted[-1]
    for at, size in _anchors(width, predicted[0], -1, is_monotone):
        lower = np.minimum(lower, at - reach * size)
    for at, size in _anchors(width, predicted[-1], 1, is_monotone):
        upper = np.maximum(upper, at + reach * size)
    return (
        np.maximum(lower, np.minimum(width.limits[0], middle)),
        np.minimum(upper, np.maximum(width.limits[1], middle)),
    )


def class_scores(strength: Floats) -> Floats:
    """The score of each class, as (classes, rows). The strongest is in every set."""
    scores = -strength
    np.put_along_axis(scores, strength.argmax(axis=0)[None], -np.inf, axis=0)
    return scores


def tail_scores(law: Any, y: Floats, is_discrete: bool) -> Floats:
    """Minus the chance of the smaller tail that reaches each target."""
    return -np.minimum(law.cdf(y), law.sf(y - is_discrete))
