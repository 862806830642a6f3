"""Lend out connections, so that no request ever queues inside httpx.

httpcore's pool loses a slot for good when a queued request is cancelled (encode/httpcore#1093),
and its cost grows with the square of its size. So callers wait on a semaphore here, and on trio
each borrows a transport that holds a single connection.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

import anyio
import httpx

from ..concurrency.arguments import check_limit
from ..concurrency.background import in_background
from ..concurrency.cleanup import bounded_cleanup
from . import transports

Transport = httpx.AsyncBaseTransport

CLOSE_TIMEOUT = 0.25


class Pool:
    """Slots in front of one transport that all borrowers share."""

    def __init__(self, size: int, transport: Callable[[], Transport]) -> None:
        check_limit(size, "max_connections")
        self._size, self._transport = size, transport
        self._slots = anyio.Semaphore(size, fast_acquire=True)

    @property
    def in_use(self) -> int:
        return self._size - self._slots.value

    async def borrow(self) -> Transport:
        if self._slots.value:
            self._slots.acquire_nowait()
        else:
            await self._slots.acquire()
        return self._transport()

    def give_back(self, transport: Transport) -> None:
        self._slots.release()

    async def discard(self, transport: Transport) -> None:
        """In place of `give_back`, after a call that failed or was cancelled."""
        self._slots.release()


class ExclusivePool(Pool):
    """A transport for each borrower. The newest is reused first, so the surplus ages out."""

    def __init__(self, size: int, create: Callable[[], Transport]) -> None:
        super().__init__(size, lambda: self._idle.pop()[0] if self._idle else create())
        self._idle: deque[tuple[Transport, float]] = deque()

    def give_back(self, transport: Transport) -> None:
        self._idle.append((transport, anyio.current_time()))
        self._slots.release()

    async def discard(self, transport: Transport) -> None:
        self._slots.release()
        await transport.aclose()

    async def close_idle(self, older_than: float) -> None:
        while self._idle and self._idle[0][1] <= anyio.current_time() - older_than:
            with bounded_cleanup(CLOSE_TIMEOUT, "a connection"):
                await self._idle.popleft()[0].aclose()

    async def expire(self) -> None:
        while True:
            await anyio.sleep(transports.KEEP_ALIVE / 2)
            await self.close_idle(transports.KEEP_ALIVE)


@asynccontextmanager
async def open_pool(url: httpx.URL, size: int) -> AsyncIterator[Pool]:
    proxy = await anyio.to_thread.run_sync(transports.proxy_for, url)
    needed = "https" in (url.scheme, proxy and proxy.url.scheme)
    tls = await anyio.to_thread.run_sync(partial(transports.tls_context, needed=needed))
    if anyio.get_cancelled_exc_class() is asyncio.CancelledError:
        shared = transports.shared_transport(tls, proxy)
        try:
            yield Pool(size, lambda: shared)
        finally:
            with bounded_cleanup(CLOSE_TIMEOUT, "a connection pool"):
                await shared.aclose()
        return
    pool = ExclusivePool(size, partial(transports.single_transport, tls, proxy))
    try:
        async with in_background(pool.expire):
            yield pool
    finally:
        with bounded_cleanup(CLOSE_TIMEOUT, "a connection pool"):
            await pool.close_idle(0)
