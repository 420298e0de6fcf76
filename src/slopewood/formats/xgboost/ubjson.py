"""Universal Binary JSON, as far as XGBoost uses it. Typed arrays become NumPy arrays."""

from typing import Any

import numpy as np

from slopewood.errors import ModelFileError
from slopewood.formats.files import MAX_NESTING, check_limit
from slopewood.model.model import require

_CODES = {b"i": "i1", b"U": "u1", b"I": "i2", b"l": "i4", b"L": "i8", b"d": "f4", b"D": "f8"}
_NUMBERS = {marker: np.dtype(f">{code}") for marker, code in _CODES.items()}
_MARKERS = {code: marker for marker, code in _CODES.items()}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


class _Reader:
    def __init__(self, contents: bytes) -> None:
        self._contents = contents
        self.at = 0

    def take(self, size: int) -> bytes:
        if self.at + size > len(self._contents):
            raise ModelFileError("the file is truncated.")
        self.at += size
        return self._contents[self.at - size : self.at]

    def _skips(self, marker: bytes) -> bool:
        is_next = self._contents.startswith(marker, self.at)
        self.at += is_next
        return is_next

    def _number(self, marker: bytes) -> Any:
        dtype = _NUMBERS[marker]
        stored = self.take(dtype.itemsize)
        if dtype.kind == "f":
            return np.frombuffer(stored, dtype).item()
        return int.from_bytes(stored, signed=dtype.kind == "i")

    def _length(self) -> int:
        length = self._number(self.take(1))
        if type(length) is not int or length < 0:
            raise ValueError("a bad length")
        return length

    def _text(self) -> str:
        return self.take(self._length()).decode()

    def _container(self, end: bytes, depth: int) -> Any:
        check_limit(depth, MAX_NESTING, "levels of nesting")
        if end == b"]" and self._skips(b"$"):
            dtype = _NUMBERS[self.take(1)]
            require(self._skips(b"#"), "a typed array without a length")
            return np.frombuffer(self.take(self._length() * dtype.itemsize), dtype)
        size = self._length() if self._skips(b"#") else None
        items: list[Any] = []
        while (not self._skips(end)) if size is None else (len(items) < size):
            items.append(self.value(depth) if end == b"]" else (self._text(), self.value(depth)))
        return items if end == b"]" else dict(items)

    def value(self, depth: int) -> Any:
        marker = self.take(1)
        if marker in _NUMBERS:
            return self._number(marker)
        if marker in b"[{":
            return self._container(b"]" if marker == b"[" else b"}", depth + 1)
        return self._text() if marker == b"S" else _CONSTANTS[marker]


def loads(contents: bytes) -> Any:
    """The value that some bytes hold. An unknown marker raises KeyError."""
    reader = _Reader(contents)
    value = reader.value(0)
    require(reader.at == len(contents), "bytes after its end")
    return value


def _integer(number: int) -> bytes:
    return b"L" + number.to_bytes(8, signed=True)


def _text(text: str) -> bytes:
    return _integer(len(text.encode())) + text.encode()


def dumps(value: Any) -> bytes:
    """Dicts, lists, arrays, text and whole numbers, as bytes."""
    if isinstance(value, dict):
        return b"{" + b"".join(_text(key) + dumps(item) for key, item in value.items()) + b"}"
    if isinstance(value, list):
        return b"[#" + _integer(len(value)) + b"".join(map(dumps, value))
    if isinstance(value, np.ndarray):
        marker = _MARKERS[value.dtype.str[1:]]
        return (
            b"[$" + marker + b"#" + _integer(len(value)) + value.astype(_NUMBERS[marker]).tobytes()
        )
    return b"S" + _text(value) if isinstance(value, str) else _integer(value)
