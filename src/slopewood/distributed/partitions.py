"""A partition's rows: what the client may know of them, and how a worker joins its own.

From Dask collections to each worker's list of partitions. Only facts reach the client.
"""

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import narwhals as nw
import numpy as np
from dask.sizeof import sizeof
from pandas.util import hash_array

from slopewood._runtime.arrays import FLOATS, Array, Ints, is_viewable
from slopewood._runtime.communicator import Communicator
from slopewood.data.arguments import FitArgs, check_same_columns
from slopewood.data.readers import DASK, ColumnValues, lazy_kind
from slopewood.data.table import TableSource, open_source
from slopewood.distributed.monitor import ClusterMonitor
from slopewood.errors import ColumnTypeError, DataError
from slopewood.model.schema import ColumnKind


@dataclass(frozen=True)
class ColumnForm:
    """How a column's values are stored."""

    kind: ColumnKind
    dtype: np.dtype
    ticks_per_second: int


@dataclass(frozen=True)
class PartitionSummary:
    """A partition, without its values."""

    n_rows: int
    n_counted: int  # of a weight other than 0
    forms: dict[str, ColumnForm | None]  # None where every value is missing
    fingerprint: bytes


@dataclass(frozen=True)
class DataPartition:
    """Some rows, and each one's place in the partition that they came from."""

    given: FitArgs
    places: Ints

    def __sizeof__(self) -> int:
        """Dask decides by this what to spill to disk, and what is cheap to move."""
        X, *vectors = self.given
        # Dask knows the size of arrays and of pandas frames, but not that of a polars frame.
        is_known = isinstance(X, np.ndarray) or hasattr(X, "iloc")
        size = sizeof(X) if is_known else nw.from_native(X).estimated_size()
        return int(size) + sum(map(sizeof, [*vectors, self.places]))

    def take(self, rows: Ints) -> "DataPartition":
        """Some of the rows."""
        taken = (None if own is None else getattr(own, "iloc", own)[rows] for own in self.given)
        return DataPartition(FitArgs(*taken), self.places[rows])

    @property
    def n_counted(self) -> int:
        """Rows of a weight other than 0."""
        weight = self.given.sample_weight
        return len(self.places) if weight is None else int(np.count_nonzero(weight != 0))


def open_partition(label: str, named: dict[str, list[Any]], X: Any, *others: Any) -> DataPartition:
    """A partition of X with those of the other arguments, or with the columns that they name."""
    arrays = dict(zip(FitArgs._fields[1:], others, strict=True))
    for role, names in named.items():
        for name in set(names) - set(X.columns):
            raise DataError(f"{label} lacks the column {name!r}.")
        arrays[role] = X[names[0] if len(names) == 1 else names]
    if named:
        X = nw.from_native(X).drop([name for own in named.values() for name in own]).to_native()
    if not (isinstance(X, np.ndarray) or hasattr(X, "columns")):
        raise ColumnTypeError(f"a cluster needs dense rows, but {label} is a {type(X).__name__}.")
    for role, own in arrays.items():
        if own is not None and len(own) != len(X):
            raise DataError(f"{label} has {len(X):,} rows of X, but {len(own):,} of {role}.")
    vectors = (None if own is None else np.asarray(own) for own in arrays.values())
    return DataPartition(FitArgs(X, *vectors), np.arange(len(X)))


def _columns(source: TableSource) -> dict[str, int]:
    names = source.names or map("x{}".format, range(source.n_columns))
    return {name: j for j, name in enumerate(names)}


def _hashes(array: Array) -> Array:
    """The same in every process, and for 1 as for 1.0."""
    return hash_array(array.ravel().astype(np.float64 if array.dtype.kind in "biuf" else object))


def inspect(label: str, partition: DataPartition, needs_fingerprint: bool) -> PartitionSummary:
    """What the client must know to check and place a partition."""
    try:
        source = open_source(partition.given.X)
        found = hashlib.sha256()
        forms: dict[str, ColumnForm | None] = {}
        for name, position in _columns(source).items():
            assert source.read
            own = source.read(position)
            # A first value that is not NaN saves a pass over the column.
            is_filled = own.data.dtype.kind == "f" and own.data[:1] == own.data[:1]
            form = ColumnForm(own.kind, own.data.dtype, own.ticks_per_second)
            forms[name] = form if np.any(is_filled) or own.present().any() else None
            if needs_fingerprint:
                labels = _hashes(np.array([*own.labels, ""], object))
                found.update((labels[own.data] if own.labels else own.data).tobytes())
    except (DataError, ColumnTypeError) as error:
        raise type(error)(f"in {label}, {error}") from None
    for array in partition.given[1:] if needs_fingerprint else ():
        found.update(b"-" if array is None else _hashes(array).tobytes())
    return PartitionSummary(source.n_rows, partition.n_counted, forms, found.digest())


