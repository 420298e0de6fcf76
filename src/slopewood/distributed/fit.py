"""Fitting on a Dask cluster: each worker runs the whole fit on its rows, in step with the others.

Callbacks, the progress bar and the checkpoint folder stay on the client. The first worker reaches
them by remote calls.
"""

import hashlib
import pickle
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import distributed
import numpy as np

from slopewood._runtime.arrays import Ints
from slopewood._runtime.communicator import Communicator
from slopewood.boosting.callbacks import Progress, Round, asks_to_stop
from slopewood.boosting.checkpoint import Folder, Store, Stored
from slopewood.config.resolve import Config
from slopewood.data.arguments import FitArgs
from slopewood.distributed import partitions
from slopewood.distributed.allreduce import AllReduceGroup, has_item, open_queue
from slopewood.distributed.monitor import ClusterMonitor, LostWorkerError, PausedWorkerError
from slopewood.distributed.partitions import PartitionedTable, PlacedPartition
from slopewood.errors import (
    ClusterError,
    DataError,
    InputError,
    ParameterError,
    message,
    parameter_text,
)

_ENDS = ("requests", "replies")
_SERVING_SECONDS = 0.05
_REPORT_SECONDS = 0.2
_MAX_RESTARTS = 3

Train = Callable[[Config, Sequence[FitArgs], Store | None], Any]


class _RpcServer:
    """The client's end of the remote calls. It calls `services` by name for the first worker."""

    def __init__(
        self, stack: ExitStack, client: Any, fit: str, services: dict[str, Callable[..., Any]]
    ) -> None:
        self._requests, self._replies = (open_queue(stack, client, fit, end) for end in _ENDS)
        self._services = services

    def serve(self) -> None:
        """Answer a request, if one comes soon."""
        if has_item(self._requests, _SERVING_SECONDS):
            name, arguments = pickle.loads(self._requests.get())
            self._replies.put(pickle.dumps(self._services[name](*arguments)))


class _RpcClient:
    """A worker's end of the remote calls.

    It is also a checkpoint `Store`, which numbers its names by the plain fits that have begun.
    """

    def __init__(self, links: AllReduceGroup) -> None:
        self._links = links
        self._comm = Communicator(links.all_reduce)
        self._n_fits = 0
        self._n_rounds = 0
        self._due = 0.0
        if links.rank == 0:
            self._requests, self._replies = map(links.queue, _ENDS)

    def _ask(self, name: str, *arguments: Any) -> list[Any]:
        """The answer on the first worker, and nothing on the others."""
        if self._links.rank:
            return []
        self._requests.put(pickle.dumps((name, arguments)))
        return [pickle.loads(self._links.take(self._replies))]

    def call_back(self, round_: Round) -> bool:
        """Whether the user's callbacks ask to stop."""
        return self._comm.allreduce_sum(self._ask("call_back", round_))[0]

    def count(self, _: Round) -> None:
        """Tell the progress bar, now and then."""
        self._n_rounds += 1
        if time.monotonic() > self._due:
            self._ask("advance", self._n_rounds)
            self._n_rounds = 0
            self._due = time.monotonic() + _REPORT_SECONDS

    def read(self, name: str) -> Stored:
        self._n_fits += 1
        return self._comm.allreduce_sum(self._ask("read", f"{self._n_fits}-{name}"))[0]

    def write(self, name: str, head: bytes, log_size: int, entry: bytes) -> None:
        self._ask("write", f"{self._n_fits}-{name}", head, log_size, entry)

    def clear(self) -> None:
        """The client does this, once it has the model."""


@dataclass(frozen=True)
class _FitJob:
    """What every worker is told."""

    name: str
    addresses: list[str]
    train: Train
    config: Config
    forms: list[dict[str, partitions.ColumnForm | None]]  # by set
    services: list[str]


def _unsupported(config: Config, sets: Sequence[FitArgs]) -> Iterator[str]:
    if config.task in ("survival", "distribution") or config.booster == "additive":
        yield config.owner
    if config.device != "cpu":
        yield parameter_text("device", repr(config.device))
    if config.splits != "histogram":
        yield parameter_text("splits", repr(config.splits))
    if config.booster in ("linear", "boulevard"):
        yield parameter_text("booster", repr(config.booster))
    if np.size(config.fixed.get("text_features", [])):
        yield parameter_text("text_features")
    if config.extrapolate is not None:
        yield parameter_text("extrapolate")
    if config.validation_group is not None and sets[0].group is not None:
        yield message("{validation_group} together with {group}")


def _renumbered(error: InputError, numbers: Sequence[Ints]) -> InputError:
    """The error, with a worker's row numbers turned into those of the whole table."""
    eval_set = error.message.first("eval_set")
    return error.renumbered(numbers[0 if eval_set is None else eval_set + 1])


