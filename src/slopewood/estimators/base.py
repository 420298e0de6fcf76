"""The scikit-learn interface that all estimators share.

An estimator only holds parameters and results. `fit` freezes the parameters into a `Config` and
hands it to `slopewood.training`. The other methods call the `FittedModel` that comes back.
"""

import os
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import fields, replace
from functools import cached_property
from inspect import signature
from typing import Any, ClassVar, Never, Self, SupportsIndex, TypeVar

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_html_repr

from slopewood._runtime.arrays import Array, Floats
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.config.declaration import Interval, check_values, documented
from slopewood.config.names import check_fit_arguments, check_names
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs, as_eval_set, list_eval_sets
from slopewood.errors import ParameterError
from slopewood.estimators.batches import by_batches
from slopewood.estimators.saved import describe_params, pack_model, unpack_model
from slopewood.estimators.summary import Summary, summarise
from slopewood.explain import drift
from slopewood.explain.explanation import Explanation, ranked
from slopewood.fitted import FittedModel
from slopewood.formats import files, native
from slopewood.losses.custom import by_row
from slopewood.model import inspect
from slopewood.model.pruning import without_unused_categories
from slopewood.training.fit import check_fit, fit_model, refresh
from slopewood.training.intervals import calibrate, fit_with_intervals, update_intervals
from slopewood.training.reading import read_dataset
from slopewood.training.updating import LastFit, TrainingRows, check_updatable

Estimator = TypeVar("Estimator", bound="BaseBoostEstimator")


