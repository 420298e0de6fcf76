"""Explainable boosting: models that are a sum of tables, each of one column or two."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

from slopewood._runtime.arrays import Floats
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.declaration import documented
from slopewood.config.parameters import (
    AdditiveClassifierParams,
    AdditiveParams,
    AdditiveRegressorParams,
)
from slopewood.config.resolve import stops_early
from slopewood.ebm.fit import fit_additive
from slopewood.ebm.terms import Shape, intercept, list_shapes
from slopewood.errors import ParameterError
from slopewood.estimators.calibrating import Calibrating
from slopewood.estimators.classifier import BoostClassifier
from slopewood.estimators.regressor import BoostRegressor
from slopewood.model.ensemble import Ensemble


class Additive(AdditiveParams, Calibrating):
    """What both estimators share. Each round of the fitted model is one term."""

    _fits_on_clusters = False

    def _uses_group(self, has_eval_set: bool) -> bool:
        return self.validation_group is None and (self.n_bags > 1 or bool(self.intervals))

    def _check_fit(self, has_eval_set: bool, has_group: bool) -> None:
        super()._check_fit(has_eval_set, has_group)
        if self.n_bags == 1 and stops_early(self) and not has_eval_set:
            raise ParameterError(
                "n_bags=1 leaves no rows to stop on; it needs an eval_set, or an integer "
                "n_estimators without early_stopping_rounds."
            )

    def _train(
        self, context: FitContext, sets: Sequence[Dataset], earlier: Ensemble | None
    ) -> FitResult:
        return fit_additive(context, sets, self)

    def _fold_estimator(self) -> tuple[Self, bool]:
        return copy(self), True

    def refresh(self, *arguments: Any, **named: Any) -> Self:
        """Not available: a table's cells are too small to be fitted one by one."""
        raise ParameterError("refresh has no meaning for an additive model; fit it again.")

    @property
    def intercept_(self) -> Floats:
        """For each output, the margin before any shape, offset or start margin is added."""
        return intercept(self._fitted())

    def shapes(self) -> list[Shape]:
        """Each term's table, the most important first. They and `intercept_` sum to the margin."""
        return list_shapes(self._fitted())


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class AdditiveRegressor(AdditiveRegressorParams, Additive, BoostRegressor):
    """An explainable boosting machine for numeric targets.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.tile([[0], [1]], (100, 1))
    >>> shape = sw.AdditiveRegressor().fit(X, 4 * X[:, 0]).shapes()[0]
    >>> shape.axes[0].labels, shape.values.round()
    (('below 0.5', '0.5 and up', 'missing'), array([-2.,  2.,  0.]))
    """


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class AdditiveClassifier(AdditiveClassifierParams, Additive, BoostClassifier):
    """An explainable boosting machine for class labels. Its shapes are in log odds.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> X = np.linspace(0, 1, 200).reshape(-1, 1)
    >>> model = sw.AdditiveClassifier().fit(X, np.where(X[:, 0] < 0.5, "low", "high"))
    >>> model.predict([[0.1], [0.9]]).tolist()
    ['low', 'high']
    """
