"""Feature importance, and plots of SHAP values for one row and for many."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from scipy.stats import rankdata

from slopewood._runtime.arrays import Floats, Ints
from slopewood.errors import DataError, ParameterError
from slopewood.explain.explanation import Explanation
from slopewood.explain.importance import default_kind
from slopewood.model.inspect import margin_name, number_text
from slopewood.model.model import Link
from slopewood.model.schema import ColumnKind
from slopewood.plot import canvas
from slopewood.plot.canvas import BLUE, GREEN, GREY, INK, ORANGE

_LOW_TO_HIGH = LinearSegmentedColormap.from_list("low to high", [BLUE, "#b9a3c4", ORANGE])
_MAX_DOTS = 2000
_SWARM_BINS = 80
_MEASURES = {
    "effect": "share of the effect on predictions",
    "gain": "share of the gain",
    "cover": "share of the cover",
    "count": "number of splits",
}


def _others(n_others: int) -> str:
    return f"{n_others:,} other column{'s' * (n_others > 1)}"


def importance(
    source: Any, kind: str | None = None, *, top: int = 15, ax: Axes | None = None
) -> Axes:
    """Feature importance: the columns that matter most, as bars.

    Parameters
    ----------
    source : fitted estimator or Explanation
        For an explanation, a bar is the mean absolute SHAP value of a column.
    kind : "effect", "gain", "cover" or "count", optional
        The measure for an estimator, as for its `importance` method.
    top : int
        The maximum number of columns to show.
    """
    canvas.check_count("top", top)
    if isinstance(source, Explanation):
        if kind is not None:
            raise ParameterError.of("{kind} is for a fitted estimator, not for an explanation.")
        amounts = source.importance()
        measure = f"mean effect on the {margin_name(source.link)}"
    else:
        canvas.fitted(source)
        amounts = source.importance(kind)
        measure = _MEASURES[kind or default_kind(source.model_.explainer)]
    names = list(amounts)[:top]
    sizes = np.array([*amounts.values()])
    is_share = measure.startswith("share")
    sizes = sizes / (sizes.sum() or 1) if is_share else sizes
    ax = canvas.row_axes(ax, canvas.labels(names, amounts))
    bars = ax.barh(range(len(names)), sizes[:top], 0.7, color=BLUE)
    texts = [f"{size:.1%}" if is_share else number_text(size, 3) for size in sizes[:top]]
    ax.bar_label(bars, texts, padding=3, fontsize=9)
    ax.set_xlim(0, 1.15 * (sizes.max(initial=0) or 1))
    ax.set_xticks([])
    ax.spines["bottom"].set_visible(False)
    which = f", top {top} of {len(sizes):,} columns" * (len(sizes) > top)
    canvas.set_title(ax, f"Importance{which}")
    ax.set_xlabel(measure, loc="left")
    return ax


def _checked(explanation: Any, top: int) -> tuple[Floats, Floats]:
    """The values and the base, each with an axis of outputs."""
    if not isinstance(explanation, Explanation):
        raise ParameterError.of(
            "{explanation} must be the result of model.explain(X); got {}.",
            type(explanation).__name__,
        )
    canvas.check_count("top", top)
    if not len(explanation.values):
        raise DataError("the explanation has no rows.")
    return np.atleast_3d(explanation.values), explanation.base.reshape(len(explanation.base), -1)


def _output_text(explanation: Explanation, output: int) -> str:
    is_class = explanation.link in (Link.LOGIT, Link.SOFTMAX)
    name = canvas.shortened(explanation.output_names[output], 30)
    if len(explanation.output_names) == 1:
        return ""
    return f", {'class' if is_class else 'output'} {name}"


def _cell_labels(explanation: Explanation, row: int, columns: Ints) -> list[str]:
    shorten = canvas.shortener(explanation.feature_names, 40)
    labels = []
    for column in columns:
        name = shorten(explanation.feature_names[column])
        cell = canvas.shortened(explanation.cell_text(row, column, 4), 36)
        gap = " " if len(name) + len(cell) < 36 else "\n"
        labels.append(canvas.literal(f"{name}{gap}= {cell}"))
    return labels


def _draw_steps(ax: Axes, base: float, steps: Floats) -> None:
    """A bar for each step, which begins where the one above ends."""
    stops = base + steps.cumsum()
    places = np.arange(len(steps))
    ax.barh(places, steps, 0.7, stops - steps, color=np.where(steps > 0, ORANGE, BLUE).tolist())
    ax.vlines(stops[:-1], places[:-1], places[1:], GREY, linewidth=0.8)
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}
    for place, step, stop in zip(places, steps, stops, strict=True):
        text = "+" * int(step > 0) + number_text(step, 3).replace("-", "−")
        where = max(stop, stop - step), place
        ax.annotate(
            text, where, (4, 0), textcoords="offset points", va="center", fontsize=9, bbox=backing
        )
    ax.axvline(base, color=GREY, linestyle="--", linewidth=1, zorder=0)
    low = stops.min(initial=base)
    high = stops.max(initial=base)
    room = high - low or 1.0
    ax.set_xlim(low - 0.04 * room, high + 0.2 * room)
    ax.locator_params("x", nbins=5)


def waterfall(
    explanation: Explanation,
    row: int = 0,
    *,
    output: Any = None,
    top: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """One row's SHAP values: how each column moves its raw score away from the base value.

    Parameters
    ----------
    explanation : the result of `model.explain(X)`
    row : int
        A position in `X`.
    output : class, quantile level or position, optional
        By default, the most probable class or the first output.
    top : int
        The maximum number of columns to show; the others share one bar.
    """
    values, bases = _checked(explanation, top)
    if not isinstance(row, int | np.integer) or not -len(values) <= row < len(values):
        raise ParameterError.of(
            "{parameter} must be a position below {:,}; got {!r}.",
            len(values),
            row,
            parameter="row",
        )
    margins = bases[row] + values[row].sum(axis=0)
    if output is not None:
        chosen = canvas.find_output(explanation.output_names, output)
    else:
        chosen = int(margins.argmax()) if explanation.link is Link.SOFTMAX else 0
    if not np.isfinite(margins[chosen]):
        raise DataError.of(
            "row {row} has no exposure, so its raw score is minus infinity.", row=row
        )
    reasons = explanation.reasons
    order = reasons[np.argsort(-np.abs(values[row, reasons, chosen]), kind="stable")]
    steps = values[row, order, chosen]
    base = bases[row, chosen] + np.delete(values[row, :, chosen], reasons).sum()
    labels = _cell_labels(explanation, row, order[:top])
    if len(order) > top:
        steps = np.append(steps[:top], steps[top:].sum())
        labels.append(_others(len(order) - top))
    ax = canvas.row_axes(ax, labels)
    _draw_steps(ax, base, steps)
    ax.axvline(margins[chosen], color=INK, linewidth=1, zorder=0)
    ax.set_xlabel(margin_name(explanation.link))
    start = "the base" if explanation.schema.exposure is None else "its exposure's base"
    journey = f"from {start} {number_text(base, 4)} to {number_text(margins[chosen], 4)}"
    canvas.set_title(ax, f"Row {row}{_output_text(explanation, chosen)}: {journey}")
    return ax


def _swarm(values: Floats, width: float) -> Floats:
    """Heights within ±0.4 that pile up the dots of each narrow range."""
    bins: Ints = np.round(values / width).astype(np.int64)
    shuffled = np.random.default_rng(0).permutation(len(values))
    order = shuffled[np.argsort(bins[shuffled], kind="stable")]
    ranks = np.empty(len(values))
    ranks[order] = np.arange(len(values)) - np.searchsorted(bins[order], bins[order])
    heights = (ranks + 1) // 2 * (-1) ** ranks
    return 0.4 * heights / np.abs(heights).max(initial=5)


def _by_rank(cells: Floats) -> Floats:
    """A colour for each cell, by its rank. By value, a few outliers would make the rest alike."""
    ranks = rankdata(cells, nan_policy="omit")
    ranks -= np.fmin.reduce(ranks, initial=len(ranks))
    return _LOW_TO_HIGH(ranks / (np.fmax.reduce(ranks, initial=0) or 1))


def _draw_key(ax: Axes, unranked: dict[str, str]) -> None:
    """The scale of ranks, and the colours of cells that have none."""
    bar = ax.figure.colorbar(ScalarMappable(cmap=_LOW_TO_HIGH), ax=ax, ticks=[0, 1], aspect=35)
    bar.set_ticklabels(["low", "high"])
    bar.set_label("the column's value", labelpad=-18)
    bar.ax.spines["outline"].set_visible(False)
    if unranked:
        dots = [ax.scatter([], [], 14, colour) for colour in unranked.values()]
        ax.legend(dots, [*unranked], loc="lower right", frameon=False, fontsize=9, handletextpad=0)


def beeswarm(
    explanation: Explanation, *, output: Any = None, top: int = 12, ax: Axes | None = None
) -> Axes:
    """A dot for each row and column: its SHAP value, coloured by the rank of the column's value.

    Parameters
    ----------
    explanation : the result of `model.explain(X)`
        A sample of 2,000 of its rows is drawn.
    output : class, quantile level or position, optional
        The first by default.
    top : int
        The maximum number of columns to show.
    """
    values = _checked(explanation, top)[0]
    chosen = 0 if output is None else canvas.find_output(explanation.output_names, output)
    rows = np.flatnonzero(np.isfinite(values[:, :, chosen]).all(axis=1))
    order = np.argsort(-np.abs(values[rows, :, chosen]).sum(axis=0), kind="stable")
    order = order[np.isin(order, explanation.reasons)]
    rows = rows[canvas.sample(len(rows), _MAX_DOTS)]
    shown = order[:top]
    effects = values[:, :, chosen][np.ix_(rows, shown)]
    names = explanation.feature_names
    ax = canvas.row_axes(ax, canvas.labels([names[j] for j in shown], names))
    ax.axvline(0, color=GREY, linewidth=0.8, zorder=0)
    width = (np.abs(effects).max(initial=0) or 1.0) / _SWARM_BINS
    unranked = {}
    for place, column in enumerate(shown):
        cells = explanation.data[rows, column]
        colours = _by_rank(cells)
        is_missing = np.isnan(cells)
        kind = explanation.schema.column(int(explanation.columns[column])).kind
        if kind is ColumnKind.CATEGORIES:
            colours[:] = to_rgba(GREEN)
            unranked["category"] = GREEN
        if is_missing.any():
            colours[is_missing] = to_rgba(INK)
            unranked["missing"] = INK
        heights = place + _swarm(effects[:, place], width)
        ax.scatter(effects[:, place], heights, 7, colours, linewidths=0, rasterized=True)
    _draw_key(ax, unranked)
    ax.locator_params("x", nbins=5)
    ax.set_xlabel(f"effect on the {margin_name(explanation.link)}")
    which = f", top {top} of {len(order):,} columns" * (len(order) > top)
    canvas.set_title(ax, f"{len(rows):,} rows{_output_text(explanation, chosen)}{which}")
    return ax
