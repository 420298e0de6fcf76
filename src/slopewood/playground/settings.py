"""The settings of the two lessons."""

from dataclasses import dataclass, field, replace
from typing import Self

from slopewood.playground.controls import (
    Control,
    Settings,
    choice,
    slider,
    switch,
    whole_number,
)

DATASETS = {
    "xor": "XOR",
    "circle": "Circle",
    "rings": "Rings",
    "stripes": "Stripes",
    "spiral": "Spiral",
    "wave": "Wave",
}
OWN_DATASET = "csv"
LEAVES = {"constant": "Constant", "linear": "Linear", "both": "Both"}
LEARNING_RATES = (0.03, 0.1, 0.2, 0.5, 1.0)
MOST_TREES = 150
MOST_ADDED = 200
MAP_REACH = 1.45  # Holds the unit square at any rotation.

LINE_TREES = 30
LINE_X = (0, 10)
LINE_Y = (-2, 8)

AddedPoints = tuple[tuple[float, float, int], ...]


def _read_added(text: str) -> AddedPoints:
    triples = [point.split("_") for point in text.split(",") if point]
    points = tuple((float(x), float(y), ["0", "1"].index(label)) for x, y, label in triples)
    on_map = all(abs(x) <= MAP_REACH and abs(y) <= MAP_REACH for x, y, _ in points)
    if not on_map or len(points) > MOST_ADDED:
        raise ValueError(text)
    return points


def _write_added(points: AddedPoints) -> str:
    return ",".join(f"{x:g}_{y:g}_{label}" for x, y, label in points)


_ADDED = Control(
    f"at most {MOST_ADDED} points within ±{MAP_REACH}, written like 0.5_-0.2_1,0_0.3_0",
    _read_added,
    _write_added,
    form={"most": MOST_ADDED},
)


@dataclass(frozen=True, kw_only=True)
class PlaneSettings(Settings):
    """Two classes of points on a plane."""

    dataset: str = choice("Data set", {**DATASETS, OWN_DATASET: "Your CSV"}, "xor")
    noise: float = slider(
        "Label noise", [i / 40 for i in range(9)], 0.05, "The chance that a label is flipped."
    )
    rotation: int = slider(
        "Data rotation", range(0, 181, 15), 0, "Turns the points about the centre.", unit="°"
    )
    seed: int = whole_number("Seed", 1, 10_000, 42, "Fixes every random draw.")
    depth: int = slider("Tree depth", range(1, 7), 2, "How many questions a tree may ask in a row.")
    learning_rate: float = slider(
        "Learning rate", LEARNING_RATES, 0.2, "The share of each tree's step that is taken."
    )
    trees: int = slider("Trees", range(10, MOST_TREES + 1, 10), 40, "How many trees to grow.")
    subsample: float = slider(
        "Subsample", [i / 10 for i in range(2, 11)], 1.0, "The share of points that each tree sees."
    )
    newton: bool = switch("Newton updates", True, "Off sets every Hessian to 1.")
    rotate_trees: bool = switch(
        "Rotate each tree", False, "Each tree sees the plane at a random angle of its own."
    )
    leaves: str = choice("Leaves", LEAVES, "constant", "A linear leaf holds a tilted plane.")
    sized: bool = switch("Size points by |y − p|", True, "Large points pull hardest.", refits=False)
    stage: int = whole_number("Stage", 0, MOST_TREES, 10)
    added: AddedPoints = field(default=(), metadata={"control": _ADDED})

    def reconciled(self) -> tuple[Self, list[str]]:
        settings, problems = super().reconciled()
        if self.stage > self.trees:
            problems.append(f"stage must be at most trees ({self.trees}); got {self.stage}.")
        return replace(settings, stage=min(self.stage, self.trees)), problems


def _tenths(low: int, high: int) -> list[float]:
    return [i / 10 for i in range(10 * low, 10 * high + 1)]


@dataclass(frozen=True, kw_only=True)
class LineSettings(Settings):
    """Regression on one input."""

    depth: int = slider("Tree depth", range(1, 5), 2, "How many questions a tree may ask in a row.")
    learning_rate: float = slider(
        "Learning rate", LEARNING_RATES, 0.5, "The share of each tree's step that is taken."
    )
    outlier_x: float = slider("Outlier x", _tenths(*LINE_X), 7.4, "Or drag the ringed point.")
    outlier_y: float = slider("Outlier y", _tenths(*LINE_Y), 5.5, "Or drag the ringed point.")
    guard: bool = switch(
        "Guard the slopes", True, "Shrinks each slope, and stops it where its leaf's data end."
    )
    stage: int = whole_number("Stage", 0, LINE_TREES, 1)
