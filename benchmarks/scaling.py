"""An upper bound on a fit's speed-up on more cores than this machine has. It is not a timing.

    python benchmarks/scaling.py [--cases medium,auc] [--cores 16,64] [--repeats 3]

The fit plans its work for that many cores, and then runs every task on one thread and times it. A
parallel job is charged the larger of its longest task and its total over the threads that it can
use, plus the time to dispatch a job, which is first measured on this machine's cores. Everything
else is charged in full, including the starting of threads. Cache traffic and memory bandwidth are
free, so real machines gain less. The bound is the time on one thread over that critical path.

Python tasks that run at once, such as the default's fits, share the threads equally. They take at
least the sum of the times for which they hold the GIL, which a timer signal samples. The script
needs Linux.
"""

import argparse
import ctypes
import signal
import sys
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numba
import numpy as np
from llvmlite import ir
from shapes import dense

import slopewood as sw
from slopewood._runtime import parallel
from slopewood._runtime.parallel import N_ACTIVE, RUNNER, ThreadPool, call_address
from slopewood._runtime.simd import primitive
from slopewood.automl import executor

PLAIN = {"n_estimators": 100, "max_depth": 6, "growth": "depthwise", "linear_leaves": False}
LEAFWISE = {"n_estimators": 50, "growth": "leafwise", "max_leaves": 255, "max_depth": None}
# Rows, columns, rows of the eval_set, and settings.
CASES = {
    "tall": (1_000_000, 28, 0, PLAIN),
    "medium": (100_000, 30, 0, PLAIN),
    "eval_set": (100_000, 30, 20_000, PLAIN),
    "auc": (100_000, 30, 20_000, PLAIN | {"metric": "auc"}),
    "255_leaves": (100_000, 30, 0, PLAIN | LEAFWISE),
    "linear": (100_000, 30, 0, PLAIN | {"growth": "symmetric", "linear_leaves": True}),
    "default": (100_000, 30, 0, {}),
}
# Running totals, with times in clock ticks, and the number of threads that jobs are planned for.
# `RERUN` is the time spent on running tasks a second time, which is no part of a fit's cost.
WORK, PATH, N_JOBS, N_SAMPLES, N_WITH_GIL, RERUN, N_THREADS = range(7)
TOTALS = np.zeros(7)


@primitive
def ticks(_):
    def emit(context, builder, signature, args):
        kind = ir.FunctionType(ir.IntType(64), [])
        return builder.call(builder.module.declare_intrinsic("llvm.readcyclecounter", (), kind), [])

    return numba.int64(), emit


@primitive
def floats_at(_, address):
    kind = numba.types.CPointer(numba.float64)

    def emit(context, builder, signature, args):
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(numba.int64), emit


ADDRESS = TOTALS.ctypes.data
now = numba.njit(lambda: ticks())


@numba.cfunc("void(int64, int64, int64)")
def run_and_time(function, arguments, n_tasks):
    totals, start, longest = floats_at(ADDRESS), ticks(), 0
    before = start
    for task in range(n_tasks):
        call_address(function, arguments, task, 0)
        after = ticks()
        longest, before = max(longest, after - before), after
    n_threads = min(totals[N_THREADS], n_tasks)
    totals[WORK] += before - start
    totals[PATH] += max(longest, (before - start) / max(n_threads, 1))
    totals[N_JOBS] += n_threads > 1


holds_gil = ctypes.CFUNCTYPE(ctypes.c_int)(("PyGILState_Check", ctypes.pythonapi))


@numba.cfunc("void(int32)")
def sample_gil(_):
    totals = floats_at(ADDRESS)
    totals[N_SAMPLES] += 1
    totals[N_WITH_GIL] += holds_gil()


@parallel.parallel_for
def meet(task, thread, flags, job):
    """Each task waits for the next, so that every thread must take part."""
    parallel._atomic_store(flags, 16 * task, job)
    while task == 0 and parallel._atomic_load(flags, len(flags) - 16) != job:
        pass


