"""Time single rows, batches, loaded XGBoost and LightGBM models, and the exports.

python benchmarks/exchange.py [row] [batch] [default] [peers] [exports]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import slopewood as sw

N_COLUMNS = 30
FOLDER = tempfile.TemporaryDirectory()


def numbers(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, N_COLUMNS), dtype=np.float32)
    y = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.4 * X[:, 3:12].sum(axis=1)
    return X, y + rng.standard_normal(n_rows)


def mixed(n_rows, seed, with_dates=True):
    """24 columns of numbers with gaps, five of categories, and one of dates."""
    X, y = numbers(n_rows, seed)
    rng = np.random.default_rng(seed + 1)
    frame = pd.DataFrame(X[:, :24]).add_prefix("x").mask(rng.random((n_rows, 24)) < 0.05)
    for size in 3, 8, 20, 50, 200:
        codes = rng.integers(size, size=n_rows)
        frame[f"of{size}"] = pd.Categorical.from_codes(codes, [f"c{i}" for i in range(size)])
        y = y + 0.5 * np.sin(codes * codes)
    if with_dates:
        frame["when"] = rng.integers(1.6e9, 1.7e9, n_rows).astype("M8[s]")
    return frame, y


def best_time(work, repeats=3):
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def per_row(label, method, rows):
    seconds = best_time(lambda: [method(row) for row in rows], 5)
    print(f"{label:<46}{1e6 * seconds / len(rows):7.1f} µs")


def row():
    X, y = numbers(20_000, 0)
    arrays = [cells[None] for cells in numbers(2000, 1)[0]]
    records = [{f"x{j}": x for j, x in enumerate(array[0].tolist())} for array in arrays]
    model = sw.BoostRegressor(n_estimators=100).fit(X, y)
    per_row("array, predict", model.predict, arrays)
    classifier = sw.BoostClassifier(n_estimators=100).fit(X, y > 0)
    per_row("array, predict_proba", lambda array: classifier.predict_proba(array), arrays)
    linear = sw.BoostRegressor(n_estimators=100, linear_leaves=True).fit(X, y)
    per_row("array, linear leaves", linear.predict, arrays)
    leafwise = sw.BoostRegressor(n_estimators=100, growth="leafwise", max_leaves=255).fit(X, y)
    per_row("array, 255 leaves", leafwise.predict, arrays)
    classes = sw.BoostClassifier(n_estimators=20).fit(X, np.digitize(y, [-2, -1, 0, 1]))
    per_row("array, predict_proba of 5 classes", classes.predict_proba, arrays)
    per_row("dict of numbers", model.predict_one, records)
    records = mixed(2000, 1)[0].to_dict("records")
    for label, statistics in ("categories and a date", False), ("target encoding too", True):
        model = sw.BoostRegressor(n_estimators=100, target_statistics=statistics)
        per_row(f"dict with {label}", model.fit(*mixed(20_000, 0)).predict_one, records)


def batch():
    for label, table, settings in [
        ("depth 6", numbers, {}),
        ("linear leaves", numbers, {"linear_leaves": True}),
        ("255 leaves", numbers, {"growth": "leafwise", "max_leaves": 255}),
        ("1,000 leaves", numbers, {"growth": "leafwise", "max_leaves": 1000}),
        ("frame with categories", mixed, {}),
        ("frame with target encoding", mixed, {"target_statistics": True}),
    ]:
        model = sw.BoostRegressor(n_estimators=100, **settings).fit(*table(20_000, 0))
        new = table(100_000, 1)[0]
        seconds = best_time(lambda: model.set_params(n_jobs=1).predict(new))  # noqa: B023
        print(f"100,000 rows, one thread, {label:<30}{1e3 * seconds:7.0f} ms")


def default():
    """What users of the default ensemble meet, on a table with gaps, categories and a date."""
    import duckdb
    import polars as pl

    model, new = sw.BoostRegressor().fit(*mixed(20_000, 0)), mixed(1_000_000, 1)[0]
    per_row("default, dict", model.predict_one, new[:200].to_dict("records"))
    frames = [new[i : i + 1] for i in range(200)]
    per_row("default, pandas frame of one row", model.predict, frames)
    per_row("default, polars frame of one row", model.predict, [*map(pl.from_pandas, frames)])
    model.save(path := Path(FOLDER.name, "default.slope"))
    model.export(query := Path(FOLDER.name, "default.sql"), "duckdb")
    database = duckdb.connect()
    database.register("input", frames[0])
    for label, work in {
        "100,000 rows": lambda: model.predict(new[:100_000]),
        "1,000,000 rows": lambda: model.predict(new),
        "saving": lambda: model.save(path),
        "loading": lambda: sw.load(path),
        "loading, and predicting one row": lambda: sw.load(path).predict(frames[0]),
        "one row in DuckDB": lambda: database.execute(query.read_text()).fetchall(),
    }.items():
        print(f"default, {label:<37}{1e3 * best_time(work, 2):7.0f} ms")
    n_trees, size = model.model_.ensemble.n_trees, path.stat().st_size
    print(f"The default has {n_trees:,} trees, in {size / 1e6:.1f} MB.")


def peers():
    import lightgbm
    import xgboost

    def categories(n_rows, seed):
        return mixed(n_rows, seed, with_dates=False)

    for label, table, peer in [
        ("XGBoost", numbers, xgboost.XGBRegressor(max_depth=6)),
        ("XGBoost, depth 10", numbers, xgboost.XGBRegressor(max_depth=10, learning_rate=0.05)),
        ("XGBoost, categories", categories, xgboost.XGBRegressor(enable_categorical=True)),
        ("LightGBM", numbers, lightgbm.LGBMRegressor(verbose=-1)),
        ("LightGBM, 500 leaves", numbers, lightgbm.LGBMRegressor(num_leaves=500, verbose=-1)),
        ("LightGBM, linear", numbers, lightgbm.LGBMRegressor(linear_tree=True, verbose=-1)),
        ("LightGBM, categories", categories, lightgbm.LGBMRegressor(verbose=-1)),
    ]:
        path = Path(FOLDER.name, "peer.json")
        getattr(peer.fit(*table(20_000, 0)), "booster_", peer).save_model(path)
        model, new = sw.load(path), table(100_000, 1)[0]
        theirs, ours = (best_time(lambda: each.predict(new), 2) for each in (peer, model))  # noqa: B023
        loading = best_time(lambda: sw.load(path), 1)  # noqa: B023
        print(
            f"{label:<22}{1e3 * theirs:6.0f} ms there,{1e3 * ours:5.0f} ms here: "
            f"{theirs / ours:4.1f}x; loaded in {1e3 * loading:.0f} ms"
        )


def exports():
    """Writing, and then running 1,000 rows from a cold start, compiling or planning included."""
    frame, y = mixed(20_000, 0)
    for linear_leaves in False, True:
        model = sw.BoostRegressor(n_estimators=100, linear_leaves=linear_leaves).fit(frame, y)
        for format in "onnx", "c", "sqlite", "duckdb":
            path = Path(FOLDER.name, format)
            writing = best_time(lambda: model.export(path, format), 1)  # noqa: B023
            start = time.perf_counter()
            error = model.export(path, format, verify=frame[:1000])
            print(
                f"{format:<7}{linear_leaves=:<2}{path.stat().st_size / 1e6:5.1f} MB, written in "
                f"{writing:.2f} s, run in {time.perf_counter() - start - writing:.1f} s, "
                f"error {error:.0e}"
            )


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (row, batch, default, peers, exports)}
    for name in sys.argv[1:] or jobs:
        jobs[name]()
