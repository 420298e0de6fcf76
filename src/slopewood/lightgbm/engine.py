"""`train` and `cv`."""

import json
from collections.abc import Callable, Iterable
from copy import copy
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedKFold

from slopewood._standins.data import random_folds
from slopewood._standins.settings import Params, as_list
from slopewood.errors import ParameterError
from slopewood.formats import files
from slopewood.lightgbm.basic import Booster, Dataset, EvalResult
from slopewood.lightgbm.callback import (
    CallbackEnv,
    EarlyStopException,
    early_stopping,
    record_evaluation,
)
from slopewood.lightgbm.params import TABLE, is_forest


class CVBooster:
    """The `boosters` of all folds. Any method of theirs gives a list of their results."""

    def __init__(self, model_file: Any = None) -> None:
        self.boosters: list[Booster] = []
        self.best_iteration = -1
        if model_file is not None:
            self.model_from_string(Path(model_file).read_text("utf-8"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not callable(method := getattr(Booster, name)):
            raise AttributeError(name)
        return lambda *args, **named: [method(fold, *args, **named) for fold in self.boosters]

    def model_to_string(self, *rounds: Any, **named: Any) -> str:
        """All the models, as JSON."""
        texts = [booster.model_to_string(*rounds, **named) for booster in self.boosters]
        return json.dumps({"boosters": texts, "best_iteration": self.best_iteration})

    def model_from_string(self, model_str: str) -> Self:
        """The reverse of `model_to_string`."""
        saved = json.loads(model_str)
        self.boosters = [Booster(model_str=text) for text in saved["boosters"]]
        self.best_iteration = saved["best_iteration"]
        return self

    def save_model(self, filename: Any, *rounds: Any, **named: Any) -> Self:
        """Write `model_to_string` to a file."""
        files.write(filename, self.model_to_string(*rounds, **named).encode())
        return self


def _new_booster(params: Params, train_set: Dataset, n_rounds: int, init_model: Any) -> Booster:
    if not isinstance(train_set, Dataset):
        raise TypeError(f"train_set must be a Dataset; got {type(train_set).__name__}.")
    booster = Booster({"num_iterations": n_rounds} | TABLE.with_main_names(params), train_set)
    booster.params = dict(params) | booster.params
    if booster._params["num_iterations"] <= 0:
        raise ParameterError.of("{num_boost_round} must be above 0.")
    if init_model is not None:
        earlier = init_model if isinstance(init_model, Booster) else Booster(model_file=init_model)
        booster._continue(earlier, earlier._rounds(None))
    return booster


def _run(
    model: Any, booster: Booster, first: int, callbacks: Any, score: Callable[[], list[EvalResult]]
) -> tuple[int, list[EvalResult]]:
    """Run the rounds. Return the best one counted from 1, or else 0, and its or the last scores."""
    params, listed = booster._params, [*(callbacks or ())]
    if (patience := params["early_stopping_round"]) > 0:
        options = params["first_metric_only"], params["verbosity"] > 0
        listed.append(early_stopping(patience, *options, params["early_stopping_min_delta"]))
    listed.sort(key=lambda callback: getattr(callback, "order", -1))
    before = [callback for callback in listed if getattr(callback, "before_iteration", False)]
    after = [callback for callback in listed if callback not in before]
    stop = first + (1 if is_forest(params) else params["num_iterations"])
    for iteration in range(first, stop):
        for callback in before:
            callback(CallbackEnv(model, booster.params, iteration, first, stop, None))
        model.update()
        env = CallbackEnv(model, booster.params, iteration, first, stop, score())
        try:
            for callback in after:
                callback(env)
        except Exception as error:
            # A script may still import its callbacks from LightGBM, whose class is another.
            if EarlyStopException.__name__ not in [kind.__name__ for kind in type(error).__mro__]:
                raise
            return vars(error)["best_iteration"] + 1, vars(error)["best_score"]
    return 0, env.evaluation_result_list


def _with_columns(data: Dataset, feature_name: Any, categorical_feature: Any) -> Dataset:
    """Before version 4.6, `train` and `cv` took these too."""
    for name, value in ("feature_name", feature_name), ("categorical_feature", categorical_feature):
        if not isinstance(value, str):
            data.set_field(name, value)
    return data


def train(
    params: Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Any = None,
    valid_names: Any = None,
    feval: Any = None,
    init_model: Any = None,
    keep_training_booster: bool = False,
    callbacks: Any = None,
    *,
    feature_name: Any = "auto",
    categorical_feature: Any = "auto",
) -> Booster:
    """Train a `Booster`, as `lightgbm.train` does."""
    train_set = _with_columns(train_set, feature_name, categorical_feature)
    booster = _new_booster(params, train_set, num_boost_round, init_model)
    sets = [valid_sets] if isinstance(valid_sets, Dataset) else valid_sets or []
    names = dict(enumerate([valid_names] if isinstance(valid_names, str) else valid_names or ()))
    for index, data in enumerate(sets):
        if data is train_set:
            booster.set_train_data_name(names.get(index, "training"))
        else:
            booster.add_valid(data, names.get(index, f"valid_{index}"))

    def score() -> list[EvalResult]:
        return (booster.eval_train(feval) if train_set in sets else []) + booster.eval_valid(feval)

    booster.best_iteration = 0
    with booster._training():
        best, results = _run(booster, booster, booster.current_iteration(), callbacks, score)
    booster.best_iteration = best
    booster._record_best(results)
    if not keep_training_booster:
        booster.free_dataset()._keep(best or booster.current_iteration())
    return booster


def _folds(
    data: Dataset, folds: Any, n_folds: int, stratified: bool, shuffle: bool, seed: int
) -> Iterable[tuple[Any, Any]]:
    groups = data.query_ids()
    if folds is None and groups is not None:
        folds = GroupKFold(n_folds)
    elif folds is None and stratified:
        folds = StratifiedKFold(n_folds, shuffle=shuffle, random_state=seed if shuffle else None)
    if folds is None:
        return random_folds(len(data), n_folds, shuffle, seed)
    if hasattr(folds, "split"):
        return folds.split(np.empty(len(data)), data.get_label(), groups)
    return folds


def cv(
    params: Params,
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: Any = None,
    feval: Any = None,
    init_model: Any = None,
    fpreproc: Any = None,
    seed: int = 0,
    callbacks: Any = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
    *,
    feature_name: Any = "auto",
    categorical_feature: Any = "auto",
) -> dict[str, Any]:
    """Cross-validate, as `lightgbm.cv` does and on the same folds."""
    data = _with_columns(train_set, feature_name, categorical_feature)
    if metrics is not None:
        params = TABLE.with_main_names(params) | {"metric": as_list(metrics)}
    model = CVBooster()
    for train_rows, test_rows in _folds(data, folds, nfold, stratified, shuffle, seed):
        parts = data.subset(train_rows), data.subset(test_rows), copy(params)
        train_part, test_part, own = fpreproc(*parts) if fpreproc else parts
        booster = _new_booster(own, train_part, num_boost_round, init_model)
        booster.set_train_data_name("train")
        if eval_train_metric:
            booster.add_valid(train_part, "train")
        model.boosters.append(booster.add_valid(test_part, "valid"))

    def score() -> list[EvalResult]:
        by_fold = model.eval_valid(feval)
        values = np.array([[result[2] for result in results] for results in by_fold], float)
        summaries = zip(by_fold[0], values.mean(0).tolist(), values.std(0).tolist(), strict=True)
        return [EvalResult(x[0], x[1], mean, x[3], spread) for x, mean, spread in summaries]

    history: dict[str, dict[str, list[float]]] = {}
    recorder = record_evaluation(history)
    best, _ = _run(model, model.boosters[0], 0, [*(callbacks or ()), recorder], score)
    for stopped in [model, *model.boosters] if best else ():
        vars(stopped)["best_iteration"] = best
    results: dict[str, Any] = {
        f"{name} {metric}": scores[: best or None]
        for name, by_metric in history.items()
        for metric, scores in by_metric.items()
    }
    return results | ({"cvbooster": model} if return_cvbooster else {})
