"""Boosting for the whole distribution of a numeric target."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import column_or_1d

from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.communicator import Communicator
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.declaration import Interval, documented
from slopewood.config.parameters import DistributionParams
from slopewood.config.resolve import require_cpu
from slopewood.data import targets
from slopewood.errors import ParameterError
from slopewood.estimators.base import BaseNumericEstimator
from slopewood.estimators.batches import by_batches
from slopewood.estimators.calibrating import Calibrating, OutOfFold, check_level
from slopewood.losses.base import Labels, Loss
from slopewood.losses.likelihood import FAMILIES, Likelihood
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Calibration, ConformalScores, Link, Model
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.conformal import tail_scores
from slopewood.uncertainty.distributional import Distribution, Uncertainty, fit_distribution

_MEMBERS = Interval(whole=True, at_least=2)


@documented
@dataclass(kw_only=True, eq=False, repr=False)
class BoostDistribution(DistributionParams, RegressorMixin, Calibrating, BaseNumericEstimator):  # type: ignore[misc]
    """Gradient-boosted trees for each parameter of a distribution. `predict` gives its mean.

    Examples
    --------
    >>> import numpy as np, slopewood as sw
    >>> rng = np.random.default_rng(0)
    >>> X = rng.integers(1, 4, size=(3000, 1))
    >>> model = sw.BoostDistribution().fit(X, rng.normal(10, X[:, 0]))
    >>> model.predict_distribution([[1], [3]]).parameters["scale"].round()
    array([1., 3.])
    """

    _fits_on_clusters = False

    def _learn_target(
        self, y: Any, n_rows: int, weight: Floats | None, comm: Communicator
    ) -> tuple[Array | None, Floats]:
        numbers = self._read_target(y, n_rows, None)
        column_or_1d(y, warn=True)  # scikit-learn's convention for a single target in a table
        return None, numbers

    def _read_target(self, y: Any, n_rows: int, classes: Array | None) -> Floats:
        return targets.read_numbers(y, n_rows, "y")[None]

    def _make_loss(self, labels: Labels, classes: Array | None) -> Loss:
        return FAMILIES[self.distribution]

    def _check_fit(self, has_eval_set: bool, has_group: bool) -> None:
        super()._check_fit(has_eval_set, has_group)
        family = FAMILIES[self.distribution]
        for name in "offset", "exposure":
            if getattr(self, name) is not None and family.link is not Link.LOG:
                raise ParameterError(
                    f"{name} needs distribution='poisson', 'negative_binomial' or 'gamma'."
                )
        if self.monotone_constraints is not None and family.n_outputs > 1:
            raise ParameterError(
                "monotone_constraints needs distribution='poisson', as a spread that varies would "
                "turn some quantiles round. BoostRegressor(intervals=True) has monotone bounds."
            )

    def _learn(
        self, X: Any, y: Any, weight: Any, start_margin: Any, group: Any
    ) -> tuple[Model, Loss, Dataset]:
        model, loss, train = super()._learn(X, y, weight, start_margin, group)
        return replace(model, distribution=self.distribution), loss, train

    def _read_examples(self, model: Model, *arguments: Any, **named: Any) -> tuple[Loss, Dataset]:
        if self.distribution != model.distribution:
            raise ParameterError(
                f"distribution is {self.distribution!r}, but the model was fitted with "
                f"{model.distribution!r}."
            )
        return super()._read_examples(model, *arguments, **named)

    def _train(
        self, context: FitContext, sets: Sequence[Dataset], earlier: Ensemble | None
    ) -> FitResult:
        return fit_distribution(context, sets, self, earlier)

    def _fold_estimator(self) -> tuple[Self, bool]:
        return copy(self), True  # other rounds would mean another learning rate

    @property
    def _family(self) -> Likelihood:
        return FAMILIES[str(self._fitted().distribution)]

    def _predictions(self, margin: Floats) -> Floats:
        return self._family.predictions(margin)[0]

    def predict_distribution(self, X: Any, start_margin: Any = None) -> Distribution:
        """Each row's distribution, for its mean, variance, quantiles, density and samples."""
        return Distribution(self._family, self._margins(X, start_margin))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The mean log likelihood."""
        return -self.evaluate(X, y, sample_weight, metric="nloglik")["nloglik"]

    def _calibration(self, unseen: OutOfFold) -> Calibration:
        labels = unseen.examples.labels.take(unseen.rows)
        family = self._family
        scores = tail_scores(family.law(unseen.outputs), labels.y[0], family.is_discrete)
        return Calibration(self.model_.ensemble, (ConformalScores.of(scores, labels.weight),))

    @by_batches
    def predict_interval(
        self, X: Any, level: float = 0.9, start_margin: Any = None
    ) -> tuple[Floats, Floats]:
        """Each row's central interval; once calibrated, one that holds `level` of new targets."""
        check_level(level)
        tail: Any = (1 - level) / 2
        if self.intervals or self._fitted().calibration:
            tail = -self._cutoffs(level, self._table(X))[1][0]
        law = self._family.law(self._margins(X, start_margin))
        tail = np.minimum(tail * (1 - 1e-9), 0.5)  # a count that is just at the cutoff is inside
        return np.maximum(law.ppf(tail), law.support()[0]), law.isf(tail)

    def predict_uncertainty(
        self, X: Any, n_members: int = 10, start_margin: Any = None
    ) -> Uncertainty:
        """Model and data uncertainty, from states of the model in the second half of its fit."""
        require_cpu(self, "predict_uncertainty")
        family = self._family
        n_rounds = self.n_estimators_
        if n_members not in _MEMBERS:
            raise ParameterError(f"n_members must be {_MEMBERS}; got {n_members!r}.")
        if n_rounds < 2 * n_members:
            raise ParameterError(
                f"n_members={n_members} needs {2 * n_members} rounds, but the model has {n_rounds}."
            )
        if self.booster == "dart":
            raise ParameterError("predict_uncertainty needs earlier states, which DART rescales.")
        model, table, margin = self._open(X, start_margin)
        members: list[Distribution] = []
        first = 0
        for later in reversed(range(n_members)):
            stop = n_rounds - later * (n_rounds // (2 * n_members))
            Predictor(model.ensemble.sliced(first, stop)).add_to(margin, table, self.n_jobs)
            members.insert(0, Distribution(family, margin.copy()))
            first = stop
        return Uncertainty(tuple(members))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # it is no R²
        return tags
