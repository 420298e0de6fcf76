"""slopewood's model file: a JSON header and a body of arrays, both compressed and checksummed.

`sections` says what the header holds, and docs/model-file.md describes the format.
"""

import json
import os
import struct
import zlib
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array
from slopewood.errors import ModelFileError
from slopewood.formats.files import MAX_BODY_BYTES, MAX_EXPANSION, MAX_HEADER_BYTES
from slopewood.formats.packing import Unpacker, deflate, fields_of, inflate, pack
from slopewood.formats.sections import (
    VERSION_1_TREES,
    Entries,
    Json,
    present,
    read_model,
    write_model,
)
from slopewood.model.model import Model, check_model, require
from slopewood.model.schema import SPAN

MAGIC = b"\x89SLOPE\r\n"
VERSION = 2
_PREFIX = struct.Struct("<8sIIQQ")  # magic, version, CRC-32 of the rest, header size, body size
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def _stored_size(dtype: DTypeLike) -> int:
    """The bytes of one element, where records have no padding."""
    return sum(field.itemsize for field in fields_of(np.empty(0, dtype)))


class _Body:
    """Reads arrays, up to a number of bytes in all, so that a small file needs little memory."""

    def __init__(self, contents: bytes, max_bytes: int, is_packed: bool) -> None:
        self._contents, self._n_unread, self._is_packed = contents, max_bytes, is_packed

    def read(self, start: int, length: int, dtype: DTypeLike) -> Array:
        """A copy of the array that begins at a byte."""
        require(type(start) is int and type(length) is int and min(start, length) >= 0, "bad sizes")
        self._n_unread -= length * _stored_size(dtype)
        require(self._n_unread >= 0, "bad sizes")
        array, unpacker = np.zeros(length, dtype), Unpacker(self._contents, start)
        for field in fields_of(array) if length else ():
            if self._is_packed:
                field[:] = unpacker.field(length, field.dtype)
            else:
                stored = "u1" if field.dtype == bool else field.dtype.newbyteorder("<")
                field[:] = np.frombuffer(self._contents, stored, length, start)
                start += field.nbytes
        return array


def _check_sizes(header_size: int, body_size: int) -> None:
    if header_size > MAX_HEADER_BYTES or body_size > MAX_BODY_BYTES:
        raise ModelFileError(
            f"the model is over the limit of {MAX_BODY_BYTES >> 30} GiB of trees and "
            f"{MAX_HEADER_BYTES >> 20} MiB of names."
        )


