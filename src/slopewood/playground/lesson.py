"""The notebook's functions, bundled for the widgets.

The notebook passes its own, so a student's edits reach the pictures. Elsewhere the widgets
take the same functions from the installed notebook.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

import slopewood as sw
from slopewood.playground import notebook

Pair = tuple[np.ndarray, np.ndarray]
# Quoted, so that the page is up before the engine is imported.
Ensemble = list[tuple[float, "sw.BoostRegressor"]]


@dataclass(frozen=True)
class Lesson:
    """Fields are named after the notebook's functions."""

    @classmethod
    def installed(cls) -> Self:
        """The lesson as it ships."""
        return cls(*(getattr(notebook, each.name) for each in fields(cls)))


@dataclass(frozen=True)
class PlaneLesson(Lesson):
    """Two classes of points on a plane."""

    sigmoid: Callable[[np.ndarray], np.ndarray]
    log_loss: Callable[[np.ndarray, np.ndarray], float]
    derivatives: Callable[[np.ndarray, np.ndarray, bool], Pair]
    true_class: Callable[[str, np.ndarray, np.ndarray], np.ndarray]
    make_points: Callable[..., Pair]
    rotate: Callable[[np.ndarray, float], np.ndarray]
    boost: Callable[..., Ensemble]
    outputs: Callable[[Ensemble, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class LineLesson(Lesson):
    """Regression on one input."""

    make_line: Callable[[float, float], Pair]
    boost_line: Callable[..., np.ndarray]
