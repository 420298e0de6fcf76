"""A partition's rows: what the client may know of them, and how a worker joins its own."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
from dask.sizeof import sizeof
from pandas.util import hash_array

from slopewood.arrays import FLOATS, Array, Ints, is_viewable
from slopewood.data.given import Given, check_same_columns
from slopewood.data.table import Source, open_source
from slopewood.data.values import Values
from slopewood.errors import ColumnTypeError, DataError
from slopewood.model.schema import Kind
from slopewood.shards import Shard


@dataclass(frozen=True)
class Form:
    """How a column's values are stored."""

    kind: Kind
    dtype: np.dtype
    ticks_per_second: int


@dataclass(frozen=True)
class Facts:
    """A partition, without its values."""

    n_rows: int
    n_counted: int  # of a weight other than 0
    forms: dict[str, Form | None]  # None where every value is missing
    fingerprint: bytes


@dataclass(frozen=True)
class Partition:
    """Some rows, and each one's place in the partition that they came from."""

    given: Given
    places: Ints

    def __sizeof__(self) -> int:
        """Dask decides by this what to spill to disk, and what is cheap to move."""
        X, *vectors = self.given
        # Dask knows the size of arrays and of pandas frames, but not that of a polars frame.
        is_known = isinstance(X, np.ndarray) or hasattr(X, "iloc")
        size = sizeof(X) if is_known else nw.from_native(X).estimated_size()
        return int(size) + sum(map(sizeof, [*vectors, self.places]))

    def take(self, rows: Ints) -> "Partition":
        """Some of the rows."""
        taken = (None if own is None else getattr(own, "iloc", own)[rows] for own in self.given)
        return Partition(Given(*taken), self.places[rows])

    @property
    def n_counted(self) -> int:
        """Rows of a weight other than 0."""
        weight = self.given.sample_weight
        return len(self.places) if weight is None else int(np.count_nonzero(weight != 0))


def open_partition(label: str, named: dict[str, list[Any]], X: Any, *others: Any) -> Partition:
    """A partition of X with those of the other arguments, or with the columns that they name."""
    arrays = dict(zip(Given._fields[1:], others, strict=True))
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
    return Partition(Given(X, *vectors), np.arange(len(X)))


def _columns(source: Source) -> dict[str, int]:
    names = source.names or map("x{}".format, range(source.n_columns))
    return {name: j for j, name in enumerate(names)}


def _hashes(array: Array) -> Array:
    """The same in every process, and for 1 as for 1.0."""
    return hash_array(array.ravel().astype(np.float64 if array.dtype.kind in "biuf" else object))


def inspect(label: str, partition: Partition, needs_fingerprint: bool) -> Facts:
    """What the client must know to check and place a partition."""
    try:
        source = open_source(partition.given.X)
        found = hashlib.sha256()
        forms: dict[str, Form | None] = {}
        for name, position in _columns(source).items():
            assert source.read
            own = source.read(position)
            # A first value that is not NaN saves a pass over the column.
            is_filled = own.data.dtype.kind == "f" and own.data[:1] == own.data[:1]
            form = Form(own.kind, own.data.dtype, own.ticks_per_second)
            forms[name] = form if np.any(is_filled) or own.present().any() else None
            if needs_fingerprint:
                labels = _hashes(np.array([*own.labels, ""], object))
                found.update((labels[own.data] if own.labels else own.data).tobytes())
    except (DataError, ColumnTypeError) as error:
        raise type(error)(f"in {label}, {error}") from None
    for array in partition.given[1:] if needs_fingerprint else ():
        found.update(b"-" if array is None else _hashes(array).tobytes())
    return Facts(source.n_rows, partition.n_counted, forms, found.digest())


def agree(facts: Sequence[Facts], where: str) -> dict[str, Form | None]:
    """Each column's form in all partitions, or an error that names two which disagree."""
    filled = [(index, own.forms) for index, own in enumerate(facts) if own.n_rows]
    filled = filled or [(0, facts[0].forms)]
    check_same_columns({f"partition {index}": forms for index, forms in filled}, where)
    agreed: dict[str, Form | None] = {}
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
            agreed[name] = Form(found[0][1].kind, dtype, ticks)
    return agreed


def split_by_group(partition: Partition, column: Any, n_pieces: int) -> list[Partition]:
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


def _join_categories(parts: Sequence[Values]) -> Values:
    codes: dict[Any, int] = {}
    recoded = []
    for own in parts:
        if own.kind is Kind.CATEGORIES:
            joint = [codes.setdefault(label, len(codes)) for label in own.labels]
            recoded.append(np.array([*joint, -1], np.int32)[own.data])
        else:
            recoded.append(np.full(len(own.data), -1, np.int32))
    return Values(
        Kind.CATEGORIES, np.concatenate(recoded), labels=tuple(codes), order=parts[0].order
    )


def _join_values(parts: Sequence[Values], form: Form | None) -> Values:
    """A partition in which every value is missing may be of any type."""
    if form is None:
        n_rows = sum(len(own.data) for own in parts)
        return Values(Kind.NUMBERS, np.full(n_rows, np.nan, np.float32))
    if form.kind is Kind.CATEGORIES:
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
        return Values(form.kind, data)
    return Values(form.kind, data, missing if missing.any() else None, form.ticks_per_second)


def join(partitions: Sequence[Partition], forms: dict[str, Form | None], shard: Shard) -> Given:
    """One worker's rows. A frame's columns are joined one at a time, when they are read."""
    tables, *others = zip(*(own.given for own in partitions), strict=True)
    is_floats = all(isinstance(own, np.ndarray) and own.dtype in FLOATS for own in tables)
    if not shard.any(not is_floats):  # the two ways ask the other shards different things
        whole = tables[0] if len(tables) == 1 else np.concatenate(tables)
        source = open_source(whole if is_viewable(whole) else whole.copy())
    else:
        sources = [*map(open_source, tables)]
        names = [*forms]
        columns = [(own.read, _columns(own)) for own in sources]

        def read(index: int) -> Values:
            parts = [read(positions[names[index]]) for read, positions in columns if read]
            return _join_values(parts, forms[names[index]])

        n_rows = sum(own.n_rows for own in sources)
        source = Source(n_rows, len(names), sources[0].names and tuple(names), read)
    vectors = (None if own[0] is None else np.concatenate(own) for own in others)
    return Given(replace(source, shard=shard), *vectors)
