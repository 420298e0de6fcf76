"""Scores by round."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from slopewood.errors import ParameterError
from slopewood.metrics.registry import bind_metrics
from slopewood.plot import canvas


def _recorded(model: Any, metric: Any) -> tuple[str, dict[str, list[float]]]:
    sets = model.evals_result_
    if not sets:
        raise ParameterError(
            "this model has no record of scores. Fit it with eval_set or early_stopping_rounds, "
            "or pass X and y to score each round now."
        )
    name = [*sets[-1]][-1] if metric is None else metric
    if not isinstance(name, str) or name not in sets[-1]:
        raise ParameterError(f"metric must be one of those recorded, {[*sets[-1]]}; got {name!r}.")
    labels = ["validation rows"] if len(sets) == 1 else [f"eval_set {i}" for i in range(len(sets))]
    return name, {label: own[name] for label, own in zip(labels, sets, strict=True)}


def _scored(
    model: Any, X: Any, y: Any, metric: Any, start_margin: Any, group: Any
) -> tuple[str, list[float]]:
    fitted = model.model_
    loss, rows = model._read_examples(fitted, None, X, y, None, start_margin, group)
    name, _, score = bind_metrics(model.metric if metric is None else metric, loss, rows.labels)[-1]
    # A metric of change is measured from its first call.
    score(fitted.ensemble.starting_margins(len(rows.labels), rows.start_margin, rows.offset))
    stages = model._staged_margins(X, start_margin)
    # Rows without exposure have no weight, but their infinite margins would spoil a sum.
    return name, [score(np.nan_to_num(margin, neginf=0.0)) for margin in stages]


def learning_curve(
    model: Any,
    X: Any = None,
    y: Any = None,
    *,
    metric: Any = None,
    start_margin: Any = None,
    group: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The score after each round: as `fit` recorded it, or else on the rows given.

    Parameters
    ----------
    model : fitted estimator
    X, y : optional
        Rows to score, with `start_margin` and `group` if the model needs them.
    metric : optional
        By default, the model's last.
    """
    n_rounds = canvas.fitted(model).ensemble.n_rounds
    if (X is None) != (y is None):
        raise ParameterError("give both X and y, or neither.")
    if X is None:
        name, curves = _recorded(model, metric)
    else:
        name, scores = _scored(model, X, y, metric, start_margin, group)
        curves = {"the rows given": scores}
    ax = canvas.new_axes(ax)
    for index, (which, scores) in enumerate(curves.items()):
        colour = canvas.COLOURS[index % len(canvas.COLOURS)]
        marker = "." if len(scores) < 30 else ""
        ax.plot(np.arange(len(scores)) + 1, scores, marker=marker, color=colour, label=which)
    # A blend records the trial of its heaviest member, whose rounds are not the model's.
    is_trial = X is None and "members" in getattr(model, "recipe_", {})
    if n_rounds < len(scores) and not is_trial:
        ax.axvline(n_rounds, color=canvas.GREY, linestyle="--", label=f"{n_rounds:,} rounds kept")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color=canvas.SHADE)
    ax.set(xlabel="round", ylabel=canvas.label(name))
    ax.legend(frameon=False)
    canvas.set_title(ax, "Learning curve" + " of the main member's trial" * is_trial)
    return ax
