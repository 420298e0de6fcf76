"""What all plots share: colours, axes, labels and the checks of their arguments."""

import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from os.path import commonprefix
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.config.declaration import Interval
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseBoostEstimator
from slopewood.fitted import FittedModel
from slopewood.model.inspect import DATE_KINDS, time_unit
from slopewood.model.schema import Column, ColumnKind, Schema

# Okabe and Ito's colours, which stay apart for colour-blind readers.
BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"
COLOURS = (BLUE, ORANGE, GREEN, "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#8c8c8c")
INK, GREY, SHADE = "#262626", "#8c8c8c", "#e6e6e6"
WIDTH, HEIGHT = 7.0, 4.2
_ROW_HEIGHT = 0.34
_LABEL_WIDTH = 36  # in characters
_DATE_LIMITS = -6e10, 2.5e11  # in seconds; matplotlib draws the years 1 to 9999


def new_figure(width: float, height: float) -> Figure:
    """A figure that pyplot shows."""
    return plt.figure(figsize=(width, height), layout="constrained")


def new_axes(ax: Axes | None, width: float = WIDTH, height: float = HEIGHT) -> Axes:
    """The given axes or new ones, without a box."""
    ax = new_figure(width, height).add_subplot() if ax is None else ax
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def row_axes(ax: Axes | None, names: Sequence[str]) -> Axes:
    """Axes with a row for each name, from the top down. The names are shown as they are."""
    width = WIDTH + 1.5 * any("\n" in name for name in names)
    ax = new_axes(ax, width, 1.2 + _ROW_HEIGHT * max(len(names), 2))
    ax.set_yticks(range(len(names)), names, fontsize=9)
    ax.set_ylim(max(len(names), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    return ax


def shortened(text: str, max_length: int) -> str:
    """Text on one line. A long one loses its middle, as names often differ at either end."""
    text = " ".join(text.split())
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def shortener(texts: Iterable[str], max_length: int) -> Callable[[str], str]:
    """A function that shortens text, but keeps the part in which some of `texts` differ."""
    alike: dict[str, list[str]] = {}
    for text in dict.fromkeys(texts):
        if len(text) > max_length:
            alike.setdefault(shortened(text, max_length), []).append(text)
    n_shared = {
        short: len(commonprefix(group))  # noqa: RUF071, as these are not paths
        for short, group in alike.items()
        if len(group) > 1
    }

    def shorten(text: str) -> str:
        if (short := shortened(text, max_length)) not in n_shared:
            return short
        head = max_length // 3
        start = max(n_shared[short] - max_length // 6, 0)
        kept = text if start <= head else f"{text[:head]}…{text[start:]}"
        kept = kept if len(kept) <= max_length else f"{kept[: max_length - 1]}…"
        return shortened(kept, max_length)

    return shorten


def labels(texts: Iterable[str], among: Iterable[str]) -> list[str]:
    """Some of a user's names, each on one line or two."""
    return [*map(label, map(shortener(among, 2 * _LABEL_WIDTH), texts))]


def literal(text: str) -> str:
    """Text that matplotlib will not read as a formula."""
    return text.replace("$", r"\$")


def label(text: str, width: int = _LABEL_WIDTH) -> str:
    """A user's text on one line or two."""
    text = shortened(text, 2 * width)
    lines = textwrap.wrap(text, width)
    return literal("\n".join(lines if len(lines) <= 2 else [text[:width], text[width:]]))


def set_title(ax: Axes, text: str) -> None:
    """A title at the left."""
    ax.set_title(label(text, 60), loc="left", fontsize=11)


def fitted(model: Any) -> FittedModel:
    """An estimator's fitted model. Anything but a fitted estimator is refused."""
    if not isinstance(model, BaseBoostEstimator):
        raise ParameterError.of(
            "{model} must be a fitted slopewood estimator; got {}.", type(model).__name__
        )
    return model.model_


def check_count(name: str, value: Any) -> None:
    """Refuse anything but a whole number from 1 up."""
    if value not in Interval(whole=True, at_least=1):
        raise ParameterError.of(
            "{parameter} must be a whole number of at least 1; got {!r}.", value, parameter=name
        )


def find_output(names: Sequence[str], output: Any) -> int:
    """The position of an output that is given by its class or level, or else by position."""
    if str(output) in names:
        return names.index(str(output))
    if isinstance(output, Integral) and 0 <= int(output) < len(names):
        return int(output)
    listed = ", ".join(names[:10]) + ", ..." * (len(names) > 10)
    raise ParameterError.of(
        "{output} must be one of {}, or its position; got {!r}.", listed, output
    )


def sample(n_rows: int, max_rows: int) -> Ints:
    """All rows, or a fixed random choice of them, in order."""
    return np.sort(np.random.default_rng(0).choice(n_rows, min(n_rows, max_rows), replace=False))


@dataclass(frozen=True)
class DataRange:
    """A column's range in the training data or, if the model has no profile, in some rows."""

    low: float
    high: float
    has_missing: bool
    deciles: Floats
    is_recorded: bool

    @classmethod
    def of(cls, schema: Schema, index: int, values: Floats) -> "DataRange":
        """An end that is infinite or unknown is taken from the finite values at hand."""
        ends = np.full(2, np.nan)
        deciles = np.empty(0)
        has_missing = np.isnan(values).any()
        profile = schema.profile
        at = None if profile is None else profile.find(index)
        if profile is not None and at is not None:
            ends = np.array(profile.spans[["low", "high"]][at].item())
            deciles = profile.deciles[at : at + 1].ravel()
            has_missing = profile.spans["missing"][at] > 0
        known = np.concatenate([ends, deciles, values])
        known = known[np.isfinite(known)]
        ends = np.where(np.isfinite(ends), ends, [known.min(), known.max()] if len(known) else ends)
        deciles = deciles[np.isfinite(deciles)]
        return cls(ends[0], ends[1], bool(has_missing), deciles, is_recorded=at is not None)


def on_axis(column: Column, values: Array, largest: float) -> tuple[Array, str]:
    """Encoded values as matplotlib draws them, and their unit, which suits the `largest`."""
    if column.kind in DATE_KINDS:
        seconds = np.clip(values + column.origin, *_DATE_LIMITS)
        return (1000 * seconds).astype("M8[ms]"), " (UTC)" * (column.kind is ColumnKind.ZONED_DATES)
    if column.kind is ColumnKind.DURATIONS:
        size, unit = time_unit(largest + column.origin)
        return (values + column.origin) / size, f" ({unit})"
    return values + float(column.origin), ""


def shade_beyond(ax: Axes, column: Column, data_range: DataRange, first: float, last: float) -> str:
    """Set the x limits, shade what lies outside the data, and return the unit of the axis."""
    ends = np.array([first, data_range.low, data_range.high, last])
    marks, unit = on_axis(column, ends, data_range.high)
    name = "no training data" if data_range.is_recorded else "outside these rows"
    ax.axvspan(marks[0], marks[1], color=SHADE, linewidth=0, zorder=0, label=name)
    ax.axvspan(marks[2], marks[3], color=SHADE, linewidth=0, zorder=0)
    ax.set_xlim(marks[0], marks[3])
    if column.kind in DATE_KINDS:
        locator = AutoDateLocator(minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return unit
