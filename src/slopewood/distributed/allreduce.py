"""Sums across workers, over Dask's own connections and under its security settings.

The task that fits also drives its connections. Handing each message to the worker's own event
loop takes up to twice as long.
"""

import asyncio
import operator
import pickle
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, closing
from typing import Any

import distributed
import numpy as np
from distributed.comm import connect, get_local_address_for, listen
from distributed.protocol import to_serialize

from slopewood.errors import ClusterError

POLL_SECONDS = 0.5
_COPIED_BYTES = 2**16  # a larger array is sent from where it is


class BrokenLinkError(ClusterError):
    """Another worker has failed or gone, or the fit was called off."""


def open_queue(stack: ExitStack, client: Any, fit: str, purpose: object) -> Any:
    """A queue on the scheduler, which lasts while any process has it open."""
    return stack.enter_context(closing(distributed.Queue(f"slopewood-{fit}-{purpose}", client)))


def has_item(queue: Any, seconds: float) -> bool:
    """Wait for one. A `get` that timed out would fill the scheduler's log with errors."""
    start = time.monotonic()
    while not queue.qsize():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(waited / 2)
    return True


class AllReduceGroup:
    """One task's links to those of the other workers, for recursive doubling.

    Ranks beyond the largest power of two are served by a partner within it.
    """

    def __init__(self, fit: str, rank: int, addresses: Sequence[str]) -> None:
        self._fit = fit
        self.rank = rank
        self._addresses = addresses
        self._worker = distributed.get_worker()
        self._client = distributed.get_client()
        self._task = self._worker.state.tasks[self._worker.get_current_task()]
        core = 1 << (len(addresses).bit_length() - 1)
        n_levels = core.bit_length() - 1 if rank < core else 0
        self._levels = [rank ^ (1 << level) for level in range(n_levels)]
        self._outer = [rank ^ core] if rank ^ core < len(addresses) else []
        self._comms: dict[int, Any] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.call_later(POLL_SECONDS, self._watch)
        self._stack = ExitStack()
        self.n_bytes = self.n_sums = 0

    def check(self) -> None:
        """Stop if the client has cancelled the fit, or is gone."""
        if self._task.state not in ("executing", "long-running"):
            raise BrokenLinkError("the fit was called off.")

    def _watch(self) -> None:
        try:
            self.check()
            self._loop.call_later(POLL_SECONDS, self._watch)
        except BrokenLinkError:
            for task in asyncio.all_tasks(self._loop):
                task.cancel()

    def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self._loop.run_until_complete(work)
        except (OSError, asyncio.CancelledError) as error:
            raise BrokenLinkError(f"a link between workers broke ({error!r}).") from None

    def queue(self, purpose: object) -> Any:
        """One of this fit's queues. That of a rank says where its worker listens."""
        return open_queue(self._stack, self._client, self._fit, purpose)

    def take(self, queue: Any) -> Any:
        """Wait for a queue's next item."""
        while not has_item(queue, POLL_SECONDS):
            self.check()
        return queue.get()

    def _announce(self, address: str, n_callers: int) -> None:
        queue = self.queue(self.rank)
        for _ in range(n_callers):
            queue.put(address)

    async def _open(self) -> None:
        """Call the lower ranks. Listen, on the worker's own host, until the others have called."""
        worker = self._worker
        partners = [*self._levels, *self._outer]
        callers: dict[int, asyncio.Future[Any]] = defaultdict(self._loop.create_future)

        async def accept(comm: Any) -> None:
            fit, rank = await comm.read()
            if fit == self._fit:
                callers[rank].set_result(comm)
            else:
                comm.abort()

        here = get_local_address_for(worker.address)
        settings = worker.security.get_listen_args("worker")
        async with listen(here, accept, **settings) as listener:
            n_callers = sum(rank > self.rank for rank in partners)
            await asyncio.to_thread(self._announce, listener.contact_address, n_callers)
            for rank in sorted(partners):
                if rank < self.rank:
                    address = await asyncio.to_thread(lambda own: self.take(self.queue(own)), rank)
                    self._comms[rank] = await connect(address, **worker.connection_args)
                    await self._comms[rank].write((self._fit, self.rank))
                else:
                    self._comms[rank] = await callers[rank]
                self._comms[rank].allow_offload = False

    async def _swap(self, rank: int, *sent: Any, receives: bool = True) -> Any:
        """Once this returns, what was sent has left, and what came is this worker's own."""
        comm = self._comms[rank]
        received = None
        stream = getattr(comm, "stream", None)
        for value in sent:
            is_large = stream and type(value) is np.ndarray and value.nbytes > _COPIED_BYTES
            self.n_bytes += await comm.write(
                to_serialize(value) if is_large else pickle.dumps(value)
            )
        if receives:
            received = await comm.read()
        if stream and stream.writing():
            await stream.write(b"")
        return pickle.loads(received) if type(received) is bytes else received

    async def _all_reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        def fold(rank: int, other: Any) -> Any:
            is_alike = type(value) is type(other) is np.ndarray and value.dtype == other.dtype
            if combine is operator.add and is_alike:
                return np.add(value, other, out=other)  # as fresh pages cost more than the sum
            return combine(value, other) if self.rank < rank else combine(other, value)

        for rank in self._outer:
            if rank < self.rank:
                return await self._swap(rank, value)
            value = fold(rank, await self._swap(rank))
        for rank in self._levels:
            value = fold(rank, await self._swap(rank, value))
        for rank in self._outer:
            await self._swap(rank, value, receives=False)
        return value

    def all_reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """All workers' values, folded in the same order on each."""
        self.check()
        self.n_sums += 1
        if len(self._addresses) == 1:
            return value
        if not self._comms:
            self._run(self._open())
        return self._run(self._all_reduce(value, combine))

    async def _close(self) -> None:
        for comm in self._comms.values():
            comm.abort()

    def close(self) -> None:
        """End the links, which tells any worker that still waits on one."""
        self._loop.run_until_complete(self._close())
        self._loop.close()
        self._stack.close()
