"""From Dask collections to each worker's list of partitions. Only facts reach the client."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import numpy as np

from slopewood.cluster import partitions
from slopewood.cluster.watching import Watcher
from slopewood.data.frames import DASK, lazy_kind
from slopewood.data.given import Given
from slopewood.errors import DataError


@dataclass(frozen=True)
class Placed:
    """A partition on the cluster, the number of its first row, and its rows that count."""

    future: Any
    first_number: int
    size: int


def delayed_parts(collection: Any) -> list[Any]:
    """Each run of whole rows. Optimising could merge the partitions of X and y differently."""
    if hasattr(collection, "chunks"):
        whole_rows = {
            axis: -1 for axis, own in enumerate(collection.chunks) if axis and len(own) > 1
        }
        collection = collection.rechunk(whole_rows) if whole_rows else collection
        return collection.to_delayed(optimize_graph=False).ravel().tolist()
    return collection.to_delayed(optimize_graph=False)


def _aligned_parts(role: str, values: Any, X: Any, n_parts: int, where: str) -> list[Any]:
    if lazy_kind(values) != DASK:
        raise DataError(
            f"{where}X is a Dask collection, so {role} must be one too, or the name of a column; "
            f"got a {type(values).__name__}."
        )
    if hasattr(values, "chunks") and hasattr(X, "chunks") and values.shape[0] == X.shape[0]:
        values = values.rechunk({0: X.chunks[0]})
    if len(parts := delayed_parts(values)) != n_parts:
        raise DataError(f"{where}X has {n_parts} partitions, but {role} has {len(parts)}.")
    return parts


def _opened_parts(given: Given, where: str) -> dict[str, Any]:
    """Each delayed `Partition`, by what errors call it."""
    named = given.named_columns([*getattr(given.X, "columns", ())])
    tables = delayed_parts(given.X)
    others = [
        [None] * len(tables)
        if own is None or role in named
        else _aligned_parts(role, own, given.X, len(tables), where)
        for role, own in zip(Given._fields[1:], given[1:], strict=True)
    ]
    labels = [f"{where}partition {index}" for index in range(len(tables))]
    return {
        label: dask.delayed(partitions.open_partition)(label, named, *own)
        for label, *own in zip(labels, tables, *others, strict=True)
    }


class Spread:
    """One set of rows, computed on the cluster and checked."""

    def __init__(self, watcher: Watcher, given: Given, where: str, needs_fingerprint: bool) -> None:
        if lazy_kind(given.X) != DASK:
            raise DataError(f"{where}X must be a Dask collection, like the training rows.")
        self._watcher = watcher
        self._client = watcher.client
        parts = _opened_parts(given, where)
        self._futures = self._client.compute([*parts.values()])
        self.facts = self._inspect([*parts], needs_fingerprint)
        self.forms = partitions.agree(self.facts, where)
        self._firsts = np.cumsum([0, *(own.n_rows for own in self.facts)]).tolist()
        self.n_rows = self._firsts[-1]

    def _inspect(self, labels: list[str], needs_fingerprint: bool) -> list[partitions.Facts]:
        self._watcher.wait(self._futures)
        inspect = partial(partitions.inspect, needs_fingerprint=needs_fingerprint)
        return self._gather(self._client.map(inspect, labels, self._futures, pure=False))

    def _gather(self, futures: list[Any]) -> list[Any]:
        self._watcher.wait(futures)
        return self._client.gather(futures)

    def _counted(self) -> list[Placed]:
        found = zip(self._futures, self._firsts, self.facts, strict=False)
        return [
            Placed(future, first, facts.n_counted)
            for future, first, facts in found
            if facts.n_counted
        ]

    def empty(self) -> list[Placed]:
        """No rows, with the right columns."""
        example = self._futures[int(np.argmax([facts.n_rows for facts in self.facts]))]
        none = self._client.submit(
            partitions.Partition.take, example, np.empty(0, np.int64), pure=False
        )
        return [Placed(none, 0, 0)]

    def place(self, workers: Sequence[str]) -> dict[str, list[Placed]]:
        """Leave each partition where Dask put it, unless moving it evens out the rows."""
        self._watcher.wait(self._futures)  # a lost worker's partitions are computed again
        holders = self._client.who_has(self._futures)
        loads = dict.fromkeys(workers, 0)
        found: dict[str, list[Placed]] = {worker: [] for worker in workers}
        counted = self._counted()
        fair = sum(own.size for own in counted) / len(workers)
        left = []
        for own in counted:
            near = [worker for worker in holders[own.future.key] if worker in loads]
            worker = min(near, key=loads.__getitem__, default="")
            if near and loads[worker] + own.size / 2 <= fair:
                found[worker].append(own)
                loads[worker] += own.size
            else:
                left.append(own)
        for own in sorted(left, key=lambda own: -own.size):
            worker = min(workers, key=loads.__getitem__)
            found[worker].append(own)
            loads[worker] += own.size
        return {
            worker: sorted(own, key=lambda one: one.first_number) for worker, own in found.items()
        }

    def place_groups(self, workers: Sequence[str], column: Any) -> dict[str, list[Placed]]:
        """Deal out the rows so that each group is whole on one worker."""
        counted = self._counted()
        submit = self._client.submit
        splits = [
            submit(partitions.split_by_group, own.future, column, len(workers), pure=False)
            for own in counted
        ]
        sizes = self._gather(
            self._client.map(lambda pieces: [own.n_counted for own in pieces], splits)
        )
        return {
            worker: [
                Placed(submit(operator.getitem, split, piece), own.first_number, size[piece])
                for own, split, size in zip(counted, splits, sizes, strict=True)
                if size[piece]
            ]
            for piece, worker in enumerate(workers)
        }
