"""Safe file handling: atomic writes, and limits on what a file may demand of its reader."""

import errno
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from slopewood.errors import ModelFileError

MAX_HEADER_BYTES = 2**28  # of a slopewood file
MAX_BODY_BYTES = 2**32
MAX_EXPANSION = 1024  # the size of its arrays in memory, over the size of the file
MAX_PEER_BYTES = 2**30  # of an XGBoost or LightGBM file
MAX_NESTING = 32
MAX_TREES = 10**6
# Nodes and listed categories. Vector leaves and splits on ordered categories expand when read.
MAX_ENTRIES = 2**26
# An unclosed string runs to the end, so that no byte is looked at twice.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that atomically replaces `path` if the block succeeds, and is deleted otherwise."""
    target = Path(path).resolve()
    if target.exists() and not (target.is_file() or target.is_dir()):
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode & 0o777)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def write(path: str | os.PathLike[str], contents: bytes) -> None:
    """Replace a file atomically, so that a failure leaves the old one whole."""
    with replacing(path) as file:
        file.write(contents)


def check_limit(count: int, limit: int, what: str) -> None:
    """Refuse a file that has too many of something."""
    if count > limit:
        raise ModelFileError(f"the model is over the limit of {limit:,} {what}.")


def parse_json(text: bytes) -> Any:
    """Parse JSON of limited depth, which may hold NaN and Infinity."""
    brackets = np.frombuffer(_STRING.sub(b"", text).translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # that bit is set in the opening ones
    depth = int(steps.cumsum(dtype=np.int32).max(initial=0))
    check_limit(depth, MAX_NESTING, "levels of nesting")
    return json.loads(text.decode("utf-8-sig"))