class ModelHolder(BaseEstimator):  # type: ignore[misc]
    """The base of all estimators: declared parameters, and a model that can be saved."""

    _params_class: ClassVar[type[Any]]
    evals_result_: list[EvalHistory]
    recipe_: dict[str, Any]
    _last_fit: LastFit | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "_params_class" in vars(cls):
            documented(cls, cls._params_class)

    def __init__(self, **params: Any) -> None:
        defaults = {declared.name: declared.default for declared in fields(self._params_class)}
        check_names(params, defaults, type(self).__name__)
        for name, value in (defaults | params).items():
            setattr(self, name, value)

    def set_params(self, **params: Any) -> Self:
        """Change parameters, for the next fit."""
        check_names(params, self.get_params(), type(self).__name__)
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """The model goes as a model file's bytes, so skops need trust no class but this one."""
        return {
            name: pack_model(value) if name == "model_" else value
            for name, value in vars(self).items()
            if name != "_last_fit"  # which holds the training rows
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(packed := state.get("model_"), dict):
            self.model_ = unpack_model(**packed)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """Pickles and copies take the model as it is, which is over 20 times as fast."""
        if type(self).__getstate__ is not BaseBoostEstimator.__getstate__:
            return super().__reduce_ex__(protocol)  # a subclass decides what is kept
        return object.__new__, (type(self),), vars(self).copy()

    @cached_property
    def model_(self) -> FittedModel:
        """The fitted model. This code runs only until `fit` has stored one on the instance."""
        raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit.")

    @property
    def n_features_in_(self) -> int:
        """The number of columns in the training table."""
        return self.model_.schema.n_columns

    @property
    def feature_names_in_(self) -> Array:
        """The names of the columns in the training table, if they had any."""
        if (names := self.model_.schema.names) is None:
            raise AttributeError("the training table had no column names.")
        return np.array(names, dtype=object)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, for `slopewood.load`. An old file is replaced whole."""
        model, params = self.model_, params_of(self)
        check_values(params)
        scores, recipe = getattr(self, "evals_result_", []), getattr(self, "recipe_", {})
        contents = native.to_bytes(
            model, _description(self) | {"evals_result": scores, "recipe": recipe}
        )
        if len(contents) > (getattr(params, "max_bytes", None) or len(contents)):
            raise ParameterError.of(
                "the file would take {:,} bytes, as the model or its parameters have changed since "
                "the fit. Fit again, or raise {max_bytes}.",
                len(contents),
            )
        files.write(path, contents)


class BaseBoostEstimator(ModelHolder):
    """The base of the estimators that predict a target."""

    _implied_settings: ClassVar[dict[str, str]]  # what the class itself adds to a `Config`
    device = "cpu"  # for the estimators that lack this parameter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.target_tags.required = True
        return tags

    # Fitting

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        eval_set: Any = None,
        start_margin: Any = None,
        group: Any = None,
        eval_group: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        **unknown: Never,
    ) -> Self:
        """Fit the model to a table. If this fails, the estimator keeps the model that it had.

        Parameters
        ----------
        X : array, sparse matrix or data frame of shape (n_rows, n_columns)
            It may also be a Dask collection, a lazy polars frame, or the path of a Parquet file or
            folder. With those, `y`, `sample_weight` and `group` may be names of its columns.
        y : array of shape (n_rows,) or (n_rows, n_targets)
        sample_weight : array of shape (n_rows,), optional
            Only the ratios between weights matter. A row of weight 0 has no effect.
        eval_set : tuple or list of tuples, optional
            Validation sets, which are scored after every round. Each is `(X, y)`,
            `(X, y, sample_weight)` or `(X, y, sample_weight, start_margin)`. The last one decides
            early stopping.
        start_margin : number or array of shape (n_rows,) or (n_rows, n_outputs), optional
            Initial raw scores (XGBoost's `base_margin`, LightGBM's `init_score`), which replace the
            model's baseline. Predictions then need a `start_margin` too.
        group : array of shape (n_rows,), optional
            A label for each row, in any order. The groups are a ranker's queries. For other
            estimators, holdouts and `sampling="group"` keep each group together.
        eval_group : list of arrays, optional
            A ranker's `group` for each validation set.
        X_val, y_val, sample_weight_val : optional
            One validation set, in place of `eval_set`. In this form, a scikit-learn pipeline can
            transform it as it does `X`.
        **unknown
            Any other arguments are refused together, with what to use in their place.
        """
        if unknown:
            arguments = signature(self.fit).parameters
            check_fit_arguments(unknown, arguments, self.get_params(), type(self).__name__)
        config = config_of(self)
        eval_set = as_eval_set(eval_set, X_val, y_val, sample_weight_val)
        check_fit(config, eval_set is not None, group is not None)
        sets = [FitArgs(X, y, sample_weight, start_margin, group)]
        sets += list_eval_sets(eval_set, eval_group)
        for given in sets:
            given.warn_of_other_order()
        if config.updatable:
            check_updatable(sets[0])
        earlier = getattr(self, "model_", None) if config.warm_start else None
        fit = fit_with_intervals if config.intervals else fit_model
        model, scores, recipe = fit(config, sets, earlier)
        model, last = replace(model, schema=without_unused_categories(model).schema), None
        if config.updatable:
            rows = TrainingRows.of(config, sets)
            last = LastFit(rows, dict(vars(params_of(self))), model, model.ensemble)
        self.model_, self.evals_result_, self.recipe_, self._last_fit = model, scores, recipe, last
        return self

    @property
    def n_estimators_(self) -> int:
        """The number of boosting rounds in the fitted model."""
        return self.model_.ensemble.n_rounds

    @property
    def n_iter_(self) -> int:
        """`n_estimators_`, under the name that scikit-learn's tools look for."""
        return self.n_estimators_

    def summary(self) -> Summary:
        """Describe the model and what the fit chose. In a notebook, this shows as a table."""
        model, recipe = self.model_, getattr(self, "recipe_", {})
        return summarise(type(self).__name__, model, params_of(self), recipe, self.evals_result_)

    def _html_repr(self) -> str:
        """scikit-learn's diagram, which a notebook shows, and then a fitted model's summary."""
        diagram = estimator_html_repr(self)
        return diagram + self.summary()._repr_html_() if hasattr(self, "model_") else diagram

    # Predicting

    def predict(self, X: Any, start_margin: Any = None) -> Array:
        """Predictions of shape (n_rows,), with a further axis for several targets or quantiles.

        A classifier gives each row's most probable class.
        """
        model = self.model_
        # The general route would double the time for one row.
        if (
            type(X) is ndarray
            and X.shape == model.direct_row_shape
            and (direct := model.row_functions.get(X.dtype))
            and start_margin is None
            and self.device == "cpu"
        ):
            return direct(X)
        return self._predict(X) if start_margin is None else self._predict(X, start_margin)

    @by_batches
    def _predict(self, X: Any, start_margin: Any = None) -> Array:
        model = self.model_
        return model.predictions(model.margins(X, start_margin, self.device, self.n_jobs))

    @by_batches
    def predict_margin(self, X: Any, start_margin: Any = None) -> Floats:
        """Raw scores, such as log odds, of shape (n_rows,) or (n_rows, n_outputs)."""
        margin = self.model_.margins(X, start_margin, self.device, self.n_jobs)
        return by_row(margin[: self.model_.ensemble.n_outputs])

    def staged_predict(self, X: Any, start_margin: Any = None) -> Iterator[Array]:
        """Yield `predict` after each boosting round."""
        stages = self.model_.staged_margins(X, start_margin, self.device, self.n_jobs)
        return map(self.model_.predictions, stages)

    def staged_predict_margin(self, X: Any, start_margin: Any = None) -> Iterator[Floats]:
        """Yield `predict_margin` after each boosting round."""
        return map(by_row, self.model_.staged_margins(X, start_margin, self.device, self.n_jobs))

    def predict_one(self, record: Mapping[str, Any], start_margin: Any = None) -> Any:
        """`predict` for one raw record: a number or label, or an array if there are several.

        The record has a value for each training column, by name or as "x0", "x1" and so on. None
        is missing, and other keys are ignored.

        Examples
        --------
        >>> import pandas as pd, slopewood as sw
        >>> X = pd.DataFrame({"city": ["Oslo", "Rome"] * 20, "month": range(40)})
        >>> model = sw.BoostClassifier(n_estimators=9).fit(X, ["cold", "warm"] * 20)
        >>> model.predict_one({"city": "Rome", "month": None})
        'warm'
        """
        model = self.model_
        predictions = model.predictions(model.record_margins(record, start_margin, self.device))
        is_plain = predictions.ndim == 1 and predictions.dtype.kind not in "Mm"
        return predictions.item() if is_plain else predictions[0]

    def evaluate(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        start_margin: Any = None,
        group: Any = None,
        metric: Any = None,
    ) -> dict[str, float]:
        """Score some rows by `metric`, or the estimator's. Returns a dict of scores by metric.

        Rows are weighted by `sample_weight` alone, as `class_weight` applies only to fitting.
        """
        model, given = self.model_, FitArgs(X, y, sample_weight, start_margin, group)
        loss, dataset = read_dataset(config_of(self), model, given)
        metric = self.metric if metric is None else metric
        return model.scores(dataset, loss, metric, self.device, self.n_jobs)

    def check(self, X: Any) -> drift.Report:
        """Check for data drift: out-of-range values, new categories and new missing values.

        Examples
        --------
        >>> import slopewood as sw
        >>> model = sw.BoostRegressor(n_estimators=1).fit([[1.0], [2.0], [3.0]], [1, 2, 3])
        >>> model.check([[2.5], [7.0]])
        Rows outside the training data: 1 of 2.
          x0  1 row   above 3, where the training data ends; as far as 7
        """
        return drift.check(self.model_.read(X, self.device))

    # Explaining

    @by_batches
    def explain(
        self,
        X: Any,
        background: Any = None,
        *,
        interactions: bool = False,
        start_margin: Any = None,
        used_only: bool = False,
    ) -> Explanation:
        """Exact SHAP values: how much each column adds to each row's raw score.

        The values are for the table's columns, whatever features were derived from them. They
        are exact for linear leaves too.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        background : table, optional
            Reference rows, whose values stand in for those of the columns that are left out
            (interventional SHAP). The time grows with their number. Without them, a column that is
            left out follows the training rows down each tree (path-dependent SHAP), or takes the
            values of synthetic rows if a derived feature combines columns.
        interactions : bool
            Whether to compute SHAP interaction values too, for each pair of columns.
        start_margin : number or array, optional
            As for `predict`. It becomes part of `base`.
        used_only : bool
            Whether to leave out the columns that the model does not use, whose values are 0.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> X = np.random.default_rng(0).random((200, 3))
        >>> model = sw.BoostRegressor(n_estimators=20).fit(X, 5 * X[:, 1])
        >>> why = model.explain(X)
        >>> np.allclose(why.values.sum(axis=1) + why.base, model.predict_margin(X))
        True
        >>> next(iter(why.importance()))
        'x1'
        """
        return self.model_.explain(
            X, background, interactions, start_margin, used_only, self.device, self.n_jobs
        )

    @by_batches
    def slopes(
        self, X: Any, window: Mapping[Any, float] | None = None, *, used_only: bool = False
    ) -> Floats:
        """The derivative of each row's raw score by each column, shaped like SHAP values.

        It comes from linear leaves and linear terms alone, as the step at a split has no
        derivative. It is 0 for categories and for values that are missing or clipped, and it is
        per second for dates.

        Parameters
        ----------
        X : table of shape (n_rows, n_columns)
        window : dict, optional
            A width for some columns, in their units. Their slope is then a finite difference across
            a window of that width around each value, which counts the steps too.
        used_only : bool
            As for `explain`.
        """
        return self.model_.slopes(X, window, used_only, self.device, self.n_jobs)

    def importance(self, kind: str | None = None) -> dict[str, float]:
        """Feature importance: how much each column matters, largest first.

        Parameters
        ----------
        kind : "effect", "gain", "cover" or "count", optional
            "effect" is the mean absolute SHAP value of a column, on synthetic rows like the
            training data. The others are totals over its splits. The default is "effect" for a
            model with derived features, and otherwise "gain".
        """
        schema = self.model_.schema
        amounts = self.model_.importance(kind, self.n_jobs)
        return ranked([*map(schema.name, range(schema.n_columns))], amounts)

    @property
    def feature_importances_(self) -> Floats:
        """Each column's share of `importance()`, in the order of the training table."""
        amounts = self.model_.importance(None, self.n_jobs)
        return amounts / (amounts.sum() or 1.0)

    @by_batches
    def apply(self, X: Any) -> NDArray[np.int32]:
        """The leaf that each row reaches in each tree, of shape (n_rows, n_trees).

        A leaf is identified by its `node` in `tree_table`.
        """
        return self.model_.leaves(X, self.device, self.n_jobs)

    def tree(self, index: int) -> inspect.Node:
        """The root of a tree. With several outputs, the trees serve each output in turn."""
        model = self.model_
        return inspect.link_nodes(model.ensemble.tree(model.tree_index(index)), model.schema)

    def tree_text(self, index: int | None = None) -> str:
        """One tree, or all, as indented conditions with each leaf's constant or equation."""
        return self.model_.tree_text(index)

    def tree_table(self) -> dict[str, Any]:
        """A row for each node of each tree, as a dict of columns for pandas, polars or Arrow."""
        return inspect.node_table(self.model_.ensemble, self.model_.schema)

    # Editing

    def slice(self, start: int | None = None, stop: int | None = None) -> Self:
        """A copy with the baseline and a range of rounds, counted as in a Python slice."""
        ensemble = self.model_.ensemble
        rounds = range(ensemble.n_rounds)[start:stop]
        sliced = ensemble.sliced(rounds.start, rounds.stop)
        return with_model(self, replace(self.model_, ensemble=sliced))

    def reweight(self, index: int, factor: float) -> Self:
        """A copy in which one tree's outputs are multiplied by a factor."""
        if factor not in Interval():
            raise ParameterError.of("{factor} must be a finite number; got {!r}.", factor)
        model = self.model_
        factors = np.ones(model.ensemble.n_trees)
        factors[model.tree_index(index)] = factor
        return with_model(self, replace(model, ensemble=model.ensemble.scaled(factors)))

    def refresh(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None, group: Any = None
    ) -> Self:
        """A copy with the same splits, whose baseline and leaves are fitted to other rows.

        An additive model cannot be refreshed; fit it again.
        """
        model, given = self.model_, FitArgs(X, y, sample_weight, start_margin, group)
        return with_model(self, refresh(config_of(self), model, given))

    # Exporting

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        verify: Any = None,
        connection: str | None = None,
    ) -> float | None:
        """Write the model for use without slopewood. An old file is replaced whole, or not at all.

        Parameters
        ----------
        path : str or path
        format : str, optional
            "onnx", "c", "sql", "sqlite", "duckdb", "postgresql", "xgboost" or "lightgbm". By
            default it follows from the suffix: .onnx, .c, .sql, .json or .ubj, and .txt. A model
            with categories needs XGBoost 3.1 or later.
        verify : table, optional
            Rows on which the export is first run, in its own runtime, and compared with the model.
            XGBoost and LightGBM are given the table as it is, with text as pandas' categories.
        connection : str, optional
            The PostgreSQL server on which "postgresql" is verified, in a temporary table.

        Returns
        -------
        float or None
            With `verify`, the largest error in a raw score, in standard deviations of those scores.

        Raises
        ------
        ModelFileError
            If the format cannot hold the model, or that error is over 1e-5.
        """
        return self.model_.export(path, format, verify, connection, self.device, self.n_jobs)


