"""Cross-validation, with optional early stopping on the mean score of all folds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import clone, is_classifier
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing

from slopewood._runtime.arrays import Floats, Ints
from slopewood.boosting.early_stopping import EvalHistory
from slopewood.boosting.holdout import Fold
from slopewood.config.declaration import LIST, Interval
from slopewood.config.resolve import Config, refuse_holdout_settings
from slopewood.data import arguments
from slopewood.data.arguments import FitArgs
from slopewood.data.table import open_source
from slopewood.errors import DataError, ParameterError
from slopewood.estimators.base import BaseBoostEstimator, config_of
from slopewood.metrics.registry import is_greater_better
from slopewood.training.reading import read_training_set

Arguments = dict[str, Any]  # X, y, sample_weight, start_margin and group


class _FoldArguments(NamedTuple):
    """What `fit` and `evaluate` are given."""

    train: Arguments
    test: Arguments


def _grow(model: BaseBoostEstimator, fold: _FoldArguments, n_rounds: int) -> EvalHistory:
    """Continue a fit up to `n_rounds`, and return the scores of the rounds that were added."""
    test = fold.test
    model.set_params(n_estimators=n_rounds).fit(
        **fold.train,
        eval_set=[(test["X"], test["y"], test["sample_weight"], test["start_margin"])],
        eval_group=None if test["group"] is None else [test["group"]],
    )
    return model.evals_result_[0]


def _find_rounds(
    models: Sequence[BaseBoostEstimator],
    folds: Sequence[_FoldArguments],
    max_rounds: int,
    patience: int,
) -> int:
    """Grow all folds to `patience` rounds past the best so far, until that stays the best."""
    means = np.empty(0)  # by round, with lower better
    n_best = 0
    while (n_wanted := min(max_rounds, n_best + patience)) > len(means):
        scores = [_grow(model, fold, n_wanted) for model, fold in zip(models, folds, strict=True)]
        name = [*scores[0]][-1]
        n_added = min(len(history[name]) for history in scores)
        added = np.mean([history[name][:n_added] for history in scores], axis=0)
        if name == "loss-change" and len(means):  # each fit measures it from its start
            added += means[-1]
        means = np.append(means, -added if is_greater_better(models[0].metric, name) else added)
        n_best = int(np.argmin(means)) + 1
        if len(means) < n_wanted:  # a time limit or a callback has ended some fold
            break
    return n_best


def _fit_with_shared_rounds(
    estimator: BaseBoostEstimator, folds: Sequence[_FoldArguments], metric: Any
) -> list[BaseBoostEstimator]:
    """A model for each fold, with the number of rounds that is best on average."""
    config = config_of(estimator)
    if config.booster == "additive":
        raise ParameterError.of(
            "{stop_on_mean} needs rounds that are trees; an additive model has none."
        )
    if config.is_automatic:
        raise ParameterError.of(
            "{stop_on_mean} needs an integer {n_estimators}, as the maximum number of rounds."
        )
    refuse_holdout_settings(config, "stop_on_mean")
    max_rounds = int(config.n_estimators)
    patience = config.early_stopping_rounds or max_rounds
    # A distribution's "auto" rate would follow n_estimators, which is about to change.
    plain = clone(estimator).set_params(
        early_stopping_rounds=None,
        learning_rate=config.learning_rate,
        metric=metric,
        warm_start=False,
    )
    growing = clone(plain).set_params(warm_start=True)
    for name in "intervals", "updatable":
        if name in config.fixed:
            growing.set_params(**{name: False})
    if config.max_bytes:
        growing.set_params(max_bytes=None)
    models = [clone(growing) for _ in folds]
    n_best = _find_rounds(models, folds, max_rounds, patience)
    # The first rounds of a longer fit have no calibration or size limit, and DART rescales them.
    if config.intervals or config.max_bytes or config.booster == "dart":
        return [clone(plain).set_params(n_estimators=n_best).fit(**fold.train) for fold in folds]
    params = plain.get_params() | {"n_estimators": n_best}
    return [model.slice(0, n_best).set_params(**params) for model in models]


@dataclass(frozen=True)
class CrossValidation:
    """The result of `cross_validate`.

    It has each fold's `scores`, `models` and `test_rows`. With `refit`, `model` is fitted to all
    rows. `held_out` says how the folds were chosen.
    """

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
        return {name: float(by_fold.mean()) for name, by_fold in self.scores.items()}

    @property
    def predictions(self) -> Floats:
        """Out-of-fold predictions, or a classifier's probabilities; NaN in rows never tested."""
        return self._out_of_fold(self._predictions)

    @property
    def margins(self) -> Floats:
        """Out-of-fold raw scores, with NaN in the rows that were never tested."""
        return self._out_of_fold(self._margins)

    def _out_of_fold(self, parts: list[Floats]) -> Floats:
        rows = np.concatenate(self.test_rows)
        if (counts := np.bincount(rows)).max() > 1:
            raise DataError.of(
                "row {row} is in several test sets, so it has no one prediction.",
                row=counts.argmax(),
            )
        found = np.full((self._n_rows, *parts[0].shape[1:]), np.nan)
        found[rows] = np.concatenate(parts)
        return found

    def __repr__(self) -> str:
        scores = (
            f"{name} {by_fold.mean():.5g} ± {by_fold.std():.2g}"
            for name, by_fold in self.scores.items()
        )
        return f"CrossValidation({len(self.models)} folds: {', '.join(scores)})"


def _take(given: Any, rows: Ints) -> Any:
    if isinstance(given, Mapping):
        return {name: _take(part, rows) for name, part in given.items()}
    return given if given is None or np.isscalar(given) else _safe_indexing(given, rows)


