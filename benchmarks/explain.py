"""Time Shapley values beside whichever of XGBoost, LightGBM and hessboost are installed.

    python benchmarks/explain.py [--shapes plain,deep] [--threads 2] [--rows 10000]

Each library fits its own 100 trees of one shape, and explains raw float32 rows. The peers have no
values for linear leaves, so theirs stay constant. A ratio is the best peer's time over slopewood's.
The last line times a default model, whose derived features combine columns, beside its own fit.
"""

import argparse
import importlib.util
import os
import timeit
from dataclasses import dataclass

import numpy as np

N_TREES = 100


@dataclass(frozen=True)
class Shape:
    n_columns: int = 30
    depth: int = 6
    n_leaves: int = 0  # above 0: leaf-wise, with no limit on depth
    is_linear: bool = False
    interactions: bool = False


SHAPES = {
    "plain": Shape(),
    "shallow": Shape(n_columns=10, depth=3),
    "deep": Shape(n_leaves=127),
    "wide": Shape(n_columns=200),
    "linear": Shape(is_linear=True),
    "interactions": Shape(interactions=True),
}


def make_data(n_rows, n_columns):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * X[:, 3:10].sum(axis=1)
    return X, y + rng.standard_normal(n_rows)


def slopewood(shape, X, y, n_threads):
    import slopewood as sw

    size = {"growth": "leafwise", "max_leaves": shape.n_leaves, "max_depth": None}
    size = size if shape.n_leaves else {"growth": "depthwise", "max_depth": shape.depth}
    model = sw.BoostRegressor(
        n_estimators=N_TREES, linear_leaves=shape.is_linear, n_jobs=n_threads, **size
    ).fit(X, y)
    return lambda rows: model.explain(rows, interactions=shape.interactions)


def xgboost_settings(shape, n_threads):
    size = {"grow_policy": "lossguide", "max_leaves": shape.n_leaves, "max_depth": 0}
    size = size if shape.n_leaves else {"max_depth": shape.depth}
    predict_options = {"pred_interactions" if shape.interactions else "pred_contribs": True}
    return {"eta": 0.1, "nthread": n_threads} | size, predict_options


def xgboost(shape, X, y, n_threads):
    import xgboost as xgb

    settings, predict_options = xgboost_settings(shape, n_threads)
    model = xgb.train(settings, xgb.DMatrix(X, y), N_TREES)
    return lambda rows: model.predict(xgb.DMatrix(rows, nthread=n_threads), **predict_options)


def hessboost(shape, X, y, n_threads):
    import hessboost as hb

    settings, predict_options = xgboost_settings(shape, n_threads)
    model = hb.train(settings, hb.DMatrix(X, y), N_TREES)
    return lambda rows: model.predict(rows, **predict_options)


def lightgbm(shape, X, y, n_threads):
    import lightgbm as lgb

    if shape.interactions:
        return None
    settings = {"num_leaves": shape.n_leaves or 2**shape.depth, "min_data_in_leaf": 1}
    settings |= {"max_depth": -1 if shape.n_leaves else shape.depth, "lambda_l2": 1}
    settings |= {"num_threads": n_threads, "verbose": -1}
    model = lgb.train(settings, lgb.Dataset(X, y), N_TREES)
    return lambda rows: model.predict(rows, pred_contrib=True, num_threads=n_threads)


def seconds(explain, X, n_rows):
    """The median for one row, each time a different one; else the best of up to three runs."""
    explain(X[:1])
    if n_rows == 1:
        rows = iter(X[:, None])
        return np.median(timeit.repeat(lambda: explain(next(rows)), number=1, repeat=200))
    times = timeit.repeat(lambda: explain(X[:n_rows]), number=1, repeat=1)
    more = timeit.repeat(lambda: explain(X[:n_rows]), number=1, repeat=2 * (times[0] < 0.5))
    return min(times + more)


def time_default_model(n_threads):
    import slopewood as sw

    X, y = make_data(20_000, 10)
    sw.BoostRegressor(n_jobs=n_threads).fit(X[:3000], y[:3000]).explain(X[:1])
    model = sw.BoostRegressor(n_jobs=n_threads)
    calls = {
        "fit": lambda: model.fit(X, y),
        "1,000 rows": lambda: model.explain(X[:1000]),
        "1 row": lambda: model.explain(X[:1]),
        "100 rows against 100": lambda: model.explain(X[:100], X[-100:]),
    }
    times = (f"{name} {1e3 * timeit.timeit(call, number=1):.4g} ms" for name, call in calls.items())
    print("default      ", "  ".join(times))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    libraries = [slopewood, xgboost, lightgbm, hessboost]
    libraries = [library for library in libraries if importlib.util.find_spec(library.__name__)]
    for name in options.shapes.split(","):
        X, y = make_data(max(20_000, options.rows), SHAPES[name].n_columns)
        times = {1: {}, options.rows: {}}
        for library in libraries:
            if explain := library(SHAPES[name], X, y, options.threads):
                for n_rows, by_library in times.items():
                    by_library[library.__name__] = seconds(explain, X, n_rows)
        for n_rows, by_library in times.items():
            listed = "  ".join(
                f"{library} {1e3 * time:.4g} ms" for library, time in by_library.items()
            )
            ours = by_library.pop("slopewood")
            ratio = f"  ratio {min(by_library.values()) / ours:.1f}" if by_library else ""
            print(f"{name:<13}{n_rows:>6} rows  {listed}{ratio}", flush=True)
    time_default_model(options.threads)


if __name__ == "__main__":
    main()
