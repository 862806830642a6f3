"""What stops when a client leaves, or when the deadline that it sent runs out.

Stopping a read is free. Stopping a write half-way loses an order, so a write runs to its end.
"""

import math
from collections.abc import Callable
from functools import cached_property

import anyio
from starlette.types import Scope

from ..concurrency.deadlines import BudgetExceeded
from ..problems import CLIENT_LEFT, Problem, report
from .rules import rules_of_route

CONNECTION_LOST = "connection.lost"
"""An ASGI extension of our own server: `{"lost": bool, "callback": what it calls at that time}`."""
_READS = ("GET", "HEAD", "OPTIONS")


def reports_lost_connections(scope: Scope) -> bool:
    return CONNECTION_LOST in (scope.get("extensions") or ())


def when_connection_is_lost(scope: Scope, callback: Callable[[], None]) -> Callable[[], None]:
    """It has no effect on other servers. Returns the function that undoes it."""
    watch = (scope.get("extensions") or {}).get(CONNECTION_LOST, {})
    watch["callback"] = callback
    if watch.get("lost"):
        callback()
    return lambda: watch.update(callback=None)


class Departure:
    def __init__(self, scope: Scope) -> None:
        self.happened = False
        self.deadline = math.inf
        """When the client will stop waiting, if it has said so."""
        self.handler = anyio.CancelScope()
        """The scope that the app runs in."""
        self.unrouted = dict(scope)
        """The scope as it was before routing changed it."""
        self._patience = math.inf
        self._disconnected = self._handler_is_spared = False
        self._producer: anyio.CancelScope | None = None

    @cached_property
    def safe_to_cancel(self) -> bool:
        """Looked up only when it matters, because that costs as much as routing the request."""
        chosen = rules_of_route(self.unrouted).cancel_on_disconnect
        return self.unrouted["method"] in _READS if chosen is None else chosen

    def expect_after(self, seconds: float) -> None:
        self._patience, self.deadline = seconds, anyio.current_time() + seconds
        if self.safe_to_cancel:
            # So that `time_left()` sees it. A write must not pass it on: upstreams would obey.
            self.handler.deadline = self.deadline

    def around_producer(self) -> anyio.CancelScope:
        """A scope that the departure cancels in place of the handler, whatever the method.

        That way a stream stops, and its background tasks and dependencies still get their turn.
        """
        self.spare_handler()
        self._producer = anyio.CancelScope(deadline=self.deadline)
        if self.happened:
            self._producer.cancel()
        return self._producer

    def spare_handler(self) -> None:
        """The handler has returned. Only its reply and its background tasks are left to run."""
        self._handler_is_spared = True
        if self.deadline < math.inf:
            self.handler.deadline = math.inf

    def note(self, *, disconnected: bool) -> None:
        """The client has stopped waiting: cancel whatever is safe to cancel."""
        if self.happened:
            return
        self.happened, self._disconnected = True, disconnected
        if self._producer is not None:
            self._producer.cancel()
        elif not self._handler_is_spared and self.safe_to_cancel:
            self.handler.cancel()

    def as_problem(self) -> Problem:
        """Why the work stopped."""
        if self._disconnected:
            return CLIENT_LEFT.copy()
        return report(BudgetExceeded("the request", self._patience))