def _arguments(whole: Arguments, rows: Ints) -> Arguments:
    return {name: _take(given, rows) for name, given in whole.items()}


def _default_splits(
    config: Config, n_folds: int, given: FitArgs
) -> tuple[list[tuple[Ints, Ints]], str]:
    """Folds from the splitter that the estimator's holdouts use, and its reason."""
    model, _, train = read_training_set(config, given)
    splitter = train.collective_splitter()
    numbers, seed = np.arange(len(splitter.units)), config.draw_seed()
    if splitter.times is None:
        # Rows without weight cannot matter to a fit, so they are only dealt out to be predicted.
        parts = numbers % n_folds
        parts[splitter.rows] = splitter.partition(n_folds, seed)
        folds = [Fold(np.flatnonzero(parts == part)) for part in np.unique(parts[splitter.rows])]
    else:
        folds = splitter.folds(n_folds, 1 / (n_folds + 1), seed)[::-1]
    if model.classes is not None and len(train.labels.y) == 1:
        folds = [fold.leaving_every_class(train.labels.y[0]) for fold in folds]
    if len(folds) < (n_folds if splitter.times is None else 2):
        raise DataError.of(
            "{X} has too few rows, groups or dates for {cv:{}}, which tests {}.",
            n_folds,
            splitter.reason,
        )
    return [(np.delete(numbers, fold.excluded), fold.test) for fold in folds], splitter.reason


def _given_splits(
    estimator: BaseBoostEstimator, cv: Any, X: Any, y: Any, group: Any, n_rows: int
) -> list[tuple[Ints, Ints]]:
    """The numbers of each fold's training and test rows, from the user's splitter."""
    strata: Any = None if isinstance(y, Mapping) else y
    if is_classifier(estimator) and len(columns := arguments.target_columns(y)) == 1:
        strata = arguments.read_labels(columns[0], n_rows, arguments.Y)[1]
    numbers = np.arange(n_rows)  # so that a mask, or a count from the end, becomes row numbers
    splits = check_cv(cv).split(X, strata, arguments.read_group(group, n_rows))
    if not (found := [(numbers[train], numbers[test]) for train, test in splits]):
        raise ParameterError.of("{cv} gives no folds.")
    return found


def _predict(model: Any, test: Arguments) -> Floats:
    """Numeric predictions: for a classifier, its probabilities and not its labels."""
    if is_classifier(model):
        predict = getattr(model, "predict_proba", model.predict_margin)
        return predict(test["X"], test["start_margin"])
    return model.predict(test["X"], test["start_margin"])


def cross_validate(
    estimator: BaseBoostEstimator,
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
        An integer is a number of folds, which are made as the estimator's holdouts are. Duplicate
        rows and groups stay together, classes are stratified, and a table in date order is tested
        on later rows than it is fitted to.
    metric : optional
        The metrics to score, as for the estimator's parameter `metric`, which is the default.
    stop_on_mean : bool
        Early stopping as in `lightgbm.cv`: keep the number of rounds, up to `n_estimators`, with
        the best mean score on the test rows. With DART or `intervals`, each fold is then fitted
        again with that many. Otherwise each fold stops early, if at all, on a holdout from its
        training rows.
    refit : bool
        Also fit `model` to all rows.
    """
    if not isinstance(estimator, BaseBoostEstimator):
        raise ParameterError.of(
            "{estimator} must be one of slopewood's; got {}.", type(estimator).__name__
        )
    config = config_of(estimator)
    X = X.tocsr() if sparse.issparse(X) else X
    metric = estimator.metric if metric is None else metric
    n_rows = open_source(X).n_rows
    by_row = {"y": y, "sample_weight": sample_weight, "start_margin": start_margin, "group": group}
    for name, given in by_row.items():
        if given in LIST and len(given) != n_rows:
            raise DataError.of(
                "{parameter} has {} rows, but {X} has {}.", len(given), n_rows, parameter=name
            )
    if cv in Interval(whole=True):
        if cv < 2:
            raise ParameterError.of("{cv} must be at least 2; got {}.", cv)
        splits, held_out = _default_splits(config, cv, FitArgs(X, y, sample_weight, None, group))
    else:
        splits = _given_splits(estimator, cv, X, y, group, n_rows)
        held_out = "the rows that cv gives"
    # The groups may be meant only for the folds, and then fit would refuse them.
    whole = by_row | {"X": X, "group": group if config.uses_group(stop_on_mean) else None}
    folds = [
        _FoldArguments(_arguments(whole, train), _arguments(whole, test)) for train, test in splits
    ]
    models = _fit_with_shared_rounds(estimator, folds, metric) if stop_on_mean else []
    scores = []
    predictions = []
    margins = []
    for index, (train, test) in enumerate(folds):
        try:
            if not stop_on_mean:
                models.append(clone(estimator).fit(**train))
            model = models[index]
            model.model_.drift_monitor.silence()  # a fold often meets a new category
            scores.append(model.evaluate(**test, metric=metric))
        except DataError as error:
            raise DataError.of("in fold {}, counting its own rows, {}", index, error) from None
        predictions.append(_predict(model, test))
        margins.append(model.predict_margin(test["X"], test["start_margin"]))
    final = clone(models[0] if stop_on_mean else estimator).fit(**whole) if refit else None
    by_name = {name: np.array([by_metric[name] for by_metric in scores]) for name in scores[0]}
    test_rows = [test for _, test in splits]
    return CrossValidation(
        by_name, models, test_rows, final, held_out, n_rows, predictions, margins
    )
