"""Run the regression lesson once, and gather what the page needs for every stage."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from slopewood.playground.lesson import LineLesson
from slopewood.playground.settings import LINE_TREES, LINE_X, LINE_Y, LineSettings
from slopewood.playground.source import call_text, script

N_GRID = 801
LEAF_KINDS = ("constant", "linear")


@dataclass(frozen=True)
class LineRun:
    """The lesson at one choice of settings. The outlier is the last point."""

    lesson: LineLesson
    settings: LineSettings

    def document(self) -> dict[str, Any]:
        """Everything that the browser draws, so that scrubbing never calls back."""
        x, y = self.lesson.make_line(self.settings.outlier_x, self.settings.outlier_y)
        return {
            "stages": LINE_TREES,
            "xRange": LINE_X,
            "yRange": LINE_Y,
            "x": x,
            "y": y,
            "models": [self._model(leaves, x, y) for leaves in LEAF_KINDS],
            "script": self.script(),
        }

    def script(self) -> str:
        """A program that prints the errors on the page. The page puts its stage on top."""
        body = [f"x, y = make_line({self.settings.outlier_x}, {self.settings.outlier_y})"]
        for leaves in LEAF_KINDS:
            body += [
                "",
                "stages = " + call_text("boost_line", "x, y, x", self._boost_keywords(leaves)),
                "error = np.sqrt(np.mean((y - stages[STAGE]) ** 2))",
                f'print(f"{leaves} leaves, training RMSE: {{error:.4f}}")',
            ]
        return script([self.lesson.make_line, self.lesson.boost_line], body)

    def _boost_keywords(self, leaves: str) -> dict[str, Any]:
        return {
            "trees": LINE_TREES,
            "depth": self.settings.depth,
            "learning_rate": self.settings.learning_rate,
            "linear": leaves == "linear",
            "guard": self.settings.guard,
        }

    def _model(self, leaves: str, x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
        at = np.append(x, np.linspace(*LINE_X, N_GRID))
        stages = self.lesson.boost_line(x, y, at, **self._boost_keywords(leaves))
        fitted, curves = np.split(stages, [len(x)], axis=1)
        residuals = y - fitted
        return {
            "leaves": leaves,
            "curves": curves,
            "nextTrees": np.diff(curves, axis=0),
            "residuals": residuals,
            "errors": np.sqrt(np.mean(residuals**2, axis=1)).tolist(),
        }
