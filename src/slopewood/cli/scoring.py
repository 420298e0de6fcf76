"""A model's scores, beside those of the best guess that ignores the columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slopewood.cli import terminal
from slopewood.cli.examples import Examples
from slopewood.cli.files import has_intervals
from slopewood.errors import DataError, ParameterError
from slopewood.losses.base import Loss, Truth
from slopewood.metrics.catalogue import is_greater_better, list_metrics
from slopewood.model.ensemble import Ensemble

# The first group whose first metric suits a model is its own.
_USUAL = (
    ("error", "auc"),
    ("merror", "auc"),
    ("rmse", "mae"),
    ("ndcg", "ndcg@10"),
    ("concordance",),
)
_PLAIN_NAMES = {"mlogloss": "logloss", "error": "accuracy", "merror": "accuracy"}


@dataclass(frozen=True)
class Scores:
    """Scores by metric, and which way each is better."""

    estimator: Any
    examples: Examples
    model: dict[str, float]
    baseline: dict[str, float]
    is_greater_better: dict[str, bool]
    coverage: float | None  # of the intervals or sets of `LEVEL`

    @property
    def n_rows(self) -> int:
        """How many rows were scored."""
        return len(self.examples)

    def show(self, title: str) -> None:
        """Print a table."""
        terminal.show_table(title, HEADS, self.rows(), "lrrl")
        terminal.show(*self.remarks())

    def remarks(self) -> list[str]:
        """What the table does not hold."""
        if self.coverage is None:
            return []
        kind = "sets of classes" if hasattr(self.estimator, "classes_") else "intervals"
        return [f"The {LEVEL:.0%} {kind} hold the truth in {self.coverage:.1%} of these rows."]

    def rows(self) -> list[tuple[str, ...]]:
        """The cells of a table, under `HEADS`."""
        return [
            (
                name,
                terminal.figure(score),
                terminal.figure(self.baseline[name]),
                "higher" if self.is_greater_better[name] else "lower",
            )
            for name, score in self.model.items()
        ]

    def to_json(self) -> dict[str, Any]:
        """The part of a result for scripts."""
        result = {"scored_rows": self.n_rows, "scores": self.model, "baseline": self.baseline}
        return result if self.coverage is None else result | {"coverage": self.coverage}


HEADS = ("metric", "model", "baseline", "better is")
LEVEL = 0.9


def _usual_metrics(loss: Loss) -> Sequence[str]:
    # Other quantiles than the median are not meant to be near the target.
    for names in _USUAL if getattr(loss, "levels", (0.5,)) == (0.5,) else ():
        try:
            list_metrics(names, loss)
        except ParameterError:
            continue
        return names
    return ()


def _coverage(estimator: Any, X: Any, truth: Truth) -> float | None:
    if not has_intervals(estimator):
        return None
    try:
        if hasattr(estimator, "predict_set"):
            sets = estimator.predict_set(X, LEVEL)
            is_held = sets[np.arange(len(truth)), truth.y[0].astype(int)]
        else:
            lower, upper = (bound.T for bound in estimator.predict_interval(X, LEVEL))
            is_held = (lower <= truth.y) & (truth.y <= upper)
    except DataError:  # too few rows calibrated it for this level
        return None
    return float(truth.mean(is_held).mean())


def score(estimator: Any, examples: Examples, further: Sequence[str] = ()) -> Scores:
    """The usual metrics of the task, the loss's own, and any that were asked for."""
    model = estimator.model_
    given = examples.arguments()
    with examples.pointing_at_rows():
        loss, read = estimator._read_examples(
            model, None, given["X"], given["y"], given["sample_weight"], None, given["group"]
        )
        own = [name for name in list_metrics(estimator.metric, loss) if isinstance(name, str)]
        names = [*dict.fromkeys([*_usual_metrics(loss), loss.metric, *own, *further])]
        found = estimator.evaluate(**given, metric=names)
        constant = Ensemble.of(loss.baseline(read.truth, read.offset))
        flat = estimator._with(replace(model, ensemble=constant)).evaluate(**given, metric=names)
    scores = Scores(estimator, examples, {}, {}, {}, _coverage(estimator, examples.X, read.truth))
    for name in names:
        plain = _PLAIN_NAMES.get(name, name)
        is_accuracy = plain == "accuracy"
        scores.model[plain] = 1 - found[name] if is_accuracy else found[name]
        scores.baseline[plain] = 1 - flat[name] if is_accuracy else flat[name]
        scores.is_greater_better[plain] = is_accuracy or is_greater_better(name, name)
    return scores


def importance_shares(estimator: Any) -> dict[str, float]:
    """Each column's share of the model's importance, largest first."""
    amounts = estimator.importance()
    total = sum(amounts.values()) or 1.0
    return {name: amount / total for name, amount in amounts.items()}