class ConformalMixin(BaseBoostEstimator):
    """For the estimators that have the parameter `intervals`."""

    def calibrate(
        self, X: Any, y: Any, sample_weight: Any = None, start_margin: Any = None
    ) -> Self:
        """A copy whose prediction intervals or sets are calibrated on rows that it has never seen.

        This serves only `predict_interval` and `predict_set`. To calibrate a classifier's
        probabilities, as after a fit with `class_weight`, use scikit-learn's
        `CalibratedClassifierCV`.
        """
        model, given = self.model_, FitArgs(X, y, sample_weight, start_margin)
        return with_model(self, calibrate(config_of(self), model, given))


class IntervalMixin(ConformalMixin):
    """For the estimators that have the method `predict_interval`."""

    def update_intervals(self, X: Any, y: Any, start_margin: Any = None) -> Self:
        """Adapt the intervals to rows whose labels have arrived, and return the estimator.

        Misses widen later intervals and hits narrow them, so that in the long run each level's
        coverage holds even if the data drifts. Give each row once, in order of time. The
        predictions do not change. This needs `intervals=True`, or `calibrate`.

        Examples
        --------
        >>> import numpy as np, slopewood as sw
        >>> rng = np.random.default_rng(0)
        >>> X = rng.uniform(size=(1000, 1))
        >>> model = sw.BoostRegressor(n_estimators=5, intervals=True).fit(X, rng.normal(size=1000))
        >>> lower, upper = model.update_intervals(X, rng.normal(0, 3, 1000)).predict_interval(X)
        >>> bool(np.mean(upper - lower) > 8)
        True
        """
        given = FitArgs(X, y, None, start_margin)
        self.model_ = update_intervals(config_of(self), self.model_, given)
        return self


