"""Boosting for times to an event, some of which are censored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import Communicator
from slopewood.automl.aft_scale import learn_scale
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.declaration import Interval, documented
from slopewood.config.parameters import SurvivalParams
from slopewood.data import targets
from slopewood.errors import DataError
from slopewood.estimators.base import BaseNumericEstimator
from slopewood.losses.base import Labels, Loss
from slopewood.losses.survival import Cox, FailureTime
from slopewood.model.ensemble import Ensemble


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostSurvival(BaseNumericEstimator, SurvivalParams):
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
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        times = targets.read_times(y, n_rows)
        if not Labels(times, weight).mean(times[1] < float("inf")):
            raise DataError("y has no event: every time is censored.")
        return None, times

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return targets.read_times(y, n_rows)

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        if self.loss == "cox":
            return Cox()
        if self.aft_scale == "auto":  # a new fit replaces this scale in `_train`
            return FailureTime(self.aft_distribution, getattr(self, "aft_scale_", 1.0))
        return FailureTime(self.aft_distribution, float(self.aft_scale))

    def _train(
        self, context: FitContext, sets: Sequence[Dataset], earlier: Ensemble | None
    ) -> FitResult:
        if not isinstance(loss := context.loss, FailureTime):
            return super()._train(context, sets, earlier)
        if self.aft_scale == "auto" and earlier is None:
            loss = learn_scale(context, sets[0], self, loss.distribution)
        fitted = super()._train(replace(context, loss=loss), sets, earlier)
        return replace(fitted, recipe=fitted.recipe | {"aft_scale": loss.scale})

    @property
    def aft_scale_(self) -> float:
        """The scale of the noise that an AFT model was fitted with, whether given or learned."""
        self._fitted()
        # Models that were imported, or saved in format version 1, have only the parameter.
        scale = self.recipe_.get("aft_scale", self.aft_scale)
        if scale not in Interval(above=0):
            raise AttributeError("only a model that was fitted with loss='aft' has a scale.")
        return float(scale)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Harrell's concordance index."""
        return self.evaluate(X, y, sample_weight, metric="concordance")["concordance"]
