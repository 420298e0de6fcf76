"""Running independent fits side by side, which is faster than more threads within each tree."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from slopewood._runtime.parallel import ThreadPool
from slopewood.boosting.dataset import Dataset
from slopewood.boosting.trainer import FitContext
from slopewood.config.resolve import Config
from slopewood.losses.custom import UserLoss

Result = TypeVar("Result")

_ROWS_PER_THREAD = 50_000  # with fewer, the threads of one fit lose time to waiting for each other
# Between kernels a fit holds the GIL, for a larger share of its time the fewer rows it has.
_MAX_WORKERS, _ROWS_PER_WORKER = 8, 4000
_SPARE_BYTES = 2**27  # for the fits beyond the first two
_ROW_BYTES, _FEATURE_BYTES = 50, 2**18  # of one fit, for each output; the second is for histograms


def thread_shares(n_threads: int, n_fits: int) -> list[int]:
    """Divide some threads among some fits. Each gets at least one."""
    return [max((n_threads + i) // n_fits, 1) for i in reversed(range(n_fits))]


class Executor:
    """Runs fits in turn or, with several workers, side by side. The results are the same.

    The running fits share the threads, so the last one gets them all.
    """

    def __init__(self, context: FitContext, n_threads: int, n_workers: int) -> None:
        self.n_workers = n_workers
        self._context, self._n_threads = context, n_threads
        self._workers = ThreadPoolExecutor(n_workers)  # it starts no thread until it gets a task
        self._running: list[ThreadPool] = []
        self._idle: list[ThreadPool] = []
        self._pools = ExitStack()
        self._lock = threading.Lock()

    def submit(self, task: Callable[[FitContext], Result]) -> Future[Result]:
        """Start a task. Tasks start in the order in which they are submitted."""
        if self.n_workers > 1:
            return self._workers.submit(self._run, task)
        done = Future[Result]()
        done.set_result(task(self._context))
        return done

    def close(self) -> None:
        """Wait for the running tasks, and drop the others."""
        self._workers.shutdown(cancel_futures=True)
        self._pools.close()

    def _run(self, task: Callable[[FitContext], Result]) -> Result:
        with self._lock:
            if not self._idle:
                size = self._context.thread_pool.size
                self._idle.append(self._pools.enter_context(ThreadPool(size, n_active=1)))
            self._running.append(thread_pool := self._idle.pop())
            self._share_threads()
        try:
            return task(replace(self._context, thread_pool=thread_pool))
        finally:
            with self._lock:
                self._running.remove(thread_pool)
                self._idle.append(thread_pool)
                self._share_threads()

    def _share_threads(self) -> None:
        shares = thread_shares(self._n_threads, len(self._running))
        for thread_pool, n_threads in zip(self._running, shares, strict=True):
            thread_pool.activate(min(n_threads, thread_pool.size))


def _must_take_turns(context: FitContext, config: Config) -> bool:
    """Whether fits must run one at a time. The user's code need not be thread-safe."""
    metrics: Any = config.metric if isinstance(config.metric, list | tuple) else [config.metric]
    calls_out = any(map(callable, [*metrics, config.learning_rate])) or config.callbacks is not None
    is_custom = calls_out or isinstance(context.loss, UserLoss)
    is_on_gpu = config.device != "cpu"  # the current GPU is set separately in each thread
    return is_custom or is_on_gpu or config.checkpoint is not None


def _count_workers(context: FitContext, train: Dataset, n_threads: int) -> int:
    """How many fits to a training set should run at once."""
    n_rows, n_features = len(train.labels), train.table.schema.n_inputs
    n_bytes = context.loss.n_outputs * (_ROW_BYTES * n_rows + _FEATURE_BYTES * n_features)
    limits = _MAX_WORKERS, 2 + n_rows // _ROWS_PER_WORKER, 2 + _SPARE_BYTES // n_bytes
    return max(min(n_threads // max(n_rows // _ROWS_PER_THREAD, 1), *limits), 1)


@contextmanager
def open_executor(
    context: FitContext, train: Dataset, config: Config, n_threads: int
) -> Iterator[Executor]:
    """An executor whose workers, if it has several, take the place of the context's threads."""
    takes_turns = _must_take_turns(context, config) or not train.labels.comm.is_local
    n_workers = 1 if takes_turns else _count_workers(context, train, n_threads)
    executor = Executor(context, n_threads, n_workers)
    try:
        yield executor
    finally:
        was_stopped = context.clock.is_stopped
        context.clock.is_stopped = True  # after an error or Ctrl-C, this ends the running fits
        executor.close()
        context.clock.is_stopped = was_stopped