def _work(
    job: _FitJob, rank: int, held: list[list[partitions.DataPartition]], firsts: list[list[int]]
) -> Any:
    worker = distributed.get_worker()
    distributed.secede()  # or two fits at once could each wait for the other's thread
    config = job.config.with_defaults(n_jobs=worker.state.nthreads)
    numbers = [
        np.concatenate([first + part.row_indices for part, first in zip(*pair, strict=True)])
        for pair in zip(held, firsts, strict=True)
    ]
    with closing(AllReduceGroup(job.name, rank, job.addresses)) as links:
        links.queue("started").put(job.addresses[rank])
        rpc = _RpcClient(links) if job.services else None
        if rpc:
            hooks = {"call_back": rpc.call_back, "advance": rpc.count}
            callbacks = [hooks[name] for name in hooks if name in job.services]
            config = config.with_settings(callbacks=callbacks or None)
        sets = [
            partitions.join(parts, forms, Communicator(links.all_reduce, places))
            for parts, forms, places in zip(held, job.forms, numbers, strict=True)
        ]
        try:
            result = job.train(config, sets, rpc if "read" in job.services else None)
        except DataError as error:
            raise _renumbered(error, numbers) from None
    worker.log_event("slopewood", {"rank": rank, "bytes": links.n_bytes, "sums": links.n_sums})
    return None if rank else result


def _place(
    tables: Sequence[PartitionedTable], sets: Sequence[FitArgs], config: Config, workers: list[str]
) -> list[dict[str, list[PlacedPartition]]]:
    """Each set's partitions, by worker. Only the workers that hold training rows take part."""
    found: list[dict[str, list[PlacedPartition]]] = []
    for table, given in zip(tables, sets, strict=True):
        if given.group is not None or config.validation_group is not None:
            placed = table.place_groups(workers, config.validation_group)
        else:
            placed = table.place(workers)
        if not any(placed.values()):
            which = f"eval_set {len(found) - 1}" if found else "X"
            detail = " of positive weight" if table.n_rows else ""
            raise DataError.of("{} has no rows{}.", which, detail)
        if not found:
            # Ranks decide the order of sums, so they follow the rows and not the workers' ports.
            firsts = {worker: parts[0].first_row_id for worker, parts in placed.items() if parts}
            workers = sorted(firsts, key=firsts.__getitem__)
        found.append({worker: placed[worker] or table.empty() for worker in workers})
    return found


def _attempt(
    monitor: ClusterMonitor,
    job: _FitJob,
    placed: list[dict[str, list[PlacedPartition]]],
    services: dict[str, Any],
) -> Any:
    client = monitor.client
    futures: list[Any] = []
    with ExitStack() as stack:
        server = _RpcServer(stack, client, job.name, services) if services else None
        starts, started = open_queue(stack, client, job.name, "started"), set[str]()

        def has_started(address: str) -> bool:
            started.update(starts.get(batch=True))
            return address in started

        stack.callback(lambda: client.cancel(futures))
        for rank, address in enumerate(job.addresses):
            held = [[part.future for part in by_worker[address]] for by_worker in placed]
            firsts = [[part.first_row_id for part in by_worker[address]] for by_worker in placed]
            key = f"slopewood-fit-{job.name}{rank}"
            futures.append(
                client.submit(_work, job, rank, held, firsts, key=key, workers=[address])
            )
        monitor.wait(futures, job.addresses, server.serve if server else None, has_started)
        return monitor.result(futures[0], job.addresses[0])


def _services(config: Config, bar: Progress, folder: Folder | None) -> dict[str, Any]:
    services: dict[str, Any] = {"advance": bar.advance} if bar.is_shown else {}
    if config.callbacks is not None:
        services["call_back"] = partial(asks_to_stop, config.callbacks)
    return services | ({"read": folder.read, "write": folder.write} if folder else {})


def _folder(config: Config, tables: Sequence[PartitionedTable]) -> Folder | None:
    """The checkpoint folder. Its file names identify the rows, so a fit to others starts afresh."""
    if config.checkpoint is None:
        return None
    data = b"".join(facts.fingerprint for table in tables for facts in table.summaries)
    return Folder(Path(config.checkpoint), hashlib.sha256(data).hexdigest()[:12] + "-")


def _client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        raise ClusterError(
            "a Dask collection needs a cluster; start a distributed.Client()."
        ) from None


def fit_on_cluster(config: Config, sets: Sequence[FitArgs], train: Train) -> Any:
    """Run `train` on every worker, and return its result.

    The fit starts again without a worker that is paused or, if it has a checkpoint, lost.
    """
    for setting in _unsupported(config, sets):
        raise ParameterError.of("{} needs a table on one machine, not a Dask collection.", setting)
    monitor = ClusterMonitor(_client())
    places = ["", *(f"in eval_set {index}, " for index in range(len(sets) - 1))]
    tables = [
        PartitionedTable(monitor, given, where, config.checkpoint is not None)
        for given, where in zip(sets, places, strict=True)
    ]
    forms = [table.forms for table in tables]
    folder = _folder(config, tables)
    # All workers need the same seed, and nothing that stays on the client.
    sent = config.with_settings(callbacks=None, verbose=False, random_state=config.draw_seed())
    with closing(Progress(config.verbose)) as bar:
        bar.begin("Boosting on the cluster", None, None)
        services = _services(config, bar, folder)
        for n_attempts in count(1):
            try:
                placed = _place(tables, sets, config, monitor.await_workers())
                job = _FitJob(uuid.uuid4().hex, [*placed[0]], train, sent, forms, [*services])
                result = _attempt(monitor, job, placed, services)
                break
            except PausedWorkerError:
                if n_attempts > _MAX_RESTARTS:
                    raise
            except LostWorkerError as error:
                if not folder:
                    advice = "With checkpoint set, a fit goes on without it."
                    raise ClusterError(f"{error} {advice}") from None
                if n_attempts > _MAX_RESTARTS:
                    advice = "The same fit resumes from its checkpoint."
                    raise ClusterError(f"{error} {advice}") from None
    if folder:
        folder.clear()
    return result
