"""`slopewood evaluate`: a model's scores, beside those of the best constant prediction."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

import slopewood as sw
from slopewood._runtime.arrays import Floats
from slopewood.cli import terminal
from slopewood.cli.dataset import Dataset, read_for
from slopewood.cli.files import check_outputs, has_intervals, load_model
from slopewood.cli.roles import Roles
from slopewood.data.arguments import FitArgs
from slopewood.errors import DataError, ParameterError, UsageError
from slopewood.estimators.base import config_of
from slopewood.losses.base import Labels, Loss
from slopewood.losses.regression import Squared
from slopewood.metrics.registry import bind_metrics, is_greater_better, list_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Link
from slopewood.tables.options import Reading
from slopewood.training.reading import read_dataset

# A model gets the first group of metrics that suits its loss.
_USUAL = (
    ("error", "auc"),
    ("merror", "auc"),
    ("rmse", "mae"),
    ("ndcg", "ndcg@10"),
    ("concordance",),
)
# These compare predictions with numbers, and take no setting from the model's loss.
_NUMERIC = re.compile(
    r"rmse|rmsle|mae|mape|(poisson|gamma)-nloglik|(mphe|quantile|expectile|tweedie-nloglik)@.*"
    r"|(poisson|gamma)-deviance|tweedie-deviance@.*"
)
HEADS = ("metric", "model", "baseline", "better is")
LEVEL = 0.9
_PLAIN_NAMES = {"mlogloss": "logloss", "error": "accuracy", "merror": "accuracy"}


@dataclass(frozen=True)
class Scores:
    """Scores by metric, and which way each is better."""

    estimator: Any
    dataset: Dataset
    model: dict[str, float]
    baseline: dict[str, float]
    is_greater_better: dict[str, bool]
    coverage: float | None  # of the intervals or sets of `LEVEL`
    held_out: str | None = None  # how the rows were chosen from the training table, and why

    @property
    def n_rows(self) -> int:
        """How many rows were scored."""
        return len(self.dataset)

    def show(self, title: str) -> None:
        """Print a table."""
        terminal.show_table(title, HEADS, self.rows(), "lrrl")
        terminal.show(*self.remarks())

    def remarks(self) -> list[str]:
        """What the table does not hold."""
        remarks = [] if self.held_out is None else [f"Held out: {self.held_out}."]
        if self.coverage is not None:
            kind = "sets of classes" if hasattr(self.estimator, "classes_") else "intervals"
            remarks.append(
                f"The {LEVEL:.0%} {kind} contain the actual value in {self.coverage:.1%} of these "
                f"rows."
            )
        return remarks

    def rows(self) -> list[tuple[str, ...]]:
        """The cells of a table, under `HEADS`."""
        return [
            (
                name,
                terminal.format_number(score),
                terminal.format_number(self.baseline[name]),
                "higher" if self.is_greater_better[name] else "lower",
            )
            for name, score in self.model.items()
        ]

    def to_json(self) -> dict[str, Any]:
        """The part of a result for scripts."""
        result = {"scored_rows": self.n_rows, "scores": self.model, "baseline": self.baseline}
        optional = {"coverage": self.coverage, "held_out": self.held_out}
        return result | {name: value for name, value in optional.items() if value is not None}


def _usual_metrics(loss: Loss) -> Sequence[str]:
    # Other quantiles than the median are not meant to be near the target.
    for names in _USUAL if getattr(loss, "levels", (0.5,)) == (0.5,) else ():
        try:
            list_metrics(names, loss)
        except ParameterError:
            continue
        return names
    return ()


def _coverage(estimator: Any, X: Any, labels: Labels) -> float | None:
    if not has_intervals(estimator):
        return None
    try:
        if hasattr(estimator, "predict_set"):
            sets = estimator.predict_set(X, LEVEL)
            is_covered = sets[np.arange(len(labels)), labels.y[0].astype(int)]
        else:
            lower, upper = (bound.T for bound in estimator.predict_interval(X, LEVEL))
            is_covered = (lower <= labels.y) & (labels.y <= upper)
    except DataError:  # too few rows calibrated it for this level
        return None
    return float(labels.allreduce_mean(is_covered).mean())


def _best_constant(name: str, labels: Labels, constant: Floats, is_scaled: bool) -> Floats:
    """One target's constant, shifted or scaled to suit a metric: for MAE, to the median."""
    ((_, _, measure),) = bind_metrics(name, Squared(), labels)
    step = constant if is_scaled else np.ones_like(constant)
    low, high = np.quantile((labels.y - constant) / step, [0, 1])

    def moved(share: float) -> Floats:
        return constant + step * (low + share * (high - low))

    # The search is over shares of the range, so that it works at any scale.
    best = minimize_scalar(
        lambda share: measure(moved(share)), bounds=(0, 1), options={"xatol": 1e-15}
    )
    return moved(best.x)


