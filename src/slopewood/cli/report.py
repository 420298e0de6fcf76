"""The HTML report of `fit` and `evaluate`. All text on the page is escaped."""

import base64
import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from html import escape
from importlib import resources
from pathlib import Path
from typing import Any

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import polars as pl
from matplotlib.axes import Axes
from sklearn.base import is_regressor

import slopewood as sw
from slopewood import plot
from slopewood.cli import evaluate
from slopewood.cli.dataset import Dataset
from slopewood.cli.files import has_intervals
from slopewood.cli.messages import describe, printable
from slopewood.cli.predict import label_text
from slopewood.cli.settings import SETTINGS
from slopewood.config.declaration import non_default
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import params_of
from slopewood.formats import files
from slopewood.model.inspect import margin_name, number_text, read_as
from slopewood.model.schema import ColumnKind
from slopewood.plot import canvas
from slopewood.tables.cells import present, sampled
from slopewood.tables.options import flag_of

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
# The browser draws the text, so it needs no font of matplotlib's.
_SVG = {"svg.fonttype": "none", "svg.hashsalt": "slopewood"}
_NOT_XML = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_EXPLAINED_ROWS = 400
_DRAWN_ROWS = 1500
_N_EFFECTS = 6
_N_WORDS = 10
_MAX_CLASSES = 12
_MAX_COLUMNS = 300


def element(tag: str, text: str, attributes: str = "") -> str:
    """An element that holds text."""
    return f"<{tag}{attributes}>{escape(printable(text))}</{tag}>"


