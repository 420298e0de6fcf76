"""Run a lesson's functions once, and gather what the page needs to draw every stage.

The functions come from the notebook, so that a teacher's edits reach the pictures.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from types import ModuleType
from typing import Any, Self

import numpy as np

import slopewood as sw
from slopewood.playground.exercises import Losses, grade
from slopewood.playground.settings import (
    DATASETS,
    LINE_TREES,
    LINE_X,
    LINE_Y,
    MAP_REACH,
    LineSettings,
    PlaneSettings,
)
from slopewood.playground.source import Function, call_text, script
from slopewood.playground.upload import Selection

_N_TRAIN, _N_VALID = 400, 1500
_TRAIN_STREAM, _VALID_STREAM, _TREE_STREAM = range(3)
_GRID_SIDE = 111
_THUMBNAIL_SIDE = 64
_TOP_LEVEL = 254  # Even, so that one level means a probability of exactly one half.
_N_CURVE_POINTS = 801
_LEAF_KINDS = ("constant", "linear")

Pair = tuple[np.ndarray, np.ndarray]
# Quoted, so that the page is up before the engine is imported.
Ensemble = list[tuple[float, "sw.BoostRegressor"]]


@dataclass(frozen=True)
class Lesson:
    """Fields are named after the notebook's functions."""

    @classmethod
    def of(cls, notebook: ModuleType) -> Self:
        """The lesson in an imported notebook."""
        return cls(*(getattr(notebook, field.name) for field in fields(cls)))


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


@dataclass(frozen=True)
class PlaneRun:
    """The lesson at one choice of settings. `selection` replaces the generated points."""

    lesson: PlaneLesson
    settings: PlaneSettings
    selection: Selection | None = None

    def document(self) -> dict[str, Any]:
        """Everything that the browser draws, so that scrubbing never calls back."""
        train, valid = self.points()
        models = [self._model(leaves, train, valid) for leaves in self._leaf_kinds()]
        limit = max(float(np.abs(model["outputs"]).max()) for model in models) or 1.0
        for model in models:
            model["outputs"] = _levels(model["outputs"] * (0.5 / limit) + 0.5)
        return {
            "stages": self.settings.trees,
            "settings": self.settings.texts(),
            "side": _GRID_SIDE,
            "reach": MAP_REACH,
            "x": train[0][:, 0],
            "y": train[0][:, 1],
            "labels": train[1].astype(np.uint8),
            "nAdded": len(self.settings.added),
            "nValid": len(valid[1]),
            "file": self.selection.summary() if self.selection else None,
            "trueRule": None if self.selection else self._true_rule(),
            "models": models,
            "outputLimit": limit,
            "grades": grade(self.settings, Losses(**models[0]["losses"])),
            "script": self.script(),
        }

    def points(self) -> tuple[Pair, Pair]:
        """Training and validation points with their labels."""
        if self.selection:
            (X, y), (X_valid, y_valid) = self.selection.split(self.settings.seed)
        else:
            X, y = self.lesson.make_points(*self._sample(_N_TRAIN, _TRAIN_STREAM))
            X_valid, y_valid = self.lesson.make_points(*self._sample(_N_VALID, _VALID_STREAM))
        added = np.array(self.settings.added).reshape(-1, 3)
        X, y = np.vstack([X, added[:, :2]]), np.append(y, added[:, 2])
        angle = np.radians(self.settings.rotation)
        return (self.lesson.rotate(X, angle), y), (self.lesson.rotate(X_valid, angle), y_valid)

    def script(self) -> str:
        """A program that prints the losses on the page. The page puts its stage on top."""
        lesson, settings = self.lesson, self.settings
        functions: list[Function] = [lesson.log_loss, lesson.rotate, lesson.boost, lesson.outputs]
        if self.selection:
            body = [f"columns = {self.selection.names!a}  # The first two are scaled to [-1, 1]."]
            for suffix, (X, y) in zip(
                ["", "_valid"], self.selection.split(settings.seed), strict=True
            ):
                body.append(f"X{suffix} = np.array({X.tolist()})")
                body.append(f"y{suffix} = np.array({y.tolist()})")
        else:
            functions.insert(0, lesson.make_points)
            body = [
                f"X, y = make_points{self._sample(_N_TRAIN, _TRAIN_STREAM)}",
                f"X_valid, y_valid = make_points{self._sample(_N_VALID, _VALID_STREAM)}",
            ]
        if settings.added:
            body.append(f"added = np.array({list(settings.added)})")
            body.append("X, y = np.vstack([X, added[:, :2]]), np.append(y, added[:, 2])")
        body.append(f"angle = np.radians({settings.rotation})")
        body.append("X, X_valid = rotate(X, angle), rotate(X_valid, angle)")
        body.append('parts = {"training": (X, y), "validation": (X_valid, y_valid)}')
        for leaves in self._leaf_kinds():
            body += [
                "",
                "ensemble = " + call_text("boost", "X, y", self._boost_keywords(leaves)),
                "for name, (points, labels) in parts.items():",
                "    margin = outputs(ensemble, points)[:STAGE].sum(axis=0)",
                f'    print(f"{leaves} leaves, {{name}} loss: {{log_loss(labels, margin):.4f}}")',
            ]
        return script(functions, body)

    def _true_rule(self) -> dict[str, float] | None:
        """The losses, without added points, of a model that knows the rule and noise level."""
        noise = self.settings.noise
        if not noise:
            return None
        losses = {}
        for name, size, stream in (
            ("training", _N_TRAIN, _TRAIN_STREAM),
            ("validation", _N_VALID, _VALID_STREAM),
        ):
            X, y = self.lesson.make_points(*self._sample(size, stream))
            probability = np.where(
                self.lesson.true_class(self.settings.dataset, *X.T), 1 - noise, noise
            )
            losses[name] = self.lesson.log_loss(y, np.log(probability / (1 - probability)))
        return losses

    def _leaf_kinds(self) -> list[str]:
        return [*_LEAF_KINDS] if self.settings.leaves == "both" else [self.settings.leaves]

    def _sample(self, n_points: int, stream: int) -> tuple[str, int, float, list[int]]:
        return self.settings.dataset, n_points, self.settings.noise, [self.settings.seed, stream]

    def _boost_keywords(self, leaves: str) -> dict[str, Any]:
        names = ["trees", "depth", "learning_rate", "subsample", "newton", "rotate_trees"]
        keywords = {name: getattr(self.settings, name) for name in names}
        return {
            **keywords,
            "linear": leaves == "linear",
            "seed": [self.settings.seed, _TREE_STREAM],
        }

    def _model(self, leaves: str, train: Pair, valid: Pair) -> dict[str, Any]:
        lesson = self.lesson
        (X, y), (X_valid, y_valid) = train, valid
        ensemble = lesson.boost(X, y, **self._boost_keywords(leaves))
        outputs = lesson.outputs(ensemble, np.vstack([X, X_valid, _grid(_GRID_SIDE, MAP_REACH)]))
        on_train, on_valid, on_grid = np.split(outputs, [len(X), len(X) + len(X_valid)], axis=1)
        on_grid = on_grid.astype(np.float32)  # Only colours are made from these.
        margins = _running_sums(on_train)
        steps = [lesson.derivatives(y, margin, self.settings.newton) for margin in margins]
        return {
            "leaves": leaves,
            "losses": {
                "training": [lesson.log_loss(y, margin) for margin in margins],
                "validation": [lesson.log_loss(y_valid, row) for row in _running_sums(on_valid)],
            },
            "maps": _levels(lesson.sigmoid(_running_sums(on_grid))),
            "outputs": on_grid,
            "margins": margins,
            "probabilities": lesson.sigmoid(margins),
            "grads": np.array([grad for grad, _ in steps]),
            "hessians": np.array([hess for _, hess in steps]),
            "trees": _describe_trees(ensemble),
        }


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
            "settings": self.settings.texts(),
            "xRange": LINE_X,
            "yRange": LINE_Y,
            "x": x,
            "y": y,
            "models": [self._model(leaves, x, y) for leaves in _LEAF_KINDS],
            "script": self.script(),
        }

    def script(self) -> str:
        """A program that prints the errors on the page. The page puts its stage on top."""
        body = [f"x, y = make_line({self.settings.outlier_x}, {self.settings.outlier_y})"]
        for leaves in _LEAF_KINDS:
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
        at = np.append(x, np.linspace(*LINE_X, _N_CURVE_POINTS))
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


