"""Small fits that call every kernel with each of its signatures, and so compile them.

`slopewood warmup` runs them to fill the cache. The build runs this module to fill a wheel:

    python -m slopewood.warmup common|all|release FOLDER
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

import slopewood as sw
from slopewood._runtime.arrays import Array, Floats
from slopewood._runtime.kernel_cache import TIERS, unsaved
from slopewood._runtime.parallel import count_threads, map_threads

Job = Callable[[], None]

_N_ROWS = 2000  # enough for prediction in blocks, also of sparse rows
_MAX_PROCESSES = 8  # each needs 0.6 GB, and more would mostly compile the same kernels
_FLOATS = np.float64, np.float32


def _table(dtype: type = np.float64, n_rows: int = _N_ROWS, n_columns: int = 6) -> Array:
    return np.random.default_rng(0).normal(size=(n_rows, n_columns)).astype(dtype)


def _target(X: Array) -> Floats:
    """It has a product, so that a default fit derives a feature."""
    return (3 * X[:, 0] * X[:, 1] + X[:, 2]).astype(np.float64)


def _predict(model: Any, X: Any) -> None:
    """One row, a few and many take different kernels."""
    for n_rows in 1, 8, _N_ROWS:
        getattr(model, "predict_proba", model.predict)(X[:n_rows])


def _plain_fits(dtype: type) -> None:
    X = _table(dtype)
    y = _target(X)
    _predict(sw.BoostRegressor(n_estimators=20).fit(X, y), X)
    for classes in y > 0, np.digitize(y, [-1, 1]):
        _predict(sw.BoostClassifier(n_estimators=20).fit(X, classes), X)
    map_threads(id, range(2), 2)  # a fit starts no thread on a single core


def _default_fit(dtype: type) -> None:
    X = _table(dtype)
    model = sw.BoostRegressor(learning_rate=0.5, verbose=False).fit(X, _target(X))
    _predict(model, X)
    model.explain(X[:8])


def _categories_and_explanations() -> None:
    X = _table()
    mixed = X.astype(object)
    mixed[:, 2] = np.round(4 * X[:, 2]).astype(str)
    sw.BoostRegressor(n_estimators=2, target_statistics=True).fit(mixed, X[:, 2])
    model = sw.BoostRegressor(n_estimators=2).fit(mixed, X[:, 2])
    model.explain(mixed[:8])
    model.apply(mixed[:8])
    model.slopes(mixed[:8])


def _free_text_and_dates() -> None:
    """A fit would need real sentences and seasons to call these, so they are called directly."""
    from slopewood.automl.structural import _solve
    from slopewood.data.bin_edges import _bisect
    from slopewood.data.dates import _Batch
    from slopewood.data.text_scores import TextMatrix
    from slopewood.model.text import Substrings

    Substrings([" a "]).sums([" a "], np.ones(1))
    TextMatrix([" a "] * 2)
    _Batch(["2020-01-31"])
    matrix, vector = np.zeros((0, 0)), np.zeros(0)
    _solve(matrix, np.zeros((0, 0, 0)), vector, vector, matrix, matrix)
    _bisect(vector, vector, np.zeros(0, np.int64))


def _linear_leaves(dtype: type) -> None:
    X = _table(dtype)
    model = sw.BoostRegressor(n_estimators=20, max_depth=4, linear_leaves=True)
    _predict(model.fit(X, _target(X)), X)
    model.slopes(X[:8])


def _wide_tables(dtype: type) -> None:
    """Trees that test many columns are walked row by row."""
    X = _table(dtype, n_columns=300)
    noise = np.random.default_rng(1).normal(size=len(X))
    sw.BoostRegressor(n_estimators=10, max_depth=9).fit(X, noise).predict(X)


def _common_options() -> None:
    X = _table()
    y = _target(X)
    for settings in (
        {"loss": "absolute"},
        {"loss": "quantile"},
        {"loss": "huber"},
        {"loss": "poisson"},
        {"subsample": 0.5, "sampling": "gradient"},
        {"linear_leaves": True, "extrapolate": 2},
        {"max_delta_step": 1.0, "colsample": 0.5},
    ):
        sw.BoostRegressor(n_estimators=2, **settings).fit(X, np.abs(y))
    model = sw.BoostRegressor(n_estimators=2, loss="log", metric=["auc", "logloss"])
    model.fit(X, y > 0, eval_set=(X, y > 0)).predict(X)


def _small_models() -> None:
    X = _table()
    y = _target(X)
    settings: dict[str, Any] = {"n_estimators": 9, "linear_leaves": True, "max_bytes": 1500}
    sw.BoostRegressor(**settings).fit(X, y).explain(X[:8])
    for classes in y > 0, np.digitize(y, [-1, 1]):
        sw.BoostClassifier(**settings).fit(X, classes)


def _other_losses() -> None:
    X = _table()
    y, group = np.abs(_target(X)) + 0.1, np.arange(len(X)) // 10
    for loss in "expectile", lambda y, margin: (margin - y, np.ones_like(y)):
        sw.BoostRegressor(n_estimators=2, loss=loss).fit(X, y)
    sw.BoostRegressor(n_estimators=2, subsample=0.5, sampling="group").fit(X, y, group=group)
    sw.BoostClassifier(n_estimators=2, loss="hinge").fit(X, y > 1)
    for name in "ndcg", "xe_ndcg":
        sw.BoostRanker(n_estimators=2, loss=name).fit(X, y > 1, group=group).score(
            X, y > 1, group=group
        )
    times = np.column_stack([y, X[:, 3] > -1])
    for name in "cox", "aft":
        sw.BoostSurvival(n_estimators=2, loss=name).fit(X, times).score(X, times)


def _distributions_and_additive_models() -> None:
    from slopewood.config.parameters import DISTRIBUTIONS

    X = _table()
    counts = np.ceil(np.abs(_target(X)) + 0.1)
    for name in *DISTRIBUTIONS, "flow":
        sw.BoostDistribution(n_estimators=2, distribution=name).fit(X, counts)
    sw.AdditiveRegressor(n_estimators=2, pairs=1).fit(X, counts)
    sw.BoostRegressor(n_estimators=2, booster="boulevard").fit(X, counts).confidence_interval(X)


def _cluster_sums() -> None:
    """Only a fit on a cluster calls these, so they are called here with nothing to sum."""
    from slopewood.backends.cpu import distributed
    from slopewood.model.ensemble import NODE, TERM
    from slopewood.tree.linear_leaves import merge_moments

    floats, tiles, terms = np.zeros(0), np.zeros((0, 2), np.int64), np.zeros(0, TERM)
    for message in np.zeros(0, np.int32), np.zeros(0, np.int64):
        distributed._to_bin_sums(floats, tiles, 0, message)
        distributed._to_running_sums(message, tiles, 0, floats)
    merge_moments(np.zeros(0, NODE), np.zeros(1, np.int64), terms, floats, terms, floats)


def _sparse(X: Array) -> Any:
    return sparse.csr_array(X)


def _on_disk(X: Array) -> Any:
    from slopewood.data.table import open_source

    return replace(open_source(X), disk_type=X.dtype.type)


def _skewed(X: Array) -> Array:
    """Add columns that are mostly zero."""
    return np.hstack([X, _table(n_rows=len(X), n_columns=64) > 1.5])


def _raw_values(layout: Callable[[Array], Any], dtype: type) -> None:
    """The kernels that read a table's values, and not its bins."""
    dense = _table(dtype)
    X, y = layout(dense), _target(dense)
    _predict(sw.BoostRegressor(n_estimators=20).fit(X, y).refresh(X, y), X)
    for settings in {"extrapolate": 2}, {"monotone_constraints": {2: 1}}:
        model = sw.BoostRegressor(n_estimators=20, linear_leaves=True, **settings)
        _predict(model.fit(X, y), X)


