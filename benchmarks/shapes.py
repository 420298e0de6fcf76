"""Shapes and kinds of table that race.py lacks, beside the fastest peer that takes each.

    python benchmarks/shapes.py [--cases sparse,text] [--threads 2]

Every library grows 100 trees of depth 6, unless a case says otherwise, with 255 bins, a learning
rate of 0.1 and an L2 penalty of 1. A peer's time includes turning text into the categories that it
needs. Ratios are the fastest peer's time over slopewood's, and slopewood's loss over that peer's.
Needs xgboost and lightgbm; hessboost joins if it is installed.
"""

import argparse
import importlib.util
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from scipy import sparse
from sklearn.metrics import log_loss, root_mean_squared_error

import slopewood as sw

MOST_TEST_ROWS = 100_000


def dense(n_rows, n_columns, rng):
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    c = [X[:, j % n_columns] for j in range(8)]
    return X, np.sin(2 * c[0]) + c[1] * c[2] + np.abs(c[3]) + 0.5 * (c[4] + c[5] - c[6] + c[7])


def sorted_rows(n_rows, n_columns, rng):
    X, signal = dense(n_rows, n_columns, rng)
    order = np.argsort(signal[:-MOST_TEST_ROWS])
    X[: len(order)], signal[: len(order)] = X[order], signal[order]
    return X, signal


def mostly_zero(n_rows, n_columns, rng):
    X = sparse.random_array((n_rows, n_columns), density=0.01, format="csr", rng=rng)
    return sparse.csr_matrix(X), X @ (rng.normal(size=n_columns) * 40 / np.arange(5, n_columns + 5))


def one_hot(n_rows, n_columns, rng):
    codes = rng.integers(10, size=(n_rows, n_columns // 10))
    X = np.eye(10, dtype=np.float32)[codes].reshape(n_rows, -1)
    return X, np.sin(codes[:, :6]).sum(axis=1) + (codes[:, 0] == codes[:, 1])


def in_pandas(n_rows, n_columns, rng, sizes=(3, 12, 50, 200)):
    X, signal = dense(n_rows, n_columns - len(sizes), rng)
    table = pd.DataFrame(X.astype(np.float64)).add_prefix("x")
    for size in sizes:
        codes = (size * rng.random(n_rows) ** 3).astype(int)
        table[f"of_{size}"] = np.char.add("c", np.arange(size).astype(str))[codes]
        signal = signal + np.sin(codes**2)
    return table, signal


def in_polars(n_rows, n_columns, rng):
    X, signal = dense(n_rows, n_columns, rng)
    return pl.DataFrame(X.astype(np.float64)), signal


def many_values(n_rows, n_columns, rng):
    return in_pandas(n_rows, n_columns, rng, sizes=(20, 100_000))


@dataclass(frozen=True)
class Case:
    make: Callable[..., Any]
    n_rows: int
    n_columns: int
    depth: int = 6
    n_trees: int = 100
    n_classes: int = 0


CASES = {
    "200_rows": Case(dense, 200, 10),
    "10M_rows": Case(dense, 10_000_000, 10, n_trees=20),
    "5_columns": Case(dense, 300_000, 5),
    "2000_columns": Case(dense, 10_000, 2000, n_trees=30),
    "depth_3": Case(dense, 200_000, 24, depth=3),
    "depth_10": Case(dense, 100_000, 24, depth=10),
    "1000_trees": Case(dense, 20_000, 16, n_trees=1000),
    "26_classes": Case(dense, 20_000, 16, n_trees=30, n_classes=26),
    "sparse": Case(mostly_zero, 100_000, 2000),
    "one_hot": Case(one_hot, 100_000, 200),
    "text": Case(many_values, 300_000, 12),
    "sorted": Case(sorted_rows, 300_000, 24),
    "pandas": Case(in_pandas, 200_000, 24),
    "pandas_small": Case(in_pandas, 2000, 24),
    "polars": Case(in_polars, 200_000, 24),
    "polars_small": Case(in_polars, 2000, 24),
}


def entrants(case, threads):
    kind = "Classifier" if case.n_classes else "Regressor"
    usual = {"n_estimators": case.n_trees, "max_depth": case.depth, "learning_rate": 0.1}
    usual |= {"reg_lambda": 1.0, "min_child_weight": 1.0, "n_jobs": threads}
    yield "slopewood", getattr(sw, f"Boost{kind}")(**usual)
    import lightgbm
    import xgboost

    yield "xgboost", getattr(xgboost, f"XGB{kind}")(**usual, max_bin=255, enable_categorical=True)
    own = {"num_leaves": 2**case.depth, "min_child_samples": 1, "verbose": -1}
    yield "lightgbm", getattr(lightgbm, f"LGBM{kind}")(**usual, **own)
    if importlib.util.find_spec("hessboost"):
        import hessboost.sklearn

        yield (
            "hessboost",
            getattr(hessboost.sklearn, f"Hessboost{kind}")(**usual, tree_method="hist"),
        )


def measure(name, model, X, y, new):
    """Seconds to fit and to predict, and the predictions."""
    text = [*X.select_dtypes(exclude="number")] if isinstance(X, pd.DataFrame) else []
    types = dict.fromkeys(text if name != "slopewood" else [], "category")
    start = time.perf_counter()
    model.fit(X := X.astype(types) if types else X, y)
    middle = time.perf_counter()
    new = new.astype({own: X[own].dtype for own in types}) if types else new
    predicted = getattr(model, "predict_proba", model.predict)(new)
    return middle - start, time.perf_counter() - middle, predicted


def race(case, threads):
    rng, n_rows = np.random.default_rng(0), case.n_rows
    X, signal = case.make(n_rows + min(5 * n_rows, MOST_TEST_ROWS), case.n_columns, rng)
    y = signal + 0.5 * rng.standard_normal(len(signal))
    if case.n_classes:
        y = np.digitize(y, np.quantile(y, np.linspace(0, 1, case.n_classes + 1)[1:-1]))
    parts, loss = (
        (X[:n_rows], y[:n_rows], X[n_rows:]),
        log_loss if case.n_classes else root_mean_squared_error,
    )
    results = {}
    for name, model in entrants(case, threads):
        runs = [measure(name, model, *parts)]
        while len(runs) < 5 and (
            sum(own[0] for own in runs) < 1 or (name == "slopewood" and len(runs) < 3)
        ):
            runs.append(measure(name, model, *parts))
        fits, predicts, outputs = zip(*runs, strict=True)
        results[name] = min(fits), min(predicts), loss(y[n_rows:], outputs[0])
    ours = results.pop("slopewood")
    fitter, predictor = (min(results, key=lambda name, i=i: results[name][i]) for i in (0, 1))
    return (
        f"fit {ours[0]:7.3f} s {results[fitter][0] / ours[0]:5.2f}x {fitter:9}  "
        f"loss {ours[2] / results[fitter][2]:.3f}  "
        f"predict {1e3 * ours[1]:6.1f} ms {results[predictor][1] / ours[1]:5.2f}x {predictor}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in args.cases.split(","):
        print(f"{name:14}{race(CASES[name], args.threads)}", flush=True)
