"""A model's scores, beside those of the best guess that ignores the columns."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from slopewood.cli import terminal
from slopewood.cli.examples import Examples
from slopewood.errors import ParameterError
from slopewood.losses.base import Loss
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

    n_rows: int
    model: dict[str, float]
    baseline: dict[str, float]
    is_greater_better: dict[str, bool]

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
        return {"scored_rows": self.n_rows, "scores": self.model, "baseline": self.baseline}


HEADS = ("metric", "model", "baseline", "better is")


def _usual_metrics(loss: Loss) -> Sequence[str]:
    # Other quantiles than the median are not meant to be near the target.
    for names in _USUAL if getattr(loss, "levels", (0.5,)) == (0.5,) else ():
        try:
            list_metrics(names, loss)
        except ParameterError:
            continue
        return names
    return ()


def score(estimator: Any, examples: Examples, further: Sequence[str] = ()) -> Scores:
    """The usual metrics of the task, the loss's own, and any that were asked for."""
    estimator = copy(estimator)
    if hasattr(estimator, "class_weight"):
        estimator.class_weight = None  # it steers the fit, and would distort the accuracy
    model, given = estimator.model_, examples.arguments()
    with examples.pointing_at_rows():
        loss, read = estimator._read_examples(
            model, None, given["X"], given["y"], given["sample_weight"], None, given["group"]
        )
        own = [name for name in list_metrics(estimator.metric, loss) if isinstance(name, str)]
        names = [*dict.fromkeys([*_usual_metrics(loss), loss.metric, *own, *further])]
        found = estimator.evaluate(**given, metric=names)
        constant = Ensemble.of(loss.baseline(read.truth, read.offset))
        flat = estimator._with(replace(model, ensemble=constant)).evaluate(**given, metric=names)
    scores = Scores(len(examples), {}, {}, {})
    for name in names:
        plain = _PLAIN_NAMES.get(name, name)
        is_accuracy = plain == "accuracy"
        scores.model[plain] = 1 - found[name] if is_accuracy else found[name]
        scores.baseline[plain] = 1 - flat[name] if is_accuracy else flat[name]
        scores.is_greater_better[plain] = is_accuracy or is_greater_better(name, name)
    return scores