def _growers(layout: Callable[[Array], Any], bins: dict[str, Any]) -> None:
    """The plain and the general grower, for one layout and one size of bins."""
    dense = _table(n_rows=70_000, n_columns=3)  # too many distinct values for 16 bits
    X, y = layout(dense), _target(dense)
    for is_general in False, True:
        sw.BoostRegressor(n_estimators=1, max_depth=2, extra_trees=is_general, **bins).fit(X, y)


# What default and plain fits of dense tables need, to predict and explain too, and the playground.
# Each process takes the next job when it is free, so the first ones need different kernels.
COMMON_JOBS: list[Job] = [
    partial(_default_fit, np.float64),
    partial(_plain_fits, np.float64),
    _categories_and_explanations,
    partial(_linear_leaves, np.float64),
    partial(_plain_fits, np.float32),
    partial(_linear_leaves, np.float32),
    partial(_default_fit, np.float32),
    _common_options,
    _free_text_and_dates,
    *(partial(_wide_tables, dtype) for dtype in _FLOATS),
]
ALL_JOBS: list[Job] = [
    *COMMON_JOBS,
    partial(_raw_values, _sparse, np.float64),
    _other_losses,
    _small_models,
    _distributions_and_additive_models,
    _cluster_sums,
    *(partial(_raw_values, np.asarray, dtype) for dtype in _FLOATS),
    *(
        partial(_growers, layout, bins)
        for layout in (np.asarray, _sparse, _on_disk, _skewed)
        for bins in ({"max_bins": 200}, {"max_bins": 2000}, {"splits": "exact"})
    ),
]


