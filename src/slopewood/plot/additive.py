"""The shape functions of an additive model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from slopewood._runtime.arrays import Floats, Ints
from slopewood.ebm.terms import BAND_LEVEL, Axis, Shape
from slopewood.errors import ParameterError
from slopewood.model.inspect import DATE_KINDS, margin_name, number_text, value_text
from slopewood.model.schema import Column, Schema
from slopewood.plot import canvas
from slopewood.plot.canvas import BLUE, GREY, INK, ORANGE, DataRange, on_axis, shade_beyond

_DOWN_TO_UP = LinearSegmentedColormap.from_list("down to up", [BLUE, "white", ORANGE])
_PANELS_ACROSS = 3
_MAX_CATEGORIES = 12
_MAX_TICKS = 5
_BEYOND = 0.08  # of the training range, shown past each end


def _cell_ticks(axis: Axis, cells: Ints) -> list[str]:
    shorten = canvas.shortener(axis.labels, 22)
    return [canvas.literal(shorten(axis.labels[cell])) for cell in cells]


def _edge_ticks(column: Column, edges: Floats) -> list[str]:
    """As few digits, or as little of a date, as tell the edges apart."""
    is_date = column.kind in DATE_KINDS
    for digits in 3, 4, 6, 9:
        texts = [value_text(column, edge, digits) for edge in edges]
        texts = [text.split()[0] for text in texts] if is_date and digits == 3 else texts
        if len(set(texts)) == len(texts):
            break
    return texts


def _edges(schema: Schema, index: int, axis: Axis) -> Floats:
    return np.empty(0) if axis.edges is None else axis.edges - schema.column(index).origin


def _shown_cells(schema: Schema, index: int, axis: Axis) -> Ints:
    """All ranges or the commonest categories, and the cell for missing values if there were any."""
    n_cells = len(axis.labels)
    n_shown = min(len(axis.categories), _MAX_CATEGORIES) if axis.edges is None else n_cells - 1
    cells = [*range(n_shown)]
    if axis.edges is None and len(axis.categories) < len(schema.column(index).categories):
        cells.append(n_cells - 2)
    has_missing = DataRange.of(schema, index, np.empty(0)).has_missing
    return np.array(cells + [n_cells - 1] * has_missing)


def _draw_steps(
    ax: Axes, schema: Schema, index: int, axis: Axis, values: Floats, band: Floats | None
) -> None:
    column = schema.column(index)
    edges = _edges(schema, index, axis)
    data_range = DataRange.of(schema, index, edges)
    room = _BEYOND * (data_range.high - data_range.low or 1.0)
    first, last = data_range.low - room, data_range.high + room
    x = on_axis(
        column, np.concatenate([[first], edges.clip(first, last), [last]]), data_range.high
    )[0]
    ax.step(x, np.append(values[:-1], values[-2]), where="post", color=BLUE)
    if band is not None:
        low, high = np.column_stack([band[:, :-1], band[:, -2]])
        ax.fill_between(x, low, high, step="post", color=BLUE, alpha=0.25, linewidth=0, zorder=1.5)
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    ax.set_xlabel(shade_beyond(ax, column, data_range, first, last).strip(" ()"))
    if data_range.has_missing:
        line = ax.axhline(values[-1], color=ORANGE, linestyle="--", linewidth=1)
        ax.legend([line], ["if missing"], frameon=False, fontsize=8)
        if band is not None:
            ax.axhspan(*band[:, -1], color=ORANGE, alpha=0.12, linewidth=0)


def _draw_bars(
    ax: Axes, schema: Schema, index: int, axis: Axis, values: Floats, band: Floats | None
) -> None:
    cells = _shown_cells(schema, index, axis)
    cells = cells[np.argsort(values[cells], kind="stable")]
    colours = np.where(values[cells] > 0, ORANGE, BLUE).tolist()
    ax.barh(range(len(cells)), values[cells], 0.7, color=colours)
    if band is not None:
        ax.hlines(range(len(cells)), band[0, cells], band[1, cells], INK, linewidth=1)
    ax.set_yticks(range(len(cells)), _cell_ticks(axis, cells))
    ax.axvline(0, color=GREY, linewidth=0.6)
    ax.locator_params("x", nbins=_MAX_TICKS)
    if (n_categories := len(axis.categories)) > _MAX_CATEGORIES:
        ax.set_xlabel(f"the {_MAX_CATEGORIES} commonest of {n_categories:,}", fontsize=8)


def _ticks(schema: Schema, index: int, axis: Axis, cells: Ints) -> tuple[list[float], list[str]]:
    """Cells are drawn equally wide, so a numeric axis is marked at some of its edges."""
    if axis.edges is None:
        return [*(np.arange(len(cells)) + 0.5)], _cell_ticks(axis, cells)
    edges = _edges(schema, index, axis)
    has_missing = len(cells) == len(axis.labels)
    step = -(-len(edges) // _MAX_TICKS) or 1
    marked = range((step - 1) // 2, len(edges) - step // 2 * has_missing, step)
    places = [at + 1.0 for at in marked] + [len(cells) - 0.5] * has_missing
    return places, _edge_ticks(schema.column(index), edges[marked]) + ["missing"] * has_missing


def _draw_pair(
    ax: Axes, schema: Schema, indices: list[int], shape: Shape, values: Floats, band: Floats | None
) -> None:
    sides = [*zip(indices, shape.axes, strict=True)]
    across, up = (_shown_cells(schema, *side) for side in sides)
    mesh = ax.pcolormesh(values[np.ix_(across, up)].T, cmap=_DOWN_TO_UP, norm=CenteredNorm())
    if band is not None:
        is_unsure = ((band[0] <= 0) & (band[1] >= 0))[np.ix_(across, up)].T
        hatched = np.ma.masked_where(~is_unsure, is_unsure)
        ax.pcolor(hatched, hatch="////", facecolor="none", edgecolor=GREY, linewidth=0)
    ax.figure.colorbar(mesh, cax=ax.inset_axes((1.03, 0, 0.04, 1))).ax.tick_params(labelsize=8)
    places, texts = _ticks(schema, *sides[0], across)
    if sum(map(len, texts)) > 28:
        ax.set_xticks(places, texts, rotation=40, ha="right", rotation_mode="anchor")
    else:
        ax.set_xticks(places, texts)
    ax.set_yticks(*_ticks(schema, *sides[1], up))
    across_name, up_name = map(canvas.shortener(schema.names or (), 24), shape.columns)
    ax.set_xlabel(canvas.literal(across_name), fontsize=9)
    ax.set_ylabel(canvas.literal(up_name), fontsize=9)


def _choose(found: list[Shape], terms: Sequence[str] | str | None, top: int) -> list[Shape]:
    if terms is None:
        return found[:top]
    by_name = {shape.name: shape for shape in found}
    names = [terms] if isinstance(terms, str) else terms
    for name in names:
        if name not in by_name:
            raise ParameterError.of("{terms} names {!r}, which is not one of model.shapes().", name)
    return [by_name[name] for name in names]


def shapes(
    model: Any,
    terms: Sequence[str] | str | None = None,
    *,
    top: int = 9,
    output: Any = None,
    level: float | None = None,
) -> Figure:
    """A panel for each term of an additive model: what it adds to the raw score.

    Confidence bands are shaded around curves, and drawn as lines on bars. The cells of a pair are
    hatched where their band includes 0.

    Parameters
    ----------
    model : fitted AdditiveRegressor or AdditiveClassifier
    terms : names from `model.shapes()`, optional
        By default, the `top` most important.
    output : class or position, optional
        The first by default.
    level : float, optional
        The confidence level of the bands, as for `model.shapes`.
    """
    fitted = canvas.fitted(model)
    canvas.check_count("top", top)
    if not hasattr(model, "shapes"):
        raise ParameterError(f"a {type(model).__name__} has no shapes; use plot.effect for it.")
    schema = fitted.schema
    names = fitted.output_names()
    chosen = 0 if output is None else canvas.find_output(names, output)
    if not (shown := _choose(model.shapes(level), terms, top)):
        raise ParameterError("there are no terms to draw.")
    n_across = min(_PANELS_ACROSS, len(shown))
    n_down = -(-len(shown) // n_across)
    figure = canvas.new_figure(max(3.7 * n_across, 6), 0.6 + 2.9 * n_down)
    index_of = {schema.name(index): index for index in range(schema.n_columns)}
    shorten = canvas.shortener(schema.names or (), 30)
    # Each panel is laid out alone, so that one's long labels do not squeeze the others.
    panels = figure.subfigures(n_down, n_across, squeeze=False).ravel()
    for panel, shape in zip(panels, shown, strict=False):
        ax = canvas.new_axes(panel.add_subplot())
        ax.tick_params(labelsize=8)
        indices = [index_of[name] for name in shape.columns]
        values = shape.values if len(names) == 1 else shape.values[..., chosen]
        band = None if shape.lower is None else np.array([shape.lower, shape.upper])
        band = band if band is None or len(names) == 1 else band[..., chosen]
        if len(indices) == 2:
            _draw_pair(ax, schema, indices, shape, values, band)
        elif shape.axes[0].edges is None:
            _draw_bars(ax, schema, indices[0], shape.axes[0], values, band)
        else:
            _draw_steps(ax, schema, indices[0], shape.axes[0], values, band)
        name = (" × " if len(shape.name) < 30 else "\n× ").join(map(shorten, shape.columns))
        title = f"{name} ({number_text(shape.importance, 3)})"
        panel.suptitle(canvas.literal(title), fontsize=9, fontweight="bold")
    which = f" of {canvas.shortened(names[chosen], 20)}" * (len(names) > 1)
    margin = margin_name(fitted.link) + which
    title = f"What each term adds to the {margin}; grey is beyond the data"
    if band is not None:
        title += f"\n{100 * (level or BAND_LEVEL):g}% confidence bands"
        title += "; that of a hatched cell includes 0" * any(len(s.axes) == 2 for s in shown)
    figure.suptitle(canvas.literal(title), x=0.01, ha="left", fontsize=11)
    return figure
