"""Own every request's work: give it a budget, and count it until it ends or the service stops."""

import math
import os
import re
from collections.abc import Callable
from functools import partial

import anyio
import fastapi
from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..concurrency.background import in_background, in_background_after
from ..concurrency.drain import ShuttingDown
from ..concurrency.grace import grace_of
from ..concurrency.unwrap import stray_cancellation_fails, unwrap_single
from ..context import request_id
from ..problems import CRASH, Problem, is_expected, report
from .exchange import VISIT, Exchange, make_current
from .handlers import add_handlers, answer, cors_of, let_in
from .rules import Rules, for_route, rules_at_the_start
from .sessions import Session
from .starlette_streams import mend_streams
from .upload import too_large
from .yield_dependencies import contain_background_tasks, limit_cleanup, share_shields

__all__ = ["CRASH_IS_LOGGED", "Rules", "protect"]

# Checked on import, because this file is also copied into apps that pin their own FastAPI.
if tuple(map(int, fastapi.__version__.split(".")[:2])) < (0, 170):
    raise ImportError(
        f"FastAPI {fastapi.__version__} is too old for protect(): cancelling a request would cut "
        "the cleanup of its `yield` dependencies. Install FastAPI 0.170 or later."
    )

CRASH_IS_LOGGED = "crash_is_logged"
"""Set in the scope when a crash is raised on, so that our own server does not log it again."""
_REQUEST_ID = re.compile(rb"[\w.:=-]{1,128}")


def protect(
    app: FastAPI, rules: Rules | Callable[[Scope], Rules] | None = None, *, problems: bool = False
) -> None:
    """Apply the rules to every route of the app and of those mounted in it. Call it before it runs.

    Each request gets a budget, and a 504 when that is spent. A client that leaves cancels a read
    or a stream, and a write runs to its end: see `route_rules`. A task group's lone error reaches
    your exception handlers bare. Middleware runs inside the rules, whenever you add it.

    The kit's own errors are sent as RFC 9457 problems, and the app's other replies stay as they
    were. With `problems=True`, FastAPI's errors, httpx's errors and crashes become problems too,
    unless you have a handler for them. A crash is always raised on, to the server or your test.

    Pass a function in place of `rules` if they are not known until the lifespan has run.
    """
    add_handlers(app, problems=problems)
    mend_streams()
    contain_background_tasks()
    build = app.build_middleware_stack

    def build_inside_the_rules() -> ASGIApp:
        lifetime = RequestLifetime(build(), rules or Rules(), cors_of(app), problems=problems)
        # OpenTelemetry's instrumentation gives up on a stack that starts with anything else.
        return ServerErrorMiddleware(lifetime)

    app.build_middleware_stack = build_inside_the_rules  # type: ignore[method-assign]


