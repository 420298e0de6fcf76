"""Runs a kernel as Python, and fails on errors that Numba's simulator does not detect.

These are a race between threads, a barrier that only some threads reach, and a negative index.
New shared memory holds rubbish, and blocks and threads run in a shuffled order.
"""

import functools
import random
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from greenlet import getcurrent, greenlet
from numba import cuda

from slopewood.losses import base

RUBBISH = 0xA5
READ, WRITE, ATOMIC = range(3)
CLASHES = {READ: (WRITE, ATOMIC), WRITE: (READ, WRITE, ATOMIC), ATOMIC: (READ, WRITE)}
now = SimpleNamespace(who=None)  # the running block, its barriers so far, and the thread


def reinterpret(value):
    is_float = isinstance(value, float)
    return np.float64(value).view(np.int64) if is_float else np.int64(value).view(np.float64)


def python_primitives():
    """Replace the one LLVM primitive in the code that kernels share, as Python cannot call it."""
    return mock.patch.object(base, "reinterpret", reinterpret)


class Log:
    """For each kind of access to each place, the first thread that no barrier has since passed."""

    def __init__(self):
        self.seen = {}, {}, {}

    def touch(self, place, kind):
        block, barrier, thread = who = now.who
        for other in CLASHES[kind]:
            earlier = self.seen[other].get(place)
            if earlier and (
                earlier[0] != block or (earlier[1] == barrier and earlier[2] != thread)
            ):
                raise AssertionError(f"a race between {earlier} and {who}")
        earlier = self.seen[kind].get(place)
        if not earlier or (earlier[0] == block and earlier[1] != barrier):
            self.seen[kind][place] = who


def widened(value):
    """Numba computes with 64 bits, whatever an element's type."""
    return int(value) if isinstance(value, np.integer) and value.dtype != np.uint64 else value


class Fields:
    def __init__(self, record, address, log):
        vars(self).update(record=record, address=address, log=log)

    def __getattr__(self, name):
        value, place = self.record[name], self.address + self.record.dtype.fields[name][1]
        if isinstance(value, np.void):
            return Fields(value, place, self.log)
        if isinstance(value, np.ndarray):
            return Watched.at(value, place, self.log)
        self.log.touch(place, READ)
        return widened(value)

    def __setattr__(self, name, value):
        self.log.touch(self.address + self.record.dtype.fields[name][1], WRITE)
        self.record[name] = value

    def touch_all(self, kind):
        for _, offset in self.record.dtype.fields.values():
            self.log.touch(self.address + offset, kind)


class Watched:
    """An array, with each element's address."""

    def __init__(self, array, places, log):
        self.array, self.places, self.log, self.shape = array, places, log, array.shape

    @classmethod
    def at(cls, array, address, log):
        return cls(
            array, address + array.itemsize * np.arange(array.size).reshape(array.shape), log
        )

    def __len__(self):
        return len(self.array)

    def place(self, index):
        for part in index if type(index) is tuple else (index,):
            assert type(part) is slice or part >= 0, "a negative index"
        return self.places[index]

    def __getitem__(self, index):
        place, value = self.place(index), self.array[index]
        if type(place) is np.ndarray:
            return Watched(value, place, self.log)
        if type(value) is np.void:
            return Fields(value, int(place), self.log)
        self.log.touch(int(place), READ)
        return widened(value)

    def __setitem__(self, index, value):
        if isinstance(value, Fields):
            value.touch_all(READ)
            self[index].touch_all(WRITE)
            value = value.record
        else:
            self.log.touch(int(self.place(index)), WRITE)
        self.array[index] = value


def atomic(operation):
    def update(target, index, value):
        target.log.touch(int(target.place(index)), ATOMIC)
        # As a Python integer, so that NumPy refuses a result that overflows.
        target.array[index] = operation(int(target.array[index]), int(value))

    return update


def rubbish(shape, dtype, log, address=0):
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[:] = RUBBISH
    return Watched.at(array, address, log)


def barrier():
    frame, path = sys._getframe(1), []
    while frame:
        path.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    getcurrent().parent.switch(path)


class Launch:
    """One launch of a kernel."""

    def __init__(self, function, n_blocks, n_threads):
        self.function, self.n_blocks, self.n_threads = function, n_blocks, n_threads
        self.block, self.thread = SimpleNamespace(x=0), SimpleNamespace(x=0)
        self.random = random.Random(n_blocks)

    def shared_array(self, shape, dtype):
        caller = sys._getframe(1)
        if (key := (caller.f_code, caller.f_lasti)) not in self.shared:
            self.shared[key] = rubbish(shape, dtype, Log())
        return self.shared[key]

    def run_thread(self, args):
        with np.errstate(all="ignore"):
            self.function(*args)

    def run_block(self, args):
        self.shared, n_barriers = {}, 0
        threads = [
            greenlet(functools.partial(self.run_thread, args)) for _ in range(self.n_threads)
        ]
        while not threads[0].dead:
            stops = []
            for thread in self.random.sample(range(self.n_threads), self.n_threads):
                self.thread.x, now.who = thread, (self.block.x, n_barriers, thread)
                stops.append(threads[thread].switch())
            assert stops.count(stops[0]) == len(stops), "threads part ways at a barrier"
            n_barriers += 1

    def run(self, *args):
        names = {
            "threadIdx": self.thread,
            "blockIdx": self.block,
            "blockDim": SimpleNamespace(x=self.n_threads),
            "gridDim": SimpleNamespace(x=self.n_blocks),
            "grid": lambda _: self.block.x * self.n_threads + self.thread.x,
            "syncthreads": barrier,
            "popc": lambda bits: int(bits).bit_count(),
            "shared": SimpleNamespace(array=self.shared_array),
            "local": SimpleNamespace(array=lambda shape, dtype: rubbish(shape, dtype, Log())),
            "atomic": SimpleNamespace(add=atomic(int.__add__), min=atomic(min), max=atomic(max)),
        }
        with mock.patch.dict(vars(cuda), names):
            for block in self.random.sample(range(self.n_blocks), self.n_blocks):
                self.block.x = block
                self.run_block(args)


def run_kernel(function, n_blocks, n_threads, args, as_numpy):
    """`as_numpy` gives the host memory behind a device array."""
    log = Log()

    def watched(value):
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(map(watched, value))
        if cuda.is_cuda_array(value):
            array = as_numpy(value)
            return Watched.at(array, array.ctypes.data, log)
        return np.float64(value) if isinstance(value, float) else widened(value)

    with python_primitives():
        Launch(function, n_blocks, n_threads).run(*watched(args))
