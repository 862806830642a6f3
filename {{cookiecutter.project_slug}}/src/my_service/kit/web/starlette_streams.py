"""Keep `@app.middleware("http")` from finishing a reply that the app cut short.

Starlette's `BaseHTTPMiddleware` reads the app's body through a channel. When the app fails
half-way the channel closes, the middleware takes that for the end, and the client gets a
complete 200. So each such middleware is put between two layers: the inner one notes a reply that
was left unfinished, and the outer one then withholds the ending.
"""

from dataclasses import dataclass

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware  # noqa: TID251
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .exchange import exchange_of
from .rules import app_mounted_at


def keep_cut_replies_cut(app: Starlette) -> None:
    """Covers the app and those mounted in it, whenever their middleware is added."""
    build = app.build_middleware_stack

    def build_with_guards() -> ASGIApp:
        for route in app.routes:
            if isinstance(mounted := app_mounted_at(route), Starlette):
                keep_cut_replies_cut(mounted)
        given = app.user_middleware
        app.user_middleware = [layer for each in given for layer in _guarded(each)]
        try:
            return build()
        finally:
            app.user_middleware = given

    app.build_middleware_stack = build_with_guards  # type: ignore[method-assign]


def _guarded(middleware: Middleware) -> list[Middleware]:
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
        unfinished = False

        async def watch(message: Message) -> None:
            nonlocal unfinished
            if message["type"] == "http.response.start" and "exchange" in scope:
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
