"""The client's waits for tasks and workers, which end in an error if a worker stalls or leaves."""

import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import distributed

from slopewood.distributed.allreduce import BrokenLinkError
from slopewood.distributed.link import POLL_SECONDS
from slopewood.errors import ClusterError

SILENT_SECONDS = 40.0  # without a heartbeat, after which a worker is given up
# A paused worker may spill some data and resume. It gets the second, longer time if no other worker
# can take its place.
PAUSED_SECONDS, STALLED_SECONDS = 10.0, 40.0
# Once every task has ended, how long to wait for the scheduler to report why a connection broke.
_GRACE_SECONDS = 5.0


class LostWorkerError(ClusterError):
    """A worker has left the cluster. The others can go on without it."""


class PausedWorkerError(ClusterError):
    """A worker cannot start its part of a fit. No training is lost by starting without it."""


@dataclass
class _WorkerState:
    """A worker's last reported state. The times that end in `_at` are by the client's clock."""

    address: str
    heartbeat_at: float
    running_at: float
    last_seen: float = 0.0  # by the scheduler's clock
    status: str = "running"

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self.heartbeat_at > SILENT_SECONDS

    @property
    def is_usable(self) -> bool:
        return self.status == "running" and not self.is_silent

    def is_paused_for(self, seconds: float) -> bool:
        return self.status != "running" and time.monotonic() - self.running_at > seconds

    def __str__(self) -> str:
        if self.is_silent:
            return f"the worker at {self.address} has been silent for {SILENT_SECONDS:.0f} seconds."
        why = ", which Dask does when it runs short of memory" * (self.status == "paused")
        return f"the worker at {self.address} is {self.status.replace('_', ' ')}{why}."


class ClusterMonitor:
    """Follows the workers' heartbeats and states, as the scheduler sees them."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self._workers: dict[str, _WorkerState] = {}
        self._has_warned = self._was_blocked = False

    def _refresh(self) -> None:
        # In some versions of Dask, `scheduler_info` may answer from a cache of five workers.
        if (scheduler := self.client.scheduler) is None:
            raise ClusterError("the client has lost its scheduler, or was closed.")
        try:
            listed = self.client.sync(scheduler.identity, n_workers=-1)["workers"]
        except OSError as error:
            raise ClusterError(f"the scheduler does not answer ({error}).") from None
        now = time.monotonic()
        self._workers = {
            key: self._workers.get(key) or _WorkerState(key, now, now) for key in listed
        }
        for address, worker in self._workers.items():
            info = listed[address]
            if info["last_seen"] != worker.last_seen:
                worker.last_seen, worker.heartbeat_at = info["last_seen"], now
            if info["status"] == "running":
                worker.running_at = now
            worker.status = info["status"]

    def _check_needed(self, needed: Collection[str], has_started: Callable[[str], bool]) -> None:
        """Check the workers that tasks are bound to. A pause only blocks an unstarted task."""
        for address in needed:
            if not (worker := self._workers.get(address)):
                raise LostWorkerError(f"the worker at {address} was lost.")
            if worker.is_silent:
                raise ClusterError(str(worker))
            if worker.is_paused_for(PAUSED_SECONDS) and not has_started(address):
                raise PausedWorkerError(str(worker))

    def _check_progress(self) -> None:
        """Check tasks that may run anywhere. A stalled worker matters only if no other is busy."""
        if not self._workers and not self._has_warned:
            self._has_warned = True
            warnings.warn("the cluster has no workers; the fit is waiting for one.", stacklevel=2)
        workers = [*self._workers.values()]
        stalled = [w for w in workers if w.is_silent or w.is_paused_for(STALLED_SECONDS)]
        if stalled:
            busy = {address for address, keys in self.client.processing().items() if keys}
            if busy - {worker.address for worker in stalled}:
                stalled = []
        # Raise only the second time: the last task may have ended without the client knowing yet.
        if stalled and self._was_blocked:
            raise ClusterError(" Also, ".join(map(str, stalled)))
        self._was_blocked = bool(stalled)

    def await_workers(self) -> list[str]:
        """The addresses of the running workers, once there is one."""
        while True:
            self._refresh()
            if usable := [address for address, worker in self._workers.items() if worker.is_usable]:
                return sorted(usable)
            self._check_progress()
            time.sleep(POLL_SECONDS)

    def wait(
        self,
        futures: Sequence[Any],
        needed: Collection[str] = (),
        serve: Callable[[], None] | None = None,
        has_started: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Return once all tasks have succeeded, and call `serve` repeatedly until then.

        `needed` lists the workers that the tasks are bound to, if any.
        """
        next_check = time.monotonic() + POLL_SECONDS
        broken_since = float("inf")
        while pending := [future for future in futures if future.status != "finished"]:
            errors = [_error_of(future) for future in pending if future.done()]
            for error in errors:
                if error and not isinstance(error, BrokenLinkError):
                    raise error
            if (now := time.monotonic()) > next_check:
                self._refresh()
                if needed:
                    self._check_needed(needed, has_started)
                else:
                    self._check_progress()
                next_check = now + POLL_SECONDS
            if any(errors):
                broken_since = min(broken_since, now)
                # An unfinished task may still report the cause, or turn out to be lost.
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
            self._refresh()
            self._check_needed([address], lambda _: True)


def _error_of(future: Any) -> BaseException | None:
    if future.status in ("cancelled", "lost"):
        return ClusterError(f"the cluster has lost {future.key}, and cannot compute it again.")
    error = future.exception()
    return LostWorkerError(str(error)) if isinstance(error, distributed.KilledWorker) else error
