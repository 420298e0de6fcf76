"""Boosting for times to an event, some of which are censored."""

from dataclasses import dataclass
from typing import Any

from slopewood.arrays import Array, Floats
from slopewood.data import targets
from slopewood.errors import DataError
from slopewood.estimators.base import NumericBooster
from slopewood.losses.base import Loss, Truth
from slopewood.losses.survival import Cox, FailureTime
from slopewood.params.declare import documented
from slopewood.params.tasks import SurvivalParams
from slopewood.shards import Shard


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostSurvival(NumericBooster, SurvivalParams):
    """Gradient-boosted trees that predict a relative hazard (Cox) or a time (AFT).

    `y` has two columns: a time and a flag that is 1 for an event. Columns named `lower` and `upper`
    give intervals instead, which may begin at 0 or end at infinity.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(1, 9, 200).reshape(-1, 1)
    >>> y = {"time": X[:, 0].clip(max=7), "event": X[:, 0] < 7}
    >>> sw.BoostSurvival(loss="aft", n_estimators=50).fit(X, y).predict([[3.0]]).round()
    array([3.])
    """

    _fits_on_clusters = False

    def _learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, shard: Shard
    ) -> tuple[Array | None, Floats]:
        times = targets.read_times(y, n_rows)
        if not Truth(times, weight).mean(times[1] < float("inf")):
            raise DataError("y has no event: every time is censored.")
        return None, times

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return targets.read_times(y, n_rows)

    def _make_loss(self, truth: Truth, classes: Array | None) -> Loss:
        if self.loss == "cox":
            return Cox()
        return FailureTime(self.aft_distribution, float(self.aft_scale))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance index."""
        return self.evaluate(X, y, sample_weight, metric="concordance")["concordance"]
