"""What hypercorn has no setting for: a send timeout, no HTTP/2, and word of a lost connection.

This is the one module that uses hypercorn's internals, which is why its version is capped.
"""

import asyncio
import logging
import math
import os
import select
import selectors
import socket
import struct
import sys
from collections import OrderedDict
from contextlib import suppress
from heapq import merge
from itertools import chain, islice, takewhile
from typing import Any
from weakref import WeakSet

import anyio
import h11
from anyio.lowlevel import checkpoint
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import events
from hypercorn.protocol.h11 import H11Protocol
from starlette.types import ASGIApp, Scope

from ..concurrency import memory
from ..concurrency.deadlines import time_left
from ..web.departure import CONNECTION_LOST
from ..web.upload import BODY_HAS_COME
from .websocket import WebSocket, scope_for

log = logging.getLogger(__name__)

# A client counts as reading if it takes this much within each send timeout.
SLICE = 65536
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)  # It needs no descriptor.


def has_input(sock: Any) -> bool:
    """For a listener, that is a connection which has not been accepted."""
    with suppress(OSError, ValueError), _Selector() as selector:
        selector.register(sock.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))
    return False


class Connections:
    """Closes connections that have been idle, or stalled, for too long."""

    def __init__(
        self, app: ASGIApp, *, keep_alive: float, send_timeout: float, ping_every: float, limit: int
    ) -> None:
        self.app, self.ping_every = app, ping_every
        self.keep_alive, self.send_timeout = keep_alive, send_timeout
        self._open: WeakSet[Connection] = WeakSet()
        self._pause = anyio.CancelScope()
        self._limit, self._evicted, self._next_warning = limit, 0, -math.inf
        self.unused: OrderedDict[Connection, None] = OrderedDict()
        self.idle: OrderedDict[Connection, None] = OrderedDict()
        """These two have no request, and are in order of age. An unused one has never had one."""

    def create(self, *arguments: Any) -> "Connection":
        if len(self.unused) + len(self.idle) >= self._limit:
            self._make_room()
        connection = Connection(self, *arguments)
        self._open.add(connection)
        self.unused[connection] = None
        return connection

    def _make_room(self) -> None:
        """Close the oldest silent one. Refusing the newest would let silence lock clients out."""
        now = anyio.current_time()  # One that has only just come is about to speak.
        silent = takewhile(lambda each: now - each.idle_since > 1, self.unused)
        by_age = merge(self.unused, self.idle, key=lambda each: each.idle_since)
        for connection in islice(chain(silent, by_age), 8):
            if not has_input(connection.socket()):
                connection.abort()
                self._evicted += 1
                break
        if self._evicted and anyio.current_time() > self._next_warning:
            facts = {"limit": self._limit, "closed_so_far": self._evicted}
            log.warning("too many idle connections: closing the oldest", extra=facts)
            self._next_warning = anyio.current_time() + 10

    def forget(self, connection: "Connection") -> None:
        self.unused.pop(connection, None)
        self.idle.pop(connection, None)

    def tighten(self, *, keep_alive: float = math.inf, send_timeout: float = math.inf) -> None:
        self.keep_alive = min(self.keep_alive, keep_alive)
        self.send_timeout = min(self.send_timeout, send_timeout)
        self._pause.cancel()

    def _has_idled_too_long(self, connection: "Connection", now: float) -> bool:
        """A request that came in time takes a few turns of a busy loop to be seen."""
        patience = min(
            self.keep_alive, self.send_timeout if connection in self.unused else math.inf
        )
        if now - connection.idle_since <= patience:
            connection.quiet_rounds = 0
            return False
        connection.quiet_rounds = (
            0 if has_input(connection.socket()) else connection.quiet_rounds + 1
        )
        return connection.quiet_rounds > 2 or not patience

    async def close_overdue(self) -> None:
        """One task for all connections: a timer for each write would cost more than the write."""
        while True:
            now = anyio.current_time()
            for connection in list(self._open):
                stalled = now - connection.stalled_since > self.send_timeout
                if stalled or self._has_idled_too_long(connection, now):
                    connection.abort()
                elif connection.reader_is_held_up:
                    connection.check_for_hang_up()
            with anyio.CancelScope() as self._pause:
                await anyio.sleep(max(0.01, min(4, self.keep_alive, self.send_timeout) / 4))