def table(heads: Sequence[str], rows: Iterable[Sequence[str]], align: str) -> str:
    """`align` has an l or an r for each column."""

    def row(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(cells, align, strict=True)
        return f"<tr>{''.join(element(tag, cell, f' class={side}') for cell, side in pairs)}</tr>"

    body = "\n".join(row("td", cells) for cells in rows)
    return f'<div class="table"><table>{row("th", heads)}\n{body}</table></div>'


def picture(ax: Axes, description: str) -> str:
    """A plot as an image, in which nothing can run. Its figure is closed."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    drawn = io.BytesIO()
    with plt.style.context(_SVG), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(drawn, format="svg", metadata={"Date": None})
    plt.close(figure)
    source = base64.b64encode(_NOT_XML.sub(b"?", drawn.getvalue())).decode()
    return f'<img alt="{escape(printable(description))}" src="data:image/svg+xml;base64,{source}">'


def section(title: str, remarks: Sequence[str], parts: Sequence[str]) -> str:
    """Parts side by side, as far as they fit, under a heading and some sentences."""
    head = element("h2", title) + "".join(element("p", remark) for remark in remarks)
    return f'<section>{head}\n<div class="parts">{"".join(parts)}</div></section>'


def page(title: str, subtitle: str, sections: Iterable[str]) -> str:
    """The whole file."""
    style = resources.files(__package__).joinpath("report.css").read_text("utf-8")
    lines = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        f"{element('title', title)}<style>{style}</style></head><body>",
        f"<header>{element('h1', title)}{element('p', subtitle)}</header>",
        *sections,
        "</body></html>\n",
    ]
    return "\n".join(lines)


def _drawn(description: str, draw: Callable[..., Axes], *arguments: Any, **options: Any) -> str:
    try:
        return picture(draw(*arguments, **options), description)
    except (DataError, ParameterError) as error:  # not every plot suits every model
        return element("p", f"{description} is not drawn: {describe(error)}")


def _actual_against_predicted(estimator: Any, dataset: Dataset) -> Axes:
    shown = dataset.where(sampled(len(dataset), _DRAWN_ROWS))
    predicted = estimator.predict(shown.X)
    target = shown.targets[0]
    labels = target.cast(pl.Float64).to_numpy()
    ax = canvas.new_axes(None, 5.0, 4.8)
    ends = min(predicted.min(), labels.min()), max(predicted.max(), labels.max())
    ax.plot(ends, ends, color=canvas.GREY, linestyle="--", linewidth=1)
    ax.scatter(predicted, labels, 12, canvas.BLUE, alpha=0.4, linewidths=0)
    ax.locator_params(nbins=6)
    ax.set(xlabel="prediction", ylabel=canvas.label(target.name, 50))
    canvas.set_title(ax, f"{len(shown):,} rows against their predictions")
    return ax


def _confusion_matrix(estimator: Any, dataset: Dataset) -> str:
    labels = estimator.classes_.tolist()
    actual = dataset.targets[0].to_numpy()
    predicted = estimator.predict(dataset.X)
    rows = [
        [
            label_text(label),
            *(f"{np.sum(predicted[actual == label] == other):,}" for other in labels),
        ]
        for label in labels
    ]
    heads = ["actual class", *(f"predicted {label_text(label)}" for label in labels)]
    return table(heads, rows, "l" + "r" * len(labels))


def _diagnostics(estimator: Any, dataset: Dataset) -> Iterator[str]:
    model = estimator.model_
    X = dataset.X
    y = dataset.arguments()["y"]
    has_one_target = len(dataset.targets) == 1
    if model.classes is not None and has_one_target and len(model.classes) <= _MAX_CLASSES:
        yield _confusion_matrix(estimator, dataset)
    if is_regressor(estimator) and has_one_target and model.n_levels == 1:
        yield _drawn("Targets against predictions", _actual_against_predicted, estimator, dataset)
    if is_regressor(estimator) or hasattr(estimator, "predict_proba"):
        yield _drawn("Calibration", plot.calibration, estimator, X, y)
    if has_intervals(estimator) and hasattr(estimator, "predict_interval"):
        yield _drawn("Prediction intervals", plot.intervals, estimator, X, y, level=evaluate.LEVEL)


def _scores(scores: evaluate.Scores, estimator: Any) -> Iterator[str]:
    source = f"On the {scores.n_rows:,} rows of {scores.dataset.path.name}."
    if scores.estimator.model_ is not estimator.model_:
        source = (
            f"On {scores.n_rows:,} rows that were held out of a trial fit. The saved model was "
            "then fitted to all rows in the same way."
        )
    remarks = [
        source,
        "The baseline is the best that one can do by giving every row the same prediction.",
        *scores.remarks(),
    ]
    yield section("Scores", remarks, [table(evaluate.HEADS, scores.rows(), "lrrl")])
    if parts := [*_diagnostics(scores.estimator, scores.dataset)]:
        yield section("Predicted and actual values", ["On the same rows."], parts)


def _words(explanation: Any, column: int) -> str:
    """The words of a text column with the largest total effect. Each is in several rows."""
    names, name = explanation.output_names, explanation.schema.name(column)
    rows = []
    for output, label in enumerate(names[:_MAX_CLASSES]):
        effects = defaultdict(list)
        for row in range(len(explanation.values)):
            for word, effect in explanation.words(
                row, name if explanation.schema.names else column, output
            ).items():
                effects[word].append(effect)
        totals = {word: sum(found) for word, found in effects.items() if len(found) > 2}
        ranked = sorted(totals, key=totals.__getitem__)
        raising = [word for word in reversed(ranked[-_N_WORDS:]) if totals[word] > 0]
        lowering = [word for word in ranked[:_N_WORDS] if totals[word] < 0]
        if totals:
            rows.append([label if len(names) > 1 else "", ", ".join(raising), ", ".join(lowering)])
    return table([name, "raise it", "lower it"], rows, "lll")


def _drivers(estimator: Any, dataset: Dataset) -> Iterator[str]:
    X = dataset.where(sampled(len(dataset), _EXPLAINED_ROWS)).loaded().X
    explanation = estimator.explain(X)
    margin = margin_name(explanation.link)
    remark = f"SHAP values of {len(X):,} rows: what each column adds to the {margin}."
    parts = [
        _drawn("Importance of the columns", plot.importance, explanation),
        _drawn("Each row's SHAP values", plot.beeswarm, explanation),
    ]
    yield section("Which columns matter", [remark], parts)
    schema = estimator.model_.schema
    if tables := [_words(explanation, index) for index in schema.text_columns]:
        remark = "The words that most often raise or lower a text's score in these rows."
        yield section("Which words matter", [remark], tables)
    free_text = {schema.name(j) for j in schema.text_columns if not schema.column(j).categories}
    used = [name for name, size in explanation.importance().items() if size > 0]
    top = [name for name in used if name not in free_text][:_N_EFFECTS]
    columns = top if estimator.model_.schema.names else map(explanation.feature_names.index, top)
    output = 0 if len(explanation.output_names) > len(canvas.COLOURS) else None
    parts = [
        _drawn(f"The effect of {name}", plot.effect, estimator, X, column, output=output, top=12)
        for name, column in zip(top, columns, strict=True)
    ]
    if parts:
        remark = (
            "Partial dependence: the prediction as one column changes and the others stay fixed."
        )
        yield section("How each column affects the prediction", [remark], parts)


def _describe(column: pl.Series, kind: str) -> list[str]:
    filled = column.filter(present(column)).alias("value")
    values = ""
    if len(filled) and kind not in ColumnKind.__members__.values():
        values = f"{filled.n_unique():,} different"  # single rows' strings are not for sharing
    elif len(filled) and kind == ColumnKind.CATEGORIES:
        counts = filled.value_counts(name="n").sort("n", "value", descending=[True, False])
        commonest = ", ".join(str(label)[:40] for label in counts["value"][:4])
        values = f"{counts.height:,}: {commonest}{', …' if counts.height > 4 else ''}"
    elif len(filled):
        ends = (filled.min(), filled.max())
        texts = (number_text(end) if isinstance(end, float) else str(end) for end in ends)
        values = " to ".join(text.removesuffix(" 00:00:00") for text in texts)
    return [column.name, kind, f"{len(column) - len(filled):,}", values]


def _columns(estimator: Any, dataset: Dataset) -> str:
    schema = estimator.model_.schema
    shares = evaluate.importance_shares(estimator)
    kinds = {name: read_as(schema, index) for index, name in enumerate(dataset.inputs)}
    rows = [
        [*_describe(dataset.column(name), kinds[name]), f"{share:.1%}"]
        for name, share in [*shares.items()][:_MAX_COLUMNS]
    ]
    remarks = [f"As they were read from {dataset.path.name}.", *dataset.notes]
    if len(shares) > _MAX_COLUMNS:
        remarks.append(f"These are the first {_MAX_COLUMNS} of {len(shares):,}.")
    heads = ["column", "read as", "rows missing", "values", "importance"]
    return section("Columns", remarks, [table(heads, rows, "llrlr")])


def _settings(estimator: Any) -> str:
    rows = [
        (flag_of(name), str(value))
        for name, value in non_default(params_of(estimator)).items()
        if name in SETTINGS and name != "verbose"
    ]
    roles = estimator.model_.roles
    rows[:0] = [(flag_of(role), name) for role, names in roles.items() for name in names]
    remark = f"Every other parameter has its default in slopewood {sw.__version__}."
    return section("Settings", [remark], [table(["flag", "value"], rows, "ll")])


def write(
    path: Path, model: Path, estimator: Any, dataset: Dataset, scores: evaluate.Scores | None
) -> None:
    """Write the report on a model and the table that it was fitted to or scored on."""
    matplotlib.use("agg")
    sections = [
        *(_scores(scores, estimator) if scores else ()),
        *_drivers(estimator, dataset),
        _columns(estimator, dataset),
    ]
    if estimator.model_.schema.profile is not None:  # another library's settings are not known
        sections.append(_settings(estimator))
    facts = [
        model.name,
        f"{type(estimator).__name__} of {estimator.model_.ensemble.n_trees:,} trees",
        f"{len(dataset):,} rows and {len(dataset.inputs):,} inputs in {dataset.path.name}",
    ]
    title = f"Predicting {' and '.join(dataset.roles['target'])}"
    files.write(path, page(title, " · ".join(facts), sections).encode())
