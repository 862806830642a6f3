"""Turn SIGTERM, Ctrl-C or a crashed background task into one graceful stop.

`anyio.open_signal_receiver` hears nothing while the loop is blocked, and nothing on Windows.
A plain handler runs in both cases, so the watchdog is always armed.
"""

import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Self

import anyio

from .unwrap import stray_cancellation_fails
from .watchdog import Watchdog

log = logging.getLogger(__name__)


class Stop:
    """Enter it in the main thread, around `anyio.run()`. It handles SIGTERM, SIGHUP and Ctrl-C.

    The process is ended by force shortly after `waits + cleanup` seconds from the first signal,
    or `cleanup` seconds from the second. That holds after the block too, because a stuck thread
    can hang the interpreter's own exit.

    If another server owns the signals, do not enter it. `supervise` and `failed` still work.
    """

    def __init__(self, *, waits: float, cleanup: float) -> None:
        self.failed = False
        """Whether a supervised task ended. The process should then exit non-zero."""
        self._waits, self._cleanup = waits, cleanup
        self._signals = 0
        self._watchdog: Watchdog | None = None

    def __enter__(self) -> Self:
        self._watchdog = Watchdog()
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.request())
        # A terminal that closes may send it twice, and `nohup` has asked for it to be ignored.
        if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, lambda *_: self._signals or self.request())
        return self

    def __exit__(self, *_: object) -> None:
        self._bell.close()
        self._ringer.close()

    @property
    def handles_signals(self) -> bool:
        return self._watchdog is not None

    def request(self) -> None:
        """Act as if a signal had arrived."""
        self._signals += 1
        if self._watchdog is None:
            return
        self._watchdog.arm(self._cleanup + (self._waits if self._signals == 1 else 0))
        # The socket is closed if the event loop has already ended.
        with suppress(OSError):
            self._ringer.send(b"!")

    async def wait(self) -> None:
        """Wait for the first signal. Only one task may wait, here or in `allow`."""
        await self._wait_for(1)

    async def allow(
        self,
        seconds: float,
        work: Callable[[], Awaitable[object]] = anyio.sleep_forever,
    ) -> None:
        """Give `work` up to `seconds`. A second signal ends the wait."""

        async def run() -> None:
            await work()
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.cancel_scope.deadline = anyio.current_time() + seconds
            group.start_soon(run)
            await self._wait_for(2)
            group.cancel_scope.cancel()

    async def supervise(self, name: str, task: Callable[[], Awaitable[object]]) -> None:
        """Run a task that should last as long as the process. If it ends, stop gracefully."""
        try:
            with stray_cancellation_fails():
                await task()
        except Exception:
            log.exception("background task %s crashed", name)
        else:
            if self._signals:
                return
            log.error("background task %s ended early", name)
        self.fail()

    def fail(self) -> None:
        """Something that the service needs has ended: start a graceful stop, if none has begun."""
        self.failed = True
        if not self._signals:
            self.request()

    async def _wait_for(self, signals: int) -> None:
        while self._signals < signals:
            await anyio.wait_readable(self._bell)
            with suppress(BlockingIOError):
                self._bell.recv(64)
