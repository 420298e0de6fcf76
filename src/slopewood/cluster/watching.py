"""Waiting for a cluster without ever hanging."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import distributed

from slopewood.cluster.links import POLL_SECONDS, BrokenLinkError
from slopewood.errors import ClusterError

SILENT_SECONDS = 40.0
_GRACE_SECONDS = 5.0  # for the cause of a broken link to show, once every task has ended


class LostWorkerError(ClusterError):
    """A worker has left the cluster. The others can go on without it."""


class Watcher:
    """Follows the workers' heartbeats, as the scheduler sees them."""

    def __init__(self, client: Any) -> None:
        self.client = client
        # Each worker's last heartbeat, and when it was noticed here. None stands for any worker.
        self._heard: dict[str | None, tuple[float, float]] = {None: (0.0, time.monotonic())}

    def workers(self, needed: Collection[str] = ()) -> list[str]:
        """The workers' addresses; an error if one that is needed is gone, or any is silent."""
        listed = self.client.scheduler_info(n_workers=-1)["workers"]
        now = time.monotonic()
        for address in set(needed) - set(listed):
            raise LostWorkerError(f"the worker at {address} was lost.")
        for address, facts in listed.items():
            if self._heard.get(address, (None,))[0] != facts["last_seen"]:
                self._heard[address] = self._heard[None] = facts["last_seen"], now
        for address in listed or [None]:
            if now - self._heard[address][1] > SILENT_SECONDS:
                who = (
                    f"the worker at {address} has been silent" if address else "no worker has come"
                )
                raise ClusterError(f"{who} for {SILENT_SECONDS:.0f} seconds.")
        return sorted(listed)

    def await_workers(self) -> list[str]:
        """The workers' addresses, once there is one."""
        while not (workers := self.workers()):
            time.sleep(POLL_SECONDS)
        return workers

    def wait(
        self,
        futures: Sequence[Any],
        needed: Collection[str] = (),
        serve: Callable[[], None] | None = None,
    ) -> None:
        """Return once all have succeeded; meanwhile, call `serve` again and again."""
        due = time.monotonic() + POLL_SECONDS
        broken_since = float("inf")
        while pending := [future for future in futures if future.status != "finished"]:
            errors = [_error_of(future) for future in pending if future.done()]
            for error in errors:
                if error and not isinstance(error, BrokenLinkError):
                    raise error
            if (now := time.monotonic()) > due:
                self.workers(needed)
                due = now + POLL_SECONDS
            if any(errors):
                broken_since = min(broken_since, now)
                # A task that is still out may yet report the cause, or turn out to be lost.
                grace = _GRACE_SECONDS if len(errors) == len(pending) else SILENT_SECONDS
                if now - broken_since > grace:
                    raise ClusterError(str(next(filter(None, errors))))
                time.sleep(POLL_SECONDS / 10)
            elif serve:
                serve()
            else:
                with suppress(TimeoutError, distributed.client.FuturesCancelledError):
                    distributed.wait(pending, POLL_SECONDS, "FIRST_COMPLETED")

    def result(self, future: Any, address: str) -> Any:
        """A finished task's result. If its worker is lost first, Dask would wait for ever."""
        while True:
            with suppress(TimeoutError):
                return future.result(SILENT_SECONDS)
            self.workers([address])


def _error_of(future: Any) -> BaseException | None:
    if future.status in ("cancelled", "lost"):
        return ClusterError(f"the cluster has lost {future.key}, and cannot compute it again.")
    error = future.exception()
    return LostWorkerError(str(error)) if isinstance(error, distributed.KilledWorker) else error
