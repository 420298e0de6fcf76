"""XGBoost's scikit-learn estimators."""

import json
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from slopewood._standins.estimator import BaseModel, entry, with_complement
from slopewood._standins.settings import Params, as_list
from slopewood.errors import DataError, ParameterError
from slopewood.xgboost import document
from slopewood.xgboost.core import Booster
from slopewood.xgboost.data import DMatrix
from slopewood.xgboost.params import TABLE
from slopewood.xgboost.training import train

_OWN = "n_estimators importance_type missing enable_categorical feature_types feature_weights"
_OWN += " early_stopping_rounds callbacks"
_PASSED_ON = """
    objective max_depth max_leaves max_bin grow_policy learning_rate verbosity booster tree_method
    n_jobs gamma min_child_weight max_delta_step subsample sampling_method colsample_bytree
    colsample_bylevel colsample_bynode reg_alpha reg_lambda scale_pos_weight base_score random_state
    num_parallel_tree monotone_constraints interaction_constraints device validate_parameters
    max_cat_to_onehot max_cat_threshold multi_strategy eval_metric
"""
_FOREST = {"learning_rate": 1.0, "subsample": 0.8, "colsample_bynode": 0.8, "reg_lambda": 1e-5}


def _call_with_labels(function: Any, predictions: Any, data: DMatrix) -> Any:
    weights = {} if data.weight is None else {"sample_weight": data.get_weight()}
    return function(data.label, predictions, **weights)