def thumbnails(lesson: PlaneLesson) -> dict[str, str]:
    """Each data set's rule as a square picture, one digit to a pixel."""
    across, up = _grid(_THUMBNAIL_SIDE, 1.0).T
    return {
        dataset: "".join(np.where(lesson.true_class(dataset, across, up), "1", "0"))
        for dataset in DATASETS
    }


def _grid(side: int, reach: float) -> np.ndarray:
    """Points in the order of an image's pixels: top row first."""
    axis = np.linspace(-reach, reach, side)
    return np.column_stack([np.tile(axis, side), np.repeat(axis[::-1], side)])


def _running_sums(outputs: np.ndarray) -> np.ndarray:
    """Margins at stages 0 to n. Adding whole rows is several times faster than `cumsum` here."""
    margins = np.zeros((len(outputs) + 1, outputs.shape[1]), outputs.dtype)
    for i, output in enumerate(outputs):
        np.add(margins[i], output, out=margins[i + 1])
    return margins


def _levels(shares: np.ndarray) -> np.ndarray:
    """Steps of the colour ramp, for numbers from 0 (blue) to 1 (orange)."""
    levels: np.ndarray = (shares * _TOP_LEVEL + 0.5).astype(np.uint8)
    return levels


def _describe_trees(ensemble: Ensemble) -> list[dict[str, Any]]:
    return [
        {
            "angle": angle,
            "rate": model.learning_rate,
            "penalty": model.reg_lambda,
            "minHessian": model.min_child_weight,
            "root": _describe_node(model.tree(0)),
        }
        for angle, model in ensemble
    ]


def _describe_node(node: "sw.Node") -> dict[str, Any]:
    sums = {"G": node.grad_sum, "H": node.hess_sum, "rows": node.n_rows, "value": node.value}
    if node.left is None or node.right is None:
        slopes = [[_axis(term.column), term.slope, term.centre] for term in node.slopes]
        return {**sums, "intercept": node.intercept, "slopes": slopes} if slopes else sums
    return {
        **sums,
        "axis": _axis(node.column),
        "threshold": node.threshold,
        "gain": node.gain,
        "left": _describe_node(node.left),
        "right": _describe_node(node.right),
    }


def _axis(column: str | None) -> int:
    return ["x0", "x1"].index(str(column))
