"""Measuring a model's errors on rows that it has not seen."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from slopewood.arrays import Array, Floats
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import Booster
from slopewood.families.conformal import choose_folds
from slopewood.losses.base import Loss, Truth
from slopewood.model.calibration import Calibration
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.params.declare import FRACTION, check_values
from slopewood.params.shared import Params
from slopewood.predict.predictor import Predictor
from slopewood.recipes.holdout import groups_of
from slopewood.recipes.plain import open_session
from slopewood.training.examples import Examples
from slopewood.training.settings import seed_of
from slopewood.training.trainer import Fitted, Session


@dataclass(frozen=True)
class Unseen:
    """What was predicted for some rows by models that had not seen them."""

    loss: Loss
    examples: Examples
    rows: Array  # of positive weight
    outputs: Floats  # (outputs, these rows)


def check_level(level: float) -> None:
    """Refuse what is not a share of rows."""
    if level not in FRACTION:
        raise ParameterError(f"level must be {FRACTION}, such as 0.9; got {level!r}.")


class Calibrating(Booster):
    """The base of the estimators that have `intervals`."""

    intervals: Any

    def _check_calibration(self, loss: Loss, truth: Truth) -> None:
        """Refuse a kind of model that cannot be calibrated."""

    def _outputs(self, margin: Floats, model: Model) -> Floats:
        """What scores are computed from, given the margins of this model or a twin of it."""
        return margin

    def _calibration(self, unseen: Unseen) -> Calibration:
        raise NotImplementedError

    def _uses_group(self, has_eval_set: bool) -> bool:
        return bool(self.intervals) or super()._uses_group(has_eval_set)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        start_margin: Any = None,
        group: Any = None,
        eval_group: Any = None,
    ) -> Self:
        check_values(self)
        if not self.intervals:
            return self._fit_once(X, y, sample_weight, eval_set, start_margin, group, eval_group)
        if self.warm_start and hasattr(self, "model_"):
            raise ParameterError(
                "intervals needs warm_start=False, as the fitted trees have seen the training "
                "rows. Go on with intervals=False, and then call calibrate with other rows."
            )
        self._check_fit(eval_set is not None, group is not None)
        _, loss, train = self._unweighted()._learn(X, y, sample_weight, start_margin, group)
        self._check_calibration(loss, train.truth)
        folds = choose_folds(train, self, loss, seed_of(self.random_state))
        # The model itself learns from every row. Its twins each leave some out to be scored.
        whole = copy(self)
        whole._fit_once(X, y, sample_weight, eval_set, start_margin, group, eval_group)
        outputs = []
        for rows in folds:
            twin, watched = whole._twin(eval_set)
            weight = train.truth.without(rows).weight
            try:
                twin._fit_once(X, y, weight, watched, start_margin, group, None)
            except DataError as error:
                raise DataError(f"without the rows that intervals holds out, {error}") from None
            ensemble = twin.model_.ensemble
            margin = ensemble.starting_margins(len(train.truth), train.start_margin, train.offset)
            Predictor(ensemble).add_to(margin, twin._table(X), self.n_jobs)
            outputs.append(whole._outputs(margin.take(rows, axis=1), twin.model_))
        truth = replace(train.truth, group=groups_of(train, self))
        train = replace(train, table=whole._table(X), truth=truth)
        unseen = Unseen(loss, train, np.concatenate(folds), np.concatenate(outputs, axis=1))
        whole.model_ = replace(whole.model_, calibration=whole._calibration(unseen))
        self.__dict__.update(vars(whole))
        return self

    def _fit_once(self, *given: Any) -> Self:
        return super().fit(*given)

    def _twin(self, eval_set: Any) -> tuple[Self, Any]:
        """An estimator that fits as this one did, and its eval_set. A plain fit ends as early."""
        twin = copy(self)
        twin.warm_start = False
        if isinstance(self.n_estimators, str):
            return twin, eval_set
        twin.n_estimators = max(self.n_estimators_, 1)
        twin.early_stopping_rounds = twin.callbacks = None
        twin.validation_time = twin.validation_group = None
        twin.validation_fraction = Params.validation_fraction
        return twin, None

    def _unweighted(self) -> Self:
        """A reader that keeps the user's own weights, as coverage is not about `class_weight`."""
        reader: Any = copy(self)
        reader.class_weight = None
        return reader

    def calibrate(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None
    ) -> Self:
        """A copy whose intervals or sets are calibrated on rows that the model has never seen."""
        model = self._fitted()
        check_values(self)
        given = X, y, sample_weight, start_margin, None
        loss, examples = self._unweighted()._read_examples(model, None, *given)
        self._check_calibration(loss, examples.truth)
        weight = examples.truth.weight
        rows = np.arange(len(examples.truth)) if weight is None else np.flatnonzero(weight)
        outputs = self._outputs(self._margins(X, start_margin).take(rows, axis=1), model)
        calibrated = copy(self)
        calibration = self._calibration(Unseen(loss, examples, rows, outputs))
        calibrated.model_ = replace(model, calibration=calibration)
        return calibrated

    def _cutoffs(self, level: float) -> tuple[Calibration, list[float]]:
        calibration = self._fitted().calibration
        check_level(level)
        if calibration is None:
            raise ParameterError(
                "this model is not calibrated: it was fitted without intervals=True, or its trees "
                "have changed since. Fit with intervals=True, or call calibrate with unseen rows."
            )
        return calibration, [band.cutoff(level) for band in calibration.bands]


Calibrating.fit.__doc__ = Booster.fit.__doc__


class OwnRecipe(Calibrating):
    """The base of the estimators that do not use the default recipe."""

    def _train(
        self, session: Session, sets: Sequence[Examples], earlier: Ensemble | None
    ) -> Fitted:
        raise NotImplementedError

    def _fit_once(self, *given: Any) -> Self:
        if self.warm_start and hasattr(self, "model_"):
            return super()._fit_once(*given)
        X, y, sample_weight, eval_set, start_margin, group, eval_group = given
        self._check_fit(eval_set is not None, group is not None)
        model, loss, train = self._learn(X, y, sample_weight, start_margin, group)
        sets = [train, *self._eval_sets(model, loss, eval_set, eval_group)]
        with open_session(train, loss, self) as session:
            fitted = self._train(session, sets, None)
        self.model_ = replace(model, schema=fitted.schema, ensemble=fitted.ensemble)
        self.evals_result_ = fitted.scores
        return self
