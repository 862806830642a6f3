"""Own every request's work: give it a budget, and count it until it ends or the service stops."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import anyio
from anyio.abc import TaskGroup
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send

from ..concurrency.deadlines import BudgetExceeded, budget
from ..concurrency.drain import Drain, ShuttingDown
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..context import request_id
from ..problems import Problem, ProblemBody, report
from .access import Access
from .cut_replies import keep_cut_replies_cut
from .exchange import LAST_WORD_TIMEOUT, Exchange
from .handlers import add_handlers, has_catch_all
from .upload import too_large

log = logging.getLogger(__name__)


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
    keep_cut_replies_cut(app)


class RequestLifetime:
    def __init__(self, app: ASGIApp, rules: Rules) -> None:
        self._app, self._rules = app, rules

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        rules = self._rules
        exchange = Exchange(
            scope,
            receive,
            send,
            drain=rules.drain,
            heartbeat=rules.heartbeat,
            max_body_bytes=rules.max_body_bytes,
        )
        exchange.format_problem = rules.problem_formats.get(scope["path"], exchange.format_problem)
        token = request_id.set(exchange.request_id)
        try:
            if rules.drain.full and not exchange.has_body:
                await self._answer(exchange, None)  # A refusal, at the least cost: no listener.
                return
            with unwrap_single():
                async with anyio.create_task_group() as group:
                    group.start_soon(exchange.listen)
                    await self._answer(exchange, group)
                    # After a whole reply the server ends the listener, which costs less.
                    if not exchange.finished or exchange.departure.deadline < math.inf:
                        group.cancel_scope.cancel()
        finally:
            if scope["path"] not in rules.probes:
                rules.on_end(exchange)
            exchange.close()
            request_id.reset(token)

    async def _answer(self, exchange: Exchange, group: TaskGroup | None) -> None:
        try:
            with stray_cancellation_fails():
                await self._run(exchange, group)
        except Exception as error:
            problem = report(error)
            if isinstance(error, BudgetExceeded | ShuttingDown):
                _log_if_work_is_lost(exchange, error)
                problem = exchange.warn_of_write(problem)
            exchange.upload.discard()
            crash_is_wanted = problem.code == "internal" and has_catch_all(exchange.scope["app"])
            # The app's own handler may answer for a crash, unless the route has more to say.
            if not crash_is_wanted or exchange.record(problem) is not problem:
                # This is outside the scopes that were cancelled, so it needs no shield.
                with anyio.move_on_after(LAST_WORD_TIMEOUT):
                    await exchange.fail(problem)
            if crash_is_wanted:
                raise

    async def _run(self, exchange: Exchange, group: TaskGroup | None) -> None:
        rules, scope, departure = self._rules, exchange.scope, exchange.departure
        if rules.access is not None:
            exchange.caller = rules.access.check(scope["path"], exchange.headers)
        if scope["path"] in rules.probes:
            exchange.upload.discard()
            await self._app(scope, exchange.receive, exchange.send)
            return
        if int(exchange.headers.get(b"content-length", 0)) > rules.max_body_bytes:
            raise too_large(rules.max_body_bytes)
        if (seconds := _callers_deadline(exchange)) < rules.budget and group is not None:
            departure.expect_after(seconds)
            group.start_soon(exchange.keep_callers_deadline)

        with (
            rules.drain.admit(),
            budget(rules.budget, "the request") as exchange.budget,
            departure.handler,
        ):
            await self._app(scope, exchange.receive, exchange.send)

        if departure.handler.cancelled_caught and exchange.upload.too_large:
            raise too_large(rules.max_body_bytes)
        if departure.handler.cancelled_caught or (departure.happened and not exchange.finished):
            raise departure.as_problem()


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
