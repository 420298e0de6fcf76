"""Boosting for a numeric target."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sklearn.base import RegressorMixin

from slopewood.arrays import Array, Floats
from slopewood.data import targets
from slopewood.estimators.base import Booster
from slopewood.losses import Loss, Squared, UserLoss
from slopewood.params import FUNCTION, documented, param


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostRegressor(RegressorMixin, Booster):  # type: ignore[misc]
    """Gradient-boosted trees for a numeric target.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostRegressor(linear_leaves=True).fit(X, 2 * X[:, 0])
    >>> model.predict([[0.25]]).round(2)
    array([0.5])
    """

    loss: str | Callable[..., Any] = param(
        "squared",
        ["squared", FUNCTION],
        "What to minimise. A function maps `(y, margin)` to `(gradient, Hessian)`.",
    )

    def _read_target(
        self, y: Any, n_rows: int, weight: Floats | None
    ) -> tuple[Array | None, Floats]:
        return None, targets.read_numbers(y, n_rows, "y")

    def _make_loss(self, classes: Array | None) -> Loss:
        return UserLoss(self.loss, 1) if callable(self.loss) else Squared()

    def predict(self, X: Any, start_margin: Any = None) -> Floats:
        """Predictions of shape (n_rows,)."""
        return self.predict_margin(X, start_margin)

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict` as it stood after each round."""
        return self.staged_predict_margin(X, start_margin)
