"""The task scheduler, and fits on several threads."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from numba.core.compiler_lock import global_compiler_lock
from samples import saved_bytes, smooth, with_gaps
from scipy import sparse
from threadpoolctl import threadpool_limits

import slopewood as sw
from slopewood._runtime import parallel
from slopewood._runtime.parallel import ThreadPool, call_address, parallel_for
from slopewood.backends.cpu import histogram

X, Y = smooth(40_000, 36, noise=1)


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(parallel, "_usable_cores", lambda _: 8)
    with threadpool_limits(8, user_api="openmp"):
        yield


def count_run(task, thread, runs, job, yield_address):
    if (job + task) % 7 == 0:  # other threads get the core while this task is unfinished
        call_address(yield_address, 0, 0, 0)
    runs[job, task, thread] += 1


count_runs = parallel_for(count_run)


@numba.njit(nogil=True)
def run_jobs(queue, sizes, runs, yield_address):
    """Post jobs back to back, and return how many runs each had when its call returned."""
    n_finished = np.zeros_like(sizes)
    for job in range(len(sizes)):
        count_runs(queue, sizes[job], (runs, job, yield_address))
        for count in runs[job].flat:
            n_finished[job] += count
    return n_finished


def check_tiny_jobs(pool, seed):
    """Assert that each task runs once and in time. Returns the number that each thread ran."""
    sizes = np.random.default_rng(seed).integers(20, size=2000)
    runs = np.zeros((len(sizes), 20, pool.size), np.int8)
    n_finished = run_jobs(pool.queue, sizes, runs, parallel._YIELD_ADDRESS)
    np.testing.assert_array_equal(runs.sum(axis=2), np.arange(20) < sizes[:, None])
    np.testing.assert_array_equal(n_finished, sizes)
    return runs.sum(axis=(0, 1))


@pytest.mark.parametrize("n_threads", [2, 3, 2 * os.cpu_count() + 3])
def test_each_task_of_many_tiny_jobs_runs_exactly_once(n_threads):
    n_by_workers = 0
    with ThreadPool(n_threads) as pool:
        # The workers may start late on a busy machine, and the test is empty without them.
        for seed in range(10_000):
            n_by_workers += check_tiny_jobs(pool, seed)[1:].sum()
            if n_by_workers > 10_000:
                return
    pytest.fail("the workers ran almost no tasks")


def test_the_caller_runs_every_task_if_the_workers_have_not_started_or_have_stopped():
    pool = ThreadPool(5)
    assert not check_tiny_jobs(pool, 0)[1:].any()
    with pool:
        check_tiny_jobs(pool, 1)
    assert not check_tiny_jobs(pool, 2)[1:].any()


def test_idle_workers_block_and_the_next_jobs_wake_them():
    with ThreadPool(3) as pool:
        is_asleep = pool.queue[parallel._IS_ASLEEP :: parallel._STRIDE][1:]
        deadline = time.monotonic() + 60
        while not is_asleep.all():
            assert time.monotonic() < deadline
            time.sleep(0.001)
        assert any(check_tiny_jobs(pool, seed)[1:].any() for seed in range(10_000))


def test_only_the_active_threads_take_part():
    with ThreadPool(5, n_active=4) as pool:
        pool.activate(2)
        assert not any(check_tiny_jobs(pool, seed)[2:].any() for seed in range(20))


def test_python_tasks_keep_their_order_and_raise_the_earliest_error():
    def increment(number):
        time.sleep(0.001 * (number == 4))  # the later error comes first
        return {4: None, 17: "text"}.get(number, number) + 1

    with ThreadPool(4) as pool:
        assert parallel.map_tasks(pool.queue, abs, range(-50, 0)) == [*range(50, 0, -1)]
        with pytest.raises(TypeError, match="NoneType"):
            parallel.map_tasks(pool.queue, increment, range(20))


def fit_and_predict(seed=0):
    model = sw.BoostRegressor(n_estimators=25, subsample=0.8, n_jobs=2, random_state=seed)
    return model.fit(X, Y).predict(X)


@pytest.mark.parametrize(
    ("table", "settings"),
    [
        (X, {}),
        (X[:, :3], {"min_samples_leaf": 5, "max_depth": 11}),
        (with_gaps(X), {"growth": "leafwise", "subsample": 0.5, "colsample": 0.5}),
        (X[:3000], {"growth": "leafwise", "max_leaves": 200, "path_smooth": 5}),
        (X[:, :20], {"growth": "leafwise", "max_leaves": 9, "max_depth": 4, "linear_leaves": True}),
        (X, {"growth": "symmetric", "linear_leaves": True}),
        (sparse.csr_array(X * (X > 0.5)), {}),
        (pd.DataFrame(X[:, :4]).assign(kind=(X[:, 0] * 300).astype(int).astype(str)), {}),
    ],
)
def test_the_saved_model_is_the_same_at_any_thread_count(table, settings, tmp_path):
    y = np.digitize(Y[: table.shape[0]], [0, 2])
    models = (sw.BoostClassifier(n_estimators=3, n_jobs=n, **settings) for n in (1, 2, 3, 8))
    assert len({saved_bytes(model.fit(table, y), tmp_path) for model in models}) == 1


def test_the_size_of_the_l1_cache_does_not_change_the_model(monkeypatch):
    predictions = []
    for n_bytes in 2**15, 2**17:  # a panel takes two passes with the first, and one with the second
        monkeypatch.setattr(histogram, "_l1_bytes", lambda n_bytes=n_bytes: n_bytes)
        predictions.append(fit_and_predict())
    np.testing.assert_array_equal(*predictions)


def test_concurrent_callers_do_not_disturb_each_other():
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit_and_predict, range(4)))
    np.testing.assert_array_equal(together, [fit_and_predict(seed) for seed in range(4)])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_forked_child_can_fit(monkeypatch):
    before = fit_and_predict()
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(fit_and_predict()), daemon=True)
    child.start()
    np.testing.assert_array_equal(results.get(timeout=120), before)
    child.join()


def test_ctrl_c_ends_an_endless_fit_and_leaves_the_old_model_and_no_thread():
    model = sw.BoostRegressor(n_estimators=2, n_jobs=2).fit(X, Y)
    before, n_threads = model.predict(X), threading.active_count()
    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(n_estimators=10**9).fit(X, Y)
    timer.join()
    assert threading.active_count() <= n_threads
    np.testing.assert_array_equal(model.predict(X), before)


def test_n_jobs_follows_scikit_learn_and_a_workers_share(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert [parallel.count_threads(n) for n in (None, 2, 99, -1, -2)] == [3, 2, 8, 8, 7]


@pytest.mark.parametrize(
    ("user_api", "is_limited"), [(None, True), ("openmp", True), ("blas", False)]
)
def test_a_fit_keeps_to_threadpoolctls_limit_unless_n_jobs_is_set(
    monkeypatch, user_api, is_limited
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)

    def starts_threads(n_jobs):
        before, seen = threading.active_count(), []
        model = sw.BoostRegressor(
            n_estimators=1, n_jobs=n_jobs, callbacks=lambda _: seen.append(threading.active_count())
        )
        model.fit(*smooth(40_000))
        return seen[0] > before

    with threadpool_limits(1, user_api=user_api):
        assert starts_threads(None) != is_limited
        assert starts_threads(2)
    assert starts_threads(None)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")
def test_a_child_forked_while_another_thread_compiles_can_compile():
    is_compiling, is_forking = threading.Event(), threading.Event()

    def compile_until_the_fork():
        with global_compiler_lock:
            is_compiling.set()
            is_forking.wait()
            time.sleep(0.2)  # a fork that does not wait would find the lock held

    os.register_at_fork(before=is_forking.set)  # the latest hook runs first
    (thread := threading.Thread(target=compile_until_the_fork)).start()
    is_compiling.wait()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: numba.njit(lambda: 1)(), daemon=True
    )
    child.start()
    thread.join()
    child.join(120)
    assert child.exitcode == 0
