"""One task on each worker, which fits to its shard in step with the others.

What stays on the client: callbacks, the progress bar and the folder of checkpoints.
"""

import hashlib
import pickle
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from copy import copy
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
from slopewood.boosting.tree_params import seed_of
from slopewood.config.parameters import Params
from slopewood.data.arguments import FitArgs
from slopewood.distributed import partitions
from slopewood.distributed.allreduce import AllReduceGroup, has_item, open_queue
from slopewood.distributed.monitor import ClusterMonitor, LostWorkerError, PausedWorkerError
from slopewood.distributed.partitions import PartitionedTable, PlacedPartition
from slopewood.errors import ClusterError, DataError, ParameterError, reworded

_ENDS = ("requests", "replies")
_SERVING_SECONDS = 0.05
_REPORT_SECONDS = 0.2


class RpcServer:
    """The client's end. It calls `services` by name for the first worker."""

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


class RpcClient:
    """A worker's end. It is a `Store`, whose names count the plain fits that have begun."""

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
        """The verdict of the user's callbacks."""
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


Train = Callable[[Any, Sequence[FitArgs], Store | None], Any]  # from the parameters and the sets
_MAX_LOSSES = 3


@dataclass(frozen=True)
class FitJob:
    """What every worker is told."""

    name: str
    addresses: list[str]
    train: Train
    params: Params
    forms: list[dict[str, partitions.ColumnForm | None]]  # by set
    services: list[str]


def _unsupported(params: Params, sets: Sequence[FitArgs]) -> Iterator[str]:
    if params.device != "cpu":
        yield f"device={params.device!r}"
    if params.splits != "histogram":
        yield f"splits={params.splits!r}"
    if params.booster == "linear":
        yield "booster='linear'"
    if params.extrapolate is not None:
        yield "extrapolate"
    if params.validation_group is not None and sets[0].group is not None:
        yield "validation_group together with group"


def _renumbered(message: str, numbers: Sequence[Ints]) -> str:
    """An error counts a shard's own rows."""
    which = re.match(r"in eval_set (\d+)", message)
    return reworded(message, numbers[int(which[1]) + 1 if which else 0], {})


def _work(
    job: FitJob, rank: int, held: list[list[partitions.DataPartition]], firsts: list[list[int]]
) -> Any:
    worker = distributed.get_worker()
    params = copy(job.params)
    distributed.secede()  # or two fits at once could each wait for the other's thread
    params.n_jobs = worker.state.nthreads if params.n_jobs is None else params.n_jobs
    numbers = [
        np.concatenate([first + own.places for own, first in zip(*pair, strict=True)])
        for pair in zip(held, firsts, strict=True)
    ]
    with closing(AllReduceGroup(job.name, rank, job.addresses)) as links:
        links.queue("started").put(job.addresses[rank])
        relay = RpcClient(links) if job.services else None
        if relay:
            hooks = {"call_back": relay.call_back, "advance": relay.count}
            params.callbacks = [hooks[name] for name in hooks if name in job.services] or None
        sets = [
            partitions.join(own, forms, Communicator(links.all_reduce, places))
            for own, forms, places in zip(held, job.forms, numbers, strict=True)
        ]
        try:
            result = job.train(params, sets, relay if "read" in job.services else None)
        except DataError as error:
            raise DataError(_renumbered(str(error), numbers)) from None
    worker.log_event("slopewood", {"rank": rank, "bytes": links.n_bytes, "sums": links.n_sums})
    return None if rank else result


def _place(
    spreads: Sequence[PartitionedTable], sets: Sequence[FitArgs], params: Params, workers: list[str]
) -> list[dict[str, list[PlacedPartition]]]:
    """Each set's partitions, by worker. Only those with training rows take part."""
    found: list[dict[str, list[PlacedPartition]]] = []
    for spread, given in zip(spreads, sets, strict=True):
        if given.group is not None or params.validation_group is not None:
            placed = spread.place_groups(workers, params.validation_group)
        else:
            placed = spread.place(workers)
        if not any(placed.values()):
            which = f"eval_set {len(found) - 1}" if found else "X"
            detail = " of positive weight" if spread.n_rows else ""
            raise DataError(f"{which} has no rows{detail}.")
        if not found:
            # Ranks decide the order of sums, so they follow the rows and not the workers' ports.
            firsts = {worker: own[0].first_number for worker, own in placed.items() if own}
            workers = sorted(firsts, key=firsts.__getitem__)
        found.append({worker: placed[worker] or spread.empty() for worker in workers})
    return found


