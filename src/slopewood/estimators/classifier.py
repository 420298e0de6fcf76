"""Boosting for class labels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sklearn.base import ClassifierMixin

from slopewood.arrays import Array, Floats
from slopewood.data import targets
from slopewood.estimators.base import Booster
from slopewood.losses import Logistic, Loss, Softmax, UserLoss, probabilities
from slopewood.params import FUNCTION, documented, param


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostClassifier(ClassifierMixin, Booster):  # type: ignore[misc]
    """Gradient-boosted trees for two or more classes.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.BoostClassifier().fit(X, np.where(X[:, 0] < 0.5, "low", "high"))
    >>> model.predict([[0.1], [0.9]]).tolist()
    ['low', 'high']
    """

    loss: str | Callable[..., Any] = param(
        "log",
        ["log", FUNCTION],
        "What to minimise. A function maps `(y, margin)` to `(gradient, Hessian)`; `y` holds "
        "positions in `classes_`.",
    )

    def _read_target(
        self, y: Any, n_rows: int, weight: Floats | None
    ) -> tuple[Array | None, Floats]:
        return targets.read_classes(y, n_rows, weight)

    def _make_loss(self, classes: Array | None) -> Loss:
        assert classes is not None
        loss = Logistic() if len(classes) == 2 else Softmax(len(classes))
        return UserLoss(self.loss, loss.n_outputs) if callable(self.loss) else loss

    @property
    def classes_(self) -> Array:
        """The labels, in the order of `predict_proba`'s columns."""
        classes = self._fitted().classes
        assert classes is not None
        return classes

    def _likeliest(self, margin: Floats) -> Array:
        return self.classes_.take(margin[0] > 0 if len(margin) == 1 else margin.argmax(axis=0))

    def predict(self, X: Any, start_margin: Any = None) -> Array:
        """Each row's likeliest label."""
        return self._likeliest(self._margins(X, start_margin))

    def predict_proba(self, X: Any, start_margin: Any = None) -> Floats:
        """Probabilities of shape (n_rows, n_classes)."""
        return probabilities(self._margins(X, start_margin))

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Array]:
        """Yield `predict` as it stood after each round."""
        return map(self._likeliest, self._staged_margins(X, start_margin))

    def staged_predict_proba(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_proba` as it stood after each round."""
        return map(probabilities, self._staged_margins(X, start_margin))
