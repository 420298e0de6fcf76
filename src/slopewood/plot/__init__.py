"""Plots of a fitted model. Each draws on `ax`, or on a new figure, and returns the axes.

`shapes` has many panels, so it makes and returns a figure.
"""

from importlib.util import find_spec

if find_spec("matplotlib") is None:
    raise ImportError("slopewood.plot needs matplotlib: pip install '.[plot]'")

from slopewood.plot.additive import shapes
from slopewood.plot.contributions import beeswarm, importance, waterfall
from slopewood.plot.effects import effect
from slopewood.plot.evaluation import calibration, intervals, learning_curve
from slopewood.plot.survival_curves import survival
from slopewood.plot.tree_diagram import tree

__all__ = [
    "beeswarm",
    "calibration",
    "effect",
    "importance",
    "intervals",
    "learning_curve",
    "shapes",
    "survival",
    "tree",
    "waterfall",
]
