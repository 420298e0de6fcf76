"""Which rows and columns a tree sees, from the seed and the round alone."""

from collections.abc import Sequence

import numpy as np

from slopewood.arrays import Array
from slopewood.data.features import Feature
from slopewood.rng import Stream, draw_key, generator


class Sampler:
    """Uniform sampling: rows for each round, and columns for each tree."""

    def __init__(
        self, features: Sequence[Feature], subsample: float, colsample: float, seed: int
    ) -> None:
        self._subsample, self._seed = subsample, seed
        columns, self._column_rank = np.unique([f.column for f in features], return_inverse=True)
        self._n_columns = len(columns)
        self._n_kept = max(1, int(colsample * len(columns) + 1e-9))
        self._all = np.ones(len(features), bool)

    def rows(self, round_: int) -> tuple[float, int]:
        """The share of rows to keep, and the key that picks them."""
        is_sampled = self._subsample < 1
        return self._subsample, draw_key(self._seed, Stream.ROWS, round_) if is_sampled else 0

    def features(self, round_: int, output: int) -> Array:
        """Which features a tree may split on."""
        if self._n_kept >= self._n_columns:
            return self._all
        order = generator(self._seed, Stream.COLUMNS, round_, output).permutation(self._n_columns)
        return order[self._column_rank] < self._n_kept
