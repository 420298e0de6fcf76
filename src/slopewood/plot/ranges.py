"""A numeric column as an axis, with the ends of its training data."""

from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

from slopewood.arrays import Array, Floats
from slopewood.model.schema import Column, Kind, Schema
from slopewood.model.text import DATE_KINDS, time_unit
from slopewood.plot.canvas import SHADE

_DATE_LIMITS = -6e10, 2.5e11  # matplotlib draws the years 1 to 9999


@dataclass(frozen=True)
class Seen:
    """What training saw of a column; without a profile, what some rows hold."""

    low: float
    high: float
    has_missing: bool
    deciles: Floats
    is_recorded: bool

    @classmethod
    def of(cls, schema: Schema, index: int, values: Floats) -> "Seen":
        """Infinite ends are left to the finite values at hand."""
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


def on_axis(column: Column, values: Array, reach: float) -> tuple[Array, str]:
    """Encoded values as matplotlib draws them, and the unit to name. `reach` is the largest."""
    if column.kind in DATE_KINDS:
        seconds = np.clip(values + column.origin, *_DATE_LIMITS)
        return (1000 * seconds).astype("M8[ms]"), " (UTC)" * (column.kind is Kind.ZONED_DATES)
    if column.kind is Kind.DURATIONS:
        size, unit = time_unit(reach + column.origin)
        return (values + column.origin) / size, f" ({unit})"
    return values + float(column.origin), ""


def shade_beyond(ax: Axes, column: Column, seen: Seen, first: float, last: float) -> str:
    """Set the limits, and shade what lies outside the data. Returns the axis' unit."""
    marks, unit = on_axis(column, np.array([first, seen.low, seen.high, last]), seen.high)
    name = "no training data" if seen.is_recorded else "outside these rows"
    ax.axvspan(marks[0], marks[1], color=SHADE, linewidth=0, zorder=0, label=name)
    ax.axvspan(marks[2], marks[3], color=SHADE, linewidth=0, zorder=0)
    ax.set_xlim(marks[0], marks[3])
    if column.kind in DATE_KINDS:
        locator = AutoDateLocator(minticks=3, maxticks=7)
        ax.xaxis.set_major_locator(locator)
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return unit
