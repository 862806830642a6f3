"""Make FastAPI's exception handlers see through groups, and answer with problems."""

from fastapi import FastAPI, Request, Response
from fastapi.exception_handlers import (
    http_exception_handler,
    request_validation_exception_handler,
)
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from ..concurrency.unwrap import unwrap_single
from ..problems import Problem, report, worst_leaf
from .exchange import exchange_of


def add_handlers(app: FastAPI) -> None:
    """Handlers that the app has set itself are kept."""
    app.exception_handlers.setdefault(ExceptionGroup, _unwrap)
    for kind, default in (
        (HTTPException, http_exception_handler),
        (RequestValidationError, request_validation_exception_handler),
    ):
        if app.exception_handlers.get(kind) is default:
            app.add_exception_handler(kind, _as_problem)


def has_catch_all(app: FastAPI) -> bool:
    """Whether the app has its own handler for crashes.

    Starlette runs that one outside all middleware, so we must leave the reply to it.
    """
    return Exception in app.exception_handlers or 500 in app.exception_handlers


async def _unwrap(request: Request, group: Exception) -> Response:
    # Starlette consults the handlers twice: around the route, then around the router. What is
    # raised on the first pass meets its own handler on the second.
    handled = tuple(
        kind
        for kind in request.app.exception_handlers
        if isinstance(kind, type) and kind is not Exception
    )
    worst = worst_leaf(group, lambda leaf: isinstance(leaf, handled))
    with unwrap_single():
        raise BaseExceptionGroup("", [worst])


async def _as_problem(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code < 400:
        return Response(status_code=error.status_code, headers=error.headers)
    return _ProblemReply(report(error))


class _ProblemReply(Response):
    def __init__(self, problem: Problem) -> None:
        super().__init__(status_code=problem.status)
        self._problem = problem

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await exchange_of(scope).fail(self._problem, send)
