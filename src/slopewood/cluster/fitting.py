"""One task on each worker, which fits to its shard in step with the others."""

import hashlib
import re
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

from slopewood.arrays import Ints
from slopewood.boosting.callbacks import Progress, asks_to_stop
from slopewood.cluster import partitions
from slopewood.cluster.links import Links, open_queue
from slopewood.cluster.placing import Placed, Spread
from slopewood.cluster.relay import Desk, Relay
from slopewood.cluster.watching import LostWorkerError, PausedWorkerError, Watcher
from slopewood.data.given import Given
from slopewood.errors import ClusterError, DataError, ParameterError, reworded
from slopewood.params.shared import Params
from slopewood.shards import Shard
from slopewood.training.checkpoints import Folder, Store
from slopewood.training.settings import seed_of

Train = Callable[[Any, Sequence[Given], Store | None], Any]  # from the parameters and the sets
_MOST_LOSSES = 3


@dataclass(frozen=True)
class Job:
    """What every worker is told."""

    name: str
    addresses: list[str]
    train: Train
    params: Params
    forms: list[dict[str, partitions.Form | None]]  # by set
    services: list[str]


def _unsupported(params: Params, sets: Sequence[Given]) -> Iterator[str]:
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
    job: Job, rank: int, held: list[list[partitions.Partition]], firsts: list[list[int]]
) -> Any:
    worker = distributed.get_worker()
    params = copy(job.params)
    distributed.secede()  # or two fits at once could each wait for the other's thread
    params.n_jobs = worker.state.nthreads if params.n_jobs is None else params.n_jobs
    numbers = [
        np.concatenate([first + own.places for own, first in zip(*pair, strict=True)])
        for pair in zip(held, firsts, strict=True)
    ]
    with closing(Links(job.name, rank, job.addresses)) as links:
        links.queue("started").put(job.addresses[rank])
        relay = Relay(links) if job.services else None
        if relay:
            hooks = {"call_back": relay.call_back, "advance": relay.count}
            params.callbacks = [hooks[name] for name in hooks if name in job.services] or None
        sets = [
            partitions.join(own, forms, Shard(links.all_reduce, places))
            for own, forms, places in zip(held, job.forms, numbers, strict=True)
        ]
        try:
            result = job.train(params, sets, relay if "read" in job.services else None)
        except DataError as error:
            raise DataError(_renumbered(str(error), numbers)) from None
    worker.log_event("slopewood", {"rank": rank, "bytes": links.n_bytes, "sums": links.n_sums})
    return None if rank else result


def _place(
    spreads: Sequence[Spread], sets: Sequence[Given], params: Params, workers: list[str]
) -> list[dict[str, list[Placed]]]:
    """Each set's partitions, by worker. Only those with training rows take part."""
    found: list[dict[str, list[Placed]]] = []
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
    watcher: Watcher, job: Job, placed: list[dict[str, list[Placed]]], services: dict[str, Any]
) -> Any:
    client = watcher.client
    futures: list[Any] = []
    with ExitStack() as stack:
        desk = Desk(stack, client, job.name, services) if services else None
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


def _folder(params: Params, spreads: Sequence[Spread]) -> Folder | None:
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


def fit_on_cluster(params: Params, sets: Sequence[Given], train: Train) -> Any:
    """What `train` gives. It does without paused workers, and with a checkpoint, lost ones."""
    for setting in _unsupported(params, sets):
        raise ParameterError(f"{setting} needs a table on one machine, not a Dask collection.")
    watcher = Watcher(_client())
    places = ["", *(f"in eval_set {index}, " for index in range(len(sets) - 1))]
    spreads = [
        Spread(watcher, *own, params.checkpoint is not None)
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
                job = Job(uuid.uuid4().hex, [*placed[0]], train, sent, forms, [*services])
                result = _attempt(watcher, job, placed, services)
                break
            except PausedWorkerError:
                if n_losses > _MOST_LOSSES:
                    raise
            except LostWorkerError as error:
                if not folder:
                    advice = "With checkpoint set, a fit goes on without it."
                    raise ClusterError(f"{error} {advice}") from None
                if n_losses > _MOST_LOSSES:
                    advice = "The same fit resumes from its checkpoint."
                    raise ClusterError(f"{error} {advice}") from None
    if folder:
        folder.clear()
    return result
