"""Measuring a model's errors on rows that it has not seen."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from slopewood._runtime.arrays import Array, Floats
from slopewood.automl.new_categories import has_attributes, important_columns, with_new_category
from slopewood.automl.outliers import clip_outliers
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.holdout import Fold
from slopewood.boosting.tree_params import seed_of
from slopewood.config.declaration import FRACTION, check_values
from slopewood.config.resolve import require_cpu
from slopewood.data.arguments import FitArgs
from slopewood.data.copies import find_copies
from slopewood.data.readers import lazy_kind
from slopewood.data.table import Table
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import BaseBoostEstimator, Result
from slopewood.losses.base import Labels, Loss
from slopewood.model.model import Calibration, ConformalScores, Model
from slopewood.predict.predictor import Predictor
from slopewood.uncertainty.conformal import calibration_folds

_MAX_SEEN_ROWS = 80_000
_N_GROUPED_FOLDS, _GROUPED_FRACTION = 3, 1 / 3
FoldModels = Sequence[tuple[Model, Fold]]  # each model has not seen its fold


@dataclass(frozen=True)
class OutOfFold:
    """What was predicted for some rows by models that had not seen them."""

    loss: Loss
    examples: Dataset
    rows: Array  # of positive weight
    outputs: Floats  # (outputs, these rows)
    # Further rows, which such a model was fitted to.
    seen_rows: Array
    seen_outputs: Floats


def check_level(level: float) -> None:
    """Refuse what is not a share of rows."""
    if level not in FRACTION:
        raise ParameterError(f"level must be {FRACTION}, such as 0.9; got {level!r}.")


class Calibrating(BaseBoostEstimator):
    """The base of the estimators that have `intervals`."""

    intervals: Any

    def _check_calibration(self, loss: Loss, labels: Labels) -> None:
        """Refuse a kind of model that cannot be calibrated."""

    def _outputs(self, margin: Floats, model: Model) -> Floats:
        """What scores are computed from, given the margins of this model or a twin of it."""
        return margin

    def _calibration(self, unseen: OutOfFold) -> Calibration:
        raise NotImplementedError

    def _uses_group(self, has_eval_set: bool) -> bool:
        return bool(self.intervals) or super()._uses_group(has_eval_set)

    def _bands(self, unseen: OutOfFold, calibration: Calibration) -> tuple[ConformalScores, ...]:
        """The scores of other rows, under a calibration's own widths."""
        return self._calibration(unseen).bands

    def _fit_given(self, sets: Sequence[FitArgs]) -> Result:
        if not self.intervals:
            return super()._fit_given(sets)
        self._check_intervals(sets[0].X)
        _, loss, train = self._unweighted()._learn(*sets[0])
        self._check_calibration(loss, train.labels)
        seed = seed_of(self.random_state)
        folds = calibration_folds(train.splitter, seed)
        # The model itself learns from every row. Its twins each leave some out to be scored.
        whole = copy(self)
        whole.time_limit = self.time_limit and self.time_limit / (1 + len(folds))
        whole.model_, scores, whole.recipe_ = BaseBoostEstimator._fit_given(whole, sets)
        examples = replace(clip_outliers(train, loss)[0], table=whole._table(sets[0].X))
        models = [(whole._fit_fold_model(sets, train, fold), fold) for fold in folds]
        by_column = dict.fromkeys(
            important_columns(whole.model_.schema, whole.model_.ensemble), models
        )
        for column in by_column:
            if has_attributes(examples, column):  # by which the twins would know its categories
                splitter = train.splitter.by_groups(examples.table.distinct(column), "")
                grouped = splitter.folds(_N_GROUPED_FOLDS, _GROUPED_FRACTION, seed)
                by_column[column] = [
                    (whole._fit_fold_model(sets, train, fold), fold) for fold in grouped
                ]
                break
        model = whole._calibrated(loss, examples, sets[0].X, models, by_column)
        held_out = {"held_out": train.splitter.reason, "n_trees": model.ensemble.n_trees}
        return model, scores, held_out | whole.recipe_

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

    def _fit_fold_model(self, sets: Sequence[FitArgs], train: Dataset, fold: Fold) -> Model:
        """A model that is fitted as this one was, but without a fold."""
        fold_model, is_watched = self._fold_estimator()
        fold_model.warm_start = False
        given = sets[0]._replace(sample_weight=train.labels.without(fold.excluded).weight)
        try:
            return BaseBoostEstimator._fit_given(
                fold_model, [given, *(sets[1:] if is_watched else ())]
            )[0]
        except DataError as error:
            raise DataError(f"without the rows that intervals holds out, {error}") from None

    def _fold_estimator(self) -> tuple[Self, bool]:
        """An estimator that fits as this one did, and whether it needs the `eval_set`."""
        fold_model = copy(self)
        if isinstance(self.n_estimators, str):
            return fold_model, True
        fold_model.n_estimators = max(self.n_estimators_, 1)
        fold_model.early_stopping_rounds = fold_model.callbacks = None
        return fold_model, False

    def _predict_folds(
        self,
        loss: Loss,
        examples: Dataset,
        X: Any,
        models: FoldModels,
        new_column: int | None = None,
    ) -> OutOfFold:
        """Each fold's outputs from its model, perhaps as if one column's categories were new."""
        outputs, n_rows = [], len(examples.labels)
        for model, fold in models:
            table = self._with(model)._table(X)
            if new_column is not None:
                table = with_new_category(table, new_column)
            margin = model.ensemble.starting_margins(n_rows, examples.start_margin, examples.offset)
            Predictor(model.ensemble).add_to(margin, table, self.n_jobs)
            outputs.append(self._outputs(margin.take(fold.test, axis=1), model))
        if new_column is not None:
            examples = replace(examples, table=with_new_category(examples.table, new_column))
        rows = np.concatenate([fold.test for _, fold in models])
        # Every model has seen the rows that are in no fold, so the last one serves for those.
        seen = np.setdiff1d(examples.splitter.rows, rows, assume_unique=True)
        seen = seen[:: len(seen) // _MAX_SEEN_ROWS + 1]
        seen_outputs = self._outputs(margin.take(seen, axis=1), model)
        return OutOfFold(loss, examples, rows, np.hstack(outputs), seen, seen_outputs)

    def _calibrated(
        self,
        loss: Loss,
        examples: Dataset,
        X: Any,
        models: FoldModels,
        by_column: Mapping[int, FoldModels],
    ) -> Model:
        """The fitted model with a calibration, and another for each column's new categories."""
        calibration = self._calibration(self._predict_folds(loss, examples, X, models))
        new_categories = {
            column: self._bands(
                self._predict_folds(loss, examples, X, its_models, column), calibration
            )
            for column, its_models in by_column.items()
        }
        return replace(self.model_, calibration=replace(calibration, new_categories=new_categories))

    def _unweighted(self) -> Self:
        """A reader that keeps the user's own weights, as coverage is not about `class_weight`."""
        reader: Any = copy(self)
        reader._weigh = lambda examples, _: examples
        return reader

    def calibrate(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None
    ) -> Self:
        """A copy whose intervals or sets are calibrated on rows that the model has never seen."""
        model = self._fitted()
        check_values(self)
        require_cpu(self, "calibrate")
        loss, examples = self._read_examples(model, None, X, y, sample_weight, start_margin, None)
        self._check_calibration(loss, examples.labels)
        copies = partial(find_copies, examples.table, examples.labels.y, examples.labels.weight)
        examples = self._with_splitter(examples, loss, copies)
        models = [(model, Fold(examples.splitter.rows))]
        by_column = dict.fromkeys(important_columns(model.schema, model.ensemble), models)
        calibrated = copy(self)
        calibrated.model_ = self._calibrated(loss, examples, X, models, by_column)
        return calibrated

    def _cutoffs(self, level: float, table: Table) -> tuple[Calibration, Floats]:
        """The score that each target stays within, as (targets, rows)."""
        calibration = self._fitted().calibration
        check_level(level)
        if calibration is None:
            raise ParameterError(
                "this model is not calibrated: it was fitted without intervals=True, or its trees "
                "have changed since. Fit with intervals=True, or call calibrate with unseen rows."
            )
        cutoffs = np.array([[band.cutoff(level)] for band in calibration.bands]).repeat(
            table.n_rows, 1
        )
        for column, bands in calibration.new_categories.items():
            is_new = table.kept_column(column) == len(table.schema.column(column).categories)
            if is_new.any():
                wider = np.array([[band.cutoff(level)] for band in bands])
                cutoffs[:, is_new] = np.maximum(cutoffs[:, is_new], wider)
        return calibration, cutoffs
