"""Decode server-sent events from bytes, as the HTML standard frames them.

httpx's `aiter_lines()` is unbounded, and also splits at U+2028 inside a JSON string.
"""

from codecs import BOM_UTF8


class EventTooLarge(Exception):
    pass


class EventDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._partial_line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._at_start = True

    @property
    def pending(self) -> int:
        """The size of the event that is not yet whole."""
        return self._size + len(self._partial_line)

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Other fields are ignored."""
        if self._after_cr:  # A CRLF may be split between chunks.
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()  # For bytes, that means CR, LF and CRLF only.
        rest = lines.pop() if lines and chunk[-1] not in b"\r\n" else b""
        if lines and (self._partial_line or self._at_start):
            lines[0] = bytes(self._partial_line) + lines[0]
            self._partial_line.clear()
            if self._at_start:
                lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        self._partial_line += rest

        events = []
        for line in lines:
            if line.startswith(b"data:") or line == b"data":
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif line.startswith(b"error:"):  # Not in the standard, but llama.cpp has sent it.
                events.append(b'{"error":%b}' % line[6:])
            elif not line and self._data and self._size <= self._max_bytes:
                events.append(b"\n".join(self._data))
                self._data.clear()
                self._size = 0
        if self.pending > self._max_bytes:
            raise EventTooLarge
        return events
