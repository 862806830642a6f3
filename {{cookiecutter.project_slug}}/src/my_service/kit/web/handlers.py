"""Turn errors into replies inside the app, so that they pass through its middleware like any other.

From the outside in, each app and each app that is mounted in it gets these layers:

    Starlette's crash handler, _Answer, your middleware, _Answer, your handlers, _Unwrap, the router
"""

import logging
import traceback
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio
from fastapi import FastAPI, Response
from fastapi.exception_handlers import (
    http_exception_handler,
    request_validation_exception_handler,
)
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..concurrency.deadlines import BudgetExceeded
from ..concurrency.drain import ShuttingDown
from ..concurrency.grace import cancel_once
from ..concurrency.unwrap import leaves, unwrap_single
from ..problems import (
    CLIENT_LEFT,
    CRASH,
    Problem,
    is_expected,
    own_problem,
    report,
    translates_foreign_errors,
    worst_leaf,
)
from .exchange import VISIT, Exchange, is_last, with_cors
from .rules import Gate, app_mounted_at, rules_at_the_start
from .starlette_streams import keeping_cuts

log = logging.getLogger(__name__)

_LET_IN_UNNAMED = "let_in_unnamed"
_CODES = {401: "unauthorized", 403: "forbidden", 404: "not_found", 413: "body_too_large"}


class StreamFailed(Exception):
    """Carries an error past FastAPI's handlers, which cannot answer once the status has gone."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def add_handlers(app: FastAPI, *, problems: bool) -> None:
    """Handlers that the app has set itself are kept."""
    for kind, default in (
        (HTTPException, http_exception_handler),
        (RequestValidationError, request_validation_exception_handler),
    ):
        if problems and app.exception_handlers.get(kind) is default:
            app.add_exception_handler(kind, _as_problem)
    _add_layers(app, problems)


def _add_layers(app: Starlette, problems: bool) -> None:
    """They go in when the app starts, so it does not matter what is added to it before then."""
    if getattr(app.state, "has_error_layers", False):
        return
    app.state.has_error_layers = True
    app.router.middleware_stack = _Unwrap(app.router.middleware_stack, app, problems)
    build = app.build_middleware_stack

    def build_with_layers() -> ASGIApp:
        for route in iter_route_contexts(app.routes):
            if isinstance(mounted := app_mounted_at(route.original_route), Starlette):
                _add_layers(mounted, problems)
        given = app.user_middleware
        handles_crashes = Exception in app.exception_handlers or 500 in app.exception_handlers
        layers = [Middleware(_Answer, problems, True, handles_crashes)]
        for each in given:
            layers += [*keeping_cuts(each), Middleware(_CancelOnce)]
        layers += [Middleware(_Answer, problems, False, True)] if given else []
        app.user_middleware = layers
        try:
            return build()
        finally:
            app.user_middleware = given

    app.build_middleware_stack = build_with_layers  # type: ignore[method-assign]


def cors_of(app: Starlette) -> Middleware | None:
    """A browser hides a reply that lacks this middleware's headers, so ours get them too."""
    for middleware in app.user_middleware:
        kind: object = middleware.cls
        if isinstance(kind, type) and issubclass(kind, CORSMiddleware):
            return middleware
    return None


@dataclass
class _CancelOnce:
    """A middleware may call the app from a task group, as `@app.middleware("http")` does."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with cancel_once():
            await self.app(scope, receive, send)


@dataclass
class _Unwrap:
    """Let the app's handlers see the error inside a task group's."""

    app: ASGIApp
    owner: Starlette
    problems: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if _LET_IN_UNNAMED in scope:
            await _check_again_if_rerouted(scope)
        try:
            await self.app(scope, receive, send)
        except ExceptionGroup as group:
            if VISIT not in scope:
                raise
            errors = leaves(group)
            # This is how FastAPI's own event streams end when a client that was behind leaves.
            if scope[VISIT].client_left and group.split(anyio.BrokenResourceError)[1] is None:
                for error in errors:
                    traceback.clear_frames(error.__traceback__)  # They hold its generator open.
                raise ClientDisconnect from None
            if len(errors) > 1 and not all(map(self._is_handled, errors)):
                raise  # A crash. Whoever reports it should see all of it.
            with unwrap_single():  # It keeps the error's own cause and context.
                raise BaseExceptionGroup("", [worst_leaf(group, self._is_handled)]) from None

    def _is_handled(self, error: BaseException) -> bool:
        return _has_handler(self.owner, error) or is_expected(error, foreign=self.problems)


def _has_handler(app: Starlette, error: BaseException) -> bool:
    """One of the app's own, and not for crashes."""
    kinds: list[object] = [*type(error).__mro__, getattr(error, "status_code", None)]
    found = (app.exception_handlers.get(each) for each in kinds if each not in (Exception, 500))
    return any(each not in (None, _as_problem) for each in found)


