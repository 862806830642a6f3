"""Know what is in flight, so that shutdown can wait for it and then cancel it piece by piece.

Cancelling one top scope would cut every connection with no reply. With a scope for each
request, the code just outside that scope is still alive to tell its client why.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import anyio
from anyio.lowlevel import checkpoint

from .arguments import check_limit
from .grace import cancel_once


class Overloaded(Exception):
    """The limit on work in flight is reached."""


class ShuttingDown(Exception):
    """The work was refused or cancelled because the process is stopping."""

    def __init__(self, message: str = "the service is shutting down") -> None:
        super().__init__(message)


class Drain:
    def __init__(self, limit: float = math.inf) -> None:
        check_limit(limit, "limit")
        self.draining = False
        """Set this first: readiness fails from then on, and work is still admitted."""
        self._limit = limit
        self._cancelled = False
        self._admitted = 0
        self._scopes: set[anyio.CancelScope] = set()
        self._idle: anyio.Event | None = None
        self._endless: set[Callable[[], object]] | None = set()

    @property
    def in_flight(self) -> int:
        return self._admitted

    @property
    def full(self) -> bool:
        return self._admitted >= self._limit

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Run the block as one unit of work. Raises `Overloaded` or `ShuttingDown`."""
        if self.full and not self._cancelled:
            raise Overloaded("the service is at its limit of requests in flight")
        token = _admitted_by.set(self)
        self._admitted += 1
        try:
            with self._track(anyio.CancelScope()):
                yield
        finally:
            self._admitted -= 1
            _admitted_by.reset(token)

    def hold(self) -> AbstractContextManager[None]:
        """Like `admit`, for work of the service's own, which the limit does not count."""
        return self._track(anyio.CancelScope())

    @contextmanager
    def on_wind_down(self, ask_to_end: Callable[[], object]) -> Iterator[None]:
        """For work with no end of its own. Raises `ShuttingDown` if that time has come."""
        if (endless := self._endless) is None:
            raise ShuttingDown
        endless.add(ask_to_end)
        try:
            yield
        finally:
            endless.remove(ask_to_end)

    def wind_down(self) -> None:
        """Ask such work to end. Call it before `wait_idle`."""
        endless, self._endless = self._endless, None
        for ask_to_end in endless or ():
            ask_to_end()

    @contextmanager
    def _track(self, scope: anyio.CancelScope) -> Iterator[None]:
        if self._cancelled:
            raise ShuttingDown
        with cancel_once(scope):
            self._scopes.add(scope)
            try:
                yield
            finally:
                self._scopes.remove(scope)
                if self._idle is not None and not self._scopes:
                    self._idle.set()
                    self._idle = None
        if scope.cancelled_caught:
            raise ShuttingDown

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


_admitted_by: ContextVar[Drain | None] = ContextVar("drain", default=None)


def shield_until_shutdown() -> AbstractContextManager[object]:
    """A shield that only the drain which admitted this work can cancel, with `ShuttingDown`."""
    shield = anyio.CancelScope(shield=True)  # noqa: SCOPE1 (the drain is its bound)
    drain = _admitted_by.get()
    return cancel_once(shield) if drain is None else drain._track(shield)
