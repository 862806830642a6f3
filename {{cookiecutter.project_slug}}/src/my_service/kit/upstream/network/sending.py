"""Write an httpx request as HTTP/1.1, and refuse one that a server could read as two."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

import httpx

from .connection import Connection

_is_token = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-zA-Z]+").fullmatch
_is_target = re.compile(rb"[\x21-\x7e]+").fullmatch
_breaks_a_line = re.compile(rb"[\r\n\0]").search


async def send_request(
    connection: Connection, request: httpx.Request, target: bytes, timeout: float | None
) -> bool:
    """Returns whether the connection may carry another request after this one."""
    method = request.method.encode()
    if not (_is_token(method) and _is_target(target)):
        raise httpx.LocalProtocolError("the method or the target has an illegal character")
    lines = [b"%b %b HTTP/1.1" % (method, target)]
    length, chunked, keeps_alive = b"0", False, True
    for name, value in request.headers.raw:
        if not _is_token(name) or _breaks_a_line(value):
            raise httpx.LocalProtocolError(f"the header {name!r} has an illegal character")
        known_as = name.lower()
        lines.insert(1 if known_as == b"host" else len(lines), b"%b: %b" % (name, value))
        if known_as == b"content-length":
            length = value
        elif known_as == b"transfer-encoding":
            chunked = True
        elif known_as == b"connection" and b"close" in value.lower():
            keeps_alive = False
    if not length.isdigit():
        raise httpx.LocalProtocolError("Content-Length is not a number")
    head = b"\r\n".join([*lines, b"", b""])
    framing = _Chunked() if chunked else _Counted(int(length))

    if isinstance(request.stream, httpx.ByteStream):  # All in one write, and so in one packet.
        await connection.send(head + framing.wrap(request.read()) + framing.end(), timeout)
        return keeps_alive
    await connection.send(head, timeout)
    stream = cast(httpx.AsyncByteStream, request.stream)
    async with aclosing(cast(AsyncGenerator[bytes], aiter(stream))) as pieces:
        async for piece in pieces:
            await connection.send(framing.wrap(piece), timeout)
    if end := framing.end():
        await connection.send(end, timeout)
    return keeps_alive


class _Chunked:
    def wrap(self, piece: bytes) -> bytes:
        # An empty chunk would end the body.
        return b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""

    def end(self) -> bytes:
        return b"0\r\n\r\n"


class _Counted:
    def __init__(self, length: int) -> None:
        self._left = length

    def wrap(self, piece: bytes) -> bytes:
        self._left -= len(piece)
        if self._left < 0:
            raise httpx.LocalProtocolError("the body is longer than its Content-Length")
        return piece

    def end(self) -> bytes:
        if self._left:
            raise httpx.LocalProtocolError("the body is shorter than its Content-Length")
        return b""
