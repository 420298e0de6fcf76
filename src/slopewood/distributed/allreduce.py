"""All-reduce between workers, over Dask's connections and with its security settings.

The task that fits the model also runs the connections' event loop. Handing each message to the
worker's main event loop takes up to twice as long.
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
_MAX_PICKLED_BYTES = 2**16  # a larger array is sent straight from its buffer, without a copy


class BrokenLinkError(ClusterError):
    """Another worker has failed or left, or the fit was cancelled."""


def open_queue(stack: ExitStack, client: Any, fit_id: str, purpose: object) -> Any:
    """A queue on the scheduler, which lasts while any process has it open."""
    return stack.enter_context(closing(distributed.Queue(f"slopewood-{fit_id}-{purpose}", client)))


def has_item(queue: Any, seconds: float) -> bool:
    """Wait up to `seconds` for an item. A `get` that timed out would log a scheduler error."""
    start = time.monotonic()
    while not queue.qsize():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(waited / 2)
    return True


class AllReduceGroup:
    """One worker's connections to the others, for all-reduce by recursive doubling.

    The ranks below the largest power of two exchange values pairwise, once for each bit of the
    rank. Each higher rank sends its value to an outer partner among them, and gets the result back.
    """

    def __init__(self, fit_id: str, rank: int, addresses: Sequence[str]) -> None:
        self._fit_id = fit_id
        self.rank = rank
        self._addresses = addresses
        self._worker = distributed.get_worker()
        self._client = distributed.get_client()
        self._task = self._worker.state.tasks[self._worker.get_current_task()]
        n_inner = 1 << (len(addresses).bit_length() - 1)
        n_bits = n_inner.bit_length() - 1 if rank < n_inner else 0
        self._partners = [rank ^ (1 << bit) for bit in range(n_bits)]
        self._outer_partners = [rank ^ n_inner] if rank ^ n_inner < len(addresses) else []
        self._connections: dict[int, Any] = {}
        self._loop = asyncio.new_event_loop()
        self._loop.call_later(POLL_SECONDS, self._poll_for_cancellation)
        self._stack = ExitStack()
        self.n_bytes = self.n_sums = 0

    def check(self) -> None:
        """Raise if the client has cancelled the fit or disconnected."""
        if self._task.state not in ("executing", "long-running"):
            raise BrokenLinkError("the fit was called off.")

    def _poll_for_cancellation(self) -> None:
        try:
            self.check()
            self._loop.call_later(POLL_SECONDS, self._poll_for_cancellation)
        except BrokenLinkError:
            for task in asyncio.all_tasks(self._loop):
                task.cancel()

    def _run(self, work: Coroutine[Any, Any, Any]) -> Any:
        try:
            return self._loop.run_until_complete(work)
        except (OSError, asyncio.CancelledError) as error:
            raise BrokenLinkError(f"a link between workers broke ({error!r}).") from None

    def queue(self, purpose: object) -> Any:
        """One of this fit's queues. The queue named after a rank holds that worker's address."""
        return open_queue(self._stack, self._client, self._fit_id, purpose)

    def take(self, queue: Any) -> Any:
        """Wait for a queue's next item."""
        while not has_item(queue, POLL_SECONDS):
            self.check()
        return queue.get()

    def _announce(self, address: str, n_callers: int) -> None:
        queue = self.queue(self.rank)
        for _ in range(n_callers):
            queue.put(address)

    def _address_of(self, rank: int) -> str:
        return self.take(self.queue(rank))

    async def _connect(self) -> None:
        """Connect to the lower-ranked partners, and accept the higher-ranked ones' connections."""
        worker = self._worker
        partners = [*self._partners, *self._outer_partners]
        callers: dict[int, asyncio.Future[Any]] = defaultdict(self._loop.create_future)

        async def accept(connection: Any) -> None:
            fit_id, rank = await connection.read()
            if fit_id == self._fit_id:
                callers[rank].set_result(connection)
            else:
                connection.abort()

        local_address = get_local_address_for(worker.address)
        settings = worker.security.get_listen_args("worker")
        async with listen(local_address, accept, **settings) as listener:
            n_callers = sum(rank > self.rank for rank in partners)
            await asyncio.to_thread(self._announce, listener.contact_address, n_callers)
            for rank in sorted(partners):
                if rank < self.rank:
                    address = await asyncio.to_thread(self._address_of, rank)
                    self._connections[rank] = await connect(address, **worker.connection_args)
                    await self._connections[rank].write((self._fit_id, self.rank))
                else:
                    self._connections[rank] = await callers[rank]
                self._connections[rank].allow_offload = False

    async def _exchange(self, rank: int, tag: str, *sent: Any, receives: bool = True) -> Any:
        """Send a partner any value, and receive its value for the same collective call.

        On return the sent buffer may be reused, and the received one may be overwritten.
        """
        connection = self._connections[rank]
        stream = getattr(connection, "stream", None)
        for value in sent:
            is_large = stream and type(value) is np.ndarray and value.nbytes > _MAX_PICKLED_BYTES
            message = (tag, to_serialize(value)) if is_large else pickle.dumps((tag, value))
            self.n_bytes += await connection.write(message)
        reply = await connection.read() if receives else (tag, None)
        their_tag, received = pickle.loads(reply) if type(reply) is bytes else reply
        if stream and stream.writing():
            await stream.write(b"")
        if their_tag != tag:
            raise ClusterError(
                f"the workers are out of step: the worker at {self._addresses[self.rank]} is in "
                f"{tag}, but the worker at {self._addresses[rank]} is in {their_tag}. Check that "
                "all workers have the same version of slopewood."
            )
        return received

    async def _all_reduce(self, value: Any, combine: Callable[[Any, Any], Any], tag: str) -> Any:
        def fold(rank: int, other: Any) -> Any:
            is_alike = type(value) is type(other) is np.ndarray and value.dtype == other.dtype
            if combine is operator.add and is_alike:
                # In place, because allocating new pages would cost more than the addition.
                return np.add(value, other, out=other)
            return combine(value, other) if self.rank < rank else combine(other, value)

        for rank in self._outer_partners:
            if rank < self.rank:
                return await self._exchange(rank, tag, value)
            value = fold(rank, await self._exchange(rank, tag))
        for rank in self._partners:
            value = fold(rank, await self._exchange(rank, tag, value))
        for rank in self._outer_partners:
            await self._exchange(rank, tag, value, receives=False)
        return value

    def all_reduce(self, value: Any, combine: Callable[[Any, Any], Any], tag: str) -> Any:
        """Combine all workers' values, in the same order on each. All must give the same tag."""
        self.check()
        self.n_sums += 1
        if len(self._addresses) == 1:
            return value
        if not self._connections:
            self._run(self._connect())
        return self._run(self._all_reduce(value, combine, tag))

    async def _close(self) -> None:
        for connection in self._connections.values():
            connection.abort()

    def close(self) -> None:
        """Close the connections, which wakes any worker that still waits on one."""
        self._loop.run_until_complete(self._close())
        self._loop.close()
        self._stack.close()
