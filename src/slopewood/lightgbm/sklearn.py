"""LightGBM's scikit-learn estimators."""

import inspect
import warnings
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from joblib import cpu_count
from sklearn.base import ClassifierMixin, RegressorMixin, is_classifier
from sklearn.utils import column_or_1d
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets

from slopewood._standins.booster import edited
from slopewood._standins.estimator import BaseModel, entry, with_complement
from slopewood._standins.settings import Params, as_list
from slopewood.data.arguments import match_classes, read_labels
from slopewood.errors import DataError
from slopewood.lightgbm.basic import Booster, Dataset
from slopewood.lightgbm.callback import record_evaluation
from slopewood.lightgbm.engine import train
from slopewood.lightgbm.params import TABLE


def _call_with_labels(function: Any, predictions: Any, data: Dataset) -> Any:
    """Call an objective or a metric with as many of these as it takes."""
    given = data.get_label(), predictions, data.get_weight(), data.get_group()
    return function(*given[: len(inspect.signature(function).parameters)])


def _of_booster(read: Any) -> Any:
    return property(lambda self: read(self.booster_))


class LGBMModel(BaseModel):
    """The base of the estimators. Any other parameter of LightGBM may be given by name."""

    # fmt: off
    _defaults: ClassVar[Params] = {
        "boosting_type": "gbdt", "num_leaves": 31, "max_depth": -1, "learning_rate": 0.1,
        "n_estimators": 100, "subsample_for_bin": 200000, "objective": None, "class_weight": None,
        "min_split_gain": 0.0, "min_child_weight": 1e-3, "min_child_samples": 20, "subsample": 1.0,
        "subsample_freq": 0, "colsample_bytree": 1.0, "reg_alpha": 0.0, "reg_lambda": 0.0,
        "random_state": None, "n_jobs": None, "importance_type": "split",
    }
    # fmt: on
    _table = TABLE
    _default_objective = "regression"

    def _encoded(self, y: Any) -> Any:
        return y

    def _fit_params(self, eval_metric: list[str]) -> Params:
        given = self._booster_params("importance_type", "n_estimators", "class_weight")
        if self.n_jobs is not None and self.n_jobs < -1:  # as joblib counts
            given["n_jobs"] = max(cpu_count() + 1 + self.n_jobs, 1)
        params = TABLE.with_main_names(given)
        self._objective = objective = params.setdefault("objective", self._default_objective)
        if callable(objective):
            params["objective"] = partial(_call_with_labels, objective)
        own = as_list(
            params.get("metric", self._default_objective if callable(objective) else objective)
        )
        return params | {"metric": [name for name in eval_metric if name not in own] + own}

    def _dataset(self, X: Any, y: Any, weight: Any, class_weight: Any, **fields: Any) -> Dataset:
        if y is None:
            raise DataError.of("fit requires {y} to be passed, but the target {y} is None.")
        y = column_or_1d(y, warn=True)
        if class_weight is not None:
            weight = compute_sample_weight(class_weight, y) * (
                1 if weight is None else np.ravel(weight)
            )
        return Dataset(X, self._encoded(y), weight=weight, **fields)

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        init_score: Any = None,
        *,
        group: Any = None,
        eval_set: Any = None,
        eval_names: Any = None,
        eval_sample_weight: Any = None,
        eval_class_weight: Any = None,
        eval_init_score: Any = None,
        eval_group: Any = None,
        eval_metric: Any = None,
        feature_name: Any = "auto",
        categorical_feature: Any = "auto",
        callbacks: Any = None,
        init_model: Any = None,
        eval_X: Any = None,
        eval_y: Any = None,
        eval_at: Any = None,
    ) -> Self:
        """Fit the model, as LightGBM's estimators do. A failed fit keeps the old model."""
        before = dict(vars(self))
        try:
            self._learn_classes(y)
            columns = {"feature_name": feature_name, "categorical_feature": categorical_feature}
            data = self._dataset(
                X,
                y,
                sample_weight,
                self.class_weight,
                group=group,
                init_score=init_score,
                **columns,
            )
            if eval_X is not None:
                is_several = isinstance(eval_X, tuple)
                eval_set = [*zip(eval_X, eval_y, strict=True)] if is_several else (eval_X, eval_y)
            sets = [
                data
                if pair[0] is X and pair[1] is y
                else self._dataset(
                    *(*pair, entry(eval_sample_weight, i), entry(eval_class_weight, i)),
                    group=entry(eval_group, i),
                    init_score=entry(eval_init_score, i),
                )
                for i, pair in enumerate(
                    [eval_set] if isinstance(eval_set, tuple) else eval_set or ()
                )
            ]
            metrics = as_list(eval_metric)
            params = self._fit_params([x for x in metrics if not callable(x)])
            history: dict[str, Any] = {}
            self._Booster = train(
                ({} if eval_at is None else {"eval_at": eval_at}) | params,
                *(data, self.n_estimators, sets, eval_names),
                feval=[partial(_call_with_labels, x) for x in metrics if callable(x)],
                init_model=getattr(init_model, "booster_", init_model),
                callbacks=[*(callbacks or ()), record_evaluation(history)],
            )
        except BaseException:
            self.__dict__ = before
            raise
        self.evals_result_, self.objective_, self.fitted_ = history, self._objective, True
        return self

    def _learn_classes(self, y: Any) -> None:
        """Only a classifier has any."""

    def predict(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Any:
        """As `Booster.predict`."""
        rounds, kinds = (start_iteration, num_iteration), (raw_score, pred_leaf, pred_contrib)
        return self.booster_.predict(X, *rounds, *kinds, False, validate_features, **kwargs)

    def to_slopewood(self) -> Any:
        """The slopewood estimator inside, up to the best round."""
        return self.booster_.to_slopewood()

    @property
    def booster_(self) -> Booster:
        """The fitted `Booster`."""
        return self._fitted()

    @property
    def feature_importances_(self) -> Any:
        """Each column's importance of the kind `importance_type`."""
        return self.booster_.feature_importance(self.importance_type)

    best_iteration_ = _of_booster(lambda booster: booster.best_iteration)
    best_score_ = _of_booster(lambda booster: booster.best_score)
    n_estimators_ = n_iter_ = _of_booster(Booster.current_iteration)
    n_features_ = _of_booster(Booster.num_feature)
    feature_name_ = _of_booster(Booster.feature_name)


class LGBMRegressor(RegressorMixin, LGBMModel):  # type: ignore[misc]
    """A stand-in for `lightgbm.LGBMRegressor`."""


class LGBMRanker(LGBMModel):
    """A stand-in for `lightgbm.LGBMRanker`."""

    _default_objective = "lambdarank"


class LGBMClassifier(ClassifierMixin, LGBMModel):  # type: ignore[misc]
    """A stand-in for `lightgbm.LGBMClassifier`."""

    def _learn_classes(self, y: Any) -> None:
        if y is not None:
            check_classification_targets(y)
            self.classes_ = read_labels(y, len(np.asarray(y)), "y")[0]
            self.n_classes_ = len(self.classes_)
            self._default_objective = "multiclass" if self.n_classes_ > 2 else "binary"

    def _encoded(self, y: Any) -> Any:
        return match_classes(y, len(y), self.classes_, "y")

    def _fit_params(self, eval_metric: list[str]) -> Params:
        kind = (
            "multi"
            if self.n_classes_ > 2 or as_list(self.get_params().get("num_class")) == [2]
            else "binary"
        )
        names = {
            f"{x}{y}": f"{kind}_{y}"
            for x in ("", "binary_", "multi_")
            for y in ("logloss", "error")
        }
        params = super()._fit_params([names.get(name, name) for name in eval_metric])
        return params | ({"num_class": self.n_classes_} if self.n_classes_ > 2 else {})

    def predict_proba(
        self,
        X: Any,
        raw_score: bool = False,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        **kwargs: Any,
    ) -> Any:
        """A column of probabilities for each class, unless something else is asked for."""
        rounds = start_iteration, num_iteration
        found = super().predict(X, raw_score, *rounds, pred_leaf, pred_contrib, **kwargs)
        if raw_score or pred_leaf or pred_contrib:
            return found
        if callable(self.objective_):
            warnings.warn("with a custom objective, the predictions are raw scores.", stacklevel=2)
            return found
        return with_complement(found)

    def predict(self, X: Any, raw_score: bool = False, *args: Any, **kwargs: Any) -> Any:
        """The most probable classes, unless something else is asked for."""
        found = self.predict_proba(X, raw_score, *args, **kwargs)
        is_other = any([raw_score, *args[2:4], kwargs.get("pred_leaf"), kwargs.get("pred_contrib")])
        return (
            found if is_other or callable(self.objective_) else self.classes_[found.argmax(axis=1)]
        )

    def to_slopewood(self) -> Any:
        """The slopewood estimator inside, up to the best round."""
        model = super().to_slopewood()
        return edited(model, classes=self.classes_) if is_classifier(model) else model

    def decision_function(self, X: Any, **kwargs: Any) -> Any:
        """The raw scores."""
        return self.predict(X, raw_score=True, **kwargs)