async def let_in(visit: Any, gate: Gate | None, *, public: bool) -> bool:
    """Set the caller, or raise the refusal. False if a handler of the app's has answered that."""
    scope = visit.scope
    if gate is None:
        return True

    try:
        visit.caller = await gate.check(scope, public=public)
    except Exception as error:
        if not _has_handler(scope["app"], error):
            raise
        reply: ASGIApp = ExceptionMiddleware(
            partial(_raise, error), scope["app"].exception_handlers
        )
        await with_cors(reply, visit.cors)(scope, visit.receive, visit.send)
        return False
    if not visit.caller:
        scope[_LET_IN_UNNAMED] = gate, scope["path"], scope.get("method")
    return True


async def _check_again_if_rerouted(scope: Scope) -> None:
    """Middleware may have turned a public path into one that is not."""
    gate, *asked_for = scope[_LET_IN_UNNAMED]
    if asked_for != [scope["path"], scope.get("method")]:
        public = bool(rules_at_the_start(scope).public)
        scope[VISIT].caller = await gate.check(scope, public=public)


async def _raise(error: Exception, *_: object) -> None:
    raise error


@dataclass
class _Answer:
    app: ASGIApp
    problems: bool
    is_outermost: bool
    leaves_crashes: bool
    """To the app's own crash handler, or to middleware that may want to see them."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope.get(VISIT)
        if not isinstance(exchange, Exchange):
            await self.app(scope, receive, send)
            return
        begun = ended = False

        def watch(message: Message) -> Awaitable[None]:
            nonlocal begun, ended
            begun, ended = begun or message["type"] == "http.response.start", is_last(message)
            return send(message)

        try:
            await self.app(scope, receive, watch)
        except Exception as caught:
            error = caught.error if isinstance(caught, StreamFailed) else caught
            way = {"has_begun": begun, "needs_cors": self.is_outermost}
            if is_expected(error, foreign=self.problems):
                if not begun or (exchange.has_events and not ended):
                    await answer(exchange, error, send, **way)
                    return
            elif self._answers_a_crash(exchange, begun) and not ended:
                await exchange.fail(CRASH, send, **way)
            if error is caught:
                raise
            raise error from error.__cause__
        # A `StreamingResponse` may stop before its first word, which `@app.middleware` takes for
        # a bug.
        if not begun and exchange.client_left:
            await exchange.fail(exchange.departure.as_problem(), send, has_begun=False)

    def _answers_a_crash(self, exchange: Exchange, begun: bool) -> bool:
        if begun:
            return exchange.has_events
        if self.is_outermost and exchange.must_send_its_own_errors:
            return True
        return self.problems and not self.leaves_crashes


async def answer(
    exchange: Exchange, error: Exception, send: Send | None = None, **way: bool
) -> None:
    """Log an error that is not a crash, and tell the client."""
    problem = report(error)
    if isinstance(error, BudgetExceeded | ShuttingDown):
        if exchange.finished:
            log.warning("a background task was cut short: %s", error)
        elif exchange.is_writing:
            log.warning("a write was cut short: %s", error)
    await exchange.fail(problem, send, **way)


async def _as_problem(connection: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code < 400:
        return Response(status_code=error.status_code, headers=error.headers)
    return _ProblemReply(report(error))


class _ProblemReply(Response):
    def __init__(self, problem: Problem) -> None:
        super().__init__(status_code=problem.status)
        self._problem = problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if isinstance(visit := scope[VISIT], Exchange):
            await visit.fail(self._problem, send, has_begun=False)
        else:
            await visit.fail(self._problem)


@own_problem.register
def _client_left(error: ClientDisconnect) -> Problem:
    return CLIENT_LEFT


@translates_foreign_errors
def _fastapis_errors(error: BaseException) -> Problem | None:
    if isinstance(error, HTTPException):
        status = error.status_code
        code = _CODES.get(status, "invalid_request" if status < 500 else "internal")
        return Problem(status, code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        # Say where and why, but not the value: FastAPI's own reply echoes the input.
        faults = (f"{'.'.join(map(str, e['loc']))[:100]}: {e['msg']}" for e in error.errors()[:10])
        return Problem(422, "invalid_request", "; ".join(faults)[:1000])
    return None
