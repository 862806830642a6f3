"""Run hypercorn on our own listener, with its shutdown in our hands.

Its `graceful_timeout` is ignored on Python 3.12 and later (pgjones/hypercorn#308), and on 3.11
it cancels through shields. So it gets no deadline, and `Drain` cancels the requests.
"""

import asyncio
import logging
import os
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from functools import lru_cache
from typing import Any

import anyio
import hypercorn.protocol
from anyio.lowlevel import checkpoint
from hypercorn.config import Config, Sockets
from starlette.types import ASGIApp, Receive, Scope, Send

from ..concurrency.unwrap import unwrap_single
from ..web.lifetime import CRASH_IS_LOGGED
from .connections import SLICE, Connections, has_input
from .settings import KitSettings

# Longer than AWS's load balancer (60 s) and Google's (600 s). The side that reuses a
# connection must be the one that closes it, or some requests become 502s.
KEEP_ALIVE = 620
# After the listener closes, idle connections stay open this long. A request may already be on its
# way down one.
_LAST_CALL = 0.2
# Pythons that were built against old headers, as conda's are, lack the constant.
_TCP_NOTSENT_LOWAT = getattr(socket, "TCP_NOTSENT_LOWAT", 25 if sys.platform == "linux" else None)


def listen(host: str, port: int) -> socket.socket:
    """Raises `OSError` if the address is taken or not this machine's."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if _TCP_NOTSENT_LOWAT is not None:
        # Keep the kernel's send buffer small. Otherwise it takes megabytes at once, and a client
        # that is reading them slowly looks to us as if it had stalled.
        with suppress(OSError):
            listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, SLICE)
    listener.setblocking(False)
    return listener


def _most_idle_connections(settings: KitSettings) -> int:
    """They cost memory, and must leave descriptors for requests and for upstreams."""
    descriptors = os.sysconf("SC_OPEN_MAX") if sys.platform != "win32" else -1
    wanted = max(2000, settings.max_requests)
    return min(wanted, descriptors // 4) if descriptors > 0 else wanted


@lru_cache(maxsize=1)
def _date(second: int) -> bytes:
    return formatdate(second, usegmt=True).encode()


class _Config(Config):
    backlog = 4096
    errorlog = logging.getLogger("hypercorn")
    graceful_timeout = 365 * 24 * 3600

    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener

    def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
        return [(b"date", _date(int(time.time())))]

    def create_sockets(self) -> Sockets:
        return Sockets([], [self._listener], [])


class Server:
    def __init__(
        self, app: ASGIApp, state: dict[str, Any], listener: socket.socket, settings: KitSettings
    ) -> None:
        self.connections = Connections(
            self._call_app,
            keep_alive=KEEP_ALIVE,
            send_timeout=settings.send_timeout,
            ping_every=settings.heartbeat,
            limit=_most_idle_connections(settings),
        )
        self._app, self._state, self._config = app, state, _Config(listener)
        self._listener = listener
        self._closing, self._closed = anyio.Event(), anyio.Event()

    async def accept_the_queue(self) -> None:
        """The kernel has told these clients that they are connected. Closing would reset them."""
        while has_input(self._listener):  # noqa: ASYNC110 (hypercorn is what accepts them)
            await anyio.sleep(0.005)
        for _ in range(10):  # hypercorn waits only for those whose tasks have started.
            await checkpoint()

    def close_listener(self) -> None:
        """Accept no more connections, and close each open one when it has nothing to do."""
        self._closing.set()
        self.connections.tighten(keep_alive=_LAST_CALL)

    async def wait_closed(self) -> None:
        await self._closed.wait()

    async def _run(self) -> None:
        serve: Any
        if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
            from hypercorn.asyncio import serve
        else:
            from hypercorn.trio import serve
        hypercorn.protocol.H11Protocol = self.connections.create  # type: ignore[attr-defined, assignment]
        await serve(_no_lifespan, self._config, shutdown_trigger=self._closing.wait)
        self._closed.set()

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"] = self._state.copy()
        try:
            await self._app(scope, receive, send)
        except Exception:
            if not scope.get(CRASH_IS_LOGGED):
                _Config.errorlog.exception("unexpected error")


async def _no_lifespan(scope: Scope, receive: Receive, send: Send) -> None:
    """All that hypercorn calls itself. The app's lifespan is running already."""
    await receive()
    await send({"type": "lifespan.startup.complete"})
    await receive()
    await send({"type": "lifespan.shutdown.complete"})


@asynccontextmanager
async def open_server(
    app: ASGIApp, state: dict[str, Any], listener: socket.socket, settings: KitSettings
) -> AsyncIterator[Server]:
    """Serve during the block. Leaving it waits for the last connection. One for each process."""
    server = Server(app, state, listener, settings)
    with unwrap_single():
        async with anyio.create_task_group() as group:
            group.start_soon(server.connections.close_overdue)
            # Run hypercorn in a child task. Awaited directly on Python 3.11, a clean shutdown
            # exits with status 1.
            group.start_soon(server._run)
            yield server
            server.close_listener()
            await server.wait_closed()
            group.cancel_scope.cancel()
