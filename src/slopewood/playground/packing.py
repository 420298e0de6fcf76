"""One compressed blob for a run, the same over the wire and in an exported page.

Before compression: the length of the JSON in four bytes, the JSON, then the arrays that it
points to. `static/unpack.js` reads it.
"""

import json
import struct
import zlib
from typing import Any

import numpy as np


def pack(document: dict[str, Any]) -> bytes:
    """Arrays of uint8 stay bytes, and all other arrays travel as float32."""
    arrays: list[bytes] = []

    def stash(array: np.ndarray) -> dict[str, Any]:
        is_bytes = array.dtype == np.uint8
        start = sum(map(len, arrays))
        if is_bytes and array.ndim == 2:
            # A map differs little from the one before it, so the differences compress better.
            array = np.diff(array, axis=0, prepend=np.uint8(0))
        arrays.append(array.astype("u1" if is_bytes else "<f4", copy=False).tobytes())
        return {"$array": "uint8" if is_bytes else "float32", "start": start, "shape": array.shape}

    header = json.dumps(document, default=stash, allow_nan=False, separators=(",", ":")).encode()
    return zlib.compress(b"".join([struct.pack("<I", len(header)), header, *arrays]), level=1)
