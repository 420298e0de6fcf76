"""Reading a table with its targets, weights and groups."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import polars as pl

from slopewood.cli.files import find_inputs, input_names, open_table
from slopewood.cli.messages import naming_rows
from slopewood.cli.roles import Inputs, Roles
from slopewood.data.streaming import Stream
from slopewood.errors import UsageError
from slopewood.model.model import Model
from slopewood.model.schema import PLAIN, Column, ColumnKind
from slopewood.tables.cells import Batch, present
from slopewood.tables.options import Reading
from slopewood.tables.reader import Reader, Trained

Names = Mapping[str, tuple[str, ...]]  # of the columns that have each role


@dataclass(frozen=True)
class RowNumbers:
    """A stream's rows, counted from 1. They are listed only for a message, as a list is large."""

    n_rows: int
    masks: tuple[pl.Series, ...] = ()

    def __len__(self) -> int:
        return int(self.masks[-1].sum()) if self.masks else self.n_rows

    def __getitem__(self, index: int) -> int:
        return (
            reduce(pl.Series.filter, self.masks, pl.int_range(self.n_rows, eager=True))[index] + 1
        )

    def filter(self, chosen: Any) -> "RowNumbers":
        """Some of them."""
        return RowNumbers(self.n_rows, (*self.masks, pl.Series(chosen)))


@dataclass(frozen=True)
class Dataset:
    """A file's rows, with their numbers in it. With a `stream`, the frame lacks the inputs."""

    path: Path
    frame: pl.DataFrame
    rows: "pl.Series | RowNumbers"
    inputs: list[str]
    roles: Names
    notes: list[str]
    stream: Stream | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)  # for `Model.reading`
    categorical: Sequence[str] = ()  # the inputs that are given to --categories

    def __len__(self) -> int:
        return self.frame.height

    @property
    def X(self) -> Any:
        """The inputs."""
        if self.stream is not None:
            return self.stream.select(self.inputs)
        return pl.DataFrame([self.frame[name] for name in self.inputs])

    @property
    def targets(self) -> list[pl.Series]:
        """What is predicted."""
        return [self.frame[name] for name in self.roles["target"]]

    def arguments(self) -> dict[str, Any]:
        """The arguments of `fit` and `evaluate`."""
        columns = {role: self.frame[names[0]].to_numpy() for role, names in self.roles.items()}
        y: Any = columns["target"]
        if "event" in columns:
            y = {"time": y, "event": columns["event"].astype(float)}
        elif len(self.targets) > 1:
            y = pl.DataFrame(self.targets)
        return {
            "X": self.X,
            "y": y,
            "sample_weight": columns.get("weight"),
            "group": columns.get("group"),
        }

    def where(self, chosen: Any) -> "Dataset":
        """Some of the rows."""
        stream = None if self.stream is None else self.stream.where(chosen)
        return replace(
            self, frame=self.frame.filter(chosen), rows=self.rows.filter(chosen), stream=stream
        )

    def column(self, name: str) -> pl.Series:
        """One of the inputs."""
        return self.frame[name] if self.stream is None else self.stream.column(name)

    def loaded(self) -> "Dataset":
        """The same, all in memory."""
        if self.stream is None:
            return self
        return replace(self, frame=self.frame.hstack(self.X.collect()), stream=None)

    def naming_rows(self) -> AbstractContextManager[None]:
        """Make the library's errors name the file's rows."""
        return naming_rows(self.path, self.rows, self.roles["target"])


def _refuse_two_roles(reader: Reader, positions: list[int]) -> None:
    if len(set(positions)) < len(positions):
        name = reader.names[max(positions, key=positions.count)]
        raise UsageError(f"column {name!r} is given two roles.")


def _find_roles(reader: Reader, roles: Names) -> dict[str, list[int]]:
    found = {role: reader.find(names, f"the {role}") for role, names in roles.items()}
    _refuse_two_roles(reader, [position for positions in found.values() for position in positions])
    return found


def _drop_unlabelled(dataset: Dataset, may_drop: bool) -> Dataset:
    is_missing = pl.repeat(False, len(dataset), eager=True)
    for target in dataset.targets:
        is_absent = ~present(target)
        if is_absent.all():
            raise UsageError(f"{dataset.path}: the target {target.name!r} has no values.")
        if is_absent.any() and not may_drop:
            raise UsageError(
                f"{dataset.path}: the target {target.name!r} is missing in {is_absent.sum():,} of "
                f"{len(is_absent):,} rows, first in row {dataset.rows.filter(is_absent)[0]}. Fill "
                f"it in, or "
                "pass --drop-unlabelled."
            )
        is_missing |= is_absent
    for name in dataset.roles.get("event", ()):
        if dataset.frame[name].dtype == pl.String:
            raise UsageError(
                f"{dataset.path}: the event {name!r} must be 0 or 1, or true or false."
            )
    if not is_missing.any():
        return dataset
    note = f"Rows left out for lack of a target: {is_missing.sum():,}."
    return replace(dataset.where(~is_missing), notes=[*dataset.notes, note])


