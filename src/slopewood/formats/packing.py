"""Lossless compression of arrays: each field is coded as byte planes, which are then deflated.

A plane holds the same byte of every number. Its bytes are far more alike than those of one number.
"""

import zlib
from collections.abc import Iterable, Iterator
from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

from slopewood._runtime.arrays import Array, Floats, Ints
from slopewood.model.model import require

_RAW = -15  # zlib's code for a DEFLATE stream without a header or a checksum
_MIN_BLOCK = 200  # shorter planes share a block, as each block has to describe its Huffman code
_MAX_DISTINCT = 0.7  # of the values, for a table of them to pay
_MAX_RUNS = 0.5  # for each value, for run-length encoding to pay


class _Coding(IntEnum):
    """The high half of a field's first byte. The low half is a number of planes."""

    INTEGERS = 0
    DIFFERENCES = 1
    RUNS = 2
    FLOATS = 3
    MULTIPLES = 4
    TABLE = 5


def fields_of(array: Array) -> list[Array]:
    """Views of a record array's fields. Any other array is its only field."""
    return [array[name] for name in array.dtype.names] if array.dtype.names else [array]


def _planes(coding: _Coding, words: Array) -> Iterator[bytes]:
    width = (int(words.max(initial=0)).bit_length() + 7) // 8
    yield bytes([coding << 4 | width])
    for plane in words.astype("<u8").view("u1").reshape(-1, 8).T[:width]:
        yield plane.tobytes()


def _zigzag(integers: Ints) -> Array:
    """Number 0, -1, 1, -2 and so on from 0, so that small integers need only one plane."""
    return (integers << 1 ^ integers >> 63).view("u8")


def as_multiples(values: Floats) -> tuple[Floats, Ints] | None:
    """A unit, and the small integers that give exactly these values when multiplied by it."""
    with np.errstate(all="ignore"):
        exponent = np.frexp(np.abs(values).max(initial=0))[1] - 31
        integers = np.ldexp(values, -exponent).astype(np.int64)
        divisor = max(np.gcd.reduce(integers), 1)
        unit, integers = np.ldexp([float(divisor)], exponent), integers // divisor
        return (unit, integers) if (unit * integers).tobytes() == values.tobytes() else None


def pack(field: Array) -> Iterator[bytes]:
    """The planes of one field, each preceded by what is needed to read it."""
    if field.dtype.kind != "f":
        integers = field.astype(np.int64)
        ends = np.flatnonzero(np.append(integers[1:] != integers[:-1], True))
        if (integers[1:] >= integers[:-1]).all():
            yield from _planes(_Coding.DIFFERENCES, _zigzag(np.diff(integers, prepend=0)))
        elif len(ends) < _MAX_RUNS * len(integers):
            yield bytes([_Coding.RUNS << 4])
            for part in np.array([len(ends)]), np.diff(ends, prepend=-1), integers[ends]:
                yield from pack(part)
        else:
            yield from _planes(_Coding.INTEGERS, _zigzag(integers))
        return
    values = field.astype(np.float64)
    bits = values.view(np.int64)  # these tell -0.0 from 0.0
    if len(values) > 2 and bits.any():
        if multiples := as_multiples(values):
            yield bytes([_Coding.MULTIPLES << 4])
            yield from (*pack(multiples[0]), *pack(multiples[1]))
            return
        distinct, positions = np.unique(bits, return_inverse=True)
        if len(distinct) < _MAX_DISTINCT * len(values):
            yield bytes([_Coding.TABLE << 4])
            yield from (*pack(positions), *pack(distinct.view(np.float64)))
            return
    # The low bytes of a round number are 0, so they come last, and are left out.
    yield from _planes(_Coding.FLOATS, bits.byteswap().view("u8"))


class Unpacker:
    """Reads fields one after another."""

    def __init__(self, contents: bytes, start: int) -> None:
        self._contents, self._at = contents, start

    def _take(self, n_bytes: int) -> Array:
        self._at += n_bytes
        require(self._at <= len(self._contents), "bad sizes")
        return np.frombuffer(self._contents, "u1", n_bytes, self._at - n_bytes)

    def field(self, length: int, dtype: DTypeLike = "i8") -> Array:
        """The next field, as float64 if that is its type, and otherwise as int64."""
        coding, width = divmod(int(self._take(1)[0]), 16)
        is_float = np.dtype(dtype).kind == "f"
        require(coding <= max(_Coding) and (coding >= _Coding.FLOATS) == is_float, "a bad array")
        if coding == _Coding.RUNS:
            n_runs = int(self.field(1)[0])
            require(0 < n_runs < _MAX_RUNS * length, "a bad array")
            counts = self.field(n_runs)
            require(0 < counts.min() <= counts.max() <= counts.sum() == length, "a bad array")
            return self.field(n_runs).repeat(counts)
        if coding == _Coding.MULTIPLES:
            with np.errstate(all="ignore"):
                return self.field(1, dtype) * self.field(length)
        if coding == _Coding.TABLE:
            positions = self.field(length)
            require((positions >= 0) & (positions < _MAX_DISTINCT * length), "a bad array")
            return self.field(int(positions.max()) + 1, dtype)[positions]
        cells = np.zeros((length, 8), "u1")
        for plane in range(width):
            cells[:, plane] = self._take(length)
        if is_float:
            return cells.view(">f8").ravel()
        words = cells.view("<u8").ravel()
        integers = (words >> 1 ^ -(words & 1)).view(np.int64)
        return integers.cumsum() if coding == _Coding.DIFFERENCES else integers


def _deflated(block: bytes, strategy: int) -> bytes:
    compressor = zlib.compressobj(wbits=_RAW, strategy=strategy)
    return compressor.compress(block) + compressor.flush(zlib.Z_SYNC_FLUSH)


def deflate(parts: Iterable[bytes]) -> bytes:
    """A DEFLATE stream. Looking for repeats can enlarge a noisy plane, so both ways are tried."""
    blocks = [b""]
    for part in parts:
        if len(part) < _MIN_BLOCK or len(blocks[-1]) < _MIN_BLOCK:
            blocks[-1] += part
        else:
            blocks.append(part)
    strategies = zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY
    best = (min((_deflated(block, way) for way in strategies), key=len) for block in blocks)
    return b"".join(best) + zlib.compressobj(wbits=_RAW).flush()


def inflate(stream: bytes, max_bytes: int) -> bytes:
    """The contents of a DEFLATE stream. Whatever follows its end is ignored."""
    decompressor = zlib.decompressobj(_RAW)
    contents = decompressor.decompress(stream, max_bytes + 1)
    require(decompressor.eof and len(contents) <= max_bytes, "bad sizes")
    return contents
