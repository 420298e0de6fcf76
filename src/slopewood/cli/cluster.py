"""`slopewood fit --scheduler`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import polars as pl

from slopewood.cli.examples import LabelledRows
from slopewood.data.streaming import Stream
from slopewood.errors import UsageError

_PARTITION_CELLS = 2**24
_PARTITIONS_PER_WORKER = 4


@dataclass(frozen=True)
class Slices:
    """A Dask collection of a stream's rows. The workers read the files themselves."""

    stream: Stream
    n_cells: int

    @property
    def columns(self) -> list[str]:
        """The names."""
        return self.stream.columns

    def to_delayed(self, optimize_graph: bool) -> list[Any]:
        """The partitions."""
        import dask

        return [dask.delayed(pl.LazyFrame.collect)(own) for own in self.stream.slices(self.n_cells)]

    def __dask_graph__(self) -> None:
        """The mark of a Dask collection."""


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """A client, with the security that Dask's own configuration gives."""
    try:
        from distributed import Client

        client = Client(address)
    except ImportError:
        raise UsageError("--scheduler needs the extra `dask`.") from None
    except (OSError, ValueError, RuntimeError) as error:
        raise UsageError(f"cannot use the scheduler at {address}: {error}") from None
    with client:
        yield client


def arguments_on(client: Any, examples: LabelledRows) -> dict[str, Any]:
    """The arguments of `fit`, as one collection and names of its columns."""
    roles = examples.roles
    stream = examples.stream
    n_parts = _PARTITIONS_PER_WORKER * max(len(client.nthreads()), 1)
    if stream is None:  # each slice is sent on its own
        frame = examples.frame
        runs = [own.rechunk() for own in frame.iter_slices(-(-len(frame) // n_parts))]
        stream = Stream(
            str(examples.path), frame.columns, [own.lazy() for own in runs], [*map(len, runs)]
        )
    for target in examples.targets:
        if target.dtype != stream.parts[0].collect_schema()[target.name]:
            stream = stream.holding(target)
    stream = stream.select([*examples.inputs, *(name for own in roles.values() for name in own)])
    n_cells = min(len(stream) * len(stream.columns) // n_parts, _PARTITION_CELLS)
    weight, group = (roles.get(role, [None])[0] for role in ("weight", "group"))
    return {
        "X": Slices(stream, n_cells),
        "y": [*roles["target"]],
        "sample_weight": weight,
        "group": group,
    }