def _usable(reader: Reader, raw: Batch, dropped: list[int]) -> tuple[list[int], list[str]]:
    """The positions of the columns to read, and notes on those without names."""
    positions = []
    notes = []
    for position, name in enumerate(reader.names):
        if name and position not in dropped:
            positions.append(position)
        elif not name and raw.frame.to_series(position).count():
            notes.append(f"Left out column {position + 1}, which has no name.")
    kept = [reader.names[position] for position in positions]
    reader.find(kept, "an input")  # which refuses repeated names
    return positions, notes


def _learn_stream(
    reader: Reader, forced: Mapping[int, ColumnKind], positions: list[int], with_roles: set[int]
) -> tuple[pl.DataFrame, Stream]:
    """The columns that have roles, and the rest left on disk unless their cells need reading."""
    stream = reader.lazy
    held: dict[str, pl.Series] = {}
    assert stream is not None
    rows = pl.int_range(1, len(stream) + 1, dtype=pl.UInt32, eager=True)
    n_notes = len(reader.meanings.notes)
    for position in positions:
        name = reader.names[position]
        head = reader.cells(reader.head, position)
        is_as_stored = reader.meanings.learn(head, forced.get(position)) is head.values
        if position in with_roles or not is_as_stored:
            del reader.meanings.notes[n_notes:]  # the whole column will give them again
            whole = Batch(stream.column(name).to_frame(), rows)
            values = reader.meanings.learn(reader.cells(whole, position, 0), forced.get(position))
            stream = stream if is_as_stored else stream.holding(values.alias(name))
            held |= {name: values} if position in with_roles else {}
        n_notes = len(reader.meanings.notes)
    return pl.DataFrame(held), stream


def _forced_kinds(reader: Reader, inputs: Inputs, groups: list[int]) -> dict[int, ColumnKind]:
    """The kinds that flags give to columns, by position."""
    categories = reader.find(inputs.categories, "given to --categories")
    numbers = reader.find(inputs.numbers, "given to --numbers")
    _refuse_two_roles(reader, [*{*categories}, *{*numbers}])
    return dict.fromkeys(numbers, ColumnKind.NUMBERS) | dict.fromkeys(
        categories + groups, ColumnKind.CATEGORIES
    )


def read_training(path: Path, roles: Roles, inputs: Inputs, reading: Reading) -> Dataset:
    """Read a table whole, and decide what each column holds."""
    named = [name for names in roles.by_role().values() for name in names]
    reader = Reader(path, [*named, *inputs.drop, *inputs.categories, *inputs.numbers], reading)
    found = _find_roles(reader, roles.by_role())
    with_roles = {position for positions in found.values() for position in positions}
    dropped = reader.find(inputs.drop, "given to --drop")
    forced = _forced_kinds(reader, inputs, found.get("group", []))
    _refuse_two_roles(reader, [*{*forced, *with_roles}, *{*dropped}])
    if reader.lazy is not None and reading.skip_row:
        raise UsageError("--skip-row has no meaning for a table that is streamed.")
    raw = reader.read_raw() if reader.lazy is None else reader.head
    positions, notes = _usable(reader, raw, dropped)
    if not (names := [reader.names[i] for i in positions if i not in with_roles]):
        raise UsageError(f"{path}: the table has no column to predict from.")
    stream = None
    with reader.naming_file():
        if reader.lazy is None:
            frame = reader.learn(raw, positions, forced)
        else:
            frame, stream = _learn_stream(reader, forced, positions, with_roles)
    rows = raw.rows if stream is None else RowNumbers(len(stream))
    by_role = {role: tuple(reader.names[i] for i in positions) for role, positions in found.items()}
    categorical = [
        name for name in names if forced.get(reader.names.index(name)) is ColumnKind.CATEGORIES
    ]
    remembered = reader.meanings.conventions().to_json()
    dataset = Dataset(
        path, frame, rows, names, by_role, reader.notes() + notes, stream, remembered, categorical
    )
    return _drop_unlabelled(dataset, roles.drop_unlabelled)


def read_for(model: Model, path: Path, roles: Names, reading: Reading, may_drop: bool) -> Dataset:
    """Read a table whole, as a model's training table was read."""
    inputs = input_names(model.schema)
    reader = open_table(path, model, [name for names in roles.values() for name in names], reading)
    found = _find_roles(reader, roles)
    columns = find_inputs(
        reader, model.schema, [i for positions in found.values() for i in positions]
    )
    kinds = {"group": Column(ColumnKind.CATEGORIES)}
    if model.classes is not None and any(
        isinstance(label, str) for label in model.classes.tolist()
    ):
        kinds["target"] = Column(ColumnKind.CATEGORIES, tuple(model.classes.tolist()))
    for role, names in roles.items():
        for name, position in zip(names, found[role], strict=True):
            if role == "target" and any(position == used.position for used in columns.values()):
                raise UsageError(f"the target {name!r} is one of the model's inputs.")
            columns.setdefault(name, Trained(position, kinds.get(role, PLAIN)))
    whole = reader.read(columns)
    return _drop_unlabelled(
        Dataset(path, whole.frame, whole.rows, inputs, roles, reader.notes()), may_drop
    )
