"""Errors and times on real tables, beside chimeraboost, NGBoost and InterpretML.

    python benchmarks/families.py JOB [TABLE ...] [--rows N] [--seed N] [--peer]

A job is defaults, intervals, distribution or additive. A table is a Parquet file with a column
named "target", which holds classes if it is text or has up to five values. Without a table, the
data is generated.
Each is split 75/25, every setting is the default, and the time is `fit`'s CPU time on one thread.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

import slopewood as sw

MAX_CLASSES = 5


def generated(n_rows):
    """Friedman's first function, with a category and with noise that follows a column."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(n_rows, 10))
    kind = rng.integers(6, size=n_rows)
    mean = 10 * np.sin(np.pi * X[:, 0] * X[:, 1]) + 20 * (X[:, 2] - 0.5) ** 2 + 10 * X[:, 3]
    table = pd.DataFrame(X).add_prefix("x").assign(kind=np.array([*"abcdef"])[kind])
    return table.assign(target=mean + kind % 3 + rng.normal(0, 0.3 + 2 * X[:, 4]))


def text_columns(X):
    return [name for name in X if not pd.api.types.is_numeric_dtype(X[name])]


def as_objects(X):
    return X.astype(dict.fromkeys(text_columns(X), object))


def timed_fit(model, X, y, **fit_args):
    start = time.process_time()
    model.fit(X, y, **fit_args)
    return time.process_time() - start


def intervals(X, y, new_X, new_y, is_peer):
    if is_peer:
        from chimeraboost import ChimeraBoostQuantileRegressor

        model = ChimeraBoostQuantileRegressor(random_state=0, thread_count=1)
        seconds = timed_fit(model, as_objects(X), y, cat_features=text_columns(X) or None)
        lower, upper = model.predict(as_objects(new_X), kind="interval", alpha=0.1).T
    else:
        model = sw.BoostRegressor(intervals=True, n_jobs=1)
        seconds = timed_fit(model, X, y)
        lower, upper = model.predict_interval(new_X, 0.9)
    coverage = np.mean((lower <= new_y) & (new_y <= upper))
    return seconds, f"coverage {coverage:.1%}, mean width {np.mean(upper - lower):.5g}"


def distribution(X, y, new_X, new_y, is_peer):
    if is_peer:
        from ngboost import NGBRegressor

        numbers = pd.get_dummies(pd.concat([X, new_X])).astype(float)
        X, new_X = np.split(numbers.fillna(numbers.median()).to_numpy(), [len(X)])
        model = NGBRegressor(verbose=False, random_state=0)
        seconds = timed_fit(model, X, y)
        loss = -model.pred_dist(new_X).logpdf(new_y).mean()
    else:
        model = sw.BoostDistribution(n_jobs=1)
        seconds = timed_fit(model, X, y)
        loss = -model.score(new_X, new_y)
    return seconds, f"negative log likelihood {loss:.4f}"


def scored(model, X, y, new_X, new_y, **fit_args):
    seconds = timed_fit(model, X, y, **fit_args)
    if hasattr(model, "classes_"):
        return seconds, f"log loss {log_loss(new_y, model.predict_proba(new_X)):.5g}"
    return seconds, f"RMSE {root_mean_squared_error(new_y, model.predict(new_X)):.5g}"


def task_of(y):
    return "Classifier" if y.dtype == object or len(np.unique(y)) <= MAX_CLASSES else "Regressor"


def defaults(X, y, new_X, new_y, is_peer):
    if not is_peer:
        return scored(getattr(sw, f"Boost{task_of(y)}")(n_jobs=1), X, y, new_X, new_y)
    import chimeraboost

    model = getattr(chimeraboost, f"ChimeraBoost{task_of(y)}")(random_state=0, thread_count=1)
    return scored(
        model, as_objects(X), y, as_objects(new_X), new_y, cat_features=text_columns(X) or None
    )


def additive(X, y, new_X, new_y, is_peer):
    task = task_of(y)
    if is_peer:
        from interpret import glassbox

        model = getattr(glassbox, f"ExplainableBoosting{task}")(n_jobs=1)
        X, new_X = as_objects(X), as_objects(new_X)
    else:
        model = getattr(sw, f"Additive{task}")(n_jobs=1)
    return scored(model, X, y, new_X, new_y)


def split(table, max_rows, seed=0):
    order = np.random.default_rng(seed).permutation(len(table))
    train, test = np.split(order, [len(table) * 3 // 4])
    X, y = table.drop(columns="target"), table["target"].to_numpy()
    return X.iloc[train[:max_rows]], y[train[:max_rows]], X.iloc[test], y[test]


def main():
    jobs = {job.__name__: job for job in (defaults, intervals, distribution, additive)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("tables", nargs="*", type=Path)
    parser.add_argument("--rows", type=int, help="the maximum number of training rows")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the split")
    parser.add_argument("--peer", action="store_true", help="run the other library too")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "X holds categories unseen")
    tables = {path.stem: pd.read_parquet(path) for path in args.tables}
    tables = tables or {"generated": generated((args.rows or 3000) * 4 // 3 + 1)}
    jobs[args.job](*split(generated(400), None), False)  # loads the compiled code
    for name, table in tables.items():
        parts = split(table, args.rows, args.seed)
        for is_peer in (False, True) if args.peer else (False,):
            seconds, result = jobs[args.job](*parts, is_peer)
            library = "peer" if is_peer else "slopewood"
            print(f"{name:20}{len(parts[1]):>8} rows  {library:10}{seconds:8.2f} s  {result}")


if __name__ == "__main__":
    main()