class XGBModel(BaseModel):
    """The base of the estimators. A parameter that is None takes XGBoost's default."""

    _defaults: ClassVar[Params] = dict.fromkeys((_OWN + _PASSED_ON).split())
    _defaults |= {"missing": np.nan, "enable_categorical": True}
    _table = TABLE

    def set_params(self, **params: Any) -> Self:
        """Change parameters, for the next fit. `n_jobs` applies to prediction too."""
        if "n_jobs" in params and self.__sklearn_is_fitted__():
            self._Booster.set_param("n_jobs", params["n_jobs"] or 0)
        return super().set_params(**params)

    def get_booster(self) -> Booster:
        """The fitted `Booster`."""
        return self._fitted()

    def get_xgb_params(self) -> Params:
        """The parameters as `train` takes them."""
        return {x: y for x, y in self._booster_params(*_OWN.split()).items() if not callable(y)}

    def get_num_boosting_rounds(self) -> int:
        """The number of rounds to train."""
        return 100 if self.n_estimators is None else self.n_estimators

    def _dmatrix(self, X: Any, y: Any = None, **info: Any) -> DMatrix:
        return DMatrix(X, y, missing=self.missing, feature_types=self.feature_types, **info)

    def _fit_params(self, data: DMatrix) -> Params:
        return self.get_xgb_params()

    def _call_metric(self, function: Any, predictions: Any, data: DMatrix) -> float:
        return _call_with_labels(function, predictions, data)

    def _custom_metrics(self, predictions: Any, data: DMatrix) -> list[tuple[str, float]]:
        functions = filter(callable, as_list(self.eval_metric))
        return [(x.__name__, self._call_metric(x, predictions, data)) for x in functions]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        base_margin: Any = None,
        eval_set: Any = None,
        verbose: bool | int | None = True,
        xgb_model: Any = None,
        sample_weight_eval_set: Any = None,
        base_margin_eval_set: Any = None,
        feature_weights: Any = None,
        *,
        group: Any = None,
        qid: Any = None,
        eval_group: Any = None,
        eval_qid: Any = None,
    ) -> Self:
        """Fit the model, as XGBoost's estimators do. A failed fit keeps the old model."""
        weights = self.feature_weights if feature_weights is None else feature_weights
        info = {"weight": sample_weight, "base_margin": base_margin, "group": group, "qid": qid}
        data = self._dmatrix(X, y, feature_weights=weights, **info)
        by_set = sample_weight_eval_set, base_margin_eval_set, eval_group, eval_qid
        evals = []
        for i, (X_eval, y_eval) in enumerate([eval_set] if _is_pair(eval_set) else eval_set or ()):
            own = {name: entry(listed, i) for name, listed in zip(info, by_set, strict=True)}
            is_same = X_eval is X and y_eval is y and all(own[x] is info[x] for x in info)
            evals.append(
                (data if is_same else self._dmatrix(X_eval, y_eval, **own), f"validation_{i}")
            )
        names = [x for x in as_list(self.eval_metric) if not callable(x)]
        history: dict[str, Any] = {}
        self._Booster = train(
            self._fit_params(data) | {"eval_metric": names},
            *(data, self.get_num_boosting_rounds(), evals),
            obj=partial(_call_with_labels, self.objective) if callable(self.objective) else None,
            early_stopping_rounds=self.early_stopping_rounds,
            evals_result=history,
            verbose_eval=verbose,
            xgb_model=xgb_model.get_booster() if isinstance(xgb_model, XGBModel) else xgb_model,
            callbacks=self.callbacks,
            custom_metric=self._custom_metrics
            if len(names) < len(as_list(self.eval_metric))
            else None,
        )
        self.__dict__.pop("evals_result_", None)
        self.__dict__.update({"evals_result_": history} if history else {})
        return self

    def _range(self, iteration_range: Any = None) -> Any:
        """The rounds to predict with, by default those up to the best."""
        if iteration_range is None or not iteration_range[1]:
            return 0, getattr(self.get_booster(), "best_iteration", -1) + 1
        return iteration_range

    def predict(
        self,
        X: Any,
        output_margin: bool = False,
        validate_features: bool = True,
        base_margin: Any = None,
        iteration_range: Any = None,
    ) -> Any:
        """Predictions or raw scores, by default of the best round."""
        options = {
            "validate_features": validate_features,
            "iteration_range": self._range(iteration_range),
        }
        return self._Booster.predict(
            self._dmatrix(X, base_margin=base_margin), output_margin, **options
        )

    def apply(self, X: Any, iteration_range: Any = None) -> Any:
        """Each row's leaf in each tree."""
        rounds = self._range(iteration_range)
        return self._Booster.predict(self._dmatrix(X), pred_leaf=True, iteration_range=rounds)

    def evals_result(self) -> Any:
        """The scores by validation set, metric and round."""
        if not hasattr(self, "evals_result_"):
            raise ParameterError.of("there are no scores, as fit was not given an {eval_set}.")
        return self.evals_result_

    def to_slopewood(self) -> Any:
        """The slopewood estimator inside, up to the best round."""
        return self.get_booster()[: self._range()[1] or None].to_slopewood()

    def save_model(self, fname: Any) -> None:
        """As `Booster.save_model`."""
        booster, kind = self.get_booster().copy(), self.__sklearn_tags__().estimator_type
        booster.set_attr(scikit_learn=json.dumps({"_estimator_type": kind}))
        booster.save_model(fname)

    def load_model(self, fname: Any) -> None:
        """As `Booster.load_model`."""
        booster = Booster({"n_jobs": self.n_jobs}, model_file=fname)
        kind = json.loads(booster.attr("scikit_learn") or "{}").get("_estimator_type")
        if kind not in (None, self.__sklearn_tags__().estimator_type):
            raise TypeError(f"a {type(self).__name__} cannot load the model of a {kind}.")
        booster.set_attr(scikit_learn=None)
        self._Booster, self.objective = booster, booster._params["objective"]

    best_iteration = property(lambda self: self.get_booster().best_iteration)
    best_score = property(lambda self: self.get_booster().best_score)

    @property
    def _is_linear(self) -> bool:
        return self.get_booster()._params["booster"] == "gblinear"

    @property
    def feature_importances_(self) -> Any:
        """Each column's share of the importance, which by default is the mean gain."""
        scores = self.get_booster().get_score(importance_type=self.importance_type or "gain")
        found = np.array([scores.get(x, 0) for x in self._Booster._column_names()], np.float32)
        return found / (found.sum() or 1)

    @property
    def coef_(self) -> Any:
        """The slopes of the linear booster."""
        if not self._is_linear:
            raise AttributeError("only booster='gblinear' has coefficients.")
        return self._Booster._coefficients()[0]

    @property
    def intercept_(self) -> Any:
        """The linear booster's whole intercept, or else `base_score`."""
        if self._is_linear:
            return self._Booster._coefficients()[1]
        found = document.configuration(self._Booster._model.model_, self._Booster._params)
        return np.array(json.loads(found["learner_model_param"]["base_score"]), np.float32)


