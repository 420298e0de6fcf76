"""The partitions of a Dask collection: checking them, assigning them to workers, and joining them.

The rows stay on the workers. The client sees only a summary of each partition.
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
    """What the client knows about a partition."""

    n_rows: int
    n_active: int  # rows of a weight other than 0
    forms: dict[str, ColumnForm | None]  # None where every value is missing
    fingerprint: bytes


@dataclass(frozen=True)
class DataPartition:
    """Some rows, and each one's index in the Dask partition that they came from."""

    args: FitArgs
    row_indices: Ints

    def __sizeof__(self) -> int:
        """Dask uses this to decide what to spill to disk and what is cheap to move."""
        X, *vectors = self.args
        # Dask knows the size of arrays and of pandas frames, but not that of a polars frame.
        is_known = isinstance(X, np.ndarray) or hasattr(X, "iloc")
        size = sizeof(X) if is_known else nw.from_native(X).estimated_size()
        return int(size) + sum(map(sizeof, [*vectors, self.row_indices]))

    def take(self, rows: Ints) -> "DataPartition":
        """Some of the rows."""
        taken = (
            None if values is None else getattr(values, "iloc", values)[rows]
            for values in self.args
        )
        return DataPartition(FitArgs(*taken), self.row_indices[rows])

    @property
    def n_active(self) -> int:
        """Rows of a weight other than 0."""
        weight = self.args.sample_weight
        return len(self.row_indices) if weight is None else int(np.count_nonzero(weight != 0))


@dataclass(frozen=True)
class PlacedPartition:
    """A partition on the cluster, its first row's index in the table, and its active rows."""

    future: Any
    first_row_id: int
    size: int


def open_partition(label: str, named: dict[str, list[Any]], X: Any, *others: Any) -> DataPartition:
    """Pair a partition of X with those of the other arguments, or with the columns they name."""
    arrays = dict(zip(FitArgs._fields[1:], others, strict=True))
    for role, names in named.items():
        for name in set(names) - set(X.columns):
            raise DataError.of("{} lacks the column {column}.", label, column=name)
        arrays[role] = X[names[0] if len(names) == 1 else names]
    if named:
        X = nw.from_native(X).drop([name for names in named.values() for name in names]).to_native()
    if not (isinstance(X, np.ndarray) or hasattr(X, "columns")):
        raise ColumnTypeError(f"a cluster needs dense rows, but {label} is a {type(X).__name__}.")
    for role, values in arrays.items():
        if values is not None and len(values) != len(X):
            raise DataError.of(
                "{} has {:,} rows of {X}, but {:,} of {}.", label, len(X), len(values), role
            )
    vectors = (None if values is None else np.asarray(values) for values in arrays.values())
    return DataPartition(FitArgs(X, *vectors), np.arange(len(X)))


def _column_positions(source: TableSource) -> dict[str, int]:
    names = source.names or map("x{}".format, range(source.n_columns))
    return {name: j for j, name in enumerate(names)}


def _hashes(array: Array) -> Array:
    """Hashes that are the same in every process, and equal for 1 and 1.0."""
    return hash_array(array.ravel().astype(np.float64 if array.dtype.kind in "biuf" else object))


def _summarise(label: str, partition: DataPartition, needs_fingerprint: bool) -> PartitionSummary:
    """What the client must know to check and place a partition."""
    try:
        source = open_source(partition.args.X)
        digest = hashlib.sha256()
        forms: dict[str, ColumnForm | None] = {}
        for name, position in _column_positions(source).items():
            assert source.read
            values = source.read(position)
            # A first value that is not NaN saves a pass over the column.
            starts_with_number = (
                values.data.dtype.kind == "f" and values.data[:1] == values.data[:1]
            )
            form = ColumnForm(values.kind, values.data.dtype, values.ticks_per_second)
            forms[name] = form if np.any(starts_with_number) or values.present().any() else None
            if needs_fingerprint:
                labels = _hashes(np.array([*values.labels, ""], object))
                digest.update((labels[values.data] if values.labels else values.data).tobytes())
    except (DataError, ColumnTypeError) as error:
        raise error.of("in {}, {}", label, error) from None
    for array in partition.args[1:] if needs_fingerprint else ():
        digest.update(b"-" if array is None else _hashes(array).tobytes())
    return PartitionSummary(source.n_rows, partition.n_active, forms, digest.digest())


def _common_forms(
    summaries: Sequence[PartitionSummary], where: str
) -> dict[str, ColumnForm | None]:
    """Each column's form over all partitions. Raises if two partitions disagree on its kind."""
    nonempty = [(index, summary.forms) for index, summary in enumerate(summaries) if summary.n_rows]
    nonempty = nonempty or [(0, summaries[0].forms)]
    check_same_columns({f"partition {index}": forms for index, forms in nonempty}, where)
    common: dict[str, ColumnForm | None] = {}
    for name in nonempty[0][1]:
        found = [(index, form) for index, forms in nonempty if (form := forms[name])]
        for index, form in found:
            if form.kind is not found[0][1].kind:
                raise ColumnTypeError.of(
                    "{}column {column} holds {} in partition {}, but {} in partition {}.",
                    where,
                    found[0][1].kind,
                    found[0][0],
                    form.kind,
                    index,
                    column=name,
                )
        common[name] = None
        if found:
            dtype = np.result_type(*{form.dtype for _, form in found})
            ticks = max(form.ticks_per_second for _, form in found)
            common[name] = ColumnForm(found[0][1].kind, dtype, ticks)
    return common


