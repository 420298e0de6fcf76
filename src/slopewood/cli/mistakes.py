"""A user's mistakes, each told in one line."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from slopewood.errors import (
    ClusterError,
    ColumnTypeError,
    DataError,
    DeviceError,
    ModelFileError,
    ParameterError,
    UsageError,
    reworded,
)

MISTAKES = (
    UsageError,
    DataError,
    DeviceError,
    ColumnTypeError,
    ModelFileError,
    ParameterError,
    ClusterError,
    OSError,
)


def printable(text: str) -> str:
    """Text that cannot steer a terminal or break a line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe(error: Exception) -> str:
    """An error as one line."""
    if isinstance(error, OSError) and error.filename:
        return printable(f"{error.filename}: {error.strerror}.")
    return printable(str(error).replace("\n", " "))


@contextmanager
def in_rows(path: object, rows: Any, targets: Sequence[str] = ()) -> Iterator[None]:
    """Reword the library's complaints about data, which count rows from 0 and speak of X and y."""
    try:
        yield
    except (DataError, ColumnTypeError) as error:
        words = {
            "X": "the table",
            "y's": "the target's",
            "y": f"the target {' and '.join(map(repr, targets))}".strip(),
            "sample_weight": "the weight",
            "start_margin": "a start margin, from Python,",
        }
        raise UsageError(f"{path}: {reworded(str(error), rows, words)}") from None
