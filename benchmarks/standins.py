"""The stand-ins beside LightGBM and XGBoost, running the same scripts with default settings.

    python benchmarks/standins.py [FOLDER] [--threads 1] [--repeats 1] [--only NAME ...]

FOLDER has Parquet tables with a column "target", and an index.csv that gives each table's `name`
and `task`. Without it, three tables are made up. A quarter of each table is held out. The error is
RMSE or log loss. With one thread the time is CPU time, and otherwise wall time.
"""

import argparse
import importlib
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification, make_friedman1
from sklearn.metrics import log_loss, root_mean_squared_error


def tables(folder):
    if folder is None:
        X, y = make_friedman1(20_000, 20, noise=1, random_state=0)
        yield "regression", pd.DataFrame(X), y, 0
        for n_classes in 2, 5:
            X, y = make_classification(20_000, n_informative=9, n_classes=n_classes, random_state=0)
            yield f"{n_classes} classes", pd.DataFrame(X), y, n_classes
        return
    for name, task in pd.read_csv(folder / "index.csv", index_col="name")["task"].items():
        X = pd.read_parquet(folder / f"{name}.parquet")
        y = X.pop("target").to_numpy()
        X = X.astype(dict.fromkeys(X.select_dtypes(exclude=["number", "bool"]), "category"))
        classes, codes = np.unique(y, return_inverse=True)
        yield (name, X, y, 0) if task == "regression" else (name, X, codes, len(classes))


def estimator(lib, train, test, n_classes, n_threads):
    """`fit` and `predict` of a scikit-learn estimator."""
    prefix, quiet = ("LGBM", {"verbose": -1}) if hasattr(lib, "Dataset") else ("XGB", {})
    model = getattr(lib, prefix + ("Classifier" if n_classes else "Regressor"))
    model = model(n_jobs=n_threads, **quiet).fit(*train)
    return model.predict_proba(test[0]) if n_classes else model.predict(test[0])


def early_stopping(lib, train, test, n_classes, n_threads):
    """`train`, stopping early on a fifth of the training rows, and `predict`."""
    cut = len(train[1]) * 4 // 5
    parts = [(train[0].iloc[rows], train[1][rows]) for rows in (slice(cut), slice(cut, None))]
    params = {"n_jobs": n_threads} | ({"num_class": n_classes} if n_classes > 2 else {})
    kind = min(max(n_classes - 1, 0), 2)
    if hasattr(lib, "Dataset"):
        params |= {"objective": ("regression", "binary", "multiclass")[kind], "verbose": -1}
        data, valid = (lib.Dataset(*part) for part in parts)
        stop = lib.early_stopping(20, verbose=False)
        return lib.train(params, data, 300, [valid], callbacks=[stop]).predict(test[0])
    params["objective"] = ("reg:squarederror", "binary:logistic", "multi:softprob")[kind]
    data, valid = (lib.DMatrix(*part, nthread=n_threads) for part in parts)
    options = {"evals": [(valid, "valid")], "early_stopping_rounds": 20, "verbose_eval": False}
    booster = lib.train(params, data, 300, **options)
    return booster.inplace_predict(test[0], iteration_range=(0, booster.best_iteration + 1))


def measure(script, lib, train, test, n_classes, args):
    clock = time.process_time if args.threads == 1 else time.perf_counter
    seconds = []
    for _ in range(args.repeats):
        start = clock()
        predicted = script(lib, train, test, n_classes, args.threads)
        seconds.append(clock() - start)
    if n_classes:
        return log_loss(test[1], predicted, labels=range(n_classes)), min(seconds)
    return root_mean_squared_error(test[1], predicted), min(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=(), help="the names of some tables")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The y_prob values do not sum to one")
    rows = []
    for name, X, y, n_classes in tables(args.folder):
        if args.only and name not in args.only:
            continue
        X = X.set_axis([f"c{j}" for j in range(X.shape[1])], axis=1)
        parts = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) * 3 // 4])
        train, test = ((X.iloc[part], y[part]) for part in parts)
        for peer in "lightgbm", "xgboost":
            ours, theirs = map(importlib.import_module, (f"slopewood.{peer}", peer))
            few = X.iloc[parts[0][:500]], y[parts[0][:500]] % 2 if n_classes else y[parts[0][:500]]
            estimator(ours, few, few, min(n_classes, 2), args.threads)  # this loads the kernels
            for script in estimator, early_stopping:
                found = [measure(script, x, train, test, n_classes, args) for x in (ours, theirs)]
                rows.append((peer, script.__name__, name, *found[0], *found[1]))
                print(
                    f"{name:19}{peer:9}{script.__name__:15} error {found[0][0]:<9.5g} against "
                    f"{found[1][0]:<9.5g} {found[0][1]:6.3f} s against {found[1][1]:6.3f} s",
                    flush=True,
                )
    columns = ["peer", "script", "table", "error", "seconds", "peer_error", "peer_seconds"]
    for key, found in pd.DataFrame(rows, columns=columns).groupby(["peer", "script"]):
        errors, speeds = found.error / found.peer_error, found.peer_seconds / found.seconds
        print(
            f"{' '.join(key)}: error {np.exp(np.log(errors).mean()):.4f} of the peer's "
            f"({errors.min():.3f} to {errors.max():.3f}), speed "
            f"{np.exp(np.log(speeds).mean()):.2f} times ({speeds.min():.2f} to {speeds.max():.2f}; "
            f"{found.peer_seconds.sum() / found.seconds.sum():.2f} in total time)"
        )


if __name__ == "__main__":
    main()
