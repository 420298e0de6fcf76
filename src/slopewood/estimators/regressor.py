"""Boosting for numeric targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin

from slopewood.arrays import Array
from slopewood.errors import ParameterError
from slopewood.estimators.base import NumericBooster
from slopewood.losses import regression
from slopewood.losses.base import Loss, Truth
from slopewood.losses.classification import Logistic, Softmax
from slopewood.losses.user import user_loss
from slopewood.params.declare import (
    documented,
)
from slopewood.params.tasks import RegressorParams

_LOSSES: dict[str, Any] = {
    kind.name: kind
    for kind in (
        regression.Squared,
        regression.Absolute,
        regression.Huber,
        regression.SquaredLog,
        regression.Quantile,
        regression.Expectile,
        regression.Poisson,
        regression.Gamma,
        regression.Tweedie,
        Logistic,
        Softmax,
    )
}


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostRegressor(MultiOutputMixin, RegressorMixin, NumericBooster, RegressorParams):  # type: ignore[misc]
    """Gradient-boosted trees for one numeric target or several.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostRegressor(linear_leaves=True).fit(X, 2 * X[:, 0])
    >>> model.predict([[0.25]]).round(2)
    array([0.5])
    """

    def _make_loss(self, truth: Truth, classes: Array | None) -> Loss:
        n_targets, options = len(truth.y), dict[str, Any]()
        if callable(self.loss):
            return user_loss(self.loss, n_targets)
        if self.loss in ("quantile", "expectile"):
            options["levels"] = levels = tuple(np.ravel(self.quantile).astype(float).tolist())
            if (np.diff(levels) <= 0).any():
                raise ParameterError(f"quantile must be a rising list; got {list(levels)}.")
        if self.loss in ("absolute", "quantile"):
            options["refits_leaves"] = bool(self.leaf_refit) and self.booster != "linear"
        elif self.loss == "huber":
            delta = self.huber_delta
            options["deltas"] = (
                regression.typical_deviations(truth)
                if delta == "auto"
                else (float(delta),) * n_targets
            )
        elif self.loss == "tweedie":
            options["power"] = float(self.tweedie_power)
        return _LOSSES[self.loss](n_targets=n_targets, **options)
