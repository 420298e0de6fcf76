"""Partial dependence: how predictions change with one column."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from slopewood._runtime.arrays import Floats
from slopewood.data.readers import ColumnValues
from slopewood.data.transforms import derive_from_text
from slopewood.errors import DataError, ParameterError
from slopewood.explain.slopes import tree_sums
from slopewood.model.inspect import value_text
from slopewood.model.model import Link
from slopewood.model.schema import ColumnKind, find_column
from slopewood.plot import canvas
from slopewood.plot.canvas import BLUE, COLOURS, GREY, INK, SHADE, DataRange, on_axis, shade_beyond

_AVERAGED_ROWS = 300
_DRAWN_ROWS = 30
_RUG_ROWS = 1000
_N_POINTS = 240
_BEYOND = 0.15  # of the training range, shown past each end
_CELLS_PER_CALL = 2**22

Predict = Callable[[Floats], Floats]


def _predict_at(model: Any, X: Any, index: int, start_margin: Any) -> tuple[Floats, Predict]:
    """A column's values, and a function from any values to predictions (values, rows, outputs)."""
    fitted = model.model_
    table = fitted.read(X, model.device)
    if not table.n_rows:
        raise DataError.of("{X} has no rows.")
    rows = canvas.sample(table.n_rows, _AVERAGED_ROWS)
    given = fitted.read_start_margin(table, start_margin)
    start = fitted.ensemble.starting_margins(table.n_rows, given, None)[:, rows]
    stored = fitted.explainer.inputs.stored
    cells = table.cells(stored, rows)
    if index in fitted.schema.text_columns and not fitted.schema.column(index).categories:
        raise DataError.of(
            "column {column} holds free text, which has no axis to draw along.",
            column=fitted.schema.name(index),
        )

    def predict(values: Floats) -> Floats:
        parts = []
        n_parts = min(len(values), cells.size * len(values) // _CELLS_PER_CALL + 1)
        for part in np.array_split(values, n_parts):
            columns = dict(zip(stored.tolist(), np.tile(cells.T, len(part)), strict=True))
            columns[index] = part.repeat(len(rows))
            if index in fitted.schema.text_columns:  # an unlisted category has no text
                labels = fitted.schema.column(index).categories
                codes = np.where(columns[index] < len(labels), columns[index], -1).astype(int)
                text = ColumnValues(ColumnKind.CATEGORIES, codes, labels=labels)
                columns |= derive_from_text(fitted.schema, index, text)
            n_rows = len(part) * len(rows)
            sums = tree_sums(fitted.predictor, fitted.schema, columns, n_rows, model.n_jobs)
            predictions = fitted.inverse_link(sums + np.tile(start, len(part)))
            parts.append(predictions.reshape(len(part), len(rows), -1))
        return np.concatenate(parts)

    return table.column(index).astype(np.float64), predict


def _outputs(model: Any, n_drawn: int, output: Any) -> dict[int, str]:
    """The outputs to draw, and their names."""
    names = model.model_.output_names()
    names = names if len(names) == n_drawn else [*map(str, range(n_drawn))]
    if output is None and n_drawn > len(COLOURS):
        raise ParameterError(f"the model has {n_drawn} outputs; choose one with output=.")
    chosen = range(n_drawn) if output is None else [canvas.find_output(names, output)]
    return {index: canvas.literal(canvas.shortened(names[index], 24)) for index in chosen}


def _quantity(model: Any, outputs: dict[int, str], n_drawn: int) -> str:
    name = next(iter(outputs.values()))
    fitted = model.model_
    is_probability = fitted.classes is not None and fitted.link is not Link.IDENTITY
    quantity = "probability" if is_probability else "prediction"
    return (
        f"{quantity} of {name}"
        if len(outputs) == 1 and (is_probability or n_drawn > 1)
        else quantity
    )


def _single_rows(model: Any, predictions: Floats) -> tuple[Floats, str]:
    """Individual conditional expectation (ICE) curves, and a note for their legend.

    They are centred, as rows differ in level by more than most effects. Probabilities are not, as
    they must stay between 0 and 1.
    """
    if model.model_.classes is not None:
        return predictions, ""
    return predictions - predictions.mean(axis=0) + predictions.mean(), ",\nmoved to one level"


def _legend(ax: Axes, names: list[str], marks: list[Any]) -> None:
    others, labels = ax.get_legend_handles_labels()
    place: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    ax.legend([*marks, *others], [*names, *labels], frameon=False, fontsize=9, **place)


def _draw_numbers(
    ax: Axes | None, model: Any, index: int, values: Floats, predict: Predict, output: Any
) -> Axes:
    schema = model.model_.schema
    column = schema.column(index)
    data_range = DataRange.of(schema, index, values)
    if np.isnan(data_range.low):
        raise DataError.of("column {column} has no values to draw.", column=schema.name(index))
    values = values[np.isfinite(values)]
    room = _BEYOND * (data_range.high - data_range.low or 1.0)
    first = min(data_range.low - room, values.min(initial=np.inf))
    last = max(data_range.high + room, values.max(initial=-np.inf))
    first = max(first, 0.0) if index == schema.exposure else first
    # Half of the points go where the rows are, which in a skewed column is a small part.
    known = np.unique(
        np.concatenate([[data_range.low, data_range.high], data_range.deciles, values])
    )
    crowded = np.quantile(known, np.linspace(0, 1, _N_POINTS // 2))
    grid = np.union1d(np.linspace(first, last, _N_POINTS // 2), crowded)
    predictions = predict(grid)
    outputs = _outputs(model, predictions.shape[2], output)
    ax = canvas.new_axes(ax, canvas.WIDTH + 1)
    x = on_axis(column, grid, data_range.high)[0]
    lines = []
    for colour, chosen in zip(COLOURS, outputs, strict=False):
        lines += ax.plot(x, predictions[:, :, chosen].mean(axis=1), color=colour, linewidth=2.2)
    if len(outputs) == 1:
        single, how = _single_rows(model, predictions[:, :, chosen])
        single = single[:, canvas.sample(single.shape[1], _DRAWN_ROWS)]
        thin = ax.plot(x, single, color=BLUE, alpha=0.2, linewidth=0.6, zorder=1)
        thin[0].set_label(f"single rows{how}")
        if data_range.has_missing:
            level = predict(np.array([np.nan]))[0, :, chosen].mean()
            ax.axhline(level, color=canvas.ORANGE, linestyle="--", label="mean if missing")
    rug = on_axis(column, values[canvas.sample(len(values), _RUG_ROWS)], data_range.high)[0]
    rug_transform = ax.get_xaxis_transform()
    ax.plot(
        rug,
        np.full(len(rug), 0.015),
        "|",
        color=INK,
        alpha=0.3,
        transform=rug_transform,
        label="rows",
    )
    unit = shade_beyond(ax, column, data_range, first, last)
    ax.set_xlabel(canvas.label(schema.name(index) + unit, 60))
    ax.set_ylabel(_quantity(model, outputs, predictions.shape[2]))
    _legend(ax, ["mean"] if len(outputs) == 1 else [*outputs.values()], lines)
    return ax


def _draw_categories(
    ax: Axes | None, model: Any, index: int, values: Floats, predict: Predict, output: Any, top: int
) -> Axes:
    schema = model.model_.schema
    column = schema.column(index)
    n_listed = len(column.categories)
    n_shown = min(top, len(column.categories))
    codes = np.array([*range(n_shown), np.nan, n_listed])
    predictions = predict(codes)
    outputs = _outputs(model, predictions.shape[2], output)
    means = predictions.mean(axis=1)
    order = np.append(np.argsort(-means[:n_shown, min(outputs)]), [n_shown, n_shown + 1])
    names = [value_text(column, code) for code in codes[order[:n_shown]]]
    ax = canvas.row_axes(ax, [*canvas.labels(names, names), "(missing)", "(any other)"])
    places = np.arange(len(codes))
    dots = []
    for colour, chosen in zip(COLOURS, outputs, strict=False):
        dots += ax.plot(means[order, chosen], places, "o", color=colour)
    if len(outputs) == 1:
        single, how = _single_rows(model, predictions[order, :, chosen])
        low, high = np.quantile(single, [0.25, 0.75], axis=1)
        ax.hlines(
            places, low, high, BLUE, alpha=0.3, linewidth=3, label=f"middle half of rows{how}"
        )
    if schema.profile is not None and (at := schema.profile.find(index)) is not None:
        shares = schema.profile.spans[["missing", "rare"]][at].item()
        for count, place in enumerate(places[-2:][np.equal(shares, 0)]):
            name = None if count else "no training data"
            ax.axhspan(place - 0.5, place + 0.5, color=SHADE, linewidth=0, zorder=0, label=name)
    ax.grid(axis="y", color=GREY, alpha=0.2)
    ax.locator_params("x", nbins=5)
    ax.set_xlabel(_quantity(model, outputs, predictions.shape[2]))
    ax.set_ylabel(f"the {n_shown} commonest of {n_listed:,}" * (n_shown < n_listed))
    _legend(ax, ["mean"] if len(outputs) == 1 else [*outputs.values()], dots)
    return ax


def effect(
    model: Any,
    X: Any,
    column: Any,
    *,
    output: Any = None,
    top: int = 20,
    start_margin: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Partial dependence: the predictions for the rows of `X` as one column is set to each value.

    The values outside the training data are shaded.

    Parameters
    ----------
    model : fitted estimator
    X : table
        A sample of 300 of its rows is averaged.
    column : name or position
    output : class, quantile level or position, optional
        By default, all are drawn.
    top : int
        The maximum number of categories to show.
    """
    schema = canvas.fitted(model).schema
    canvas.check_count("top", top)
    index = find_column(schema, column, "column")
    values, predict = _predict_at(model, X, index, start_margin)
    if schema.column(index).kind is ColumnKind.CATEGORIES:
        ax = _draw_categories(ax, model, index, values, predict, output, top)
    else:
        ax = _draw_numbers(ax, model, index, values, predict, output)
    shorten = canvas.shortener(schema.names or (), 48)
    canvas.set_title(ax, f"Effect of {shorten(schema.name(index))}")
    return ax
