"""Read one HTTP/1.1 response from a connection. llhttp parses it, and calls the `on_` methods."""

import httptools
import httpx

from .connection import Connection

# The parser keeps headers and trailers in memory. httpx's own transport has the same limit.
_MAX_HEAD_BYTES = 100 * 1024
_FRAMING = (b"content-length", b"transfer-encoding")


class Incoming:
    def __init__(self, connection: Connection, method: str, timeout: float | None) -> None:
        self._connection, self._method, self._timeout = connection, method, timeout
        self.status, self.reason, self.version = 0, b"", b""
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = False
        self.reusable = False
        """Whether the connection can carry another request, once this response is complete."""
        self._body: list[bytes] = []
        self._bytes_without_body = 0
        self._failure = ""
        self.on_body = self._body.append
        self._parser = httptools.HttpResponseParser(self)
        # Small servers get these wrong, and httpx's own transport forgives them.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_keep_alive=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
            lenient_chunked_length=True,
        )

    async def read_head(self) -> None:
        while not self.status:
            await self._read_more()

    @property
    def must_wait(self) -> bool:
        return not (self._body or self.complete or self._failure)

    async def read_body(self) -> bytes:
        """All of the body that has arrived since the last call. Empty at its end."""
        while not (self._body or self.complete):
            await self._read_more()
        data = b"".join(self._body)
        self._body.clear()
        return data

    async def _read_more(self) -> None:
        # A failure is raised only now, so that the bytes that came before it have been delivered.
        if self._failure:
            raise httpx.RemoteProtocolError(self._failure)
        if data := await self._connection.receive(self._timeout):
            self._parse(data)
        elif self.status and not any(name.lower() in _FRAMING for name, _ in self.headers):
            self.complete = True  # A body of no stated length ends with its connection.
        else:
            self._failure = f"the connection closed before the {self._part} had ended"

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self.status, self._failure = 0, "this transport cannot switch protocols"
        except httptools.HttpParserError as error:
            self.reusable, self._failure = False, f"the {self._part} is malformed: {error}"
        if self._body and self._has_no_body():
            self.reusable = False
            self._body.clear()
        if self._body or self.complete:
            self._bytes_without_body = 0
        else:
            self._bytes_without_body += len(data)
            if self._bytes_without_body > _MAX_HEAD_BYTES:
                self._failure = f"the headers have more than {_MAX_HEAD_BYTES} bytes"

    @property
    def _part(self) -> str:
        return "body" if self.status else "head"

    def _has_no_body(self) -> bool:
        return self._method in ("HEAD", "CONNECT") or self.status in (204, 304)

    def on_message_begin(self) -> None:
        if self.complete:  # It would be taken for the answer to the next request.
            raise ValueError("more follows the end of the response")
        self.reason, self.headers = b"", []  # Those of a 100 Continue, if there was one.

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self.reusable = status, self._parser.should_keep_alive()
            self.version = b"HTTP/" + self._parser.get_http_version().encode()
            self.complete = self._has_no_body()

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    def close(self) -> None:
        """The parser and this refer to each other, and would wait for the garbage collector."""
        self._failure = "the response was closed"
        self._parser = _NO_PARSER


_NO_PARSER = httptools.HttpResponseParser(None)
