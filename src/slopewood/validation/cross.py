"""Fitting and scoring fold by fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, check_cv
from sklearn.utils import _safe_indexing

from slopewood.arrays import Floats, Ints
from slopewood.data import targets
from slopewood.data.table import open_source
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import Booster
from slopewood.explain.unseen import watched_columns
from slopewood.metrics.catalogue import is_greater_better
from slopewood.params.declare import LIST, Interval


@dataclass(frozen=True)
class CrossValidation:
    """Each fold's scores, model and test rows; and with `refit`, a model of all rows."""

    scores: dict[str, Floats]
    models: list[Any]
    test_rows: list[Ints]
    model: Any
    _n_rows: int
    _predictions: list[Floats]
    _margins: list[Floats]

    @property
    def mean(self) -> dict[str, float]:
        """Each metric's mean over the folds."""
        return {name: float(own.mean()) for name, own in self.scores.items()}

    @property
    def predictions(self) -> Floats:
        """Out-of-fold predictions, or a classifier's probabilities; NaN in rows never tested."""
        return self._out_of_fold(self._predictions)

    @property
    def margins(self) -> Floats:
        """Out-of-fold margins, likewise."""
        return self._out_of_fold(self._margins)

    def _out_of_fold(self, parts: list[Floats]) -> Floats:
        rows = np.concatenate(self.test_rows)
        if (counts := np.bincount(rows)).max() > 1:
            raise DataError(
                f"row {counts.argmax()} is in several test sets, so it has no one prediction."
            )
        found = np.full((self._n_rows, *parts[0].shape[1:]), np.nan)
        found[rows] = np.concatenate(parts)
        return found

    def __repr__(self) -> str:
        scores = (f"{name} {own.mean():.5g} ± {own.std():.2g}" for name, own in self.scores.items())
        return f"CrossValidation({len(self.models)} folds: {', '.join(scores)})"


def _take(given: Any, rows: Ints) -> Any:
    if isinstance(given, Mapping):
        return {name: _take(part, rows) for name, part in given.items()}
    return given if given is None or np.isscalar(given) else _safe_indexing(given, rows)


def _folds(estimator: Booster, cv: Any, X: Any, y: Any, group: Any) -> list[tuple[Ints, Ints]]:
    n_rows = open_source(X).n_rows
    strata: Any = None if isinstance(y, Mapping) else y
    if is_classifier(estimator) and len(columns := targets.target_columns(y)) == 1:
        strata = targets.read_labels(columns[0], n_rows, "y")[1]
    groups = targets.read_group(group, n_rows)
    if cv in Interval(whole=True):
        kind = (
            GroupKFold
            if group is not None
            else StratifiedKFold
            if is_classifier(estimator) and np.ndim(strata) == 1
            else KFold
        )
        cv = kind(cv, shuffle=True, random_state=estimator.random_state)
    splitter = check_cv(cv)
    return list(splitter.split(X, strata, groups))


def _stop_on_mean(
    estimator: Booster, arguments: list[tuple[dict[str, Any], dict[str, Any]]], metric: Any
) -> list[Booster]:
    """Grow all folds in step, and keep the rounds that are best on average."""
    if isinstance(estimator.n_estimators, str):
        raise ParameterError("stop_on_mean needs an integer n_estimators, as the most rounds.")
    n_rounds, patience = (
        estimator.n_estimators,
        estimator.early_stopping_rounds or estimator.n_estimators,
    )
    models = [
        clone(estimator).set_params(early_stopping_rounds=None, warm_start=True, metric=metric)
        for _ in arguments
    ]
    sign, means = 1, np.empty(0)
    while (
        len(means) < n_rounds
        and len(means) - (n_best := np.argmin(np.append(np.inf, sign * means))) < patience
    ):
        for model, (train, test) in zip(models, arguments, strict=True):
            watched = [(test["X"], test["y"], test["sample_weight"], test["start_margin"])]
            model.set_params(n_estimators=min(n_rounds, int(n_best) + patience))
            model.fit(
                **train,
                eval_set=watched,
                eval_group=None if test["group"] is None else [test["group"]],
            )
        name = [*models[0].evals_result_[0]][-1]
        sign = -1 if is_greater_better(metric, name) else 1
        added = np.mean([model.evals_result_[0][name] for model in models], axis=0)
        if not len(added):
            break
        means = np.append(means, added + (means[-1] if len(means) and name == "loss-change" else 0))
    n_best = np.argmin(sign * means) + 1
    return [
        model.slice(0, int(n_best)).set_params(n_estimators=int(n_best), warm_start=False)
        for model in models
    ]


def cross_validate(
    estimator: Booster,
    X: Any,
    y: Any,
    cv: Any = 5,
    *,
    sample_weight: Any = None,
    group: Any = None,
    start_margin: Any = None,
    metric: Any = None,
    stop_on_mean: bool = False,
    refit: bool = False,
) -> CrossValidation:
    """Fit a copy of an estimator to each fold's training rows, and score it on the test rows.

    Parameters
    ----------
    cv : int, splitter or list of (train, test) row numbers
        An integer shuffles, and keeps classes in proportion or groups whole.
    metric : optional
        As the estimator's parameter, which is the default.
    stop_on_mean : bool
        Keep the number of rounds, up to `n_estimators`, with the best mean score over the test
        rows. Otherwise each fold stops early, if at all, on a holdout of its own training rows.
    refit : bool
        Also fit `model` to all rows.
    """
    if not isinstance(estimator, Booster):
        raise ParameterError(
            f"estimator must be one of slopewood's; got {type(estimator).__name__}."
        )
    X, metric = (
        X.tocsr() if sparse.issparse(X) else X,
        estimator.metric if metric is None else metric,
    )
    folds, n_rows = _folds(estimator, cv, X, y, group), open_source(X).n_rows
    whole = {"X": X, "y": y, "sample_weight": sample_weight, "start_margin": start_margin}
    whole["group"] = group if estimator._uses_group(stop_on_mean) else None
    for name, given in [*whole.items()][1:]:
        if given in LIST and len(given) != n_rows:
            raise DataError(f"{name} has {len(given)} rows, but X has {n_rows}.")
    arguments = [
        (
            {name: _take(own, train) for name, own in whole.items()},
            {name: _take(own, test) for name, own in whole.items()},
        )
        for train, test in folds
    ]
    models = _stop_on_mean(estimator, arguments, metric) if stop_on_mean else []
    scores, predictions, margins = [], [], []
    for fold, (train, test) in enumerate(arguments):
        try:
            if not stop_on_mean:
                models.append(clone(estimator).fit(**train))
            model: Any = models[fold]
            watched_columns(model.model_).clear()  # a fold often meets a new category
            scores.append(model.evaluate(**test, metric=metric))
        except DataError as error:
            raise DataError(f"in fold {fold}, counting its own rows, {error}") from None
        predict = (
            getattr(model, "predict_proba", model.predict_margin)
            if is_classifier(model)
            else model.predict
        )
        predictions.append(predict(test["X"], test["start_margin"]))
        margins.append(model.predict_margin(test["X"], test["start_margin"]))
    final = clone(models[0] if stop_on_mean else estimator).fit(**whole) if refit else None
    by_name = {name: np.array([own[name] for own in scores]) for name in scores[0]}
    return CrossValidation(
        by_name, models, [test for _, test in folds], final, n_rows, predictions, margins
    )
