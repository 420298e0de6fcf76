"""Plots of a model against known targets: learning curves, calibration and coverage."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from sklearn.base import is_regressor

from slopewood._runtime.arrays import Array, Floats
from slopewood.data.arguments import FitArgs, read_targets
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import config_of
from slopewood.metrics.registry import bind_metrics
from slopewood.plot import canvas
from slopewood.plot.canvas import BLUE, GREY, INK, ORANGE
from slopewood.training.reading import read_dataset
from slopewood.training.tasks import task_of

_Z = 1.96  # for 95% limits
_MAX_INTERVALS = 250


def _recorded(model: Any, metric: Any) -> tuple[str, dict[str, list[float]]]:
    sets = model.evals_result_
    if not sets:
        raise ParameterError.of(
            "this model has no record of scores. Fit it with {eval_set} or "
            "{early_stopping_rounds}, or pass {X} and {y} to score each round now."
        )
    name = [*sets[-1]][-1] if metric is None else metric
    if not isinstance(name, str) or name not in sets[-1]:
        raise ParameterError.of(
            "{metric} must be one of those recorded, {}; got {!r}.", [*sets[-1]], name
        )
    labels = ["validation rows"] if len(sets) == 1 else [f"eval_set {i}" for i in range(len(sets))]
    return name, {label: scores[name] for label, scores in zip(labels, sets, strict=True)}


def _scored(
    model: Any, X: Any, y: Any, metric: Any, start_margin: Any, group: Any
) -> tuple[str, list[float]]:
    fitted = model.model_
    loss, dataset = read_dataset(config_of(model), fitted, FitArgs(X, y, None, start_margin, group))
    name, _, score = bind_metrics(model.metric if metric is None else metric, loss, dataset.labels)[
        -1
    ]
    # A custom loss's metric measures the change since its first call.
    score(dataset.starting_margins(fitted.ensemble))
    stages = fitted.staged_margins(X, start_margin, model.device, model.n_jobs)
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
    """A learning curve: the score after each round, as `fit` recorded it or on the given rows.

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
        raise ParameterError.of("give both {X} and {y}, or neither.")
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
    # A blend records the trial of its highest-weighted model, whose rounds are not the blend's.
    is_trial = X is None and "members" in getattr(model, "recipe_", {})
    if n_rounds < len(scores) and not is_trial:
        ax.axvline(n_rounds, color=canvas.GREY, linestyle="--", label=f"{n_rounds:,} rounds kept")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    ax.grid(axis="y", color=canvas.SHADE)
    ax.set(xlabel="round", ylabel=canvas.label(name))
    ax.legend(frameon=False)
    canvas.set_title(ax, "Learning curve" + " of the blend's main model" * is_trial)
    return ax


def _pick(values: Floats, output: Any) -> tuple[int, str]:
    """Which of the columns of some predictions is meant, and words for it."""
    names = [*map(str, range(values.shape[1]))]
    chosen = 0 if output is None else canvas.find_output(names, output)
    return chosen, f", output {chosen}" * (len(names) > 1)


def _probabilities(
    model: Any, X: Any, y: Any, output: Any, start_margin: Any
) -> tuple[Floats, Array, str]:
    """Probabilities, whether each came true, and what they are of."""
    probabilities = model.predict_proba(X, start_margin)
    classes = model.model_.classes
    labels = task_of(config_of(model)).read_target(y, len(probabilities), classes)
    if len(labels) > 1:
        chosen = _pick(probabilities, output)[0]
        return probabilities[:, chosen], labels[chosen], f"label {chosen}"
    if output is None and len(classes) > 2:
        return (
            probabilities.max(axis=1),
            probabilities.argmax(axis=1) == labels[0],
            "the likeliest class",
        )
    chosen = 1 if output is None else canvas.find_output([*map(str, classes)], output)
    name = canvas.literal(canvas.shortened(str(classes[chosen]), 24))
    return probabilities[:, chosen], labels[0] == chosen, name


def _groups(predicted: Floats, n_groups: int) -> list[Array]:
    """Rows in groups of about equal size. Equal predictions stay together."""
    edges = np.quantile(predicted, np.arange(1, n_groups) / n_groups)
    groups = np.searchsorted(edges, predicted)
    return [np.flatnonzero(groups == group) for group in np.unique(groups)]


def _wilson(shares: Floats, counts: Array) -> Floats:
    """Wilson's 95% confidence limits (2, groups) of each share."""
    half_width = _Z * np.sqrt(shares * (1 - shares) / counts + (_Z / counts / 2) ** 2)
    return (shares + _Z**2 / counts / 2 + [-half_width, half_width]) / (1 + _Z**2 / counts)


def _by_group(predicted: Floats, observed: Array, bins: int, is_share: bool) -> tuple[Floats, ...]:
    groups = _groups(predicted, bins)
    counts = np.array([*map(len, groups)])
    x, y = (np.array([values[rows].mean() for rows in groups]) for values in (predicted, observed))
    if is_share:
        return x, y, _wilson(y, counts)
    errors = _Z * np.array([observed[rows].std() for rows in groups]) / np.sqrt(counts)
    return x, y, np.array([y - errors, y + errors])