def params_of(estimator: ModelHolder) -> Any:
    """A frozen copy of an estimator's parameters, unchecked."""
    names = (declared.name for declared in fields(estimator._params_class))
    return estimator._params_class(**{name: getattr(estimator, name) for name in names})


def _description(estimator: ModelHolder) -> dict[str, Any]:
    """An estimator's class and parameters, as its file holds them."""
    kind = next(cls for cls in type(estimator).__mro__ if cls.__module__.startswith("slopewood."))
    return {"class": kind.__name__, "params": describe_params(params_of(estimator))}


def config_of(estimator: BaseBoostEstimator) -> Config:
    """Check the values of an estimator's parameters, and resolve them."""
    params = params_of(estimator)
    check_values(params)
    description = _description(estimator) if getattr(params, "max_bytes", None) else None
    settings = vars(params) | estimator._implied_settings
    return Config.of(**settings, owner=type(estimator).__name__, description=description)


def with_model(estimator: Estimator, model: FittedModel) -> Estimator:
    """A copy of an estimator with another model. If the trees differ, their scores are dropped."""
    edited = copy(estimator)
    edited.model_ = model
    if not hasattr(estimator, "model_") or model.ensemble is not estimator.model_.ensemble:
        model.refuse_flow("editing or combining trees")
        edited.evals_result_ = []
    return edited
