"""A text file as UTF-8, whichever of Excel's encodings it was saved in."""

import codecs
import io
import math
import re
from typing import Any

from charset_normalizer import from_bytes

from slopewood.cli.tables.options import Reading

_CHUNK_BYTES = 2**20
# A byte-order mark or an accented letter of UTF-8, as Windows-1252 would garble them.
_UTF8_TRACE = re.compile(rb"^\xef\xbb\xbf|\xc3[\x80-\xbf]")


def _detect(chunk: bytes, trained: str | None) -> str:
    """The first encoding that fits. The library's own ranking can garble valid UTF-8."""
    allowed = ["utf_8", "utf_16", *filter(None, [trained]), "cp1252"]
    matches = from_bytes(
        chunk, cp_isolation=allowed, threshold=math.inf, preemptive_behaviour=False
    )
    fitting = {
        codecs.lookup(name).name for match in matches for name in match.could_be_from_charset
    }
    encoding = next((name for name in allowed if codecs.lookup(name).name in fitting), None)
    if encoding is None or (encoding == "cp1252" and _UTF8_TRACE.search(chunk)):
        raise UnicodeError
    return encoding


class Utf8File(io.RawIOBase):
    """Reads the file once, so it may be a pipe. The first bytes beyond ASCII show the encoding."""

    def __init__(self, file: io.BufferedIOBase, reading: Reading, notes: list[str]) -> None:
        self._file = file
        self._trained = reading.trained.encoding
        self._notes = notes
        self._decoder = codecs.getincrementaldecoder(reading.encoding or "utf_8")()
        self._is_settled = reading.encoding is not None
        self._is_recoded = self._is_settled
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            chunk = self._file.read(_CHUNK_BYTES)
            if not (self._is_settled or chunk.isascii()):
                chunk = self._complete(chunk)
                self._settle(chunk)
            if self._is_recoded:
                self._pending = memoryview(self._decoder.decode(chunk, not chunk).encode())
            else:
                self._pending = memoryview(chunk)
            if not chunk:
                break
        size = min(len(buffer), len(self._pending))
        buffer[:size], self._pending = self._pending[:size], self._pending[size:]
        return size

    def _complete(self, chunk: bytes) -> bytes:
        """Read on to a pair of ASCII bytes, after which no encoding is within a character."""
        parts = [chunk[:-2], chunk[-2:]]
        while not parts[-1].isascii():
            parts.append(self._file.read(2))
        return b"".join(parts)

    def _settle(self, chunk: bytes) -> None:
        encoding = _detect(chunk, self._trained)
        self._decoder = codecs.getincrementaldecoder(encoding)()
        self._is_settled, self._is_recoded = True, encoding != "utf_8"
        if encoding not in ("utf_8", "utf_16"):
            word = re.search(r"\w{0,20}[^\x00-\x7f]\w{0,20}", chunk.decode(encoding))
            self._notes.append(
                f"The file is read as {encoding}, which gives text such as {word and word[0]!r}. "
                "If that is garbled, pass --encoding."
            )
