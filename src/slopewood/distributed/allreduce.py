"""All-reduce between workers, over sockets of their own that use Dask's security settings."""

import operator
import pickle
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any

import dask
import distributed
import numpy as np
from distributed.comm import get_address_host, parse_address

from slopewood.distributed.link import POLL_SECONDS, Link
from slopewood.errors import ClusterError

_LENGTH_BYTES = 8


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


def _packed(value: Any, shares_array: bool) -> list[bytes | memoryview]:
    """A message: any array's own memory, a pickle, and the pickle's length."""
    buffers: list[pickle.PickleBuffer] = []
    # Protocol 4 makes every array writeable, so that Numba does not compile its kernels again.
    settings: Any = {"protocol": 5, "buffer_callback": buffers.append} if shares_array else {}
    pickled = pickle.dumps(value, **{"protocol": 4} | settings)
    return [*(buffer.raw() for buffer in buffers), pickled, len(pickled).to_bytes(_LENGTH_BYTES)]


def _unpacked(message: memoryview) -> Any:
    start = len(message) - _LENGTH_BYTES - int.from_bytes(message[-_LENGTH_BYTES:])
    return pickle.loads(message[start:], buffers=[message[:start]])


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
        self._links: dict[int, Link] = {}
        self._stack = ExitStack()
        self.n_bytes = self.n_sums = 0

    def check(self) -> None:
        """Raise if the client has cancelled the fit or disconnected."""
        if self._task.state not in ("executing", "long-running"):
            raise BrokenLinkError("the fit was called off.")

    def queue(self, purpose: object) -> Any:
        """One of this fit's queues. The queue named after a rank holds that worker's address."""
        return open_queue(self._stack, self._client, self._fit_id, purpose)

    def take(self, queue: Any) -> Any:
        """Wait for a queue's next item."""
        while not has_item(queue, POLL_SECONDS):
            self.check()
        return queue.get()

    def _link(self, connected: socket.socket, is_server: bool) -> Link:
        """A link over a socket, with TLS if the worker itself uses that."""
        if parse_address(self._worker.address)[0] in ("tls", "wss"):
            security = self._worker.security
            settings = security.get_listen_args if is_server else security.get_connection_args
            context = settings("worker")["ssl_context"]
            connected = context.wrap_socket(connected, is_server, do_handshake_on_connect=False)
        return self._stack.enter_context(closing(Link(connected, self.check)))

    def _greeting(self, rank: int) -> bytes:
        """A caller's first message. Nothing is unpickled from one that lacks the fit's ID."""
        return f"{self._fit_id} {rank}".encode()

    def _accept(self, listener: socket.socket, callers: dict[bytes, int], seconds: float) -> None:
        """Take one connection, and keep it if it greets as one of the callers in time."""
        link = self._link(listener.accept()[0], is_server=True)
        deadline = time.monotonic() + seconds

        def check() -> None:
            self.check()
            if time.monotonic() > deadline:
                raise TimeoutError

        link.check = check
        try:
            rank = callers.pop(bytes(link.exchange([], max(map(len, callers)))))
            self._links[rank], link.check = link, self.check
        except (OSError, KeyError):
            link.close()

    def _connect(self) -> None:
        """Connect to the lower-ranked partners, and accept the higher-ranked ones' connections."""
        partners, own = sorted([*self._partners, *self._outer_partners]), self._worker.address
        callers = {self._greeting(rank): rank for rank in partners if rank > self.rank}
        seconds = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        host = "127.0.0.1" if parse_address(own)[0] == "inproc" else get_address_host(own)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, 0), family=family) as listener:
            queue = self.queue(self.rank)
            for _ in callers:
                queue.put(listener.getsockname()[:2])
            for rank in partners[: len(partners) - len(callers)]:
                connected = socket.create_connection(tuple(self.take(self.queue(rank))), seconds)
                self._links[rank] = self._link(connected, is_server=False)
                self._links[rank].exchange([self._greeting(self.rank)], None)
            listener.settimeout(POLL_SECONDS)
            while callers:
                self.check()
                with suppress(TimeoutError):
                    self._accept(listener, callers, seconds)

    def _exchange(
        self, rank: int, tag: str, *sent: Any, receives: bool = True, borrows: bool = False
    ) -> Any:
        """Send a partner any value, and receive its value for the same collective call.

        If it `borrows`, the value is an array, and the result lasts only until the next exchange.
        """
        parts = _packed((tag, *sent), borrows) if sent else []
        self.n_bytes += sum(map(len, parts))
        reply = self._links[rank].exchange(parts, sys.maxsize if receives else None)
        their_tag, received = _unpacked(reply) if receives else (tag, None)
        if their_tag != tag:
            raise ClusterError(
                f"the workers are out of step: the worker at {self._addresses[self.rank]} is in "
                f"{tag}, but the worker at {self._addresses[rank]} is in {their_tag}. Check that "
                "all workers have the same version of slopewood."
            )
        return received

    def _all_reduce(self, value: Any, combine: Callable[[Any, Any], Any], tag: str) -> Any:
        in_place = combine is operator.iadd
        exchange = partial(self._exchange, borrows=in_place)

        def fold(rank: int, other: Any) -> Any:
            if in_place:
                return np.add(value, other, out=value if value.dtype == other.dtype else None)
            return combine(value, other) if self.rank < rank else combine(other, value)

        for rank in self._outer_partners:
            if rank < self.rank:
                return exchange(rank, tag, value)
            value = fold(rank, exchange(rank, tag))
        for rank in self._partners:
            value = fold(rank, exchange(rank, tag, value))
        for rank in self._outer_partners:
            exchange(rank, tag, value, receives=False)
        return value

    def all_reduce(self, value: Any, combine: Callable[[Any, Any], Any], tag: str) -> Any:
        """Combine all workers' values, in the same order on each. All must give the same tag.

        With `operator.iadd`, the value is an array that may be overwritten, and the result lasts
        only until the next call.
        """
        self.check()
        self.n_sums += 1
        if len(self._addresses) == 1:
            return value
        try:
            if not self._links:
                self._connect()
            return self._all_reduce(value, combine, tag)
        except OSError as error:
            raise BrokenLinkError(f"a link between workers broke ({error!r}).") from None

    def close(self) -> None:
        """Close the links, which wakes any worker that still waits on one."""
        self._stack.close()
