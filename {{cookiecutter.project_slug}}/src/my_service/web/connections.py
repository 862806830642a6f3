"""What hypercorn has no setting for: a send timeout, and HTTP/1.1 only.

This is the one module that uses hypercorn's internals, which is why its version is capped.
"""

import math
import socket
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import anyio
import h11
from hypercorn.events import Closed, Event
from hypercorn.protocol import events
from hypercorn.protocol.h11 import H11Protocol

from ..concurrency.deadlines import time_left

# A client counts as reading if it takes this much within each send timeout.
SLICE = 65536


class Connections:
    """Closes connections that have been idle, or stuck in a write, for too long."""

    def __init__(self, *, keep_alive: float, send_timeout: float) -> None:
        self.keep_alive, self.send_timeout = keep_alive, send_timeout
        self._open: WeakSet[Connection] = WeakSet()
        self._pause = anyio.CancelScope()

    def create(self, *arguments: Any) -> "Connection":
        connection = Connection(*arguments)
        self._open.add(connection)
        return connection

    def tighten(self, *, keep_alive: float = math.inf, send_timeout: float = math.inf) -> None:
        self.keep_alive = min(self.keep_alive, keep_alive)
        self.send_timeout = min(self.send_timeout, send_timeout)
        self._pause.cancel()

    async def sweep(self) -> None:
        """One task for all connections: a timer for each write would cost more than the write."""
        while True:
            now = anyio.current_time()
            for connection in list(self._open):
                stalled = now - connection.writing_since > self.send_timeout
                if stalled or now - connection.idle_since > self.keep_alive:
                    connection.abort()
            with anyio.CancelScope() as self._pause:
                await anyio.sleep(max(0.01, min(4, self.keep_alive, self.send_timeout) / 4))


class Connection(H11Protocol):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.idle_since, self.writing_since = anyio.current_time(), math.inf
        self._closed = False
        self._server: Any = self.send.__self__  # type: ignore[attr-defined]
        # hypercorn's own idle task would hold the socket of a client that has left until the
        # keep-alive ran out. It calls `restart` and `stop`, below.
        self._server.idle_task = self
        if hasattr(self._server, "writer"):
            # Nothing may wait in asyncio's buffer once a write has returned: `abort` drops it.
            self._server.writer.transport.set_write_buffer_limits(0)

    async def restart(self, *_: object) -> None:
        self.idle_since = anyio.current_time()

    async def stop(self) -> None:
        self.idle_since = math.inf

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never switch to HTTP/2: hypercorn buffers its responses without limit."""

    async def handle(self, event: Event) -> None:
        if isinstance(event, Closed):
            await self._note_closed()
        await super().handle(event)

    async def stream_send(self, event: events.Event) -> None:
        if self._closed:
            return
        pieces = [event]
        if isinstance(event, events.Body) and len(event.data) > SLICE:
            starts = range(0, len(event.data), SLICE)
            pieces = [events.Body(event.stream_id, event.data[at : at + SLICE]) for at in starts]
        self.writing_since = anyio.current_time()
        for piece in pieces:
            # A write that is cancelled half-way corrupts the reply. The sweep is its bound.
            with anyio.CancelScope(shield=True):  # noqa: SCOPE1
                await super().stream_send(piece)
            if self._closed:
                return
            if len(pieces) > 1 and time_left() > 0:
                self.writing_since = anyio.current_time()
        self.writing_since = math.inf

    async def _maybe_recycle(self) -> None:
        await super()._maybe_recycle()
        if self.connection.our_state in (h11.DONE, h11.MUST_CLOSE, h11.SEND_BODY):
            await self._note_closed()

    async def _note_closed(self) -> None:
        self._closed = True
        # What is still buffered gets one send timeout to leave.
        self.writing_since = min(self.writing_since, anyio.current_time())
        # A reader that is paused on a pipelined request would wait for ever.
        self.connection = h11.Connection(h11.SERVER)
        await self.can_read.set()

    def abort(self) -> None:
        """Close the socket under hypercorn, which then tells the request that its client left."""
        self.idle_since = self.writing_since = math.inf
        if hasattr(self._server, "writer"):  # asyncio
            self._server.writer.transport.abort()
        else:
            with suppress(OSError):
                self._server.stream.socket.shutdown(socket.SHUT_RDWR)
