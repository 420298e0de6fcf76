"""A socket between two workers, which sends and receives at once so that neither waits for room.

Dask's own connections need an event loop, which made each exchange take several times as long.
"""

import selectors
import socket
import ssl
from collections.abc import Callable, Sequence

POLL_SECONDS = 0.5
_HEADER_BYTES = 8
_MAX_JOINED_BYTES = 2**16  # the parts of a longer message are sent one by one, without a copy


class Link:
    """One end of a connection. While it waits, it calls `check`, which may raise."""

    def __init__(self, connected: socket.socket, check: Callable[[], None]) -> None:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setblocking(False)
        self._socket, self.check = connected, check
        self._buffer = bytearray()
        self._selector = selectors.DefaultSelector()
        self._selector.register(connected, selectors.EVENT_READ)

    def exchange(self, parts: Sequence[bytes | memoryview], max_bytes: int | None) -> memoryview:
        """Send the parts of any message, and receive one of at most `max_bytes`, unless None.

        The next exchange overwrites the result. Dask's workers return freed memory to the system at
        once, so a new buffer for each message would cost more than the transfer.
        """
        n_bytes, received = sum(map(len, parts)), memoryview(b"")
        parts = [n_bytes.to_bytes(_HEADER_BYTES), *parts] if parts else []
        if 0 < n_bytes <= _MAX_JOINED_BYTES:
            parts = [b"".join(parts)]
        unsent = [memoryview(part) for part in parts]
        if max_bytes is not None:
            if (n_bytes := int.from_bytes(self._receive(unsent, _HEADER_BYTES))) > max_bytes:
                raise ConnectionAbortedError("the message is too long")
            received = self._receive(unsent, n_bytes)
        while events := self._send_some(unsent):
            self._wait(events)
        return received

    def _receive(self, unsent: list[memoryview], n_bytes: int) -> memoryview:
        if n_bytes > len(self._buffer):
            self._buffer = bytearray(n_bytes)
        received = room = memoryview(self._buffer)[:n_bytes]
        while room:
            events = self._send_some(unsent)
            try:
                if not (count := self._socket.recv_into(room)):
                    raise ConnectionResetError("the other worker closed the connection")
                room = room[count:]
            except ssl.SSLWantWriteError:
                self._wait(events | selectors.EVENT_WRITE)
            except (BlockingIOError, ssl.SSLWantReadError):
                self._wait(events | selectors.EVENT_READ)
        return received

    def _send_some(self, unsent: list[memoryview]) -> int:
        """Send what the socket takes now. Return the event that the rest waits for, or 0."""
        try:
            while unsent:
                rest = unsent[0][self._socket.send(unsent[0]) :]
                unsent[:1] = [rest] if rest else []
        except ssl.SSLWantReadError:
            return selectors.EVENT_READ
        except (BlockingIOError, ssl.SSLWantWriteError):
            return selectors.EVENT_WRITE
        return 0

    def _wait(self, events: int) -> None:
        self._selector.modify(self._socket, events)
        while not self._selector.select(POLL_SECONDS):
            self.check()

    def close(self) -> None:
        """Close the connection, which wakes the other worker if it is waiting."""
        self._selector.close()
        self._socket.close()
