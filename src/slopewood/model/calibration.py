"""What a model keeps of its errors on unseen rows, for intervals and sets at any level."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from slopewood.arrays import Floats
from slopewood.errors import DataError
from slopewood.model.ensemble import Ensemble

_ROUNDING = 1e-12  # 0.9 * 20 must not count as above 18


@dataclass(frozen=True, eq=False)
class Width:
    """How far bounds lie from a prediction, for a score of 1: a curve times a row's own factor."""

    knots: Floats = field(default_factory=lambda: np.zeros(1))  # rising predictions
    below: Floats = field(default_factory=lambda: np.ones(1))  # by knot
    above: Floats = field(default_factory=lambda: np.ones(1))
    trees: Ensemble = field(default_factory=lambda: Ensemble.of(np.zeros(1)))  # the log factor
    limits: Floats = field(default_factory=lambda: np.array([-np.inf, np.inf]))  # of the target


@dataclass(frozen=True, eq=False)
class Band:
    """One target's conformity scores, which are larger for worse predictions."""

    scores: Floats  # sorted
    mass: Floats  # their running weight, in units of what a new row is expected to weigh
    width: Width

    @classmethod
    def of(cls, scores: Floats, weight: Floats | None, width: Width | None = None) -> "Band":
        """Sort some rows' scores."""
        order = np.argsort(scores, kind="stable")
        weight = np.ones(len(scores)) if weight is None else weight
        mass = np.cumsum(weight[order]) * (weight.sum() / (weight * weight).sum())
        return cls(scores[order], mass, width or Width())

    def cutoff(self, level: float) -> float:
        """The score that a new row stays within with a chance of at least `level`."""
        n_rows = self.mass[-1]
        rank = np.searchsorted(self.mass, level * (n_rows + 1) * (1 - _ROUNDING))
        if rank == len(self.scores):
            needed = math.ceil(level / (1 - level) * (1 - 1e-9))
            highest = math.floor(1e5 * n_rows / (n_rows + 1)) / 1e5
            raise DataError(
                f"level={level} needs {needed:,} calibration rows, but the model has "
                f"{math.floor(n_rows + 1e-6):,}, counted by weight. That allows up to {highest}; "
                "lower the level, or calibrate on more rows."
            )
        return float(self.scores[rank])


@dataclass(frozen=True, eq=False)
class Calibration:
    """A band for each target, which holds for one ensemble only."""

    ensemble: Ensemble
    bands: tuple[Band, ...]
    is_monotone: bool = False  # whether bounds must rise with the prediction
    # By column, the bands of rows whose category there is new. They share the widths of `bands`.
    new_categories: Mapping[int, tuple[Band, ...]] = field(default_factory=dict)
