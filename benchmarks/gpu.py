"""Time fits on a GPU, beside our CPU back end and whichever of bonsai and hessboost are installed.

    pip install bonsai-gbt 'hessboost[cuda]'
    python benchmarks/gpu.py [--shapes tall,wide] [--scale 0.1] [--threads 16]

Each fit is 100 trees of depth 6 from a float32 host array, binning and copying included. Every
library first fits a few rows, so that compiling and starting the GPU are not timed.
"""

import argparse
import importlib.util
import time

import numpy as np

import slopewood as sw
from slopewood._runtime.parallel import count_threads

SHAPES = {"tall": (10_000_000, 28), "wide": (2_000_000, 128)}
N_TREES, RATE, DEPTH = 100, 0.1, 6
TEST_SHARE, WARM_ROWS, EXPLAINED_ROWS = 0.05, 5000, 50_000


def make_data(n_rows, n_columns, seed):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows, n_columns), np.float32)
    signal = np.tanh(X[:, :12]).sum(axis=1) + X[:, 0] * X[:, -1]
    return X, signal + rng.standard_normal(n_rows, np.float32)


def slopewood(**settings):
    return sw.BoostRegressor(n_estimators=N_TREES, learning_rate=RATE, max_depth=DEPTH, **settings)


def bonsai(n_threads):
    from bonsai import BonsaiRegressor

    size = {"grower": "depthwise", "max_depth": DEPTH, "max_leaves": 2**DEPTH, "max_bin": 255}
    return BonsaiRegressor(
        n_iters=N_TREES,
        learning_rate=RATE,
        n_threads=n_threads,
        device="cuda",
        params={"tree.min_data_in_leaf": 1},
        **size,
    )


def hessboost(n_threads):
    from hessboost.sklearn import HessboostRegressor

    size = {"max_depth": DEPTH, "tree_method": "hist", "params": {"device": "cuda"}}
    return HessboostRegressor(n_estimators=N_TREES, learning_rate=RATE, n_jobs=n_threads, **size)


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def race(name, model, train, test, n_runs):
    """Print a line; return the best time and the test error."""
    model.fit(*(part[:WARM_ROWS] for part in train))
    runs = [(seconds(model.fit, *train), model.predict(test[0])) for _ in range(n_runs)]
    best, error = min(elapsed for elapsed, _ in runs), np.sqrt(np.mean((runs[0][1] - test[1]) ** 2))
    is_same = all(np.array_equal(predicted, runs[0][1]) for _, predicted in runs)
    verdict = "" if n_runs == 1 else "identical runs" if is_same else "RUNS DIFFER"
    print(f"  {name:22}{best:8.2f} s   RMSE {error:.5f}   {verdict}", flush=True)
    return best, error


def race_peers(train, test, n_threads):
    for make in bonsai, hessboost:
        if not importlib.util.find_spec(make.__name__):
            print(f"  {make.__name__} is not installed")
            continue
        try:
            yield race(make.__name__, make(n_threads), train, test, 2)[0]
        except (ImportError, RuntimeError, ValueError) as error:  # such as a build without CUDA
            print(f"  {make.__name__} failed: {error}")


def compare_devices(kind, train, test, n_threads):
    """Return the time of a fit on the GPU."""
    settings = {"linear_leaves": kind == "linear", "n_jobs": n_threads}
    model = slopewood(device="cuda", **settings)
    gpu, gpu_error = race(f"{kind}, GPU", model, train, test, 2)
    cpu, cpu_error = race(f"{kind}, {n_threads} threads", slopewood(**settings), train, test, 1)
    print(f"    fit: {cpu / gpu:.1f} times the CPU; test error {gpu_error / cpu_error - 1:+.3%}")
    for method, rows in ("predict", test[0]), ("explain", test[0][:EXPLAINED_ROWS]):
        works = (getattr(model.set_params(device=device), method) for device in ("cuda", "cpu"))
        on_gpu, on_cpu = (min(seconds(work, rows) for _ in range(2)) for work in works)
        print(f"    {method} {len(rows):,} rows: {on_gpu:.3f} s; on the CPU {on_cpu:.3f} s")
    return gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", default=",".join(SHAPES))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument("--threads", type=int, default=16)
    options = parser.parse_args()
    try:
        slopewood(device="cuda").set_params(n_estimators=1).fit([[0.0], [1.0]], [0.0, 1.0])
    except sw.DeviceError as error:
        parser.exit(1, f"{error}\n")
    n_threads = count_threads(options.threads)
    for name in options.shapes.split(","):
        n_rows, n_columns = int(SHAPES[name][0] * options.scale), SHAPES[name][1]
        train, test = (
            make_data(n_rows, n_columns, 0),
            make_data(int(n_rows * TEST_SHARE), n_columns, 1),
        )
        print(f"{name}: {n_rows:,} x {n_columns}")
        ours = compare_devices("constant", train, test, n_threads)
        if peers := [*race_peers(train, test, n_threads)]:
            print(f"    the best peer takes {min(peers) / ours:.2f} times as long")
        compare_devices("linear", train, test, n_threads)


if __name__ == "__main__":
    main()
