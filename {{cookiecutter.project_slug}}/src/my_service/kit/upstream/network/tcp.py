"""A TCP stream that asks the socket first, and the event loop only if it has to wait.

On asyncio, anyio's own stream takes a turn of the loop for every read and write.
"""

import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import anyio
from anyio.abc import ByteStream, SocketAttribute
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

# A fast peer never makes us wait, so nothing else could run, and no deadline could fire.
_CALLS_PER_CHECKPOINT = 16


class TcpStream(ByteStream):
    """Its failures are `OSError`s, or `anyio.ClosedResourceError` if it is closed meanwhile."""

    def __init__(self, raw: socket.socket) -> None:
        self._socket, self._calls, self._has_just_sent = raw, 0, False

    @classmethod
    async def connect(cls, address: str, port: int) -> Self:
        await checkpoint_if_cancelled()
        raw = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        try:
            raw.setblocking(False)
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with suppress(BlockingIOError):
                raw.connect((address, port))
            await anyio.wait_writable(raw.fileno())
            if code := raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
        except BaseException:
            raw.close()
            raise
        return cls(raw)

    async def send(self, item: bytes) -> None:
        await (checkpoint() if self._is_others_turn() else checkpoint_if_cancelled())
        rest, self._has_just_sent = memoryview(item), True
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket.fileno())

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if self._has_just_sent and self._socket.fileno() >= 0:  # Too soon for an answer.
            self._has_just_sent = False
            await anyio.wait_readable(self._socket.fileno())
        elif self._is_others_turn():
            await checkpoint()
        while True:
            try:
                data = self._socket.recv(max_bytes)
            except BlockingIOError:
                await anyio.wait_readable(self._socket.fileno())
                continue
            if not data:
                raise anyio.EndOfStream
            return data

    def _is_others_turn(self) -> bool:
        self._calls += 1
        return self._calls % _CALLS_PER_CHECKPOINT == 0

    async def send_eof(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        if self._socket.fileno() >= 0:
            anyio.notify_closing(self._socket.fileno())
            self._socket.close()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {SocketAttribute.raw_socket: lambda: self._socket}
