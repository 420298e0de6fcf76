"""Measuring a model's errors on rows that it has not seen."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from slopewood.arrays import Array, Floats, counted_rows
from slopewood.data.frames import lazy_kind
from slopewood.data.given import Given
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import Booster
from slopewood.families.conformal import calibration_folds
from slopewood.losses.base import Loss, Truth
from slopewood.model.calibration import Calibration
from slopewood.model.model import Model
from slopewood.params.conflicts import require_cpu
from slopewood.params.declare import FRACTION, check_values
from slopewood.params.shared import Params
from slopewood.predict.predictor import Predictor
from slopewood.recipes.holdout import groups_of
from slopewood.training.examples import Examples
from slopewood.training.settings import seed_of

_MOST_SEEN_ROWS = 80_000


@dataclass(frozen=True)
class Unseen:
    """What was predicted for some rows by models that had not seen them."""

    loss: Loss
    examples: Examples
    rows: Array  # of positive weight
    outputs: Floats  # (outputs, these rows)
    # Further rows, which such a model was fitted to.
    seen_rows: Array
    seen_outputs: Floats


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
            return super().fit(X, y, sample_weight, eval_set, start_margin, group, eval_group)
        self._check_intervals(X)
        self._check_fit(eval_set is not None, group is not None)
        given = Given(X, y, sample_weight, start_margin, group)
        _, loss, train = self._unweighted()._learn(*given)
        self._check_calibration(loss, train.truth)
        folds = calibration_folds(train, self, loss, seed_of(self.random_state))
        # The model itself learns from every row. Its twins each leave some out to be scored.
        whole = copy(self)
        whole.time_limit = self.time_limit and self.time_limit / (1 + len(folds))
        Booster.fit(whole, X, y, sample_weight, eval_set, start_margin, group, eval_group)
        unseen = whole._predict_folds(given, eval_set, loss, train, folds)
        self.model_ = replace(whole.model_, calibration=whole._calibration(unseen))
        self.evals_result_ = whole.evals_result_
        self.recipe_ = whole.recipe_
        return self

    def _check_intervals(self, X: Any) -> None:
        if kind := lazy_kind(X):
            raise ParameterError(
                f"intervals needs a table in memory, not {kind}. Fit without it, and then call "
                "calibrate with some other rows."
            )
        if self.warm_start and hasattr(self, "model_"):
            raise ParameterError(
                "intervals needs warm_start=False, as the fitted trees have seen the training "
                "rows. Go on with intervals=False, and then call calibrate with other rows."
            )

    def _predict_folds(
        self, given: Given, eval_set: Any, loss: Loss, train: Examples, folds: list[Array]
    ) -> Unseen:
        """Each fold's outputs from a twin that is fitted without it."""
        outputs = []
        for rows in folds:
            twin = self._fit_twin(given, train.truth.without(rows).weight, eval_set)
            ensemble = twin.model_.ensemble
            margin = ensemble.starting_margins(len(train.truth), train.start_margin, train.offset)
            Predictor(ensemble).add_to(margin, twin._table(given.X), self.n_jobs)
            outputs.append(self._outputs(margin.take(rows, axis=1), twin.model_))
        truth = replace(train.truth, group=groups_of(train, self))
        examples = replace(train, table=self._table(given.X), truth=truth)
        rows = np.concatenate(folds)
        # Every twin has seen the rows that are in no fold, so the last one serves for those.
        seen = np.setdiff1d(counted_rows(len(truth), truth.weight), rows, assume_unique=True)
        seen = seen[:: len(seen) // _MOST_SEEN_ROWS + 1]
        seen_outputs = self._outputs(margin.take(seen, axis=1), twin.model_)
        return Unseen(loss, examples, rows, np.hstack(outputs), seen, seen_outputs)

    def _fit_twin(self, given: Given, weight: Floats | None, eval_set: Any) -> Self:
        twin, watched = self._twin(eval_set)
        twin.warm_start = False
        try:
            Booster.fit(twin, given.X, given.y, weight, watched, given.start_margin, given.group)
        except DataError as error:
            raise DataError(f"without the rows that intervals holds out, {error}") from None
        return twin

    def _twin(self, eval_set: Any) -> tuple[Self, Any]:
        """An estimator that fits as this one did, and its eval_set. A plain fit ends as early."""
        twin = copy(self)
        if isinstance(self.n_estimators, str):
            return twin, eval_set
        twin.n_estimators = max(self.n_estimators_, 1)
        twin.early_stopping_rounds = twin.callbacks = None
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
        require_cpu(self, "calibrate")
        loss, examples = self._read_examples(model, None, X, y, sample_weight, start_margin, None)
        self._check_calibration(loss, examples.truth)
        rows = counted_rows(len(examples.truth), examples.truth.weight)
        outputs = self._outputs(self._margins(X, start_margin).take(rows, axis=1), model)
        unseen = Unseen(loss, examples, rows, outputs, rows[:0], outputs[:, :0])
        calibrated = copy(self)
        calibrated.model_ = replace(model, calibration=self._calibration(unseen))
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
