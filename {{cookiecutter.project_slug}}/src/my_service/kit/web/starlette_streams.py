"""Faults of Starlette's streams: a generator that cannot clean up, and a cut that looks whole."""

import logging
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import cache
from types import AsyncGeneratorType, GeneratorType

import anyio
from fastapi import routing
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..concurrency.grace import cancel_once, stop_if_cancelled
from .exchange import VISIT, exchange_of

log = logging.getLogger(__name__)

_CLOSING_TIME = 3.0

_Generator = AsyncGenerator[object, None] | Generator[object, None, object]


@cache
def mend_streams() -> None:
    """No middleware can reach a response's generator, so this changes them for the process."""
    _mend_streaming_response()
    _mend_event_source()


def _mend_event_source() -> None:
    """FastAPI's `EventSourceResponse` reads the handler's generator in a task group of its own.

    This private function is the only code that runs around the generator in that task.
    """
    if (closing := getattr(routing, "_closing_stream", None)) is None:
        return

    @asynccontextmanager
    async def closing_with_a_grace(stream: AsyncIterable[object]) -> AsyncIterator[None]:
        with cancel_once():
            async with closing(stream):
                yield

    routing._closing_stream = closing_with_a_grace


def _mend_streaming_response() -> None:
    """Give a `StreamingResponse`'s generator its grace, and close it when the stream stops.

    Starlette reads it in a task group, which would cancel every await of its cleanup. And a stream
    that is cancelled while it sends leaves its generator at a `yield`, with whatever that holds
    open, until the garbage collector finds it.
    """
    stream_response = StreamingResponse.stream_response

    async def stream_and_close(self: StreamingResponse, send: Send) -> None:
        async def send_unless_cancelled(message: Message) -> None:
            await stop_if_cancelled()  # Or `finally: yield "[DONE]"` would make a cut look whole.
            await send(message)

        generators = _generators_in(self.body_iterator)
        failure: BaseException | None = None
        # The generator may have scopes of its own open, and scopes must nest. So the one that will
        # shield its closing is opened first, and becomes a shield only when the time comes.
        with cancel_once(), anyio.CancelScope() as closing:
            try:
                await stream_response(self, send_unless_cancelled)
            except BaseException as error:  # noqa: ASYNC103 (it is raised below)
                failure = error
                closing.shield = True  # noqa: SCOPE1 (the next line bounds it)
                closing.deadline = anyio.current_time() + _CLOSING_TIME
                await _close(generators)
        if closing.cancelled_caught:
            log.warning("closing a stream's generator gave up after %g s", _CLOSING_TIME)
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # Its traceback holds this frame.

    StreamingResponse.stream_response = stream_and_close  # type: ignore[method-assign]


def _generators_in(body: object) -> list[_Generator]:
    """FastAPI and Starlette wrap a handler's generator in one of their own, and never close it."""
    if not isinstance(body, AsyncGeneratorType | GeneratorType):
        return []
    frame = body.ag_frame if isinstance(body, AsyncGeneratorType) else body.gi_frame
    if not frame or not frame.f_globals.get("__name__", "").startswith(("fastapi.", "starlette.")):
        return [body]
    return [body, *(inner for each in frame.f_locals.values() for inner in _generators_in(each))]


async def _close(generators: list[_Generator]) -> None:
    for generator in generators:
        if isinstance(generator, AsyncGenerator):
            await generator.aclose()
        else:
            await anyio.to_thread.run_sync(generator.close, abandon_on_cancel=True)


def keeping_cuts(middleware: Middleware) -> list[Middleware]:
    """Keep `@app.middleware("http")` from finishing a reply that the app cut short.

    It reads the app's body through a channel. When the app fails half-way the channel closes, the
    middleware takes that for the end, and the client gets a complete 200. So it is put between two
    layers: the inner one notes a reply that was left unfinished, and the outer one then withholds
    the ending.
    """
    kind: object = middleware.cls
    if not (isinstance(kind, type) and issubclass(kind, BaseHTTPMiddleware)):
        return [middleware]
    key = f"inner reply of {id(middleware)}"
    with_a_grace = Middleware(_with_a_grace, middleware)
    return [Middleware(_WithholdEnding, key), with_a_grace, Middleware(_NoteCut, key)]


def _with_a_grace(app: ASGIApp, middleware: Middleware) -> ASGIApp:
    """Build a `BaseHTTPMiddleware` whose `dispatch` function gets a grace when it is cancelled.

    That function runs in the body of a task group, which would cancel every await of its cleanup.
    """
    kind, arguments, options = middleware
    built: BaseHTTPMiddleware = kind(app, *arguments, **options)
    # A subclass with its own `__init__` and `__call__` may have no such function.
    if (dispatch := getattr(built, "dispatch_func", None)) is None:
        return built

    async def dispatch_once(request: Request, call_next: RequestResponseEndpoint) -> Response:
        with cancel_once():
            response: Response = await dispatch(request, call_next)
            return response

    built.dispatch_func = dispatch_once
    return built


@dataclass
class _InnerReply:
    cut: bool = False


@dataclass
class _NoteCut:
    app: ASGIApp
    key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        unfinished = False

        async def watch(message: Message) -> None:
            nonlocal unfinished
            if message["type"] == "http.response.start" and VISIT in scope:
                # The middleware may sit on this message, but the handler has returned.
                await exchange_of(scope).handler_has_returned()
            unfinished = message["type"] == "http.response.start" or message.get("more_body", False)
            await send(message)

        try:
            await self.app(scope, receive, watch)
        finally:
            scope[self.key].cut = unfinished


@dataclass
class _WithholdEnding:
    app: ASGIApp
    key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        inner = scope[self.key] = _InnerReply()
        is_error = withheld = False

        async def guard(message: Message) -> None:
            nonlocal is_error, withheld
            if message["type"] == "http.response.start":
                # After a cut, the middleware may answer with an error of its own. A success can
                # only be the part of the body that it had gathered.
                is_error = inner.cut and message["status"] >= 400
                withheld = inner.cut and not is_error
            elif inner.cut and not is_error:
                message = {**message, "more_body": True}
            if not withheld:
                await send(message)

        await self.app(scope, receive, guard)