def to_bytes(model: Model, estimator: dict[str, Any]) -> bytes:
    """A model and its estimator's description, as a file's contents."""
    document = {"estimator": estimator, **write_model(model)}
    planes: list[bytes] = []
    n_packed = n_unpacked = 0

    def refer_to(array: Any) -> list[int]:
        """Move an array to the body. The header gets its first byte and its length."""
        nonlocal n_packed, n_unpacked
        if not isinstance(array, np.ndarray):
            raise TypeError(f"a model file cannot hold {array!r:.60}.")
        start = n_packed
        for field in fields_of(array.ravel()):
            packed = [*pack(field)]
            planes.extend(packed)
            n_packed += sum(map(len, packed))
        n_unpacked += array.size * _stored_size(array.dtype)
        return [start, array.size]

    text = json.dumps(document, separators=(",", ":"), default=refer_to).encode()
    n_unpacked = max(n_unpacked, n_packed)
    _check_sizes(len(text), n_unpacked)
    header, body = deflate([text]), deflate(planes)
    # Padding keeps even the most repetitive model within what a reader allows.
    body = body.ljust(n_unpacked // MAX_EXPANSION + 1 - len(header), b"\0")
    checksum = zlib.crc32(body, zlib.crc32(header))
    return _PREFIX.pack(MAGIC, VERSION, checksum, len(header), len(body)) + header + body


def _unpack(file: BinaryIO) -> tuple[int, bytes, bytes]:
    """A file's format version, header and body, once its size and checksum are verified."""
    prefix = file.read(_PREFIX.size)
    if not prefix or not MAGIC.startswith(prefix[: len(MAGIC)]):
        raise ModelFileError("this is not a slopewood model file.")
    if len(prefix) < _PREFIX.size:
        raise ModelFileError("the file is truncated.")
    _, version, checksum, header_size, body_size = _PREFIX.unpack(prefix)
    if version > VERSION:
        raise ModelFileError(
            f"the file has format version {version}, which is newer than this slopewood "
            f"reads ({VERSION}). Upgrade slopewood."
        )
    require(version > 0, "an unknown format version")
    surplus = file.seek(0, os.SEEK_END) - _PREFIX.size - header_size - body_size
    if surplus:
        raise ModelFileError(f"the file is {'truncated' if surplus < 0 else 'too long'}.")
    _check_sizes(header_size, body_size)
    file.seek(_PREFIX.size)
    header = file.read(header_size)
    body = file.read(body_size)
    require(zlib.crc32(body, zlib.crc32(header)) == checksum, "the checksum does not match")
    return version, header, body


def parse(file: BinaryIO) -> tuple[Model, dict[str, Any]]:
    """A checked model, and its estimator's description."""
    version, header, body = _unpack(file)
    try:
        if version == 1:
            document, arrays = _from_version_1(json.loads(header)), _Body(body, len(body), False)
        else:
            max_bytes = min(MAX_EXPANSION * (len(header) + len(body)), MAX_BODY_BYTES)
            document = json.loads(inflate(header, MAX_HEADER_BYTES))
            arrays = _Body(inflate(body, max_bytes), max_bytes, True)
        entries = Entries(document, arrays.read)
        model = read_model(entries)
        estimator = entries.value("estimator", dict)
        entries.refuse_unread()
    except ModelFileError:
        raise
    except (*_MALFORMED, zlib.error) as e:
        raise ModelFileError(f"the model is corrupt: its header is malformed ({e!r:.80}).") from e
    check_model(model)
    return model, estimator


class _Version1Arrays:
    """Makes references to the arrays of version 1, which follow each other in a fixed order."""

    def __init__(self) -> None:
        self._end = 0

    def next(self, length: int, dtype: DTypeLike) -> list[int]:
        require(type(length) is int, "bad sizes")
        start, self._end = self._end, self._end + length * _stored_size(dtype)
        return [start, length]

    def named(self, lengths: dict[str, int], dtypes: dict[str, Any]) -> Json:
        return {name: self.next(lengths[name], dtype) for name, dtype in dtypes.items()}


def _version_1_features(listed: list[Any], arrays: _Version1Arrays) -> list[Json]:
    features: list[Json] = [
        {
            "operation": "MASKED" if operation == "NONZERO" else operation,
            "sources": sources,
            "keys": arrays.next(n_keys, "i8"),
            "default": default,
            "statistic": statistic,
        }
        for operation, sources, n_keys, default, statistic in listed
    ]
    # The values follow the keys of all features.
    return [feature | {"values": arrays.next(feature["keys"][1], "f8")} for feature in features]


def _version_1_estimator(estimator: Json) -> Json:
    params = estimator["params"]
    if params.get("validation_fraction") == 0.2:  # which was the default
        params["validation_fraction"] = "auto"
    if params.get("loss") == "cox":  # its aft_scale was the default of that time, not a setting
        params.pop("aft_scale", None)
    return estimator


def _from_version_1(old: Json) -> Json:
    """A header of version 1, which has no sections, as one of version 2 for the same body."""
    arrays = _Version1Arrays()
    trees = arrays.named(old["sizes"], VERSION_1_TREES)
    features = _version_1_features(old["derived"], arrays)
    profile = arrays.named(old["sizes"], {"spans": SPAN, "deciles": "f8"})
    band_arrays = dict.fromkeys(["scores", "mass", "knots", "below", "above", "limits"], "f8")
    bands = [
        arrays.named(lengths, band_arrays) | {"trees": arrays.named(lengths, VERSION_1_TREES)}
        for lengths in old["bands"]
    ]
    column_entries = "column", "kind", "origin", "categories"
    columns = present(
        count=old["n_columns"],
        encoded=[dict(zip(column_entries, column, strict=True)) for column in old["encoded"]],
        unused=old["unsplit"],
        **{name: old[name] for name in ("names", "offset", "exposure", "needs_dense")},
    )
    output_entries = "link", "n_levels", "classes", "distribution", "needs_start_margin"
    return {
        "estimator": _version_1_estimator(old["estimator"]),
        "required": {
            "columns": columns,
            "derived": {"features": features},
            "trees": trees,
            "outputs": present(**{name: old[name] for name in output_entries}),
            "reading": {"is_unknown": True},
        },
        "optional": present(
            calibration=bands and {"bands": bands, "is_monotone": old["monotone_bands"]},
            profile=profile,
            roles=old["roles"],
        ),
    }
