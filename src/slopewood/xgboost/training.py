"""`train` and `cv`."""

from collections.abc import Callable, Iterable
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold

from slopewood._standins.data import random_folds
from slopewood.xgboost.callback import EarlyStopping, EvalsLog, EvaluationMonitor
from slopewood.xgboost.core import Booster, as_dict
from slopewood.xgboost.data import DMatrix


def _run(
    model: Any, n_rounds: int, callbacks: list[Any], step: Callable[[Any], Any], log: EvalsLog
) -> Any:
    """Run the rounds. `step` adds one to the model, and returns the scores by set and metric."""
    for callback in callbacks:
        model = callback.before_training(model)
    for epoch in range(n_rounds):
        if any(callback.before_iteration(model, epoch, log) for callback in callbacks):
            break
        for data, scores in step(model).items():
            for name, score in scores.items():
                log.setdefault(data, {}).setdefault(name, []).append(score)
        if any(callback.after_iteration(model, epoch, log) for callback in callbacks):
            break
    for callback in callbacks:
        model = callback.after_training(model)
    return model


def _callbacks(given: Any, period: Any, show_stdv: bool, patience: Any, maximize: Any) -> list[Any]:
    monitors = [EvaluationMonitor(period=int(period), show_stdv=show_stdv)] if period else []
    stoppers = [EarlyStopping(patience, maximize=maximize)] if patience else []
    return [*(given or ()), *monitors, *stoppers]


def train(
    params: Any,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    evals: Any = None,
    obj: Any = None,
    feval: Any = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    evals_result: EvalsLog | None = None,
    verbose_eval: bool | int | None = True,
    xgb_model: Any = None,
    callbacks: Any = None,
    custom_metric: Any = None,
) -> Booster:
    """Train a `Booster`, as `xgboost.train` does. The older `feval` is given raw scores."""
    sets = {name: data for data, name in evals or ()}
    if not all(isinstance(data, DMatrix) for data in [dtrain, *sets.values()]):
        raise TypeError("the training set and each validation set must be a DMatrix.")
    booster = Booster(params, [dtrain, *sets.values()], xgb_model)
    metric, is_raw = custom_metric or feval, callable(obj) or callable(feval)

    def step(model: Booster) -> Any:
        model.update(dtrain, fobj=obj)
        return {name: model._results(data, metric, is_raw) for name, data in sets.items()}

    log: EvalsLog = {}
    listed = _callbacks(callbacks, verbose_eval, False, early_stopping_rounds, maximize)
    with booster._training():
        booster = _run(booster, num_boost_round, listed, step, log)
    if evals_result is not None:
        evals_result.update(log)
    return booster.reset()


class _Folds:
    """What callbacks are given in cross-validation. Each of `cvfolds` has its Booster as `bst`."""

    def __init__(self, cvfolds: list[Any]) -> None:
        self.cvfolds = cvfolds

    def __getattr__(self, name: str) -> Any:
        if name in ("set_param", "set_attr"):
            return lambda *x, **named: [
                getattr(fold.bst, name)(*x, **named) for fold in self.cvfolds
            ]
        return getattr(self.cvfolds[0].bst, name)


def _folds(
    data: DMatrix, folds: Any, n_folds: int, stratified: bool, shuffle: bool, seed: int
) -> Iterable[tuple[Any, Any]]:
    if folds is None and stratified:
        folds = StratifiedKFold(n_folds, shuffle=True, random_state=seed)
    if folds is not None:
        return folds.split(data.get_label(), data.get_label()) if hasattr(folds, "split") else folds
    if (ids := data.query_ids()) is None:
        return random_folds(len(data), n_folds, shuffle, seed)
    by_query = random_folds(len(data.group), n_folds, shuffle, seed)
    return [(np.flatnonzero(np.isin(ids, x)), np.flatnonzero(np.isin(ids, y))) for x, y in by_query]


def cv(
    params: Any,
    dtrain: DMatrix,
    num_boost_round: int = 10,
    nfold: int = 3,
    stratified: bool = False,
    folds: Any = None,
    metrics: Any = (),
    obj: Any = None,
    feval: Any = None,
    maximize: bool | None = None,
    early_stopping_rounds: int | None = None,
    fpreproc: Any = None,
    as_pandas: bool = True,
    verbose_eval: bool | int | None = None,
    show_stdv: bool = True,
    seed: int = 0,
    callbacks: Any = None,
    shuffle: bool = True,
    custom_metric: Any = None,
) -> Any:
    """Cross-validate, as `xgboost.cv` does and on the same folds."""
    params = as_dict(params) | ({"eval_metric": metrics} if metrics else {})
    metric, is_raw = custom_metric or feval, callable(obj) or callable(feval)
    packs = []
    for train_rows, test_rows in _folds(dtrain, folds, nfold, stratified, shuffle, seed):
        parts = dtrain.take(train_rows), dtrain.take(test_rows), dict(params)
        *sets, own = fpreproc(*parts) if fpreproc else parts
        packs.append(SimpleNamespace(dtrain=sets[0], dtest=sets[1], bst=Booster(own, sets)))

    def summary(part: str) -> dict[str, tuple[float, float]]:
        by_fold = [pack.bst._results(getattr(pack, part), metric, is_raw) for pack in packs]
        by_metric = {name: [scores[name] for scores in by_fold] for name in by_fold[0]}
        return {name: (float(np.mean(x)), float(np.std(x))) for name, x in by_metric.items()}

    def step(_: Any) -> Any:
        for pack in packs:
            pack.bst.update(pack.dtrain, fobj=obj)
        return {"train": summary("dtrain"), "test": summary("dtest")}

    log: EvalsLog = {}
    listed = _callbacks(callbacks, verbose_eval, show_stdv, early_stopping_rounds, maximize)
    first = packs[0].bst
    _run(_Folds(packs), num_boost_round, listed, step, log)
    has_stopped = first.attr("best_iteration") and first.num_boosted_rounds() < num_boost_round
    results = {
        f"{data}-{name}-{kind}": [
            pair[i] for pair in pairs[: first.best_iteration + 1 if has_stopped else None]
        ]
        for data, by_metric in log.items()
        for name, pairs in by_metric.items()
        for i, kind in enumerate(("mean", "std"))
    }
    if not as_pandas or not find_spec("pandas"):
        return results
    import pandas

    return pandas.DataFrame(results)
