"""Rules that one route sets for itself, and how a request finds them before it is routed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from fastapi.routing import iter_route_contexts
from starlette.applications import Starlette
from starlette.routing import BaseRoute, Host, Match, Mount, Router
from starlette.types import Scope

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

_ATTRIBUTE = "__route_rules__"
_READS = ("GET", "HEAD", "OPTIONS")


@dataclass(frozen=True)
class RouteRules:
    cancel_on_disconnect: bool | None = None


def route_rules(*, cancel_on_disconnect: bool | None = None) -> Callable[[Endpoint], Endpoint]:
    """Change the rules for one route. Put it under the route's own decorator.

    By default a client that leaves, or whose `X-Request-Timeout-Ms` runs out, cancels a GET, HEAD
    or OPTIONS handler, and any other handler runs to its end. Pass `cancel_on_disconnect=True`
    for a POST that is safe to stop at any `await`, and `False` for a GET that writes.
    """

    def mark(endpoint: Endpoint) -> Endpoint:
        setattr(endpoint, _ATTRIBUTE, RouteRules(cancel_on_disconnect))
        return endpoint

    return mark


def cancels_on_disconnect(scope: Scope) -> bool:
    """Whether this request's handler is safe to stop. `scope` must not have been routed yet."""
    routes = scope["app"].routes
    endpoint = _endpoint_for(routes, scope)
    if endpoint is None and scope["method"] == "HEAD":  # FastAPI answers it with the GET handler.
        endpoint = _endpoint_for(routes, {**scope, "method": "GET"})
    chosen = getattr(endpoint, _ATTRIBUTE, RouteRules()).cancel_on_disconnect
    return scope["method"] in _READS if chosen is None else chosen


def _endpoint_for(routes: Sequence[BaseRoute], scope: Scope) -> object:
    for route in iter_route_contexts(routes):
        match, found = route.matches(scope)
        if match is Match.FULL:
            if (mounted := app_mounted_at(route.original_route)) is not None:
                return _endpoint_for(mounted.routes, {**scope, **found})
            return found.get("endpoint")
    return None


def app_mounted_at(route: BaseRoute) -> Starlette | Router | None:
    """It looks through middleware, which by convention keeps what it wraps in `app`."""
    app: object = route.app if isinstance(route, Mount | Host) else None
    while not (app is None or isinstance(app, Starlette | Router)):
        app = getattr(app, "app", None)
    return app
