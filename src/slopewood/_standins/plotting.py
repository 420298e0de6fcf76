"""The peers' plots. They need matplotlib, which is imported only when one is drawn."""

from collections.abc import Mapping
from typing import Any

from slopewood.errors import ParameterError

_LABELS = "title", "xlabel", "ylabel", "xlim", "ylim"


def axes(ax: Any, figsize: Any, dpi: Any, grid: bool = False, *labels: Any) -> Any:
    """The given axes or new ones, with the title, axis labels and limits that `_LABELS` names."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.figure(figsize=figsize, dpi=dpi, layout="constrained").add_subplot()
    ax.set(**{name: x for name, x in zip(_LABELS, labels, strict=False) if x is not None})
    ax.set_axisbelow(True)
    ax.grid(grid)
    return ax


def bars(ax: Any, scores: Mapping[str, Any], n_shown: int | None, text: Any, **style: Any) -> Any:
    """A bar for each of the highest scores, the highest on top. `text` formats its label."""
    if not scores:
        raise ParameterError("the model has no splits, and so no importances.")
    shown = sorted(scores.items(), key=lambda item: item[1])[-(n_shown or len(scores)) :]
    drawn = ax.barh(range(len(shown)), [score for _, score in shown], **style)
    ax.set_yticks(range(len(shown)), [name for name, _ in shown], parse_math=False)
    ax.margins(x=0.15)
    if text:
        ax.bar_label(drawn, [text(score) for _, score in shown], padding=2)
    return ax


def tree(model: Any, index: int, ax: Any, figsize: Any = None, dpi: Any = None) -> Any:
    """slopewood's own diagram of a tree, which needs no Graphviz."""
    from slopewood import plot

    return plot.tree(model, index, ax=axes(ax, figsize, dpi) if figsize else ax)
