"""Run blocking code so that its caller's timeout fires on time, and its threads cannot pile up.

A thread cannot be stopped, so a cancelled caller can only leave it behind. anyio's limiter forgets
such a thread at once, and a function that hangs would get a new one for every call.
"""

import threading
from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.lowlevel import RunVar

T = TypeVar("T")


class BoundedThreads:
    def __init__(self, limit: int) -> None:
        self._limit, self._running = limit, threading.BoundedSemaphore(limit)
        self._limiter: RunVar[anyio.CapacityLimiter] = RunVar("threads")

    async def run(self, fn: Callable[[], T]) -> T:
        """At most `limit` calls run at once, counting those that were left behind.

        If the caller is cancelled while it waits for its turn, `fn` never starts.
        """

        def in_turn() -> T:
            while not self._running.acquire(timeout=0.05):
                anyio.from_thread.check_cancelled()
            try:
                anyio.from_thread.check_cancelled()
                return fn()
            finally:
                self._running.release()

        if (limiter := self._limiter.get(None)) is None:
            self._limiter.set(limiter := anyio.CapacityLimiter(self._limit))
        return await anyio.to_thread.run_sync(in_turn, abandon_on_cancel=True, limiter=limiter)
