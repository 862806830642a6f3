"""Two faults of Starlette's streams: a generator that stays open, and a cut that looks whole."""

import logging
from collections.abc import AsyncGenerator, Generator
from dataclasses import dataclass
from functools import cache
from types import AsyncGeneratorType, GeneratorType

import anyio
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .exchange import VISIT, exchange_of

log = logging.getLogger(__name__)

_CLOSING_TIME = 3.0

_Generator = AsyncGenerator[object, None] | Generator[object, None, object]


@cache
def close_generators() -> None:
    """Make every `StreamingResponse` in this process close its generator when it stops.

    One that is cancelled while it sends leaves its generator at a `yield`, with whatever that holds
    open, until the garbage collector finds it. No middleware can reach it, so the class is changed.
    """
    stream_response = StreamingResponse.stream_response

    async def stream_and_close(self: StreamingResponse, send: Send) -> None:
        generators = _generators_in(self.body_iterator)
        failure: BaseException | None = None
        # The generator may have scopes of its own open, and scopes must nest. So the one that will
        # shield its closing is opened first, and becomes a shield only when the time comes.
        with anyio.CancelScope() as closing:
            try:
                await stream_response(self, send)
            except BaseException as error:  # noqa: ASYNC103 (it is raised below)
                failure = error
                closing.shield = True  # noqa: SCOPE1 (the next line bounds it)
                closing.deadline = anyio.current_time() + _CLOSING_TIME
                await _close(generators)  # noqa: ASYNC102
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
    return [Middleware(_WithholdEnding, key), middleware, Middleware(_NoteCut, key)]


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