def run_unclaimed_jobs(scope: str, claims: str) -> None:
    """Run the jobs that no other process has claimed, by creating a folder of the job's number."""
    for index, job in enumerate(COMMON_JOBS if scope == "common" else ALL_JOBS):
        try:
            Path(claims, str(index)).mkdir()
        except FileExistsError:
            continue
        job()
        if unsaved:
            raise SystemExit("no cache folder is writable. Set NUMBA_CACHE_DIR to one that is.")


def warm_up(scope: str, **environment: str) -> None:
    """Cache the "common" or "all" kernels, in a process for each core, as Numba is serial."""
    script = "import sys, slopewood.warmup as warmup; warmup.run_unclaimed_jobs(*sys.argv[1:])"
    n_processes = min(count_threads(None), _MAX_PROCESSES)
    run = partial(subprocess.run, env=os.environ | environment, capture_output=True, text=True)
    with tempfile.TemporaryDirectory() as claims, ThreadPoolExecutor(n_processes) as threads:
        commands = [[sys.executable, "-c", script, scope, claims]] * n_processes
        for process in threads.map(run, commands):
            if process.returncode:
                raise OSError(process.stderr.strip() or "a compiling process was killed.")


def precompile(scope: str, folder: Path) -> None:
    """Compile the "common" or "all" kernels for this processor's tier, or a "release" for all."""
    supported = [tier for tier in TIERS if tier.is_supported]
    if not supported:
        raise SystemExit("Kernels can be precompiled only on ARMv8, or on x86-64 with AVX2.")
    if scope == "release" and supported != TIERS:
        raise SystemExit(f"The build runs the kernels, so a release needs {TIERS[0].cpu}.")
    for tier in supported if scope == "release" else supported[:1]:
        with tempfile.TemporaryDirectory() as cache:
            target = {"NUMBA_CPU_NAME": tier.cpu, "NUMBA_CPU_FEATURES": tier.features}
            warm_up(scope, NUMBA_CACHE_DIR=cache, **target)
            (compiled,) = Path(cache).glob(f"*/{tier.folder_name}")
            shutil.copytree(compiled, folder / compiled.name)


if __name__ == "__main__":
    precompile(sys.argv[1], Path(sys.argv[2]))