def _regression_points(
    model: Any, X: Any, y: Any, output: Any, bins: int, start_margin: Any
) -> tuple[tuple[Floats, ...], str, str]:
    predicted = model.predict(X, start_margin)
    labels = read_targets(y, len(predicted))
    predicted = predicted.reshape(len(predicted), len(labels), -1)
    chosen, which = _pick(labels.T, output)
    loss = getattr(model, "loss", None)
    if loss not in ("quantile", "absolute"):
        if predicted.shape[2] > 1:
            raise ParameterError.of("calibration has no meaning for several levels of {!r}.", loss)
        points = _by_group(predicted[:, chosen, 0], labels[chosen], bins, False)
        return points, f"mean prediction{which}", "mean target"
    levels = np.ravel(model.quantile if loss == "quantile" else 0.5).astype(float)
    shares = (labels[chosen, :, None] <= predicted[:, chosen]).mean(axis=0)
    points = levels, shares, _wilson(shares, np.array(len(predicted)))
    return points, f"quantile level{which}", "share of targets at or below"


def calibration(
    model: Any,
    X: Any,
    y: Any,
    *,
    output: Any = None,
    bins: int = 10,
    start_margin: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A reliability diagram: what was observed against what was predicted, with 95% limits.

    Use rows that the model was not fitted to. A classifier's probabilities and a regressor's means
    are binned by size. For quantiles, the plot shows the share of targets below each level.

    Parameters
    ----------
    model : fitted classifier or regressor
    X, y : rows and their targets
    output : class or position, optional
        By default: the second of two classes, each row's predicted class, or the first target.
    bins : int
        The number of bins, which hold about equally many rows.
    """
    fitted = canvas.fitted(model)
    canvas.check_count("bins", bins)
    if not fitted.read(X, model.device).n_rows:
        raise DataError.of("{X} has no rows.")
    if hasattr(model, "predict_proba"):
        probabilities, came_true, name = _probabilities(model, X, y, output, start_margin)
        points = _by_group(probabilities, came_true, bins, True)
        x_name = f"predicted probability of {name}"
        y_name = "observed share"
    elif is_regressor(model):
        points, x_name, y_name = _regression_points(model, X, y, output, bins, start_margin)
    else:
        raise ParameterError.of(
            "calibration needs probabilities or a regressor; this {} has neither.",
            type(model).__name__,
        )
    predicted, observed, limits = points
    ax = canvas.new_axes(ax, 5.0, 4.8)
    ends = min(predicted.min(), limits.min()), max(predicted.max(), limits.max())
    ax.plot(ends, ends, color=GREY, linestyle="--", linewidth=1, label="perfect")
    ax.vlines(predicted, limits[0], limits[1], BLUE, alpha=0.4, linewidth=3, label="95% limits")
    ax.plot(predicted, observed, "o-", color=BLUE, markersize=5, linewidth=1, label="observed")
    ax.locator_params(nbins=6)
    ax.set(xlabel=x_name, ylabel=y_name)
    ax.legend(frameon=False, loc="upper left", fontsize=9)
    canvas.set_title(ax, "Calibration")
    return ax


def intervals(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    level: float = 0.9,
    output: Any = None,
    start_margin: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Prediction intervals, sorted by prediction, and the share of `y` that they cover.

    Parameters
    ----------
    model : fitted estimator with `predict_interval`
    X, y : rows and, if known, their targets
        A sample of 250 is drawn; the title counts all.
    level : float
        The share of targets that the intervals should hold.
    output : int, optional
        Which of several targets; the first by default.
    """
    canvas.fitted(model)
    if not hasattr(model, "predict_interval"):
        raise ParameterError(f"a {type(model).__name__} has no prediction intervals.")
    bounds = np.array(model.predict_interval(X, level, start_margin))
    if not (n_rows := bounds.shape[1]):
        raise DataError.of("{X} has no rows.")
    bounds = bounds.reshape(2, n_rows, -1)
    chosen, which = _pick(bounds[0], output)
    levels = model.predict(X, start_margin).reshape(*bounds.shape[1:], -1)
    predicted = np.median(levels[:, chosen], axis=1)
    lower, upper = bounds[:, :, chosen]
    title = f"{100 * level:g}% intervals{which}"
    labels = None if y is None else read_targets(y, n_rows)[chosen]
    rows = canvas.sample(n_rows, _MAX_INTERVALS)
    rows = rows[np.argsort(predicted[rows], kind="stable")]
    ax = canvas.new_axes(ax)
    places = np.arange(len(rows))
    ax.bar(places, (upper - lower)[rows], 1, lower[rows], color="#b9d8ea", label="interval")
    ax.plot(places, predicted[rows], color=BLUE, marker="." * (len(rows) < 30), label="prediction")
    if labels is not None:
        holds = (lower <= labels) & (labels <= upper)
        title += f" hold {holds.mean():.1%} of {n_rows:,} targets"
        for shown, colour, name in (holds, INK, "inside"), (~holds, ORANGE, "outside"):
            size = 4 if colour == INK else 14
            ax.scatter(
                places[shown[rows]], labels[rows][shown[rows]], size, colour, label=name, zorder=3
            )
    ax.use_sticky_edges = False
    ax.margins(0.01, 0.04)
    ax.set_xticks([])
    ax.set(xlabel=f"{len(rows):,} rows, in the order of their predictions", ylabel="target")
    ax.legend(frameon=False, loc="upper left", fontsize=9)
    canvas.set_title(ax, title)
    return ax
