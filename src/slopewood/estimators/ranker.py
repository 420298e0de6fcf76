"""Boosting for the order of each query's rows."""

from dataclasses import dataclass
from typing import Any

from slopewood._runtime.arrays import Array, Floats
from slopewood.config.declaration import documented
from slopewood.config.parameters import RankerParams
from slopewood.data import targets
from slopewood.estimators.base import BaseNumericEstimator
from slopewood.losses.base import Labels, Loss
from slopewood.losses.ranking import Ranking


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostRanker(BaseNumericEstimator, RankerParams):
    """Gradient-boosted trees whose scores put each group's most relevant rows first.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.random.default_rng(0).random((400, 2))
    >>> relevance, query = (3 * X[:, 0]).astype(int), np.arange(400) % 40
    >>> model = sw.BoostRanker(n_estimators=20).fit(X, relevance, group=query)
    >>> model.score(X, relevance, group=query) > 0.99
    True
    """

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return targets.read_numbers(y, n_rows, "y")[None]

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        return Ranking(self.loss, int(self.rank_cutoff))

    def _uses_group(self, has_eval_set: bool) -> bool:
        return True

    def score(self, X: Any, y: Any, group: Any = None, sample_weight: Any = None) -> float:
        """The mean NDCG of the groups."""
        return self.evaluate(X, y, sample_weight, group=group, metric="ndcg")["ndcg"]