def _baseline(name: str, loss: Loss, labels: Labels, constants: Floats) -> float:
    """A metric's best score without the columns. `constants` are the best for the model's loss."""
    best = [
        _best_constant(name, replace(labels, y=y[None]), constant[None], loss.link is Link.LOG)
        for y, constant in zip(labels.y, constants, strict=True)
    ]
    ((_, _, measure),) = bind_metrics(name, Squared(n_targets=len(best)), labels)
    return measure(np.vstack(best))


def score(estimator: Any, dataset: Dataset, extra: Sequence[str] = ()) -> Scores:
    """The usual metrics of the task, the loss's own, and any that were asked for."""
    model = estimator.model_
    given = dataset.arguments()
    with dataset.naming_rows():
        config = config_of(estimator)
        loss, read = read_dataset(config, model, FitArgs(**given))
        configured = [
            name for name in list_metrics(estimator.metric, loss) if isinstance(name, str)
        ]
        names = [*dict.fromkeys([*_usual_metrics(loss), loss.metric, *configured, *extra])]
        found = model.scores(read, loss, names, config.device, config.n_jobs)
        intercept = Ensemble.of(loss.baseline(read.labels, read.offset))
        constant = replace(model, ensemble=intercept, flow=None)
        baseline = constant.scores(read, loss, names, "cpu", 1)
    if model.classes is None and loss.n_levels == 1:
        constants = loss.predictions(read.starting_margins(intercept))
        for name in filter(_NUMERIC.fullmatch, set(names) - {loss.metric}):
            baseline[name] = min(baseline[name], _baseline(name, loss, read.labels, constants))
    scores = Scores(estimator, dataset, {}, {}, {}, _coverage(estimator, dataset.X, read.labels))
    for name in names:
        plain = _PLAIN_NAMES.get(name, name)
        is_accuracy = plain == "accuracy"
        scores.model[plain] = 1 - found[name] if is_accuracy else found[name]
        scores.baseline[plain] = 1 - baseline[name] if is_accuracy else baseline[name]
        scores.is_greater_better[plain] = is_accuracy or is_greater_better(name, name)
    return scores


def importance_shares(estimator: Any) -> dict[str, float]:
    """Each column's share of the model's importance, largest first."""
    amounts = estimator.importance()
    total = sum(amounts.values()) or 1.0
    return {name: amount / total for name, amount in amounts.items()}


def run(
    model: Path,
    table: Path,
    roles: Roles,
    reading: Reading,
    metrics: Sequence[str],
    report: Path | None,
    n_jobs: int | None,
    as_json: bool,
) -> None:
    """Score a saved model. Columns keep the roles of training, unless given others."""
    check_outputs([report], [model, table])
    estimator = load_model(model, n_jobs)
    names = {**estimator.model_.roles, **roles.by_role()}
    names = {role: given for role, given in names.items() if given != ("",)}
    if "target" not in names:
        raise UsageError(f"{model} does not say which column it predicts; pass --target.")
    if "event" in names and not isinstance(estimator, sw.BoostSurvival):
        raise UsageError(f"--event has no meaning for {model}, which is not a survival model.")
    dataset = read_for(estimator.model_, table, names, reading, roles.drop_unlabelled)
    scores = score(estimator, dataset, metrics)
    terminal.log(*dataset.notes)
    if report:
        from slopewood.cli import report as sections

        sections.write(report, model, estimator, dataset, scores)
    if as_json:
        terminal.show_json({"target": names["target"], **scores.to_json()})
    else:
        scores.show(f"Scores on the {len(dataset):,} rows of {table.name}")
