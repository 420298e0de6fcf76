"""What the report says."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from sklearn.base import is_regressor

import slopewood as sw
from slopewood import plot
from slopewood.cli import scoring
from slopewood.cli.examples import Examples
from slopewood.cli.files import has_intervals
from slopewood.cli.options import flag_of
from slopewood.cli.predicting import label_text
from slopewood.cli.report import markup
from slopewood.cli.settings import SETTINGS
from slopewood.cli.tables.cells import present, sampled
from slopewood.errors import DataError, ParameterError
from slopewood.formats import atomic
from slopewood.model.schema import Kind
from slopewood.model.text import margin_name, number_text
from slopewood.params.declare import is_set
from slopewood.plot import canvas

_EXPLAINED_ROWS = 400
_DRAWN_ROWS = 1500
_N_EFFECTS = 6
_MOST_CLASSES = 12
_MOST_COLUMNS = 300


def _drawn(description: str, draw: Callable[..., Axes], *arguments: Any, **options: Any) -> str:
    try:
        return markup.picture(draw(*arguments, **options), description)
    except (DataError, ParameterError) as error:  # not every plot suits every model
        return markup.element("p", f"{description} is not drawn: {error}")


def _against_truth(estimator: Any, examples: Examples) -> Axes:
    shown = examples.where(sampled(len(examples), _DRAWN_ROWS))
    predicted = estimator.predict(shown.X)
    target = shown.targets[0]
    truth = target.cast(pl.Float64).to_numpy()
    ax = canvas.new_axes(None, 5.0, 4.8)
    ends = min(predicted.min(), truth.min()), max(predicted.max(), truth.max())
    ax.plot(ends, ends, color=canvas.GREY, linestyle="--", linewidth=1)
    ax.scatter(predicted, truth, 12, canvas.BLUE, alpha=0.4, linewidths=0)
    ax.locator_params(nbins=6)
    ax.set(xlabel="prediction", ylabel=canvas.label(target.name, 50))
    canvas.set_title(ax, f"{len(shown):,} rows against their predictions")
    return ax


def _confusions(estimator: Any, examples: Examples) -> str:
    labels = estimator.classes_.tolist()
    truth = examples.targets[0].to_numpy()
    predicted = estimator.predict(examples.X)
    rows = [
        [label_text(own), *(f"{np.sum(predicted[truth == own] == guess):,}" for guess in labels)]
        for own in labels
    ]
    heads = ["true class", *(f"predicted {label_text(label)}" for label in labels)]
    return markup.table(heads, rows, "l" + "r" * len(labels))


def _diagnostics(estimator: Any, examples: Examples) -> Iterator[str]:
    model = estimator.model_
    X = examples.X
    y = examples.arguments()["y"]
    has_one_target = len(examples.targets) == 1
    if model.classes is not None and has_one_target and len(model.classes) <= _MOST_CLASSES:
        yield _confusions(estimator, examples)
    if is_regressor(estimator) and has_one_target and model.n_levels == 1:
        yield _drawn("Targets against predictions", _against_truth, estimator, examples)
    if is_regressor(estimator) or hasattr(estimator, "predict_proba"):
        yield _drawn("Calibration", plot.calibration, estimator, X, y)
    if has_intervals(estimator) and hasattr(estimator, "predict_interval"):
        yield _drawn("Prediction intervals", plot.intervals, estimator, X, y, level=scoring.LEVEL)


def _scores(scores: scoring.Scores, estimator: Any) -> Iterator[str]:
    source = f"On the {scores.n_rows:,} rows of {scores.examples.path.name}."
    if scores.estimator.model_ is not estimator.model_:
        source = (
            f"On {scores.n_rows:,} rows that were held out of a trial fit. The saved model was "
            "then fitted to all rows in the same way."
        )
    remarks = [
        source,
        "The baseline is the best guess that ignores the columns.",
        *scores.remarks(),
    ]
    yield markup.section("Scores", remarks, [markup.table(scoring.HEADS, scores.rows(), "lrrl")])
    if parts := [*_diagnostics(scores.estimator, scores.examples)]:
        yield markup.section("Predictions against the truth", ["On the same rows."], parts)


def _drivers(estimator: Any, examples: Examples) -> Iterator[str]:
    X = examples.where(sampled(len(examples), _EXPLAINED_ROWS)).loaded().X
    why = estimator.explain(X)
    margin = margin_name(why.link)
    remark = f"Shapley values of {len(X):,} rows: what each column adds to the {margin}."
    parts = [
        _drawn("Importance of the columns", plot.importance, why),
        _drawn("Each row's Shapley values", plot.beeswarm, why),
    ]
    yield markup.section("Which columns matter", [remark], parts)
    top = [name for name, size in why.importance().items() if size > 0][:_N_EFFECTS]
    columns = top if estimator.model_.schema.names else map(why.feature_names.index, top)
    output = 0 if len(why.output_names) > len(canvas.COLOURS) else None
    parts = [
        _drawn(f"The effect of {name}", plot.effect, estimator, X, column, output=output, top=12)
        for name, column in zip(top, columns, strict=True)
    ]
    if parts:
        remark = "The prediction as one column changes and the others stay as they are."
        yield markup.section("How they act", [remark], parts)


def _describe(column: pl.Series, kind: Kind) -> list[str]:
    filled = column.filter(present(column)).alias("value")
    values = ""
    if len(filled) and kind is Kind.CATEGORIES:
        counts = filled.value_counts(name="n").sort("n", "value", descending=[True, False])
        commonest = ", ".join(str(label)[:40] for label in counts["value"][:4])
        values = f"{counts.height:,}: {commonest}{', …' if counts.height > 4 else ''}"
    elif len(filled):
        ends = (filled.min(), filled.max())
        texts = (number_text(end) if isinstance(end, float) else str(end) for end in ends)
        values = " to ".join(text.removesuffix(" 00:00:00") for text in texts)
    return [column.name, kind, f"{len(column) - len(filled):,}", values]


def _columns(estimator: Any, examples: Examples) -> str:
    schema = estimator.model_.schema
    shares = scoring.importance_shares(estimator)
    kinds = {name: schema.column(index).kind for index, name in enumerate(examples.inputs)}
    rows = [
        [*_describe(examples.column(name), kinds[name]), f"{share:.1%}"]
        for name, share in [*shares.items()][:_MOST_COLUMNS]
    ]
    remarks = [f"As they were read from {examples.path.name}.", *examples.notes]
    if len(shares) > _MOST_COLUMNS:
        remarks.append(f"These are the first {_MOST_COLUMNS} of {len(shares):,}.")
    heads = ["column", "read as", "rows missing", "values", "importance"]
    return markup.section("Columns", remarks, [markup.table(heads, rows, "llrlr")])


def _settings(estimator: Any) -> str:
    rows = [
        (flag_of(own.name), str(getattr(estimator, own.name)))
        for own in fields(estimator)
        if own.name in SETTINGS and own.name != "verbose" and is_set(estimator, own.name)
    ]
    roles = estimator.model_.roles
    rows[:0] = [(flag_of(role), name) for role, names in roles.items() for name in names]
    remark = f"Every other parameter has its default in slopewood {sw.__version__}."
    return markup.section("Settings", [remark], [markup.table(["flag", "value"], rows, "ll")])


def write(
    path: Path, model: Path, estimator: Any, examples: Examples, scores: scoring.Scores | None
) -> None:
    """Write the report on a model and the table that it was fitted to or scored on."""
    matplotlib.use("agg")
    sections = [
        *(_scores(scores, estimator) if scores else ()),
        *_drivers(estimator, examples),
        _columns(estimator, examples),
    ]
    if estimator.model_.schema.profile is not None:  # another library's settings are not known
        sections.append(_settings(estimator))
    facts = [
        model.name,
        f"{type(estimator).__name__} of {estimator.model_.ensemble.n_trees:,} trees",
        f"{len(examples):,} rows and {len(examples.inputs):,} inputs in {examples.path.name}",
    ]
    title = f"Predicting {' and '.join(examples.roles['target'])}"
    atomic.write(path, markup.page(title, " · ".join(facts), sections).encode())
