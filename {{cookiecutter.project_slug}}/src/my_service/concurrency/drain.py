"""Know what is in flight, so that shutdown can wait for it and then cancel it piece by piece.

Cancelling one top scope would cut every connection with no reply. With a scope for each
request, the code just outside that scope is still alive to tell its client why.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
from anyio.lowlevel import checkpoint

from .arguments import check_limit


class Overloaded(Exception):
    """The limit on work in flight is reached."""


class ShuttingDown(Exception):
    """The work was refused or cancelled because the process is stopping."""


class Drain:
    def __init__(self, limit: float = math.inf) -> None:
        check_limit(limit, "limit")
        self.draining = False
        """Set this first: readiness fails from then on, and work is still admitted."""
        self._limit = limit
        self._cancelled = False
        self._scopes: set[anyio.CancelScope] = set()
        self._idle: anyio.Event | None = None

    @property
    def in_flight(self) -> int:
        return len(self._scopes)

    @property
    def full(self) -> bool:
        return len(self._scopes) >= self._limit

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Run the block as one unit of work. Raises `Overloaded` or `ShuttingDown`."""
        if self._cancelled:
            raise ShuttingDown("the service is shutting down")
        if self.full:
            raise Overloaded("the service is at its limit of requests in flight")
        with anyio.CancelScope() as scope:
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)
                if self._idle is not None and not self._scopes:
                    self._idle.set()
                    self._idle = None
        if scope.cancelled_caught:
            raise ShuttingDown("the service is shutting down")

    async def wait_idle(self) -> None:
        """Wait until nothing is in flight. The caller sets the time limit."""
        await checkpoint()
        while self._scopes:
            self._idle = self._idle or anyio.Event()
            await self._idle.wait()

    def cancel(self) -> None:
        """Cancel what is in flight, and refuse whatever comes later."""
        self.draining = self._cancelled = True
        for scope in self._scopes:
            scope.cancel()
