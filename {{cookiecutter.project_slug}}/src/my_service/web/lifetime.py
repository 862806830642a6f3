"""Give every request a budget, and end its work when its client leaves or the service stops."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import anyio
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ..concurrency.deadlines import budget
from ..concurrency.drain import Drain
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..upstream.context import request_id
from .access import Access
from .exchange import Exchange, too_large
from .handlers import add_handlers, has_catch_all
from .problems import Problem, ProblemBody, report

# For a server with no send timeout of its own: a stalled client must not hold the last word.
_LAST_WORD_TIMEOUT = 30


@dataclass(frozen=True, kw_only=True)
class Rules:
    budget: float = 120
    heartbeat: float = 10
    max_body_bytes: int = 8 * 1024 * 1024
    drain: Drain = field(default_factory=Drain)
    access: Access | None = None
    probes: Collection[str] = ()
    """Paths that are never shed, drained or passed to `on_end`."""
    problem_formats: Mapping[str, Callable[[ProblemBody], object]] = field(default_factory=dict)
    """For paths whose clients look for an error in a shape of their own."""
    on_end: Callable[[Exchange], object] = lambda exchange: None


def protect(app: FastAPI, rules: Rules | None = None) -> None:
    """Apply the rules to every route of the app, present and future."""
    app.add_middleware(RequestLifetime, rules=rules or Rules())
    add_handlers(app)


class RequestLifetime:
    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app, self._rules = app, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        rules = self._rules
        exchange = Exchange(scope, receive, send, drain=rules.drain, heartbeat=rules.heartbeat)
        exchange.format_problem = rules.problem_formats.get(scope["path"], exchange.format_problem)
        token = request_id.set(exchange.request_id)
        try:
            if rules.drain.full and not exchange.has_body:
                await self._answer(exchange)  # A refusal, at the least cost: nothing to listen for.
                return
            with unwrap_single():
                async with anyio.create_task_group() as group:
                    group.start_soon(exchange.listen, rules.max_body_bytes)
                    await self._answer(exchange)
                    if not exchange.finished:  # Otherwise the server ends the listener.
                        group.cancel_scope.cancel()
        finally:
            if scope["path"] not in rules.probes:
                rules.on_end(exchange)
            exchange.close()
            request_id.reset(token)

    async def _answer(self, exchange: Exchange) -> None:
        try:
            with stray_cancellation_fails():
                await self._run(exchange)
        except Exception as error:
            exchange.discard_body()
            exchange.problem = problem = report(error)
            if problem.code == "internal" and has_catch_all(exchange.scope["app"]):
                raise
            # This is outside the scopes that were cancelled, so it needs no shield.
            with anyio.move_on_after(_LAST_WORD_TIMEOUT):
                await exchange.fail(problem)

    async def _run(self, exchange: Exchange) -> None:
        rules, scope = self._rules, exchange.scope
        if rules.access is not None:
            exchange.caller = rules.access.check(scope["path"], exchange.headers)
        if scope["path"] in rules.probes:
            exchange.discard_body()
            await self._app(scope, exchange.receive, exchange.send)
            return
        if int(exchange.headers.get(b"content-length", 0)) > rules.max_body_bytes:
            raise too_large(rules.max_body_bytes)
        seconds = min(rules.budget, _callers_deadline(exchange))

        with rules.drain.admit(), budget(seconds, "the request"), exchange.work:
            await self._app(scope, exchange.receive, exchange.send)

        if exchange.work.cancelled_caught and exchange.problem is not None:
            raise exchange.problem


def _callers_deadline(exchange: Exchange) -> float:
    value = exchange.headers.get(b"x-request-timeout-ms")
    if value is None:
        return math.inf
    if not value.isdigit() or float(value) == 0:
        raise Problem(400, "invalid_request", "X-Request-Timeout-Ms must be a positive integer")
    return float(value) / 1000