def agree(facts: Sequence[PartitionSummary], where: str) -> dict[str, ColumnForm | None]:
    """Each column's form in all partitions, or an error that names two which disagree."""
    filled = [(index, own.forms) for index, own in enumerate(facts) if own.n_rows]
    filled = filled or [(0, facts[0].forms)]
    check_same_columns({f"partition {index}": forms for index, forms in filled}, where)
    agreed: dict[str, ColumnForm | None] = {}
    for name in filled[0][1]:
        found = [(index, form) for index, forms in filled if (form := forms[name])]
        for index, form in found:
            if form.kind is not found[0][1].kind:
                raise ColumnTypeError(
                    f"{where}column {name!r} holds {found[0][1].kind} in partition {found[0][0]}, "
                    f"but {form.kind} in partition {index}."
                )
        agreed[name] = None
        if found:
            dtype = np.result_type(*{form.dtype for _, form in found})
            ticks = max(form.ticks_per_second for _, form in found)
            agreed[name] = ColumnForm(found[0][1].kind, dtype, ticks)
    return agreed


def split_by_group(partition: DataPartition, column: Any, n_pieces: int) -> list[DataPartition]:
    """Pieces such that each group is in one: by `group`, or else by a column."""
    labels = partition.given.group
    if column is not None:
        source = open_source(partition.given.X)
        assert source.read
        position = _columns(source).get(column, column)
        is_known = isinstance(position, int) and -source.n_columns <= position < source.n_columns
        # The fit will refuse a column that is unknown.
        values = source.read(position if is_known else 0)
        labels = (
            np.array([*values.labels, ""], object)[values.data] if values.labels else values.data
        )
    pieces = _hashes(labels) % np.uint64(n_pieces)
    return [partition.take(np.flatnonzero(pieces == piece)) for piece in range(n_pieces)]


def _join_categories(parts: Sequence[ColumnValues]) -> ColumnValues:
    codes: dict[Any, int] = {}
    recoded = []
    for own in parts:
        if own.kind is ColumnKind.CATEGORIES:
            joint = [codes.setdefault(label, len(codes)) for label in own.labels]
            recoded.append(np.array([*joint, -1], np.int32)[own.data])
        else:
            recoded.append(np.full(len(own.data), -1, np.int32))
    return ColumnValues(
        ColumnKind.CATEGORIES, np.concatenate(recoded), labels=tuple(codes), order=parts[0].order
    )


def _join_values(parts: Sequence[ColumnValues], form: ColumnForm | None) -> ColumnValues:
    """A partition in which every value is missing may be of any type."""
    if form is None:
        n_rows = sum(len(own.data) for own in parts)
        return ColumnValues(ColumnKind.NUMBERS, np.full(n_rows, np.nan, np.float32))
    if form.kind is ColumnKind.CATEGORIES:
        return _join_categories(parts)
    runs = []
    gaps = []
    for own in parts:
        gaps.append(~own.present())
        factor = form.ticks_per_second // own.ticks_per_second
        if gaps[-1].all():
            runs.append(np.zeros(len(own.data), form.dtype))
        else:
            runs.append(own.data * factor if factor > 1 else own.data)
    data, missing = np.concatenate(runs, dtype=form.dtype), np.concatenate(gaps)
    if form.dtype.kind == "f":
        data[missing] = np.nan
        return ColumnValues(form.kind, data)
    return ColumnValues(form.kind, data, missing if missing.any() else None, form.ticks_per_second)


