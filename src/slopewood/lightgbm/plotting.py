"""LightGBM's plots. Each returns its axes."""

from typing import Any

from slopewood._standins import plotting
from slopewood.errors import ParameterError


def plot_importance(
    booster: Any,
    ax: Any = None,
    height: float = 0.2,
    xlim: Any = None,
    ylim: Any = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Feature importance",
    ylabel: str | None = "Features",
    importance_type: str = "auto",
    max_num_features: int | None = None,
    ignore_zero: bool = True,
    figsize: Any = None,
    dpi: Any = None,
    grid: bool = True,
    precision: int | None = 3,
    **kwargs: Any,
) -> Any:
    """A bar for each column's importance."""
    if importance_type == "auto":
        importance_type = getattr(booster, "importance_type", "split")
    booster = getattr(booster, "booster_", booster)
    pairs = zip(booster.feature_name(), booster.feature_importance(importance_type), strict=True)
    scores = {name: score.item() for name, score in pairs if score or not ignore_zero}
    ax = plotting.axes(ax, figsize, dpi, grid, title, xlabel, ylabel, xlim, ylim)
    text = lambda score: str(score if precision is None else round(score, precision))  # noqa: E731
    return plotting.bars(ax, scores, max_num_features, text, height=height, **kwargs)


def plot_metric(
    booster: Any,
    metric: str | None = None,
    dataset_names: Any = None,
    ax: Any = None,
    xlim: Any = None,
    ylim: Any = None,
    title: str | None = "Metric during training",
    xlabel: str | None = "Iterations",
    ylabel: str | None = "@metric@",
    figsize: Any = None,
    dpi: Any = None,
    grid: bool = True,
) -> Any:
    """One metric by round, from an estimator or from the dict of `record_evaluation`."""
    history = getattr(booster, "evals_result_", booster)
    if not isinstance(history, dict) or not history:
        raise ParameterError("plot_metric needs the scores of a validation set.")
    metric = metric or [*next(iter(history.values()))][-1]
    ylabel = ylabel and ylabel.replace("@metric@", metric)
    ax = plotting.axes(ax, figsize, dpi, grid, title, xlabel, ylabel, xlim, ylim)
    for name in dataset_names or history:
        ax.plot(history[name][metric], label=name)
    ax.legend()
    return ax


def plot_tree(
    booster: Any,
    ax: Any = None,
    tree_index: int = 0,
    figsize: Any = None,
    dpi: Any = None,
    **_: Any,
) -> Any:
    """slopewood's diagram of one tree. It has no use for Graphviz's options."""
    return plotting.tree(booster.to_slopewood(), tree_index, ax, figsize, dpi)
