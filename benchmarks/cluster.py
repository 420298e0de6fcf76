"""Time fits on a Dask cluster beside xgboost.dask and lightgbm.dask, and fits from Parquet.

    python benchmarks/cluster.py [--rows 2000000] [--stream-rows 20000000] [--no-peers]

Workers are processes of one thread. Every library grows 100 trees of depth 6 from a Dask array that
is already in the workers' memory. Each time is the best of two. Peak memory needs Linux.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dask.array as da
import distributed
import numpy as np
import polars as pl
from sklearn.metrics import log_loss

import slopewood as sw

N_COLUMNS, TREES = 28, 100
STREAM = """
import re, sys, time
start = time.perf_counter()
{}
peak = int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(f"{{time.perf_counter() - start:.1f}} s, peak {{peak * 1024 / 1e9:.2f}} GB")
"""
PYTHON = "import slopewood as sw; sw.BoostClassifier({}).fit('rows', 'y')"
COMMAND = "from slopewood.cli import main; main('fit rows --target y -o m.slope {}'.split())"


def make_rows(n_rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, N_COLUMNS), np.float32)
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.4 * X[:, 3:12].sum(axis=1)
    return X, (signal + rng.logistic(size=n_rows) > 0).astype(np.int8)


def competitors(with_peers):
    """Each library's estimator, and how to get probabilities from it without the cluster."""
    yield (
        "slopewood",
        sw.BoostClassifier(n_estimators=TREES),
        lambda model, X: model.predict_proba(X),
    )
    if with_peers:
        import lightgbm
        import xgboost.dask

        usual = {"n_estimators": TREES, "max_depth": 6, "learning_rate": 0.1, "reg_lambda": 1}
        model = xgboost.dask.DaskXGBClassifier(**usual, tree_method="hist", max_bin=255)
        yield "xgboost.dask", model, lambda model, X: model.get_booster().inplace_predict(X)
        model = lightgbm.DaskLGBMClassifier(**usual, num_leaves=64, tree_learner="data", verbose=-1)
        yield "lightgbm.dask", model, lambda model, X: model.to_local().predict_proba(X)


def fit_time(model, X, y):
    times = []
    for _ in range(2):
        start = time.perf_counter()
        model.fit(X, y)
        times.append(time.perf_counter() - start)
    return min(times)


def cluster(n_rows, with_peers):
    (X, y), (new, new_y) = make_rows(n_rows, 0), make_rows(100_000, 1)
    model = sw.BoostClassifier(n_estimators=TREES, n_jobs=1)
    print(f"one process, slopewood: {fit_time(model, X, y):.2f} s")
    for n_workers in 1, 2:
        settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
        with distributed.Client(n_workers=n_workers, **settings) as client:
            parts = [client.scatter(np.array_split(array, 8)) for array in (X, y)]
            arrays = [
                da.concatenate(
                    [
                        da.from_delayed(f, (n_rows // 8, *array.shape[1:]), array.dtype)
                        for f in futures
                    ]
                )
                for array, futures in zip((X, y), parts, strict=True)
            ]
            for name, model, predict_proba in competitors(with_peers and n_workers > 1):
                seconds, loss = fit_time(model, *arrays), log_loss(new_y, predict_proba(model, new))
                print(f"{n_workers} workers, {name}: {seconds:.2f} s, loss {loss:.4f}", flush=True)
            traffic = client.get_events("slopewood")[-1][1]
    print(
        f"a tree: {traffic['sums'] / TREES:.1f} sums, {traffic['bytes'] / TREES / 1e6:.2f} MB sent"
    )


def stream(n_rows):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "rows")).mkdir()
        for part in range(20):
            X, y = make_rows(n_rows // 20, part)
            pl.DataFrame(X).with_columns(y=y).write_parquet(
                folder / f"{part}.parquet", compression="lz4"
            )
        for label, code in {
            "Python, 20 trees": PYTHON.format("n_estimators=20"),
            "Python, the default ensemble for 40 s": PYTHON.format("time_limit=40"),
            "command line, trial and fit of 20 trees": COMMAND.format("--n-estimators 20"),
        }.items():
            command = [sys.executable, "-c", STREAM.format(code)]
            done = subprocess.run(command, cwd=name, capture_output=True, text=True, check=True)
            print(
                f"{n_rows:,} rows from Parquet, {label}: {done.stdout.splitlines()[-1]}", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--stream-rows", type=int, default=20_000_000)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    if args.rows:
        cluster(args.rows // 8 * 8, not args.no_peers)
    if args.stream_rows:
        stream(args.stream_rows)
