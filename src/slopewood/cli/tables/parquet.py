"""Parquet files, some rows at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from slopewood.cli.mistakes import Mistake
from slopewood.cli.tables.cells import Batch, Sheet

BATCH_CELLS = 2**20


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise Mistake(f"the file is not readable as Parquet ({error!s:.100}).") from None


def _batches(table: pl.LazyFrame, n_columns: int) -> Iterator[Batch]:
    size = max(BATCH_CELLS // max(n_columns, 1), 256)
    with _refusing_damage():
        n_rows = table.select(pl.len()).collect().item()
        for start in range(0, max(n_rows, 1), size):
            yield Batch.starting_at(start + 1, table.slice(start, size).collect())


def open_parquet(path: Path) -> Sheet:
    """Read the names."""
    path.open("rb").close()  # for the system's own message, and so that no folder is scanned
    with _refusing_damage():
        table = pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False)
        names = table.collect_schema().names()
    return Sheet(names, _batches(table, len(names)), is_typed=True)
