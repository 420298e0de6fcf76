"""XGBoost's plots. Each returns its axes."""

from typing import Any

from slopewood._standins import plotting


def plot_importance(
    booster: Any,
    ax: Any = None,
    height: float = 0.2,
    xlim: Any = None,
    ylim: Any = None,
    title: str | None = "Feature importance",
    xlabel: str | None = "Importance score",
    ylabel: str | None = "Features",
    fmap: str = "",
    importance_type: str = "weight",
    max_num_features: int | None = None,
    grid: bool = True,
    show_values: bool = True,
    values_format: str = "{v:g}",
    **kwargs: Any,
) -> Any:
    """A bar for each column's importance, from an estimator, a Booster or a dict of scores."""
    booster = booster.get_booster() if hasattr(booster, "get_booster") else booster
    scores = booster if isinstance(booster, dict) else booster.get_score(fmap, importance_type)
    ax = plotting.axes(ax, None, None, grid, title, xlabel, ylabel, xlim, ylim)
    text = (lambda score: values_format.format(v=score)) if show_values else None
    return plotting.bars(ax, scores, max_num_features, text, height=height, **kwargs)


def plot_tree(
    booster: Any, num_trees: int | None = None, ax: Any = None, tree_idx: int = 0, **_: Any
) -> Any:
    """slopewood's diagram of one tree. It has no use for Graphviz's options."""
    booster = booster.get_booster() if hasattr(booster, "get_booster") else booster
    return plotting.tree(booster.to_slopewood(), num_trees or tree_idx, ax)
