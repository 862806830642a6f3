"""Own every request's work: give it a budget, and count it until it ends or the service stops."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ..concurrency.deadlines import BudgetExceeded
from ..concurrency.drain import Drain, ShuttingDown
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..context import request_id
from ..problems import Problem, ProblemBody, known_problem, report
from .access import Access
from .exchange import Exchange
from .handlers import add_handlers, has_catch_all
from .sse import StreamFailed
from .starlette_streams import keep_cut_replies_cut
from .upload import too_large

log = logging.getLogger(__name__)

CRASH_IS_LOGGED = "crash_is_logged"
"""Set in the scope when a crash is raised on, so that our own server does not log it again."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What `protect` applies to every request. Durations are seconds."""

    budget: float = 120
    """For one request, upload included. Its background tasks get as much again."""
    heartbeat: float = 10
    """How long an `EventStream` may be silent before it sends a comment."""
    max_body_bytes: int = 8 * 1024 * 1024
    drain: Drain = field(default_factory=Drain)
    """Limits the requests in flight, and lets shutdown wait for them and cancel them."""
    access: Access | None = None
    """Who may call. With None, anyone."""
    probes: Collection[str] = ()
    """Paths that are never shed, drained or passed to `on_end`."""
    problem_formats: Mapping[str, Callable[[ProblemBody], object]] = field(default_factory=dict)
    """For paths whose clients look for an error in a shape of their own."""
    on_end: Callable[[Exchange], object] = lambda exchange: None
    """Called once for each request, when all its work has ended. It must not block."""


def protect(app: FastAPI, rules: Rules | Callable[[Scope], Rules] | None = None) -> None:
    """Apply the rules to every HTTP route of the app, present and future. Call it before it runs.

    Each request gets a budget, and a 504 when that is spent. A client that leaves cancels a read
    or a stream, and a write runs to its end: see `route_rules`. A task group's lone error reaches
    your exception handlers bare. Errors that you do not handle become RFC 9457 problems, and a
    crash is then raised on to the server, or into your test.

    Pass a function in place of `rules` if they are not known until the lifespan has run.
    """
    app.add_middleware(RequestLifetime, rules=rules or Rules())
    add_handlers(app)
    keep_cut_replies_cut(app)


class RequestLifetime:
    def __init__(self, app: ASGIApp, rules: Rules | Callable[[Scope], Rules]) -> None:
        self._app, self._rules = app, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        rules = self._rules if isinstance(self._rules, Rules) else self._rules(scope)
        serve = self._http if scope["type"] == "http" else self._websocket
        await serve(rules, scope, receive, send)

    async def _websocket(self, rules: Rules, scope: Scope, receive: Receive, send: Send) -> None:
        """It is checked for access like any request. It has no budget, and is not drained."""
        try:
            if rules.access is not None:
                rules.access.check(scope, dict(scope["headers"]))
        except Problem:
            await send({"type": "websocket.close", "code": 1008})
        else:
            await self._app(scope, receive, send)

    async def _http(self, rules: Rules, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(
            scope,
            receive,
            send,
            drain=rules.drain,
            heartbeat=rules.heartbeat,
            max_body_bytes=rules.max_body_bytes,
            problem_formats=rules.problem_formats,
        )
        token = request_id.set(exchange.request_id)
        try:
            if rules.drain.full and not exchange.has_body:
                # It will be refused at once. Under overload, starting a listener costs too much.
                await self._answer(exchange, rules, None)
                return
            with unwrap_single():
                async with anyio.create_task_group() as group:
                    group.start_soon(exchange.listen)
                    await self._answer(exchange, rules, group)
                    # After a whole reply the server reports a disconnect, and `listen` returns by
                    # itself. Cancelling costs more, so do it only when that will not happen, or
                    # when the task that keeps the caller's deadline is still asleep.
                    if not exchange.finished or exchange.departure.deadline < math.inf:
                        group.cancel_scope.cancel()
        except anyio.get_cancelled_exc_class():  # By the server itself, so nothing can be sent.
            exchange.record(report(ShuttingDown()))
            raise
        finally:
            if exchange.path not in rules.probes:
                rules.on_end(exchange)
            exchange.close()
            request_id.reset(token)

    async def _answer(self, exchange: Exchange, rules: Rules, group: TaskGroup | None) -> None:
        try:
            with stray_cancellation_fails():
                await self._run(exchange, rules, group)
        except StreamFailed as failed:
            await _fail(exchange, failed.error)
        except Exception as error:
            await _fail(exchange, error)

    async def _run(self, exchange: Exchange, rules: Rules, group: TaskGroup | None) -> None:
        if rules.access is not None:
            exchange.identify(rules.access)
        if exchange.path in rules.probes:
            exchange.upload.discard()
            await self._app(exchange.scope, exchange.receive, exchange.send)
            return
        if int(exchange.headers.get(b"content-length", 0)) > rules.max_body_bytes:
            raise too_large(rules.max_body_bytes)
        if (seconds := _callers_deadline(exchange)) < rules.budget and group is not None:
            exchange.departure.expect_after(seconds)
            group.start_soon(exchange.keep_callers_deadline)
        await exchange.run(self._app, rules.budget)


async def _fail(exchange: Exchange, error: Exception) -> None:
    """This runs outside the scopes that were cancelled, so it can still send."""
    problem = report(error)
    if isinstance(error, BudgetExceeded | ShuttingDown):
        _log_if_work_is_lost(exchange, error)
    exchange.upload.discard()
    is_crash = problem.code == "internal" and known_problem(error) is None
    unanswered = exchange.status is None and not exchange.must_send_its_own_errors
    if is_crash and unanswered and has_catch_all(exchange.scope["app"]):
        exchange.record(problem)
    else:
        await exchange.fail(problem)
    if is_crash:
        exchange.scope[CRASH_IS_LOGGED] = True
        raise error


def _log_if_work_is_lost(exchange: Exchange, cause: Exception) -> None:
    if exchange.finished:
        log.warning("a background task was cut short: %s", cause)
    elif exchange.is_writing:
        log.warning("a write was cut short: %s", cause)


def _callers_deadline(exchange: Exchange) -> float:
    value = exchange.headers.get(b"x-request-timeout-ms")
    if value is None:
        return math.inf
    if not value.isdigit() or float(value) == 0:
        raise Problem(400, "invalid_request", "X-Request-Timeout-Ms must be a positive integer")
    return float(value) / 1000