def _is_pair(eval_set: Any) -> bool:
    return isinstance(eval_set, tuple) and not isinstance(eval_set[0], tuple)


class XGBRegressor(RegressorMixin, XGBModel):  # type: ignore[misc]
    """A stand-in for `xgboost.XGBRegressor`."""

    _defaults = XGBModel._defaults | {"objective": "reg:squarederror"}


class XGBClassifier(ClassifierMixin, XGBModel):  # type: ignore[misc]
    """A stand-in for `xgboost.XGBClassifier`. As there, the classes must be 0, 1 and so on."""

    _defaults = XGBModel._defaults | {"objective": "binary:logistic"}

    def _fit_params(self, data: DMatrix) -> Params:
        params = {"objective": "binary:logistic"} | self.get_xgb_params()
        classes = np.unique(data.get_label())
        if not np.array_equal(classes, np.arange(len(classes))):
            raise DataError.of("the classes in {y} must be 0, 1 and so on; got {}.", classes)
        if len(classes) <= 2:
            return params
        name = "multi:softmax" if params["objective"] == "multi:softmax" else "multi:softprob"
        return params | {"objective": name, "num_class": len(classes)}

    @property
    def n_classes_(self) -> int:
        """The number of classes."""
        return max(self.get_booster()._params["num_class"], 2)

    @property
    def classes_(self) -> Any:
        """The classes."""
        return np.arange(self.n_classes_)

    def predict(self, X: Any, output_margin: bool = False, *args: Any, **kwargs: Any) -> Any:
        """The most probable classes, or raw scores."""
        found = super().predict(X, True, *args, **kwargs)
        if output_margin:
            return found
        return (
            found.argmax(axis=1)
            if self._Booster._objective.has_classes
            else (found > 0).astype(int)
        )

    def predict_proba(self, X: Any, *args: Any, **kwargs: Any) -> Any:
        """A column of probabilities for each class, or for each label."""
        margin = super().predict(X, True, *args, **kwargs).astype(float)
        return with_complement(self._Booster._output(margin, False).astype(np.float32))


class _Forest(XGBModel):
    def get_xgb_params(self) -> Params:
        return super().get_xgb_params() | {"num_parallel_tree": super().get_num_boosting_rounds()}

    def get_num_boosting_rounds(self) -> int:
        return 1


class XGBRFRegressor(XGBRegressor, _Forest):
    """A stand-in for `xgboost.XGBRFRegressor`: one round of `n_estimators` trees."""

    _defaults = XGBRegressor._defaults | _FOREST


class XGBRFClassifier(XGBClassifier, _Forest):
    """A stand-in for `xgboost.XGBRFClassifier`: one round of `n_estimators` trees."""

    _defaults = XGBClassifier._defaults | _FOREST


class XGBRanker(XGBModel):
    """A stand-in for `xgboost.XGBRanker`. A pandas frame may give the queries as a column "qid"."""

    _defaults = XGBModel._defaults | {"objective": "rank:ndcg"}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.estimator_type = "ranker"
        return tags

    def _dmatrix(self, X: Any, y: Any = None, **info: Any) -> DMatrix:
        if hasattr(X, "iloc") and "qid" in X:
            X, info = X.drop(columns="qid"), info | ({} if y is None else {"qid": X["qid"]})
        if y is not None and info.get("qid") is None and info.get("group") is None:
            raise DataError.of("a ranker needs {group} or {qid}, also for each validation set.")
        return super()._dmatrix(X, y, **info)

    def _call_metric(self, function: Any, predictions: Any, data: DMatrix) -> float:
        """The mean over the queries, weighted by their sizes as in XGBoost."""
        ends = data.get_uint_info("group_ptr")[1:-1]
        pairs = zip(np.split(data.label, ends), np.split(predictions, ends), strict=True)
        return np.average([function(*x) if len(x[0]) > 1 else 1 for x in pairs], weights=data.group)

    def score(self, X: Any, y: Any) -> float:
        """The last metric. `X` needs the column "qid"."""
        scores = self.get_booster()._results(self._dmatrix(X, y), self._custom_metrics, False)
        return [*scores.values()][-1]
