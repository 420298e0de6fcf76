"""What a model file may ask of the machine that reads it."""

import json
import re
from typing import Any

import numpy as np

from slopewood.errors import ModelFileError

MOST_PEER_BYTES = 2**30
MOST_NESTING = 32
MOST_TREES = 10**6
# Trees with vector leaves, and tests of ordered categories, grow as they are read.
MOST_ENTRIES = 2**26
# An unclosed string runs to the end, so that no byte is looked at twice.
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_limit(count: int, limit: int, what: str) -> None:
    """Refuse a file that has too many of something."""
    if count > limit:
        raise ModelFileError(f"the model is over the limit of {limit:,} {what}.")


def parse_json(text: bytes) -> Any:
    """JSON of limited depth, with NaN and Infinity."""
    brackets = np.frombuffer(_STRING.sub(b"", text).translate(None, _NOT_BRACKETS), np.int8)
    steps = (brackets & 2) - 1  # that bit is set in the opening ones
    check_limit(steps.cumsum(dtype=np.int32).max(initial=0), MOST_NESTING, "levels of nesting")
    return json.loads(text.decode("utf-8-sig"))