def _split_by_group(partition: DataPartition, column: Any, n_pieces: int) -> list[DataPartition]:
    """Split a partition by a hash of `group` or of a column, so that groups stay whole."""
    labels = partition.args.group
    if column is not None:
        source = open_source(partition.args.X)
        assert source.read
        position = _column_positions(source).get(column, column)
        is_known = isinstance(position, int) and -source.n_columns <= position < source.n_columns
        # Any column will do for an unknown one, because the fit will then refuse it.
        values = source.read(position if is_known else 0)
        labels = (
            np.array([*values.labels, ""], object)[values.data] if values.labels else values.data
        )
    pieces = _hashes(labels) % np.uint64(n_pieces)
    return [partition.take(np.flatnonzero(pieces == piece)) for piece in range(n_pieces)]


def _join_categories(parts: Sequence[ColumnValues]) -> ColumnValues:
    codes: dict[Any, int] = {}
    recoded = []
    for part in parts:
        if part.kind is ColumnKind.CATEGORIES:
            joint = [codes.setdefault(label, len(codes)) for label in part.labels]
            recoded.append(np.array([*joint, -1], np.int32)[part.data])
        else:
            recoded.append(np.full(len(part.data), -1, np.int32))
    return ColumnValues(
        ColumnKind.CATEGORIES,
        np.concatenate(recoded),
        labels=tuple(codes),
        order=parts[0].order,
        is_declared=any(part.is_declared for part in parts),
    )


def _join_values(parts: Sequence[ColumnValues], form: ColumnForm | None) -> ColumnValues:
    """Concatenate one column's parts. A part that is all missing may be of any type."""
    if form is None:
        n_rows = sum(len(part.data) for part in parts)
        return ColumnValues(ColumnKind.NUMBERS, np.full(n_rows, np.nan, np.float32))
    if form.kind is ColumnKind.CATEGORIES:
        return _join_categories(parts)
    arrays = []
    masks = []
    for part in parts:
        masks.append(~part.present())
        factor = form.ticks_per_second // part.ticks_per_second
        if masks[-1].all():
            arrays.append(np.zeros(len(part.data), form.dtype))
        else:
            arrays.append(part.data * factor if factor > 1 else part.data)
    data, missing = np.concatenate(arrays, dtype=form.dtype), np.concatenate(masks)
    if form.dtype.kind == "f":
        data[missing] = np.nan
        return ColumnValues(form.kind, data)
    return ColumnValues(form.kind, data, missing if missing.any() else None, form.ticks_per_second)


def join(
    partitions: Sequence[DataPartition], forms: dict[str, ColumnForm | None], comm: Communicator
) -> FitArgs:
    """Concatenate one worker's partitions. A frame's columns are joined as they are read."""
    tables, *others = zip(*(partition.args for partition in partitions), strict=True)
    is_floats = all(isinstance(table, np.ndarray) and table.dtype in FLOATS for table in tables)
    # All workers must take the same branch, because the two lead to different collective calls.
    if not comm.allreduce_any(not is_floats):
        array = tables[0] if len(tables) == 1 else np.concatenate(tables)
        source = open_source(array if is_viewable(array) else array.copy())
    else:
        sources = [*map(open_source, tables)]
        names = [*forms]
        columns = [(part.read, _column_positions(part)) for part in sources]

        def read(index: int) -> ColumnValues:
            parts = [read(positions[names[index]]) for read, positions in columns if read]
            return _join_values(parts, forms[names[index]])

        n_rows = sum(part.n_rows for part in sources)
        source = TableSource(n_rows, len(names), sources[0].names and tuple(names), read)
    vectors = (None if parts[0] is None else np.concatenate(parts) for parts in others)
    return FitArgs(replace(source, comm=comm), *vectors)


def delayed_parts(collection: Any) -> list[Any]:
    """A delayed object for each block of whole rows.

    The graph is not optimised, because that could merge the partitions of X and y differently.
    """
    if hasattr(collection, "chunks"):
        whole_rows = {
            axis: -1 for axis, sizes in enumerate(collection.chunks) if axis and len(sizes) > 1
        }
        collection = collection.rechunk(whole_rows) if whole_rows else collection
        return collection.to_delayed(optimize_graph=False).ravel().tolist()
    return collection.to_delayed(optimize_graph=False)


