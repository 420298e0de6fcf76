"""A team of threads that lives for one fit or one prediction.

No thread or lock outlives a call, so forked children and concurrent callers share nothing.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Self, TypeVar

import joblib
import numpy as np

from slopewood.spread import CLOSED, LINE, N_MEMBERS, RANGES, YIELD, Board, serve

Item = TypeVar("Item")
Result = TypeVar("Result")

_NAP_SECONDS = 2e-4


@cache
def _usable_cores() -> int:
    """Cores that affinity and a container's quota allow."""
    return int(joblib.cpu_count())


def count_threads(n_jobs: int | None) -> int:
    """Threads for `n_jobs`, which may count back from all cores as in scikit-learn."""
    cores = _usable_cores()
    if n_jobs is None:
        # joblib's and Dask's workers state their share of the machine in this variable.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(cores, int(share) or cores) if share.isdecimal() else cores
    return min(n_jobs, cores) if n_jobs > 0 else max(1, cores + 1 + n_jobs)


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def new_board(n_members: int) -> Board:
    """An empty board. Nothing writes to one that has a single member."""
    board = np.zeros(RANGES + LINE * n_members, np.int64)
    board[N_MEMBERS], board[YIELD] = n_members, _yield_address()
    return board


SOLO = new_board(1)


class Team:
    """Within a `with` block, helpers take tasks that kernels post on `board`."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.board = new_board(size)
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        try:
            for member in range(1, self.size):
                helper = threading.Thread(target=self._help, args=(member,), daemon=True)
                helper.start()
                self._helpers.append(helper)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.dismiss()

    def dismiss(self) -> None:
        """End the helpers. Whoever posts tasks after this does them all."""
        self.board[CLOSED] = 1
        for helper in self._helpers:
            helper.join()

    def _help(self, member: int) -> None:
        serve(self.board, member)
        while not self.board[CLOSED]:
            time.sleep(_NAP_SECONDS)
            serve(self.board, member)


def map_threads(
    function: Callable[[Item], Result], items: Sequence[Item], n_threads: int
) -> list[Result]:
    """Map Python code that spends its time outside the GIL."""
    if n_threads == 1 or len(items) < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(n_threads) as pool:
        return list(pool.map(function, items))
