"""Run the classification lesson once, and gather what the page needs for every stage."""

from dataclasses import dataclass
from typing import Any

import numpy as np

import slopewood as sw
from slopewood.playground.exercises import Losses, grade
from slopewood.playground.lesson import Ensemble, Pair, PlaneLesson
from slopewood.playground.settings import DATASETS, MAP_REACH, PlaneSettings
from slopewood.playground.source import Function, call_text, script
from slopewood.playground.table import Selection

N_TRAIN, N_VALID = 400, 1500
TRAIN_STREAM, VALID_STREAM, TREE_STREAM = range(3)
GRID_SIDE = 111
THUMBNAIL_SIDE = 64
TOP_LEVEL = 254  # Even, so that one level means exactly "undecided".


@dataclass(frozen=True)
class PlaneRun:
    """The lesson at one choice of settings. `own` replaces the made-up points."""

    lesson: PlaneLesson
    settings: PlaneSettings
    own: Selection | None = None

    def document(self) -> dict[str, Any]:
        """Everything that the browser draws, so that scrubbing never calls back."""
        train, valid = self.points()
        models = [self._model(leaves, train, valid) for leaves in self._leaf_kinds()]
        limit = max(float(np.abs(model["outputs"]).max()) for model in models) or 1.0
        for model in models:
            model["outputs"] = _levels(model["outputs"] * (0.5 / limit) + 0.5)
        return {
            "stages": self.settings.trees,
            "side": GRID_SIDE,
            "reach": MAP_REACH,
            "x": train[0][:, 0],
            "y": train[0][:, 1],
            "labels": train[1].astype(np.uint8),
            "nAdded": len(self.settings.added),
            "nValid": len(valid[1]),
            "own": self.own.summary() if self.own else None,
            "models": models,
            "outputLimit": limit,
            "grades": grade(self.settings, Losses(**models[0]["losses"])),
            "script": self.script(),
        }

    def points(self) -> tuple[Pair, Pair]:
        """Training and validation points with their labels."""
        if self.own:
            (X, y), (X_valid, y_valid) = self.own.split(self.settings.seed)
        else:
            X, y = self.lesson.make_points(*self._sample(N_TRAIN, TRAIN_STREAM))
            X_valid, y_valid = self.lesson.make_points(*self._sample(N_VALID, VALID_STREAM))
        angle = np.radians(self.settings.rotation)
        X, X_valid = self.lesson.rotate(X, angle), self.lesson.rotate(X_valid, angle)
        added = np.array(self.settings.added).reshape(-1, 3)
        return (np.vstack([X, added[:, :2]]), np.append(y, added[:, 2])), (X_valid, y_valid)

    def script(self) -> str:
        """A program that prints the losses on the page. The page puts its stage on top."""
        lesson, settings = self.lesson, self.settings
        functions: list[Function] = [lesson.log_loss, lesson.rotate, lesson.boost, lesson.outputs]
        if self.own:
            body = [f"columns = {self.own.names!a}  # The first two are scaled to [-1, 1]."]
            for suffix, (X, y) in zip(["", "_valid"], self.own.split(settings.seed), strict=True):
                body.append(f"X{suffix} = np.array({X.tolist()})")
                body.append(f"y{suffix} = np.array({y.tolist()})")
        else:
            functions.insert(0, lesson.make_points)
            body = [
                f"X, y = make_points{self._sample(N_TRAIN, TRAIN_STREAM)}",
                f"X_valid, y_valid = make_points{self._sample(N_VALID, VALID_STREAM)}",
            ]
        body.append(f"angle = np.radians({settings.rotation})")
        body.append("X, X_valid = rotate(X, angle), rotate(X_valid, angle)")
        if settings.added:
            body.append(f"added = np.array({list(settings.added)})")
            body.append("X, y = np.vstack([X, added[:, :2]]), np.append(y, added[:, 2])")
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

    def _leaf_kinds(self) -> list[str]:
        return ["constant", "linear"] if self.settings.leaves == "both" else [self.settings.leaves]

    def _sample(self, n_points: int, stream: int) -> tuple[str, int, float, list[int]]:
        return self.settings.dataset, n_points, self.settings.noise, [self.settings.seed, stream]

    def _boost_keywords(self, leaves: str) -> dict[str, Any]:
        names = ["trees", "depth", "learning_rate", "subsample", "newton", "rotate_trees"]
        keywords = {name: getattr(self.settings, name) for name in names}
        return {**keywords, "linear": leaves == "linear", "seed": [self.settings.seed, TREE_STREAM]}

    def _model(self, leaves: str, train: Pair, valid: Pair) -> dict[str, Any]:
        lesson = self.lesson
        (X, y), (X_valid, y_valid) = train, valid
        ensemble = lesson.boost(X, y, **self._boost_keywords(leaves))
        outputs = lesson.outputs(ensemble, np.vstack([X, X_valid, _grid(GRID_SIDE, MAP_REACH)]))
        on_train, on_valid, on_grid = np.split(outputs, [len(X), len(X) + len(X_valid)], axis=1)
        on_grid = on_grid.astype(np.float32)  # Only colours are made from these.
        margins = _running_sums(on_train)
        steps = [lesson.derivatives(y, margin, self.settings.newton) for margin in margins]
        return {
            "leaves": leaves,
            "losses": {
                "training": [lesson.log_loss(y, margin) for margin in margins],
                "validation": [lesson.log_loss(y_valid, each) for each in _running_sums(on_valid)],
            },
            "maps": _levels(lesson.sigmoid(_running_sums(on_grid))),
            "outputs": on_grid,
            "margins": margins,
            "probabilities": lesson.sigmoid(margins),
            "grads": np.array([grad for grad, _ in steps]),
            "hessians": np.array([hess for _, hess in steps]),
            "trees": _describe_trees(ensemble),
        }


def thumbnails(lesson: PlaneLesson) -> dict[str, str]:
    """Each data set's rule as a square picture, one digit to a pixel."""
    across, up = _grid(THUMBNAIL_SIDE, 1.0).T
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
    levels: np.ndarray = (shares * TOP_LEVEL + 0.5).astype(np.uint8)
    return levels


def _describe_trees(ensemble: Ensemble) -> list[dict[str, Any]]:
    return [
        {
            "angle": angle,
            "rate": model.learning_rate,
            "penalty": model.reg_lambda,
            "root": _describe_node(model.tree(0)),
        }
        for angle, model in ensemble
    ]


def _describe_node(node: "sw.Node") -> dict[str, Any]:
    sums = {"G": node.grad_sum, "H": node.hess_sum, "rows": node.n_rows, "value": node.value}
    if node.left is None or node.right is None:
        slopes = [[_axis(each.column), each.slope, each.centre] for each in node.slopes]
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