def _attempt(
    watcher: ClusterMonitor,
    job: FitJob,
    placed: list[dict[str, list[PlacedPartition]]],
    services: dict[str, Any],
) -> Any:
    client = watcher.client
    futures: list[Any] = []
    with ExitStack() as stack:
        desk = RpcServer(stack, client, job.name, services) if services else None
        starts, started = open_queue(stack, client, job.name, "started"), set[str]()

        def has_started(address: str) -> bool:
            started.update(starts.get(batch=True))
            return address in started

        stack.callback(lambda: client.cancel(futures))
        for rank, address in enumerate(job.addresses):
            held = [[own.future for own in by_worker[address]] for by_worker in placed]
            firsts = [[own.first_number for own in by_worker[address]] for by_worker in placed]
            key = f"slopewood-fit-{job.name}{rank}"
            futures.append(
                client.submit(_work, job, rank, held, firsts, key=key, workers=[address])
            )
        watcher.wait(futures, job.addresses, desk.serve if desk else None, has_started)
        return watcher.result(futures[0], job.addresses[0])


def _services(params: Params, bar: Progress, folder: Folder | None) -> dict[str, Any]:
    services: dict[str, Any] = {"advance": bar.advance} if bar.is_shown else {}
    if params.callbacks is not None:
        services["call_back"] = partial(asks_to_stop, params.callbacks)
    return services | ({"read": folder.read, "write": folder.write} if folder else {})


def _folder(params: Params, spreads: Sequence[PartitionedTable]) -> Folder | None:
    """Its files are named for the rows, so that a fit to others does not resume from them."""
    if params.checkpoint is None:
        return None
    data = b"".join(facts.fingerprint for spread in spreads for facts in spread.facts)
    return Folder(Path(params.checkpoint), hashlib.sha256(data).hexdigest()[:12] + "-")


def _for_workers(params: Params) -> Params:
    """All get one seed, and nothing that stays on the client."""
    sent = copy(params)
    sent.callbacks = None
    sent.verbose = False
    sent.random_state = seed_of(params.random_state)
    return sent


def _client() -> Any:
    try:
        return distributed.get_client()
    except ValueError:
        raise ClusterError(
            "a Dask collection needs a cluster; start a distributed.Client()."
        ) from None


def fit_on_cluster(params: Params, sets: Sequence[FitArgs], train: Train) -> Any:
    """What `train` gives. It does without paused workers, and with a checkpoint, lost ones."""
    for setting in _unsupported(params, sets):
        raise ParameterError(f"{setting} needs a table on one machine, not a Dask collection.")
    watcher = ClusterMonitor(_client())
    places = ["", *(f"in eval_set {index}, " for index in range(len(sets) - 1))]
    spreads = [
        PartitionedTable(watcher, *own, params.checkpoint is not None)
        for own in zip(sets, places, strict=True)
    ]
    forms = [spread.forms for spread in spreads]
    folder = _folder(params, spreads)
    sent = _for_workers(params)
    with closing(Progress(params.verbose)) as bar:
        bar.begin("Boosting on the cluster", None, None)
        services = _services(params, bar, folder)
        for n_losses in count(1):
            try:
                placed = _place(spreads, sets, params, watcher.await_workers())
                job = FitJob(uuid.uuid4().hex, [*placed[0]], train, sent, forms, [*services])
                result = _attempt(watcher, job, placed, services)
                break
            except PausedWorkerError:
                if n_losses > _MAX_LOSSES:
                    raise
            except LostWorkerError as error:
                if not folder:
                    advice = "With checkpoint set, a fit goes on without it."
                    raise ClusterError(f"{error} {advice}") from None
                if n_losses > _MAX_LOSSES:
                    advice = "The same fit resumes from its checkpoint."
                    raise ClusterError(f"{error} {advice}") from None
    if folder:
        folder.clear()
    return result
