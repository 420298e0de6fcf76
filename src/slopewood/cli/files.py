"""Opening a model and its table, passing the table through it, and guarding the output files."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import polars as pl

import slopewood as sw
from slopewood.cli import terminal
from slopewood.cli.messages import naming_rows
from slopewood.errors import UsageError
from slopewood.model.model import Model
from slopewood.model.schema import Schema
from slopewood.tables.cells import Batch
from slopewood.tables.options import Conventions, Reading
from slopewood.tables.reader import Converted, Reader, Trained

Item = TypeVar("Item")
Compute = Callable[[pl.DataFrame], Mapping[str, Any]]  # from inputs to the output's columns


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any work, to write where it would fail or destroy what is being read."""
    taken = [path for path in inputs if path]
    for path in filter(None, outputs):
        for other in taken:
            is_link = path.exists() and other.exists() and path.samefile(other)
            if is_link or path.resolve() == other.resolve():
                raise UsageError(f"writing {path} would replace {other}; choose another name.")
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot write {path}: it is not an ordinary file.")
        if not path.resolve().parent.is_dir():
            raise UsageError(f"cannot write {path}: there is no such folder.")
        if not os.access(path.resolve().parent, os.W_OK):
            raise UsageError(f"cannot write {path}: its folder is read-only.")
        taken.append(path)


def load_model(path: Path, n_jobs: int | None) -> Any:
    """A fitted estimator."""
    if n_jobs == 0:
        raise UsageError("--n-jobs must not be 0.")
    estimator = sw.load(path).set_params(n_jobs=n_jobs)
    if estimator.model_.table_model:
        raise UsageError(f"{path} holds a {type(estimator).__name__}, which only Python can use.")
    try:
        Conventions.from_json(estimator.model_.reading)
    except UsageError as error:
        raise UsageError(f"cannot load {path}: {error}") from None
    return estimator


def has_intervals(estimator: Any) -> bool:
    """Whether a fitted estimator has prediction intervals or sets."""
    return estimator.model_.calibration is not None or estimator.model_.distribution is not None


def input_names(schema: Schema) -> list[str]:
    """The names of a model's input columns."""
    return [schema.name(index) for index in range(schema.n_columns)]


def open_table(path: Path, model: Model, further: Sequence[str], reading: Reading) -> Reader:
    """A table with a model's columns and some `further` ones, to be read as in training."""
    reading = reading.following(Conventions.from_json(model.reading))
    return Reader(path, [*input_names(model.schema), *further], reading)


def _largest_sizes(schema: Schema) -> dict[int, float]:
    if schema.profile is None:
        return {}
    spans = schema.profile.spans
    sizes = np.nan_to_num(np.maximum(np.abs(spans["low"]), np.abs(spans["high"])))
    return dict(zip(spans["column"].tolist(), sizes.tolist(), strict=True))


def find_inputs(reader: Reader, schema: Schema, others: Collection[int] = ()) -> dict[str, Trained]:
    """Where a model's columns are. Those without names are the ones that have no other role."""
    names = input_names(schema)
    if schema.names or set(names) <= set(reader.names):
        positions = reader.find(names, "needed by the model")
    else:
        positions = [i for i, name in enumerate(reader.names) if name and i not in others]
        if len(positions) != len(names):
            raise UsageError(
                f"the model's {len(names)} columns have no names, so the table must have just "
                f"those, in order, and any that a flag names; it has {len(positions)}."
            )
    sizes = _largest_sizes(schema)
    return {
        name: Trained(positions[i], schema.column(i), sizes.get(i, 0.0))
        for i, name in enumerate(names)
    }


@dataclass(frozen=True)
class Job:
    """The files and flags of a command that passes a table through a model."""

    model: Path
    table: Path
    reading: Reading
    output: Path | None = None
    keep: Sequence[str] = ()
    n_jobs: int | None = None


def _prefetch(items: Iterator[Item]) -> Iterator[Item]:
    """Make each item while the one before is in use. polars and the kernels release the GIL."""
    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            following = pool.submit(next, items, None)
            yield item
            item = following.result()


class OpenJob:
    """A job whose model is loaded, and whose table has the columns that it needs."""

    def __init__(self, job: Job) -> None:
        check_outputs([job.output], [job.model, job.table])
        self._job = job
        self.estimator = load_model(job.model, job.n_jobs)
        schema = self.estimator.model_.schema
        self._reader = open_table(job.table, self.estimator.model_, job.keep, job.reading)
        self._kept = self._reader.find([*dict.fromkeys(job.keep)], "given to --keep")
        self._inputs = find_inputs(self._reader, schema, self._kept)
        self.n_rows = 0
        self.columns: list[str] = []

    def whole(self) -> Batch:
        """The model's columns, all at once."""
        return self._reader.read(self._inputs)

    def _batches(self) -> Iterator[Converted]:
        batches = self._reader.stream(self._inputs)
        return batches if self._job.n_jobs == 1 else _prefetch(batches)

    def results(self, compute: Compute, label: str, is_printed: bool) -> Iterator[pl.DataFrame]:
        """The kept columns and the computed ones."""
        with terminal.progress(label, "rows", not is_printed) as advance:
            for batch in self._batches():
                with naming_rows(self._job.table, batch.raw.rows):
                    computed = compute(batch.frame)
                kept = {self._reader.names[i]: batch.raw.frame.to_series(i) for i in self._kept}
                for name in kept.keys() & computed.keys():
                    raise UsageError(f"--keep {name!r} has the name of a column of the result.")
                result = pl.DataFrame({**kept, **computed})
                self.n_rows += result.height
                self.columns = result.columns
                advance(result.height)
                yield result

    def log_notes(self) -> None:
        """Say what was read and written."""
        terminal.log(*self._reader.notes())
        if self._job.output:
            terminal.log(f"Wrote {self.n_rows:,} rows to {self._job.output}")
