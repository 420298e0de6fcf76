"""Sums across workers, over Dask's own connections to the ports that workers already have."""

import asyncio
import queue
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import distributed
from distributed.comm import CommClosedError, connect
from distributed.protocol import to_serialize

from slopewood.errors import ClusterError

_OPERATION = "slopewood_link"
_CLOSED = object()
POLL_SECONDS = 0.5
# By fit, receiver and sender. Workers that are threads of one process share this.
_INBOXES: dict[tuple[str, int, int], queue.SimpleQueue[Any]] = {}


class BrokenLinkError(ClusterError):
    """Another worker has failed or gone, or the fit was called off."""


@dataclass(frozen=True)
class _Message:
    """Dask pickles this whole, where it would take a list apart."""

    value: Any


def _inbox(route: tuple[str, int, int]) -> queue.SimpleQueue[Any]:
    return _INBOXES.setdefault(route, queue.SimpleQueue())


async def _listen(comm: Any, fit: str, receiver: int, sender: int) -> None:
    inbox = _inbox((fit, receiver, sender))
    try:
        with suppress(CommClosedError):
            while True:
                inbox.put((await comm.read()).value)
    finally:
        inbox.put(_CLOSED)
        comm.abort()


def accept_links(dask_worker: Any) -> None:
    """Let other workers open links to this one."""
    dask_worker.handlers[_OPERATION] = _listen


class Links:
    """One task's links to those of the other workers."""

    def __init__(self, fit: str, rank: int, addresses: Sequence[str]) -> None:
        self._fit, self.rank, self._addresses = fit, rank, addresses
        self._worker = distributed.get_worker()
        self._task = self._worker.state.tasks[self._worker.get_current_task()]
        self._comms: dict[int, Any] = {}
        self.n_bytes = self.n_sums = 0

    def check(self) -> None:
        """Stop if the client has cancelled the fit, or is gone."""
        if self._task.state not in ("executing", "long-running"):
            raise BrokenLinkError("the fit was called off.")

    def _start(self, work: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(work, self._worker.loop.asyncio_loop)

    async def _write(self, rank: int, value: Any) -> None:
        if rank not in self._comms:
            self._comms[rank] = await connect(self._addresses[rank], **self._worker.connection_args)
            route = {"fit": self._fit, "receiver": rank, "sender": self.rank}
            await self._comms[rank].write({"op": _OPERATION, "reply": False, **route})
        self.n_bytes += await self._comms[rank].write(to_serialize(_Message(value)))

    def _wait(self, get: Callable[..., Any], rank: int) -> Any:
        while True:
            self.check()
            try:
                if (value := get(timeout=POLL_SECONDS)) is not _CLOSED:
                    return value
            except (queue.Empty, TimeoutError):
                continue
            except OSError:
                pass
            raise BrokenLinkError(f"the link to the worker at {self._addresses[rank]} broke.")

    def _send(self, rank: int, value: Any) -> None:
        self._wait(self._start(self._write(rank, value)).result, rank)

    def _receive(self, rank: int) -> Any:
        return self._wait(_inbox((self._fit, self.rank, rank)).get, rank)

    def all_reduce(self, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        """Recursive doubling. Ranks beyond the largest power of two are served by a partner."""
        self.check()
        self.n_sums += 1
        rank, size = self.rank, len(self._addresses)
        core = 1 << size.bit_length() - 1
        if rank >= core:
            self._send(rank - core, value)
            return self._receive(rank - core)
        if rank + core < size:
            value = combine(value, self._receive(rank + core))
        for level in range(core.bit_length() - 1):
            partner = rank ^ 1 << level
            self._send(partner, value)
            other = self._receive(partner)
            value = combine(value, other) if rank < partner else combine(other, value)
        if rank + core < size:
            self._send(rank + core, value)
        return value

    def close(self) -> None:
        """End the links, which tells any worker that still waits on one."""
        for comm in self._comms.values():
            self._worker.loop.add_callback(comm.close)
        for sender in range(len(self._addresses)):
            _INBOXES.pop((self._fit, self.rank, sender), None)
