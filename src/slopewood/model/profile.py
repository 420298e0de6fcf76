"""Where the training data lay, column by column."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from slopewood.arrays import Floats, Ints, Records

N_DECILES = 9
SPAN = np.dtype(
    [
        ("column", "i8"),
        ("low", "f8"),  # as trees see it; NaN for categories, and if every value was missing
        ("high", "f8"),
        ("missing", "f8"),  # a share of rows from a sample, but 0 only if no row lacked a value
        ("rare", "f8"),  # the share of rows whose category was too rare to be listed
    ]
)


@dataclass(frozen=True, eq=False)
class Profile:
    """Facts about the rows of positive weight. A sparse table's emptiest columns are left out."""

    spans: Records  # sorted by column
    deciles: Floats  # (spans, 9), from a sample; a sparse table has (0, 9)

    def find(self, column: int) -> int | None:
        """A column's place in `spans`, if it has one."""
        at = int(np.searchsorted(self.spans["column"], column))
        return at if at < len(self.spans) and self.spans["column"][at] == column else None

    def shifted(self, columns: Ints, amounts: Floats) -> "Profile":
        """A copy with an amount added to the values of each of some sorted columns."""
        listed = self.spans["column"]
        shift = np.zeros(len(listed))
        shift[np.isin(listed, columns)] = amounts[np.isin(columns, listed)]
        spans = self.spans.copy()
        spans["low"] += shift
        spans["high"] += shift
        return Profile(spans, self.deciles + shift[: len(self.deciles), None])


def merge_profiles(
    profiles: Sequence[Profile | None], sizes: Sequence[int] | None = None
) -> Profile | None:
    """The profile of several tables' rows together, or None if that of one is unknown."""
    known = [profile for profile in profiles if profile is not None]
    if len(known) < len(profiles):
        return None
    columns = reduce(np.intersect1d, (profile.spans["column"] for profile in known))
    is_shared = [np.isin(profile.spans["column"], columns) for profile in known]
    parts = np.stack([p.spans[own] for p, own in zip(known, is_shared, strict=True)])
    spans = parts[0].copy()
    spans["low"] = np.fmin.reduce(parts["low"])
    spans["high"] = np.fmax.reduce(parts["high"])
    for name in "missing", "rare":
        spans[name] = np.average(parts[name], 0, sizes) if sizes else np.fmax.reduce(parts[name])
    # Deciles only mark a plot's axis, so those of one table serve.
    deciles = known[0].deciles
    return Profile(spans, deciles[is_shared[0]] if len(deciles) else deciles)
