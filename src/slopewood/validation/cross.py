"""Fitting and scoring fold by fold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing

from slopewood.arrays import Floats, Ints
from slopewood.data import targets
from slopewood.data.table import open_source
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import Booster
from slopewood.explain.unseen import watched_columns
from slopewood.params.declare import LIST, Interval, check_values
from slopewood.training.settings import seed_of
from slopewood.training.splitter import Fold
from slopewood.validation.stopping import Arguments, FoldArguments, fit_in_step


@dataclass(frozen=True)
class CrossValidation:
    """Each fold's scores, model and test rows; and with `refit`, a model of all rows."""

    scores: dict[str, Floats]
    models: list[Any]
    test_rows: list[Ints]
    model: Any
    held_out: str  # how the test rows were chosen, and why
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


def _arguments(whole: Arguments, rows: Ints) -> Arguments:
    return {name: _take(own, rows) for name, own in whole.items()}


def _with_every_class(fold: Fold, classes: Floats) -> Fold:
    """A fold that leaves for training the rows of any class that training would otherwise lack."""
    is_known = np.isin(classes, np.delete(classes, fold.excluded))
    later = None if fold.later is None else fold.later[is_known[fold.later]]
    return Fold(fold.test[is_known[fold.test]], later)


def _own_splits(
    estimator: Booster, n_folds: int, X: Any, y: Any, weight: Any, group: Any
) -> tuple[list[tuple[Ints, Ints]], str]:
    """Folds from the splitter that the estimator's own holdouts use, and its reason."""
    check_values(estimator)
    train = estimator._learn(X, y, weight, None, group)[2]
    splitter = train.splitter
    numbers, seed = np.arange(len(splitter.units)), seed_of(estimator.random_state)
    if splitter.times is None:
        # Rows without weight cannot matter to a fit, so they are only dealt out to be predicted.
        parts = numbers % n_folds
        parts[splitter.rows] = splitter.partition(n_folds, seed)
        folds = [Fold(np.flatnonzero(parts == part)) for part in np.unique(parts[splitter.rows])]
    else:
        folds = splitter.folds(n_folds, 1 / (n_folds + 1), seed)[::-1]
    if is_classifier(estimator) and len(train.truth.y) == 1:
        folds = [_with_every_class(fold, train.truth.y[0]) for fold in folds]
    if len(folds) < (n_folds if splitter.times is None else 2):
        raise DataError(
            f"X has too few rows, groups or dates for cv={n_folds}, which tests {splitter.reason}."
        )
    return [(np.delete(numbers, fold.excluded), fold.test) for fold in folds], splitter.reason


def _given_splits(
    estimator: Booster, cv: Any, X: Any, y: Any, group: Any, n_rows: int
) -> list[tuple[Ints, Ints]]:
    """The numbers of each fold's training and test rows, from the user's own splitter."""
    strata: Any = None if isinstance(y, Mapping) else y
    if is_classifier(estimator) and len(columns := targets.target_columns(y)) == 1:
        strata = targets.read_labels(columns[0], n_rows, "y")[1]
    numbers = np.arange(n_rows)  # so that a mask, or a count from the end, becomes row numbers
    splits = check_cv(cv).split(X, strata, targets.read_group(group, n_rows))
    if not (found := [(numbers[train], numbers[test]) for train, test in splits]):
        raise ParameterError("cv gives no folds.")
    return found


def _predict(model: Any, test: Arguments) -> Floats:
    """Numbers, which a classifier's labels need not be."""
    if is_classifier(model):
        predict = getattr(model, "predict_proba", model.predict_margin)
        return predict(test["X"], test["start_margin"])
    return model.predict(test["X"], test["start_margin"])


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
        An integer splits as the estimator's own holdouts do: copies and groups stay whole, classes
        stay in proportion, and a table in date order is tested on later rows than it is fitted to.
    metric : optional
        As the estimator's parameter, which is the default.
    stop_on_mean : bool
        Keep the number of rounds, up to `n_estimators`, with the best mean score over the test
        rows; with DART or `intervals`, each fold is then fitted again with that many. Otherwise
        each fold stops early, if at all, on a holdout of its own training rows.
    refit : bool
        Also fit `model` to all rows.
    """
    if not isinstance(estimator, Booster):
        raise ParameterError(
            f"estimator must be one of slopewood's; got {type(estimator).__name__}."
        )
    X = X.tocsr() if sparse.issparse(X) else X
    metric = estimator.metric if metric is None else metric
    n_rows = open_source(X).n_rows
    by_row = {"y": y, "sample_weight": sample_weight, "start_margin": start_margin, "group": group}
    for name, given in by_row.items():
        if given in LIST and len(given) != n_rows:
            raise DataError(f"{name} has {len(given)} rows, but X has {n_rows}.")
    if cv in Interval(whole=True):
        if cv < 2:
            raise ParameterError(f"cv must be at least 2; got {cv}.")
        splits, held_out = _own_splits(estimator, cv, X, y, sample_weight, group)
    else:
        splits, held_out = (
            _given_splits(estimator, cv, X, y, group, n_rows),
            "the rows that cv gives",
        )
    # The groups may be meant only for the folds, and then fit would refuse them.
    whole = by_row | {"X": X, "group": group if estimator._uses_group(stop_on_mean) else None}
    folds = [
        FoldArguments(_arguments(whole, train), _arguments(whole, test)) for train, test in splits
    ]
    models = fit_in_step(estimator, folds, metric) if stop_on_mean else []
    scores = []
    predictions = []
    margins = []
    for index, (train, test) in enumerate(folds):
        try:
            if not stop_on_mean:
                models.append(clone(estimator).fit(**train))
            model = models[index]
            watched_columns(model.model_).clear()  # a fold often meets a new category
            scores.append(model.evaluate(**test, metric=metric))
        except DataError as error:
            raise DataError(f"in fold {index}, counting its own rows, {error}") from None
        predictions.append(_predict(model, test))
        margins.append(model.predict_margin(test["X"], test["start_margin"]))
    final = clone(models[0] if stop_on_mean else estimator).fit(**whole) if refit else None
    by_name = {name: np.array([own[name] for own in scores]) for name in scores[0]}
    test_rows = [test for _, test in splits]
    return CrossValidation(
        by_name, models, test_rows, final, held_out, n_rows, predictions, margins
    )
