"""A table that passes through a model a batch at a time, to another table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import polars as pl

from slopewood.cli import terminal
from slopewood.cli.files import check_outputs, find_inputs, load_model, open_table
from slopewood.cli.mistakes import in_rows
from slopewood.errors import UsageError
from slopewood.tables.cells import Batch
from slopewood.tables.options import Reading
from slopewood.tables.reader import Converted

Item = TypeVar("Item")
Compute = Callable[[pl.DataFrame], Mapping[str, Any]]  # from inputs to the output's columns


@dataclass(frozen=True)
class Job:
    """The files and flags."""

    model: Path
    table: Path
    output: Path | None
    keep: Sequence[str]
    n_jobs: int | None
    reading: Reading


def _one_ahead(items: Iterator[Item]) -> Iterator[Item]:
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
        return batches if self._job.n_jobs == 1 else _one_ahead(batches)

    def results(self, compute: Compute, label: str, is_printed: bool) -> Iterator[pl.DataFrame]:
        """The kept columns and the computed ones."""
        with terminal.progress(label, "rows", not is_printed) as advance:
            for batch in self._batches():
                with in_rows(self._job.table, batch.raw.rows):
                    computed = compute(batch.frame)
                kept = {self._reader.names[i]: batch.raw.frame.to_series(i) for i in self._kept}
                for name in kept.keys() & computed.keys():
                    raise UsageError(f"--keep {name!r} has the name of a column of the result.")
                result = pl.DataFrame({**kept, **computed})
                self.n_rows += result.height
                self.columns = result.columns
                advance(result.height)
                yield result

    def conclude(self) -> None:
        """Say what was read and written."""
        terminal.tell(*self._reader.notes())
        if self._job.output:
            terminal.tell(f"Wrote {self.n_rows:,} rows to {self._job.output}")
