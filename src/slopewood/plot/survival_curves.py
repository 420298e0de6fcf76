"""Survival curves, beside Kaplan-Meier estimates of what happened."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from slopewood._runtime.arrays import Floats
from slopewood.data import arguments
from slopewood.errors import DataError, ParameterError
from slopewood.plot import canvas
from slopewood.uncertainty.survival import read_times

_N_TIMES = 200


def _read_outcomes(y: Any, n_rows: int) -> Floats:
    outcomes = arguments.read_times(y, n_rows)
    if (is_interval := (outcomes[0] < outcomes[1]) & (outcomes[1] < np.inf)).any():
        raise DataError.of(
            "a Kaplan-Meier curve needs events and right-censored times, but row {row} of {y} is "
            "an interval. Leave out {y}.",
            row=is_interval.argmax(),
        )
    return outcomes


def _draw_kaplan_meier(ax: Axes, outcomes: Floats, colour: str) -> None:
    estimate = stats.ecdf(stats.CensoredData.right_censored(outcomes[0], outcomes[1] == np.inf)).sf
    points = np.append(0, estimate.quantiles), np.append(1, estimate.probabilities)
    ax.step(*points, where="post", color=colour, linewidth=1, linestyle=":")


def survival(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    times: Any = None,
    groups: int = 4,
    start_margin: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Survival curves: one for each of a few rows, or the mean curve of each risk group.

    Parameters
    ----------
    model : fitted BoostSurvival
    X, y : rows and, if known, their outcomes
        With `y`, each group's Kaplan-Meier curve is drawn too.
    times : array, optional
        Where to evaluate the curves. By default they end at the last time in `y`. Without `y`, they
        end at a Cox model's last event, or at twice the rows' median AFT prediction.
    groups : int
        The maximum number of curves. More rows are split by risk into groups of equal size.
    """
    baseline = canvas.fitted(model).baseline_hazard
    if not hasattr(model, "predict_survival"):
        raise ParameterError(f"a {type(model).__name__} has no survival curves.")
    canvas.check_count("groups", groups)
    if not len(predicted := model.predict(X, start_margin)):
        raise DataError.of("{X} has no rows.")
    outcomes = None if y is None else _read_outcomes(y, len(predicted))
    if times is None:
        end = baseline.times[-1] if baseline else 2 * np.median(predicted)
        times = np.linspace(0, end if outcomes is None else outcomes[0].max(), _N_TIMES)
    if not len(times := np.sort(read_times(times))):
        raise DataError.of("{times} is empty.")
    curves = model.predict_survival(X, times, start_margin)
    order = np.argsort(predicted if baseline else -predicted, kind="stable")
    ax = canvas.new_axes(ax)
    for index, rows in enumerate(np.array_split(order, min(groups, len(order)))):
        colour = canvas.COLOURS[index % len(canvas.COLOURS)]
        name = f"row {rows[0]}" if len(order) <= groups else f"risk group {index + 1} of {groups}"
        style = "steps-post" if baseline else "default"
        ax.plot(times, curves[rows].mean(axis=0), color=colour, drawstyle=style, label=name)
        if outcomes is not None:
            _draw_kaplan_meier(ax, outcomes[:, rows], colour)
    if outcomes is not None:
        ax.plot([], [], color=canvas.INK, linewidth=1, linestyle=":", label="Kaplan-Meier")
    ax.grid(axis="y", color=canvas.SHADE)
    ax.set(
        xlabel="time", ylabel="probability of no event", xlim=(0, times[-1] or 1), ylim=(0, 1.02)
    )
    ax.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(1, 1))
    canvas.set_title(ax, "Survival curves")
    return ax
