"""Measure models with `max_bytes`, beside LightGBM's default and hessboost's compact models.

python benchmarks/small.py [TABLE.parquet ...]

Each table needs a column named "target", and is classified if that is not a float. Without any, a
synthetic table is used. The error is RMSE or log loss on a quarter of the rows.
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import hessboost
import lightgbm
import numpy as np
import pandas as pd
from exchange import mixed

import slopewood as sw

LARGE, SMALL = 100_000, 8000


def error_of(predicted, y):
    if y.dtype.kind == "f":
        return np.sqrt(np.mean((predicted - y) ** 2))
    predicted = np.column_stack([1 - predicted, predicted]) if predicted.ndim == 1 else predicted
    return -np.log(predicted[np.arange(len(y)), y].clip(1e-15)).mean()


def outputs(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def compact_rounds(settings, X, y, n_rounds):
    """A hessboost model, cut to the most rounds whose compact form fits."""
    booster = hessboost.train(settings, hessboost.DMatrix(X, y), n_rounds)
    low, high = 1, n_rounds
    while low < high:
        middle = (low + high + 1) // 2
        is_small = booster[:middle].to_compact().size_bytes <= SMALL
        low, high = (middle, high) if is_small else (low, middle - 1)
    return booster[:low]


def tuned_hessboost(X, y):
    """The best of 18 settings and 5 lengths on a fifth of the rows, refitted to all of them."""
    n_classes = 0 if y.dtype.kind == "f" else int(y.max()) + 1
    objective = {0: "reg:squarederror", 2: "binary:logistic"}.get(n_classes, "multi:softprob")
    shared = {"objective": objective, "grow_policy": "lossguide", "max_depth": 0, "nthread": 1}
    shared |= {"num_class": n_classes} if n_classes > 2 else {}
    penalty, cut, trials = 2.0 if n_classes else 0.2 * float(y.var()), len(y) * 4 // 5, []
    for leaves, eta, toad in itertools.product((4, 12, 32), (0.1, 0.3, 0.6), (0.0, penalty)):
        settings = shared | {"max_leaves": leaves, "eta": eta, "toad_penalty_threshold": toad}
        enough = max(SMALL // (5 * leaves * shared.get("num_class", 1)), 2)
        booster = compact_rounds(settings, X[:cut], y[:cut], enough)
        for share in 1, 2 / 3, 1 / 2, 1 / 3, 1 / 5:
            n_rounds = max(int(share * booster.num_boosted_rounds()), 1)
            error = error_of(booster[:n_rounds].predict(X[cut:]), y[cut:])
            trials.append((error, n_rounds, settings))
    _, n_rounds, settings = min(trials, key=lambda trial: trial[0])
    return compact_rounds(settings, X, y, n_rounds).to_compact()


def measure(X, y, folder):
    """Each model's error, its size in bytes, and the processor's seconds for its fit."""
    kind = "Regressor" if y.dtype.kind == "f" else "Classifier"
    y = y if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) * 3 // 4])
    for max_bytes in None, LARGE, SMALL:
        start = time.process_time()
        model = getattr(sw, f"Boost{kind}")(max_bytes=max_bytes, n_jobs=1)
        model.fit(X.iloc[train], y[train]).save(path := Path(folder, "model.slope"))
        seconds = time.process_time() - start
        error = error_of(outputs(model, X.iloc[test]), y[test])
        yield f"slopewood {max_bytes or 'unlimited'}", error, path.stat().st_size, seconds
    text = X.select_dtypes(exclude="number").columns
    X = X.astype(dict.fromkeys(text, "category"))
    X.columns = [f"c{j}" for j in range(X.shape[1])]
    start = time.process_time()
    model = getattr(lightgbm, f"LGBM{kind}")(verbose=-1, n_jobs=1).fit(X.iloc[train], y[train])
    size, seconds = len(model.booster_.model_to_string()), time.process_time() - start
    yield "LightGBM default", error_of(outputs(model, X.iloc[test]), y[test]), size, seconds
    start = time.process_time()
    model = tuned_hessboost(X.iloc[train], y[train])
    error = error_of(model.predict(X.iloc[test]), y[test])
    yield f"hessboost {SMALL}", error, model.size_bytes, time.process_time() - start


def tables(paths):
    for path in paths:
        table = pd.read_parquet(path)
        yield Path(path).stem, table.drop(columns="target"), table["target"].to_numpy()
    if not paths:
        yield "synthetic", *mixed(10_000, 0, with_dates=False)


if __name__ == "__main__":
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name, X, y in tables(sys.argv[1:]):
            found = pd.DataFrame(measure(X, y, folder), columns=["model", "error", "bytes", "s"])
            results.append(found.assign(ratio=found["error"] / found["error"][0]))
            print(name, results[-1].round(4).to_string(index=False), sep="\n", flush=True)
    logs = np.log(pd.concat(results).set_index("model")[["ratio", "bytes", "s"]])
    print("Geometric means", np.exp(logs.groupby("model", sort=False).mean()).round(3), sep="\n")
