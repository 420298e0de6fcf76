"""What every boosting estimator does: fit and save."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from sklearn.base import BaseEstimator
from sklearn.utils import estimator_html_repr

from slopewood._runtime.arrays import Floats
from slopewood.automl.safeguards import fit_with_safeguards
from slopewood.automl.search import fit_auto_ensemble
from slopewood.boosting import devices, refit
from slopewood.boosting.callbacks import EvalHistory
from slopewood.boosting.checkpoint import Store
from slopewood.boosting.constraints import with_roles
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext, FitResult
from slopewood.config.declaration import check_names, check_values, is_set
from slopewood.config.resolve import check_conflicts, stops_early, uses_auto_ensemble
from slopewood.data.arguments import FitArgs, list_eval_sets
from slopewood.data.readers import DASK, lazy_kind
from slopewood.errors import ParameterError
from slopewood.estimators.batches import by_batches
from slopewood.estimators.editing import Editing
from slopewood.estimators.explaining import Explaining
from slopewood.estimators.exporting import Exporting
from slopewood.estimators.saved import describe_params
from slopewood.estimators.summary import Summary, summarise
from slopewood.formats import files, native
from slopewood.metrics.registry import list_metrics
from slopewood.model.ensemble import Ensemble
from slopewood.model.model import Model
from slopewood.model.pruning import without_unused_categories, without_unused_features

Result = tuple[Model, list[EvalHistory], dict[str, Any]]  # model_, evals_result_ and recipe_


def _opened(given: FitArgs, stack: ExitStack) -> FitArgs:
    if lazy_kind(given.X) in ("", DASK):
        return given
    from slopewood.data.streaming import open_given

    return open_given(given, stack)


class BaseBoostEstimator(Editing, Explaining, Exporting, BaseEstimator):  # type: ignore[misc]
    """The base of the boosting estimators."""

    recipe_: dict[str, Any]
    _fits_on_clusters = True

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        if "__dataclass_fields__" in vars(cls):  # a user's subclass may take other arguments
            check_names(cls, settings)
        return super().__new__(cls)

    def set_params(self, **settings: Any) -> Self:
        """Change parameters, for the next fit."""
        if "__dataclass_fields__" in vars(type(self)):
            check_names(type(self), settings)
        return super().set_params(**settings)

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
        """Fit to a table. If this fails, the estimator keeps the model it had.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_columns)
            Also a Dask collection, a lazy polars frame, or the path of a Parquet file or folder.
            With those, `y`, `sample_weight` and `group` may be names of its columns.
        y : array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : array of shape (n_rows,), optional
            Only the ratios matter. A row of weight 0 has no effect.
        eval_set : tuple or list of tuples, optional
            Each is `(X, y)`, `(X, y, sample_weight)` or `(X, y, sample_weight, start_margin)`,
            and is scored after every round. The last one decides early stopping.
        start_margin : number or array of shape (n_rows,) or (n_rows, n_outputs), optional
            Replaces the baseline. Predictions then need a start margin too.
        group : array of shape (n_rows,), optional
            A label for each row, in any order: a ranker's queries, or what a holdout and
            `sampling="group"` keep whole.
        eval_group : list of arrays, optional
            A ranker's `group` for each evaluation set.
        """
        self._check_fit(eval_set is not None, group is not None)
        sets = [
            FitArgs(X, y, sample_weight, start_margin, group),
            *list_eval_sets(eval_set, eval_group),
        ]
        for given in sets:
            given.warn_of_other_order()
        model, self.evals_result_, self.recipe_ = self._fit_given(sets)
        self.model_ = without_unused_categories(model)
        return self

    def _fit_given(self, sets: Sequence[FitArgs]) -> Result:
        """Fit wherever the rows are, and leave this estimator as it is."""
        if lazy_kind(sets[0].X) == DASK:
            from slopewood.distributed.fit import fit_on_cluster

            if not self._fits_on_clusters:
                raise ParameterError(
                    f"{type(self).__name__} needs a table on one machine, not {DASK}."
                )
            return fit_on_cluster(self, sets, type(self)._fit_sets)
        with ExitStack() as stack:
            return self._fit_sets([_opened(own, stack) for own in sets], None)

    def _fit_sets(self, given: Sequence[FitArgs], store: Store | None) -> Result:
        """Fit to the first set, which may be one worker's shard."""
        earlier = self.model_ if self.warm_start and hasattr(self, "model_") else None
        if earlier:
            self._check_warm_start(earlier)
            model = earlier
            loss, train = self._learn_more(model, given[0])
        else:
            model, loss, train = self._learn(*given[0])
        list_metrics(self.metric, loss)  # refuses a bad one, even if no rows will be scored
        sets = [train, *self._eval_sets(model, loss, given[1:])]
        devices.check_fit(self, loss, [own.table for own in sets], type(self).__name__)
        with refit.open_context(train, loss, self, store) as context:
            fit = partial(self._train, context, earlier=earlier.ensemble if earlier else None)
            is_default = self.n_estimators == "auto" and earlier is None
            fitted = fit_with_safeguards(fit, context, sets, self) if is_default else fit(sets)
        schema, ensemble = without_unused_features(fitted.schema, fitted.ensemble)
        recipe = fitted.recipe
        if stops_early(self) and len(sets) == 1:
            recipe = {"held_out": train.splitter.reason} | recipe
        recipe = recipe and recipe | {"n_trees": ensemble.n_trees}
        return replace(model, schema=schema, ensemble=ensemble), fitted.scores, recipe

    def _train(
        self, context: FitContext, sets: Sequence[Dataset], earlier: Ensemble | None
    ) -> FitResult:
        if uses_auto_ensemble(self) and earlier is None:
            return fit_auto_ensemble(context, sets, self)
        return refit.fit_single(context, sets, self, earlier)

    def _uses_group(self, has_eval_set: bool) -> bool:
        holds_out = stops_early(self) and not has_eval_set and self.validation_group is None
        return holds_out or self.sampling == "group"

    def _check_fit(self, has_eval_set: bool, has_group: bool) -> None:
        check_values(self)
        check_conflicts(self)
        for name in ("validation_time", "validation_group") if has_eval_set else ():
            if is_set(self, name):
                raise ParameterError(
                    f"{name} chooses a holdout, which eval_set replaces; give only one."
                )
        if has_group and not self._uses_group(has_eval_set):
            raise ParameterError(
                "group needs sampling='group', or a holdout to keep its groups whole."
            )

    def _check_warm_start(self, earlier: Model) -> None:
        n_rounds = earlier.ensemble.n_rounds
        schema = earlier.schema
        if is_set(self, "effort"):
            raise ParameterError("effort needs a new fit; warm_start goes on with plain rounds.")
        if not isinstance(self.n_estimators, str) and self.n_estimators < n_rounds:
            raise ParameterError(
                f"with warm_start, n_estimators must be at least the {n_rounds} rounds already "
                f"fitted; got {self.n_estimators}."
            )
        asked = with_roles(schema, self.offset, getattr(self, "exposure", None))
        if (asked.offset, asked.exposure) != (schema.offset, schema.exposure):
            raise ParameterError("with warm_start, offset and exposure must stay as they were.")

    def summary(self) -> Summary:
        """What was fitted and chosen. It prints as text, and shows as a table in a notebook."""
        recipe = getattr(self, "recipe_", {})
        return summarise(type(self).__name__, self._fitted(), self, recipe, self.evals_result_)

    def _html_repr(self) -> str:
        """scikit-learn's diagram, which a notebook shows, and then a fitted model's summary."""
        diagram = estimator_html_repr(self)
        return diagram + self.summary()._repr_html_() if hasattr(self, "model_") else diagram

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `slopewood.load`. An old file is replaced whole."""
        model = self._fitted()
        check_values(self)
        kind = next(cls for cls in type(self).__mro__ if cls.__module__.startswith("slopewood."))
        description = {
            "class": kind.__name__,
            "params": describe_params(self),
            "evals_result": self.evals_result_,
            "recipe": getattr(self, "recipe_", {}),
        }
        files.write(path, native.to_bytes(model, description))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = tags.target_tags.required = True
        return tags


class BaseNumericEstimator(BaseBoostEstimator):
    """An estimator whose predictions are numbers."""

    @by_batches
    def predict(self, X: Any, start_margin: Any = None) -> Floats:
        """Predictions of shape (n_rows,), with a further axis for several targets or levels."""
        return self._predictions(self._margins(X, start_margin))

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict` after each round's trees."""
        return map(self._predictions, self._staged_margins(X, start_margin))
