"""Fit time and test loss for each loss, sampler and booster, beside the peers that have it.

    python benchmarks/features.py [--cases poisson,dart] [--sizes 2000x20,100000x30] [--threads 2]

Every library grows 100 trees of depth 6 with 255 bins, a learning rate of 0.1 and an L2 penalty
of 1, from a raw float32 array. Times are the best of a few runs, taken in turn after a warm-up.
Ratios are the fastest peer's time over slopewood's, and slopewood's loss over the best peer's.
Needs xgboost and lightgbm; hessboost joins if it is installed.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.metrics import mean_tweedie_deviance

import slopewood as sw

Settings = dict[str, Any]
TREES = 100


@dataclass(frozen=True)
class Case:
    """Our settings, XGBoost's (which hessboost shares) and LightGBM's; None if it has none."""

    target: str
    ours: Settings
    xgboost: Settings | None
    lightgbm: Settings | None
    hessboost: Settings | None = field(default=None)  # if they differ from XGBoost's


@dataclass(frozen=True)
class Rows:
    X: np.ndarray
    y: Any
    group: np.ndarray | None = None  # sorted


def loss(
    target: str, name: str, xgboost: str | None, lightgbm: str | None, **extra: Settings
) -> Case:
    return Case(
        target,
        {"loss": name} | extra.get("ours", {}),
        xgboost and {"objective": xgboost} | extra.get("xgb", {}),
        lightgbm and {"objective": lightgbm} | extra.get("lgb", {}),
    )


HALF, BAGS = {"subsample": 0.5}, {"bagging_freq": 1}
LEVEL = {"ours": {"quantile": 0.9}}
RISING = {"monotone_constraints": (1, -1)}
CASES = {
    "squared": Case("real", {}, {}, {}),
    "absolute": loss("real", "absolute", "reg:absoluteerror", "l1"),
    "huber": loss(
        "real",
        "huber",
        "reg:pseudohubererror",
        "huber",
        ours={"huber_delta": 1.0},
        lgb={"alpha": 1.0},
    ),
    "squared_log": loss("amount", "squared_log", "reg:squaredlogerror", None),
    "quantile": loss(
        "real",
        "quantile",
        "reg:quantileerror",
        "quantile",
        **LEVEL,
        xgb={"quantile_alpha": 0.9},
        lgb={"alpha": 0.9},
    ),
    "expectile": loss(
        "real", "expectile", "reg:expectileerror", None, **LEVEL, xgb={"expectile_alpha": 0.9}
    ),
    "poisson": loss("count", "poisson", "count:poisson", "poisson"),
    "gamma": loss("amount", "gamma", "reg:gamma", "gamma"),
    "tweedie": loss("count", "tweedie", "reg:tweedie", "tweedie"),
    "log": loss("binary", "log", "binary:logistic", "binary"),
    "hinge": loss("binary", "hinge", "binary:hinge", None),
    "soft_labels": loss("share", "log", "reg:logistic", "cross_entropy"),
    "softmax": loss("classes", "log", "multi:softprob", "multiclass"),
    "multilabel": loss("labels", "log", "binary:logistic", None),
    "outputs": Case("outputs", {}, {}, None),
    "vector_leaves": Case(
        "outputs", {"vector_leaves": True}, {"multi_strategy": "multi_output_tree"}, None
    ),
    "pairwise": loss("grades", "pairwise", "rank:pairwise", None),
    "ndcg": loss("grades", "ndcg", "rank:ndcg", "lambdarank"),
    "map": loss("relevant", "map", "rank:map", None),
    "xe_ndcg": Case(
        "grades",
        {"loss": "xe_ndcg"},
        None,
        {"objective": "rank_xendcg"},
        {"objective": "rank:xendcg"},
    ),
    "cox": loss("times", "cox", "survival:cox", None),
    "aft": loss("times", "aft", "survival:aft", None, ours={"aft_scale": 1.0}),
    "subsample": Case("real", HALF, HALF, HALF | BAGS),
    "by_gradient": Case(
        "real",
        {"subsample": 0.3, "sampling": "gradient"},
        {"subsample": 0.3, "sampling_method": "gradient_based"},
        {"data_sample_strategy": "goss"},
    ),
    "by_class": Case(
        "binary",
        {"class_subsample": {0: 0.5}},
        None,
        {"objective": "binary", "neg_bagging_fraction": 0.5} | BAGS,
        {"objective": "binary:logistic", "neg_bagging_fraction": 0.5},
    ),
    "by_query": Case(
        "grades",
        HALF | {"sampling": "group"},
        None,
        {"objective": "lambdarank", "bagging_by_query": True} | HALF | BAGS,
        {"objective": "rank:ndcg", "bagging_by_query": True} | HALF,
    ),
    "colsample": Case("real", {"colsample": 0.5}, *[{"colsample_bytree": 0.5}] * 2),
    "by_level": Case("real", *[{"colsample_bylevel": 0.5}] * 2, None),
    "by_node": Case("real", *[{"colsample_bynode": 0.5}] * 3),
    "extra_trees": Case("real", {"extra_trees": True}, None, *[{"extra_trees": True}] * 2),
    "path_smooth": Case("real", {"path_smooth": 10}, None, *[{"path_smooth": 10}] * 2),
    "monotone": Case("real", {"monotone_constraints": {0: 1, 1: -1}}, RISING, RISING),
    "approx": Case(
        "binary",
        {"splits": "approx"},
        {"objective": "binary:logistic", "tree_method": "approx"},
        None,
    ),
    "1023_bins": Case("real", {"max_bins": 1023}, *[{"max_bin": 1023}] * 2),
    "dart": Case(
        "real",
        {"booster": "dart"},
        {"booster": "dart", "rate_drop": 0.1},
        {"boosting": "dart", "skip_drop": 0, "xgboost_dart_mode": True, "uniform_drop": True},
    ),
    "forest": Case("real", HALF | {"n_parallel_trees": 3}, HALF | {"num_parallel_tree": 3}, None),
    "linear": Case("real", {"booster": "linear"}, {"booster": "gblinear", "eta": 0.5}, None),
}


def make_rows(target: str, n_rows: int, n_columns: int, seed: int) -> Rows:
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), np.float32)

    def signal(first: int) -> np.ndarray:
        c = np.roll(X[:, :10], -first, axis=1).T
        return np.tanh(c[0]) - 0.5 * c[1] + np.sin(2 * c[2]) + 0.5 * c[3] * c[4] + 0.3 * c[5]

    real, mean = signal(0) + 0.5 * rng.standard_t(5, n_rows), np.exp(signal(0) / 2)
    several = np.stack([signal(k) + rng.logistic(size=n_rows) for k in range(3)], axis=1)
    time_, end = mean * rng.exponential(size=n_rows), rng.exponential(3, n_rows)
    y = {
        "real": real,
        "amount": mean * rng.gamma(4, 0.25, n_rows),
        "count": rng.poisson(mean),
        "binary": (several[:, 0] > 0).astype(int),
        "share": 1 / (1 + np.exp(-real)),
        "classes": several.argmax(axis=1),
        "labels": (several > 0).astype(int),
        "outputs": several,
        "grades": np.digitize(real, [0, 1, 2]),
        "relevant": (real > 1).astype(int),
        "times": {"time": np.minimum(time_, end), "event": time_ < end},
    }[target]
    return Rows(X, y, np.arange(n_rows) // 25 if target in ("grades", "relevant") else None)


def estimator(case: Case, **settings: Any) -> Any:
    kinds = dict.fromkeys(["binary", "classes", "labels"], sw.BoostClassifier)
    kinds |= {"grades": sw.BoostRanker, "relevant": sw.BoostRanker, "times": sw.BoostSurvival}
    return kinds.get(case.target, sw.BoostRegressor)(**case.ours | settings)


Fit = Callable[[Rows], Callable[[np.ndarray], np.ndarray]]  # gives a function for the margins


def fit_ours(case: Case, threads: int) -> Fit:
    model = estimator(case, n_estimators=TREES, n_jobs=threads)
    return lambda rows: model.fit(rows.X, rows.y, group=rows.group).predict_margin


def fit_like_xgboost(library: Any, settings: Settings, threads: int) -> Fit:
    trees = {"max_depth": 6, "eta": 0.1, "max_bin": 255, "tree_method": "hist"}
    settings = ({} if settings.get("booster") == "gblinear" else trees) | settings
    objective = settings.get("objective", "")

    def fit(rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        data, params = {"label": rows.y, "qid": rows.group}, settings | {"nthread": threads}
        if objective.startswith("survival"):
            time_, event = rows.y["time"], rows.y["event"]
            data = {"label": np.where(event, time_, -time_)}
            if objective == "survival:aft":
                data = {
                    "label_lower_bound": time_,
                    "label_upper_bound": np.where(event, time_, np.inf),
                }
        if objective.startswith("multi"):
            params["num_class"] = int(rows.y.max()) + 1
        booster = library.train(params, library.DMatrix(rows.X, **data), TREES)
        to_ours = (lambda m: np.log1p(m.clip(-0.999))) if "squaredlog" in objective else np.asarray
        return lambda X: to_ours(booster.predict(library.DMatrix(X), output_margin=True))

    return fit


def fit_lightgbm(library: Any, settings: Settings, threads: int) -> Fit:
    usual = {"max_depth": 6, "num_leaves": 64, "min_data_in_leaf": 1, "min_child_weight": 1}
    usual |= {"lambda_l2": 1, "num_threads": threads, "verbose": -1}

    def fit(rows: Rows) -> Callable[[np.ndarray], np.ndarray]:
        params = usual | settings
        if signs := params.get("monotone_constraints"):
            params["monotone_constraints"] = [*signs, *[0] * (rows.X.shape[1] - len(signs))]
        if params.get("objective") == "multiclass":
            params["num_class"] = int(rows.y.max()) + 1
        sizes = None if rows.group is None else np.unique(rows.group, return_counts=True)[1]
        booster = library.train(params, library.Dataset(rows.X, rows.y, group=sizes), TREES)
        return lambda X: booster.predict(X, raw_score=True)

    return fit


def competitors(case: Case, threads: int) -> dict[str, Fit]:
    found = {"slopewood": fit_ours(case, threads)}
    for name, settings, make in (
        ("xgboost", case.xgboost, fit_like_xgboost),
        ("lightgbm", case.lightgbm, fit_lightgbm),
        ("hessboost", case.hessboost or case.xgboost, fit_like_xgboost),
    ):
        if settings is not None and importlib.util.find_spec(name):
            found[name] = make(importlib.import_module(name), settings, threads)
    return found


def score(case: Case, rows: Rows, margin: np.ndarray) -> float:
    """Score any library's raw scores with slopewood's metric or a deviance. Lower is better."""
    if power := {"poisson": 1, "tweedie": 1.5, "gamma": 2}.get(case.ours.get("loss")):
        return mean_tweedie_deviance(rows.y, np.exp(margin), power=power)
    fit_args = {"start_margin": margin, "group": rows.group}
    no_trees = estimator(case, n_estimators=1).fit(rows.X, rows.y, **fit_args).slice(0, 0)
    metric = {"grades": "ndcg@10", "relevant": "map"}.get(case.target)
    metric = "error" if case.ours.get("loss") == "hinge" else metric
    (found,) = no_trees.evaluate(rows.X, rows.y, metric=metric, **fit_args).values()
    return found if rows.group is None else 1 / found


def race(case: Case, train: Rows, test: Rows, threads: int, repeats: int) -> str:
    fits, seconds, losses = competitors(case, threads), {}, {}
    for repeat in range(repeats + 1):
        for name, fit in fits.items():
            time.sleep(0.02)  # let the previous library's threads stop spinning
            start = time.perf_counter()
            margins = fit(train)
            seconds[name] = min(time.perf_counter() - start, seconds.get(name, np.inf))
            if repeat == 0:
                losses[name] = score(case, test, margins(test.X))
    ours, our_loss = seconds.pop("slopewood"), losses.pop("slopewood")
    fastest = min(seconds, key=seconds.__getitem__)
    return (
        f"{ours:6.3f} s  {seconds[fastest] / ours:5.2f}x {fastest:9}  "
        f"loss {our_loss / min(losses.values()):.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--sizes", default="2000x20,100000x30")
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for name in args.cases.split(","):
        results = []
        for size in args.sizes.split(","):
            n_rows, n_columns = map(int, size.split("x"))
            train, test = (
                make_rows(CASES[name].target, n, n_columns, seed)
                for seed, n in enumerate([n_rows, 20_000])
            )
            repeats = 3 if n_rows < 50_000 else 1
            results.append(f"{size}: {race(CASES[name], train, test, args.threads, repeats)}")
        print(f"{name:14}", "   ".join(results), flush=True)


if __name__ == "__main__":
    main()