@numba.njit(nogil=True)
def time_jobs(queue, flags, times):
    for job in range(len(times)):
        start = ticks()
        meet(queue, len(flags) // 16, (flags, job + 1))
        times[job] = ticks() - start


def dispatch_ticks():
    """The median time of an empty job that all cores take part in."""
    times = np.zeros(100_000)
    with ThreadPool(parallel.count_threads(None)) as pool:
        time_jobs(pool.queue, np.zeros(16 * pool.size, np.int64), times)
    return np.median(times)


class Cost(NamedTuple):
    """What one call took, in ticks."""

    elapsed: float
    work: float  # in parallel jobs
    path: float  # of those jobs
    n_jobs: float
    n_samples: float
    n_with_gil: float

    def on(self, n_threads, dispatch):
        """The time with some of the threads that were planned for."""
        jobs = max(self.path, self.work / n_threads) + self.n_jobs * dispatch * (n_threads > 1)
        return self.elapsed - self.work + jobs


@contextmanager
def sampling_gil(period):
    """A sample takes about 15 µs, which is charged to the fit."""
    outer_timer = signal.setitimer(signal.ITIMER_REAL, period, period)
    yield
    signal.setitimer(signal.ITIMER_REAL, *outer_timer)


def timed(function, *args):
    before, start = TOTALS.copy(), now()
    result = function(*args)
    elapsed, added = now() - start, TOTALS - before
    return result, Cost(elapsed - added[RERUN], *added[:RERUN])


def charge_concurrent(costs, n_at_once, n_threads, dispatch):
    """Count tasks that were run in turn as one job, in which those running share the threads.

    Each task has a list of costs, one for each number of threads that it was planned for.
    """
    waiting, running, path = list(costs), [], 0.0
    while waiting or running:
        while waiting and len(running) < n_at_once:
            running.append([waiting.pop(0), 1.0])  # with the share of it that is left
        shares = executor.thread_shares(n_threads, len(running))
        times = [
            min(cost.on(n, dispatch) for cost in plans)
            for (plans, _), n in zip(running, shares, strict=True)
        ]
        step = min(whole * left for whole, (_, left) in zip(times, running, strict=True))
        for whole, task in zip(times, running, strict=True):
            task[1] -= step / whole
        running, path = [task for task in running if task[1] > 1e-9], path + step
    first = Cost(*np.sum([plans[0] for plans in costs], axis=0))
    total = Cost(*np.sum([cost for plans in costs for cost in plans], axis=0))
    gil_share = first.n_with_gil / first.n_samples if first.n_samples else 1.0
    TOTALS[RERUN] += total.elapsed - first.elapsed
    TOTALS[WORK] += first.elapsed - total.work
    TOTALS[PATH] += max(path, gil_share * first.elapsed) - total.path
    TOTALS[N_JOBS] -= total.n_jobs


def simulated_cores(n_cores, dispatch):
    """A context in which fits plan for `n_cores`, and time their tasks on this thread."""
    real_activate, real_map = ThreadPool.activate, parallel.map_tasks

    def activate(pool, n_threads):
        real_activate(pool, n_threads)
        pool.queue[RUNNER], TOTALS[N_THREADS] = run_and_time.address, n_threads

    def map_tasks(queue, function, items):
        if (n_threads := int(queue[N_ACTIVE])) == 1 or len(items) < 2:
            return real_map(queue, function, items)
        with sampling_gil(1.5e-4):
            timings = [timed(function, item) for item in items]
        charge_concurrent([[cost] for _, cost in timings], n_threads, n_threads, dispatch)
        return [result for result, _ in timings]

    class Workers:
        """Stands in for an executor's threads. A task runs when its result is first needed.

        It runs twice: planned for its first share of the threads, and planned for all of them.
        """

        def __init__(self, owner):
            self.owner, self.pending, self.costs = owner, [], []

        def submit(self, run, task):
            if not self.pending:  # the earlier tasks were awaited before this one was known
                self.charge()
            self.pending.append((future := Future(), run, task))
            future.result = lambda: self.result_of(future)
            return future

        def result_of(self, wanted):
            while not wanted.done():
                future, run, task = self.pending.pop(0)
                if future.set_running_or_notify_cancel():
                    n_tasks = len(self.costs) + 1 + len(self.pending)
                    self.owner._n_threads = n_cores // min(self.owner.n_workers, n_tasks) or 1
                    with sampling_gil(1e-3):
                        result, cost = timed(run, task)
                    self.owner._n_threads = n_cores
                    self.costs.append([cost, timed(run, task)[1]])
                    future.set_result(result)
            self.pending = [task for task in self.pending if not task[0].cancelled()]
            return Future.result(wanted)

        def charge(self):
            if self.costs:
                charge_concurrent(self.costs, self.owner.n_workers, n_cores, dispatch)
            self.costs = []

        def shutdown(self, cancel_futures):
            self.charge()

    class Executor(executor.Executor):
        def __init__(self, *args):
            super().__init__(*args)
            self._workers = Workers(self)

    stack = ExitStack()
    for target, name, replacement in [
        (parallel, "_usable_cores", lambda _: n_cores),
        (parallel, "_work", lambda *_: None),
        (ThreadPool, "activate", activate),
        (executor, "Executor", Executor),
        *[
            (module, "map_tasks", map_tasks)
            for module in list(sys.modules.values())
            if getattr(module, "__dict__", {}).get("map_tasks") is real_map
        ],
    ]:
        stack.enter_context(patch.object(target, name, replacement))
    ctypes.CDLL(None).signal(signal.SIGALRM.value, ctypes.c_void_p(sample_gil.address))
    return stack


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", default=",".join(CASES))
    parser.add_argument("--cores", default="16,64")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dispatch", type=float, help="in µs, in place of the measured time")
    args = parser.parse_args()
    cores = [1, *map(int, args.cores.split(","))]
    start = now(), time.perf_counter()
    time.sleep(0.1)
    per_second = (now() - start[0]) / (time.perf_counter() - start[1])
    dispatch = dispatch_ticks() if args.dispatch is None else args.dispatch * per_second / 1e6
    print(f"Each parallel job is charged {1e6 * dispatch / per_second:.2f} µs.")
    print("| Fit | One thread, s |", *(f"Bound at {n} |" for n in cores[1:]), "Serial | Jobs |")
    print("|---" * (len(cores) + 3) + "|")
    for name in args.cases.split(","):
        n_rows, n_columns, n_scored, settings = CASES[name]
        rng = np.random.default_rng(0)
        X, signal = dense(n_rows + n_scored, n_columns, rng)
        y = signal + rng.logistic(size=len(X)) > np.median(signal)
        extra = {"eval_set": (X[n_rows:], y[n_rows:])} if n_scored else {}
        sw.BoostClassifier(**settings).fit(X[:5000], y[:5000], **extra)
        costs = {n: [] for n in cores}
        for n in cores * args.repeats:
            model = sw.BoostClassifier(n_jobs=n, **settings)
            with simulated_cores(n, dispatch):
                _, cost = timed(lambda: model.fit(X[:n_rows], y[:n_rows], **extra))  # noqa: B023
            costs[n].append((cost.on(n, dispatch), cost))
        paths = [min(costs[n])[0] for n in cores]
        first = min(costs[cores[1]])[1]
        cells = [name.replace("_", " "), f"{paths[0] / per_second:.2f}"]
        cells += [f"{paths[0] / path:.1f}" for path in paths[1:]]
        cells += [f"{(first.elapsed - first.work) / paths[0]:.1%}", f"{first.n_jobs:,.0f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