class Connection(H11Protocol):
    def __init__(self, owner: Connections, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._owner = owner
        self.app = self._run_request  # type: ignore[assignment]
        self._watch: dict[str, Any] = {}
        self._websocket: WebSocket | None = None
        self.reader_is_held_up, self.quiet_rounds = False, 0
        self.idle_since, self.stalled_since = anyio.current_time(), math.inf
        self._closed = self._hung_up = self._sending_head = self._has_a_small_body = False
        self._head = b""
        self._server: Any = self.send.__self__  # type: ignore[attr-defined]
        self.send = self._send
        # hypercorn's own idle task would hold the socket of a client that has left until the
        # keep-alive ran out. `_send` keeps the time in its place.
        self._server.idle_task = _NoIdleTask()
        self._transport: asyncio.WriteTransport | None = None
        # hypercorn's asyncio server has a `writer`. Its trio server has a `stream`.
        if hasattr(self._server, "writer"):
            self._transport = transport = self._server.writer.transport
            # Make a write wait until the kernel has all of it. `abort` drops whatever is still in
            # the buffer of asyncio, which could be the end of a reply.
            transport.set_write_buffer_limits(0)

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never switch to HTTP/2: hypercorn buffers its responses without limit."""

    async def _run_request(self, scope: Any, receive: Any, send: Any, *_: object) -> None:
        async def ask_for_the_body() -> Any:
            if self.connection.they_are_waiting_for_100_continue:
                go_on = h11.InformationalResponse(status_code=100, headers=[])
                await H11Protocol._send_h11_event(self, go_on)
            return await receive()

        if self.connection.their_state is h11.DONE and self._has_a_small_body:
            scope["extensions"][BODY_HAS_COME] = {}
        is_waiting = self.connection.they_are_waiting_for_100_continue
        await self._owner.app(
            self._watched(scope), ask_for_the_body if is_waiting else receive, send
        )

    def _watched(self, scope: Scope) -> Scope:
        self._watch = scope["extensions"][CONNECTION_LOST] = {"lost": self._hung_up}
        return scope

    async def _create_stream(self, request: h11.Request) -> None:
        headers = dict(request.headers)
        # hypercorn blocks once ten pieces of a body are unread. A small body cannot fill that
        # queue, so it needs no task to keep reading it.
        is_small = int(headers.get(b"content-length", 0)) <= SLICE
        self._has_a_small_body = is_small and b"transfer-encoding" not in headers
        if headers.get(b"upgrade", b"").lower() != b"websocket" or request.method != b"GET":
            await super()._create_stream(request)
            return
        scope = self._watched(scope_for(request, self.client, self.server))
        self._websocket = WebSocket(scope, self._write_all, self.abort)
        self.task_group.spawn(self._run_websocket, self._websocket)

    async def _run_websocket(self, websocket: WebSocket) -> None:
        await websocket.serve(self._owner.app, self._owner.ping_every, self._owner.send_timeout)
        await self._send(Closed())

    async def handle(self, event: Event) -> None:
        if isinstance(event, Closed):
            await self._note_closed()
        self.reader_is_held_up = True  # It is seen only if this waits, for an app that is behind.
        if self._websocket is None:
            await super().handle(event)
        elif isinstance(event, RawData):
            await self._websocket.data_received(event.data)
        self.reader_is_held_up = False
        if self.idle_since < math.inf and self.connection.trailing_data[0]:
            # A client that has sent only part of its headers counts as stalled. The request's
            # budget has not started, so nothing else would ever close it.
            self.stalled_since = min(self.stalled_since, anyio.current_time())

    async def stream_send(self, event: events.Event) -> None:
        if isinstance(event, events.StreamClosed):
            with anyio.CancelScope(shield=True):  # noqa: SCOPE1 (`close_overdue` is its bound)
                if self.connection.our_state is h11.SEND_BODY:
                    await self._reset_if_close_means_end()
                await super().stream_send(event)
        else:
            self._sending_head = isinstance(event, events.Response)
            await super().stream_send(event)

    async def _reset_if_close_means_end(self) -> None:
        """An HTTP/1.0 client, such as nginx by default, takes a clean close for the body's end."""
        if getattr(self.connection, "their_http_version", None) == b"1.0":
            transport, raw = self._transport, self.socket()
            with suppress(OSError):
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if transport is not None:
                transport.abort()
                await checkpoint()  # Let it close before hypercorn sends a clean end.
            else:
                raw.close()

    async def _send_h11_event(self, event: Any) -> None:
        # hypercorn would ask for the body at once, before anything could refuse the request.
        if not (self._closed or getattr(event, "status_code", None) == 100):
            await super()._send_h11_event(event)

    async def _send(self, event: Event) -> None:
        if isinstance(event, RawData):
            data, self._head = self._head + event.data, b""
            if self._sending_head:
                self._hold(data)
            else:
                await self._write_all(data)
        elif isinstance(event, Updated):
            self.idle_since = anyio.current_time() if event.idle else math.inf
            self.stalled_since = math.inf
            self._owner.forget(self)
            if event.idle and not self._closed:
                self._owner.idle[self] = None
        else:
            await self._send(RawData(b""))  # A head that is still held.
            await self._note_closed()
            await self._server.protocol_send(event)

    def _hold(self, head: bytes) -> None:
        """If the body follows before the app next waits, it shares one write with the head."""
        self._head, self._sending_head = head, False
        if self._transport is None:
            self.task_group.spawn(self._send, RawData(b""))
        else:  # This costs less than a task.
            asyncio.get_running_loop().call_soon(self._flush_head)

    def _flush_head(self) -> None:
        head, self._head = self._head, b""
        if head and self._transport and not self._transport.is_closing():
            self._transport.write(head)

    async def _write_all(self, data: bytes) -> None:
        if data and not self._closed and (rest := self._write_at_once(data)) is not None:
            await self._write(rest)

    def _write_at_once(self, data: bytes) -> bytes | None:
        """Write a small piece straight to the socket, which needs no lock, shield or timer.

        Returns None if all of it went out. Otherwise returns the bytes for `_write` to send and
        wait for, which are empty if only the waiting is left.
        """
        transport = self._transport
        if transport is None or len(data) > SLICE or transport.is_closing():
            return data
        transport.write(data)
        return b"" if transport.get_write_buffer_size() else None

    async def _write(self, data: bytes) -> None:
        memory.hold(3 * len(data), "reply", may_refuse=False)
        rest, is_first = memoryview(data), True
        only_waits = not data  # For what `_write_at_once` has left in the buffer.
        while (rest := self._offer(rest)) or (only_waits and is_first):
            # Each slice gets a fresh send timeout, unless the request is cancelled. Then the slices
            # that are left share one, so that a slow client cannot hold up shutdown.
            if is_first or time_left() > 0:
                self.stalled_since, is_first = anyio.current_time(), False
            piece, rest = bytes(rest[:SLICE]), rest[SLICE:]
            # A write that is cancelled half-way would corrupt the reply.
            try:
                with anyio.CancelScope(shield=True):  # noqa: SCOPE1 (`close_overdue` is its bound)
                    await self._server.protocol_send(RawData(piece))
            except asyncio.CancelledError:  # As from `asyncio.wait_for`, which no shield holds off.
                self.abort()
                raise
            if self._closed:
                return
        self.stalled_since = math.inf
        memory.release("reply")

    def _offer(self, data: memoryview) -> memoryview:
        """Return what the kernel has no room for. From a fast client, it takes many slices."""
        transport = self._transport
        if sys.platform != "win32" and len(data) > SLICE and transport is not None:
            with suppress(OSError):
                if not (transport.is_closing() or transport.get_write_buffer_size()):
                    return data[os.write(self.socket().fileno(), data) :]
        return data

    async def _note_closed(self) -> None:
        self._closed = True
        self._owner.forget(self)
        self._report_hang_up()
        if self._websocket is not None:
            self._websocket.connection_lost()
        # If the client had sent a second request, hypercorn's reader is paused until the first one
        # ends. Reset the parser and wake the reader, or it waits for ever.
        self.connection = h11.Connection(h11.SERVER)
        await self.can_read.set()

    def _report_hang_up(self) -> None:
        if not self._hung_up:
            self._hung_up = self._watch["lost"] = True
            if callback := self._watch.get("callback"):
                callback()

    def check_for_hang_up(self) -> None:
        """A socket that is not being read has no other way to say that its client has gone."""
        descriptor = self.socket().fileno()
        if descriptor < 0:
            self._report_hang_up()
        elif sys.platform == "linux":
            watch = select.poll()
            watch.register(descriptor, select.POLLRDHUP)
            if watch.poll(0):
                self._report_hang_up()

    def socket(self) -> Any:
        transport = self._transport
        return transport.get_extra_info("socket") if transport else self._server.stream.socket

    def abort(self) -> None:
        """Close the socket under hypercorn, which then tells the request that its client left."""
        self.idle_since = self.stalled_since = math.inf
        self._owner.forget(self)
        if self._transport is not None:
            self._transport.abort()
        else:
            with suppress(OSError):
                self._server.stream.socket.shutdown(socket.SHUT_RDWR)


class _NoIdleTask:
    async def restart(self, *_: object) -> None:
        pass

    stop = restart