def join(
    partitions: Sequence[DataPartition], forms: dict[str, ColumnForm | None], comm: Communicator
) -> FitArgs:
    """One worker's rows. A frame's columns are joined one at a time, when they are read."""
    tables, *others = zip(*(own.given for own in partitions), strict=True)
    is_floats = all(isinstance(own, np.ndarray) and own.dtype in FLOATS for own in tables)
    if not comm.allreduce_any(not is_floats):  # the two ways ask the other shards different things
        whole = tables[0] if len(tables) == 1 else np.concatenate(tables)
        source = open_source(whole if is_viewable(whole) else whole.copy())
    else:
        sources = [*map(open_source, tables)]
        names = [*forms]
        columns = [(own.read, _columns(own)) for own in sources]

        def read(index: int) -> ColumnValues:
            parts = [read(positions[names[index]]) for read, positions in columns if read]
            return _join_values(parts, forms[names[index]])

        n_rows = sum(own.n_rows for own in sources)
        source = TableSource(n_rows, len(names), sources[0].names and tuple(names), read)
    vectors = (None if own[0] is None else np.concatenate(own) for own in others)
    return FitArgs(replace(source, comm=comm), *vectors)


@dataclass(frozen=True)
class PlacedPartition:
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


def _opened_parts(given: FitArgs, where: str) -> dict[str, Any]:
    """Each delayed `Partition`, by what errors call it."""
    named = given.named_columns([*getattr(given.X, "columns", ())])
    tables = delayed_parts(given.X)
    others = [
        [None] * len(tables)
        if own is None or role in named
        else _aligned_parts(role, own, given.X, len(tables), where)
        for role, own in zip(FitArgs._fields[1:], given[1:], strict=True)
    ]
    labels = [f"{where}partition {index}" for index in range(len(tables))]
    return {
        label: dask.delayed(open_partition)(label, named, *own)
        for label, *own in zip(labels, tables, *others, strict=True)
    }


class PartitionedTable:
    """One set of rows, computed on the cluster and checked."""

    def __init__(
        self, watcher: ClusterMonitor, given: FitArgs, where: str, needs_fingerprint: bool
    ) -> None:
        if lazy_kind(given.X) != DASK:
            raise DataError(f"{where}X must be a Dask collection, like the training rows.")
        self._watcher = watcher
        self._client = watcher.client
        parts = _opened_parts(given, where)
        self._futures = self._client.compute([*parts.values()])
        self.facts = self._inspect([*parts], needs_fingerprint)
        self.forms = agree(self.facts, where)
        self._firsts = np.cumsum([0, *(own.n_rows for own in self.facts)]).tolist()
        self.n_rows = self._firsts[-1]

    def _inspect(self, labels: list[str], needs_fingerprint: bool) -> list[PartitionSummary]:
        self._watcher.wait(self._futures)
        task = partial(inspect, needs_fingerprint=needs_fingerprint)
        return self._gather(self._client.map(task, labels, self._futures, pure=False))

    def _gather(self, futures: list[Any]) -> list[Any]:
        self._watcher.wait(futures)
        return self._client.gather(futures)

    def _counted(self) -> list[PlacedPartition]:
        found = zip(self._futures, self._firsts, self.facts, strict=False)
        return [
            PlacedPartition(future, first, facts.n_counted)
            for future, first, facts in found
            if facts.n_counted
        ]

    def empty(self) -> list[PlacedPartition]:
        """No rows, with the right columns."""
        example = self._futures[int(np.argmax([facts.n_rows for facts in self.facts]))]
        none = self._client.submit(DataPartition.take, example, np.empty(0, np.int64), pure=False)
        return [PlacedPartition(none, 0, 0)]

    def place(self, workers: Sequence[str]) -> dict[str, list[PlacedPartition]]:
        """Leave each partition where Dask put it, unless moving it evens out the rows."""
        self._watcher.wait(self._futures)  # a lost worker's partitions are computed again
        holders = self._client.who_has(self._futures)
        loads = dict.fromkeys(workers, 0)
        found: dict[str, list[PlacedPartition]] = {worker: [] for worker in workers}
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

    def place_groups(self, workers: Sequence[str], column: Any) -> dict[str, list[PlacedPartition]]:
        """Deal out the rows so that each group is whole on one worker."""
        counted = self._counted()
        submit = self._client.submit
        splits = [
            submit(split_by_group, own.future, column, len(workers), pure=False) for own in counted
        ]
        sizes = self._gather(
            self._client.map(lambda pieces: [own.n_counted for own in pieces], splits)
        )
        return {
            worker: [
                PlacedPartition(
                    submit(operator.getitem, split, piece), own.first_number, size[piece]
                )
                for own, split, size in zip(counted, splits, sizes, strict=True)
                if size[piece]
            ]
            for piece, worker in enumerate(workers)
        }
