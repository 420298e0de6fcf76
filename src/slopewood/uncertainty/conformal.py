"""Conformal prediction (Lei et al., 2018; Romano, Patterson and Candès, 2019).

Each kind of prediction has a family of nested sets: intervals that widen, or sets of classes that
grow. A row's conformity score says which set is the first to hold its target. So the set at a
quantile of the calibration rows' scores holds a new row's target with that probability.

This module goes from predictions to scores, and from a cutoff back to sets. `calibration` learns
the scores that a model keeps.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr

from slopewood._runtime.arrays import Array, Floats
from slopewood.config.declaration import FRACTION
from slopewood.data.arguments import Y, match_classes
from slopewood.data.table import Table
from slopewood.errors import ParameterError
from slopewood.losses.base import apply_link
from slopewood.model.model import Calibration, ConformalScores, IntervalScale, Model
from slopewood.predict.predictor import Predictor


def check_level(level: float) -> None:
    """Refuse a coverage level that is not between 0 and 1."""
    if level not in FRACTION:
        raise ParameterError.of("{level} must be {}, such as 0.9; got {!r}.", FRACTION, level)


def calibration_of(model: Model) -> Calibration:
    """A model's calibration, which it must have."""
    if model.calibration is None:
        raise ParameterError.of(
            "this model is not calibrated: it was fitted without {intervals:True}, or its trees "
            "have changed since. Fit with {intervals:True}, or call calibrate with unseen rows."
        )
    return model.calibration


def has_new_category(table: Table, column: int) -> Array:
    """Which rows have a category in a column that the model does not list."""
    return table.kept_column(column) == len(table.schema.column(column).categories)


def cutoffs(model: Model, level: float, table: Table) -> Floats:
    """The score that each target stays within with a probability of `level`, as (targets, rows)."""
    check_level(level)
    calibration = calibration_of(model)

    def cutoff(band: ConformalScores) -> list[float]:
        is_normal_score = model.distribution is not None and len(band.adapted)
        return [-ndtr(-band.cutoff(level)) if is_normal_score else band.cutoff(level)]

    found = np.array([*map(cutoff, calibration.bands)]).repeat(table.n_rows, 1)
    for column, bands in calibration.new_categories.items():
        if (is_new := has_new_category(table, column)).any():
            wider = np.array([*map(cutoff, bands)])
            found[:, is_new] = np.maximum(found[:, is_new], wider)
    return found


def scored_outputs(model: Model, margin: Floats, classes: Array | None) -> Floats:
    """What conformity scores are computed from, as (outputs, rows).

    A regressor gives its predictions, and a distribution its margins. A classifier gives the
    probability, or the hinge's margin, of each of `classes`, some of which a fold's model may lack.
    """
    if model.distribution is not None:
        return margin
    if model.classes is None or classes is None:
        return apply_link(model.link, model.n_levels, margin)
    by_class = np.concatenate([-margin, margin]) if len(margin) == 1 else margin
    outputs = np.full((len(classes), margin.shape[1]), -np.inf)
    places = match_classes(model.classes, len(by_class), classes, Y)
    outputs[places.astype(np.intp)] = apply_link(model.link, 1, by_class)
    return outputs


def row_factors(predictor: Predictor, table: Table, n_jobs: int | None) -> Floats:
    """Each row's factor on the width of its interval, from the trees of an `IntervalScale`."""
    logs = predictor.ensemble.starting_margins(table.n_rows, None, None)
    if predictor.ensemble.n_trees:
        predictor.add_to(logs, table, n_jobs)
    return np.exp(logs[0])


def _anchors(
    scale: IntervalScale, predicted: Floats, side: int, is_monotone: bool
) -> Iterator[tuple[Floats, Floats]]:
    """The predictions whose bounds a row's bound must enclose, each with the curve's height there.

    The first is the row's prediction. For a bound to rise with the prediction, as in a monotone
    model, it must also enclose the bounds of the knots on its inner side.
    """
    curve = scale.above if side > 0 else scale.below
    yield predicted, np.interp(predicted, scale.knots, curve)
    for knot in scale.knots if is_monotone else ():
        anchor = np.minimum(predicted, knot) if side > 0 else np.maximum(predicted, knot)
        yield anchor, np.interp(anchor, scale.knots, curve)


def interval_scores(
    scale: IntervalScale, factor: Floats, predicted: Floats, y: Floats, is_monotone: bool
) -> Floats:
    """How far each target is outside its predictions, which are (levels, rows) and sorted."""
    below = [(at - y) / size for at, size in _anchors(scale, predicted[0], -1, is_monotone)]
    above = [(y - at) / size for at, size in _anchors(scale, predicted[-1], 1, is_monotone)]
    return np.maximum(np.min(below, axis=0), np.min(above, axis=0)) / factor


def interval(
    scale: IntervalScale, reach: Floats, predicted: Floats, is_monotone: bool
) -> tuple[Floats, Floats]:
    """The bounds of the targets whose score, times their row's factor, is at most `reach`."""
    lower = upper = middle = 0.5 * predicted[0] + 0.5 * predicted[-1]
    for at, size in _anchors(scale, predicted[0], -1, is_monotone):
        lower = np.minimum(lower, at - reach * size)
    for at, size in _anchors(scale, predicted[-1], 1, is_monotone):
        upper = np.maximum(upper, at + reach * size)
    return (
        np.maximum(lower, np.minimum(scale.limits[0], middle)),
        np.minimum(upper, np.maximum(scale.limits[1], middle)),
    )


def class_scores(outputs: Floats) -> Floats:
    """The score of each class, as (classes, rows). The predicted class is in every set."""
    scores = -outputs
    np.put_along_axis(scores, outputs.argmax(axis=0)[None], -np.inf, axis=0)
    return scores


def tail_scores(law: Any, y: Floats, is_discrete: bool) -> Floats:
    """Minus the probability of the smaller tail that reaches each target."""
    return -np.minimum(law.cdf(y), law.sf(y - is_discrete))


def central_interval(law: Any, tail: Floats | float) -> tuple[Floats, Floats]:
    """The bounds that leave a probability of `tail` on each side of a distribution."""
    tail = np.minimum(tail * (1 - 1e-9), 0.5)  # a count that is just at the cutoff is inside
    return np.maximum(law.ppf(tail), law.support()[0]), law.isf(tail)
