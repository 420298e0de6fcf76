"""Fitting and predicting on many shapes and kinds of table, beside the fastest peer for each.

    python benchmarks/shapes.py [--cases tall,text] [--threads 2] [--chart docs/images/speed.png]

Every library grows 100 trees of depth 6, unless a case says otherwise, with 255 bins, a learning
rate of 0.1 and an L2 penalty of 1. A peer's time includes turning text into the categories that it
needs. Ratios are the fastest peer's time over slopewood's, and slopewood's loss over the median
peer's. The peers are those of xgboost, lightgbm, catboost, hessboost and bonsai-gbt that are
installed. The output is a Markdown table.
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

MAX_TEST_ROWS = 100_000


def dense(n_rows, n_columns, rng):
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    c = [X[:, j % n_columns] for j in range(8)]
    nonlinear = np.sin(2 * c[0]) + 0.5 * (c[1] + 1) * (c[2] + 1) + np.abs(c[3])
    return X, nonlinear + 0.5 * (c[4] + c[5] - c[6] + c[7])


def messy(n_rows, n_columns, rng):
    X, signal = dense(n_rows, n_columns, rng)
    X[:, ::4], X[:, 1::4], X[:, 2::4] = np.exp(X[:, ::4]), X[:, 1::4].round(1), X[:, 2::4].clip(1)
    X[:, 3::4] = np.where(rng.random(X[:, 3::4].shape) < 0.2, np.nan, X[:, 3::4])
    return X, signal


def sorted_rows(n_rows, n_columns, rng):
    X, signal = dense(n_rows, n_columns, rng)
    order = np.argsort(signal[:-MAX_TEST_ROWS])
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
    trees: str = "depthwise"  # or "leafwise" with 127 leaves, "symmetric" or "linear"


CASES = {
    "tall": Case(dense, 1_000_000, 28, n_classes=2),
    "medium": Case(dense, 100_000, 30),
    "wide": Case(dense, 40_000, 256, n_classes=2),
    "small": Case(dense, 2000, 20),
    "messy": Case(messy, 300_000, 40, n_classes=2),
    "5_classes": Case(dense, 100_000, 30, n_classes=5),
    "leafwise": Case(dense, 500_000, 28, n_classes=2, trees="leafwise"),
    "symmetric": Case(dense, 300_000, 30, trees="symmetric"),
    "linear": Case(dense, 300_000, 20, trees="linear"),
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


def competitors(case, threads):
    """The module, class name and parameters of each library that supports a case."""
    kind = "Classifier" if case.n_classes else "Regressor"
    is_linear, is_leafwise, is_symmetric = (
        case.trees == name for name in ("linear", "leafwise", "symmetric")
    )
    depth, leaves = (40, 127) if is_leafwise else (case.depth, 2**case.depth)
    common = {"n_estimators": case.n_trees, "max_depth": depth, "learning_rate": 0.1}
    common |= {"reg_lambda": 1.0, "min_child_weight": 1.0, "n_jobs": threads}
    growth = "depthwise" if is_linear else case.trees
    yield (
        "slopewood",
        f"Boost{kind}",
        common | {"growth": growth, "max_leaves": leaves, "linear_leaves": is_linear},
    )
    like_xgboost = common | {
        "grow_policy": growth.replace("leafwise", "lossguide"),
        "tree_method": "hist",
    }
    like_xgboost |= {"max_leaves": leaves} if is_leafwise else {}
    yield (
        "hessboost.sklearn",
        f"Hessboost{kind}",
        like_xgboost | {"params": {"linear_tree": is_linear}},
    )
    if is_symmetric:
        params = {
            "iterations": case.n_trees,
            "learning_rate": 0.1,
            "l2_leaf_reg": 1,
            "depth": depth,
        }
        params |= {"bootstrap_type": "No", "thread_count": threads, "allow_writing_files": False}
        yield "catboost", f"CatBoost{kind}", params | {"verbose": 0}
    else:
        params = {"num_leaves": leaves, "min_child_samples": 1, "linear_tree": is_linear}
        yield "lightgbm", f"LGBM{kind}", common | params | {"verbose": -1}
    if not (is_symmetric or is_linear):
        yield "xgboost", f"XGB{kind}", like_xgboost | {"max_bin": 255, "enable_categorical": True}
    if not is_linear and case.make in (dense, messy, sorted_rows, one_hot):
        params = {
            "n_iters": case.n_trees,
            "learning_rate": 0.1,
            "n_threads": threads,
            "max_bin": 255,
        }
        params |= {"grower": growth.replace("symmetric", "levelwise"), "max_depth": min(depth, 30)}
        yield (
            "bonsai",
            f"Bonsai{kind}",
            params | {"max_leaves": leaves, "params": {"tree.min_data_in_leaf": 1}},
        )


def best_time(work, min_runs):
    """The best of up to five runs. Slow work gets only `min_runs`, of which one may compile."""
    times = []
    while len(times) < min_runs or (len(times) < 5 and sum(times[min_runs - 1 :]) < 0.7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(model, is_ours, X, y, new):
    """Seconds to fit, to predict, and to predict one row of an array; and the predictions."""
    text = [*X.select_dtypes(exclude="number")] if isinstance(X, pd.DataFrame) else []
    types = {} if is_ours else {name: X[name].astype("category").dtype for name in text}
    fit = best_time(
        lambda: model.fit(X.astype(dict.fromkeys(types, "category")) if types else X, y),
        1 + is_ours,
    )
    method = getattr(model, "predict_proba", model.predict)
    predicted = method(new.astype(types) if types else new)
    many = best_time(lambda: method(new.astype(types) if types else new), 1)
    rows = [new[i : i + 1] for i in range(100 if isinstance(new, np.ndarray) else 0)]
    one = best_time(lambda: [*map(method, rows)], 2) / len(rows) if rows else np.nan
    return fit, many, one, predicted


def race(case, threads):
    """slopewood's results, each time's ratio to the fastest peer, and the ratio of the losses."""
    rng, n_rows = np.random.default_rng(0), case.n_rows
    X, signal = case.make(n_rows + min(5 * n_rows, MAX_TEST_ROWS), case.n_columns, rng)
    y, loss = signal + 0.5 * rng.standard_normal(len(signal)), root_mean_squared_error
    if case.n_classes:
        y, loss = (
            np.digitize(y, np.quantile(y, np.linspace(0, 1, case.n_classes + 1)[1:-1])),
            log_loss,
        )
    results = {}
    for module, name, settings in competitors(case, threads):
        if importlib.util.find_spec(library := module.partition(".")[0]):
            model = getattr(importlib.import_module(module), name)(**settings)
            *times, predicted = measure(
                model, library == "slopewood", X[:n_rows], y[:n_rows], X[n_rows:]
            )
            results[library] = *times, loss(y[n_rows:], predicted)
            time.sleep(0.05)  # let the library's threads stop spinning
    ours = results.pop("slopewood")
    fastest = [min(results, key=lambda name, i=i: results[name][i]) for i in range(3)]
    ratios = [(results[name][i] / ours[i], name) for i, name in enumerate(fastest)]
    return ours, ratios, ours[3] / np.median([result[3] for result in results.values()])


def draw(ratios, path):
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    names = [name.replace("_", " ") for name in ratios]
    for column, (title, colour) in enumerate({"Fit": "#2b6a99", "Predict": "#e39b3d"}.items()):
        axes = panels[column]
        bars = axes.barh(names, [case[column][0] for case in ratios.values()], color=colour)
        axes.bar_label(bars, fmt="%.1f", fontsize=9, padding=3)
        axes.axvline(1, color="#333333", linewidth=1, linestyle="--")
        axes.set(title=title, xlabel="times as fast as the fastest other library", xmargin=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--chart", help="where to draw the first nine cases")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Case | Shape | Fit, s | Ratio | Loss | Predict, ms | Ratio | One row, µs | Ratio |")
    print("|---" * 9 + "|")
    found = {}
    for name in args.cases.split(","):
        case = CASES[name]
        (fit, many, one, _), found[name], loss = race(case, args.threads)
        ratios = [f"{ratio:.1f} {peer}" if ratio == ratio else "" for ratio, peer in found[name]]
        cells = [
            name.replace("_", " "),
            f"{case.n_rows:,} × {case.n_columns:,}",
            f"{fit:.3f}",
            ratios[0],
            f"{loss:.3f}",
        ]
        cells += [
            f"{1e3 * many:.1f}",
            ratios[1],
            f"{1e6 * one:.1f}" if one == one else "",
            ratios[2],
        ]
        print("|", " | ".join(cells), "|", flush=True)
    if args.chart:
        draw(dict([*found.items()][:9]), args.chart)


if __name__ == "__main__":
    main()