def _aligned_parts(role: str, values: Any, X: Any, n_parts: int, where: str) -> list[Any]:
    if lazy_kind(values) != DASK:
        raise DataError.of(
            "{}{X} is a Dask collection, so {} must be one too, or the name of a column; got a {}.",
            where,
            role,
            type(values).__name__,
        )
    if hasattr(values, "chunks") and hasattr(X, "chunks") and values.shape[0] == X.shape[0]:
        values = values.rechunk({0: X.chunks[0]})
    if len(parts := delayed_parts(values)) != n_parts:
        raise DataError.of(
            "{}{X} has {} partitions, but {} has {}.", where, n_parts, role, len(parts)
        )
    return parts


def _open_partitions(args: FitArgs, where: str) -> dict[str, Any]:
    """Each delayed `DataPartition`, keyed by its name in error messages."""
    named = args.named_columns([*getattr(args.X, "columns", ())])
    tables = delayed_parts(args.X)
    others = [
        [None] * len(tables)
        if values is None or role in named
        else _aligned_parts(role, values, args.X, len(tables), where)
        for role, values in zip(FitArgs._fields[1:], args[1:], strict=True)
    ]
    labels = [f"{where}partition {index}" for index in range(len(tables))]
    return {
        label: dask.delayed(open_partition)(label, named, *parts)
        for label, *parts in zip(labels, tables, *others, strict=True)
    }


class PartitionedTable:
    """A training or evaluation set whose partitions are computed on the cluster and checked."""

    def __init__(
        self, monitor: ClusterMonitor, args: FitArgs, where: str, needs_fingerprint: bool
    ) -> None:
        if lazy_kind(args.X) != DASK:
            raise DataError.of("{}{X} must be a Dask collection, like the training rows.", where)
        self._monitor = monitor
        self._client = monitor.client
        parts = _open_partitions(args, where)
        self._futures = self._client.compute([*parts.values()])
        self.summaries = self._summarise_all([*parts], needs_fingerprint)
        self.forms = _common_forms(self.summaries, where)
        self._first_rows = np.cumsum([0, *(summary.n_rows for summary in self.summaries)]).tolist()
        self.n_rows = self._first_rows[-1]

    def _summarise_all(self, labels: list[str], needs_fingerprint: bool) -> list[PartitionSummary]:
        self._monitor.wait(self._futures)
        task = partial(_summarise, needs_fingerprint=needs_fingerprint)
        return self._gather(self._client.map(task, labels, self._futures, pure=False))

    def _gather(self, futures: list[Any]) -> list[Any]:
        self._monitor.wait(futures)
        return self._client.gather(futures)

    def _active_partitions(self) -> list[PlacedPartition]:
        found = zip(self._futures, self._first_rows, self.summaries, strict=False)
        return [
            PlacedPartition(future, first_row, summary.n_active)
            for future, first_row, summary in found
            if summary.n_active
        ]

    def empty(self) -> list[PlacedPartition]:
        """A partition with the right columns and no rows."""
        example = self._futures[int(np.argmax([summary.n_rows for summary in self.summaries]))]
        no_rows = self._client.submit(
            DataPartition.take, example, np.empty(0, np.int64), pure=False
        )
        return [PlacedPartition(no_rows, 0, 0)]

    def place(self, workers: Sequence[str]) -> dict[str, list[PlacedPartition]]:
        """Leave each partition where Dask put it, unless moving it evens out the rows."""
        self._monitor.wait(self._futures)  # a lost worker's partitions are computed again
        holders = self._client.who_has(self._futures)
        loads = dict.fromkeys(workers, 0)
        assigned: dict[str, list[PlacedPartition]] = {worker: [] for worker in workers}
        active = self._active_partitions()
        fair_load = sum(part.size for part in active) / len(workers)
        to_move = []
        for part in active:
            local = [worker for worker in holders[part.future.key] if worker in loads]
            worker = min(local, key=loads.__getitem__, default="")
            if local and loads[worker] + part.size / 2 <= fair_load:
                assigned[worker].append(part)
                loads[worker] += part.size
            else:
                to_move.append(part)
        for part in sorted(to_move, key=lambda part: -part.size):
            worker = min(workers, key=loads.__getitem__)
            assigned[worker].append(part)
            loads[worker] += part.size
        by_first_row = operator.attrgetter("first_row_id")
        return {worker: sorted(parts, key=by_first_row) for worker, parts in assigned.items()}

    def place_groups(self, workers: Sequence[str], column: Any) -> dict[str, list[PlacedPartition]]:
        """Redistribute the rows so that each group is on a single worker."""
        active = self._active_partitions()
        submit = self._client.submit
        splits = [
            submit(_split_by_group, part.future, column, len(workers), pure=False)
            for part in active
        ]
        sizes = self._gather(
            self._client.map(lambda pieces: [piece.n_active for piece in pieces], splits)
        )
        return {
            worker: [
                PlacedPartition(
                    submit(operator.getitem, split, piece), part.first_row_id, size[piece]
                )
                for part, split, size in zip(active, splits, sizes, strict=True)
                if size[piece]
            ]
            for piece, worker in enumerate(workers)
        }
