"""Parquet files and folders, some rows at a time."""

from collections.abc import Iterator
from pathlib import Path

from slopewood.cli.tables.cells import Batch, Sheet
from slopewood.data import streams


def _batches(stream: streams.Stream) -> Iterator[Batch]:
    row = 1
    for frame in streams.batches_of(stream, streams.BATCH_CELLS):
        yield Batch.starting_at(row, frame)
        row += frame.height


def open_parquet(path: Path) -> Sheet:
    """Read the names."""
    stream = streams.open_parquet(path)
    is_streamed = path.is_dir() or stream.is_large
    return Sheet(
        stream.columns, _batches(stream), is_typed=True, stream=stream if is_streamed else None
    )