class RequestLifetime:
    def __init__(
        self,
        app: ASGIApp,
        rules: Rules | Callable[[Scope], Rules],
        cors: Middleware | None,
        *,
        problems: bool,
    ) -> None:
        self.app, self._rules, self._cors, self._problems = app, rules, cors, problems
        self._built: tuple[Rules, ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or VISIT in scope:  # Or the app around this one has rules.
            await self.app(scope, receive, send)
            return
        rules = self._rules if isinstance(self._rules, Rules) else self._rules(scope)
        if self._built is None or self._built[0] is not rules:
            stack: ASGIApp = partial(self._visit, rules)
            for kind, arguments, options in reversed(rules.outermost):
                stack = kind(stack, *arguments, **options)
            self._built = rules, stack
        await self._built[1](scope, receive, send)

    async def _visit(self, rules: Rules, scope: Scope, receive: Receive, send: Send) -> None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        token = request_id.set(given.decode() if _REQUEST_ID.fullmatch(given) else _new_id())
        visit: Exchange | Session
        if scope["type"] == "http":
            visit = Exchange(scope, receive, send, headers, rules, self._cors)
            serve = partial(self._http, visit, rules)
        else:
            visit = Session(scope, receive, send, rules, self._cors)
            serve = partial(self._websocket, visit, rules)
        forget = make_current(visit)
        share_shields(scope)
        try:
            with grace_of(rules.cancel_grace):
                await serve()
        except anyio.get_cancelled_exc_class():  # By the server itself, so nothing can be sent.
            visit.record(report(ShuttingDown()))
            raise
        finally:
            if not _is_a_probe(visit, rules):
                rules.on_end(visit)
            forget()
            visit.close()
            request_id.reset(token)

    async def _websocket(self, session: Session, rules: Rules) -> None:
        async def once_ended() -> None:
            await session.ended.wait()
            await anyio.sleep(rules.budget)
            await limit_cleanup(session.scope)

        try:
            with stray_cancellation_fails():
                async with in_background(once_ended):
                    await session.run(self.app)
        except Exception as error:
            if is_expected(error, foreign=self._problems):
                await session.fail(report(error))
            elif not (self._problems and session.is_its_end(error)):
                await session.fail(self._crash(session.scope, error))
                raise

    async def _http(self, exchange: Exchange, rules: Rules) -> None:
        has_deadline = b"x-request-timeout-ms" in exchange.headers
        # Under overload it will be refused at once, and starting a listener would cost too much.
        if not (has_deadline or exchange.needs_listener) or (
            rules.drain.full and not exchange.has_body
        ):
            await self._answer(exchange, rules, None)
            return
        with unwrap_single():
            async with anyio.create_task_group() as group:
                if exchange.needs_listener:
                    group.start_soon(exchange.listen)
                await self._answer(exchange, rules, group.start_soon)
                # After a whole reply the server reports a disconnect, and `listen` returns by
                # itself. Cancelling costs more, so do it only when that will not happen, or
                # when the task that keeps the caller's deadline is still asleep.
                if not exchange.finished or has_deadline:
                    group.cancel_scope.cancel()

    async def _answer(
        self, exchange: Exchange, rules: Rules, start_soon: Callable[..., object] | None
    ) -> None:
        try:
            with stray_cancellation_fails():
                await self._run(exchange, rules, start_soon)
        # This runs outside the scopes that were cancelled, so it can still send.
        except Exception as error:
            if is_expected(error, foreign=self._problems):
                await answer(exchange, error)
            else:
                await exchange.fail(self._crash(exchange.scope, error))
                raise

    async def _run(
        self, exchange: Exchange, rules: Rules, start_soon: Callable[..., object] | None
    ) -> None:
        if _is_a_probe(exchange, rules):
            if rules.access is not None:
                await rules.access.check(exchange.scope, public=True)
            exchange.upload.discard()
            await self.app(exchange.scope, exchange.receive, exchange.send)
            return
        own = rules_at_the_start(exchange.scope)
        seconds = own.budget or for_route(rules.budgets, exchange.scope) or rules.budget
        max_bytes = own.max_body_bytes or rules.max_body_bytes or math.inf

        async def checked(scope: Scope, receive: Receive, send: Send) -> None:
            if not await let_in(exchange, rules.access, public=bool(own.public)):
                return
            length = exchange.headers.get(b"content-length", b"")
            if length.isdigit() and float(length) > max_bytes:
                raise too_large(max_bytes)
            if (patience := _callers_deadline(exchange)) < seconds and start_soon is not None:
                exchange.departure.expect_after(patience)
                start_soon(exchange.keep_callers_deadline)
            with rules.admit(exchange, max_bytes):
                await exchange.begin(max_bytes)
                await self.app(scope, receive, send)

        async def once_overdue() -> None:
            await exchange.keep_own_deadline()
            await limit_cleanup(exchange.scope)

        async with in_background_after(seconds, once_overdue):
            await exchange.run(checked, seconds)

    def _crash(self, scope: Scope, error: Exception) -> Problem:
        if not self._problems:  # The app and its server report it as they always did.
            return CRASH
        scope[CRASH_IS_LOGGED] = True
        return report(error)


def _is_a_probe(visit: Exchange | Session, rules: Rules) -> bool:
    return visit.path in rules.probes and visit.scope.get("method") in ("GET", "HEAD")


def _new_id() -> str:
    return os.urandom(8).hex()


def _callers_deadline(exchange: Exchange) -> float:
    value = exchange.headers.get(b"x-request-timeout-ms")
    if value is None:
        return math.inf
    if not value.isdigit() or float(value) == 0:
        raise Problem(400, "invalid_request", "X-Request-Timeout-Ms must be a positive integer")
    return float(value) / 1000
